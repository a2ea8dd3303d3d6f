"""Users' files in, cached token stores out.

A cache entry is named by a hash of all that went into it, so it never goes stale, and it is
renamed into place when it is whole, so an interrupted run leaves nothing that looks finished.

train.py does all that by itself. As a command, this does the one step that has to come before it:

python prepare.py frames/ --out clips/     # pictures to vision codes, for the lwm presets
"""

import hashlib
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import tyro
from tqdm import tqdm

import bins
import captions
import clips
import codebook
import examples
import footage
import readers
import storage
import store
from config import Config, UserError
from tokenizer import (
    Tokenizer,
    load_tokenizer,
    numbers_tokenizer,
    save_tokenizer,
    train_bpe,
    with_image_token,
    with_markup,
)

_BPE_SIZE = 8192
_BPE_CHARACTERS = 100_000_000  # The trainer holds every distinct word, so it reads no more.


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """A run's text, tokenised."""

    tokenizer: Tokenizer
    train: store.Corpus | examples.Examples
    held_out: store.Corpus | examples.Examples
    fingerprints: dict[str, str]  # For each setting that names content, a hash of that content.
    records: bool = False  # whether the documents are LWM's records, which rows should keep whole


@dataclass(frozen=True)
class _Text:
    files: list[Path]  # None of them: the built-in sample.
    digest: str
    largest_ids: dict[Path, int] = field(default_factory=dict)  # only for .bin files
    paired: bool = False  # Then its documents are sources and targets in turn.
    captioned: list[captions.Caption] = field(default_factory=list)
    pictures: list[str] = field(default_factory=list)  # a hash of each caption's
    records: bool = False  # Then some of its files have LWM's records.


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def _remembered(cfg: Config, path: Path, kind: str, read_through: Callable[[], Any]) -> Any:
    """What reading all of the file `path` finds. A large one is read again only once it changes."""
    stat = path.stat()
    if stat.st_size < 2**20:
        return read_through()

    def build(folder: Path) -> None:
        # File systems round the times, so a file that is this new could still change unseen.
        if 0 <= (age := time.time() - stat.st_ctime) < 1:
            time.sleep(1 - age)
        storage.write(folder / "survey.json", json.dumps(read_through()))

    key = _digest(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    folder = _cached(cfg, f"{kind}-{key}", build)
    try:
        return json.loads((folder / "survey.json").read_text())
    except (OSError, ValueError) as error:
        raise UserError(f"{folder} does not open; delete it to have it made again.") from error


def _survey(cfg: Config, path: Path) -> tuple[str, int]:
    """A .bin file's hash and largest id."""
    survey = partial(bins.survey, bins.open_file(path))
    digest, largest, looks_wider = _remembered(cfg, path, "bin", survey)
    if looks_wider:
        tqdm.write(f"Warning: every second id in {path} is 0. It is read as uint16; is it wider?")
    return digest, largest


def _content(cfg: Config, path: Path) -> list[str]:
    """A text file's format and hash."""

    def sha256() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return [readers.file_format(path), _remembered(cfg, path, "hash", sha256)]


def _captioned(cfg: Config, files: list[Path]) -> _Text:
    files = files or [_cached(cfg, "shapes-1", captions.draw_sample) / "captions.jsonl"]
    found = captions.read(files, cfg.text_field, cfg.prompt)
    pictures = captions.digests(found)
    _cached(cfg, f"checked-{_digest(pictures)}", lambda _: captions.check(found))
    digest = _digest(pictures, [(caption.prompt, caption.text) for caption in found])
    return _Text([], digest, paired=True, captioned=found, pictures=pictures)


def _pair_fields(cfg: Config) -> dict[str, str]:
    if cfg.source_field == cfg.target_field:
        raise UserError("--source-field and --target-field are the same; change one of them.")
    return {cfg.source_field: "--source-field", cfg.target_field: "--target-field"}


def _holds_pairs(cfg: Config, path: Path) -> bool:
    """Many corpora of plain text have a field "source" too, so the text's field goes first."""
    fields = readers.first_fields(path)
    if "image" in fields and cfg.text_field in fields:
        print(f"This model has no image encoder, so only the text of {path} is read.")
    if (cfg.source_field, cfg.target_field) != (Config.source_field, Config.target_field):
        return True
    return cfg.text_field not in fields and set(_pair_fields(cfg)) <= set(fields)


def _holds_records(cfg: Config, files: list[Path]) -> bool:
    """For a model without vision codes, "fields" may also be some other thing beside a text."""
    if cfg.model.vision_codes:
        return any(map(clips.holds_records, files))
    if cfg.model.encoder_layers or not files or not clips.holds_records(files[0]):
        return False
    return not {cfg.text_field, cfg.source_field} & set(readers.first_fields(files[0]))


def _text(cfg: Config, files: list[Path]) -> _Text:
    if cfg.model.image_size:
        return _captioned(cfg, files)
    bar = partial(tqdm, files, desc="checking files", leave=False, delay=2)
    if token_files := [path for path in files if readers.file_format(path) == ".bin"]:
        if token_files != files:
            raise UserError(f"{token_files[0]} holds ids, and other files text; give one kind.")
        digests, largest = zip(*(_survey(cfg, path) for path in bar()), strict=True)
        return _Text(files, _digest(digests), dict(zip(files, largest, strict=True)))
    contents = [_content(cfg, path) for path in bar()]
    if _holds_records(cfg, files):
        book, model = codebook.find([file.parent for file in files]), cfg.model
        layout = model.vision_codes, model.frame_codes, cfg.max_frames, book and book.digest
        digest = _digest(contents, cfg.text_field, cfg.txt_document, layout)
        return _Text(files, digest, records=True)
    if cfg.model.vision_codes:
        print(f"{files[0]} has no vision codes. To make them of pictures, run prepare.py first.")
    if files and _holds_pairs(cfg, files[0]):
        return _Text(files, _digest(contents, list(_pair_fields(cfg))), paired=True)
    content = contents or readers.sample_documents()
    return _Text(files, _digest(content, cfg.text_field, cfg.txt_document))


def _documents(cfg: Config, text: _Text, files: list[Path], label: str) -> Iterator[str]:
    """Those of `text` that are in `files`."""
    if text.captioned:
        return (part for caption in text.captioned for part in (caption.prompt, caption.text))
    if text.records:
        return clips.texts(cfg, files, label)
    if text.paired:
        records = readers.read_records(files, _pair_fields(cfg), label=label)
        return (part for _, _, pair in records for part in pair)
    if not files:
        return iter(readers.sample_documents())
    return readers.read_documents(
        files, field=cfg.text_field, txt_document=cfg.txt_document, label=label
    )


def cache_folder(cfg: Config) -> Path:
    """Where all that can be made again is kept."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "plaintrain"
    return Path(cfg.cache_dir or os.environ.get("PLAINTRAIN_CACHE") or home).expanduser()


def _cached(cfg: Config, name: str, build: Callable[[Path], None]) -> Path:
    """The cache's folder `name`, which `build` fills if it is not there yet."""
    cache = cache_folder(cfg)
    folder = cache / name
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache, prefix="unfinished-") as scratch:
            draft = Path(scratch) / name
            draft.mkdir()
            build(draft)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():  # If it does, another run made the same entry meanwhile.
                    raise
    return folder


