"""A transformer as a pure function of a nested dict: the parameter table and the forward pass.

BART's encoder and decoder, GPT-2, LLaMA and Mixtral are all stacks of one block. Florence-2 is a
BART whose source opens with the tokens that vision.py makes of a picture. The Large World Model is
a LLaMA with a second embedding and head, for vision codes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import experts
import loss
import modalities
import ring
import vision
from attention import attend, rotate
from config import ModelConfig
from layers import (
    Compute,
    Params,
    ParamSpec,
    dropout,
    fold,
    from_heads,
    gather,
    in_chunks,
    into_heads,
    mlp,
    norm,
    stacked,
)

# B batch, T target length, S source length, D model width, H heads, K head width,
# F MLP width, V vocabulary, E experts, X experts a token, N tokens of a picture

_PLAIN = Compute()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Source:
    """What the encoder reads. Each array is (B, S) and means what it does in `Batch`."""

    tokens: Any
    positions: Any
    segments: Any
    pixels: Any = None  # (B, side, side, 3), uint8. Its tokens take the first places of the row.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Batch:
    """Rows of packed documents. Each array is (B, T), from numpy or on the devices."""

    tokens: Any  # what the decoder reads
    targets: Any  # what it should predict there
    weights: Any  # how much that prediction counts: 1, or 0 on padding and on a prompt
    positions: Any  # the place within the document
    segments: Any  # which document of the row, counted from 1; 0 is padding
    source: Source | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AuxLoss:
    """An extra loss. Training adds `weight` times its mean, and logs the mean under its name."""

    weight: float = field(metadata={"static": True})
    rows: Array  # a value for each row, (B,); the layers' values of one name are averaged


# --- Parameters ---


def _position_offset(cfg: ModelConfig) -> int:
    """BART's published weights leave the first two rows of a position table unused."""
    return 2 if cfg.encoder_layers else 0


def param_table(cfg: ModelConfig) -> Params:
    """Every parameter, declared once, in the nesting that the parameters have."""
    D, F, V, E = cfg.width, cfg.mlp_width, cfg.vocab_size, cfg.experts
    kv_width = (cfg.kv_heads or cfg.heads) * D // cfg.heads
    # Under pre-norm the branches pile up in the residual stream, so each one starts smaller.
    out_gain = (2 * cfg.decoder_layers) ** -0.5 if cfg.norm_place == "pre" else 1.0

    def dense(inputs: int, outputs: int, gain: float = 1.0) -> Params:
        bias = {"bias": ParamSpec((outputs,), "bias")} if cfg.biases else {}
        return {"weight": ParamSpec((inputs, outputs), "matrix", gain=gain), **bias}

    def expert(inputs: int, outputs: int, gain: float = 1.0) -> Params:
        return {"weight": ParamSpec((E, inputs, outputs), "matrix", gain=gain)}

    def stack(block: Params, layers: int) -> Params:
        table = {"embed_norm" if cfg.norm_place == "post" else "final_norm": gains}
        if cfg.positions == "learned":
            rows = cfg.max_positions + _position_offset(cfg)
            table["positions"] = ParamSpec((rows, D), "embedding")
        return table | {"layers": stacked(block, layers)}

    gains: Any = {"scale": ParamSpec((D,), "scale")}
    if cfg.biases and cfg.norm == "layer":
        gains["bias"] = ParamSpec((D,), "bias")
    attention = {"q": dense(D, D), "k": dense(D, kv_width), "v": dense(D, kv_width)}
    attention |= {"out": dense(D, D, out_gain), "norm": gains}
    matrix = expert if E else dense
    feed_forward = {"up": matrix(D, F), "down": matrix(F, D, out_gain), "norm": gains}
    if cfg.activation == "swiglu":
        feed_forward["gate"] = matrix(D, F)
    if E:
        feed_forward["router"] = {"weight": ParamSpec((D, E), "matrix", exact=True)}
    block = {"self_attention": attention, "mlp": feed_forward}

    table: Params = {"embed": ParamSpec((V, D), "embedding")}
    if not cfg.tie_embeddings:
        table["head"] = ParamSpec((V, D), "embedding")
    if cfg.vision_codes:
        codes = ParamSpec((cfg.vision_vocab_size, D), "embedding")
        table |= {f"vision_{name}": codes for name in table}
    if cfg.image_size:
        table |= vision.param_table(cfg)
    if cfg.encoder_layers:
        table["encoder"] = stack(block, cfg.encoder_layers)
        block = block | {"cross_attention": attention}
    return table | {"decoder": stack(block, cfg.decoder_layers)}


def init_params(cfg: ModelConfig, key: Array) -> Params:
    """Fresh float32 parameters."""

    def init(spec: ParamSpec, key: Array) -> Array:
        if spec.role == "scale":
            return jnp.ones(spec.shape)
        if spec.role == "bias":
            return jnp.zeros(spec.shape)
        return cfg.init_std * spec.gain * jax.random.normal(key, spec.shape)

    specs, structure = jax.tree.flatten(param_table(cfg))
    return jax.tree.unflatten(structure, map(init, specs, jax.random.split(key, len(specs))))


