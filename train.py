"""Train a transformer: the step, the loop and the command line.

python train.py --preset bart_tiny
"""

import math
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, P, lax
from jax.sharding import Mesh
from jax.typing import ArrayLike

import convert
import data
import model
import optim
import utils
from checkpoint import Checkpoints
from config import Config, UserError, parse_args
from model import Batch, Params
from plaintrain.inputs import mixtures
from plaintrain.nn import gradient_release, tuning
from plaintrain.perf import advice, memory, plan
from plaintrain.runs import branches, feeding, predictions, result, scores, starts, summary
from plaintrain.runs.interrupts import Interrupts
from plaintrain.runs.progress import Progress, checked, restorable, stored, with_own_scale
from plaintrain.runs.reporter import Reporter, profiled
from plaintrain.runs.setup import Run, open_run
from plaintrain.system import console, hosts, quiet
from plaintrain.system.console import say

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


def _key(cfg: Config, stream: int) -> Array:
    return jax.random.fold_in(jax.random.key(cfg.seed), stream)


def _placed(cfg: Config, mesh: Mesh, tree: Any) -> Any:
    return lax.with_sharding_constraint(tree, utils.shardings(tree, cfg.model, mesh))


def init_state(cfg: Config, mesh: Mesh, params: Params | None = None) -> State:
    """The state before the first update, with `params`. What those lack is made in its shards."""
    optimizer = optim.make_optimizer(cfg.optim, model.param_table(cfg.model), steps=0)
    scaled = utils.precision(cfg, mesh) == "fp16"

    @jax.jit
    def init(params: Params | None) -> State:
        params = optim._merged(model.init_params(cfg.model, _key(cfg, _INIT)), params or {})
        state = State(
            params=params,
            opt_state=optimizer.init(params),
            step=jnp.int32(0),
            loss_scale=optim.init_loss_scale(cfg.optim) if scaled else None,
        )
        return _placed(cfg, mesh, state)

    return init(jax.device_put(params, utils.shardings(params, cfg.model, mesh)))


def state_shapes(cfg: Config, mesh: Mesh) -> State:
    """The state's shapes, types and shardings, without its memory."""
    shapes = jax.eval_shape(lambda: init_state(cfg, mesh))
    return jax.tree.map(
        lambda x, place: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place),
        shapes,
        utils.shardings(shapes, cfg.model, mesh),
    )


# --- The step ---


def _as_own(mesh: Mesh, weight: Array, partition: P) -> Array:
    """Mark a weight as this device's own.

    Otherwise autodiff adds up its gradients across the copies by itself, and the pmean after that
    would be N times too large.
    """
    return lax.pcast(weight, utils._copies(mesh, partition), to="varying")


def _mean_over_devices(mesh: Mesh, grad: Array, partition: P) -> Array:
    # Along an axis that splits the weight, the backward pass has summed over the devices already.
    summed = math.prod(mesh.shape[axis] for axis in partition if axis)
    return lax.pmean(grad, utils._copies(mesh, partition)) / summed


def _micro_batches(cfg: Config, rows: Any) -> Any:
    return jax.tree.map(lambda x: x.reshape(cfg.micro_batches, -1, *x.shape[1:]), rows)


def _objective(
    cfg: Config, mesh: Mesh, counts: Metrics, params: Params, batch: Batch, keys: Any = None
) -> tuple[Array, Metrics]:
    with utils.computing(cfg, mesh) as how:
        return model.objective(params, cfg.model, batch, dropout_keys=keys, how=how, counts=counts)


