"""Parameters as a nested dict: how one is declared, and what is done to a whole tree of them."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, P

Params = dict[str, Any]  # of arrays; or of ParamSpecs, and then it is called a table


@dataclass(frozen=True)
class ParamSpec:
    """One parameter. Its role decides how it starts and is optimized, its axes how it is split."""

    shape: tuple[int, ...]
    role: Literal["matrix", "embedding", "scale", "bias"]
    axes: str  # a letter for each axis, as in model.py
    gain: float = 1.0  # on the standard deviation that it starts with, or on a scale's 1
    rate: float = 1.0  # on the learning rate
    kernel: int = 0  # of a convolution, the side: its rows are (inputs, kernel, kernel)
    frozen: bool = False  # Then it has no gradient and no optimizer state.
    exact: bool = False  # a matrix or table that is used in float32 at any precision
    dtype: str = "float32"  # Only what is frozen may have another.

    @property
    def stacked(self) -> bool:
        """Whether the first axis is the layer."""
        return self.axes.startswith("L")

    @property
    def outer_axes(self) -> int:
        """How many first axes count layers and experts, each with a matrix or vector of its own."""
        return self.axes.count("L") + self.axes.count("E")

    def partition(self, fsdp: int, tensor: int = 1) -> P:
        """Heads and MLP width go over `tensor` devices, and the longest other axis over `fsdp`."""
        split = {n: "tensor" for n, axis in enumerate(self.axes) if axis in "HGF" and tensor > 1}
        others = [n for n in range(self.outer_axes, len(self.shape)) if n not in split]
        if fsdp > 1 and (dividing := [n for n in others if self.shape[n] % fsdp == 0]):
            split[max(dividing, key=lambda axis: self.shape[axis])] = "fsdp"
        return P(*map(split.get, range(len(self.shape)))) if split else P()


def stacked(layer: Params, count: int) -> Params:
    """The specs of `count` layers in shared arrays, so that a scan compiles only one of them."""
    return jax.tree.map(lambda w: replace(w, shape=(count, *w.shape), axes=f"L{w.axes}"), layer)


def with_mup(table: Params, width: int, head_width: int) -> Params:
    """muP for Adam's kind, from a base of `width`, in starts and rates alone.

    Its factors on the logits and on attention's scores go into the weights before those. So the
    model computes what it did, and is exported as before.
    """

    def times(part: Params, factor: float) -> Params:
        return jax.tree.map(lambda w: replace(w, gain=w.gain * factor, rate=w.rate * factor), part)

    def by_inputs(spec: ParamSpec) -> ParamSpec:
        ratio = width / spec.shape[-2] if spec.role == "matrix" else 1
        return replace(spec, gain=spec.gain * ratio**0.5, rate=ratio)

    table = jax.tree.map(by_inputs, table)
    decoder, D = table["decoder"], table["embed"].shape[1]
    decoder["final_norm"] = times(decoder["final_norm"], width / D)
    for stack in {"encoder", "decoder"} & table.keys():
        for branch in filter(lambda branch: "q" in branch, table[stack]["layers"].values()):
            branch["q"] = times(branch["q"], (16 / head_width) ** 0.5)  # Scores go by 4 / K.
    return table


def size(table: Params, **wanted: Any) -> int:
    """How many numbers it declares, in the specs that have the `wanted` values."""
    specs = (spec for spec in jax.tree.leaves(table) if wanted.items() <= vars(spec).items())
    return sum(math.prod(spec.shape) for spec in specs)


def trainable(table: Params, tree: Params) -> Params:
    """`tree` without what `table` freezes."""
    return {
        name: trainable(part, tree[name]) if isinstance(part, dict) else tree[name]
        for name, part in table.items()
        if not all(spec.frozen for spec in jax.tree.leaves(part))
    }


def merged(tree: Params, part: Params) -> Params:
    """`tree` with the arrays that `part` has, at any depth."""
    inner = {k: merged(tree.get(k, {}), v) for k, v in part.items() if isinstance(v, dict)}
    return tree | part | inner


def by_path(tree: Any, *whole: type) -> dict[str, Any]:
    """Each leaf under its names, such as "decoder.layers.mlp.up.weight". The `whole` are leaves."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, whole))
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def norms(table: Params, tree: Params) -> Params:
    """The norm of each array, or where it is stacked of each of its layers."""

    def norm(spec: ParamSpec, x: Array) -> Array:
        return jnp.sqrt(jnp.square(x).sum(tuple(range(spec.stacked, x.ndim))))

    return jax.tree.map(norm, trainable(table, table), tree)
