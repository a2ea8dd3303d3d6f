"""Read and write files that are on this machine or in a Cloud Storage bucket."""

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
    """Return whether `path` starts with gs://."""
    return str(path).startswith("gs://")


def locate(name: str) -> Path:
    """Return `name` as a path. A path in a bucket has pathlib's methods, but cannot append."""
    if not in_bucket(name):
        if "://" in name:  # As a Path, it would be a folder called "s3:".
            raise UserError(f"{name} is neither a local path nor a gs:// path; give one of those.")
        return Path(name).expanduser()
    bucket = "/".join(name.split("/")[:3])
    # etils would prefer TensorFlow's file objects, which are not ordinary streams.
    os.environ["EPATH_USE_TF"] = "0"
    epath.gpath._is_tf_installed.cache_clear()
    try:
        # gcsfs would cache each listing forever, and not see what another host has deleted.
        listings = etils.epath.backend.fsspec_backend.fs(bucket).dircache
        listings.use_listings_cache = False
        listings.clear()
        next(epath.Path(bucket).iterdir(), None)
    except Exception as error:  # gcsfs and its HTTP library share no narrower base class.
        raise UserError(
            f"the bucket {bucket} does not open ({type(error).__name__}: {error}). "
            "Check its name and this machine's access to it."
        ) from error
    return cast(Path, epath.Path(name))


def resolved(path: Path) -> Path:
    """Return the absolute form of `path`. A path in a bucket is absolute already."""
    return path if in_bucket(path) else path.resolve()


def sync(file: IO) -> None:
    """Flush `file` to the disk, so that it is complete even if the machine then loses power."""
    file.flush()
    os.fsync(file.fileno())


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Name `path` in any OSError from the block that writes it."""
    try:
        yield
    except OSError as error:
        raise OSError(f"{path} could not be written ({error})") from error


@contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file, which replaces `path` only once it is complete."""
    if in_bucket(path):
        with tempfile.TemporaryDirectory() as scratch:
            draft = Path(scratch, path.name)
            with writing(draft) as file:
                yield file
            copy(draft, path)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.unfinished")  # Each writer needs its own draft.
    try:
        with naming(path), draft.open("wb") as file:
            yield file
            sync(file)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write(path: Path, content: bytes | str) -> None:
    """Replace the file `path` atomically, so that a kill leaves the old or the new content."""
    content = content.encode() if isinstance(content, str) else content
    if in_bucket(path):  # In a bucket, a file appears only once it is complete.
        with naming(path):
            path.write_bytes(content)
        return
    with writing(path) as file:
        file.write(content)


def copy(source: Path, target: Path) -> None:
    """Copy a file, into or out of a bucket too. The copy appears only once it is complete."""
    if in_bucket(target):
        with naming(target):
            etils.epath.backend.fsspec_backend.fs(str(target)).put_file(str(source), str(target))
        return
    with source.open("rb") as content, writing(target) as file:
        shutil.copyfileobj(content, file, 2**24)


def move(source: Path, target: Path) -> None:
    """Move a file or folder within its disk or bucket. A bucket copies every file first."""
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
    """Return the size and generation of the file `name` in a bucket, or of each file below it."""
    locate(name)
    found = etils.epath.backend.fsspec_backend.fs(name).find(name, detail=True).items()
    return {
        f"gs://{path}": (info["size"], str(info["generation"]))
        for path, info in found
        if info["type"] == "file" and not path.endswith("/") and ".." not in path.split("/")
    }


@contextmanager
def heartbeat(path: Path, seconds: float) -> Iterator[None]:
    """Write the current time to `path` every `seconds`, to show that this process is alive.

    The file is deleted when the block ends.
    """

    def renew() -> None:
        while not ended.wait(seconds):
            with suppress(Exception):  # If the bucket stays unreachable, the run itself fails.
                write(path, repr(time.time()))

    write(path, repr(time.time()))
    ended = threading.Event()
    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        with suppress(Exception):
            path.unlink()
