"""The product that makes logits from vectors of 16 bits. It knows nothing of the loss.

Logits are a step's largest array, and the loss passes over them several times. So where a gradient
is taken, they and that gradient lie in memory in 16 bits. Evaluation and generation get them whole.
"""

import jax
import jax.numpy as jnp
from jax import Array

# D model width, V vocabulary, W the same up to a multiple of 128, which kernels want


@jax.custom_vjp
def inner(x: Array, head_VD: Array) -> Array:
    """`jnp.inner` in the type of `x`, with a float32 result."""
    return jnp.inner(x, head_VD.astype(x.dtype), preferred_element_type=jnp.float32)


def _padded(x: Array, axis: int) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, -x.shape[axis] % 128
    return jnp.pad(x, widths)


def _forward(x: Array, head_VD: Array) -> tuple[Array, tuple[Array, Array]]:
    # What all logits share is not rounded. GPT-2's lie near -100, where bf16 goes in steps of 0.5.
    mean_D = head_VD[:: len(head_VD) // 1024 or 1].mean(0, dtype=jnp.float32)  # A sample will do.
    own_W = jnp.inner(x, _padded((head_VD - mean_D).astype(x.dtype), 0))
    return own_W[..., : len(head_VD)] + (x * mean_D).sum(-1, keepdims=True), (x, head_VD)


def _backward(inputs: tuple[Array, Array], d_logits_V: Array) -> tuple[Array, Array]:
    (x, head_VD), lift = inputs, jnp.float32(1)
    if x.dtype == jnp.float16:  # The loss scale comes only later, and most of these are tiny.
        lift = 2**15 / jnp.maximum(abs(d_logits_V).max(), 1e-20)
    d_W, head_WD = _padded((lift * d_logits_V).astype(x.dtype), -1), _padded(head_VD, 0)
    d_x = jnp.matmul(d_W, head_WD.astype(x.dtype), preferred_element_type=jnp.float32)
    d_head_WD = jnp.einsum("...w,...d->wd", d_W, x, preferred_element_type=jnp.float32)
    return (d_x / lift).astype(x.dtype), (d_head_WD[: len(head_VD)] / lift).astype(head_VD.dtype)


inner.defvjp(_forward, _backward)
