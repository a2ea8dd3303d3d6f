"""Measure a run's speed, and how long its devices wait for data."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent import futures
from itertools import islice
from typing import Any

import jax

import data
from model import Batch
from plaintrain.runs.run import Run
from plaintrain.system import flops
from plaintrain.system.console import say


def profiled(run: Run, batches: Iterator[Batch], count: int) -> Iterator[Batch]:
    """Yield a loop's `count` batches, and trace the steps on --profile of them."""
    if run.cfg.profile and count > 0:
        yield from islice(batches, min(2, count - 1))  # These steps compile and warm up.
        jax.block_until_ready(jax.live_arrays())
        with jax.profiler.trace(run.local / "profile"):
            yield from islice(batches, run.cfg.profile)
            jax.block_until_ready(jax.live_arrays())
        say(f"The trace is in {run.local / 'profile'}; open it with xprof or Perfetto.")
    yield from batches


def _peak_tokens_per_s(run: Run) -> float | None:
    """Return the target tokens per second at an MFU of 100%, if the devices' peak is known."""
    chip = flops.chip(jax.devices()[0])
    if chip is None:
        return None
    row = data.eval_row(run.train_rows, 0)
    return (
        jax.device_count() * chip.flops * len(row.tokens) / flops.per_sequence(run.cfg.model, row)
    )


class Meter:
    """Times the steps of one launch."""

    def __init__(self, run: Run) -> None:
        self._peak = _peak_tokens_per_s(run)
        self._steps = 0
        self._waited = 0.0  # seconds in which the devices had no batch, during this step
        self._since_logged: Any = Counter()
        self._since_compiled: Any = Counter()
        self._has_warned = False
        self.start_clock()

    def start_clock(self) -> None:
        """Leave the time since the last step, spent evaluating or saving, out of the speed."""
        self._clock = time.perf_counter()

    def wait_for(self, unread: Sequence[tuple[int, Any]], batch: futures.Future) -> Any:
        """Return a batch. The devices wait for it too, once they finish the `unread` steps."""
        while unread and not unread[-1][1]["loss"].is_ready() and not batch.done():
            futures.wait([batch], timeout=0.001)
        if not batch.done():
            began = time.perf_counter()
            futures.wait([batch])
            self._waited += time.perf_counter() - began
        return batch.result()

    def count_step(self, tokens: int) -> dict[str, float]:
        """Count a step, and return the mean speed since the last call of `reset`."""
        before = self._clock
        self.start_clock()
        step = {
            "steps": 1,
            "tokens": tokens,
            "seconds": self._clock - before,
            "waited": self._waited,
        }
        self._waited = 0.0
        self._steps += 1
        if self._steps > 2:  # The first two steps compile.
            self._since_compiled.update(step)
            self._warn_if_starved(self._since_compiled)
        totals = self._since_logged
        totals.update(step)
        speed = {
            "tokens_per_s": totals["tokens"] / totals["seconds"],
            "step_time": totals["seconds"] / totals["steps"],
            "data_wait": round(totals["waited"] / totals["seconds"], 2),
        }
        if self._peak:
            speed["mfu"] = speed["tokens_per_s"] / self._peak
        return speed

    def reset(self) -> None:
        """Begin the next mean."""
        self._since_logged.clear()

    def _warn_if_starved(self, totals: Any) -> None:
        is_starved = totals["steps"] >= 8 and totals["waited"] > max(0.05 * totals["seconds"], 0.5)
        if is_starved and not self._has_warned:
            self._has_warned = True
            say(
                f"Warning: the devices wait for data {totals['waited'] / totals['seconds']:.0%} of "
                "the time. More --data-workers help, if the host has cores to spare."
            )
