"""Vision codes beside text, as in the Large World Model: their embedding, output head and loss.

In a batch, the vision code c has the id vocab_size + c. So an input's id selects its embedding
table, and a target's id selects the output head that predicts it. The loss weights the two
modalities, text and vision, equally.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from plaintrain.settings import ModelConfig

# B batch, T sequence length, D hidden size, V one modality's vocabulary

NAMES = ("text", "vision")


def code_tables(cfg: ModelConfig, text: dict[str, Any]) -> dict[str, Any]:
    """Declare the codes' counterpart of each table in `text`: the embedding and any untied head."""
    shape = cfg.vision_vocab_size, cfg.width
    return {f"vision_{name}": replace(spec, shape=shape) for name, spec in text.items()}


def embed_codes(params: dict[str, Any], cfg: ModelConfig, tokens_BT: Array) -> Array:
    """Return the embeddings, (B, T, D), of a mix of text tokens and vision codes."""
    is_code_BT = tokens_BT >= cfg.vocab_size
    text_BTD = params["embed"][jnp.where(is_code_BT, 0, tokens_BT)]
    codes_BTD = params["vision_embed"][jnp.where(is_code_BT, tokens_BT - cfg.vocab_size, 0)]
    return jnp.where(is_code_BT[..., None], codes_BTD, text_BTD)


def _by_modality(
    cfg: ModelConfig, targets_BT: Array, weights_BT: Array
) -> dict[str, tuple[Array, ...]]:
    """Return each modality's targets in its own vocabulary, and a loss mask that selects them."""
    is_code_BT = targets_BT >= cfg.vocab_size
    return {
        "text": (targets_BT * ~is_code_BT, weights_BT * ~is_code_BT),
        "vision": ((targets_BT - cfg.vocab_size) * is_code_BT, weights_BT * is_code_BT),
    }


def count_targets(cfg: ModelConfig, targets_BT: Array, weights_BT: Array) -> dict[str, Array]:
    """Return the number of targets of each modality, as "text_tokens" and "vision_tokens"."""
    parts = _by_modality(cfg, targets_BT, weights_BT)
    return {f"{name}_tokens": weights.sum() for name, (_, weights) in parts.items()}


def _mean_of_modalities(means: list[Array], counts: dict[str, Any]) -> Array:
    """Average the text's mean and the codes' mean. A modality without targets is left out."""
    present = sum(jnp.sign(counts[f"{name}_tokens"]) for name in NAMES)
    return sum(means) / jnp.maximum(present, 1)


def loss_sums(
    cfg: ModelConfig, chunked_loss: Callable, heads: tuple, x_BTD: Array, batch: Any, counts: dict
) -> dict[str, Array]:
    """Apply `chunked_loss` to each modality, and weight the two modalities equally.

    `counts` covers the global batch, while `batch` may be only one device's micro-batch.
    """
    parts = _by_modality(cfg, batch.targets, batch.weights)
    by_name = {
        name: chunked_loss(head_VD, x_BTD, *parts[name])
        for name, head_VD in zip(NAMES, heads, strict=True)
    }
    sums = {"accuracy": by_name["text"]["accuracy"] + by_name["vision"]["accuracy"]}
    for key in "loss", "objective":
        means = [by_name[name][key] / jnp.maximum(counts[f"{name}_tokens"], 1) for name in NAMES]
        sums[key] = counts["tokens"] * _mean_of_modalities(means, counts)
    for name in NAMES:
        del by_name[name]["objective"]
        sums |= {f"{name}_{key} per {name}_tokens": total for key, total in by_name[name].items()}
    return sums


def balance_modalities(means: dict[str, Any], counts: dict[str, Any]) -> dict[str, Array]:
    """Weight the modalities equally again, by counts that may cover several batches.

    In an evaluation, the total counts are known only after the last batch.
    """
    loss = _mean_of_modalities([means[f"{name}_loss"] for name in NAMES], counts)
    objective = loss + (means["objective"] - means["loss"])
    modality_counts = {f"{name}_tokens": counts[f"{name}_tokens"] for name in NAMES}
    return means | modality_counts | {"loss": loss, "objective": objective}


def without_absent(metrics: dict[str, Any]) -> dict[str, Any]:
    """Return the metrics to log, without the modalities' counts.

    A modality that had no targets gets no metrics, rather than a loss of 0.
    """
    absent = tuple(f"{name}_" for name in NAMES if metrics.get(f"{name}_tokens") == 0)
    counts = [f"{name}_tokens" for name in NAMES]
    return {k: v for k, v in metrics.items() if not k.startswith(absent) and k not in counts}
