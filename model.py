"""A transformer as a pure function of a nested dict: its parameters, forward pass and loss.

BART's encoder and decoder, GPT-2, LLaMA, Mistral, Qwen and Mixtral are all stacks of one block.
Florence-2 is a BART whose source opens with the tokens of a picture. The Large World Model is a
LLaMA with a second embedding and head, for vision codes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

import attention
from config import ModelConfig
from plaintrain.nn import (
    experts,
    fsdp,
    long_rows,
    lora,
    narrow_head,
    tensor_parallel,
    tuning,
    vision_codes,
)

# B batch, T target length, S source length, D model width, H heads, G heads of keys and values,
# K head width, F MLP width, V vocabulary, P positions, L layers, E experts, C tokens in a chunk

Params = dict[str, Any]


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


class Compute(NamedTuple):
    """How a forward pass is carried out. None of it changes the result, beyond rounding."""

    dtype: DTypeLike = "float32"  # of the activations
    fsdp: int = 1  # Above 1, the pass is inside a shard_map and has one device's shards.
    scan: Callable[..., tuple[Array, Any]] = lambda *stack: _scan_layers(*stack)
    seq: int = 1  # Above 1, so many devices in a shard_map each take a part of every row.
    kernel: attention.KernelName = "xla"
    places_T: Array | None = None  # where in the whole row that part's tokens lie
    tensor: int = 1  # Above 1, so many devices in a shard_map each take a part of every branch.


_PLAIN = Compute()

# --- Parameters ---


@dataclass(frozen=True)
class ParamSpec:
    """One parameter. Its role decides how it starts and is optimized, its axes how it is split."""

    shape: tuple[int, ...]
    role: Literal["matrix", "embedding", "scale", "bias"]
    stacked: bool = False  # whether the first axis is the layer
    gain: float = 1.0  # on the standard deviation that it starts with
    kernel: int = 0  # of a convolution, the side: its rows are (inputs, kernel, kernel)
    frozen: bool = False  # Then it has no gradient and no optimizer state.
    exact: bool = False  # a matrix or table that is used in float32 at any precision
    axes: str = ""  # a letter for each axis, as above
    dtype: str = "float32"  # Only what is frozen may have another.

    @property
    def outer_axes(self) -> int:
        """How many first axes count layers and experts, each with a matrix or vector of its own."""
        if len(self.axes) == len(self.shape):
            return self.axes.count("L") + self.axes.count("E")
        return len(self.shape) - (2 if self.role in ("matrix", "embedding") else 1)  # unnamed

    def partition(self, fsdp: int, tensor: int = 1) -> P:
        """Heads and MLP width go over `tensor` devices, and the longest other axis over `fsdp`."""
        split = {n: "tensor" for n, axis in enumerate(self.axes) if axis in "HGF" and tensor > 1}
        others = [n for n in range(self.outer_axes, len(self.shape)) if n not in split]
        if fsdp > 1 and (dividing := [n for n in others if self.shape[n] % fsdp == 0]):
            split[max(dividing, key=lambda axis: self.shape[axis])] = "fsdp"
        return P(*map(split.get, range(len(self.shape)))) if split else P()


def stacked(layer: Params, count: int) -> Params:
    """The specs of `count` layers in shared arrays, so that a scan compiles only one of them."""
    return jax.tree.map(
        lambda w: replace(w, shape=(count, *w.shape), axes=f"L{w.axes}", stacked=True), layer
    )


def _position_offset(cfg: ModelConfig) -> int:
    """BART's published weights leave the first two rows of a position table unused."""
    return 2 if cfg.encoder_layers else 0


