"""Train a transformer: the step, the loop and the command line.

python train.py --preset bart_tiny
"""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, P, lax
from jax.sharding import Mesh

import data
import model
import optim
import utils
from config import parse_args
from model import Batch
from plaintrain import trees
from plaintrain.inputs.tokenizer import Tokenizer
from plaintrain.nn import gradient_release, tuning
from plaintrain.nn.objectives import Loss, Objective
from plaintrain.nn.objectives import Predictions as Predictions
from plaintrain.perf import check, memory, plan
from plaintrain.runs import batches, states
from plaintrain.runs.progress import Outcome, Progress
from plaintrain.runs.setup import Run, open_run
from plaintrain.settings import Config
from plaintrain.system import console, hosts
from plaintrain.trees import Params

Metrics = dict[str, Array]

_INIT, _DROPOUT = 0, 1  # These keep the random streams apart.

# --- The state ---


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class State:
    """All that an update changes. Under FSDP, a device holds a shard of each large array."""

    params: Params
    opt_state: Any
    step: Array  # updates done
    loss_scale: optim.LossScale | None = None  # only in fp16
    outcome: ClassVar[Outcome]  # only on the one that `train` gives back


def final_weights(state: State) -> Params:
    """Those that are evaluated and exported."""
    return state.params


def init_state(cfg: Config, mesh: Mesh, params: Params | None = None) -> State:
    """The state before the first update, with `params`. What those lack is made in its shards."""
    table = model.param_table(cfg.model)

    @jax.jit
    def init(given: Params, seed: Array) -> State:
        key = jax.random.fold_in(jax.random.key(seed), _INIT)
        params = trees.merged(model.init_params(cfg.model, key), given)
        optimizer = optim.make_optimizer(cfg.optim, table, rate=0)
        state = State(
            params=params,
            opt_state=optimizer.init(trees.trainable(table, params)),
            step=jnp.int32(0),
            loss_scale=optim.init_loss_scale(cfg.optim) if utils.is_fp16(cfg, mesh) else None,
        )
        return utils.placed(state, cfg.model, mesh)

    given = jax.device_put(params or {}, utils.shardings(params or {}, cfg.model, mesh))
    return init(given, np.int32(cfg.seed))


# --- The step ---


def micro_batches(cfg: Config, rows: Any) -> Any:
    """A device's rows, with a first axis to scan over."""
    return jax.tree.map(lambda x: x.reshape(cfg.micro_batches, -1, *x.shape[1:]), rows)


def as_own(mesh: Mesh, weight: Array, partition: P) -> Array:
    """Mark a weight as this device's own.

    Otherwise autodiff adds up its gradients across the copies by itself, and the pmean after that
    would be N times too large.
    """
    return lax.pcast(weight, utils.copy_axes(mesh, partition), to="varying")


def mean_over_devices(mesh: Mesh, grad: Array, partition: P) -> Array:
    """Along an axis that splits the weight, the backward pass has summed over them already."""
    summed = math.prod(mesh.shape[axis] for axis in partition if axis)
    return lax.pmean(grad, utils.copy_axes(mesh, partition)) / summed


def device_gradients(
    cfg: Config, mesh: Mesh, params: Params, rows: tuple[Batch, Array], counts: Metrics, factor: Any
) -> tuple[Params, Metrics]:
    """Inside the shard_map: from one device's weights, rows and dropout keys to the mean."""
    table, compute = model.param_table(cfg.model), utils.compute(cfg, mesh)
    partitions = utils.partitions(table, mesh)
    params = jax.tree.map(partial(as_own, mesh), params, partitions)
    weights = trees.trainable(table, params)

    def loss(weights: Params, batch: Batch, keys: Array) -> tuple[Array, Metrics]:
        whole = trees.merged(params, weights)
        total, sums = model.objective(whole, cfg.model, batch, compute, keys, counts)
        return total * factor, sums

    def accumulate(grads: Params, micro_batch: tuple) -> tuple[Params, Metrics]:
        more, sums = jax.grad(loss, has_aux=True)(weights, *micro_batch)
        return optax.tree.add(grads, more), sums

    with utils.matmul_precision(cfg, mesh):
        grads, sums = lax.scan(accumulate, optax.tree.zeros_like(weights), micro_batches(cfg, rows))
    sums = lax.psum(jax.tree.map(lambda each: each.sum(0), sums), mesh.axis_names)
    partitions = trees.trainable(table, partitions)
    grads = jax.tree.map(partial(mean_over_devices, mesh), grads, partitions)
    return grads, sums


