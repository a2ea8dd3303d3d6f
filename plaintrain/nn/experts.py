"""A mixture of experts as in Mixtral: each token goes to its best few, and none is dropped."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from attention import on_tpu
from plaintrain.nn import ring_attention
from plaintrain.settings import ModelConfig

# B batch, T length, D model width, E experts, X experts a token, A assignments (B * T * X),
# N blocks of C of them


def param_table(cfg: ModelConfig, mlp: dict[str, Any]) -> dict[str, Any]:
    """The matrices of `mlp` once for each expert, without biases, and a router with R outputs."""
    table = {}
    for name, part in mlp.items():
        w = part["weight"]
        table[name] = {"weight": replace(w, shape=(cfg.experts, *w.shape), axes=f"E{w.axes}")}
    router = replace(mlp["up"]["weight"], shape=(cfg.width, cfg.experts), axes="DR", exact=True)
    return table | {"router": {"weight": router}}


def apply(
    w: Any, cfg: ModelConfig, mlp: Callable, x_BTD: Array, segments_BT: Array, ring: int
) -> tuple[Array, Array]:
    """The experts' output, and each row's `load_balance`. `mlp` is the model's own."""
    probs_BTE, chosen_BTX = route(w["router"]["weight"], x_BTD, cfg.experts_per_token)
    balance_B = load_balance(probs_BTE, chosen_BTX, segments_BT > 0, ring)
    mlp = partial(mlp, w, cfg)
    mixed = partial(mix, lambda x_AD, sizes_E: mlp(x_AD, partial(linear, sizes_E)))
    if not on_tpu() and chosen_BTX.size >= 16 * cfg.experts:
        mixed = partial(_mix_in_blocks, mlp)
    return ring_attention.in_chunks(mixed, cfg.mlp_chunk, x_BTD, probs_BTE, chosen_BTX), balance_B


def _linear(times: Callable[[Array, Array], Array], w: Any, x: Array) -> Array:
    y = times(x, w["weight"].astype(x.dtype))
    if "lora_a" in w:
        y += times(times(x, w["lora_a"].astype(x.dtype)), w["lora_b"].astype(x.dtype))
    return checkpoint_name(y, "matmul")


def linear(sizes_E: Array, w: Any, x_AD: Array) -> Array:
    """The inputs are sorted by expert, and each expert's matrix takes `sizes_E` of them."""
    return _linear(partial(lax.ragged_dot, group_sizes=sizes_E), w, x_AD)


def route(router_DE: Array, x_BTD: Array, per_token: int) -> tuple[Array, Array]:
    """Each token's probabilities of all experts, (B, T, E), and its best ones, (B, T, X)."""
    # In full precision: rounding here would not shift the output a little, but pick other experts.
    logits_BTE = jnp.matmul(x_BTD.astype(jnp.float32), router_DE, precision="highest")
    return jax.nn.softmax(logits_BTE), lax.top_k(logits_BTE, per_token)[1]


def mix(
    mlp: Callable[[Array, Array], Array], x_BTD: Array, probs_BTE: Array, chosen_BTX: Array
) -> Array:
    """The chosen experts' outputs, weighted by their renormalised probabilities.

    `mlp` gets the inputs sorted by expert, (A, D), and how many each expert has, (E,).
    """
    (B, T, D), E, X = x_BTD.shape, probs_BTE.shape[-1], chosen_BTX.shape[-1]
    order_A = jnp.argsort(chosen_BTX.ravel())
    sizes_E = jax.nn.one_hot(chosen_BTX.ravel(), E, dtype=jnp.int32).sum(0)
    y_AD = mlp(x_BTD.reshape(B * T, D)[order_A // X], sizes_E)
    return _gated(y_AD[jnp.argsort(order_A)].reshape(B, T, X, D), probs_BTE, chosen_BTX)


def _mix_in_blocks(mlp: Callable, x_BTD: Array, probs_BTE: Array, chosen_BTX: Array) -> Array:
    """`mix` for a device on which a ragged product runs every expert on every token.

    Each expert's inputs are padded to whole blocks, and each block takes one plain product. At
    worst, every expert adds a block of padding, which makes half as much work again.
    """
    (B, T, D), E, X = x_BTD.shape, probs_BTE.shape[-1], chosen_BTX.shape[-1]
    chosen_A, A = chosen_BTX.ravel(), chosen_BTX.size
    C = -(-A // (2 * E))
    N, counts_AE = -(-A // C) + E - 1, jax.nn.one_hot(chosen_A, E, dtype=jnp.int32).cumsum(0)
    blocks_E = -(-counts_AE[-1] // C)
    ends_E = blocks_E.cumsum()
    places_A = ((ends_E - blocks_E) * C + counts_AE - 1)[jnp.arange(A), chosen_A]
    tokens = jnp.zeros(N * C, jnp.int32).at[places_A].set(jnp.arange(A) // X)
    owners_N = (jnp.arange(N)[:, None] >= ends_E[:-1]).sum(-1)
    x_NCD = x_BTD.reshape(B * T, D)[tokens].reshape(N, C, D)
    y_NCD = mlp(x_NCD, partial(_linear, lambda x, matrices: x @ jnp.asarray(matrices)[owners_N]))
    return _gated(y_NCD.reshape(N * C, D)[places_A].reshape(B, T, X, D), probs_BTE, chosen_BTX)


def _gated(y_BTXD: Array, probs_BTE: Array, chosen_BTX: Array) -> Array:
    gates_BTX = jnp.take_along_axis(probs_BTE, chosen_BTX, axis=-1)
    gates_BTX /= gates_BTX.sum(-1, keepdims=True)
    return (gates_BTX[..., None] * y_BTXD).sum(2).astype(y_BTXD.dtype)


def load_balance(probs_BTE: Array, chosen_BTX: Array, real_BT: Array, ring: int = 1) -> Array:
    """For each row, E * sum(share of assignments * mean probability). It is 1 when even.

    A product of two means does not split into parts. Over a device's rows together, it would
    change with the mesh and with accumulation; over each whole row, it cannot.
    """
    E, real_BT1 = probs_BTE.shape[-1], real_BT[..., None]

    def row_sum(x_BTE: Array) -> Array:
        sum_BE = (real_BT1 * x_BTE).sum(1)
        return lax.psum(sum_BE, "seq") if ring > 1 else sum_BE

    count_B1 = jnp.maximum(row_sum(jnp.ones(1)), 1)
    shares_BE = row_sum(jax.nn.one_hot(chosen_BTX, E).mean(2)) / count_B1
    return E * (shares_BE * row_sum(probs_BTE) / count_B1).sum(-1)
