"""Long context in linear memory: exact attention in tiles, on one device or around a ring.

Queries and keys are cut into blocks, and each pair of blocks that is not fully masked is one tile.
As in FlashAttention, an online softmax merges the tiles, and the backward pass recomputes them from
the stored log-sum-exp.

In ring attention, the queries stay on their device while the keys and values travel around the
ring. A sequence is cut into twice as many shards as there are devices, and each device takes one
shard from the front and its mirror image from the back. Under a causal mask, all devices then have
the same amount of work in every round:

    shard    0 1 2 3 4 5 6 7
    device   0 1 2 3 3 2 1 0

An argument named `ring` is the number of devices in the ring. This file also has `in_chunks`, which
limits the MLP's memory on long sequences.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

# --- One tile: a block of scaled queries, (H, T, K), against a block of keys, (G, S, K) ---
#
# T queries, S keys, H query heads, G key/value heads, R query heads per key/value head,
# K head dimension

MASKED = -1e30  # With -inf, the softmax of a query that sees no key would be NaN.

_einsum = partial(jnp.einsum, preferred_element_type=jnp.float32)


class Pattern(NamedTuple):
    """An attention pattern: `model.visible`, `model.score`, and which distances are visible."""

    mask: Callable  # (same_document, distance) -> whether the query sees the key
    in_numpy: Callable  # the mask within a document, as a numpy function of the distance alone
    score: Callable | None  # (dot product, head, distance) -> score; None keeps the dot product
    nearest: int  # the lowest visible distance; if it is 0 or more, the mask is causal
    farthest: int  # the highest visible distance
    is_plain: bool  # whether a query sees its whole document, or exactly the part up to itself


class Mask(NamedTuple):
    """One tile's mask. If the pattern is plain, the first three fields determine the mask."""

    q_segments_T: Any
    k_segments_S: Any
    diagonal: Any  # whether the tile lies on the diagonal of a causal mask
    visible_TS: Any = None
    score: Callable = lambda products_HTS: products_HTS


class Kernel(NamedTuple):
    """The functions that compute one tile."""

    # (q, k, v, mask) -> the tile's output and the log-sum-exp of its scores, (H, T)
    forward: Callable[..., tuple[Array, Array]]
    # (q, k, v, mask, out, lse, d_out) -> the tile's contribution to the gradients of q, k and v.
    # `out` and `lse` are the output and the log-sum-exp over all tiles.
    backward: Callable[..., tuple[Array, Array, Array]]
    multiple: Callable[[int], int] = lambda _: 1  # a block's length -> the multiple to pad it to


def _scores(mask: Mask, products_GRTS: Array) -> Array:
    """Turn the dot products of queries and keys into the softmax's masked input."""
    scores_HTS = mask.score(products_GRTS.reshape(-1, *products_GRTS.shape[2:]))
    # Twice MASKED gives a masked key no weight, even if the query's log-sum-exp is still MASKED.
    return jnp.where(mask.visible_TS, scores_HTS.reshape(products_GRTS.shape), 2 * MASKED)


def _grouped(x: Array, k_GSK: Array) -> Array:
    """Group the query heads by their key/value head: (H, ...) becomes (G, R, ...)."""
    return x.reshape(len(k_GSK), -1, *x.shape[1:])


def _tile_forward(q_HTK: Array, k_GSK: Array, v_GSK: Array, mask: Mask) -> tuple[Array, Array]:
    scores_GRTS = _scores(mask, _einsum("grtk,gsk->grts", _grouped(q_HTK, k_GSK), k_GSK))
    max_GRT1 = scores_GRTS.max(-1, keepdims=True)
    exp_GRTS = jnp.exp(scores_GRTS - max_GRT1)
    total_GRT1 = exp_GRTS.sum(-1, keepdims=True)
    out_GRTK = _einsum("grts,gsk->grtk", exp_GRTS.astype(v_GSK.dtype), v_GSK) / total_GRT1
    out_HTK = out_GRTK.reshape(q_HTK.shape)
    lse_HT = (max_GRT1 + jnp.log(total_GRT1)).reshape(len(q_HTK), -1)
    return out_HTK, lse_HT


def _tile_backward(
    q_HTK: Array, k_GSK: Array, v_GSK: Array, mask: Mask, *of_all_tiles: Array
) -> tuple[Array, Array, Array]:
    q_GRTK, out_GRTK, lse_GRT, d_out_GRTK = (_grouped(x, k_GSK) for x in (q_HTK, *of_all_tiles))
    products_GRTS = _einsum("grtk,gsk->grts", q_GRTK, k_GSK)
    scores_GRTS, pull_back = jax.vjp(partial(_scores, mask), products_GRTS)
    probs_GRTS = jnp.exp(scores_GRTS - lse_GRT[..., None])
    d_probs_GRTS = _einsum("grtk,gsk->grts", d_out_GRTK, v_GSK)
    # The softmax's gradient needs sum(probs * d_probs) over all tiles, which is sum(out * d_out).
    expected_GRT1 = (out_GRTK.astype(jnp.float32) * d_out_GRTK).sum(-1, keepdims=True)
    d_scores_GRTS = probs_GRTS * (d_probs_GRTS - expected_GRT1)
    d_products_GRTS = pull_back(d_scores_GRTS)[0].astype(q_HTK.dtype)
    return (
        _einsum("grts,gsk->grtk", d_products_GRTS, k_GSK).reshape(q_HTK.shape),
        _einsum("grts,grtk->gsk", d_products_GRTS, q_GRTK),
        _einsum("grts,grtk->gsk", probs_GRTS.astype(q_HTK.dtype), d_out_GRTK),
    )


