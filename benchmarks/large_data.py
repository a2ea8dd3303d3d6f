"""How quickly text is tokenised, beside an earlier commit, and how soon a huge store gives a batch.

    python -m benchmarks.large_data train.jsonl     # needs 3 GB of disk

The text of the file is repeated up to each size, and prepared with bart-base's tokenizer in a fresh
process, whose imports are not timed. The earlier commit does the same work for any model.
"""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tyro

import data
from config import PRESETS
from plaintrain.inputs import held_out, joined, readers, token_store
from plaintrain.inputs.tokenizer import load_tokenizer

CFG, ROOT = PRESETS["bart_base"], Path(__file__).parent.parent
_PREPARE = """
import hashlib, json, resource, sys, time
from config import parse_args
from prepare import prepare
cfg, start, before = parse_args(sys.argv[1:]), time.monotonic(), time.process_time()
text = prepare(cfg)
seconds, own = time.monotonic() - start, time.process_time() - before
main, workers = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
read = [text.held_out.read(0, 10**6), text.train.read(len(text.train) - 10**6, len(text.train))]
sha = hashlib.sha256(repr([array.tolist() for part in read for array in part]).encode()).hexdigest()
work = own + workers.ru_utime + workers.ru_stime
print(json.dumps([seconds, own / work, (workers.ru_maxrss or main.ru_maxrss) / 1024, sha]))
"""


def preparing(clone: Path, path: Path, encoder_layers: int) -> list:
    """The seconds, the main process's share of the work, a worker's peak MiB, and a hash."""
    with tempfile.TemporaryDirectory() as cache:
        flags = f"--preset bart_base --model.encoder-layers {encoder_layers} --cache-dir".split()
        command = [sys.executable, "-c", _PREPARE, *flags, cache, "--data", str(path)]
        return json.loads(subprocess.check_output(command, cwd=clone).splitlines()[-1])


def first_batch(folder: Path, tokens: int = 10**12, documents: int = 10**7) -> float:
    """The seconds to open, split and shuffle a store of sparse files, and build 640 rows."""
    np.linspace(0, tokens, documents + 1, dtype="<i8")[1:].tofile(folder / "ends.bin")
    for name, size in ("tokens.bin", 2), ("marks.bin", 1):
        with (folder / name).open("wb") as file:
            file.truncate(size * tokens)
    header = {"format": 1, "dtype": "<u2", "tokens": tokens, "documents": documents}
    (folder / "store.json").write_text(json.dumps(header))
    np.random.default_rng(0).integers(2**63, size=documents).tofile(folder / "keys.bin")
    (folder / "keys.crc").write_bytes(joined.sums_of(folder / "keys.bin"))
    start, pool = time.monotonic(), token_store.pool(token_store.join([folder]))
    train = held_out.draw(pool, CFG.eval_fraction, held_out.Past())[0].content
    rows = data.denoising_rows(train, load_tokenizer("bytes"), CFG.noise, CFG.seq_len)
    data.train_batch(rows, 640, CFG.seed, 0)
    return time.monotonic() - start


def main(file: Path, /, megabytes: tuple[int, ...] = (100, 1000), commit: str = "94b7b8e") -> None:
    """Print a table with a row for each size and kind of model."""
    lines = [json.dumps({"text": text}).encode() + b"\n" for text in readers.read_documents([file])]
    print("| MB | model | before | now | ratio | serial | a worker's peak |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
        for size in megabytes:
            with (path := Path(scratch, "text.jsonl")).open("wb") as out:
                for number, line in enumerate(itertools.cycle(lines)):  # No two are copies.
                    if (
                        out.write(line.replace(b': "', b': "%d ' % number, 1))
                        and out.tell() >= size * 10**6
                    ):
                        break
            before, _, _, expected = preparing(Path(scratch), path, 6)
            for name, layers in ("a decoder", 0), ("BART", 6):
                now, serial, peak, content = preparing(ROOT, path, layers)
                assert content == expected or not layers, "the tokens, marks or split differ"
                cells = f"{before:.0f} s | {now:.1f} s | {before / now:.1f}x | {serial:.1%}"
                print(f"| {size:,} | {name} | {cells} | {peak:,.0f} MiB |", flush=True)
        print(f"\nThe first batch of a trillion tokens takes {first_batch(Path(scratch)):.1f} s.")


if __name__ == "__main__":
    tyro.cli(main)
