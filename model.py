"""A transformer as a pure function of a nested dict: its parameters, forward pass and loss.

BART's encoder and decoder, GPT-2, LLaMA, Mistral, Qwen and Mixtral are all stacks of one block.
Florence-2 is a BART whose source starts with the tokens of an image. The Large World Model is a
LLaMA with a second embedding and output head, for vision codes.

Training, evaluation and generation all run this code, so an edit here reaches all three. Optional
features, such as LoRA or tensor parallelism, each attach at a visible `if`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

import attention
from attention import on_tpu
from loss import cross_entropy, head_matmul, is_right, sum_over_chunks
from plaintrain import trees
from plaintrain.nn import (
    experts,
    image_encoder,
    lora,
    parallel,
    ring_attention,
    rope,
    vision_codes,
)
from plaintrain.settings import ModelConfig
from plaintrain.trees import Params, ParamSpec

# The letters after an array's name are its axes:
#   B batch        T target length   S source length   D hidden size   F MLP width   V vocabulary
#   H query heads  G key/value heads K head dimension  P positions     L layers      C chunk size


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Source:
    """The encoder's input. Each array is (B, S) and has the same meaning as in `Batch`."""

    tokens: Any
    positions: Any
    segments: Any
    pixels: Any = None  # (B, height, width, 3), uint8. The image's tokens start the sequence.
    stack: ClassVar[str] = "encoder"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Batch:
    """Sequences of packed documents. Each array is (B, T), in numpy or on the devices."""

    tokens: Any  # the decoder's input
    targets: Any  # the token that it should predict at each position
    weights: Any  # the loss mask: 1, or 0 on padding and on a prompt
    positions: Any  # the position within the document
    segments: Any  # which document of the sequence, counted from 1; 0 is padding
    source: Source | None = None
    fields: Any = None  # for a custom loss: a dict of arrays, each with the batch axis first
    stack: ClassVar[str] = "decoder"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AuxLoss:
    """An auxiliary loss. Training adds `weight` times its mean, and logs the mean under its name.

    If `weight` is None, the value is only logged, separately for each layer.
    """

    weight: float | None = field(metadata={"static": True})
    value: Array  # one for each sequence, (B,), or a scalar


class Compute(NamedTuple):
    """How a forward pass is carried out. None of this changes the result, beyond rounding."""

    dtype: DTypeLike = "float32"  # of the activations
    kernel: attention.KernelName = "xla"
    # If any of these is above 1, the pass runs inside a shard_map.
    fsdp: int = 1  # devices that split every weight
    tensor: int = 1  # devices that split every sublayer
    seq: int = 1  # devices that split every sequence
    # --gradient-release's loop over layers, whose backward pass also runs the optimizer.
    scan_with_updates: Callable | None = None


class Cache(NamedTuple):
    """One layer's KV cache."""

    keys_BGSK: Array
    values_BGSK: Array
    segments_BS: Array
    start: Any  # the index of the first new token
    source: tuple[Array, Array] | None = None  # cross-attention's keys and values

    def extended(self, k_BTGK: Array, v_BTGK: Array) -> "Cache":
        """Return the cache with the keys and values of the new tokens written into it."""
        write = partial(lax.dynamic_update_slice_in_dim, start_index=self.start, axis=2)
        return self._replace(
            keys_BGSK=write(self.keys_BGSK, k_BTGK.swapaxes(1, 2)),
            values_BGSK=write(self.values_BGSK, v_BTGK.swapaxes(1, 2)),
        )


# --- Parameters ---


def _position_offset(cfg: ModelConfig) -> int:
    """BART's published weights leave the first two rows of a position table unused."""
    return 2 if cfg.encoder_layers else 0


