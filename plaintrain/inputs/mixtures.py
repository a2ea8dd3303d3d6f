"""Several sources in fixed shares: their rows, their held-out losses and their summary."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.random import Generator

from data import Rows, eval_row
from model import Batch
from plaintrain.inputs.held_out import Part, Split
from plaintrain.inputs.tokenizer import Tokenizer
from plaintrain.settings import Config

PREFIX = "loss_"  # of a source's own held-out loss


class Source(NamedTuple):
    """An entry of --data, tokenised. --eval-data is one without a name."""

    name: str
    weight: int
    kind: Any
    content: Any


def _names(entries: Sequence[str]) -> list[str]:
    """A short one for each, such as "web" for corpora/web/*.jsonl, and no two alike."""
    stems = [Path(re.split(r"[*?\[]", entry)[0]).name.partition(".")[0] for entry in entries]
    stems = [re.sub(r"[\W_]+", "_", stem).strip("_") or "data" for stem in stems]
    if len(set(stems)) == len(stems):
        return stems
    return [f"{number}_{stem}" for number, stem in enumerate(stems, 1)]


def whole_numbers(weights: Sequence[float]) -> list[int]:
    """The smallest in the proportion of `weights`. Their sum is the rows of a block."""
    fractions = [Fraction(str(weight)) for weight in weights]
    numbers = [int(f * math.lcm(*(other.denominator for other in fractions))) for f in fractions]
    return [number // math.gcd(*numbers) for number in numbers]


def sources(cfg: Config, split: Split) -> tuple[list[Source], list[Source]]:
    """Those to train on, and those that have something held out."""
    names, weights = [*_names(cfg.data), ""], [*whole_numbers(cfg.data_weights), 0]

    def of(parts: list[Part]) -> list[Source]:
        each = zip(names, weights, parts, strict=False)
        return [Source(name, weight, part.pool.kind, part.content) for name, weight, part in each]

    return of(split.trained), [source for source in of(split.held_out) if source.content]


def _padded(rows: Rows, lengths: Batch) -> Rows:
    """Pairs have rows only as long as they need."""

    def pad(array: np.ndarray, length: int) -> np.ndarray:
        return array if len(array) == length else np.pad(array, (0, length - len(array)))

    return replace(rows, build=lambda *args: jax.tree.map(pad, rows.build(*args), lengths))


def rows(cfg: Config, sources: Sequence[Source], tokenizer: Tokenizer, whole: bool) -> Rows:
    """Of all sources, in one shape. To train on, those of weight 0 do not count."""
    each = [source.kind.rows(cfg, source.content, tokenizer, whole) for source in sources]
    lengths = jax.tree.map(lambda *arrays: max(map(len, arrays)), *(eval_row(r, 0) for r in each))
    each = [_padded(rows, lengths) for rows in each]
    mixed = tuple((source.weight, rows) for source, rows in zip(sources, each, strict=True))
    starts = np.cumsum([0, *(rows.count * bool(weight or whole) for weight, rows in mixed)])

    def build(index: int, rng: Generator) -> Batch:
        number = starts.searchsorted(index, "right") - 1
        return each[number].build(int(index - starts[number]), rng)

    in_threads = any(rows.in_threads for rows in each)
    return Rows(count=int(starts[-1]), build=build, in_threads=in_threads, mixed=mixed)


def notes(cfg: Config, train: Sequence[Source], held_out: Sequence[Source]) -> list[str]:
    return [
        f"{own.name}: {note}"
        for own in train
        for apart in held_out
        if apart.name == own.name
        for note in own.kind.notes(cfg, own.content, apart.content)
    ]


def describe(sources: Sequence[Source], rows: int) -> str:
    return f"{len(sources)} sources, {rows:,} rows"


def describe_each(sources: Sequence[Source], rows: Rows, drawn: int | None = None) -> list[str]:
    """A line for each source; with its share and its epochs, if so many rows are to be `drawn`."""
    lines, block = [], sum(source.weight for source in sources)
    for source, (weight, own) in zip(sources, rows.mixed, strict=True):
        line = f"{source.name or '--eval-data'}: {source.kind.describe(source.content, own.count)}"
        if drawn is not None:
            line += f"; {weight / block:.1%}, {drawn * weight / block / own.count:.2f} epochs"
        lines.append(line)
    return lines


def overall(sources: Sequence[Source], each: list[dict[str, Any]]) -> dict[str, Any]:
    """Each source's loss, beside the means of --eval-data or else those of all, by their shares."""
    overall = each[-1]
    if sources[-1].name:
        shares = np.array([source.weight for source in sources], float)
        stacked = jax.tree.map(lambda *values: np.array(values), *each)
        overall = {}
        for name, values in stacked.items():
            # A source without vision codes has no say in their loss.
            counts = stacked.get(name.rpartition("_")[0] + "_tokens", stacked["tokens"])
            weights = shares * (counts > 0) + 1e-30
            is_count = name.endswith("tokens")
            overall[name] = values.sum(0) if is_count else np.average(values, 0, weights)
    named = {s.name: means["loss"] for s, means in zip(sources, each, strict=True) if s.name}
    return overall | {PREFIX + name: loss for name, loss in named.items()}
