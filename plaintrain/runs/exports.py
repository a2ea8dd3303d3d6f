"""Export a finished run's best weights into OUT/model, and its LoRA adapter into OUT/adapter."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import checkpoint
import convert
from checkpoint import Checkpoints
from plaintrain import trees
from plaintrain.hf import adapters
from plaintrain.inputs import cache
from plaintrain.inputs.tokenizer import save_tokenizer
from plaintrain.runs import folders, migrations, model_card, models, states
from plaintrain.runs.run import Run
from plaintrain.runs.states import Counters
from plaintrain.settings import UserError
from plaintrain.system import hosts, storage
from plaintrain.system.console import say, singular


@dataclass(frozen=True)
class _SavedState:
    """A stand-in for a checkpoint's state, which reads only the fields that are asked for."""

    _run: Run
    _checkpoints: Checkpoints
    _step: int
    _last: Any

    def __getattr__(self, name: str) -> Any:
        like = getattr(states.stored(self._run.cfg, self._last), name)
        found = self._checkpoints.restore_field(self._step, name, like)
        return trees.merged(self._last.params, found) if name == "params" else found


def _reason_to_keep(run: Run, result: dict[str, Any], lost: int | None, has_trained: bool) -> str:
    """Return why an earlier export must not be replaced by one that may be worse, or ""."""
    record = folders.read_record(run.out) if hosts.is_first() else None
    if not (record and run.cfg.keep_best and (run.out / "model/config.json").exists()):
        return ""
    earlier = record.result
    if earlier.get("step") == 0:
        return ""
    if lost:
        return f"The best checkpoint, of step {lost:,}, is gone"
    if not (run.split.is_named(earlier.get("split")) or has_trained):
        return "No step has been made since the batches changed"
    losses = earlier.get("eval_loss"), result["eval_loss"]
    if earlier.get("split") == result["split"] and None not in losses and losses[0] < losses[1]:
        return f"Step {earlier['step']:,} had a lower validation {run.selection_metric}"
    return ""


def _export_adapter(run: Run, params: Any) -> None:
    """Export the adapter with the name and digest of a base that peft can load, and a tokenizer."""
    folder = run.out / "adapter"
    kept = models.kept_base(run.out)
    base = kept or (run.origin and run.origin.weights)
    name = run.cfg.init or ""
    earlier = None
    if isinstance(base, models.Exported):
        if kept:
            name = str(storage.resolved(run.out / adapters.BASE_COPY))
        elif Path(name).expanduser().is_dir() or "://" in name:
            name = str(base.folder.resolve())
        if earlier := adapters.read(base.folder) if base.adapted else None:
            name = convert.base_name(base.folder)
    revision = ""
    if not Path(name).is_absolute():
        name, _, revision = name.partition("@")
    convert.export_adapters(folder, params, run.cfg.model, name or None, revision or None, earlier)
    with hosts.failing_together(slow=True):
        if hosts.is_first():
            if base:
                adapters.write_base(
                    folder, convert.weights_digest(run.cfg, base.folder, adapted=False)
                )
            save_tokenizer(run.text.tokenizer, folder)
            storage.copy(
                run.out / "model/generation_config.json", folder / "generation_config.json"
            )


def _write_card(run: Run, card: str) -> str | None:
    """Write the model card and return its hash, unless the user has written or edited one."""
    path = run.out / "model/README.md"
    record = folders.read_record(run.out)
    written = record.result.get("card") if record else None
    if path.exists() and cache.digest(path.read_bytes().hex()) != written:
        return None
    storage.write(path, card)
    return cache.digest(card.encode().hex())


def _remember_export(run: Run, new_step: int) -> None:
    """Record which checkpoint an export was, before it is replaced.

    Other runs may know it by a digest that the checkpoint does not have: that of LoRA's merged
    weights, or one from an earlier release.
    """
    record = folders.read_record(run.out)
    step = record and record.result.get("step")
    if (
        not (record and step)
        or step == new_step
        or not (run.cfg.model.lora_rank or migrations.is_old(record))
    ):
        return
    with suppress(UserError):
        folder = convert.find_model(str(run.out / "model"))
        digests = (
            convert.weights_digest(run.cfg, folder),
            migrations.old_model_digest(run.cfg, folder, True),
        )
        exports = record.earlier_exports | dict.fromkeys(digests, step)
        folders.update_record(run.out, earlier_exports=exports)


def export(
    run: Run, saved: Checkpoints, last: Any, counters: Counters, final_weights: Callable, start: int
) -> None:
    """Export the best step's `final_weights`. The launch began at step `start`, and ends at `last`.

    All hosts call this.
    """
    cfg = run.cfg
    folder = run.out / "model"
    metric = f"validation {run.selection_metric}"
    last_step = int(last.step)
    if run.only_evaluates or (start and not run.steps):
        return
    if counters.out_of_patience(cfg):
        cause = f"{counters.evaluations_since_best} evaluations with no lower {metric}"
        say(singular(f"Stopped early at step {last_step:,}: {cause}."))

    step = (cfg.keep_best and counters.best_step) or last_step
    lost = None
    if step != last_step and not saved.has(step):
        lost = step
        step = last_step
    loss = counters.best_loss if step == counters.best_step else counters.latest_loss
    result = {"step": step, "eval_loss": loss, "split": run.split.name}
    if reason := hosts.exchange(_reason_to_keep(run, result, lost, last_step > start))[0]:
        say(f"{reason}, so {folder} stays as it is. --no-keep-best exports the last weights.")
        return
    if lost:
        say(f"The best checkpoint, of step {lost:,}, is gone, so the last weights are exported.")

    with hosts.failing_together(slow=True):
        if hosts.is_first():
            _remember_export(run, step)
    params = final_weights(last if step == last_step else _SavedState(run, saved, step, last))
    tokenizer = run.text.tokenizer
    if step == 0:  # These weights have seen none of this run's sequences.
        tokenizer = replace(tokenizer, max_length=run.origin.trained_length if run.origin else None)
    base_config = run.origin.base_config if run.origin else None
    model_type = convert.export(
        folder, params, cfg.model, tokenizer, run.generation, run.codebook, base_config
    )
    if cfg.model.lora_rank:
        _export_adapter(run, params)
    initial = counters.starting_loss
    is_worse = loss is not None and initial is not None and initial < loss
    result |= {"starting_loss": initial, "worse_than_start": is_worse}
    tokens = counters.tokens
    if step != last_step:
        tokens = checkpoint.header(run.out / "checkpoints" / str(step))["progress"]["tokens"]
    with hosts.failing_together():
        if hosts.is_first():
            result["card"] = _write_card(run, model_card.text(run, model_type, step, tokens, loss))
            folders.update_record(run.out, result=result)

    line = f"The model is in {folder}"
    if loss is not None:
        line += f" (step {step:,}, {metric} {loss:.4f})"
    if is_worse:
        line += f". It is worse than the starting weights, which had {initial:.4f}."
    say(line)
