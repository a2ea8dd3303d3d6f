"""What the training loop logs, saves and predicts. train.py decides when."""

import shlex
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from checkpoint import Checkpoints
from model import Batch
from plaintrain.inputs import mixtures
from plaintrain.inputs.tokenizer import Tokenizer
from plaintrain.nn import vision_codes
from plaintrain.runs import launches, predictions, scores, states, summary, throughput
from plaintrain.runs.interrupts import Interrupts
from plaintrain.runs.reporter import Diverged, Reporter
from plaintrain.runs.run import Run
from plaintrain.runs.states import Counters
from plaintrain.settings import Config
from plaintrain.system import console, hosts
from plaintrain.system.console import say
from plaintrain.system.workers import WorkerDied
from plaintrain.trees import Params

# Training has diverged if the loss, the gradient or the weights are not finite. Any other metric
# is only logged, and never stops a run.
_VITAL = "loss", "objective", "grad_norm", "param_norm"
_COMPILING = "For a large model this takes minutes, unless it is in the compilation cache."


class Outcome(NamedTuple):
    """What a run ends with beside its state."""

    out: Path
    cfg: Config  # with all sizes settled
    tokenizer: Tokenizer
    metrics: dict[str, Any]  # the latest of each that metrics.jsonl has


def _not_finite(metrics: dict[str, Any]) -> list[str]:
    return [name for name, value in metrics.items() if not np.isfinite(value or 0).all()]


def checked(
    run: Run, step: int, metrics: dict[str, Any], saved: int | None, *, is_validation: bool = False
) -> dict[str, Any]:
    """Wait for `metrics` and return them as numbers, or raise if training has diverged.

    Every host makes this check, so that all stop at the same step.
    """
    metrics = {name: np.asarray(value).tolist() for name, value in jax.device_get(metrics).items()}
    metrics = vision_codes.without_absent(metrics)
    if metrics.get("overflowed"):
        metrics["grad_norm"] = None
    diverged = [name for name in _not_finite(metrics) if name in _VITAL]
    if not diverged:
        return metrics
    prefix = "eval_" if is_validation else ""
    values = ", ".join(f"{prefix}{name} is {metrics[name]}" for name in diverged)
    fix = "a lower --optim.lr"
    if run.cfg.precision == "fp16":
        fix += " or --precision bf16"
    advice = f"There is no checkpoint yet. Try {fix}."
    if saved:
        advice = (
            f"The last good checkpoint is {run.out / 'checkpoints' / str(saved)}. To go on "
            f"from it, give --branch {shlex.quote(f'{run.out}@{saved}')} with {fix}, "
            "and a new --out or none."
        )
    raise Diverged(
        f"training diverged at step {step} ({values}); nothing of it was saved. {advice}"
    )