def param_table(cfg: ModelConfig) -> Params:
    """Declare every parameter. Initialization, sharding and weight decay all follow this table."""
    sizes = {
        "D": cfg.width,
        "F": cfg.mlp_width,
        "V": cfg.vocab_size,
        "K": cfg.head_size,
        "H": cfg.heads * cfg.head_size,  # In a weight, H and G include the head dimension.
        "G": (cfg.kv_heads or cfg.heads) * cfg.head_size,
        "P": cfg.max_positions + _position_offset(cfg),
    }
    # With pre-norm, the sublayers' outputs pile up in the residual stream, so each starts smaller.
    out_gain = (2 * cfg.decoder_layers) ** -0.5 if cfg.norm_place == "pre" else 1.0

    def param(axes: str, role: Any, gain: float = 1.0) -> ParamSpec:
        return ParamSpec(tuple(sizes[axis] for axis in axes), role, axes, gain)

    def dense(axes: str, gain: float = 1.0, biased: bool = False) -> Params:
        bias = {"bias": param(axes[1], "bias")} if cfg.biases or biased else {}
        return {"weight": param(axes, "matrix", gain), **bias}

    gains = {"scale": param("D", "scale")}  # a norm's parameters
    if cfg.biases and cfg.norm == "layer":
        gains["bias"] = param("D", "bias")

    q, k, v = (dense(axes, biased=cfg.qkv_biases) for axes in ("DH", "DG", "DG"))
    if cfg.qk_norm:
        q["scale"] = k["scale"] = param("K", "scale")
    heads = {"q": q, "k": k, "v": v, "out": dense("HD", out_gain), "norm": gains}

    feed_forward = {"up": dense("DF"), "down": dense("FD", out_gain)}
    if cfg.activation == "swiglu":
        feed_forward["gate"] = dense("DF")
    if cfg.experts:
        feed_forward = experts.param_table(cfg, feed_forward)

    block = {"self_attention": heads, "mlp": feed_forward | {"norm": gains}}
    # What a stack has before and after its layers.
    ends: Params = {"embed_norm" if cfg.norm_place == "post" else "final_norm": gains}
    if cfg.positions == "learned":
        ends["positions"] = param("PD", "embedding")

    table: Params = {"embed": param("VD", "embedding")}
    if not cfg.tie_embeddings:
        table["head"] = param("VD", "embedding")
    if cfg.vision_codes:
        table |= vision_codes.code_tables(cfg, table)
    if cfg.image_size:
        table |= image_encoder.encoder_table(cfg)
    if cfg.encoder_layers:
        table["encoder"] = ends | {"layers": trees.stacked(block, cfg.encoder_layers)}
        block = block | {"cross_attention": heads}
    table["decoder"] = ends | {"layers": trees.stacked(block, cfg.decoder_layers)}

    if cfg.mup_width:
        table = trees.with_mup(table, cfg.mup_width, cfg.head_size)
    if cfg.lora_rank:
        table = lora.param_table(cfg, table)
    return table


def init_params(cfg: ModelConfig, key: Array) -> Params:
    """Return freshly initialized parameters."""
    if cfg.lora_rank:
        return lora.init(param_table(cfg), init_params(lora.base(cfg), key), key)

    def init(spec: ParamSpec, key: Array) -> Array:
        if spec.role == "scale":
            return jnp.full(spec.shape, spec.gain, jnp.float32)
        if spec.role == "bias":
            return jnp.zeros(spec.shape)
        return cfg.init_std * spec.gain * jax.random.normal(key, spec.shape)

    specs, structure = jax.tree.flatten(param_table(cfg))
    return jax.tree.unflatten(structure, map(init, specs, jax.random.split(key, len(specs))))


# --- Linear layers, norms, the MLP and dropout ---
#
# The branches for TPUs and GPUs in these functions affect only speed and memory.


def linear(w: Params, x: Array, outputs: tuple[int, ...] = (-1,), summed: int = 1) -> Array:
    """Return x @ weight + bias, with the output features reshaped to `outputs`.

    The matmul contracts the last `summed` axes of `x`: two for (B, T, H, K) -> (B, T, D).
    """
    weight = w["weight"].reshape(*x.shape[-summed:], *outputs)
    shape = *x.shape[:-summed], *weight.shape[summed:]
    if not on_tpu():  # A GPU fuses best around 2-D matmuls, and a TPU when it sees every axis.
        weight = w["weight"]
        x = x.reshape(-1, len(weight))
        summed = 1
    y = jnp.tensordot(x, weight.astype(x.dtype), summed)
    if "lora_a" in w:
        y += lora.adapter_output(w, x).reshape(y.shape)
    if "bias" in w:
        y += w["bias"].astype(y.dtype).reshape(weight.shape[summed:])
    return checkpoint_name(y, "matmul").reshape(shape)


