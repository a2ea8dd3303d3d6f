"""Fused attention: splash on a TPU and cuDNN on a GPU, and the choice between them.

model.py defines attention by `visible` and `score`. The fused kernels follow any `visible` that
stays within a document. An edited `score` needs the tiles of plaintrain/nn/ring_attention.py.
"""

import math
import re
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, Literal, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plaintrain.nn import ring_attention
from plaintrain.nn.ring_attention import Pattern
from plaintrain.settings import ModelConfig, UserError

# B batch, T query length, S key length, H query heads, G key/value heads, K head dimension

KernelName = Literal["xla", "splash", "interpreted splash", "cudnn"]
Kind = Literal["causal", "bidirectional", "cross"]

_LONGEST_FOR_CUDNN = 8192  # cuDNN takes the mask as a dense array.
_LONGEST_FOR_SPLASH = 4096  # Longer sequences are tiled, which skips the work between documents.

# --- The device ---


def on_tpu() -> bool:
    """Return whether the code that is being traced is for a TPU. This also holds under --plan."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]
    return device.device_kind.startswith("TPU")


def compute_capability(device: Any) -> float:
    """Return a GPU's compute capability: 8 for Ampere, 9 for Hopper, 0 if it is not NVIDIA's."""
    is_nvidia = re.search("NVIDIA|Tesla|Quadro|GeForce|GRID", device.device_kind)
    return float(device.compute_capability) if is_nvidia else 0


def best_kernel(
    cfg: ModelConfig, device: Any, precision: str, length: int, ring: int
) -> KernelName:
    """Return the fused kernel that `device` has for sequences of this `length`, or else "xla"."""
    if device.platform == "tpu":  # Splash does not compile for v2 and v3, or in fp16.
        is_new = device.device_kind not in ("TPU v2", "TPU v3")
        return "splash" if is_new and precision == "bf16" else "xla"
    if compute_capability(device) < 8 or precision not in ("bf16", "fp16"):
        return "xla"
    largest_head = 256 if compute_capability(device) >= 9 else 128
    head_fits = cfg.head_size % 8 == 0 and cfg.head_size <= largest_head
    return "cudnn" if head_fits and length <= _LONGEST_FOR_CUDNN and ring == 1 else "xla"


# --- From model.py's definition to a kernel ---


class Definition(NamedTuple):
    """Attention as model.py defines it."""

    cfg: ModelConfig
    kind: Kind
    visible: Callable
    score: Callable

    def mask(self, same_document: Any, distance: Any) -> Any:
        """Return whether a query may attend to a key. In cross-attention, every distance is 0."""
        if self.kind == "cross":
            distance = distance * 0
        return self.visible(self.cfg, same_document, distance, causal=self.kind == "causal")

    def scored(self, product: Any, head: Any, distance: Any) -> Any:
        """Return the softmax's input. In cross-attention, every distance is 0."""
        if self.kind == "cross":
            distance = distance * 0
        return self.score(self.cfg, product, head, distance)


