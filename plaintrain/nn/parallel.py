"""A layer's weights and work, split over devices.

FSDP: a device holds a shard of each weight, and gathers a layer's only while it is at work.

Tensor parallelism, as in Megatron: q, k, v, gate and up are split by their outputs, and out and
down by their inputs. So a branch runs as a narrower one would, and gives a part of its sum. All
devices hold the whole residual stream. Each takes the loss of its own share of the tokens, and so
holds only a part of that stream's gradient. A branch needs all of it, and gets it from the
transpose of `summed`: one all-reduce forward, and one back. What is not split, such as a norm, is
averaged like any copy of a weight.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from plaintrain.settings import ModelConfig, UserError
from plaintrain.trees import Params, ParamSpec


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _all_gather(shard: Array, axis: int, dtype: DTypeLike) -> Array:
    """The weights travel as `dtype`, which they will be used in. Their gradients add in float32."""
    return lax.all_gather(shard.astype(dtype), "fsdp", axis=axis, tiled=True).astype(shard.dtype)


_all_gather.defvjp(
    lambda shard, axis, dtype: (_all_gather.fun(shard, axis, dtype), None),
    lambda axis, _, __, grad: (lax.psum_scatter(grad, "fsdp", scatter_dimension=axis, tiled=True),),
)


def for_use(table: Params, w: Params, compute: Any, *, layer: bool) -> Params:
    """One `layer`'s weights, or those outside the layers, as the arithmetic takes them."""

    def ready(path: tuple, spec: ParamSpec, shard: Array) -> Array:
        axes = tuple(spec.partition(compute.fsdp, compute.tensor))[layer:]
        if "fsdp" in axes and spec.stacked == layer:
            is_cast = spec.role in ("matrix", "embedding") and not spec.exact
            shard = _all_gather(shard, axes.index("fsdp"), compute.dtype if is_cast else "float32")
        # Every device adds such a bias to its part of a sum.
        is_shared = layer and spec.axes == "LD" and path[-2].key in ("out", "down")
        return shard / compute.tensor if is_shared and compute.tensor > 1 else shard

    return w if compute.fsdp == compute.tensor == 1 else jax.tree.map_with_path(ready, table, w)


# --- Tensor parallelism ---


def check(cfg: ModelConfig, devices: int) -> None:
    """Raise unless so many `devices` can have equal shares."""
    sizes = {"heads": cfg.heads, "kv-heads": cfg.kv_heads, "mlp-width": cfg.mlp_width}
    if uneven := [f"--model.{name} {size}" for name, size in sizes.items() if size % devices]:
        fitting = [n for n in range(1, cfg.heads + 1) if not any(s % n for s in sizes.values())]
        raise UserError(
            f"--mesh.tensor {devices} does not divide {' or '.join(uneven)}; "
            f"give {' or '.join(map(str, fitting))}."
        )


def summed(part_BTD: Array) -> Array:
    """A branch's output. It is stored like a product, so that it need not be added up again."""
    return checkpoint_name(
        lax.pcast(lax.psum(part_BTD, "tensor"), "tensor", to="varying"), "matmul"
    )


def own_tokens(rows: Any, devices: int) -> Any:
    """This device's share of each row of arrays that are (B, T, ...), padded with zeros."""

    def take(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % devices), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(len(x), devices, -1, *x.shape[2:])[:, lax.axis_index("tensor")]

    return jax.tree.map(take, rows)
