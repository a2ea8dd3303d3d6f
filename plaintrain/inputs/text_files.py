"""Stream a text file as lines, as documents of plain text, or as the items of a JSON array."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import IO, Any, cast

from plaintrain.inputs import fields
from plaintrain.inputs.files import File
from plaintrain.settings import UserError

BLANK_LINE = r"\n[^\S\n]*\n"
_SEPARATORS = {"paragraph": BLANK_LINE, "line": r"\n", "file": r"(?!)"}
_BLOCK = 1_000_000  # characters
_AFTER_ITEM = re.compile(r"\s*([,\]])")
_SPACE: Any = re.compile(r"\s*")


@contextmanager
def _decoded(file: File) -> Iterator[io.TextIOWrapper]:
    """Decode UTF-8, or what a byte-order mark says. `_check_text` then finds any bad byte."""
    with file.open() as raw:
        encoding = json.detect_encoding(raw.peek(4)[:4])
        if encoding.endswith(("-le", "-be")):  # That is only a guess from a NUL byte.
            encoding = "utf-8"
        yield io.TextIOWrapper(raw, encoding, errors="surrogateescape")


def _check_text(file: File, first_line: int, text: str) -> None:
    # A NUL is valid UTF-8, but it is what UTF-16 without a byte-order mark looks like.
    bad = text.find("\0")
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        bad = error.start
    if bad >= 0:
        line = first_line + text.count("\n", 0, bad)
        raise UserError(
            f"{file}, line {line}: this is not UTF-8 text (byte 0x{ord(text[bad]) % 256:02X}). "
            "Save the file as UTF-8, without NUL bytes."
        )


def lines(file: File) -> Iterator[str]:
    """Yield every line, with its line break."""
    limit = fields.LONGEST_RECORD
    with _decoded(file) as stream:
        for number, line in enumerate(iter(partial(stream.readline, limit + 1), ""), 1):
            if len(line) > limit:
                fields.check_size(len(line), limit, f"{file}, line {number}: ")
            _check_text(file, number, line)
            yield line


def utf8_lines(file: File) -> Iterator[bytes]:
    """Yield every line as UTF-8, unchecked. That is several times faster than `lines`."""
    limit = fields.LONGEST_RECORD
    with _decoded(file) as stream:
        if not stream.encoding.startswith("utf-8"):
            yield from map(str.encode, lines(file))
            return
        number = 0
        raw = cast(IO[bytes], stream.buffer)
        while block := raw.read(_BLOCK):
            some_lines = (block + raw.readline(limit + 1)).splitlines()
            number += len(some_lines)
            fields.check_size(len(some_lines[-1]), limit, f"{file}, line {number}: ")
            yield from some_lines


def blocks(file: File) -> Iterator[str]:
    """Yield the text in blocks, however long its lines are."""
    line = 1
    with _decoded(file) as stream:
        while block := stream.read(_BLOCK):
            _check_text(file, line, block)
            line += block.count("\n")
            yield block


def opening(file: File) -> str:
    """Return the first block, from which the file's layout is detected."""
    return next(blocks(file), "")


def read_text(file: File, limit: int = fields.LONGEST_EXAMPLE) -> str:
    """Return the whole text of a small file, without the space around it."""
    parts = []
    for block in blocks(file):
        parts.append(block)
        fields.check_size(sum(map(len, parts)), limit, f"{file}: ")
    return "".join(parts).strip()


# --- Plain text ---


def _eos_line(eos: str) -> str:
    return rf"(?m:^[^\S\n]*{re.escape(eos)}[^\S\n]*\n)" if eos else "(?!)"


def document_unit(start: str, eos: str) -> str:
    """Return what --txt-document auto means for a file that begins with `start`."""
    if re.search(_eos_line(eos), start.strip().removesuffix(eos)):
        return "file"
    return "paragraph" if re.search(BLANK_LINE, start.strip()) else "line"


def documents(file: File, unit: str, eos: str) -> Iterator[tuple[str, str]]:
    """Yield each "paragraph", "line" or "file" with its place. A line of `eos` ends one too."""
    rest = ""
    line = 1
    for block in chain(blocks(file), ["\n", None]):
        text = rest + (block or "")
        separator = _SEPARATORS[unit] + (f"|{_eos_line(eos)}" if eos in text else "")
        *pieces, rest = re.split(f"({separator})", text)  # Every second piece is a separator.
        *parts, rest = fields.cut(rest) if block else [rest, ""]
        for number, piece in enumerate(pieces + parts):
            is_separator = number % 2 and number < len(pieces)
            if not is_separator and (document := piece.strip()):
                blank_lines = piece.count("\n", 0, piece.index(document[0]))
                yield f"line {line + blank_lines}", document
            line += piece.count("\n")


# --- JSON ---


class _Number(float):
    """A number whose text is as it was written, so that 3.10 does not become 3.1."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


JSON = json.JSONDecoder(parse_float=_Number)


def array_items(file: File) -> Iterator[tuple[str, str]]:
    """Yield the place and the text of each item, from a window that moves over the array."""
    remaining = blocks(file)
    window = next(remaining).lstrip()[1:]
    line = opening(file).partition("[")[0].count("\n") + 1  # where the window starts
    start = 0
    number = 1
    while True:
        start = _SPACE.match(window, start).end()
        if number == 1 and window.startswith("]", start):
            start += 1
            break
        try:
            end = JSON.raw_decode(window, start)[1]
            after = _AFTER_ITEM.match(window, end)
            if not after:
                raise json.JSONDecodeError(
                    "Expecting ',' or ']'", window, _SPACE.match(window, end).end()
                )
        except json.JSONDecodeError as error:
            line += window.count("\n", 0, start)
            place = f"{file}, line {line + window.count(chr(10), start, error.pos)}: "
            is_cut_off = error.pos > len(window) - 16 or error.msg.startswith("Unterminated")
            window = window[start:]
            start = 0
            fields.check_size(len(window), fields.LONGEST_RECORD, place)
            more = "".join(islice(remaining, len(window) // _BLOCK + 1))  # The window doubles.
            if not (is_cut_off and more):
                message = f"{place}not valid JSON ({error.msg}). Fix record {number}."
                raise UserError(message) from error
            window += more
            continue
        except (ValueError, RecursionError) as error:
            raise UserError(f"{file}, record {number}: not valid JSON ({error}).") from error
        yield f"record {number}", window[start:end]
        number += 1
        start = after.end()
        if after[1] == "]":
            break
    if any(map(str.strip, chain([window[start:]], remaining))):
        line += window.count("\n", 0, start)
        raise UserError(f"{file}, line {line}: the array ends, and more follows; give one array.")
