"""How fast bart_base's noised, packed batches are built: by a thread, and by processes.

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
    """Real target tokens a second, once all that was built ahead is used up."""
    for _ in range(untimed):
        next(batches)
    start = time.perf_counter()
    tokens = sum(float(batch.weights.sum()) for batch in islice(batches, timed))
    return tokens / (time.perf_counter() - start)


def main(files: list[str], /, rounds: int = 5, batches: int = 30) -> None:
    """Print the speeds for the batches of a host with eight chips. The two take turns.

    Args:
        files: Text to make them of.
        rounds: Turns of each.
        batches: Those that a turn times.
    """
    cfg, cores = replace(PRESETS["bart_base"], data=tuple(files)), loky.cpu_count()
    text = prepare(cfg)
    assert isinstance(text.train, data.Corpus), "this takes plain text"
    rows = data.denoising_rows(text.train, text.tokenizer, cfg.noise, cfg.seq_len)
    load = partial(data.train_batch, rows, 8 * cfg.rows_per_accelerator, cfg.seed)
    steps = range(10**6)
    turns = [
        (
            speed(map(load, steps), 1, batches),
            speed(workers.in_order(load, steps, cores), 4 * cores, batches),
        )
        for _ in range(rounds)
    ]
    alone, together = map(statistics.median, zip(*turns, strict=True))
    ratios = [many / one for one, many in turns]
    print(f"a thread: {alone:,.0f} tokens/s\n{cores} processes: {together:,.0f} tokens/s")
    print(f"ratio: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    tyro.cli(main)
