"""Gradient release: each layer is updated as soon as the backward pass has its gradient.

This is a variation on train.py's step, for when the whole gradient would not fit. The model is the
same; only its scan over the layers is exchanged for one whose backward pass also holds the
optimizer. What lies outside the layers, such as a tied embedding, is updated once, at the end.
"""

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
from plaintrain.nn.custom_loss import CustomLoss
from plaintrain.settings import Config, OptimConfig
from plaintrain.trees import Params

Trained = tuple[Params, Any]  # the weights and the optimizer's state

# --- Parts of the weights, and of each of the optimizer's moments alike ---


def _each(function: Callable, trained: Trained, *parts: Trained, counts: int = 0) -> Trained:
    """Map `function` over the trees that are nested like the weights.

    The optimizer's counters are copied from the argument at the index `counts`.
    """

    def is_like_params(node: Any) -> bool:
        return isinstance(node, dict) and node.keys() <= trained[0].keys()

    def visit(*nodes: Any) -> Any:
        return function(*nodes) if is_like_params(nodes[0]) else nodes[counts]

    return jax.tree.map(visit, trained, *parts, is_leaf=is_like_params)


def _layer_of(name: str, number: Array, tree: Params) -> Params:
    """Return one layer as a stack of one, which the optimizer treats like the whole stack."""
    layers = tree.get(name, {}).get("layers", {})  # Moments lack what is frozen.
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, number, 1), layers)


def _with_layer(name: str, number: Array, tree: Params, layer: Params) -> Params:
    if not layer:
        return tree
    write = partial(lax.dynamic_update_slice_in_dim, start_index=number, axis=0)
    return trees.merged(tree, {name: {"layers": jax.tree.map(write, tree[name]["layers"], layer)}})


def _outside(tree: Params) -> Params:
    """Return everything but the layers."""
    parts = {k: _outside(v) if isinstance(v, dict) else v for k, v in tree.items() if k != "layers"}
    return {name: part for name, part in parts.items() if not isinstance(part, dict) or part}


# --- The step ---


