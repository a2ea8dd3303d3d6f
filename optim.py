"""Optimizers and learning-rate schedules, assembled from optax, and fp16's loss scale.

optax runs outside the shard_map, where a sharded array still counts as one array. Inside the
shard_map, clipping, Adafactor and Muon would each take their norms over only a shard.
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
    """A schedule's numbers. They are arguments of the step, so changing them does not recompile."""

    peak: Any
    warmup_steps: Any
    decay_start: Any
    decay_steps: Any
    final_ratio: Any


def schedule(cfg: OptimConfig, steps: int) -> Schedule:
    """Return the schedule for a run of `steps`. A very short run ends during its warmup."""
    warmup_steps = max(cfg.warmup_steps, 1)
    decay_start = warmup_steps
    if cfg.schedule == "wsd":
        decay_start = max(warmup_steps, round(steps * (1 - cfg.decay_fraction)))
    return Schedule(
        peak=np.float32(cfg.lr),
        warmup_steps=np.int32(warmup_steps),
        decay_start=np.int32(decay_start),
        decay_steps=np.int32(max(steps - decay_start, 1)),
        final_ratio=np.float32(cfg.final_lr_ratio),
    )


def learning_rate(cfg: OptimConfig, numbers: Schedule, steps_done: ArrayLike) -> Array:
    """Return the learning rate of the step that comes after `steps_done` steps."""
    peak, warmup_steps, decay_start, decay_steps, final_ratio = numbers
    step = jnp.asarray(steps_done) + 1
    steps_into_decay = jnp.maximum(step - decay_start, 0)
    progress = jnp.minimum(steps_into_decay / decay_steps, 1)
    decay = {
        "constant": 1,
        "cosine": final_ratio + (1 - final_ratio) * (1 + jnp.cos(jnp.pi * progress)) / 2,
        "linear": final_ratio + (1 - final_ratio) * (1 - progress),
        "wsd": final_ratio + (1 - final_ratio) * (1 - progress),
        "inverse_sqrt": jnp.sqrt(warmup_steps / (warmup_steps + steps_into_decay)),
    }[cfg.schedule]
    return peak * jnp.minimum(step / warmup_steps, 1) * decay


# --- Optimizers ---


def _each_layer(spec: ParamSpec, function: Callable) -> Callable:
    """Map `function` over layers and experts, so that optax takes no norm across a whole stack."""
    for _ in range(spec.outer_axes):
        function = jax.vmap(function)
    return function


def _adaptive_clip(cfg: OptimConfig, table: Params) -> optax.GradientTransformation:
    """Return adaptive gradient clipping (AGC), applied to each layer and expert separately."""
    clip = optax.adaptive_grad_clip(cfg.agc_clip, cfg.agc_eps)

    def clip_leaf(spec: ParamSpec, grad: Array, param: Array) -> Array:
        return _each_layer(spec, clip.update)(grad, optax.EmptyState(), param)[0]

    return optax.stateless(lambda grads, params: jax.tree.map(clip_leaf, table, grads, params))


def _adafactor(table: Params) -> optax.GradientTransformation:
    """Return Adafactor without parameter scaling, so that its learning rate is like AdamW's."""
    factored = optax.chain(optax.scale_by_factored_rms(), optax.clip_by_block_rms(1.0))

    def init(params: Params) -> Params:
        return jax.tree.map(lambda spec, w: _each_layer(spec, factored.init)(w), table, params)

    def update(grads: Params, state: Params, params: Params) -> tuple[Params, Params]:
        def update_leaf(spec: ParamSpec, *leaf: Any) -> Any:
            return _each_layer(spec, factored.update)(*leaf)

        pairs = jax.tree.map(update_leaf, table, grads, state, params)
        updates = jax.tree.map(lambda _, pair: pair[0], table, pairs)
        return updates, jax.tree.map(lambda _, pair: pair[1], table, pairs)

    return optax.GradientTransformation(init, update)


def _muon(
    cfg: OptimConfig, table: Params, mesh: Mesh | None, bf16: bool
) -> optax.GradientTransformation:
    """Return Muon: orthogonalized momentum for the blocks' matrices, and Adam for the rest."""

    def last_two_axes(matrices: Params) -> Params:
        return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(-2, -1), matrices)

    def direction(spec: ParamSpec, momentum: Any) -> Any:
        """Return an update with an RMS of about 0.2, so that Adam's learning rate suits it too."""
        if spec.role != "matrix":
            return momentum
        update = _orthogonalize(momentum.astype("bfloat16" if bf16 else "float32"), spec, mesh)
        return update.astype(jnp.float32) * 0.2 * max(spec.shape[-2:]) ** 0.5

    # optax keeps the momentum, and scales each momentum matrix to a norm of 1.
    momenta = optax.contrib.scale_by_muon(
        ns_steps=0, beta=cfg.muon_momentum, weight_dimension_numbers=last_two_axes
    )
    directions = optax.stateless(lambda updates, _: jax.tree.map(direction, table, updates))
    matrices = optax.chain(momenta, directions)
    parts = {"muon": matrices, "adam": optax.scale_by_adam(cfg.beta1, cfg.beta2, cfg.eps)}
    labels = jax.tree.map(lambda spec: "muon" if spec.role == "matrix" else "adam", table)
    return optax.partition(parts, labels)


