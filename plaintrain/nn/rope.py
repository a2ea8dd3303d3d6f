"""RoPE scaling, which extends the context of a pretrained model. `model.rotate` applies RoPE.

Linear scaling divides every frequency by --model.rope-factor. LLaMA 3's scaling and YaRN divide
only the low frequencies, keep the high frequencies, and interpolate in between.
"""

import math

import numpy as np

from plaintrain.settings import ModelConfig


def scaled_rope(cfg: ModelConfig, frequencies: np.ndarray) -> tuple[np.ndarray, float]:
    """Return RoPE's frequencies after scaling, and a gain for the queries and keys."""
    pairs = np.arange(len(frequencies))  # Each frequency rotates one pair of features.
    kept = np.zeros_like(frequencies)  # 1 keeps a frequency, and 0 scales it in full.
    gain = 1.0
    # The number of full turns that each pair makes within the original context.
    turns = frequencies * cfg.rope_original_positions / (2 * np.pi)
    bounds = np.array([cfg.rope_low_turns, cfg.rope_high_turns])
    if cfg.rope_scaling == "llama3":
        kept = np.interp(turns, bounds, [0, 1])
    if cfg.rope_scaling == "yarn":  # YaRN's ramp is linear in the pair's index, not in its turns.
        last, first = np.log(turns[0] / bounds) / np.log(cfg.rope_base) * len(pairs)
        first = max(np.floor(first), 0)
        last = min(np.ceil(last), cfg.head_size - 1)
        kept = 1 - np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
        gain = cfg.rope_gain or 1 + 0.1 * math.log(cfg.rope_factor)
    return frequencies * (kept + (1 - kept) / cfg.rope_factor), gain
