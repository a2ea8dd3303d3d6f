"""The state that a launch starts from: fresh weights, a parent's checkpoint, or its own latest."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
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
from plaintrain.nn import lora
from plaintrain.nn.custom_loss import CustomLoss
from plaintrain.runs import identity, models, teachers
from plaintrain.runs.run import Run
from plaintrain.settings import Config, ModelConfig, UserError
from plaintrain.system import hosts, memory, storage
from plaintrain.system.console import say


@dataclass(kw_only=True)
class Counters:
    """What a checkpoint has besides the state, so that a resumed run counts and stops alike."""

    tokens: int = 0  # target tokens so far
    epoch_loss_sum: float = 0.0
    epoch_tokens: int = 0
    starting_loss: float | None = None  # The initial weights are no result, and do not compete.
    latest_loss: float | None = None
    best_loss: float | None = None
    best_step: int | None = None
    earlier_best_step: int | None = None  # on a validation set that the run no longer has
    evaluations_since_best: int | None = None
    evaluation_due: bool | None = None
    peak: list[Any] | None = None  # the highest loss since the last logged step, and its step
    split: str | None = None  # the name of the split that the losses are of
    split_since: int | None = None  # the step at which the run got that split, if it had another
    fingerprint: list[float] | None = None  # of what the code computed; see fingerprint.py
    objective_fingerprint: float | None = None

    @classmethod
    def from_json(cls, counters: dict[str, Any]) -> Self:
        """Read the counters, and ignore any that a program has saved beside them."""
        return cls(**{name: counters[name] for name in asdict(cls()) if name in counters})

    def to_json(self) -> dict[str, Any]:
        """Return the fields that have a value."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    @property
    def is_fresh(self) -> bool:
        """Whether no validation loss is known yet."""
        return self.starting_loss is None and self.best_loss is None

    def count_evaluation(self, step: int, loss: float) -> None:
        """Record a validation loss. Evaluating a finished run again does not count twice."""
        self.latest_loss = loss
        if step == 0 or (self.is_fresh and not self.evaluation_due):
            self.starting_loss = loss
        elif self.evaluation_due and (self.best_loss is None or loss < self.best_loss):
            self.best_loss = loss
            self.best_step = step
            self.evaluations_since_best = 0
        elif self.evaluation_due:
            self.evaluations_since_best = (self.evaluations_since_best or 0) + 1
        self.evaluation_due = None

    def kept_step(self, cfg: Config) -> int | None:
        """Return the step whose checkpoint is kept beside the latest."""
        return (self.best_step or self.earlier_best_step) if cfg.keep_best else None

    def out_of_patience(self, cfg: Config) -> bool:
        """Return whether the run should stop early."""
        return 0 < cfg.patience <= (self.evaluations_since_best or 0)


def stored(cfg: Config, state: Any) -> Any:
    """Return what a checkpoint holds of `state`: everything but the weights that LoRA freezes."""
    if not cfg.model.lora_rank:
        return state
    return replace(state, params=trees.trainable(model.param_table(cfg.model), state.params))


def _load(weights: models.Named, net: ModelConfig, mesh: Mesh) -> Any:
    """Load `weights` into their shards. A text model lacks the vision tables."""
    shardings = utils.shardings(model.param_table(net), net, mesh)
    if not weights.config(net, verify=False).vision_codes:
        net = replace(net, vision_codes=0)
    return weights.params(net, shardings)


def _needs_a_copy(run: Run, base: models.Named) -> bool:
    """Return whether to copy LoRA's base. A checkpoint may be deleted, and peft cannot load one."""
    is_parents_copy = bool(run.cfg.branch) and base.folder.name == adapters.BASE_COPY
    may_be_deleted = isinstance(base, models.Saved) or is_parents_copy
    return may_be_deleted and hosts.exchange(not models.kept_base(run.out))[0]


def _fresh(run: Run, init_state: Callable) -> Any:
    """Return the state at step 0, with the weights of --init if there are any."""
    net = run.cfg.model
    weights = run.origin and run.origin.weights
    params = _load(weights, net, run.mesh) if weights else {}
    if weights and net.lora_rank and _needs_a_copy(run, weights):
        assert run.origin
        tokenizer = replace(run.text.tokenizer, max_length=run.origin.trained_length)
        extras = tokenizer, run.generation, run.codebook, run.origin.base_config
        convert.export(run.out / adapters.BASE_COPY, params, lora.base(net), *extras)
    state = init_state(run.cfg, run.mesh, params)
    memory.wait_for(state)
    return state


def with_frozen_model(run: Run, init_state: Callable) -> CustomLoss | None:
    """Return the run's custom loss, with the weights of its frozen model on the devices."""
    loss = run.custom_loss
    if loss is None or loss.frozen_cfg is None:
        return loss
    weights = run.teacher and run.teacher.weights
    if run.record and run.origin and run.fingerprints["frozen"] == teachers.BRANCH_POINT:
        weights = models.Saved(run.out, run.first_step, run.record, base=run.origin.weights)
    if weights:
        return replace(loss, frozen_params=_load(weights, loss.frozen_cfg, run.mesh))
    random_params = jax.jit(lambda: init_state(run.cfg, run.mesh).params)()
    return replace(loss, frozen_params=random_params)


