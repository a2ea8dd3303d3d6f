"""Optimizers and learning-rate schedules, assembled from optax."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from config import OptimConfig
from model import Params, ParamSpec


def learning_rate(cfg: OptimConfig, steps: int, done: ArrayLike) -> Array:
    """The rate of the update that follows `done` updates, in a run of `steps`.

    The warm-up ignores `steps`, so a run that is shorter than it simply ends while climbing.
    """
    update = jnp.asarray(done) + 1
    rate = cfg.lr * jnp.minimum(update / max(cfg.warmup_steps, 1), 1)
    if cfg.schedule == "cosine":
        peak = max(cfg.warmup_steps, 1)
        decay = optax.cosine_decay_schedule(1.0, max(steps - peak, 1), cfg.final_lr_ratio)
        rate *= jnp.where(update > peak, decay(update - peak), 1)
    return rate


def _adaptive_clip(cfg: OptimConfig, table: Params) -> optax.GradientTransformation:
    """Adaptive gradient clipping, layer by layer: optax alone would take norms across a stack."""
    clip = optax.adaptive_grad_clip(cfg.agc_clip, cfg.agc_eps)

    def clip_layer(grad: Array, param: Array) -> Array:
        return clip.update(grad, optax.EmptyState(), param)[0]

    def clip_leaf(spec: ParamSpec, grad: Array, param: Array) -> Array:
        return (jax.vmap(clip_layer) if spec.stacked else clip_layer)(grad, param)

    return optax.stateless(lambda grads, params: jax.tree.map(clip_leaf, table, grads, params))


def make_optimizer(cfg: OptimConfig, table: Params, steps: int) -> optax.GradientTransformation:
    """The optimizer for the parameters that `table` declares, over a run of `steps`."""
    if cfg.name == "adamw":
        direction = optax.scale_by_adam(cfg.beta1, cfg.beta2, cfg.eps)
    else:
        direction = _adaptive_clip(cfg, table)
    decays = jax.tree.map(lambda spec: spec.role in ("matrix", "embedding"), table)
    # The names are the keys of the optimizer's state in a checkpoint.
    return optax.named_chain(
        ("clip", optax.clip_by_global_norm(cfg.clip_norm) if cfg.clip_norm else optax.identity()),
        ("direction", direction),
        ("decay", optax.add_decayed_weights(cfg.weight_decay, decays)),
        ("rate", optax.scale_by_learning_rate(lambda done: learning_rate(cfg, steps, done))),
    )
