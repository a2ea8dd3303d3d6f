"""Florence-2's image encoder: DaViT, and the projector that turns its features into tokens.

Each stage downsamples the image with a strided convolution. Each of the stage's layers then attends
twice: among the positions of a window, and among the channels of a group, over the whole image.

The encoder shares no arithmetic with model.py, so its pretrained weights stay meaningful after an
edit there.
"""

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

# B batch, Y height, X width, C channels, N positions in an image or window, H heads or groups,
# K head dimension, D hidden size, I input features, P rows of a position table


def encoder_table(cfg: ModelConfig) -> Params:
    """Declare the parameters: a stack of layers for each stage, and the projector."""

    def bias(C: int) -> Params:
        return {"bias": ParamSpec((C,), "bias", axes="C")}

    def dense(inputs: int, outputs: int, kernel: int = 0) -> Params:
        shape = inputs * max(kernel, 1) ** 2, outputs
        return {"weight": ParamSpec(shape, "matrix", kernel=kernel, axes="IC")} | bias(outputs)

    def layer_norm(C: int) -> Params:
        return {"scale": ParamSpec((C,), "scale", axes="C")} | bias(C)

    def block(C: int) -> Params:
        # A depthwise convolution is not a matmul, so Muon must not treat its filters as a matrix.
        filters = ParamSpec((9, C), "embedding", kernel=3, axes="IC")
        conv_and_norm = {"conv": {"weight": filters} | bias(C), "norm": layer_norm(C)}
        return {
            "attention": conv_and_norm | {"qkv": dense(C, 3 * C), "out": dense(C, C)},
            "mlp": conv_and_norm | {"up": dense(C, 4 * C), "down": dense(4 * C, C)},
        }

    table = {}
    inputs = 3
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
    variance = y.var(-1, keepdims=True) if x.dtype == jnp.float32 else None  # None takes one pass.
    y = jax.nn.standardize(y, variance=variance, epsilon=1e-5)
    return (y * w["scale"] + w["bias"]).astype(x.dtype)


def _mlp(w: Params, x: Array) -> Array:
    @jax.checkpoint  # Otherwise the backward pass would store its float32 intermediates.
    def gelu(up: Array) -> Array:
        return jax.nn.gelu(up.astype(jnp.float32), approximate=False).astype(up.dtype)

    return _linear(w["down"], gelu(_linear(w["up"], x)))


def _by_groups(filters_9C: Array, x_BYXC: Array) -> Array:
    """Compute a depthwise convolution as a grouped convolution, with a group for each channel."""
    C = x_BYXC.shape[-1]
    layouts = "NHWC", "HWIO", "NHWC"
    kernel = filters_9C.reshape(3, 3, 1, C)
    return lax.conv_general_dilated(
        x_BYXC, kernel, (1, 1), "SAME", dimension_numbers=layouts, feature_group_count=C
    )


def _by_shifts(filters_9C: Array, x_BYXC: Array) -> Array:
    """Compute a depthwise convolution as a weighted sum of nine shifted images."""
    _, Y, X, _ = x_BYXC.shape
    padded = jnp.pad(x_BYXC.astype(jnp.float32), [(0, 0), (1, 1), (1, 1), (0, 0)])
    shifts = [padded[:, down : down + Y, right : right + X] for down, right in np.ndindex(3, 3)]
    y_BYXC = sum(map(jnp.multiply, filters_9C, shifts), jnp.zeros_like(shifts[0]))
    return y_BYXC.astype(x_BYXC.dtype)


def _add_bias(w: Params, x_BYXC: Array) -> Array:
    """Add the bias in float32. Its gradient is a sum over all pixels, which bf16 cannot hold."""
    return (x_BYXC.astype(jnp.float32) + w["bias"]).astype(x_BYXC.dtype)


def _depthwise(w: Params, x_BYXC: Array) -> Array:
    """Apply a 3 x 3 filter to each channel. On a CPU, nine shifts take a quarter of the time."""
    filters_9C = w["weight"].astype(x_BYXC.dtype)
    y_BYXC = lax.platform_dependent(filters_9C, x_BYXC, cpu=_by_shifts, default=_by_groups)
    return _add_bias(w, y_BYXC)


def _qkv(w: Params, x_BNC: Array, heads: int) -> list[Array]:
    """Return the queries, keys and values, each (B, N, H, K)."""
    qkv = jnp.split(_linear(w["qkv"], x_BNC), 3, -1)
    return [y.reshape(*y.shape[:2], heads, -1) for y in qkv]


def _attend(q: Array, k: Array, v: Array) -> Array:
    """Attend along the second-to-last axis, without a mask."""
    q *= q.shape[-1] ** -0.5
    scores = jnp.einsum("...tk,...sk->...ts", q, k, preferred_element_type=jnp.float32)
    return jax.nn.softmax(scores).astype(v.dtype) @ v


def _window_attention(heads: int, side: int, w: Params, x_BYXC: Array) -> Array:
    """Attend within square windows. The zero padding is not masked, just as in pretraining."""
    B, Y, X, C = x_BYXC.shape
    padded = jnp.pad(x_BYXC, [(0, 0), (0, -Y % side), (0, -X % side), (0, 0)])
    rows = padded.shape[1] // side
    columns = padded.shape[2] // side
    windows = padded.reshape(B, rows, side, columns, side, C).swapaxes(2, 3)
    qkv = _qkv(w, windows.reshape(-1, side * side, C), heads)
    y_BNHK = _attend(*(part.swapaxes(1, 2) for part in qkv)).swapaxes(1, 2)
    y_BYXC = y_BNHK.reshape(windows.shape).swapaxes(2, 3).reshape(padded.shape)[:, :Y, :X]
    return _linear(w["out"], y_BYXC)


