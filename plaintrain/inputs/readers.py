"""Users' files in, documents out: the texts in their records, whatever the format."""

import json
import lzma
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import IO, Any

from config import UserError
from plaintrain.inputs import parsers, streams
from plaintrain.system.console import say
from utils import progress_bar

TABLES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")  # with .arrow, those that have fields
LONGEST_EXAMPLE = 10_000_000  # characters of a text that is tokenised whole, such as a source

_ALSO_CALLED = {".raw": ".txt", ".tokens": ".txt", ".text": ".txt", ".ndjson": ".jsonl"}
_MISSING: Any = object()


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What to take from a file."""

    # For each field to read, the flag that names it: "" if none does, None if it may be missing.
    fields: dict[str, str | None]
    txt_document: str = "auto"
    eos: str = ""  # In plain text, a line of just this ends a document.
    # What the user should hear of, and how often it was met. A {} stands for that number.
    remarks: Counter[str] = field(default_factory=Counter)

    @property
    def needed(self) -> list[str]:
        return [name for name, flag in self.fields.items() if flag is not None]

    @property
    def headers(self) -> list[list[str]]:
        return [self.needed]


def file_format(path: Path) -> str:
    """The ending that says how to read `path`, such as ".jsonl" for "Train.JSONL.gz"."""
    name = Path(path.name.lower())
    suffix = Path(name.stem).suffix or ".txt" if name.suffix in streams.PACKED else name.suffix
    return _ALSO_CALLED.get(suffix, suffix)


def some(names: Sequence[object], mark: str = ", ") -> str:
    """The first few, for a message."""
    return mark.join(map(str, names[:5])) + f" and {len(names) - 5:,} more" * (len(names) > 5)


def say_remarks(remarks: Counter[str]) -> None:
    """Each once."""
    for remark, count in remarks.items():
        say(remark.replace("{}", f"{count:,}", 1))


# --- Several files, with a progress bar ---


def read_documents(
    files: Sequence[Path],
    *,
    field: str = "text",
    txt_document: str = "auto",
    label: str = "reading",
) -> Iterator[str]:
    """Every document of `files` that has any text."""
    fields = {field: "--text-field"}
    for _, _, (text,) in read_records(files, fields, txt_document=txt_document, label=label):
        yield from parsers.cut(text)


def read_records(
    files: Sequence[Path],
    fields: dict[str, str],
    *,
    optional: Sequence[str] = (),
    txt_document: str = "auto",
    label: str = "reading",
) -> Iterator[tuple[Path, str, list[str]]]:
    """The file, the place and the texts of every record in which none of `fields` is empty.

    `fields` has for each the flag that names it, if there is one. The `optional` ones follow them.
    """
    wanted = {**fields, **dict.fromkeys(optional)}
    how = Reading(fields=wanted, txt_document=txt_document)
    for file, (place, found) in _read_files(files, partial(texts, how), label):
        yield file, place, found
    say_remarks(how.remarks)


def read_objects(files: Sequence[Path], *, label: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The place of every record of JSON `files`, and the record as it is."""
    return (record for _, record in _read_files(files, partial(objects, wanted=["text"]), label))


def _read_files(files: Sequence[Path], read: Callable, label: str) -> Iterator[tuple[Path, Any]]:
    size = sum(file.stat().st_size for file in files)
    with progress_bar(label, size, unit="B", unit_scale=True, leave=False) as bar:
        for file in files:
            start = bar.n
            with opened(file) as raw:
                for record in read(file, raw):
                    yield file, record
                    if not raw.closed:
                        bar.update(start + raw.tell() - bar.n)


# --- One file ---


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """Inside, a fault of the file's packing or layout is said of `path`."""
    import pyarrow

    faults = OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, pyarrow.ArrowException
    with path.open("rb") as raw:
        try:
            yield raw
        except faults as error:
            raise UserError(f"{path} is damaged ({error}); replace it or leave it out.") from error


def read_text(path: Path) -> str:
    """A small text file, without the space around its text."""
    text = ""
    with opened(path) as raw:
        for part in parsers.from_txt(path, raw, "file"):
            text = f"{text} {part}".lstrip()
            parsers.check_size(str(path), len(text), LONGEST_EXAMPLE)
    return text


def first_fields(path: Path, headers: Sequence[Collection[str]] = ()) -> list[str] | None:
    """Those of the first record, if it has one. A fault gives no fields, and its message later."""
    with path.open("rb") as raw:
        try:
            if is_plain(path, raw, headers):
                return [] if parsers._opening(path, raw).strip() else None
            return next((list(record) for _, record in objects(path, raw, ["text"], headers)), None)
        except Exception:
            return []


def is_plain(path: Path, raw: IO[bytes], headers: Sequence[Collection[str]]) -> bool:
    """Whether it is plain text. Spreadsheets save tables as .txt too, with tabs."""
    if file_format(path) != ".txt":
        return False
    lines = (line for line in parsers._opening(path, raw).split("\n", 9)[:9] if "\t" in line)
    return not parsers._find_header(lines, headers, "\t")


