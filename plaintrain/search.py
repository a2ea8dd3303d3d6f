"""Generation in one compiled loop: the model's decoding step, sampling and beam search.

The rules are the same as in transformers, except that lengths never count padding. So a prompt
gives the same result alone and in a batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import model
from model import Batch, Compute, Source
from plaintrain.settings import ModelConfig, check_range
from plaintrain.trees import Params

# B prompts, W beams, R sequences (B * W), C candidates, L total length, T new tokens, V vocabulary

KVCache = list[tuple[Array, Array]]  # each layer's keys and values
# A step takes the cache, one token for each sequence, and the index of those tokens. It returns the
# next token's logits and the updated cache.
Step = Callable[[KVCache, Array, Array], tuple[Array, KVCache]]


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """How to generate. The defaults are greedy."""

    beams: int = 1
    temperature: float = 0.0  # Above 0, tokens are sampled, which needs a single beam.
    top_k: int = 50  # 0 turns it off.
    top_p: float = 1.0
    length_penalty: float = 1.0  # A finished beam's score is divided by its length to this power.
    # True stops once `beams` beams have finished. False stops once the best open beam, at its
    # current length, beats none of the finished beams. "never" stops once it cannot at any length.
    early_stopping: bool | Literal["never"] = False
    no_repeat_ngram: int = 0
    repetition_penalty: float = 1.0  # Above 1, tokens already in the sequence become less likely.
    max_new_tokens: int | None = None  # If None, `max_length` sets the limit, or else it is 100.
    min_new_tokens: int | None = None  # If None, `min_length` sets the limit.
    max_length: int | None = None  # This and `min_length` include a decoder's prompt.
    min_length: int = 0
    eos: tuple[int, ...] = ()
    forced_bos: int | None = None  # the token to force after a prompt of one token
    forced_eos: int | None = None  # the token to force when the length limit is reached

    def __post_init__(self) -> None:
        check = partial(check_range, self, "")
        check(1, 1000, "beams")
        check(0, 100, "no_repeat_ngram")
        check(1, math.inf, "max_new_tokens", "max_length")
        check(0, math.inf, "temperature", "top_k", "min_new_tokens", "min_length")
        check(0, 1, "top_p")
        check(0.01, 100, "repetition_penalty")
        check(-10, 10, "length_penalty")


class Prompts(NamedTuple):
    """The input of the decoding loops."""

    tokens_BL: Array  # -1 as left padding, then the prompt, then -1 where the new tokens will go
    min_new_B: Array  # the number of new tokens before an EOS is allowed
    max_new_B: Array  # the maximum number of new tokens
    keys_B: Array


# --- The model's step ---


def unstacked(params: Params, *, consume: bool = False) -> Params:
    """Return `params` with the decoder's layers as a list. `consume` deletes the stacked arrays."""

    def unstack(stack: Any) -> list[Array]:
        slices = [stack[number] for number in range(len(stack))]
        if consume:  # This way, the devices never hold the model twice.
            jax.block_until_ready(slices)
            stack.delete()
        return slices

    layers = params["decoder"]["layers"]
    if not isinstance(layers, list):
        layers = jax.tree.transpose(jax.tree.structure(layers), None, jax.tree.map(unstack, layers))
    return params | {"decoder": params["decoder"] | {"layers": layers}}


