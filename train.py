"""Train a transformer: the state, the step, the loop and the command line.

python train.py --preset bart_tiny
"""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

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
from config import parse_flags
from model import Batch
from plaintrain import trees
from plaintrain.inputs.prepared import Collator as Collator
from plaintrain.inputs.tokenizer import Tokenizer
from plaintrain.nn import gradient_release
from plaintrain.nn.custom_loss import CustomLoss, Loss
from plaintrain.nn.custom_loss import Predictions as Predictions
from plaintrain.runs import exports, setup, states
from plaintrain.runs.progress import Outcome, Progress
from plaintrain.runs.run import Run
from plaintrain.settings import Config
from plaintrain.system import console, hosts
from plaintrain.trees import Params

Metrics = dict[str, Array]

_INIT, _DROPOUT = 0, 1  # These keep the random streams apart.

# --- The state ---


@dataclass(frozen=True, kw_only=True)
class State:
    """Everything that a step changes. Under FSDP, a device holds a shard of each large array."""

    params: Params
    opt_state: Any
    step: Array  # steps done
    loss_scale: optim.LossScale | None = None  # only in fp16
    # Only the state that `train` returns has an outcome. JAX does not see this field.
    outcome: Outcome = None  # type: ignore[assignment]


jax.tree_util.register_dataclass(
    State,
    data_fields=[field.name for field in fields(State) if field.name != "outcome"],
    meta_fields=[],
    drop_fields=["outcome"],
)


def final_weights(state: State) -> Params:
    """Return the parameters to evaluate and export."""
    return state.params


def init_state(cfg: Config, mesh: Mesh, params: Params | None = None) -> State:
    """Return the state before the first step. Any parameter that `params` lacks is initialized."""
    table = model.param_table(cfg.model)

    @jax.jit  # Inside a jit, each device creates only its own shards.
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


def micro_batches(cfg: Config, batch: Any) -> Any:
    """Split a device's sequences into micro-batches, along a new first axis."""
    return jax.tree.map(lambda x: x.reshape(cfg.micro_batches, -1, *x.shape[1:]), batch)


def mark_varying(mesh: Mesh, weight: Array, partition: P) -> Array:
    """Tell JAX to treat each device's copy of a weight as a separate value.

    Otherwise autodiff would sum the gradient over the copies by itself, and `mean_over_devices`
    would return that sum instead of the mean.
    """
    return lax.pcast(weight, utils.copy_axes(mesh, partition), to="varying")


def mean_over_devices(mesh: Mesh, grad: Array, partition: P) -> Array:
    """Average a gradient over all devices.

    Along the axes that replicate the weight, this is a pmean. Along the axes that shard it, the
    backward pass has already summed the gradient, so we only divide.
    """
    shards = math.prod(mesh.shape[axis] for axis in partition if axis)
    return lax.pmean(grad, utils.copy_axes(mesh, partition)) / shards


def sum_metrics(mesh: Mesh, sums: Metrics) -> Metrics:
    """Add up each metric over the micro-batches and over all devices."""
    return lax.psum(jax.tree.map(lambda each: each.sum(0), sums), mesh.axis_names)


