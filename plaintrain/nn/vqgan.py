"""A VQGAN without attention, such as the Large World Model's or a diffusers VQModel of that kind.

The encoder downsamples an image to a grid of vectors. Each vector's code is the index of the
nearest entry in a codebook. The decoder upsamples the codebook's entries back into pixels. The
weights keep the names that they have in diffusers.
"""

import hashlib
import math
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

# N frames, Y height, X width, C channels, G codes along a side, V codebook size,
# E dimension of a codebook entry

Weights = dict[str, Any]

CONFIG = "config.json"
WEIGHTS = "diffusion_pytorch_model.safetensors"
_CODEBOOK = "quantize.embedding.weight"
_FRAMES_PER_DEVICE = 8


class Shape(NamedTuple):
    """The network's sizes, with the names and the defaults that they have in diffusers."""

    block_out_channels: tuple[int, ...] = (64,)  # Each further level halves the resolution.
    layers_per_block: int = 1  # The decoder has one more layer per block.
    latent_channels: int = 3
    num_vq_embeddings: int = 256
    vq_embed_dim: int = 3
    norm_num_groups: int = 32


# --- The network ---


def _weight(w: Weights, name: str, *shape: int) -> Array:
    """Return a weight, after checking its shape. The caller puts the file's name in the error."""
    if name not in w or w[name].shape != shape:
        raise UserError(f"has no weight {name} of the shape {shape}, which its settings require")
    return w[name]


