"""A run's data, with the split that it began with, or one that its parent's training allows.

split.json says what is held out, and trained.keys what a branch must never hold out.
"""

import io
import json
import shutil
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.random import default_rng

from plaintrain.inputs import (
    bpe,
    cache,
    captions,
    dataset,
    held_out,
    ids,
    pairs,
    parsers,
    readers,
    sources,
    text,
)
from plaintrain.inputs.held_out import Part, Past, Pool, Split
from plaintrain.inputs.pieces import Found
from plaintrain.inputs.tokenizer import Tokenizer, has_tokenizer
from plaintrain.runs import folders
from plaintrain.runs.folders import Record
from plaintrain.runs.origins import Origin
from plaintrain.settings import Config, UserError
from plaintrain.system import storage
from plaintrain.system.console import say

# --- A run in format 1 did not store its split, which is drawn again as that run drew it ---


_WORDS = dict.fromkeys(["validation", "valid", "val", "dev", "eval"], "validation")
_WORDS |= {"test": "test", "train": "train", "training": "train"}


class _Earlier(NamedTuple):
    """The `split` to go on with, and the one that it had."""

    split: Split
    before: Split
    is_mended: bool


def _is_first(folder: Path) -> bool:
    """Whether a run is of the first release, which knew no splits and looked less into a file."""
    return json.loads((folder / "run.json").read_bytes())["config"].get("data_rules", 1) == 1


def _by_endings(cfg: Config, names: Any, find_pictures: Any, **_: Any) -> sources.Listing:
    return sources.Listing((find_pictures or sources.find_files)(names), [])


def _earlier_files(
    cfg: Config, folder: Path, record: Record
) -> tuple[dataset.Files, dataset.Files]:
    """The files that the run is given today, and those that it was given."""
    lister: Any = partial(sources.find, words=_WORDS, all_configs=True)
    today = None
    with suppress(UserError):  # What a new run would be refused, this one keeps.
        today = dataset.find(cfg)
        if today.fingerprints.items() <= record.fingerprints.items():
            return today, today
    with redirect_stdout(io.StringIO()):
        before = dataset.find(cfg, _by_endings if _is_first(folder) else lister)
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


def _drawn_again(
    cfg: Config, folder: Path, today: dataset.Files, then: dataset.Files, words: Tokenizer
) -> _Earlier:
    """For the files that `_earlier_files` gives."""
    before = dataset.tokenise(cfg, then, words)
    for number, found in enumerate(then.sources):
        if before.is_given(before.held_out[number]):
            continue
        groups, least = (
            (pool := before.trained[number].pool).groups,
            0 if _is_first(folder) else 0.25,
        )
        if found.kind is captions:
            groups = np.array([caption.file_key for caption in found.records], np.uint64)
        elif found.kind is pairs and _is_first(folder):
            groups = _apart(cfg, found, words).groups
        before.trained[number], before.held_out[number] = (
            _documents(pool, cfg.eval_fraction, least)
            if groups is None
            else _examples(pool, cfg.eval_fraction, groups)
        )
    mended = held_out.without_leaks(before)
    is_mended = any(part.without for part in mended.held_out)
    if today is not then:
        trained = dataset.tokenise(cfg, today, words).trained
        mended, is_mended = held_out.without_copies(mended._replace(trained=trained)), True
    if _is_first(folder) and not is_mended:
        is_mended = any(_is_read_otherwise(cfg, each, words) for each in then.sources + then.given)
    return _Earlier(mended, before, is_mended)


# --- A stored split ---

FORMAT, _SPLIT, _TRAINED = 1, "split.json", "trained.keys"


class Facts(NamedTuple):
    """About a run's split."""

    name: str = ""  # a hash of the split
    is_mended: bool = False  # A run in format 1 had other rows than these.
    inherited: Path | None = None  # the keys that its parent trained on


