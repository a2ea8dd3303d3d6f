"""A transformer as a pure function of a nested dict: its parameters, forward pass and loss.

BART's encoder and decoder, GPT-2, LLaMA, Mistral, Qwen and Mixtral are all stacks of one block.
Florence-2 is a BART whose source opens with the tokens of a picture. The Large World Model is a
LLaMA with a second embedding and head, for vision codes.

Training, evaluation and generation all run this code. A call of `tuning` only leads a compiler to
better kernels: read it as what its name says, and `flat` as nothing at all.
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
from plaintrain import trees
from plaintrain.nn import experts, long_rows, lora, parallel, tuning, vision
from plaintrain.nn.tuning import fold
from plaintrain.settings import ModelConfig
from plaintrain.trees import Params, ParamSpec

# B batch, T target length, S source length, D model width, H heads, G heads of keys and values,
# K head width, F MLP width, V vocabulary, P positions, L layers, E experts, C tokens in a chunk


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Source:
    """What the encoder reads. Each array is (B, S) and means what it does in `Batch`."""

    tokens: Any
    positions: Any
    segments: Any
    pixels: Any = None  # (B, side, side, 3), uint8. Its tokens take the first places of the row.
    stack: ClassVar[str] = "encoder"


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
    fields: Any = None  # for a program's own loss: a dict of arrays, each with the rows first
    stack: ClassVar[str] = "decoder"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AuxLoss:
    """An extra loss. Training adds `weight` times its mean, and logs the mean under its name.

    With a weight of None it is only logged, for each layer.
    """

    weight: float | None = field(metadata={"static": True})
    rows: Array  # a value for each row, (B,); the layers' values of one name are averaged


class Compute(NamedTuple):
    """How a forward pass is carried out. None of it changes the result, beyond rounding."""

    dtype: DTypeLike = "float32"  # of the activations
    kernel: attention.KernelName = "xla"
    # Above 1, the pass is inside a shard_map, and so many devices each have a part...
    fsdp: int = 1  # of every weight,
    tensor: int = 1  # of every branch,
    seq: int = 1  # or of every row.
    scan: Callable = tuning.scan_layers  # Gradient release has one that also updates the layers.


class Cache(NamedTuple):
    """What one layer keeps while the model generates."""

    keys_BGSK: Array
    values_BGSK: Array
    segments_BS: Array
    start: Any  # the place of the first new token
    source: tuple[Array, Array] | None = None  # cross-attention's keys and values

    def extended(self, k_BTGK: Array, v_BTGK: Array) -> "Cache":
        """With the keys and values of the new tokens."""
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
    """Every parameter, declared once, in the nesting that the parameters have."""
    K = cfg.head_size
    sizes = {"D": cfg.width, "F": cfg.mlp_width, "V": cfg.vocab_size, "K": K}
    sizes |= {"H": cfg.heads * K, "G": (cfg.kv_heads or cfg.heads) * K}  # heads side by side
    sizes["P"] = cfg.max_positions + _position_offset(cfg)
    # Under pre-norm the branches pile up in the residual stream, so each one starts smaller.
    out_gain = (2 * cfg.decoder_layers) ** -0.5 if cfg.norm_place == "pre" else 1.0

    def param(axes: str, role: Any, gain: float = 1.0) -> ParamSpec:
        return ParamSpec(tuple(sizes[axis] for axis in axes), role, axes, gain)

    def dense(axes: str, gain: float = 1.0, biased: bool = False) -> Params:
        bias = {"bias": param(axes[1], "bias")} if cfg.biases or biased else {}
        return {"weight": param(axes, "matrix", gain), **bias}

    gains = {"scale": param("D", "scale")}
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
    ends: Params = {"embed_norm" if cfg.norm_place == "post" else "final_norm": gains}
    if cfg.positions == "learned":
        ends["positions"] = param("PD", "embedding")

    table: Params = {"embed": param("VD", "embedding")}
    if not cfg.tie_embeddings:
        table["head"] = param("VD", "embedding")
    if cfg.vision_codes:
        table |= vision.code_tables(cfg, table)
    if cfg.image_size:
        table |= vision.encoder_table(cfg)
    if cfg.encoder_layers:
        table["encoder"] = ends | {"layers": trees.stacked(block, cfg.encoder_layers)}
        block = block | {"cross_attention": heads}
    table["decoder"] = ends | {"layers": trees.stacked(block, cfg.decoder_layers)}
    table = trees.with_mup(table, cfg.mup_width, K) if cfg.mup_width else table
    table = lora.param_table(cfg, table) if cfg.lora_rank else table
    return table | cfg.objective.table if cfg.objective else table


def init_params(cfg: ModelConfig, key: Array) -> Params:
    """Fresh parameters."""
    if cfg.objective:
        return init_params(replace(cfg, objective=None), key) | cfg.objective.init(key)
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


# --- Products, norms, the MLP and dropout ---


def linear(w: Params, x: Array, outputs: tuple[int, ...] = (-1,), summed: int = 1) -> Array:
    """x @ weight + bias. The last `summed` axes of `x` become axes of the lengths `outputs`."""
    weight = w["weight"].reshape(*x.shape[-summed:], *outputs)
    shape = *x.shape[:-summed], *weight.shape[summed:]
    x, weight, summed = tuning.as_matrices(x, weight, summed)
    y = jnp.tensordot(x, weight.astype(x.dtype), summed)
    if "lora_a" in w:
        y += lora.product(w, x).reshape(y.shape)
    if "bias" in w:
        y += w["bias"].astype(y.dtype).reshape(weight.shape[summed:])
    return checkpoint_name(y, "product").reshape(shape)


def normalise(w: Params, x: Array, eps: float, *, centred: bool) -> Array:
    """LayerNorm over the last axis, or RMSNorm unless `centred`."""
    y = x.astype(jnp.float32)
    mean = y.mean(-1, keepdims=True) if centred else 0
    variance = tuning.variance(y, mean, x.dtype)
    return ((y - mean) * lax.rsqrt(variance + eps) * w["scale"] + w.get("bias", 0)).astype(x.dtype)


def norm(w: Params, cfg: ModelConfig, x: Array) -> Array:
    """That of the residual stream."""
    if cfg.norm == "rms":
        return tuning.recomputed(lambda x: normalise(w, x, cfg.norm_eps, centred=False), x)
    return normalise(w, x, cfg.norm_eps, centred=True)


def activate(cfg: ModelConfig, up: Array, gate: Array | None) -> Array:
    """The MLP's activation, in float32."""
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


