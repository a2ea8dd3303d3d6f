"""A transformer as a pure function of a nested dict: the parameter table and the forward pass.

BART's encoder and decoder, GPT-2, LLaMA and Mixtral are all stacks of one block. The layers of a
stack share arrays whose first axis is the layer, so that a scan compiles the block once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

import experts
import loss
from attention import attend, rotate
from config import ModelConfig

# B batch, T target length, S source length, D model width, H heads, K head width,
# F MLP width, V vocabulary, E experts, X experts a token

Params = dict[str, Any]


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


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AuxLoss:
    """An extra loss. Training adds `weight` times its mean, and logs the mean under its name."""

    weight: float = field(metadata={"static": True})
    rows: Array  # a value for each row, (B,); the layers' values of one name are averaged


# --- Parameters ---


@dataclass(frozen=True)
class ParamSpec:
    """One parameter. Its role decides how it starts and how the optimizer treats it."""

    shape: tuple[int, ...]
    role: Literal["matrix", "embedding", "scale", "bias"]
    stacked: bool = False  # whether the first axis is the layer
    gain: float = 1.0  # on the standard deviation that it starts with

    @property
    def outer_axes(self) -> int:
        """How many first axes count layers and experts, each with a matrix or vector of its own."""
        return len(self.shape) - (2 if self.role in ("matrix", "embedding") else 1)

    def partition(self, fsdp: int) -> P:
        """Split over `fsdp` devices along its longest axis that divides. If none does, whole."""
        axes = [n for n in range(self.outer_axes, len(self.shape)) if self.shape[n] % fsdp == 0]
        if fsdp == 1 or not axes:
            return P()
        longest = max(axes, key=lambda axis: self.shape[axis])
        return P(*("fsdp" if axis == longest else None for axis in range(len(self.shape))))


def _position_offset(cfg: ModelConfig) -> int:
    """BART's published weights leave the first two rows of a position table unused."""
    return 2 if cfg.encoder_layers else 0


def param_table(cfg: ModelConfig) -> Params:
    """Every parameter, declared once, in the nesting that the parameters have."""
    D, F, V, E = cfg.width, cfg.mlp_width, cfg.vocab_size, cfg.experts
    kv_width = (cfg.kv_heads or cfg.heads) * D // cfg.heads
    # Under pre-norm the branches pile up in the residual stream, so each one starts smaller.
    out_gain = (2 * cfg.decoder_layers) ** -0.5 if cfg.norm_place == "pre" else 1.0

    def linear(inputs: int, outputs: int, gain: float = 1.0) -> Params:
        bias = {"bias": ParamSpec((outputs,), "bias")} if cfg.biases else {}
        return {"weight": ParamSpec((inputs, outputs), "matrix", gain=gain), **bias}

    def expert(inputs: int, outputs: int, gain: float = 1.0) -> Params:
        return {"weight": ParamSpec((E, inputs, outputs), "matrix", gain=gain)}

    def stack(block: Params, layers: int) -> Params:
        table = {"embed_norm" if cfg.norm_place == "post" else "final_norm": norm}
        if cfg.positions == "learned":
            rows = cfg.max_positions + _position_offset(cfg)
            table["positions"] = ParamSpec((rows, D), "embedding")
        table["layers"] = jax.tree.map(
            lambda spec: replace(spec, shape=(layers, *spec.shape), stacked=True), block
        )
        return table

    norm: Any = {"scale": ParamSpec((D,), "scale")}
    if cfg.biases and cfg.norm == "layer":
        norm["bias"] = ParamSpec((D,), "bias")
    attention = {"q": linear(D, D), "k": linear(D, kv_width), "v": linear(D, kv_width)}
    attention |= {"out": linear(D, D, out_gain), "norm": norm}
    matrix = expert if E else linear
    mlp = {"up": matrix(D, F), "down": matrix(F, D, out_gain), "norm": norm}
    if cfg.activation == "swiglu":
        mlp["gate"] = matrix(D, F)
    if E:
        mlp["router"] = {"weight": ParamSpec((D, E), "matrix")}
    block = {"self_attention": attention, "mlp": mlp}

    table: Params = {"embed": ParamSpec((V, D), "embedding")}
    if not cfg.tie_embeddings:
        table["head"] = ParamSpec((V, D), "embedding")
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


def _linear(w: Params, x: Array, sizes_E: Array | None = None) -> Array:
    """With `sizes_E`, `x` is sorted by expert, and each expert's matrix takes that many of it."""
    # As one matrix of tokens: from three axes, XLA makes a slower weight gradient on a CPU.
    flat, weight = x.reshape(-1, x.shape[-1]), w["weight"].astype(x.dtype)
    y = flat @ weight if sizes_E is None else lax.ragged_dot(flat, weight, sizes_E)
    if "bias" in w:
        y += w["bias"].astype(x.dtype)
    return checkpoint_name(y, "product").reshape(*x.shape[:-1], -1)


