"""Split the data into a training set and a validation set that share no record.

A record is held out if its key, a hash of its text, is below a threshold. So its copies are always
on the same side, in every file and every run. Whatever the validation set has is then removed from
training, which also covers --eval-data and sources that overlap. Keys are read a block at a time,
so memory does not grow with a corpus of text.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash

from plaintrain.inputs.records import STREAMS, TEXT, TOKENS
from plaintrain.inputs.sources import Source
from plaintrain.settings import UserError
from plaintrain.system.console import say, singular

MOST_TOKENS = 1_000_000  # in a validation set of text
MOST_PROMPTS = 2000  # in a validation set of examples
BLOCK = 2**16  # keys
_CANDIDATES = 2**17  # This many of the lowest keys are enough to fill a validation set.
_SHORT = 1000  # A document of up to this many characters is never cut in two.


@dataclass(frozen=True, eq=False)
class Pool:
    """All the documents of one source."""

    source: Source
    content: Any  # a data.Corpus, or packing.Examples
    entries: Any  # each document's entry in token_cache.INDEX
    ends: Any  # for each document in the shards, the position after it
    shards: Sequence[Any] = ()  # each shard's folder, with the files that it comes from
    remarks: Sequence[str] = ()

    @property
    def is_stream(self) -> bool:
        return self.source.kind in STREAMS

    def bounds(self, numbers: Any) -> np.ndarray:
        """Return the start and end of these documents."""
        numbers = np.array(numbers, int)
        starts = np.where(numbers > 0, self.ends[np.maximum(numbers - 1, 0)], 0)
        return np.stack([starts, self.ends[numbers]], axis=1)

    def document_at(self, position: int) -> int:
        """Return the number of the document that has the token at `position`."""
        return bisect_right(range(len(self.ends)), position, key=lambda n: self.bounds([n])[0, 1])

    @cached_property
    def digest(self) -> str:
        """Return a hash that changes if the files are ever read as other documents."""
        digest = xxhash.xxh3_64()
        for _, entries in _blocks(self.entries):
            digest.update(entries["content"].tobytes())
        return f"{len(self.entries)}-{digest.hexdigest()}"


def _blocks(entries: Any, start: int = 0, end: int | None = None) -> Iterator[tuple[Any, Any]]:
    end = len(entries) if end is None else end
    for first in range(start, end, BLOCK):
        numbers = np.arange(first, min(first + BLOCK, end))
        yield numbers, entries[numbers]


def is_among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Do what np.isin does, but quickly for an array that is already sorted."""
    if not len(ordered):
        return np.zeros(len(values), bool)
    return ordered.take(ordered.searchsorted(values), mode="clip") == values


