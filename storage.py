"""Paths that are either on this machine or in a Cloud Storage bucket."""

from pathlib import Path
from typing import cast

from etils import epath

from config import UserError


def in_bucket(path: Path | str) -> bool:
    """Whether `path` is a gs:// one."""
    return str(path).startswith("gs://")


def locate(name: str) -> Path:
    """`name` as a path. One in a bucket has pathlib's methods, but cannot be appended to."""
    if not in_bucket(name):
        return Path(name).expanduser()
    bucket = "/".join(name.split("/")[:3])
    try:
        next(epath.Path(bucket).iterdir(), None)
    except Exception as error:  # The client's errors and its HTTP library's share no other base.
        raise UserError(
            f"the bucket {bucket} does not open ({type(error).__name__}: {error}). "
            "Check its name and this machine's access to it."
        ) from error
    return cast(Path, epath.Path(name))


def write(path: Path, content: bytes | str) -> None:
    """Replace the file `path` in one go, so that a kill leaves the old one or the new one."""
    content = content.encode() if isinstance(content, str) else content
    if in_bucket(path):  # There, a file appears only when it is whole.
        path.write_bytes(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.unfinished")
    try:
        draft.write_bytes(content)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(f"{path} could not be written ({error})") from error
    draft.replace(path)
