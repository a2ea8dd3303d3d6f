"""Large files in parts that can be read apart, and give the same records as the whole."""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from config import Config, UserError
from plaintrain.inputs import parsers, readers, streams
from plaintrain.inputs.readers import Reading

PART_BYTES = 2**24  # A file of more than 256 of these has larger ones.
# Where a range may start, for what a record or a document is. No byte-order mark may follow.
_BOUNDS = {
    "json": rb"\n(?=\{)",
    "line": rb"\n(?=[^\xef])",
    "paragraph": rb"\n[ \t\r]*\n(?=[^\xef])",
}


class Span(NamedTuple):
    """A file, or `part` of its bytes or row groups."""

    file: Any
    part: range | None = None
    txt_document: str | None = None  # what the file's start says, for a part of plain text
    share: float = 1


def _bounds(how: Reading, file: Any, raw: Any) -> tuple[list[int], str | None]:
    """Where its parts start and end, if it has any, and what a document is in plain text."""
    size, kind = file.stat().st_size, readers.file_format(file)
    step = min(max(size // 256, PART_BYTES), 16 * PART_BYTES)
    if streams.unpacked(raw) is not raw or streams.head(raw, 2) in (
        b"\xff\xfe",
        b"\xfe\xff",
        b"\0\0",
    ):
        return [], None
    if kind == ".parquet":
        import pyarrow.parquet

        groups = pyarrow.parquet.read_metadata(raw).num_row_groups
        return [*range(0, groups, max(groups * step // size, 1)), groups], None
    if kind in (".json", ".jsonl") and not parsers._opening(file, raw).lstrip().startswith("["):
        document, pattern = None, _BOUNDS["json"]
    elif readers.is_plain(file, raw, how.headers):
        document = readers.txt_document(how, file, raw)
        eos_line = rb"\n" + re.escape(how.eos.encode() or b"\0") + rb"\r?\n(?=[^\xef])"
        pattern = _BOUNDS.get(document, eos_line)
    else:
        return [], None
    bounds = [0]
    for start in range(step, size - step // 2, step):
        for length in step // 256, step // 2:
            raw.seek(start)
            if match := re.search(pattern, raw.read(length)):
                bounds.append(start + match.end())
                break
    return [*bounds, size], document


def of_file(how: Reading, file: Any) -> list[Span]:
    """Its parts. Without fields to read, it stays whole."""
    if file.stat().st_size < 1.5 * PART_BYTES or not how.fields:
        return [Span(file)]
    with readers.opened(file) as raw:
        bounds, document = _bounds(how, file, raw)
    parts = [range(*pair) for pair in pairwise(bounds)]
    return [Span(file, part, document, len(part) / bounds[-1]) for part in parts] or [Span(file)]


def records(read: Callable, how: Reading, spans: Sequence[Span]) -> Iterator[Any]:
    """All that `read(how, file, raw, part)` gives for `spans`."""
    for file, part, document, _ in spans:
        with readers.opened(file) as raw:
            yield from read(
                replace(how, txt_document=document or how.txt_document), file, raw, part
            )


@contextmanager
def naming_lines(read: Callable, cfg: Config, how: Reading, span: Span) -> Iterator[None]:
    """Only from a file's start is a fault's line known. So then `read` goes again from there."""
    try:
        yield
    except UserError:
        if span.part and span.part.start:
            deque(read(cfg, how, [span._replace(part=range(span.part.stop))]), maxlen=0)
        raise
