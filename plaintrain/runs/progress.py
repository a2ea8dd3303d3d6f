"""What the loop keeps count of, and what follows: when to stop, and which weights to export."""

import math
import shlex
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

import optim
import utils
from checkpoint import Checkpoints
from config import Config, UserError
from model import Params, param_table
from plaintrain.nn import vision_codes
from plaintrain.runs.setup import Run
from plaintrain.system import hosts
from plaintrain.system.console import say


@dataclass(kw_only=True)
class Progress:
    """A checkpoint carries it, so that a resumed run counts and stops as an unbroken one."""

    tokens: int = 0  # targets so far
    epoch_loss_sum: float = 0.0
    epoch_tokens: int = 0
    starting_loss: float | None = None  # The starting weights are no result, and do not compete.
    best_loss: float | None = None
    best_step: int | None = None
    evaluations_since_best: int | None = None
    evaluation_due: bool | None = None

    @classmethod
    def from_json(cls, counters: dict[str, Any]) -> Self:
        """A program may have saved counters of its own beside these."""
        return cls(**{name: counters[name] for name in asdict(cls()) if name in counters})

    def to_json(self) -> dict[str, Any]:
        """The fields that have a value."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def count_update(self, loss: float, tokens: float) -> None:
        """An update that runs on into the next epoch counts for the one that it ends."""
        self.tokens += round(tokens)
        self.epoch_tokens += round(tokens)
        self.epoch_loss_sum += loss * round(tokens)

    def end_epoch(self) -> float:
        """The mean loss of the epoch that has ended."""
        mean = self.epoch_loss_sum / max(self.epoch_tokens, 1)
        self.epoch_loss_sum, self.epoch_tokens = 0.0, 0
        return mean

    def count_evaluation(self, step: int, loss: float) -> None:
        """A finished run is evaluated again though none is due, and that does not count twice."""
        if step == 0:
            self.starting_loss = loss
        elif self.evaluation_due and (self.best_loss is None or loss < self.best_loss):
            self.best_loss, self.best_step, self.evaluations_since_best = loss, step, 0
        elif self.evaluation_due:
            self.evaluations_since_best = (self.evaluations_since_best or 0) + 1
        self.evaluation_due = None

    def kept_step(self, cfg: Config) -> int | None:
        """The step whose checkpoint is kept beside the latest, and exported."""
        return self.best_step if cfg.keep_best else None

    def out_of_patience(self, cfg: Config) -> bool:
        """Whether the run should end here."""
        return 0 < cfg.patience <= (self.evaluations_since_best or 0)


class Diverged(UserError):
    """All hosts raise it at the same step."""


def checked(
    run: Run, step: int, metrics: dict[str, Any], saved: int | None, *, held_out: bool = False
) -> dict[str, Any]:
    """`metrics` as numbers and lists of them, once their step has finished.

    Every host checks that they are finite, so that all stop at the same step.
    """
    metrics = {name: np.asarray(value).tolist() for name, value in jax.device_get(metrics).items()}
    metrics, prefix = vision_codes.without_absent(metrics), "eval_" * held_out
    if metrics.get("overflowed"):
        metrics["grad_norm"] = None
    if bad := [f"{prefix}{k} is {v}" for k, v in metrics.items() if not np.isfinite(v or 0).all()]:
        mend = "--optim.lr" + " or --precision bf16" * (run.cfg.precision == "fp16")
        advice = f"There is no checkpoint yet. Try a lower {mend}, in a new --out."
        if saved:
            advice = (
                f"The last good checkpoint is {run.out / 'checkpoints' / str(saved)}. To go on "
                f"from it, give --branch {shlex.quote(f'{run.out}@{saved}')} with a lower {mend}, "
                "and a new --out or none."
            )
        raise Diverged(
            f"training diverged at step {step} ({', '.join(bad)}); nothing of it was saved. "
            + advice
        )
    return metrics


def _saved(cfg: Config, params: Params) -> Params:
    return optim._trained(param_table(cfg.model), params) if cfg.model.lora_rank else params


def stored(cfg: Config, state: Any) -> Any:
    """What a checkpoint holds of `state`: all but the weights that LoRA freezes."""
    return replace(state, params=_saved(cfg, state.params))


def restorable(cfg: Config, shapes: Any) -> Any:
    """All that a checkpoint may hold. Under --precision auto, fp16 depends on the device."""
    return replace(stored(cfg, shapes), loss_scale=optim.init_loss_scale(cfg.optim))


def with_own_scale(cfg: Config, mesh: Mesh, state: Any) -> Any:
    """A restored state, with a loss scale exactly if this start computes in fp16."""
    if utils.precision(cfg, mesh) != "fp16":
        return replace(state, loss_scale=None)
    fresh = jax.device_put(optim.init_loss_scale(cfg.optim), state.step.sharding)
    return replace(state, loss_scale=state.loss_scale or fresh)


def best_params(
    run: Run, progress: Progress, checkpoints: Checkpoints, last: Params, step: int
) -> Params | None:
    """The weights to export from a run that has ended at `step`, if any. It says which."""
    cfg = run.cfg
    best, loss, count = progress.kept_step(cfg), progress.best_loss, progress.evaluations_since_best
    if progress.out_of_patience(cfg):
        say(f"Stopped early at step {step:,}: {count} evaluations brought no lower held-out loss.")
    if (progress.starting_loss or math.inf) < (loss or 0):
        say("Warning: no step improved the held-out loss; the starting weights had a lower one.")
    if best is None or best == step:
        return last
    if (params := checkpoints.restore_params(best, _saved(cfg, last))) is None:
        gone = f"The best checkpoint, of step {best:,}, is gone, so"
        if hosts.exchange((run.out / "model/config.json").exists())[0]:  # It may be the only copy.
            say(f"{gone} the model stays as it is. --no-keep-best exports the last weights.")
            return None
        say(f"{gone} the last weights are exported.")
        return last
    say(f"Exporting step {best:,}, which had the lowest held-out loss: {loss:.4f}")
    return optim._merged(last, params)
