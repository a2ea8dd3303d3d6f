"""Florence-2's image encoder: DaViT, and the projector that turns its features into tokens."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from attention import on_tpu
from plaintrain.nn import parallel
from plaintrain.settings import ModelConfig
from plaintrain.trees import Params, ParamSpec, stacked

#
# Each stage shrinks the picture by a strided convolution. Each of its layers then attends twice:
# among the places of a window, and among the channels of a group, over the whole picture. It shares
# no arithmetic with model.py, so an edit there leaves its pretrained weights meaningful.
#
# B batch, Y height, X width, C channels, N places, H heads or groups, K their width, D model width,
# I inputs, P positions


def encoder_table(cfg: ModelConfig) -> Params:
    """A stack for each stage, and the projector."""

    def bias(C: int) -> Params:
        return {"bias": ParamSpec((C,), "bias", axes="C")}

    def dense(inputs: int, outputs: int, kernel: int = 0) -> Params:
        shape = inputs * max(kernel, 1) ** 2, outputs
        return {"weight": ParamSpec(shape, "matrix", kernel=kernel, axes="IC")} | bias(outputs)

    def layer_norm(C: int) -> Params:
        return {"scale": ParamSpec((C,), "scale", axes="C")} | bias(C)

    def block(C: int) -> Params:
        # A filter for each channel is no matrix product, so Muon must not take it for one.
        filters = ParamSpec((9, C), "embedding", kernel=3, axes="IC")
        both = {"conv": {"weight": filters} | bias(C), "norm": layer_norm(C)}
        return {
            "attention": both | {"qkv": dense(C, 3 * C), "out": dense(C, C)},
            "mlp": both | {"up": dense(C, 4 * C), "down": dense(4 * C, C)},
        }

    table, inputs = {}, 3
    for stage, C in enumerate(cfg.image_widths):
        table[f"image_stage_{stage}"] = {
            "conv": dense(inputs, C, cfg.image_kernels[stage]),
            "norm": layer_norm(inputs if stage else C),
            "layers": stacked({"spatial": block(C), "channel": block(C)}, cfg.image_depths[stage]),
        }
        inputs = C
    table = jax.tree.map(lambda spec: replace(spec, frozen=cfg.freeze_image_encoder), table)
    positions = ParamSpec((cfg.image_positions, inputs // 2), "embedding", exact=True, axes="PC")
    table["image_projector"] = {
        **dict.fromkeys(["rows", "columns"], positions),
        "out": {"weight": ParamSpec((inputs, cfg.width), "matrix", axes="CD")},
        "norm": layer_norm(cfg.width),
    }
    return table


def _linear(w: Params, x: Array) -> Array:
    tokens = x if on_tpu() else x.reshape(-1, x.shape[-1])  # as in model.linear
    y = tokens @ w["weight"].astype(x.dtype) + jnp.astype(w.get("bias", 0), x.dtype)
    return checkpoint_name(y, "matmul").reshape(*x.shape[:-1], -1)


def _norm(w: Params, x: Array) -> Array:
    y = x.astype(jnp.float32)
    variance = y.var(-1, keepdims=True) if x.dtype == jnp.float32 else None  # None: in one pass
    y = jax.nn.standardize(y, variance=variance, epsilon=1e-5)
    return (y * w["scale"] + w["bias"]).astype(x.dtype)


def _mlp(w: Params, x: Array) -> Array:
    @jax.checkpoint  # Otherwise the backward pass would store its float32 intermediates.
    def gelu(up: Array) -> Array:
        return jax.nn.gelu(up.astype(jnp.float32), approximate=False).astype(up.dtype)

    return _linear(w["down"], gelu(_linear(w["up"], x)))


def _by_groups(filters_9C: Array, x_BYXC: Array) -> Array:
    C, layouts = x_BYXC.shape[-1], ("NHWC", "HWIO", "NHWC")
    kernel = filters_9C.reshape(3, 3, 1, C)
    return lax.conv_general_dilated(
        x_BYXC, kernel, (1, 1), "SAME", dimension_numbers=layouts, feature_group_count=C
    )


def _by_shifts(filters_9C: Array, x_BYXC: Array) -> Array:
    _, Y, X, _ = x_BYXC.shape
    padded = jnp.pad(x_BYXC.astype(jnp.float32), [(0, 0), (1, 1), (1, 1), (0, 0)])
    shifts = [padded[:, down : down + Y, right : right + X] for down, right in np.ndindex(3, 3)]
    y_BYXC = sum(map(jnp.multiply, filters_9C, shifts), jnp.zeros_like(shifts[0]))
    return y_BYXC.astype(x_BYXC.dtype)


def _add_bias(w: Params, x_BYXC: Array) -> Array:
    """Add in float32. The bias's gradient is a sum over all pixels, which bf16 cannot hold."""
    return (x_BYXC.astype(jnp.float32) + w["bias"]).astype(x_BYXC.dtype)