def begin(
    params: Params,
    cfg: ModelConfig,
    tokens_BL: Array,
    start: int,
    source: Source | None,
    dtype: Any,
) -> tuple[Step, KVCache]:
    """Prefill the KV cache, and return the decoding step and that cache.

    The prompts end at the index `start`, and are left-padded with -1.
    """
    B, L = tokens_BL.shape
    compute = Compute(dtype)
    real_BL = (tokens_BL >= 0) | (jnp.arange(L) >= start)
    positions_BL = jnp.maximum(real_BL.cumsum(1) - 1, 0)

    def extend(
        cfg: ModelConfig, cache: KVCache, cross_cache: list, tokens_RT: Array, index: Any
    ) -> Any:
        """Run the model on tokens that start at `index`. Return hidden states and both caches."""
        R, T = tokens_RT.shape
        seen_RL = (real_BL & (jnp.arange(L) < index + T)).repeat(R // B, 0)
        layers = [
            model.Cache(*self_kv, seen_RL, index, cross_kv)
            for self_kv, cross_kv in zip(cache, cross_cache, strict=True)
        ]
        batch = Batch(
            tokens=tokens_RT,
            targets=None,
            weights=None,
            positions=lax.dynamic_slice_in_dim(positions_BL, index, T, 1).repeat(R // B, 0),
            segments=lax.dynamic_slice_in_dim(seen_RL, index, T, 1),
            source=source,
        )
        x_RTD, _ = model.forward(params, cfg, batch, None, compute, layers)
        return x_RTD, [layer[:2] for layer in layers], [layer.source for layer in layers]

    dense_cfg = replace(cfg, attention_block=2**30)  # One query has too few scores to need tiles.
    empty = jnp.zeros((B, cfg.kv_heads or cfg.heads, L, cfg.head_size), dtype)
    cache = [(empty, empty)] * cfg.decoder_layers
    cross_cache = [None] * cfg.decoder_layers
    # The prompts' last token is left to the first step. If it is their only token, it is read here
    # too, which fills the cross-attention cache.
    _, cache, cross_cache = extend(cfg, cache, cross_cache, tokens_BL[:, : max(start - 1, 1)], 0)

    def step(cache: KVCache, tokens_R: Array, index: Array) -> tuple[Array, KVCache]:
        x_R1D, cache, _ = extend(dense_cfg, cache, cross_cache, tokens_R[:, None], index)
        return model.project(cfg, model.head(params), x_R1D[:, 0]), cache

    return step, cache


def begin_without_cache(
    params: Params,
    cfg: ModelConfig,
    tokens_BL: Array,
    start: int,
    source: Source | None,
    dtype: Any,
) -> tuple[Step, Any]:
    """Act as `begin`, but keep only the tokens, and run the whole sequence again at every step."""
    padding_B = (tokens_BL[:, :start] < 0).sum(1)

    def step(tokens_RL: Any, token_R: Array, index: Array) -> tuple[Array, Any]:
        R, L = tokens_RL.shape
        tokens_RL = tokens_RL.at[:, index].set(token_R)
        # Move the padding to the end, where training has it.
        padding_R = padding_B.repeat(R // len(padding_B))
        last_R = index - padding_R
        real_RL = jnp.arange(L) <= last_R[:, None]
        batch = Batch(
            tokens=jax.vmap(jnp.roll)(tokens_RL, -padding_R) * real_RL,
            targets=None,
            weights=None,
            positions=jnp.arange(L) * real_RL,
            segments=real_RL,
            source=source,
        )
        x_RLD, _ = model.forward(params, cfg, batch, None, Compute(dtype))
        return model.project(cfg, model.head(params), x_RLD[jnp.arange(R), last_R]), tokens_RL

    return step, tokens_BL


def drawing(step: Step, cfg: ModelConfig, prompt_length: int) -> Step:
    """Wrap a `step` that uses the vision head, so that it generates only whole frames.

    The logits move past the text vocabulary, because that is where a batch has its vision codes.
    """
    codes_V = jnp.arange(cfg.vision_vocab_size)

    def draw(cache: KVCache, tokens_R: Array, index: Array) -> tuple[Array, KVCache]:
        logits_RV, cache = step(cache, tokens_R, index)
        frame_is_full = (index + 1 - prompt_length) % (cfg.frame_codes + 1) == cfg.frame_codes
        is_end_V = (codes_V == cfg.vision_codes) | (codes_V == cfg.vision_codes + 1)
        allowed_V = jnp.where(frame_is_full, is_end_V, codes_V < cfg.vision_codes)
        logits_RV = jnp.where(allowed_V, logits_RV, -jnp.inf)
        return jnp.pad(logits_RV, [(0, 0), (cfg.vocab_size, 0)], constant_values=-jnp.inf), cache

    return draw


# --- Choosing the next token ---


def _repeats(tokens_L: Array, index: Array, size: int, vocab_size: int) -> Array:
    """Return for each id whether putting it at `index` would repeat an n-gram of this `size`."""
    padded = jnp.pad(tokens_L, (size - 1, 0), constant_values=-1)
    same_L = tokens_L >= 0
    for back in range(size - 1):
        same_L &= padded[back : back + len(tokens_L)] == padded[index + back]
    banned_L = jnp.where(same_L, tokens_L, vocab_size)
    return jnp.zeros(vocab_size, bool).at[banned_L].set(True, mode="drop")


def _constrain_scores(
    cfg: Decoding,
    scores_V: Array,
    tokens_L: Array,
    min_new: Array,
    max_new: Array,
    index: Array,
    generated: Array,
) -> Array:
    """Apply the penalties, bans and forced tokens to one sequence's scores at `index`.

    `generated` is the number of new tokens so far.
    """
    ids_V = jnp.arange(len(scores_V))
    penalty = cfg.repetition_penalty
    if penalty != 1:
        lowered_V = jnp.where(scores_V < 0, scores_V * penalty, scores_V / penalty)
        scores_V = jnp.where(_repeats(tokens_L, index, 1, len(scores_V)), lowered_V, scores_V)
    banned_V = jnp.isin(ids_V, jnp.array(cfg.eos, int)) & (generated < min_new)
    if cfg.no_repeat_ngram:
        banned_V |= _repeats(tokens_L, index, cfg.no_repeat_ngram, len(scores_V))
    scores_V = jnp.where(banned_V, -jnp.inf, scores_V)
    is_first = (tokens_L >= 0).sum() == 1
    is_last = generated + 1 == max_new
    for forced, is_due in (cfg.forced_bos, is_first), (cfg.forced_eos, is_last):
        if forced is not None:
            scores_V = jnp.where(is_due, jnp.where(ids_V == forced, 0, -jnp.inf), scores_V)
    return scores_V


def _sample(cfg: Decoding, key: Array, logits_V: Array) -> Array:
    """Sample a token with top-k and top-p. At a temperature of 0, take the most likely token."""
    if cfg.temperature == 0:
        return logits_V.argmax()
    logits_V = (logits_V - logits_V.max()) / cfg.temperature
    if not cfg.top_k and cfg.top_p == 1:
        return jax.random.categorical(key, logits_V)
    best_K, ids_K = lax.top_k(logits_V, min(cfg.top_k or len(logits_V), len(logits_V)))
    probs_K = jax.nn.softmax(best_K)
    in_nucleus_K = (probs_K.cumsum() - probs_K < cfg.top_p).at[0].set(True)
    return ids_K[jax.random.categorical(key, jnp.where(in_nucleus_K, best_K, -jnp.inf))]


def greedy_or_sample(
    cfg: Decoding, step: Step, cache: KVCache, prompts: Prompts, start: int
) -> Array:
    """Return the prompts, continued from the index `start` by greedy decoding or sampling."""

    def add_token(state: tuple) -> tuple:
        generated, open_B, tokens_BL, cache = state
        index = start + generated
        logits_BV, cache = step(cache, tokens_BL[:, index - 1], index - 1)
        constrain = jax.vmap(partial(_constrain_scores, cfg, index=index, generated=generated))
        logits_BV = constrain(logits_BV, tokens_BL, prompts.min_new_B, prompts.max_new_B)
        keys_B = jax.vmap(jax.random.fold_in, (0, None))(prompts.keys_B, generated)
        token_B = jnp.where(open_B, jax.vmap(partial(_sample, cfg))(keys_B, logits_BV), -1)
        open_B &= ~jnp.isin(token_B, jnp.array(cfg.eos, int)) & (generated + 1 < prompts.max_new_B)
        return generated + 1, open_B, tokens_BL.at[:, index].set(token_B), cache

    state = jnp.int32(0), prompts.max_new_B > 0, prompts.tokens_BL, cache
    _, _, tokens_BL, _ = lax.while_loop(lambda state: state[1].any(), add_token, state)
    return tokens_BL


class _Beams(NamedTuple):
    """The state of one prompt's beam search."""

    tokens_WL: Array
    scores_W: Array  # log-probabilities of the open beams, best first
    finished_W: Array  # scores of the best finished beams, after the length penalty
    best_L: Array  # the tokens of the best finished beam
    open: Array  # whether a better beam may still finish


def _advance(
    cfg: Decoding,
    beams: _Beams,
    logits_WV: Array,
    min_new: Array,
    max_new: Array,
    index: Array,
    generated: Array,
) -> tuple[_Beams, Array]:
    """Extend the beams by one token. Also return which old beam each new beam continues."""
    W, V = logits_WV.shape
    constrain = jax.vmap(
        partial(
            _constrain_scores,
            cfg,
            min_new=min_new,
            max_new=max_new,
            index=index,
            generated=generated,
        )
    )
    scores_WV = beams.scores_W[:, None] + constrain(jax.nn.log_softmax(logits_WV), beams.tokens_WL)
    # Take enough candidates that W stay open even if every beam's best tokens are the EOS ids.
    count = min(max(2, 1 + len(cfg.eos)) * W, W * V)
    scores_C, flat_C = lax.top_k(scores_WV.ravel(), count)
    parent_C, token_C = jnp.divmod(flat_C, V)
    tokens_CL = beams.tokens_WL[parent_C].at[:, index].set(token_C)
    ends_C = jnp.isin(token_C, jnp.array(cfg.eos, int)) | (generated + 1 >= max_new)

    def penalized(score: Array, length: Array) -> Array:
        return score / length.astype(jnp.float32) ** cfg.length_penalty

    # Only the best W candidates may finish. If we sliced them off, XLA would sort all the scores
    # on a CPU.
    finishes_C = ends_C & (jnp.arange(count) < W) & beams.open
    ended_C = jnp.where(finishes_C, penalized(scores_C, generated + 1), -jnp.inf)
    has_new_best = ended_C.max() > beams.finished_W[0]
    best_L = jnp.where(has_new_best, tokens_CL[ended_C.argmax()], beams.best_L)
    finished_W, _ = lax.top_k(jnp.concatenate([beams.finished_W, ended_C]), W)

    scores_W, kept_W = lax.top_k(jnp.where(ends_C, -jnp.inf, scores_C), W)
    assumes_longest = cfg.early_stopping == "never" and cfg.length_penalty > 0
    length = max_new if assumes_longest else generated + 1
    can_improve = penalized(scores_W[0], length) > finished_W[-1]
    if cfg.early_stopping is True:
        can_improve &= finished_W[-1] == -jnp.inf
    beams = _Beams(tokens_CL[kept_W], scores_W, finished_W, best_L, beams.open & can_improve)
    return beams, parent_C[kept_W]


def beam_search(cfg: Decoding, step: Step, cache: KVCache, prompts: Prompts, start: int) -> Array:
    """Return the prompts, each continued from the index `start` by its best finished beam."""
    B = len(prompts.tokens_BL)
    W = cfg.beams

    def add_token(state: tuple[Array, _Beams, Any]) -> tuple:
        generated, beams, cache = state
        index = start + generated
        logits_RV, cache = step(cache, beams.tokens_WL[:, :, index - 1].ravel(), index - 1)
        advance = jax.vmap(partial(_advance, cfg, index=index, generated=generated))
        beams, parent_BW = advance(
            beams, logits_RV.reshape(B, W, -1), prompts.min_new_B, prompts.max_new_B
        )
        parent_R = (parent_BW + W * jnp.arange(B)[:, None]).ravel()
        return generated + 1, beams, jax.tree.map(lambda x: x[parent_R], cache)

    impossible_BW = jnp.full((B, W), -jnp.inf, jnp.float32)
    beams = _Beams(
        tokens_WL=prompts.tokens_BL[:, None].repeat(W, 1),
        scores_W=impossible_BW.at[:, 0].set(0),  # The beams start out equal, so only one counts.
        finished_W=impossible_BW,
        best_L=prompts.tokens_BL,
        open=prompts.max_new_B > 0,
    )
    state = jnp.int32(0), beams, jax.tree.map(lambda x: x.repeat(W, 0), cache)
    _, beams, _ = lax.while_loop(lambda state: state[1].open.any(), add_token, state)
    return beams.best_L