def _find_pattern(definition: Definition, length: int) -> Pattern | None:
    """Evaluate the definition at every distance. Return None if documents can see each other."""

    def mask_in_numpy(distance: np.ndarray, same_document: bool = True) -> np.ndarray:
        with jax.ensure_compile_time_eval():
            mask = definition.mask(np.full(distance.shape, same_document), distance)
            return np.asarray(mask, bool)

    distances = np.arange(1 - length, length, dtype=np.int32)
    if mask_in_numpy(distances, same_document=False).any():
        return None
    visible = distances[mask_in_numpy(distances)]
    nearest = int(visible.min(initial=length))
    farthest = int(visible.max(initial=-length))
    # A plain mask is the causal mask or the full mask.
    is_plain = nearest in (0, 1 - length) and len(visible) == length - nearest

    products = np.array([-300, 0.3, 300], np.float32)[:, None, None]
    heads = np.arange(definition.cfg.heads)[:, None]
    scores = definition.scored(products, heads, distances[:: len(distances) // 4096 + 1])
    score = None if np.all(scores == products) else definition.scored
    return Pattern(definition.mask, mask_in_numpy, score, nearest, farthest, is_plain)


@cache
def _pattern(definition: Definition, length: int) -> Pattern | None:
    with ThreadPoolExecutor(1) as thread:  # A new thread is outside the step that is being traced.
        return thread.submit(_find_pattern, definition, length).result()


def faster_form(
    definition: Definition, kernel: KernelName, ring: int, length: int
) -> Callable | None:
    """Return a function of q, k, v, their segment ids and the head numbers, or None for dense.

    That function's output for padding tokens is arbitrary.
    """
    pattern = _pattern(definition, ring * length)
    if pattern is None:
        cause = "model.visible looks across documents"
        if ring > 1:
            raise UserError(f"{cause}, which ring attention cannot follow; leave --mesh.seq out.")
        warnings.warn(f"{cause}, so attention is dense, not fused or tiled.", stacklevel=1)
        return None

    tiled = partial(ring_attention.attend, pattern, ring=ring)
    if pattern.score and kernel != "xla":
        warnings.warn("model.score was edited, so attention is tiled, not fused.", stacklevel=1)
    elif kernel == "cudnn" and ring == 1:
        return partial(cudnn, pattern)
    elif kernel.endswith("splash"):
        interpret = kernel == "interpreted splash"
        if ring == 1 and length <= _LONGEST_FOR_SPLASH:
            return partial(splash, pattern, interpret=interpret)
        if pattern.is_plain:  # The kernel is built for one mask, so all tiles must share it.
            from plaintrain.nn import splash_tiles

            tiles = splash_tiles.kernel(
                partial(_splash_kernel, interpret=interpret), _splash_multiple
            )
            return partial(tiled, block=_LONGEST_FOR_SPLASH, kernel=tiles)
    return partial(tiled, block=definition.cfg.attention_block)


def _pad_sequences(x: Array, multiple: int) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[1] = 0, -x.shape[1] % multiple
    return jnp.pad(x, widths)


# --- cuDNN, on a GPU ---

_WANTS_MASK_GRADIENT = "jax._src.cudnn.fused_attention_stablehlo.should_export_dbias"


def cudnn(pattern: Pattern, *arrays: Array) -> Array:
    """Attend with cuDNN's flash attention, given q, k, v and their segment ids."""
    # With a mask, cuDNN's backward pass can give NaN unless the length is a multiple of 128.
    q_BTHK, k_BSGK, v_BSGK, q_segments_BT, k_segments_BS = (
        _pad_sequences(x, 128) for x in arrays[:5]
    )
    distance_TS = jnp.arange(q_BTHK.shape[1])[:, None] - jnp.arange(k_BSGK.shape[1])
    visible_BTS = pattern.mask(q_segments_BT[:, :, None] == k_segments_BS[:, None], distance_TS)
    visible_BTS |= q_segments_BT[:, :, None] == 0  # No query may be left without a key.
    # Before 0.11.1, JAX would have cuDNN compute the mask's gradient too.
    with mock.patch(_WANTS_MASK_GRADIENT, lambda *_: False, create=True):
        y_BTHK = jax.nn.dot_product_attention(
            q_BTHK,
            k_BSGK,
            v_BSGK,
            mask=visible_BTS[:, None],
            is_causal=pattern.nearest >= 0,
            implementation="cudnn",
        )
    return y_BTHK[:, : arrays[0].shape[1]]


# --- Splash, on a TPU ---
#
# Splash takes one sequence at a time, with the heads first and a multiple of 128 tokens. It expects
# queries that are already scaled.
# Pallas is slow to import, so these functions import it themselves.

_LANES = 128
_SPLASH_BLOCK = 512


def _splash_block(length: int) -> int:
    """Return the largest block size that divides `length`."""
    return max(size for size in range(_LANES, _SPLASH_BLOCK + 1, _LANES) if length % size == 0)


def _splash_multiple(length: int) -> int:
    """Return the multiple to pad `length` to, so that the kernel's blocks are not small."""
    blocks = math.ceil(length / _SPLASH_BLOCK)
    return math.ceil(length / blocks / _LANES) * _LANES


def _splash_kernel(q_HTK: Any, k_GSK: Any, make_mask: Callable, **options: Any) -> Any:
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    H, T, K = q_HTK.shape[-3:]
    S = k_GSK.shape[-2]
    q_block = _splash_block(T)
    kv_block = _splash_block(S)
    # One backward kernel saves computing the scores twice, but writes a dq for each block of keys.
    is_fused = kv_block == S
    # A TPU pads an array's last axis to 128, which would double a head dimension of 64.
    layout = library.QKVLayout.SEQ_MINOR if K % _LANES else library.QKVLayout.HEAD_DIM_MINOR
    sizes = library.BlockSizes(
        block_q=q_block,
        block_kv=kv_block,
        block_q_dkv=q_block,
        block_kv_dkv=kv_block,
        use_fused_bwd_kernel=is_fused,
        block_q_dq=None if is_fused else q_block,
        block_kv_dq=None if is_fused else kv_block,
        q_layout=layout,
        k_layout=layout,
        v_layout=layout,
    )
    mask = library.MultiHeadMask([make_mask((T, S))] * H)
    return library.make_splash_mha_single_device(mask, block_sizes=sizes, **options)


def splash(pattern: Pattern, *arrays: Array, interpret: bool = False) -> Array:
    """Attend with splash, given q, k, v and their segment ids. `interpret` runs it on a CPU."""
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    def make_mask(shape: tuple[int, int]) -> Any:
        if not pattern.is_plain:
            distance_TS = np.subtract(*np.indices(shape, np.int32))
            return library.NumpyMask(pattern.in_numpy(distance_TS))
        return library.CausalMask(shape) if pattern.nearest >= 0 else library.FullMask(shape)

    def padded(x: Array) -> Array:
        return _pad_sequences(x, _splash_multiple(x.shape[1]))

    q_BTHK, k_BSGK, v_BSGK, *segments = arrays[:5]
    _, T, _, K = q_BTHK.shape
    q, k, v = (padded(x).swapaxes(1, 2) for x in (q_BTHK * K**-0.5, k_BSGK, v_BSGK))
    segment_ids = library.SegmentIds(*(padded(x.astype(jnp.int32)) for x in segments))
    kernel = _splash_kernel(
        q, k, make_mask, interpret=interpret, residual_checkpoint_name="attended"
    )
    return jax.vmap(kernel)(q, k, v, segment_ids).swapaxes(1, 2)[:, :T]
