"""List, download, open and decompress files, on any file system that fsspec knows."""

import glob
import hashlib
import io
import json
import lzma
import os
import re
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
import pyarrow
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import tokenize as hash_of

from plaintrain.hf import hub
from plaintrain.settings import UserError
from plaintrain.system import storage

COMPRESSED = ".gz", ".zst", ".zstd", ".bz2", ".xz"
_FORMAT_ALIASES = {".raw": ".txt", ".tokens": ".txt", ".text": ".txt", ".ndjson": ".jsonl"}
_MAGIC_BYTES = {"gzip": rb"\x1f\x8b", "bz2": rb"BZh.1AY&SY", "xz": rb"\xfd7zXZ"}
_ZSTD = b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"  # The second is pzstd's.
_READ_ERRORS = OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, pyarrow.ArrowException


class Remote(NamedTuple):
    """A file that is not on this machine's disk."""

    url: str
    system: Any
    path: str
    size: int
    version: str  # It changes with the content.
    sha256: str | None  # if the listing has it


@dataclass(frozen=True)
class File:
    """A user's file. A remote one is downloaded to `local` when it is first read."""

    local: Path
    remote: Remote | None = field(default=None, compare=False)
    parts: tuple[str, ...] = ()  # its path from the folder that was searched
    is_named: bool = True  # False if it only lies inside a folder that the user named

    def __str__(self) -> str:
        return self.remote.url if self.remote else str(self.local)

    @property
    def name(self) -> str:
        return self.local.name.lower()

    @property
    def identity(self) -> str:
        """Return a string that is the same however the path is spelled."""
        return self.remote.url if self.remote else str(self.local.resolve())

    @property
    def size(self) -> int:
        return self.remote.size if self.remote else self.local.stat().st_size

    @property
    def format(self) -> str:
        """Return the extension that decides the reader, such as ".jsonl" for "Train.JSONL.gz"."""
        stem, extension = os.path.splitext(self.name)
        if extension in COMPRESSED:
            extension = os.path.splitext(stem)[1] or ".txt"
        return _FORMAT_ALIASES.get(extension, extension)

    def fetch(self) -> Path:
        """Return the local path, after downloading the file if its copy is missing or stale."""
        remote = self.remote
        if not remote:
            return self.local
        stamp = self.local.with_name(f".{self.local.name}.{remote.version}")
        if not (self.local.exists() and stamp.exists()):
            self.local.parent.mkdir(parents=True, exist_ok=True)
            draft = self.local.with_name(f".unfinished-{uuid.uuid4().hex}")
            try:
                _request(remote.url, lambda: remote.system.get_file(remote.path, str(draft)))
                draft.replace(self.local)
            finally:
                draft.unlink(missing_ok=True)
            stamp.touch()
        return self.local

    def discard(self) -> None:
        """Delete the download of a remote file."""
        if self.remote:
            self.local.unlink(missing_ok=True)

    def sha256(self) -> str:
        """Hash the local file, or else stream the remote one."""

        def read(opener: Callable, path: Any) -> str:
            with opener(path, "rb") as raw:
                return hashlib.file_digest(raw, "sha256").hexdigest()

        remote = self.remote
        if not remote:
            return read(open, self.local)
        return _request(remote.url, lambda: read(remote.system.open, remote.path))

    @contextmanager
    def open(self) -> Iterator[Any]:
        """Open the file for reading bytes, and decompress it if necessary."""
        with self.fetch().open("rb") as raw:
            stream: Any = raw
            head = raw.peek(10)
            try:
                if head.startswith(_ZSTD):  # fsspec would need one more package for it.
                    stream = io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"), 2**16)
                for compression, magic in _MAGIC_BYTES.items():
                    if re.match(magic, head):
                        stream = fsspec.compression.compr[compression](raw, mode="rb")
                yield stream
            except _READ_ERRORS as error:
                message = f"{self} is damaged ({error}); replace it or leave it out."
                raise UserError(message) from error


class _Disk(LocalFileSystem):
    """The local disk. Unlike fsspec's, it follows symbolic links to folders."""

    def info(self, path: Any, **options: Any) -> dict[str, Any]:
        info = super().info(path, **options)
        if info["islink"] and os.path.isdir(info["name"]):
            info["type"] = "directory"
        return info


