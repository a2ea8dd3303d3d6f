"""The best evaluation so far, and when to stop waiting for a better one.

Both live in the counters that a checkpoint carries, so they survive a resume. The evaluation of
the starting weights does not take part: those are no result of the run.
"""

import math
from typing import Any

from checkpoint import Checkpoints
from config import Config
from layers import Params

Progress = dict[str, Any]


def record(progress: Progress, step: int, loss: float) -> None:
    """Count the evaluation after `step` updates."""
    if step == 0:
        progress["starting_loss"] = loss
    elif loss < progress.get("best_loss", math.inf):
        progress.update(best_loss=loss, best_step=step, evaluations_since_best=0)
    else:
        progress["evaluations_since_best"] += 1


def kept_step(cfg: Config, progress: Progress) -> int | None:
    """The step whose checkpoint is kept beside the latest, and exported."""
    return progress.get("best_step") if cfg.keep_best else None


def out_of_patience(cfg: Config, progress: Progress) -> bool:
    """Whether the run should end here."""
    return 0 < cfg.patience <= progress.get("evaluations_since_best", 0)


def best_params(
    cfg: Config, progress: Progress, checkpoints: Checkpoints, last: Params, step: int
) -> Params:
    """The weights to export from a run that has ended at `step`. It says which those are."""
    if out_of_patience(cfg, progress):
        count = progress["evaluations_since_best"]
        print(
            f"Stopped early at step {step:,}: {count} evaluations brought no lower held-out loss."
        )
    if progress.get("starting_loss", math.inf) < progress.get("best_loss", 0):
        print("Warning: no step improved the held-out loss; the starting weights had a lower one.")
    if (best := kept_step(cfg, progress)) in (None, step):
        return last
    if (params := checkpoints.restore_params(progress["best_step"], last)) is None:
        print(f"The best checkpoint, of step {best:,}, is gone, so the last weights are exported.")
        return last
    print(
        f"Exporting step {best:,}, which had the lowest held-out loss: {progress['best_loss']:.4f}"
    )
    return params
