"""Plain operations in the forms that a compiler does best with. None changes a result."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import Mesh

from plaintrain.settings import ModelConfig


def on_tpu() -> bool:
    """Whether what is being traced is for one. A shard_map's mesh says so, under --plan too."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]
    return device.device_kind.startswith("TPU")


def flat(x: Array) -> Array:
    """`x` as a matrix of tokens, but not on a TPU, which lays it out better when it sees all axes.

    A GPU's products are of matrices. Across a reshape it fuses less, and copies what it adds to.
    """
    return x if on_tpu() else x.reshape(-1, x.shape[-1])


def as_matrices(x: Array, weight: Array, summed: int) -> tuple[Array, Array, int]:
    """The arguments of a `tensordot`, flat likewise."""
    if on_tpu():
        return x, weight, summed
    weight = weight.reshape(math.prod(weight.shape[:summed]), -1)
    return x.reshape(-1, len(weight)), weight, 1


def variance(y: Array, mean: Any, dtype: Any) -> Array:
    """Of float32 numbers that had this `dtype`. One pass loses only what 16 bits never had."""
    if dtype == jnp.float32:
        return jnp.square(y - mean).mean(-1, keepdims=True)
    return jnp.maximum(jnp.square(y).mean(-1, keepdims=True) - mean**2, 0)


def fold(seeds: Array | None, label: Any) -> Any:
    """32 random bits for each seed and label, by MurmurHash3. None, which is no dropout, stays so.

    It stands in for jax.random, whose bits took 40% of a tiny model's step on a CPU.
    """
    if seeds is None:
        return None
    bits = seeds + jnp.uint32(0x9E3779B9) * jnp.asarray(label + 1, jnp.uint32)
    bits = (bits ^ bits >> 16) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * jnp.uint32(0xC2B2AE35)
    return bits ^ bits >> 16


def forks(x: Array, count: int) -> list[Array]:
    """`x` for so many products. In this order, a GPU adds up their gradients as it writes them."""
    return [x, *forks(x.copy(), count - 1)] if count > 1 else [x]


def recomputed(function: Callable[..., Array], x: Array, *rest: Any) -> Array:
    """`function(x, *rest)`, of whose float32 insides a GPU then stores none beside 16 bits.

    It also makes one kernel of a norm with one sum. A TPU's compiler chooses well by itself.
    """
    return (function if on_tpu() or x.itemsize > 2 else jax.checkpoint(function))(x, *rest)


_barrier = jax.custom_jvp(lambda x: x)
_barrier.defjvps(lambda tangent, *_: lax.optimization_barrier(tangent))


def unfused_gradient(x: Array) -> Array:
    """An MLP's input. With a norm's sums fused in, its gradient takes a TPU twice as long."""
    return _barrier(x) if on_tpu() else x


def cond(mesh: Mesh, which: Array, if_true: Callable, if_false: Callable, *inputs: Any) -> Any:
    """`lax.cond`. A GPU selects instead: a branch waits for the host, and stops all fusing."""
    if mesh.devices.flat[0].platform != "gpu":
        return lax.cond(which, if_true, if_false, *inputs)
    return jax.tree.map(partial(jnp.where, which), if_true(*inputs), if_false(*inputs))


# --- The scan over layers ---


def _stored_with(*names: str) -> Callable[..., bool]:
    """The checkpoint policy that keeps what has one of these `names`, and attention's results."""
    named = jax.checkpoint_policies.save_only_these_names("attended", *names)
    # cuDNN's backward pass also needs the softmax's sums, which nothing outside JAX can name.
    return lambda op, *a, **k: op.name.startswith("dot_product_attention_fwd") or named(op, *a, **k)


# What the backward pass may store of a layer; the rest it computes again. None keeps
# gathered weights or their copies, or under FSDP a device would end up holding every layer.
_COPIES = "all_gather", "gather", "convert_element_type", "reshape"
_STORED: dict[str, Callable[..., bool]] = {
    "none": lambda op, *_, **__: op.name not in _COPIES,
    "light": _stored_with("product"),
    "long": _stored_with(),
    "full": jax.checkpoint_policies.nothing_saveable,
}


def scan_layers(
    cfg: ModelConfig, compute: Any, name: str, layer: Callable, layers: Any, x: Array, memory: Any
) -> tuple[Array, Any]:
    """`x` through each `layer(weights, number, x, memory)`, and their extra losses, stacked."""
    if isinstance(layers, list):  # To generate, they are not sliced out again for every token.
        for number, weights in enumerate(layers):
            x, _ = layer(weights, number, x, memory)
        return x, {}

    def step(x: Array, numbered: tuple[Any, Array]) -> tuple[Array, Any]:
        return layer(*numbered, x, memory)

    stored: str = "light" if cfg.remat == "auto" else cfg.remat  # A train step has chosen by now.
    if x.shape[1] > cfg.mlp_chunk and stored != "full":
        stored = "long"  # To store a long row's products would put its MLP's chunks together again.
    if stored != "none" or compute.fsdp > 1 or not cfg.unroll:  # Else the compiler chooses.
        step = jax.checkpoint(step, policy=_STORED[stored], prevent_cse=cfg.unroll)
    numbers = jnp.arange(len(jax.tree.leaves(layers)[0]))
    with jax.named_scope(name):
        return lax.scan(step, x, (layers, numbers), unroll=cfg.unroll)


