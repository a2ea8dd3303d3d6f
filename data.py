"""Token store in, device-sharded batches out: packing, noise, order and mixing.

A batch is a pure function of the seed and the step, noise included. So there is no loader state
to save, and a run goes on with the same data on any number of devices.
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
from utils import row_sharding

# Beside each token lies a mark: the largest unit of text that starts there, or 0 inside a word.
# Rows are cut and noised by these alone, so training knows nothing of scripts or tokenizers.
WORD, SENTENCE, DOCUMENT = 1, 2, 3
CODE, UNSCORED = 4, 8  # Added to a mark: the token is a vision code; it is no target.

_ORDER, _TRAIN_NOISE, _EVAL_NOISE = 1, 2, 3  # These keep the random streams apart.


@dataclass(frozen=True, eq=False)
class Corpus:
    """Stretches of a store, read as one stream of documents, each BOS, text, EOS."""

    tokens: Any  # This and the next are arrays, or stand-ins that an array of places can index.
    marks: Any
    stretches: np.ndarray  # (start, end) pairs
    documents: int | None  # None: not counted

    @cached_property
    def _offsets(self) -> np.ndarray:
        return np.append(0, np.diff(self.stretches).cumsum())

    @cached_property
    def _shifts(self) -> np.ndarray:
        return self.stretches[:, 0] - self._offsets[:-1]

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def places(self, start: int, end: int) -> np.ndarray:
        """Where the stream from `start` to `end` lies in the store."""
        index = np.arange(start, min(end, len(self)))
        return index + self._shifts[self._offsets[:-1].searchsorted(index, "right") - 1]

    def read(self, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """Its tokens and marks."""
        index = self.places(start, end)
        return self.tokens[index], self.marks[index]


@dataclass(frozen=True, kw_only=True)
class Rows:
    """A data set as the loop sees it: `build(index, rng)` is a Batch without the first axis."""

    count: int
    build: Callable[[int, Generator], Batch]
    in_threads: bool = False  # worth it where `build` decodes a picture, outside Python's lock
    mixed: tuple[tuple[int, "Rows"], ...] = ()  # Then training draws from these, by their weights.
    digest: str = ""  # of what a program makes them of, so that its run notices any change


# --- Packing for denoising ---
#
# A row is a stretch of the corpus. Row i starts near i * stride, at the best place within a
# little slack: a document's start, else a sentence's, else a word's. So any row is found without
# an index, however large the corpus, and rows are on average 15/16 full, however long the
# documents. The stride also leaves room for a BOS and an EOS where a row cuts a document.
#
# `full` rows have an eighth of that slack. A model would then learn to end where its row does, and
# not where its source does. So every fourth leaves room for one more cut, at a random place.


def _slack(seq_len: int, full: bool) -> int:
    return seq_len // (128 if full else 16)


def _earliest(seq_len: int, full: bool, index: int) -> int:
    return index * (seq_len - 2 - _slack(seq_len, full)) - 2 * (index // 4) * full


def _count_rows(length: int, seq_len: int, full: bool = False) -> int:
    last = length - _slack(seq_len, full) - 1
    return max(bisect_left(range(length), last, key=partial(_earliest, seq_len, full)), 1)


def _cut(corpus: Corpus, seq_len: int, start: int, end: int, index: int, full: bool = False) -> int:
    """Where row `index` begins, when the corpus from `start` to `end` is cut into rows."""
    if index == 0:
        return start
    earliest, slack = start + _earliest(seq_len, full, index), _slack(seq_len, full)
    if earliest + slack + 1 >= end:
        return end
    _, marks = corpus.read(earliest, earliest + slack + 1)
    return earliest + int(marks.argmax())


def document_starts(corpus: Corpus) -> list[int]:
    starts = []
    for block in range(0, len(corpus), 2**20):
        _, marks = corpus.read(block, block + 2**20)
        starts += (block + np.flatnonzero(marks == DOCUMENT)).tolist()
    return starts


def _cuts_between_documents(corpus: Corpus, seq_len: int) -> list[int]:
    """The bounds of rows that split no document which fits one, at the price of more padding."""
    starts = document_starts(corpus)
    cuts, room = [], 0
    for start, end in pairwise(sorted({0, *starts, len(corpus)})):
        # Only the end of a lone document is held out without its BOS.
        length = end - start + (not starts)
        if length <= room:
            room -= length
        elif length <= seq_len:
            cuts.append(start)
            room = seq_len - length
        else:
            parts = range(_count_rows(end - start, seq_len))
            cuts += [_cut(corpus, seq_len, start, end, part) for part in parts]
            room = seq_len - (end - cuts[-1] + 1)
    return [*cuts, len(corpus)]


def _documents(corpus: Corpus, start: int, end: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Tokens and marks of each document, or part of one, in a row, without BOS and EOS."""
    tokens, marks = corpus.read(start, end + 1)
    at_bos = (marks == DOCUMENT).nonzero()[0].tolist()
    if end == len(corpus):
        at_bos.append(end - start)
    firsts = [0] + [at + 1 for at in at_bos]
    ends = [at - 1 for at in at_bos] + [end - start]
    return [(tokens[a:b], marks[a:b]) for a, b in zip(firsts, ends, strict=True) if a < b]


