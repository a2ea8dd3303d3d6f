"""Stream the rows of a CSV or TSV file, as a spreadsheet saves it or as a person types it."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from plaintrain.inputs import fields, text_files
from plaintrain.inputs.fields import Record
from plaintrain.inputs.files import File
from plaintrain.settings import UserError

_TITLE_LINES = 30  # The header must be within this many lines of the start.
_CELL_COST = 100  # Each cell takes memory, so it counts as this many more characters.

Headers = Sequence[Collection[str]]  # A header has all the names in one of these.


def _rows(file: File, titles: int, **dialect: Any) -> Iterator[tuple[int, list[str], str]]:
    """Yield the line number, the cells and the text of each row that is not blank."""
    written: list[str] = []
    number = titles + 1
    width = 0

    def lines() -> Iterator[str]:
        size = 0
        for line in islice(text_files.lines(file), titles, None):
            size = size if written else 0
            size += len(line) + _CELL_COST * (1 + line.count(dialect["delimiter"]))
            fields.check_size(size, fields.LONGEST_RECORD, f"{file}, line {number}: ")
            written.append(line)
            yield line

    csv.field_size_limit(fields.LONGEST_RECORD)
    try:
        for cells in csv.reader(lines(), strict=True, **dialect):
            text = "".join(written)
            is_blank = not text.strip(" \n") or (len(cells) != width and not "".join(cells).strip())
            is_excels_hint = not width and re.fullmatch("sep=.\n", text)
            if not (is_blank or is_excels_hint):
                width = width or len(cells)
                if len(cells) != width:
                    raise csv.Error(f"it has {len(cells)} cells, and the first line {width}")
                yield number, cells, text
            number += len(written)
            written.clear()
    except csv.Error as error:
        raise UserError(
            f"{file}, line {number}: not a valid row ({error}). A cell with the separator, a line "
            'break or a " in it must be in quotes, with each " inside doubled.'
        ) from error


def _has_quoting(file: File, titles: int) -> bool:
    """Return whether the quotes in a TSV file wrap its cells, as in a spreadsheet, or are text."""
    doubtful_line = 0
    is_certain = False
    try:
        for index, (number, cells, text) in enumerate(_rows(file, titles, delimiter="\t")):
            if index == 0 and '"' in text:
                return True
            position = 0
            for cell in cells if '"' in text else ():
                is_wrapped = text.startswith('"', position)
                position += len(cell) + 1 + (2 + cell.count('"') if is_wrapped else 0)
                if '"' in cell and not is_wrapped:
                    return False
                if cell and is_wrapped and not re.search('[",\t\n]', cell):
                    return False
            tabs = [line.count("\t") for line in text.strip("\n").split("\n")]
            is_certain = is_certain or set(tabs) != {len(cells) - 1} or '""' in text
            if len(tabs) > 1 and len(cells) > 1:
                doubtful_line = doubtful_line or number
    except UserError:
        return False
    if doubtful_line and not is_certain:
        raise UserError(
            f'{file}, line {doubtful_line}: a quote (") opens here and closes on a later line, so '
            "these lines may be one row or several. For one, put the header's names in quotes; "
            "else save the file as .jsonl."
        )
    return True


def _folded(cells: Iterable[str]) -> list[str]:
    return [cell.strip(' \n"\ufeff').casefold() for cell in cells]


def _by_frequency(separators: str, line: str) -> list[str]:
    return sorted(separators, key=re.sub('"[^"]*"', "", line).count, reverse=True)


def find_header(lines: Iterable[str], headers: Headers, separators: str) -> tuple[int, str] | None:
    """Return the number of lines above the header, and its separator."""
    for number, line in enumerate(islice(lines, _TITLE_LINES)):
        line = line[: fields.LONGEST_EXAMPLE]
        for separator in _by_frequency(separators, line):
            cells = set(_folded(line.split(separator)))
            if any(cells.issuperset(_folded(names)) for names in headers):
                has_one_column = separator not in line and separators[0] != "\t"
                return number, "\0" if has_one_column else separator
    return None


def records(file: File, headers: Headers) -> Iterator[tuple[str, Record]]:
    """Yield the rows below the header. Without one of `headers`, the first line is the header."""
    is_tsv = file.format != ".csv"
    separators = "\t,;|" if is_tsv else ",;\t|"
    titles, separator = find_header(text_files.lines(file), headers, separators) or (0, "")
    first = next(filter(str.strip, islice(text_files.lines(file), titles, None)), "")
    separator = separator or ("\t" if is_tsv else _by_frequency(",;\t", first[:1_000_000])[0])
    if is_tsv and separator == "\t":
        dialect = {"quoting": csv.QUOTE_MINIMAL if _has_quoting(file, titles) else csv.QUOTE_NONE}
    else:
        dialect = {"skipinitialspace": f"{separator} " in re.sub('"[^"]*"', "", first)}
    rows = _rows(file, titles, delimiter=separator, **dialect)
    number, names, _ = next(rows, (0, [], ""))
    names = [name.strip() for name in names]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UserError(f"{file}, line {number}: two columns are called {twice[0]!r}; rename one.")
    header = _folded(names)
    for number, cells, text in rows:
        if len(text) > 10_000 or _folded(cells) != header:  # Joined files repeat their header.
            yield f"line {number}", dict(zip(names, cells, strict=True))