@dataclass(frozen=True, eq=False)
class Subset:
    """A pool, or `only` some of its documents, or a `span` of its tokens; `without` some others."""

    pool: Pool
    only: list[int] | None = None
    span: list[int] | None = None
    without: Sequence[int] = ()

    def blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the numbers and the entries of the documents that are at least partly inside."""
        pool = self.pool
        blocks: Iterable = _blocks(pool.entries)
        if self.only is not None:
            numbers = np.array(self.only, int)
            blocks = [(numbers, pool.entries[numbers])]
        elif self.span:
            start, end = self.span
            blocks = _blocks(pool.entries, pool.document_at(start), pool.document_at(end - 1) + 1)
        without = np.array(self.without, int)
        for numbers, entries in blocks:
            is_kept = ~is_among(numbers, without)
            yield numbers[is_kept], entries.compress(is_kept)

    def hashes(self) -> Iterator[np.ndarray]:
        """Yield every hash by which another set could have the same records."""
        for _, entries in self.blocks():
            yield np.union1d(entries["group"], entries["content"])

    def having(self, keys: np.ndarray) -> list[int]:
        """Return the numbers of the documents that match any of the sorted `keys`."""
        found = []
        for numbers, entries in self.blocks() if len(keys) else ():
            matches = is_among(entries["key"], keys) | is_among(entries["content"], keys)
            found += numbers[matches].tolist()
        return found

    def minus(self, numbers: Iterable[int]) -> "Subset":
        return replace(self, without=sorted({*self.without, *numbers}))

    @property
    def is_empty(self) -> bool:
        return not any(len(numbers) for numbers, _ in self.blocks())

    @cached_property
    def content(self) -> Any:
        """Return the subset as a data.Corpus or as packing.Examples."""
        pool = self.pool
        if not pool.is_stream or self.only is not None:
            numbers = np.concatenate([numbers for numbers, _ in self.blocks()])
            if not pool.is_stream:
                return pool.content.select(numbers)
            return replace(pool.content, stretches=pool.bounds(numbers), documents=len(numbers))
        start, end = self.span or (0, len(pool.content))
        edges = np.concatenate([[start], pool.bounds(self.without).ravel().clip(start, end), [end]])
        before = pool.document_at(start - 1) + 1 if start else 0
        count = max(pool.document_at(end - 1) + 1 - before - len(self.without), 0)
        documents = pool.content.documents and count
        return replace(pool.content, stretches=edges.reshape(-1, 2), documents=documents)


class Split(NamedTuple):
    """A training and a validation set for each source. A mixture may have --eval-data too."""

    training: list[Subset]
    validation: list[Subset]

    def trained_keys(self) -> Iterator[np.ndarray]:
        for subset in self.training:
            if subset.pool.source.weight:
                yield from subset.hashes()

    def is_given(self, subset: Subset) -> bool:
        """Return whether a validation set has files of its own."""
        return all(subset.pool is not each.pool for each in self.training)


def _all_keys(subsets: Iterable[Subset]) -> np.ndarray:
    blocks = [keys for subset in subsets for keys in subset.hashes()]
    return np.unique(np.concatenate([np.zeros(0, np.uint64), *blocks]))


def overlap(subset: Subset, trained: Iterable[np.ndarray]) -> list[int]:
    """Return the numbers of the documents of a small `subset` that have been `trained` on."""
    keys = _all_keys([subset])
    found = [np.unique(block[is_among(block, keys)]) for block in trained]
    return subset.having(np.unique(np.concatenate([keys[:0], *found])))


def in_blocks(keys: np.ndarray) -> Iterator[np.ndarray]:
    return (keys[start : start + BLOCK] for start in range(0, len(keys), BLOCK))


# --- Choosing the validation set of one source ---


def _largest_share(fraction: float) -> float:
    """Return the share of the data past which one document or prompt is too much to hold out."""
    return max(2 * fraction, 0.1)


def with_large_groups_split(entries: np.ndarray, fraction: float) -> np.ndarray:
    """Where very many examples share a prompt, such as a greeting, key each by its content."""
    distinct = entries[np.unique(entries["content"], return_index=True)[1]]
    groups, counts = np.unique(distinct["group"], return_counts=True)
    large = groups[counts > max(_largest_share(fraction) * len(distinct), 4)]
    entries["key"] = np.where(
        is_among(entries["group"], large), entries["content"], entries["group"]
    )
    return entries


def _candidates(entries: Any, fraction: float) -> tuple[np.ndarray, float]:
    """Return the numbers of the documents with the lowest keys, by key, and a limit on a size."""
    numbers = np.zeros(0, int)
    keys = np.zeros(0, np.uint64)
    total = 0
    for more, block in _blocks(entries):
        total += int(block["size"].sum())
        is_low = block["key"] <= (keys[-1] if len(keys) == _CANDIDATES else 2**64 - 1)
        keys = np.append(keys, block["key"][is_low])
        order = keys.argsort(kind="stable")[:_CANDIDATES]
        numbers = np.append(numbers, more[is_low])[order]
        keys = keys[order]
    # A record whose copies make up much of the data stays in training, unless all are like that.
    limit = max(_largest_share(fraction) * total, _SHORT)
    lowest = entries[numbers]
    _, kinds, counts = np.unique(lowest["content"], return_inverse=True, return_counts=True)
    is_rare = (counts[kinds] - 1) * lowest["size"] <= limit
    return (numbers[is_rare] if is_rare.any() else numbers), limit


def _below_threshold(entries: Any, candidates: np.ndarray, fraction: float) -> np.ndarray:
    """Return the `candidates` to hold out: the lowest key at least, but never all the data."""
    keys = entries[candidates]["key"]
    is_low = (keys < int(fraction * 2**64)) | (keys == keys[:1])
    if len(candidates) == len(entries):
        is_low &= keys != keys[-1]
    return candidates[is_low]


def choose(entries: Any, kind: str, fraction: float) -> np.ndarray | None:
    """Return the numbers of the documents to hold out, by key, or None to hold out the end.

    The end of a text is held out if it is one document, or a few that are too long to spare one.
    Training a new BPE calls this function too, so it must not depend on the tokenizer.
    """
    candidates, longest = _candidates(entries, fraction)
    numbers = _below_threshold(entries, candidates, fraction)
    is_too_long = kind == TEXT and (entries[numbers]["size"] > longest).any()
    return None if kind in STREAMS and (is_too_long or not len(numbers)) else numbers


def _by_end(pool: Pool, fraction: float) -> tuple[Subset, Subset]:
    length = len(pool.content)
    cut = max(length - max(min(int(fraction * length), MOST_TOKENS), 2), 0)
    # Training gets one token more: its last one is read as an EOS, or only as a target.
    return Subset(pool, span=[0, cut + 1]), Subset(pool, span=[cut, length])


def _draw(pool: Pool, fraction: float, inherited: np.ndarray) -> tuple[Subset, Subset]:
    """Choose a source's own validation set, among the records that no ancestor has trained on."""
    if pool.source.kind == TOKENS:
        training, end = _by_end(pool, fraction)
        copies = np.diff(pool.bounds(training.having(_all_keys([end]))[:-1])).sum()
        if copies <= _largest_share(fraction) * len(pool.content):
            return training, end
    numbers = choose(pool.entries, pool.source.kind, fraction)
    if numbers is None:
        return _by_end(pool, fraction)
    if not len(numbers):
        raise UserError(
            "--data has only one prompt or image, so none can be held out; give --eval-data."
        )
    if len(inherited):
        candidates, _ = _candidates(pool.entries, fraction)
        trained = overlap(Subset(pool, only=candidates.tolist()), in_blocks(inherited))
        numbers = _below_threshold(
            pool.entries, candidates[~np.isin(candidates, trained)], fraction
        )
    if pool.is_stream:
        is_kept = np.diff(pool.bounds(numbers)).cumsum() <= MOST_TOKENS
        is_kept[:1] = True
    else:
        is_kept = np.unique(pool.entries[numbers]["key"], return_inverse=True)[1] < MOST_PROMPTS
    return Subset(pool), Subset(pool, only=sorted(numbers[is_kept].tolist()))