# --- Noise ---


def _starts(marks: np.ndarray, mark: int) -> list[int]:
    """Where the units of text begin, and the end. The first token begins one, even after a cut."""
    begins = marks >= mark
    begins[0] = True
    return [*begins.nonzero()[0].tolist(), len(marks)]


def _permute_sentences(
    tokens: np.ndarray, marks: np.ndarray, rate: float, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    bounds = _starts(marks, SENTENCE)
    if len(bounds) == 2:
        return tokens, marks
    order = np.arange(len(bounds) - 1)
    moved = (rng.random(len(order)) < rate).nonzero()[0]
    order[moved] = rng.permutation(moved)
    sentences, marks = [slice(bounds[n], bounds[n + 1]) for n in order.tolist()], marks.copy()
    marks[0] = SENTENCE
    shuffled = np.concatenate([tokens[sentence] for sentence in sentences])
    return shuffled, np.concatenate([marks[sentence] for sentence in sentences])


def _draw_spans(words: int, cfg: NoiseConfig, rng: Generator) -> list[tuple[int, int]]:
    """The first word and the end of each span to hide, in order."""
    # Fixing the number of spans rather than their total keeps the lengths truly Poisson,
    # and rounding it at random keeps the rate right for short documents.
    count = int(words * cfg.mask_rate / cfg.mean_span + rng.random())
    lengths = rng.poisson(cfg.mean_span, count).tolist()
    hidden = [total if total < words else words for total in accumulate(lengths, initial=0)]
    # Each span goes into a gap of its own between the kept words, while there are enough.
    gaps = words - hidden[-1] + 1
    kept_before = sorted((rng.permutation(max(gaps, count))[:count] % gaps).tolist())
    return [
        (kept + a, kept + b) for kept, (a, b) in zip(kept_before, pairwise(hidden), strict=True)
    ]


def add_noise(
    tokens: np.ndarray, marks: np.ndarray, cfg: NoiseConfig, mask: int, rng: Generator, *, room: int
) -> list[int]:
    """One document with its sentences shuffled and spans of words replaced by one `mask` each.

    The result has at most `room` more tokens than the document: an insertion past that is left out.
    """
    tokens, marks = _permute_sentences(tokens, marks, cfg.permute_rate, rng)
    words = _starts(marks, WORD)
    noised = tokens.tolist()
    for first, end in reversed(_draw_spans(len(words) - 1, cfg, rng)):
        if first < end or len(noised) < len(tokens) + room:
            noised[words[first] : words[end]] = [mask]
    return noised


# --- Denoising rows ---


def pack(documents: list[list[int]], seq_len: int, pad: int) -> Source:
    """Documents side by side in one row."""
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
    """One row in which each target is predicted from its source. Both come with BOS and EOS."""
    packed = pack(targets, seq_len, tokenizer.pad)
    # The decoder reads its targets one place late. BART fills the first place with EOS.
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
    """Rows of noised documents to restore. With `whole`, only those too long for a row are cut."""
    cuts = _cuts_between_documents(corpus, seq_len) if whole else None

    def cut(index: int) -> int:
        return cuts[index] if cuts else _cut(corpus, seq_len, 0, len(corpus), index, full)

    def build(index: int, rng: Generator) -> Batch:
        documents = _documents(corpus, cut(index), cut(index + 1))
        if full and not whole and index % 4 == 3 and documents:
            tokens, marks = documents.pop()
            at = rng.integers(len(tokens))
            parts = (tokens[:at], marks[:at]), (tokens[at:], marks[at:])
            documents += [part for part in parts if len(part[0])]
        room = seq_len - sum(len(tokens) + 2 for tokens, _ in documents)
        sources, targets = [], []
        for tokens, marks in documents:
            noised = add_noise(tokens, marks, cfg, tokenizer.mask, rng, room=room)
            room -= len(noised) - len(tokens)
            sources.append([tokenizer.bos, *noised, tokenizer.eos])
            targets.append([tokenizer.bos, *tokens.tolist(), tokenizer.eos])
        return pack_pairs(sources, targets, seq_len, tokenizer)

    count = len(cuts) - 1 if cuts else _count_rows(len(corpus), seq_len, full)
    return Rows(count=count, build=build)


# --- Next-token rows ---


def _starts_between_documents(corpus: Corpus, seq_len: int, eos: int) -> list[int]:
    """The first places of rows that split no document which fits one."""
    starts: list[int] = []
    for start, end in pairwise(sorted({0, *document_starts(corpus), len(corpus)})):
        # A document's closing EOS is only a target, so it needs no place in the row.
        end -= end == len(corpus) or int(corpus.read(end - 1, end)[0][0]) == eos
        if not starts or end - starts[-1] > seq_len:
            starts += range(start, end, seq_len)
    return starts


def next_token_rows(
    corpus: Corpus, tokenizer: Tokenizer, seq_len: int, *, whole: bool = False, first_code: int = 0
) -> Rows:
    """Rows in which each token predicts the next. With `whole`, only documents too long are cut.

    Otherwise row i reads the corpus from i * seq_len, so rows are full. A document that is cut
    goes on in the next row without a new BOS, and every token after a BOS is a target once,
    unless it is marked as none. The vision code c gets the id `first_code` + c.
    """
    starts: Sequence[int] = range(0, len(corpus) - 1, seq_len)
    if whole:
        starts = _starts_between_documents(corpus, seq_len, tokenizer.eos)

    def build(index: int, _: Generator) -> Batch:
        start = starts[index]
        end = min(start + seq_len, starts[index + 1] if index + 1 < len(starts) else len(corpus))
        tokens, marks = corpus.read(start, end + 1)
        tokens = tokens + first_code * (marks & CODE > 0)
        opens, places = marks == DOCUMENT, np.arange(len(tokens) - 1)
        # Nothing follows from a document's end. Where a token file has no EOS, a BOS marks it.
        is_end = (tokens[:-1] != tokenizer.eos) & (tokens[1:] == tokenizer.bos)
        real = is_end | ~opens[1:]
        opens[0] = True

        def padded(values: np.ndarray, dtype: type = np.int32) -> np.ndarray:
            row: np.ndarray = np.zeros(seq_len, dtype)
            row[: len(values)] = values * real
            return row

        return Batch(
            tokens=padded(tokens[:-1]),
            targets=padded(tokens[1:]),
            weights=padded(marks[1:] & UNSCORED == 0, np.float32),
            positions=padded(places - np.maximum.accumulate(places * opens[:-1])),
            segments=padded(opens[:-1].cumsum()),
        )

    return Rows(count=len(starts), build=build)


def text_rows(cfg: Config, corpus: Corpus, tokenizer: Tokenizer, whole: bool) -> Rows:
    """The objective on plain text: an encoder-decoder restores it, and a decoder continues it."""
    if cfg.model.encoder_layers:
        return denoising_rows(corpus, tokenizer, cfg.noise, cfg.seq_len, whole=whole, full=cfg.pack)
    first_code = cfg.model.vocab_size
    return next_token_rows(corpus, tokenizer, cfg.seq_len, whole=whole, first_code=first_code)


# --- Batches ---


def stack_rows(rows: list[Batch]) -> Batch:
    """Single rows as one batch."""
    return jax.tree.map(lambda *arrays: np.array(arrays), *rows)


def _stack_built(rows: Rows, build: Callable[[int], Batch], numbers: Iterable[int]) -> Batch:
    if not rows.in_threads:
        return stack_rows(list(map(build, numbers)))
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return stack_rows(list(threads.map(build, numbers)))


@lru_cache(maxsize=256)  # Each source of a mixture has one, which keeps its two latest epochs.
def _shuffled(count: int, seed: int) -> Callable[[int], np.ndarray]:
    return lru_cache(2)(lambda epoch: default_rng([_ORDER, seed, epoch]).permutation(count))


def _train_row(rows: Rows, seed: int, number: int) -> Batch:
    """A run's row `number`. Epochs run on into each other, and each source has its own."""
    if rows.mixed:
        source, number = orders.whose_turn([weight for weight, _ in rows.mixed], number)
        rows, seed = rows.mixed[source][1], seed + source * 2**32
    epoch, place = divmod(number, rows.count)
    if rows.count <= orders.MOST_LISTED:
        index = int(_shuffled(rows.count, seed)(epoch)[place])
    else:
        index = orders.scrambled(rows.count, seed, epoch, place)
    return rows.build(index, default_rng([_TRAIN_NOISE, seed, epoch, index]))


def train_batch(
    rows: Rows, batch_size: int, seed: int, step: int, *, only: Sequence[int] | None = None
) -> Batch:
    """The batch that follows `step` updates, or `only` some of its rows."""
    numbers = (step * batch_size + row for row in only or range(batch_size))
    return _stack_built(rows, partial(_train_row, rows, seed), numbers)


def eval_row(rows: Rows, index: int) -> Batch:
    """A row with noise that never changes. Past the last, one of no weight."""
    if index >= rows.count:
        return jax.tree.map(np.zeros_like, eval_row(rows, 0))
    return rows.build(index, default_rng([_EVAL_NOISE, index]))


def eval_batches(
    rows: Rows, batch_size: int, *, only: Sequence[int] | None = None
) -> Iterator[Batch]:
    """Every row once. Rows of no weight fill the last batch."""
    for start in range(0, rows.count, batch_size):
        indexes = (start + row for row in only or range(batch_size))
        yield _stack_built(rows, partial(eval_row, rows), indexes)


def prefetch(
    batches: Iterable[Batch], mesh: Mesh, wait: Callable = Future.result
) -> Iterator[Batch]:
    """`batches` of this host's rows, put on the devices by a thread that is two ahead."""
    sharding, batches = row_sharding(mesh), iter(batches)

    def load() -> Batch | None:
        batch = next(batches, None)
        return batch and jax.make_array_from_process_local_data(sharding, batch)

    with ThreadPoolExecutor(1) as thread:
        ahead: deque[Future[Batch | None]] = deque(thread.submit(load) for _ in range(2))
        while (batch := wait(ahead.popleft())) is not None:
            ahead.append(thread.submit(load))
            yield batch
