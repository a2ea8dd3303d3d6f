"""Write generate.py's --out without ever replacing a file that it did not write.

The cache has an entry for the hash of each file that it has written.
"""

import hashlib
import tempfile
from pathlib import Path

from plaintrain.inputs import cache
from plaintrain.settings import Config, UserError
from plaintrain.system import storage


def _entry(sha256: str) -> str:
    return f"generated-{sha256[:24]}"


def check(path: Path) -> None:
    """Raise unless `path` can be written, and is free, empty or an unchanged earlier output."""
    if path.exists():
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        if sha256 != hashlib.sha256().hexdigest() and not cache.has(Config(), _entry(sha256)):
            raise UserError(
                f"--out {path} exists, and generate.py did not write it. Give another name, "
                "or delete the file."
            )
    if not storage.in_bucket(path):
        with storage.naming(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()


def write(path: Path, content: bytes) -> None:
    """Write `content` in one go. If two commands have the same `path`, the later one's stays."""
    cache.cached(Config(), _entry(hashlib.sha256(content).hexdigest()), lambda _: None)
    check(path)
    storage.write(path, content)