def param_table(cfg: ModelConfig) -> Params:
    """Every parameter, declared once, in the nesting that the parameters have."""
    K = cfg.head_size
    sizes = {"D": cfg.width, "F": cfg.mlp_width, "V": cfg.vocab_size, "K": K}
    sizes |= {"H": cfg.heads * K, "G": (cfg.kv_heads or cfg.heads) * K}  # heads side by side
    sizes["P"] = cfg.max_positions + _position_offset(cfg)
    # Under pre-norm the branches pile up in the residual stream, so each one starts smaller.
    out_gain = (2 * cfg.decoder_layers) ** -0.5 if cfg.norm_place == "pre" else 1.0

    def param(axes: str, role: Any, gain: float = 1.0) -> ParamSpec:
        return ParamSpec(tuple(sizes[axis] for axis in axes), role, gain=gain, axes=axes)

    def dense(axes: str, gain: float = 1.0, biased: bool = False) -> Params:
        bias = {"bias": param(axes[1], "bias")} if cfg.biases or biased else {}
        return {"weight": param(axes, "matrix", gain), **bias}

    def stack(block: Params, layers: int) -> Params:
        table: Params = {"embed_norm" if cfg.norm_place == "post" else "final_norm": gains}
        if cfg.positions == "learned":
            table["positions"] = param("PD", "embedding")
        return table | {"layers": stacked(block, layers)}

    gains = {"scale": param("D", "scale")}
    if cfg.biases and cfg.norm == "layer":
        gains["bias"] = param("D", "bias")
    q, k, v = (dense(axes, biased=cfg.qkv_biases) for axes in ("DH", "DG", "DG"))
    if cfg.qk_norm:
        q["scale"] = k["scale"] = param("K", "scale")
    heads = {"q": q, "k": k, "v": v, "out": dense("HD", out_gain)}
    feed_forward = {"up": dense("DF"), "down": dense("FD", out_gain)}
    if cfg.activation == "swiglu":
        feed_forward["gate"] = dense("DF")
    if cfg.experts:
        feed_forward = experts.param_table(cfg, feed_forward)
    block = {"self_attention": heads | {"norm": gains}, "mlp": feed_forward | {"norm": gains}}

    table: Params = {"embed": param("VD", "embedding")}
    if not cfg.tie_embeddings:
        table["head"] = param("VD", "embedding")
    if cfg.vision_codes:
        table |= vision_codes.param_table(cfg, table)
    if cfg.image_size:
        from plaintrain.nn import image_encoder  # Only now: it is built from this file's parts.

        table |= image_encoder.param_table(cfg)
    if cfg.encoder_layers:
        table["encoder"] = stack(block, cfg.encoder_layers)
        block = block | {"cross_attention": block["self_attention"]}
    table["decoder"] = stack(block, cfg.decoder_layers)
    return lora.param_table(cfg, table) if cfg.lora_rank else table


def init_params(cfg: ModelConfig, key: Array) -> Params:
    """Fresh parameters."""
    if cfg.lora_rank:
        return lora.init(param_table(cfg), init_params(lora.base(cfg), key), key)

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


def _for_use(table: Params, w: Params, compute: Compute, *, layer: bool) -> Params:
    """One `layer`'s weights, or those outside the layers, as the arithmetic takes them."""
    if compute.fsdp > 1:
        w = fsdp.gather(
            table, w, compute.fsdp, layer=layer, dtype=compute.dtype, tensor=compute.tensor
        )
    if compute.tensor > 1 and layer:
        w = tensor_parallel.for_use(w, compute.tensor)
    if any(spec.frozen for spec in jax.tree.leaves(table)):
        w = jax.tree.map(lambda spec, w: lax.stop_gradient(w) if spec.frozen else w, table, w)
    return w


# --- Products, norms, the MLP and dropout ---


def _product(w: Params, weight: Array, x: Array, summed: int = 1) -> Array:
    """The last `summed` axes of `x` against the first of `weight`, and then the bias of `w`."""
    shape = *x.shape[:-summed], *weight.shape[summed:]
    if not tuning.on_tpu():  # The others do best with plain matrices.
        weight = weight.reshape(math.prod(weight.shape[:summed]), -1)
        x, summed = x.reshape(-1, len(weight)), 1
    y = jnp.tensordot(x, weight.astype(x.dtype), summed)
    if "lora_a" in w:
        y += lora.product(w, x).reshape(y.shape)
    if "bias" in w:
        y += w["bias"].astype(y.dtype).reshape(weight.shape[summed:])
    return checkpoint_name(y, "product").reshape(shape)


