"""What the loop keeps count of, and when it stops."""

import shlex
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

import optim
import utils
from config import Config, UserError
from model import Params, param_table
from plaintrain.nn import vision_codes
from plaintrain.runs.setup import Run
from plaintrain.system.console import say


@dataclass(kw_only=True)
class Progress:
    """A checkpoint carries it, so that a resumed run counts and stops as an unbroken one."""

    tokens: int = 0  # targets so far
    epoch_loss_sum: float = 0.0
    epoch_tokens: int = 0
    starting_loss: float | None = None  # The starting weights are no result, and do not compete.
    latest_loss: float | None = None
    best_loss: float | None = None
    best_step: int | None = None
    evaluations_since_best: int | None = None
    evaluation_due: bool | None = None
    split: str | None = None  # a hash of the one that the losses are of

    @classmethod
    def from_json(cls, counters: dict[str, Any]) -> Self:
        """A program may have saved counters of its own beside these."""
        return cls(**{name: counters[name] for name in asdict(cls()) if name in counters})

    def on_the_rows_of(self, run: Run) -> Self:
        """Losses on other rows do not compare with those to come."""
        if not (self.split != run.data.name if self.split is not None else run.data.is_mended):
            return replace(self, split=run.data.name)
        outcome = "its best loss starts afresh"
        if not run.eval_rows.count:
            outcome = "nothing is left to hold out, so it will export its last weights"
        say(f"This run's rows are not as they were (see CHANGELOG.md). It goes on, and {outcome}.")
        return type(self)(tokens=self.tokens, split=run.data.name)

    @property
    def is_fresh(self) -> bool:
        """Whether no loss is known on the held-out rows."""
        return self.starting_loss is None and self.best_loss is None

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
        self.latest_loss = loss
        if step == 0 or (self.is_fresh and not self.evaluation_due):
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


def saved(cfg: Config, params: Params) -> Params:
    """Those that a checkpoint holds."""
    return optim._trained(param_table(cfg.model), params) if cfg.model.lora_rank else params


def stored(cfg: Config, state: Any) -> Any:
    """What a checkpoint holds of `state`: all but the weights that LoRA freezes."""
    return replace(state, params=saved(cfg, state.params))


def restorable(cfg: Config, shapes: Any) -> Any:
    """All that a checkpoint may hold. Under --precision auto, fp16 depends on the device."""
    return replace(stored(cfg, shapes), loss_scale=optim.init_loss_scale(cfg.optim))


def with_own_scale(cfg: Config, mesh: Mesh, state: Any) -> Any:
    """A restored state, with a loss scale exactly if this start computes in fp16."""
    if utils.precision(cfg, mesh) != "fp16":
        return replace(state, loss_scale=None)
    fresh = jax.device_put(optim.init_loss_scale(cfg.optim), state.step.sharding)
    return replace(state, loss_scale=state.loss_scale or fresh)
