"""What text and image models are both made of: parameters, products, norms, dropout and stacks.

The layers of a stack share arrays whose first axis is the layer, so that a scan compiles one layer.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from attention import KernelName
from config import ModelConfig

# B batch, T length, D model width, H heads, K head width, E experts

Params = dict[str, Any]


@dataclass(frozen=True)
class ParamSpec:
    """One parameter. Its role decides how it starts and how the optimizer treats it."""

    shape: tuple[int, ...]
    role: Literal["matrix", "embedding", "scale", "bias"]
    stacked: bool = False  # whether the first axis is the layer
    gain: float = 1.0  # on the standard deviation that it starts with
    kernel: int = 0  # of a convolution, the side: its rows are (inputs, kernel, kernel)
    frozen: bool = False
    exact: bool = False  # a matrix or table that is used in float32 at any precision

    @property
    def outer_axes(self) -> int:
        """How many first axes count layers and experts, each with a matrix or vector of its own."""
        return len(self.shape) - (2 if self.role in ("matrix", "embedding") else 1)

    def partition(self, fsdp: int) -> P:
        """Split over `fsdp` devices along its longest axis that divides. If none does, whole."""
        axes = [n for n in range(self.outer_axes, len(self.shape)) if self.shape[n] % fsdp == 0]
        if fsdp == 1 or not axes:
            return P()
        longest = max(axes, key=lambda axis: self.shape[axis])
        return P(*("fsdp" if axis == longest else None for axis in range(len(self.shape))))


def stacked(layer: Params, count: int) -> Params:
    """The specs of `count` layers that each have those of `layer`."""
    return jax.tree.map(lambda spec: replace(spec, shape=(count, *spec.shape), stacked=True), layer)


# --- Arithmetic ---


def _product(x: Array, weight: Array, summed: int = 1) -> Array:
    """The last `summed` axes of `x` against the first of `weight`.

    A TPU is fastest if it sees all axes, for then it writes the layout that the next operation
    wants. A CPU, whose type is float32, makes a faster weight gradient of plain matrices.
    """
    weight = weight.astype(x.dtype)
    if x.dtype != jnp.float32:
        return jnp.tensordot(x, weight, summed)
    inputs = math.prod(weight.shape[:summed])
    y = x.reshape(-1, inputs) @ weight.reshape(inputs, -1)
    return y.reshape(*x.shape[:-summed], *weight.shape[summed:])


def _biased(w: Params, y: Array, axes: int = 1) -> Array:
    if "bias" in w:
        y += w["bias"].astype(y.dtype).reshape(y.shape[-axes:])
    return checkpoint_name(y, "product")


def linear(w: Params, x: Array, sizes_E: Array | None = None) -> Array:
    """With `sizes_E`, `x` is sorted by expert, and each expert's matrix takes that many of it."""
    if sizes_E is None:
        return _biased(w, _product(x, w["weight"]))
    return _biased(w, lax.ragged_dot(x, w["weight"].astype(x.dtype), sizes_E))


def into_heads(w: Params, x_BTD: Array, K: int) -> Array:
    """`linear`, with its outputs as (B, T, H, K)."""
    return _biased(w, _product(x_BTD, w["weight"].reshape(x_BTD.shape[-1], -1, K)), axes=2)


def from_heads(w: Params, x_BTHK: Array) -> Array:
    """`linear` of all heads together."""
    return _biased(w, _product(x_BTHK, w["weight"].reshape(*x_BTHK.shape[2:], -1), summed=2))


def norm(w: Params, x: Array, eps: float = 1e-5, *, centred: bool = True) -> Array:
    """LayerNorm over the last axis, or RMSNorm unless `centred`."""
    y = x.astype(jnp.float32)
    mean = y.mean(-1, keepdims=True) if centred else 0
    if x.dtype == jnp.float32:
        variance = jnp.square(y - mean).mean(-1, keepdims=True)
    else:  # Both means in one pass. What that loses of float32, 16 bits never had.
        variance = jnp.maximum(jnp.square(y).mean(-1, keepdims=True) - mean**2, 0)
    return ((y - mean) * lax.rsqrt(variance + eps) * w["scale"] + w.get("bias", 0)).astype(x.dtype)


@jax.custom_jvp
def _unfused_gradient(x: Array) -> Array:
    """`x`, with a gradient that is written out before it is used."""
    return x


_unfused_gradient.defjvps(lambda tangent, *_: lax.optimization_barrier(tangent))


def mlp(w: Params, activation: str, x: Array, sizes_E: Array | None = None) -> Array:
    """Up, the activation in float32, and down again."""
    # With a norm's sums fused into it, the product for x's gradient takes a TPU twice as long.
    x = _unfused_gradient(x)
    h = linear(w["up"], x, sizes_E).astype(jnp.float32)
    match activation:
        case "gelu":
            h *= 0.5 + 0.5 * lax.erf(h / math.sqrt(2))
        case "gelu_tanh":
            h = jax.nn.gelu(h, approximate=True)
        case "swiglu":
            h *= jax.nn.silu(linear(w["gate"], x, sizes_E).astype(jnp.float32))
    return linear(w["down"], h.astype(x.dtype), sizes_E)


