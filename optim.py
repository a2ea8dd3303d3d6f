"""Optimizers and learning-rate schedules, assembled from optax, and float16's loss scale.

optax runs outside the shard_map, where a sharded array still counts as one. Inside it, clipping,
Adafactor and Muon would each take their norms over a shard.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from config import OptimConfig
from model import Params, ParamSpec
from plaintrain.nn import muon

# --- Schedules ---


def learning_rate(cfg: OptimConfig, steps: int, done: ArrayLike) -> Array:
    """The rate of the update that follows `done` updates, in a run of `steps`.

    The warm-up ignores `steps`, so a run that is shorter than it simply ends while climbing.
    """
    update, peak = jnp.asarray(done) + 1, max(cfg.warmup_steps, 1)
    start = max(peak, round(steps * (1 - cfg.decay_fraction))) if cfg.schedule == "wsd" else peak
    length = max(steps - start, 1)
    decay = {
        "constant": optax.constant_schedule(1.0),
        "cosine": optax.cosine_decay_schedule(1.0, length, cfg.final_lr_ratio),
        "linear": optax.linear_schedule(1.0, cfg.final_lr_ratio, length),
        "wsd": optax.linear_schedule(1.0, cfg.final_lr_ratio, length),
        "inverse_sqrt": lambda since: jnp.sqrt(peak / (peak + since)),
    }[cfg.schedule]
    return cfg.lr * jnp.minimum(update / peak, 1) * decay(jnp.maximum(update - start, 0))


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
        update = muon.orthogonalised(momentum.astype("bfloat16" if bf16 else "float32"), spec, mesh)
        return update.astype(jnp.float32) * 0.2 * max(spec.shape[-2:]) ** 0.5

    matrices = (
        optax.chain(  # optax keeps the momentum, and scales each matrix of it to a norm of 1.
            optax.contrib.scale_by_muon(
                ns_steps=0, beta=cfg.muon_momentum, weight_dimension_numbers=last_two_axes
            ),
            optax.stateless(lambda momenta, _: jax.tree.map(direction, table, momenta)),
        )
    )
    parts = {"muon": matrices, "adam": optax.scale_by_adam(cfg.beta1, cfg.beta2, cfg.eps)}
    labels = jax.tree.map(lambda spec: "muon" if spec.role == "matrix" else "adam", table)
    return optax.partition(parts, labels)


def _trained(table: Params, tree: Params) -> Params:
    """`tree` without what `table` freezes."""
    return {
        name: _trained(part, tree[name]) if isinstance(part, dict) else tree[name]
        for name, part in table.items()
        if not all(spec.frozen for spec in jax.tree.leaves(part))
    }


def _merged(tree: Params, part: Params) -> Params:
    """`tree` with the arrays that `part` has, at any depth."""
    inner = {k: _merged(tree.get(k, {}), v) for k, v in part.items() if isinstance(v, dict)}
    return tree | part | inner


def _without_frozen(table: Params, inner: Any) -> optax.GradientTransformation:
    """Unlike optax.masked, this leaves no placeholders in the state, which checkpoints hold."""

    def update(grads: Params, state: Any, params: Params) -> tuple[Params, Any]:
        updates, state = inner.update(_trained(table, grads), state, _trained(table, params))
        return _merged(optax.tree.zeros_like(grads), updates), state

    return optax.GradientTransformation(lambda params: inner.init(_trained(table, params)), update)


def make_optimizer(
    cfg: OptimConfig, table: Params, steps: int, mesh: Mesh | None = None, bf16: bool = False
) -> optax.GradientTransformation:
    """The optimizer for the parameters that `table` declares, over a run of `steps`.

    Muon divides its products among the devices of `mesh`, and may take them in `bf16`.
    """
    if any(spec.frozen for spec in jax.tree.leaves(table)):
        inner = make_optimizer(cfg, _trained(table, table), steps, mesh, bf16)
        return _without_frozen(table, inner)
    direction = {
        "adamw": optax.scale_by_adam(cfg.beta1, cfg.beta2, cfg.eps),
        "sgd_agc": _adaptive_clip(cfg, table),
        "lion": optax.scale_by_lion(cfg.beta1, cfg.beta2),
        "adafactor": _adafactor(table),
        "muon": _muon(cfg, table, mesh, bf16),
    }[cfg.name]
    decays = jax.tree.map(lambda spec: spec.role in ("matrix", "embedding"), table)
    # The names are the keys of the optimizer's state in a checkpoint.
    return optax.named_chain(
        ("clip", optax.clip_by_global_norm(cfg.clip_norm) if cfg.clip_norm else optax.identity()),
        ("direction", direction),
        ("decay", optax.add_decayed_weights(cfg.weight_decay, decays)),
        ("rate", optax.scale_by_learning_rate(lambda done: learning_rate(cfg, steps, done))),
    )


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
    overflowed = (
        jnp.isfinite(metrics["loss"]) & ~jnp.isfinite(metrics["grad_norm"]) & (scale.value > 1)
    )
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
