"""Long context in linear memory: exact attention in tiles, on one device or around a ring.

Queries and keys are cut into blocks, and each pair of blocks that is not fully masked is one tile.
As in FlashAttention, an online softmax merges the tiles, and the backward pass recomputes them from
the stored log-sum-exp.

In a ring, the queries stay and the keys and values travel. A sequence is cut into twice as many
pieces as there are devices, and each device takes one from the front and its mirror image from the
back. Under a causal mask, all devices then have the same work in every turn:

    pieces   0 1 2 3 4 5 6 7
    device   0 1 2 3 3 2 1 0
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

# --- One tile: a block of scaled queries, (H, T, K), against one of keys, (G, S, K) ---

# T queries, S keys, H query heads, G key heads, R query heads for each of those, K head width

MASKED = -1e30  # Not -inf: a query may see no key at all, and its softmax would be NaN.

_product = partial(jnp.einsum, preferred_element_type=jnp.float32)


class Pattern(NamedTuple):
    """An attention pattern: `model.visible`, `model.score`, and which distances are visible."""

    mask: Callable  # from whether query and key share a document, and their distance
    in_numpy: Callable  # from the distance alone
    score: Callable | None  # from a product, a head and a distance; None if it is the product
    nearest: int  # No visible key is at a lower distance, so from 0 on the mask is causal.
    farthest: int
    is_plain: bool  # whether a query sees its whole document, or exactly the part up to itself


class Mask(NamedTuple):
    """One tile's mask. If the pattern is plain, the first three fields determine it."""

    q_segments_T: Any
    k_segments_S: Any
    diagonal: Any  # whether it is causal within this tile
    visible_TS: Any = None
    score: Callable = lambda products_HTS: products_HTS


class Kernel(NamedTuple):
    """A way to compute tiles."""

    # From q, k, v and a mask, to the output and the scores' log-sum-exp, (H, T).
    forward: Callable[..., tuple[Array, Array]]
    # From those, the output and log-sum-exp over all tiles and the output's gradient,
    # to this tile's share of the gradients of q, k and v.
    backward: Callable[..., tuple[Array, Array, Array]]
    multiple: Callable[[int], int] = lambda _: 1  # from a length, what to pad it to a multiple of


def _scores(mask: Mask, products_GRTS: Array) -> Array:
    scores_HTS = mask.score(products_GRTS.reshape(-1, *products_GRTS.shape[2:]))
    # Twice as low, so that a masked key has no weight even beside a log-sum-exp of nothing.
    return jnp.where(mask.visible_TS, scores_HTS.reshape(products_GRTS.shape), 2 * MASKED)


def _grouped(x: Array, k_GSK: Array) -> Array:
    return x.reshape(len(k_GSK), -1, *x.shape[1:])


def _tile_forward(q_HTK: Array, k_GSK: Array, v_GSK: Array, mask: Mask) -> tuple[Array, Array]:
    scores_GRTS = _scores(mask, _product("grtk,gsk->grts", _grouped(q_HTK, k_GSK), k_GSK))
    best_GRT1 = scores_GRTS.max(-1, keepdims=True)
    odds_GRTS = jnp.exp(scores_GRTS - best_GRT1)
    total_GRT1 = odds_GRTS.sum(-1, keepdims=True)
    out_GRTK = _product("grts,gsk->grtk", odds_GRTS.astype(v_GSK.dtype), v_GSK) / total_GRT1
    return out_GRTK.reshape(q_HTK.shape), (best_GRT1 + jnp.log(total_GRT1)).reshape(len(q_HTK), -1)


def _tile_backward(
    q_HTK: Array, k_GSK: Array, v_GSK: Array, mask: Mask, *of_all_tiles: Array
) -> tuple[Array, Array, Array]:
    q_GRTK, out_GRTK, lse_GRT, d_out_GRTK = (_grouped(x, k_GSK) for x in (q_HTK, *of_all_tiles))
    scores_GRTS, pull_back = jax.vjp(
        partial(_scores, mask), _product("grtk,gsk->grts", q_GRTK, k_GSK)
    )
    probs_GRTS = jnp.exp(scores_GRTS - lse_GRT[..., None])
    d_probs_GRTS = _product("grtk,gsk->grts", d_out_GRTK, v_GSK)
    expected_GRT1 = (out_GRTK.astype(jnp.float32) * d_out_GRTK).sum(-1, keepdims=True)
    d_scores_GRTS = pull_back(probs_GRTS * (d_probs_GRTS - expected_GRT1))[0].astype(q_HTK.dtype)
    return (
        _product("grts,gsk->grtk", d_scores_GRTS, k_GSK).reshape(q_HTK.shape),
        _product("grts,grtk->gsk", d_scores_GRTS, q_GRTK),
        _product("grts,grtk->gsk", probs_GRTS.astype(q_HTK.dtype), d_out_GRTK),
    )


