"""Measure how fast a gigabyte of text is prepared, beside `tokenizers` only encoding it.

    python -m benchmarks.large_data train.jsonl                  # needs 4 GB of disk
    python -m benchmarks.large_data train.jsonl --other CLONE    # also beside another checkout

The documents of the file, each with a number before it, are repeated up to the size. All sides use
bart-base's tokenizer on all cores. `tokenizers` is timed on the first 30 MB, held in memory.
"""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro

from plaintrain.inputs.tokenizer import load_tokenizer

_TIMED = """
import sys, time, config, prepare
cfg = config.parse_args(sys.argv[1:])
start = time.monotonic()
prepare.prepare(cfg)
print(time.monotonic() - start)
"""


def seconds(checkout: Path, data: Path, encoder_layers: int) -> float:
    """Time the code in `checkout` on an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        flags = f"--preset bart_base --model.encoder-layers {encoder_layers} --cache-dir".split()
        command = [sys.executable, "-c", _TIMED, *flags, cache, "--data", str(data)]
        return float(subprocess.check_output(command, cwd=checkout).split()[-1])


def main(file: Path, /, megabytes: int = 1000, other: Path | None = None) -> None:
    """Print a table for a decoder and for BART, on one file and on a hundred."""
    texts = [json.loads(line)["text"] for line in file.read_bytes().splitlines()]
    lines = (
        json.dumps({"text": f"{n} {text}"}) + "\n" for n, text in enumerate(itertools.cycle(texts))
    )
    count = int(megabytes * 10**4 * len(texts) / sum(len(json.dumps(text)) + 18 for text in texts))
    sample = list(itertools.islice(itertools.cycle(texts), 3000 * count // megabytes))
    backend = load_tokenizer("facebook/bart-base").backend
    start = time.monotonic()
    backend.encode_batch_fast(sample)
    peer = 30 / (time.monotonic() - start)

    print("| model | files | seconds | MB/s | times `tokenizers`' speed | times the other's time |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        one, many = Path(scratch, "one.jsonl"), Path(scratch, "many")
        many.mkdir()
        with one.open("w") as whole:
            for number in range(100):
                part = "".join(itertools.islice(lines, count))
                (many / f"{number:02}.jsonl").write_text(part)
                whole.write(part)
        for (name, layers), data in itertools.product([("decoder", 0), ("BART", 6)], [one, many]):
            ours = seconds(Path(__file__).parents[1], data, layers)
            ratio = f"{ours / seconds(other, data, layers):.2f}" if other else ""
            speed = megabytes / ours
            cells = (
                name,
                1 if data == one else 100,
                f"{ours:.0f}",
                f"{speed:.0f}",
                f"{speed / peer:.1f}",
                ratio,
            )
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
