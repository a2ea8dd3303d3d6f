"""The faster forms of model.py's attention, and the choice between them.

Each takes its mask from `model.visible`, and stands in only while it computes what model.py says.
"""

import re
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Literal
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from config import ModelConfig, UserError
from plaintrain.nn import long_rows, tiles

# B batch, T query length, S key length, H heads, G heads of keys and values, K head width

KernelName = Literal["xla", "splash", "interpreted splash", "cudnn"]

_LONGEST_FOR_CUDNN = 8192  # It takes the mask as a dense array.
_WANTS_MASK_GRADIENT = "jax._src.cudnn.fused_attention_stablehlo.should_export_dbias"


def best_kernel(
    cfg: ModelConfig, device: Any, precision: str, length: int, ring: int
) -> KernelName:
    """The fused kernel that `device` has for rows of this `length`, else XLA's operations."""
    if device.platform == "tpu":  # Splash does not compile for v3, or in fp16.
        is_new = device.device_kind not in ("TPU v2", "TPU v3")
        return "splash" if is_new and precision == "bf16" else "xla"
    K, widest = cfg.head_size, 256 if generation(device) >= 9 else 128
    fits = K % 8 == 0 and widest >= K and length <= _LONGEST_FOR_CUDNN and ring == 1
    return "cudnn" if generation(device) >= 8 and fits and precision in ("bf16", "fp16") else "xla"


def generation(device: Any) -> float:
    """An NVIDIA card's compute capability: 8 for Ampere, 9 for Hopper. Other devices have 0."""
    is_nvidia = re.search("NVIDIA|Tesla|Quadro|GeForce|GRID", device.device_kind)
    return float(device.compute_capability) if is_nvidia else 0


def stored_with(*names: str) -> Callable[..., bool]:
    """The checkpoint policy that keeps what has one of these `names`, and attention's results."""
    named = jax.checkpoint_policies.save_only_these_names("attended", *names)
    # cuDNN's backward pass also needs the softmax's sums, which nothing outside JAX can name.
    return lambda op, *a, **k: op.name.startswith("dot_product_attention_fwd") or named(op, *a, **k)


def _faster(
    dense: Callable, mask: Callable, arrays: tuple, block: int, ring: int, kernel: KernelName
) -> Array:
    """`dense(mask, *arrays)` on every real query. Padding gets some finite output."""
    longest = max(x.shape[1] for x in arrays)
    reach = _reach(mask, ring * longest)
    programs = {str(jax.make_jaxpr(partial(f, mask))(*arrays)) for f in (dense, _as_they_compute)}
    if reach is None or len(programs) > 1:
        edit = "_dense_attention was edited" if reach else "visible looks across documents"
        if ring > 1:
            raise UserError(f"model.{edit}, which a ring cannot follow; leave --mesh.seq out.")
        warnings.warn(f"model.{edit}, so attention is dense, not fused or in tiles.", stacklevel=1)
        return dense(mask, *arrays)

    if kernel.endswith("splash"):
        from plaintrain.nn import splash

        interpret = kernel != "splash"
        if ring == 1 and longest <= splash.LONGEST:
            return splash.attend_whole(reach, *arrays, interpret=interpret)
        if reach.is_plain:  # It is built for one mask, and any other differs from tile to tile.
            tile = splash.as_tiles(interpret=interpret)
            return long_rows.attend(reach, *arrays, block=splash.LONGEST, ring=ring, kernel=tile)
    if ring == 1 and kernel == "cudnn":
        return _cudnn(reach, *arrays)
    return long_rows.attend(reach, *arrays, block=block, ring=ring)


def _reach(mask: Callable, length: int) -> tiles.Reach | None:
    """What `mask` does in a row of `length`. None if it lets one document see another."""

    def within(same_document: bool, distance: np.ndarray) -> np.ndarray:
        with jax.ensure_compile_time_eval():
            return np.asarray(mask(np.full(distance.shape, same_document), distance), bool)

    distances = np.arange(1 - length, length, dtype=np.int32)
    if within(False, distances).any():
        return None
    seen = distances[within(True, distances)]
    nearest, farthest = int(seen.min(initial=length)), int(seen.max(initial=-length))
    is_plain = nearest in (0, 1 - length) and len(seen) == length - nearest
    return tiles.Reach(mask, partial(within, True), nearest, farthest, is_plain)


def _as_they_compute(
    mask: Callable, q: Array, k: Array, v: Array, q_segments: Array, k_segments: Array
) -> Array:
    """Never run. Once model.py's attention traces to another program, the forms above step aside.

    To keep them after an edit there, make it in each of them, and then here.
    """
    (_, T, H, K), (_, S, G, _) = q.shape, k.shape
    same_document = q_segments[:, :, None] == k_segments[:, None, :]
    visible = mask(same_document, jnp.arange(T)[:, None] - jnp.arange(S))
    bias = jnp.where(visible, 0, tiles.MASKED)[:, None]
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    k, v = (x.repeat(H // G, axis=1) for x in (k, v))
    scores = jnp.einsum("bhtk,bhsk->bhts", q * K**-0.5, k, preferred_element_type=jnp.float32)
    return (jax.nn.softmax(scores + bias).astype(v.dtype) @ v).swapaxes(1, 2)


def _cudnn(reach: tiles.Reach, *arrays: Array) -> Array:
    def padded(x: Array) -> Array:  # With a mask, its backward pass can give NaN at other lengths.
        return jnp.pad(x, [(0, 0), (0, -x.shape[1] % 128), *[(0, 0)] * (x.ndim - 2)])

    q_BTHK, k_BSGK, v_BSGK, q_segments_BT, k_segments_BS = map(padded, arrays)
    distance_TS = jnp.arange(q_BTHK.shape[1])[:, None] - jnp.arange(k_BSGK.shape[1])
    visible_BTS = reach.mask(q_segments_BT[:, :, None] == k_segments_BS[:, None], distance_TS)
    visible_BTS |= q_segments_BT[:, :, None] == 0  # So that no query is left without a key.
    options: Any = {"mask": visible_BTS[:, None], "is_causal": reach.nearest >= 0}
    # Before 0.11.1, JAX would have cuDNN compute the mask's gradient too.
    with mock.patch(_WANTS_MASK_GRADIENT, lambda *_: False, create=True):
        y = jax.nn.dot_product_attention(q_BTHK, k_BSGK, v_BSGK, **options, implementation="cudnn")
    return y[:, : arrays[0].shape[1]]
