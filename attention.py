"""Attention over packed rows, in the form that suits the device, and rotary positions."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from config import ModelConfig
from ring import attend_in_blocks
from tiles import MASKED

# B batch, T query length, S key length, H heads, K head width

KernelName = Literal["xla", "splash", "interpreted splash", "cudnn"]

_LONGEST_FOR_CUDNN = 8192  # It takes the documents' mask as a dense array.


def best_kernel(
    cfg: ModelConfig, device: Any, precision: str, length: int, ring: int
) -> KernelName:
    """The fused kernel that `device` has for rows of this `length`, else XLA's operations."""
    if device.platform == "tpu":  # Splash does not compile for v3, or in fp16.
        is_new = device.device_kind not in ("TPU v2", "TPU v3")
        return "splash" if is_new and precision == "bf16" else "xla"
    K, generation = cfg.width // cfg.heads, str(getattr(device, "compute_capability", ""))
    is_ampere = "NVIDIA" in device.device_kind and float(generation or 0) >= 8
    fits = K % 8 == 0 and K <= 128 and length <= _LONGEST_FOR_CUDNN and ring == 1
    return "cudnn" if is_ampere and fits and precision in ("bf16", "fp16") else "xla"


def attend(
    q_BTHK: Array,
    k_BSHK: Array,
    v_BSHK: Array,
    q_segments_BT: Array,
    k_segments_BS: Array,
    *,
    causal: bool,
    block: int = 0,
    ring: int = 1,
    kernel: KernelName = "xla",
) -> Array:
    """Each query attends to the keys of its own segment; if `causal`, to none after itself.

    Keys and values may have fewer heads than the queries. Neighbouring query heads then share one.
    Only XLA's form, on one device, of rows within a `block` (0: any) has all scores at once. The
    others give padding, which is segment 0, some finite output of their own.
    """
    arrays = q_BTHK, k_BSHK, v_BSHK, q_segments_BT, k_segments_BS
    longest = max(q_BTHK.shape[1], k_BSHK.shape[1])
    if kernel.endswith("splash"):
        import splash

        interpret = kernel != "splash"
        if ring == 1 and longest <= splash.LONGEST:
            return splash.attend(*arrays, causal=causal, interpret=interpret)
        tile = splash.as_tiles(interpret=interpret)
        return attend_in_blocks(
            *arrays, causal=causal, block=splash.LONGEST, ring=ring, kernel=tile
        )
    if ring == 1 and kernel == "cudnn":
        return _cudnn(*arrays, causal)
    if ring > 1 or 0 < block < longest:
        return attend_in_blocks(*arrays, causal=causal, block=block or longest, ring=ring)
    return _dense(*arrays, causal)


def _cudnn(
    q_BTHK: Array,
    k_BSHK: Array,
    v_BSHK: Array,
    q_segments_BT: Array,
    k_segments_BS: Array,
    causal: bool,
) -> Array:
    def even(x: Array) -> Array:  # With a mask, its backward pass takes no other lengths.
        return jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), *[(0, 0)] * (x.ndim - 2)])

    q_segments_BT1, k_segments_B1S = even(q_segments_BT)[:, :, None], even(k_segments_BS)[:, None]
    # Padding sees everything, so that no query is left without a key.
    visible_B1TS = ((q_segments_BT1 == k_segments_B1S) | (q_segments_BT1 == 0))[:, None]
    q, k, v = map(even, (q_BTHK, k_BSHK, v_BSHK))
    y_BTHK = jax.nn.dot_product_attention(
        q, k, v, mask=visible_B1TS, is_causal=causal, implementation="cudnn"
    )
    return y_BTHK[:, : q_BTHK.shape[1]]


def _dense(
    q_BTHK: Array,
    k_BSHK: Array,
    v_BSHK: Array,
    q_segments_BT: Array,
    k_segments_BS: Array,
    causal: bool,
) -> Array:
    visible_BTS = q_segments_BT[:, :, None] == k_segments_BS[:, None, :]
    if causal:
        visible_BTS = jnp.tril(visible_BTS)
    bias_B1TS = jnp.where(visible_BTS, 0, MASKED)[:, None]

    q_BHTK, k_BHSK, v_BHSK = (x.swapaxes(1, 2) for x in (q_BTHK, k_BSHK, v_BSHK))
    k_BHSK, v_BHSK = (x.repeat(q_BHTK.shape[1] // x.shape[1], axis=1) for x in (k_BHSK, v_BHSK))
    q_BHTK *= q_BHTK.shape[-1] ** -0.5
    scores_BHTS = jnp.einsum("bhtk,bhsk->bhts", q_BHTK, k_BHSK, preferred_element_type=jnp.float32)
    probs_BHTS = jax.nn.softmax(scores_BHTS + bias_B1TS).astype(v_BHSK.dtype)
    return (probs_BHTS @ v_BHSK).swapaxes(1, 2)


def _frequencies(cfg: ModelConfig, head_width: int) -> np.ndarray:
    """How far each pair of features turns from one position to the next, in radians."""
    plain = cfg.rope_base ** -(np.arange(0, head_width, 2) / head_width)
    if cfg.rope_scaling != "llama3":
        return plain / cfg.rope_factor
    turns = plain * cfg.rope_original_positions / (2 * np.pi)
    kept = np.interp(turns, [cfg.rope_low_turns, cfg.rope_high_turns], [0, 1])
    return plain * (kept + (1 - kept) / cfg.rope_factor)


def rotate(cfg: ModelConfig, x_BTHK: Array, positions_BT: Array) -> Array:
    """RoPE, in float32. Feature i pairs with i + K/2, as in transformers' weights."""
    frequencies = _frequencies(cfg, x_BTHK.shape[-1]).astype(np.float32)
    angles = positions_BT[:, :, None, None].astype(jnp.float32) * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x_BTHK.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x_BTHK.dtype)