def gradients(
    cfg: Config, mesh: Mesh, params: Params, batch: Batch, key: Array, loss_scale: ArrayLike = 1.0
) -> tuple[Params, Metrics]:
    """The gradient of the mean loss over all target tokens of `batch`, and the means to log."""
    cfg = memory.fitted(cfg, mesh, batch)  # what to store, to unroll and to take in chunks
    # Devices and micro-batches hold different numbers of targets, so a mean of their means would
    # be wrong. Each divides its sum by the same count instead: the targets of an average device.
    counts = model.count_targets(cfg.model, batch)
    share = jnp.maximum(counts["tokens"], 1) / mesh.size
    keys = jax.random.split(key, len(batch.weights))
    partitions = utils._partitions(table := model.param_table(cfg.model), mesh)
    trained = partial(optim._trained, table)  # It leaves out what is frozen.

    @jax.shard_map(
        mesh=mesh,
        in_specs=(partitions, utils.row_sharding(mesh).spec, P(), P()),
        out_specs=(trained(partitions), P()),
        check_vma=utils._can_check(cfg, mesh),
    )
    def on_each_device(params: Params, rows: tuple, counts: Metrics, factor: ArrayLike) -> tuple:
        def loss(weights: Params, batch: Batch, keys: Array) -> tuple[Array, Metrics]:
            total, sums = _objective(cfg, mesh, counts, optim._merged(params, weights), batch, keys)
            return total * factor, sums

        def accumulate(grads: Params, micro_batch: tuple) -> tuple[Params, Metrics]:
            more, sums = jax.grad(loss, has_aux=True)(trained(params), *micro_batch)
            return optax.tree.add(grads, more), sums

        params = jax.tree.map(partial(_as_own, mesh), params, partitions)
        zeros = optax.tree.zeros_like(trained(params))
        grads, sums = lax.scan(accumulate, zeros, _micro_batches(cfg, rows))
        sums = lax.psum(jax.tree.map(lambda each: each.sum(0), sums), mesh.axis_names)
        return jax.tree.map(partial(_mean_over_devices, mesh), grads, trained(partitions)), sums

    grads, sums = on_each_device(params, (batch, keys), counts, loss_scale / share)
    grads = jax.tree.map(lambda grad: grad / loss_scale, grads)
    return optim._merged(optax.tree.zeros_like(params), grads), model._means(sums, counts)


def make_train_step(
    cfg: Config, mesh: Mesh, steps: int
) -> Callable[[State, Batch], tuple[State, Metrics]]:
    """One update in a run of `steps`. It reuses the memory of the state that it is given."""
    table = model.param_table(cfg.model)
    bf16 = utils.precision(cfg, mesh) == "bf16"
    optimizer = optim.make_optimizer(cfg.optim, optim._trained(table, table), steps, mesh, bf16)

    def update(trained: tuple, batch: Batch, key: Array, scale: ArrayLike) -> tuple[tuple, Metrics]:
        grads, metrics = gradients(cfg, mesh, trained[0], batch, key, scale)
        grads, weights = (optim._trained(table, tree) for tree in (grads, trained[0]))
        metrics["grad_norm"] = optax.tree.norm(grads)

        def take(params: Params, opt_state: Any) -> tuple[Params, Any]:
            updates, opt_state = optimizer.update(grads, opt_state, params)
            return optax.apply_updates(params, updates), opt_state

        def skip(params: Params, opt_state: Any) -> tuple[Params, Any]:
            rate = take(params, opt_state)[1]["rate"]  # The schedule goes by the step.
            return params, opt_state | {"rate": rate}

        # Both numbers come from all devices, so all take the update or all leave it out.
        finite = jnp.isfinite(metrics["loss"]) & jnp.isfinite(metrics["grad_norm"])
        with jax.named_scope("optimizer"):
            weights, opt_state = tuning.cond(mesh, finite, take, skip, weights, trained[1])
        return (optim._merged(trained[0], weights), opt_state), metrics

    @partial(jax.jit, donate_argnames="state", compiler_options=utils.compiler_options(mesh))
    def train_step(state: State, batch: Batch) -> tuple[State, Metrics]:
        key = jax.random.fold_in(_key(cfg, _DROPOUT), state.step)
        trained, scale = (state.params, state.opt_state), state.loss_scale
        if cfg.gradient_release:
            inputs = trained, batch, key, _as_own, _mean_over_devices
            fitted = memory.fitted(cfg, mesh, batch)
            trained, metrics = gradient_release.update(fitted, mesh, steps, *inputs)
        elif scale:  # fp16
            trained, metrics = update(trained, batch, key, scale.value)
            scale, metrics = optim.adapt_loss_scale(cfg.optim, scale, metrics)
        else:
            trained, metrics = update(trained, batch, key, 1)

        params, opt_state = trained
        metrics["learning_rate"] = optim.learning_rate(cfg.optim, steps, state.step)
        metrics["param_norm"] = optax.tree.norm(optax.tree.cast(params, jnp.float32))
        state = State(params=params, opt_state=opt_state, step=state.step + 1, loss_scale=scale)
        return _placed(cfg, mesh, (state, metrics))

    return train_step


