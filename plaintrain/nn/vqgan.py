"""A VQGAN without attention: the Large World Model's, and diffusers' VQModel of that kind.

Convolutions shrink a picture to a grid of vectors, and each becomes the number of the nearest in a
table. The decoder grows the table's vectors back into pixels. The weights keep diffusers' names.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from jax import Array, P, lax
from jax.sharding import Mesh, NamedSharding

from plaintrain.inputs.fields import read_object
from plaintrain.settings import UserError, require

# N frames, Y rows, X columns, C channels, G codes along a side, V codes in the table, E their width

Weights = dict[str, Any]

CONFIG, WEIGHTS = "config.json", "diffusion_pytorch_model.safetensors"
_TABLE = "quantize.embedding.weight"
_FRAMES_A_DEVICE = 8


class Shape(NamedTuple):
    """The sizes, with the names and the defaults that they have in diffusers."""

    block_out_channels: tuple[int, ...] = (64,)  # Each level after the first halves the side.
    layers_per_block: int = 1  # The decoder has one more.
    latent_channels: int = 3
    num_vq_embeddings: int = 256
    vq_embed_dim: int = 3
    norm_num_groups: int = 32


# --- The network ---


def _weight(w: Weights, name: str, *shape: int) -> Array:
    if name not in w or w[name].shape != shape:
        raise UserError(f"has no weight {name} of the shape {shape}, which its settings call for")
    return w[name]


def _conv(w: Weights, name: str, x: Array, outputs: int, side: int = 3, stride: int = 1) -> Array:
    kernel = _weight(w, f"{name}.weight", outputs, x.shape[-1], side, side)
    padding = [(0, 1) if stride == 2 else (side // 2, side // 2)] * 2
    layout: Any = {"dimension_numbers": ("NHWC", "OIHW", "NHWC"), "precision": "highest"}
    y = lax.conv_general_dilated(x, kernel, (stride, stride), padding, **layout)
    return y + _weight(w, f"{name}.bias", outputs)


def _activated(w: Weights, shape: Shape, name: str, x_NYXC: Array) -> Array:
    """GroupNorm, then SiLU."""
    N, Y, X, C = x_NYXC.shape
    groups = x_NYXC.reshape(N, Y * X, shape.norm_num_groups, -1)
    groups -= groups.mean((1, 3), keepdims=True)
    groups *= lax.rsqrt(jnp.square(groups).mean((1, 3), keepdims=True) + 1e-6)
    scale_C, bias_C = (_weight(w, f"{name}.{part}", C) for part in ("weight", "bias"))
    return jax.nn.silu(groups.reshape(N, Y, X, C) * scale_C + bias_C)


def _blocks(w: Weights, shape: Shape, name: str, x: Array, outputs: int, count: int) -> Array:
    """So many residual blocks."""
    for block in (f"{name}.resnets.{number}" for number in range(count)):
        y = _conv(w, f"{block}.conv1", _activated(w, shape, f"{block}.norm1", x), outputs)
        y = _conv(w, f"{block}.conv2", _activated(w, shape, f"{block}.norm2", y), outputs)
        x = y + (x if x.shape == y.shape else _conv(w, f"{block}.conv_shortcut", x, outputs, 1))
    return x


def to_codes(w: Weights, shape: Shape, pixels_NYX3: Array) -> Array:
    """The codes, (N, G, G), of pixels in the range that the VQGAN was trained on; -1 for NaN."""
    levels = shape.block_out_channels
    x = _conv(w, "encoder.conv_in", pixels_NYX3, levels[0])
    for level, C in enumerate(levels):
        x = _blocks(w, shape, name := f"encoder.down_blocks.{level}", x, C, shape.layers_per_block)
        if level + 1 < len(levels):
            x = _conv(w, f"{name}.downsamplers.0.conv", x, C, stride=2)
    x = _blocks(w, shape, "encoder.mid_block", x, levels[-1], 2)
    x = _activated(w, shape, "encoder.conv_norm_out", x)
    x = _conv(w, "encoder.conv_out", x, shape.latent_channels)
    x_NGGE = _conv(w, "quant_conv", x, shape.vq_embed_dim, 1)
    table_VE = _weight(w, _TABLE, shape.num_vq_embeddings, shape.vq_embed_dim)
    products_NGGV = jnp.matmul(x_NGGE, table_VE.T, precision="highest")
    distances_NGGV = jnp.square(table_VE).sum(-1) - 2 * products_NGGV
    return jnp.where(jnp.isfinite(distances_NGGV).all(-1), distances_NGGV.argmin(-1), -1)


def to_pixels(w: Weights, shape: Shape, codes_NGG: Array) -> Array:
    """The pixels, (N, Y, X, 3), that the codes spell."""
    levels = shape.block_out_channels[::-1]
    x = _conv(w, "post_quant_conv", jnp.asarray(w[_TABLE])[codes_NGG], shape.latent_channels, 1)
    x = _conv(w, "decoder.conv_in", x, levels[0])
    x = _blocks(w, shape, "decoder.mid_block", x, levels[0], 2)
    for level, C in enumerate(levels):
        name = f"decoder.up_blocks.{level}"
        x = _blocks(w, shape, name, x, C, shape.layers_per_block + 1)
        if level + 1 < len(levels):
            x = _conv(w, f"{name}.upsamplers.0.conv", x.repeat(2, 1).repeat(2, 2), C)
    return _conv(w, "decoder.conv_out", _activated(w, shape, "decoder.conv_norm_out", x), 3)


# --- Frames in and out ---


@dataclass(frozen=True, eq=False)
class VQGAN:
    """It stands where a k-means codebook does. A frame is cropped square, to `grid`**2 codes."""

    weights: Weights  # float32, in numpy
    shape: Shape
    grid: int
    black: int = -1  # White is 1.
    aspect = 1.0

    def __post_init__(self) -> None:
        """To trace the network is to check the name and the shape of each weight."""
        pixels = jax.ShapeDtypeStruct((1, self.side, self.side, 3), jnp.float32)
        traced = jax.make_jaxpr(lambda w, x: to_pixels(w, self.shape, to_codes(w, self.shape, x)))
        program = traced(self.weights, pixels).jaxpr
        used = {id(value) for step in program.eqns for value in step.invars}
        for name, value in zip(sorted(self.weights), program.invars, strict=False):
            if id(value) not in used:
                raise UserError(f"has the weight {name}, which its settings have no use for")

    def __len__(self) -> int:
        return self.shape.num_vq_embeddings

    @property
    def side(self) -> int:
        """Of a frame, in pixels."""
        return self.grid * 2 ** (len(self.shape.block_out_channels) - 1)

    @cached_property
    def digest(self) -> str:
        """The same for two VQGANs if their codes mean the same."""
        hashed = hashlib.sha256(repr((tuple(self.shape), self.grid, self.black)).encode())
        for name in sorted(self.weights):
            hashed.update(self.weights[name].data)
        return hashed.hexdigest()[:24]

    @cached_property
    def _on_devices(self) -> tuple[Weights, NamedSharding]:
        mesh = Mesh(np.array(jax.local_devices()), "frames")
        copies, split = NamedSharding(mesh, P()), NamedSharding(mesh, P("frames"))
        return jax.device_put(self.weights, copies), split

    def _in_batches(self, function: Callable, inputs: np.ndarray) -> np.ndarray:
        (weights, split), devices = self._on_devices, jax.local_device_count()
        size = devices * min(_FRAMES_A_DEVICE, -(-len(inputs) // devices))
        batches = np.resize(inputs, (-(-len(inputs) // size), size, *inputs.shape[1:]))
        compiled = jax.jit(function, static_argnames="shape")
        outputs = [compiled(weights, self.shape, jax.device_put(x, split)) for x in batches]
        whole = np.concatenate(outputs)[: len(inputs)]
        if not np.isfinite(whole).all() or (function is to_codes and whole.min() < 0):
            raise UserError("the VQGAN computes numbers that are not finite; choose another.")
        return whole

    def encode(self, frames: np.ndarray) -> np.ndarray:
        """The codes, (N, G * G), of frames that are (N, side, side, 3) uint8."""
        pixels = frames.astype(np.float32) / (255 / (1 - self.black)) + self.black
        return self._in_batches(to_codes, pixels).reshape(len(frames), -1)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """The frames, (N, side, side, 3) uint8, that `codes` spell."""
        pixels = self._in_batches(to_pixels, np.reshape(codes, (-1, self.grid, self.grid)))
        return ((pixels - self.black) * 255 / (1 - self.black)).round().clip(0, 255).astype("u1")


# --- diffusers' folders ---


def shape_of(settings: dict[str, Any]) -> Shape:
    """From the keys that diffusers has for the sizes."""
    sizes: Any = {key: settings.get(key, usual) for key, usual in Shape._field_defaults.items()}
    sizes["vq_embed_dim"] = settings.get("vq_embed_dim") or sizes["latent_channels"]
    for key, value in sizes.items():
        numbers = value if key == "block_out_channels" else [value]
        is_list = isinstance(numbers, list | tuple) and numbers
        if not (is_list and all(type(number) is int and number > 0 for number in numbers)):
            raise UserError(f"has {key} = {value!r:.60}, which is no size")
    shape = Shape(**sizes | {"block_out_channels": tuple(sizes["block_out_channels"])})
    if any(C % shape.norm_num_groups for C in shape.block_out_channels):
        raise UserError("has a norm_num_groups that does not divide its block_out_channels")
    return shape


def read_shape(folder: Path) -> Shape:
    """Of the VQModel in `folder`, if this file computes it."""
    usual = {"act_fn": "silu", "norm_type": "group", "in_channels": 3, "out_channels": 3}
    blocks = {"down_block_types": ["DownEncoderBlock2D"], "up_block_types": ["UpDecoderBlock2D"]}
    theirs = usual | blocks | {"mid_block_add_attention": True} | read_object(folder / CONFIG)
    try:
        shape = shape_of(theirs)
        ours = {"_class_name": "VQModel", "mid_block_add_attention": False} | usual
        ours |= {key: kind * len(shape.block_out_channels) for key, kind in blocks.items()}
        for key, value in ours.items():
            require(theirs, key, value)
    except UserError as error:
        raise UserError(f"{folder / CONFIG} {error}; choose another VQGAN.") from error
    return shape


def load(folder: Path, grid: int = 16, black: int = -1) -> VQGAN:
    """The VQModel that diffusers has saved in `folder`."""
    shape, path = read_shape(folder), folder / WEIGHTS
    if not path.is_file():
        raise UserError(
            f"{folder} has no {WEIGHTS}. Pickled weights are never opened: call save_pretrained."
        )
    try:
        with safetensors.safe_open(path, "numpy") as file:
            weights = {name: file.get_tensor(name).astype("f4") for name in file.offset_keys()}
        if wrong := [name for name in weights if not np.isfinite(weights[name]).all()]:
            raise UserError(f"has a number that is not finite in its weight {wrong[0]}")
        return VQGAN(weights, shape, grid, black)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} does not open ({error}); fetch it again.") from error
    except UserError as error:
        raise UserError(f"{path} {error}; choose another VQGAN.") from error
