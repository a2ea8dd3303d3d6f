"""Stream the records of a file in any format. An error names the file and the line."""

import codecs
import json
import re
import tarfile
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, groupby
from typing import Any, NamedTuple

import pyarrow.ipc
import pyarrow.parquet

from plaintrain.inputs import fields, images, tables, text_files
from plaintrain.inputs.fields import Record
from plaintrain.inputs.files import File
from plaintrain.settings import UserError

# Each record comes with its place, such as "line 7". JSON stays bytes, for a worker to parse.
RawRecords = Iterator[tuple[str, Record | bytes]]


class Reading(NamedTuple):
    """The options for reading a file."""

    headers: tables.Headers
    columns: Collection[str] = ()  # the columns to read from Parquet and Arrow; empty means all
    text_field: str = ""  # the field for plain text, if the caller takes any
    txt_document: str = "auto"
    eos: str = ""  # In plain text, a line of only this token ends a document.


def is_plain_text(file: File, headers: tables.Headers) -> bool:
    """Return whether `file` is plain text. A .txt file may also be a table with tabs."""
    if file.format != ".txt":
        return False
    lines = text_files.opening(file).split("\n", 9)[:9]
    return not tables.find_header((line for line in lines if "\t" in line), headers, "\t")


def _plain_text(file: File, reading: Reading) -> RawRecords:
    if not reading.text_field:
        raise UserError(
            f"{file} is plain text, and the other files hold records. "
            "Leave it out, or mix it in with --data-weights."
        )
    unit = reading.txt_document
    if unit == "auto":
        unit = text_files.document_unit(text_files.opening(file), reading.eos)
    for place, text in text_files.documents(file, unit, reading.eos):
        yield place, {reading.text_field: text}


def _json(file: File) -> RawRecords:
    start = text_files.opening(file).lstrip()
    if start.startswith("["):
        yield from ((place, item.encode()) for place, item in text_files.array_items(file))
    elif re.match(r"\{[^\S\n]*\n", start):  # One object, written over many lines.
        yield "record 1", text_files.read_text(file, fields.LONGEST_RECORD).encode()
    else:
        for number, line in enumerate(text_files.utf8_lines(file), 1):
            line = line.removeprefix(codecs.BOM_UTF8)  # Joined files have several.
            if line and not line.isspace():
                yield f"line {number}", line


def _without_nulls(value: Any) -> Any:
    """Remove null fields. Parquet and Arrow give each object the keys of all the others too."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _columnar(file: File, columns: Collection[str]) -> RawRecords:
    wanted = {name.casefold() for column in columns for name in (column, column.partition(".")[0])}

    def select(names: list[str]) -> list[str]:
        return [name for name in names if not wanted or name.strip().casefold() in wanted] or names

    def row_groups(table: Any) -> Iterator[Any]:
        for group in range(table.num_row_groups):
            # A cell may be as large as its whole group, and a dictionary may repeat it in each row.
            size = max(2**26 // max(table.metadata.row_group(group).total_byte_size, 2**18), 1)
            yield from table.iter_batches(size, [group], select(names), use_threads=False)

    with file.open() as raw:
        if file.format == ".parquet":
            table = pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
            names = table.schema_arrow.names
            batches = row_groups(table)
        else:
            if raw.peek(4).startswith(b"ARRO"):  # Arrow's file format is a header and a stream.
                raw.read(8)
            stream = pyarrow.ipc.open_stream(raw)
            names = stream.schema.names
            batches = (batch.select(select(names)) for batch in stream)
        all_names = dict.fromkeys(names)  # An error about a missing field lists them.
        for number, row in enumerate(chain.from_iterable(b.to_pylist() for b in batches), 1):
            yield f"row {number}", all_names | (row if wanted else _without_nulls(row))


def _webdataset(file: File) -> RawRecords:
    """Yield a WebDataset's records. An image, a .txt and a .json of one name form a record."""

    def sample_name(member: tarfile.TarInfo) -> str:
        return re.sub(r"\.[^/]*$", "", member.name)

    with file.open() as raw:
        try:
            archive: Any = tarfile.open(fileobj=raw, mode="r|")  # noqa: SIM115
            members = (m for m in archive if m.isfile() and not re.search(r"(^|/)\.[^/]", m.name))
            for name, sample in groupby(members, sample_name):
                record: Record = {}
                for member in sample:
                    fields.check_size(member.size, fields.LONGEST_RECORD, f"{file}, {name}: ")
                    content = archive.extractfile(member).read()
                    if member.name.lower().endswith(images.ENDINGS):
                        record["image"] = content
                    elif member.name.lower().endswith(".txt"):
                        record["text"] = content.decode("utf-8-sig").strip()
                    elif member.name.lower().endswith(".json"):
                        record = json.loads(content) | record
                yield name, record
        except (tarfile.TarError, ValueError, TypeError, RecursionError) as error:
            raise OSError(error) from error  # `file.open` names the file.


def raw_records(file: File, reading: Reading) -> RawRecords:
    """Yield the records of `file`, for `convert`."""
    if is_plain_text(file, reading.headers):
        return _plain_text(file, reading)
    match file.format:
        case ".jsonl" | ".json":
            return _json(file)
        case ".csv" | ".tsv" | ".txt":
            return tables.records(file, reading.headers)
        case ".parquet" | ".arrow":
            return _columnar(file, reading.columns)
        case ".tar":
            return _webdataset(file)
    raise UserError(
        f"{file}: the name does not say what it holds. Give it one of the endings .txt, .jsonl, "
        ".json, .csv, .tsv, .parquet, .arrow or .tar, with .gz or .zst after that if it is "
        "compressed, or .bin for token ids."
    )


def _parse(content: bytes) -> Record:
    try:
        record = text_files.JSON.decode(content.decode())
    except UnicodeError as error:
        raise UserError("this is not UTF-8 text. Save the file as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        cause = re.sub(r": line \d+( column \d+).*", r"\1", str(error))
        raise UserError(f"not valid JSON ({cause}). Each line must be one object.") from error
    if not isinstance(record, dict):
        raise UserError('a record must be an object, such as {"text": "..."}.')
    return record


def convert(file: object, records: Iterable[Any], function: Callable) -> Iterator[tuple[str, Any]]:
    """Yield each record's place and `function(record)`. An error names the file and the place."""
    for place, raw in records:
        try:
            yield place, function(_parse(raw) if isinstance(raw, bytes) else raw)
        except UserError as error:
            raise UserError(f"{file}, {place}: {error}") from error


def read(file: File, reading: Reading, function: Callable = dict) -> Iterator[tuple[str, Any]]:
    """Yield the place and `function(record)` for each record of `file`."""
    return convert(file, raw_records(file, reading), function)