class Step(NamedTuple):
    """A training step with gradient release. train.py lends it the two functions."""

    cfg: Config
    mesh: Mesh
    rate: Any
    mark_varying: Callable
    mean_over_devices: Callable
    moves: Any = True  # whether this is the last micro-batch, after which the weights move

    def _varying(self, specs: Params, weights: Params) -> Params:
        partitions = utils.partitions(specs, self.mesh)
        return jax.tree.map(partial(self.mark_varying, self.mesh), weights, partitions)

    def _update(self, specs: Params, part: Trained, grads: Params) -> tuple[Trained, Params]:
        """Update the `part` that `specs` declares. Also return each gradient's squared norm."""
        partitions = utils.partitions(trees.trainable(specs, specs), self.mesh)
        optimizer = optim.make_optimizer(self.cfg.optim, specs, self.rate)

        def squared_norm(grad: Array, partition: P) -> Array:
            return lax.psum(jnp.vdot(grad, grad), tuple(axis for axis in partition if axis))

        def apply(whole: Params, old: Any) -> Trained:
            weights = trees.trainable(specs, whole)
            updates, new = optimizer.update(grads, old, weights)
            new["rate"] = optax.tree.where(self.moves, new["rate"], old["rate"])
            moved = optax.tree.where(self.moves, optax.apply_updates(weights, updates), weights)
            return trees.merged(whole, moved), new

        grads = jax.tree.map(partial(self.mean_over_devices, self.mesh), grads, partitions)
        squares = jax.tree.map(squared_norm, grads, partitions)
        is_finite = jnp.isfinite(optax.tree.sum(squares))
        # With a `where` instead, the CPU compiler copies the moments of all layers.
        return lax.cond(is_finite, apply, lambda *part: part, *part), squares

    def _releasing_pass(self, trained: Trained, loss: Callable) -> tuple[Trained, Any, Params]:
        """Apply the gradient of `loss(params, scan)`. Also return its metrics and the norms."""
        table = model.param_table(self.cfg.model)
        params = trained[0]
        squares: dict[str, Any] = {}

        def scan(hook: Array, name: str, layer: Callable, carry: Any) -> Any:
            specs = table[name]["layers"]
            numbers = jnp.arange(jax.tree.leaves(specs)[0].shape[0])

            def layer_weights(number: Array) -> Params:
                return self._varying(specs, _layer_of(name, number, params))

            def run_layer(carry: Any, weights: Params, number: Array) -> tuple[Any, Any]:
                return layer(carry, jax.tree.map(lambda w: w[0], weights), number)

            # A custom_vjp must take every array that needs a gradient as an argument. This finds
            # those that the layer closes over, such as the encoder's output.
            first = numbers[0]
            run, captured = jax.closure_convert(run_layer, carry, layer_weights(first), first)

            def forward(carry: Any, captured: list[Array], _: Any) -> tuple[Any, Any]:
                def one_layer(carry: Any, number: Array) -> tuple[Any, Any]:
                    output, aux = run(carry, layer_weights(number), number, *captured)
                    return output, (carry, aux)

                output, (inputs, aux) = lax.scan(one_layer, carry, numbers)
                return (output, aux), (inputs, captured)

            def backward(saved: tuple, cotangents: tuple) -> tuple:
                nonlocal trained  # A backward pass can only return gradients.
                inputs, captured = saved
                d_output, d_aux = cotangents

                # The weights are read from the state that they are written to, so XLA won't copy.
                def one_layer(state: tuple, of_layer: tuple) -> tuple[tuple, Params]:
                    whole, d_output, d_captured = state
                    number, carry, d_aux = of_layer
                    part = _each(partial(_layer_of, name, number), whole)
                    own = self._varying(specs, part[0])

                    def rerun(weights: Params, carry: Any, captured: list[Array]) -> Any:
                        return run(carry, trees.merged(own, weights), number, *captured)

                    _, pull_back = jax.vjp(rerun, trees.trainable(specs, own), carry, captured)
                    grads, d_carry, more = pull_back((d_output, d_aux))
                    part, square = self._update(specs, part, grads)
                    whole = _each(partial(_with_layer, name, number), whole, part)
                    return (whole, d_carry, optax.tree.add(d_captured, more)), square

                state = trained, d_output, optax.tree.zeros_like(captured)
                state, each = lax.scan(one_layer, state, (numbers, inputs, d_aux), reverse=True)
                trained, d_carry, d_captured = state
                if each:
                    squares[name] = {"layers": each}
                return d_carry, d_captured, None

            stack = jax.custom_vjp(lambda *inputs: forward(*inputs)[0])
            stack.defvjp(forward, backward)
            # Without `hook`, autodiff would skip the backward pass if everything before is frozen.
            return stack(carry, captured, hook if trees.trainable(specs, specs) else None)

        specs = _outside(table)
        outside = self._varying(specs, _outside(params))

        def loss_of(weights: Params, hook: Array) -> tuple[Array, Any]:
            return loss(trees.merged(trees.merged(params, outside), weights), partial(scan, hook))

        trainable = trees.trainable(specs, outside)
        (grads, _), sums = jax.grad(loss_of, (0, 1), has_aux=True)(trainable, 0.0)
        # Only now do the optimizer's counters advance, so every part has seen the same values.
        part, square = self._update(specs, _each(_outside, trained), grads)
        norms = jax.tree.map(jnp.sqrt, trees.merged(squares, square))
        return _each(trees.merged, trained, part, counts=1), sums, norms

    def _run(
        self, trained: Trained, batch: Batch, key: Array, custom_loss: CustomLoss | None
    ) -> tuple[Trained, dict[str, Array], Params]:
        cfg, mesh = self.cfg, self.mesh
        parts = cfg.optim.accum
        partitions = jax.tree.map(lambda to: to.spec, utils.shardings(trained, cfg.model, mesh))
        loss_partitions = custom_loss and custom_loss.partitions(mesh)

        @jax.shard_map(
            mesh=mesh,
            in_specs=(partitions, loss_partitions, utils.row_sharding(mesh).spec, P(), P()),
            out_specs=(partitions, P(), P()),
            check_vma=utils.can_check(cfg, mesh),
        )
        def on_each_device(
            trained: Trained, custom_loss: Any, inputs: Any, counts: dict, rate: Array
        ) -> tuple:
            custom_loss = jax.tree.map(
                partial(self.mark_varying, mesh), custom_loss, loss_partitions
            )
            targets_per_micro_batch = jnp.maximum(counts["tokens"], 1) / (mesh.size * parts)

            def micro_step(trained: Trained, inputs: tuple) -> tuple[Trained, tuple]:
                (batch, keys), moves = inputs

                def loss(params: Params, scan: Callable) -> tuple[Array, dict[str, Array]]:
                    compute = utils.compute(cfg, mesh)._replace(scan_with_updates=scan)
                    total, sums = model.objective(
                        params, cfg.model, batch, compute, keys, counts, custom_loss
                    )
                    return total / targets_per_micro_batch, sums

                step = self._replace(rate=rate, moves=moves)
                trained, sums, norms = step._releasing_pass(trained, loss)
                return trained, (lax.psum(sums, mesh.axis_names), norms)

            # Sequence r goes into micro-batch r % parts, on any number of devices.
            inputs = jax.tree.map(
                lambda x: x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1), inputs
            )
            is_last = jnp.arange(parts) == parts - 1
            trained, (sums, norms) = lax.scan(micro_step, trained, (inputs, is_last))
            sums = {name: each.sum(0) for name, each in sums.items()}
            metrics = model.average_metrics(cfg.model, sums, counts)
            metrics["grad_norm"] = jax.vmap(optax.tree.norm)(norms).mean()
            return trained, metrics, jax.tree.map(lambda each: each.mean(0), norms)

        inputs = batch, jax.random.split(key, len(batch.weights))
        counts = model.count_targets(cfg.model, batch)
        with utils.matmul_precision(cfg, mesh):
            return on_each_device(trained, custom_loss, inputs, counts, jnp.float32(self.rate))

    def apply(
        self, state: Any, batch: Batch, key: Array, custom_loss: CustomLoss | None
    ) -> tuple[Any, dict[str, Array], Params]:
        """Return the state after one step, the metrics to log, and the gradient's norms."""
        trained = state.params, state.opt_state
        (params, opt_state), metrics, norms = self._run(trained, batch, key, custom_loss)
        return replace(state, params=params, opt_state=opt_state), metrics, norms

    def gradients(self, params: Params, batch: Batch, key: Array) -> Params:
        """Return the gradient that this step would apply, which is Adam's moment if beta1 is 0."""
        recipe = OptimConfig(beta1=0, clip_norm=0)
        table = model.param_table(self.cfg.model)
        opt_state = optim.make_optimizer(recipe, table, rate=0).init(trees.trainable(table, params))
        step = self._replace(cfg=replace(self.cfg, optim=recipe))
        (_, opt_state), _, _ = step._run((params, opt_state), batch, key, None)
        return opt_state["direction"].mu
