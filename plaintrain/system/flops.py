"""Count a model's training FLOPs, and look up a device's peak FLOP/s and memory.

The model FLOPs utilization (MFU) is the model FLOPs per second divided by that peak.
"""

import re
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from model import Batch, param_table
from plaintrain import trees
from plaintrain.settings import ModelConfig
from plaintrain.trees import Params

# T target length, S source length, D hidden size, HK heads times head dimension, C image channels


class Chip(NamedTuple):
    """The specifications of one JAX device."""

    flops: float  # the data sheet's peak FLOP/s in dense bf16, or in fp16 if the chip has no bf16
    gib: float | None = None  # memory, if --plan needs it; on a TPU, the part a program may use


# The first pattern that matches JAX's device_kind is used. A TPU v2, v3 or 7 chip is two devices.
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
    """Return a device's specifications, or None for a CPU or any other device not in the table."""
    kind = device.device_kind
    return next((specs for pattern, specs in _CHIPS.items() if re.search(pattern, kind)), None)


_matrix_params = partial(trees.size, role="matrix")


def _image_multiplies(cfg: ModelConfig, table: Params) -> float:
    """Count the multiply-adds of the image encoder and its projector for one image."""
    multiplies = 0.0
    for stage, (C, side) in enumerate(zip(cfg.image_widths, cfg.image_sides, strict=True)):
        keys = cfg.image_window**2 + C // cfg.image_groups[stage]
        attention = cfg.image_depths[stage] * 2 * C * keys
        multiplies += side**2 * (_matrix_params(table[f"image_stage_{stage}"]) + attention)
    if cfg.freeze_image_encoder:  # It has no backward pass, which is two thirds of the work.
        multiplies /= 3
    return multiplies + cfg.image_tokens * _matrix_params(table["image_projector"])


def per_sequence(cfg: ModelConfig, row: Batch) -> float:
    """Return the FLOPs to train on one sequence of this shape, if a single document fills it.

    Only matmuls count. A multiply-add costs 2 FLOPs in the forward pass and 4 in the backward pass,
    or 2 in the backward pass under LoRA. Rematerialization does not count, nor do the experts that
    a token is not routed to, or the masked half of causal attention.
    """
    T = row.tokens.shape[-1]
    D = cfg.width
    HK = cfg.heads * cfg.head_size
    table = param_table(replace(cfg, experts=cfg.experts_per_token if cfg.experts else 0))
    keys = min(T, 2 * cfg.window or T)
    decoder = table["decoder"]["layers"]
    multiplies = T * (_matrix_params(decoder) + cfg.decoder_layers * keys * HK + cfg.vocab_size * D)
    if row.source is not None:
        S = row.source.tokens.shape[-1]
        multiplies += S * (_matrix_params(table["encoder"]) + cfg.encoder_layers * 2 * S * HK)
        multiplies += cfg.decoder_layers * 2 * T * S * HK
        # Cross-attention projects its keys and values from S source tokens, not T target tokens.
        kv_projections = {name: decoder["cross_attention"][name] for name in "kv"}
        multiplies += (S - T) * _matrix_params(kv_projections)
    if cfg.image_size:
        multiplies += _image_multiplies(cfg, table)
    return (4 if cfg.lora_rank else 6) * multiplies
