"""A run's data, with the split that it began with, or one that its parent's training allows.

split.json says what is held out, and trained.keys what a branch must never hold out.
"""

import json
import shutil
from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plaintrain.inputs import bpe, cache, dataset, held_out
from plaintrain.inputs.held_out import Part, Past, Split
from plaintrain.inputs.tokenizer import Tokenizer, has_tokenizer
from plaintrain.runs import earlier, folders
from plaintrain.runs.folders import Record
from plaintrain.runs.origins import Origin
from plaintrain.settings import Config, UserError
from plaintrain.system import storage
from plaintrain.system.console import say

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
    digests = [own["pool"] for own in saved["trained"] + saved["held_out"]]
    is_same = digests == [part.pool.digest for part in whole.trained + whole.held_out]
    if saved["is_used"] != whole.is_used or not is_same:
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


def save(text: dataset.Prepared, facts: Facts, out: Path) -> None:
    """Unless the run has its split already."""
    record = folders.read_record(out)
    if (split := text.split) and record and record.format > 1 and not (out / _SPLIT).exists():
        _write_keys(out / _TRAINED, split, facts.inherited)
        saved = {"format": FORMAT, "hash": facts.name, "split": _described(split)}
        storage.write(out / _SPLIT, json.dumps(saved))


def _of_first_format(
    cfg: Config, files: dataset.Files, parent: Origin, words: Tokenizer
) -> tuple[dict[str, Any], Path, bool] | None:
    """Such a parent has stored no keys, so its data is read again, where it is still there."""
    assert parent.record
    record = parent.record
    theirs = replace(folders.latest_settings(parent.folder), cache_dir=cfg.cache_dir)
    if files.fingerprints.items() <= record.fingerprints.items():  # They may have moved.
        theirs = replace(theirs, data=cfg.data, eval_data=cfg.eval_data)
    theirs = replace(theirs, model=cfg.model, tokenizer=cfg.tokenizer)
    try:
        today, then = earlier.files(theirs, parent.folder, record)
        hashed = earlier.as_hashed(theirs, record, then)
        folders.refuse_other_content(parent.folder, record, hashed.fingerprints)
        found = earlier.drawn_again(theirs, parent.folder, record, today, then, words)
    except UserError:
        say(f"Warning: the data of {parent.folder} is gone, so copies of it cannot be looked for.")
        return None
    name = f"trained-{record.id}"
    keys = cache.cached(cfg, name, lambda to: _write_keys(to / "keys", found.before))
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


def _run_of(model: str) -> Path:
    """The folder that its run has, if it is of one."""
    folder = storage.locate(folders.run_and_step(model)[0])
    return folder.parent if folder.name in ("model", "adapter") else folder


def _date(cfg: Config, out: Path, record: Record | None) -> str:
    """A chat template's today is the day when the run began, or the run that it starts from."""
    parent = cfg.branch or cfg.init
    if not record and parent and (_run_of(parent) / "run.json").exists():
        record = folders.read_record(out := _run_of(parent))
    begun = record and (record.date or folders.first_start(out).get("time", "")[:10])
    return begun or date.today().isoformat()


def _of_init(cfg: Config, model: str, whole: Split) -> tuple[Split, Path] | None:
    """A run's model has seen that run's data too, so what it has not is held out, if any is."""
    folder = _run_of(model)
    if not ((folder / _SPLIT).exists() and (record := folders.read_record(folder))):
        return None
    trained = _local_keys(cfg, folder, record)
    past = Past(np.array(_read(folder)["keys"], np.uint64), trained)
    try:
        return dataset.draw(cfg, whole, [past] * len(whole.trained)), trained
    except UserError:
        split = dataset.draw(cfg, whole, [Past()] * len(whole.trained))
    say(f"Warning: {folder} has trained on all that can be held out; give --eval-data.")
    return split, trained


def _resumed(cfg: Config, out: Path, record: Record, whole: Split) -> Split:
    """Where a reader has been mended, nothing that the run has trained on is held out."""
    saved = _read(out)
    if split := _restored(saved, whole):
        return split
    past = Past(np.array(saved["keys"], np.uint64), _local_keys(cfg, out, record))
    return dataset.draw(cfg, whole, [past] * len(whole.trained))


def open_data(
    cfg: Config,
    out: Path,
    record: Record | None,
    origin: Origin | None,
    has_begun: bool,
    frozen: str | bool = False,
) -> tuple[dataset.Prepared, Facts]:
    """For the run in `out`, which has this `record` unless it is new."""
    is_old = record is not None and record.format == 1
    has_split = record is not None and (has_begun or (out / _SPLIT).exists())
    files, then = earlier.files(cfg, out, record) if record and is_old else [dataset.find(cfg)] * 2
    hashed = earlier.as_hashed(cfg, record, then) if record and is_old else then
    if record:  # Before hours of tokenising.
        folders.refuse_other_content(out, record, hashed.fingerprints)
        is_own = bpe.size(cfg) and cfg.tokenizer == record.config.tokenizer
        if is_own and (is_old or has_split) and has_tokenizer(out / "tokenizer"):
            cfg = replace(cfg, tokenizer=str(out / "tokenizer"))  # Another trainer may differ.
    words, pasts = dataset.make_tokenizer(cfg, files)
    words = replace(words, date=_date(cfg, out, record))
    was = earlier.tokenizer(out, record, then, words) if record and is_old else words
    folders.refuse_other_content(out, record, fingerprints := dataset.fingerprints(hashed, was))
    if cfg.only_evaluates(has_begun) and (files.eval_data or cfg.benchmarks):
        return replace(dataset.prepared(cfg, then, words, None), fingerprints=fingerprints), Facts()

    inherited, is_mended = None, False
    if record and is_old:
        split, _, is_mended = earlier.drawn_again(cfg, out, record, files, then, words)
    elif record and has_split:
        split = _resumed(cfg, out, record, dataset.tokenise(cfg, files, words))
    elif origin and cfg.branch:
        whole = dataset.tokenise(cfg, files, words)
        split, inherited, is_mended = _of_branch(cfg, files, words, whole, origin)
    else:
        whole = dataset.tokenise(cfg, files, words)
        model = cfg.init or frozen  # A teacher has also trained on some of the data.
        found = _of_init(cfg, model, whole) if isinstance(model, str) else None
        split, inherited = found or (dataset.draw(cfg, whole, pasts), None)
    text = replace(dataset.prepared(cfg, then, words, split), fingerprints=fingerprints)
    return text, Facts(cache.digest(_described(split)), is_mended, inherited)
