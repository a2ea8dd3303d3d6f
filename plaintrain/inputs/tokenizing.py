"""Tokenize files into the token cache, on all cores and on all hosts that share the cache.

A thread reads a file and cuts it into chunks of records. A worker process turns each chunk into a
shard, which is named by the chunk's content. So a killed run keeps the shards that it finished, and
a host skips those that another host has made or is making.
"""

import json
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import filelock
import jax
import loky
from xxhash import xxh3_128

from plaintrain.inputs import cache, fields, readers, token_cache
from plaintrain.inputs.documents import DocumentMaker
from plaintrain.inputs.files import File
from plaintrain.inputs.records import Parser
from plaintrain.inputs.token_cache import Documents
from plaintrain.inputs.tokenizer import Tokenizer
from plaintrain.settings import UserError
from plaintrain.system import storage, workers
from plaintrain.system.console import progress_bar

VERSION = 5  # It is part of every shard's name. Raise it when the same file gives other tokens.
CHUNK_CHARACTERS = 2**24  # A file of over a gigabyte has chunks of up to four times as many.
_BATCH_CHARACTERS = 500_000  # This many characters are encoded at once.
_LEAST_FOR_WORKERS = 2**24  # bytes; for less, starting the processes takes longer than it saves
_MOST_SMALL_FILES = 256  # With more files under a megabyte, several share their shards.
_READERS = 4  # files that are downloaded and read at once

Batch = tuple[int, list[Any]]  # a file's number in its group, and some of its raw records
Chunk = list[Batch]


@dataclass
class _Job:
    """Makes a shard of a chunk, in this process or in a worker."""

    parser: Parser
    tokenizer: Tokenizer

    @cached_property
    def _maker(self) -> DocumentMaker:
        self.tokenizer.backend.encode_special_tokens = True  # Pickling forgets this.
        return DocumentMaker(self.parser.cfg, self.parser.kind, self.tokenizer)

    @cached_property
    def _vocab_size(self) -> int:
        return max(self.tokenizer.vocab_size, self.parser.cfg.model.vision_vocab_size)

    def _documents(self, name: str, raw: list[Any], remarks: Counter[str]) -> list[tuple]:
        """Tokenize some records of the file `name`. Return documents with their places."""
        parsed = list(readers.convert(name, raw, partial(self.parser.examples, remarks=remarks)))
        places = [place for place, examples in parsed for _ in examples]
        try:
            found = self._maker.documents([e for _, examples in parsed for e in examples], remarks)
            return [
                (documents, [places[n] for n in numbers.tolist()]) for documents, numbers in found
            ]
        except UserError:  # Go through the records one by one, so that the error names its line.
            deque(readers.convert(name, parsed, lambda e: list(self._maker.documents(e, remarks))))
            raise

    def write(self, chunk: Chunk, names: list[str], folder: Path) -> None:
        all_places: list[str] = []
        remarks = Counter[str]()

        def batches() -> Iterator[Documents]:
            for number, raw in chunk:
                for documents, places in self._documents(names[number], raw, remarks):
                    all_places.extend(f"{number} {place}" for place in places)
                    yield documents

        token_cache.write(folder, batches(), self._vocab_size, remarks)
        storage.write(folder / "places.json", json.dumps(all_places))

    def __call__(self, task: tuple[str, Chunk, list[str]]) -> None:
        shard, chunk, names = task
        cfg = self.parser.cfg
        with suppress(filelock.Timeout), cache.lock(cfg, shard).acquire(blocking=False):
            cache.cached(cfg, shard, partial(self.write, chunk, names), share=True)