def make_eval_step(cfg: Config, mesh: Mesh) -> Callable[[Params, Batch], Metrics]:
    """A batch's sums without dropout, and as "tokens" the count to divide them by."""
    partitions = utils._partitions(model.param_table(cfg.model), mesh)
    inputs = partitions, utils.row_sharding(mesh).spec, P()

    @jax.shard_map(mesh=mesh, in_specs=inputs, out_specs=P(), check_vma=utils._can_check(cfg, mesh))
    def on_each_device(params: Params, batch: Batch, counts: Metrics) -> Metrics:
        params = jax.tree.map(partial(_as_own, mesh), params, partitions)
        objective = partial(_objective, cfg, mesh, counts, params)
        _, sums = lax.map(objective, _micro_batches(cfg, batch))
        return lax.psum(jax.tree.map(lambda each: each.sum(0), sums), mesh.axis_names)

    @jax.jit
    def eval_step(params: Params, batch: Batch) -> Metrics:
        counts = model.count_targets(cfg.model, batch)
        return on_each_device(params, batch, counts) | counts

    return eval_step


# --- The loop ---


def _held_out_means(
    run: Run, mesh: Mesh, eval_step: Callable, interrupts: Interrupts, rows: Any = None
) -> Metrics | None:
    """Means over the target tokens of all held-out rows. None if a signal cuts that short."""
    if not run.eval_rows.count:
        return {}
    if (rows := rows or run.eval_rows).mixed:
        of_source = partial(_held_out_means, run, mesh, eval_step, interrupts)
        return mixtures.held_out_means(run.text.held_out, rows, of_source)
    own, totals = data.host_rows(mesh, run.batch_size), dict[str, Any]()
    batches = data.prefetch(data.eval_batches(rows, run.batch_size, only=own), mesh)
    count = math.ceil(rows.count / run.batch_size)
    with utils.progress_bar("evaluating", count, unit="batch", leave=False) as bar:
        for batch in batches:
            if interrupts.poll():
                return None
            totals = {k: totals.get(k, 0) + np.array(v, float) for k, v in eval_step(batch).items()}
            bar.set_postfix_str(f"loss {totals['loss'] / max(totals['tokens'], 1):.3f}", False)
            bar.update()
    counts = {name: totals.pop(name) for name in list(totals) if name.endswith("tokens")}
    return model._means(totals, counts)


def _loop(
    run: Run,
    mesh: Mesh,
    state: State,
    progress: Progress,
    checkpoints: Checkpoints,
    report: Reporter,
    interrupts: Interrupts,
) -> State:
    """Update `state` until the run's length or its patience is used up, or a signal comes."""
    cfg, start = run.cfg, int(state.step)
    train_step, eval_step = make_train_step(cfg, mesh, run.steps), make_eval_step(cfg, mesh)

    def read(step: int, on_devices: Metrics) -> None:
        metrics = checked(run, step, on_devices, checkpoints.latest)
        progress.count_update(metrics["loss"], metrics["tokens"])
        report.update(step, metrics, progress.tokens)
        if run.ends_epoch(step):
            report.epoch(step, progress.end_epoch())

    def evaluate(step: int) -> None:
        means = _held_out_means(run, mesh, partial(eval_step, state.params), interrupts)
        accuracies = scores.of_benchmarks(run, mesh, state.params, interrupts.poll)
        if means is None or accuracies is None:
            return
        metrics = checked(run, step, means, checkpoints.latest, held_out=True)
        report.evaluation(step, metrics, accuracies)
        if metrics:
            progress.count_evaluation(step, metrics["loss"])
            if cfg.predictions and (step or cfg.init):  # Random weights have nothing to show.
                report.predictions(step, predictions.predict(run, mesh, state.params))

    def must_stop() -> bool:
        return interrupts.poll() or progress.out_of_patience(cfg)

    if start == 0 < run.steps:  # A loss to see at once, since all held-out rows can take minutes.
        own = data.host_rows(mesh, run.batch_size)
        first = data.train_batch(run.train_rows, run.batch_size, cfg.seed, 0, only=own)
        report.first_batch(eval_step(state.params, next(data.prefetch([first], mesh))))
    is_over = start >= run.steps or progress.out_of_patience(cfg)
    if progress.is_fresh or progress.evaluation_due or is_over:
        evaluate(start)
        report.start_clock()

    unread: deque[tuple[int, Metrics]] = deque()
    end, wait = start if must_stop() else run.steps, partial(report.wait_for_batch, unread)
    batches = data.prefetch(feeding.batches(run, mesh, range(start, end)), mesh, wait)
    for step, batch in enumerate(profiled(run, batches, end - start), start + 1):
        state, metrics = train_step(state, batch)
        unread.append((step, metrics))
        due = partial(utils.due, step, last=end, ends_epoch=run.ends_epoch(step))
        evaluating, saving = due(cfg.eval_every), due(cfg.save_every) | interrupts.poll()
        # To read a step's metrics is to wait for it. So they are read a step late, when the
        # devices have the next one to work on, unless the loop pauses here anyway.
        while len(unread) > (0 if evaluating or saving else 1):
            read(*unread.popleft())
        checkpoints.check()
        if not (evaluating or saving):
            continue

        if evaluating:
            progress.evaluation_due = True  # If a signal cuts it short, the resume makes it up.
            evaluate(step)
        best, stop = progress.kept_step(cfg), must_stop()
        if saving or stop or best == step:  # Last, so that only a checked state is saved.
            report.flush()
            checkpoints.save(step, stored(cfg, state), progress.to_json(), keep=best)
        if stop:
            break
        report.start_clock()
    return state


