"""The `Run`: everything that the training loop needs. setup.py fills it in, step by step."""

import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import jax
import loky
import numpy as np
from jax.sharding import Mesh

import data
import utils
from data import Rows
from model import Batch
from plaintrain.inputs.benchmarks import Question
from plaintrain.inputs.prepared import Prepared
from plaintrain.nn.custom_loss import CustomLoss
from plaintrain.runs import splits
from plaintrain.runs.folders import Record
from plaintrain.runs.origins import Origin
from plaintrain.settings import Config
from plaintrain.system import storage, workers

_MOST_WORKERS = 32  # Each has a copy of JAX and of the epoch's order in its memory.
_LATER: Any = None  # A later step of setup.open_run fills this field in.


@dataclass(frozen=True, kw_only=True)
class Run:
    """A run with its config resolved, its data tokenized and its folder claimed."""

    cfg: Config
    mesh: Mesh
    custom_loss: CustomLoss | None  # still without the weights of its frozen model

    # The folder.
    out: Path
    id: str  # It stays the same after a resume.
    record: Record | None  # as an earlier launch wrote it
    latest_checkpoint: int  # the step, or 0
    has_default_batch_size: bool
    typed_init: str  # `cfg.init` also gets a step if it names an unfinished run
    fingerprints: dict[str, str]  # hashes of the data, the initial weights and a custom loss
    notes: list[str] = field(default_factory=list)  # choices that the user should hear about

    # The model.
    origin: Origin | None = None
    teacher: Origin | None = None  # the frozen model of a custom loss, if it has a name
    codebook: Any = None  # what the vision codes look like
    generation: dict[str, Any] = _LATER  # the export's generation_config.json

    # The data.
    text: Prepared = _LATER
    split: splits.Facts = _LATER
    train_rows: Rows = _LATER
    eval_rows: Rows = _LATER
    benchmarks: dict[str, list[Question]] = _LATER

    # The schedule.
    steps: int = 0
    data_start: int = 0  # the step at which the first epoch of this data begins
    recorded_cfg: Config = _LATER  # `cfg` without the memory layout, which each launch chooses

    @property
    def batch_size(self) -> int:
        return self.cfg.batch_size or 0

    @property
    def only_evaluates(self) -> bool:
        """Whether the run only scores the model of --init, and so exports nothing."""
        return self.cfg.only_evaluates(self.latest_checkpoint > 0)

    @property
    def first_step(self) -> int:
        """The step that the run began at, which is 0 unless it is a branch."""
        if self.record:
            return self.record.first_step
        return self.origin.step if self.origin else 0

    @property
    def selection_metric(self) -> str:
        """The metric whose validation value chooses the best step."""
        return "objective" if self.custom_loss else "loss"

    @property
    def local(self) -> Path:
        """The folder for files that grow: `out`, or a temporary one if `out` is in a bucket."""
        if not storage.in_bucket(self.out):
            return self.out
        return Path(tempfile.gettempdir()) / f"plaintrain-{self.id}"

    @property
    def batch_shapes(self) -> Batch:
        """The shapes of a training batch, over all hosts."""
        one = data.train_batch(self.train_rows, 1, self.cfg.seed, 0)
        return jax.tree.map(lambda x: np.broadcast_to(x, (self.batch_size, *x.shape[1:])), one)

    @property
    def eval_sets(self) -> list[Rows]:
        """The validation sequences of each source."""
        sets = [rows for _, rows in self.eval_rows.mixed] or [self.eval_rows]
        return [rows for rows in sets if rows.count]

    @property
    def workers(self) -> int:
        """The number of processes that build batches."""
        if self.cfg.data_workers is not None:
            return self.cfg.data_workers
        # A step on the CPU needs all cores itself, and a program's own rows may not pickle.
        if self.mesh.devices.flat[0].platform == "cpu" or self.text.own_rows:
            return 0
        return min(loky.cpu_count() - 1, _MOST_WORKERS)

    def epoch(self, step: int) -> int:
        """Return the number of complete passes over the data after `step` steps."""
        return (step - self.data_start) * self.batch_size // self.train_rows.count

    def ends_epoch(self, step: int) -> bool:
        """Return whether `step` completes a pass over the data."""
        return self.epoch(step) > self.epoch(step - 1)

    def is_due(self, step: int, every: int | str) -> bool:
        """Return True at the last step, and after every "epoch" or so many steps (0 is never)."""
        if step == self.steps:
            return True
        if isinstance(every, str):
            return self.ends_epoch(step)
        return every > 0 and step % every == 0

    def batches(
        self, start: int = 0, end: int | None = None, wait: Callable = Future.result
    ) -> Iterator[Batch]:
        """Yield the batches after `start` steps, on the devices. Each host builds its own part."""
        end = self.steps if end is None else end
        steps = range(start - self.data_start, end - self.data_start)
        own = utils.host_indexes(self.mesh, self.batch_size)
        load = partial(data.train_batch, self.train_rows, self.batch_size, self.cfg.seed, only=own)
        count = min(self.workers, len(steps))
        try:
            built = workers.in_order(load, steps, count) if count else map(load, steps)
            yield from data.prefetch(built, self.mesh, wait)
        except loky.BrokenProcessPool as error:
            raise workers.WorkerDied(
                "a data worker has died. Run the same command to resume. If the host ran out of "
                f"memory, set --data-workers below {count}."
            ) from error

    def eval_batches(self, rows: Rows) -> Iterator[Batch]:
        """Yield all these validation sequences in batches, on the devices."""
        own = utils.host_indexes(self.mesh, self.batch_size)
        return data.prefetch(data.eval_batches(rows, self.batch_size, only=own), self.mesh)
