"""Parameters as a nested dict: how to declare a parameter, and operations on a whole tree."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, P

Params = dict[str, Any]  # The leaves are arrays. If they are ParamSpecs, we call it a table.


@dataclass(frozen=True)
class ParamSpec:
    """A parameter. Its role sets how it is initialized and optimized, and its axes its sharding."""

    shape: tuple[int, ...]
    role: Literal["matrix", "embedding", "scale", "bias"]
    axes: str  # a letter for each axis, as in model.py
    gain: float = 1.0  # multiplies the initial standard deviation, or a scale's initial value of 1
    rate: float = 1.0  # multiplies the learning rate
    kernel: int = 0  # a convolution's kernel size; the matrix's rows are (inputs, kernel, kernel)
    frozen: bool = False  # A frozen parameter has no gradient and no optimizer state.
    exact: bool = False  # whether this matrix or table is used in float32 at any precision
    dtype: str = "float32"  # Only a frozen parameter may have another dtype.

    @property
    def stacked(self) -> bool:
        """Whether the first axis is the layer."""
        return self.axes.startswith("L")

    @property
    def outer_axes(self) -> int:
        """The number of leading axes that index layers and experts."""
        return self.axes.count("L") + self.axes.count("E")

    def partition(self, fsdp: int, tensor: int = 1) -> P:
        """Split heads and MLP width over `tensor` devices, and one other axis over `fsdp` devices.

        That other axis is the longest one that `fsdp` divides, apart from layers and experts.
        """
        split = {n: "tensor" for n, axis in enumerate(self.axes) if axis in "HGF" and tensor > 1}
        others = [n for n in range(self.outer_axes, len(self.shape)) if n not in split]
        divisible = [n for n in others if fsdp > 1 and self.shape[n] % fsdp == 0]
        if divisible:
            split[max(divisible, key=lambda axis: self.shape[axis])] = "fsdp"
        return P(*map(split.get, range(len(self.shape)))) if split else P()


def stacked(layer: Params, count: int) -> Params:
    """Give each spec a first axis of `count` layers, so that a scan compiles only one layer."""
    return jax.tree.map(lambda w: replace(w, shape=(count, *w.shape), axes=f"L{w.axes}"), layer)


def with_mup(table: Params, width: int, head_width: int) -> Params:
    """Apply muP with the base width `width`, for optimizers like Adam.

    This changes only initial scales and learning rates. muP's multipliers on the logits and on the
    attention scores are folded into the weights that come before them. So the forward pass and the
    export stay the same.
    """

    def scaled(part: Params, factor: float) -> Params:
        return jax.tree.map(lambda w: replace(w, gain=w.gain * factor, rate=w.rate * factor), part)

    def scaled_by_fan_in(spec: ParamSpec) -> ParamSpec:
        ratio = width / spec.shape[-2] if spec.role == "matrix" else 1
        return replace(spec, gain=spec.gain * ratio**0.5, rate=ratio)

    table = jax.tree.map(scaled_by_fan_in, table)
    decoder = table["decoder"]
    D = table["embed"].shape[1]
    decoder["final_norm"] = scaled(decoder["final_norm"], width / D)
    for stack in {"encoder", "decoder"} & table.keys():
        for sublayer in table[stack]["layers"].values():
            if "q" in sublayer:  # Scale the attention scores by 4 / K instead of 1 / sqrt(K).
                sublayer["q"] = scaled(sublayer["q"], (16 / head_width) ** 0.5)
    return table


def size(table: Params, **wanted: Any) -> int:
    """Count the parameters in the specs whose fields have the `wanted` values."""
    specs = (spec for spec in jax.tree.leaves(table) if wanted.items() <= vars(spec).items())
    return sum(math.prod(spec.shape) for spec in specs)


def trainable(table: Params, tree: Params) -> Params:
    """Return `tree` without the parameters that `table` freezes."""
    return {
        name: trainable(part, tree[name]) if isinstance(part, dict) else tree[name]
        for name, part in table.items()
        if not all(spec.frozen for spec in jax.tree.leaves(part))
    }


def merged(tree: Params, part: Params) -> Params:
    """Return `tree` updated with the arrays of `part`, at any depth."""
    inner = {k: merged(tree.get(k, {}), v) for k, v in part.items() if isinstance(v, dict)}
    return tree | part | inner


def by_path(tree: Any, *whole: type) -> dict[str, Any]:
    """Return each leaf by its path, such as "decoder.layers.mlp.up.weight".

    An instance of one of the types `whole` counts as a leaf.
    """
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, whole))
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def norms(table: Params, tree: Params) -> Params:
    """Return the norm of each array. A stacked array gets one norm for each layer."""

    def norm(spec: ParamSpec, x: Array) -> Array:
        first_axis = 1 if spec.stacked else 0
        return jnp.sqrt(jnp.square(x).sum(tuple(range(first_axis, x.ndim))))

    return jax.tree.map(norm, trainable(table, table), tree)