def _described(split: Split) -> dict[str, Any]:
    def of(part: Part) -> dict[str, Any]:
        return vars(replace(part)) | {"pool": part.pool.digest}

    parts = {"trained": list(map(of, split.trained)), "held_out": list(map(of, split.held_out))}
    drawn = held_out.keys_of(part for part in split.held_out if part.chosen)
    return json.loads(json.dumps(parts | {"is_used": split.is_used, "keys": drawn.tolist()}))


def _restored(saved: dict[str, Any], whole: Split) -> Split | None:
    """None if the files now give other documents."""
    both = [(saved["trained"], whole.trained), (saved["held_out"], whole.held_out)]
    if saved["is_used"] != whole.is_used or any(
        [own["pool"] for own in theirs] != [part.pool.digest for part in ours]
        for theirs, ours in both
    ):
        return None
    trained, apart = (
        [Part(**own | {"pool": part.pool}) for own, part in zip(theirs, ours, strict=True)]
        for theirs, ours in both
    )
    return Split(trained, apart, whole.is_used)


def _read(folder: Path) -> dict[str, Any]:
    path = folder / _SPLIT
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] != FORMAT:
            raise UserError(f"{path} has format {saved['format']}; upgrade plaintrain for it.")
        if saved["hash"] != cache.digest(saved["split"]):
            raise ValueError("it fails its checksum")
        return saved["split"]
    except (FileNotFoundError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise UserError(
            f"{path} says what the run holds out, and does not open ({error!r:.100}). Restore a "
            f"copy, or start from its model with --init {folder}."
        ) from error


def _trained_keys(split: Split) -> Iterator[np.ndarray]:
    """With the document whose end is held out."""
    return split._replace(trained=[replace(p, shared=-1) for p in split.trained]).trained_keys()


def _write_keys(path: Path, split: Split, inherited: Path | None = None) -> None:
    with storage.writing(path) as file:
        if inherited:
            with inherited.open("rb") as theirs:
                shutil.copyfileobj(theirs, file)
        file.writelines(keys.astype("<u8").data for keys in _trained_keys(split))


def _local_keys(cfg: Config, folder: Path, record: Record) -> Path:
    if not storage.in_bucket(folder):
        return folder / _TRAINED
    name = f"trained-{record.id}"
    return cache.cached(cfg, name, lambda to: storage.copy(folder / _TRAINED, to / "keys")) / "keys"


def save(text: dataset.Prepared, facts: Facts, out: Path, scratch: Path) -> None:
    """Unless the run has its split already. In a bucket, the keys go by way of `scratch`."""
    record = folders.read_record(out)
    if (split := text.split) and record and record.format > 1 and not (out / _SPLIT).exists():
        _write_keys(scratch / _TRAINED, split, facts.inherited)
        if scratch != out:
            storage.copy(scratch / _TRAINED, out / _TRAINED)
            (scratch / _TRAINED).unlink()
        saved = {"format": FORMAT, "hash": facts.name, "split": _described(split)}
        storage.write(out / _SPLIT, json.dumps(saved))


def _of_first_format(
    cfg: Config, files: dataset.Files, parent: Origin, words: Tokenizer
) -> tuple[dict[str, Any], Path, bool] | None:
    """Such a parent has stored no keys, so its data is read again, where it is still there."""
    assert parent.record
    record, theirs = (
        parent.record,
        replace(folders.latest_settings(parent.folder), cache_dir=cfg.cache_dir),
    )
    if files.fingerprints.items() <= record.fingerprints.items():  # They may have moved.
        theirs = replace(theirs, data=cfg.data, eval_data=cfg.eval_data)
    theirs = replace(theirs, model=cfg.model, tokenizer=cfg.tokenizer)
    try:
        today, then = _earlier_files(theirs, parent.folder, record)
        folders.refuse_other_content(parent.folder, record, then.fingerprints)
        found = _drawn_again(theirs, parent.folder, today, then, words)
    except UserError:
        say(f"Warning: the data of {parent.folder} is gone, so copies of it cannot be looked for.")
        return None
    keys = cache.cached(
        cfg, f"trained-{record.id}", lambda to: _write_keys(to / "keys", found.before)
    )
    return _described(found.split), keys / "keys", found.is_mended


def _of_branch(
    cfg: Config, files: dataset.Files, words: Tokenizer, whole: Split, parent: Origin
) -> tuple[Split, Path | None, bool]:
    """The parent's split if that still applies, else one that holds out nothing it trained on."""
    assert parent.record
    found = None
    if parent.record.format == 1:
        found = _of_first_format(cfg, files, parent, words)
    elif (parent.folder / _SPLIT).exists():  # A program's own rows have none.
        found = _read(parent.folder), _local_keys(cfg, parent.folder, parent.record), False
    if not found:
        return dataset.draw(cfg, whole, [Past()] * len(files.sources)), None, False
    saved, trained, is_mended = found
    is_alike = cfg.eval_fraction == parent.record.config.eval_fraction
    if is_alike and (split := _restored(saved, whole)):
        return split, trained, is_mended
    past = Past(np.array(saved["keys"], np.uint64), trained, is_strict=not cfg.is_idle)
    return dataset.draw(cfg, whole, [past] * len(files.sources)), trained, is_mended


def _of_init(cfg: Config, whole: Split) -> tuple[Split, Path] | None:
    """A run's model has seen that run's data too, so what it has not is held out, if any is."""
    folder = storage.locate(str(cfg.init))
    folder = folder.parent if folder.name == "model" else folder
    if not ((folder / _SPLIT).exists() and (record := folders.read_record(folder))):
        return None
    past = Past(
        np.array(_read(folder)["keys"], np.uint64), trained := _local_keys(cfg, folder, record)
    )
    try:
        return dataset.draw(cfg, whole, [past] * len(whole.trained)), trained
    except UserError:
        split = dataset.draw(cfg, whole, [Past()] * len(whole.trained))
    say(f"Warning: {folder} has trained on all that can be held out; give --eval-data.")
    return split, trained


def _resumed(cfg: Config, out: Path, record: Record, whole: Split) -> Split:
    """Where a reader has been mended, nothing that the run has trained on is held out."""
    saved = _read(out)
    return _restored(saved, whole) or dataset.draw(
        cfg,
        whole,
        [Past(np.array(saved["keys"], np.uint64), _local_keys(cfg, out, record))]
        * len(whole.trained),
    )


def open_data(
    cfg: Config, out: Path, record: Record | None, origin: Origin | None, has_begun: bool
) -> tuple[dataset.Prepared, Facts]:
    """For the run in `out`, which has this `record` unless it is new."""
    is_old = record is not None and record.format == 1
    has_split = record is not None and (has_begun or (out / _SPLIT).exists())
    files, then = _earlier_files(cfg, out, record) if record and is_old else [dataset.find(cfg)] * 2
    if record:  # Before hours of tokenising.
        folders.refuse_other_content(out, record, then.fingerprints)
        is_own = bpe.size(cfg) and cfg.tokenizer == record.config.tokenizer
        if is_own and (is_old or has_split) and has_tokenizer(out / "tokenizer"):
            cfg = replace(cfg, tokenizer=str(out / "tokenizer"))  # Another trainer may differ.
    words, pasts = dataset.make_tokenizer(cfg, files)
    folders.refuse_other_content(out, record, dataset.fingerprints(then, words))
    if cfg.only_evaluates(has_begun) and (files.eval_data or cfg.benchmarks):
        return dataset.prepared(cfg, then, words, None), Facts()

    inherited, is_mended = None, False
    if record and is_old:
        split, _, is_mended = _drawn_again(cfg, out, files, then, words)
    elif record and has_split:
        split = _resumed(cfg, out, record, dataset.tokenise(cfg, files, words))
    elif origin and cfg.branch:
        whole = dataset.tokenise(cfg, files, words)
        split, inherited, is_mended = _of_branch(cfg, files, words, whole, origin)
    else:
        whole = dataset.tokenise(cfg, files, words)
        found = _of_init(cfg, whole) if cfg.init else None
        split, inherited = found or (dataset.draw(cfg, whole, pasts), None)
    text = dataset.prepared(cfg, then, words, split)
    return text, Facts(cache.digest(_described(split)), is_mended, inherited)
