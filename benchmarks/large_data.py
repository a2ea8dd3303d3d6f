"""How quickly a large file is prepared, beside the `tokenizers` library only encoding its texts.

    python -m benchmarks.large_data train.jsonl     # needs 3 GB of disk

The documents of the file, each with a number before it, are repeated up to the size. Both sides use
bart-base's tokenizer on all cores. The peer is timed on the first 30 MB, which it has in memory.
"""

import itertools
import json
import tempfile
import time
from pathlib import Path

import tyro

from config import parse_args
from prepare import prepare


def main(file: Path, /, megabytes: int = 1000) -> None:
    """Print a table with a row for each kind of model."""
    texts = [json.loads(line)["text"] for line in file.read_bytes().splitlines()]
    print("| model | seconds | MB a second | `tokenizers` | ratio |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        sample = list[str]()
        with (path := Path(scratch, "text.jsonl")).open("w") as out:
            for number, text in enumerate(itertools.cycle(texts)):
                out.write(json.dumps({"text": f"{number} {text}"}) + "\n")
                sample += [text] * (out.tell() < 30 * 10**6)
                if out.tell() >= megabytes * 10**6:
                    break
        for name, layers in ("a decoder", 0), ("BART", 6):
            flags = f"--preset bart_base --model.encoder-layers {layers} --data {path} --cache-dir"
            cfg, start = parse_args([*flags.split(), f"{scratch}/{layers}"]), time.monotonic()
            backend, middle = prepare(cfg).tokenizer.backend, time.monotonic()
            backend.encode_batch_fast(sample)
            ours = megabytes / (middle - start)
            theirs = min(megabytes, 30) / (time.monotonic() - middle)
            cells = f"{middle - start:.0f} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.1f}x"
            print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
