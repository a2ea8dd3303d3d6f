"""The folder for all that can be made again, such as token stores.

An entry is named by a hash of all that went into it, so it never goes stale, and it is renamed into
place when it is whole, so an interrupted run leaves nothing that looks finished. A cache in a
bucket stands behind the one on this machine, which gets a copy of each entry that it uses.
"""

import hashlib
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from plaintrain.hf import hub
from plaintrain.settings import Config, UserError
from plaintrain.system import storage

_INDEX = "entry.json"  # In a bucket, an entry is whole once it has this list of its files.
_CLAIM_SECONDS = 60


def cache_name(cfg: Config) -> str:
    return cfg.cache_dir or os.environ.get("PLAINTRAIN_CACHE", "")


def cache_folder(cfg: Config) -> Path:
    """Where all that can be made again is kept on this machine."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "plaintrain"
    name = cache_name(cfg)
    return storage.locate(name if name and not storage.in_bucket(name) else str(home))


def digest(*parts: object) -> str:
    """A hash of values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def _in_bucket(cfg: Config, name: str) -> Path | None:
    shared = cache_name(cfg)
    return storage.locate(shared) / name if storage.in_bucket(shared) else None


def _share(folder: Path, shared: Path | None) -> None:
    if shared and not (shared / _INDEX).exists():
        files = sorted(str(f.relative_to(folder)) for f in folder.rglob("*") if f.is_file())
        for file in files:
            storage.copy(folder / file, shared / file)
        storage.write(shared / _INDEX, json.dumps(files))


def cached(cfg: Config, name: str, build: Callable[[Path], None], *, share: bool = False) -> Path:
    """The cache's folder `name`, which `build` fills if it is not there yet.

    With `share`, it is also looked for and put in the bucket, if the cache is one.
    """
    cache, shared = cache_folder(cfg), _in_bucket(cfg, name) if share else None
    folder = cache / name
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache, prefix="unfinished-") as scratch:
            draft = Path(scratch) / name
            draft.mkdir()
            if shared and (shared / _INDEX).exists():
                for file in json.loads((shared / _INDEX).read_bytes()):
                    storage.copy(shared / file, draft / Path(file).name)
            else:
                build(draft)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():  # If it does, another run made the same entry meanwhile.
                    raise
    _share(folder, shared)
    return folder


def has(cfg: Config, name: str) -> bool:
    """Whether a shared entry is whole, here or in the bucket."""
    if (cache_folder(cfg) / name).exists():
        return True
    return bool((shared := _in_bucket(cfg, name)) and (shared / _INDEX).exists())


@contextmanager
def claim(cfg: Config, name: str) -> Iterator[bool]:
    """Whether the entry is this process's to make. A claim ends with its process.

    Two may win a bucket's at the same instant. Then both write the same bytes.
    """
    if not (shared := _in_bucket(cfg, f"{name}.claim")):
        lock = filelock.FileLock(cache_folder(cfg) / "claims" / name)
        with suppress(filelock.Timeout):
            lock.acquire(blocking=False)
        try:
            yield lock.is_locked
        finally:
            lock.release()
        return
    renewed = 0.0
    with suppress(FileNotFoundError, ValueError):
        renewed = float(shared.read_bytes())
    if abs(time.time() - renewed) < _CLAIM_SECONDS:
        yield False
        return
    with storage.renewed(shared, _CLAIM_SECONDS / 4):
        yield True


def noted(cfg: Config, name: str, find: Callable[[], Any], *, share: bool = True) -> Any:
    """What `find` gives, which must fit in JSON, or gave before under this `name`."""

    def build(folder: Path) -> None:
        storage.write(folder / "survey.json", json.dumps(find()))

    folder = cached(cfg, name, build, share=share)
    try:
        return json.loads((folder / "survey.json").read_text())
    except (OSError, ValueError) as error:
        raise UserError(f"{folder} does not open; delete it to have it made again.") from error


def _signature(path: Any) -> list[Any]:
    if isinstance(path, hub.File):
        return [path.url, path.size, path.content]
    stat = path.stat()
    return [str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def remembered(cfg: Config, path: Any, kind: str, read_through: Callable[[], Any]) -> Any:
    """What reading all of the file `path` finds. A large one is read again only once it changes."""
    name = f"{kind}-{digest(*_signature(path))}"
    if isinstance(path, hub.File):
        return noted(cfg, name, read_through)
    if (stat := path.stat()).st_size < 2**20:
        return read_through()

    def once_settled() -> Any:
        # File systems round the times, so a file that is this new could still change unseen.
        if 0 <= (age := time.time() - stat.st_ctime) < 1:
            time.sleep(1 - age)
        return read_through()

    return noted(cfg, name, once_settled, share=False)


def sha256_of(path: Any) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_hash(cfg: Config, path: Any) -> str:
    """Of all its bytes."""
    return getattr(path, "sha256", None) or remembered(cfg, path, "hash", lambda: sha256_of(path))


@contextmanager
def unchanged(cfg: Config, hashes: dict[Any, str]) -> Iterator[None]:
    """Inside, the files must keep these `hashes`, or what is made of them is not to be kept."""
    before = {path: _signature(path) for path in hashes}
    yield
    for path, content in hashes.items():
        if _signature(path) != before[path] or file_hash(cfg, path) != content:
            raise changed(path)


def changed(path: Any) -> UserError:
    """The error for a file that did not stay as it was."""
    return UserError(f"{path} changed while it was read; repeat the command once it is whole.")