def recomputed(function: Callable[..., Array], x: Array, *rest: Any) -> Array:
    """Call `function`, but stop a GPU from storing its float32 intermediates for the gradient."""
    if on_tpu() or x.dtype == jnp.float32:
        return function(x, *rest)
    return jax.checkpoint(function)(x, *rest)


def normalize(w: Params, x: Array, eps: float, *, centered: bool) -> Array:
    """Apply LayerNorm over the last axis in float32, or RMSNorm if not `centered`."""
    y = x.astype(jnp.float32)
    mean = y.mean(-1, keepdims=True) if centered else 0
    if x.dtype == jnp.float32:
        variance = jnp.square(y - mean).mean(-1, keepdims=True)
    else:  # The one-pass formula is less exact, but accurate enough for 16-bit inputs.
        variance = jnp.maximum(jnp.square(y).mean(-1, keepdims=True) - mean**2, 0)
    y = (y - mean) * lax.rsqrt(variance + eps)
    return (y * w["scale"] + w.get("bias", 0)).astype(x.dtype)


def norm(w: Params, cfg: ModelConfig, x_BTD: Array) -> Array:
    """Apply LayerNorm or RMSNorm to the residual stream."""
    if cfg.norm == "rms":
        return recomputed(lambda x: normalize(w, x, cfg.norm_eps, centered=False), x_BTD)
    return normalize(w, x_BTD, cfg.norm_eps, centered=True)


def activate(cfg: ModelConfig, up: Array, gate: Array | None) -> Array:
    """Apply the MLP's activation function in float32."""
    h = up.astype(jnp.float32)
    match cfg.activation:
        case "gelu":
            h *= 0.5 + 0.5 * lax.erf(h / math.sqrt(2))
        case "gelu_tanh":
            h = jax.nn.gelu(h, approximate=True)
        case "swiglu":
            h *= jax.nn.silu(jnp.float32(gate))
        case other:
            raise NotImplementedError(f"model.activate has no case for {other!r}")
    return h.astype(up.dtype)


# The identity function, but the compiler cannot fuse anything across its gradient.
_gradient_barrier = jax.custom_jvp(lambda x: x)
_gradient_barrier.defjvps(lambda tangent, *_: lax.optimization_barrier(tangent))


def mlp(w: Params, cfg: ModelConfig, x: Array, linear: Callable = linear) -> Array:
    """Project up, apply the activation, and project down. Experts pass their own `linear`."""
    # Keep XLA from fusing the preceding norm's gradient into a matmul, which by the TPU compiler's
    # estimate would take twice as long.
    if on_tpu():
        x = _gradient_barrier(x)
    up = linear(w["up"], x)
    gate = linear(w["gate"], x) if "gate" in w else None
    return linear(w["down"], recomputed(partial(activate, cfg), up, gate))


def fold(seeds: Array | None, label: Any) -> Any:
    """Derive a new seed from each seed and `label`. Return None if dropout is off.

    This is MurmurHash3, because jax.random's bits took 40% of a tiny model's step on a CPU.
    """
    if seeds is None:
        return None
    bits = seeds + jnp.uint32(0x9E3779B9) * jnp.asarray(label + 1, jnp.uint32)
    bits = (bits ^ bits >> 16) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * jnp.uint32(0xC2B2AE35)
    return bits ^ bits >> 16


def dropout(x_BTD: Array, rate: float, seeds_B: Array | None, compute: Compute) -> Array:
    """Apply dropout. Each sequence has its own seed, so the mask is the same on any mesh."""
    if seeds_B is None or rate == 0:
        return x_BTD
    _, T, D = x_BTD.shape
    indexes_T = ring_attention.indexes(T, compute.seq) if compute.seq > 1 else jnp.arange(T)
    bits_BTD = fold(seeds_B[:, None, None], indexes_T[:, None] * D + jnp.arange(D))
    return jnp.where(bits_BTD >= jnp.uint32(rate * 2**32), x_BTD / (1 - rate), 0)


# --- Attention ---
#
# Edit `visible` to change the mask, and `score` to add a bias such as ALiBi. Keep both elementwise,
# because tiled and fused attention use them too.
# `distance` is the query's index minus the key's. In cross-attention it is always 0.


def visible(cfg: ModelConfig, same_document: Any, distance: Any, *, causal: bool) -> Any:
    """Return whether a query may attend to a key."""
    if cfg.window:
        same_document = same_document & (abs(distance) < cfg.window)
    return same_document & (distance >= 0) if causal else same_document


