"""A program's own loss, in place of the mean of `model.token_loss`.

It sees whole rows, with a number for each token. Logits exist only a chunk of tokens at a time, and
are computed again for the backward pass.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import model
from model import Batch, Compute
from plaintrain.nn import long_rows, lora, parallel, tuning
from plaintrain.settings import ModelConfig, UserError
from plaintrain.trees import Params

# B batch, T length, D model width, V vocabulary, C tokens in a chunk; U a device's share of T


@dataclass(frozen=True)
class Predictions:
    """What one model makes of a batch."""

    _cfg: ModelConfig
    _head_VD: Array
    _x_BUD: Array
    _targets_BU: Array
    _joined: Callable[[Array], Array]  # from the devices' shares to whole rows

    def _in_chunks(self, function: Callable, *others: "Predictions") -> Any:
        models, count = [self, *others], self._targets_BU.size
        chunks = math.ceil(count / (self._cfg.loss_chunk or 1024))
        V = min(len(each._head_VD) for each in models)  # A table may have rows to spare.

        def chunked(x: Array) -> Array:
            x = jnp.pad(x.reshape(count, -1), [(0, -count % chunks), (0, 0)])
            return x.reshape(chunks, -1, x.shape[1])

        @jax.checkpoint
        def of_chunk(inputs: list[Array]) -> Any:
            pairs = zip(models, inputs[1:], strict=True)
            logits = [model.project(m._cfg, m._head_VD, x_CD)[:, :V] for m, x_CD in pairs]
            return jax.vmap(function)(inputs[0][:, 0], *logits)

        inputs = [self._targets_BU, *(each._x_BUD for each in models)]
        values = lax.map(of_chunk, list(map(chunked, inputs)))
        return jax.tree.map(lambda x: x.ravel()[:count].reshape(self._targets_BU.shape), values)

    def each_token(self, function: Callable[..., Array], *others: "Predictions") -> Array:
        """`function` of each token's logits, and of those of the `others`: (B, T)."""
        return self._joined(self._in_chunks(lambda _, *logits: function(*logits), *others))

    @property
    def log_probs(self) -> Array:
        """Of the targets, (B, T), whatever their weights."""
        return -self._joined(self._in_chunks(lambda id, logits: model.cross_entropy(logits, id)))


Loss = Callable[[Batch, Predictions, Any], dict[str, Array]]


def _joined(places_BU: Array, length: int, compute: Compute, values_BU: Array) -> Array:
    """The places count from 1, and padding has 0."""
    if not (axes := ("seq",) * (compute.seq > 1) + ("tensor",) * (compute.tensor > 1)):
        return values_BU
    rows = jnp.arange(len(values_BU))[:, None]
    own_BT = jnp.zeros((len(values_BU), length + 1)).at[rows, places_BU].add(values_BU)[:, 1:]
    return lax.pcast(lax.psum(own_BT, axes), axes, to="varying")


def _share(tree: Any, compute: Compute) -> Any:
    """Devices that split the layers each take some of the tokens for the loss."""
    return parallel.own_tokens(tree, compute.tensor) if compute.tensor > 1 else tree


def _summed(given: dict[str, Array], weights_BT: Array, compute: Compute) -> dict[str, Array]:
    """Of what a loss gives. All devices that share a row have its values, and each adds a part."""
    if "objective" not in given:
        raise UserError("the loss must give what it minimises under the name 'objective'.")
    sums, shapes = {}, (weights_BT.shape, weights_BT.shape[:1])
    for name, values in given.items():
        if name in ("loss", "accuracy", "tokens", "rows") or jnp.shape(values) not in shapes:
            raise UserError(
                f"the loss gives {name!r} with the shape {jnp.shape(values)}. Give a value for "
                "each token or each row, and leave 'loss', 'accuracy', 'tokens' and 'rows' "
                "to the trainer."
            )
        counted = weights_BT if values.ndim == 2 else weights_BT.any(-1)
        total = jnp.where(counted > 0, counted * values, 0).sum(dtype=jnp.float32)
        sums[name + "/row" * (values.ndim == 1)] = total / (compute.seq * compute.tensor)
    return sums