def make_optimizer(
    cfg: OptimConfig, table: Params, rate: Any, mesh: Mesh | None = None, bf16: bool = False
) -> optax.GradientTransformation:
    """Return the optimizer for the trainable parameters of `table`, at the learning rate `rate`.

    Muon divides its matmuls among the devices of `mesh`. With `bf16`, it runs them in bfloat16.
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
    scale_by_lr = optax.scale_by_learning_rate(lambda _: rate)

    def scale_updates(updates: Params, state: Any, params: Any = None) -> tuple[Any, Any]:
        """Apply each parameter's own multiplier, and then the learning rate."""
        updates = jax.tree.map(lambda spec, x: spec.rate * x, table, updates)
        return scale_by_lr.update(updates, state)

    # The names are the keys of the optimizer's state in a checkpoint.
    return optax.named_chain(
        ("clip", optax.clip_by_global_norm(cfg.clip_norm) if cfg.clip_norm else optax.identity()),
        ("direction", direction),
        ("decay", optax.add_decayed_weights(cfg.weight_decay, decays)),
        ("rate", optax.GradientTransformation(scale_by_lr.init, scale_updates)),
    )


# --- Muon's matmuls: the Newton-Schulz iteration, with each matrix on one device ---


# N matrices, of all layers and experts; R rows; C columns

_A, _B, _C = 3.4445, -4.7750, 2.0315  # Keller Jordan's coefficients


def _newton_schulz(x_NRC: Array) -> Array:
    """Bring the singular values of each matrix close to 1. The matrices must have a norm of 1."""
    is_tall = x_NRC.shape[1] > x_NRC.shape[2]
    for _ in range(5):
        gram = x_NRC.mT @ x_NRC if is_tall else x_NRC @ x_NRC.mT
        gram_fp32 = gram.astype(jnp.float32)
        eye = jnp.eye(gram.shape[1])
        factor = _A * eye + _B * gram_fp32 + _C * (gram @ gram).astype(jnp.float32)
        factor = factor.astype(gram.dtype)
        x_NRC = x_NRC @ factor if is_tall else factor @ x_NRC
    return x_NRC


def _newton_schulz_over_replicas(x_NRC: Array, axes: tuple[str, ...]) -> Array:
    """Divide the matrices among their replicas along `axes`, and give every replica all results."""
    per_device = math.ceil(len(x_NRC) / lax.axis_size(axes))
    if per_device == len(x_NRC):
        return _newton_schulz(x_NRC)
    # An index past the last matrix reads zeros, and its result is dropped.
    indexes = lax.axis_index(axes) * per_device + jnp.arange(per_device)
    results = _newton_schulz(x_NRC.at[indexes].get(mode="fill", fill_value=0))
    return lax.psum(jnp.zeros_like(x_NRC).at[indexes].set(results, mode="drop"), axes)


def _orthogonalize(x: Array, spec: Any, mesh: Mesh | None) -> Array:
    """Orthogonalize each matrix of `x`, which is sharded over `mesh` like the parameter `spec`."""
    if mesh is None or mesh.size == 1:
        return _newton_schulz(x.reshape(-1, *x.shape[-2:])).reshape(x.shape)
    partition = spec.partition(mesh.shape.get("fsdp", 1), mesh.shape.get("tensor", 1))
    # For each mesh axis that shards `x`, this is the axis of x_NRC that it splits.
    splits = {name: axis - x.ndim + 3 for axis, name in enumerate(partition) if name}

    @jax.shard_map(mesh=mesh, in_specs=partition, out_specs=partition, check_vma=False)
    def on_each_device(shard: Array) -> Array:
        count = math.prod(shard.shape[:-2])
        shards = math.prod(mesh.shape[name] for name in splits)
        x_NRC = shard.reshape(count, *shard.shape[-2:])
        x_NRC = jnp.pad(x_NRC, [(0, -count % shards), (0, 0), (0, 0)])
        for name, axis in splits.items():  # Trade a shard of every matrix for a few whole matrices.
            x_NRC = lax.all_to_all(x_NRC, name, 0, axis, tiled=True)
        replica_axes = tuple(name for name in mesh.axis_names if name not in splits)
        x_NRC = _newton_schulz_over_replicas(x_NRC, replica_axes)
        for name, axis in reversed(splits.items()):
            x_NRC = lax.all_to_all(x_NRC, name, axis, 0, tiled=True)
        return x_NRC[:count].reshape(shard.shape)

    return on_each_device(x)


# --- The loss scale ---


class LossScale(NamedTuple):
    """The factor that lifts the gradients into fp16's range."""

    value: Array
    streak: Array  # steps since the value last changed
    skipped: Array  # steps lost to overflows so far


def init_loss_scale(cfg: OptimConfig) -> LossScale:
    """Return the loss scale for the first step."""
    return LossScale(jnp.float32(cfg.loss_scale), jnp.int32(0), jnp.int32(0))


def adapt_loss_scale(
    cfg: OptimConfig, scale: LossScale, metrics: dict[str, Array]
) -> tuple[LossScale, dict[str, Array]]:
    """Halve the loss scale after an overflow, or double it after enough steps without one.

    Return the new scale, and `metrics` with the loss scale's own metrics added.
    """
    # An overflow is routine as long as a lower scale could fix it.
    loss_is_finite = jnp.isfinite(metrics["objective"])
    can_shrink = scale.value > 1
    overflowed = loss_is_finite & can_shrink & ~jnp.isfinite(metrics["grad_norm"])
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