def linear(w: Params, x: Array) -> Array:
    """x @ weight + bias."""
    return _product(w, w["weight"], x)


def into_heads(w: Params, x_BTD: Array, K: int) -> Array:
    """`linear`, with its outputs as (B, T, H, K)."""
    return _product(w, w["weight"].reshape(x_BTD.shape[-1], -1, K), x_BTD)


def from_heads(w: Params, x_BTHK: Array) -> Array:
    """`linear` of all heads together."""
    return _product(w, w["weight"].reshape(*x_BTHK.shape[2:], -1), x_BTHK, summed=2)


def norm(w: Params, x: Array, eps: float = 1e-5, *, centred: bool = True) -> Array:
    """LayerNorm over the last axis, or RMSNorm unless `centred`."""
    y = x.astype(jnp.float32)
    mean = y.mean(-1, keepdims=True) if centred else 0
    if x.dtype == jnp.float32:
        variance = jnp.square(y - mean).mean(-1, keepdims=True)
    else:  # Both means in one pass. What that loses of float32, 16 bits never had.
        variance = jnp.maximum(jnp.square(y).mean(-1, keepdims=True) - mean**2, 0)
    return ((y - mean) * lax.rsqrt(variance + eps) * w["scale"] + w.get("bias", 0)).astype(x.dtype)


def _norm(w: Params, cfg: ModelConfig, x: Array) -> Array:
    if cfg.norm == "rms":
        return tuning.recomputed(lambda x: norm(w, x, cfg.norm_eps, centred=False), x)
    return norm(w, x, cfg.norm_eps)


def _activate(activation: str, up: Array, gate: Array | None) -> Array:
    h = up.astype(jnp.float32)
    match activation:
        case "gelu":
            h *= 0.5 + 0.5 * lax.erf(h / math.sqrt(2))
        case "gelu_tanh":
            h = jax.nn.gelu(h, approximate=True)
        case "swiglu":
            h *= jax.nn.silu(jnp.float32(gate))
    return h.astype(up.dtype)


def _mlp(w: Params, activation: str, x: Array, linear: Callable[..., Array] = linear) -> Array:
    """Up, the activation in float32, and down again. Experts bring a `linear` of their own."""
    x = tuning.unfused_gradient(x)
    up, gate = linear(w["up"], x), linear(w["gate"], x) if "gate" in w else None
    return linear(w["down"], tuning.recomputed(partial(_activate, activation), up, gate))


def _hash(seeds: Array, label: int | Array) -> Array:
    """32 random bits for each seed and label, by MurmurHash3's finaliser.

    It stands in for jax.random, whose bits took 40% of a tiny model's step on a CPU.
    """
    bits = seeds + jnp.uint32(0x9E3779B9) * jnp.asarray(label + 1, jnp.uint32)
    bits = (bits ^ bits >> 16) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * jnp.uint32(0xC2B2AE35)
    return bits ^ bits >> 16


def fold(seeds_B: Array | None, label: int | Array) -> Array | None:
    """Each row's seed for one part of the model. None, which is no dropout, stays None."""
    return None if seeds_B is None else _hash(seeds_B, label)


def dropout(
    x_BTD: Array, rate: float, seeds_B: Array | None, places_T: Array | None = None
) -> Array:
    """Zero a share `rate` of the numbers, chosen by row and place, and scale up the others."""
    if seeds_B is None or rate == 0:
        return x_BTD
    _, T, D = x_BTD.shape
    places_T = jnp.arange(T) if places_T is None else places_T
    bits_BTD = _hash(seeds_B[:, None, None], places_T[:, None] * D + jnp.arange(D))
    kept = tuning.flat(bits_BTD) >= jnp.uint32(rate * 2**32)
    return jnp.where(kept, tuning.flat(x_BTD) / (1 - rate), 0).reshape(x_BTD.shape)