def mlp(w: Params, cfg: ModelConfig, x: Array, linear: Callable = linear) -> Array:
    """Up, the activation, and down again. Experts bring a `linear` of their own."""
    x = tuning.unfused_gradient(x)
    up, gate = linear(w["up"], x), linear(w["gate"], x) if "gate" in w else None
    return linear(w["down"], tuning.recomputed(partial(activate, cfg), up, gate))


def dropout(x_BTD: Array, rate: float, seeds_B: Array | None, compute: Compute) -> Array:
    """Zero a share `rate` of the numbers, chosen by row and place, and scale up the others."""
    if seeds_B is None or rate == 0:
        return x_BTD
    _, T, D = x_BTD.shape
    places_TD = long_rows.places(T, compute.seq)[:, None] * D + jnp.arange(D)
    kept = tuning.flat(fold(seeds_B[:, None, None], places_TD)) >= jnp.uint32(rate * 2**32)
    return jnp.where(kept, tuning.flat(x_BTD) / (1 - rate), 0).reshape(x_BTD.shape)


# --- Attention ---
#
# Every form of it takes the next two functions, element by element. The key lies `distance` places
# before the query; from a target to its source, that is 0.


def visible(cfg: ModelConfig, same_document: Any, distance: Any, *, causal: bool) -> Any:
    """Whether a query may see a key."""
    if cfg.window:
        same_document = same_document & (abs(distance) < cfg.window)
    return same_document & (distance >= 0) if causal else same_document


