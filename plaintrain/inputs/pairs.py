"""Pairs of a source and a target, with a picture or without."""

import json
import math
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, takewhile, zip_longest
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.random import Generator

import data
from data import Rows
from model import Batch
from plaintrain.inputs import cache, images, parsers, pieces, readers, token_store
from plaintrain.inputs.encoder import TEMPLATED, Documents, Encoder, batches, framed
from plaintrain.inputs.held_out import Pool
from plaintrain.inputs.readers import Reading
from plaintrain.inputs.sources import SIDES
from plaintrain.inputs.tokenizer import Tokenizer, with_markup
from plaintrain.settings import Config, ModelConfig, UserError
from plaintrain.system import storage

PAIRED = True
_SOURCE = re.compile("(?<![a-z])(source|src)(?![a-z])")
PARTED = "In {} pairs, a token that would span source and target is parted, as after a prompt."


@dataclass(frozen=True, eq=False)
class Examples:
    """Some of the examples in a token store, whose documents are sources and targets in turn."""

    corpus: data.Corpus
    bounds: np.ndarray  # for each example, where its source starts, its target starts and ends
    pictures: list[Path]  # one for each example, or none
    is_chat: bool = False  # Then the two make one text, which has all its own control tokens.
    has_bos: bool = True  # whether a decoder's row opens with one, as its prompts do

    def __len__(self) -> int:
        return len(self.bounds)

    @property
    def lengths(self) -> np.ndarray:
        """The tokens of each source and target, (examples, 2), without BOS and EOS."""
        return np.diff(self.bounds) - 2

    def read(self, index: int) -> tuple[list[int], list[int]]:
        """An example's source and target, without BOS and EOS."""
        start, middle, end = self.bounds[index]
        return self._ids(start + 1, middle - 1), self._ids(middle + 1, end - 1)

    def _ids(self, start: int, end: int) -> list[int]:
        return self.corpus.read(start, end)[0].tolist()

    def only(self, numbers: np.ndarray) -> "Examples":
        """Those of these `numbers`."""
        pictures = [self.pictures[number] for number in numbers] if self.pictures else []
        return replace(self, bounds=self.bounds[numbers], pictures=pictures)


# --- From files to a store ---


def _write_joined(cfg: Config, sides: list[Any], folder: Path) -> None:
    with (
        readers.opened(sides[0]) as first,
        readers.opened(sides[1]) as second,
        storage.writing(folder / f"{sides[0].name}.jsonl") as file,
    ):
        both = zip_longest(parsers.lines(sides[0], first), parsers.lines(sides[1], second))
        for number, lines in enumerate(both, 1):
            if None in lines and any(line and line.strip() for line in lines):
                raise UserError(
                    f"{sides[0]} and {sides[1]} look like the two sides of pairs, but only one has "
                    f"a line {number:,}. Mend that, or for plain text give each a --data-weights."
                )
            texts = [(line or "").rstrip("\n") for line in lines]
            place = f"{sides[0]}, line {number}"
            parsers.check_size(place, max(map(len, texts)), readers.LONGEST_EXAMPLE)
            file.write(f"{json.dumps(dict(zip(fields(cfg), texts, strict=True)))}\n".encode())


def joined(cfg: Config, files: list[Any]) -> list[Any]:
    """`files`, with one in the cache for each two that have sources and targets line by line."""
    known, found = {str(file).lower(): file for file in files}, dict.fromkeys(files)
    for file in (file for file in files if readers.file_format(file) in (".txt", *SIDES)):
        before, name = str(file).lower().removesuffix(file.name.lower()), file.name.lower()
        others = (_SOURCE.sub(word, name) for word in ("target", "tgt", "trg"))
        targets = (known[before + n] for n in others if n != name and before + n in known)
        if target := next(targets, None):
            hashes = [cache.file_hash(cfg, side) for side in (file, target)]
            entry = f"pairs-{cache.digest([*fields(cfg)], hashes, file.name)}"
            folder = cache.cached(cfg, entry, partial(_write_joined, cfg, [file, target]))
            found[file] = folder / f"{file.name}.jsonl"
            del found[target]
    for file in found:
        if not found[file] and readers.file_format(file) in SIDES:
            raise UserError(f"{file} is one side of pairs; give the other too, or their folder.")
    return [both or file for file, both in found.items()]