def _channel_attention(groups: int, w: Params, x_BYXC: Array) -> Array:
    """Attend among channels: each channel is a token, and the positions are its features."""
    qkv = _qkv(w, x_BYXC.reshape(len(x_BYXC), -1, x_BYXC.shape[-1]), groups)
    y_BHKN = _attend(*(part.transpose(0, 2, 3, 1) for part in qkv))
    return _linear(w["out"], y_BHKN.transpose(0, 3, 1, 2).reshape(x_BYXC.shape))


def _drop_path(y_BYXC: Array, rate: Array, seeds_B: Array | None) -> Array:
    """Apply stochastic depth: drop a sublayer's output for a fraction `rate` of the images."""
    if seeds_B is None:
        return y_BYXC
    factor_B = (seeds_B / 2.0**32 >= rate) / (1 - rate)
    return y_BYXC * factor_B[:, None, None, None].astype(y_BYXC.dtype)


def _downsample(w: Params, cfg: ModelConfig, stage: int, x_BYXC: Array) -> Array:
    """Apply a stage's strided convolution. The norm comes after it in stage 0, and else before."""
    side = cfg.image_kernels[stage]
    stride = cfg.image_strides[stage]
    padding = cfg.image_paddings[stage]
    kernel = w["conv"]["weight"].reshape(x_BYXC.shape[-1], side, side, -1).astype(x_BYXC.dtype)
    y_BYXC = lax.conv_general_dilated(
        _norm(w["norm"], x_BYXC) if stage else x_BYXC,
        kernel,
        (stride, stride),
        [(padding, padding)] * 2,
        dimension_numbers=("NHWC", "IHWO", "NHWC"),
    )
    y_BYXC = _add_bias(w["conv"], y_BYXC)
    return y_BYXC if stage else _norm(w["norm"], y_BYXC)


def _project(w: Params, x_BYXC: Array) -> Array:
    """Add position embeddings, prepend the mean of all positions, and project to (B, N, D)."""
    B, Y, X, C = x_BYXC.shape
    columns = w["columns"][None, :X].repeat(Y, 0)
    rows = w["rows"][:Y, None].repeat(X, 1)
    # An image is frame 0 of a video, whose sinusoidal position is sin 0, cos 0, sin 0, and so on.
    positions_YXC = jnp.concatenate([columns, rows], axis=-1) + np.arange(C) % 2
    x_BNC = (x_BYXC + positions_YXC).reshape(B, Y * X, C)
    x_BNC = jnp.concatenate([x_BNC.mean(1, keepdims=True), x_BNC], axis=1)
    return _norm(w["norm"], _linear(w["out"], x_BNC.astype(x_BYXC.dtype)))


class ImageEncoder(NamedTuple):
    """The encoder's forward pass. model.py passes in its dropout hash and its loop over layers."""

    cfg: ModelConfig
    compute: Any
    fold: Callable
    scan_layers: Callable

    def _block(
        self, w: Params, attention: Callable, x_BYXC: Array, drop_rate: Array, seeds_B: Array | None
    ) -> Array:
        """Apply `attention` and then an MLP, each after a depthwise convolution."""
        sublayers = {"attention": attention, "mlp": _mlp}
        for label, (name, sublayer) in enumerate(sublayers.items()):
            x_BYXC += _depthwise(w[name]["conv"], x_BYXC)
            y_BYXC = sublayer(w[name], _norm(w[name]["norm"], x_BYXC))
            x_BYXC += _drop_path(y_BYXC, drop_rate, self.fold(seeds_B, label))
        return x_BYXC

    def _stage(self, params: Params, stage: int, x_BYXC: Array, seeds_B: Array | None) -> Array:
        """Downsample, and run the stage's layers. Each has a spatial block and a channel block."""
        cfg = self.cfg
        name = f"image_stage_{stage}"
        attentions = {
            "spatial": partial(_window_attention, cfg.image_heads[stage], cfg.image_window),
            "channel": partial(_channel_attention, cfg.image_groups[stage]),
        }

        def layer(x_BYXC: Array, w: Params, number: Array) -> tuple[Array, dict]:
            w = parallel.gather_weights(
                encoder_table(cfg)[name]["layers"], w, self.compute, layer=True
            )
            for half, (kind, attention) in enumerate(attentions.items()):
                block = 2 * (sum(cfg.image_depths[:stage]) + number) + half
                # The drop rate grows linearly from the encoder's first block to its last.
                rate = cfg.drop_path * block / (2 * sum(cfg.image_depths) - 1)
                x_BYXC = self._block(w[kind], attention, x_BYXC, rate, self.fold(seeds_B, block))
            return x_BYXC, {}

        x_BYXC = _downsample(params[name], cfg, stage, x_BYXC)
        x_BYXC, _ = self.scan_layers(cfg, self.compute, name, layer, x_BYXC, params[name]["layers"])
        return x_BYXC

    def encode(self, params: Params, pixels_BYX3: Array, seeds_B: Array | None) -> Array:
        """Turn RGB values up to 255 into tokens, (B, N, D): their mean, then one per position."""
        cfg = self.cfg
        x_BYXC = (pixels_BYX3 / 255 - jnp.array(cfg.image_mean)) / jnp.array(cfg.image_std)
        x_BYXC = x_BYXC.astype(self.compute.dtype)
        if cfg.freeze_image_encoder or not cfg.drop_path:
            seeds_B = None
        for stage in range(len(cfg.image_widths)):
            x_BYXC = self._stage(params, stage, x_BYXC, seeds_B)
        return _project(params["image_projector"], x_BYXC)
