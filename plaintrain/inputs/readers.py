"""Users' files in, documents out: the texts in their records, whatever the format."""

import json
import lzma
import re
import zlib
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from itertools import chain, pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

from plaintrain.inputs import parsers
from plaintrain.settings import Config, UserError
from plaintrain.system.console import say, singular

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
    latest: list[str] = field(default_factory=list)  # the place of the record that was read last

    @property
    def needed(self) -> list[str]:
        return [name for name, flag in self.fields.items() if flag is not None]

    @property
    def headers(self) -> list[list[str]]:
        return [self.needed]


def file_format(path: Path) -> str:
    """The ending that says how to read `path`, such as ".jsonl" for "Train.JSONL.gz"."""
    name = Path(path.name.lower())
    suffix = Path(name.stem).suffix or ".txt" if name.suffix in parsers.PACKED else name.suffix
    return _ALSO_CALLED.get(suffix, suffix)


def some(names: Sequence[object], mark: str = ", ") -> str:
    """The first few, for a message."""
    return mark.join(map(str, names[:5])) + f" and {len(names) - 5:,} more" * (len(names) > 5)


def say_remarks(remarks: Counter[str]) -> None:
    """Each once."""
    for remark, count in remarks.items():
        say(singular(remark.replace("{}", f"{count:,}", 1)))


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
    """Those of the first record, if it has one, and each that is a list again with [] after it.

    A fault gives no fields, and its message later.
    """
    with path.open("rb") as raw:
        try:
            if is_plain(path, raw, headers):
                return [] if parsers.opening_text(path, raw).strip() else None
            for _, record in objects(path, raw, ["text", *chain(*headers)], headers):
                return [*record, *(f"{k}[]" for k, v in record.items() if isinstance(v, list))]
            return None
        except Exception:
            return []


def whole_records(path: Path, headers: Sequence[Collection[str]]) -> parsers.Records:
    """With all their fields. Each line of plain text is a record with the first of `headers`."""
    with opened(path) as raw:
        if not is_plain(path, raw, headers):
            yield from objects(path, raw, first_fields(path, headers) or [], headers)
            return
        for number, line in enumerate(parsers.lines(path, raw), 1):
            if line.strip():
                yield f"{path}, line {number}", dict.fromkeys(headers[0], line.rstrip("\n"))


def is_plain(path: Path, raw: IO[bytes], headers: Sequence[Collection[str]]) -> bool:
    """Whether it is plain text. Spreadsheets save tables as .txt too, with tabs."""
    if file_format(path) != ".txt":
        return False
    lines = (line for line in parsers.opening_text(path, raw).split("\n", 9)[:9] if "\t" in line)
    return not parsers.find_header(lines, headers, "\t")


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
            records = parsers.from_json(path, parsers.within(raw, part) if part else raw)
        case ".csv" | ".tsv" | ".txt" if not is_plain(path, raw, headers):
            records = parsers.from_csv(path, raw, tabs=kind != ".csv", headers=headers)
        case ".parquet":
            records = parsers.from_parquet(path, raw, wanted, part)
        case ".arrow":
            records = parsers.from_arrow(path, raw, wanted)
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
    reading: Reading, path: Path, raw: IO[bytes], part: range | None = None
) -> Iterator[tuple[str, list[str]]]:
    """The place and the texts of every record in which no needed field is empty."""
    if len(reading.fields) == 1 and is_plain(path, raw, reading.headers):
        yield from ((str(path), [text]) for text in _plain(reading, path, raw, part))
        return
    needed = reading.needed
    for place, record in objects(path, raw, reading.fields, reading.headers, part):
        found = [text_of(place, record, name, reading) for name in reading.fields]
        limit = LONGEST_EXAMPLE if len(needed) > 1 else None
        parsers.check_size(place, max(map(len, found)), limit)
        if all(text and not text.isspace() for text in found[: len(needed)]):
            yield place, found
        else:
            names = " or ".join(map(repr, needed))
            reading.remarks[f"skipped {{}} records whose {names} is empty"] += 1


