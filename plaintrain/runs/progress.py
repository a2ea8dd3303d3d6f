"""The loop's progress: what it has done, what is due, and when it stops."""

import os
import shlex
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from signal import SIGHUP, SIGINT
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import P
from jax.sharding import Mesh, NamedSharding

from checkpoint import Checkpoints
from model import Batch
from plaintrain.inputs import mixtures
from plaintrain.inputs.tokenizer import Tokenizer
from plaintrain.nn import vision
from plaintrain.runs import folders, reporter, scores, states
from plaintrain.runs.reporter import Diverged, Reporter
from plaintrain.runs.setup import Run, WorkerDied
from plaintrain.runs.states import Counters
from plaintrain.settings import Config
from plaintrain.system import console, hosts, workers
from plaintrain.system.console import say
from plaintrain.trees import Params

# Training has diverged if the loss, the gradient or the weights are not finite. Any other metric
# is only logged, and never stops a run.
_VITAL = "loss", "objective", "grad_norm", "param_norm"
_COMPILING = "For a large model this takes minutes, unless it is in the compilation cache."
_STOPPING = b"\nStopping after this step. Ctrl-C now stops at once, without saving.\n"


class Outcome(NamedTuple):
    """What a run ends with beside its state."""

    out: Path
    cfg: Config  # with all sizes settled
    tokenizer: Tokenizer
    metrics: dict[str, Any]  # the latest of each that metrics.jsonl has


