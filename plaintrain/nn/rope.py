"""RoPE scaling, which extends the context of a pretrained model."""

import math

import numpy as np

from plaintrain.settings import ModelConfig


def scaled_rope(cfg: ModelConfig, frequencies: np.ndarray) -> tuple[np.ndarray, float]:
    """Return RoPE's frequencies after scaling, and a gain for the queries and keys."""
    pairs, kept, gain = np.arange(len(frequencies)), 0.0 * frequencies, 1.0
    turns = frequencies * cfg.rope_original_positions / (2 * np.pi)
    bounds = np.array([cfg.rope_low_turns, cfg.rope_high_turns])
    if cfg.rope_scaling == "llama3":
        kept = np.interp(turns, bounds, [0, 1])
    if cfg.rope_scaling == "yarn":  # Its ramp runs between the pairs that make so many turns.
        last, first = np.log(turns[0] / bounds) / np.log(cfg.rope_base) * len(pairs)
        first, last = max(np.floor(first), 0), min(np.ceil(last), cfg.head_size - 1)
        kept = 1 - np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
        gain = cfg.rope_gain or 1 + 0.1 * math.log(cfg.rope_factor)
    return frequencies * (kept + (1 - kept) / cfg.rope_factor), gain
