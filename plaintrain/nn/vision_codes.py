"""Pictures in a transformer, in two ways: as codes beside the text, or through an image encoder.

In a batch, the vision code c has the id vocab_size + c. So a token's id picks its embedding, and a
target's id the head that predicts it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from plaintrain.settings import ModelConfig

# B batch, T length, D model width

NAMES = ("text", "vision")


def code_tables(cfg: ModelConfig, text: dict[str, Any]) -> dict[str, Any]:
    """A table for the codes beside each of the `text`'s."""
    shape = cfg.vision_vocab_size, cfg.width
    return {f"vision_{name}": replace(spec, shape=shape) for name, spec in text.items()}


def embed_codes(params: dict[str, Any], cfg: ModelConfig, tokens_BT: Array) -> Array:
    """The vectors of the tokens, (B, T, D)."""
    is_code_BT = tokens_BT >= cfg.vocab_size
    text_BTD = params["embed"][jnp.where(is_code_BT, 0, tokens_BT)]
    codes_BTD = params["vision_embed"][jnp.where(is_code_BT, tokens_BT - cfg.vocab_size, 0)]
    return jnp.where(is_code_BT[..., None], codes_BTD, text_BTD)


def _apart(cfg: ModelConfig, targets_BT: Array, weights_BT: Array) -> dict[str, tuple[Array, ...]]:
    """Each modality's targets in its own vocabulary, with no weight on the other's."""
    is_code_BT = targets_BT >= cfg.vocab_size
    return {
        "text": (targets_BT * ~is_code_BT, weights_BT * ~is_code_BT),
        "vision": ((targets_BT - cfg.vocab_size) * is_code_BT, weights_BT * is_code_BT),
    }


def count_targets(cfg: ModelConfig, targets_BT: Array, weights_BT: Array) -> dict[str, Array]:
    """How many targets there are as "text_tokens", and as "vision_tokens"."""
    parts = _apart(cfg, targets_BT, weights_BT)
    return {f"{name}_tokens": weights.sum() for name, (_, weights) in parts.items()}


def _mean_of_modalities(means: list[Array], counts: dict[str, Any]) -> Array:
    """Average the text's mean and the codes' mean. A modality without targets is left out."""
    present = sum(jnp.sign(counts[f"{name}_tokens"]) for name in NAMES)
    return sum(means) / jnp.maximum(present, 1)


def loss_sums(
    cfg: ModelConfig, summed: Callable, heads: tuple, x_BTD: Array, batch: Any, counts: dict
) -> dict[str, Array]:
    """Apply the chunked loss `summed` to each modality, and weight the two modalities equally.

    `counts` are those of the whole step, of which `batch` may be one device's micro-batch.
    """
    parts = _apart(cfg, batch.targets, batch.weights)
    each = {
        name: summed(head_VD, x_BTD, *parts[name])
        for name, head_VD in zip(NAMES, heads, strict=True)
    }
    sums = {"accuracy": each["text"]["accuracy"] + each["vision"]["accuracy"]}
    for key in "loss", "objective":
        means = [each[name][key] / jnp.maximum(counts[f"{name}_tokens"], 1) for name in NAMES]
        sums[key] = counts["tokens"] * _mean_of_modalities(means, counts)
    for name in NAMES:
        del each[name]["objective"]
        sums |= {f"{name}_{key} per {name}_tokens": total for key, total in each[name].items()}
    return sums


def balance_modalities(means: dict[str, Any], counts: dict[str, Any]) -> dict[str, Array]:
    """Weight the modalities equally again. Over several batches, only now are the counts known."""
    loss = _mean_of_modalities([means[f"{name}_loss"] for name in NAMES], counts)
    objective = loss + (means["objective"] - means["loss"])
    modality_counts = {f"{name}_tokens": counts[f"{name}_tokens"] for name in NAMES}
    return means | modality_counts | {"loss": loss, "objective": objective}


def without_absent(metrics: dict[str, Any]) -> dict[str, Any]:
    """`means` to log: a modality that had no target has no loss, rather than a loss of 0."""
    absent = tuple(f"{name}_" for name in NAMES if metrics.get(f"{name}_tokens") == 0)
    counts = [f"{name}_tokens" for name in NAMES]
    return {k: v for k, v in metrics.items() if not k.startswith(absent) and k not in counts}
