"""Give a run its data, with the split that it began with or one that its ancestors allow.

split.json says what a run holds out. trained.keys lists all that it and its ancestors train on, so
that a run which starts from it never validates on any of that.
"""

import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from plaintrain.inputs import benchmarks, bpe, cache, dataset, split
from plaintrain.inputs.fields import some
from plaintrain.inputs.prepared import Collator, Prepared
from plaintrain.inputs.split import Split, Subset
from plaintrain.inputs.tokenizer import has_tokenizer, with_special_tokens
from plaintrain.runs import folders, launches, migrations
from plaintrain.runs.folders import Record
from plaintrain.settings import Config, UserError
from plaintrain.system import storage
from plaintrain.system.console import say, singular

_SPLIT, _TRAINED = "split.json", "trained.keys"


class Facts(NamedTuple):
    """What a run needs to know about its split."""

    name: str = ""  # Losses are comparable as long as this stays the same.
    inherited: np.ndarray | None = None  # its ancestors' keys, if the split has yet to be saved
    validates: bool = True  # False if a program's validation rows may have been trained on
    benchmarks: Sequence[str] = ()  # the hashes of files that were left out of --data

    def is_named(self, name: str | None) -> bool:
        """Return whether losses on the split `name` compare with ours. "" has never changed."""
        return self.name in ("", name)


# --- split.json and trained.keys ---


def _described(data: Split) -> dict[str, Any]:
    def describe(subset: Subset) -> dict[str, Any]:
        numbers = {"only": subset.only, "span": subset.span, "without": list(subset.without)}
        return numbers | {"documents": subset.pool.digest, "is_used": subset.pool.source.weight > 0}

    training, validation = (list(map(describe, subsets)) for subsets in data)
    return {"training": training, "validation": validation}


def _read(folder: Path) -> dict[str, Any]:
    path = folder / _SPLIT
    try:
        saved = json.loads(path.read_bytes())
        if saved.pop("hash") != cache.digest(saved):
            raise ValueError("it fails its checksum")
        return saved
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} says what the run holds out, and does not open ({error!r:.100}). Restore a "
            f"copy. To start from the model regardless, copy {folder}/model elsewhere for --init."
        ) from error


def save(data: Split, facts: Facts, out: Path) -> None:
    """Write the split, unless the run has it already."""
    if facts.inherited is None:
        return
    digest = xxhash.xxh3_64()
    with storage.writing(out / _TRAINED) as file:
        for keys in chain(split.in_blocks(facts.inherited), data.trained_keys()):
            file.write(content := keys.astype("<u8").tobytes())
            digest.update(content)
        trained = {"bytes": file.tell(), "hash": digest.hexdigest()}
    saved = {"format": folders.FORMAT, "name": facts.name, "validates": facts.validates}
    saved |= {"trained": trained, **_described(data)}
    storage.write(out / _SPLIT, json.dumps(saved | {"hash": cache.digest(saved)}))


def _restored(folder: Path, data: Prepared, whole: Split) -> tuple[Split, Facts] | None:
    """Return the split of the run in `folder`, or None if `whole` has other documents."""
    if migrations.is_pending(folder):
        upgraded = migrations.split_of(folder, data, whole)
        return upgraded and (upgraded[0], Facts(upgraded[1]))
    saved = _read(folder)
    sides = []
    for side, subsets in _described(whole).items():
        same = [
            [(each["documents"], each["is_used"]) for each in s] for s in (subsets, saved[side])
        ]
        if same[0] != same[1]:
            return None
        pairs = zip(getattr(whole, side), saved[side], strict=True)
        sides.append([Subset(s.pool, own["only"], own["span"], own["without"]) for s, own in pairs])
    return Split(*sides), Facts(saved["name"], validates=saved["validates"])


def _trained_keys(cfg: Config, folder: Path, whole: Split, is_own: bool = False) -> Iterator[bytes]:
    """Yield the keys that the run in `folder` and its own ancestors have trained on."""
    if migrations.is_pending(folder):
        yield from migrations.trained_keys(cfg, folder, whole, is_own)
        for parent in ancestors(launches.latest_settings(folder)):
            yield from _trained_keys(cfg, parent, whole) if parent != folder else ()
        return
    expected = _read(folder)["trained"]
    digest = xxhash.xxh3_64()
    if (folder / _TRAINED).exists():
        with (folder / _TRAINED).open("rb") as file:
            while block := file.read(min(2**20, expected["bytes"] - file.tell())):
                digest.update(block)
                yield block
    if digest.hexdigest() != expected["hash"]:
        raise folders.damaged_keys(folder)


def _inherited(cfg: Config, runs: list[Path], whole: Split, is_own: bool = False) -> np.ndarray:
    """Collect the keys of `runs` in a temporary file, because there may be very many."""
    with tempfile.TemporaryFile() as file:
        for folder in runs:
            file.writelines(_trained_keys(cfg, folder, whole, is_own))
        file.flush()
        return np.memmap(file, "<u8", "r") if file.tell() else np.zeros(0, np.uint64)


# --- Ancestors ---


def ancestors(cfg: Config, teacher: str | bool = False) -> list[Path]:
    """Return the runs that made --branch, --init and a `teacher`, by any spelling."""
    runs = []
    for name in filter(
        None, [cfg.branch or cfg.init, teacher if isinstance(teacher, str) else None]
    ):
        folder = storage.locate(folders.run_and_step(name)[0])
        if folder.is_dir():  # Its files may be links into a run, or it may be one itself.
            links = [storage.resolved(file).parent.parent for file in folder.glob("*.json")]
            places = (folder, folder.parent, *links)
            run = next((place for place in places if (place / "run.json").exists()), None)
            runs += [storage.resolved(run)] if run else []
    return list(dict.fromkeys(runs))