def _norm(w: Params, cfg: ModelConfig, x_BTD: Array) -> Array:
    y_BTD = x_BTD.astype(jnp.float32)
    if cfg.norm == "layer":
        y_BTD -= y_BTD.mean(-1, keepdims=True)
    y_BTD *= lax.rsqrt(jnp.square(y_BTD).mean(-1, keepdims=True) + cfg.norm_eps)
    return (y_BTD * w["scale"] + w.get("bias", 0)).astype(x_BTD.dtype)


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
    rows: Batch | Source,
    encoded: tuple[Array, Array] | None = None,
) -> Array:
    """`x` attends to `encoded` (vectors and segments), else to itself: in a decoder, causally."""

    def split_heads(y: Array) -> Array:
        return y.reshape(*y.shape[:2], -1, cfg.width // cfg.heads)

    memory_BSD, segments_BS = encoded or (x_BTD, rows.segments)
    q_BTHK = split_heads(_linear(w["q"], x_BTD))
    k_BSHK = split_heads(_linear(w["k"], memory_BSD))
    v_BSHK = split_heads(_linear(w["v"], memory_BSD))
    if cfg.positions == "rope" and not encoded:
        q_BTHK, k_BSHK = rotate(cfg, q_BTHK, rows.positions), rotate(cfg, k_BSHK, rows.positions)
    causal = isinstance(rows, Batch) and not encoded
    y_BTHK = attend(q_BTHK, k_BSHK, v_BSHK, rows.segments, segments_BS, causal=causal)
    return _linear(w["out"], y_BTHK.reshape(x_BTD.shape))


def _mlp(w: Params, cfg: ModelConfig, x: Array, sizes_E: Array | None = None) -> Array:
    h = _linear(w["up"], x, sizes_E).astype(jnp.float32)
    match cfg.activation:
        case "gelu":
            h *= 0.5 + 0.5 * lax.erf(h / math.sqrt(2))
        case "gelu_tanh":
            h = jax.nn.gelu(h, approximate=True)
        case "swiglu":
            h *= jax.nn.silu(_linear(w["gate"], x, sizes_E).astype(jnp.float32))
    return _linear(w["down"], h.astype(x.dtype), sizes_E)


def _block(
    w: Params,
    cfg: ModelConfig,
    x_BTD: Array,
    rows: Batch | Source,
    seeds_B: Array | None,
    encoded: tuple[Array, Array] | None,
) -> tuple[Array, dict[str, AuxLoss]]:
    """Self-attention, cross-attention to `encoded` if given, then an MLP or experts."""
    aux = {}

    def mlp_or_experts(w: Params, x_BTD: Array) -> Array:
        if not cfg.experts:
            return _mlp(w, cfg, x_BTD)
        probs_BTE, chosen_BTX = experts.route(w["router"]["weight"], x_BTD, cfg.experts_per_token)
        balance_B = experts.load_balance(probs_BTE, chosen_BTX, rows.segments > 0)
        aux["load_balance_loss"] = AuxLoss(cfg.load_balance_weight, balance_B)
        return experts.mix(lambda x, sizes: _mlp(w, cfg, x, sizes), x_BTD, probs_BTE, chosen_BTX)

    def add(x_BTD: Array, name: str, label: int, branch: Callable[..., Array]) -> Array:
        norm, pre = w[name]["norm"], cfg.norm_place == "pre"
        with jax.named_scope(name):
            y_BTD = branch(w[name], _norm(norm, cfg, x_BTD) if pre else x_BTD)
            x_BTD += _dropout(y_BTD, cfg.dropout, _fold(seeds_B, label))
            return x_BTD if pre else _norm(norm, cfg, x_BTD)

    x_BTD = add(x_BTD, "self_attention", 0, lambda w, x: _attention(w, cfg, x, rows))
    if encoded:
        x_BTD = add(x_BTD, "cross_attention", 1, lambda w, x: _attention(w, cfg, x, rows, encoded))
    return add(x_BTD, "mlp", 2, mlp_or_experts), aux


# --- The forward pass ---

# What the backward pass may store of a layer; the rest it computes again. None of the three keeps
# gathered weights or their casts, or under FSDP a device would end up holding every layer.
_STORED: dict[str, Callable[..., bool]] = {
    "none": lambda op, *_, **__: op.name not in ("all_gather", "convert_element_type"),
    "light": jax.checkpoint_policies.save_only_these_names("product"),
    "full": jax.checkpoint_policies.nothing_saveable,
}


def _gather(table: Params, shards: Params, fsdp: int, *, layer: bool = False) -> Params:
    """Whole weights from a device's shards: one `layer`'s, or all those outside the layers."""

    def whole(spec: ParamSpec, shard: Array) -> Array:
        axes = tuple(spec.partition(fsdp))[layer:]
        if "fsdp" not in axes or spec.stacked != layer:
            return shard
        return lax.all_gather(shard, "fsdp", axis=axes.index("fsdp"), tiled=True)

    return jax.tree.map(whole, table, shards) if fsdp > 1 else shards


def _stack(
    params: Params,
    cfg: ModelConfig,
    rows: Batch | Source,
    seeds_B: Array | None,
    dtype: DTypeLike,
    fsdp: int,
    encoded: tuple[Array, Array] | None = None,
) -> tuple[Array, dict[str, AuxLoss]]:
    """The encoder on a Source or the decoder on a Batch: last vectors, and each layer's losses."""
    name = "encoder" if isinstance(rows, Source) else "decoder"
    w = params[name]
    x_BTD = params["embed"][rows.tokens].astype(dtype)
    if cfg.positions == "learned":
        x_BTD += w["positions"][rows.positions + _position_offset(cfg)].astype(dtype)
    if cfg.norm_place == "post":
        x_BTD = _norm(w["embed_norm"], cfg, x_BTD)
    x_BTD = _dropout(x_BTD, cfg.dropout, _fold(seeds_B, 0))

    def layer(x_BTD: Array, numbered: tuple[Array, Params]) -> tuple[Array, dict[str, AuxLoss]]:
        number, shards = numbered
        w = _gather(param_table(cfg)[name]["layers"], shards, fsdp, layer=True)
        return _block(w, cfg, x_BTD, rows, _fold(seeds_B, number), encoded)

    layer = jax.checkpoint(layer, policy=_STORED[cfg.remat], prevent_cse=cfg.unroll)
    numbers = 1 + jnp.arange(len(w["layers"]["mlp"]["norm"]["scale"]))
    with jax.named_scope(name):
        x_BTD, aux = lax.scan(layer, x_BTD, (numbers, w["layers"]), unroll=cfg.unroll)
    return (_norm(w["final_norm"], cfg, x_BTD) if cfg.norm_place == "pre" else x_BTD), aux


def _forward(
    params: Params,
    cfg: ModelConfig,
    batch: Batch,
    seeds_B: Array | None,
    dtype: DTypeLike,
    fsdp: int = 1,
) -> tuple[Array, dict[str, AuxLoss]]:
    """The decoder's last vectors, (B, T, D), and the extra losses by name."""
    encoded, source_aux = None, dict[str, AuxLoss]()
    if batch.source is not None:
        x_BSD, source_aux = _stack(params, cfg, batch.source, _fold(seeds_B, 0), dtype, fsdp)
        encoded = (x_BSD, batch.source.segments)
    x_BTD, target_aux = _stack(params, cfg, batch, _fold(seeds_B, 1), dtype, fsdp, encoded)

    aux = {}
    for name, extra in (source_aux | target_aux).items():
        layers = [part[name].rows for part in (source_aux, target_aux) if name in part]
        aux[name] = AuxLoss(extra.weight, jnp.concatenate(layers).mean(0))
    return x_BTD, aux


def _head(params: Params) -> Array:
    return params["head" if "head" in params else "embed"]


def logits(
    params: Params, cfg: ModelConfig, batch: Batch, *, dtype: DTypeLike = "float32"
) -> Array:
    """All logits, (B, T, V), without dropout. For inspection: training never builds them whole."""
    x_BTD, _ = _forward(params, cfg, batch, None, dtype)
    return loss.project(_head(params), x_BTD)


def objective(
    params: Params,
    cfg: ModelConfig,
    batch: Batch,
    *,
    dropout_keys: Array | None = None,
    dtype: DTypeLike = "float32",
    fsdp: int = 1,
) -> tuple[Array, dict[str, Array]]:
    """What training minimises, and what it logs: "loss", "accuracy" and each extra loss.

    All are sums over the targets, because only the caller knows how many the other devices hold.
    There is one dropout key for each row, so a row's result does not depend on the rows beside it.
    With `fsdp` above 1, this runs inside a shard_map and `params` are one device's shards.
    """
    seeds_B = None if dropout_keys is None else jax.vmap(jax.random.bits)(dropout_keys)
    params = _gather(param_table(cfg), params, fsdp)
    x_BTD, aux = _forward(params, cfg, batch, seeds_B, dtype, fsdp)
    with jax.named_scope("loss"):
        total, right = loss.cross_entropy(
            _head(params), x_BTD, batch.targets, batch.weights, cfg.loss_chunk
        )
    sums = {"loss": total, "accuracy": right}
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
    return objective(params, cfg, batch, dropout_keys=dropout_keys, dtype=dtype)[1]
