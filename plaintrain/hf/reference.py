"""What transformers computes, to tell whether model.py still does.

After an edit there, an export must not claim a type that would be computed otherwise. So a small
model of the same architecture goes through model.py and through this file, which is not to edit.
"""

import math
from dataclasses import asdict, replace
from functools import cache
from typing import Any

import jax
import numpy as np

import model
from plaintrain.settings import ModelConfig, ModelFree

# T targets, S sources, D model width, H heads, K head width, E experts


def _softmax(x: Any) -> Any:
    return (e := np.exp(x - x.max(-1, keepdims=True))) / e.sum(-1, keepdims=True)


def _linear(w: Any, x: Any) -> Any:
    return x @ w["weight"] + w.get("bias", 0)


def _norm(w: Any, cfg: ModelConfig, x: Any, centred: bool = True) -> Any:
    x = x - x.mean(-1, keepdims=True) * (centred and cfg.norm == "layer")
    x = x / np.sqrt((x**2).mean(-1, keepdims=True) + cfg.norm_eps)
    return x * w["scale"] + w.get("bias", 0)


def _heads(w: Any, cfg: ModelConfig, x_TD: Any, positions_T: Any = None) -> Any:
    x_THK = _linear(w, x_TD).reshape(len(x_TD), -1, K := cfg.head_size)
    if cfg.qk_norm and positions_T is not None:
        x_THK = _norm({"scale": w["scale"]}, cfg, x_THK, False)
    if cfg.positions == "rope" and positions_T is not None:
        speeds, share = cfg.rope_base ** (-np.arange(0, K, 2) / K), np.zeros(1)
        if cfg.rope_scaling == "llama3":
            turns = speeds * cfg.rope_original_positions / (2 * np.pi) - cfg.rope_low_turns
            share = np.clip(turns / (cfg.rope_high_turns - cfg.rope_low_turns), 0, 1)
        if cfg.rope_scaling == "yarn":
            turns = np.array([cfg.rope_high_turns, cfg.rope_low_turns])
            waves = cfg.rope_original_positions / (2 * np.pi * turns)
            ends = K / 2 * np.log(waves) / np.log(cfg.rope_base)
            low, high = max(np.floor(ends[0]), 0), min(np.ceil(ends[1]), K - 1)
            share = 1 - np.clip((np.arange(K // 2) - low) / (high - low or 1e-3), 0, 1)
            x_THK = x_THK * (cfg.rope_gain or 1 + 0.1 * np.log(cfg.rope_factor))
        angles = positions_T[:, None, None] * speeds * (share + (1 - share) / cfg.rope_factor)
        turned = (x_THK[..., : K // 2] + 1j * x_THK[..., K // 2 :]) * np.exp(1j * angles)
        x_THK = np.concatenate([turned.real, turned.imag], -1)
    return x_THK.repeat(cfg.heads // x_THK.shape[1], 1)


def _attention(w: Any, cfg: ModelConfig, x_TD: Any, of_SD: Any, positions: Any, seen: Any) -> Any:
    q, k = _heads(w["q"], cfg, x_TD, positions), _heads(w["k"], cfg, of_SD, positions)
    scores_HTS = np.where(seen, np.einsum("thk,shk->hts", q, k) / cfg.head_size**0.5, -np.inf)
    y_THK = np.einsum("hts,shk->thk", _softmax(scores_HTS), _heads(w["v"], cfg, of_SD))
    return _linear(w["out"], y_THK.reshape(len(x_TD), -1))


def _mlp(w: Any, cfg: ModelConfig, x_TD: Any) -> Any:
    h = _linear(w["up"], x_TD)
    if cfg.activation == "swiglu":
        h = h * (gate := _linear(w["gate"], x_TD)) / (1 + np.exp(-gate))
    elif cfg.activation == "gelu_tanh":
        h = h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3)))
    else:
        h = h / 2 * (1 + np.vectorize(math.erf)(h / 2**0.5))
    if not cfg.experts:
        return _linear(w["down"], h)
    logits_TE = _linear(w["router"], x_TD)
    is_chosen_TE = logits_TE >= np.sort(logits_TE)[:, -cfg.experts_per_token, None]
    shares_TE = _softmax(np.where(is_chosen_TE, logits_TE, -np.inf))
    return np.einsum("te,etd->td", shares_TE, _linear(w["down"], h))


def _is_seen(cfg: ModelConfig, distance: Any, causal: bool) -> Any:
    return (abs(distance) < (cfg.window or np.inf)) & ((distance >= 0) | (not causal))


def _stack(params: Any, cfg: ModelConfig, rows: Any, memory_SD: Any = None) -> Any:
    ends, positions, is_pre = params[rows.stack], rows.positions[0], cfg.norm_place == "pre"
    seen = _is_seen(cfg, positions[:, None] - positions, rows.stack == "decoder")
    x = params["embed"][rows.tokens[0]]
    if cfg.positions == "learned":
        x = x + ends["positions"][positions + 2 * (cfg.encoder_layers > 0)]
    x = x if is_pre else _norm(ends["embed_norm"], cfg, x)
    for number in range(cfg.decoder_layers):
        layer = jax.tree.map(lambda stacked, n=number: stacked[n], ends["layers"])
        for name in filter(layer.__contains__, ["self_attention", "cross_attention", "mlp"]):
            h = _norm(layer[name]["norm"], cfg, x) if is_pre else x
            inputs = (h, positions, seen) if name == "self_attention" else (memory_SD, None, True)
            w = layer[name]
            x = x + (_mlp(w, cfg, h) if name == "mlp" else _attention(w, cfg, h, *inputs))
            x = x if is_pre else _norm(layer[name]["norm"], cfg, x)
    return _norm(ends["final_norm"], cfg, x) if is_pre else x


@cache
def _agrees(cfg: ModelConfig, *_code: object) -> bool:
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda spec: rng.normal(spec.role == "scale", 0.3 if spec.stacked else 1, spec.shape),
        model.param_table(cfg),
    )
    rows = {"positions": np.arange(100, 124)[None], "segments": np.ones((1, 24), int)}
    sources, tokens = rng.integers(32, size=(2, 1, 24))
    source = model.Source(tokens=sources, **rows) if cfg.encoder_layers else None
    batch = model.Batch(tokens=tokens, targets=None, weights=None, source=source, **rows)
    x_TD = _stack(params, cfg, batch, source and _stack(params, cfg, source))
    theirs = x_TD @ params["embed" if cfg.tie_embeddings else "head"].T
    with jax.default_matmul_precision("highest"):
        ours = jax.jit(model.logits, static_argnums=1)(params, cfg, batch)[0]
    return abs(np.asarray(ours) - theirs).max() < 3e-5 * abs(theirs).max()


def is_computed(cfg: ModelConfig) -> bool:
    """Whether model.py gives transformers' logits for `cfg`, which is of one of its families."""
    far = min(cfg.max_positions, 2**20)
    distances, products = np.arange(-far, far), np.array([[-300], [300]], "f")
    for causal in [True] + [False] * (cfg.encoder_layers > 0):
        ours = model.visible(cfg, np.ones(2 * far, bool), distances, causal=causal)
        if np.any(ours != _is_seen(cfg, distances, causal)):
            return False
    heads = np.arange(cfg.heads)[:, None, None]
    if np.any(model.score(cfg, products, heads, distances[:: far // 1000 + 1]) != products):
        return False
    sizes = {"vocab_size": 32, "width": 16, "heads": 4, "mlp_width": 24, "max_positions": 128}
    sizes |= {"decoder_layers": 3, "encoder_layers": 3 * (cfg.encoder_layers > 0), "head_width": 0}
    sizes |= {"kv_heads": 2 * (cfg.kv_heads not in (0, cfg.heads)), "window": 5 * (cfg.window > 0)}
    sizes |= {"experts": 4 * (cfg.experts > 0), "experts_per_token": 2}
    sizes |= {"vision_codes": 0, "image_size": 0}
    others: Any = {"lora_rank": 0, "lora_alpha": 0.0, "lora_base": "fp32", "dropout": 0.0}
    others["lora_tokens"] = ()
    try:
        small = replace(cfg, **sizes | others | asdict(ModelFree()))
        return _agrees(small, *filter(callable, vars(model).values()))
    except (ValueError, TypeError, LookupError):  # The edit needs other sizes, or other weights.
        return False