def gradients(
    cfg: Config,
    mesh: Mesh,
    params: Params,
    batch: Batch,
    key: Array,
    loss_scale: Any = 1.0,
    custom_loss: CustomLoss | None = None,
) -> tuple[Params, Metrics]:
    """Return the gradient of the mean loss over all target tokens, and the metrics to log."""
    table = model.param_table(cfg.model)
    compute = utils.compute(cfg, mesh)
    partitions = utils.partitions(table, mesh)
    grad_partitions = trees.trainable(table, partitions)
    # A custom loss may carry the weights of a frozen model, which are sharded too.
    weight_partitions = (partitions, custom_loss.partitions(mesh) if custom_loss else None)

    @jax.shard_map(
        mesh=mesh,
        in_specs=(weight_partitions, utils.batch_sharding(mesh).spec, P(), P()),
        out_specs=(grad_partitions, P()),
        check_vma=utils.can_check_vma(cfg, mesh),
    )
    def on_each_device(weights: Any, inputs: Any, counts: Metrics, factor: Array) -> tuple:
        params, custom_loss = jax.tree.map(partial(mark_varying, mesh), weights, weight_partitions)
        trainable = trees.trainable(table, params)

        def loss(trainable: Params, batch: Batch, keys: Array) -> tuple[Array, Metrics]:
            merged = trees.merged(params, trainable)
            total, sums = model.objective(
                merged, cfg.model, batch, compute, keys, counts, custom_loss
            )
            return total * factor, sums

        def accumulate(grads: Params, micro_batch: tuple) -> tuple[Params, Metrics]:
            more, sums = jax.grad(loss, has_aux=True)(trainable, *micro_batch)
            return optax.tree.add(grads, more), sums

        zeros = optax.tree.zeros_like(trainable)
        with utils.matmul_precision(cfg, mesh):
            grads, sums = lax.scan(accumulate, zeros, micro_batches(cfg, inputs))
        grads = jax.tree.map(partial(mean_over_devices, mesh), grads, grad_partitions)
        return grads, sum_metrics(mesh, sums)

    # Devices and micro-batches hold different numbers of targets, so a mean of their means would
    # be wrong. Instead, each divides its sum by the same count: the targets of an average device.
    counts = model.count_targets(cfg.model, batch)
    targets_per_device = jnp.maximum(counts["tokens"], 1) / mesh.size
    keys = jax.random.split(key, len(batch.tokens))  # one for each sequence's dropout
    factor = loss_scale / targets_per_device
    grads, sums = on_each_device((params, custom_loss), (batch, keys), counts, factor)
    grads = jax.tree.map(lambda grad: grad / loss_scale, grads)
    return grads, model.average_metrics(cfg.model, sums, counts)


def update(
    cfg: Config, mesh: Mesh, rate: Array, state: State, grads: Params, is_finite: Array
) -> State:
    """Apply the optimizer, outside the shard_map. Skip it if the loss or gradient is not finite."""
    table = model.param_table(cfg.model)
    is_bf16 = utils.precision(cfg, mesh) == "bf16"
    optimizer = optim.make_optimizer(cfg.optim, table, rate, mesh, is_bf16)

    def apply(weights: Params, opt_state: Any) -> tuple[Params, Any]:
        updates, opt_state = optimizer.update(grads, opt_state, weights)
        return optax.apply_updates(weights, updates), opt_state

    def skip(weights: Params, opt_state: Any) -> tuple[Params, Any]:
        # opt_state["rate"] counts the steps for the schedule, so it stays equal to state.step.
        return weights, opt_state | {"rate": jax.tree.map(lambda n: n + 1, opt_state["rate"])}

    with jax.named_scope("optimizer"):
        weights = trees.trainable(table, state.params)
        weights, opt_state = utils.cond(mesh, is_finite, apply, skip, weights, state.opt_state)
    return replace(state, params=trees.merged(state.params, weights), opt_state=opt_state)


def extra_metrics(params: Params, grad_norms: Params) -> Metrics:
    """Return more metrics to log. `grad_norms` has a norm for each layer of each weight."""
    metrics = {"param_norm": optax.tree.norm(optax.tree.cast(params, jnp.float32))}
    return metrics


def train_step(
    cfg: Config,
    mesh: Mesh,
    state: State,
    batch: Batch,
    seed: Any,
    schedule: optim.Schedule,
    custom_loss: CustomLoss | None = None,
) -> tuple[State, Metrics]:
    """Compute the gradient and update the state."""
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), _DROPOUT), state.step)
    rate = optim.learning_rate(cfg.optim, schedule, state.step)
    if cfg.gradient_release:  # Update each layer as soon as it has its gradient, and free that.
        release = gradient_release.Step(cfg, mesh, rate, mark_varying, mean_over_devices)
        state, metrics, grad_norms = release.apply(state, batch, key, custom_loss)
    else:
        scale = state.loss_scale.value if state.loss_scale else 1
        grads, metrics = gradients(cfg, mesh, state.params, batch, key, scale, custom_loss)
        grad_norms = trees.norms(model.param_table(cfg.model), grads)
        metrics["grad_norm"] = optax.tree.norm(grads)
        # Both numbers are the same on every device, so all devices make the same decision.
        is_finite = jnp.isfinite(metrics["objective"]) & jnp.isfinite(metrics["grad_norm"])
        state = update(cfg, mesh, rate, state, grads, is_finite)
    if state.loss_scale:
        loss_scale, metrics = optim.adapt_loss_scale(cfg.optim, state.loss_scale, metrics)
        state = replace(state, loss_scale=loss_scale)
    metrics["learning_rate"] = rate
    metrics |= extra_metrics(state.params, grad_norms)
    state = replace(state, step=state.step + 1)
    return utils.placed((state, metrics), cfg.model, mesh)


