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
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

import readers
import store
from config import Config, UserError
from tokenizer import Tokenizer, load_tokenizer, save_tokenizer, train_bpe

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


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def _text(cfg: Config, files: list[Path]) -> _Text:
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


def _tokenizer(cfg: Config, text: _Text) -> Tokenizer:
    match = re.fullmatch(r"bpe(?::(.*))?", cfg.tokenizer)
    if not match:
        return load_tokenizer(cfg.tokenizer)
    size = match[1] or str(_BPE_SIZE)
    least = load_tokenizer("bytes").vocab_size
    if not size.isdecimal() or int(size) < least:
        raise UserError(f"--tokenizer {cfg.tokenizer} needs a size of {least} or more: bpe:8192.")

    def build(folder: Path) -> None:
        save_tokenizer(train_bpe(_bpe_documents(cfg, text), int(size)), folder)

    return load_tokenizer(str(_cached(cfg, f"bpe-{_digest(text.digest, int(size))}", build)))


def _store(cfg: Config, text: _Text, tokenizer: Tokenizer, tokenizer_digest: str) -> Path:
    def build(folder: Path) -> None:
        store.write_store(folder, _documents(cfg, text.files, "tokenising"), tokenizer)
        if store.open_store(folder).documents == 0:
            others = " or the files after it" if len(text.files) > 1 else ""
            raise UserError(f"there is no text in {text.files[0]}{others}; give other data.")

    return _cached(cfg, f"tokens-{_digest(store.FORMAT, text.digest, tokenizer_digest)}", build)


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
    tokenizer = _tokenizer(cfg, text)
    # Not the saved file's hash, which changes with the version of the library that writes it.
    vocabulary = _digest(sorted(tokenizer.backend.get_vocab().items()))
    fingerprints = {"data": text.digest, "eval_data": "", "tokenizer": vocabulary}
    tokenizer_digest = _digest(tokenizer.backend.to_str())

    if eval_files:  # These first: they are few, and a mistake in them should not wait for hours.
        eval_text = _text(cfg, eval_files)
        fingerprints["eval_data"] = eval_text.digest
        held_out = store.open_store(_store(cfg, eval_text, tokenizer, tokenizer_digest))
        train = store.open_store(_store(cfg, text, tokenizer, tokenizer_digest))
    else:
        folder = _store(cfg, text, tokenizer, tokenizer_digest)
        train, held_out = store.split_store(folder, cfg.eval_fraction)
        if len(train) < 3:
            raise UserError("--data is too short to hold any of it out; give more text.")
    return Prepared(tokenizer=tokenizer, train=train, held_out=held_out, fingerprints=fingerprints)
