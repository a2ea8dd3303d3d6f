"""Keep a JSON Lines log, such as metrics.jsonl, which a resumed run rewinds to its checkpoint."""

import json
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

from plaintrain.system.console import say
from plaintrain.system.storage import in_bucket, naming, sync, write

_UPLOAD_SECONDS = 60


def parse_row(line: bytes) -> dict[str, Any] | None:
    """Parse a line of a journal. Return None unless it is a JSON object with an integer "step"."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        row = json.loads(line)
        if type(row["step"]) is int:
            return row
    return None


def _rewind(path: Path, stored: Path, step: int) -> list[dict[str, Any]]:
    """Cut off the rows that a resume from `step` will write again, and return the others."""
    content = path.read_bytes() if path.exists() else b""
    lines = content.split(b"\n")[:-1] if step else []  # A kill can leave half a line.
    rows = list(map(parse_row, lines))
    # Cut where the fewest rows end up on the wrong side, so that a row with a damaged step does not
    # take others with it. Keeping a row up to `step` gains a point, and a later row loses one.
    points = ((1 if row["step"] <= step else -1) if row else 0 for row in rows)
    gains = [0, *accumulate(points)]
    cut = max(range(len(gains)), key=lambda count: (gains[count], count))
    steps = [row["step"] for row in rows if row]
    if steps != sorted(steps):
        copy = stored.parent / "damaged" / f"{zlib.crc32(content):08x}-{stored.name}"
        write(copy, content)
        say(f"Warning: the steps in {stored} are out of order. {copy} has the original file.")
    with naming(path), path.open("ab") as file:
        file.truncate(sum(len(line) + 1 for line in lines[:cut]))
    return [row for row in rows[:cut] if row and row["step"] <= step]


class Journal:
    """A JSON Lines file whose rows each have a "step". Opening it drops the rows after `start`.

    A file in a bucket cannot be appended to. So rows go to the `local` file, and if `stored` is in
    a bucket, it is replaced by a copy of `local` about once a minute.
    """

    def __init__(self, stored: Path, local: Path, start: int) -> None:
        self._stored = stored
        self._local = local
        self._flushed_at = time.monotonic()
        if in_bucket(stored):
            write(local, stored.read_bytes() if stored.exists() else b"")
        self.earlier = _rewind(local, stored, start)

    def add(self, row: dict[str, Any]) -> None:
        """Append `row`. JSON has no NaN or infinity, so those become null."""
        row = json.loads(json.dumps(row), parse_constant=lambda _: None)
        line = json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace")
        with naming(self._local), self._local.open("ab") as file:
            file.write(line + b"\n")
        if time.monotonic() - self._flushed_at > _UPLOAD_SECONDS:
            self.flush()

    def drop(self, is_stale: Callable[[dict[str, Any]], bool]) -> None:
        """Remove the rows for which `is_stale` is true."""
        kept = []
        for line in self._local.read_bytes().splitlines(keepends=True):
            row = parse_row(line)
            if not (row and is_stale(row)):
                kept.append(line)
        write(self._local, b"".join(kept))

    def flush(self) -> None:
        """Make sure that every row is in `stored`, by uploading the file or syncing it to disk."""
        if in_bucket(self._stored):
            write(self._stored, self._local.read_bytes())
        else:
            with naming(self._local), self._local.open("ab") as file:
                sync(file)
        self._flushed_at = time.monotonic()