def _depthwise(w: Params, x_BYXC: Array) -> Array:
    """A 3 x 3 filter on each channel. On a CPU, nine shifts take a quarter of the time."""
    filters_9C = w["weight"].astype(x_BYXC.dtype)
    y_BYXC = lax.platform_dependent(filters_9C, x_BYXC, cpu=_by_shifts, default=_by_groups)
    return _add_bias(w, y_BYXC)


def _qkv(w: Params, x_BNC: Array, heads: int) -> list[Array]:
    """Each is (B, N, H, K)."""
    return [y.reshape(*y.shape[:2], heads, -1) for y in jnp.split(_linear(w["qkv"], x_BNC), 3, -1)]


def _attend(q: Array, k: Array, v: Array) -> Array:
    """Along the last axis but one, with no mask."""
    q *= q.shape[-1] ** -0.5
    scores = jnp.einsum("...tk,...sk->...ts", q, k, preferred_element_type=jnp.float32)
    return jax.nn.softmax(scores).astype(v.dtype) @ v


def _window_attention(heads: int, side: int, w: Params, x_BYXC: Array) -> Array:
    """The zeros that fill the last windows are attended to, as they were in pretraining."""
    B, Y, X, C = x_BYXC.shape
    padded = jnp.pad(x_BYXC, [(0, 0), (0, -Y % side), (0, -X % side), (0, 0)])
    down, across = padded.shape[1] // side, padded.shape[2] // side
    windows = padded.reshape(B, down, side, across, side, C).swapaxes(2, 3)
    qkv = _qkv(w, windows.reshape(-1, side * side, C), heads)
    y_BNHK = _attend(*(part.swapaxes(1, 2) for part in qkv)).swapaxes(1, 2)
    y_BYXC = y_BNHK.reshape(windows.shape).swapaxes(2, 3).reshape(padded.shape)[:, :Y, :X]
    return _linear(w["out"], y_BYXC)


def _channel_attention(groups: int, w: Params, x_BYXC: Array) -> Array:
    """Channels are the tokens, and the places their features."""
    qkv = _qkv(w, x_BYXC.reshape(len(x_BYXC), -1, x_BYXC.shape[-1]), groups)
    y_BHKN = _attend(*(part.transpose(0, 2, 3, 1) for part in qkv))
    return _linear(w["out"], y_BHKN.transpose(0, 3, 1, 2).reshape(x_BYXC.shape))


def _drop_path(y_BYXC: Array, rate: Array, seeds_B: Array | None) -> Array:
    """Leave a whole branch out, for a share `rate` of the pictures."""
    if seeds_B is None:
        return y_BYXC
    factor_B = (seeds_B / 2.0**32 >= rate) / (1 - rate)
    return y_BYXC * factor_B[:, None, None, None].astype(y_BYXC.dtype)


