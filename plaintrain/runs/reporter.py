"""Report a run's metrics from host 0 to the terminal, metrics.jsonl, loss.png and wandb."""

import math
import statistics
import time
from collections import deque
from contextlib import ExitStack, nullcontext
from typing import Any, Self

import numpy as np
from tqdm import tqdm

from plaintrain.inputs import mixtures
from plaintrain.nn import vision_codes
from plaintrain.runs import plots, throughput
from plaintrain.runs.run import Run
from plaintrain.runs.tracking import Tracker
from plaintrain.settings import UserError
from plaintrain.system import console, hosts, storage
from plaintrain.system.console import say
from plaintrain.system.journal import Journal

_SHOWN_CHARACTERS = 160


class Diverged(UserError):
    """The loss, the gradient or the weights are not finite. All hosts raise it at the same step."""


def _one_line(text: str, *, end: bool) -> str:
    """Quote the start or the `end` of a text, so that any terminal can show it."""
    if len(text) > _SHOWN_CHARACTERS:
        text = "..." + text[-_SHOWN_CHARACTERS:] if end else text[:_SHOWN_CHARACTERS] + "..."
    return repr(text)


class Reporter:
    """Reports a launch that begins after `start` steps, until its `with` is left."""

    def __init__(self, run: Run, start: int) -> None:
        self._run = run
        self._start = start
        self._stack = ExitStack()
        self._bar: tqdm | None = None
        self._rows: list[dict[str, Any]] = []  # the lines of metrics.jsonl
        self._recent_losses: deque[float] = deque(maxlen=20)
        self._journals: dict[str, Journal] = {}
        self.meter = throughput.Meter(run)

    def __enter__(self) -> Self:
        run = self._run
        if hosts.is_first():
            run.local.mkdir(parents=True, exist_ok=True)
            self._tracker = self._stack.enter_context(Tracker(run))
            for name in "metrics", "predictions":
                file = f"{name}.jsonl"
                self._journals[name] = Journal(run.out / file, run.local / file, self._start)
                self._stack.callback(self._journals[name].flush)
            self._rows = list(self._journals["metrics"].earlier)
            self._drawn_at = time.monotonic()
            self._stack.callback(self._draw)
        return self

    def __exit__(self, kind: Any, *error: Any) -> None:
        # Hosts that leave together wait here while wandb closes. At exit, they would time out.
        with hosts.failing_together() if kind in (None, Diverged) else nullcontext():
            self._stack.__exit__(kind, *error)

    def _draw(self) -> None:
        run = self._run
        rows = self._rows
        if run.custom_loss and run.first_step:  # A branch's parent may have had another objective.
            rows = [row for row in rows if row["step"] > run.first_step]
        try:
            storage.write(run.out / "loss.png", plots.of_run(rows, run.selection_metric))
        except (ImportError, OSError, TypeError, ValueError) as error:
            say(f"Warning: the loss curves are not drawn ({error}).")
        self._drawn_at = time.monotonic()

    def _log(self, row: dict[str, Any]) -> None:
        if hosts.is_first():
            self._journals["metrics"].add(row)
            self._tracker.log(row)
            self._rows.append(row)

    def latest(self) -> dict[str, Any]:
        """Return the last value of each metric. Only host 0 has them."""
        return {name: value for row in self._rows for name, value in row.items()}

    def flush(self) -> None:
        """Store all metrics. Call this before a save, so that a checkpoint's step has them all."""
        for journal in self._journals.values():
            journal.flush()
        if hosts.is_first() and time.monotonic() - self._drawn_at > 60:
            self._draw()

    # --- Training ---

    def step(self, step: int, metrics: dict[str, Any], tokens_so_far: int) -> bool:
        """Report the metrics of a training step, and return whether they went into the log."""
        row = {"step": step} | metrics
        if row.pop("overflowed", False):
            say(f"step {step:,}: skipped, fp16 overflowed at a loss scale of {row['loss_scale']:g}")
        speed = self.meter.count_step(round(row.pop("tokens")))
        is_logged = step == 1 or self._run.is_due(step, self._run.cfg.log_every)
        if is_logged:
            self._log(row | {"tokens": tokens_so_far} | speed)
            self.meter.reset()
        metric = self._run.selection_metric
        status = f"{metric} {row[metric] or 0:.3f}, {speed['tokens_per_s']:,.0f} tokens/s"
        if "mfu" in speed:
            status += f", MFU {speed['mfu']:.0%}"
        self._update_bar(step, status)
        self._point_out_spike(step, row["loss"])
        return is_logged

    def _update_bar(self, step: int, status: str) -> None:
        if self._bar is None:  # It is made late, so that compiling does not count in the time left.
            steps = self._run.steps
            bar = console.progress_bar("training", steps, initial=step, unit="step", postfix=status)
            self._bar = self._stack.enter_context(bar)
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update(step - self._bar.n)

    def _point_out_spike(self, step: int, loss: float) -> None:
        if len(self._recent_losses) >= 10:
            median = statistics.median(self._recent_losses)
            spread = statistics.median(abs(each - median) for each in self._recent_losses)
            if loss > max(plots.SPIKE * median, median + max(6 * spread, 0.1)):
                say(f"step {step:,}: loss {loss:.3f} after {median:.3f}; see --show-batch {step}")
        self._recent_losses.append(loss)

    def epoch(self, step: int, loss: float) -> None:
        """Report the mean `loss` of the epoch that `step` ends."""
        epoch = self._run.epoch(step)
        self._log({"step": step, "epoch": epoch, "epoch_loss": loss})
        say(f"step {step:,}: epoch {epoch} had a mean loss of {loss:.4f}")

    # --- Evaluation ---

    def evaluation(self, step: int, metrics: dict[str, Any], accuracies: dict[str, float]) -> None:
        """Report the validation `metrics` and the `accuracies` on --benchmarks."""
        row = {f"eval_{k}": v for k, v in metrics.items() if k != "tokens"} | accuracies
        if row and hosts.is_first():
            self._log_evaluation({"step": step} | row, tuple(accuracies))
        parts = []
        if metrics:
            labels = {"loss": "validation loss"} | {
                f"{name}_loss": name for name in vision_codes.NAMES
            }
            labels |= {k: k.partition("_")[2] for k in metrics if k.startswith(mixtures.PREFIX)}
            labels |= {"perplexity": "perplexity", "bits_per_byte": "bits per byte"}
            parts = [
                f"{label} {metrics[key]:.4f}" for key, label in labels.items() if key in metrics
            ]
            parts.append(f"accuracy {metrics['accuracy']:.1%}")
            if self._run.custom_loss:
                others = metrics.keys() - {*labels, "accuracy", "tokens"}
                parts += [f"{key} {np.mean(metrics[key]):.4f}" for key in sorted(others)]
        parts += [f"{name} {value:.1%}" for name, value in accuracies.items()]
        if parts:
            say(f"step {step:,}: {', '.join(parts)}")

    def _log_evaluation(self, row: dict[str, Any], benchmarks: tuple[str, ...]) -> None:
        """Log an evaluation. A step that is evaluated again keeps one line, with the new scores."""

        def is_earlier(old: dict[str, Any]) -> bool:
            return old["step"] == row["step"] and "loss" not in old and "epoch" not in old

        earlier = {name: old[name] for old in filter(is_earlier, self._rows) for name in old}
        # Other devices sum in another order, so the loss may differ a little.
        is_same = math.isclose(earlier.get("eval_loss", 0), row.get("eval_loss", 0), rel_tol=1e-5)
        if earlier and is_same and all(earlier.get(name) == row[name] for name in benchmarks):
            return
        if earlier:
            self._rows = [old for old in self._rows if not is_earlier(old)]
            self._journals["metrics"].drop(is_earlier)
        self._log({k: v for k, v in earlier.items() if not k.startswith(benchmarks)} | row)

    def predictions(self, step: int, records: list[dict[str, str]]) -> None:
        """Report what the model generates for a few validation examples."""
        # A decoder's prediction follows from the end of its input.
        ends = ("image",) if self._run.cfg.model.encoder_layers else ("input",)
        for record in records:
            lines = (f"  {k:<11}{_one_line(text, end=k in ends)}\n" for k, text in record.items())
            say("".join(lines))
        if not (records and hosts.is_first()):
            return
        if all(row["step"] != step for row in self._journals["predictions"].earlier):
            for record in records:
                self._journals["predictions"].add({"step": step} | record)
            self._tracker.log_predictions(step, records)