def hyperparameters(cfg: Config, steps: int) -> dict[str, Any]:
    """Return the seed and the schedule. They are arguments, so a new value needs no recompile."""
    return {"seed": np.int32(cfg.seed), "schedule": optim.schedule(cfg.optim, steps)}


def make_train_step(cfg: Config, mesh: Mesh, steps: int | None = None) -> Any:
    """Compile `train_step(state, batch)`, which reuses the memory of the state that it is given.

    With `steps`, the `hyperparameters` are compiled in. Without it, pass them on every call.
    """
    step = partial(train_step, cfg, mesh)
    if steps is not None:
        step = partial(step, **hyperparameters(cfg, steps))
    return jax.jit(step, donate_argnums=0, compiler_options=utils.compiler_options(mesh))


def make_eval_step(cfg: Config, mesh: Mesh) -> Any:
    """Compile a step that returns a batch's summed metrics without dropout, and their counts."""
    net = replace(cfg.model, unroll=False)  # A scan compiles faster, and evaluation is short.
    compute = utils.compute(cfg, mesh)
    partitions = utils.partitions(model.param_table(net), mesh)

    @jax.jit
    def eval_step(
        params: Params, batch: Batch, custom_loss: CustomLoss | None = None
    ) -> tuple[Metrics, Metrics]:
        weight_partitions = (partitions, custom_loss.partitions(mesh) if custom_loss else None)

        @jax.shard_map(
            mesh=mesh,
            in_specs=(weight_partitions, utils.batch_sharding(mesh).spec, P()),
            out_specs=P(),
            check_vma=utils.can_check_vma(cfg, mesh),
        )
        def on_each_device(weights: Any, batch: Batch, counts: Metrics) -> Metrics:
            params, loss = jax.tree.map(partial(mark_varying, mesh), weights, weight_partitions)

            def metrics(micro_batch: Batch) -> Metrics:
                return model.objective(params, net, micro_batch, compute, None, counts, loss)[1]

            with utils.matmul_precision(cfg, mesh):
                return sum_metrics(mesh, lax.map(metrics, micro_batches(cfg, batch)))

        counts = model.count_targets(net, batch)
        return on_each_device((params, custom_loss), batch, counts), counts

    return eval_step


# --- The loop ---


def evaluate(run: Run, eval_step: Callable, step: int, weights: Params, progress: Progress) -> bool:
    """Log the mean metrics of each validation set. Return False if a signal cut that short."""
    results = []
    for rows in run.eval_sets:
        totals = None
        count = math.ceil(rows.count / run.batch_size)
        with console.progress_bar("evaluating", count, unit="batch", leave=False) as bar:
            for batch in run.eval_batches(rows):
                if progress.interrupts.poll():
                    return False
                more = jax.tree.map(np.float64, jax.device_get(eval_step(weights, batch)))
                totals = jax.tree.map(np.add, totals, more) if totals else more
                sums, counts = totals
                bar.set_postfix_str(f"loss {sums['loss'] / max(counts['tokens'], 1):.3f}", False)
                bar.update()
        results.append(model.average_metrics(run.cfg.model, sums, counts))
    return progress.log_evaluation(step, weights, results)


def loop(run: Run, state: State, progress: Progress, custom_loss: CustomLoss | None) -> State:
    """Train until the last step, until the patience runs out, or until a signal arrives."""
    cfg = run.cfg
    counters = progress.counters
    interrupts = progress.interrupts
    train_step = make_train_step(cfg, run.mesh)
    arguments = jax.device_put(hyperparameters(cfg, run.steps), jax.NamedSharding(run.mesh, P()))
    eval_step = partial(make_eval_step(cfg, run.mesh), custom_loss=custom_loss)
    step = int(state.step)

    # Evaluate the initial weights, a finished run, or a step whose evaluation was interrupted.
    if step == 0 and run.steps > 0:  # Show a loss at once, since validation can take minutes.
        progress.log_first_loss(eval_step, final_weights(state))
    is_finished = step >= run.steps or counters.out_of_patience(cfg)
    if counters.is_fresh or counters.evaluation_due or is_finished:
        evaluated = evaluate(run, eval_step, step, final_weights(state), progress)
        if evaluated and (step > 0 or cfg.init):  # Random weights would predict only noise.
            progress.predict(step, final_weights(state))
    if step >= run.steps or counters.out_of_patience(cfg) or interrupts.poll():
        return state

    for batch in progress.batches(step):
        state, metrics = train_step(state, batch, **arguments, custom_loss=custom_loss)
        step += 1
        progress.log(step, metrics)  # It logs one step late, so that the devices stay busy.
        interrupts.poll()

        evaluated = False
        if run.is_due(step, cfg.eval_every):
            counters.evaluation_due = True  # If a signal cuts it short, the next launch repeats it.
            with progress.paused():
                evaluated = evaluate(run, eval_step, step, final_weights(state), progress)

        is_scheduled = run.is_due(step, cfg.save_every) or run.is_due(step, cfg.keep_every)
        is_best = step == counters.kept_step(cfg)
        # Also save before the first sample generation, so that a crash there loses no training.
        before_first_samples = evaluated and progress.predictions_are_untried
        if is_scheduled or is_best or before_first_samples:
            with progress.paused():
                progress.save(step, state, final_weights(state))

        if interrupts.agreed:
            break
        if evaluated:
            with progress.paused():
                progress.predict(step, final_weights(state))
        if counters.out_of_patience(cfg):
            break

    if step > progress.saved_step:
        with progress.paused():
            progress.save(step, state, final_weights(state))
    return state


