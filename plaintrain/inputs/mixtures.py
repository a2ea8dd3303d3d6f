"""Mix several sources in fixed shares, and average their validation metrics."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import jax
import numpy as np

from data import Rows, eval_row
from model import Batch
from plaintrain.inputs.sources import Source

PREFIX = "loss_"  # A source's own validation loss is logged as this prefix and its name.


def names(entries: Sequence[str]) -> list[str]:
    """Return a short and distinct name for each entry, such as "web" for corpora/web/*.jsonl."""
    stems = [Path(re.split(r"[*?\[]", entry)[0]).name.partition(".")[0] for entry in entries]
    stems = [re.sub(r"[\W_]+", "_", stem).strip("_") or "data" for stem in stems]
    if len(set(stems)) == len(stems):
        return stems
    return [f"{number}_{stem}" for number, stem in enumerate(stems, 1)]


def whole_numbers(weights: Sequence[float]) -> list[int]:
    """Return the smallest whole numbers that are in the proportion of `weights`."""
    fractions = [Fraction(str(weight)) for weight in weights]
    denominator = math.lcm(*(fraction.denominator for fraction in fractions))
    numbers = [int(fraction * denominator) for fraction in fractions]
    return [number // math.gcd(*numbers) for number in numbers]


def _padded(rows: Rows, lengths: Batch) -> Rows:
    def pad(array: np.ndarray, length: int) -> np.ndarray:
        return array if len(array) == length else np.pad(array, (0, length - len(array)))

    return replace(rows, build=lambda *args: jax.tree.map(pad, rows.build(*args), lengths))


def mixed(each: list[Rows], weights: list[int], *, to_train: bool) -> Rows:
    """Join the sources' sequences, padded to one shape. Training leaves out those of weight 0."""
    firsts = [eval_row(rows, 0) for rows in each]
    lengths = jax.tree.map(lambda *arrays: max(map(len, arrays)), *firsts)
    parts = tuple(
        (weight, _padded(rows, lengths)) for weight, rows in zip(weights, each, strict=True)
    )
    starts = np.cumsum(
        [0, *(rows.count if weight or not to_train else 0 for weight, rows in parts)]
    )

    def build(index: int, rng: np.random.Generator) -> Batch:
        number = starts.searchsorted(index, "right") - 1
        return parts[number][1].build(int(index - starts[number]), rng)

    return Rows(count=int(starts[-1]), build=build, in_threads=each[0].in_threads, mixed=parts)


def overall(sources: Sequence[Source], each: list[dict[str, Any]]) -> dict[str, Any]:
    """Return each source's loss, with the metrics of --eval-data or else the weighted means."""
    result = each[-1]
    if sources[-1].name:
        shares = np.array([source.weight for source in sources], float)
        stacked = jax.tree.map(lambda *values: np.array(values), *each)
        result = {}
        for name, values in stacked.items():
            # A source without vision codes does not count toward their loss.
            counts = stacked.get(name.rpartition("_")[0] + "_tokens", stacked["tokens"])
            weights = shares * (counts > 0) + 1e-30
            is_count = name.endswith("tokens")
            result[name] = values.sum(0) if is_count else np.average(values, 0, weights)
    both = zip(sources, each, strict=True)
    return result | {PREFIX + source.name: means["loss"] for source, means in both if source.name}