def _bpe_documents(cfg: Config, text: _Text) -> Iterator[str]:
    """The start of every file, in shares by size, or everything if the corpus is small."""
    total = max(sum(file.stat().st_size for file in text.files), 1)
    for files in [[file] for file in text.files] or [[]]:
        share = _BPE_CHARACTERS * (files[0].stat().st_size / total if files else 1)
        for document in _documents(cfg, text, files, "training the tokenizer"):
            yield document
            share -= len(document)
            if share < 0:
                break


def _bpe_size(cfg: Config) -> int | None:
    """None if --tokenizer names one that exists already."""
    if not (match := re.fullmatch(r"bpe(?::(.*))?", cfg.tokenizer)):
        return None
    size, least = match[1] or str(_BPE_SIZE), load_tokenizer("bytes").vocab_size
    if not size.isdecimal() or int(size) < least:
        raise UserError(f"--tokenizer {cfg.tokenizer} needs a size of {least} or more: bpe:8192.")
    return int(size)


def tokenizer_size(cfg: Config) -> int:
    """The most ids that the run's tokenizer will have."""
    for_decoder = cfg.model.encoder_layers == 0
    size = _bpe_size(cfg) or load_tokenizer(cfg.tokenizer, for_decoder=for_decoder).vocab_size
    return size + bool(cfg.model.image_size)


