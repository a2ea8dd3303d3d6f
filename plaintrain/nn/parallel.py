"""FSDP and tensor parallelism, which split a layer's weights and its work over devices.

Under FSDP, each device holds a shard of every weight. It all-gathers a layer's weights only while
that layer runs.

Tensor parallelism follows Megatron. The matrices q, k, v, gate and up are split by their outputs,
and out and down by their inputs. Each device therefore runs a narrower sublayer, whose output is a
partial sum. All devices hold the whole residual stream. Each device computes the loss of its own
shard of the tokens, so it holds only a part of the residual stream's gradient. A sublayer needs the
whole gradient, and gets it from the transpose of `all_reduce`. That makes one all-reduce in each of
the two passes. If a weight is not split, such as a norm's, its gradient is
averaged like that of any replicated weight.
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
    """All-gather a weight in `dtype`, in which it will be used. Sum its gradient in float32."""
    return lax.all_gather(shard.astype(dtype), "fsdp", axis=axis, tiled=True).astype(shard.dtype)


_all_gather.defvjp(
    lambda shard, axis, dtype: (_all_gather.fun(shard, axis, dtype), None),
    lambda axis, _, __, grad: (lax.psum_scatter(grad, "fsdp", scatter_dimension=axis, tiled=True),),
)


def gather_weights(table: Params, w: Params, compute: Any, *, layer: bool) -> Params:
    """Return the weights ready for use: one layer's if `layer`, or else those outside the layers.

    This all-gathers FSDP's shards. Weights that tensor parallelism splits stay split.
    """

    def prepare(path: tuple, spec: ParamSpec, shard: Array) -> Array:
        axes = tuple(spec.partition(compute.fsdp, compute.tensor))
        if layer:  # The table has a first axis for the layers, but one layer's weights do not.
            axes = axes[1:]
        if "fsdp" in axes and spec.stacked == layer:
            is_cast = spec.role in ("matrix", "embedding") and not spec.exact
            shard = _all_gather(shard, axes.index("fsdp"), compute.dtype if is_cast else "float32")
        # Every device adds an output bias to its partial sum, so each must add only a fraction.
        is_output_bias = layer and spec.axes == "LD" and path[-2].key in ("out", "down")
        return shard / compute.tensor if is_output_bias and compute.tensor > 1 else shard

    if compute.fsdp == 1 and compute.tensor == 1:
        return w
    return jax.tree.map_with_path(prepare, table, w)


# --- Tensor parallelism ---


def check(cfg: ModelConfig, devices: int) -> None:
    """Raise an error unless the heads and the MLP width split evenly over `devices`."""
    sizes = {"heads": cfg.heads, "kv-heads": cfg.kv_heads, "mlp-width": cfg.mlp_width}
    uneven = [f"--model.{name} {size}" for name, size in sizes.items() if size % devices]
    if uneven:
        divisors = [n for n in range(1, cfg.heads + 1) if not any(s % n for s in sizes.values())]
        raise UserError(
            f"--mesh.tensor {devices} does not divide {' or '.join(uneven)}; "
            f"give {' or '.join(map(str, divisors))}."
        )


def all_reduce(part_BTD: Array) -> Array:
    """All-reduce a sublayer's partial outputs.

    The sum is stored like a matmul's output, so the backward pass need not repeat the all-reduce.
    """
    total_BTD = lax.pcast(lax.psum(part_BTD, "tensor"), "tensor", to="varying")
    return checkpoint_name(total_BTD, "matmul")


def own_tokens(arrays: Any, devices: int) -> Any:
    """Return this device's shard of each sequence in (B, T, ...) arrays, padded with zeros."""

    def take(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % devices), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(len(x), devices, -1, *x.shape[2:])[:, lax.axis_index("tensor")]

    return jax.tree.map(take, arrays)
