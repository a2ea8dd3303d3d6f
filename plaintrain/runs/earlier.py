"""A run in format 1, which stored no split.

That is drawn again as the run drew it, and carried over to today's reading, whose rows may differ.
"""

import json
import math
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.random import default_rng

import data
from plaintrain.hf import florence
from plaintrain.inputs import (
    cache,
    captions,
    chats,
    dataset,
    held_out,
    ids,
    pairs,
    parsers,
    readers,
    sources,
    templates,
    text,
)
from plaintrain.inputs.encoder import TEMPLATED
from plaintrain.inputs.held_out import Part, Pool, Split
from plaintrain.inputs.pieces import Found
from plaintrain.inputs.tokenizer import Tokenizer, has_tokenizer, load_tokenizer
from plaintrain.runs import folders
from plaintrain.runs.folders import Record
from plaintrain.settings import Config, UserError
from plaintrain.system.console import silenced

_CHECKED_ROWS = 20_000
_WORDS = dict.fromkeys(["validation", "valid", "val", "dev", "eval"], "validation")
_WORDS |= {"test": "test", "train": "train", "training": "train"}


class Drawn(NamedTuple):
    """The `split` to go on with, and the one that it had."""

    split: Split
    before: Split
    is_mended: bool


def _is_first(folder: Path) -> bool:
    """Whether a run is of the first release, which knew no splits and looked less into a file."""
    return json.loads((folder / "run.json").read_bytes())["config"].get("data_rules", 1) == 1


def _by_endings(cfg: Config, names: Any, find_pictures: Any, **_: Any) -> sources.Listing:
    return sources.Listing((find_pictures or sources.find_files)(names), [])


def files(cfg: Config, folder: Path, record: Record) -> tuple[dataset.Files, dataset.Files]:
    """The files that the run is given today, and those that it was given."""
    lister: Any = partial(sources.find, words=_WORDS, all_configs=True)
    today = None
    with suppress(UserError):  # What a new run would be refused, this one keeps.
        today = dataset.find(cfg)
        if as_hashed(cfg, record, today).fingerprints.items() <= record.fingerprints.items():
            return today, today
    with silenced():
        before = dataset.find(cfg, _by_endings if _is_first(folder) else lister)
    is_alike = today and [f.kind for f in today.sources] == [f.kind for f in before.sources]
    return today if today and is_alike else before, before


def as_hashed(cfg: Config, record: Record, given: dataset.Files) -> dataset.Files:
    """The files under the run's own hashes. It did not read a picture's "prefix" as its prompt."""

    def of(found: Any) -> Any:
        if not (found and found.kind is captions):
            return found
        texts = [(florence.spell_out(cfg.prompt), caption.text) for caption in found.records]
        pictures = [found.hashes[caption.picture] for caption in found.records]
        return replace(found, digest=cache.digest(pictures, texts))

    if given.fingerprints.items() <= record.fingerprints.items():
        return given
    return dataset.Files(
        [*map(of, given.sources)], [*map(of, given.validation)], of(given.eval_data)
    )


def tokenizer(folder: Path, record: Record, given: dataset.Files, words: Tokenizer) -> Tokenizer:
    """Today's `words` as the run had them: as their file says, and with any piece <s> as a BOS."""
    words = replace(words, edges=())
    if not (words.for_decoder and has_tokenizer(folder / "tokenizer")):
        return words
    stored = load_tokenizer(str(folder / "tokenizer"), for_decoder=True, as_declared=False)
    is_ours = str(words.chat_template).endswith(templates.PLAIN)
    template = (stored if is_ours else words).chat_template
    own = replace(words, backend=stored.backend, chat_template=template)
    if (vocab := stored.backend.get_vocab()).items() <= words.backend.get_vocab().items():
        for bos in words.bos, *(vocab[each] for each in ("<s>", "<bos>") if each in vocab):
            found = dataset.fingerprints(given, replace(own, bos=bos))
            if found["tokenizer"] == record.fingerprints.get("tokenizer"):
                return replace(own, bos=bos)
    return words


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
    with silenced():
        model = replace(cfg.model, encoder_layers=1, vision_codes=0)
        return pairs.open(replace(cfg, model=model), found, tokenizer)


def _had_the_first_otherwise(cfg: Config, found: Found, tokenizer: Tokenizer) -> bool:
    """Whether the first release read it otherwise than the second."""
    if found.kind is ids:
        marks = ids.open(cfg, found, tokenizer).content.marks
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
            has_eos = parsers.document_in(parsers.opening_text(file, raw), reading.eos) == "file"
            if has_eos or not readers.is_plain(file, raw, reading.headers):
                return True
    return False


