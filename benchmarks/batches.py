"""Measure how fast one thread, and worker processes, build bart_base's noised, packed batches.

python -m benchmarks.batches FILE...
"""

import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import loky
import tyro

import data
from config import PRESETS
from plaintrain.system import workers
from prepare import prepare


def speed(batches: Iterator[data.Batch], untimed: int, timed: int) -> float:
    """Return real target tokens per second. The `untimed` batches use up any prefetched work."""
    for _ in range(untimed):
        next(batches)
    start = time.perf_counter()
    tokens = sum(float(batch.weights.sum()) for batch in islice(batches, timed))
    return tokens / (time.perf_counter() - start)


def main(files: list[str], /, rounds: int = 5, batches: int = 30) -> None:
    """Print the speeds for the batches of a host with eight chips. The two methods take turns.

    Args:
        files: The text to build the batches from.
        rounds: How many times each method is timed.
        batches: How many batches are timed in each round.
    """
    cfg = replace(PRESETS["bart_base"], data=tuple(files))
    cores = loky.cpu_count()
    text = prepare(cfg)
    assert isinstance(text.train, data.Corpus), "this benchmark needs plain text"
    rows = data.denoising_rows(text.train, text.tokenizer, cfg.noise, cfg.seq_len)
    load = partial(data.train_batch, rows, 8 * cfg.rows_per_accelerator, cfg.seed)
    steps = range(10**6)
    speeds = [
        (
            speed(map(load, steps), 1, batches),
            speed(workers.in_order(load, steps, cores), 4 * cores, batches),
        )
        for _ in range(rounds)
    ]
    serial_speed, parallel_speed = map(statistics.median, zip(*speeds, strict=True))
    ratios = [parallel / serial for serial, parallel in speeds]
    print(f"one thread: {serial_speed:,.0f} tokens/s")
    print(f"{cores} processes: {parallel_speed:,.0f} tokens/s")
    print(f"ratio: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    tyro.cli(main)