PLAIN = Kernel(_tile_forward, _tile_backward)  # It uses only XLA operations, so it runs anywhere.


# --- A device's part of a sequence ---
#
# From here on: B batch, T a device's tokens of one sequence, M its blocks, C tokens in a block


def _own_shards(ring: int) -> Array:
    """Return the numbers of this device's shards of the sequence."""
    if ring == 1:
        return jnp.zeros(1, int)
    device = lax.axis_index("seq")
    return jnp.stack([device, 2 * ring - 1 - device])


def indexes(count: int, ring: int) -> Array:
    """Return the index, in the whole sequence, of each of this device's `count` tokens."""
    shards = _own_shards(ring)
    shard_length = count // len(shards)
    return (shards[:, None] * shard_length + jnp.arange(shard_length)).ravel()


def own_part(arrays: Any, ring: int) -> Any:
    """Return this device's tokens of whole sequences, padded if the length does not divide."""

    def take(x_BT: Array) -> Array:
        B, T = x_BT.shape
        x_BT = jnp.pad(x_BT, [(0, 0), (0, -T % (2 * ring))])
        return x_BT.reshape(B, 2 * ring, -1)[:, _own_shards(ring)].reshape(B, -1)

    return jax.tree.map(take, arrays) if ring > 1 else arrays


def in_chunks(function: Callable[..., Array], chunk: int, *arrays: Array) -> Array:
    """Apply a per-token `function` to arrays of shape (B, T, ...), `chunk` positions at a time.

    The backward pass recomputes each chunk, so only one chunk's activations exist at once.
    """
    B, T = arrays[0].shape[:2]
    if chunk >= T:
        return function(*arrays)
    count = math.ceil(T / chunk)

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -T % count), (0, 0)], mode="edge")
        return x.reshape(B, count, -1, x.shape[-1]).swapaxes(0, 1)

    run_chunk = jax.checkpoint(lambda chunks: function(*chunks), prevent_cse=False)
    y = lax.map(run_chunk, tuple(map(split, arrays)))
    return y.swapaxes(0, 1).reshape(B, -1, y.shape[-1])[:, :T]


# --- The loops over tiles and around the ring ---


class _Plan(NamedTuple):
    pattern: Pattern
    ring: int
    kernel: Kernel


class _Labels(NamedTuple):
    """The labels of the queries or of the keys, from which each tile's mask is computed."""

    segments_BMC: Array
    indexes_MC: Array  # each token's index in the whole sequence
    heads_H: Array | None = None  # each head's number in the whole model


def _needed_tiles(queries: _Labels, keys: _Labels, pattern: Pattern) -> Array:
    """Return, for each sequence and pair of blocks, whether any real query may see a key."""

    def segment_range(segments_BMC: Array) -> tuple[Array, Array]:
        return jnp.where(segments_BMC > 0, segments_BMC, 2**31 - 1).min(-1), segments_BMC.max(-1)

    q_low, q_high = segment_range(queries.segments_BMC)
    k_low, k_high = segment_range(keys.segments_BMC)
    overlap_BMM = (q_low[:, :, None] <= k_high[:, None]) & (k_low[:, None] <= q_high[:, :, None])
    farthest_MM = queries.indexes_MC[:, -1:] - keys.indexes_MC[:, 0]
    nearest_MM = queries.indexes_MC[:, :1] - keys.indexes_MC[:, -1]
    return overlap_BMM & (farthest_MM >= pattern.nearest) & (nearest_MM <= pattern.farthest)


def _each_tile(queries: _Labels, keys: _Labels, pattern: Any, visit: Callable, carry: Any) -> Any:
    """Pass `carry` through `visit` for every tile that is not fully masked."""
    needed_BMM = _needed_tiles(queries, keys, pattern)
    tiles = jnp.nonzero(needed_BMM, size=needed_BMM.size)

    def step(n: Array, carry: Any) -> Any:
        sequence, i, j = (index[n] for index in tiles)
        q_segments_C = queries.segments_BMC[sequence, i]
        k_segments_C = keys.segments_BMC[sequence, j]
        distance_CC = queries.indexes_MC[i][:, None] - keys.indexes_MC[j]
        visible_CC = pattern.mask(q_segments_C[:, None] == k_segments_C, distance_CC)
        diagonal = pattern.nearest >= 0 and queries.indexes_MC[i, 0] == keys.indexes_MC[j, 0]
        mask = Mask(q_segments_C, k_segments_C, diagonal, visible_CC)
        if pattern.score and queries.heads_H is not None:
            heads_H11 = queries.heads_H[:, None, None]
            mask = mask._replace(
                score=lambda products_HCC: pattern.score(products_HCC, heads_H11, distance_CC)
            )
        return visit(carry, (sequence, i), (sequence, j), mask)

    return lax.fori_loop(0, needed_BMM.sum(), step, carry)