def _tokenizer(cfg: Config, text: _Text, eval_text: _Text | None) -> Tokenizer:
    for_decoder = cfg.model.encoder_layers == 0
    if (size := _bpe_size(cfg)) is None:
        return load_tokenizer(cfg.tokenizer, for_decoder=for_decoder)
    if eval_text and bool(eval_text.largest_ids) != bool(text.largest_ids):
        raise UserError("to use text beside .bin files, name the --tokenizer that made those.")
    if text.largest_ids:
        ids = 1 + max((text.largest_ids | (eval_text or text).largest_ids).values())
        print(
            f"A .bin file has no text to train a tokenizer on, so its {ids:,} ids stay numbers. "
            "For a model that reads text, name the --tokenizer that made it."
        )
        return numbers_tokenizer(ids, for_decoder=for_decoder)

    def build(folder: Path) -> None:
        save_tokenizer(train_bpe(_bpe_documents(cfg, text), size), folder)

    folder = _cached(cfg, f"bpe-{_digest(text.digest, size)}", build)
    return load_tokenizer(str(folder), for_decoder=for_decoder)


def _controls(tokenizer: Tokenizer) -> list[int]:
    """A decoder's BOS and EOS can differ between tokenizers that are otherwise the same."""
    return [tokenizer.bos, tokenizer.eos] if tokenizer.for_decoder else []


def _store(cfg: Config, text: _Text, tokenizer: Tokenizer) -> Path:
    if text.paired:
        tokenizer = with_markup(tokenizer)

    def build(folder: Path) -> None:
        if text.records:
            ids = max(tokenizer.vocab_size, cfg.model.vision_vocab_size)
            store.write_tokens(folder, clips.documents(cfg, text.files, tokenizer), ids)
        else:
            documents = _documents(cfg, text, text.files, "tokenising")
            store.write_store(folder, documents, tokenizer, keep_empty=text.paired)
        if store.open_store(folder).documents == 0:
            others = " or the files after it" if len(text.files) > 1 else ""
            raise UserError(f"there is no text in {text.files[0]}{others}; give other data.")

    tokenizer_digest = _digest(tokenizer.backend.to_str(), *_controls(tokenizer))
    return _cached(cfg, f"tokens-{_digest(store.FORMAT, text.digest, tokenizer_digest)}", build)


def _corpus(cfg: Config, text: _Text, tokenizer: Tokenizer) -> store.Corpus:
    if not text.largest_ids:
        return store.open_store(_store(cfg, text, tokenizer))
    size = tokenizer.vocab_size
    for path, largest in text.largest_ids.items():
        if largest >= size:  # On a device, it would give no error, only a wrong row.
            raise UserError(
                f"{path} has the id {largest:,}, and the tokenizer only {size:,} ids; "
                "name the --tokenizer that made it."
            )
    # No other trainer has our byte tokenizer, so its BOS is just another id in their files.
    separated = tokenizer.for_decoder and cfg.tokenizer != "bytes"
    return bins.open_corpus(list(map(bins.open_file, text.files)), tokenizer, separated=separated)