def score(cfg: ModelConfig, product: Any, head: Any, distance: Any) -> Any:
    """Turn the scaled dot product of a query and a key into the softmax's input."""
    return product


def dense_attention(
    cfg: ModelConfig,
    q_BTHK: Array,
    k_BSGK: Array,
    v_BSGK: Array,
    visible_BTS: Array,
    heads_H: Array,
    distance_TS: Array,
) -> Array:
    """Compute softmax attention. With grouped queries, adjacent heads share keys and values."""
    _, _, H, K = q_BTHK.shape
    G = k_BSGK.shape[2]
    q_BHTK = q_BTHK.swapaxes(1, 2) * K**-0.5
    k_BHSK = k_BSGK.swapaxes(1, 2).repeat(H // G, axis=1)
    v_BHSK = v_BSGK.swapaxes(1, 2).repeat(H // G, axis=1)
    scores_BHTS = jnp.einsum("bhtk,bhsk->bhts", q_BHTK, k_BHSK, preferred_element_type=jnp.float32)
    scores_BHTS = score(cfg, scores_BHTS, heads_H[:, None, None], distance_TS)
    scores_BHTS += jnp.where(visible_BTS, 0, -1e30)[:, None]  # -inf gives NaN if no key is visible.
    probs_BHTS = jax.nn.softmax(scores_BHTS).astype(v_BHSK.dtype)
    return (probs_BHTS @ v_BHSK).swapaxes(1, 2)


def attend(
    cfg: ModelConfig, compute: Compute, kind: attention.Kind, *arrays: Array, start: Any = 0
) -> Array:
    """Attend with a fused kernel, in tiles or densely. `start` is the first query's index."""
    q_BTHK, k_BSGK, v_BSGK, q_segments_BT, k_segments_BS = arrays
    _, T, H, _ = q_BTHK.shape
    S = k_BSGK.shape[1]
    heads_H = jnp.arange(H)  # each head's number in the whole model
    if compute.tensor > 1:
        heads_H += H * lax.axis_index("tensor")

    if compute.kernel != "xla" or compute.seq > 1 or max(T, S) > cfg.attention_block:
        definition = attention.Definition(cfg, kind, visible, score)
        if faster := attention.faster_form(definition, compute.kernel, compute.seq, max(T, S)):
            return faster(*arrays, heads_H)

    distance_TS = start + jnp.arange(T)[:, None] - jnp.arange(S)
    if kind == "cross":
        distance_TS = jnp.zeros_like(distance_TS)
    same_document_BTS = q_segments_BT[:, :, None] == k_segments_BS[:, None, :]
    visible_BTS = visible(cfg, same_document_BTS, distance_TS, causal=kind == "causal")
    return dense_attention(cfg, q_BTHK, k_BSGK, v_BSGK, visible_BTS, heads_H, distance_TS)


def rotate(cfg: ModelConfig, x_BTHK: Array, positions_BT: Array) -> Array:
    """Apply RoPE in float32. Feature i pairs with feature i + K/2, as in Hugging Face models."""
    frequencies = cfg.rope_base ** -(np.arange(0, cfg.head_size, 2) / cfg.head_size)
    gain = 1.0
    if cfg.rope_scaling != "none":
        frequencies, gain = rope.scaled_rope(cfg, frequencies)
    angles = jnp.float32(positions_BT[:, :, None, None]) * frequencies.astype(np.float32)
    cos = gain * jnp.cos(angles)
    sin = gain * jnp.sin(angles)
    a, b = jnp.split(x_BTHK.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x_BTHK.dtype)


def heads(w: Params, cfg: ModelConfig, x_BTD: Array, positions_BT: Array | None = None) -> Array:
    """Project to queries, keys or values, (B, T, H, K). RoPE applies if there are positions."""
    y_BTHK = linear(w, x_BTD, (-1, cfg.head_size))
    if "scale" in w:
        y_BTHK = normalize({"scale": w["scale"]}, y_BTHK, cfg.norm_eps, centered=False)
    if cfg.positions == "rope" and positions_BT is not None:
        y_BTHK = rotate(cfg, y_BTHK, positions_BT)
    return y_BTHK


@jax.named_scope("self_attention")
def self_attention(
    w: Params, cfg: ModelConfig, x_BTD: Array, batch: Any, compute: Compute, cache: Cache | None
) -> tuple[Array, Cache | None]:
    """Attend within each document: causally in the decoder, and bidirectionally in the encoder."""
    q = heads(w["q"], cfg, x_BTD, batch.positions)
    k = heads(w["k"], cfg, x_BTD, batch.positions)
    v = heads(w["v"], cfg, x_BTD)
    k_segments = batch.segments
    start = 0
    if cache:
        cache = cache.extended(k, v)
    if cache and x_BTD.shape[1] == 1:  # Decoding reads the cache. Prefill uses the k and v above.
        k = cache.keys_BGSK.swapaxes(1, 2)
        v = cache.values_BGSK.swapaxes(1, 2)
        k_segments = cache.segments_BS
        start = cache.start
    kind: attention.Kind = "causal" if batch.stack == "decoder" else "bidirectional"
    y_BTHK = attend(cfg, compute, kind, q, k, v, batch.segments, k_segments, start=start)
    return linear(w["out"], y_BTHK, summed=2), cache


@jax.named_scope("cross_attention")
def cross_attention(
    w: Params,
    cfg: ModelConfig,
    x_BTD: Array,
    batch: Any,
    memory_BSD: Any,
    compute: Compute,
    cache: Cache | None,
) -> tuple[Array, Cache | None]:
    """Attend from each document's targets to the encoder's output for its source, the `memory`."""
    source = batch.source
    B = len(source.tokens)  # In beam search, several sequences share a source.
    q = heads(w["q"], cfg, x_BTD.reshape(B, -1, cfg.width))
    if cache and cache.source:
        k, v = (x.swapaxes(1, 2) for x in cache.source)
    else:
        keyed_BSD = memory_BSD
        if cfg.shifted_keys:
            # Key i comes from source token i - 1, and value i from token i. A query that matches
            # the latest token then retrieves the token after it, which makes copying easy.
            previous_BSD = jnp.roll(memory_BSD, 1, axis=1)
            keyed_BSD = jnp.where(source.positions[..., None] > 0, previous_BSD, memory_BSD)
        k = heads(w["k"], cfg, keyed_BSD)
        v = heads(w["v"], cfg, memory_BSD)
        if cache:
            cache = cache._replace(source=(k.swapaxes(1, 2), v.swapaxes(1, 2)))
    y_BTHK = attend(cfg, compute, "cross", q, k, v, batch.segments.reshape(B, -1), source.segments)
    return linear(w["out"], y_BTHK, summed=2).reshape(x_BTD.shape), cache


# --- The block ---


def pre_norm(w: Params, cfg: ModelConfig, x_BTD: Array) -> Array:
    """Return a sublayer's input: the residual stream, normalized if the model is pre-norm."""
    return norm(w["norm"], cfg, x_BTD) if cfg.norm_place == "pre" else x_BTD


def residual_add(
    w: Params, cfg: ModelConfig, x_BTD: Array, y_BTD: Array, seeds_B: Array | None, compute: Compute
) -> Array:
    """Add a sublayer's output `y` to the residual stream. A post-norm model normalizes the sum."""
    if compute.tensor > 1:
        y_BTD = parallel.all_reduce(y_BTD)
    x_BTD += dropout(y_BTD, cfg.dropout, seeds_B, compute)
    return norm(w["norm"], cfg, x_BTD) if cfg.norm_place == "post" else x_BTD


def block(
    w: Params,
    cfg: ModelConfig,
    x_BTD: Array,
    batch: Batch | Source,
    memory_BSD: Array | None,
    seeds_B: Array | None,
    compute: Compute,
    cache: Cache | None = None,
) -> tuple[Array, dict[str, AuxLoss], Cache | None]:
    """Apply self-attention, cross-attention if there is a source, and then an MLP or experts."""
    aux = {}

    h_BTD = pre_norm(w["self_attention"], cfg, x_BTD)
    y_BTD, cache = self_attention(w["self_attention"], cfg, h_BTD, batch, compute, cache)
    x_BTD = residual_add(w["self_attention"], cfg, x_BTD, y_BTD, fold(seeds_B, 0), compute)

    if cross := w.get("cross_attention"):
        h_BTD = pre_norm(cross, cfg, x_BTD)
        y_BTD, cache = cross_attention(cross, cfg, h_BTD, batch, memory_BSD, compute, cache)
        x_BTD = residual_add(cross, cfg, x_BTD, y_BTD, fold(seeds_B, 1), compute)

    h_BTD = pre_norm(w["mlp"], cfg, x_BTD)
    with jax.named_scope("mlp"):
        if cfg.experts:
            y_BTD, balance_B = experts.apply(w["mlp"], cfg, mlp, h_BTD, batch.segments, compute.seq)
            aux["load_balance_loss"] = AuxLoss(cfg.load_balance_weight, balance_B)
        elif h_BTD.shape[1] > cfg.mlp_chunk:
            y_BTD = ring_attention.in_chunks(partial(mlp, w["mlp"], cfg), cfg.mlp_chunk, h_BTD)
        else:
            y_BTD = mlp(w["mlp"], cfg, h_BTD)
    x_BTD = residual_add(w["mlp"], cfg, x_BTD, y_BTD, fold(seeds_B, 2), compute)
    return x_BTD, aux, cache


# --- The loop over layers ---


def _remat_policy(cfg: ModelConfig, length: int) -> Callable[..., bool]:
    """Return which of a layer's values the backward pass stores. It recomputes all the others.

    "full" recomputes everything from the layer's input. "light" stores the outputs of matmuls and
    of fused or tiled attention, which are tagged "matmul" and "attended". "none" recomputes only
    gathers, casts and reshapes.
    """
    if cfg.remat == "full":
        return jax.checkpoint_policies.nothing_saveable
    is_long = length > cfg.mlp_chunk  # Storing its matmuls would undo the chunking of its MLP.
    if cfg.remat == "none" and not is_long:
        # Never store gathered weights or their copies, or FSDP would end up holding every layer.
        copies = "all_gather", "gather", "convert_element_type", "reshape"
        return lambda op, *_, **__: op.name not in copies
    names = ["attended"] if is_long else ["attended", "matmul"]
    is_named = jax.checkpoint_policies.save_only_these_names(*names)

    def policy(op: Any, *args: Any, **kwargs: Any) -> bool:
        # cuDNN's backward pass also needs the softmax's sums, which we have no way to name.
        return op.name.startswith("dot_product_attention_fwd") or is_named(op, *args, **kwargs)

    return policy


def scan_layers(
    cfg: ModelConfig, compute: Compute, name: str, layer: Callable, carry: Any, layers: Any
) -> tuple[Any, Any]:
    """Pass `carry` through `layer(carry, weights, number)` for every layer of the stack `name`.

    The layers' weights are stacked on their first axis, so that a scan compiles only one layer.
    `carry` is the residual stream, or a tuple that starts with it.
    """
    if compute.scan_with_updates:
        return compute.scan_with_updates(name, layer, carry)
    if isinstance(layers, list):  # Generation unstacks the weights once, not for every token.
        for number, w in enumerate(layers):
            carry, _ = layer(carry, w, number)
        return carry, {}

    def step(carry: Any, inputs: tuple[Params, Array]) -> tuple[Any, Any]:
        return layer(carry, *inputs)

    length = jax.tree.leaves(carry)[0].shape[1]
    stores_all = cfg.remat == "none" and length <= cfg.mlp_chunk
    # With no remat, unrolled layers and no FSDP, we let XLA choose which activations to keep.
    skips_checkpoint = stores_all and cfg.unroll and compute.fsdp == 1
    if not skips_checkpoint:
        step = jax.checkpoint(step, policy=_remat_policy(cfg, length), prevent_cse=cfg.unroll)
    numbers_L = jnp.arange(len(jax.tree.leaves(layers)[0]))
    with jax.named_scope(name):
        return lax.scan(step, carry, (layers, numbers_L), unroll=cfg.unroll)


def embed(
    params: Params, cfg: ModelConfig, batch: Any, seeds_B: Array | None, compute: Compute
) -> Array:
    """Return the input of a stack's first layer."""
    if cfg.vision_codes:
        x_BTD = vision_codes.embed_codes(params, cfg, batch.tokens).astype(compute.dtype)
    else:
        x_BTD = params["embed"][batch.tokens].astype(compute.dtype)
    if batch.stack == "encoder" and batch.pixels is not None:
        encoder = image_encoder.ImageEncoder(cfg, compute, fold, scan_layers)
        image_BND = encoder.encode(params, batch.pixels, fold(seeds_B, 2**16))
        x_BTD = x_BTD.at[:, : image_BND.shape[1]].set(image_BND)
    if cfg.positions == "learned":
        table_PD = params[batch.stack]["positions"]
        x_BTD += table_PD[batch.positions + _position_offset(cfg)].astype(compute.dtype)
    if cfg.norm_place == "post":
        x_BTD = norm(params[batch.stack]["embed_norm"], cfg, x_BTD)
    return dropout(x_BTD, cfg.dropout, fold(seeds_B, 0), compute)


def stack(
    params: Params,
    cfg: ModelConfig,
    batch: Batch | Source,
    memory_BSD: Array | None,
    seeds_B: Array | None,
    compute: Compute,
    caches: list[Any] | None = None,
) -> tuple[Array, dict[str, AuxLoss]]:
    """Run the encoder or the decoder. Return its hidden states and each layer's auxiliary losses.

    During generation, this also updates each layer's entry in `caches`.
    """
    name = batch.stack

    def layer(x_BTD: Array, w: Params, number: Any) -> tuple[Array, dict[str, AuxLoss]]:
        if compute.fsdp > 1 or compute.tensor > 1:  # FSDP all-gathers this layer's weights here.
            w = parallel.gather_weights(param_table(cfg)[name]["layers"], w, compute, layer=True)
        if cfg.lora_rank:
            w = lora.for_use(cfg, w)
        seeds = fold(seeds_B, number + 1)
        cache = caches[number] if caches else None
        x_BTD, aux, cache = block(w, cfg, x_BTD, batch, memory_BSD, seeds, compute, cache)
        if caches:
            caches[number] = cache
        return x_BTD, aux

    x_BTD = embed(params, cfg, batch, seeds_B, compute)
    x_BTD, aux = scan_layers(cfg, compute, name, layer, x_BTD, params[name]["layers"])
    if cfg.norm_place == "pre":
        x_BTD = norm(params[name]["final_norm"], cfg, x_BTD)
    return x_BTD, aux


def forward(
    params: Params,
    cfg: ModelConfig,
    batch: Batch,
    seeds_B: Array | None,
    compute: Compute,
    caches: list[Cache] | None = None,
) -> tuple[Array, dict[str, AuxLoss]]:
    """Return the decoder's final hidden states, (B, T, D), and the auxiliary losses by name."""
    memory_BSD = None
    encoder_aux: dict[str, AuxLoss] = {}
    is_source_cached = caches and caches[0].source
    if batch.source is not None and not is_source_cached:
        memory_BSD, encoder_aux = stack(params, cfg, batch.source, None, fold(seeds_B, 0), compute)
    x_BTD, decoder_aux = stack(params, cfg, batch, memory_BSD, fold(seeds_B, 1), compute, caches)

    aux = {}
    for name, extra in (encoder_aux | decoder_aux).items():
        by_stack = [each[name].value for each in (encoder_aux, decoder_aux) if name in each]
        values_LB = jnp.concatenate(by_stack)
        if values_LB.ndim == 1:  # Each layer gave a scalar.
            values_LB = values_LB[:, None]
        value = values_LB if extra.weight is None else values_LB.mean(0)
        aux[name] = AuxLoss(extra.weight, value)
    return x_BTD, aux


# --- The loss ---


def head(params: Params, prefix: str = "") -> Array:
    """Return the output head, which is the embedding table if the two are tied."""
    return params[f"{prefix}head" if f"{prefix}head" in params else f"{prefix}embed"]


def project(cfg: ModelConfig, head_VD: Array, x: Array) -> Array:
    """Return the float32 logits of the hidden states `x`."""
    return head_matmul(x, head_VD)


def token_loss(cfg: ModelConfig, logits_V: Array, target: Array) -> Array:
    """Return what training minimizes for one token. Its mean is logged as "objective"."""
    return cross_entropy(logits_V, target)


def loss_sums(
    cfg: ModelConfig, head_VD: Array, x_CD: Array, targets_C: Array, weights_C: Array
) -> dict[str, Array]:
    """Sum the objective and the per-token metrics over one chunk of tokens."""
    logits_CV = project(cfg, head_VD, x_CD)
    per_token: dict[str, Callable] = {
        "objective": partial(token_loss, cfg),
        "loss": cross_entropy,
        "accuracy": is_right,
    }
    return {
        name: (weights_C * jax.vmap(function)(logits_CV, targets_C)).sum()
        for name, function in per_token.items()
    }


def count_targets(cfg: ModelConfig, batch: Batch) -> dict[str, Array]:
    """Return the counts that the sums of `objective` are divided by."""
    counts = {"tokens": batch.weights.sum(), "rows": batch.weights.any(-1).sum()}
    if cfg.vision_codes:
        counts |= vision_codes.count_targets(cfg, batch.targets, batch.weights)
    return counts


def objective(
    params: Params,
    cfg: ModelConfig,
    batch: Batch,
    compute: Compute,
    dropout_keys: Array | None = None,
    counts: dict[str, Array] | None = None,
    custom_loss: Any = None,
) -> tuple[Array, dict[str, Array]]:
    """Return what training minimizes, and the metrics to log.

    All are sums over the target tokens, because only the caller knows how many targets the other
    devices hold. `counts` is `count_targets` of the global batch, over all devices and
    micro-batches. There is one dropout key for each sequence.
    """
    counts = counts or count_targets(cfg, batch)
    seeds_B = None if dropout_keys is None else jax.vmap(jax.random.bits)(dropout_keys)
    if compute.fsdp > 1:  # All-gather the weights outside the layers, such as the embedding.
        params = parallel.gather_weights(param_table(cfg), params, compute, layer=False)
    base_params = params
    if cfg.lora_rank:  # A LoRA run may also train a few tokens' rows of the output head.
        params = lora.with_trained_tokens(params)

    whole_batch = batch
    batch = replace(batch, fields=None)
    if compute.seq > 1:
        batch = ring_attention.own_part(batch, compute.seq)
    x_BTD, aux = forward(params, cfg, batch, seeds_B, compute)
    if compute.tensor > 1:
        x_BTD, batch = parallel.own_tokens((x_BTD, batch), compute.tensor)

    # A sequence's auxiliary loss counts once for each of its targets.
    aux_sums = {name: (each.value * batch.weights.sum(-1)).sum(-1) for name, each in aux.items()}
    extra = sum(each.weight * aux_sums[name] for name, each in aux.items() if each.weight)

    chunked_loss = partial(sum_over_chunks, partial(loss_sums, cfg), cfg.loss_chunk or 1024)
    if custom_loss:
        plain_sums = chunked_loss(
            *lax.stop_gradient((head(params), x_BTD)), batch.targets, batch.weights
        )
        del plain_sums["objective"]
        models = custom_loss.predictions(base_params, cfg, whole_batch, compute, x_BTD)
        total, sums = custom_loss.sums(whole_batch, models, compute, counts, extra)
        return total, sums | plain_sums | aux_sums
    if cfg.vision_codes:
        both_heads = head(params), head(params, "vision_")
        sums = vision_codes.loss_sums(cfg, chunked_loss, both_heads, x_BTD, batch, counts)
    else:
        sums = chunked_loss(head(params), x_BTD, batch.targets, batch.weights)
    sums["objective"] += extra
    return sums["objective"], sums | aux_sums


def average_metrics(cfg: ModelConfig, sums: dict[str, Any], counts: dict[str, Any]) -> dict:
    """Divide each sum by the number of target tokens.

    A key such as "reward per rows" is divided by counts["rows"] instead, and becomes "reward".
    """
    means = {"tokens": counts["tokens"]}
    for key, total in sums.items():
        name, _, count = key.partition(" per ")
        means[name] = total / jnp.maximum(counts[count or "tokens"], 1)
    if cfg.vision_codes:
        means = vision_codes.balance_modalities(means, counts)
    return means


def logits(
    params: Params, cfg: ModelConfig, batch: Batch, *, dtype: DTypeLike = "float32"
) -> Array:
    """Return all logits, (B, T, V), without dropout. Those of vision codes follow the text's."""
    # Tiled attention has no forward-mode derivative, so only long sequences get it here.
    cfg = replace(cfg, attention_block=max(cfg.attention_block, 4096))
    if cfg.lora_rank:
        params = lora.with_trained_tokens(params)
    x_BTD, _ = forward(params, cfg, batch, None, Compute(dtype))
    tables = [head(params), head(params, "vision_")] if cfg.vision_codes else [head(params)]
    return jnp.concatenate([project(cfg, head_VD, x_BTD) for head_VD in tables], -1)
