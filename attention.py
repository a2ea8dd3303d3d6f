"""Attention over packed rows."""

import jax
import jax.numpy as jnp
from jax import Array

# B batch, T query length, S key length, H heads, K head width


def attend(
    q_BTHK: Array,
    k_BSHK: Array,
    v_BSHK: Array,
    q_segments_BT: Array,
    k_segments_BS: Array,
    *,
    causal: bool,
) -> Array:
    """Each query attends to the keys of its own segment; if `causal`, to none after itself."""
    visible_BTS = q_segments_BT[:, :, None] == k_segments_BS[:, None, :]
    if causal:
        visible_BTS = jnp.tril(visible_BTS)
    # Not -inf: a padding query may see no key at all, and its softmax would be NaN.
    bias_B1TS = jnp.where(visible_BTS, 0, -1e30)[:, None]

    q_BHTK, k_BHSK, v_BHSK = (x.swapaxes(1, 2) for x in (q_BTHK, k_BSHK, v_BSHK))
    q_BHTK *= q_BHTK.shape[-1] ** -0.5
    scores_BHTS = jnp.einsum("bhtk,bhsk->bhts", q_BHTK, k_BHSK, preferred_element_type=jnp.float32)
    probs_BHTS = jax.nn.softmax(scores_BHTS + bias_B1TS).astype(v_BHSK.dtype)
    return (probs_BHTS @ v_BHSK).swapaxes(1, 2)
