"""Turn the token cache into batches on the devices: packing, noise, shuffling and mixing.

A batch, including its noise, is a pure function of the seed and the step. So there is no loader
state to save, and a run resumes with the same data on any number of devices.
"""

import os
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.random import Generator, default_rng

from model import Batch, Source
from plaintrain.inputs import orders
from plaintrain.inputs.tokenizer import Tokenizer
from plaintrain.settings import Config, NoiseConfig
from utils import batch_sharding

# Each token has a boundary flag, kept in `marks`: the largest unit of text that starts at that
# token, or 0 inside a word. Cutting and noising use only these flags, so training needs no
# knowledge of writing systems or tokenizers.
WORD, SENTENCE, DOCUMENT = 1, 2, 3
CODE = 4  # This bit of a flag says that the token is a vision code.
UNSCORED = 8  # This bit says that the token is not a target.

_ORDER, _TRAIN_NOISE, _EVAL_NOISE = 1, 2, 3  # These keep the random streams apart.


@dataclass(frozen=True, eq=False)
class Corpus:
    """Ranges of a token cache, read as one stream of documents. A document is BOS, text, EOS."""

    tokens: Any  # an array, or any object that an array of indexes can index
    marks: Any  # the tokens' boundary flags, indexed in the same way
    stretches: np.ndarray  # the (start, end) of each range
    documents: int | None  # None if the documents were not counted

    @cached_property
    def _offsets(self) -> np.ndarray:
        return np.append(0, np.diff(self.stretches).cumsum())

    @cached_property
    def _shifts(self) -> np.ndarray:
        return self.stretches[:, 0] - self._offsets[:-1]

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def places(self, start: int, end: int) -> np.ndarray:
        """Return the indexes in the token cache of the stream from `start` to `end`."""
        index = np.arange(start, min(end, len(self)))
        return index + self._shifts[self._offsets[:-1].searchsorted(index, "right") - 1]

    def read(self, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens and boundary flags of the stream from `start` to `end`."""
        index = self.places(start, end)
        return self.tokens[index], self.marks[index]


@dataclass(frozen=True, kw_only=True)
class Rows:
    """A data set of `count` sequences. `build(index, rng)` returns a Batch with no batch axis."""

    count: int
    build: Callable[[int, Generator], Batch]
    in_threads: bool = False  # Threads help if `build` releases the GIL, as decoding images does.
    mixed: tuple[tuple[int, "Rows"], ...] = ()  # a mixture's (weight, source) pairs to train on
    digest: str = ""  # a hash of a program's own data, so that its run notices any change


# --- Packing for denoising ---
#
# A sequence is a range of the corpus. Sequence i starts near i * stride, at the best boundary
# within a little slack: the start of a document, or else of a sentence, or else of a word. So we
# can find any sequence without an index, however large the corpus is, and sequences are on average
# 15/16 full, however long the documents are. The stride also leaves room for a BOS and an EOS where
# a sequence cuts a document.
#
# With `full`, the slack is an eighth of that. A model would then learn to stop at the end of the
# sequence instead of at the end of its source. To prevent that, every fourth sequence leaves room
# for one more cut, at a random position.


def _slack(seq_len: int, full: bool) -> int:
    return seq_len // (128 if full else 16)


def _earliest_start(seq_len: int, full: bool, index: int) -> int:
    start = index * (seq_len - 2 - _slack(seq_len, full))
    if full:
        start -= 2 * (index // 4)
    return start


def _count_sequences(length: int, seq_len: int, full: bool = False) -> int:
    last = length - _slack(seq_len, full) - 1
    return max(bisect_left(range(length), last, key=partial(_earliest_start, seq_len, full)), 1)


def _cut(corpus: Corpus, seq_len: int, start: int, end: int, index: int, full: bool = False) -> int:
    """Return where sequence `index` starts, if the corpus from `start` to `end` is cut up."""
    if index == 0:
        return start
    earliest = start + _earliest_start(seq_len, full, index)
    limit = earliest + _slack(seq_len, full) + 1
    if limit >= end:
        return end
    _, marks = corpus.read(earliest, limit)
    return earliest + int(marks.argmax())


def document_starts(corpus: Corpus) -> list[int]:
    """Return the index of each document's first token."""
    starts = []
    for block in range(0, len(corpus), 2**20):
        _, marks = corpus.read(block, block + 2**20)
        starts += (block + np.flatnonzero(marks == DOCUMENT)).tolist()
    return starts


def _cuts_between_documents(corpus: Corpus, seq_len: int) -> list[int]:
    """Return the bounds of sequences that cut only over-long documents. They need more padding."""
    starts = document_starts(corpus)
    cuts = []
    room = 0
    for start, end in pairwise(sorted({0, *starts, len(corpus)})):
        length = end - start
        if not starts:  # The validation split of a single document is its end, which lacks a BOS.
            length += 1
        if length <= room:
            room -= length
        elif length <= seq_len:
            cuts.append(start)
            room = seq_len - length
        else:
            parts = range(_count_sequences(end - start, seq_len))
            cuts += [_cut(corpus, seq_len, start, end, part) for part in parts]
            room = seq_len - (end - cuts[-1] + 1)
    return [*cuts, len(corpus)]


def _documents(corpus: Corpus, start: int, end: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the tokens and flags of each document or fragment in a range, without BOS and EOS."""
    tokens, marks = corpus.read(start, end + 1)
    bos_indexes = (marks == DOCUMENT).nonzero()[0].tolist()
    if end == len(corpus):
        bos_indexes.append(end - start)
    starts = [0] + [index + 1 for index in bos_indexes]
    ends = [index - 1 for index in bos_indexes] + [end - start]
    return [(tokens[a:b], marks[a:b]) for a, b in zip(starts, ends, strict=True) if a < b]


# --- Noise ---


def _unit_bounds(marks: np.ndarray, unit: int) -> list[int]:
    """Return the index at which each word or sentence starts, followed by the text's length."""
    is_start = marks >= unit
    is_start[0] = True  # The text may have been cut in the middle of a unit.
    return [*is_start.nonzero()[0].tolist(), len(marks)]


def _permute_sentences(
    tokens: np.ndarray, marks: np.ndarray, rate: float, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    bounds = _unit_bounds(marks, SENTENCE)
    if len(bounds) == 2:
        return tokens, marks
    order = np.arange(len(bounds) - 1)
    moved = (rng.random(len(order)) < rate).nonzero()[0]
    order[moved] = rng.permutation(moved)
    sentences = [slice(bounds[n], bounds[n + 1]) for n in order.tolist()]
    marks = marks.copy()
    marks[0] = SENTENCE
    shuffled = np.concatenate([tokens[sentence] for sentence in sentences])
    return shuffled, np.concatenate([marks[sentence] for sentence in sentences])


def _draw_spans(words: int, cfg: NoiseConfig, rng: Generator) -> list[tuple[int, int]]:
    """Return the (start, end) of each span to mask, counted in words and in order."""
    # Fixing the number of spans rather than their total length keeps the lengths truly Poisson.
    # Rounding that number at random keeps the mask rate right for short documents.
    count = int(words * cfg.mask_rate / cfg.mean_span + rng.random())
    lengths = rng.poisson(cfg.mean_span, count).tolist()
    masked = [total if total < words else words for total in accumulate(lengths, initial=0)]
    # Each span goes into a different gap between the kept words, as long as there are enough gaps.
    gaps = words - masked[-1] + 1
    kept_before = sorted((rng.permutation(max(gaps, count))[:count] % gaps).tolist())
    return [
        (kept + a, kept + b) for kept, (a, b) in zip(kept_before, pairwise(masked), strict=True)
    ]


def add_noise(
    tokens: np.ndarray, marks: np.ndarray, cfg: NoiseConfig, mask: int, rng: Generator, *, room: int
) -> list[int]:
    """Shuffle a document's sentences, and replace spans of words by one `mask` token each.

    An empty span inserts a mask. That insertion is skipped if it would make the result more than
    `room` tokens longer than the document.
    """
    tokens, marks = _permute_sentences(tokens, marks, cfg.permute_rate, rng)
    word_bounds = _unit_bounds(marks, WORD)
    noised = tokens.tolist()
    for start, end in reversed(_draw_spans(len(word_bounds) - 1, cfg, rng)):
        if start < end or len(noised) < len(tokens) + room:
            noised[word_bounds[start] : word_bounds[end]] = [mask]
    return noised


# --- Sequences for denoising ---


def pack(documents: list[list[int]], seq_len: int, pad: int) -> Source:
    """Pack documents into one sequence, and pad it to `seq_len`."""
    tokens = np.full(seq_len, pad, np.int32)
    positions, segments = np.zeros((2, seq_len), np.int32)
    start = 0
    for segment, document in enumerate(documents, 1):
        end = start + len(document)
        tokens[start:end] = document
        positions[start:end] = np.arange(len(document))
        segments[start:end] = segment
        start = end
    return Source(tokens=tokens, positions=positions, segments=segments)


def pack_pairs(
    sources: list[list[int]], targets: list[list[int]], seq_len: int, tokenizer: Tokenizer
) -> Batch:
    """Pack sources and their targets into one example. Both must already have BOS and EOS."""
    packed = pack(targets, seq_len, tokenizer.pad)
    # The decoder's input is the targets shifted right. BART fills the first position with EOS.
    shifted = np.where(packed.positions == 0, tokenizer.eos, packed.tokens[np.arange(seq_len) - 1])
    return Batch(
        tokens=np.where(packed.segments > 0, shifted, tokenizer.pad),
        targets=packed.tokens,
        weights=(packed.segments > 0).astype(np.float32),
        positions=packed.positions,
        segments=packed.segments,
        source=pack(sources, seq_len, tokenizer.pad),
    )


def denoising_rows(
    corpus: Corpus,
    tokenizer: Tokenizer,
    cfg: NoiseConfig,
    seq_len: int,
    *,
    whole: bool = False,
    full: bool = False,
) -> Rows:
    """Return sequences of noised documents to restore. `whole` cuts only over-long documents."""
    cuts = _cuts_between_documents(corpus, seq_len) if whole else None

    def cut(index: int) -> int:
        return cuts[index] if cuts else _cut(corpus, seq_len, 0, len(corpus), index, full)

    def build(index: int, rng: Generator) -> Batch:
        documents = _documents(corpus, cut(index), cut(index + 1))
        if full and not whole and index % 4 == 3 and documents:
            tokens, marks = documents.pop()
            split = rng.integers(len(tokens))
            parts = (tokens[:split], marks[:split]), (tokens[split:], marks[split:])
            documents += [part for part in parts if len(part[0])]
        room = seq_len - sum(len(tokens) + 2 for tokens, _ in documents)
        sources = []
        targets = []
        for tokens, marks in documents:
            noised = add_noise(tokens, marks, cfg, tokenizer.mask, rng, room=room)
            room -= len(noised) - len(tokens)
            sources.append([tokenizer.bos, *noised, tokenizer.eos])
            targets.append([tokenizer.bos, *tokens.tolist(), tokenizer.eos])
        return pack_pairs(sources, targets, seq_len, tokenizer)

    count = len(cuts) - 1 if cuts else _count_sequences(len(corpus), seq_len, full)
    return Rows(count=count, build=build)


# --- Sequences for next-token prediction ---


def _starts_between_documents(corpus: Corpus, seq_len: int, eos: int) -> list[int]:
    """Return the starts of sequences that cut only the documents too long for one sequence."""
    starts: list[int] = []
    for start, end in pairwise(sorted({0, *document_starts(corpus), len(corpus)})):
        # A document's closing EOS is only a target, so it takes no position in the sequence.
        if end == len(corpus) or int(corpus.read(end - 1, end)[0][0]) == eos:
            end -= 1
        if not starts or end - starts[-1] > seq_len:
            starts += range(start, end, seq_len)
    return starts


def next_token_rows(
    corpus: Corpus, tokenizer: Tokenizer, seq_len: int, *, whole: bool = False, first_code: int = 0
) -> Rows:
    """Return sequences for next-token prediction. `whole` cuts only over-long documents.

    Otherwise sequence i reads the corpus from i * seq_len, so the sequences are full. A document
    that is cut continues in the next sequence without a new BOS. Every token after a BOS is a
    target exactly once, unless it is UNSCORED. The vision code c gets the id `first_code` + c.
    """
    starts: Sequence[int] = range(0, len(corpus) - 1, seq_len)
    if whole:
        starts = _starts_between_documents(corpus, seq_len, tokenizer.eos)

    def build(index: int, _: Generator) -> Batch:
        start = starts[index]
        end = min(start + seq_len, starts[index + 1] if index + 1 < len(starts) else len(corpus))
        tokens, marks = corpus.read(start, end + 1)
        tokens = tokens + np.where(marks & CODE, first_code, 0)
        opens_document = marks == DOCUMENT
        indexes = np.arange(len(tokens) - 1)
        # A document's last token has no target, so it becomes padding. The exception is a token
        # file without EOS, where the model learns to end a document by predicting the next BOS.
        ends_with_bos = (tokens[:-1] != tokenizer.eos) & (tokens[1:] == tokenizer.bos)
        is_real = ends_with_bos | ~opens_document[1:]
        opens_document[0] = True

        def padded(values: np.ndarray, dtype: type = np.int32) -> np.ndarray:
            sequence: np.ndarray = np.zeros(seq_len, dtype)
            sequence[: len(values)] = values * is_real
            return sequence

        return Batch(
            tokens=padded(tokens[:-1]),
            targets=padded(tokens[1:]),
            weights=padded(marks[1:] & UNSCORED == 0, np.float32),
            positions=padded(indexes - np.maximum.accumulate(indexes * opens_document[:-1])),
            segments=padded(opens_document[:-1].cumsum()),
        )

    return Rows(count=len(starts), build=build)


def text_rows(cfg: Config, corpus: Corpus, tokenizer: Tokenizer, whole: bool) -> Rows:
    """Choose the objective: denoising for an encoder-decoder, and otherwise the next token."""
    if cfg.model.encoder_layers:
        return denoising_rows(corpus, tokenizer, cfg.noise, cfg.seq_len, whole=whole, full=cfg.pack)
    first_code = cfg.model.vocab_size
    return next_token_rows(corpus, tokenizer, cfg.seq_len, whole=whole, first_code=first_code)


# --- Batches ---


def stack_rows(rows: list[Batch]) -> Batch:
    """Stack single sequences into a batch."""
    return jax.tree.map(lambda *arrays: np.array(arrays), *rows)


def _build_batch(rows: Rows, build: Callable[[int], Batch], numbers: Iterable[int]) -> Batch:
    if not rows.in_threads:
        return stack_rows(list(map(build, numbers)))
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return stack_rows(list(threads.map(build, numbers)))


@lru_cache(maxsize=256)  # Each source of a mixture has its own entry.
def _epoch_orders(count: int, seed: int) -> Callable[[int], np.ndarray]:
    """Return a function that gives an epoch's permutation, and caches the two latest."""
    return lru_cache(2)(lambda epoch: default_rng([_ORDER, seed, epoch]).permutation(count))


def _train_row(rows: Rows, seed: int, number: int) -> Batch:
    """Return a run's sequence `number`. A batch can span epochs, and each source has its own."""
    if rows.mixed:
        source, number = orders.mixture_source([weight for weight, _ in rows.mixed], number)
        _, rows = rows.mixed[source]
        seed = seed + source * 2**32
    epoch, position = divmod(number, rows.count)
    if rows.count <= orders.MOST_LISTED:
        index = int(_epoch_orders(rows.count, seed)(epoch)[position])
    else:
        index = orders.scrambled(rows.count, seed, epoch, position)
    return rows.build(index, default_rng([_TRAIN_NOISE, seed, epoch, index]))


def train_batch(
    rows: Rows, batch_size: int, seed: int, step: int, *, only: Sequence[int] | None = None
) -> Batch:
    """Return the batch that comes after `step` steps. `only` selects some of its sequences."""
    numbers = (step * batch_size + offset for offset in only or range(batch_size))
    return _build_batch(rows, partial(_train_row, rows, seed), numbers)


def eval_row(rows: Rows, index: int) -> Batch:
    """Return a validation sequence, whose noise is fixed. Past the last index, return padding."""
    if index >= rows.count:
        return jax.tree.map(np.zeros_like, eval_row(rows, 0))
    return rows.build(index, default_rng([_EVAL_NOISE, index]))


def eval_batches(
    rows: Rows, batch_size: int, *, only: Sequence[int] | None = None
) -> Iterator[Batch]:
    """Yield every sequence once. Sequences of padding fill up the last batch."""
    for start in range(0, rows.count, batch_size):
        indexes = (start + offset for offset in only or range(batch_size))
        yield _build_batch(rows, partial(eval_row, rows), indexes)


def prefetch(
    batches: Iterable[Batch], mesh: Mesh, wait: Callable = Future.result
) -> Iterator[Batch]:
    """Put this host's `batches` on the devices, in a thread that stays two batches ahead."""
    sharding = batch_sharding(mesh)
    batches = iter(batches)

    def load() -> Batch | None:
        batch = next(batches, None)
        return batch and jax.make_array_from_process_local_data(sharding, batch)

    with ThreadPoolExecutor(1) as thread:
        ahead: deque[Future[Batch | None]] = deque(thread.submit(load) for _ in range(2))
        while (batch := wait(ahead.popleft())) is not None:
            ahead.append(thread.submit(load))
            yield batch