def in_chunks(function: Callable[..., Array], chunk: int, *rows: Array) -> Array:
    """`function` of each token of `rows`, which are (B, T, ...), `chunk` places at a time.

    The backward pass computes each chunk again, so what is inside exists for one chunk only.
    """
    B, T = rows[0].shape[:2]
    if chunk >= T:
        return function(*rows)
    count = math.ceil(T / chunk)

    def chunked(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -T % count), (0, 0)], mode="edge")
        return x.reshape(B, count, -1, x.shape[-1]).swapaxes(0, 1)

    each = jax.checkpoint(lambda parts: function(*parts), prevent_cse=False)
    y = lax.map(each, tuple(map(chunked, rows)))
    return y.swapaxes(0, 1).reshape(B, -1, y.shape[-1])[:, :T]


# --- Dropout ---


def _hash(seeds: Array, label: int | Array) -> Array:
    """32 random bits for each seed and label, by MurmurHash3's finaliser.

    It stands in for jax.random, whose bits took 40% of a tiny model's step on a CPU.
    """
    bits = seeds + jnp.uint32(0x9E3779B9) * jnp.asarray(label + 1, jnp.uint32)
    bits = (bits ^ bits >> 16) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * jnp.uint32(0xC2B2AE35)
    return bits ^ bits >> 16


def fold(seeds_B: Array | None, label: int | Array) -> Array | None:
    """Each row's seed for one part of the model. None, which is no dropout, stays None."""
    return None if seeds_B is None else _hash(seeds_B, label)


def dropout(
    x_BTD: Array, rate: float, seeds_B: Array | None, places_T: Array | None = None
) -> Array:
    """Zero a share `rate` of the numbers, and scale up the others.

    Of a part of a row, `places_T` says which, so that it loses what it would in the whole row.
    """
    if seeds_B is None or rate == 0:
        return x_BTD
    _, T, D = x_BTD.shape
    places_T = jnp.arange(T) if places_T is None else places_T
    bits_BTD = _hash(seeds_B[:, None, None], places_T[:, None] * D + jnp.arange(D))
    return jnp.where(bits_BTD >= jnp.uint32(rate * 2**32), x_BTD / (1 - rate), 0)


# --- Stacks ---

# From one layer's weights, its number (from 0), its input and what it cross-attends to,
# to its output and its extra losses.
Layer = Callable[[Params, Array, Array, Array | None], tuple[Array, Any]]

# What the backward pass may store of a layer; the rest it computes again. None keeps
# gathered weights or their copies, or under FSDP a device would end up holding every layer.
_STORED: dict[str, Callable[..., bool]] = {
    "none": lambda op, *_, **__: op.name not in ("all_gather", "convert_element_type", "reshape"),
    "light": jax.checkpoint_policies.save_only_these_names("product", "attended"),
    "long": jax.checkpoint_policies.save_only_these_names("attended"),
    "full": jax.checkpoint_policies.nothing_saveable,
}


def scan_layers(
    cfg: ModelConfig,
    name: str,
    layer: Layer,
    shards: Params,
    x: Array,
    memory: Array | None,
    *,
    trusting: bool = False,
) -> tuple[Array, Any]:
    """`x` through all layers of the stack `name`, and their extra losses, stacked.

    With `trusting`, the compiler chooses what to keep of unrolled layers, unless memory is short.
    It then fuses the cheap steps into the products, but would also keep gathered weights or scores.
    """

    def step(x: Array, numbered: tuple[Params, Array]) -> tuple[Array, Any]:
        return layer(*numbered, x, memory)

    # To store a long row's products would put its MLP's chunks together again.
    stored = "long" if x.shape[1] > cfg.mlp_chunk and cfg.remat != "full" else cfg.remat
    unroll = cfg.unroll or (trusting and cfg.unroll_if_fused)
    if not (trusting and unroll and stored in ("none", "light")):
        step = jax.checkpoint(step, policy=_STORED[stored], prevent_cse=unroll)
    numbers = jnp.arange(len(jax.tree.leaves(shards)[0]))
    with jax.named_scope(name):
        return lax.scan(step, x, (shards, numbers), unroll=unroll)


class Compute(NamedTuple):
    """How a forward pass is carried out. None of it changes the result, beyond rounding."""

    dtype: DTypeLike = "float32"  # of the activations
    fsdp: int = 1  # Above 1, the pass is inside a shard_map and has one device's shards.
    scan: Callable[..., tuple[Array, Any]] = scan_layers
    seq: int = 1  # Above 1, so many devices in a shard_map each take a part of every row.
    kernel: KernelName = "xla"  # of attention


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _all_gather(shard: Array, axis: int, dtype: DTypeLike) -> Array:
    """The weights travel as `dtype`, which they will be used in. Their gradients add in float32."""
    return lax.all_gather(shard.astype(dtype), "fsdp", axis=axis, tiled=True).astype(shard.dtype)


_all_gather.defvjp(
    lambda shard, axis, dtype: (_all_gather.fun(shard, axis, dtype), None),
    lambda axis, _, __, grad: (lax.psum_scatter(grad, "fsdp", scatter_dimension=axis, tiled=True),),
)


def gather(
    table: Params, shards: Params, fsdp: int, *, layer: bool = False, dtype: DTypeLike = "float32"
) -> Params:
    """Whole weights from a device's shards: one `layer`'s, or all those outside the layers."""

    def whole(spec: ParamSpec, shard: Array) -> Array:
        axes = tuple(spec.partition(fsdp))[layer:]
        if "fsdp" not in axes or spec.stacked != layer:
            return shard
        is_cast = spec.role in ("matrix", "embedding") and not spec.exact
        return _all_gather(shard, axes.index("fsdp"), dtype if is_cast else "float32")

    return jax.tree.map(whole, table, shards) if fsdp > 1 else shards
