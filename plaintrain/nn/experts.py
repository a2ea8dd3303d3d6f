"""A mixture of experts as in Mixtral, with top-k routing. No token is ever dropped."""

import math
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

# B batch, T sequence length, D hidden size, E experts, X experts per token,
# A assignments of a token to an expert (B * T * X), N blocks, C assignments in a block


def param_table(cfg: ModelConfig, mlp: dict[str, Any]) -> dict[str, Any]:
    """Declare the matrices of `mlp` once for each expert, without biases, and a router."""
    table = {}
    for name, part in mlp.items():
        w = part["weight"]
        table[name] = {"weight": replace(w, shape=(cfg.experts, *w.shape), axes=f"E{w.axes}")}
    # The router's output axis is R, because an E would mean one matrix for each expert.
    router = replace(mlp["up"]["weight"], shape=(cfg.width, cfg.experts), axes="DR", exact=True)
    return table | {"router": {"weight": router}}


def apply(
    w: Any, cfg: ModelConfig, mlp: Callable, x_BTD: Array, segments_BT: Array, ring: int
) -> tuple[Array, Array]:
    """Return the experts' output and each sequence's load-balancing loss. `mlp` is `model.mlp`."""
    probs_BTE, chosen_BTX = route(w["router"]["weight"], x_BTD, cfg.experts_per_token)
    balance_B = load_balance(probs_BTE, chosen_BTX, segments_BT > 0, ring)
    mlp = partial(mlp, w, cfg)
    if not on_tpu() and chosen_BTX.size >= 16 * cfg.experts:
        mix_experts = partial(_mix_in_blocks, mlp)
    else:
        mix_experts = partial(
            mix, lambda x_AD, sizes_E: mlp(x_AD, partial(_ragged_linear, sizes_E))
        )
    y_BTD = ring_attention.in_chunks(mix_experts, cfg.mlp_chunk, x_BTD, probs_BTE, chosen_BTX)
    return y_BTD, balance_B


def _linear(matmul: Callable[[Array, Array], Array], w: Any, x: Array) -> Array:
    """Apply a linear layer and any LoRA adapter. `matmul` picks the right expert for each input."""
    y = matmul(x, w["weight"].astype(x.dtype))
    if "lora_a" in w:
        low_rank = matmul(x, w["lora_a"].astype(x.dtype))
        y += matmul(low_rank, w["lora_b"].astype(x.dtype))
    return checkpoint_name(y, "matmul")


def _ragged_linear(sizes_E: Array, w: Any, x_AD: Array) -> Array:
    """Apply a linear layer to inputs that are sorted by expert. Expert e has sizes_E[e] inputs."""
    return _linear(partial(lax.ragged_dot, group_sizes=sizes_E), w, x_AD)


def route(router_DE: Array, x_BTD: Array, per_token: int) -> tuple[Array, Array]:
    """Return the router's probabilities, (B, T, E), and each token's top experts, (B, T, X)."""
    # This needs full precision. Rounding would not just shift the output, but pick other experts.
    logits_BTE = jnp.matmul(x_BTD.astype(jnp.float32), router_DE, precision="highest")
    return jax.nn.softmax(logits_BTE), lax.top_k(logits_BTE, per_token)[1]


def mix(
    mlp: Callable[[Array, Array], Array], x_BTD: Array, probs_BTE: Array, chosen_BTX: Array
) -> Array:
    """Run each token through its chosen experts, and return the weighted sum of their outputs.

    `mlp` takes the inputs sorted by expert, (A, D), and the number of inputs per expert, (E,).
    """
    B, T, D = x_BTD.shape
    E = probs_BTE.shape[-1]
    X = chosen_BTX.shape[-1]
    order_A = jnp.argsort(chosen_BTX.ravel())
    sizes_E = jax.nn.one_hot(chosen_BTX.ravel(), E, dtype=jnp.int32).sum(0)
    y_AD = mlp(x_BTD.reshape(B * T, D)[order_A // X], sizes_E)
    y_BTXD = y_AD[jnp.argsort(order_A)].reshape(B, T, X, D)
    return _weighted_sum(y_BTXD, probs_BTE, chosen_BTX)


def _mix_in_blocks(mlp: Callable, x_BTD: Array, probs_BTE: Array, chosen_BTX: Array) -> Array:
    """Compute `mix` on a device where a ragged matmul would run every expert on every token.

    Each expert's inputs are padded to whole blocks, and each block takes one ordinary matmul. At
    worst, every expert adds a block of padding, which costs 50% more work.
    """
    B, T, D = x_BTD.shape
    E = probs_BTE.shape[-1]
    X = chosen_BTX.shape[-1]
    A = chosen_BTX.size
    C = math.ceil(A / (2 * E))
    N = math.ceil(A / C) + E - 1

    # Give each assignment the next free slot in its expert's blocks.
    chosen_A = chosen_BTX.ravel()
    counts_AE = jax.nn.one_hot(chosen_A, E, dtype=jnp.int32).cumsum(0)
    blocks_E = -(-counts_AE[-1] // C)  # This division rounds up.
    ends_E = blocks_E.cumsum()
    first_slots_E = (ends_E - blocks_E) * C
    slots_A = (first_slots_E + counts_AE - 1)[jnp.arange(A), chosen_A]
    token_of_slot = jnp.zeros(N * C, jnp.int32).at[slots_A].set(jnp.arange(A) // X)
    experts_N = (jnp.arange(N)[:, None] >= ends_E[:-1]).sum(-1)

    x_NCD = x_BTD.reshape(B * T, D)[token_of_slot].reshape(N, C, D)
    y_NCD = mlp(x_NCD, partial(_linear, lambda x, matrices: x @ jnp.asarray(matrices)[experts_N]))
    y_BTXD = y_NCD.reshape(N * C, D)[slots_A].reshape(B, T, X, D)
    return _weighted_sum(y_BTXD, probs_BTE, chosen_BTX)


def _weighted_sum(y_BTXD: Array, probs_BTE: Array, chosen_BTX: Array) -> Array:
    """Sum the chosen experts' outputs, weighted by their renormalized probabilities."""
    gates_BTX = jnp.take_along_axis(probs_BTE, chosen_BTX, axis=-1)
    gates_BTX /= gates_BTX.sum(-1, keepdims=True)
    return (gates_BTX[..., None] * y_BTXD).sum(2).astype(y_BTXD.dtype)


def load_balance(probs_BTE: Array, chosen_BTX: Array, real_BT: Array, ring: int = 1) -> Array:
    """Return each sequence's load-balancing loss, E * sum(share of assignments * mean probability).

    The loss is 1 when the load is even. A product of two means does not split into a sum of parts,
    so a loss over all of a device's sequences would change with the mesh and with gradient
    accumulation. A loss for each whole sequence does not.
    """
    E = probs_BTE.shape[-1]
    real_BT1 = real_BT[..., None]

    def sum_over_tokens(x_BTE: Array) -> Array:
        sum_BE = (real_BT1 * x_BTE).sum(1)
        return lax.psum(sum_BE, "seq") if ring > 1 else sum_BE

    count_B1 = jnp.maximum(sum_over_tokens(jnp.ones(1)), 1)
    shares_BE = sum_over_tokens(jax.nn.one_hot(chosen_BTX, E).mean(2)) / count_B1
    return E * (shares_BE * sum_over_tokens(probs_BTE) / count_B1).sum(-1)
