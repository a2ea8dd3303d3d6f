"""Which row comes when, in a corpus too large to shuffle as an array, and in a mixture."""

from hashlib import blake2b

MOST_LISTED = 2**26  # So many rows are shuffled as an array, and more by arithmetic.


def scrambled(count: int, seed: int, epoch: int, place: int) -> int:
    """One place of a permutation that is never written out: a Feistel network's."""
    bits = ((count - 1).bit_length() + 1) // 2
    while True:  # It permutes up to the next power of 4, so go on until it lands inside.
        left, right = divmod(place, 2**bits)
        for turn in range(6):
            key = blake2b(f"{seed} {epoch} {turn} {right}".encode(), digest_size=8).hexdigest()
            left, right = right, left ^ int(key, 16) % 2**bits
        if (place := left * 2**bits + right) < count:
            return place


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
