"""Identities that lead a compiler to better kernels. None changes a result beyond rounding."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh


def on_tpu() -> bool:
    """Whether what is being traced is for one. A shard_map's mesh says so, under --plan too."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]
    return device.device_kind.startswith("TPU")


def flat(x: Array) -> Array:
    """`x` as a matrix of tokens, but not on a TPU, which lays it out better when it sees all axes.

    A GPU's products are of matrices. Across a reshape it fuses less, and copies what it adds to.
    """
    return x if on_tpu() else x.reshape(-1, x.shape[-1])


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
