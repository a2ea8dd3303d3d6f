"""The state that a run starts from, what its checkpoints hold, and what it ends with."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import jax
from jax.sharding import Mesh

import checkpoint
import convert
import model
import optim
import utils
from checkpoint import Checkpoints
from plaintrain import fingerprint, trees
from plaintrain.hf import adapters
from plaintrain.inputs.tokenizer import save_tokenizer
from plaintrain.nn import lora
from plaintrain.nn.custom_loss import CustomLoss
from plaintrain.perf import memory
from plaintrain.runs import folders, models
from plaintrain.runs.setup import Run
from plaintrain.settings import Config, ModelConfig, UserError
from plaintrain.system import hosts, storage
from plaintrain.system.console import say, singular


@dataclass(kw_only=True)
class Counters:
    """A checkpoint carries them, so that a resumed run counts and stops as an unbroken one."""

    tokens: int = 0  # targets so far
    epoch_loss_sum: float = 0.0
    epoch_tokens: int = 0
    starting_loss: float | None = None  # The starting weights are no result, and do not compete.
    latest_loss: float | None = None
    best_loss: float | None = None
    best_step: int | None = None
    earlier_best_step: int | None = None  # on a validation set that the run no longer has
    evaluations_since_best: int | None = None
    evaluation_due: bool | None = None
    peak: list[Any] | None = None  # the highest loss since the last logged row, and its step
    split: str | None = None  # a hash of the one that the losses are of
    fingerprint: list[float] | None = None  # of what the code computed; see fingerprint.py

    @classmethod
    def from_json(cls, counters: dict[str, Any]) -> Self:
        """A program may have saved counters of its own beside these."""
        return cls(**{name: counters[name] for name in asdict(cls()) if name in counters})

    def to_json(self) -> dict[str, Any]:
        """The fields that have a value."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    @property
    def is_fresh(self) -> bool:
        """Whether no loss is known on the held-out rows."""
        return self.starting_loss is None and self.best_loss is None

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
        """Return the step whose checkpoint is kept beside the latest."""
        return (self.best_step or self.earlier_best_step) if cfg.keep_best else None

    def out_of_patience(self, cfg: Config) -> bool:
        """Whether the run should end here."""
        return 0 < cfg.patience <= (self.evaluations_since_best or 0)


def stored(cfg: Config, state: Any) -> Any:
    """Return what a checkpoint holds of `state`: everything but the weights that LoRA freezes."""
    if not cfg.model.lora_rank:
        return state
    return replace(state, params=trees.trainable(model.param_table(cfg.model), state.params))


# --- The start ---


def _load(weights: models.Named, net: ModelConfig, mesh: Mesh) -> Any:
    """Load `weights` into their shards. A text model lacks the vision tables."""
    shardings = utils.shardings(model.param_table(net), net, mesh)
    codes = weights.config(net, verify=False).vision_codes and net.vision_codes
    return weights.params(replace(net, vision_codes=codes), shardings)


def _fresh(run: Run, init_state: Callable) -> Any:
    """Return the state at step 0, with the weights of --init if there are any."""
    net = run.cfg.model
    weights = run.origin and run.origin.weights
    params = _load(weights, net, run.mesh) if weights else {}
    if weights and net.lora_rank and _needs_a_copy(run, weights):
        extras = run.text.tokenizer, run.generation, run.codebook
        convert.export(run.out / models.BASE, params, lora.base(net), *extras)
    state = init_state(run.cfg, run.mesh, params)
    memory.wait_for(state)
    return state


def with_frozen_model(run: Run, init_state: Callable) -> CustomLoss | None:
    """Return the run's custom loss, with the weights of its frozen model on the devices."""
    loss = run.custom_loss
    if loss is None or loss.frozen_cfg is None:
        return loss
    if run.teacher and run.teacher.weights:
        params = _load(run.teacher.weights, loss.frozen_cfg, run.mesh)
    else:  # The run starts from random weights, and the same seed gives them again.
        params = jax.jit(lambda: init_state(run.cfg, run.mesh).params)()
    return replace(loss, frozen_params=params)


def _needs_a_copy(run: Run, base: models.Named) -> bool:
    """A checkpoint may be deleted, and peft cannot load it. A branch copies its parent's copy."""
    is_a_copy = bool(run.cfg.branch) and base.folder.name == models.BASE
    may_go = isinstance(base, models.Saved) or is_a_copy
    return may_go and hosts.exchange(not models.kept_base(run.out))[0]