def _shrink(w: Params, cfg: ModelConfig, stage: int, x_BYXC: Array) -> Array:
    """The convolution that opens a stage. Only the first has its norm after it."""
    side, stride = cfg.image_kernels[stage], cfg.image_strides[stage]
    kernel = w["conv"]["weight"].reshape(x_BYXC.shape[-1], side, side, -1).astype(x_BYXC.dtype)
    y_BYXC = lax.conv_general_dilated(
        _norm(w["norm"], x_BYXC) if stage else x_BYXC,
        kernel,
        (stride, stride),
        [(cfg.image_paddings[stage],) * 2] * 2,
        dimension_numbers=("NHWC", "IHWO", "NHWC"),
    )
    y_BYXC = _add_bias(w["conv"], y_BYXC)
    return y_BYXC if stage else _norm(w["norm"], y_BYXC)


def _project(w: Params, x_BYXC: Array) -> Array:
    B, Y, X, C = x_BYXC.shape
    columns, rows = w["columns"][None, :X].repeat(Y, 0), w["rows"][:Y, None].repeat(X, 1)
    # A picture is a video's frame 0, whose sinusoidal position is sin 0, cos 0, sin 0, and so on.
    positions_YXC = jnp.concatenate([columns, rows], axis=-1) + np.arange(C) % 2
    x_BNC = (x_BYXC + positions_YXC).reshape(B, Y * X, C)
    x_BNC = jnp.concatenate([x_BNC.mean(1, keepdims=True), x_BNC], axis=1)
    return _norm(w["norm"], _linear(w["out"], x_BNC.astype(x_BYXC.dtype)))


class ImageEncoder(NamedTuple):
    """The forward pass. model.py lends it the dropout hash and the loop over layers."""

    cfg: ModelConfig
    compute: Any
    fold: Callable
    scan_layers: Callable

    def _block(
        self, w: Params, attention: Callable, x_BYXC: Array, drop_rate: Array, seeds_B: Array | None
    ) -> Array:
        sublayers = {"attention": attention, "mlp": _mlp}
        for label, (name, sublayer) in enumerate(sublayers.items()):
            x_BYXC += _depthwise(w[name]["conv"], x_BYXC)
            y_BYXC = sublayer(w[name], _norm(w[name]["norm"], x_BYXC))
            x_BYXC += _drop_path(y_BYXC, drop_rate, self.fold(seeds_B, label))
        return x_BYXC

    def _stage(self, params: Params, stage: int, x_BYXC: Array, seeds_B: Array | None) -> Array:
        cfg = self.cfg
        name = f"image_stage_{stage}"
        attentions = {
            "spatial": partial(_window_attention, cfg.image_heads[stage], cfg.image_window),
            "channel": partial(_channel_attention, cfg.image_groups[stage]),
        }

        def layer(x_BYXC: Array, w: Params, number: Array) -> tuple[Array, dict]:
            w = parallel.for_use(encoder_table(cfg)[name]["layers"], w, self.compute, layer=True)
            for half, (kind, attention) in enumerate(attentions.items()):
                block = 2 * (sum(cfg.image_depths[:stage]) + number) + half
                rate = cfg.drop_path * block / (2 * sum(cfg.image_depths) - 1)
                x_BYXC = self._block(w[kind], attention, x_BYXC, rate, self.fold(seeds_B, block))
            return x_BYXC, {}

        x_BYXC = _shrink(params[name], cfg, stage, x_BYXC)
        return self.scan_layers(cfg, self.compute, name, layer, x_BYXC, params[name]["layers"])[0]

    def encode(self, params: Params, pixels_BYX3: Array, seeds_B: Array | None) -> Array:
        """Turn RGB values up to 255 into tokens, (B, N, D): the mean, and then each position."""
        cfg = self.cfg
        x_BYXC = (pixels_BYX3 / 255 - jnp.array(cfg.image_mean)) / jnp.array(cfg.image_std)
        x_BYXC = x_BYXC.astype(self.compute.dtype)
        if cfg.freeze_image_encoder or not cfg.drop_path:
            seeds_B = None
        for stage in range(len(cfg.image_widths)):
            x_BYXC = self._stage(params, stage, x_BYXC, seeds_B)
        return _project(params["image_projector"], x_BYXC)