def start_of(pool: Pool) -> Subset:
    """Return a validation split, cut to its first documents if it is a long text."""
    if not pool.is_stream or len(pool.content) <= MOST_TOKENS:
        return Subset(pool)
    end = int(pool.bounds([pool.document_at(MOST_TOKENS - 1)])[0, 0])
    return Subset(pool, span=[0, end if end >= MOST_TOKENS // 2 else MOST_TOKENS])


# --- All sources together ---


def without_trained(validation: Subset, split: Split) -> Subset:
    """Remove what is trained on from a validation set, unless the user gave the very same data."""
    rest = validation.minus(overlap(validation, split.trained_keys()))
    keys = _all_keys([validation])
    if rest.is_empty and all(each.minus(each.having(keys)).is_empty for each in split.training):
        say("The validation data is the very same as --data, so it is trained on too.")
        return validation
    return rest


def _without_copies(training: Subset, keys: np.ndarray) -> Subset:
    copies = set(training.having(keys) if training.pool.source.weight else ())
    if training.span:  # The document whose end is held out is not a copy of itself.
        copies.discard(training.pool.document_at(training.span[1] - 1))
    return training.minus(copies)


def drawn(whole: Split, fraction: float, inherited: np.ndarray) -> Split:
    """Split a new run's data. `inherited` are the keys that its ancestors have trained on.

    In `whole`, a source that has no validation files is complete on both sides.
    """
    training = list(whole.training)
    validation = list(whole.validation)
    for number, subset in enumerate(validation):
        if not whole.is_given(subset):
            training[number], subset = _draw(subset.pool, fraction, inherited)
        if subset.pool.source.name:  # --eval-data has no name, and stays as the user gave it.
            subset = subset.minus(overlap(subset, in_blocks(inherited)))
        validation[number] = subset

    given = [subset for subset in validation if whole.is_given(subset)]
    rest = [_without_copies(subset, _all_keys(validation)) for subset in training]
    if given and all(subset.is_empty for subset in rest if subset.pool.source.weight):
        # All training data is in the given validation sets too, so remove it from those instead.
        drawn_keys = _all_keys(subset for subset in validation if subset not in given)
        split = Split([_without_copies(subset, drawn_keys) for subset in training], validation)
        return split._replace(
            validation=[without_trained(s, split) if s in given else s for s in validation]
        )
    pairs = zip(rest, validation, strict=False)
    if copies := sum(len({*train.without} - {*(own.only or ())}) for train, own in pairs):
        say(singular(f"Not trained on: {copies:,} records that the validation set has too."))
    return Split(rest, validation)
