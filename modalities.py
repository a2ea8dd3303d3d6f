"""Text and vision codes in one row, each with an embedding and a head of its own.

In a batch, the vision code c has the id vocab_size + c. So a token's id picks its embedding, and a
target's id the head that predicts it. A model without codes has the one modality, text.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

import loss
from config import ModelConfig
from layers import Params

# B batch, T length, D model width

NAMES = ("text", "vision")


def embed(params: Params, cfg: ModelConfig, tokens_BT: Array) -> Array:
    """The vectors of the tokens, (B, T, D)."""
    if not cfg.vision_codes:
        return params["embed"][tokens_BT]
    is_code_BT = tokens_BT >= cfg.vocab_size
    text_BTD = params["embed"][jnp.where(is_code_BT, 0, tokens_BT)]
    codes_BTD = params["vision_embed"][jnp.where(is_code_BT, tokens_BT - cfg.vocab_size, 0)]
    return jnp.where(is_code_BT[..., None], codes_BTD, text_BTD)


def head(params: Params, modality: str = "text") -> Array:
    """The table that a modality's logits come from."""
    prefix = "vision_" if modality == "vision" else ""
    return params[f"{prefix}head" if f"{prefix}head" in params else f"{prefix}embed"]


def _apart(cfg: ModelConfig, targets_BT: Array, weights_BT: Array) -> dict[str, tuple[Array, ...]]:
    """Each modality's targets in its own vocabulary, with no weight on the other's."""
    is_code_BT = targets_BT >= cfg.vocab_size
    return {
        "text": (targets_BT * ~is_code_BT, weights_BT * ~is_code_BT),
        "vision": ((targets_BT - cfg.vocab_size) * is_code_BT, weights_BT * is_code_BT),
    }


def count(cfg: ModelConfig, targets_BT: Array, weights_BT: Array) -> dict[str, Array]:
    """How many targets there are: "tokens" in all, and with codes "text_tokens" and so on."""
    parts = _apart(cfg, targets_BT, weights_BT) if cfg.vision_codes else {}
    each = {f"{name}_tokens": weights.sum() for name, (_, weights) in parts.items()}
    return {"tokens": weights_BT.sum()} | each


def _mean_of_means(sums: dict[str, Any], counts: dict[str, Any]) -> Array:
    """Half the text's mean loss and half the codes'. One that has no targets is left out."""
    present = sum(jnp.sign(counts[f"{name}_tokens"]) for name in NAMES)
    total = sum(sums[f"{name}_loss"] / jnp.maximum(counts[f"{name}_tokens"], 1) for name in NAMES)
    return total / jnp.maximum(present, 1)


def cross_entropy(
    params: Params,
    cfg: ModelConfig,
    x_BTD: Array,
    targets_BT: Array,
    weights_BT: Array,
    counts: dict[str, Array],
) -> tuple[Array, dict[str, Array]]:
    """These rows' part of the loss times all targets, and their sums to log.

    `counts` are those of the whole update, of which these rows may be a device's micro-batch.
    """
    if not cfg.vision_codes:
        total, right = loss.cross_entropy(
            head(params), x_BTD, targets_BT, weights_BT, cfg.loss_chunk
        )
        return total, {"loss": total, "accuracy": right}
    sums = {}
    for name, (targets, weights) in _apart(cfg, targets_BT, weights_BT).items():
        sums[f"{name}_loss"], sums[f"{name}_accuracy"] = loss.cross_entropy(
            head(params, name), x_BTD, targets, weights, cfg.loss_chunk
        )
    total = counts["tokens"] * _mean_of_means(sums, counts)
    return total, sums | {
        "loss": total,
        "accuracy": sums["text_accuracy"] + sums["vision_accuracy"],
    }


def means(sums: dict[str, Any], counts: dict[str, Any]) -> dict[str, Array]:
    """Each sum over the targets that it counts, and those counts."""

    def mean(name: str) -> Array:
        targets = counts.get(f"{name.partition('_')[0]}_tokens", counts["tokens"])
        return sums[name] / jnp.maximum(targets, 1)

    # Over several batches, as in an evaluation, only now are the modalities' counts known.
    balanced = {"loss": _mean_of_means(sums, counts)} if "vision_tokens" in counts else {}
    return {name: mean(name) for name in sums} | balanced | counts


def without_absent(metrics: dict[str, Any]) -> dict[str, Any]:
    """`means` to log: a modality that had no target has no loss, rather than a loss of 0."""
    absent = tuple(f"{name}_" for name in NAMES if metrics.get(f"{name}_tokens") == 0)
    counts = [f"{name}_tokens" for name in NAMES]
    return {k: v for k, v in metrics.items() if not k.startswith(absent) and k not in counts}
