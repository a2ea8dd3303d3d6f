"""Upgrade a run folder of format 1 or 2. No other module knows what those formats were like.

Format 2 stored its split by the documents' numbers, which still hold if the files are read as the
same documents. Format 1 stored no split, so such a run keeps only a validation set that has files
of its own. An upgrade replaces trained.keys by a superset, then split.json, then run.json. Each
file is replaced atomically, and the run opens after a kill at any point.
"""

import argparse
import json
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

import checkpoint
import convert
from config import PRESETS
from plaintrain.hf import adapters, florence
from plaintrain.inputs import cache, dataset, fields, samples, sources, split, token_cache
from plaintrain.inputs.files import File
from plaintrain.inputs.prepared import Collator, Prepared
from plaintrain.inputs.records import CAPTIONS, CHATS, CLIPS, PAIRS, STREAMS, TEXT, TOKENS
from plaintrain.inputs.split import Pool, Split, Subset
from plaintrain.inputs.tokenizer import Tokenizer, has_tokenizer, load_tokenizer
from plaintrain.runs import folders, identity, launches
from plaintrain.runs.folders import Record
from plaintrain.settings import Config, UserError
from plaintrain.system.console import say, silenced


def _record(folder: Path) -> Record:
    record = folders.read_record(folder)
    assert record
    return record


def _old_split(folder: Path) -> dict[str, Any]:
    """Return the content of split.json, or nothing if the run has none."""
    path = folder / "split.json"
    try:
        saved = dict(json.loads(path.read_bytes())) if path.exists() else {}
        if saved.get("format") == 1 and saved["hash"] != cache.digest(saved["split"]):
            raise ValueError("it fails its checksum")
        return saved
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error!r:.100}); restore a copy.") from error


def is_old(record: Record) -> bool:
    """Return whether a run began in an earlier format."""
    return min(record.format, record.first_format) < 3


def is_pending(folder: Path) -> bool:
    """Return whether the run's split is still in an old format."""
    return _record(folder).format < 3 and _old_split(folder).get("format") != 3


def _had_own_rows(record: Record) -> bool:
    """A program's rows were known only by their hash, even those of DPO and span corruption."""
    return record.config.data == (record.fingerprints["data"],)


# --- Finding the run, and its settings ---


def _began_with(folder: Path, cfg: Config, custom_loss: Any) -> bool:
    """Return whether this command began the run in `folder`, which is named after its rows."""
    start = launches.read(folder)[0]
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--data", nargs="*", default=[])
    parser.add_argument("--eval-data", "--eval_data", nargs="*", default=[])
    parser.add_argument("--seq-len", "--seq_len", default=PRESETS.get(cfg.preset, cfg).seq_len)
    flags, _ = parser.parse_known_args(shlex.split(start["command"]))
    given = tuple(flags.data), tuple(flags.eval_data), float(flags.seq_len)
    theirs = start["config"]
    then = replace(
        cfg,
        data=tuple(theirs["data"]),
        eval_data=tuple(theirs["eval_data"]),
        seq_len=theirs["seq_len"],
    )
    is_same_data = given == (cfg.data, cfg.eval_data, cfg.seq_len) and then.data != cfg.data
    return is_same_data and identity.folder(then, custom_loss) == folder


def find_folder(
    cfg: Config, custom_loss: Any, collator: Collator | None, loss_code: str | None
) -> Path:
    """Return the run's folder, which an earlier release may have given another name."""
    collator_name = collator.name if collator else None
    folder = identity.folder(cfg, custom_loss, collator=collator_name, loss_code=loss_code)
    if cfg.out or (folder / "run.json").exists():
        return folder
    if collator:
        runs = [path.parent for path in sorted(Path("runs").glob(f"{cfg.preset}-*/starts.jsonl"))]
        others = [other for other in runs if _began_with(other, cfg, custom_loss)]
    else:  # The name once knew a loss only by its name, and in format 1 no repeated flags.
        others = [identity.folder(cfg, custom_loss)]
        other = identity.folder(replace(cfg, repeated=()), custom_loss)
        record = folders.read_record(other)
        if record and min(record.format, record.first_format) == 1:
            others.append(other)
    for other in others:
        record = folders.read_record(other)
        if record and record.fingerprints.get("loss_code", loss_code) == loss_code:
            return other
    return folder


