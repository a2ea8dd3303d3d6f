"""Keep a cache folder for everything that can be computed again, such as token shards.

An entry is named by a hash of its inputs, so it never goes stale. It is renamed into place once it
is complete, so a killed run leaves nothing that looks finished. If the cache is in a bucket, each
host also keeps a local copy of the entries that it uses.
"""

import hashlib
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from plaintrain.inputs.files import File
from plaintrain.settings import Config, UserError
from plaintrain.system import storage

_INDEX = "entry.json"  # In a bucket, an entry is complete once it has this list of its files.


def cache_name(cfg: Config) -> str:
    """Return the cache as the user named it, or an empty string."""
    return cfg.cache_dir or os.environ.get("PLAINTRAIN_CACHE", "")


def cache_folder(cfg: Config) -> Path:
    """Return the cache on this machine."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "plaintrain"
    name = cache_name(cfg)
    return storage.locate(name if name and not storage.in_bucket(name) else str(home))


def digest(*parts: object) -> str:
    """Hash values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def _in_bucket(cfg: Config, name: str) -> Path | None:
    shared = cache_name(cfg)
    return storage.locate(shared) / name if storage.in_bucket(shared) else None


def cached(cfg: Config, name: str, build: Callable[[Path], Any], *, share: bool = False) -> Path:
    """Return the cache's folder `name`, which `build` fills if it is missing.

    With `share`, the entry is also looked for and stored in the bucket, if the cache is one.
    """
    cache = cache_folder(cfg)
    folder = cache / name
    shared = _in_bucket(cfg, name) if share else None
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
                if not folder.exists():  # If it does, another run has just made the same entry.
                    raise
    if shared and not (shared / _INDEX).exists():
        files = sorted(os.listdir(folder))
        for file in files:
            storage.copy(folder / file, shared / file)
        storage.write(shared / _INDEX, json.dumps(files))
    return folder


def has(cfg: Config, name: str) -> bool:
    """Return whether a shared entry is complete, here or in the bucket."""
    if (cache_folder(cfg) / name).exists():
        return True
    shared = _in_bucket(cfg, name)
    return bool(shared and (shared / _INDEX).exists())


def lock(cfg: Config, name: str) -> Any:
    """Return the lock that a process holds while it builds an entry. Exiting releases the lock."""
    return filelock.FileLock(cache_folder(cfg) / "claims" / name)


def cached_json(cfg: Config, name: str, compute: Callable[[], Any], *, share: bool = True) -> Any:
    """Return the JSON that `compute` gives, or that it gave earlier under this `name`."""

    def build(folder: Path) -> None:
        storage.write(folder / "survey.json", json.dumps(compute()))

    folder = cached(cfg, name, build, share=share)
    try:
        return json.loads((folder / "survey.json").read_text())
    except (OSError, ValueError) as error:
        raise UserError(f"{folder} does not open; delete it to have it made again.") from error


def remembered(cfg: Config, file: File, what: str, read: Callable[[], Any]) -> Any:
    """Return `read()`. For a large or remote `file`, cache the result until the file changes."""
    if file.remote:
        return cached_json(cfg, f"{what}-{digest(file.identity, file.remote.version)}", read)
    stat = file.local.stat()
    if stat.st_size < 2**20:
        return read()

    def read_once_settled() -> Any:
        # File systems round their times, so a file that is this new could still change unseen.
        age = time.time() - stat.st_ctime
        if 0 <= age < 1:
            time.sleep(1 - age)
        return read()

    signature = digest(file.identity, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return cached_json(cfg, f"{what}-{signature}", read_once_settled, share=False)


def file_hash(cfg: Config, file: File) -> str:
    """Return the SHA-256 of a file's bytes."""
    return (file.remote and file.remote.sha256) or remembered(cfg, file, "hash", file.sha256)


def check_unchanged(cfg: Config, hashes: dict[File, str]) -> None:
    """Raise unless the files that were just read still have these hashes."""
    for file, expected in hashes.items():
        actual = File(file.fetch()).sha256() if file.remote else file_hash(cfg, file)
        if actual != expected:
            file.discard()
            raise UserError(
                f"{file} changed while it was read; repeat the command once it is whole."
            )