def _pass_on(arrays: Any, ring: int) -> Any:
    """Send `arrays` to the next device in the ring, and return the previous device's arrays."""
    if ring == 1:
        return arrays
    return lax.ppermute(arrays, "seq", [(n, (n + 1) % ring) for n in range(ring)])


def _forward(plan: _Plan, q: Array, k: Array, v: Array, *labels: _Labels) -> tuple[Array, tuple]:
    """Return the output, and the values for the backward pass. The arrays are (B, M, H, C, K)."""
    queries, keys = labels

    def one_round(_: Array, state: tuple) -> tuple:
        merged, (k, v, keys) = state

        def merge(merged: tuple, i: tuple, j: tuple, mask: Mask) -> tuple:
            out, lse = merged
            tile_out, tile_lse = plan.kernel.forward(q[i], k[j], v[j], mask)
            new_lse = jnp.logaddexp(lse[i], tile_lse)
            old_weight = jnp.exp(lse[i] - new_lse)[..., None]
            tile_weight = jnp.exp(tile_lse - new_lse)[..., None]
            out = out.at[i].set(old_weight * out[i] + tile_weight * tile_out)
            return out, lse.at[i].set(new_lse)

        # The next round's blocks do not depend on this round's tiles, so they can travel meanwhile.
        incoming = _pass_on((k, v, keys), plan.ring)
        return _each_tile(queries, keys, plan.pattern, merge, merged), incoming

    out = jnp.zeros_like(q, jnp.float32)
    lse = jnp.full_like(q[..., 0], MASKED, jnp.float32)
    (out, lse), _ = lax.fori_loop(0, plan.ring, one_round, ((out, lse), (k, v, keys)))
    out, lse = checkpoint_name((out.astype(q.dtype), lse), "attended")
    return out, (q, k, v, queries, keys, out, lse)


def _backward(plan: _Plan, saved: tuple, d_out: Array) -> tuple:
    """Return the gradients of q, k and v.

    The gradients of k and v travel with their blocks, and are back home after a full circle.
    """
    q, k, v, queries, keys, out, lse = saved

    def one_round(_: Array, state: tuple) -> tuple:
        grads, (k, v, keys) = state

        def accumulate(grads: tuple, i: tuple, j: tuple, mask: Mask) -> tuple:
            tile_grads = plan.kernel.backward(q[i], k[j], v[j], mask, out[i], lse[i], d_out[i])
            return tuple(
                grad.at[block].set(grad[block] + tile_grad)
                for grad, block, tile_grad in zip(grads, (i, j, j), tile_grads, strict=True)
            )

        incoming = _pass_on((k, v, keys), plan.ring)
        d_q, d_k, d_v = _each_tile(queries, keys, plan.pattern, accumulate, grads)
        d_k, d_v = _pass_on((d_k, d_v), plan.ring)
        return (d_q, d_k, d_v), incoming

    zeros = tuple(jnp.zeros_like(x, jnp.float32) for x in (q, k, v))
    grads, _ = lax.fori_loop(0, plan.ring, one_round, (zeros, (k, v, keys)))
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

    Each block has about `block` tokens. If `ring` is above 1, this runs inside a shard_map, and the
    arrays hold the device's `own_part` of each sequence.
    """
    q_BTHK, k_BSGK, v_BSGK, q_segments_BT, k_segments_BS, heads_H = arrays
    B, T, H, K = q_BTHK.shape
    shards = 2 if ring > 1 else 1

    def to_blocks(x: Array, pad_mode: str = "constant") -> Array:
        """Cut (B, T, ...) into blocks, (B, M, C, ...). Each shard is padded separately."""
        length = x.shape[1] // shards
        rest = x.shape[2:]
        count = math.ceil(length / block)
        C = math.ceil(length / count)
        C += -C % kernel.multiple(C)
        padding = [(0, 0), (0, 0), (0, count * C - length), *[(0, 0)] * len(rest)]
        x = jnp.pad(x.reshape(len(x), shards, length, *rest), padding, pad_mode)
        return x.reshape(len(x), -1, C, *rest)

    def labels(segments_BT: Array) -> _Labels:
        indexes_1T = indexes(segments_BT.shape[1], ring)[None]
        return _Labels(to_blocks(segments_BT.astype(jnp.int32)), to_blocks(indexes_1T, "edge")[0])

    q, k, v = (to_blocks(x).swapaxes(2, 3) for x in (q_BTHK * K**-0.5, k_BSGK, v_BSGK))
    queries = labels(q_segments_BT)._replace(heads_H=heads_H)
    keys = labels(k_segments_BS)
    out = _attend_blocks(_Plan(pattern, ring, kernel), q, k, v, queries, keys)
    padded_shards = out.swapaxes(2, 3).reshape(B, shards, -1, H, K)
    return padded_shards[:, :, : T // shards].reshape(B, T, H, K)