# --- The loss ---


@jax.named_scope("loss")
def summed_in_chunks(sums_of: Callable, most: int, head_VD: Array, *rows: Array) -> dict[str, Any]:
    """`sums_of(head, vectors, targets, weights)` over all tokens, at `most` so many at a time.

    Only its "objective" has a gradient. Left to itself, autodiff would keep the logits of every
    chunk, or compute them twice. But nothing follows the loss, so a chunk's gradient can be taken
    while its logits exist.
    """
    count = math.ceil((tokens := rows[1].size) / most)
    C = math.ceil(tokens / count)

    def chunked(x: Array) -> Array:
        padded = jnp.pad(x.reshape(tokens, -1), [(0, count * C - tokens), (0, 0)])
        return padded.reshape(count, C, *x.shape[2:])

    def objective(*inputs: Array) -> tuple[Array, Any]:
        return (sums := sums_of(*inputs))["objective"], sums

    @jax.custom_vjp
    def summed(head_VD: Array, *chunks: Array) -> Any:
        return jax.tree.map(jnp.sum, lax.map(lambda chunk: sums_of(head_VD, *chunk), chunks))

    def forward(*inputs: Any) -> tuple[Any, Any]:
        head_VD, *chunks = (each.value for each in inputs)

        def add_chunk(d_head_VD: Array, chunk: list[Array]) -> tuple[Array, Any]:
            (more_VD, d_x_CD), own = jax.grad(objective, (0, 1), has_aux=True)(head_VD, *chunk)
            return d_head_VD + more_VD, (own, d_x_CD)

        d_head_VD, (each, d_x) = lax.scan(add_chunk, jnp.zeros_like(head_VD), chunks)
        return jax.tree.map(jnp.sum, each), (d_head_VD, d_x)

    def backward(grads: tuple[Array, Array], d_sums: Any) -> tuple:
        others = (d for name, d in d_sums.items() if name != "objective")
        if not all(isinstance(d, SymbolicZero) for d in others):
            raise NotImplementedError('of the loss\'s sums, only "objective" has a gradient')
        return *((d_sums["objective"] * grad).astype(grad.dtype) for grad in grads), None, None

    summed.defvjp(forward, backward, symbolic_zeros=True)
    return summed(head_VD.astype(jnp.float32), *map(chunked, rows))


def inner(x: Array, head_VD: Array) -> Array:
    """`jnp.inner` in the type of `x`, with a float32 result.

    Logits are a step's largest array, and the loss passes over them several times. So where 16 bits
    get a gradient, they and that gradient lie in memory in 16 bits too.
    """
    return (_narrow_inner if x.itemsize == 2 else jnp.inner)(x, head_VD)


# D model width, V vocabulary, W the same up to a multiple of 128, which kernels want


@jax.custom_vjp
def _narrow_inner(x: Array, head_VD: Array) -> Array:
    return jnp.inner(x, head_VD.astype(x.dtype), preferred_element_type=jnp.float32)


def _padded(x: Array, axis: int) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, -x.shape[axis] % 128
    return jnp.pad(x, widths)


def _inner_forward(x: Array, head_VD: Array) -> tuple[Array, tuple[Array, Array]]:
    # What all logits share is not rounded. GPT-2's lie near -100, where bf16 goes in steps of 0.5.
    mean_D = head_VD[:: len(head_VD) // 1024 or 1].mean(0, dtype=jnp.float32)  # A sample will do.
    own_W = jnp.inner(x, _padded((head_VD - mean_D).astype(x.dtype), 0))
    return own_W[..., : len(head_VD)] + (x * mean_D).sum(-1, keepdims=True), (x, head_VD)


def _inner_backward(inputs: tuple[Array, Array], d_logits_V: Array) -> tuple[Array, Array]:
    (x, head_VD), lift = inputs, jnp.float32(1)
    if x.dtype == jnp.float16:  # The loss scale comes only later, and most of these are tiny.
        lift = 2**15 / jnp.maximum(abs(d_logits_V).max(), 1e-20)
    d_W, head_WD = _padded((lift * d_logits_V).astype(x.dtype), -1), _padded(head_VD, 0)
    d_x = jnp.matmul(d_W, head_WD.astype(x.dtype), preferred_element_type=jnp.float32)
    d_head_WD = jnp.einsum("...w,...d->wd", d_W, x, preferred_element_type=jnp.float32)
    return (d_x / lift).astype(x.dtype), (d_head_WD[: len(head_VD)] / lift).astype(head_VD.dtype)


_narrow_inner.defvjp(_inner_forward, _inner_backward)
