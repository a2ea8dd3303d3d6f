"""Train a transformer: the step, the loop and the command line.

python train.py --preset bart_tiny
"""

import math
import sys
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import convert
import data
import model
import optim
import utils
from checkpoint import Checkpoints
from config import Config, UserError, parse_args
from model import Batch, Params
from run import Run, open_run

Metrics = dict[str, Array]

_INIT, _DROPOUT = 0, 1  # These keep the random streams apart.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class State:
    """All that an update changes. Every device holds the whole of it."""

    params: Params
    opt_state: optax.OptState
    step: Array  # updates done


# --- The step ---


def _loss_sums(
    cfg: Config, mesh: Mesh, params: Params, batch: Batch, keys: Array | None
) -> Metrics:
    bf16 = utils.precision(cfg, mesh) == "bf16"
    # Unless told otherwise, accelerators round the inputs of a float32 matmul.
    with jax.default_matmul_precision("default" if bf16 else "highest"):
        dtype = jnp.bfloat16 if bf16 else jnp.float32
        return model.loss_sums(params, cfg.model, batch, dropout_keys=keys, dtype=dtype)


def gradients(
    cfg: Config, mesh: Mesh, params: Params, batch: Batch, key: Array
) -> tuple[Params, Metrics]:
    """The gradient of the mean loss over all target tokens of `batch`, and that mean."""
    # Devices hold different numbers of targets, so a mean of their means would be wrong.
    # Each divides its sum by the same count instead: the targets of an average device.
    tokens = batch.weights.sum()
    share = jnp.maximum(tokens, 1) / mesh.size
    keys = jax.random.split(key, len(batch.weights))

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data"), P("data"), P()), out_specs=P())
    def on_each_device(params: Params, batch: Batch, keys: Array, share: Array) -> tuple:
        def loss(params: Params) -> tuple[Array, Metrics]:
            sums = _loss_sums(cfg, mesh, params, batch, keys)
            return sums["loss"] / share, {name: total / share for name, total in sums.items()}

        # Mark the weights as each device's own first. Otherwise autodiff adds up their
        # gradients across devices by itself, and the pmean would be N times too large.
        params = lax.pcast(params, "data", to="varying")
        grads, metrics = jax.grad(loss, has_aux=True)(params)
        return lax.pmean((grads, metrics), "data")

    grads, metrics = on_each_device(params, batch, keys, share)
    return grads, metrics | {"tokens": tokens}


def make_train_step(
    cfg: Config, mesh: Mesh, steps: int
) -> Callable[[State, Batch], tuple[State, Metrics]]:
    """One update in a run of `steps`. It reuses the memory of the state that it is given."""
    optimizer = optim.make_optimizer(cfg.optim, model.param_table(cfg.model), steps)

    @partial(jax.jit, donate_argnames="state", out_shardings=NamedSharding(mesh, P()))
    def train_step(state: State, batch: Batch) -> tuple[State, Metrics]:
        key = jax.random.fold_in(_key(cfg, _DROPOUT), state.step)
        grads, metrics = gradients(cfg, mesh, state.params, batch, key)
        with jax.named_scope("optimizer"):
            updates, opt_state = optimizer.update(grads, state.opt_state, state.params)
            params = optax.apply_updates(state.params, updates)
        metrics |= {
            "learning_rate": optim.learning_rate(cfg.optim, steps, state.step),
            "grad_norm": optax.tree.norm(grads),
            "param_norm": optax.tree.norm(params),
        }
        return State(params=params, opt_state=opt_state, step=state.step + 1), metrics

    return train_step


def make_eval_step(cfg: Config, mesh: Mesh) -> Callable[[Params, Batch], Metrics]:
    """A batch's sums without dropout, and as "tokens" the count to divide them by."""

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    def eval_step(params: Params, batch: Batch) -> Metrics:
        sums = _loss_sums(cfg, mesh, lax.pcast(params, "data", to="varying"), batch, None)
        return lax.psum(sums | {"tokens": batch.weights.sum()}, "data")

    return eval_step


def _key(cfg: Config, stream: int) -> Array:
    return jax.random.fold_in(jax.random.key(cfg.seed), stream)


