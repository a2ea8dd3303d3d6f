"""Measure how fast a gigabyte of text is prepared, compared with only encoding it in `tokenizers`.

    python -m benchmarks.large_data train.jsonl                  # needs 4 GB of disk
    python -m benchmarks.large_data train.jsonl --other CLONE    # also times another checkout

The file's documents are repeated up to that size, each with a different number in front. All sides
use bart-base's tokenizer on all cores. `tokenizers` is timed on the first 30 MB, held in memory.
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


def seconds_to_prepare(checkout: Path, data: Path, encoder_layers: int) -> float:
    """Return how long the code in `checkout` takes to prepare `data`, with an empty cache."""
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
    # Each of the 100 files gets 1% of the bytes. A line adds about 18 bytes to its text.
    input_bytes = sum(len(json.dumps(text)) + 18 for text in texts)
    lines_per_file = int(megabytes * 10**4 * len(texts) / input_bytes)
    sample = list(itertools.islice(itertools.cycle(texts), 3000 * lines_per_file // megabytes))
    backend = load_tokenizer("facebook/bart-base").backend
    start = time.monotonic()
    backend.encode_batch_fast(sample)
    baseline_speed = 30 / (time.monotonic() - start)

    print("| model | files | seconds | MB/s | speed vs. `tokenizers` | time vs. --other |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        one_file = Path(scratch, "one.jsonl")
        many_files = Path(scratch, "many")
        many_files.mkdir()
        with one_file.open("w") as whole:
            for number in range(100):
                part = "".join(itertools.islice(lines, lines_per_file))
                (many_files / f"{number:02}.jsonl").write_text(part)
                whole.write(part)
        models = [("decoder", 0), ("BART", 6)]
        for (name, encoder_layers), data in itertools.product(models, [one_file, many_files]):
            seconds = seconds_to_prepare(Path(__file__).parents[1], data, encoder_layers)
            ratio = ""
            if other:
                ratio = f"{seconds / seconds_to_prepare(other, data, encoder_layers):.2f}"
            speed = megabytes / seconds
            cells = (
                name,
                1 if data == one_file else 100,
                f"{seconds:.0f}",
                f"{speed:.0f}",
                f"{speed / baseline_speed:.1f}",
                ratio,
            )
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
