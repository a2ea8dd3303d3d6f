"""LoRA: the base model is frozen, and an adapted matrix W acts as W + alpha / rank * A B.

A and B are stored beside their W, as "lora_a" and "lora_b". Training never forms the matrix A B,
because that would need a gradient of the full size of W.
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
    """Return the config of the base model, which has no adapters."""
    return replace(cfg, lora_rank=0, lora_alpha=0.0, lora_base="fp32", lora_tokens=())


def scale(cfg: ModelConfig) -> float:
    """Return the factor on an adapter's output, alpha / rank."""
    return (cfg.lora_alpha or cfg.lora_rank) / cfg.lora_rank


def owner(cfg: ModelConfig, name: str) -> str:
    """Return the name of the matrix that stores the A of `name`.

    GPT-2's q, k and v share one A, as they do in peft.
    """
    if name in ("q", "k", "v") and not cfg.encoder_layers and cfg.positions == "learned":
        return next(other for other in "qkv" if other in cfg.lora_targets)
    return name


def param_table(cfg: ModelConfig, table: Tree) -> Tree:
    """Return `table` with every parameter frozen, and with the adapters added."""

    def freeze(spec: Any) -> Any:
        is_rounded = cfg.lora_base == "bf16" and spec.role in ("matrix", "embedding")
        dtype = "bfloat16" if is_rounded and not spec.exact else "float32"
        return replace(spec, frozen=True, dtype=dtype)

    table = jax.tree.map(freeze, table)
    stacks = [table[name]["layers"] for name in ("encoder", "decoder") if name in table]
    targets = [
        (name, part)
        for layers in stacks
        for sublayer in layers.values()
        for name, part in sublayer.items()
        if name in cfg.lora_targets
    ]
    if not targets:
        raise UserError("this model has none of the matrices of --lora.targets; give others.")
    rank = cfg.lora_rank
    for name, part in targets:
        W = replace(part["weight"], frozen=False, dtype="float32")
        if owner(cfg, name) == name:
            part["lora_a"] = replace(W, shape=(*W.shape[:-1], rank), axes=f"{W.axes[:-1]}R")
        part["lora_b"] = replace(
            W, shape=(*W.shape[:-2], rank, W.shape[-1]), axes=f"{W.axes[:-2]}R{W.axes[-1]}"
        )
    if cfg.lora_tokens:
        row = ParamSpec((cfg.width,), "bias", "D")
        table["lora_rows"] = {str(token): row for token in cfg.lora_tokens}
    return table


def with_trained_tokens(params: Tree) -> Tree:
    """Return `params` with the offsets learned for --lora.tokens added to the output head."""
    rows = params.get("lora_rows")
    if not rows:
        return params
    name = "head" if "head" in params else "embed"
    ids = jnp.array(list(map(int, rows)))
    table_VD = jnp.float32(params[name]).at[ids].add(jnp.stack(list(rows.values())))
    return {key: part for key, part in params.items() if key != "lora_rows"} | {name: table_VD}


def without_adapters(tree: Tree) -> Tree:
    """Return the base model's part of a parameter table, or of the parameters."""
    return {
        name: without_adapters(part) if isinstance(part, dict) else part
        for name, part in tree.items()
        if not name.startswith("lora_")
    }


def init(table: Tree, params: Tree, key: Array) -> Tree:
    """Return the base model's `params` with new adapters, which are initialized as in peft.

    B starts at 0, so the adapters do not change the model's output yet.
    """
    base_params = dict(jax.tree.leaves_with_path(params))
    leaves = []
    for number, (path, spec) in enumerate(jax.tree.leaves_with_path(table)):
        if path in base_params:
            leaves.append(base_params[path].astype(spec.dtype))
        else:
            bound = spec.shape[-2] ** -0.5 if path[-1].key == "lora_a" else 0
            leaf_key = jax.random.fold_in(key, 2**20 + number)
            leaves.append(jax.random.uniform(leaf_key, spec.shape, minval=-bound, maxval=bound))
    return jax.tree.unflatten(jax.tree.structure(table), leaves)


def for_use(cfg: ModelConfig, layer: Tree) -> Tree:
    """Return a layer's weights, with every adapter given its A and the scale folded into its B."""

    def prepare(sublayer: Tree, name: str) -> Tree:
        part = sublayer[name]
        if "lora_b" not in part:
            return part
        A = sublayer[owner(cfg, name)]["lora_a"]
        return part | {"lora_a": A, "lora_b": scale(cfg) * part["lora_b"]}

    return {
        kind: {name: prepare(sublayer, name) for name in sublayer}
        for kind, sublayer in layer.items()
    }


def merged(cfg: ModelConfig, params: Tree) -> Tree:
    """Return the base model's parameters, with each adapter merged into its matrix."""

    def merge(part: Tree) -> Tree:
        if "lora_b" not in part:
            return part
        delta = jnp.matmul(part["lora_a"], part["lora_b"], precision="highest")
        return part | {"weight": part["weight"] + delta}

    for stack in {"encoder", "decoder"} & params.keys():
        layers = {
            kind: {name: merge(part) for name, part in sublayer.items()}
            for kind, sublayer in for_use(cfg, params[stack]["layers"]).items()
        }
        params = params | {stack: params[stack] | {"layers": layers}}
    return without_adapters(with_trained_tokens(params))


def adapter_output(w: Tree, x: Array) -> Array:
    """Return an adapter's output, x @ A @ B, as a matrix with one row for each token."""
    A = jnp.astype(w["lora_a"], x.dtype)
    B = jnp.astype(w["lora_b"], x.dtype)
    return x.reshape(-1, len(A)) @ A @ B
