"""Gradient release: each layer is updated as soon as the backward pass has its gradient.

This is a variation on train.py's step, for when the whole gradient would not fit. The model is the
same; only its scan over the layers is exchanged for one whose backward pass also holds the
optimizer. What lies outside the layers, such as a tied embedding, is updated once, at the end.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import modalities
import model
import optim
import sharding
import utils
from config import Config, ModelConfig
from layers import Layer, Params
from model import Batch

Trained = tuple[Params, Any]  # the weights and the optimizer's state

# --- Parts of the weights, and of each of the optimizer's moments alike ---


def _is_like_params(node: Any) -> bool:
    return isinstance(node, dict) and "embed" in node


def _each(function: Callable, trained: Trained, *parts: Trained, counts: int = 0) -> Trained:
    """`function` of the trees that are nested like the weights. Counters come from `counts`."""

    def visit(*nodes: Any) -> Any:
        return function(*nodes) if _is_like_params(nodes[0]) else nodes[counts]

    return jax.tree.map(visit, trained, *parts, is_leaf=_is_like_params)


def _layer_of(name: str, number: Array, tree: Params) -> Params:
    """As a stack of one, which the optimizer treats as it does the whole stack."""
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, number, 1), tree[name]["layers"])


def _with_layer(name: str, number: Array, tree: Params, layer: Params) -> Params:
    write = partial(lax.dynamic_update_slice_in_dim, start_index=number, axis=0)
    return tree | {name: tree[name] | {"layers": jax.tree.map(write, tree[name]["layers"], layer)}}


def _outside(tree: Params) -> Params:
    """All but the layers."""
    return {
        name: {k: v for k, v in part.items() if k != "layers"} if isinstance(part, dict) else part
        for name, part in tree.items()
    }


def _with_outside(tree: Params, outside: Params) -> Params:
    return {
        name: tree[name] | part if isinstance(part, dict) else part
        for name, part in outside.items()
    }


# --- The step ---


def _update_part(
    cfg: Config, mesh: Mesh, steps: int, moves: Array, table: Params, part: Trained, grads: Params
) -> tuple[Trained, Array]:
    """The part that `table` declares after its update, and its gradient's sum of squares."""
    partitions = sharding.partitions(table, mesh)
    grads = sharding.pmean_gradients(mesh, partitions, grads)

    def sum_of_squares(grad: Array, partition: P) -> Array:
        return lax.psum(jnp.vdot(grad, grad), tuple(axis for axis in partition if axis))

    squares = optax.tree.sum(jax.tree.map(sum_of_squares, grads, partitions))

    def take(weights: Params, old: Any) -> Trained:
        updates, new = optim.make_optimizer(cfg.optim, table, steps).update(grads, old, weights)
        new["rate"] = optax.tree.where(moves, new["rate"], old["rate"])
        return optax.tree.where(moves, optax.apply_updates(weights, updates), weights), new

    # With a `where` instead, the CPU compiler copies the moments of all layers.
    return lax.cond(jnp.isfinite(squares), take, lambda *part: part, *part), squares


