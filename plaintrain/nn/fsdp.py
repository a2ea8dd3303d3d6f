"""FSDP: a device holds a shard of each weight, and gathers a layer's only while it is at work."""

from functools import partial
from typing import Any

import jax
from jax import Array, lax
from jax.typing import DTypeLike


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _all_gather(shard: Array, axis: int, dtype: DTypeLike) -> Array:
    """The weights travel as `dtype`, which they will be used in. Their gradients add in float32."""
    return lax.all_gather(shard.astype(dtype), "fsdp", axis=axis, tiled=True).astype(shard.dtype)


_all_gather.defvjp(
    lambda shard, axis, dtype: (_all_gather.fun(shard, axis, dtype), None),
    lambda axis, _, __, grad: (lax.psum_scatter(grad, "fsdp", scatter_dimension=axis, tiled=True),),
)


def gather(
    table: Any,
    shards: Any,
    fsdp: int,
    *,
    layer: bool = False,
    dtype: DTypeLike = "float32",
    tensor: int = 1,
) -> Any:
    """Whole weights from a device's shards: one `layer`'s, or all those outside the layers."""

    def whole(spec: Any, shard: Array) -> Array:
        axes = tuple(spec.partition(fsdp, tensor))[layer:]
        if "fsdp" not in axes or spec.stacked != layer:
            return shard
        is_cast = spec.role in ("matrix", "embedding") and not spec.exact
        return _all_gather(shard, axes.index("fsdp"), dtype if is_cast else "float32")

    return jax.tree.map(whole, table, shards) if fsdp > 1 else shards
