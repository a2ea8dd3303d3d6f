"""A corpus is tokenised in pieces: on all cores, and by all hosts that share the cache.

A piece is a file, a range of a large one or a few small ones. It is a token store of its own, named
by its content, so it survives a kill, and serves any corpus that has the same file.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import jax
import loky
import tokenizers

from plaintrain.hf import hub
from plaintrain.inputs import cache, readers, token_store
from plaintrain.inputs.encoder import Documents, Encoder
from plaintrain.inputs.readers import PART_BYTES, Reading, Span, naming_lines, spans_of
from plaintrain.inputs.tokenizer import Tokenizer, with_control_ids
from plaintrain.settings import Config, UserError
from plaintrain.system import workers
from plaintrain.system.console import progress_bar

_READING = 4  # It is in every store's name: raise it when the same file gives other tokens.
_LEAST_FOR_WORKERS = 2**24  # bytes; for less, starting them takes longer than it saves
_MOST_SMALL_FILES = 256  # that are a piece each
_FETCHED_BYTES = 2**33  # of remote files on the disk at once, unless two are larger
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Found:
    """What some files of --data or --eval-data hold."""

    kind: Any  # the module that reads them
    files: list[Any]
    digest: str  # of all that decides their tokens, but the tokenizer
    hashes: dict[Any, str] = field(default_factory=dict)  # of the files
    layout: Any = None  # what else decides the tokens of a file
    largest_ids: dict[Path, int] = field(default_factory=dict)  # of token files
    records: Sequence[Any] = ()  # in place of files: captions, or the built-in sample


@dataclass(frozen=True, kw_only=True)
class Job:
    """What becomes of every piece."""

    cfg: Config
    kind: Any
    reading: Reading
    tokenizer: Tokenizer
    name: str  # a hash of all but the files that decides the tokens


# --- One piece ---


def _write(
    folder: Path, job: Job, encoder: Encoder, spans: Sequence[Span], records: Any = ()
) -> None:
    """Fill `folder` with the store of `spans`, or of `records`."""

    def documents(cfg: Config, reading: Reading, spans: Sequence[Span]) -> Iterator[Documents]:
        found = records or job.kind.records(cfg, reading, spans)
        return job.kind.documents(cfg, found, encoder, reading.remarks)

    cfg, reading = job.cfg, replace(job.reading, remarks=Counter())
    ids = max(job.tokenizer.vocab_size, cfg.model.vision_vocab_size)
    with naming_lines(documents, cfg, reading, spans[0]) if spans else nullcontext():
        token_store.write(folder, documents(cfg, reading, spans), ids, reading.remarks)


@lru_cache(maxsize=1)
def _encoder(tokenizer: Tokenizer, layout: str, controls_are_text: bool) -> Encoder:
    backend = tokenizers.Tokenizer.from_str(layout)
    backend.encode_special_tokens = controls_are_text
    return Encoder(replace(tokenizer, backend=backend))


def _in_a_worker(folder: Path, job: Job, spans: Sequence[Span], *backend: Any) -> None:
    encoder = _encoder(job.tokenizer, *backend)
    _write(folder, replace(job, tokenizer=encoder.tokenizer), encoder, spans)


def _writer(job: Job, count: int, stack: ExitStack) -> Callable[[Path, Sequence[Span]], None]:
    """It writes a piece: in one of so many other processes, or with a `count` of 0 in this one."""
    if not count:
        encoder = lru_cache(partial(Encoder, job.tokenizer))  # The cache may have every piece.
        return lambda folder, spans: _write(folder, job, encoder(), spans)
    threads, backend = str(max(loky.cpu_count() // count, 1)), job.tokenizer.backend
    pool = workers.pool(count, {"RAYON_NUM_THREADS": threads, "FASTOKENS_BPE_THREADS": threads})
    stack.callback(pool.shutdown, kill_workers=True)
    light = replace(job, tokenizer=replace(job.tokenizer, backend=None))  # type: ignore[arg-type]
    layout = backend.to_str(), backend.encode_special_tokens

    def write(folder: Path, spans: Sequence[Span]) -> None:
        try:
            pool.submit(_in_a_worker, folder.absolute(), light, spans, *layout).result()
        except loky.BrokenProcessPool as error:
            raise UserError(
                f"a process died while tokenising {spans[0].file}, perhaps for want of memory. "
                "The same command goes on; LOKY_MAX_CPU_COUNT=N lets it start only N."
            ) from error

    return write


# --- All of them ---


def _divide(cfg: Config, makers: Mapping[str, Callable], slots: Any, threads: int) -> None:
    """Have every cache entry made: by its maker, in one of the `slots`, or by another process."""

    def make(name: str) -> bool:
        with slots:
            if not cache.has(cfg, name):
                with cache.claim(cfg, name) as ours:
                    if not ours:
                        return False
                    makers[name]()
        return True

    names = [name for name in makers if not cache.has(cfg, name)]
    are_hosts = jax.distributed.is_initialized()  # To ask for the index would start the devices.
    first = len(names) * jax.process_index() // jax.process_count() if are_hosts else 0
    names = names[first:] + names[:first]  # So that hosts seldom reach for the same one.
    while names:
        with workers.threads(threads) as pool:
            tries = [pool.submit(make, name) for name in names]
            names = [name for name, done in zip(names, tries, strict=True) if not done.result()]
        time.sleep(_POLL_SECONDS if names else 0)


@contextmanager
def _fetched(file: hub.File, content: str) -> Iterator[hub.File]:
    try:
        copy = replace(file, copy=file.fetch().absolute())
        if cache.sha256_of(copy) != content:
            raise cache.changed(file)
        yield copy
    finally:
        hub.forget([file])


class _Corpus:
    """The pieces of the files that have these `hashes`."""

    def __init__(
        self, job: Job, hashes: dict[Any, str], write: Callable, count: int, bar: Any
    ) -> None:
        self._job, self._write, self._count, self._bar = job, write, count, bar
        self._free = threading.Semaphore(count)
        self._hashes = {str(file): content for file, content in hashes.items()}

    def name(self, spans: Sequence[Span], what: str = "tokens") -> str:
        about = [(readers.file_format(f), self._hashes[str(f)], str(part)) for f, part, *_ in spans]
        return f"{what}-{cache.digest(self._job.name, about)}"

    def store(self, spans: Sequence[Span]) -> Path:
        def build(folder: Path) -> None:
            hashes = {span.file: self._hashes[str(span.file)] for span in spans}
            with cache.unchanged(self._job.cfg, hashes):
                self._write(folder, spans)
            self._bar.update(int(sum(span.share * span.file.stat().st_size for span in spans)))

        return cache.cached(self._job.cfg, self.name(spans), build, share=True)

    def make(self, pieces: Sequence[Sequence[Span]]) -> None:
        makers = {self.name(spans): partial(self.store, spans) for spans in pieces}
        _divide(self._job.cfg, makers, self._free, self._count)

    def spans(self, file: Any) -> list[Span]:
        """Of a remote file, one host makes all the pieces. The others then learn which they are."""

        def fetch_and_make() -> list[Any]:
            with _fetched(file, self._hashes[str(file)]) as copy:
                spans = spans_of(self._job.reading, copy)
                self.make([[span] for span in spans])
            return [[part and (part.start, part.stop), *rest] for _, part, *rest in spans]

        if not isinstance(file, hub.File):
            return spans_of(self._job.reading, file)
        parts = cache.noted(self._job.cfg, self.name([Span(file)], "parts"), fetch_and_make)
        return [Span(file, part and range(*part), *rest) for part, *rest in parts]


def _is_small(file: Any) -> bool:
    return isinstance(file, Path) and file.stat().st_size < 2**20


def _tokenise(job: Job, hashes: dict[Any, str]) -> tuple[list[Path], list[list[Span]]]:
    """The stores of the files that have these `hashes`, in order, and the piece that each is of."""
    sizes = [file.stat().st_size for file in hashes]
    many_are_small = sum(map(_is_small, hashes)) > _MOST_SMALL_FILES
    most = sum(1 + size // PART_BYTES for size in sizes)
    count = min(loky.cpu_count(), most) if sum(sizes) >= _LEAST_FOR_WORKERS else 0
    bar = progress_bar("tokenising", sum(sizes), unit="B", unit_scale=True, leave=False)
    with bar, ExitStack() as stack:
        corpus = _Corpus(job, hashes, _writer(job, count, stack), max(count, 1), bar)
        far = [file for file in hashes if isinstance(file, hub.File)]
        fetchers = {corpus.name([Span(f)], "parts"): partial(corpus.spans, f) for f in far}
        at_once = min(max(_FETCHED_BYTES // max(*sizes, 1), 2), count + 2)
        _divide(job.cfg, fetchers, nullcontext(), at_once)

        pieces, is_open = list[list[Span]](), False
        for file, content in hashes.items():
            if not (is_small := many_are_small and _is_small(file)):
                pieces += [[span] for span in corpus.spans(file)]
            elif is_open:
                pieces[-1].append(Span(file))
            else:
                pieces.append([Span(file)])
            is_open = is_small and int(content[:2], 16) > 1  # So a new file moves no other bound.
        corpus.make(pieces)
        with workers.threads(8) as threads:  # From a bucket, this copies them.
            return list(threads.map(corpus.store, pieces)), pieces


def store(
    cfg: Config, found: Found, tokenizer: Tokenizer, reading: Reading, template: str | None = None
) -> token_store.Store:
    """From the cache, where the pieces that are missing are made first."""
    words = cache.digest(tokenizer.backend.to_str(), *tokenizer.decoder_controls, tokenizer.edges)
    if cfg.control_tokens == "ids":
        tokenizer = with_control_ids(tokenizer)
    settings = _READING, cfg.control_tokens, cfg.model.encoder_layers > 0, tokenizer.bos_in_prompts
    name = cache.digest(token_store.FORMAT, words, found.layout, settings, template)
    job = Job(cfg=cfg, kind=found.kind, reading=reading, tokenizer=tokenizer, name=name)
    if found.files:
        folders, spans = _tokenise(job, found.hashes)
    else:
        name = f"tokens-{cache.digest(name, found.digest)}"
        write = partial(_write, job=job, spans=[], records=found.records)
        folders = [cache.cached(cfg, name, lambda to: write(to, encoder=Encoder(tokenizer)))]
        spans = []
    whole = token_store.join(folders)._replace(spans=spans)
    if found.files or found.kind.PAIRED:  # The sample is not the user's to mend.
        readers.say_remarks(whole.remarks)
    if not len(whole.ends):
        raise UserError(f"there is no text in {readers.some(found.files)}; give other data.")
    if 0 < cfg.model.vocab_size <= (whole.largest or 0) < tokenizer.vocab_size and cfg.init:
        token = tokenizer.backend.id_to_token(whole.largest or 0)
        raise UserError(f"the data has the token {token}, for which {cfg.init} has no embedding.")
    return whole