def _copy_from_parent(run: Run, into: Checkpoints, like: Any) -> None:
    """Copy the parent's checkpoint and logs. A branch that changes nothing also keeps its best."""
    assert run.origin and run.origin.record
    folder = run.origin.folder
    parent = run.origin.record
    step = run.origin.step
    with hosts.failing_together():
        for name in "metrics.jsonl", "predictions.jsonl":
            if hosts.is_first() and (folder / name).exists():
                storage.write(run.out / name, (folder / name).read_bytes())

    state, counters = checkpoint.restore(folder / "checkpoints" / str(step), like, run.mesh)
    models.verify_code(folder, parent.config.model, counters, f"{folder}@{step}")
    cfg = replace(run.cfg, branch=parent.config.branch, init=parent.config.init)
    is_unchanged = (
        run.fingerprints | {"branch": ""} == parent.fingerprints | {"branch": ""}
        and run.fingerprints.get("frozen") != teachers.BRANCH_POINT
        and run.split.is_named(counters.get("split"))
        and fingerprint.has_objective(cfg.model, counters.get("objective_fingerprint"))
        and not identity.differences(cfg, parent.config)
    )
    if not is_unchanged:
        kept = ["tokens", "final_weights"]
        if run.data_start != step:
            kept += ["epoch_loss_sum", "epoch_tokens"]
        counters = {name: counters[name] for name in kept if name in counters}
        counters["split"] = run.split.name
        counters["fingerprint"] = fingerprint.of_this_code(cfg.model)
    if run.steps and Counters.from_json(counters).out_of_patience(cfg):
        raise UserError(f"{folder} stopped early at step {step:,}; give more --patience.")
    best = counters.get("best_step")
    if best != step and best in checkpoint.saved_steps(folder / "checkpoints"):
        into.save(best, *checkpoint.restore(folder / "checkpoints" / str(best), like, run.mesh))
    into.save(step, state, counters, keep=best)
    into.check(wait=True)


def _for_this_split(run: Run, counters: Counters, step: int) -> Counters:
    """Forget the losses on another validation set, but not which checkpoint was the best."""
    if run.split.is_named(counters.split):
        return replace(counters, split=run.split.name)
    outcome = "Its best validation loss starts afresh."
    if not run.eval_sets:
        outcome = "It has no validation set, so it will export its last weights."
    if best := counters.kept_step(run.cfg):
        outcome += f" The checkpoint of step {best:,}, its best so far, is kept."
    say(f"This run continues with different batches (see CHANGELOG.md). {outcome}")
    return Counters(
        tokens=counters.tokens, split=run.split.name, split_since=step, earlier_best_step=best
    )


def _start(run: Run, checkpoints: Checkpoints, init_state: Callable) -> tuple[Any, Counters]:
    """Restore the latest checkpoint that is not damaged, or else return a fresh state."""
    cfg = run.cfg
    shapes = utils.shapes_of(partial(init_state, cfg, run.mesh), cfg.model, run.mesh)
    # Under --precision auto, whether a checkpoint has a loss scale depends on the device.
    scale = optim.init_loss_scale(cfg.optim)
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
    models.verify_code(run.out, cfg.model, counters, str(run.out))
    if not fingerprint.has_objective(cfg.model, counters.get("objective_fingerprint")):
        raise UserError(
            f"{run.out} was trained with a model.py that has a different loss. Give another --out "
            f"for a new run, and add --branch {run.out} to continue under this loss."
        )
    if cfg.model.lora_rank:
        state = replace(state, params=trees.merged(_fresh(run, init_state).params, state.params))
    scale = state.loss_scale or jax.device_put(scale, state.step.sharding)
    state = replace(state, loss_scale=scale if utils.is_fp16(cfg, run.mesh) else None)
    return state, _for_this_split(run, Counters.from_json(counters), int(state.step))


@contextmanager
def opened(run: Run, init_state: Callable) -> Iterator[tuple[Checkpoints, Any, Counters]]:
    """Yield the run's checkpoints, state and counters. Running out of memory gets advice."""
    assert run.record
    has_reference = run.fingerprints.get("frozen") == teachers.BRANCH_POINT
    pinned = [run.first_step] if has_reference else []
    checkpoints = Checkpoints(run.out / "checkpoints", run.record.kept_every, pinned)
    with memory.explaining_out_of_memory(run.mesh), checkpoints:
        state, counters = _start(run, checkpoints, init_state)
        counters.fingerprint = fingerprint.of_this_code(run.cfg.model)
        counters.objective_fingerprint = fingerprint.of_objective(run.cfg.model)
        yield checkpoints, state, counters