def as_begun(cfg: Config, record: Record | None, notes: list[str]) -> Config:
    """In a run that began in format 1, a flag that repeats its preset's value has no effect."""
    if not (record and min(record.format, record.first_format) == 1):
        return cfg
    ours, theirs = identity.settings(cfg), identity.settings(record.config)
    for name in cfg.repeated:
        if ours[name] != theirs[name]:
            notes.append(f"This run keeps {identity.flag(name)} {theirs[name]}, as it began.")
    return replace(cfg, repeated=())


def upgraded(
    cfg: Config, out: Path, record: Record, collator: Collator | None, has_own_rows: bool
) -> Record:
    """Return an old record without the fingerprints that only this module can still check."""
    if record.format == 3:
        return record
    history = launches.read(out)
    intervals = {launch["config"].get("keep_every", 0) for launch in history}
    record = replace(
        record,
        kept_every=sorted({record.config.keep_every, *intervals} - {0}),
        first_step=history[0]["from_step"] if history and record.config.branch else 0,
    )
    unchecked = ["data", "eval_data", "tokenizer"]
    if has_own_rows != _had_own_rows(record) and not (collator and _had_own_rows(record)):
        return record  # This is another run, which the fingerprints will show.
    if has_own_rows:
        unchecked.pop()
    fingerprints = {
        name: value for name, value in record.fingerprints.items() if name not in unchecked
    }
    if collator and _had_own_rows(record):
        fingerprints["collator"] = collator.name
        config = replace(record.config, data=cfg.data, eval_data=cfg.eval_data, seq_len=cfg.seq_len)
        record = replace(record, config=config)
    return replace(record, fingerprints=fingerprints)


def first_day(out: Path, record: Record) -> str:
    """Return the date on which a run began, if that is known."""
    return record.date or next((launch["time"][:10] for launch in launches.read(out)), "")


def has_parents_reference(out: Path, record: Record | None) -> bool:
    """Return whether a branch began when frozen=True meant the initial weights of its parent."""
    if not record or record.fingerprints.get("frozen") == "branch point":
        return False
    if is_old(record) and not record.config.init:
        raise UserError(
            f"{out} was trained against a frozen model with random weights, which was a bug. "
            "Give another --out to train against the weights that it branched from."
        )
    return is_old(record)


def least_steps(record: Record | None, done: int) -> int:
    """Earlier releases counted epochs otherwise, so their runs may be past today's last step."""
    return done if record and is_old(record) else 0


def finish(out: Path, record: Record) -> None:
    """Replace an old run.json by this launch's `record`, once the new split has been saved."""
    old = _record(out)
    if old.format < 3:
        record = replace(record, result=old.result, data_start=old.data_start, typed_init="")
        folders.write_record(out, replace(record, first_format=old.format))


# --- Checking that a model is the same ---


def state_digest(folder: Path, step: int, record: Record) -> str:
    """Hash a checkpoint's whole state. An old run has recorded this for its --init."""
    header = checkpoint.header(folder / "checkpoints" / str(step))
    return cache.digest(header.get("checksums") or record.id, step)


def old_model_digest(cfg: Config, folder: Path, adapted: bool) -> str:
    """Return the digest that an old run has recorded for a model. Format 1 ignored an adapter."""
    return convert.files_digest(cfg, folder, adapted)


def check_adapter(folder: Path) -> None:
    """An old adapter has no digest of its base, but the record of its run has."""
    is_old = (folder / adapters.CONFIG).exists() and not adapters.read_base(folder)
    if not (is_old and folder.name == "adapter" and (folder.parent / "run.json").exists()):
        return
    record = _record(folder.parent)
    base = convert.base_of(folder)
    is_on_another = (
        fields.read_object(folder / adapters.CONFIG)["r"] != record.config.model.lora_rank
    )
    if is_on_another or base.name == adapters.BASE_COPY or "init" not in record.fingerprints:
        return
    if old_model_digest(Config(), base, adapted=False) != record.fingerprints["init"]:
        raise convert.wrong_base(folder, f"{base} has other weights now")


# --- Checking that the data is the same ---


