"""Which documents or examples are held out, and that none of them has a copy in training.

Each is known by a key, a hash of its ids. Keys are read a block at a time, so memory grows only
with what is held out and its copies. The draw takes no seed, so that runs can be compared.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.random import default_rng

import data
from plaintrain.inputs import token_store
from plaintrain.inputs.token_store import Flat, Joined
from plaintrain.settings import UserError

MOST_TOKENS, MOST_EXAMPLES = 1_000_000, 2000  # that are drawn
CANDIDATES = 100_000  # documents
_SIEVE = 2**21  # entries of a table that spares most keys a search
_NO_KEYS = np.zeros(0, np.uint64)


# --- A source, and parts of it ---


@dataclass(frozen=True, eq=False)
class Pool:
    """All of one source. Its `keys` and `ends` are arrays, or files that are `Joined`."""

    content: Any  # a Corpus or Examples
    keys: Any
    ends: Any = None  # for each document, the place after it
    groups: Any = None  # for each example, the key of its source or its picture
    by_end: bool | None = None  # whether its end is held out; None: if its documents are too long
    kind: Any = None  # the module that makes rows of it
    found: Any = None  # the files that it is of
    store: Any = None  # unless they are token files

    @property
    def remarks(self) -> Any:
        return self.store.remarks if self.store else ()

    def bounds(self, numbers: np.ndarray) -> np.ndarray:
        """Where these documents start and end."""
        starts = np.where(numbers > 0, self.ends[np.maximum(numbers - 1, 0)], 0)
        return np.stack([starts, self.ends[numbers]], axis=1)

    def at(self, place: int) -> int:
        """The document that has this token."""
        return bisect_right(range(len(self.keys)), place, key=lambda n: self.ends[np.array([n])][0])

    @cached_property
    def digest(self) -> str:
        """It changes with what a reader makes of the source."""
        digest = xxhash.xxh3_64()
        for keys in _blocks(self.keys):
            digest.update(keys.data)
        return f"{len(self.keys)}-{digest.hexdigest()}"


def of_store(store: token_store.Store) -> Pool:
    """All its documents."""
    return Pool(token_store.whole(store), store.keys(), store.ends, store=store)


@dataclass(frozen=True, eq=False)
class Part:
    """A pool, or its `chosen` numbers, or a `span` of its tokens; but `without` some numbers."""

    pool: Pool
    chosen: Sequence[int] | None = None
    span: Sequence[int] | None = None
    without: Sequence[int] = ()
    shared: int = -1  # a document whose end is held out, and so is no copy of itself
    is_trained_on: bool = False  # though it is held out, since the user has no other data

    def blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The numbers and keys of all that it has some of."""
        if self.chosen is not None:
            numbers = np.setdiff1d(self.chosen, self.without).astype(int)
            yield numbers, self.pool.keys[numbers]
            return
        first, last = (0, len(self.pool.keys) - 1)
        if self.span:
            first, last = self.pool.at(self.span[0]), self.pool.at(self.span[1] - 1)
        start, without = 0, np.array(self.without, int)
        for keys in _blocks(self.pool.keys):
            numbers = np.arange(start, start := start + len(keys))
            kept = (first <= numbers) & (numbers <= last)
            inside = without[slice(*without.searchsorted([numbers[0], start]))]
            kept[inside - numbers[0]] = False
            yield numbers[kept], keys[kept]

    def key_blocks(self) -> Iterator[np.ndarray]:
        """Those that could be a copy of a held-out one, in blocks."""
        return (keys[numbers != self.shared] for numbers, keys in self.blocks())

    def having(self, keys: np.ndarray) -> list[int]:
        """The numbers of those that have one of these `keys`."""
        is_among = _finder(keys)
        found = (numbers[is_among(own)] for numbers, own in self.blocks() if len(keys))
        return [number for block in found for number in block.tolist() if number != self.shared]

    def less(self, keys: np.ndarray) -> "Part":
        """Without those that have one of these `keys`."""
        return replace(self, without=sorted([*self.without, *self.having(keys)]))

    @property
    def is_empty(self) -> bool:
        return not any(len(numbers) for numbers, _ in self.blocks())

    @cached_property
    def content(self) -> Any:
        """As the pool's is."""
        whole, without = self.pool.content, np.array(self.without, int)
        if self.pool.ends is None:
            return whole.only(np.concatenate([numbers for numbers, _ in self.blocks()]))
        if self.chosen is not None:
            stretches = self.pool.bounds(np.setdiff1d(self.chosen, without).astype(int))
            return replace(whole, stretches=stretches, documents=len(stretches))
        start, end = self.span or (0, len(whole))
        edges = np.concatenate([[start], self.pool.bounds(without).ravel().clip(start, end), [end]])
        before = self.pool.at(start - 1) + 1 if start else 0
        count = max(self.pool.at(end - 1) + 1 - before - len(without), 0)
        return replace(whole, stretches=edges.reshape(-1, 2), documents=whole.documents and count)