def _conv(w: Weights, name: str, x: Array, outputs: int, side: int = 3, stride: int = 1) -> Array:
    kernel = _weight(w, f"{name}.weight", outputs, x.shape[-1], side, side)
    padding = [(0, 1) if stride == 2 else (side // 2, side // 2)] * 2
    layouts = "NHWC", "OIHW", "NHWC"
    y = lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=layouts, precision="highest"
    )
    return y + _weight(w, f"{name}.bias", outputs)


def _norm_silu(w: Weights, shape: Shape, name: str, x_NYXC: Array) -> Array:
    """Apply GroupNorm and then SiLU."""
    N, Y, X, C = x_NYXC.shape
    groups = x_NYXC.reshape(N, Y * X, shape.norm_num_groups, -1)
    groups -= groups.mean((1, 3), keepdims=True)
    groups *= lax.rsqrt(jnp.square(groups).mean((1, 3), keepdims=True) + 1e-6)
    scale_C = _weight(w, f"{name}.weight", C)
    bias_C = _weight(w, f"{name}.bias", C)
    return jax.nn.silu(groups.reshape(N, Y, X, C) * scale_C + bias_C)


def _resnets(w: Weights, shape: Shape, name: str, x: Array, outputs: int, count: int) -> Array:
    """Apply `count` residual blocks."""
    for number in range(count):
        block = f"{name}.resnets.{number}"
        y = _conv(w, f"{block}.conv1", _norm_silu(w, shape, f"{block}.norm1", x), outputs)
        y = _conv(w, f"{block}.conv2", _norm_silu(w, shape, f"{block}.norm2", y), outputs)
        if x.shape != y.shape:
            x = _conv(w, f"{block}.conv_shortcut", x, outputs, side=1)
        x = y + x
    return x


def to_codes(w: Weights, shape: Shape, pixels_NYX3: Array) -> Array:
    """Return the codes, (N, G, G), of pixels in the range that the VQGAN was trained on.

    A code is -1 where the computation was not finite.
    """
    levels = shape.block_out_channels
    x = _conv(w, "encoder.conv_in", pixels_NYX3, levels[0])
    for level, C in enumerate(levels):
        name = f"encoder.down_blocks.{level}"
        x = _resnets(w, shape, name, x, C, shape.layers_per_block)
        if level + 1 < len(levels):
            x = _conv(w, f"{name}.downsamplers.0.conv", x, C, stride=2)
    x = _resnets(w, shape, "encoder.mid_block", x, levels[-1], 2)
    x = _norm_silu(w, shape, "encoder.conv_norm_out", x)
    x = _conv(w, "encoder.conv_out", x, shape.latent_channels)
    x_NGGE = _conv(w, "quant_conv", x, shape.vq_embed_dim, side=1)
    codebook_VE = _weight(w, _CODEBOOK, shape.num_vq_embeddings, shape.vq_embed_dim)
    products_NGGV = jnp.matmul(x_NGGE, codebook_VE.T, precision="highest")
    # These squared distances leave out |x|^2, which is the same for every entry.
    distances_NGGV = jnp.square(codebook_VE).sum(-1) - 2 * products_NGGV
    return jnp.where(jnp.isfinite(distances_NGGV).all(-1), distances_NGGV.argmin(-1), -1)


def to_pixels(w: Weights, shape: Shape, codes_NGG: Array) -> Array:
    """Decode codes into pixels, (N, Y, X, 3)."""
    levels = shape.block_out_channels[::-1]
    x_NGGE = jnp.asarray(w[_CODEBOOK])[codes_NGG]
    x = _conv(w, "post_quant_conv", x_NGGE, shape.latent_channels, side=1)
    x = _conv(w, "decoder.conv_in", x, levels[0])
    x = _resnets(w, shape, "decoder.mid_block", x, levels[0], 2)
    for level, C in enumerate(levels):
        name = f"decoder.up_blocks.{level}"
        x = _resnets(w, shape, name, x, C, shape.layers_per_block + 1)
        if level + 1 < len(levels):
            x = _conv(w, f"{name}.upsamplers.0.conv", x.repeat(2, 1).repeat(2, 2), C)
    return _conv(w, "decoder.conv_out", _norm_silu(w, shape, "decoder.conv_norm_out", x), 3)


# --- Encoding and decoding frames ---


@dataclass(frozen=True, eq=False)
class VQGAN:
    """An alternative to a k-means codebook. A frame is cropped square and gets `grid`**2 codes."""

    weights: Weights  # float32, in numpy
    shape: Shape
    grid: int
    black: int = -1  # the pixel value that the network takes for black; white is 1
    aspect = 1.0

    def __post_init__(self) -> None:
        """Check the name and the shape of each weight, by tracing the network."""
        pixels = jax.ShapeDtypeStruct((1, self.side, self.side, 3), jnp.float32)
        trace = jax.make_jaxpr(lambda w, x: to_pixels(w, self.shape, to_codes(w, self.shape, x)))
        jaxpr = trace(self.weights, pixels).jaxpr
        used = {id(variable) for equation in jaxpr.eqns for variable in equation.invars}
        for name, variable in zip(sorted(self.weights), jaxpr.invars, strict=False):
            if id(variable) not in used:
                raise UserError(f"has the weight {name}, which its settings do not use")

    def __len__(self) -> int:
        return self.shape.num_vq_embeddings

    @property
    def side(self) -> int:
        """Return a frame's height and width in pixels."""
        return self.grid * 2 ** (len(self.shape.block_out_channels) - 1)

    @cached_property
    def digest(self) -> str:
        """Return a hash that two VQGANs share if their codes have the same meaning."""
        hashed = hashlib.sha256(repr((tuple(self.shape), self.grid, self.black)).encode())
        for name in sorted(self.weights):
            hashed.update(self.weights[name].data)
        return hashed.hexdigest()[:24]

    @cached_property
    def _on_devices(self) -> tuple[Weights, NamedSharding]:
        """Return the weights, replicated on this host's devices, and the sharding of a batch."""
        mesh = Mesh(np.array(jax.local_devices()), "frames")
        weights = jax.device_put(self.weights, NamedSharding(mesh, P()))
        return weights, NamedSharding(mesh, P("frames"))

    def _in_batches(self, function: Callable, inputs: np.ndarray) -> np.ndarray:
        """Apply `to_codes` or `to_pixels` to all frames, in batches split over the devices."""
        weights, sharding = self._on_devices
        devices = jax.local_device_count()
        batch_size = devices * min(_FRAMES_PER_DEVICE, math.ceil(len(inputs) / devices))
        count = math.ceil(len(inputs) / batch_size)
        # np.resize fills the last batch by repeating frames.
        batches = np.resize(inputs, (count, batch_size, *inputs.shape[1:]))
        compiled = jax.jit(function, static_argnames="shape")
        outputs = [compiled(weights, self.shape, jax.device_put(x, sharding)) for x in batches]
        result = np.concatenate(outputs)[: len(inputs)]
        if not np.isfinite(result).all() or (function is to_codes and result.min() < 0):
            raise UserError("the VQGAN computes numbers that are not finite; choose another.")
        return result

    def encode(self, frames: np.ndarray) -> np.ndarray:
        """Return the codes, (N, G * G), of frames that are (N, side, side, 3) uint8."""
        pixels = frames.astype(np.float32) / (255 / (1 - self.black)) + self.black
        return self._in_batches(to_codes, pixels).reshape(len(frames), -1)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """Decode `codes` into frames that are (N, side, side, 3) uint8."""
        pixels = self._in_batches(to_pixels, np.reshape(codes, (-1, self.grid, self.grid)))
        return ((pixels - self.black) * 255 / (1 - self.black)).round().clip(0, 255).astype("u1")


# --- diffusers' folders ---


def shape_of(settings: dict[str, Any]) -> Shape:
    """Return the sizes that a diffusers config gives, after checking them."""
    sizes: Any = {key: settings.get(key, default) for key, default in Shape._field_defaults.items()}
    sizes["vq_embed_dim"] = settings.get("vq_embed_dim") or sizes["latent_channels"]
    for key, value in sizes.items():
        numbers = value if key == "block_out_channels" else [value]
        is_list = isinstance(numbers, list | tuple) and numbers
        if not (is_list and all(type(number) is int and number > 0 for number in numbers)):
            raise UserError(f"has {key} = {value!r:.60}, which is not a valid size")
    sizes["block_out_channels"] = tuple(sizes["block_out_channels"])
    shape = Shape(**sizes)
    if any(C % shape.norm_num_groups for C in shape.block_out_channels):
        raise UserError("has a norm_num_groups that does not divide its block_out_channels")
    return shape


def read_shape(folder: Path) -> Shape:
    """Return the sizes of the VQModel in `folder`. Raise an error if this file cannot run it."""
    defaults = {"act_fn": "silu", "norm_type": "group", "in_channels": 3, "out_channels": 3}
    blocks = {"down_block_types": ["DownEncoderBlock2D"], "up_block_types": ["UpDecoderBlock2D"]}
    settings = defaults | blocks | {"mid_block_add_attention": True} | read_object(folder / CONFIG)
    try:
        shape = shape_of(settings)
        supported = {"_class_name": "VQModel", "mid_block_add_attention": False} | defaults
        supported |= {key: kind * len(shape.block_out_channels) for key, kind in blocks.items()}
        for key, value in supported.items():
            require(settings, key, value)
    except UserError as error:
        raise UserError(f"{folder / CONFIG} {error}; choose another VQGAN.") from error
    return shape


def load(folder: Path, grid: int = 16, black: int = -1) -> VQGAN:
    """Load the VQModel that diffusers has saved in `folder`."""
    shape = read_shape(folder)
    path = folder / WEIGHTS
    if not path.is_file():
        raise UserError(
            f"{folder} has no {WEIGHTS}. Pickled weights are never opened: call save_pretrained."
        )
    try:
        with safetensors.safe_open(path, "numpy") as file:
            weights = {name: file.get_tensor(name).astype("f4") for name in file.offset_keys()}
        not_finite = [name for name in weights if not np.isfinite(weights[name]).all()]
        if not_finite:
            raise UserError(f"has a number that is not finite in its weight {not_finite[0]}")
        return VQGAN(weights, shape, grid, black)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} does not open ({error}); download it again.") from error
    except UserError as error:
        raise UserError(f"{path} {error}; choose another VQGAN.") from error