class Objective:
    """The `loss` of `train.train`, with the model that is `frozen` beside it."""

    def __init__(self, loss: Loss, frozen: str | bool, second: ModelConfig | None = None) -> None:
        self.loss, self.frozen = loss, frozen
        self.second = second  # its architecture, once that is known, unless it is LoRA's base
        tables = {"frozen": model.param_table(second)} if second else {}
        self.table = jax.tree.map(partial(replace, frozen=True), tables)

    @property
    def name(self) -> str:
        """It tells runs apart: the function's own, with the plain values that a partial binds."""
        function = getattr(self.loss, "func", self.loss)
        bound = dict(enumerate(getattr(self.loss, "args", ()))) | getattr(self.loss, "keywords", {})
        plain = [f"{k}={v!r}" for k, v in bound.items() if isinstance(v, int | float | str)]
        return f"{getattr(function, '__name__', type(function).__name__)}({', '.join(plain)})"

    def init(self, key: Array) -> Params:
        """Where no weights are loaded, the frozen ones are those that the run starts with."""
        return {"frozen": model.init_params(self.second, key)} if self.second else {}

    def count_targets(self, batch: Batch) -> dict[str, Array]:
        return {"tokens": batch.weights.sum(), "rows": batch.weights.any(-1).sum()}

    def means(self, sums: dict[str, Any]) -> dict[str, Array]:
        means = {}
        for name in sorted(sums.keys() - {"rows"}):
            count = sums["rows" if name.endswith("/row") else "tokens"]
            means[name.removesuffix("/row")] = sums[name] / jnp.maximum(count, 1)
        return means | {"tokens": sums["tokens"]}

    def sums(
        self,
        params: Params,
        cfg: ModelConfig,
        batch: Batch,
        compute: Compute,
        seeds_B: Any,
        counts: Any,
    ) -> tuple[Array, dict[str, Array]]:
        """As `model.objective` gives them. A name that ends in "/row" is of a sum over rows."""
        shape = batch.weights.shape
        places_BT = jnp.broadcast_to(1 + jnp.arange(shape[1]), shape)
        part, places_BT = long_rows.own_part((replace(batch, fields=None), places_BT), compute.seq)
        own, places_BU = _share((part, places_BT), compute)
        joined = partial(_joined, places_BU, shape[1], compute)

        def predict(params: Params, cfg: ModelConfig, seeds_B: Any, compute: Compute) -> Any:
            params = lora.with_rows(params)
            x_BTD, aux = model.forward(params, cfg, part, seeds_B, compute)
            x_BUD = _share(x_BTD, compute)
            return Predictions(cfg, model.head(params), x_BUD, own.targets, joined), aux

        (trained, aux), frozen = predict(params, cfg, seeds_B, compute), None
        if self.frozen:
            other = self.second or lora.base(cfg)
            weights = params["frozen"] if self.second else lora.without_adapters(params)
            plainly = compute._replace(scan=tuning.scan_layers)
            if (other.head_size, other.window) != (cfg.head_size, cfg.window):
                plainly = plainly._replace(kernel="xla")
            frozen, _ = predict(weights, other, None, plainly)

        sums = _summed(self.loss(batch, trained, frozen), batch.weights, compute)
        plain = trained._in_chunks(
            lambda id, logits: (model.cross_entropy(logits, id), model.is_right(logits, id))
        )
        sums["loss"], sums["accuracy"] = ((own.weights * values).sum() for values in plain)
        extra, each = model.extra_sums(aux, own.weights)
        if "objective" in sums:
            sums["objective"] += extra
            return sums["objective"], sums | each
        # The step divides by the number of targets, and this is to be a mean over rows.
        targets_a_row = jnp.maximum(counts["tokens"], 1) / jnp.maximum(counts["rows"], 1)
        sums["objective/row"] += extra / targets_a_row
        return sums["objective/row"] * targets_a_row, sums | each