def _new_split(
    cfg: Config, runs: list[Path], prepared: Prepared, whole: Split
) -> tuple[Split, Facts]:
    """Keep the only parent's split if the data is the same. Otherwise draw one."""
    inherited = _inherited(cfg, runs, whole)
    parent = folders.read_record(runs[0]) if len(runs) == 1 else None
    restored = None
    if parent and parent.config.eval_fraction == cfg.eval_fraction and whole.training:
        restored = _restored(runs[0], prepared, whole)
    if restored and (cfg.branch or not all(subset.is_empty for subset in restored[0].validation)):
        data, facts = restored
    else:
        data = dataset.draw(cfg, whole, inherited)
        facts = Facts(cache.digest(_described(data)) if whole.training else "")
    for subset in data.validation:
        if not subset.pool.source.name and (
            seen := split.overlap(subset, split.in_blocks(inherited))
        ):
            counts = singular(f"{len(seen):,} records of {len(subset.pool.entries):,}")
            say(f"Warning: --eval-data overlaps what {some(runs)} trained on, in {counts}.")
    return data, facts._replace(inherited=inherited)


def _resumed(cfg: Config, out: Path, prepared: Prepared, whole: Split) -> tuple[Split, Facts]:
    restored = _restored(out, prepared, whole)
    if restored and not migrations.is_pending(out):
        return restored
    inherited = _inherited(cfg, [out], whole, is_own=True)
    if restored:
        return restored[0], restored[1]._replace(inherited=inherited)
    if migrations.is_pending(out):
        data = migrations.without_validation(whole, inherited)
    else:  # A later release reads the files as other documents.
        data = dataset.draw(cfg, whole, inherited)
    return data, Facts(cache.digest(_described(data)), inherited, validates=bool(whole.training))


def _date(out: Path, record: Record | None, runs: list[Path]) -> str:
    """A chat template's "today" is the first day of this run or of its parent."""
    if not record and runs:
        out = runs[0]
        record = folders.read_record(out)
    return (record and migrations.first_day(out, record)) or date.today().isoformat()


def open_own_rows(
    cfg: Config, out: Path, record: Record | None, data: Prepared, teacher: str | bool
) -> tuple[Prepared, Facts]:
    """A program's own rows have no keys, but their run passes on those of its ancestors."""
    if not record:
        return data, _new_split(cfg, ancestors(cfg, teacher), data, data.split)[1]
    facts = _resumed(cfg, out, data, data.split)[1]
    if data.own_rows and not facts.validates:
        data = replace(data, own_rows=(data.own_rows[0], replace(data.own_rows[1], count=0)))
    return data, facts


def open_data(
    cfg: Config,
    out: Path | None = None,
    record: Record | None = None,
    *,
    teacher: str | bool = False,
    collator: Collator | None = None,
    answers: Sequence[str] = (),
    only_evaluates: bool = False,
) -> tuple[Prepared, Facts]:
    """Find, tokenize and split the data of a new run, or of the run in `out` that has `record`."""
    out = out or Path()
    runs = [] if record else ancestors(cfg, teacher)
    parent = folders.read_record(runs[0]) if cfg.branch and runs else None
    left_out = record.benchmarks if record else []
    if not record:
        left_out = [cache.file_hash(cfg, file) for file in benchmarks.find(cfg).values()]
        left_out += parent.benchmarks if parent else []
    found = dataset.find(cfg, answers, left_out, strict=not (record or parent))
    if record:  # This check comes before hours of tokenizing.
        migrations.check_data(cfg, out, found)
        folders.refuse_other_content(out, record, found.fingerprints)
        is_own_bpe = bpe.size(cfg) and cfg.tokenizer == record.config.tokenizer
        if is_own_bpe and has_tokenizer(out / "tokenizer"):  # Another release may train another.
            cfg = replace(cfg, tokenizer=str(out / "tokenizer"))

    tokenizer = replace(dataset.make_tokenizer(cfg, found), date=_date(out, record, runs))
    if collator and collator.special_tokens:
        tokenizer = with_special_tokens(tokenizer, collator.special_tokens)
    fingerprints = found.fingerprints | {
        "tokenizer": dataset.fingerprint(tokenizer, found.has_chats)
    }
    if record:
        migrations.check_tokenizer(out, tokenizer)
        folders.refuse_other_content(out, record, fingerprints)
    data = Prepared(
        cfg=cfg,
        tokenizer=tokenizer,
        split=Split([], []),
        fingerprints=fingerprints,
        has_chats=found.has_chats,
        collator=collator,
    )

    if only_evaluates and (found.eval_data or cfg.benchmarks):
        subsets = dataset.for_evaluation(cfg, found, tokenizer)
        facts = Facts() if record else _new_split(cfg, runs, data, data.split)[1]
    elif record:
        subsets, facts = _resumed(cfg, out, data, dataset.tokenize(cfg, found, tokenizer))
    else:
        subsets, facts = _new_split(cfg, runs, data, dataset.tokenize(cfg, found, tokenizer))
    return replace(data, split=subsets), facts._replace(benchmarks=left_out)