def objects(
    path: Path,
    raw: IO[bytes],
    wanted: Collection[str],
    headers: Sequence[Collection[str]] = (),
    part: range | None = None,
) -> parsers.Records:
    """The records of a file, or of `part` of its bytes or row groups, each with its place."""
    match kind := file_format(path):
        case ".jsonl" | ".json":
            records = parsers.from_json(path, streams.within(raw, part) if part else raw)
        case ".csv" | ".tsv" | ".txt" if not is_plain(path, raw, headers):
            records = parsers.from_csv(path, raw, tabs=kind != ".csv", headers=headers)
        case ".parquet":
            records = parsers.from_parquet(path, raw, wanted, part)
        case ".arrow":
            records = parsers._from_arrow(path, raw, wanted)
        case ".txt":
            raise UserError(
                f"{path} is plain text, and the other files hold records. "
                "Leave it out, or mix it in with --data-weights."
            )
        case _:
            raise UserError(
                f"{path}: the name does not say what it holds. Give it one of the endings .txt, "
                f"{', '.join(TABLES)}, .arrow, with .gz or .zst after it if it is packed, or .bin "
                "for ids."
            )
    for place, record in records:
        if not isinstance(record, dict):
            example = json.dumps(dict.fromkeys(wanted, "..."))
            raise UserError(f"{place}: a record must be an object, such as {example}.")
        yield place, record


def texts(
    how: Reading, path: Path, raw: IO[bytes], part: range | None = None
) -> Iterator[tuple[str, list[str]]]:
    """The place and the texts of every record in which no needed field is empty."""
    if len(how.fields) == 1 and is_plain(path, raw, how.headers):
        yield from ((str(path), [text]) for text in _plain(how, path, raw, part))
        return
    needed = how.needed
    for place, record in objects(path, raw, how.fields, how.headers, part):
        found = [text_of(place, record, name, how) for name in how.fields]
        limit = LONGEST_EXAMPLE if len(needed) > 1 else None
        parsers.check_size(place, max(map(len, found)), limit)
        if all(text and not text.isspace() for text in found[: len(needed)]):
            yield place, found
        else:
            how.remarks[
                f"skipped {{}} records whose {' or '.join(map(repr, needed))} is empty"
            ] += 1


def txt_document(how: Reading, path: Path, raw: IO[bytes]) -> str:
    """What a document is in this file of plain text."""
    if how.txt_document != "auto":
        return how.txt_document
    document = parsers._txt_document(opening := parsers._opening(path, raw), how.eos)
    lines = opening.count("\n")
    if document == "paragraph" and lines > 15 * len(re.split(parsers.BLANK_LINE, opening.strip())):
        how.remarks[
            "Warning: {} text file(s) have few blank lines, and those part the documents. If each "
            "line is one, give --txt-document line."
        ] += 1
    return document


def _plain(how: Reading, path: Path, raw: IO[bytes], part: range | None) -> Iterator[str]:
    document = txt_document(how, path, raw)
    return parsers.from_txt(path, streams.within(raw, part) if part else raw, document, how.eos)


# --- One record ---


def value_of(place: str, record: Any, name: str, default: Any = None) -> Any:
    """The field `name`, in any letter case. Dots lead into an object or a list."""
    if isinstance(record, list):
        record = {str(number): item for number, item in enumerate(record)}
    if not isinstance(record, dict):
        return None if record is None else default
    if name in record:
        return record[name]
    alike = [key for key in record if key.strip().casefold() == name.casefold()]
    if len(alike) > 1:
        raise UserError(f"{place}: {name!r} may mean {alike[0]!r} or {alike[1]!r}; name one.")
    if alike or "." not in name:
        return record[alike[0]] if alike else default
    outer, _, inner = name.partition(".")
    return value_of(place, value_of(place, record, outer, _MISSING), inner, default)


def text_of(place: str, record: dict[str, Any], name: str, how: Reading) -> str:
    """A field as text. A number is as it was written, and null and NaN are empty."""
    value, flag = value_of(place, record, name, _MISSING), how.fields.get(name)
    if isinstance(value, str):
        return encodable(value)
    if value is _MISSING and flag is not None:
        pairs = ", or a pair with --source-field and --target-field" * (len(how.fields) == 1)
        mend = f"Choose one with {flag}{pairs}" if flag else "Every record needs it"
        names = f"{list(record)!s:.500}"  # A table without a first line of names has text there.
        raise UserError(f"{place}: there is no field {name!r}, only {names}. {mend}.")
    if value is None or value is _MISSING or value != value:
        return ""
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        return str(value)
    inner = f", such as {name}.{next(iter(value))}" if isinstance(value, dict) and value else ""
    other = f", or choose another field with {flag}{inner}" if flag else ""
    raise UserError(
        f"{place}: {name!r} holds {type(value).__name__}, not text. Mend the record{other}."
    )


def encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer accepts."""
    with suppress(UnicodeEncodeError):
        text.encode()
        return text
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def sample_documents() -> list[str]:
    """The paragraphs of Python's language reference, which every installation carries."""
    from pydoc_data.topics import topics

    paragraphs = re.split(parsers.BLANK_LINE, "\n\n".join(topics.values()))
    unwrapped = (" ".join(paragraph.split()) for paragraph in paragraphs)
    prose = (text for text in unwrapped if sum(map(str.isalpha, text)) > len(text) / 2)
    # Topics quote each other, and a repeat could land on both sides of the held-out split.
    return list(dict.fromkeys(prose))