def fields(cfg: Config) -> dict[str, str | None]:
    """Each with the flag that names it."""
    if cfg.source_field == cfg.target_field:
        raise UserError("--source-field and --target-field are the same; change one of them.")
    return {cfg.source_field: "--source-field", cfg.target_field: "--target-field"}


def reading(cfg: Config, eos: str = "") -> Reading:
    """Alpaca's source has a second part."""
    more = cfg.source_field == "instruction" and cfg.target_field != "input"
    return Reading(fields=fields(cfg) | ({"input": None} if more else {}))


def records(cfg: Config, reading: Reading, parts: Sequence[readers.Span]) -> Iterator[list[str]]:
    for _, (source, target, *more) in readers.read_spans(readers.texts, reading, parts):
        yield ["\n\n".join([source, *filter(str.strip, more)]), target]


def contents(pair: list[str]) -> tuple[list[str], str, str]:
    return pair, "\0".join(pair), pair[0]


def _after(tokenizer: Tokenizer, source: list[int], both: list[int]) -> list[int]:
    """The ids of a target after those of its `source` alone, from those of `both` as one text."""
    if both[: len(source)] == source:
        return both[len(source) :]
    same = sum(takewhile(bool, map(int.__eq__, source, both)))
    spell: Any = tokenizer.backend.id_to_token
    tail, merged, end = "".join(map(spell, source[same:])), "", same
    while len(merged) < len(tail) and end < len(both):  # A token has a part of each.
        merged, end = merged + spell(both[end]), end + 1
    rest = merged.removeprefix(tail)
    return [token.id for token in tokenizer.backend.model.tokenize(rest) if rest] + both[end:]


def _as_one_text(
    encoder: Encoder, batch: list[str], is_templated: bool, remarks: Counter[str]
) -> list[list[int]]:
    """A decoder's sources have the ids that they have as prompts, and each target goes on there."""
    tokenizer, sources = encoder.tokenizer, batch[::2]
    targets = map(encoder.without_eos, batch[1::2]) if is_templated else batch[1::2]
    texts = [*sources, *map(str.__add__, sources, targets)]
    ids, counts = (encoder.spelling if is_templated else encoder).ids(texts)
    each, parts = [own.tolist() for own in np.split(ids, counts.cumsum()[:-1])], []
    for source, both in zip(each, each[len(sources) :], strict=False):
        if both[: len(source)] != source:
            remarks[PARTED] += 1
        has_bos = tokenizer.bos_in_prompts and source[:1] == [tokenizer.bos]  # Its row adds one.
        parts += [source[has_bos:], _after(tokenizer, source, both)]
    return parts


def documents(
    cfg: Config, pairs: Iterable[Sequence[str]], encoder: Encoder, remarks: Counter[str]
) -> Iterator[Documents]:
    """Of sources and targets in turn."""
    for is_templated, alike in groupby(pairs, lambda pair: encoder.is_templated("".join(pair))):
        for batch in batches(chain.from_iterable(alike)):
            if is_templated:
                remarks[TEMPLATED] += len(batch) // 2
            else:
                encoder.remark_on(batch, remarks)
            if cfg.model.encoder_layers:
                ids, counts = encoder.ids(list(map(encoder.unframed, batch)))
            else:
                parts = _as_one_text(encoder, batch, is_templated, remarks)
                ids, counts = np.fromiter(chain(*parts), "<u4"), np.array(list(map(len, parts)))
            yield framed(encoder.tokenizer, ids, counts)


def pool(store: token_store.Store) -> Pool:
    """All its examples. Those of one source are a group."""
    ends = np.concatenate([[0], *store.ends.blocks()])
    bounds = np.stack([ends[:-1:2], ends[1::2], ends[2::2]], axis=1)
    sources, targets = np.concatenate(list(store.keys().blocks())).reshape(-1, 2).T
    examples = Examples(token_store.whole(store), bounds, [])
    return Pool(examples, keys=3 * sources + 5 * targets, groups=sources, store=store)


