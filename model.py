"""BART as a pure function of a nested dict: the parameter table, the forward pass, the loss.

The encoder and the decoder are stacks of one block. The layers of a stack share arrays whose
first axis is the layer, so that a scan compiles the block once.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from attention import attend
from config import ModelConfig

# B batch, T target length, S source length, D model width, H heads, K head width,
# F MLP width, V vocabulary, N chunks, C tokens in a chunk

Params = dict[str, Any]

_POSITION_OFFSET = 2  # The published weights leave the first two rows of a position table unused.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Source:
    """What the encoder reads. Each array is (B, S) and means what it does in `Batch`."""

    tokens: Any
    positions: Any
    segments: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Batch:
    """Rows of packed documents. Each array is (B, T), from numpy or on the devices."""

    tokens: Any  # what the decoder reads
    targets: Any  # what it should predict there
    weights: Any  # how much that prediction counts: 1, or 0 on padding
    positions: Any  # the place within the document
    segments: Any  # which document of the row, counted from 1; 0 is padding
    source: Source | None = None


# --- Parameters ---


@dataclass(frozen=True)
class ParamSpec:
    """One parameter. Its role decides how it starts and how the optimizer treats it."""

    shape: tuple[int, ...]
    role: Literal["matrix", "embedding", "scale", "bias"]
    stacked: bool = False  # whether the first axis is the layer


def param_table(cfg: ModelConfig) -> Params:
    """Every parameter, declared once, in the nesting that the parameters have."""
    D, F = cfg.width, cfg.mlp_width

    def linear(inputs: int, outputs: int) -> Params:
        weight = ParamSpec((inputs, outputs), "matrix")
        return {"weight": weight, "bias": ParamSpec((outputs,), "bias")}

    def stack(block: Params, layers: int) -> Params:
        return {
            "positions": ParamSpec((cfg.max_positions + _POSITION_OFFSET, D), "embedding"),
            "embed_norm": norm,
            "layers": jax.tree.map(
                lambda spec: replace(spec, shape=(layers, *spec.shape), stacked=True), block
            ),
        }

    norm = {"scale": ParamSpec((D,), "scale"), "bias": ParamSpec((D,), "bias")}
    attention = {name: linear(D, D) for name in ("q", "k", "v", "out")} | {"norm": norm}
    mlp = {"up": linear(D, F), "down": linear(F, D), "norm": norm}
    block = {"self_attention": attention, "mlp": mlp}
    return {
        "embed": ParamSpec((cfg.vocab_size, D), "embedding"),  # also the output head
        "encoder": stack(block, cfg.encoder_layers),
        "decoder": stack(block | {"cross_attention": attention}, cfg.decoder_layers),
    }


def init_params(cfg: ModelConfig, key: Array) -> Params:
    """Fresh float32 parameters."""

    def init(spec: ParamSpec, key: Array) -> Array:
        if spec.role == "scale":
            return jnp.ones(spec.shape)
        if spec.role == "bias":
            return jnp.zeros(spec.shape)
        return cfg.init_std * jax.random.normal(key, spec.shape)

    specs, structure = jax.tree.flatten(param_table(cfg))
    return jax.tree.unflatten(structure, map(init, specs, jax.random.split(key, len(specs))))


def count_params(cfg: ModelConfig) -> int:
    """How many numbers the model learns."""
    return sum(math.prod(spec.shape) for spec in jax.tree.leaves(param_table(cfg)))


# --- The forward pass ---

# Under jax.checkpoint, the backward pass redoes a function instead of storing its inner values.
# Norms, GELU and attention scores are little of the arithmetic, but would be most of the memory.


def _linear(w: Params, x: Array) -> Array:
    # As one matrix of tokens: from three axes, XLA makes a slower weight gradient on a CPU.
    y = x.reshape(-1, x.shape[-1]) @ w["weight"].astype(x.dtype) + w["bias"].astype(x.dtype)
    return y.reshape(*x.shape[:-1], -1)


@jax.checkpoint
def _norm(w: Params, x_BTD: Array) -> Array:
    y_BTD = x_BTD.astype(jnp.float32)
    y_BTD -= y_BTD.mean(-1, keepdims=True)
    y_BTD *= lax.rsqrt(jnp.square(y_BTD).mean(-1, keepdims=True) + 1e-5)
    return (y_BTD * w["scale"] + w["bias"]).astype(x_BTD.dtype)


def _hash(seeds: Array, label: int | Array) -> Array:
    """32 random bits for each seed and label, by MurmurHash3's finaliser.

    It stands in for jax.random, whose bits took 40% of a tiny model's step on a CPU.
    """
    bits = seeds + jnp.uint32(0x9E3779B9) * jnp.asarray(label + 1, jnp.uint32)
    bits = (bits ^ bits >> 16) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * jnp.uint32(0xC2B2AE35)
    return bits ^ bits >> 16


def _fold(seeds_B: Array | None, label: int | Array) -> Array | None:
    """Each row's seed for one part of the model. None, which is no dropout, stays None."""
    return None if seeds_B is None else _hash(seeds_B, label)


