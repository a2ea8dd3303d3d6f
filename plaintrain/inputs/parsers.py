"""An open file in, its records out: plain text, JSON, CSV, Parquet and Arrow, as they were saved.

Everything streams, so only one record has to fit in memory. A fault is named with its place.
"""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

from plaintrain.settings import UserError

# --- Bytes ---


PACKED = (".gz", ".zst", ".zstd", ".bz2", ".xz")


class _Stream(io.RawIOBase):
    """Up to `size` bytes of what `start` opens. It seeks only back to its start."""

    def __init__(self, start: Callable[[], Any], size: int = 2**62) -> None:
        self._start, self._size = start, size
        self.seek(0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._done

    def seek(self, offset: int, whence: int = 0) -> int:
        if offset or whence:
            raise OSError("it cannot be read while it is packed")
        self._source, self._done = self._start(), 0
        return 0

    def readinto(self, buffer: Any) -> int:
        block = self._source.read(min(len(buffer), self._size - self._done))
        buffer[: len(block)] = block
        self._done += len(block)
        return len(block)


def within(raw: IO[bytes], places: range) -> IO[bytes]:
    """Those bytes of `raw`. Closing them leaves it open."""

    def start() -> IO[bytes]:
        raw.seek(places.start)
        return raw

    return io.BufferedReader(_Stream(start, len(places)), 2**16)


def head(stream: IO[bytes], size: int = 4) -> bytes:
    """The first bytes, which can then be read again."""
    start = stream.read(size)
    stream.seek(0)
    return start


def _unzstd(raw: IO[bytes]) -> IO[bytes]:
    import pyarrow

    return pyarrow.CompressedInputStream(within(raw, range(2**62)), "zstd")


def unpacked(raw: IO[bytes]) -> Any:
    """`raw` itself, unless its first bytes say that it is packed."""
    start = head(raw, 10)
    if start[:4] == b"\x28\xb5\x2f\xfd" or start[:4] == b"\x50\x2a\x4d\x18":  # pzstd's
        return io.BufferedReader(_Stream(lambda: _unzstd(raw)), 2**16)
    if start.startswith(b"BZh") and start.endswith(b"1AY&SY"):
        return bz2.BZ2File(raw)
    if start.startswith(b"\xfd7zXZ"):
        return lzma.LZMAFile(raw)
    return gzip.GzipFile(fileobj=raw) if start.startswith(b"\x1f\x8b") else raw


LONGEST_RECORD = 100_000_000  # characters
# A tokenizer needs hundreds of bytes for each character that it holds, so a document past this
# many characters is cut into several.
_LONGEST_DOCUMENT = 1_000_000
_DEEPEST, _MOST_COLUMNS, _MOST_LINES = 64, 1_000_000, 1_000_000  # of a record
_BLOCK = 1_000_000  # characters read at a time
BLANK_LINE = r"\n[^\S\n]*\n"
_SEPARATORS = {"paragraph": BLANK_LINE, "line": r"\n", "file": r"(?!)"}
_SPACE = re.compile(r"\s*")
_TITLE_LINES = 30  # A header is looked for in so many.

Records = Iterator[tuple[str, Any]]  # each with its place
_Headers = Sequence[Collection[str]]  # A header has all the names of one of these.

# --- Bytes to text ---


def _decoded(path: Path, raw: IO[bytes]) -> IO[str]:
    """UTF-8, or what a byte-order mark says. Bad bytes get through, for `_check_text` to place."""
    stream = unpacked(raw)
    if (encoding := json.detect_encoding(head(stream))).endswith(("-le", "-be")):
        _check_text(path, 1, "\0")  # That is a guess from a NUL byte.
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def _check_text(path: Path, first_line: int, text: str) -> None:
    # A NUL is valid UTF-8, but it is what UTF-16 without a byte-order mark looks like.
    try:
        text.encode()
        bad = text.find("\0")
    except UnicodeEncodeError as error:
        bad = error.start
    if bad >= 0:
        line = first_line + text.count("\n", 0, bad)
        raise UserError(
            f"{path}, line {line}: this is not UTF-8 text (byte 0x{ord(text[bad]) % 256:02X}). "
            "Save the file as UTF-8, without NUL bytes."
        )


def check_size(place: str, characters: int, limit: int | None = None) -> None:
    """Refuse a record that is past `limit`, or past the limit for all."""
    if characters > (limit := limit or LONGEST_RECORD):
        raise UserError(
            f"{place}: the record has more than {limit:,} characters, which is the limit. "
            "Split it. Plain text in a .txt file may have any length."
        )


def check_depth(place: object, value: Any) -> None:
    """Refuse lists and objects that are nested past the limit."""
    level = [value]
    for _ in range(_DEEPEST + 1):
        nested = [each for each in level if isinstance(each, dict | list)]
        level = [x for each in nested for x in (each.values() if isinstance(each, dict) else each)]
        if not level:
            return
    raise UserError(f"{place}: it is nested more than {_DEEPEST} deep, which is the limit.")


def _lines(path: Path, file: IO[str]) -> Iterator[str]:
    file.seek(0)
    for number, line in enumerate(iter(partial(file.readline, LONGEST_RECORD + 1), ""), 1):
        check_size(f"{path}, line {number}", len(line))
        _check_text(path, number, line)
        yield line


# --- Plain text ---


def lines(path: Path, raw: IO[bytes]) -> Iterator[str]:
    """All of them, the empty ones too."""
    return _lines(path, _decoded(path, raw))


def cut(text: str) -> list[str]:
    """`text` in parts of a bounded length, cut before a space where there is one."""
    parts, start = [], 0
    while len(text) - start > _LONGEST_DOCUMENT:
        limit = start + _LONGEST_DOCUMENT
        space = text.rfind(" ", start + _LONGEST_DOCUMENT // 2, limit)
        end = space if space > 0 else limit
        parts.append(text[start:end])
        start = end
    return [*parts, text[start:]]


def opening_text(path: Path, raw: IO[bytes]) -> str:
    """The text that a file's layout is told from."""
    file = _decoded(path, raw)
    text = file.read(_BLOCK)
    file.detach()  # type: ignore[attr-defined]
    raw.seek(0)
    return text


def _eos_line(eos: str) -> str:
    return rf"(?m:^[^\S\n]*{re.escape(eos)}[^\S\n]*\n)"


def document_in(opening: str, eos: str) -> str:
    """What "auto" means in a file that starts so."""
    if eos and re.search(_eos_line(eos), opening.strip().removesuffix(eos)):
        return "file"
    return "paragraph" if re.search(BLANK_LINE, opening.strip()) else "line"


def from_txt(path: Path, raw: IO[bytes], document: str, eos: str = "") -> Iterator[str]:
    """Its documents: each a "paragraph", a "line" or the "file". A line of `eos` ends one too."""
    file, rest, line = _decoded(path, raw), "", 1
    while block := file.read(_BLOCK):
        _check_text(path, line, block)
        line += block.count("\n")
        if document == "auto":
            document = document_in(block, eos)
        marked = f"{_eos_line(eos)}|" if eos and eos in rest + block else ""
        *finished, rest = re.split(marked + _SEPARATORS[document], rest + block)
        *parts, rest = cut(rest)
        yield from filter(None, map(str.strip, finished + parts))
    yield from filter(None, map(str.strip, re.split(_eos_line(eos or "\0"), rest + "\n")))


# --- JSON ---


class _Spelled(float):
    """As text, 3.10 stays as it was written."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


_JSON = json.JSONDecoder(parse_float=_Spelled)


def from_json(path: Path, raw: IO[bytes]) -> Records:
    """One value a line, or the items of a file that is one array."""
    file = _decoded(path, raw)
    if (opening := file.read(_BLOCK)).lstrip().startswith("["):
        yield from _array_items(path, file, opening)
        return
    for number, line in enumerate(_lines(path, file), 1):
        place, line = f"{path}, line {number}", line.lstrip("\ufeff")  # Joined files have several.
        if line.strip():
            try:
                yield place, _JSON.decode(line.rstrip())
            except (ValueError, RecursionError) as error:
                raise _not_json(place, error, "Each line must be one object.") from error


def _not_json(place: str, error: Exception, mend: str) -> UserError:
    cause = re.sub(r": line \d+( column \d+).*", r"\1", str(error))
    return UserError(f"{place}: not valid JSON ({cause}). {mend}")


def _next_item(text: str, at: int) -> tuple[Any, int]:
    """The item from `at` on, and the place after the comma or the bracket that follows it."""

    def past_space(at: int) -> int:
        return match.end() if (match := _SPACE.match(text, at)) else at

    item, at = _JSON.raw_decode(text, past_space(at))
    if text[(at := past_space(at)) : at + 1] not in (",", "]"):
        raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
    return item, at + 1


def _array_items(path: Path, file: IO[str], text: str) -> Records:
    """`text` is a window on the file that starts in `line`. It grows when an item is cut off."""
    _check_text(path, 1, text)
    line, number, at = 1, 1, text.index("[") + 1
    if text[at:].lstrip().startswith("]"):
        at = text.index("]") + 1
    while text[at - 1] != "]":
        try:
            item, at = _next_item(text, at)
        except json.JSONDecodeError as error:
            is_cut_off = error.pos > len(text) - 16 or error.msg.startswith("Unterminated")
            if not (block := is_cut_off and file.read(max(_BLOCK, len(text) - at))):
                place = f"{path}, line {line + error.lineno - 1}"
                raise _not_json(place, ValueError(error.msg), f"Mend record {number}.") from error
            check_size(f"{path}, record {number}", len(text) - at)
            _check_text(path, line + text.count("\n"), block)
            line, text, at = line + text.count("\n", 0, at - 1), text[at - 1 :] + block, 1
        except (ValueError, RecursionError) as error:
            raise _not_json(f"{path}, record {number}", error, "Mend it.") from error
        else:
            yield f"{path}, record {number}", item
            number += 1
    if text[at:].strip() or any(map(str.strip, iter(partial(file.read, _BLOCK), ""))):
        line += text.count("\n", 0, at)
        raise UserError(f"{path}, line {line}: the array ends, and more follows; give one array.")


# --- CSV and TSV ---


def _rows(
    path: Path, file: IO[str], titles: int = 0, **dialect: Any
) -> Iterator[tuple[str, list[str], str]]:
    """Each row below the `titles` that is not blank: its place, cells and how it was written."""
    written: list[str] = []

    def lines() -> Iterator[str]:
        size = marks = 0
        for line in itertools.islice(_lines(path, file), titles, None):
            size, marks = (size, marks) if written else (0, 0)
            check_size(f"{path}, line {number}", size := size + len(line))
            marks += line.count(dialect["delimiter"]) if len(line) > _MOST_COLUMNS else 0
            if len(written) == _MOST_LINES or marks > _MOST_COLUMNS:
                raise csv.Error(f"it has over {_MOST_LINES:,} lines or separators, the limit")
            written.append(line)
            yield line

    csv.field_size_limit(LONGEST_RECORD)
    number, width = 1 + titles, 0
    try:
        for cells in csv.reader(lines(), strict=True, **dialect):
            text = "".join(written)
            is_blank = not text.strip(" \n") or (len(cells) != width and not "".join(cells).strip())
            if not is_blank and (width or not re.fullmatch("sep=.\n", text)):  # Excel's
                if len(cells) != (width := width or len(cells)):
                    raise csv.Error(f"it has {len(cells)} cells, and the first line {width}")
                yield f"{path}, line {number}", cells, text
            number += len(written)
            written.clear()
    except csv.Error as error:
        raise UserError(
            f"{path}, line {number}: not a valid row ({error}). A cell with the separator, a line "
            'break or a " in it must be in quotes, with each " inside doubled.'
        ) from error


def _has_quoting(path: Path, file: IO[str], titles: int) -> bool:
    """Whether the quotes in a TSV file wrap its cells, as a spreadsheet's do, or are plain text."""

    doubtful, certain = "", False
    try:
        for number, (place, cells, text) in enumerate(_rows(path, file, titles, delimiter="\t")):
            if number == 0 and '"' in text:
                return True
            at = 0
            for cell in cells if '"' in text else ():
                wrapped, needs_it = text.startswith('"', at), re.search('[",\t\n]', cell)
                at += len(cell) + 1 + wrapped * (2 + cell.count('"'))
                if ('"' in cell and not wrapped) or (cell and wrapped and not needs_it):
                    return False
            tabs = [line.count("\t") for line in text.strip("\n").split("\n")]
            certain = certain or set(tabs) != {len(cells) - 1} or '""' in text
            doubtful = doubtful or (place if len(tabs) > 1 and len(cells) > 1 else "")
    except UserError:
        return False
    if doubtful and not certain:
        raise UserError(
            f'{doubtful}: a quote (") opens here and closes on a later line, so these lines may be '
            "one row or several. For one, put the header's names in quotes; else save it as .jsonl."
        )
    return True


def _folded(cells: Collection[str]) -> list[str]:
    return [cell.strip(' \n"\ufeff').casefold() for cell in cells]


def find_header(lines: Iterator[str], headers: _Headers, marks: str) -> tuple[int, str] | None:
    """The number of lines above the first that is one of `headers`, and its separator."""
    for number, line in enumerate(itertools.islice(lines, _TITLE_LINES)):
        line = line[: 10 * _MOST_COLUMNS]
        for mark in sorted(marks, key=re.sub('"[^"]*"', "", line).count, reverse=True):
            if any(set(_folded(names)) <= set(_folded(line.split(mark))) for names in headers):
                return number, mark if mark in line or marks[0] == "\t" else "\0"  # one column
    return None


def from_csv(path: Path, raw: IO[bytes], *, tabs: bool, headers: _Headers = ()) -> Records:
    """The rows under the first line that is one of `headers`, else under the first of all."""
    file = _decoded(path, raw)
    first = re.sub('"[^"]*"', "", next(filter(str.strip, _lines(path, file)), "")[:_BLOCK])
    found = find_header(_lines(path, file), headers, "\t,;|" if tabs else ",;\t|")
    titles, mark = found or (0, "\t" if tabs else max(",;\t", key=first.count))
    if tabs and mark == "\t":
        quoting = _has_quoting(path, file, titles)
        dialect = {"quoting": csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE}
    else:
        first = next(itertools.islice(_lines(path, file), titles, None)) if titles else first
        dialect = {"skipinitialspace": f"{mark} " in first}
    rows = _rows(path, file, titles, delimiter=mark, **dialect)
    for place, names, _ in itertools.islice(rows, 1):
        names, header = [name.strip() for name in names], headers and _folded(names)
        if twice := [name for name, count in Counter(names).items() if name and count > 1]:
            raise UserError(f"{place}: two columns are called {twice[0]!r}; rename one.")
        for place, cells, text in rows:
            if len(text) > 10_000 or _folded(cells) != header:  # Joined files repeat it.
                yield place, dict(zip(names, cells, strict=True))


# --- Parquet and Arrow ---


def _needed(names: list[str], wanted: Collection[str]) -> list[str]:
    outer = _folded([*wanted, *(name.partition(".")[0] for name in wanted)])
    return [name for name in names if _folded([name])[0] in outer] or names[:1]


def from_parquet(
    path: Path, raw: IO[bytes], wanted: Collection[str], groups: range | None = None
) -> Records:
    """Its rows, or those of some row `groups`. Only the `wanted` columns are read."""
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(unpacked(raw), buffer_size=2**20, pre_buffer=False)
    unread, rows = dict.fromkeys(table.schema_arrow.names), itertools.count(1)
    for group in groups or range(table.num_row_groups):
        # A cell may be as long as its whole group, and a dictionary may repeat it in every row.
        size = max(2**26 // max(table.metadata.row_group(group).total_byte_size, 2**18), 1)
        for batch in table.iter_batches(size, [group], _needed(list(unread), wanted), False):
            yield from ((f"{path}, row {next(rows)}", unread | row) for row in batch.to_pylist())


def from_arrow(path: Path, raw: IO[bytes], wanted: Collection[str]) -> Records:
    """The rows of a stream, as `save_to_disk` writes it, or of a file, which has one inside."""
    import pyarrow.ipc

    stream, rows = unpacked(raw), itertools.count(1)
    stream.read(8 if head(stream) == b"ARRO" else 0)
    for batch in pyarrow.ipc.open_stream(stream):
        unread = dict.fromkeys(batch.schema.names)
        for row in batch.select(_needed(list(unread), wanted)).to_pylist():
            yield f"{path}, row {next(rows)}", unread | row


def read_object(path: Path) -> dict[str, Any]:
    """A small file of JSON, such as a model's config. One that is missing counts as empty."""
    try:
        check_depth(path, found := json.loads(path.read_bytes()) if path.exists() else {})
        return dict(found)
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is not a JSON object ({error}); mend or replace it.") from error