def _old_digests(cfg: Config, found: dataset.Sources) -> dict[str, list[File]]:
    """Return every hash that a release may have recorded for this data.

    With each come the files that it trained on, but that are a validation or test split today.
    """
    digests: dict[str, list[File]] = {}
    if not cfg.data:
        digests[cache.digest(samples.documents(), cfg.text_field, cfg.txt_document)] = []
    for source in found.training + found.given:
        digests[source.digest] = []
        if source.kind == CAPTIONS:  # Format 1 ignored an image's own "prefix".
            images = [cache.file_hash(cfg, File(each.image)) for each in source.captions]
            prompt = florence.spell_out(cfg.prompt)
            digests[cache.digest(images, [(prompt, each.text) for each in source.captions])] = []
    # Format 1 knew fewer names of splits, and read all the configs of a data set.
    entries = [(name,) for name in cfg.data] if cfg.data_weights else [cfg.data]
    for names in [] if cfg.model.image_size else [*entries, cfg.eval_data]:
        train, validation, test = dataset.listing(cfg, names, strict=False)
        everything = [file for name in names for file in sources.list_entry(cfg, name)]
        for extra in [], validation, test, validation + test, everything:
            files = list({f.identity: f for f in everything if f in train or f in extra}.values())
            extra = [file for file in extra if file not in train]
            if files and files[0].format == ".bin":
                digests.setdefault(dataset.source_of(cfg, files).digest, extra)
            elif files:
                hashes = {file: cache.file_hash(cfg, file) for file in files}
                for kind in TEXT, PAIRS, CHATS, CLIPS:
                    settings = dataset.settings_of(cfg, kind, files)
                    digests.setdefault(dataset.digest_of(hashes, settings), extra)
    return digests


def check_data(cfg: Config, out: Path, found: dataset.Sources) -> list[File]:
    """Raise if an old run was given other files. Return any that it trained on beside `found`."""
    record = _record(out)
    if record.format == 3 or _had_own_rows(record):
        return []
    if found.fingerprints.items() <= record.fingerprints.items():
        return []
    with silenced():
        digests = _old_digests(cfg, found) if record.format == 1 or not cfg.data else {}
    for name, today in found.fingerprints.items():
        recorded = record.fingerprints.get(name, today)
        # Format 1 may have had no validation split where there is one today.
        is_known = (recorded or record.format == 1) and set(recorded.split()) <= digests.keys()
        if not is_known:
            folders.refuse_other_content(out, record, {name: today})
    return [file for each in record.fingerprints["data"].split() for file in digests.get(each, ())]


def check_tokenizer(out: Path, tokenizer: Tokenizer) -> None:
    """Raise if an old run had other tokens. Its special tokens and its template may differ."""
    record = _record(out)
    if record.format < 3 and has_tokenizer(out / "tokenizer"):
        stored = load_tokenizer(str(out / "tokenizer"), for_decoder=tokenizer.for_decoder)
        is_same = stored.backend.get_vocab().items() <= tokenizer.backend.get_vocab().items()
        if not is_same or (
            record.format == 2 and stored.chat_template not in (None, tokenizer.chat_template)
        ):
            folders.refuse_other_content(out, record, {"tokenizer": ""})


# --- The split ---


def _is_read_as_before(pool: Pool, digest: str) -> bool:
    """Return whether a pool has the documents that format 2 recorded as `digest`."""
    if pool.source.kind == PAIRS:  # Their ids have not changed.
        return digest.startswith(f"{len(pool.entries)}-")
    if pool.source.kind != CHATS:
        return digest == pool.digest
    hasher = xxhash.xxh3_64()
    for number in range(len(pool.content)):
        prompt, target = pool.content.read(number)
        bounds = np.cumsum([0, len(prompt), len(target)])
        keys = token_cache.hashes(np.array(prompt + target), bounds[:-1], bounds[1:])
        hasher.update((keys * np.array([3, 5], np.uint64)).sum().tobytes())
    return digest == f"{len(pool.content)}-{hasher.hexdigest()}"


def without_validation(whole: Split, trained: np.ndarray) -> Split:
    """Train on all of each source. A validation set that has files of its own loses its copies."""
    validation = []
    for subset in whole.validation:
        if not whole.is_given(subset):
            subset = Subset(subset.pool, only=[])
        elif subset.pool.source.name:
            subset = subset.minus(split.overlap(subset, split.in_blocks(trained)))
        else:
            subset = split.without_trained(subset, whole)
        validation.append(subset)
    return Split(whole.training, validation)


