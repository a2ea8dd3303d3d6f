"""Muon's products: the Newton-Schulz iteration, with each matrix on one device."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

# N matrices, of all layers and experts; R rows; C columns

_A, _B, _C = 3.4445, -4.7750, 2.0315  # Keller Jordan's


def _iterated(x_NRC: Array) -> Array:
    """Matrices of norm 1, with their singular values brought near to 1."""
    tall = x_NRC.shape[1] > x_NRC.shape[2]
    for _ in range(5):
        gram = x_NRC.mT @ x_NRC if tall else x_NRC @ x_NRC.mT
        wide, eye = gram.astype(jnp.float32), jnp.eye(gram.shape[1])
        factor = (_A * eye + _B * wide + _C * (gram @ gram).astype(jnp.float32)).astype(gram.dtype)
        x_NRC = x_NRC @ factor if tall else factor @ x_NRC
    return x_NRC


def _among_copies(x_NRC: Array, axes: tuple[str, ...]) -> Array:
    """Devices along `axes` hold the same matrices. Each takes a few, and all get the results."""
    own = math.ceil(len(x_NRC) / lax.axis_size(axes))
    if own == len(x_NRC):
        return _iterated(x_NRC)
    numbers = lax.axis_index(axes) * own + jnp.arange(own)  # Those past the last are dropped.
    results = _iterated(x_NRC.at[numbers].get(mode="fill", fill_value=0))
    return lax.psum(jnp.zeros_like(x_NRC).at[numbers].set(results, mode="drop"), axes)


def orthogonalised(x: Array, spec: Any, mesh: Mesh | None) -> Array:
    """`_iterated` on the matrices of the parameter `spec`, which lie on `mesh` as that says."""
    if mesh is None or mesh.size == 1:
        return _iterated(x.reshape(-1, *x.shape[-2:])).reshape(x.shape)
    partition = spec.partition(mesh.shape.get("fsdp", 1), mesh.shape.get("tensor", 1))
    splits = {name: axis - x.ndim + 3 for axis, name in enumerate(partition) if name}

    @jax.shard_map(mesh=mesh, in_specs=partition, out_specs=partition, check_vma=False)
    def on_each_device(shard: Array) -> Array:
        count, ways = math.prod(shard.shape[:-2]), math.prod(mesh.shape[name] for name in splits)
        x_NRC = jnp.pad(
            shard.reshape(count, *shard.shape[-2:]), [(0, -count % ways), (0, 0), (0, 0)]
        )
        for name, axis in splits.items():  # From a part of every matrix to the whole of a few.
            x_NRC = lax.all_to_all(x_NRC, name, 0, axis, tiled=True)
        x_NRC = _among_copies(x_NRC, tuple(name for name in mesh.axis_names if name not in splits))
        for name, axis in reversed(splits.items()):
            x_NRC = lax.all_to_all(x_NRC, name, axis, 0, tiled=True)
        return x_NRC[:count].reshape(shard.shape)

    return on_each_device(x)
