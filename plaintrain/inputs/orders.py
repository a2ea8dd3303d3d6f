"""Which row comes when: an epoch's order, and the turns of a mixture's sources."""

from collections.abc import Callable
from functools import lru_cache
from hashlib import blake2b

import numpy as np
from numpy.random import default_rng

MOST_LISTED = 2**26  # So many rows are shuffled as an array, and more by arithmetic.
_ORDER = 1  # It keeps this random stream apart from data.py's.


@lru_cache(maxsize=256)  # Each source of a mixture has one, which keeps its two latest epochs.
def _listed(count: int, seed: int) -> Callable[[int], np.ndarray]:
    return lru_cache(2)(lambda epoch: default_rng([_ORDER, seed, epoch]).permutation(count))


def _scrambled(count: int, seed: int, epoch: int, place: int) -> int:
    """One place of a permutation that is never written out: a Feistel network's."""
    bits = ((count - 1).bit_length() + 1) // 2
    while True:  # It permutes up to the next power of 4, so go on until it lands inside.
        left, right = divmod(place, 2**bits)
        for turn in range(6):
            key = blake2b(f"{seed} {epoch} {turn} {right}".encode(), digest_size=8).hexdigest()
            left, right = right, left ^ int(key, 16) % 2**bits
        if (place := left * 2**bits + right) < count:
            return place


def shuffled(count: int, seed: int, epoch: int, place: int) -> int:
    """Which of `count` rows has this `place` in the epoch."""
    if count <= MOST_LISTED:
        return int(_listed(count, seed)(epoch)[place])
    return _scrambled(count, seed, epoch, place)


def whose_turn(weights: list[int], number: int) -> tuple[int, int]:
    """The source of a mixture's row `number`, and how many rows that has given before.

    Each takes its share of what those before it leave, evenly spaced. So any `sum(weights)` rows
    that follow each other have exactly `weights` of each.
    """
    for source, weight in enumerate(weights):
        before, after = (-(-n * weight // sum(weights[source:])) for n in (number, number + 1))
        if after > before:
            break
        number -= before
    return source, before
