"""The decoder a token at a time: model.py's block, with the keys and values so far kept."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import model
from config import ModelConfig
from model import Compute, Params, Source, linear
from plaintrain.nn import lora

# B prompts, R rows (each prompt once for each beam), L whole length,
# T new tokens, S source length, D model width, H heads, K head width, V vocabulary

# For each layer, the keys and the values, each (R, H, L, K): the order that attention works in.
Cache = list[tuple[Array, Array]]
# From the cache, a token for each row and its place, to the next logits and the new cache.
Step = Callable[[Cache, Array, Array], tuple[Array, Cache]]


def unstack(params: Params, *, _consume: bool = False) -> Params:
    """`params` with the decoder's layers as a list, if they are not yet.

    Then the loop does not slice each layer out of its stack again for every token.
    """

    def apart(stack: Any) -> list[Array]:
        each = [stack[number] for number in range(len(stack))]
        if _consume:  # So that the devices never hold the model twice.
            jax.block_until_ready(each)
            stack.delete()
        return each

    layers = params["decoder"]["layers"]
    if not isinstance(layers, list):
        layers = jax.tree.transpose(jax.tree.structure(layers), None, jax.tree.map(apart, layers))
    return params | {"decoder": params["decoder"] | {"layers": layers}}


def _keys_and_values(
    w: Params, cfg: ModelConfig, x_BTD: Array, positions_BT: Array
) -> tuple[Array, Array]:
    k_BTHK = model._heads(w["k"], cfg, x_BTD, positions_BT)
    return k_BTHK.swapaxes(1, 2), model._heads(w["v"], cfg, x_BTD).swapaxes(1, 2)


def _layer(
    w: Params, cfg: ModelConfig, x_RTD: Array, rows: Source, at: Any, own: Any, encoded: Any
) -> tuple[Array, tuple[Array, Array]]:
    """One block on the tokens from the place `at`, and its new cache.

    `own` and `encoded` each are keys and values, with a mask of the places that may be seen.
    """
    causal = partial(model.visible, cfg, causal=True)

    def attend(w: Params, mask: Callable, q: Array, kept: Any, whole: bool = False) -> Array:
        (k, v), seen = kept
        arrays = q, k.swapaxes(1, 2), v.swapaxes(1, 2), jnp.ones(q.shape[:2], bool), seen
        form = partial(model._attend, cfg, Compute()) if whole else model._dense_attention
        return linear(w["out"], form(mask, *arrays).reshape(*x_RTD.shape[:2], -1))

    def self_attention(w: Params, x_RTD: Array) -> Array:
        nonlocal own
        q = model._heads(w["q"], cfg, x_RTD, rows.positions)
        new = _keys_and_values(w, cfg, x_RTD, rows.positions)
        write = partial(lax.dynamic_update_slice_in_dim, start_index=at, axis=2)
        own = jax.tree.map(write, own[0], new), own[1]
        if x_RTD.shape[1] > 1:  # A prompt starts at place 0, and may be long.
            return attend(w, causal, q, (new, rows.segments), whole=True)
        return attend(w, lambda same, distance: causal(same, at + distance), q, own)

    def cross_attention(w: Params, x_RTD: Array) -> Array:
        # A prompt's beams share its source, so they are its queries.
        q = model._heads(w["q"], cfg, x_RTD.reshape(len(encoded[1]), -1, cfg.width))
        return attend(w, partial(model._across, cfg), q, encoded)

    attentions = self_attention, encoded and cross_attention
    x_RTD, _ = model._block(w, cfg, x_RTD, rows, None, Compute(), *attentions)
    return x_RTD, own[0]


def start(
    params: Params,
    cfg: ModelConfig,
    tokens_BL: Array,
    prompt_length: int,
    source: Source | None,
    how: Compute,
) -> tuple[Step, Cache]:
    """The step, and the cache of the source and of all of each prompt but its last token.

    `params` are unstacked. The prompts end at `prompt_length`, and have -1 before them.
    """
    (B, L), layers = tokens_BL.shape, params["decoder"]["layers"]
    if cfg.lora_rank:
        layers = [lora.for_use(cfg, w) for w in layers]
    real_BL = (tokens_BL >= 0) | (jnp.arange(L) >= prompt_length)
    positions_BL = jnp.maximum(real_BL.cumsum(1) - 1, 0)
    encoded: list[Any] = [None] * len(layers)
    if source is not None:
        x_BSD, _ = model._stack(params, cfg, "encoder", source, None, how, causal=False)
        pairs = (model._of_source(w["cross_attention"], cfg, source, x_BSD) for w in layers)
        encoded = [((k.swapaxes(1, 2), v.swapaxes(1, 2)), source.segments > 0) for k, v in pairs]

    def extend(cache: Cache, tokens_RT: Array, at: Any) -> tuple[Array, Cache]:
        (R, T), new = tokens_RT.shape, []
        seen_RL = (real_BL & (jnp.arange(L) < at + T)).repeat(R // B, 0)
        positions_RT = lax.dynamic_slice_in_dim(positions_BL, at, T, 1).repeat(R // B, 0)
        rows = Source(tokens=tokens_RT, positions=positions_RT, segments=tokens_RT >= 0)
        x_RTD = model._embed(params, cfg, "decoder", rows, None, how)
        for w, own, cross in zip(layers, cache, encoded, strict=True):
            x_RTD, own = _layer(w, cfg, x_RTD, rows, at, (own, seen_RL), cross)
            new.append(own)
        return x_RTD, new

    def step(cache: Cache, tokens_R: Array, at: Array) -> tuple[Array, Cache]:
        x_R1D, cache = extend(cache, tokens_R[:, None], at)
        x_RD = model._final_norm(params["decoder"], cfg, x_R1D)[:, 0]
        return model._project(cfg, model._head(params), x_RD), cache

    empty = jnp.zeros((B, cfg.kv_heads or cfg.heads, L, cfg.head_size), how.dtype)
    cache = [(empty, empty)] * len(layers)
    if prompt_length > 1:
        _, cache = extend(cache, tokens_BL[:, : prompt_length - 1], 0)
    return step, cache


def drawing(step: Step, cfg: ModelConfig, prompt_length: int) -> Step:
    """From a `step` through the vision head, one that spells whole frames in a batch's ids."""
    codes_V = jnp.arange(cfg.vision_vocab_size)

    def draw(cache: Cache, tokens_R: Array, at: Array) -> tuple[Array, Cache]:
        logits_RV, cache = step(cache, tokens_R, at)
        frame_is_full = (at + 1 - prompt_length) % (cfg.frame_codes + 1) == cfg.frame_codes
        is_end_V = (codes_V == cfg.vision_codes) | (codes_V == cfg.vision_codes + 1)
        allowed_V = jnp.where(frame_is_full, is_end_V, codes_V < cfg.vision_codes)
        logits_RV = jnp.where(allowed_V, logits_RV, -jnp.inf)
        return jnp.pad(logits_RV, [(0, 0), (cfg.vocab_size, 0)], constant_values=-jnp.inf), cache

    return draw