def gradients(
    cfg: Config, mesh: Mesh, params: Params, batch: Batch, key: Array, loss_scale: Any = 1.0
) -> tuple[Params, Metrics]:
    """Of the mean loss over all targets of `batch`, for what is not frozen; and what to log."""
    table = model.param_table(cfg.model)
    partitions = utils.partitions(table, mesh)
    on_all_devices = jax.shard_map(
        partial(device_gradients, memory.fitted(cfg, mesh, batch), mesh),
        mesh=mesh,
        in_specs=(partitions, utils.row_sharding(mesh).spec, P(), P()),
        out_specs=(trees.trainable(table, partitions), P()),
        check_vma=utils.can_check(cfg, mesh),
    )
    # Devices and micro-batches hold different numbers of targets, so a mean of their means would
    # be wrong. Each divides its sum by the same count instead: the targets of an average device.
    counts = model.count_targets(cfg.model, batch)
    share = jnp.maximum(counts["tokens"], 1) / mesh.size
    keys = jax.random.split(key, len(batch.weights))
    grads, sums = on_all_devices(params, (batch, keys), counts, loss_scale / share)
    grads = jax.tree.map(lambda grad: grad / loss_scale, grads)
    return grads, model.means(cfg.model, sums | counts)


def update(
    cfg: Config, mesh: Mesh, rate: Array, state: State, grads: Params, sound: Array
) -> State:
    """The optimizer's step, outside the shard_map. If not `sound`, it only counts."""
    table, bf16 = model.param_table(cfg.model), utils.precision(cfg, mesh) == "bf16"
    optimizer = optim.make_optimizer(cfg.optim, table, rate, mesh, bf16)

    def take(weights: Params, opt_state: Any) -> tuple[Params, Any]:
        updates, opt_state = optimizer.update(grads, opt_state, weights)
        return optax.apply_updates(weights, updates), opt_state

    def skip(weights: Params, opt_state: Any) -> tuple[Params, Any]:
        return weights, opt_state | {"rate": jax.tree.map(lambda n: n + 1, opt_state["rate"])}

    with jax.named_scope("optimizer"):
        weights = trees.trainable(table, state.params)
        weights, opt_state = tuning.cond(mesh, sound, take, skip, weights, state.opt_state)
    return replace(state, params=trees.merged(state.params, weights), opt_state=opt_state)


def measure(params: Params, grad_norms: Params) -> Metrics:
    """More to log. `grad_norms` has a norm for each weight, or for each layer of it."""
    own = params | {"frozen": ()}  # without the second model of a program's loss
    metrics = {"param_norm": optax.tree.norm(optax.tree.cast(own, jnp.float32))}
    return metrics


def train_step(
    cfg: Config, mesh: Mesh, state: State, batch: Batch, seed: Any, schedule: optim.Schedule
) -> tuple[State, Metrics]:
    """One update."""
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), _DROPOUT), state.step)
    rate = optim.learning_rate(cfg.optim, schedule, state.step)
    if cfg.gradient_release:  # The whole gradient never exists.
        state, metrics, grad_norms = gradient_release.update(cfg, mesh, rate, state, batch, key)
    else:
        scale = state.loss_scale.value if state.loss_scale else 1
        grads, metrics = gradients(cfg, mesh, state.params, batch, key, scale)
        grad_norms = trees.norms(model.param_table(cfg.model), grads)
        metrics["grad_norm"] = optax.tree.norm(grads)
        # Both numbers come from all devices, so all take the update or all leave it out.
        sound = jnp.isfinite(metrics["objective"]) & jnp.isfinite(metrics["grad_norm"])
        state = update(cfg, mesh, rate, state, grads, sound)
    if state.loss_scale:
        loss_scale, metrics = optim.adapt_loss_scale(cfg.optim, state.loss_scale, metrics)
        state = replace(state, loss_scale=loss_scale)
    metrics |= {"learning_rate": rate} | measure(state.params, grad_norms)
    state = replace(state, step=state.step + 1)
    return utils.placed((state, metrics), cfg.model, mesh)


def swept(cfg: Config, steps: int) -> dict[str, Any]:
    """What a sweep changes. A step that is given these is compiled once for all their values."""
    return {"seed": np.int32(cfg.seed), "schedule": optim.schedule(cfg.optim, steps)}


def make_train_step(cfg: Config, mesh: Mesh, steps: int | None = None) -> Any:
    """`train_step(state, batch)`, compiled. It reuses the memory of the state that it is given.

    Without the run's `steps`, it takes what is `swept` as arguments too.
    """
    step = partial(train_step, cfg, mesh, **({} if steps is None else swept(cfg, steps)))
    return jax.jit(step, donate_argnums=0, compiler_options=utils.compiler_options(mesh))


