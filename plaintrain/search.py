"""Generation in one compiled loop: model.py a token at a time, and the choice of each.

The rules are those of transformers, but every length counts within a prompt's own row, so a
prompt gives the same result alone and in a batch.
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

# B prompts, W beams, C candidates, L whole length, V vocabulary, R rows (B * W), T new tokens

Kept = list[tuple[Array, Array]]  # each layer's keys and values
# From those, a token for each row and its place, to the next logits and what is kept then.
Step = Callable[[Kept, Array, Array], tuple[Array, Kept]]


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """How to generate. The defaults are greedy."""

    beams: int = 1
    temperature: float = 0.0  # Above 0, tokens are drawn at random; that needs a single beam.
    top_k: int = 50  # 0 is off
    top_p: float = 1.0
    length_penalty: float = 1.0  # A finished beam's score is divided by its length to this power.
    # True: stop once all beams have finished. False: once the best open one is not ahead as it is.
    early_stopping: bool | Literal["never"] = False  # "never": once it cannot get ahead.
    no_repeat_ngram: int = 0
    repetition_penalty: float = 1.0  # Above 1, tokens that the row has already become less likely.
    max_new_tokens: int | None = None  # None: by `max_length`, else 100
    min_new_tokens: int | None = None  # None: by `min_length`
    max_length: int | None = None  # These two include a decoder's prompt.
    min_length: int = 0
    eos: tuple[int, ...] = ()
    forced_bos: int | None = None  # the token after a prompt of one
    forced_eos: int | None = None  # the last token that the length allows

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
    """What the loops start from."""

    tokens_BL: Array  # -1, then the prompt up to a common place, then -1 where new tokens go
    least_B: Array  # new tokens before an EOS is allowed
    most_B: Array  # new tokens at most
    keys_B: Array


# --- The model's step ---


def unstacked(params: Params, *, consume: bool = False) -> Params:
    """`params` with the decoder's layers as a list, if they are not yet."""

    def apart(stack: Any) -> list[Array]:
        each = [stack[number] for number in range(len(stack))]
        if consume:  # So that the devices never hold the model twice.
            jax.block_until_ready(each)
            stack.delete()
        return each

    layers = params["decoder"]["layers"]
    if not isinstance(layers, list):
        layers = jax.tree.transpose(jax.tree.structure(layers), None, jax.tree.map(apart, layers))
    return params | {"decoder": params["decoder"] | {"layers": layers}}


