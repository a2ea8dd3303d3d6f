"""A new branch gets a checkpoint of its own and the logs up to it, so that its parent may go."""

from dataclasses import replace
from typing import Any

from jax.sharding import Mesh

import checkpoint
from plaintrain.runs import folders
from plaintrain.runs.progress import restorable
from plaintrain.runs.setup import Run
from plaintrain.system import hosts, storage

_COUNTS = ("tokens", "epoch_loss_sum", "epoch_tokens")


def _is_unchanged(run: Run, record: dict[str, Any]) -> bool:
    cfg = replace(run.cfg, batch_size=run.batch_size, branch=record["config"].get("branch"))
    has_other_settings = folders.differences(cfg, record["config"])
    return not has_other_settings and run.fingerprints == record["fingerprints"]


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
        progress = {name: value for name, value in progress.items() if name in _COUNTS}
    best = progress.get("best_step")
    if best != step and best in checkpoint._steps(folder / "checkpoints"):
        into.save(best, *checkpoint._restore(folder / "checkpoints" / str(best), like, mesh))
    into.save(step, state, progress, keep=best)
    into.check(wait=True)