def _chunks(files: list[File], reading: readers.Reading) -> Iterator[tuple[Chunk, str]]:
    """Yield chunks of records, each with a hash of its content."""
    limit = min(max(files[0].size // 64, CHUNK_CHARACTERS), 4 * CHUNK_CHARACTERS)
    chunk: Chunk = []
    digest = xxh3_128()
    size = batch_end = 0
    for number, file in enumerate(files):
        for place, record in readers.raw_records(file, reading):
            if size >= batch_end or chunk[-1][0] != number:
                chunk.append((number, []))
                batch_end = size + _BATCH_CHARACTERS
            chunk[-1][1].append((place, record))
            content: Any = record
            if isinstance(record, dict):  # repr(record) would be slow for long texts.
                text = "".join(f"\0{key} {type(value)} {value}" for key, value in record.items())
                content = text.encode(errors="surrogatepass")
                fields.check_size(len(text), fields.LONGEST_RECORD, f"{file}, {place}: ")
            digest.update(f"\0{number} {place}".encode())
            digest.update(content)
            size += len(content) + 200  # Python needs about this many bytes for each record.
            if size >= limit:
                yield chunk, digest.hexdigest()
                chunk = []
                digest.reset()
                size = batch_end = 0
    if chunk:
        yield chunk, digest.hexdigest()


def _groups(hashes: dict[File, str]) -> list[list[File]]:
    """Give each file a group of its own, unless there are very many small ones."""
    small = {file for file in hashes if file.size < 2**20}
    groups: list[list[File]] = []
    is_open = False
    for file, content in hashes.items():
        shares = file in small and len(small) > _MOST_SMALL_FILES
        if not (shares and is_open):
            groups.append([])
        groups[-1].append(file)
        # A file's own hash decides whether it ends a group, so a new file changes no other group.
        is_open = shares and int(content[:2], 16) > 1
    return groups


def _submitter(job: _Job, size: int, stack: ExitStack) -> Callable[[Any], Future]:
    """Return a function that starts a task. It waits while the workers have enough to do."""
    count = min(loky.cpu_count(), 1 + 4 * size // CHUNK_CHARACTERS)
    if size < _LEAST_FOR_WORKERS:
        count = 1
        thread: Any = stack.enter_context(workers.threads(1))
        start = partial(thread.submit, job)
    else:
        threads = str(max(loky.cpu_count() // count, 1))
        env = dict.fromkeys(["RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS"], threads)
        pool = workers.pool(count, env, job)
        stack.callback(pool.shutdown, kill_workers=True)
        start = partial(pool.submit, workers.call)
    slots = threading.Semaphore(count + 1)

    def submit(task: Any) -> Future:
        slots.acquire()
        future = start(task)
        future.add_done_callback(lambda _: slots.release())
        return future

    return submit


def tokenize(parser: Parser, tokenizer: Tokenizer, hashes: dict[File, str], settings: str) -> list:
    """Tokenize the files that have these `hashes`. `settings` is a hash of all else that matters.

    Return the folders of the shards in order, each with the files that it comes from.
    """
    cfg = parser.cfg
    reading = parser.reading(tokenizer.backend.id_to_token(tokenizer.eos) or "")
    groups = {}
    for group in _groups(hashes):
        contents = [(file.format, hashes[file]) for file in group]
        groups[tuple(group)] = f"shards-{cache.digest(VERSION, settings, contents)}"

    just_read: dict[tuple[File, ...], list[str]] = {}

    def shards_of(group: tuple[File, ...]) -> list[str]:
        return (
            just_read[group] if group in just_read else cache.cached_json(cfg, groups[group], list)
        )

    def is_done(group: tuple[File, ...]) -> bool:
        if not cache.has(cfg, groups[group]):
            return False
        for shard in shards_of(group):
            if not cache.has(cfg, shard):
                with cache.lock(cfg, shard):  # Wait for the process that is making it.
                    if not cache.has(cfg, shard):
                        return False
        return True

    def make(group: tuple[File, ...]) -> None:
        if not is_done(group):
            shards = []
            pending: list[Future] = []
            for chunk, content in _chunks(list(group), reading):
                shard = f"tokens-{cache.digest(VERSION, settings, content)}"
                shards.append(shard)
                if not cache.has(cfg, shard):
                    pending.append(submit((shard, chunk, list(map(str, group)))))
                while pending and pending[0].done():
                    pending.pop(0).result()
            for future in pending:
                future.result()
            cache.check_unchanged(cfg, {file: hashes[file] for file in group})
            just_read[group] = shards
            cache.cached_json(cfg, groups[group], lambda: shards)
        for file in group:
            file.discard()
            bar.update(file.size)

    missing = [group for group in groups if not is_done(group)]
    if jax.distributed.is_initialized():  # Each host starts at another file.
        first = len(missing) * jax.process_index() // jax.process_count()
        missing = missing[first:] + missing[:first]
    size = sum(file.size for group in missing for file in group)
    with ExitStack() as stack:
        bar = progress_bar("tokenizing", size, unit="B", unit_scale=True, leave=False)
        stack.enter_context(bar)
        submit = _submitter(_Job(parser, tokenizer), size, stack)
        threads = stack.enter_context(workers.threads(_READERS))
        try:
            while missing:
                list(threads.map(make, missing))
                missing = [group for group in missing if not is_done(group)]
        except loky.BrokenProcessPool as error:
            raise UserError(
                "a process died while tokenizing, perhaps for lack of memory. The same command "
                "continues; LOKY_MAX_CPU_COUNT=N lets it start only N processes."
            ) from error
        origins = [(shard, group) for group in groups for shard in shards_of(group)]
        # From a cache in a bucket, this copies the shards to this host.
        folders = threads.map(
            lambda item: cache.cached(cfg, item[0], _vanished, share=True), origins
        )
        return [(folder, group) for folder, (_, group) in zip(folders, origins, strict=True)]


def _vanished(folder: Path) -> None:
    raise UserError(f"{folder.name} was just deleted from the cache; repeat the command.")
