"""A run's data, with the split that it began with, or one that its parent's training allows.

split.json says what is held out, and trained.keys what a branch must never hold out.
"""

import json
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import prepare
from config import Config, UserError
from plaintrain.inputs import bpe, cache, held_out
from plaintrain.inputs.held_out import Part, Past, Split
from plaintrain.inputs.tokenizer import Tokenizer, has_tokenizer
from plaintrain.runs import earlier, folders
from plaintrain.runs.origins import Origin
from plaintrain.system import storage
from plaintrain.system.console import say

FORMAT, _SPLIT, _TRAINED = 1, "split.json", "trained.keys"


class Data(NamedTuple):
    """What a run trains on."""

    text: prepare.Prepared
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


def _local_keys(cfg: Config, folder: Path, record: dict[str, Any]) -> Path:
    if not storage.in_bucket(folder):
        return folder / _TRAINED
    name = f"trained-{record['id']}"
    return cache.cached(cfg, name, lambda to: storage.copy(folder / _TRAINED, to / "keys")) / "keys"


def save(data: Data, out: Path, record: dict[str, Any] | None, scratch: Path) -> None:
    """Unless the run has its split already. In a bucket, the keys go by way of `scratch`."""
    if not (split := data.text.split) or (record and record["format"] == 1):
        return
    if not (out / _SPLIT).exists():
        _write_keys(scratch / _TRAINED, split, data.inherited)
        if scratch != out:
            storage.copy(scratch / _TRAINED, out / _TRAINED)
            (scratch / _TRAINED).unlink()
        saved = {"format": FORMAT, "hash": data.name, "split": _described(split)}
        storage.write(out / _SPLIT, json.dumps(saved))


def _of_first_format(
    cfg: Config, files: prepare.Files, parent: Origin, words: Tokenizer
) -> tuple[dict[str, Any], Path, bool] | None:
    """Such a parent has stored no keys, so its data is read again, where it is still there."""
    assert parent.record and parent.settings
    record, theirs = parent.record, replace(parent.settings, cache_dir=cfg.cache_dir)
    if files.fingerprints.items() <= record["fingerprints"].items():  # They may have moved.
        theirs = replace(theirs, data=cfg.data, eval_data=cfg.eval_data)
    theirs = replace(theirs, model=cfg.model, tokenizer=cfg.tokenizer)
    try:
        today, then = earlier.find(theirs, record)
        folders.refuse_other_content(parent.folder, record, then.fingerprints)
        found = earlier.split(theirs, record, today, then, words)
    except UserError:
        say(f"Warning: the data of {parent.folder} is gone, so copies of it cannot be looked for.")
        return None
    keys = cache.cached(
        cfg, f"trained-{record['id']}", lambda to: _write_keys(to / "keys", found.before)
    )
    return _described(found.split), keys / "keys", found.is_mended


def _of_branch(
    cfg: Config, files: prepare.Files, words: Tokenizer, whole: Split, parent: Origin
) -> tuple[Split, Path | None, bool]:
    """The parent's split if that still applies, else one that holds out nothing it trained on."""
    assert parent.record
    found = None
    if parent.record["format"] == 1:
        found = _of_first_format(cfg, files, parent, words)
    elif (parent.folder / _SPLIT).exists():  # A program's own rows have none.
        found = _read(parent.folder), _local_keys(cfg, parent.folder, parent.record), False
    if not found:
        return prepare.draw(cfg, whole, [Past()] * len(files.sources)), None, False
    saved, trained, is_mended = found
    is_alike = cfg.eval_fraction == parent.record["config"]["eval_fraction"]
    if is_alike and (split := _restored(saved, whole)):
        return split, trained, is_mended
    past = Past(np.array(saved["keys"], np.uint64), trained, is_strict=not cfg.is_idle)
    return prepare.draw(cfg, whole, [past] * len(files.sources)), trained, is_mended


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
        return prepare.draw(cfg, whole, [past] * len(whole.trained)), trained
    except UserError:
        split = prepare.draw(cfg, whole, [Past()] * len(whole.trained))
    say(f"Warning: {folder} has trained on all that can be held out; give --eval-data.")
    return split, trained


def _resumed(cfg: Config, out: Path, record: dict[str, Any], whole: Split) -> Split:
    """Where a reader has been mended, nothing that the run has trained on is held out."""
    saved = _read(out)
    return _restored(saved, whole) or prepare.draw(
        cfg,
        whole,
        [Past(np.array(saved["keys"], np.uint64), _local_keys(cfg, out, record))]
        * len(whole.trained),
    )


def open_data(
    cfg: Config, out: Path, record: dict[str, Any] | None, origin: Origin | None, has_begun: bool
) -> Data:
    """For the run in `out`, which has this `record` unless it is new."""
    is_old = record is not None and record["format"] == 1
    has_split = record is not None and (has_begun or (out / _SPLIT).exists())
    files, then = earlier.find(cfg, record) if record and is_old else [prepare.find(cfg)] * 2
    if record:  # Before hours of tokenising.
        folders.refuse_other_content(out, record, then.fingerprints)
        is_own = bpe.size(cfg) and cfg.tokenizer == record["config"]["tokenizer"]
        if is_own and (is_old or has_split) and has_tokenizer(out / "tokenizer"):
            cfg = replace(cfg, tokenizer=str(out / "tokenizer"))  # Another trainer may differ.
    words, pasts = prepare.make_tokenizer(cfg, files)
    if record:
        folders.refuse_other_content(out, record, prepare.fingerprints(then, words))
    if cfg.only_evaluates(has_begun) and (files.eval_data or cfg.benchmarks):
        return Data(prepare.prepared(cfg, then, words, None))

    inherited, is_mended = None, False
    if record and is_old:
        split, _, is_mended = earlier.split(cfg, record, files, then, words)
    elif record and has_split:
        split = _resumed(cfg, out, record, prepare.tokenise(cfg, files, words))
    elif origin and cfg.branch:
        whole = prepare.tokenise(cfg, files, words)
        split, inherited, is_mended = _of_branch(cfg, files, words, whole, origin)
    else:
        whole = prepare.tokenise(cfg, files, words)
        found = _of_init(cfg, whole) if cfg.init else None
        split, inherited = found or (prepare.draw(cfg, whole, pasts), None)
    text = prepare.prepared(cfg, then, words, split)
    return Data(text, cache.digest(_described(split)), is_mended, inherited)