def _split_text(
    cfg: Config, text: _Text, eval_text: _Text | None, tokenizer: Tokenizer
) -> tuple[store.Corpus, store.Corpus]:
    if eval_text:  # These first: they are few, and a mistake in them should not wait for hours.
        held_out = _corpus(cfg, eval_text, tokenizer)
        train = _corpus(cfg, text, tokenizer)
    elif text.largest_ids:
        train, held_out = store.split_off_end(_corpus(cfg, text, tokenizer), cfg.eval_fraction)
    else:
        train, held_out = store.split_store(_store(cfg, text, tokenizer), cfg.eval_fraction)
    if len(train) < 3:
        reason = "train on" if eval_text else "hold any of it out"
        raise UserError(f"--data is too short to {reason}; give more text.")
    if len(held_out) < 2:
        raise UserError("--eval-data has only one token; give more.")
    return train, held_out


def _split_examples(
    cfg: Config, text: _Text, eval_text: _Text | None, tokenizer: Tokenizer
) -> tuple[examples.Examples, examples.Examples]:
    def opened(text: _Text) -> examples.Examples:
        pictures = [caption.picture for caption in text.captioned]
        return examples.open_examples(_store(cfg, text, tokenizer), pictures)

    if eval_text:
        held_out = opened(eval_text)
        return opened(text), held_out
    return examples.split(opened(text), cfg.eval_fraction, text.pictures)


def find_data(cfg: Config) -> tuple[list[Path], list[Path]]:
    """The files to train on and to evaluate on."""
    find = captions.find_files if cfg.model.image_size else readers.find_files
    files, eval_files = find(cfg.data), find(cfg.eval_data)
    if cfg.model.vision_codes and not files:
        sample = _cached(cfg, "moving-shapes-1", footage.draw_sample)
        return [sample / "train.jsonl"], eval_files or [sample / "valid.jsonl"]
    return files, eval_files


def prepare(cfg: Config) -> Prepared:
    """Find, tokenise and split the text that `cfg` names, or take it from the cache."""
    files, eval_files = find_data(cfg)
    # A folder often holds its own validation file, which must not be trained on.
    evaluated = {file.resolve() for file in eval_files}
    others = [file for file in files if file.resolve() not in evaluated]
    if len(others) < len(files):
        outcome = "left out of training" if others else "trained on too: there is nothing else"
        print(f"The files of --data that are also in --eval-data are {outcome}.")

    text = _text(cfg, others or files)
    eval_text = _text(cfg, eval_files) if eval_files else None
    if eval_text and eval_text.paired != text.paired:
        if cfg.data or text.paired:
            raise UserError(
                "one of --data and --eval-data holds pairs and one text; give one kind."
            )
        raise UserError(
            "--eval-data holds pairs, so give pairs as --data too; they may be the same."
        )
    tokenizer = _tokenizer(cfg, text, eval_text)
    if cfg.model.image_size:
        tokenizer = with_image_token(tokenizer)
    fingerprints = {
        "data": text.digest,
        "eval_data": eval_text.digest if eval_text else "",
        # Not the saved file's hash, which changes with the version of the library that writes it.
        "tokenizer": _digest(sorted(tokenizer.backend.get_vocab().items()), *_controls(tokenizer)),
    }
    split = _split_examples if text.paired else _split_text
    train, held_out = split(cfg, text, eval_text, tokenizer)
    return Prepared(
        tokenizer=tokenizer,
        train=train,
        held_out=held_out,
        fingerprints=fingerprints,
        records=text.records,
    )


def main(args: Sequence[str] | None = None) -> None:
    """Turn pictures into vision codes, as the command line says."""
    try:
        footage.write_data(tyro.cli(footage.Flags, args=args))
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
