"""The TPU's fused attention kernel, for whole rows and as the tiles of a ring.

It takes scaled queries, one row at a time with the heads first, in lengths that 128 divides.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as library
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask as masks

from plaintrain.nn import long_rows

# B batch, T query length, S key length, H query heads, G key heads, K head width

# A longer row goes through long_rows.py, in tiles of this side. Unlike the kernel, that skips what
# lies between two documents.
LONGEST = 4096

_LANES, _BLOCK = 128, 512


def _block(length: int) -> int:
    """The kernel's own tile, for a length that 128 divides."""
    return max(size for size in range(_LANES, _BLOCK + 1, _LANES) if length % size == 0)


def _multiple(length: int) -> int:
    """What to pad a length to a multiple of, so that the kernel's tiles are not small."""
    return math.ceil(length / math.ceil(length / _BLOCK) / _LANES) * _LANES


def _kernel(q_HTK: Any, k_GSK: Any, mask_of: Callable, **options: Any) -> Any:
    (H, T, K), S = q_HTK.shape[-3:], k_GSK.shape[-2]
    queries, keys = _block(T), _block(S)
    # A TPU pads an array's last axis to 128, which would double heads of 64.
    layout = library.QKVLayout.SEQ_MINOR if K % _LANES else library.QKVLayout.HEAD_DIM_MINOR
    sizes = library.BlockSizes(
        block_q=queries,
        block_kv=keys,
        block_q_dkv=queries,
        block_kv_dkv=keys,
        # One backward kernel saves computing the scores twice, but writes a dq for each tile.
        use_fused_bwd_kernel=keys == S,
        block_q_dq=None if keys == S else queries,
        block_kv_dq=None if keys == S else keys,
        q_layout=layout,
        k_layout=layout,
        v_layout=layout,
    )
    mask = masks.MultiHeadMask([mask_of((T, S))] * H)
    return library.make_splash_mha_single_device(mask, block_sizes=sizes, **options)


def attend_whole(reach: long_rows.Reach, *arrays: Array, interpret: bool = False) -> Array:
    """Attention for q, k, v and the segments of queries and keys. `interpret` runs on a CPU."""

    def mask_of(shape: tuple[int, int]) -> Any:
        if reach.is_plain:
            return (masks.CausalMask if reach.nearest >= 0 else masks.FullMask)(shape)
        return masks.NumpyMask(reach.in_numpy(np.subtract(*np.indices(shape, np.int32))))

    def padded(x: Array) -> Array:
        padding = -x.shape[1] % _multiple(x.shape[1])
        return jnp.pad(x, [(0, 0), (0, padding), *[(0, 0)] * (x.ndim - 2)])

    _, T, _, K = arrays[0].shape
    q, k, v = (padded(x).swapaxes(1, 2) for x in (arrays[0] * K**-0.5, *arrays[1:3]))
    ids = library.SegmentIds(*(padded(x.astype(jnp.int32)) for x in arrays[3:5]))
    kernel = _kernel(q, k, mask_of, interpret=interpret, residual_checkpoint_name="attended")
    return jax.vmap(kernel)(q, k, v, ids).swapaxes(1, 2)[:, :T]


# --- As tiles ---


def _by_mask(function: Any, mask: long_rows.Mask) -> Any:
    """The kernel is built for its mask, so a causal one is a branch of its own."""
    ids = library.SegmentIds(mask.q_segments_T, mask.k_segments_S)
    if mask.diagonal is False:
        return function(masks.FullMask, ids)
    causal, full = partial(function, masks.CausalMask), partial(function, masks.FullMask)
    return lax.cond(mask.diagonal, causal, full, ids)


def _forward(interpret: bool, q: Array, k: Array, v: Array, mask: long_rows.Mask) -> Any:
    def run(mask_of: Any, ids: Any) -> tuple[Array, Array]:
        out, (lse,) = _kernel(q, k, mask_of, interpret=interpret, save_residuals=True)(q, k, v, ids)
        return out, lse

    return _by_mask(run, mask)


def _backward(
    interpret: bool, q: Array, k: Array, v: Array, mask: long_rows.Mask, *of_all_tiles: Array
) -> Any:
    out, lse, d_out = of_all_tiles

    def run(mask_of: Any, ids: Any) -> tuple[Array, Array, Array]:
        # No public function takes the output and the log-sum-exp of other tiles too.
        kernel = _kernel(q, k, mask_of, interpret=interpret)
        saved = q, k, v, ids, None, out, lse, kernel.dq_mask_info, kernel.dkv_mask_info
        return library._splash_attention_bwd(**kernel.kwargs, res=saved, do=d_out)[3:6]

    return _by_mask(run, mask)


def as_tiles(*, interpret: bool = False) -> long_rows.Kernel:
    """The kernel as long_rows.py takes it."""
    return long_rows.Kernel(partial(_forward, interpret), partial(_backward, interpret), _multiple)