def open_run(cfg: Config, mesh: Mesh | None = None, **options: Any) -> Run:
    """Join the hosts, tokenize the data, and start the run that `cfg` describes or find it again.

    If you have edited the model or the step, this first compares the step's gradients with those
    of your model in float32, on one device and with dense attention.
    """
    return setup.open_run(cfg, mesh, gradients=gradients_to_check, **options)


def gradients_to_check(cfg: Config, mesh: Mesh, params: Params, *inputs: Any) -> Params:
    """Return the gradient that a training step would use. --check and `open_run` compare it."""
    if cfg.gradient_release:
        release = gradient_release.Step(cfg, mesh, 0.0, mark_varying, mean_over_devices)
        return release.gradients(params, *inputs[:2])
    return gradients(cfg, mesh, params, *inputs)[0]


def train(
    cfg: Config,
    *,
    rows: data.Rows | None = None,
    eval_rows: data.Rows | None = None,
    tokenizer: Tokenizer | None = None,
    collator: Collator | None = None,
    loss: Loss | None = None,
    frozen: str | bool = False,
    command: Sequence[str] | None = None,
) -> State:
    """Run or resume what `cfg` describes, export its best weights, and return the last state.

    docs/library.md explains the other arguments, with which a program brings its own data and loss.
    Ctrl-C and SIGTERM end the program as usual, but only after the current step is saved.
    """
    with ExitStack() as stack:
        run = open_run(
            cfg,
            holding=stack,
            rows=rows,
            eval_rows=eval_rows,
            tokenizer=tokenizer,
            collator=collator,
            custom_loss=CustomLoss(loss, frozen) if loss else None,
        )
        if cfg.show_batch is not None:
            from plaintrain.tools import show_batch

            show_batch.show(run, cfg.show_batch)
            return State(params={}, opt_state=None, step=jnp.int32(0))
        if cfg.jax_smi:
            stack.callback(utils.track_memory(run.local / "jax-smi"))
        checkpoints, state, counters = stack.enter_context(states.opened(run, init_state))
        custom_loss = states.with_frozen_model(run, init_state)
        start = int(state.step)
        with Progress(run, checkpoints, start, counters, command) as progress:
            state = loop(run, state, progress, custom_loss)
        exports.export(run, checkpoints, state, counters, final_weights, start)
    return replace(state, outcome=progress.outcome())


def main(
    args: Sequence[str] | None = None,
    program: Callable | None = None,
    about: str | None = "",
    **own_flags: Any,
) -> None:
    """Train as the command line says, or call `program(cfg, **own_flags)`.

    A program's --help shows `about`, and `own_flags` are the defaults of its extra flags.
    A user's error prints one message, without a traceback.
    """
    from plaintrain.tools import check, plan  # Only the command line needs these tools.

    hosts.quiet_libraries()
    with console.command():
        cfg, own_values = parse_flags(args, about, own_flags)
        if cfg.plan is not None and not program:
            plan.show(cfg, init_state, make_train_step)
            return
        hosts.connect(cfg.hosts)
        with hosts.leaving_if_one_dies(), hosts.only_first_prints():
            if program:
                program(cfg, **own_values)
            elif cfg.check:
                check.run(cfg, init_state, gradients_to_check, make_train_step)
            else:
                train(cfg, command=[sys.argv[0], *args] if args else None)


if __name__ == "__main__":
    main()
