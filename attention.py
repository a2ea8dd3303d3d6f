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

    q_BTHK = q_BTHK * q_BTHK.shape[-1] ** -0.5
    scores_BHTS = jnp.einsum("bthk,bshk->bhts", q_BTHK, k_BSHK, preferred_element_type=jnp.float32)
    # Not -inf: a padding query may see no key at all, and its softmax would be NaN.
    scores_BHTS = jnp.where(visible_BTS[:, None], scores_BHTS, -1e30)
    probs_BHTS = jax.nn.softmax(scores_BHTS).astype(v_BSHK.dtype)
    return jnp.einsum("bhts,bshk->bthk", probs_BHTS, v_BSHK)