def _dropout(x_BTD: Array, rate: float, seeds_B: Array | None) -> Array:
    if seeds_B is None or rate == 0:
        return x_BTD
    _, T, D = x_BTD.shape
    bits_BTD = _hash(seeds_B[:, None, None], jnp.arange(T * D).reshape(T, D))
    return jnp.where(bits_BTD >= jnp.uint32(rate * 2**32), x_BTD / (1 - rate), 0)


def _attention(
    w: Params,
    cfg: ModelConfig,
    x_BTD: Array,
    segments_BT: Array,
    memory_BSD: Array,
    segments_BS: Array,
    causal: bool,
) -> Array:
    """`x` attends to `memory`: to itself, or to the encoder's output."""

    def split_heads(y: Array) -> Array:
        return y.reshape(*y.shape[:2], cfg.heads, -1)

    q_BTHK = split_heads(_linear(w["q"], x_BTD))
    k_BSHK = split_heads(_linear(w["k"], memory_BSD))
    v_BSHK = split_heads(_linear(w["v"], memory_BSD))
    mix = jax.checkpoint(partial(attend, causal=causal))
    y_BTHK = mix(q_BTHK, k_BSHK, v_BSHK, segments_BT, segments_BS)
    return _linear(w["out"], y_BTHK.reshape(x_BTD.shape))


def _mlp(w: Params, x_BTD: Array) -> Array:
    @jax.checkpoint
    def gelu_and_down(w: Params, h_BTF: Array) -> Array:
        gate_BTF = 0.5 + 0.5 * lax.erf(h_BTF.astype(jnp.float32) / math.sqrt(2))
        return _linear(w, (gate_BTF * h_BTF).astype(h_BTF.dtype))

    return gelu_and_down(w["down"], _linear(w["up"], x_BTD))


def _block(
    w: Params,
    cfg: ModelConfig,
    x_BTD: Array,
    segments_BT: Array,
    seeds_B: Array | None,
    causal: bool,
    encoded: tuple[Array, Array] | None,
) -> Array:
    """Self-attention, cross-attention to `encoded` (vectors and segments) if given, an MLP."""

    def add_and_norm(name: str, x_BTD: Array, y_BTD: Array, label: int) -> Array:
        return _norm(w[name]["norm"], x_BTD + _dropout(y_BTD, cfg.dropout, _fold(seeds_B, label)))

    with jax.named_scope("self_attention"):
        y_BTD = _attention(w["self_attention"], cfg, x_BTD, segments_BT, x_BTD, segments_BT, causal)
        x_BTD = add_and_norm("self_attention", x_BTD, y_BTD, 0)
    if encoded is not None:
        with jax.named_scope("cross_attention"):
            y_BTD = _attention(w["cross_attention"], cfg, x_BTD, segments_BT, *encoded, False)
            x_BTD = add_and_norm("cross_attention", x_BTD, y_BTD, 1)
    with jax.named_scope("mlp"):
        return add_and_norm("mlp", x_BTD, _mlp(w["mlp"], x_BTD), 2)


def _stack(
    w: Params,
    cfg: ModelConfig,
    x_BTD: Array,
    rows: Batch | Source,
    seeds_B: Array | None,
    causal: bool,
    encoded: tuple[Array, Array] | None = None,
) -> Array:
    """An encoder or a decoder, from the embeddings of `rows` to the last block's output."""
    x_BTD += w["positions"][rows.positions + _POSITION_OFFSET].astype(x_BTD.dtype)
    x_BTD = _dropout(_norm(w["embed_norm"], x_BTD), cfg.dropout, _fold(seeds_B, 0))

    def layer(x_BTD: Array, numbered: tuple[Array, Params]) -> tuple[Array, None]:
        number, w = numbered
        return _block(w, cfg, x_BTD, rows.segments, _fold(seeds_B, number), causal, encoded), None

    numbers = 1 + jnp.arange(len(w["layers"]["mlp"]["norm"]["scale"]))
    x_BTD, _ = lax.scan(layer, x_BTD, (numbers, w["layers"]), unroll=cfg.unroll)
    return x_BTD


