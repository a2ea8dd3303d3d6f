"""The split of a run in format 1, which did not store it: drawn again as that run drew it.

What it held out stays so, but for copies of what it has trained on. Its files are read as any are.
"""

import io
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.random import default_rng

import prepare
from config import Config, UserError
from plaintrain.inputs import captions, held_out, ids, pairs, parsers, readers, sources, text
from plaintrain.inputs.held_out import Part, Pool, Split
from plaintrain.inputs.pieces import Found
from plaintrain.inputs.tokenizer import Tokenizer

_WORDS = dict.fromkeys(["validation", "valid", "val", "dev", "eval"], "validation")
_WORDS |= {"test": "test", "train": "train", "training": "train"}


class Earlier(NamedTuple):
    """The `split` to go on with, and the one that it had."""

    split: Split
    before: Split
    is_mended: bool


def _is_first(record: dict[str, Any]) -> bool:
    """Of the first release, which knew no splits and looked less far into a file."""
    return record["config"].get("data_rules", 1) == 1


def _by_endings(cfg: Config, names: Any, find_pictures: Any, **_: Any) -> sources.Listing:
    return sources.Listing((find_pictures or sources.find_files)(names), [])


def find(cfg: Config, record: dict[str, Any]) -> tuple[prepare.Files, prepare.Files]:
    """The files that the run is given today, and those that it was given."""
    lister: Any = partial(sources.find, words=_WORDS, all_configs=True)
    today = None
    with suppress(UserError):  # What a new run would be refused, this one keeps.
        today = prepare.find(cfg)
        if today.fingerprints.items() <= record["fingerprints"].items():
            return today, today
    with redirect_stdout(io.StringIO()):
        before = prepare.find(cfg, _by_endings if _is_first(record) else lister)
    return today or before, before


def _documents(pool: Pool, fraction: float, least: float) -> tuple[Part, Part]:
    count, length = len(pool.keys), len(pool.content)
    if pool.by_end or count == 1:
        return held_out.by_end(pool, fraction * length)
    room = wanted = min(int(fraction * length), 1_000_000)
    drawn = default_rng(0).choice(count, min(count, 100_000), replace=False)
    chosen, others = [], {}
    for number, (start, end) in zip(drawn.tolist(), pool.bounds(drawn).tolist(), strict=True):
        if end - start <= room:
            chosen.append(number)
            room -= end - start
        else:
            others[number] = end - start
    if others and (not chosen or room > (1 - least) * wanted):
        shortest = min(others, key=others.__getitem__)
        if chosen and others[shortest] > length / 2:
            return held_out.by_end(pool, fraction * length)
        chosen.append(shortest)
    return held_out.by_numbers(pool, chosen)


def _examples(pool: Pool, fraction: float, groups: np.ndarray) -> tuple[Part, Part]:
    numbers = held_out.numbered(groups if len(np.unique(groups)) > 1 else pool.keys)
    count = np.clip(round(fraction * (numbers.max() + 1)), 1, 2000)
    drawn = default_rng(0).choice(numbers.max() + 1, count, replace=False)
    return held_out.by_numbers(pool, np.flatnonzero(np.isin(numbers, drawn)).tolist())


def _apart(cfg: Config, found: Found, tokenizer: Tokenizer) -> Pool:
    """Pairs whose sides are tokenised each alone, as they are for an encoder."""
    with redirect_stdout(io.StringIO()):
        model = replace(cfg.model, encoder_layers=1, vision_codes=0)
        return pairs.open(replace(cfg, model=model), found, tokenizer)


def _is_read_otherwise(cfg: Config, found: Found, tokenizer: Tokenizer) -> bool:
    """Than by the first release."""
    if found.kind is ids:
        marks = ids.open(cfg, found, tokenizer).content._marks
        return marks.eos is not None or any(
            ids.open_file(f).dtype != "<u2" and not ids.open_file(f).offset for f in found.files
        )
    if found.kind is pairs:
        own, theirs = pairs.open(cfg, found, tokenizer), _apart(cfg, found, tokenizer)
        has_input = "input" in (readers.first_fields(found.files[0]) or [])
        return own.digest != theirs.digest or (has_input and "input" in pairs.reading(cfg).fields)
    reading = text.reading(cfg, str(tokenizer.backend.id_to_token(tokenizer.eos)))
    for file in (file for file in found.files if readers.file_format(file) == ".txt"):
        with readers.opened(file) as raw:
            has_eos = parsers._txt_document(parsers._opening(file, raw), reading.eos) == "file"
            if has_eos or not readers.is_plain(file, raw, reading.headers):
                return True
    return False


def split(
    cfg: Config, record: dict[str, Any], today: prepare.Files, then: prepare.Files, words: Tokenizer
) -> Earlier:
    """For the files that `find` gives."""
    before = prepare.tokenise(cfg, then, words)
    for number, found in enumerate(then.sources):
        if before.is_given(before.held_out[number]):
            continue
        groups, least = (
            (pool := before.trained[number].pool).groups,
            0 if _is_first(record) else 0.25,
        )
        if found.kind is captions:
            groups = np.array([caption.file_key for caption in found.records], np.uint64)
        elif found.kind is pairs and _is_first(record):
            groups = _apart(cfg, found, words).groups
        before.trained[number], before.held_out[number] = (
            _documents(pool, cfg.eval_fraction, least)
            if groups is None
            else _examples(pool, cfg.eval_fraction, groups)
        )
    mended = held_out.without_leaks(before)
    is_mended = any(part.without for part in mended.held_out)
    if today is not then:
        trained = prepare.tokenise(cfg, today, words).trained
        mended, is_mended = held_out.without_copies(mended._replace(trained=trained)), True
    if _is_first(record) and not is_mended:
        is_mended = any(_is_read_otherwise(cfg, each, words) for each in then.sources + then.given)
    return Earlier(mended, before, is_mended)