def _fresh_state(run: Run, mesh: Mesh) -> State:
    """With the weights of --init, if there is one."""
    cfg, folder = run.cfg, run.init_folder
    shardings = utils.shardings(model.param_table(cfg.model), cfg.model, mesh)
    params = convert.load_params(folder, run.init_model, shardings) if folder else None
    advice.wait_for(state := init_state(cfg, mesh, params))
    return state


def _starting_point(run: Run, mesh: Mesh, checkpoints: Checkpoints) -> tuple[State, Progress]:
    """The latest sound checkpoint, else a fresh state."""
    cfg = run.cfg
    if checkpoints.latest is None and cfg.branch:
        branches.copy_start(run, mesh, checkpoints, state_shapes(cfg, mesh))
    if checkpoints.latest is None:
        return _fresh_state(run, mesh), Progress(split=run.data.name)
    if 0 < run.steps < checkpoints.latest:
        raise UserError(
            f"{run.out} has done {checkpoints.latest:,} steps, more than the {run.steps:,} asked "
            "for. Ask for more to extend it, or give another --out for a new run."
        )
    state, counters = checkpoints.restore_latest(restorable(cfg, state_shapes(cfg, mesh)), mesh)
    if cfg.model.lora_rank:
        state = replace(state, params=optim._merged(_fresh_state(run, mesh).params, state.params))
    return with_own_scale(cfg, mesh, state), Progress.from_json(counters).on_the_rows_of(run)


def train(
    cfg: Config,
    *,
    rows: data.Rows | None = None,
    eval_rows: data.Rows | None = None,
    command: Sequence[str] | None = None,
) -> State:
    """Run or resume what `cfg` describes, export its best weights, and give the last state.

    `rows` and `eval_rows` stand in for --data and --eval-data, and `command` for sys.argv in the
    run's record. Ctrl-C and SIGTERM save the step at hand, then raise KeyboardInterrupt and
    SystemExit.
    """
    if cfg.plan is not None:
        raise UserError("a config with a plan is not for training; give it to plan.show.")
    utils.keep_compiled_steps(cfg)
    mesh = utils.make_mesh(fsdp=cfg.mesh.fsdp, seq=cfg.mesh.seq, tensor=cfg.mesh.tensor)
    with ExitStack() as stack:
        run = open_run(cfg, mesh, holding=stack, rows=rows, eval_rows=eval_rows)
        cfg = run.cfg
        if cfg.jax_smi:
            stack.callback(utils.track_memory(run.local / "jax-smi"))
        stack.enter_context(advice.on_memory(cfg, mesh, run.batch_size, state_shapes(cfg, mesh)))
        checkpoints = stack.enter_context(Checkpoints(run.out / "checkpoints"))

        state, progress = _starting_point(run, mesh, checkpoints)
        summary.print_summary(run, mesh, start := int(state.step))
        facts = {"from_step": start, "steps": run.steps, "afresh": start > 0 and progress.is_fresh}
        starts.add(run.out, replace(cfg, batch_size=run.batch_size), command, **facts)
        with Interrupts(mesh) as interrupts, Reporter(run, start) as report:
            state = _loop(run, mesh, state, progress, checkpoints, report, interrupts)
            checkpoints.check(wait=True)
            if interrupts.agreed:
                say(f"Stopped at step {int(state.step):,}. The same command goes on from there.")

        if run.steps or not (start or run.only_evaluates):  # To evaluate writes no weights.
            result.export(run, progress, checkpoints, state.params, start, int(state.step))
    return state


# --- The command line ---


def main(args: Sequence[str] | None = None) -> None:
    """Train as the command line says. What a user can mend ends in one message."""
    quiet.libraries()
    with console.command():
        cfg = parse_args(args)
        if cfg.plan is not None:
            return plan.show(cfg, make_train_step, state_shapes)
        hosts.connect(cfg.hosts)
        with hosts.leaving_if_one_dies(), hosts.only_first_prints():
            train(cfg, command=args and [sys.argv[0], *args])


if __name__ == "__main__":
    main()