def _forward(
    params: Params, cfg: ModelConfig, batch: Batch, seeds_B: Array | None, dtype: DTypeLike
) -> Array:
    """The decoder's last vectors, (B, T, D)."""
    encoded = None
    if (source := batch.source) is not None:
        with jax.named_scope("encoder"):
            x_BSD = params["embed"][source.tokens].astype(dtype)
            x_BSD = _stack(params["encoder"], cfg, x_BSD, source, _fold(seeds_B, 0), causal=False)
            encoded = (x_BSD, source.segments)
    with jax.named_scope("decoder"):
        x_BTD = params["embed"][batch.tokens].astype(dtype)
        seeds_B = _fold(seeds_B, 1)
        return _stack(params["decoder"], cfg, x_BTD, batch, seeds_B, causal=True, encoded=encoded)


def _head(embed_VD: Array, x: Array) -> Array:
    embed_VD = embed_VD.astype(x.dtype)
    return jnp.einsum("...d,vd->...v", x, embed_VD, preferred_element_type=jnp.float32)


def logits(
    params: Params, cfg: ModelConfig, batch: Batch, *, dtype: DTypeLike = "float32"
) -> Array:
    """All logits, (B, T, V), without dropout. For inspection: training never builds them whole."""
    return _head(params["embed"], _forward(params, cfg, batch, None, dtype))


# --- The loss ---


def loss_sums(
    params: Params,
    cfg: ModelConfig,
    batch: Batch,
    *,
    dropout_keys: Array | None = None,
    dtype: DTypeLike = "float32",
) -> dict[str, Array]:
    """Cross-entropy ("loss") and right guesses ("accuracy"), as weighted sums over the targets.

    Sums, because only the caller knows how many targets the other devices hold. There is one
    dropout key for each row, so a row's result does not depend on which rows are beside it.
    """
    seeds_B = None if dropout_keys is None else jax.vmap(jax.random.bits)(dropout_keys)
    x_BTD = _forward(params, cfg, batch, seeds_B, dtype)
    tokens = batch.targets.size
    N = math.ceil(tokens / cfg.loss_chunk)
    C = math.ceil(tokens / N)

    def chunked(x: Array) -> Array:
        x = x.reshape(tokens, -1)
        return jnp.pad(x, [(0, N * C - tokens), (0, 0)]).reshape(N, C, -1)

    with jax.named_scope("loss"):
        labels = chunked(batch.targets), chunked(batch.weights)
        loss, correct = _cross_entropy(params["embed"], chunked(x_BTD), *labels)
    return {"loss": loss, "accuracy": correct}


def _cross_entropy_and_gradient(embed_VD: Array, *chunks: Array) -> tuple[Any, Any]:
    """The sums of the loss and of the right guesses, and the loss's gradient, chunk by chunk.

    Left to itself, autodiff would keep the logits of every chunk, or compute them twice. But
    nothing follows the loss, so a chunk's gradient can be taken while its logits exist.
    """

    def add_chunk(d_embed_VD: Array, chunk: tuple[Array, ...]) -> tuple[Array, Any]:
        x_CD, targets_C1, weights_C1 = chunk
        logits_CV = _head(embed_VD, x_CD)
        target_C1 = jnp.take_along_axis(logits_CV, targets_C1, -1)
        best_C1 = logits_CV.max(-1, keepdims=True)
        odds_CV = jnp.exp(logits_CV - best_C1)
        total_C1 = odds_CV.sum(-1, keepdims=True)
        loss = (weights_C1 * (jnp.log(total_C1) + best_C1 - target_C1)).sum()
        correct = (weights_C1 * (target_C1 == best_C1)).sum()

        is_target_CV = targets_C1 == jnp.arange(len(embed_VD))
        d_logits_CV = (weights_C1 * (odds_CV / total_C1 - is_target_CV)).astype(x_CD.dtype)
        d_x_CD = d_logits_CV @ embed_VD.astype(x_CD.dtype)
        d_embed_VD += jnp.einsum("cv,cd->vd", d_logits_CV, x_CD, preferred_element_type=jnp.float32)
        return d_embed_VD, (loss, correct, d_x_CD)

    d_embed_VD, (loss_N, correct_N, d_x_NCD) = lax.scan(add_chunk, jnp.zeros_like(embed_VD), chunks)
    return (loss_N.sum(), correct_N.sum()), (d_embed_VD, d_x_NCD)


@jax.custom_vjp
def _cross_entropy(embed_VD: Array, *chunks: Array) -> tuple[Array, Array]:
    return _cross_entropy_and_gradient(embed_VD, *chunks)[0]  # The compiler drops the rest.


def _cross_entropy_backward(grads: tuple[Array, Array], cotangents: tuple[Array, Array]) -> Any:
    (d_embed_VD, d_x_NCD), (d_loss, _) = grads, cotangents
    return d_loss * d_embed_VD, (d_loss * d_x_NCD).astype(d_x_NCD.dtype), None, None


_cross_entropy.defvjp(_cross_entropy_and_gradient, _cross_entropy_backward)
