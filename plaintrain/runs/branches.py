"""A new branch gets a checkpoint of its own and the logs up to it, so that its parent may go."""

from dataclasses import replace
from typing import Any

from jax.sharding import Mesh

import checkpoint
from config import UserError
from plaintrain.runs import folders
from plaintrain.runs.progress import Progress, restorable
from plaintrain.runs.setup import Run
from plaintrain.system import hosts, storage


def _is_unchanged(run: Run, record: dict[str, Any]) -> bool:
    names = {name: record["config"].get(name) for name in ("branch", "init")}
    cfg = replace(run.cfg, batch_size=run.batch_size, **names)
    has_other_rows = run.fingerprints != record["fingerprints"] or run.data.is_mended
    return not (has_other_rows or folders.differences(cfg, record["config"]))


def copy_start(run: Run, mesh: Mesh, into: checkpoint.Checkpoints, shapes: Any) -> None:
    """An unchanged branch is the same run, so it also gets the best step and the patience used."""
    assert run.origin and run.origin.record and run.origin.step is not None
    cfg, folder, record, step = run.cfg, run.origin.folder, run.origin.record, run.origin.step
    with hosts.failing_together():
        for name in "metrics.jsonl", "predictions.jsonl":
            if hosts.is_first() and (folder / name).exists():
                storage.write(run.out / name, (folder / name).read_bytes())

    like = restorable(cfg, shapes)
    state, progress = checkpoint._restore(folder / "checkpoints" / str(step), like, mesh)
    if not _is_unchanged(run, record):
        kept = ["tokens"] + ["epoch_loss_sum", "epoch_tokens"] * (run.data_start != step)
        progress = {name: progress[name] for name in kept if name in progress}
        progress["split"] = run.data.name
    if run.steps and Progress.from_json(progress).out_of_patience(cfg):
        raise UserError(
            f"{folder} stopped early at step {step:,}; give its branch more --patience."
        )
    best = progress.get("best_step")
    if best != step and best in checkpoint._steps(folder / "checkpoints"):
        into.save(best, *checkpoint._restore(folder / "checkpoints" / str(best), like, mesh))
    into.save(step, state, progress, keep=best)
    into.check(wait=True)
