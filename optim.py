"""Optimizers and learning-rate schedules, assembled from optax, and float16's loss scale.

optax runs outside the shard_map, where a sharded array still counts as one. Inside it, clipping,
Adafactor and Muon would each take their norms over a shard.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from plaintrain import trees
from plaintrain.settings import OptimConfig
from plaintrain.trees import Params, ParamSpec

# --- Schedules ---


class Schedule(NamedTuple):
    """A schedule's numbers. The step takes them as arguments, so others compile nothing again."""

    peak: Any
    warmup: Any
    start: Any  # of the decay
    length: Any
    floor: Any


def schedule(cfg: OptimConfig, steps: int) -> Schedule:
    """For a run of `steps`. One that is shorter than its warm-up simply ends while climbing."""
    warmup = max(cfg.warmup_steps, 1)
    start = max(warmup, round(steps * (1 - cfg.decay_fraction)) * (cfg.schedule == "wsd"))
    length = max(steps - start, 1)
    lr, floor = np.float32(cfg.lr), np.float32(cfg.final_lr_ratio)
    return Schedule(lr, np.int32(warmup), np.int32(start), np.int32(length), floor)


def learning_rate(cfg: OptimConfig, numbers: Schedule, done: ArrayLike) -> Array:
    """The rate of the update that follows `done` updates."""
    (peak, warmup, start, length, floor), update = numbers, jnp.asarray(done) + 1
    since = jnp.maximum(update - start, 0)
    share = jnp.minimum(since / length, 1)
    decay = {
        "constant": 1,
        "cosine": floor + (1 - floor) * (1 + jnp.cos(jnp.pi * share)) / 2,
        "linear": floor + (1 - floor) * (1 - share),
        "wsd": floor + (1 - floor) * (1 - share),
        "inverse_sqrt": jnp.sqrt(warmup / (warmup + since)),
    }[cfg.schedule]
    return peak * jnp.minimum(update / warmup, 1) * decay


# --- Optimizers ---


def _each_layer(spec: ParamSpec, function: Callable) -> Callable:
    """`function` of each layer and expert by itself: optax would take norms across a stack."""
    for _ in range(spec.outer_axes):
        function = jax.vmap(function)
    return function


def _adaptive_clip(cfg: OptimConfig, table: Params) -> optax.GradientTransformation:
    clip = optax.adaptive_grad_clip(cfg.agc_clip, cfg.agc_eps)

    def clip_leaf(spec: ParamSpec, grad: Array, param: Array) -> Array:
        return _each_layer(spec, clip.update)(grad, optax.EmptyState(), param)[0]

    return optax.stateless(lambda grads, params: jax.tree.map(clip_leaf, table, grads, params))


def _adafactor(table: Params) -> optax.GradientTransformation:
    """Without its scaling by the weights' size, so that a rate means what it does for AdamW."""
    one = optax.chain(optax.scale_by_factored_rms(), optax.clip_by_block_rms(1.0))

    def init(params: Params) -> Params:
        return jax.tree.map(lambda spec, w: _each_layer(spec, one.init)(w), table, params)

    def update(grads: Params, state: Params, params: Params) -> tuple[Params, Params]:
        def update_leaf(spec: ParamSpec, *leaf: Any) -> Any:
            return _each_layer(spec, one.update)(*leaf)

        pairs = jax.tree.map(update_leaf, table, grads, state, params)
        updates = jax.tree.map(lambda _, pair: pair[0], table, pairs)
        return updates, jax.tree.map(lambda _, pair: pair[1], table, pairs)

    return optax.GradientTransformation(init, update)


def _muon(
    cfg: OptimConfig, table: Params, mesh: Mesh | None, bf16: bool
) -> optax.GradientTransformation:
    """Orthogonalised momentum for each of the blocks' matrices, and Adam for all else."""

    def last_two_axes(matrices: Params) -> Params:
        return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(-2, -1), matrices)

    def direction(spec: ParamSpec, momentum: Any) -> Any:
        """With a root mean square of about 0.2, so that one rate serves both parts."""
        if spec.role != "matrix":
            return momentum
        update = orthogonalised(momentum.astype("bfloat16" if bf16 else "float32"), spec, mesh)
        return update.astype(jnp.float32) * 0.2 * max(spec.shape[-2:]) ** 0.5

    # optax keeps the momentum, and scales each matrix of it to a norm of 1.
    momenta = optax.contrib.scale_by_muon(
        ns_steps=0, beta=cfg.muon_momentum, weight_dimension_numbers=last_two_axes
    )
    directions = optax.stateless(lambda each, _: jax.tree.map(direction, table, each))
    matrices = optax.chain(momenta, directions)
    parts = {"muon": matrices, "adam": optax.scale_by_adam(cfg.beta1, cfg.beta2, cfg.eps)}
    labels = jax.tree.map(lambda spec: "muon" if spec.role == "matrix" else "adam", table)
    return optax.partition(parts, labels)