# --- Rows ---


def kept_lengths(examples: Examples, cfg: ModelConfig, seq_len: int) -> np.ndarray:
    """`examples.lengths`, after what does not fit a row has been cut."""
    source, target = examples.lengths.T
    if cfg.encoder_layers:  # Each side has a row, and its own BOS and EOS.
        room = min(seq_len, cfg.max_positions - cfg.image_tokens)
        return np.stack([np.minimum(source, room - 2), np.minimum(target, seq_len - 2)], axis=1)
    if examples.is_chat:  # It loses its end.
        return np.stack([source, np.clip(seq_len + 1 - source, 0, target)], axis=1)
    room = seq_len - examples.has_bos  # They share a row, and the longer one gives way first.
    target = np.minimum(target, np.maximum(room - source, room // 2))
    return np.stack([np.minimum(source, room - target), target], axis=1)


def decoder_row(ids: np.ndarray, is_target: np.ndarray, length: int) -> Batch:
    packed = data.pack([ids[:-1].tolist()], length, pad=0)
    return Batch(
        tokens=packed.tokens,
        targets=data.pack([ids[1:].tolist()], length, pad=0).tokens,
        weights=np.pad(is_target[1:], (0, length + 1 - len(ids))).astype(np.float32),
        positions=packed.positions,
        segments=packed.segments,
    )


def places(examples: Examples, cfg: ModelConfig, seq_len: int) -> np.ndarray:
    """How many each example takes in the encoder's row and in the decoder's, (examples, 2)."""
    kept = kept_lengths(examples, cfg, seq_len)
    if cfg.encoder_layers:
        return kept + np.array([cfg.image_tokens + 2, 2])
    together = kept.sum(1) + (-1 if examples.is_chat else examples.has_bos)
    return np.stack([np.zeros_like(together), together], axis=1)


def example_rows(
    examples: Examples, tokenizer: Tokenizer, cfg: ModelConfig, seq_len: int
) -> data.Rows:
    """One example in each row. Rows are as long as the longest example needs, up to `seq_len`."""
    kept, bos, eos = kept_lengths(examples, cfg, seq_len), tokenizer.bos, tokenizer.eos
    source_length, length = places(examples, cfg, seq_len).max(0)

    def build(index: int, _: Generator) -> Batch:
        (start, middle, end), (S, T) = examples.bounds[index], kept[index]
        target, marks = examples.corpus.read(middle + 1, min(middle + T + 2, end))  # and one more
        if examples.is_chat:
            ids = np.append(examples._ids(start + 1, middle - 1), target[:T])
            return decoder_row(ids, np.append([False] * S, marks[:T] == 0), length)
        if not cfg.encoder_layers:  # A source loses its start, for its end leads into the target.
            prompt = [bos] * examples.has_bos + examples._ids(middle - 1 - S, middle - 1)
            ids = np.array([*prompt, *target])
            return decoder_row(ids, np.arange(len(ids)) >= len(prompt), length)
        row = data.pack_pairs([], [[bos, *target[:T], eos]], length, tokenizer)
        source = [*[tokenizer.pad] * cfg.image_tokens, *examples._ids(start, start + S + 1), eos]
        packed = data.pack([source], source_length, tokenizer.pad)
        if examples.pictures:
            pixels = images.load_image(examples.pictures[index], cfg.image_size)
            packed = replace(packed, pixels=pixels)
        return replace(row, source=packed)

    return data.Rows(count=len(examples), build=build, in_threads=bool(examples.pictures))


def rows(cfg: Config, examples: Examples, tokenizer: Tokenizer, whole: bool) -> data.Rows:
    """One example in each, or under --pack several."""
    singly = example_rows(examples, tokenizer, cfg.model, cfg.seq_len)
    if not cfg.pack:
        return singly
    return packed(singly, places(examples, cfg.model, cfg.seq_len), cfg.seq_len)


def describe(examples: Examples, rows: int) -> str:
    sources, targets = examples.lengths.sum(0)
    return f"{len(examples):,} pairs, {sources:,} source tokens, {targets:,} target tokens"


def notes(cfg: Config, train: Examples, held_out: Examples) -> list[str]:
    """How full rows are, and how many examples are cut."""

    def cut(part: Examples) -> str:
        shortened = kept_lengths(part, cfg.model, cfg.seq_len) < part.lengths
        return f"{shortened.any(1).sum():,} of {len(part):,}"

    counts = f"{cut(train)} training and {cut(held_out)} held-out examples"
    notes, taken = [], places(train, cfg.model, cfg.seq_len)
    full = taken.mean(0).sum() / taken.max(0).sum()
    if full < 0.5 and not (cfg.pack or train.pictures):
        notes.append(f"Rows are only {full:.0%} full. --pack puts several examples in each.")
    return [*notes, f"Truncated to --seq-len {cfg.seq_len}: {counts}."]


def open(cfg: Config, found: pieces.Found, tokenizer: Tokenizer) -> Pool:
    whole = pool(pieces.store(cfg, found, with_markup(tokenizer), reading(cfg)))
    return replace(whole, content=replace(whole.content, has_bos=tokenizer.bos_in_prompts))


# --- --pack: several whole examples in a row, each with a segment of its own ---


_SPARE = 1.15  # on the shorter side, so that it seldom keeps the longer one from filling


def _row_lengths(places: np.ndarray, seq_len: int) -> np.ndarray:
    """Of the encoder's row and the decoder's. The side with less in it is shorter in proportion."""
    totals = places.sum(0)
    lengths = np.ceil(_SPARE * seq_len * totals / totals.max() / 16) * 16
    return np.maximum(places.max(0), np.minimum(lengths, totals.clip(max=seq_len))).astype(int)


def _groups(places: np.ndarray, lengths: np.ndarray) -> list[list[int]]:
    """Each row takes the longest example that still fits, until none does."""
    if places[:, 0].sum() < places[:, 1].sum():  # The fuller side goes first.
        places, lengths = places[:, ::-1], lengths[::-1]
    by_length = defaultdict(list)  # the other side's length and the number of each, in order
    for number, (length, other) in sorted(enumerate(places.tolist()), key=lambda item: item[1]):
        by_length[length].append((other, number))
    left, groups = list(by_length), list[list[int]]()
    while left:
        (room, other_room), group = lengths.tolist(), []
        at = len(left)
        while at := bisect_right(left, room, hi=at):
            alike = by_length[left[at - 1]]
            if not (fitting := bisect_right(alike, (other_room, math.inf))):
                at -= 1
                continue
            other, number = alike.pop(fitting - 1)
            room, other_room = room - left[at - 1], other_room - other
            group.append(number)
            if not alike:
                del left[(at := at - 1)]
        groups.append(group)
    return groups


def _side_by_side(parts: list[Any], counts: np.ndarray, length: int) -> Any:
    """The first `counts` places of each of these Batches or Sources, in one row."""

    def join(*arrays: np.ndarray) -> np.ndarray:
        row = np.concatenate([array[:count] for array, count in zip(arrays, counts, strict=True)])
        return np.pad(row, (0, length - len(row)))

    numbered = [replace(part, segments=part.segments * n) for n, part in enumerate(parts, 1)]
    return jax.tree.map(join, *numbered)


def packed(singly: Rows, places: np.ndarray, seq_len: int) -> Rows:
    """The examples of `singly`, which take so many `places`. Every epoch has the same rows."""
    lengths = _row_lengths(places, seq_len)
    groups = _groups(places, lengths)

    def build(index: int, rng: Generator) -> Batch:
        rows, (S, T) = [singly.build(n, rng) for n in groups[index]], places[groups[index]].T
        row = _side_by_side([replace(row, source=None) for row in rows], T, lengths[1])
        sources = [row.source for row in rows if row.source]
        return replace(row, source=_side_by_side(sources, S, lengths[0]) if sources else None)

    return Rows(count=len(groups), build=build)