def txt_document(reading: Reading, path: Path, raw: IO[bytes]) -> str:
    """What a document is in this file of plain text."""
    if reading.txt_document != "auto":
        return reading.txt_document
    document = parsers.document_in(opening := parsers.opening_text(path, raw), reading.eos)
    lines = opening.count("\n")
    if document == "paragraph" and lines > 15 * len(re.split(parsers.BLANK_LINE, opening.strip())):
        reading.remarks[
            "Warning: in {} text files, few blank lines part the documents. If each "
            "line is one, give --txt-document line."
        ] += 1
    return document


def _plain(reading: Reading, path: Path, raw: IO[bytes], part: range | None) -> Iterator[str]:
    document = txt_document(reading, path, raw)
    return parsers.from_txt(path, parsers.within(raw, part) if part else raw, document, reading.eos)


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


def text_of(place: str, record: dict[str, Any], name: str, reading: Reading) -> str:
    """A field as text. A number is as it was written, and null and NaN are empty."""
    value, flag = value_of(place, record, name, _MISSING), reading.fields.get(name)
    if isinstance(value, str):
        return encodable(value)
    if value is _MISSING and flag is not None:
        pairs = ", or a pair with --source-field and --target-field" * (len(reading.fields) == 1)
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


# --- Large files in parts that can be read apart, and give the same records as the whole ---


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


def _bounds(reading: Reading, file: Any, raw: Any) -> tuple[list[int], str | None]:
    """Where its parts start and end, if it has any, and what a document is in plain text."""
    size, kind = file.stat().st_size, file_format(file)
    step = min(max(size // 256, PART_BYTES), 16 * PART_BYTES)
    is_wide = parsers.head(raw, 2) in (b"\xff\xfe", b"\xfe\xff", b"\0\0")  # UTF-16 or UTF-32
    if is_wide or parsers.unpacked(raw) is not raw:
        return [], None
    if kind == ".parquet":
        import pyarrow.parquet

        groups = pyarrow.parquet.read_metadata(raw).num_row_groups
        return [*range(0, groups, max(groups * step // size, 1)), groups], None
    if kind in (".json", ".jsonl") and not parsers.opening_text(file, raw).lstrip().startswith("["):
        document, pattern = None, _BOUNDS["json"]
    elif is_plain(file, raw, reading.headers):
        document = txt_document(reading, file, raw)
        eos_line = rb"\n" + re.escape(reading.eos.encode() or b"\0") + rb"\r?\n(?=[^\xef])"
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


def spans_of(reading: Reading, file: Any) -> list[Span]:
    """Its parts. Without fields to read, it stays whole."""
    if file.stat().st_size < 1.5 * PART_BYTES or not reading.fields:
        return [Span(file)]
    with opened(file) as raw:
        bounds, document = _bounds(reading, file, raw)
    parts = [range(*pair) for pair in pairwise(bounds)]
    return [Span(file, part, document, len(part) / bounds[-1]) for part in parts] or [Span(file)]


def read_spans(read: Callable, reading: Reading, spans: Sequence[Span]) -> Iterator[Any]:
    """All that `read(reading, file, raw, part)` gives for `spans`, each with its place first."""
    for file, part, document, _ in spans:
        with opened(file) as raw:
            own = replace(reading, txt_document=document or reading.txt_document)
            for record in read(own, file, raw, part):
                reading.latest[:] = record[:1]
                yield record


@contextmanager
def naming_lines(read: Callable, cfg: Config, reading: Reading, span: Span) -> Iterator[None]:
    """Only from a file's start is a fault's line known. So then `read` goes again from there."""
    try:
        yield
    except UserError:
        if span.part and span.part.start:
            deque(read(cfg, reading, [span._replace(part=range(span.part.stop))]), maxlen=0)
        raise


def without_nulls(value: Any, levels: int = 99) -> Any:
    """In its objects, down to so many `levels`."""
    if isinstance(value, list):
        return [without_nulls(item, levels) for item in value]
    if not (levels and isinstance(value, dict)):
        return value
    return {k: without_nulls(item, levels - 1) for k, item in value.items() if item is not None}


def without_added_nulls(path: Path, record: dict[str, Any]) -> dict[str, Any]:
    """In Parquet and Arrow, each object has the keys of all others too."""
    is_columnar = file_format(path) in (".parquet", ".arrow")
    return {k: without_nulls(v) for k, v in record.items()} if is_columnar else record
