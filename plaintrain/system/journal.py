"""A log in JSON Lines, such as metrics.jsonl, which a resumed run rewinds to its checkpoint."""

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
    """A journal's line, if it is a row of ours."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return row if type((row := json.loads(line))["step"]) is int else None
    return None


def _rewind(path: Path, stored: Path, step: int) -> list[dict[str, Any]]:
    """Cut off the rows that a resume from `step` will write again, and return the others."""
    content = path.read_bytes() if path.exists() else b""
    lines = content.split(b"\n")[:-1] if step else []  # A kill can leave half a line.
    rows = list(map(parse_row, lines))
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
        write(
            self._local, b"".join(x for x in lines if not ((row := parse_row(x)) and is_stale(row)))
        )

    def flush(self) -> None:
        """See that every row is in `stored`."""
        if in_bucket(self._stored):
            write(self._stored, self._local.read_bytes())
        else:
            with naming(self._local), self._local.open("ab") as file:
                sync(file)
        self._uploaded = time.monotonic()
