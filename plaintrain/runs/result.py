"""Which weights a run ends with, their export, and what its record says of them."""

from pathlib import Path
from typing import Any

import convert
import optim
from checkpoint import Checkpoints
from model import Params
from plaintrain.hf import adapters
from plaintrain.runs import folders
from plaintrain.runs.progress import Progress, saved
from plaintrain.runs.setup import Run
from plaintrain.system import hosts
from plaintrain.system.console import say


def _why_it_stays(run: Run, result: dict[str, Any], gone: int | None, has_trained: bool) -> str:
    """Unless the user asks, a model that is exported never gives way to one that may be worse."""
    record = folders.read_record(run.out) if hosts.is_first() else None
    if not (record and run.cfg.keep_best and (run.out / "model/config.json").exists()):
        return ""
    if (before := record["result"]).get("step") == 0:
        return ""
    if gone:
        return f"The best checkpoint, of step {gone:,}, is gone"
    if run.data.is_mended and not (before or has_trained):
        return "No step has been made on the mended rows"
    losses = before.get("eval_loss"), result["eval_loss"]
    if before.get("split") == result["split"] and None not in losses and losses[0] < losses[1]:
        return f"Step {before['step']:,} had a lower held-out loss"
    return ""


def _base(run: Run) -> tuple[str | None, str | None]:
    """The name and the revision from which peft can load an adapter's model."""
    name, _, revision = (run.cfg.init or "").partition("@")
    if run.init_folder and (Path(str(run.cfg.init)).expanduser().is_dir() or "://" in name):
        return str(run.init_folder.resolve()), None
    return name or None, revision or None


def export(
    run: Run, progress: Progress, checkpoints: Checkpoints, last: Params, start: int, step: int
) -> None:
    """For a start that has gone from `start` to `step`. All hosts call this together."""
    cfg, folder = run.cfg, run.out / "model"
    if progress.out_of_patience(cfg):
        count = progress.evaluations_since_best
        say(f"Stopped early at step {step:,}: {count} evaluations brought no lower held-out loss.")
    best, params = progress.kept_step(cfg) or step, last
    if best != step:
        params = checkpoints.restore_params(best, saved(cfg, last))
    is_best = params is not None and best == progress.best_step
    loss = progress.best_loss if is_best else progress.latest_loss
    result = {"step": step if params is None else best, "eval_loss": loss, "split": run.data.name}
    gone = best if params is None else None
    if cause := hosts.exchange(_why_it_stays(run, result, gone, step > start))[0]:
        say(f"{cause}, so {folder} stays as it is. --no-keep-best exports the last weights.")
        return
    if params is None:
        say(f"The best checkpoint, of step {best:,}, is gone, so the last weights are exported.")
    elif best != step:
        say(f"Exporting step {best:,}, whose held-out loss is the lowest of the steps': {loss:.4f}")

    params = last if params is None or best == step else optim._merged(last, params)
    convert.export(folder, params, cfg.model, run.text.tokenizer, run.generation, run.codebook)
    if cfg.model.lora_rank:
        adapters.export(run.out / "adapter", params, cfg.model, *_base(run))
    before = progress.starting_loss
    is_worse = loss is not None and before is not None and before < loss
    with hosts.failing_together():
        if hosts.is_first():
            folders.note(run.out, result | {"starting_loss": before, "worse_than_start": is_worse})
    if is_worse:
        say(
            f"The model in {folder} is worse than the starting weights: its held-out loss is "
            f"{loss:.4f}, and theirs {before:.4f}."
        )
    else:
        say(f"The model is in {folder}")