def count_params(cfg: ModelConfig) -> int:
    """How many numbers the model learns."""
    return sum(math.prod(spec.shape) for spec in jax.tree.leaves(param_table(cfg)))


# --- The block ---


def _norm(w: Params, cfg: ModelConfig, x_BTD: Array) -> Array:
    return norm(w, x_BTD, cfg.norm_eps, centred=cfg.norm == "layer")


def _heads(w: Params, cfg: ModelConfig, x_BTD: Array, positions_BT: Array | None = None) -> Array:
    """Queries, keys or values, (B, T, H, K). Those with positions are turned by RoPE."""
    y_BTHK = into_heads(w, x_BTD, cfg.width // cfg.heads)
    if cfg.positions == "rope" and positions_BT is not None:
        return rotate(cfg, y_BTHK, positions_BT)
    return y_BTHK


def _attention(
    w: Params,
    cfg: ModelConfig,
    x_BTD: Array,
    rows: Batch | Source,
    encoded: tuple[Array, Array] | None = None,
    *,
    how: Compute,
) -> Array:
    """`x` attends to `encoded` (vectors and segments), else to itself: in a decoder, causally."""
    memory_BSD, segments_BS = encoded or (x_BTD, rows.segments)
    positions_BT = None if encoded else rows.positions
    q_BTHK = _heads(w["q"], cfg, x_BTD, positions_BT)
    k_BSHK = _heads(w["k"], cfg, memory_BSD, positions_BT)
    v_BSHK = _heads(w["v"], cfg, memory_BSD)
    causal = isinstance(rows, Batch) and not encoded
    arrays = q_BTHK, k_BSHK, v_BSHK, rows.segments, segments_BS
    y_BTHK = attend(
        *arrays, causal=causal, block=cfg.attention_block, ring=how.seq, kernel=how.kernel
    )
    return from_heads(w["out"], y_BTHK)


def _dropout(cfg: ModelConfig, x_BTD: Array, seeds_B: Array | None, how: Compute) -> Array:
    return dropout(x_BTD, cfg.dropout, seeds_B, ring.places(x_BTD.shape[1], how.seq))


def _block(
    w: Params,
    cfg: ModelConfig,
    x_BTD: Array,
    rows: Batch | Source,
    seeds_B: Array | None,
    encoded: tuple[Array, Array] | None,
    how: Compute,
    attention: Callable[..., Array] | None = None,  # Decoding brings one that has a cache.
) -> tuple[Array, dict[str, AuxLoss]]:
    """Self-attention, cross-attention to `encoded` if given, then an MLP or experts."""
    aux, attention = {}, attention or partial(_attention, how=how)

    def mlp_or_experts(w: Params, x_BTD: Array) -> Array:
        feed_forward = partial(mlp, w, cfg.activation)
        if not cfg.experts:
            return in_chunks(feed_forward, cfg.mlp_chunk, x_BTD)
        probs_BTE, chosen_BTX = experts.route(w["router"]["weight"], x_BTD, cfg.experts_per_token)
        balance_B = experts.load_balance(probs_BTE, chosen_BTX, rows.segments > 0, how.seq)
        aux["load_balance_loss"] = AuxLoss(cfg.load_balance_weight, balance_B)
        mix = partial(experts.mix, feed_forward)
        return in_chunks(mix, cfg.mlp_chunk, x_BTD, probs_BTE, chosen_BTX)

    def add(x_BTD: Array, name: str, label: int, branch: Callable[..., Array]) -> Array:
        gains, pre = w[name]["norm"], cfg.norm_place == "pre"
        with jax.named_scope(name):
            y_BTD = branch(w[name], _norm(gains, cfg, x_BTD) if pre else x_BTD)
            x_BTD += _dropout(cfg, y_BTD, fold(seeds_B, label), how)
            return x_BTD if pre else _norm(gains, cfg, x_BTD)

    x_BTD = add(x_BTD, "self_attention", 0, lambda w, x: attention(w, cfg, x, rows))
    if encoded:
        x_BTD = add(x_BTD, "cross_attention", 1, lambda w, x: attention(w, cfg, x, rows, encoded))
    return add(x_BTD, "mlp", 2, mlp_or_experts), aux


# --- The forward pass ---


def _embed(
    params: Params, cfg: ModelConfig, rows: Batch | Source, seeds_B: Array | None, how: Compute
) -> Array:
    """The input of a stack's first layer."""
    w = params["encoder" if isinstance(rows, Source) else "decoder"]
    x_BTD = modalities.embed(params, cfg, rows.tokens).astype(how.dtype)
    if isinstance(rows, Source) and rows.pixels is not None:
        image_BND = vision.encode(params, cfg, rows.pixels, fold(seeds_B, 2**16), how)
        x_BTD = x_BTD.at[:, : image_BND.shape[1]].set(image_BND)
    if cfg.positions == "learned":
        x_BTD += w["positions"][rows.positions + _position_offset(cfg)].astype(how.dtype)
    if cfg.norm_place == "post":
        x_BTD = _norm(w["embed_norm"], cfg, x_BTD)
    return _dropout(cfg, x_BTD, fold(seeds_B, 0), how)


def _final_norm(w: Params, cfg: ModelConfig, x_BTD: Array) -> Array:
    return _norm(w["final_norm"], cfg, x_BTD) if cfg.norm_place == "pre" else x_BTD


def _stack(
    params: Params,
    cfg: ModelConfig,
    rows: Batch | Source,
    seeds_B: Array | None,
    how: Compute,
    memory_BSD: Array | None = None,
) -> tuple[Array, dict[str, AuxLoss]]:
    """The encoder on a Source or the decoder on a Batch: last vectors, and each layer's losses."""
    name = "encoder" if isinstance(rows, Source) else "decoder"
    source: Any = getattr(rows, "source", None)

    def layer(shards: Params, number: Array, x_BTD: Array, memory_BSD: Any) -> tuple[Array, Any]:
        w = gather(param_table(cfg)[name]["layers"], shards, how.fsdp, layer=True, dtype=how.dtype)
        encoded = source and (memory_BSD, source.segments)
        return _block(w, cfg, x_BTD, rows, fold(seeds_B, number + 1), encoded, how)

    x_BTD = _embed(params, cfg, rows, seeds_B, how)
    x_BTD, aux = how.scan(cfg, name, layer, params[name]["layers"], x_BTD, memory_BSD)
    return _final_norm(params[name], cfg, x_BTD), aux


def _forward(
    params: Params, cfg: ModelConfig, batch: Batch, seeds_B: Array | None, how: Compute
) -> tuple[Array, dict[str, AuxLoss]]:
    """The decoder's last vectors, (B, T, D), and the extra losses by name."""
    memory_BSD, source_aux = None, dict[str, AuxLoss]()
    if batch.source is not None:
        memory_BSD, source_aux = _stack(params, cfg, batch.source, fold(seeds_B, 0), how)
    x_BTD, target_aux = _stack(params, cfg, batch, fold(seeds_B, 1), how, memory_BSD)

    aux = {}
    for name, extra in (source_aux | target_aux).items():
        layers = [part[name].rows for part in (source_aux, target_aux) if name in part]
        aux[name] = AuxLoss(extra.weight, jnp.concatenate(layers).mean(0))
    return x_BTD, aux


def logits(
    params: Params, cfg: ModelConfig, batch: Batch, *, dtype: DTypeLike = "float32"
) -> Array:
    """All logits, (B, T, V), without dropout. For inspection: training never builds them whole.

    Those of vision codes follow the text's, and have a softmax of their own.
    """
    # Attention in blocks has no forward-mode derivative, so here only long rows get it.
    cfg = replace(cfg, attention_block=max(cfg.attention_block, 4096))
    x_BTD, _ = _forward(params, cfg, batch, None, Compute(dtype))
    names = modalities.NAMES if cfg.vision_codes else ["text"]
    return jnp.concatenate([loss.project(modalities.head(params, n), x_BTD) for n in names], -1)


def count_targets(cfg: ModelConfig, batch: Batch) -> dict[str, Array]:
    """As "tokens" all targets of `batch`, and in a model with vision codes each modality's."""
    return modalities.count(cfg, batch.targets, batch.weights)


def objective(
    params: Params,
    cfg: ModelConfig,
    batch: Batch,
    *,
    dropout_keys: Array | None = None,
    how: Compute = _PLAIN,
    counts: dict[str, Array] | None = None,
) -> tuple[Array, dict[str, Array]]:
    """What training minimises, and what it logs: "loss", "accuracy" and each extra loss.

    All are sums over the targets, because only the caller knows how many the other devices hold.
    There is one dropout key for each row, so a row's result does not depend on the rows beside it.
    Where `batch` is only a part of an update, `counts` are the whole update's `count_targets`.
    """
    counts = counts or count_targets(cfg, batch)
    batch = ring.own_part(batch, how.seq)
    seeds_B = None if dropout_keys is None else jax.vmap(jax.random.bits)(dropout_keys)
    params = gather(param_table(cfg), params, how.fsdp, dtype=how.dtype)
    x_BTD, aux = _forward(params, cfg, batch, seeds_B, how)
    with jax.named_scope("loss"):
        total, sums = modalities.cross_entropy(
            params, cfg, x_BTD, batch.targets, batch.weights, counts
        )
    for name, extra in aux.items():  # A row's value counts once for each of its targets.
        sums[name] = (extra.rows * batch.weights.sum(-1)).sum()
        total += extra.weight * sums[name]
    return total, sums


def loss_sums(
    params: Params,
    cfg: ModelConfig,
    batch: Batch,
    *,
    dropout_keys: Array | None = None,
    dtype: DTypeLike = "float32",
) -> dict[str, Array]:
    """The named sums of `objective` alone."""
    return objective(params, cfg, batch, dropout_keys=dropout_keys, how=Compute(dtype))[1]
