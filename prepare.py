"""Users' files in, cached token stores out.

A cache entry is named by a hash of all that went into it, so it never goes stale, and it is
renamed into place when it is whole, so an interrupted run leaves nothing that looks finished.
"""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

import bins
import readers
import store
from config import Config, UserError
from tokenizer import Tokenizer, load_tokenizer, numbers_tokenizer, save_tokenizer, train_bpe

_BPE_SIZE = 8192
_BPE_CHARACTERS = 100_000_000  # The trainer holds every distinct word, so it reads no more.


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """A run's text, tokenised."""

    tokenizer: Tokenizer
    train: store.Corpus
    held_out: store.Corpus
    fingerprints: dict[str, str]  # For each setting that names content, a hash of that content.


@dataclass(frozen=True)
class _Text:
    files: list[Path]  # None of them: the built-in sample.
    digest: str
    largest_ids: dict[Path, int] = field(default_factory=dict)  # only for .bin files


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def _survey(cfg: Config, path: Path) -> tuple[str, int]:
    """A .bin file's hash and largest id. It is read through only when it is new or has changed."""
    file, stat = bins.open_file(path), path.stat()

    def build(folder: Path) -> None:
        (folder / "survey.json").write_text(json.dumps(bins.survey(file)))

    key = _digest(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    folder = _cached(cfg, f"bin-{key}", build)
    try:
        digest, largest, looks_wider = json.loads((folder / "survey.json").read_text())
    except (OSError, ValueError) as error:
        raise UserError(f"{folder} does not open; delete it to have it made again.") from error
    if looks_wider:
        tqdm.write(f"Warning: every second id in {path} is 0. It is read as uint16; is it wider?")
    return digest, largest


def _text(cfg: Config, files: list[Path]) -> _Text:
    if token_files := [path for path in files if readers.file_format(path) == ".bin"]:
        if token_files != files:
            raise UserError(f"{token_files[0]} holds ids, and other files text; give one kind.")
        bar = tqdm(files, desc="checking files", leave=False, delay=2)
        digests, largest = zip(*(_survey(cfg, path) for path in bar), strict=True)
        return _Text(files, _digest(digests), dict(zip(files, largest, strict=True)))
    contents = []
    for path in tqdm(files, desc="checking files", leave=False, delay=2):
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        contents.append([readers.file_format(path), digest])
    content = contents or readers.sample_documents()
    return _Text(files, _digest(content, cfg.text_field, cfg.txt_document))


def _documents(cfg: Config, files: list[Path], label: str) -> Iterator[str]:
    if not files:
        yield from readers.sample_documents()
        return
    yield from readers.read_documents(
        files, field=cfg.text_field, txt_document=cfg.txt_document, label=label
    )


def _cached(cfg: Config, name: str, build: Callable[[Path], None]) -> Path:
    """The cache's folder `name`, which `build` fills if it is not there yet."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "plaintrain"
    cache = Path(cfg.cache_dir or os.environ.get("PLAINTRAIN_CACHE") or home).expanduser()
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
        for document in _documents(cfg, files, "training the tokenizer"):
            yield document
            share -= len(document)
            if share < 0:
                break


def _tokenizer(cfg: Config, text: _Text, eval_text: _Text | None) -> Tokenizer:
    for_decoder = cfg.model.encoder_layers == 0
    match = re.fullmatch(r"bpe(?::(.*))?", cfg.tokenizer)
    if not match:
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

    size = match[1] or str(_BPE_SIZE)
    least = load_tokenizer("bytes").vocab_size
    if not size.isdecimal() or int(size) < least:
        raise UserError(f"--tokenizer {cfg.tokenizer} needs a size of {least} or more: bpe:8192.")

    def build(folder: Path) -> None:
        save_tokenizer(train_bpe(_bpe_documents(cfg, text), int(size)), folder)

    folder = _cached(cfg, f"bpe-{_digest(text.digest, int(size))}", build)
    return load_tokenizer(str(folder), for_decoder=for_decoder)


def _controls(tokenizer: Tokenizer) -> list[int]:
    """A decoder's BOS and EOS can differ between tokenizers that are otherwise the same."""
    return [tokenizer.bos, tokenizer.eos] if tokenizer.for_decoder else []


def _store(cfg: Config, text: _Text, tokenizer: Tokenizer) -> Path:
    def build(folder: Path) -> None:
        store.write_store(folder, _documents(cfg, text.files, "tokenising"), tokenizer)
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


def prepare(cfg: Config) -> Prepared:
    """Find, tokenise and split the text that `cfg` names, or take it from the cache."""
    files, eval_files = readers.find_files(cfg.data), readers.find_files(cfg.eval_data)
    # A folder often holds its own validation file, which must not be trained on.
    evaluated = {file.resolve() for file in eval_files}
    others = [file for file in files if file.resolve() not in evaluated]
    if len(others) < len(files):
        outcome = "left out of training" if others else "trained on too: there is nothing else"
        print(f"The files of --data that are also in --eval-data are {outcome}.")

    text = _text(cfg, others or files)
    eval_text = _text(cfg, eval_files) if eval_files else None
    tokenizer = _tokenizer(cfg, text, eval_text)
    fingerprints = {
        "data": text.digest,
        "eval_data": eval_text.digest if eval_text else "",
        # Not the saved file's hash, which changes with the version of the library that writes it.
        "tokenizer": _digest(sorted(tokenizer.backend.get_vocab().items()), *_controls(tokenizer)),
    }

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
    return Prepared(tokenizer=tokenizer, train=train, held_out=held_out, fingerprints=fingerprints)
