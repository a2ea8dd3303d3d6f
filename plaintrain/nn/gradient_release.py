"""Gradient release: each layer is updated as soon as the backward pass has its gradient.

This is a variation on train.py's step, for when the whole gradient would not fit. The model is the
same; only its scan over the layers is exchanged for one whose backward pass also holds the
optimizer. What lies outside the layers, such as a tied embedding, is updated once, at the end.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, P, lax
from jax.sharding import Mesh

import model
import optim
import utils
from model import Batch
from plaintrain import trees
from plaintrain.perf import memory
from plaintrain.settings import Config
from plaintrain.trees import Params

Trained = tuple[Params, Any]  # the weights and the optimizer's state

# --- Parts of the weights, and of each of the optimizer's moments alike ---


def _each(function: Callable, trained: Trained, *parts: Trained, counts: int = 0) -> Trained:
    """`function` of the trees that are nested like the weights. Counters come from `counts`."""

    def is_like_params(node: Any) -> bool:
        return isinstance(node, dict) and node.keys() <= trained[0].keys()

    def visit(*nodes: Any) -> Any:
        return function(*nodes) if is_like_params(nodes[0]) else nodes[counts]

    return jax.tree.map(visit, trained, *parts, is_leaf=is_like_params)


def _layer_of(name: str, number: Array, tree: Params) -> Params:
    """As a stack of one, which the optimizer treats as it does the whole stack."""
    layers = tree.get(name, {}).get("layers", {})  # Moments lack what is frozen.
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, number, 1), layers)


def _with_layer(name: str, number: Array, tree: Params, layer: Params) -> Params:
    if not layer:
        return tree
    write = partial(lax.dynamic_update_slice_in_dim, start_index=number, axis=0)
    return trees.merged(tree, {name: {"layers": jax.tree.map(write, tree[name]["layers"], layer)}})


def _outside(tree: Params) -> Params:
    """All but the layers."""
    parts = {k: _outside(v) if isinstance(v, dict) else v for k, v in tree.items() if k != "layers"}
    return {name: part for name, part in parts.items() if not isinstance(part, dict) or part}


# --- The step ---


class _Step(NamedTuple):
    """What is the same for all parts of one micro-batch."""

    cfg: Config
    mesh: Mesh
    rate: Array
    moves: Array  # whether it is the last, after which the weights move

    def as_own(self, specs: Params, weights: Params) -> Params:
        """As in train.py."""
        return jax.tree.map(
            lambda w, split: lax.pcast(w, utils.copy_axes(self.mesh, split), to="varying"),
            weights,
            utils.partitions(specs, self.mesh),
        )

    def update(self, specs: Params, part: Trained, grads: Params) -> tuple[Trained, Params]:
        """The `part` that `specs` declares after its update, and each gradient's squared norm."""
        splits = utils.partitions(trees.trainable(specs, specs), self.mesh)
        optimizer = optim.make_optimizer(self.cfg.optim, specs, self.rate)

        def mean(grad: Array, split: P) -> Array:
            summed = math.prod(self.mesh.shape[axis] for axis in split if axis)
            return lax.pmean(grad, utils.copy_axes(self.mesh, split)) / summed

        def square(grad: Array, split: P) -> Array:
            return lax.psum(jnp.vdot(grad, grad), tuple(axis for axis in split if axis))

        def take(whole: Params, old: Any) -> Trained:
            weights = trees.trainable(specs, whole)
            updates, new = optimizer.update(grads, old, weights)
            new["rate"] = optax.tree.where(self.moves, new["rate"], old["rate"])
            moved = optax.tree.where(self.moves, optax.apply_updates(weights, updates), weights)
            return trees.merged(whole, moved), new

        grads = jax.tree.map(mean, grads, splits)
        squares = jax.tree.map(square, grads, splits)
        is_sound = jnp.isfinite(optax.tree.sum(squares))
        # With a `where` instead, the CPU compiler copies the moments of all layers.
        return lax.cond(is_sound, take, lambda *part: part, *part), squares