def _blocks(keys: Any) -> Iterable[np.ndarray]:
    return keys.blocks() if isinstance(keys, Joined) else [keys]


def _finder(keys: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A function that says which of a block are among the `keys`."""
    ordered, may_be = np.sort(keys), np.zeros(_SIEVE, bool)
    may_be[keys & (_SIEVE - 1)] = True

    def is_among(block: np.ndarray) -> np.ndarray:
        found = may_be[block & (_SIEVE - 1)]
        places = ordered.searchsorted(few := block[found]).clip(max=len(ordered) - 1)
        found[found] = ordered[places] == few
        return found

    return is_among


def _copies(keys: np.ndarray, blocks: Iterable[np.ndarray]) -> np.ndarray:
    """How often each of the `keys` comes in the `blocks`."""
    (ordered, back), is_among = np.unique(keys, return_inverse=True), _finder(keys)
    counts = np.zeros(len(ordered), int)
    for block in blocks:
        np.add.at(counts, ordered.searchsorted(block[is_among(block)]), 1)
    return counts[back]


def keys_of(parts: Iterable[Part]) -> np.ndarray:
    """All of them at once, so this is for held-out parts."""
    return np.concatenate([_NO_KEYS, *(keys for part in parts for keys in part.key_blocks())])


def unseen(part: Part, seen: Iterable[np.ndarray]) -> Part:
    """A held-out `part` without what has been `seen`."""
    keys = keys_of([part])
    return part.less(keys[_copies(keys, seen) > 0])


def start_of(pool: Pool) -> Part:
    """As many of its first documents as would be drawn."""
    if pool.ends is None or len(pool.content) <= MOST_TOKENS:
        return Part(pool)
    starts = data.document_starts(Part(pool, span=(0, MOST_TOKENS)).content)
    is_near = starts and starts[-1] >= MOST_TOKENS // 2
    return Part(pool, span=(0, starts[-1] if is_near else MOST_TOKENS))


# --- The draw ---


class Past(NamedTuple):
    """What a trained BPE or the run that this one starts from has left to hold out."""

    kept: np.ndarray = _NO_KEYS  # the keys that it kept aside, which are drawn first
    trained: Path | None = None  # a file of those that a parent trained on
    is_strict: bool = False  # Then even a held-out part that the user gave loses those.
    only_kept: bool = False  # A BPE may have read all others.
    end: int = 0  # tokens that a BPE kept aside, where it could keep no whole document

    def seen(self) -> Iterator[np.ndarray]:
        if self.trained and (count := self.trained.stat().st_size // 8):
            yield from Joined([Flat(self.trained, "<u8", count)], np.uint64).blocks()


def by_numbers(pool: Pool, numbers: Iterable[int]) -> tuple[Part, Part]:
    """The part to train on, and the held-out one, which has these `numbers`."""
    return Part(pool, without=(chosen := sorted(numbers))), Part(pool, chosen=chosen)


def by_end(pool: Pool, tokens: float) -> tuple[Part, Part]:
    """The same, with so many `tokens` held out from its end."""
    length = len(pool.content)
    cut = max(length - max(min(int(tokens), MOST_TOKENS), 2), 0)
    # The head takes one token more: its last one is read as an EOS, or only as a target.
    return Part(pool, span=(0, cut + 1), shared=pool.at(cut)), Part(pool, span=(cut, length))


def _draw_documents(pool: Pool, fraction: float, past: Past) -> tuple[Part, Part]:
    whole, count, length = Part(pool), len(pool.keys), len(pool.content)
    if pool.by_end or past.end:
        head, end = by_end(pool, past.end or fraction * length)
        copies = np.diff(pool.bounds(np.array(head.having(keys_of([end])), int))).sum()
        if past.end or copies <= len(end.content):  # Else training would lose too much.
            return head, end
    numbers = default_rng(0).permutation(np.array(whole.having(past.kept), int))
    if not past.only_kept:
        numbers = np.append(numbers, default_rng(0).choice(count, min(count, CANDIDATES), False))
    numbers = numbers[np.sort(np.unique(pool.keys[numbers], return_index=True)[1])]
    keys, sizes = pool.keys[numbers], np.diff(pool.bounds(numbers))[:, 0]
    copies = _copies(keys, whole.key_blocks())
    if count in copies:  # There is no other document, so the end of this one has to do.
        return by_end(pool, fraction * sizes.sum())

    wanted = room = min(int(fraction * length), MOST_TOKENS)
    chosen, too_long = [], []
    for index in np.flatnonzero(_copies(keys, past.seen()) == 0).tolist():
        if (tokens := sizes[index] * copies[index]) <= room:
            chosen.append(index)
            room -= tokens
        else:
            too_long.append((tokens, index))
    if not too_long or (chosen and room <= 0.75 * wanted):
        return by_numbers(pool, whole.having(keys[chosen]))

    # Only scraps fit, whose loss would say nothing. The next shortest document joins them.
    (tokens, index), most = min(too_long), max(2 * wanted, length // 10, 256)
    if sizes[index] > most or (chosen and sizes[index] > length / 2):
        is_seen = past.only_kept or _copies(pool.keys[np.array([count - 1])], past.seen()).any()
        if pool.by_end is None and not is_seen:
            return by_end(pool, fraction * sizes.sum())
    if tokens > most:  # Its copies will be on neither side.
        return by_numbers(pool, [*whole.having(keys[chosen]), int(numbers[index])])
    return by_numbers(pool, whole.having(keys[[*chosen, index]]))


def numbered(keys: np.ndarray) -> np.ndarray:
    """From 0, in the order in which they first come."""
    _, firsts, back = np.unique(keys, return_index=True, return_inverse=True)
    return firsts.argsort().argsort()[back]


def _draw_examples(pool: Pool, fraction: float, past: Past) -> tuple[Part, Part]:
    """Those of one group stay together. In a group too large for that, only copies do."""
    room = max(int(2 * fraction * len(pool.keys)), 4)
    groups = numbered(pool.groups)
    is_large = np.bincount(groups)[groups] > min(room, 2 * MOST_EXAMPLES)
    groups = numbered(np.where(is_large, pool.keys, pool.groups))
    if len(sizes := np.bincount(groups)) < 2:
        raise UserError(
            "--data has only one source or picture, so none can be held out; give --eval-data."
        )
    is_kept = np.isin(pool.keys, past.kept)
    is_barred = ~is_kept if past.only_kept else _copies(pool.keys, past.seen()) > 0
    count = np.clip(round(fraction * len(sizes)), 1, MOST_EXAMPLES)
    drawn = default_rng(0).choice(len(sizes), count, replace=False)
    order = np.concatenate([groups[is_kept], drawn, default_rng(1).permutation(len(sizes))])
    order = order[~np.isin(order, groups[is_barred])]

    chosen = set[int]()
    for group in order.tolist():
        if group not in chosen and sizes[group] <= room and len(chosen) < count:
            chosen.add(group)
            room -= sizes[group]
    if len(order) and not chosen:  # Each has too many copies. Some of those go to neither side.
        return by_numbers(pool, np.flatnonzero(groups == order[0])[:room].tolist())
    return by_numbers(pool, np.flatnonzero(np.isin(groups, list(chosen))).tolist())


def draw(pool: Pool, fraction: float, past: Past) -> tuple[Part, Part]:
    """The part to train on, and about `fraction` of the pool to hold out."""
    return (_draw_examples if pool.ends is None else _draw_documents)(pool, fraction, past)


# --- All sources together ---


class Split(NamedTuple):
    """For each source of a run, a part of each kind. In a mixture, --eval-data is one more."""

    trained: list[Part]
    held_out: list[Part]
    is_used: list[bool]  # A source of weight 0 is only evaluated on.

    def trained_keys(self) -> Iterator[np.ndarray]:
        parts = (part for part, is_used in zip(self.trained, self.is_used, strict=True) if is_used)
        return (keys for part in parts for keys in part.key_blocks())

    def is_given(self, part: Part) -> bool:
        """Whether a held-out part is of other files than those to train on."""
        return all(part.pool is not trained.pool for trained in self.trained)


def _covers(part: Part, split: Split) -> bool:
    """Whether the user chose a held-out `part` that has all there is to train on."""
    if not split.is_given(part):
        return False
    is_among = _finder(keys_of([part]))
    return all(is_among(block).all() for block in split.trained_keys())


def _is_all(part: Part, split: Split) -> bool:
    """Whether the user gave the very same data to train on and to hold out."""
    return _covers(part, split) and unseen(part, split.trained_keys()).is_empty


def without_leaks(split: Split) -> Split:
    """With the same training, and without the held-out documents that have a copy there."""
    parts = []
    for part in split.held_out:
        is_meant = _is_all(part, split)
        parts.append(
            replace(part, is_trained_on=True) if is_meant else unseen(part, split.trained_keys())
        )
    return split._replace(held_out=parts)


def without_copies(split: Split) -> Split:
    """With no copy of the held-out parts in training, unless that would leave nothing there."""
    covering = [p for p in split.held_out if _covers(p, split)]
    keys = keys_of(part for part in split.held_out if part not in covering)
    trained = [
        part.less(keys) if is_used else part
        for part, is_used in zip(split.trained, split.is_used, strict=True)
    ]
    split = split._replace(trained=trained)
    return without_leaks(split) if covering else split


def drawn(split: Split, fraction: float, pasts: Sequence[Past]) -> Split:
    """Each source that is given no held-out part draws one, after what its past allows."""
    trained, held_out = list(split.trained), list(split.held_out)
    for number, (part, past) in enumerate(zip(split.trained, pasts, strict=True)):
        if held_out[number].pool is part.pool:
            trained[number], held_out[number] = draw(part.pool, fraction, past)
    split = Split(trained, held_out, split.is_used)
    for number, part in enumerate(held_out if pasts[0].trained else ()):
        if not split.is_given(part) or (pasts[0].is_strict and not _is_all(part, split)):
            held_out[number] = unseen(part, pasts[0].seen())
    return without_copies(split)
