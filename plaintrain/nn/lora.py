"""LoRA: the model is frozen, and a matrix W computes as W + alpha / rank * A B.

A and B lie beside their W, as "lora_a" and "lora_b". They are never multiplied out in training,
since that would take the whole of W's gradient.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from plaintrain.settings import ModelConfig, UserError
from plaintrain.trees import ParamSpec

Tree = dict[str, Any]


def base(cfg: ModelConfig) -> ModelConfig:
    """Return the model without adapters."""
    return replace(cfg, lora_rank=0, lora_alpha=0.0, lora_base="fp32", lora_tokens=())


def scale(cfg: ModelConfig) -> float:
    """Of an adapter's output."""
    return (cfg.lora_alpha or cfg.lora_rank) / cfg.lora_rank


def owner(cfg: ModelConfig, name: str) -> str:
    """The matrix whose A serves `name`. GPT-2's q, k and v share one, as they do in peft."""
    is_joined = name in ("q", "k", "v") and not cfg.encoder_layers and cfg.positions == "learned"
    return next(other for other in "qkv" if other in cfg.lora_targets) if is_joined else name


def param_table(cfg: ModelConfig, table: Tree) -> Tree:
    """`table`, frozen, with the adapters."""

    def frozen(spec: Any) -> Any:
        is_rounded = cfg.lora_base == "bf16" and spec.role in ("matrix", "embedding")
        dtype = "bfloat16" if is_rounded and not spec.exact else "float32"
        return replace(spec, frozen=True, dtype=dtype)

    table = jax.tree.map(frozen, table)
    stacks = [table[name]["layers"] for name in ("encoder", "decoder") if name in table]
    branches = [branch for layers in stacks for branch in layers.values()]
    chosen = [(name, b[name]) for b in branches for name in b if name in cfg.lora_targets]
    if not chosen:
        raise UserError("this model has none of the matrices of --lora.targets; give others.")
    for name, part in chosen:
        W, rank = replace(part["weight"], frozen=False, dtype="float32"), cfg.lora_rank
        if owner(cfg, name) == name:
            part["lora_a"] = replace(W, shape=(*W.shape[:-1], rank), axes=f"{W.axes[:-1]}R")
        shape, axes = (*W.shape[:-2], rank, W.shape[-1]), f"{W.axes[:-2]}R{W.axes[-1]}"
        part["lora_b"] = replace(W, shape=shape, axes=axes)
    if cfg.lora_tokens:
        row = ParamSpec((cfg.width,), "bias", "D")
        table["lora_rows"] = {str(id): row for id in cfg.lora_tokens}
    return table


def with_rows(params: Tree) -> Tree:
    """With what --lora.tokens has learned added to their rows of the head."""
    if not (rows := params.get("lora_rows")):
        return params
    name, ids = "head" if "head" in params else "embed", jnp.array(list(map(int, rows)))
    table_VD = jnp.float32(params[name]).at[ids].add(jnp.stack(list(rows.values())))
    return {key: part for key, part in params.items() if key != "lora_rows"} | {name: table_VD}


def without_adapters(tree: Tree) -> Tree:
    """A table or parameters, as the base has them."""
    kept = {name: part for name, part in tree.items() if not name.startswith("lora_")}
    return {
        k: without_adapters(part) if isinstance(part, dict) else part for k, part in kept.items()
    }


def init(table: Tree, params: Tree, key: Array) -> Tree:
    """The base's `params` with fresh adapters, as peft starts them. B is 0, so nothing changes."""
    given, fresh = dict(jax.tree.leaves_with_path(params)), []
    for number, (path, spec) in enumerate(jax.tree.leaves_with_path(table)):
        if path in given:
            fresh.append(given[path].astype(spec.dtype))
        else:
            bound = spec.shape[-2] ** -0.5 if path[-1].key == "lora_a" else 0
            own = jax.random.fold_in(key, 2**20 + number)
            fresh.append(jax.random.uniform(own, spec.shape, minval=-bound, maxval=bound))
    return jax.tree.unflatten(jax.tree.structure(table), fresh)


def for_use(cfg: ModelConfig, layer: Tree) -> Tree:
    """A layer's weights, in which every adapter has its A, and the scale in its B."""

    def ready(branch: Tree, name: str) -> Tree:
        if "lora_b" not in (part := branch[name]):
            return part
        A = branch[owner(cfg, name)]["lora_a"]
        return part | {"lora_a": A, "lora_b": scale(cfg) * part["lora_b"]}

    return {kind: {name: ready(branch, name) for name in branch} for kind, branch in layer.items()}


def merged(cfg: ModelConfig, params: Tree) -> Tree:
    """The base's parameters, with the adapters multiplied out."""

    def with_product(part: Tree) -> Tree:
        if "lora_b" not in part:
            return part
        product = jnp.matmul(part["lora_a"], part["lora_b"], precision="highest")
        return part | {"weight": part["weight"] + product}

    for stack in {"encoder", "decoder"} & params.keys():
        ready = for_use(cfg, params[stack]["layers"]).items()
        layers = {kind: {k: with_product(v) for k, v in branch.items()} for kind, branch in ready}
        params = params | {stack: params[stack] | {"layers": layers}}
    return without_adapters(with_rows(params))


def product(w: Tree, x: Array) -> Array:
    """x A B, with a row for each token."""
    A, B = (jnp.astype(w[name], x.dtype) for name in ("lora_a", "lora_b"))
    return x.reshape(-1, len(A)) @ A @ B