class Progress:
    """The records of a launch that begins after `start` steps. All hosts call each method."""

    def __init__(
        self,
        run: Run,
        checkpoints: Checkpoints,
        start: int,
        counters: Counters,
        command: Sequence[str] | None,
    ) -> None:
        self._run = run
        self._checkpoints = checkpoints
        self._start = start
        self.counters = counters
        self.saved_step = start
        self._unread: deque[tuple[int, Any]] = deque()  # steps whose metrics are on the devices
        self._warned_of: set[str] = set()
        self._predicts = run.cfg.predictions > 0 and bool(run.eval_sets)
        self.predictions_are_untried = self._predicts
        say(summary.of_run(run, start))
        afresh = start > 0 and counters.is_fresh
        launches.add(
            run.out, run.recorded_cfg, command, from_step=start, steps=run.steps, afresh=afresh
        )

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.interrupts = stack.enter_context(Interrupts(self._run.mesh))
            self._report = stack.enter_context(Reporter(self._run, self._start))
            stack.push(self._finish)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def _finish(self, kind: type | None, *_: object) -> None:
        if kind is None:
            self._checkpoints.check(wait=True)
        if kind is None and self.interrupts.agreed:
            say(f"Stopped at step {self.saved_step:,}. The same command goes on from there.")

    def outcome(self) -> Outcome:
        """Return the run's folder, settings and latest metrics."""
        run = self._run
        latest = hosts.exchange(self._report.latest())[0]
        cfg = replace(run.recorded_cfg, out=str(run.out))
        return Outcome(run.out, cfg, run.text.tokenizer, latest)

    # --- Training ---

    def batches(self, start: int) -> Iterator[Batch]:
        """Return the batches after `start` steps. They end early if a data worker dies."""
        say(f"Compiling the training step. {_COMPILING}")
        self._report.meter.start_clock()
        count = self._run.steps - start
        return throughput.profiled(self._run, self._until_a_worker_dies(start), count)

    def _until_a_worker_dies(self, step: int) -> Iterator[Batch]:
        run = self._run
        wait = partial(self._report.meter.wait_for, self._unread)
        try:
            for batch in run.batches(step, wait=wait):
                yield batch
                step += 1
        except WorkerDied as error:
            self.interrupts.dead_worker = error
            if jax.process_count() == 1:
                self.interrupts.poll()
                return
            # The other hosts need two more steps to hear of it, so a thread builds those batches.
            without_workers = replace(run, cfg=replace(run.cfg, data_workers=0))
            yield from without_workers.batches(step, wait=wait)

    def log_first_loss(self, eval_step: Callable, weights: Params) -> None:
        """Show the initial weights' loss on the first batch."""
        say(f"Compiling the evaluation step. {_COMPILING}")
        sums, counts = eval_step(weights, next(self._run.batches(0, 1)))
        say(f"step 0: training loss {float(sums['loss'] / max(counts['tokens'], 1)):.4f}")

    def log(self, step: int, metrics: dict[str, Any]) -> None:
        """Queue the metrics of `step`, and log the previous step's. Reading them means waiting."""
        self._unread.append((step, metrics))
        while len(self._unread) > 1:
            self._read(*self._unread.popleft())
        self._checkpoints.check()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Log all queued metrics, and leave the time spent inside out of the training speed."""
        while self._unread:
            self._read(*self._unread.popleft())
        yield
        self._report.meter.start_clock()

    def _warn_if_not_finite(self, step: int, metrics: dict[str, Any]) -> None:
        for name in _not_finite(metrics):
            if name not in self._warned_of:
                self._warned_of.add(name)
                say(f"Warning: {name} is not finite at step {step:,}, and is logged as null.")

    def _read(self, step: int, on_devices: dict[str, Any]) -> None:
        metrics = checked(self._run, step, on_devices, self._checkpoints.latest)
        self._warn_if_not_finite(step, metrics)
        counters = self.counters
        tokens = round(metrics["tokens"])
        counters.tokens += tokens
        counters.epoch_tokens += tokens
        counters.epoch_loss_sum += metrics["loss"] * tokens
        counters.peak = max(counters.peak or [], [metrics["loss"], step])
        peak = dict(zip(["max_loss", "max_loss_step"], counters.peak, strict=True))
        if self._report.step(step, metrics | peak, counters.tokens):
            counters.peak = None
        if self._run.ends_epoch(step):  # A step that spans two epochs counts for the first.
            self._report.epoch(step, counters.epoch_loss_sum / max(counters.epoch_tokens, 1))
            counters.epoch_loss_sum = 0.0
            counters.epoch_tokens = 0

    # --- Evaluating and saving ---

    @property
    def _scanned_cfg(self) -> Config:
        """The config with scanned layers, which compile faster."""
        cfg = self._run.cfg
        return replace(cfg, model=replace(cfg.model, unroll=False))

    def log_evaluation(self, step: int, weights: Params, means: list[dict[str, Any]]) -> bool:
        """Score the benchmarks, and log them with each validation set's `means`.

        Return False if a signal cut the scoring short.
        """
        run = self._run
        scorer = scores.Scorer(self._scanned_cfg, run.mesh, run.text.tokenizer, weights)
        accuracies = scorer.accuracies(run.benchmarks, self.interrupts.poll)
        if accuracies is None:
            return False
        overall = means[0] if means else {}
        if run.cfg.data_weights and means:
            overall = mixtures.overall([each.pool.source for each in run.text.evaluated], means)
        metrics = checked(run, step, overall, self._checkpoints.latest, is_validation=True)
        self._warn_if_not_finite(step, metrics)
        if metrics and not run.steps:
            metrics |= scores.perplexities(run.cfg, run.text, metrics)
        self._report.evaluation(step, metrics, accuracies)
        if metrics:
            self.counters.count_evaluation(step, metrics[run.selection_metric])
        return True

    def predict(self, step: int, weights: Params) -> None:
        """Generate for a few validation examples. A failure is only a warning."""
        if not self._predicts:
            return
        if self.predictions_are_untried:
            self._checkpoints.check(wait=True)
            self.predictions_are_untried = False
        run = self._run
        records = []
        failure = None
        try:
            records = predictions.predict(run, self._scanned_cfg, weights)
        except Exception as error:
            if hosts.is_gone(error):
                raise
            failure = console.one_line(error)
        if failure := next(filter(None, hosts.exchange(failure)), None):
            self._predicts = False
            say(f"Warning: sample predictions failed ({failure}). Training continues without them.")
        self._report.predictions(step, records)

    def save(self, step: int, state: Any, final_weights: Params) -> None:
        """Start to save a checkpoint in the background. Call this inside `paused`."""
        self._report.flush()
        cfg = self._run.cfg
        field = next((name for name, part in vars(state).items() if part is final_weights), "")
        facts = self.counters.to_json() | {"final_weights": field}
        keep = self.counters.kept_step(cfg)
        self._checkpoints.save(step, states.stored(cfg, state), facts, keep=keep)
        self.saved_step = step