def _copy_from_parent(run: Run, into: Checkpoints, like: Any) -> None:
    """So that the parent may go. An unchanged branch is the same run, and keeps its best."""
    assert run.origin and run.origin.record
    folder, record, step = run.origin.folder, run.origin.record, run.origin.step
    with hosts.failing_together():
        for name in "metrics.jsonl", "predictions.jsonl":
            if hosts.is_first() and (folder / name).exists():
                storage.write(run.out / name, (folder / name).read_bytes())

    state, counters = checkpoint.restore(folder / "checkpoints" / str(step), like, run.mesh)
    fingerprint.verify(record.config.model, counters.get("fingerprint"), f"{folder}@{step}")
    cfg = replace(run.cfg, branch=record.config.branch, init=record.config.init)
    has_other_rows = run.fingerprints != record.fingerprints or not _has_this_split(
        run, counters.get("split")
    )
    if has_other_rows or folders.differences(cfg, record.config):
        kept = ["tokens"] + ["epoch_loss_sum", "epoch_tokens"] * (run.data_start != step)
        counters = {name: counters[name] for name in kept if name in counters}
        counters |= {"split": run.split.name, "fingerprint": fingerprint.of_this_code(cfg.model)}
    if run.steps and Counters.from_json(counters).out_of_patience(cfg):
        raise UserError(f"{folder} stopped early at step {step:,}; give more --patience.")
    best = counters.get("best_step")
    if best != step and best in checkpoint.saved_steps(folder / "checkpoints"):
        into.save(best, *checkpoint.restore(folder / "checkpoints" / str(best), like, run.mesh))
    into.save(step, state, counters, keep=best)
    into.check(wait=True)


def _has_this_split(run: Run, name: str | None) -> bool:
    """Return whether losses on the split `name` compare with the run's. "" has always been its."""
    return run.split.name in ("", name)


def _on_these_rows(run: Run, counters: Counters) -> Counters:
    """Forget the losses on another validation set, but not which checkpoint was the best."""
    if _has_this_split(run, counters.split):
        return replace(counters, split=run.split.name)
    outcome = "Its best validation loss starts afresh."
    if not run.eval_sets:
        outcome = "It has no validation set, so it will export its last weights."
    if best := counters.kept_step(run.cfg):
        outcome += f" The checkpoint of step {best:,}, its best so far, is kept."
    say(f"This run continues with different batches (see CHANGELOG.md). {outcome}")
    return Counters(tokens=counters.tokens, split=run.split.name, earlier_best_step=best)


def _start(
    run: Run, checkpoints: Checkpoints, init_state: Callable, shapes: Any
) -> tuple[Any, Counters]:
    """The latest sound checkpoint, else a fresh state."""
    # Under --precision auto, whether there is a loss scale depends on the device.
    cfg, scale = run.cfg, optim.init_loss_scale(run.cfg.optim)
    like = replace(stored(cfg, shapes), loss_scale=scale)
    if checkpoints.latest is None and cfg.branch:
        _copy_from_parent(run, checkpoints, like)
    if checkpoints.latest is None:
        return _fresh(run, init_state), Counters(split=run.split.name)
    if 0 < run.steps < checkpoints.latest:
        raise UserError(
            f"{run.out} has done {checkpoints.latest:,} steps, more than the {run.steps:,} asked "
            "for. Ask for more to extend it, or give another --out for a new run."
        )
    state, counters = checkpoints.restore_latest(like, run.mesh)
    fingerprint.verify(cfg.model, counters.get("fingerprint"), str(run.out))
    if cfg.model.lora_rank:
        state = replace(state, params=trees.merged(_fresh(run, init_state).params, state.params))
    scale = state.loss_scale or jax.device_put(scale, state.step.sharding)
    state = replace(state, loss_scale=scale if utils.is_fp16(cfg, run.mesh) else None)
    return state, _on_these_rows(run, Counters.from_json(counters))


