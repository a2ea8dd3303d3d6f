"""Compare how fast batches are built from a few shards and from as many as Wikipedia needs.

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
    """Write `copies` of `corpus` into `folder`, split over `shards`, and open the result."""
    tokens, boundary_flags = corpus.read(0, len(corpus))
    lengths = np.diff([*data.document_starts(corpus), len(corpus)])
    documents = token_cache.Documents(
        tokens, boundary_flags, lengths, np.zeros(len(lengths), token_cache.INDEX)
    )
    folders = [folder / f"{number}-of-{shards}" for number in range(shards)]
    for shard, own_copies in zip(folders, np.array_split(range(copies), shards), strict=True):
        shard.mkdir()
        token_cache.write(shard, [documents] * len(own_copies), int(tokens.max()) + 1, Counter())
    return token_cache.open_shards(folders).corpus


def main(
    files: list[str], /, few: int = 40, many: int = 730, rounds: int = 7, batches: int = 20
) -> None:
    """Print one thread's speed on bart_base's batches. The two corpora take turns.

    Args:
        files: A small text. Both corpora hold `many` copies of it.
        few: The number of shards in the first corpus.
        many: The number of shards in the second corpus.
        rounds: How many times each corpus is timed.
        batches: How many batches are timed in each round.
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
        by_round = [[speed(stream, 1, batches) for stream in streams] for _ in range(rounds)]
    for shards, speeds in zip((few, many), zip(*by_round, strict=True), strict=True):
        print(f"{shards} shards: {statistics.median(speeds):,.0f} tokens/s")
    ratios = [few_speed / many_speed for few_speed, many_speed in by_round]
    print(f"slowdown: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    tyro.cli(main)