def init_state(cfg: Config, mesh: Mesh, params: Params | None = None) -> State:
    """The state before the first update, with `params` or with fresh weights."""
    optimizer = optim.make_optimizer(cfg.optim, model.param_table(cfg.model), steps=0)

    @partial(jax.jit, out_shardings=NamedSharding(mesh, P()))
    def init(params: Params | None) -> State:
        params = params or model.init_params(cfg.model, _key(cfg, _INIT))
        return State(params=params, opt_state=optimizer.init(params), step=jnp.int32(0))

    return init(params)


# --- The loop ---


def _evaluate(run: Run, mesh: Mesh, eval_step: Callable, params: Params) -> dict[str, float]:
    """Means over the target tokens of every held-out row."""
    batches = data.prefetch(data.eval_batches(run.eval_rows, run.batch_size), mesh)
    totals: Counter = Counter()
    count = math.ceil(run.eval_rows.count / run.batch_size)
    with utils.progress_bar("evaluating", count, unit="batch", leave=False) as bar:
        for batch in batches:
            totals.update({name: total.item() for name, total in eval_step(params, batch).items()})
            bar.set_postfix_str(f"loss {totals['loss'] / max(totals['tokens'], 1):.3f}", False)
            bar.update()
    tokens = max(totals.pop("tokens"), 1)
    return {name: total / tokens for name, total in totals.items()}


def _starting_point(run: Run, mesh: Mesh, checkpoints: Checkpoints) -> tuple[State, dict | None]:
    """The latest checkpoint, else the weights of --init, else fresh ones."""
    if checkpoints.latest is None:
        params = convert.load_params(run.init_folder, run.cfg.model) if run.init_folder else None
        return init_state(run.cfg, mesh, params), None
    if 0 < run.steps < checkpoints.latest:
        raise UserError(
            f"{run.out} has done {checkpoints.latest:,} steps, more than the {run.steps:,} asked "
            "for. Ask for more to extend it, or give another --out for a new run."
        )
    shapes = jax.eval_shape(lambda: init_state(run.cfg, mesh))
    return checkpoints.restore(checkpoints.latest, shapes, mesh)


def train(cfg: Config) -> State:
    """Run or resume what `cfg` describes, and leave the result in its folder."""
    mesh = utils.make_mesh()
    run = open_run(cfg, mesh)
    cfg = run.cfg
    train_step, eval_step = make_train_step(cfg, mesh, run.steps), make_eval_step(cfg, mesh)
    if cfg.jax_smi:
        utils.track_memory(run.out / "jax-smi")

    with Checkpoints(run.out / "checkpoints") as checkpoints:
        state, progress = _starting_point(run, mesh, checkpoints)
        start = int(state.step)
        utils.print_summary(run, mesh, start)
        load = partial(data.train_batch, run.train_rows, run.batch_size, cfg.seed)
        batches = data.prefetch(map(load, range(start, run.steps)), mesh)
        unread: deque[tuple[int, Metrics]] = deque()

        with utils.Reporter(run, start, progress) as report:
            if start == 0 or start >= run.steps:
                report.evaluation(start, _evaluate(run, mesh, eval_step, state.params))
                report.start_clock()

            for step, batch in enumerate(batches, start + 1):
                state, metrics = train_step(state, batch)
                unread.append((step, metrics))
                evaluating = utils.due(step, cfg.eval_every, run.steps)
                saving = utils.due(step, cfg.save_every, run.steps)
                # To read a step's metrics is to wait for it. So they are read a step late, when
                # the devices have the next one to work on, unless the loop pauses here anyway.
                while len(unread) > (0 if evaluating or saving else 1):
                    report.update(*unread.popleft())
                if evaluating:
                    report.evaluation(step, _evaluate(run, mesh, eval_step, state.params))
                if saving:  # Last, so that a step which has a checkpoint has all its metrics.
                    checkpoints.save(step, state, report.progress)
                if evaluating or saving:
                    report.start_clock()

    convert.export(run.out / "model", state.params, cfg.model, run.text.tokenizer)
    print(f"The model is in {run.out / 'model'}")
    return state


# --- The command line ---


def main(args: Sequence[str] | None = None) -> None:
    """Train as the command line says. What a user can mend ends in one message."""
    try:
        train(parse_args(args))
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes from the latest checkpoint.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