PLAIN = Kernel(_tile_forward, _tile_backward)  # XLA's own operations, for any device


# B batch, T a device's length, M its blocks, C tokens in a block, H heads, K head width

# --- A device's part of a sequence ---


def _pieces(ring: int) -> Array:
    """Return the numbers of this device's pieces of the sequence."""
    if ring == 1:
        return jnp.zeros(1, int)
    device = lax.axis_index("seq")
    return jnp.stack([device, 2 * ring - 1 - device])


def indexes(count: int, ring: int) -> Array:
    """Return the index, in the whole sequence, of each of this device's `count` tokens."""
    pieces = _pieces(ring)
    each = count // len(pieces)
    return (pieces[:, None] * each + jnp.arange(each)).ravel()


def own_part(rows: Any, ring: int) -> Any:
    """Return this device's tokens of whole sequences, padded if the length does not divide."""

    def take(x_BT: Array) -> Array:
        x_BT = jnp.pad(x_BT, [(0, 0), (0, -x_BT.shape[1] % (2 * ring))])
        return x_BT.reshape(len(x_BT), 2 * ring, -1)[:, _pieces(ring)].reshape(len(x_BT), -1)

    return jax.tree.map(take, rows) if ring > 1 else rows


def in_chunks(function: Callable[..., Array], chunk: int, *rows: Array) -> Array:
    """Apply a per-token `function` to arrays of shape (B, T, ...), `chunk` positions at a time.

    The backward pass recomputes each chunk, so only one chunk's activations exist at once.
    """
    B, T = rows[0].shape[:2]
    if chunk >= T:
        return function(*rows)
    count = math.ceil(T / chunk)

    def chunked(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -T % count), (0, 0)], mode="edge")
        return x.reshape(B, count, -1, x.shape[-1]).swapaxes(0, 1)

    each = jax.checkpoint(lambda parts: function(*parts), prevent_cse=False)
    y = lax.map(each, tuple(map(chunked, rows)))
    return y.swapaxes(0, 1).reshape(B, -1, y.shape[-1])[:, :T]


# --- Tiles, and turns of the ring ---


class _Plan(NamedTuple):
    pattern: Pattern
    ring: int
    kernel: Kernel


class _Labels(NamedTuple):
    """What decides which blocks see which."""

    segments_BMC: Array
    places_MC: Array  # in the whole row
    heads_H: Array | None = None  # in the whole model


def _needed(queries: _Labels, keys: _Labels, pattern: Pattern) -> Array:
    """Return, for each sequence and pair of blocks, whether any real query may see a key."""

    def bounds(segments_BMC: Array) -> tuple[Array, Array]:
        return jnp.where(segments_BMC > 0, segments_BMC, 2**31 - 1).min(-1), segments_BMC.max(-1)

    (q_low, q_high), (k_low, k_high) = bounds(queries.segments_BMC), bounds(keys.segments_BMC)
    overlap_BMM = (q_low[:, :, None] <= k_high[:, None]) & (k_low[:, None] <= q_high[:, :, None])
    most_MM = queries.places_MC[:, -1:] - keys.places_MC[:, 0]
    least_MM = queries.places_MC[:, :1] - keys.places_MC[:, -1]
    return overlap_BMM & (most_MM >= pattern.nearest) & (least_MM <= pattern.farthest)


def _each_tile(queries: _Labels, keys: _Labels, pattern: Any, visit: Callable, carry: Any) -> Any:
    """Pass `carry` through `visit` for every tile that is not fully masked."""
    needed_BMM = _needed(queries, keys, pattern)
    listed = jnp.nonzero(needed_BMM, size=needed_BMM.size)

    def step(n: Array, carry: Any) -> Any:
        row, i, j = (index[n] for index in listed)
        q_segments_C, k_segments_C = queries.segments_BMC[row, i], keys.segments_BMC[row, j]
        distance_CC = queries.places_MC[i][:, None] - keys.places_MC[j]
        visible_CC = pattern.mask(q_segments_C[:, None] == k_segments_C, distance_CC)
        diagonal = pattern.nearest >= 0 and queries.places_MC[i, 0] == keys.places_MC[j, 0]
        mask = Mask(q_segments_C, k_segments_C, diagonal, visible_CC)
        if pattern.score and queries.heads_H is not None:
            heads_H11 = queries.heads_H[:, None, None]
            mask = mask._replace(score=lambda each: pattern.score(each, heads_H11, distance_CC))
        return visit(carry, (row, i), (row, j), mask)

    return lax.fori_loop(0, needed_BMM.sum(), step, carry)