def _releasing_pass(step: _Step, trained: Trained, loss: Callable) -> tuple[Trained, Any, Params]:
    """`trained` after the gradient of `loss(params, scan)`, what that logs, and the norms."""
    table, params, squares = model.param_table(step.cfg.model), trained[0], dict[str, Any]()

    def scan(hook: Array, _: Any, __: Any, name: str, layer: Callable, *inputs: Any) -> Any:
        specs, numbers = table[name]["layers"], jnp.arange(len(jax.tree.leaves(inputs[0])[0]))

        def run(number: Array, whole: Params, weights: Params, *inputs: Any) -> tuple[Array, Any]:
            own = jax.tree.map(lambda w: w[0], trees.merged(whole, weights))
            return layer(own, number, *inputs)

        def forward(x: Array, memory: Any, _: Any) -> tuple[Any, Any]:
            def one(x: Array, number: Array) -> tuple[Array, Any]:
                own = step.as_own(specs, _layer_of(name, number, params))
                y, aux = run(number, own, {}, x, memory)
                return y, (x, aux)

            y, (inputs, aux) = lax.scan(one, x, numbers)
            return (y, aux), (inputs, memory)

        def backward(saved: tuple[Array, Any], cotangents: tuple[Array, Any]) -> tuple:
            nonlocal trained  # A backward pass can only return gradients, so the rest leaves here.
            (inputs, memory), (d_y, d_aux) = saved, cotangents

            # The weights are read from the carry that they are written to, so XLA works in place.
            def one(carry: tuple, of_layer: tuple) -> tuple[tuple, Params]:
                (whole, d_y, d_memory), (number, x, d_aux) = carry, of_layer
                part = _each(partial(_layer_of, name, number), whole)
                own = step.as_own(specs, part[0])
                weights = trees.trainable(specs, own)
                _, pull_back = jax.vjp(partial(run, number, own), weights, x, memory)
                grads, d_x, more = pull_back((d_y, d_aux))
                part, square = step.update(specs, part, grads)
                whole = _each(partial(_with_layer, name, number), whole, part)
                return (whole, d_x, optax.tree.add(d_memory, more)), square

            carry, layers = (trained, d_y, optax.tree.zeros_like(memory)), (numbers, inputs, d_aux)
            (trained, d_x, d_memory), each = lax.scan(one, carry, layers, reverse=True)
            squares.update({name: {"layers": each}} if each else {})
            return d_x, d_memory, None

        stack = jax.custom_vjp(lambda *inputs: forward(*inputs)[0])
        stack.defvjp(forward, backward)
        # But for `hook`, autodiff would skip the backward pass where all before it is frozen.
        return stack(*inputs[1:], hook if trees.trainable(specs, specs) else None)

    specs = _outside(table)
    outside = step.as_own(specs, _outside(params))

    def loss_of(weights: Params, hook: Array) -> tuple[Array, Any]:
        return loss(trees.merged(trees.merged(params, outside), weights), partial(scan, hook))

    (grads, _), sums = jax.grad(loss_of, (0, 1), has_aux=True)(trees.trainable(specs, outside), 0.0)
    # Only now do the counters move on, so that every part has seen the same ones.
    part, square = step.update(specs, _each(_outside, trained), grads)
    norms = jax.tree.map(jnp.sqrt, trees.merged(squares, square))
    return _each(trees.merged, trained, part, counts=1), sums, norms


def update(
    cfg: Config, mesh: Mesh, rate: Array, state: Any, batch: Batch, key: Array
) -> tuple[Any, dict[str, Array], Params]:
    """The state after one update, the means to log, and `trees.norms` of the gradient."""
    cfg, trained = memory.fitted(cfg, mesh, batch), (state.params, state.opt_state)
    parts, counts = cfg.optim.accum, model.count_targets(cfg.model, batch)
    placed = jax.tree.map(lambda place: place.spec, utils.shardings(trained, cfg.model, mesh))
    inputs, checked = (placed, utils.row_sharding(mesh).spec, P(), P()), utils.can_check(cfg, mesh)

    @jax.shard_map(mesh=mesh, in_specs=inputs, out_specs=(placed, P(), P()), check_vma=checked)
    def on_each_device(
        trained: Trained, rows: tuple[Batch, Array], counts: dict, rate: Array
    ) -> tuple:
        share = jnp.maximum(counts["tokens"], 1) / (mesh.size * parts)  # an average micro-batch's

        def micro_step(trained: Trained, inputs: tuple) -> tuple[Trained, tuple]:
            (batch, keys), moves = inputs

            def loss(params: Params, scan: Callable) -> tuple[Array, dict[str, Array]]:
                compute = utils.compute(cfg, mesh)._replace(scan=scan)
                total, sums = model.objective(params, cfg.model, batch, compute, keys, counts)
                return total / share, sums

            trained, sums, norms = _releasing_pass(_Step(cfg, mesh, rate, moves), trained, loss)
            return trained, (lax.psum(sums, mesh.axis_names), norms)

        # Row r goes into micro-batch r % parts, on any number of devices.
        rows = jax.tree.map(lambda x: x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1), rows)
        is_last = jnp.arange(parts) == parts - 1
        trained, (sums, norms) = lax.scan(micro_step, trained, (rows, is_last))
        means = model.means(cfg.model, {name: each.sum(0) for name, each in sums.items()} | counts)
        means["grad_norm"] = jax.vmap(optax.tree.norm)(norms).mean()
        return trained, means, jax.tree.map(lambda each: each.mean(0), norms)

    with utils.matmul_precision(cfg, mesh):
        rows = batch, jax.random.split(key, len(batch.weights))
        (params, opt_state), means, norms = on_each_device(trained, rows, counts, rate)
    return replace(state, params=params, opt_state=opt_state), means, norms