class Interrupts:
    """Turns a signal or a dead data worker into an orderly stop of all hosts at the same step.

    Inside its `with`, they are only noted. Leaving it then ends the program.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._everywhere = NamedSharding(mesh, P(mesh.axis_names))
        self._handlers: dict[int, Any] = {}
        self._signal, self._since = 0, 0.0  # the signal that this host got, and when
        self._vote: Any = 0
        self.dead_worker: WorkerDied | None = None
        self.agreed = 0  # the exit status that all hosts know of: 1, or 128 plus a signal

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():  # No other can have handlers.
            for number in workers.STOP_SIGNALS:
                is_under_nohup = (number, signal.getsignal(number)) == (SIGHUP, signal.SIG_IGN)
                if not is_under_nohup:
                    self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if kind is not None or not self.agreed:
            return
        if self.agreed == 1:
            raise self.dead_worker or WorkerDied("a data worker has died on another host.")
        raise KeyboardInterrupt if self.agreed == 128 + SIGINT else SystemExit(self.agreed)

    def _note(self, number: int, _: object) -> None:
        if not self._signal:
            self._signal, self._since = number, time.monotonic()
            with console.unless_disconnected(2):
                os.write(2, _STOPPING)
        elif number == SIGINT and time.monotonic() - self._since > 1:
            raise KeyboardInterrupt  # Any sooner, it is the first one again, from a launcher.

    def poll(self) -> bool:
        """Whether to stop. All hosts call this together, and get the same answer."""
        status = 128 + self._signal if self._signal else int(self.dead_worker is not None)
        if jax.process_count() == 1:
            self.agreed = status
        elif not self.agreed:
            # The devices count the votes, and like metrics the count is read one call late.
            self.agreed, own = int(self._vote), np.array([status], np.int32)
            shape = (self._everywhere.num_devices,)
            self._vote = jax.make_array_from_callback(shape, self._everywhere, lambda _: own).max()
        return self.agreed > 0


def _not_finite(metrics: dict[str, Any]) -> list[str]:
    return [name for name, value in metrics.items() if not np.isfinite(value or 0).all()]


def checked(
    run: Run, step: int, metrics: dict[str, Any], saved: int | None, *, held_out: bool = False
) -> dict[str, Any]:
    """Wait for `metrics` and return them as numbers, or raise if training has diverged.

    Every host makes this check, so that all stop at the same step.
    """
    metrics = {name: np.asarray(value).tolist() for name, value in jax.device_get(metrics).items()}
    metrics = vision.without_absent(metrics)
    if metrics.get("overflowed"):
        metrics["grad_norm"] = None
    diverged = [name for name in _not_finite(metrics) if name in _VITAL]
    if not diverged:
        return metrics
    prefix = "eval_" if held_out else ""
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
    """Of a run that goes on after `start` updates. All hosts call each method together."""

    def __init__(
        self,
        run: Run,
        checkpoints: Checkpoints,
        start: int,
        counters: Counters,
        command: Sequence[str] | None,
    ) -> None:
        self._run, self._checkpoints, self._counters = run, checkpoints, counters
        self.start = self.step = start
        self._unread: deque[tuple[int, Any]] = deque()
        is_over = start >= run.steps or counters.out_of_patience(run.cfg)
        self._evaluates = bool(counters.is_fresh or counters.evaluation_due or is_over)
        self._saves = self._stops = False
        self._predictions_due = self._has_predicted = self._predictions_failed = False
        self._warned_of: set[str] = set()
        say(reporter.summary(run, start))
        afresh = start > 0 and counters.is_fresh
        folders.add_start(
            run.out, run.cfg, command, from_step=start, steps=run.steps, afresh=afresh
        )

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._interrupts = stack.enter_context(Interrupts(self._run.mesh))
            self._report = stack.enter_context(Reporter(self._run, self.start))
            stack.push(self._finish)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def _finish(self, kind: type | None, *_: object) -> None:
        if kind is None:
            self._checkpoints.check(wait=True)
        if kind is None and self._interrupts.agreed:
            say(f"Stopped at step {self.step:,}. The same command goes on from there.")

    @property
    def outcome(self) -> Outcome:
        run, latest = self._run, hosts.exchange(self._report.latest())[0]
        cfg = replace(run.cfg, model=replace(run.cfg.model, objective=None), out=str(run.out))
        return Outcome(run.out, cfg, run.text.tokenizer, latest)

    # --- What is due ---

    def is_interrupted(self) -> bool:
        """Whether any host has had a signal."""
        return self._interrupts.poll()

    def _must_stop(self) -> bool:
        return self.is_interrupted() or self._counters.out_of_patience(self._run.cfg)

    def _ends_epoch(self, step: int) -> bool:
        return self._run.epoch(step) > self._run.epoch(step - 1)

    def _is_due(self, every: int | str) -> bool:
        """At the last step, and every "epoch" or so many steps (0: never)."""
        if isinstance(every, str):
            return self.step == self._run.steps or self._ends_epoch(self.step)
        return self.step == self._run.steps or (every > 0 and self.step % every == 0)

    def batches(self) -> Iterator[Batch]:
        """Return the batches that are still to come."""
        end = self.start if self._must_stop() else self._run.steps
        if end > self.start:
            say(f"Compiling the training step. {_COMPILING}")
        self._report.start_clock()
        return reporter.profiled(self._run, self._until_a_worker_dies(end), end - self.start)

    def _until_a_worker_dies(self, end: int) -> Iterator[Batch]:
        run, wait = self._run, partial(self._report.wait_for, self._unread)
        try:
            yield from run.batches(self.start, end, wait)
        except WorkerDied as error:
            self._interrupts.dead_worker = error
            if jax.process_count() == 1:
                self._interrupts.poll()
                return
            # The other hosts need two more steps to hear of it, so a thread builds those batches.
            without_workers = replace(run, cfg=replace(run.cfg, data_workers=0))
            yield from without_workers.batches(self.step, end, wait)

    def should_evaluate(self) -> bool:
        """Before the first update too, unless that is done."""
        return self._evaluates

    def should_save(self) -> bool:
        """Save when it is due, at the best step so far, and before stopping.

        Also save before a launch's first predictions, in case generating brings the process down.
        """
        if not (self._evaluates or self._saves):
            return False
        self._stops = self._must_stop()
        is_best = self._counters.kept_step(self._run.cfg) == self.step
        is_untried = self._predictions_due and not self._has_predicted
        return self._saves or self._stops or is_best or is_untried

    def should_predict(self) -> bool:
        """Generate samples after an evaluation, unless the run has been told to stop."""
        return self._predictions_due and not self._interrupts.agreed

    def has_unsaved_steps(self) -> bool:
        """Return whether the latest step has no checkpoint, as after a data worker's death."""
        return self.step > max(self.start, self._checkpoints.latest or 0)

    def should_stop(self) -> bool:
        """After a signal, or out of patience."""
        if self._evaluates or self._saves:
            self._report.start_clock()  # That was no training.
        return self._stops

    # --- What is done ---

    def log_first(self, eval_step: Callable, weights: Params) -> None:
        """Show the initial weights' loss on the first batch."""
        say(f"Compiling the evaluation step. {_COMPILING}")
        sums = eval_step(weights, next(self._run.batches(0, 1)))
        say(f"step 0: training loss {float(sums['loss'] / max(sums['tokens'], 1)):.4f}")

    def log(self, metrics: dict[str, Any]) -> None:
        """Count an update. To read its `metrics` is to wait for it, so that is put off a step."""
        self.step += 1
        self._unread.append((self.step, metrics))
        self._evaluates = self._is_due(self._run.cfg.eval_every)
        is_due = any(map(self._is_due, (self._run.cfg.save_every, self._run.cfg.keep_every)))
        self._saves = is_due | self.is_interrupted()
        while len(self._unread) > (0 if self._evaluates or self._saves else 1):
            self._read(*self._unread.popleft())
        self._checkpoints.check()
        if self._evaluates:
            self._counters.evaluation_due = True  # If a signal cuts it short, a resume makes it up.

    def _warn_if_not_finite(self, step: int, metrics: dict[str, Any]) -> None:
        for name in _not_finite(metrics):
            if name not in self._warned_of:
                self._warned_of.add(name)
                say(f"Warning: {name} is not finite at step {step:,}, and is logged as null.")

    def _read(self, step: int, on_devices: dict[str, Any]) -> None:
        """An update that runs on into the next epoch counts for the one that it ends."""
        metrics = checked(self._run, step, on_devices, self._checkpoints.latest)
        self._warn_if_not_finite(step, metrics)
        counters = self._counters
        counters.tokens += (tokens := round(metrics["tokens"]))
        counters.epoch_tokens += tokens
        counters.epoch_loss_sum += metrics["loss"] * tokens
        counters.peak = max(counters.peak or [], [metrics["loss"], step])
        peak = dict(zip(["max_loss", "max_loss_step"], counters.peak, strict=True))
        if self._report.update(step, metrics | peak, counters.tokens):
            counters.peak = None
        if self._ends_epoch(step):
            self._report.epoch(step, counters.epoch_loss_sum / max(counters.epoch_tokens, 1))
            counters.epoch_loss_sum, counters.epoch_tokens = 0.0, 0

    def log_eval(self, weights: Params, means: list[dict[str, Any]]) -> None:
        """File the `means` of each held-out set. Then score the benchmarks."""
        run, cfg, step = self._run, self._run.cfg, self.step
        scorer = scores.Scorer(cfg, run.mesh, run.text.tokenizer, weights)
        if (accuracies := scorer.accuracies(run.benchmarks, self.is_interrupted)) is None:
            return
        overall = means[0] if means else {}
        if cfg.data_weights and means:
            overall = mixtures.overall(run.text.held_out, means)
        metrics = checked(run, step, overall, self._checkpoints.latest, held_out=True)
        self._warn_if_not_finite(step, metrics)
        if metrics and not run.steps:
            metrics |= scores.perplexities(cfg, run.text, metrics)
        self._report.evaluation(step, metrics, accuracies)
        if metrics:
            judged = "objective" if cfg.model.objective else "loss"
            self._counters.count_evaluation(step, metrics[judged])
        if metrics and cfg.predictions and (step or cfg.init):  # Random weights show nothing.
            self._predictions_due = not self._predictions_failed

    def predict(self, weights: Params) -> None:
        """Generate for a few validation examples. A failure is only a warning."""
        run = self._run
        if not self._has_predicted:
            self._checkpoints.check(wait=True)
        self._predictions_due = False
        self._has_predicted = True
        scorer = scores.Scorer(run.cfg, run.mesh, run.text.tokenizer, weights)
        records, failure = [], None
        try:
            records = scorer.predict(run.text, run.eval_rows, run.generation)
        except Exception as error:
            if hosts.is_gone(error):
                raise
            failure = console.one_line(error)
        if failure := next(filter(None, hosts.exchange(failure)), None):
            self._predictions_failed = True
            say(f"Warning: sample predictions failed ({failure}). Training continues without them.")
        self._report.predictions(self.step, records)

    def save(self, state: Any, final_weights: Params) -> None:
        """Start to save a checkpoint in the background, after checking and storing its metrics."""
        while self._unread:
            self._read(*self._unread.popleft())
        self._report.flush()
        cfg, counters = self._run.cfg, self._counters
        field = next((name for name, part in vars(state).items() if part is final_weights), "")
        facts = counters.to_json() | {"final_weights": field}
        stored = states.stored(cfg, state)
        self._checkpoints.save(self.step, stored, facts, keep=counters.kept_step(cfg))
