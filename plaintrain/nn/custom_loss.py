"""A custom loss, which `train.train` minimizes in place of the mean of `model.token_loss`.

The loss function sees whole sequences, with one number for each token. Logits exist for only one
chunk of tokens at a time, and the backward pass recomputes them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

import model
import utils
from loss import cross_entropy, split_into_chunks
from model import Batch, Compute
from plaintrain.nn import lora, parallel, ring_attention
from plaintrain.settings import ModelConfig, UserError
from plaintrain.trees import Params

# B batch, T sequence length, U a device's shard of T, D hidden size, V vocabulary, C chunk size

_RESERVED = "loss", "accuracy", "tokens", "rows"


@dataclass(frozen=True)
class Predictions:
    """One model's predictions for a batch."""

    _cfg: ModelConfig
    _head_VD: Array
    _x_BUD: Array
    _targets_BU: Array
    _gather: Callable[[Array], Array]  # assembles whole sequences from the devices' shards

    def _map_tokens(self, function: Callable, *others: "Predictions") -> Array:
        """Call `function(target, *logits)` for every token, and return the results as (B, T)."""
        models = [self, *others]
        V = min(len(each._head_VD) for each in models)  # A head may have unused rows.

        @jax.checkpoint
        def map_chunk(inputs: list[Array]) -> Array:
            targets_C, *hidden = inputs
            logits = [
                model.project(each._cfg, each._head_VD, x_CD)[:, :V]
                for each, x_CD in zip(models, hidden, strict=True)
            ]
            return jax.vmap(function)(targets_C, *logits)

        inputs = [self._targets_BU, *(each._x_BUD for each in models)]
        chunk_size = self._cfg.loss_chunk or 1024
        values = lax.map(map_chunk, [split_into_chunks(x, chunk_size) for x in inputs])
        values_BU = values.ravel()[: self._targets_BU.size].reshape(self._targets_BU.shape)
        return self._gather(values_BU)

    def each_token(self, function: Callable[..., Array], *others: "Predictions") -> Array:
        """Call `function` on each token's logits from this model and `others`. Return (B, T)."""
        return self._map_tokens(lambda _, *logits: function(*logits), *others)

    @property
    def log_probs(self) -> Array:
        """Return the log-probabilities of the targets, (B, T), without the loss mask."""
        return -self._map_tokens(lambda target, logits_V: cross_entropy(logits_V, target))


def name_of(function: Callable) -> str:
    """Return a function's name, with the numbers and strings that a partial binds."""
    bound = dict(enumerate(getattr(function, "args", ()))) | getattr(function, "keywords", {})
    arguments = [f"{k}={v!r}" for k, v in bound.items() if isinstance(v, int | float | str)]
    function = getattr(function, "func", function)
    name = getattr(function, "__name__", type(function).__name__)
    return f"{name}({', '.join(arguments)})"


Loss = Callable[[Batch, Predictions, Any], dict[str, Array]]


def _gather(indexes_BU: Array, length: int, compute: Compute, values_BU: Array) -> Array:
    """Assemble whole sequences from every device's shard. Indexes count from 1; 0 is padding."""
    axes = tuple(axis for axis in ("seq", "tensor") if getattr(compute, axis) > 1)
    if not axes:
        return values_BU
    B = len(values_BU)
    own_BT = jnp.zeros((B, length + 1)).at[jnp.arange(B)[:, None], indexes_BU].add(values_BU)
    return lax.pcast(lax.psum(own_BT[:, 1:], axes), axes, to="varying")