def make_eval_step(cfg: Config, mesh: Mesh) -> Callable[[Params, Batch], Metrics]:
    """A batch's sums without dropout, and as "tokens" the count to divide them by."""
    partitions = utils.partitions(model.param_table(cfg.model), mesh)
    compute = utils.compute(cfg, mesh)
    inputs = partitions, utils.row_sharding(mesh).spec, P()

    @jax.shard_map(mesh=mesh, in_specs=inputs, out_specs=P(), check_vma=utils.can_check(cfg, mesh))
    def device_sums(params: Params, batch: Batch, counts: Metrics) -> Metrics:
        params = jax.tree.map(partial(as_own, mesh), params, partitions)
        objective = partial(model.objective, params, cfg.model, compute=compute, counts=counts)
        with utils.matmul_precision(cfg, mesh):
            _, sums = lax.map(objective, micro_batches(cfg, batch))
        return lax.psum(jax.tree.map(lambda each: each.sum(0), sums), mesh.axis_names)

    @jax.jit
    def eval_step(params: Params, batch: Batch) -> Metrics:
        counts = model.count_targets(cfg.model, batch)
        return device_sums(params, batch, counts) | counts

    return eval_step


# --- The loop ---


def evaluate(run: Run, eval_step: Callable, weights: Params, progress: Progress) -> None:
    """Log the means over all targets of each held-out set, unless a signal cuts that short."""
    means = []
    for rows in run.eval_sets:
        sums, count = dict[str, Any](), math.ceil(rows.count / run.batch_size)
        with console.progress_bar("evaluating", count, unit="batch", leave=False) as bar:
            for batch in run.eval_batches(rows):
                if progress.is_interrupted():
                    return
                for name, value in eval_step(weights, batch).items():
                    sums[name] = sums.get(name, 0) + np.array(value, float)
                bar.set_postfix_str(f"loss {sums['loss'] / max(sums['tokens'], 1):.3f}", False)
                bar.update()
        means.append(model.means(run.cfg.model, sums))
    progress.log_eval(weights, means)


def loop(run: Run, state: State, progress: Progress) -> State:
    """Update `state` until the run's length or its patience is used up, or a signal comes."""
    train_step, eval_step = make_train_step(run.cfg, run.mesh), make_eval_step(run.cfg, run.mesh)
    numbers = jax.device_put(swept(run.cfg, run.steps), jax.NamedSharding(run.mesh, P()))
    if progress.step == 0 < run.steps:  # A loss at once, since all held-out rows can take minutes.
        progress.log_first(eval_step, final_weights(state))
    if progress.should_evaluate():
        evaluate(run, eval_step, final_weights(state), progress)
    if progress.should_predict():
        progress.predict(final_weights(state))

    for batch in progress.batches():
        state, metrics = train_step(state, batch, **numbers)
        progress.log(metrics)  # It reads them a step late, when the devices have other work.
        if progress.should_evaluate():
            evaluate(run, eval_step, final_weights(state), progress)
        if progress.should_save():
            progress.save(state, final_weights(state))
        if progress.should_predict():  # After the save, so that a crash here loses no steps.
            progress.predict(final_weights(state))
        if progress.should_stop():
            break
    if progress.has_unsaved_steps():
        progress.save(state, final_weights(state))
    return state


def train(
    cfg: Config,
    *,
    rows: data.Rows | None = None,
    eval_rows: data.Rows | None = None,
    tokenizer: Tokenizer | None = None,
    loss: Loss | None = None,
    frozen: str | bool = False,
    command: Sequence[str] | None = None,
) -> State:
    """Run or resume what `cfg` describes, export its best weights, and give the last state.

    docs/library.md has the other arguments, by which a program brings its own rows and loss. Ctrl-C
    saves the current step and raises KeyboardInterrupt; SIGTERM and SIGHUP raise SystemExit.
    """
    if loss:
        cfg = replace(cfg, model=replace(cfg.model, objective=Objective(loss, frozen)))
    own: Any = {"rows": rows, "eval_rows": eval_rows, "tokenizer": tokenizer}
    if cfg.show_batch is not None:
        batches.show(open_run(cfg, **own), cfg.show_batch)
    with ExitStack() as stack:
        run = open_run(cfg, holding=stack, **own)
        if cfg.jax_smi:
            stack.callback(utils.track_memory(run.local / "jax-smi"))
        checkpoints, state, counters = stack.enter_context(states.opened(run, init_state))
        with Progress(run, checkpoints, int(state.step), counters, command) as progress:
            state = loop(run, state, progress)
        states.export(run, checkpoints, state, counters, final_weights, progress.start)
    object.__setattr__(state, "outcome", progress.outcome)
    return state


def main(
    args: Sequence[str] | None = None, program: Callable | None = None, about: str | None = ""
) -> None:
    """Train as the command line says, or call `program(cfg)`. A mistake ends in one message."""
    hosts.quiet_libraries()
    with console.command(), suppress(batches.Shown):
        cfg = parse_args(args, about)
        if cfg.plan is not None and not program:
            return plan.show(cfg, init_state, make_train_step)
        hosts.connect(cfg.hosts)
        with hosts.leaving_if_one_dies(), hosts.only_first_prints():
            if cfg.check and not program:
                return check.run(cfg, init_state, gradients, make_train_step)
            (program or partial(train, command=args and [sys.argv[0], *args]))(cfg)


if __name__ == "__main__":
    main()