def _releasing_pass(
    cfg: Config, mesh: Mesh, update: Callable, trained: Trained, loss: Callable
) -> tuple[Trained, dict[str, Array], Array]:
    """`trained` after the gradient of `loss(params, scan)`, what that logs, and the norm."""
    table, params, squares = model.param_table(cfg.model), trained[0], []

    def scan(_: ModelConfig, name: str, layer: Layer, shards: Params, x: Array, memory: Any) -> Any:
        specs = table[name]["layers"]
        own = partial(sharding.as_own, mesh, sharding.partitions(specs, mesh))
        numbers = jnp.arange(len(jax.tree.leaves(shards)[0]))

        def run(number: Array, weights: Params, x: Array, memory: Any) -> tuple[Array, Any]:
            return layer(jax.tree.map(lambda w: w[0], weights), number, x, memory)

        def forward(x: Array, memory: Any) -> tuple[Any, Any]:
            def step(x: Array, number: Array) -> tuple[Array, Any]:
                y, aux = run(number, own(_layer_of(name, number, params)), x, memory)
                return y, (x, aux)

            y, (inputs, aux) = lax.scan(step, x, numbers)
            return (y, aux), (inputs, memory)

        def backward(saved: tuple[Array, Any], cotangents: tuple[Array, Any]) -> tuple[Array, Any]:
            nonlocal trained  # A backward pass can only return gradients, so the rest leaves here.
            (inputs, memory), (d_y, d_aux) = saved, cotangents

            # The weights are read from the carry that they are written to, so XLA works in place.
            def step(carry: tuple, of_layer: tuple) -> tuple[tuple, Array]:
                (whole, d_y, d_memory), (number, x, d_aux) = carry, of_layer
                part = _each(partial(_layer_of, name, number), whole)
                _, pull_back = jax.vjp(partial(run, number), own(part[0]), x, memory)
                grads, d_x, more = pull_back((d_y, d_aux))
                part, square = update(specs, part, grads)
                whole = _each(partial(_with_layer, name, number), whole, part)
                return (whole, d_x, optax.tree.add(d_memory, more)), square

            carry = trained, d_y, optax.tree.zeros_like(memory)
            (trained, d_x, d_memory), each = lax.scan(
                step, carry, (numbers, inputs, d_aux), reverse=True
            )
            squares.append(each.sum())
            return d_x, d_memory

        stack = jax.custom_vjp(lambda x, memory: forward(x, memory)[0])
        stack.defvjp(forward, backward)
        return stack(x, memory)

    specs = _outside(table)
    outside = sharding.as_own(mesh, sharding.partitions(specs, mesh), _outside(params))
    grads, sums = jax.grad(lambda w: loss(_with_outside(params, w), scan), has_aux=True)(outside)
    # Only now do the counters move on, so that every part has seen the same ones.
    part, square = update(specs, _each(_outside, trained), grads)
    return _each(_with_outside, trained, part, counts=1), sums, jnp.sqrt(sum(squares, square))


def step(
    cfg: Config, mesh: Mesh, steps: int, trained: Trained, batch: Batch, key: Array
) -> tuple[Trained, dict[str, Array]]:
    """The weights and the optimizer's state after one update, and the means to log."""
    parts, counts = cfg.optim.accum, model.count_targets(cfg.model, batch)
    specs = jax.tree.map(lambda placed: placed.spec, utils.shardings(trained, cfg.model, mesh))

    @sharding.shard_map(
        cfg, mesh, in_specs=(specs, sharding.rows(mesh), P()), out_specs=(specs, P())
    )
    def on_each_device(trained: Trained, rows: tuple[Batch, Array], counts: dict) -> tuple:
        share = jnp.maximum(counts["tokens"], 1) / (mesh.size * parts)  # an average micro-batch's

        def micro_step(trained: Trained, inputs: tuple) -> tuple[Trained, tuple]:
            (batch, keys), moves = inputs

            def loss(params: Params, scan: Callable) -> tuple[Array, dict[str, Array]]:
                ours = how._replace(scan=scan)
                total, sums = model.objective(
                    params, cfg.model, batch, dropout_keys=keys, how=ours, counts=counts
                )
                return total / share, sums

            update = partial(_update_part, cfg, mesh, steps, moves)
            trained, sums, norm = _releasing_pass(cfg, mesh, update, trained, loss)
            return trained, (lax.psum(sums, mesh.axis_names), norm)

        # Row r goes into micro-batch r % parts, on any number of devices.
        rows = jax.tree.map(lambda x: x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1), rows)
        moves = jnp.arange(parts) == parts - 1
        trained, (sums, norms) = lax.scan(micro_step, trained, (rows, moves))
        means = modalities.means(jax.tree.map(jnp.sum, sums), counts)
        return trained, means | {"grad_norm": norms.mean()}

    keys = jax.random.split(key, len(batch.weights))
    with utils.computing(cfg, mesh) as how:
        return on_each_device(trained, (batch, keys), counts)