def make_optimizer(
    cfg: OptimConfig, table: Params, rate: Any, mesh: Mesh | None = None, bf16: bool = False
) -> optax.GradientTransformation:
    """The optimizer for those parameters of `table` that are not frozen, at this update's `rate`.

    Muon divides its products among the devices of `mesh`, and may take them in `bf16`.
    """
    table = trees.trainable(table, table)
    direction = {
        "adamw": optax.scale_by_adam(cfg.beta1, cfg.beta2, cfg.eps),
        "sgd_agc": _adaptive_clip(cfg, table),
        "lion": optax.scale_by_lion(cfg.beta1, cfg.beta2),
        "adafactor": _adafactor(table),
        "muon": _muon(cfg, table, mesh, bf16),
    }[cfg.name]
    decays = jax.tree.map(lambda spec: spec.role in ("matrix", "embedding"), table)
    at_rate = optax.scale_by_learning_rate(lambda _: rate)

    def at_own_rates(updates: Params, state: Any, params: Any = None) -> tuple[Any, Any]:
        return at_rate.update(jax.tree.map(lambda spec, x: spec.rate * x, table, updates), state)

    # The names are the keys of the optimizer's state in a checkpoint.
    return optax.named_chain(
        ("clip", optax.clip_by_global_norm(cfg.clip_norm) if cfg.clip_norm else optax.identity()),
        ("direction", direction),
        ("decay", optax.add_decayed_weights(cfg.weight_decay, decays)),
        ("rate", optax.GradientTransformation(at_rate.init, at_own_rates)),
    )


# --- Muon's products: the Newton-Schulz iteration, with each matrix on one device ---


# N matrices, of all layers and experts; R rows; C columns

_A, _B, _C = 3.4445, -4.7750, 2.0315  # Keller Jordan's


def _iterated(x_NRC: Array) -> Array:
    """Matrices of norm 1, with their singular values brought near to 1."""
    tall = x_NRC.shape[1] > x_NRC.shape[2]
    for _ in range(5):
        gram = x_NRC.mT @ x_NRC if tall else x_NRC @ x_NRC.mT
        wide, eye = gram.astype(jnp.float32), jnp.eye(gram.shape[1])
        factor = (_A * eye + _B * wide + _C * (gram @ gram).astype(jnp.float32)).astype(gram.dtype)
        x_NRC = x_NRC @ factor if tall else factor @ x_NRC
    return x_NRC


def _among_copies(x_NRC: Array, axes: tuple[str, ...]) -> Array:
    """Devices along `axes` hold the same matrices. Each takes a few, and all get the results."""
    own = math.ceil(len(x_NRC) / lax.axis_size(axes))
    if own == len(x_NRC):
        return _iterated(x_NRC)
    numbers = lax.axis_index(axes) * own + jnp.arange(own)  # Those past the last are dropped.
    results = _iterated(x_NRC.at[numbers].get(mode="fill", fill_value=0))
    return lax.psum(jnp.zeros_like(x_NRC).at[numbers].set(results, mode="drop"), axes)


def orthogonalised(x: Array, spec: Any, mesh: Mesh | None) -> Array:
    """`_iterated` on the matrices of the parameter `spec`, which lie on `mesh` as that says."""
    if mesh is None or mesh.size == 1:
        return _iterated(x.reshape(-1, *x.shape[-2:])).reshape(x.shape)
    partition = spec.partition(mesh.shape.get("fsdp", 1), mesh.shape.get("tensor", 1))
    splits = {name: axis - x.ndim + 3 for axis, name in enumerate(partition) if name}

    @jax.shard_map(mesh=mesh, in_specs=partition, out_specs=partition, check_vma=False)
    def on_each_device(shard: Array) -> Array:
        count, ways = math.prod(shard.shape[:-2]), math.prod(mesh.shape[name] for name in splits)
        x_NRC = shard.reshape(count, *shard.shape[-2:])
        x_NRC = jnp.pad(x_NRC, [(0, -count % ways), (0, 0), (0, 0)])
        for name, axis in splits.items():  # From a part of every matrix to the whole of a few.
            x_NRC = lax.all_to_all(x_NRC, name, 0, axis, tiled=True)
        x_NRC = _among_copies(x_NRC, tuple(name for name in mesh.axis_names if name not in splits))
        for name, axis in reversed(splits.items()):
            x_NRC = lax.all_to_all(x_NRC, name, axis, 0, tiled=True)
        return x_NRC[:count].reshape(shard.shape)

    return on_each_device(x)


# --- The loss scale ---


class LossScale(NamedTuple):
    """The factor that lifts the gradients into float16's range."""

    value: Array
    streak: Array  # updates since the value last changed
    skipped: Array  # updates lost to overflows so far


def init_loss_scale(cfg: OptimConfig) -> LossScale:
    """The scale before the first update."""
    return LossScale(jnp.float32(cfg.loss_scale), jnp.int32(0), jnp.int32(0))


def adapt_loss_scale(
    cfg: OptimConfig, scale: LossScale, metrics: dict[str, Array]
) -> tuple[LossScale, dict[str, Array]]:
    """Half after an overflow, double after long enough without one; and `metrics`, saying so."""
    # An overflow is ordinary as long as a lower scale could mend it.
    is_finite, can_fall = jnp.isfinite(metrics["objective"]), scale.value > 1
    overflowed = is_finite & can_fall & ~jnp.isfinite(metrics["grad_norm"])
    grows = scale.streak + 1 >= cfg.loss_scale_interval
    new = LossScale(
        value=scale.value * jnp.where(overflowed, 0.5, jnp.where(grows, 2, 1)),
        streak=jnp.where(overflowed | grows, 0, scale.streak + 1),
        skipped=scale.skipped + overflowed,
    )
    return new, metrics | {
        "loss_scale": scale.value,
        "overflowed": overflowed,
        "skipped_updates": new.skipped,
    }
