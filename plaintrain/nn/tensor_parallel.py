"""Tensor parallelism as in Megatron: a device has some of the heads, and a slice of each MLP.

q, k, v, gate and up are split by their outputs, and out and down by their inputs. So a branch runs
as a narrower one would, and gives a part of its sum. All devices hold the whole residual stream.

Each takes the loss of its own share of the tokens, and so holds only a part of that stream's
gradient. A branch needs all of it, and gets it from the transpose of `summed`: one all-reduce
forward, and one back. What is not split, such as a norm, is averaged like any copy of a weight.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from config import ModelConfig, UserError


def check(cfg: ModelConfig, devices: int) -> None:
    """Raise unless so many `devices` can have equal shares."""
    sizes = {"heads": cfg.heads, "kv-heads": cfg.kv_heads, "mlp-width": cfg.mlp_width}
    if uneven := [f"--model.{name} {size}" for name, size in sizes.items() if size % devices]:
        fitting = [n for n in range(1, cfg.heads + 1) if not any(s % n for s in sizes.values())]
        raise UserError(
            f"--mesh.tensor {devices} does not divide {' or '.join(uneven)}; "
            f"give {' or '.join(map(str, fitting))}."
        )


def for_use(layer: dict[str, Any], devices: int) -> dict[str, Any]:
    """A layer's weights, with a share of each bias that every device adds to its part of a sum."""

    def shared(path: tuple, w: Array) -> Array:
        return w / devices if path[1].key in ("out", "down") and path[2].key == "bias" else w

    return jax.tree.map_with_path(shared, layer)


def summed(part_BTD: Array) -> Array:
    """A branch's output. It is stored like a product, so that it need not be added up again."""
    return checkpoint_name(
        lax.pcast(lax.psum(part_BTD, "tensor"), "tensor", to="varying"), "product"
    )


def own_tokens(rows: Any, devices: int) -> Any:
    """This device's share of each row of arrays that are (B, T, ...), padded with zeros."""

    def take(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % devices), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(len(x), devices, -1, *x.shape[2:])[:, lax.axis_index("tensor")]

    return jax.tree.map(take, rows)
