"""Cross-entropy over a large vocabulary, without ever holding all the logits in memory.

model.py decides what the loss is. This file computes it a chunk of tokens at a time.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

# D hidden size, V vocabulary, W vocabulary padded to a multiple of 128, C tokens in a chunk

# --- One token ---


def cross_entropy(logits_V: Array, target: Array) -> Array:
    """Return the negative log-probability of the target. Its mean is logged as "loss"."""
    target_logit = jnp.where(jnp.arange(len(logits_V)) == target, logits_V, 0).sum()
    return jax.nn.logsumexp(logits_V) - target_logit


def is_right(logits_V: Array, target: Array) -> Array:
    """Return 1 if the target has the highest logit, or 1/n if n tokens tie for it, and else 0."""
    is_target_V = jnp.arange(len(logits_V)) == target
    target_logit = jnp.where(is_target_V, logits_V, 0).sum()
    # XLA may recompute bf16 logits for each use and round them differently. `target_logit == max`
    # can then be False for a correct prediction, and `ties` can be 0.
    best_other = jnp.where(is_target_V, -jnp.inf, logits_V).max(initial=-jnp.inf)
    ties = (logits_V >= logits_V.max(initial=-jnp.inf)).sum(dtype=jnp.float32)
    return (target_logit >= best_other) / jnp.maximum(ties, 1)


# --- Chunks of tokens ---


def split_into_chunks(x: Array, chunk_size: int) -> Array:
    """Reshape (B, T, ...) into equal chunks of at most `chunk_size` tokens, padded with zeros."""
    B, T, *features = x.shape
    count = math.ceil(B * T / chunk_size)
    padded = jnp.pad(x.reshape(B * T, -1), [(0, -(B * T) % count), (0, 0)])
    return padded.reshape(count, -1, *features)


@jax.named_scope("loss")
def sum_over_chunks(
    loss_sums: Callable, chunk_size: int, head_VD: Array, *per_token: Array
) -> dict[str, Any]:
    """Add up `loss_sums(head, hidden states, targets, weights)` over all chunks of tokens.

    Only the sum named "objective" has a gradient. Plain autodiff would either keep every chunk's
    logits for the backward pass, or compute them twice. But the loss is the last operation, so we
    can take each chunk's gradient during the forward pass, while its logits still exist.
    """

    def objective(*inputs: Array) -> tuple[Array, Any]:
        sums = loss_sums(*inputs)
        return sums["objective"], sums

    @jax.custom_vjp
    def total(head_VD: Array, *chunks: Array) -> Any:
        chunk_sums = lax.map(lambda chunk: loss_sums(head_VD, *chunk), chunks)
        return jax.tree.map(jnp.sum, chunk_sums)

    def forward(*inputs: Any) -> tuple[Any, Any]:
        head_VD, *chunks = (each.value for each in inputs)

        def add_chunk(d_head_VD: Array, chunk: list[Array]) -> tuple[Array, Any]:
            (more_VD, d_x_CD), sums = jax.grad(objective, (0, 1), has_aux=True)(head_VD, *chunk)
            return d_head_VD + more_VD, (sums, d_x_CD)

        d_head_VD, (chunk_sums, d_x) = lax.scan(add_chunk, jnp.zeros_like(head_VD), chunks)
        return jax.tree.map(jnp.sum, chunk_sums), (d_head_VD, d_x)

    def backward(grads: tuple[Array, Array], d_sums: Any) -> tuple:
        for name, d_sum in d_sums.items():
            if name != "objective" and not isinstance(d_sum, SymbolicZero):
                raise NotImplementedError(
                    f"the sum {name!r} has no gradient; add its term to model.token_loss instead"
                )
        d_head_VD, d_x = ((d_sums["objective"] * grad).astype(grad.dtype) for grad in grads)
        return d_head_VD, d_x, None, None

    total.defvjp(forward, backward, symbolic_zeros=True)
    chunks = [split_into_chunks(x, chunk_size) for x in per_token]
    return total(head_VD.astype(jnp.float32), *chunks)


# --- The matmul that gives the logits ---


def head_matmul(x: Array, head_VD: Array) -> Array:
    """Return `x @ head.T` in float32, multiplying in the dtype of `x`.

    The logits are a training step's largest array, and the loss reads them several times. So when
    we train in 16 bits, the logits and their gradient are also stored in 16 bits.
    """
    if x.dtype == jnp.float32:
        return jnp.inner(x, head_VD)
    return _matmul_in_16_bits(x, head_VD)


@jax.custom_vjp
def _matmul_in_16_bits(x: Array, head_VD: Array) -> Array:
    return jnp.inner(x, head_VD.astype(x.dtype), preferred_element_type=jnp.float32)


def _pad_vocabulary(x: Array, axis: int) -> Array:
    """Pad to a multiple of 128, which matmul kernels need to run at full speed."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, -x.shape[axis] % 128
    return jnp.pad(x, widths)


def _forward(x: Array, head_VD: Array) -> tuple[Array, tuple[Array, Array]]:
    # GPT-2's logits all lie near -100, where bf16 moves in steps of 0.5. So we subtract the head's
    # mean row before rounding, and add its logit back in float32. A sample of the rows is enough.
    V = len(head_VD)
    mean_D = head_VD[:: V // 1024 or 1].mean(0, dtype=jnp.float32)
    centered_WD = _pad_vocabulary((head_VD - mean_D).astype(x.dtype), 0)
    logits_V = jnp.inner(x, centered_WD)[..., :V] + (x * mean_D).sum(-1, keepdims=True)
    return logits_V, (x, head_VD)


def _backward(inputs: tuple[Array, Array], d_logits_V: Array) -> tuple[Array, Array]:
    x, head_VD = inputs
    scale = jnp.float32(1)
    if x.dtype == jnp.float16:
        # sum_over_chunks takes this gradient before the loss scale applies, so it would underflow.
        scale = 2**15 / jnp.maximum(abs(d_logits_V).max(), 1e-20)
    d_logits_W = _pad_vocabulary((scale * d_logits_V).astype(x.dtype), -1)
    head_WD = _pad_vocabulary(head_VD, 0).astype(x.dtype)
    d_x = jnp.matmul(d_logits_W, head_WD, preferred_element_type=jnp.float32)
    d_head_WD = jnp.einsum("...w,...d->wd", d_logits_W, x, preferred_element_type=jnp.float32)
    d_head_VD = d_head_WD[: len(head_VD)]
    return (d_x / scale).astype(x.dtype), (d_head_VD / scale).astype(head_VD.dtype)


_matmul_in_16_bits.defvjp(_forward, _backward)