def _has_other_rows(cfg: Config, found: Found, words: Tokenizer, was: Tokenizer) -> bool:
    """Though its documents or examples have the keys that they had."""
    if found.kind is chats:
        fields = readers.first_fields(found.files[0], [["tools"]]) or []
        return "tools" in fields and "tools[]" not in fields
    for file in map(ids.open_file, found.files if found.kind is ids else ()):
        is_bare = not (file.index or file.offset)
        if (file.index and words.for_decoder) or (is_bare and file.dtype != "<u2"):
            return True
    return words.bos != was.bos or (found.kind is pairs and not words.bos_in_prompts)


def _moved(split: Split, onto: Split) -> Split:
    """The same documents, as `onto` has tokenised them."""

    def place(old: Pool, new: Pool, token: int) -> int:
        number = np.array([min(old.at(token), len(old.keys) - 1)])
        return math.ceil(np.interp(token, old.bounds(number)[0], new.bounds(number)[0]))

    def moved(part: Part, whole: Part) -> Part:
        span = part.span and [place(part.pool, whole.pool, token) for token in part.span]
        return replace(part, pool=whole.pool, span=span)

    trained, apart = (list(map(moved, *sides)) for sides in zip(split[:2], onto[:2], strict=True))
    return Split(trained, apart, split.is_used)


def _pools(split: Split) -> list[Pool]:
    return [part.pool for part in split.trained + split.held_out]


def drawn_again(
    cfg: Config,
    folder: Path,
    record: Record,
    today: dataset.Files,
    then: dataset.Files,
    words: Tokenizer,
) -> Drawn:
    """For what `files` gives."""
    was = tokenizer(folder, record, then, words)
    before = now = dataset.tokenise(cfg, then, words)
    remarks = {remark for pool in _pools(now) for remark in pool.remarks}
    is_same = was.backend.to_str() == words.backend.to_str()
    is_same &= was.chat_template == words.chat_template
    if TEMPLATED in remarks or cfg.control_tokens == "ids" or not is_same:
        with silenced():
            before = dataset.tokenise(cfg, then, was)
    pools = list(zip(_pools(before), _pools(now), strict=True))
    is_mended = pairs.PARTED in remarks or any(old.digest != new.digest for old, new in pools)
    if any(len(old.keys) != len(new.keys) for old, new in pools):
        before = now
    onto = Split(list(now.trained), list(now.held_out), now.is_used)

    for number, found in enumerate(then.sources):
        if before.is_given(before.held_out[number]):
            continue
        pool = before.trained[number].pool
        groups, least = pool.groups, 0 if _is_first(folder) else 0.25
        if found.kind is captions:
            groups = np.array([caption.file_key for caption in found.records], np.uint64)
        elif found.kind is pairs and _is_first(folder):
            groups = _apart(cfg, found, was).groups
        if groups is None:
            parts = _documents(pool, cfg.eval_fraction, least)
        else:
            parts = _examples(pool, cfg.eval_fraction, groups)
        before.trained[number], before.held_out[number] = parts
    mended = held_out.without_leaks(before := _moved(before, onto))
    is_mended |= any(part.without for part in mended.held_out)
    is_mended |= as_hashed(cfg, record, then) is not then
    if today is not then:
        trained = dataset.tokenise(cfg, today, words).trained
        mended, is_mended = held_out.without_copies(mended._replace(trained=trained)), True
    for found in then.sources + then.given:
        is_mended = is_mended or _has_other_rows(cfg, found, words, was)
        is_mended = is_mended or (_is_first(folder) and _had_the_first_otherwise(cfg, found, words))
    return Drawn(mended, before, is_mended)


def had_other_targets(
    folder: Path, record: Record | None, text: dataset.Prepared, rows: data.Rows
) -> bool:
    """Whether its first steps on conversations counted other targets than today's `rows` have."""
    metrics = folder / "metrics.jsonl"
    if not (record and record.format == 1 and text.has_chats and metrics.exists()):
        return False
    size, first = record.config.batch_size or 1, folders.first_start(folder).get("from_step", 0)
    found = re.findall(rb'"step": (\d+),.*"tokens": (\d+)', metrics.read_bytes())
    counts = {0: 0} | {int(step): int(count) for step, count in found}
    steps = sorted(step for step in counts if 0 <= (step - first) * size <= _CHECKED_ROWS) or [0]
    batch_of = partial(data.train_batch, rows, size, record.config.seed)
    today = sum(int(batch_of(step).weights.sum()) for step in range(steps[0], steps[-1]))
    return today != counts[steps[-1]] - counts[steps[0]]