# --- Attention ---


def visible(cfg: ModelConfig, same_document: Any, distance: Any, *, causal: bool) -> Any:
    """The mask of every form of attention: whether a query may see a key, element by element.

    The key lies `distance` places before the query. From a target to its source, that is 0.
    """
    if cfg.window:
        same_document = same_document & (abs(distance) < cfg.window)
    return same_document & (distance >= 0) if causal else same_document


def _dense_attention(
    mask: Callable, q_BTHK: Array, k_BSGK: Array, v_BSGK: Array, *segments: Array
) -> Array:
    """Softmax attention. Neighbouring query heads share a head of keys and values."""
    (_, T, H, K), (_, S, G, _) = q_BTHK.shape, k_BSGK.shape
    q_segments_BT, k_segments_BS = segments
    same_document_BTS = q_segments_BT[:, :, None] == k_segments_BS[:, None, :]
    visible_BTS = mask(same_document_BTS, jnp.arange(T)[:, None] - jnp.arange(S))
    bias_B1TS = jnp.where(visible_BTS, 0, -1e30)[:, None]  # -inf gives NaN if no key is visible.

    q_BHTK, k_BGSK, v_BGSK = (x.swapaxes(1, 2) for x in (q_BTHK, k_BSGK, v_BSGK))
    k_BHSK, v_BHSK = (x.repeat(H // G, axis=1) for x in (k_BGSK, v_BGSK))
    q_BHTK *= K**-0.5
    scores_BHTS = jnp.einsum("bhtk,bhsk->bhts", q_BHTK, k_BHSK, preferred_element_type=jnp.float32)
    probs_BHTS = jax.nn.softmax(scores_BHTS + bias_B1TS).astype(v_BHSK.dtype)
    return (probs_BHTS @ v_BHSK).swapaxes(1, 2)


def _attend(cfg: ModelConfig, compute: Compute, mask: Callable, *arrays: Array) -> Array:
    """`_dense_attention`, or a form of it that suits the device or the length better."""
    block, longest = cfg.attention_block, max(x.shape[1] for x in arrays)
    if compute.kernel != "xla" or compute.seq > 1 or longest > block:
        return attention._faster(_dense_attention, mask, arrays, block, compute.seq, compute.kernel)
    return _dense_attention(mask, *arrays)


def _rotate(cfg: ModelConfig, x_BTHK: Array, positions_BT: Array) -> Array:
    """RoPE, in float32. Feature i pairs with i + K/2, as in transformers' weights."""
    K = x_BTHK.shape[-1]
    frequencies = cfg.rope_base ** -(np.arange(0, K, 2) / K)  # in radians a position
    if cfg.rope_scaling == "llama3":  # Only the low ones are slowed.
        turns = frequencies * cfg.rope_original_positions / (2 * np.pi)
        kept = np.interp(turns, [cfg.rope_low_turns, cfg.rope_high_turns], [0, 1])
        frequencies *= kept + (1 - kept) / cfg.rope_factor
    else:
        frequencies /= cfg.rope_factor
    angles = positions_BT[:, :, None, None].astype(jnp.float32) * frequencies.astype(np.float32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x_BTHK.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x_BTHK.dtype)


def _heads(w: Params, cfg: ModelConfig, x_BTD: Array, positions_BT: Array | None = None) -> Array:
    """Queries, keys or values, (B, T, H, K). Those with positions are turned by RoPE."""
    y_BTHK = into_heads(w, x_BTD, cfg.head_size)
    if "scale" in w:
        y_BTHK = norm({"scale": w["scale"]}, y_BTHK, cfg.norm_eps, centred=False)
    if cfg.positions == "rope" and positions_BT is not None:
        return _rotate(cfg, y_BTHK, positions_BT)
    return y_BTHK


def _self_attention(
    cfg: ModelConfig, compute: Compute, rows: Any, w: Params, x_BTD: Array, *, causal: bool
) -> Array:
    x_q, x_k, x_v = tuning.forks(x_BTD, 3)
    q, k = _heads(w["q"], cfg, x_q, rows.positions), _heads(w["k"], cfg, x_k, rows.positions)
    v, mask = _heads(w["v"], cfg, x_v), partial(visible, cfg, causal=causal)
    return from_heads(w["out"], _attend(cfg, compute, mask, q, k, v, rows.segments, rows.segments))


def _across(cfg: ModelConfig, same_document: Any, distance: Any) -> Any:
    return visible(cfg, same_document, 0 * distance, causal=False)


def _of_source(w: Params, cfg: ModelConfig, source: Any, memory_BSD: Array) -> tuple[Array, Array]:
    """Cross-attention's keys and values."""
    keyed_BSD = memory_BSD
    if cfg.shifted_keys:  # To look up the token that was just read is then to find the next one.
        before_BSD = jnp.roll(memory_BSD, 1, axis=1)
        keyed_BSD = jnp.where(source.positions[..., None] > 0, before_BSD, memory_BSD)
    return _heads(w["k"], cfg, keyed_BSD), _heads(w["v"], cfg, memory_BSD)


def _cross_attention(
    cfg: ModelConfig, compute: Compute, batch: Any, memory_BSD: Array, w: Params, x_BTD: Array
) -> Array:
    """A document's targets attend to the encoder's vectors of its source."""
    q = _heads(w["q"], cfg, x_BTD)
    k, v = _of_source(w, cfg, batch.source, memory_BSD)
    segments = batch.segments, batch.source.segments
    return from_heads(w["out"], _attend(cfg, compute, partial(_across, cfg), q, k, v, *segments))


# --- The block, and stacks of it ---


def _block(
    w: Params,
    cfg: ModelConfig,
    x_BTD: Array,
    rows: Batch | Source,
    seeds_B: Array | None,
    compute: Compute,
    self_attention: Callable[[Params, Array], Array],
    cross_attention: Callable[[Params, Array], Array] | None,
) -> tuple[Array, dict[str, AuxLoss]]:
    """Self-attention, cross-attention if there is a source, then an MLP or experts."""
    aux = {}

    def feed_forward(w: Params, x_BTD: Array) -> Array:
        mlp = partial(_mlp, w, cfg.activation)
        if cfg.experts:
            y_BTD, balance_B = experts.apply(w, cfg, mlp, x_BTD, rows.segments > 0, compute)
            aux["load_balance_loss"] = AuxLoss(cfg.load_balance_weight, balance_B)
            return y_BTD
        if x_BTD.shape[1] > cfg.mlp_chunk:
            return long_rows.in_chunks(mlp, cfg.mlp_chunk, x_BTD)
        return mlp(x_BTD)

    def add(x: Array, name: str, label: int, branch: Callable[..., Array]) -> Array:
        gains, pre = w[name]["norm"], cfg.norm_place == "pre"
        with jax.named_scope(name):
            y_BTD = branch(w[name], (_norm(gains, cfg, x) if pre else x).reshape(x_BTD.shape))
            y_BTD = tensor_parallel.summed(y_BTD) if compute.tensor > 1 else y_BTD
            x += tuning.flat(dropout(y_BTD, cfg.dropout, fold(seeds_B, label), compute.places_T))
            return x if pre else _norm(gains, cfg, x)

    x = add(tuning.flat(x_BTD), "self_attention", 0, self_attention)
    if cross_attention:
        x = add(x, "cross_attention", 1, cross_attention)
    return add(x, "mlp", 2, feed_forward).reshape(x_BTD.shape), aux


# What the backward pass may store of a layer; the rest it computes again. None keeps
# gathered weights or their copies, or under FSDP a device would end up holding every layer.
_COPIES = "all_gather", "gather", "convert_element_type", "reshape"
_STORED: dict[str, Callable[..., bool]] = {
    "none": lambda op, *_, **__: op.name not in _COPIES,
    "light": attention.stored_with("product"),
    "long": attention.stored_with(),
    "full": jax.checkpoint_policies.nothing_saveable,
}


def _scan_layers(
    cfg: ModelConfig,
    name: str,
    layer: Callable[..., tuple[Array, Any]],
    layers: Params,
    x: Array,
    memory: Array | None,
    sharded: bool = False,
) -> tuple[Array, Any]:
    """`x` through each `layer(weights, number, x, memory)`, and their extra losses, stacked."""

    def step(x: Array, numbered: tuple[Params, Array]) -> tuple[Array, Any]:
        return layer(*numbered, x, memory)

    stored: str = "light" if cfg.remat == "auto" else cfg.remat  # A train step has chosen by now.
    if x.shape[1] > cfg.mlp_chunk and stored != "full":
        stored = "long"  # To store a long row's products would put its MLP's chunks together again.
    if stored != "none" or sharded or not cfg.unroll:  # Else the compiler chooses what to store.
        step = jax.checkpoint(step, policy=_STORED[stored], prevent_cse=cfg.unroll)
    numbers = jnp.arange(len(jax.tree.leaves(layers)[0]))
    with jax.named_scope(name):
        return lax.scan(step, x, (layers, numbers), unroll=cfg.unroll)


def _embed(
    params: Params, cfg: ModelConfig, name: str, rows: Any, seeds_B: Array | None, compute: Compute
) -> Array:
    """The input of the first layer of the stack `name`."""
    if cfg.vision_codes:
        x_BTD = vision_codes.embed(params, cfg, rows.tokens).astype(compute.dtype)
    else:
        x_BTD = params["embed"][rows.tokens].astype(compute.dtype)
    if name == "encoder" and rows.pixels is not None:
        from plaintrain.nn import image_encoder

        image_BND = image_encoder.encode(params, cfg, rows.pixels, fold(seeds_B, 2**16), compute)
        x_BTD = x_BTD.at[:, : image_BND.shape[1]].set(image_BND)
    if cfg.positions == "learned":
        table_PD = params[name]["positions"]
        x_BTD += table_PD[rows.positions + _position_offset(cfg)].astype(compute.dtype)
    if cfg.norm_place == "post":
        x_BTD = _norm(params[name]["embed_norm"], cfg, x_BTD)
    return dropout(x_BTD, cfg.dropout, fold(seeds_B, 0), compute.places_T)


def _final_norm(w: Params, cfg: ModelConfig, x_BTD: Array) -> Array:
    return _norm(w["final_norm"], cfg, x_BTD) if cfg.norm_place == "pre" else x_BTD


def _stack(
    params: Params,
    cfg: ModelConfig,
    name: str,
    rows: Batch | Source,
    seeds_B: Array | None,
    compute: Compute,
    memory_BSD: Array | None = None,
    *,
    causal: bool,
) -> tuple[Array, dict[str, AuxLoss]]:
    """The last vectors of the "encoder" or the "decoder", and each layer's extra losses."""

    def layer(w: Params, number: Array, x_BTD: Array, memory_BSD: Any) -> tuple[Array, Any]:
        w = _for_use(param_table(cfg)[name]["layers"], w, compute, layer=True)
        w = lora.for_use(cfg, w) if cfg.lora_rank else w
        own, cross = partial(_self_attention, cfg, compute, rows, causal=causal), None
        if memory_BSD is not None:
            cross = partial(_cross_attention, cfg, compute, rows, memory_BSD)
        return _block(w, cfg, x_BTD, rows, fold(seeds_B, number + 1), compute, own, cross)

    x_BTD = _embed(params, cfg, name, rows, seeds_B, compute)
    x_BTD, aux = compute.scan(cfg, name, layer, params[name]["layers"], x_BTD, memory_BSD)
    return _final_norm(params[name], cfg, x_BTD), aux


def _forward(
    params: Params, cfg: ModelConfig, batch: Batch, seeds_B: Array | None, compute: Compute
) -> tuple[Array, dict[str, AuxLoss]]:
    """The decoder's last vectors, (B, T, D), and the extra losses by name."""
    memory_BSD, source_aux = None, dict[str, AuxLoss]()
    if batch.source is not None:
        memory_BSD, source_aux = _stack(
            params, cfg, "encoder", batch.source, fold(seeds_B, 0), compute, causal=False
        )
    x_BTD, target_aux = _stack(
        params, cfg, "decoder", batch, fold(seeds_B, 1), compute, memory_BSD, causal=True
    )

    aux = {}
    for name, extra in (source_aux | target_aux).items():
        layers = [part[name].rows for part in (source_aux, target_aux) if name in part]
        aux[name] = AuxLoss(extra.weight, jnp.concatenate(layers).mean(0))
    return x_BTD, aux


# --- The loss ---


def _head(params: Params, prefix: str = "") -> Array:
    """The table that logits come from: the head, or the embedding that is tied to it."""
    return params[f"{prefix}head" if f"{prefix}head" in params else f"{prefix}embed"]


def _project(cfg: ModelConfig, head_VD: Array, x: Array) -> Array:
    """The float32 logits of the vectors `x`."""
    inner = narrow_head.inner if x.itemsize == 2 else jnp.inner
    return inner(x, head_VD)


def token_loss(cfg: ModelConfig, logits_V: Array, target: Array) -> Array:
    """The loss of one token: its cross-entropy. The gradient follows what is written here."""
    target_logit = jnp.where(jnp.arange(len(logits_V)) == target, logits_V, 0).sum()
    return jax.nn.logsumexp(logits_V) - target_logit


def _is_right(logits_V: Array, target: Array) -> Array:
    """Whether the target is the best guess. Equal logits, as 16 bits give, share the point."""
    target_logit = jnp.where(jnp.arange(len(logits_V)) == target, logits_V, 0).sum()
    best = logits_V.max(initial=-jnp.inf)  # Both are spelled as above, and so computed once.
    return (target_logit == best) / (logits_V == best).sum(dtype=jnp.float32)


def _chunk_sums(
    cfg: ModelConfig, head_VD: Array, x_CD: Array, targets_C1: Array, weights_C1: Array
) -> tuple[Array, Array]:
    """The weighted sums of a chunk's losses and of its right guesses."""
    logits_CV = _project(cfg, head_VD, x_CD)
    losses_C = jax.vmap(partial(token_loss, cfg))(logits_CV, targets_C1[:, 0])
    right_C = jax.vmap(_is_right)(logits_CV, targets_C1[:, 0])
    return (weights_C1[:, 0] * losses_C).sum(), (weights_C1[:, 0] * right_C).sum()


def _summed_loss(
    cfg: ModelConfig, head_VD: Array, x_BTD: Array, targets_BT: Array, weights_BT: Array
) -> tuple[Array, Array]:
    """`_chunk_sums` over all tokens, whose logits never exist at once.

    Left to itself, autodiff would keep the logits of every chunk, or compute them twice. But
    nothing follows the loss, so a chunk's gradient can be taken while its logits exist.
    """
    count = math.ceil(targets_BT.size / (cfg.loss_chunk or 1024))
    C = math.ceil(targets_BT.size / count)

    def chunked(x: Array) -> Array:
        x = x.reshape(targets_BT.size, -1)
        return jnp.pad(x, [(0, count * C - len(x)), (0, 0)]).reshape(count, C, -1)

    @jax.custom_vjp
    def sums(head_VD: Array, *chunks: Array) -> tuple[Array, Array]:
        each = lax.map(lambda chunk: _chunk_sums(cfg, head_VD, *chunk), chunks)
        return jax.tree.map(jnp.sum, each)

    def forward(head_VD: Array, *chunks: Array) -> tuple[Any, Any]:
        def add_chunk(d_head_VD: Array, chunk: tuple[Array, ...]) -> tuple[Array, Any]:
            gradient = jax.value_and_grad(_chunk_sums, (1, 2), has_aux=True)
            own, (more_VD, d_x_CD) = gradient(cfg, head_VD, *chunk)
            return d_head_VD + more_VD, (own, d_x_CD)

        d_head_VD, (each, d_x) = lax.scan(add_chunk, jnp.zeros_like(head_VD), chunks)
        return jax.tree.map(jnp.sum, each), (d_head_VD, d_x)

    def backward(grads: tuple[Array, Array], cotangents: tuple[Array, Array]) -> tuple:
        return *((cotangents[0] * grad).astype(grad.dtype) for grad in grads), None, None

    sums.defvjp(forward, backward)
    return sums(head_VD.astype(jnp.float32), *map(chunked, (x_BTD, targets_BT, weights_BT)))


def count_targets(cfg: ModelConfig, batch: Batch) -> dict[str, Array]:
    """As "tokens" all targets of `batch`, and in a model with vision codes each modality's."""
    each = vision_codes.count(cfg, batch.targets, batch.weights) if cfg.vision_codes else {}
    return {"tokens": batch.weights.sum()} | each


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
    counts, compute = counts or count_targets(cfg, batch), how
    if compute.seq > 1:
        batch = long_rows.own_part(batch, compute.seq)
        compute = compute._replace(places_T=long_rows.places(batch.tokens.shape[1], compute.seq))
    seeds_B = None if dropout_keys is None else jax.vmap(jax.random.bits)(dropout_keys)
    params = _for_use(param_table(cfg), params, compute, layer=False)
    x_BTD, aux = _forward(params, cfg, batch, seeds_B, compute)
    if compute.tensor > 1:
        x_BTD, batch = tensor_parallel.own_tokens((x_BTD, batch), compute.tensor)

    def loss_of(targets_BT: Array, weights_BT: Array, prefix: str = "") -> dict[str, Array]:
        with jax.named_scope("loss"):
            loss, right = _summed_loss(cfg, _head(params, prefix), x_BTD, targets_BT, weights_BT)
        return {"loss": loss, "accuracy": right}

    if cfg.vision_codes:
        sums = vision_codes.loss_sums(cfg, loss_of, batch.targets, batch.weights, counts)
    else:
        sums = loss_of(batch.targets, batch.weights)
    total = sums["loss"]
    for name, extra in aux.items():  # A row's value counts once for each of its targets.
        sums[name] = (extra.rows * batch.weights.sum(-1)).sum()
        total += extra.weight * sums[name]
    return total, sums


def _means(sums: dict[str, Any], counts: dict[str, Any]) -> dict[str, Array]:
    """The sums of `objective` over the `counts` of their targets, and those counts."""
    if "vision_tokens" in counts:
        return vision_codes.means(sums, counts)
    return {name: sums[name] / jnp.maximum(counts["tokens"], 1) for name in sums} | counts


# --- For inspection ---


def logits(
    params: Params, cfg: ModelConfig, batch: Batch, *, dtype: DTypeLike = "float32"
) -> Array:
    """All logits, (B, T, V), without dropout. Those of vision codes follow the text's."""
    # Attention in tiles has no forward-mode derivative, so here only long rows get it.
    cfg = replace(cfg, attention_block=max(cfg.attention_block, 4096))
    x_BTD, _ = _forward(params, cfg, batch, None, Compute(dtype))
    heads = [_head(params), _head(params, "vision_")] if cfg.vision_codes else [_head(params)]
    return jnp.concatenate([_project(cfg, head_VD, x_BTD) for head_VD in heads], -1)
