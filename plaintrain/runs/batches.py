"""--show-batch: an update's rows as text, and the record that each document came from.

A batch is a function of its step, so it is built again, from corpora that note where they are read.
A store knows only the numbers of its documents, so those are counted off in their file.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from typing import Any

import jax
import numpy as np

import data
from model import Batch
from plaintrain.inputs import mixtures, pairs, parsers, readers, text
from plaintrain.inputs.encoder import Encoder
from plaintrain.inputs.held_out import Pool
from plaintrain.runs.setup import Run
from plaintrain.settings import UserError
from plaintrain.system.console import say

Reads = list[tuple[int, np.ndarray, np.ndarray]]  # each with its source, its places and marks


@dataclass(frozen=True, eq=False)
class _Watched(data.Corpus):
    source: int
    reads: Reads

    def read(self, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        tokens, marks = super().read(start, end)
        self.reads.append((self.source, self.places(start, end), marks))
        return tokens, marks


def _watched_rows(run: Run, reads: Reads) -> data.Rows:
    def watched(source: int, content: Any) -> Any:
        if isinstance(content, pairs.Examples):
            return replace(content, corpus=watched(source, content.corpus))
        parts = content.tokens, content.marks, content.stretches, content.documents
        return _Watched(*parts, source, reads)

    kind, train = run.text.kind, run.text.train
    if kind is None:
        return run.train_rows
    if kind is mixtures:
        train = [each._replace(content=watched(n, each.content)) for n, each in enumerate(train)]
    else:
        train = watched(0, train)
    return kind.rows(run.cfg, train, run.text.tokenizer, False)


def _places(row: Batch, pool: Pool, reads: Reads) -> list[int]:
    """For each document of a row, a place in the store."""
    if pool.ends is None:  # An example is read in two parts.
        return [int(places[0]) for _, places, _ in reads[::2]]
    (_, places, marks), segments = reads[-1], row.segments
    firsts = np.unique(segments, return_index=True)[1][int(0 in segments) :]
    if row.source:  # It has each part with a BOS and an EOS of its own.
        places = places[(marks != data.DOCUMENT) & (np.append(marks[1:], 0) != data.DOCUMENT)]
        firsts = firsts - 2 * np.arange(len(firsts))
    return places[firsts].tolist()


def _with_places(run: Run, kind: Any, files: tuple) -> Iterator[tuple[str, Any]]:
    """Each record. Plain text has no places of its own, so its lines are followed beside it."""
    reading = kind.reading(run.cfg, run.text.tokenizer.backend.id_to_token(run.text.tokenizer.eos))
    plain, lines = {str(file): file for file in files}, dict[str, Iterator[tuple[int, str]]]()
    records = kind.records(run.cfg, reading, list(map(readers.Span, files)))
    with ExitStack() as stack:
        for number, record in enumerate(records, 1):
            if (place := reading.latest[0]) in plain and kind is text:
                if place not in lines:
                    raw = stack.enter_context(readers.opened(plain[place]))
                    lines[place] = enumerate(parsers.lines(plain[place], raw), 1)
                own, (first, *rest) = lines[place], record.split("\n")
                line = next((n for n, each in own if first[:80] in each), None)
                deque(islice(own, len(rest)), maxlen=0)
                if len(record) > 400_000:  # It may have been cut, inside a line.
                    lines[place] = iter(())
                place += f", line {line}" if line else f", document {number}"
            yield place, record


def _origins(run: Run, pool: Pool, places: set[int]) -> dict[int, str]:
    """The file and the record of each of these places in the store."""
    kind, store, found = pool.kind, pool.store, pool.found
    if store is None:
        starts = pool.content.tokens.starts
        own = {at: starts.searchsorted(at, "right") - 1 for at in places}
        return {at: f"{found.files[n]}, token {at - starts[n]:,}" for at, n in own.items()}
    each = 1 + kind.PAIRED
    numbers = {at: replace(pool, keys=store.ends, ends=store.ends).at(at) // each for at in places}
    if not found.files:
        return {
            at: str(getattr(found.records[n], "picture", f"the sample, document {n + 1}"))
            for at, n in numbers.items()
        }

    def counted(files: tuple, number: int, size: Callable[[Any], int]) -> int:
        for place, record in _with_places(run, kind, files):
            if (count := size(record)) and number in wanted:
                names[number] = place
            number += count
        return number

    def stored(record: Any) -> int:
        documents = kind.documents(run.cfg, [record], encoder, Counter())
        return sum(len(some.lengths) for some in documents) // each

    names, wanted, first = dict[int, str](), set(numbers.values()), 0
    encoder = Encoder(run.text.tokenizer)
    pieces = zip(store.spans, store.files, strict=True)
    for files, alike in groupby(pieces, lambda piece: tuple(span.file for span in piece[0])):
        end = first + sum(arrays[-1].length for _, arrays in alike) // each
        if any(first <= n < end for n in wanted) and counted(files, first, lambda _: 1) != end:
            counted(files, first, stored)  # Some of its records gave no document.
        first = end
    return {at: names[n] for at, n in numbers.items()}


def _spelled(run: Run, ids: np.ndarray, is_scored: np.ndarray) -> str:
    """On one line, with what is scored between « and »."""
    decode = partial(run.text.tokenizer.backend.decode, skip_special_tokens=False)
    codes, text = run.cfg.model.vocab_size, ""
    runs = groupby(zip(ids.tolist(), is_scored, strict=True), lambda x: (x[1], x[0] >= codes))
    for (scored, are_codes), some in runs:
        own = [id for id, _ in some]
        part = f"[vision codes: {len(own):,}]" if are_codes else decode(own)
        text += f"«{part}»" if scored else part
    return text.replace("\\", "\\\\").replace("\n", "\\n")


def show(run: Run, step: int) -> None:
    """Print the batch of `step` as text."""
    first = max(run.data_start, 0) + 1
    if not first <= step <= run.steps:
        raise UserError(
            f"--show-batch is {step:,}; give one of its updates, {first:,} to {run.steps:,}."
        )
    reads: Reads = []
    rows, done, built = _watched_rows(run, reads), step - 1 - run.data_start, []
    pools = [part.pool for part in run.text.split.trained] if run.text.split else []
    for number in range(run.batch_size):
        reads.clear()
        batch = data.train_batch(rows, run.batch_size, run.cfg.seed, done, only=[number])
        row, source = jax.tree.map(lambda x: x[0], batch), reads[-1][0] if reads else None
        built.append((row, source, [] if source is None else _places(row, pools[source], reads)))
    origins = [
        _origins(run, pool, {at for _, source, places in built if source == n for at in places})
        for n, pool in enumerate(pools)
    ]

    say(f"Step {step:,} of {run.out}. What is scored lies between « and ».")
    for number, (row, source, places) in enumerate(built, 1):
        for index, segment in enumerate(np.unique(row.segments[row.segments > 0])):
            origin = f": {origins[source][places[index]]}" if source is not None else ""
            say(f"\nrow {number}, document {index + 1}{origin}")
            ids, scored = row.targets[inside := row.segments == segment], row.weights[inside] > 0
            if row.source:
                given = row.source.tokens[row.source.segments == segment]
                given = given[run.cfg.model.image_tokens :]
                say(f"  source  {_spelled(run, given, given < 0)}")
            else:
                ids, scored = np.append(row.tokens[inside][0], ids), np.append(False, scored)
            say(f"  {'target' if row.source else 'text':<8}{_spelled(run, ids, scored)}")