def score(cfg: ModelConfig, product: Any, head: Any, distance: Any) -> Any:
    """What goes into the softmax, from a query's scaled product with a key. Heads count from 0."""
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
    """Softmax attention. Neighbouring query heads share a head of keys and values."""
    (_, _, H, K), G = q_BTHK.shape, k_BSGK.shape[2]
    q_BHTK = q_BTHK.swapaxes(1, 2) * K**-0.5
    k_BHSK, v_BHSK = (x.swapaxes(1, 2).repeat(H // G, axis=1) for x in (k_BSGK, v_BSGK))
    scores_BHTS = jnp.einsum("bhtk,bhsk->bhts", q_BHTK, k_BHSK, preferred_element_type=jnp.float32)
    scores_BHTS = score(cfg, scores_BHTS, heads_H[:, None, None], distance_TS)
    scores_BHTS += jnp.where(visible_BTS, 0, -1e30)[:, None]  # -inf gives NaN if no key is visible.
    probs_BHTS = jax.nn.softmax(scores_BHTS).astype(v_BHSK.dtype)
    return (probs_BHTS @ v_BHSK).swapaxes(1, 2)


def attend(
    cfg: ModelConfig, compute: Compute, kind: attention.Kind, *arrays: Array, start: Any = 0
) -> Array:
    """For q, k, v, and the segments of queries and of keys. The queries lie from `start` on."""
    q_BTHK, k_BSGK, v_BSGK, q_segments_BT, k_segments_BS = arrays
    (_, T, H, _), S = q_BTHK.shape, k_BSGK.shape[1]
    heads_H = parallel.own_heads(H, compute.tensor)
    if compute.kernel != "xla" or compute.seq > 1 or max(T, S) > cfg.attention_block:
        ours = attention.Definition(cfg, kind, visible, score, dense_attention)
        if faster := attention.faster_form(ours, compute.kernel, compute.seq, max(T, S)):
            return faster(*arrays, heads_H)
    distance_TS = (start + jnp.arange(T)[:, None] - jnp.arange(S)) * (kind != "across")
    same_document_BTS = q_segments_BT[:, :, None] == k_segments_BS[:, None, :]
    visible_BTS = visible(cfg, same_document_BTS, distance_TS, causal=kind == "causal")
    return dense_attention(cfg, q_BTHK, k_BSGK, v_BSGK, visible_BTS, heads_H, distance_TS)


def rotate(cfg: ModelConfig, x_BTHK: Array, positions_BT: Array) -> Array:
    """RoPE, in float32. Feature i pairs with i + K/2, as in transformers' weights."""
    frequencies, gain = cfg.rope_base ** -(np.arange(0, cfg.head_size, 2) / cfg.head_size), 1.0
    if cfg.rope_scaling != "none":
        frequencies, gain = long_rows.scaled_rope(cfg, frequencies)
    angles = jnp.float32(positions_BT[:, :, None, None]) * frequencies.astype(np.float32)
    cos, sin = gain * jnp.cos(angles), gain * jnp.sin(angles)
    a, b = jnp.split(x_BTHK.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x_BTHK.dtype)


def heads(w: Params, cfg: ModelConfig, x_BTD: Array, positions_BT: Array | None = None) -> Array:
    """Queries, keys or values, (B, T, H, K). Those with positions are turned by RoPE."""
    y_BTHK = linear(w, x_BTD, (-1, cfg.head_size))
    if "scale" in w:
        y_BTHK = normalise({"scale": w["scale"]}, y_BTHK, cfg.norm_eps, centred=False)
    if cfg.positions == "rope" and positions_BT is not None:
        y_BTHK = rotate(cfg, y_BTHK, positions_BT)
    return y_BTHK


@jax.named_scope("self_attention")
def self_attention(
    w: Params, cfg: ModelConfig, x_BTD: Array, rows: Any, compute: Compute, cache: Cache | None
) -> tuple[Array, Cache | None]:
    """Within each document. In the decoder, a token sees only those up to itself."""
    x_q, x_k, x_v = tuning.forks(x_BTD, 3)
    q, k = heads(w["q"], cfg, x_q, rows.positions), heads(w["k"], cfg, x_k, rows.positions)
    v, k_segments, start = heads(w["v"], cfg, x_v), rows.segments, 0
    cache = cache and cache.extended(k, v)
    if cache and x_BTD.shape[1] == 1:  # A prompt has only itself to see, and a new token the cache.
        k, v = cache.keys_BGSK.swapaxes(1, 2), cache.values_BGSK.swapaxes(1, 2)
        k_segments, start = cache.segments_BS, cache.start
    kind: attention.Kind = "causal" if rows.stack == "decoder" else "both ways"
    y_BTHK = attend(cfg, compute, kind, q, k, v, rows.segments, k_segments, start=start)
    return linear(w["out"], y_BTHK, summed=2), cache


@jax.named_scope("cross_attention")
def cross_attention(
    w: Params,
    cfg: ModelConfig,
    x_BTD: Array,
    rows: Any,
    memory_BSD: Any,
    compute: Compute,
    cache: Cache | None,
) -> tuple[Array, Cache | None]:
    """A document's targets attend to the encoder's vectors of its source, the `memory`."""
    source, B = rows.source, len(rows.source.tokens)  # Several beams may share a source.
    q = heads(w["q"], cfg, x_BTD.reshape(B, -1, cfg.width))
    if cache and cache.source:
        k, v = (x.swapaxes(1, 2) for x in cache.source)
    else:
        keyed_BSD = memory_BSD
        if cfg.shifted_keys:  # To look up the token that was just read is then to find the next.
            before_BSD = jnp.roll(memory_BSD, 1, axis=1)
            keyed_BSD = jnp.where(source.positions[..., None] > 0, before_BSD, memory_BSD)
        k, v = heads(w["k"], cfg, keyed_BSD), heads(w["v"], cfg, memory_BSD)
        cache = cache and cache._replace(source=(k.swapaxes(1, 2), v.swapaxes(1, 2)))
    y_BTHK = attend(cfg, compute, "across", q, k, v, rows.segments.reshape(B, -1), source.segments)
    return linear(w["out"], y_BTHK, summed=2).reshape(x_BTD.shape), cache


# --- The block, and stacks of it ---


def before(w: Params, cfg: ModelConfig, x: Array, shape: tuple[int, ...]) -> Array:
    """What a branch reads of the residual stream."""
    return (norm(w["norm"], cfg, x) if cfg.norm_place == "pre" else x).reshape(shape)


def add(
    w: Params, cfg: ModelConfig, x: Array, y_BTD: Array, seeds_B: Array | None, compute: Compute
) -> Array:
    """The residual stream with a branch's output."""
    if compute.tensor > 1:
        y_BTD = parallel.summed(y_BTD)
    x += tuning.flat(dropout(y_BTD, cfg.dropout, seeds_B, compute))
    return norm(w["norm"], cfg, x) if cfg.norm_place == "post" else x


def block(
    w: Params,
    cfg: ModelConfig,
    x_BTD: Array,
    rows: Batch | Source,
    memory_BSD: Array | None,
    seeds_B: Array | None,
    compute: Compute,
    cache: Cache | None = None,
) -> tuple[Array, dict[str, AuxLoss], Cache | None]:
    """Self-attention, cross-attention if there is a source, then an MLP or experts."""
    x, aux = tuning.flat(x_BTD), {}

    h_BTD = before(w["self_attention"], cfg, x, x_BTD.shape)
    y_BTD, cache = self_attention(w["self_attention"], cfg, h_BTD, rows, compute, cache)
    x = add(w["self_attention"], cfg, x, y_BTD, fold(seeds_B, 0), compute)

    if cross := w.get("cross_attention"):
        h_BTD = before(cross, cfg, x, x_BTD.shape)
        y_BTD, cache = cross_attention(cross, cfg, h_BTD, rows, memory_BSD, compute, cache)
        x = add(cross, cfg, x, y_BTD, fold(seeds_B, 1), compute)

    h_BTD = before(w["mlp"], cfg, x, x_BTD.shape)
    with jax.named_scope("mlp"):
        if cfg.experts:
            y_BTD, balance_B = experts.apply(w["mlp"], cfg, mlp, h_BTD, rows.segments, compute.seq)
            aux["load_balance_loss"] = AuxLoss(cfg.load_balance_weight, balance_B)
        else:
            y_BTD = long_rows.in_chunks(partial(mlp, w["mlp"], cfg), cfg.mlp_chunk, h_BTD)
    x = add(w["mlp"], cfg, x, y_BTD, fold(seeds_B, 2), compute)
    return x.reshape(x_BTD.shape), aux, cache


def embed(
    params: Params, cfg: ModelConfig, rows: Any, seeds_B: Array | None, compute: Compute
) -> Array:
    """The input of a stack's first layer."""
    if cfg.vision_codes:
        x_BTD = vision.embed_codes(params, cfg, rows.tokens).astype(compute.dtype)
    else:
        x_BTD = params["embed"][rows.tokens].astype(compute.dtype)
    if rows.stack == "encoder" and rows.pixels is not None:
        image_BND = vision.encode(params, cfg, rows.pixels, fold(seeds_B, 2**16), compute)
        x_BTD = x_BTD.at[:, : image_BND.shape[1]].set(image_BND)
    if cfg.positions == "learned":
        table_PD = params[rows.stack]["positions"]
        x_BTD += table_PD[rows.positions + _position_offset(cfg)].astype(compute.dtype)
    if cfg.norm_place == "post":
        x_BTD = norm(params[rows.stack]["embed_norm"], cfg, x_BTD)
    return dropout(x_BTD, cfg.dropout, fold(seeds_B, 0), compute)


def stack(
    params: Params,
    cfg: ModelConfig,
    rows: Batch | Source,
    memory_BSD: Array | None,
    seeds_B: Array | None,
    compute: Compute,
    caches: list[Any] | None = None,
) -> tuple[Array, dict[str, AuxLoss]]:
    """The encoder's or the decoder's last vectors, and each layer's extra losses.

    To generate, the layers' weights are a list, and so are their `caches`, which get the new ones.
    """
    w, table = params[rows.stack], param_table(cfg)[rows.stack]["layers"]

    def layer(w: Params, number: Any, x_BTD: Array, memory_BSD: Any) -> tuple[Array, Any]:
        w = parallel.for_use(table, w, compute, layer=True)
        w = lora.for_use(cfg, w) if cfg.lora_rank else w
        seeds, cache = fold(seeds_B, number + 1), caches[number] if caches else None
        x_BTD, aux, cache = block(w, cfg, x_BTD, rows, memory_BSD, seeds, compute, cache)
        if caches:
            caches[number] = cache
        return x_BTD, aux

    x_BTD = embed(params, cfg, rows, seeds_B, compute)
    x_BTD, aux = compute.scan(cfg, compute, rows.stack, layer, w["layers"], x_BTD, memory_BSD)
    return norm(w["final_norm"], cfg, x_BTD) if cfg.norm_place == "pre" else x_BTD, aux


def forward(
    params: Params,
    cfg: ModelConfig,
    batch: Batch,
    seeds_B: Array | None,
    compute: Compute,
    caches: list[Cache] | None = None,
) -> tuple[Array, dict[str, AuxLoss]]:
    """The decoder's last vectors, (B, T, D), and the extra losses by name."""
    memory_BSD, source_aux = None, dict[str, AuxLoss]()
    if batch.source is not None and not (caches and caches[0].source):
        memory_BSD, source_aux = stack(params, cfg, batch.source, None, fold(seeds_B, 0), compute)
    x_BTD, target_aux = stack(params, cfg, batch, memory_BSD, fold(seeds_B, 1), compute, caches)

    aux = {}
    for name, extra in (source_aux | target_aux).items():
        each = [part[name].rows for part in (source_aux, target_aux) if name in part]
        rows_LB = jnp.concatenate(each)
        aux[name] = AuxLoss(extra.weight, rows_LB if extra.weight is None else rows_LB.mean(0))
    return x_BTD, aux


# --- The loss ---


def head(params: Params, prefix: str = "") -> Array:
    """The table that logits come from: the head, or the embedding that is tied to it."""
    return params[f"{prefix}head" if f"{prefix}head" in params else f"{prefix}embed"]


def project(cfg: ModelConfig, head_VD: Array, x: Array) -> Array:
    """The float32 logits of the vectors `x`."""
    return tuning.inner(x, head_VD)


def cross_entropy(logits_V: Array, target: Array) -> Array:
    """What "loss" and "eval_loss" are the mean of."""
    target_logit = jnp.where(jnp.arange(len(logits_V)) == target, logits_V, 0).sum()
    return jax.nn.logsumexp(logits_V) - target_logit


def token_loss(cfg: ModelConfig, logits_V: Array, target: Array) -> Array:
    """What training minimises for one token. The gradient follows what is written here."""
    return cross_entropy(logits_V, target)


def is_right(logits_V: Array, target: Array) -> Array:
    """Return 1 if the target has the highest logit, or 1/n if n tokens tie for it, and else 0."""
    is_target_V = jnp.arange(len(logits_V)) == target
    target_logit = jnp.where(is_target_V, logits_V, 0).sum()
    # XLA may round bf16 logits differently each time it computes them, so the highest logit need
    # not equal itself. We therefore compare the target only with the other tokens.
    best_other = jnp.where(is_target_V, -jnp.inf, logits_V).max(initial=-jnp.inf)
    ties = (logits_V >= logits_V.max(initial=-jnp.inf)).sum(dtype=jnp.float32)
    return (target_logit >= best_other) / jnp.maximum(ties, 1)


def loss_sums(
    cfg: ModelConfig, head_VD: Array, x_CD: Array, targets_C: Array, weights_C: Array
) -> dict[str, Array]:
    """Over one chunk of tokens."""
    logits_CV = project(cfg, head_VD, x_CD)
    each: Any = {
        "objective": partial(token_loss, cfg),
        "loss": cross_entropy,
        "accuracy": is_right,
    }
    return {name: (weights_C * jax.vmap(f)(logits_CV, targets_C)).sum() for name, f in each.items()}


def count_targets(cfg: ModelConfig, batch: Batch) -> dict[str, Array]:
    """What the sums of `objective` are divided by: as "tokens", all targets of `batch`."""
    if cfg.objective:
        return cfg.objective.count_targets(batch)
    each = vision.count_targets(cfg, batch.targets, batch.weights) if cfg.vision_codes else {}
    return {"tokens": batch.weights.sum()} | each


def extra_sums(aux: dict[str, AuxLoss], weights_BT: Array) -> tuple[Any, dict[str, Array]]:
    """What they add to the objective, and each. A row's value counts once for each target."""
    sums = {name: (extra.rows * weights_BT.sum(-1)).sum(-1) for name, extra in aux.items()}
    return sum(extra.weight * sums[name] for name, extra in aux.items() if extra.weight), sums


def objective(
    params: Params,
    cfg: ModelConfig,
    batch: Batch,
    compute: Compute,
    dropout_keys: Array | None = None,
    counts: dict[str, Array] | None = None,
) -> tuple[Array, dict[str, Array]]:
    """What training minimises; and that again, "loss", "accuracy" and each extra loss, to log.

    All are sums over the targets, because only the caller knows how many the other devices hold.
    There is one dropout key for each row, so a row's result does not depend on the rows beside it.
    Where `batch` is only a part of an update, `counts` are the whole update's `count_targets`.
    """
    counts = counts or count_targets(cfg, batch)
    seeds_B = None if dropout_keys is None else jax.vmap(jax.random.bits)(dropout_keys)
    params = parallel.for_use(param_table(cfg), params, compute, layer=False)
    if cfg.objective:
        return cfg.objective.sums(params, cfg, batch, compute, seeds_B, counts)
    params = lora.with_rows(params) if cfg.lora_rank else params
    batch = long_rows.own_part(replace(batch, fields=None), compute.seq)
    x_BTD, aux = forward(params, cfg, batch, seeds_B, compute)
    if compute.tensor > 1:
        x_BTD, batch = parallel.own_tokens((x_BTD, batch), compute.tensor)

    summed = partial(tuning.summed_in_chunks, partial(loss_sums, cfg), cfg.loss_chunk or 1024)
    if cfg.vision_codes:
        heads = head(params), head(params, "vision_")
        sums = vision.loss_sums(cfg, summed, heads, x_BTD, batch, counts)
    else:
        sums = summed(head(params), x_BTD, batch.targets, batch.weights)
    extra, each = extra_sums(aux, batch.weights)
    sums["objective"] += extra
    return sums["objective"], sums | each


def means(cfg: ModelConfig, sums: dict[str, Any]) -> dict[str, Array]:
    """Those of `objective`, over the `count_targets` that are among them."""
    if cfg.objective:
        return cfg.objective.means(sums)
    if cfg.vision_codes:
        return vision.means(sums)
    count = jnp.maximum(sums["tokens"], 1)
    return {name: total / count for name, total in sums.items()} | {"tokens": sums["tokens"]}


def logits(
    params: Params, cfg: ModelConfig, batch: Batch, *, dtype: DTypeLike = "float32"
) -> Array:
    """For inspection: all of them, (B, T, V), without dropout. Vision codes' follow the text's."""
    # Attention in tiles has no forward-mode derivative, so here only long rows get it.
    cfg = replace(cfg, attention_block=max(cfg.attention_block, 4096))
    x_BTD, _ = forward(params := lora.with_rows(params), cfg, batch, None, Compute(dtype))
    tables = [head(params), head(params, "vision_")] if cfg.vision_codes else [head(params)]
    return jnp.concatenate([project(cfg, head_VD, x_BTD) for head_VD in tables], -1)
