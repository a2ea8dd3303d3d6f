"""A model's FLOPs and a chip's peak FLOP/s, whose ratio gives the MFU."""

import re
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from model import Batch, param_table
from plaintrain import trees
from plaintrain.settings import ModelConfig
from plaintrain.trees import Params

# T target length, S source length, D model width, HK all heads side by side


class Chip(NamedTuple):
    """What one JAX device has."""

    flops: float  # a second by the data sheet, in dense bf16; in fp16 where it has no bf16
    gib: float | None = None  # of memory, where --plan needs it; a TPU's is what a program may have


# By JAX's device_kind; the first that matches counts. A v2, v3 or 7 chip is two devices.
_CHIPS = {
    r"TPU v2": Chip(23e12, 7.48),
    r"TPU v3": Chip(61.5e12, 15.48),
    r"TPU v4$": Chip(275e12, 30.75),
    r"TPU v5( lite|e)": Chip(197e12, 15.75),
    r"TPU v5p?$": Chip(459e12, 95.74),
    r"TPU v6( lite|e)": Chip(918e12, 31.25),
    r"TPU ?7x?$": Chip(1153.5e12, 94.75),
    r"\bGB200\b": Chip(2500e12),
    r"\bB200\b": Chip(2250e12),
    r"\bH[12]00 NVL": Chip(835e12),
    r"\bH100 PCIe": Chip(756e12),
    r"\bH100 80GB": Chip(989e12, 79.11),
    r"\bG?H[12]00\b": Chip(989e12),
    r"\bA100\b": Chip(312e12),
    r"\bL40S\b": Chip(362e12),
    r"\bL4\b": Chip(121e12),
    r"\bA10G\b": Chip(70e12),
    r"\bA10\b": Chip(125e12),
    r"\bV100S?\b": Chip(125e12),
    r"\bT4\b": Chip(65e12),
    r"RTX 4090$": Chip(165e12),
    r"RTX 3090$": Chip(71e12),
}


def chip(device: Any) -> Chip | None:
    """None for a CPU, and for a device that is not in the table."""
    return next((c for kind, c in _CHIPS.items() if re.search(kind, device.device_kind)), None)


_matrices = partial(trees.size, role="matrix")


def _image_products(cfg: ModelConfig, table: Params) -> float:
    products = 0.0
    for stage, (C, side) in enumerate(zip(cfg.image_widths, cfg.image_sides, strict=True)):
        keys = cfg.image_window**2 + C // cfg.image_groups[stage]
        attention = cfg.image_depths[stage] * 2 * C * keys
        products += side**2 * (_matrices(table[f"image_stage_{stage}"]) + attention)
    products /= 3 if cfg.freeze_image_encoder else 1  # Then it has no backward pass.
    return products + cfg.image_tokens * _matrices(table["image_projector"])


def per_row(cfg: ModelConfig, row: Batch) -> float:
    """The FLOPs to train on a full row of this shape that is one document.

    Only products count, at 2 forwards and 4 backwards for each multiplication. What is computed
    twice to save memory does not, nor do experts that a token does not go to, or the masked half
    of causal attention. Under LoRA there are only 2 backwards.
    """
    T, D, HK = row.tokens.shape[-1], cfg.width, cfg.heads * cfg.head_size
    table = param_table(replace(cfg, experts=cfg.experts and cfg.experts_per_token))
    keys = min(T, 2 * cfg.window or T)
    decoder = table["decoder"]["layers"]
    products = T * (_matrices(decoder) + cfg.decoder_layers * keys * HK + cfg.vocab_size * D)
    if row.source is not None:
        S = row.source.tokens.shape[-1]
        products += S * (_matrices(table["encoder"]) + cfg.encoder_layers * 2 * S * HK)
        products += cfg.decoder_layers * 2 * T * S * HK
        # Cross-attention's keys and values are made of the source.
        products += (S - T) * _matrices({name: decoder["cross_attention"][name] for name in "kv"})
    if cfg.image_size:
        products += _image_products(cfg, table)
    return (4 if cfg.lora_rank else 6) * products
