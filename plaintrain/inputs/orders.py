"""Order the sequences of a mixture, or of a corpus that is too large to shuffle in memory."""

from hashlib import blake2b

MOST_LISTED = 2**26  # Up to this many sequences are shuffled as an array, and more by `scrambled`.


def scrambled(count: int, seed: int, epoch: int, index: int) -> int:
    """Return the item at `index` in a random permutation of `range(count)`, without storing it.

    A Feistel network permutes the numbers below the next power of 4. We apply it repeatedly until
    the result is below `count`, which is known as cycle walking.
    """
    half_bits = ((count - 1).bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 2**half_bits)
        for turn in range(6):
            key = blake2b(f"{seed} {epoch} {turn} {right}".encode(), digest_size=8).hexdigest()
            left, right = right, left ^ (int(key, 16) % 2**half_bits)
        index = left * 2**half_bits + right
        if index < count:
            return index


def mixture_source(weights: list[int], number: int) -> tuple[int, int]:
    """Return the source of a mixture's sequence `number`, and how many sequences it gave before.

    Each source takes its share, evenly spaced, of the slots that the earlier sources leave. So any
    `sum(weights)` consecutive sequences have exactly `weights[i]` sequences from source i.
    """
    for source, weight in enumerate(weights):
        # Count this source's sequences before and after this slot. The division rounds up.
        before, after = (-(-n * weight // sum(weights[source:])) for n in (number, number + 1))
        if after > before:
            break
        number -= before  # Renumber the slot among those that this source leaves.
    return source, before
