"""Files that are either on this machine or in a Cloud Storage bucket."""

import json
import os
import shutil
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, cast

import etils.epath.backend
from etils import epath

from plaintrain.settings import UserError
from plaintrain.system.console import say

_UPLOAD_SECONDS = 60


def in_bucket(path: Path | str) -> bool:
    """Whether `path` is a gs:// one."""
    return str(path).startswith("gs://")


def locate(name: str) -> Path:
    """`name` as a path. One in a bucket has pathlib's methods, but cannot be appended to."""
    if not in_bucket(name):
        if "://" in name:  # As a Path, it would be a folder called "s3:".
            raise UserError(f"{name} is no path on this machine or gs:// one; give either.")
        return Path(name).expanduser()
    bucket = "/".join(name.split("/")[:3])
    os.environ["EPATH_USE_TF"] = "0"  # etils would prefer TensorFlow's files, which are no streams.
    epath.gpath._is_tf_installed.cache_clear()
    try:
        # gcsfs would keep each listing for ever, and not see what another host has deleted.
        listings = etils.epath.backend.fsspec_backend.fs(bucket).dircache
        listings.use_listings_cache = False
        listings.clear()
        next(epath.Path(bucket).iterdir(), None)
    except Exception as error:  # The client's errors and its HTTP library's share no other base.
        raise UserError(
            f"the bucket {bucket} does not open ({type(error).__name__}: {error}). "
            "Check its name and this machine's access to it."
        ) from error
    return cast(Path, epath.Path(name))


def resolved(path: Path) -> Path:
    """From the root of its disk or its bucket."""
    return path if in_bucket(path) else path.resolve()


def sync(file: IO) -> None:
    """Get `file` onto the disk, so that it is whole even if the machine then loses its power."""
    file.flush()
    os.fsync(file.fileno())


@contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"{path} could not be written ({error})") from error


@contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """A file that replaces `path` only once it is whole."""
    if in_bucket(path):
        with tempfile.TemporaryDirectory() as scratch:
            with writing(draft := Path(scratch, path.name)) as file:
                yield file
            copy(draft, path)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.unfinished")
    try:
        with naming(path), draft.open("wb") as file:
            yield file
            sync(file)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write(path: Path, content: bytes | str) -> None:
    """Replace the file `path` in one go, so that a kill leaves the old one or the new one."""
    content = content.encode() if isinstance(content, str) else content
    if in_bucket(path):  # There, a file appears only when it is whole.
        with naming(path):
            path.write_bytes(content)
        return
    with writing(path) as file:
        file.write(content)


def copy(source: Path, target: Path) -> None:
    """A file into or out of a bucket. It appears only when it is whole."""
    if in_bucket(target):
        with naming(target):
            etils.epath.backend.fsspec_backend.fs(str(target)).put_file(str(source), str(target))
        return
    with source.open("rb") as content, writing(target) as file:
        shutil.copyfileobj(content, file, 2**24)


def move(source: Path, target: Path) -> None:
    """Move a file or a folder within its disk or bucket. In a bucket, all is copied first."""
    if not in_bucket(source):
        target.parent.mkdir(exist_ok=True)
        source.rename(target)
        return
    bucket = etils.epath.backend.fsspec_backend.fs(str(source))
    for name in objects(str(source)):
        bucket.cp_file(name, f"{target}{name.removeprefix(str(source))}")
    remove(source)


def remove(path: Path) -> None:
    """Delete a file or a whole folder, if it exists."""
    if in_bucket(path):
        bucket = etils.epath.backend.fsspec_backend.fs(str(path))
        for name in bucket.find(str(path)):
            bucket.rm_file(name)
    elif path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def objects(name: str) -> dict[str, tuple[int, str]]:
    """The size and the generation of the bucket's file `name`, or of each file below that name."""
    locate(name)
    found = etils.epath.backend.fsspec_backend.fs(name).find(name, detail=True).items()
    return {
        f"gs://{path}": (about["size"], str(about["generation"]))
        for path, about in found
        if about["type"] == "file" and not path.endswith("/") and ".." not in path.split("/")
    }


@contextmanager
def renewed(path: Path, seconds: float) -> Iterator[None]:
    """Inside, the file `path` is given the time so often, to show that this process lives."""

    def renew() -> None:
        while not ended.wait(seconds):
            with suppress(Exception):  # If the bucket stays away, the work itself will say so.
                write(path, repr(time.time()))

    write(path, repr(time.time()))
    ended, thread = threading.Event(), threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        with suppress(Exception):
            path.unlink()


def as_row(line: bytes) -> dict[str, Any] | None:
    """A journal's line, if it is a row of ours."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return row if type((row := json.loads(line))["step"]) is int else None
    return None


def _rewind(path: Path, stored: Path, step: int) -> list[dict[str, Any]]:
    """Cut off the rows that a resume from `step` will write again, and return the others."""
    content = path.read_bytes() if path.exists() else b""
    lines = content.split(b"\n")[:-1] if step else []  # A kill can leave half a line.
    rows = list(map(as_row, lines))
    # The cut leaves the fewest rows on the wrong side, so one wrong step takes no others with it.
    gains = [0, *accumulate(0 if row is None else 1 if row["step"] <= step else -1 for row in rows)]
    cut = max(range(len(gains)), key=lambda count: (gains[count], count))
    steps = [row["step"] for row in rows if row]
    if steps != sorted(steps):
        copy = stored.parent / "damaged" / f"{zlib.crc32(content):08x}-{stored.name}"
        write(copy, content)
        say(f"Warning: the steps in {stored} are out of order. {copy} has it as it was.")
    with naming(path), path.open("ab") as file:
        file.truncate(sum(len(line) + 1 for line in lines[:cut]))
    return [row for row in rows[:cut] if row and row["step"] <= step]


class Journal:
    """A JSON Lines file of rows with a "step", which goes on after the step `start`.

    A bucket's file cannot grow, so `stored` there gets a whole copy of `local` now and then.
    """

    def __init__(self, stored: Path, local: Path, start: int) -> None:
        self._stored, self._local, self._uploaded = stored, local, time.monotonic()
        if in_bucket(stored):
            write(local, stored.read_bytes() if stored.exists() else b"")
        self.earlier = _rewind(local, stored, start)

    def add(self, row: dict[str, Any]) -> None:
        """Append `row`. JSON has no NaN or infinity, so those become null."""
        row = json.loads(json.dumps(row), parse_constant=lambda _: None)
        line = json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace")
        with naming(self._local), self._local.open("ab") as file:
            file.write(line + b"\n")
        if time.monotonic() - self._uploaded > _UPLOAD_SECONDS:
            self.flush()

    def drop(self, is_stale: Callable[[dict[str, Any]], bool]) -> None:
        """Take those rows out."""
        lines = self._local.read_bytes().splitlines(keepends=True)
        write(self._local, b"".join(x for x in lines if not ((row := as_row(x)) and is_stale(row))))

    def flush(self) -> None:
        """See that every row is in `stored`."""
        if in_bucket(self._stored):
            write(self._stored, self._local.read_bytes())
        else:
            with naming(self._local), self._local.open("ab") as file:
                sync(file)
        self._uploaded = time.monotonic()
