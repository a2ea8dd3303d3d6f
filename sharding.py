"""Weights inside a shard_map: which part a device has, and how devices agree on its gradient."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from config import Config
from data import row_sharding
from layers import Params
from utils import attention_kernel, fsdp_size


def partitions(table: Params, mesh: Mesh) -> Params:
    """How each parameter of `table` is split."""
    return jax.tree.map(lambda spec: spec.partition(fsdp_size(mesh)), table)


def rows(mesh: Mesh) -> P:
    """How a batch is split."""
    return row_sharding(mesh).spec


def shard_map(cfg: Config, mesh: Mesh, *, in_specs: Any, out_specs: Any) -> Callable:
    """JAX's, which checks what differs between devices. The fused kernels cannot tell it."""
    checked = attention_kernel(cfg, mesh) == "xla"
    return jax.shard_map(mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=checked)


def _copies(mesh: Mesh, partition: P) -> tuple[str, ...]:
    """The axes along which devices hold the same part of a weight."""
    return tuple(axis for axis in mesh.axis_names if axis not in partition)


def as_own(mesh: Mesh, partitions: Params, params: Params) -> Params:
    """Mark the weights as each device's own.

    Otherwise autodiff adds up their gradients across the copies by itself, and a pmean after that
    would be N times too large.
    """
    return jax.tree.map(
        lambda w, part: lax.pcast(w, _copies(mesh, part), to="varying"), params, partitions
    )


def pmean_gradients(mesh: Mesh, partitions: Params, grads: Params) -> Params:
    """The mean over all devices of the gradients of weights that were `as_own`."""

    def mean(grad: Array, partition: P) -> Array:
        # The gradient of a gather has summed over "fsdp" already.
        summed = fsdp_size(mesh) if "fsdp" in partition else 1
        return lax.pmean(grad, _copies(mesh, partition)) / summed

    return jax.tree.map(mean, grads, partitions)
