"""Compare how fast batches are built from few shards and from as many as Wikipedia makes.

python -m benchmarks.shards FILE...
"""

import statistics
import tempfile
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import tyro

import data
from benchmarks.batches import speed
from config import PRESETS
from plaintrain.inputs import token_cache
from prepare import prepare


def sharded(corpus: data.Corpus, copies: int, shards: int, folder: Path) -> data.Corpus:
    """Write `copies` of `corpus` into `folder`, divided over `shards`, and open them as one."""
    tokens, marks = corpus.read(0, len(corpus))
    lengths = np.diff([*data.document_starts(corpus), len(corpus)])
    documents = token_cache.Documents(
        tokens, marks, lengths, np.zeros(len(lengths), token_cache.INDEX)
    )
    folders = [folder / f"{number}-of-{shards}" for number in range(shards)]
    for shard, own in zip(folders, np.array_split(range(copies), shards), strict=True):
        shard.mkdir()
        token_cache.write(shard, [documents] * len(own), int(tokens.max()) + 1, Counter())
    return token_cache.open_shards(folders).corpus


def main(
    files: list[str], /, few: int = 40, many: int = 730, rounds: int = 7, batches: int = 20
) -> None:
    """Print one thread's speed on bart_base's batches. The two corpora take turns.

    Args:
        files: A small text. Both corpora hold as many copies of it as there are `many` shards.
        few: Shards in the first corpus.
        many: Shards in the second corpus.
        rounds: Turns of each.
        batches: Batches that are timed in a turn.
    """
    cfg = replace(PRESETS["bart_base"], data=tuple(files))
    text = prepare(cfg)
    with tempfile.TemporaryDirectory() as folder:
        streams = []
        for shards in few, many:
            corpus = sharded(text.train, many, shards, Path(folder))
            rows = data.denoising_rows(corpus, text.tokenizer, cfg.noise, cfg.seq_len)
            load = partial(data.train_batch, rows, 8 * cfg.rows_per_accelerator, cfg.seed)
            streams.append(map(load, range(10**6)))
        turns = [[speed(stream, 1, batches) for stream in streams] for _ in range(rounds)]
    for shards, speeds in zip((few, many), zip(*turns, strict=True), strict=True):
        print(f"{shards} shards: {statistics.median(speeds):,.0f} tokens/s")
    ratios = [of_few / of_many for of_few, of_many in turns]
    print(f"slowdown: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    tyro.cli(main)
