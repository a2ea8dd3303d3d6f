"""Pack examples into sequences: pairs, chats and captions. data.py packs plain text."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import data
from data import UNSCORED, Rows
from model import Batch
from plaintrain.inputs import images
from plaintrain.inputs.records import PAIRS, PREFERENCES
from plaintrain.inputs.tokenizer import Tokenizer
from plaintrain.settings import Config

_SPARE = 1.15  # The shorter side gets spare room, so it seldom keeps the longer side from filling.


@dataclass(frozen=True, eq=False)
class Examples:
    """Some documents of a corpus, each a prompt or source followed by its target."""

    corpus: data.Corpus
    kind: str
    bounds: np.ndarray  # for each example: its start, the start of its target, and its end
    images: Sequence[Any] = ()  # a path for each example, if they have images

    def __len__(self) -> int:
        return len(self.bounds)

    @property
    def lengths(self) -> np.ndarray:
        """Return the number of tokens in each prompt and target, (examples, 2)."""
        return np.diff(self.bounds)

    def read(self, index: int) -> tuple[list[int], list[int]]:
        """Return the ids of an example's prompt and of its target."""
        start, middle, end = self.bounds[index]
        ids = self.corpus.read(start, end)[0].tolist()
        return ids[: middle - start], ids[middle - start :]

    def select(self, numbers: np.ndarray) -> "Examples":
        """Return the examples with these `numbers`."""
        paths = [self.images[number] for number in numbers] if self.images else ()
        return replace(self, bounds=self.bounds[numbers], images=paths)


@dataclass(frozen=True, eq=False)
class Answers(Sequence):
    """Records with several answers, read from the token cache as they are needed.

    An item has, for each answer, the ids of the prompt and that answer, and which are targets.
    """

    examples: Examples
    answers_per_record: int
    seq_len: int

    def __len__(self) -> int:
        return len(self.examples) // self.answers_per_record

    def __getitem__(self, index: Any) -> Any:
        sequences = []
        for start, _, end in self.examples.bounds.reshape(len(self), -1, 3)[index]:
            ids, flags = self.examples.corpus.read(start, min(end, start + self.seq_len + 1))
            sequences.append((ids.tolist(), (flags == 0).tolist()))
        return sequences

    def __add__(self, other: Sequence) -> list:
        return [*self, *other]

    @property
    def lengths(self) -> np.ndarray:
        """Return the number of ids in each answer's sequence, (records, answers)."""
        return self.examples.lengths.sum(1).clip(max=self.seq_len + 1).reshape(len(self), -1)


def kept_lengths(cfg: Config, examples: Examples, tokenizer: Tokenizer) -> np.ndarray:
    """Return `examples.lengths` after truncation to the sequence length."""
    prompt, target = examples.lengths.T
    if cfg.model.encoder_layers:  # Each side has a sequence of its own.
        room = min(cfg.seq_len, cfg.model.max_positions - cfg.model.image_tokens)
        return np.stack([np.minimum(prompt, room), np.minimum(target, cfg.seq_len)], axis=1)
    room = cfg.seq_len + 1  # The last token is only a target.
    if examples.kind == PAIRS:  # The longer side is truncated first.
        half = (cfg.seq_len - tokenizer.bos_in_prompts) // 2 + 1
        target = np.minimum(target, np.maximum(room - prompt, half))
        prompt = np.minimum(prompt, room - target)
    return np.stack([prompt, np.minimum(target, room - prompt)], axis=1)


def _positions(cfg: Config, kept: np.ndarray) -> np.ndarray:
    """Return the positions that each example takes in the encoder and in the decoder."""
    if cfg.model.encoder_layers:
        return kept + np.array([cfg.model.image_tokens, 0])
    return np.stack([np.zeros(len(kept), int), kept.sum(1) - 1], axis=1)


def longest(cfg: Config, examples: Examples, tokenizer: Tokenizer) -> int:
    """Return the most positions that any example takes."""
    return int(_positions(cfg, kept_lengths(cfg, examples, tokenizer)).max(initial=0))


def _packed_lengths(positions: np.ndarray, seq_len: int) -> np.ndarray:
    """Return the encoder's and the decoder's length. The emptier side is shorter in proportion."""
    totals = positions.sum(0)
    lengths = np.ceil(_SPARE * seq_len * totals / totals.max() / 16) * 16
    return np.maximum(positions.max(0), np.minimum(lengths, totals.clip(max=seq_len))).astype(int)


