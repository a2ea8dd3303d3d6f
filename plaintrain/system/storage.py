"""Files that are either on this machine or in a Cloud Storage bucket."""

import os
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, cast

import etils.epath.backend
from etils import epath

from plaintrain.settings import UserError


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
    draft = path.with_name(f".{uuid.uuid4().hex}.unfinished")  # Two writers must not share one.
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
