"""Who builds a run's batches. Each is a pure function of its step, so any process can."""

from collections.abc import Iterator
from functools import partial

import loky
from jax.sharding import Mesh

import data
from config import UserError
from model import Batch
from plaintrain.inputs import own_rows
from plaintrain.runs.setup import Run
from plaintrain.system import workers

_MOST_WORKERS = 32  # Each has a copy of JAX and of the epoch's order in its memory.


def worker_count(run: Run, mesh: Mesh) -> int:
    """--data-workers, or else all cores but the loop's own. With 0, a thread builds the batches."""
    if run.cfg.data_workers is not None:
        return run.cfg.data_workers
    # A CPU's step needs all cores itself, and a program's own rows may not survive being copied.
    if mesh.devices.flat[0].platform == "cpu" or run.text.kind is own_rows:
        return 0
    return min(loky.cpu_count() - 1, _MOST_WORKERS)


def batches(run: Run, mesh: Mesh, steps: range) -> Iterator[Batch]:
    """This host's rows of the batches that follow so many updates."""
    own, count = data.host_rows(mesh, run.batch_size), min(worker_count(run, mesh), len(steps))
    load = partial(data.train_batch, run.train_rows, run.batch_size, run.cfg.seed, only=own)
    steps = range(steps.start - run.data_start, steps.stop - run.data_start)
    try:
        yield from workers.in_order(load, steps, count) if count else map(load, steps)
    except loky.BrokenProcessPool as error:
        raise UserError(
            "a process that builds batches has died, perhaps for want of memory. The same command "
            f"goes on from the latest checkpoint; give it fewer --data-workers than {count}."
        ) from error
