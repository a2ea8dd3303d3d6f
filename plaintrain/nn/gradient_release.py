"""Gradient release: each layer is updated as soon as the backward pass has its gradient.

This is a variation on train.py's step, for when the whole gradient would not fit in memory. The
model is the same. Only its scan over the layers is replaced, by a scan whose backward pass also
runs the optimizer. Weights outside the layers, such as a tied embedding, are updated at the end.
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

# --- Slicing the weights and the optimizer's moments ---


def _map_trees(
    function: Callable, trained: Trained, *parts: Trained, counters_from: int = 0
) -> Trained:
    """Map `function` over the weights, and over each optimizer moment that is nested like them.

    The optimizer's counters are copied from `(trained, *parts)[counters_from]`.
    """

    def is_like_params(node: Any) -> bool:
        return isinstance(node, dict) and node.keys() <= trained[0].keys()

    def visit(*nodes: Any) -> Any:
        return function(*nodes) if is_like_params(nodes[0]) else nodes[counters_from]

    return jax.tree.map(visit, trained, *parts, is_leaf=is_like_params)


def _layer_of(name: str, number: Array, tree: Params) -> Params:
    """Return one layer as a stack of one, which the optimizer treats like the whole stack."""
    layers = tree.get(name, {}).get("layers", {})  # Frozen weights have no moments.
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, number, 1), layers)


def _with_layer(name: str, number: Array, tree: Params, layer: Params) -> Params:
    """Return `tree` with `layer` written into the stack `name`, at the index `number`."""
    if not layer:
        return tree
    write = partial(lax.dynamic_update_slice_in_dim, start_index=number, axis=0)
    layers = jax.tree.map(write, tree[name]["layers"], layer)
    return trees.merged(tree, {name: {"layers": layers}})


def _without_layers(tree: Params) -> Params:
    """Return `tree` without its layers, and without the dicts that this leaves empty."""
    parts = {
        name: _without_layers(part) if isinstance(part, dict) else part
        for name, part in tree.items()
        if name != "layers"
    }
    return {name: part for name, part in parts.items() if not isinstance(part, dict) or part}


# --- The step ---


class Step(NamedTuple):
    """A training step with gradient release. train.py passes in two of its own functions."""

    cfg: Config
    mesh: Mesh
    learning_rate: Any
    mark_varying: Callable
    mean_over_devices: Callable
    is_last: Any = True  # Only the last micro-batch changes the weights.

    def _varying(self, specs: Params, weights: Params) -> Params:
        partitions = utils.partitions(specs, self.mesh)
        return jax.tree.map(partial(self.mark_varying, self.mesh), weights, partitions)

    def _update(self, specs: Params, part: Trained, grads: Params) -> tuple[Trained, Params]:
        """Update the `part` that `specs` declares. Also return each gradient's squared norm."""
        partitions = utils.partitions(trees.trainable(specs, specs), self.mesh)
        optimizer = optim.make_optimizer(self.cfg.optim, specs, self.learning_rate)

        def squared_norm(grad: Array, partition: P) -> Array:
            return lax.psum(jnp.vdot(grad, grad), tuple(axis for axis in partition if axis))

        def apply(params: Params, old_state: Any) -> Trained:
            weights = trees.trainable(specs, params)
            updates, new_state = optimizer.update(grads, old_state, weights)
            new_state["rate"] = optax.tree.where(self.is_last, new_state["rate"], old_state["rate"])
            weights = optax.tree.where(self.is_last, optax.apply_updates(weights, updates), weights)
            return trees.merged(params, weights), new_state

        grads = jax.tree.map(partial(self.mean_over_devices, self.mesh), grads, partitions)
        squares = jax.tree.map(squared_norm, grads, partitions)
        is_finite = jnp.isfinite(optax.tree.sum(squares))
        # With a `where` instead of a `cond`, the CPU compiler copies the moments of all layers.
        return lax.cond(is_finite, apply, lambda *part: part, *part), squares

    def _forward_and_backward(
        self, trained: Trained, loss: Callable
    ) -> tuple[Trained, Any, Params]:
        """Apply the gradient of `loss(params, scan)`. Also return metrics and gradient norms."""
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
            # the arrays that the layer closes over, such as the encoder's output.
            first = numbers[0]
            run, captured = jax.closure_convert(run_layer, carry, layer_weights(first), first)

            def forward(carry: Any, captured: list[Array], _: Any) -> tuple[Any, Any]:
                def one_layer(carry: Any, number: Array) -> tuple[Any, Any]:
                    output, aux = run(carry, layer_weights(number), number, *captured)
                    return output, (carry, aux)

                output, (inputs, aux) = lax.scan(one_layer, carry, numbers)
                return (output, aux), (inputs, captured)

            def backward(saved: tuple, cotangents: tuple) -> tuple:
                nonlocal trained  # A backward pass can return only gradients, not new weights.
                inputs, captured = saved
                d_output, d_aux = cotangents

                # We read the weights from the state that we write them to, so XLA makes no copy.
                def one_layer(state: tuple, layer_inputs: tuple) -> tuple[tuple, Params]:
                    whole, d_output, d_captured = state
                    number, carry, d_aux = layer_inputs
                    part = _map_trees(partial(_layer_of, name, number), whole)
                    layer_params = self._varying(specs, part[0])

                    def rerun(weights: Params, carry: Any, captured: list[Array]) -> Any:
                        return run(carry, trees.merged(layer_params, weights), number, *captured)

                    trainable = trees.trainable(specs, layer_params)
                    _, pull_back = jax.vjp(rerun, trainable, carry, captured)
                    grads, d_carry, d_captured_here = pull_back((d_output, d_aux))
                    part, layer_squares = self._update(specs, part, grads)
                    whole = _map_trees(partial(_with_layer, name, number), whole, part)
                    d_captured = optax.tree.add(d_captured, d_captured_here)
                    return (whole, d_carry, d_captured), layer_squares

                state = trained, d_output, optax.tree.zeros_like(captured)
                per_layer = numbers, inputs, d_aux
                state, stack_squares = lax.scan(one_layer, state, per_layer, reverse=True)
                trained, d_carry, d_captured = state
                if stack_squares:
                    squares[name] = {"layers": stack_squares}
                return d_carry, d_captured, None

            stack = jax.custom_vjp(lambda *inputs: forward(*inputs)[0])
            stack.defvjp(forward, backward)
            # Without `hook`, autodiff would skip this backward pass if all earlier weights are
            # frozen.
            return stack(carry, captured, hook if trees.trainable(specs, specs) else None)

        specs = _without_layers(table)
        outside = self._varying(specs, _without_layers(params))

        def loss_of(weights: Params, hook: Array) -> tuple[Array, Any]:
            merged = trees.merged(trees.merged(params, outside), weights)
            return loss(merged, partial(scan, hook))

        trainable = trees.trainable(specs, outside)
        (grads, _), sums = jax.grad(loss_of, (0, 1), has_aux=True)(trainable, 0.0)
        # Only now do the optimizer's counters advance, so every part has seen the same values.
        part, outside_squares = self._update(specs, _map_trees(_without_layers, trained), grads)
        norms = jax.tree.map(jnp.sqrt, trees.merged(squares, outside_squares))
        return _map_trees(trees.merged, trained, part, counters_from=1), sums, norms

    def _run(
        self, trained: Trained, batch: Batch, key: Array, custom_loss: CustomLoss | None
    ) -> tuple[Trained, dict[str, Array], Params]:
        """Run all micro-batches. Return the updated `trained`, the metrics and gradient norms."""
        cfg = self.cfg
        mesh = self.mesh
        accum = cfg.optim.accum
        shardings = utils.shardings(trained, cfg.model, mesh)
        partitions = jax.tree.map(lambda sharding: sharding.spec, shardings)
        loss_partitions = custom_loss and custom_loss.partitions(mesh)

        @jax.shard_map(
            mesh=mesh,
            in_specs=(partitions, loss_partitions, utils.batch_sharding(mesh).spec, P(), P()),
            out_specs=(partitions, P(), P()),
            check_vma=utils.can_check_vma(cfg, mesh),
        )
        def on_each_device(
            trained: Trained, custom_loss: Any, inputs: Any, counts: dict, learning_rate: Array
        ) -> tuple:
            custom_loss = jax.tree.map(
                partial(self.mark_varying, mesh), custom_loss, loss_partitions
            )
            targets_per_micro_batch = jnp.maximum(counts["tokens"], 1) / (mesh.size * accum)

            def micro_step(trained: Trained, inputs: tuple) -> tuple[Trained, tuple]:
                (batch, keys), is_last = inputs

                def loss(params: Params, scan: Callable) -> tuple[Array, dict[str, Array]]:
                    compute = utils.compute(cfg, mesh)._replace(scan_with_updates=scan)
                    total, sums = model.objective(
                        params, cfg.model, batch, compute, keys, counts, custom_loss
                    )
                    return total / targets_per_micro_batch, sums

                step = self._replace(learning_rate=learning_rate, is_last=is_last)
                trained, sums, norms = step._forward_and_backward(trained, loss)
                return trained, (lax.psum(sums, mesh.axis_names), norms)

            # Sequence i goes into micro-batch i % accum, on any number of devices.
            inputs = jax.tree.map(
                lambda x: x.reshape(-1, accum, *x.shape[1:]).swapaxes(0, 1), inputs
            )
            is_last = jnp.arange(accum) == accum - 1
            trained, (sums, norms) = lax.scan(micro_step, trained, (inputs, is_last))
            sums = {name: each.sum(0) for name, each in sums.items()}
            metrics = model.average_metrics(cfg.model, sums, counts)
            metrics["grad_norm"] = jax.vmap(optax.tree.norm)(norms).mean()
            return trained, metrics, jax.tree.map(lambda each: each.mean(0), norms)

        inputs = batch, jax.random.split(key, len(batch.weights))
        counts = model.count_targets(cfg.model, batch)
        with utils.matmul_precision(cfg, mesh):
            learning_rate = jnp.float32(self.learning_rate)
            return on_each_device(trained, custom_loss, inputs, counts, learning_rate)

    def apply(
        self, state: Any, batch: Batch, key: Array, custom_loss: CustomLoss | None
    ) -> tuple[Any, dict[str, Array], Params]:
        """Return the state after one step, the metrics to log, and the gradient's norms."""
        trained = state.params, state.opt_state
        (params, opt_state), metrics, norms = self._run(trained, batch, key, custom_loss)
        return replace(state, params=params, opt_state=opt_state), metrics, norms

    def gradients(self, params: Params, batch: Batch, key: Array) -> Params:
        """Return the gradient that this step would apply: Adam's first moment, with beta1 = 0."""
        optim_cfg = OptimConfig(beta1=0, clip_norm=0)
        table = model.param_table(self.cfg.model)
        optimizer = optim.make_optimizer(optim_cfg, table, rate=0)
        opt_state = optimizer.init(trees.trainable(table, params))
        step = self._replace(cfg=replace(self.cfg, optim=optim_cfg))
        (_, opt_state), _, _ = step._run((params, opt_state), batch, key, None)
        return opt_state["direction"].mu
