"""Cross-entropy in chunks, so that the logits of all tokens never exist at once."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# B batch, T length, D model width, V vocabulary, N chunks, C tokens in a chunk


def project(head_VD: Array, x: Array) -> Array:
    """The float32 logits of the vectors `x`."""
    head_VD = head_VD.astype(x.dtype)
    return jnp.einsum("...d,vd->...v", x, head_VD, preferred_element_type=jnp.float32)


def cross_entropy(
    head_VD: Array, x_BTD: Array, targets_BT: Array, weights_BT: Array, chunk: int
) -> tuple[Array, Array]:
    """The weighted sums of the loss and of the right guesses, `chunk` tokens at a time at most."""
    tokens = targets_BT.size
    N = math.ceil(tokens / chunk)
    C = math.ceil(tokens / N)

    def chunked(x: Array) -> Array:
        x = x.reshape(tokens, -1)
        return jnp.pad(x, [(0, N * C - tokens), (0, 0)]).reshape(N, C, -1)

    return _sums(head_VD, chunked(x_BTD), chunked(targets_BT), chunked(weights_BT))


def _softmax(head_VD: Array, x_CD: Array, targets_C1: Array) -> tuple[Array, Array, Array]:
    """The probabilities, (C, V); each token's loss; and whether its target is the best guess."""
    logits_CV = project(head_VD, x_CD)
    target_C1, best_C1 = jnp.take_along_axis(logits_CV, targets_C1, -1), logits_CV.max(-1)[:, None]
    odds_CV = jnp.exp(logits_CV - best_C1)
    total_C1 = odds_CV.sum(-1, keepdims=True)
    return odds_CV / total_C1, jnp.log(total_C1) + best_C1 - target_C1, target_C1 == best_C1


def _softmax_in_one_pass(
    head_VD: Array, x_CD: Array, targets_C1: Array
) -> tuple[Array, Array, Array]:
    """The same for bf16, in a form that fuses into the product and never writes the logits out.

    The best logit is known only at the end, so the target's keeps the exponentials in range. That
    is exact up to a loss of 115 nats on a token. Past it, the highest logits count as equal.
    """
    logits_CV, is_target_CV = project(head_VD, x_CD), targets_C1 == jnp.arange(len(head_VD))
    target_C1 = jnp.where(is_target_CV, logits_CV, 0).sum(-1, keepdims=True)
    best_C1 = logits_CV.max(-1, keepdims=True)
    shift_C1 = (x_CD * head_VD[targets_C1[:, 0]]).sum(-1, keepdims=True) + 40
    odds_CV = jnp.exp(jnp.minimum(logits_CV - shift_C1, 75))
    total_C1 = odds_CV.sum(-1, keepdims=True)
    losses_C1 = jnp.maximum(jnp.log(total_C1) + shift_C1, best_C1) - target_C1
    odds_CV = lax.optimization_barrier(odds_CV.astype(x_CD.dtype))
    # The target's own is not rounded: 1 is about to be taken from it.
    probs_CV = jnp.where(is_target_CV, jnp.exp(-losses_C1), odds_CV * (1 / total_C1))
    return probs_CV, losses_C1, target_C1 == best_C1


def _sums_and_gradient(head_VD: Array, *chunks: Array) -> tuple[Any, Any]:
    """The two sums and the loss's gradient, chunk by chunk.

    Left to itself, autodiff would keep the logits of every chunk, or compute them twice. But
    nothing follows the loss, so a chunk's gradient can be taken while its logits exist.
    """

    def add_chunk(d_head_VD: Array, chunk: tuple[Array, ...]) -> tuple[Array, Any]:
        x_CD, targets_C1, weights_C1 = chunk
        softmax = _softmax_in_one_pass if x_CD.dtype == jnp.bfloat16 else _softmax
        probs_CV, losses_C1, is_best_C1 = softmax(head_VD, x_CD, targets_C1)
        loss, correct = (weights_C1 * losses_C1).sum(), (weights_C1 * is_best_C1).sum()

        # The loss scale comes only later, and most probabilities are too small for float16.
        lift = 1024 if x_CD.dtype == jnp.float16 else 1
        is_target_CV = targets_C1 == jnp.arange(len(head_VD))
        d_logits_CV = (lift * weights_C1 * (probs_CV - is_target_CV)).astype(x_CD.dtype)
        d_x_CD = d_logits_CV @ head_VD.astype(x_CD.dtype)
        d_part_VD = jnp.einsum("cv,cd->vd", d_logits_CV, x_CD, preferred_element_type=jnp.float32)
        return d_head_VD + d_part_VD / lift, (loss, correct, d_x_CD / lift)

    d_head_VD, (loss_N, correct_N, d_x_NCD) = lax.scan(add_chunk, jnp.zeros_like(head_VD), chunks)
    return (loss_N.sum(), correct_N.sum()), (d_head_VD, d_x_NCD)


@jax.custom_vjp
def _sums(head_VD: Array, *chunks: Array) -> tuple[Array, Array]:
    return _sums_and_gradient(head_VD, *chunks)[0]  # The compiler drops the rest.


def _backward(grads: tuple[Array, Array], cotangents: tuple[Array, Array]) -> Any:
    (d_head_VD, d_x_NCD), (d_loss, _) = grads, cotangents
    return d_loss * d_head_VD, (d_loss * d_x_NCD).astype(d_x_NCD.dtype), None, None


_sums.defvjp(_sums_and_gradient, _backward)
