"""The TPU's splash kernel as one tile of ring_attention.py, for long sequences and rings."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax import Array, lax
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as library
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask as masks

from plaintrain.nn.ring_attention import Kernel, Mask


def _with_mask(function: Any, mask: Mask) -> Any:
    """Call `function` with the tile's mask. A kernel has one mask, so causal is a branch."""
    segment_ids = library.SegmentIds(mask.q_segments_T, mask.k_segments_S)
    if mask.diagonal is False:
        return function(masks.FullMask, segment_ids)
    causal = partial(function, masks.CausalMask)
    full = partial(function, masks.FullMask)
    return lax.cond(mask.diagonal, causal, full, segment_ids)


def _forward(build: Callable, q: Array, k: Array, v: Array, mask: Mask) -> Any:
    def run(make_mask: Any, segment_ids: Any) -> tuple[Array, Array]:
        out, (lse,) = build(q, k, make_mask, save_residuals=True)(q, k, v, segment_ids)
        return out, lse

    return _with_mask(run, mask)


def _backward(
    build: Callable, q: Array, k: Array, v: Array, mask: Mask, *of_all_tiles: Array
) -> Any:
    out, lse, d_out = of_all_tiles

    def run(make_mask: Any, segment_ids: Any) -> tuple[Array, Array, Array]:
        # No public function takes the output and the log-sum-exp of other tiles too.
        built = build(q, k, make_mask)
        saved = q, k, v, segment_ids, None, out, lse, built.dq_mask_info, built.dkv_mask_info
        return library._splash_attention_bwd(**built.kwargs, res=saved, do=d_out)[3:6]

    return _with_mask(run, mask)


def kernel(build: Callable, multiple: Callable[[int], int]) -> Kernel:
    """Return the tile kernel, given attention.py's functions that build splash and pad for it."""
    return Kernel(partial(_forward, build), partial(_backward, build), multiple)