def begin(
    params: Params,
    cfg: ModelConfig,
    tokens_BL: Array,
    start: int,
    source: Source | None,
    dtype: Any,
) -> tuple[Step, Kept]:
    """The step, and what is kept of the prompts, which end at `start` and have -1 before them."""
    (B, L), compute = tokens_BL.shape, Compute(dtype)
    real_BL = (tokens_BL >= 0) | (jnp.arange(L) >= start)
    positions_BL = jnp.maximum(real_BL.cumsum(1) - 1, 0)

    def extend(cfg: ModelConfig, kept: Kept, sources: list, tokens_RT: Array, at: Any) -> Any:
        R, T = tokens_RT.shape
        seen_RL = (real_BL & (jnp.arange(L) < at + T)).repeat(R // B, 0)
        caches = [model.Cache(*own, seen_RL, at, of) for own, of in zip(kept, sources, strict=True)]
        rows = Batch(
            tokens=tokens_RT,
            targets=None,
            weights=None,
            positions=lax.dynamic_slice_in_dim(positions_BL, at, T, 1).repeat(R // B, 0),
            segments=lax.dynamic_slice_in_dim(seen_RL, at, T, 1),
            source=source,
        )
        x_RTD, _ = model.forward(params, cfg, rows, None, compute, caches)
        return x_RTD, [cache[:2] for cache in caches], [cache.source for cache in caches]

    dense = replace(cfg, attention_block=2**30)  # One token's scores are few.
    empty = jnp.zeros((B, cfg.kv_heads or cfg.heads, L, cfg.head_size), dtype)
    nothing = [(empty, empty)] * cfg.decoder_layers, [None] * cfg.decoder_layers
    # The first step reads the prompts' last token, and a lone one is read here too.
    _, kept, sources = extend(cfg, *nothing, tokens_BL[:, : max(start - 1, 1)], 0)

    def step(kept: Kept, tokens_R: Array, at: Array) -> tuple[Array, Kept]:
        x_R1D, kept, _ = extend(dense, kept, sources, tokens_R[:, None], at)
        return model.project(cfg, model.head(params), x_R1D[:, 0]), kept

    return step, kept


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

    def step(tokens_RL: Any, token_R: Array, at: Array) -> tuple[Array, Any]:
        R, L = tokens_RL.shape
        tokens_RL = tokens_RL.at[:, at].set(token_R)
        # Move the padding to the end, where training has it.
        padding_R = padding_B.repeat(R // len(padding_B))
        last_R = at - padding_R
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
    """From a `step` through the vision head, one that spells whole frames in a batch's ids."""
    codes_V = jnp.arange(cfg.vision_vocab_size)

    def draw(cache: Kept, tokens_R: Array, at: Array) -> tuple[Array, Kept]:
        logits_RV, cache = step(cache, tokens_R, at)
        frame_is_full = (at + 1 - prompt_length) % (cfg.frame_codes + 1) == cfg.frame_codes
        is_end_V = (codes_V == cfg.vision_codes) | (codes_V == cfg.vision_codes + 1)
        allowed_V = jnp.where(frame_is_full, is_end_V, codes_V < cfg.vision_codes)
        logits_RV = jnp.where(allowed_V, logits_RV, -jnp.inf)
        return jnp.pad(logits_RV, [(0, 0), (cfg.vocab_size, 0)], constant_values=-jnp.inf), cache

    return draw


# --- Choosing ---


def _repeats(tokens_L: Array, at: Array, size: int, vocab_size: int) -> Array:
    """For each id, whether it would repeat `size` tokens in a row if it came at the place `at`."""
    padded = jnp.pad(tokens_L, (size - 1, 0), constant_values=-1)
    same_L = tokens_L >= 0
    for back in range(size - 1):
        same_L &= padded[back : back + len(tokens_L)] == padded[at + back]
    banned_L = jnp.where(same_L, tokens_L, vocab_size)
    return jnp.zeros(vocab_size, bool).at[banned_L].set(True, mode="drop")


def _allowed(
    cfg: Decoding,
    scores_V: Array,
    tokens_L: Array,
    least: Array,
    most: Array,
    at: Array,
    new: Array,
) -> Array:
    """The scores of one row's token at the place `at`, which follows `new` new ones."""
    ids_V = jnp.arange(len(scores_V))
    if (penalty := cfg.repetition_penalty) != 1:
        lowered_V = jnp.where(scores_V < 0, scores_V * penalty, scores_V / penalty)
        scores_V = jnp.where(_repeats(tokens_L, at, 1, len(scores_V)), lowered_V, scores_V)
    banned_V = jnp.isin(ids_V, jnp.array(cfg.eos, int)) & (new < least)
    if cfg.no_repeat_ngram:
        banned_V |= _repeats(tokens_L, at, cfg.no_repeat_ngram, len(scores_V))
    scores_V = jnp.where(banned_V, -jnp.inf, scores_V)
    is_first, is_last = (tokens_L >= 0).sum() == 1, new + 1 == most
    for forced, now in (cfg.forced_bos, is_first), (cfg.forced_eos, is_last):
        if forced is not None:
            scores_V = jnp.where(now, jnp.where(ids_V == forced, 0, -jnp.inf), scores_V)
    return scores_V


def _draw(cfg: Decoding, key: Array, logits_V: Array) -> Array:
    if cfg.temperature == 0:
        return logits_V.argmax()
    logits_V = (logits_V - logits_V.max()) / cfg.temperature
    if not cfg.top_k and cfg.top_p == 1:
        return jax.random.categorical(key, logits_V)
    best_K, ids_K = lax.top_k(logits_V, min(cfg.top_k or len(logits_V), len(logits_V)))
    probs_K = jax.nn.softmax(best_K)
    needed_K = (probs_K.cumsum() - probs_K < cfg.top_p).at[0].set(True)
    return ids_K[jax.random.categorical(key, jnp.where(needed_K, best_K, -jnp.inf))]


def one_by_one(cfg: Decoding, step: Step, cache: Kept, prompts: Prompts, start: int) -> Array:
    """The prompts' rows, filled from the place `start` with the best or a random token."""

    def add_token(state: tuple) -> tuple:
        new, open_B, tokens_BL, cache = state
        at = start + new
        logits_BV, cache = step(cache, tokens_BL[:, at - 1], at - 1)
        allowed = jax.vmap(partial(_allowed, cfg, at=at, new=new))
        logits_BV = allowed(logits_BV, tokens_BL, prompts.least_B, prompts.most_B)
        keys_B = jax.vmap(jax.random.fold_in, (0, None))(prompts.keys_B, new)
        token_B = jnp.where(open_B, jax.vmap(partial(_draw, cfg))(keys_B, logits_BV), -1)
        open_B &= ~jnp.isin(token_B, jnp.array(cfg.eos, int)) & (new + 1 < prompts.most_B)
        return new + 1, open_B, tokens_BL.at[:, at].set(token_B), cache

    state = jnp.int32(0), prompts.most_B > 0, prompts.tokens_BL, cache
    return lax.while_loop(lambda state: state[1].any(), add_token, state)[2]


class _Beams(NamedTuple):
    """One prompt's search."""

    tokens_WL: Array
    scores_W: Array  # log-probabilities of the open beams, the best first
    finished_W: Array  # scores of the best finished ones, after the length penalty
    best_L: Array  # the tokens of the best of those
    open: Array  # whether a better one may still finish


def _advance(
    cfg: Decoding, beams: _Beams, logits_WV: Array, least: Array, most: Array, at: Array, new: Array
) -> tuple[_Beams, Array]:
    """The beams a token later, and which of the old ones each continues."""
    W, V = logits_WV.shape
    allowed = jax.vmap(partial(_allowed, cfg, least=least, most=most, at=at, new=new))
    scores_WV = beams.scores_W[:, None] + allowed(jax.nn.log_softmax(logits_WV), beams.tokens_WL)
    # So many candidates that W stay open even if every beam's best ones are the EOS ids.
    count = min(max(2, 1 + len(cfg.eos)) * W, W * V)
    scores_C, index_C = lax.top_k(scores_WV.ravel(), count)
    parent_C, token_C = jnp.divmod(index_C, V)
    tokens_CL = beams.tokens_WL[parent_C].at[:, at].set(token_C)
    ends_C = jnp.isin(token_C, jnp.array(cfg.eos, int)) | (new + 1 >= most)

    def penalised(score: Array, length: Array) -> Array:
        return score / length.astype(jnp.float32) ** cfg.length_penalty

    # Only the best W may finish. Were they sliced off, XLA would sort all scores on a CPU.
    finishes_C = ends_C & (jnp.arange(count) < W) & beams.open
    ended_C = jnp.where(finishes_C, penalised(scores_C, new + 1), -jnp.inf)
    better = ended_C.max() > beams.finished_W[0]
    best_L = jnp.where(better, tokens_CL[ended_C.argmax()], beams.best_L)
    finished_W, _ = lax.top_k(jnp.concatenate([beams.finished_W, ended_C]), W)

    scores_W, kept_W = lax.top_k(jnp.where(ends_C, -jnp.inf, scores_C), W)
    patient = cfg.early_stopping == "never" and cfg.length_penalty > 0
    hopeful = penalised(scores_W[0], most if patient else new + 1) > finished_W[-1]
    if cfg.early_stopping is True:
        hopeful &= finished_W[-1] == -jnp.inf
    beams = _Beams(tokens_CL[kept_W], scores_W, finished_W, best_L, beams.open & hopeful)
    return beams, parent_C[kept_W]


def beam_search(cfg: Decoding, step: Step, cache: Kept, prompts: Prompts, start: int) -> Array:
    """The prompts' rows, filled from the place `start` with the best finished beam."""
    B, W = len(prompts.tokens_BL), cfg.beams

    def add_token(state: tuple[Array, _Beams, Any]) -> tuple:
        new, beams, cache = state
        at = start + new
        logits_RV, cache = step(cache, beams.tokens_WL[:, :, at - 1].ravel(), at - 1)
        advance = jax.vmap(partial(_advance, cfg, at=at, new=new))
        beams, parent_BW = advance(
            beams, logits_RV.reshape(B, W, -1), prompts.least_B, prompts.most_B
        )
        parent_R = (parent_BW + W * jnp.arange(B)[:, None]).ravel()
        return new + 1, beams, jax.tree.map(lambda kept: kept[parent_R], cache)

    none_BW = jnp.full((B, W), -jnp.inf, jnp.float32)
    beams = _Beams(
        tokens_WL=prompts.tokens_BL[:, None].repeat(W, 1),
        scores_W=none_BW.at[:, 0].set(0),  # They are all alike, so only one counts.
        finished_W=none_BW,
        best_L=prompts.tokens_BL,
        open=prompts.most_B > 0,
    )
    state = jnp.int32(0), beams, jax.tree.map(lambda kept: kept.repeat(W, 0), cache)
    return lax.while_loop(lambda state: state[1].open.any(), add_token, state)[1].best_L