def _groups(positions: np.ndarray, lengths: np.ndarray) -> list[list[int]]:
    """Fill each sequence with the longest example that still fits, until none does."""
    if positions[:, 0].sum() < positions[:, 1].sum():  # The fuller side goes first.
        positions = positions[:, ::-1]
        lengths = lengths[::-1]
    by_length = defaultdict(list)  # each example's other length and its number, in order
    for number, (length, other) in sorted(enumerate(positions.tolist()), key=lambda item: item[1]):
        by_length[length].append((other, number))
    remaining = list(by_length)
    groups: list[list[int]] = []
    while remaining:
        groups.append([])
        room, other_room = lengths.tolist()
        end = len(remaining)
        while end := bisect_right(remaining, room, hi=end):
            candidates = by_length[remaining[end - 1]]
            fitting = bisect_right(candidates, (other_room, math.inf))
            if not fitting:
                end -= 1
                continue
            other, number = candidates.pop(fitting - 1)
            groups[-1].append(number)
            room -= remaining[end - 1]
            other_room -= other
            if not candidates:
                end -= 1
                del remaining[end]
    return groups


def decoder_row(sequences: Sequence[tuple[Any, Any]], length: int) -> Batch:
    """Pack a decoder's examples, each as its ids and a mask of its targets, into one sequence."""
    inputs = data.pack([ids[:-1] for ids, _ in sequences], length, pad=0)
    targets = data.pack([ids[1:] for ids, _ in sequences], length, pad=0)
    weights = data.pack([is_target[1:] for _, is_target in sequences], length, pad=0)
    return Batch(
        tokens=inputs.tokens,
        targets=targets.tokens,
        weights=weights.tokens.astype(np.float32),
        positions=inputs.positions,
        segments=inputs.segments,
    )


def rows(cfg: Config, examples: Examples, tokenizer: Tokenizer) -> Rows:
    """Build a sequence for each example, padded to the longest. With --pack, examples share one."""
    kept = kept_lengths(cfg, examples, tokenizer)
    positions = _positions(cfg, kept)
    lengths = _packed_lengths(positions, cfg.seq_len) if cfg.pack else positions.max(0)
    groups = _groups(positions, lengths) if cfg.pack else np.arange(len(examples))[:, None]
    read = examples.corpus.read

    def for_decoder(number: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and the loss mask.

        If truncated, a prompt loses its start but keeps its BOS, and a target loses its end.
        """
        middle = examples.bounds[number, 1]
        prompt, target = kept[number]
        ids, flags = read(middle - prompt, middle + target)
        if examples.kind == PAIRS and tokenizer.bos_in_prompts:
            ids[0] = tokenizer.bos
        return ids, flags != UNSCORED

    def for_encoder(number: int, side: int) -> list[int]:
        """Return the ids of a source or target. If truncated, it loses its end but not its EOS."""
        start = examples.bounds[number, side]
        return [*read(start, start + kept[number, side] - 1)[0].tolist(), tokenizer.eos]

    def build(index: int, _: np.random.Generator) -> Batch:
        numbers = groups[index]
        if not cfg.model.encoder_layers:
            return decoder_row(list(map(for_decoder, numbers)), lengths[1])
        image = [tokenizer.pad] * cfg.model.image_tokens
        source = data.pack([image + for_encoder(n, 0) for n in numbers], lengths[0], tokenizer.pad)
        if examples.images:
            pixels = images.load_image(examples.images[index], cfg.model.image_size)
            source = replace(source, pixels=pixels)
        row = data.pack_pairs([], [for_encoder(n, 1) for n in numbers], lengths[1], tokenizer)
        return replace(row, source=source)

    return Rows(count=len(groups), build=build, in_threads=bool(examples.images))


def notes(cfg: Config, train: Examples, validation: Examples, tokenizer: Tokenizer) -> list[str]:
    """Say how many examples are truncated, and suggest --pack if it would help."""

    def truncated(examples: Examples) -> str:
        is_cut = (kept_lengths(cfg, examples, tokenizer) < examples.lengths).any(1)
        return f"{is_cut.sum():,} of {len(examples):,}"

    result = []
    positions = _positions(cfg, kept_lengths(cfg, train, tokenizer))
    full = positions.mean(0).sum() / positions.max(0).sum()
    if full < 0.5 and not (cfg.pack or train.images or train.kind == PREFERENCES):
        result.append(f"Sequences are only {full:.0%} full. --pack puts several examples in each.")
    counts = f"{truncated(train)} training and {truncated(validation)} validation examples"
    return [*result, f"Truncated to --seq-len {cfg.seq_len}: {counts}."]