def split_of(folder: Path, data: Prepared, whole: Split) -> tuple[Split, str] | None:
    """Return an old run's split and its name, if it can continue with the same batches."""
    record = _record(folder)
    if data.own_rows:  # They have changed if they came from prepare.prepare or prepare.answers.
        return (whole, "") if data.fingerprints.items() <= record.fingerprints.items() else None
    if record.format == 1:
        is_same = data.fingerprints.items() <= record.fingerprints.items()
        is_text = all(subset.pool.source.kind in (TEXT, TOKENS) for subset in whole.training)
        is_given = all(map(whole.is_given, whole.validation))
        validation = [split.without_trained(each, whole) for each in whole.validation if is_given]
        return (Split(whole.training, validation), "") if is_same and is_text and is_given else None
    if not (saved := _old_split(folder)):
        return None
    sides = []
    for subsets, name in zip(whole, ("trained", "held_out"), strict=True):
        parts = saved["split"][name]
        pairs = list(zip(subsets, parts, strict=False))
        if len(parts) != len(subsets) or not all(
            _is_read_as_before(s.pool, p["pool"]) for s, p in pairs
        ):
            return None
        sides.append([Subset(s.pool, p["chosen"], p["span"], p["without"]) for s, p in pairs])
    is_used = [subset.pool.source.weight > 0 for subset in whole.training]
    return (Split(*sides), saved["hash"]) if is_used == saved["split"]["is_used"] else None


def _stored_keys(folder: Path, saved: dict[str, Any]) -> Iterator[bytes]:
    """Yield format 2's trained.keys. It had no checksum, but it has a key for each document."""
    path = folder / "trained.keys"
    parts = zip(saved["split"]["trained"], saved["split"]["is_used"], strict=True)
    least = sum(
        int(p["pool"].split("-")[0]) - len(p["without"])
        for p, used in parts
        if used and not p["span"]
    )
    size = 0
    if path.exists():
        with path.open("rb") as file:
            while block := file.read(2**20):
                size += len(block)
                yield block
    if size % 8 or size < max(8 * least, 8):
        raise folders.damaged_keys(folder)


def _read_again(cfg: Config, folder: Path, are_streams: set[bool]) -> Iterator[np.ndarray]:
    """Yield the keys of what the run in `folder` trained on, given its config."""
    record = _record(folder)
    found = dataset.find(cfg, strict=False)
    extra = check_data(cfg, folder, found)
    if not any((source.kind in STREAMS) in are_streams for source in found.training):
        return
    tokenizer = replace(dataset.make_tokenizer(cfg, found), date=record.date)
    whole = dataset.tokenize(cfg, found, tokenizer)
    data = Prepared(cfg=cfg, tokenizer=tokenizer, split=whole, fingerprints={"data": ""})
    restored = split_of(folder, data, whole)
    yield from (restored[0] if restored else whole).trained_keys()
    if extra:
        others = dataset.Sources([], [], dataset.source_of(cfg, extra))
        yield from dataset.for_evaluation(cfg, others, tokenizer).training[0].hashes()


def trained_keys(cfg: Config, folder: Path, whole: Split, is_own: bool) -> Iterator[bytes]:
    """Yield the keys of what an old run trained on, as far as they matter for the data `whole`.

    Format 2 stored hashes of ids, which are still keys of text. Other data is read again.
    """
    record = _record(folder)
    if saved := _old_split(folder):
        yield from _stored_keys(folder, saved)
    are_streams = {subset.pool.is_stream for subset in whole.validation}
    if not are_streams or (saved and are_streams == {True}) or (is_own and record.format == 2):
        return
    digests = " ".join(subset.pool.source.digest for subset in whole.training)
    if not (is_own or digests == record.fingerprints["data"]):
        cfg = replace(launches.latest_settings(folder), cache_dir=cfg.cache_dir)
    tokenizer = "bytes" if record.config.tokenizer == "bytes" else str(folder / "tokenizer")
    cfg = replace(cfg, model=record.config.model, tokenizer=tokenizer, init=None)
    try:
        with silenced():
            keys = [block.tobytes() for block in _read_again(cfg, folder, are_streams)]
        yield from keys
    except UserError:
        say(
            f"Warning: the data of {folder} cannot be read, so this run may validate on some of it."
        )