def _request(url: str, request: Callable[[], Any], retry: bool = True) -> Any:
    """Make a request of a remote file system, and turn its failure into a user's error."""
    if url.startswith("hf://"):
        return hub.with_retries(url, request, retry=retry)
    try:
        return request()
    except Exception as error:  # Each file system has errors of its own.
        raise UserError(
            f"{url} does not open ({type(error).__name__}: {error!s:.300}). "
            "Check the address and this machine's access to it."
        ) from error


def last_known(url: str, request: Callable[[], Any], cache: Path, what: str) -> Any:
    """Return the JSON that `request` gives, or its last answer if the server is unreachable."""
    path = cache / "listings" / f"{what}-{hash_of(url)}.json"
    try:
        answer = _request(url, request, retry=not path.exists())
    except UserError:
        if not path.exists():
            raise
        return json.loads(path.read_bytes())
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(uuid.uuid4().hex)
    draft.write_text(json.dumps(answer))
    draft.replace(path)
    return answer


def _search(system: Any, path: str) -> tuple[str, list[tuple[str, bool, dict[str, Any]]]]:
    """Return the folder that a path or a glob searches, and each file's relative path there.

    Each file also comes with whether it matches `path` by itself, and the file system's metadata.
    """
    if system.isfile(path):
        name = path.rpartition("/")[2]
        return path.removesuffix(name), [(name, True, system.info(path))]
    if glob.has_magic(path) and not system.exists(path):
        root = re.split(r"[^/]*[*?\[]", path)[0]
        matches = system.glob(path, detail=True)
        folders = {name for name, info in matches.items() if info["type"] == "directory"}
    else:
        root = f"{path.rstrip('/')}/".lstrip("" if path else "/")
        matches = {}
        folders = {path}
    found = dict(matches)
    for folder in folders:
        if folder.rpartition("/")[0] not in folders - {folder}:
            found |= system.find(folder, detail=True)
    files = []
    for name, info in found.items():
        relative = name.removeprefix(root)
        is_hidden = re.search(r"(^|/)(\.|~\$|$)", relative)  # Office's lock files start with ~$.
        if name.startswith(root) and info["type"] != "directory" and not is_hidden:
            files.append((relative, name in matches, info))
    return root, sorted(files, key=lambda file: file[0].split("/"))


def _list_remote(url: str, cache: Path) -> list[File]:
    system, path = _request(url, lambda: fsspec.url_to_fs(url, skip_instance_cache=True))

    def listing() -> Any:
        root, found = _search(system, path)
        return root, [
            (
                name,
                is_named,
                info["size"] or 0,
                hash_of(info),
                (info.get("lfs") or {}).get("sha256"),
            )
            for name, is_named, info in found
        ]

    root, found = last_known(url, listing, cache, "files")
    container = "".join(url.partition("::")[1:])  # as in zip://*.jsonl::gs://BUCKET/a.zip
    folder = cache / "downloads" / hash_of(system.unstrip_protocol(root), container)
    files = []
    for name, is_named, *facts in found:
        remote = Remote(
            system.unstrip_protocol(root + name) + container, system, root + name, *facts
        )
        name = name.partition("?")[0]
        files.append(File(folder / name, remote, tuple(name.split("/")), is_named))
    return files


def list_files(name: str, cache: Path) -> list[File]:
    """List a file, a folder, a glob or a URL, in a fixed order and without hidden files."""
    if "://" in name:
        return _list_remote(name, cache)
    # Search from the nearest folder that exists, whose own name may look like a glob.
    path = storage.locate(name)
    base = next(each for each in (path, *path.parents) if os.path.exists(each))
    if base.is_file():
        return [File(path, parts=(path.name,))] if base == path else []
    system = _Disk()
    top = base.resolve()
    pattern = Path(glob.escape(str(top)), path.relative_to(base))
    _, found = _search(system, str(top if base == path else pattern))
    paths = [Path(info["name"]) for _, _, info in found]
    runs = {p.parent for p in paths if p.name == "run.json" and p.with_name("tokenizer").is_dir()}
    files = []
    for (_, is_named, _), file in zip(found, paths, strict=True):
        if runs and not runs.isdisjoint(file.parents):  # A run's logs are not data.
            continue
        relative = file.relative_to(top)
        files.append(File(base / relative, None, relative.parts, is_named))
    return files