def _pass_on(travelling: Any, ring: int) -> Any:
    if ring == 1:
        return travelling
    return lax.ppermute(travelling, "seq", [(n, (n + 1) % ring) for n in range(ring)])


def _forward(plan: _Plan, q: Array, k: Array, v: Array, *labels: _Labels) -> tuple[Array, tuple]:
    """Return the output and the saved values. The arrays are (B, M, H, C, K)."""
    queries, keys = labels

    def turn(_: Array, state: tuple) -> tuple:
        merged, (k, v, keys) = state

        def merge(merged: tuple, i: tuple, j: tuple, mask: Mask) -> tuple:
            (out, lse), (tile_out, tile_lse) = merged, plan.kernel.forward(q[i], k[j], v[j], mask)
            both = jnp.logaddexp(lse[i], tile_lse)
            old, new = jnp.exp(lse[i] - both)[..., None], jnp.exp(tile_lse - both)[..., None]
            return out.at[i].set(old * out[i] + new * tile_out), lse.at[i].set(both)

        # The blocks for the next turn do not wait for this one's tiles, so they can move meanwhile.
        coming = _pass_on((k, v, keys), plan.ring)
        return _each_tile(queries, keys, plan.pattern, merge, merged), coming

    nothing = jnp.zeros_like(q, jnp.float32), jnp.full_like(q[..., 0], MASKED, jnp.float32)
    (out, lse), _ = lax.fori_loop(0, plan.ring, turn, (nothing, (k, v, keys)))
    out, lse = checkpoint_name((out.astype(q.dtype), lse), "attended")
    return out, (q, k, v, queries, keys, out, lse)


def _backward(plan: _Plan, saved: tuple, d_out: Array) -> tuple:
    """The gradients of keys and values travel with them, and are home again after a full circle."""
    q, k, v, queries, keys, out, lse = saved

    def turn(_: Array, state: tuple) -> tuple:
        grads, (k, v, keys) = state

        def add(grads: tuple, i: tuple, j: tuple, mask: Mask) -> tuple:
            more = plan.kernel.backward(q[i], k[j], v[j], mask, out[i], lse[i], d_out[i])
            parts = zip(grads, (i, j, j), more, strict=True)
            return tuple(grad.at[at].set(grad[at] + part) for grad, at, part in parts)

        coming = _pass_on((k, v, keys), plan.ring)
        d_q, d_k, d_v = _each_tile(queries, keys, plan.pattern, add, grads)
        return (d_q, *_pass_on((d_k, d_v), plan.ring)), coming

    zeros = tuple(jnp.zeros_like(x, jnp.float32) for x in (q, k, v))
    grads, _ = lax.fori_loop(0, plan.ring, turn, (zeros, (k, v, keys)))
    return *(grad.astype(q.dtype) for grad in grads), None, None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_blocks(plan: _Plan, q: Array, k: Array, v: Array, *labels: _Labels) -> Array:
    return _forward(plan, q, k, v, *labels)[0]


_attend_blocks.defvjp(_forward, _backward)


# --- Whole sequences ---


def attend(
    pattern: Pattern, *arrays: Array, block: int, ring: int, kernel: Kernel = PLAIN
) -> Array:
    """Attend in tiles, given q, k, v, their segment ids and the head numbers.

    Blocks have about `block` tokens. With a `ring`, this is inside a shard_map, on `own_part`.
    """
    (B, T, H, K), pieces = arrays[0].shape, min(ring, 2)

    def cut(x: Array, fill: str = "constant") -> Array:
        """(B, T, ...) as (B, M, C, ...). Each piece is padded by itself."""
        length, rest = x.shape[1] // pieces, x.shape[2:]
        count = math.ceil(length / block)
        C = math.ceil(length / count)
        C += -C % kernel.multiple(C)
        padding = [(0, 0), (0, 0), (0, count * C - length), *[(0, 0)] * len(rest)]
        x = jnp.pad(x.reshape(len(x), pieces, length, *rest), padding, fill)
        return x.reshape(len(x), -1, C, *rest)

    def labels(segments_BT: Array) -> _Labels:
        places_1T = indexes(segments_BT.shape[1], ring)[None]
        return _Labels(cut(segments_BT.astype(jnp.int32)), cut(places_1T, "edge")[0])

    q, k, v = (cut(x).swapaxes(2, 3) for x in (arrays[0] * K**-0.5, *arrays[1:3]))
    queries, keys = labels(arrays[3])._replace(heads_H=arrays[5]), labels(arrays[4])
    out = _attend_blocks(_Plan(pattern, ring, kernel), q, k, v, queries, keys)
    return out.swapaxes(2, 3).reshape(B, pieces, -1, H, K)[:, :, : T // pieces].reshape(B, T, H, K)
