"""Compute the tiles of ring_attention.py with the TPU's splash kernel, for long context."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax import Array, lax
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as library
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask as masks

from plaintrain.nn.ring_attention import Kernel, Mask


def _with_mask(function: Any, mask: Mask) -> Any:
    """Call `function` with the tile's mask. A kernel is built for one mask, so a cond chooses."""
    segment_ids = library.SegmentIds(mask.q_segments_T, mask.k_segments_S)
    if mask.diagonal is False:
        return function(masks.FullMask, segment_ids)
    causal = partial(function, masks.CausalMask)
    full = partial(function, masks.FullMask)
    return lax.cond(mask.diagonal, causal, full, segment_ids)


def _forward(build: Callable, q: Array, k: Array, v: Array, mask: Mask) -> Any:
    """Return one tile's output and the log-sum-exp of its scores."""

    def run(make_mask: Any, segment_ids: Any) -> tuple[Array, Array]:
        splash = build(q, k, make_mask, save_residuals=True)
        out, (lse,) = splash(q, k, v, segment_ids)
        return out, lse

    return _with_mask(run, mask)


def _backward(
    build: Callable, q: Array, k: Array, v: Array, mask: Mask, *of_all_tiles: Array
) -> Any:
    """Return one tile's contribution to the gradients of q, k and v."""
    out, lse, d_out = of_all_tiles

    def run(make_mask: Any, segment_ids: Any) -> tuple[Array, Array, Array]:
        # No public function accepts an output and a log-sum-exp that also cover other tiles.
        splash = build(q, k, make_mask)
        saved = q, k, v, segment_ids, None, out, lse, splash.dq_mask_info, splash.dkv_mask_info
        return library._splash_attention_bwd(**splash.kwargs, res=saved, do=d_out)[3:6]

    return _with_mask(run, mask)


def kernel(build: Callable, multiple: Callable[[int], int]) -> Kernel:
    """Return the tile kernel, given attention.py's functions that build splash and pad for it."""
    return Kernel(partial(_forward, build), partial(_backward, build), multiple)