_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CustomLoss:
    """A loss function and its frozen model, such as DPO's reference. The step takes it as input."""

    function: Loss = field(metadata=_STATIC)
    frozen: str | bool = field(default=False, metadata=_STATIC)  # the argument of `train.train`
    # These two stay None if there is no frozen model, or if it is the base model of a LoRA run.
    frozen_cfg: ModelConfig | None = field(default=None, metadata=_STATIC)
    frozen_params: Any = None

    @property
    def name(self) -> str:
        return name_of(self.function)

    def partitions(self, mesh: Mesh) -> "CustomLoss":
        """Return how the frozen parameters are sharded, in the structure that shard_map needs."""
        if self.frozen_cfg is None:
            return self
        table = model.param_table(self.frozen_cfg)
        return replace(self, frozen_params=utils.partitions(table, mesh))

    def _run_frozen(
        self, params: Params, cfg: ModelConfig, batch: Batch, compute: Compute
    ) -> tuple[ModelConfig, Array, Array]:
        """Return the frozen model's config, its output head and its final hidden states."""
        compute = compute._replace(scan_with_updates=None)
        if self.frozen_cfg is None:
            frozen_cfg = lora.base(cfg)
            params = lora.without_adapters(params)
        else:
            frozen_cfg = replace(self.frozen_cfg, attention_block=cfg.attention_block)
            table = model.param_table(frozen_cfg)
            params = parallel.gather_weights(table, self.frozen_params, compute, layer=False)
        if (frozen_cfg.head_size, frozen_cfg.window) != (cfg.head_size, cfg.window):
            compute = compute._replace(kernel="xla")  # The kernel was chosen for the other shapes.
        x_BTD, _ = model.forward(params, frozen_cfg, batch, None, compute)
        if compute.tensor > 1:
            x_BTD = parallel.own_tokens(x_BTD, compute.tensor)
        return frozen_cfg, model.head(params), x_BTD

    def predictions(
        self, params: Params, cfg: ModelConfig, batch: Batch, compute: Compute, x_BUD: Array
    ) -> tuple[Predictions, Predictions | None]:
        """Return the trained model's predictions from hidden states `x`, and the frozen model's."""
        B, T = batch.targets.shape
        indexes_BT = jnp.broadcast_to(1 + jnp.arange(T), (B, T))
        batch = replace(batch, fields=None)
        batch, indexes_BU = ring_attention.own_part((batch, indexes_BT), compute.seq)
        targets_BU = batch.targets
        if compute.tensor > 1:
            targets_BU, indexes_BU = parallel.own_tokens((targets_BU, indexes_BU), compute.tensor)
        gather = partial(_gather, indexes_BU, T, compute)

        trained = Predictions(
            cfg, model.head(lora.with_trained_tokens(params)), x_BUD, targets_BU, gather
        )
        if not self.frozen:
            return trained, None
        frozen = self._run_frozen(params, cfg, batch, compute)
        return trained, Predictions(*frozen, targets_BU, gather)

    def sums(
        self, batch: Batch, predictions: tuple, compute: Compute, counts: dict, extra: Any
    ) -> tuple[Array, dict[str, Array]]:
        """Return the objective and the metrics as sums. `extra` is the summed auxiliary loss."""
        values = self.function(batch, *predictions)
        if "objective" not in values:
            raise UserError("the loss must return what it minimizes under the name 'objective'.")
        sums = {}
        for name, value in values.items():
            is_per_sequence = jnp.shape(value) == batch.weights.shape[:1]
            is_per_token = jnp.shape(value) == batch.weights.shape
            if name in _RESERVED or not (is_per_sequence or is_per_token):
                raise UserError(
                    f"the loss returns {name!r} with the shape {jnp.shape(value)}. Return a value "
                    f"for each token or each sequence, and do not use the names {_RESERVED}."
                )
            weights = batch.weights.any(-1) if is_per_sequence else batch.weights
            total = jnp.where(weights > 0, weights * value, 0).sum(dtype=jnp.float32)
            # Every device that shares a sequence has all its values, so each adds only a fraction.
            key = f"{name} per rows" if is_per_sequence else name
            sums[key] = total / (compute.seq * compute.tensor)

        if "objective" in sums:
            sums["objective"] += extra
            return sums["objective"], sums
        # The step divides by the number of targets, but this objective is a mean over sequences.
        targets_per_sequence = jnp.maximum(counts["tokens"], 1) / jnp.maximum(counts["rows"], 1)
        sums["objective per rows"] += extra / targets_per_sequence
        return sums["objective per rows"] * targets_per_sequence, sums