@contextmanager
def opened(run: Run, init_state: Callable) -> Iterator[tuple[Checkpoints, Any, Counters]]:
    """The run's checkpoints, and where it goes on. Inside, a lack of memory gets advice."""
    shapes = utils.shapes_of(partial(init_state, run.cfg, run.mesh), run.cfg.model, run.mesh)
    kept_every = folders.kept_every(run.out, run.cfg)
    with (
        memory.on_memory(run.mesh),
        Checkpoints(run.out / "checkpoints", kept_every) as checkpoints,
    ):
        state, counters = _start(run, checkpoints, init_state, shapes)
        counters.fingerprint = fingerprint.of_this_code(run.cfg.model)
        yield checkpoints, state, counters


# --- The end ---


@dataclass(frozen=True)
class _Saved:
    """It stands in for the state of a checkpoint, and reads only the fields that are asked for."""

    _run: Run
    _checkpoints: Checkpoints
    _step: int
    _last: Any

    def __getattr__(self, name: str) -> Any:
        like = getattr(stored(self._run.cfg, self._last), name)
        found = self._checkpoints.restore_field(self._step, name, like)
        return trees.merged(self._last.params, found) if name == "params" else found


def _why_it_stays(run: Run, result: dict[str, Any], gone: int | None, has_trained: bool) -> str:
    """Unless the user asks, a model that is exported never gives way to one that may be worse."""
    record = folders.read_record(run.out) if hosts.is_first() else None
    if not (record and run.cfg.keep_best and (run.out / "model/config.json").exists()):
        return ""
    if (before := record.result).get("step") == 0:
        return ""
    if gone:
        return f"The best checkpoint, of step {gone:,}, is gone"
    if not (_has_this_split(run, before.get("split")) or has_trained):
        return "No step has been made since the batches changed"
    losses = before.get("eval_loss"), result["eval_loss"]
    if before.get("split") == result["split"] and None not in losses and losses[0] < losses[1]:
        return f"Step {before['step']:,} had a lower held-out loss"
    return ""


def _export_adapter(run: Run, params: Any) -> None:
    """It names a base that peft can load, and has the model's tokenizer and settings beside it."""
    name, folder, earlier = run.cfg.init or "", run.out / "adapter", None
    if ((kept := run.out / models.BASE) / "config.json").exists():
        name = str(storage.resolved(kept))
    elif run.origin and isinstance(base := run.origin.weights, models.Exported):
        if Path(name).expanduser().is_dir() or "://" in name:
            name = str(base.folder.resolve())
        if earlier := adapters.read(base.folder) if base.adapted else None:
            name = convert.base_name(base.folder)
    name, _, revision = (name, "", "") if Path(name).is_absolute() else name.partition("@")
    convert.export_adapters(folder, params, run.cfg.model, name or None, revision or None, earlier)
    with hosts.failing_together():
        if hosts.is_first():
            save_tokenizer(run.text.tokenizer, folder)
            settings = "generation_config.json"
            storage.copy(run.out / "model" / settings, folder / settings)


def export(
    run: Run, saved: Checkpoints, last: Any, counters: Counters, final_weights: Callable, start: int
) -> None:
    """The best step's `final_weights`, after a start at the step `start`. All hosts call this."""
    cfg, folder, step = run.cfg, run.out / "model", int(last.step)
    if run.only_evaluates or (start and not run.steps):
        return
    if counters.out_of_patience(cfg):
        cause = f"{counters.evaluations_since_best} evaluations with no lower held-out loss"
        say(singular(f"Stopped early at step {step:,}: {cause}."))
    best = (cfg.keep_best and counters.best_step) or step
    gone, best = (None, best) if best == step or saved.has(best) else (best, step)
    loss = counters.best_loss if best == counters.best_step else counters.latest_loss
    result = {"step": best, "eval_loss": loss, "split": run.split.name}
    if cause := hosts.exchange(_why_it_stays(run, result, gone, step > start))[0]:
        say(f"{cause}, so {folder} stays as it is. --no-keep-best exports the last weights.")
        return
    if gone:
        say(f"The best checkpoint, of step {gone:,}, is gone, so the last weights are exported.")
    elif best != step:
        say(f"Exporting step {best:,}, whose held-out loss is the lowest of the steps': {loss:.4f}")

    params = final_weights(last if best == step else _Saved(run, saved, best, last))
    convert.export(folder, params, cfg.model, run.text.tokenizer, run.generation, run.codebook)
    if cfg.model.lora_rank:
        _export_adapter(run, params)
    before = counters.starting_loss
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
