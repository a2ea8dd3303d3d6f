"""Users' files in, documents out. Everything streams, so no file has to fit in memory."""

import codecs
import glob
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from tqdm import tqdm

import hub
from config import UserError

_WIKIPEDIA = "hf://datasets/wikimedia/wikipedia/20231101.en"
_FORMATS = (".txt", ".jsonl", ".parquet")
# A tokenizer needs hundreds of bytes for each character that it holds, so a document past this
# many characters is cut into several.
_LONGEST_DOCUMENT = 1_000_000
_BLANK_LINE = r"\n[^\S\n]*\n"
_SEPARATORS = {"paragraph": _BLANK_LINE, "line": r"\n", "file": r"(?!)"}

# For each field to read, the flag that names it: "" if none does, None if it may be missing.
_Fields = dict[str, str | None]
_Record = tuple[str, Sequence[str | None]]  # its place, and each field's text

# --- Finding files ---


def find_files(names: Sequence[str], *, endings: Sequence[str] = _FORMATS) -> list[Path]:
    """The files that paths, folders, globs and hub paths stand for: each once, in a fixed order."""
    files: dict[Path, Path] = {}
    for name in names:
        found = _expand(name, endings)
        if not found:
            formats = ", ".join((*endings, ".bin") if endings == _FORMATS else endings)
            raise UserError(f"no {formats} file was found at {name}; check the path.")
        for file in found:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _expand(name: str, endings: Sequence[str]) -> list[Path]:
    if name == "wikipedia" and not Path(name).exists():
        name = _WIKIPEDIA
    if not name.startswith("hf://"):
        return _matches(Path(), str(Path(name).expanduser()), endings) if name else []
    match = re.fullmatch(r"hf://datasets/([^/]+/[^/]+)/?(.*?)/?", name)
    if not match:
        raise UserError(f"{name} is not of the form hf://datasets/OWNER/NAME[@REVISION][/PATH].")
    repo, path = match.groups()
    # The hub's * crosses folders, and its **/ would demand at least one.
    wanted = path.replace("**/", "*") or "*"
    return _matches(hub.download(repo, [wanted, f"{wanted}/*"], dataset=True), path, endings)


def _matches(root: Path, pattern: str, endings: Sequence[str]) -> list[Path]:
    """A named file is read whatever it is called; a folder gives only its data files."""
    if (root / pattern).is_file():
        return [root / pattern]
    names = [pattern]
    if not (root / pattern).exists():
        names = glob.glob(pattern, root_dir=root, recursive=True)
    files = []
    for path in (root / name for name in names):
        if path.is_dir():  # glob leaves out hidden files and folders.
            inside = (path / name for name in glob.glob("**", root_dir=path, recursive=True))
            files += [file for file in inside if file_format(file) != ".json" and not file.is_dir()]
        else:
            files.append(path)
    # Many other things are called .bin, so those count only where there is no text.
    text = [file for file in files if file_format(file) in (*endings, ".json")]
    return sorted(text or (file for file in files if file_format(file) == ".bin"))


def file_format(path: Path) -> str:
    """The ending that says how to read `path`, such as ".jsonl" for "Train.JSONL.gz"."""
    name = path.name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    return suffix or (".txt" if name.endswith(".gz") else "")


# --- Reading them ---


def read_documents(
    files: Sequence[Path],
    *,
    field: str = "text",
    txt_document: str = "auto",
    label: str = "reading",
) -> Iterator[str]:
    """Every document of `files` that has any text, with a progress bar."""
    fields = {field: "--text-field"}
    for _, _, (text,) in read_records(files, fields, txt_document=txt_document, label=label):
        yield from _cut(text)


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
    empty, wanted = 0, {**fields, **dict.fromkeys(optional)}
    read = partial(_read_file, fields=wanted, txt_document=txt_document)
    for file, (place, texts) in _read_files(files, read, label):
        if all(text and not text.isspace() for text in texts[: len(fields)]):
            yield file, place, [text or "" for text in texts]
        else:
            empty += 1
    if empty:
        names = " or ".join(map(repr, fields))
        tqdm.write(f"{label}: skipped {empty:,} records whose {names} is empty")


def read_objects(files: Sequence[Path], *, label: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The place of every record of JSON `files`, and the record as it is."""

    def read(path: Path, raw: IO[bytes]) -> Iterator[tuple[str, dict[str, Any]]]:
        return _json_objects(path, _decoded(raw), "text")

    return (record for _, record in _read_files(files, read, label))


def encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer accepts."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def first_fields(path: Path) -> list[str]:
    """The fields of the first record. A fault gives none here, and its message when it is read."""
    with path.open("rb") as raw, suppress(Exception):
        if file_format(path) == ".parquet":
            import pyarrow.parquet

            return pyarrow.parquet.read_schema(_unzipped(raw)).names
        if file_format(path) in (".jsonl", ".json"):
            return list(next(_json_records(path, _decoded(raw)))[1].keys())
    return []


def read_text(path: Path) -> str:
    """A small text file, without the space around its text."""
    with _opened(path) as raw:
        return " ".join(str(text) for _, (text,) in _read_file(path, raw, {"": None}, "file"))


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as raw:
        try:
            yield raw
        except (OSError, EOFError, UnicodeError, zlib.error) as error:
            raise UserError(f"{path} is damaged ({error}); replace it or leave it out.") from error


def _read_files(files: Sequence[Path], read: Callable, label: str) -> Iterator[tuple[Path, Any]]:
    size = sum(file.stat().st_size for file in files)
    with tqdm(desc=label, total=size, unit="B", unit_scale=True, leave=False) as bar:
        for file in files:
            start = bar.n
            with _opened(file) as raw:
                for record in read(file, raw):
                    yield file, record
                    if not raw.closed:
                        bar.update(start + raw.tell() - bar.n)


def _read_file(path: Path, raw: IO[bytes], fields: _Fields, txt_document: str) -> Iterator[_Record]:
    match file_format(path):
        case ".parquet":
            yield from _read_parquet(path, _unzipped(raw), fields)
        case ".jsonl" | ".json":
            yield from _read_json(path, _decoded(raw), fields)
        case ".txt" if len(fields) > 1:
            raise UserError(
                f"{path} is plain text, and the files before it hold pairs; leave it out."
            )
        case ".txt":
            for text in _read_txt(path, _decoded(raw), txt_document):
                yield str(path), [text]
        case _:
            raise UserError(
                f"{path}: the name does not say what it holds. Give it one of the endings "
                f"{', '.join(_FORMATS)}, with .gz after it if it is gzipped, or .bin for ids."
            )


def _starts_with(stream: IO[bytes], *prefixes: bytes) -> bool:
    head = stream.read(4)
    stream.seek(0)
    return head.startswith(prefixes)


def _unzipped(raw: IO[bytes]) -> Any:
    return gzip.GzipFile(fileobj=raw) if _starts_with(raw, b"\x1f\x8b") else raw


def _decoded(raw: IO[bytes]) -> IO[str]:
    """UTF-8, or what a byte-order mark says. Bad bytes get through, for `_check_text` to place."""
    stream = _unzipped(raw)
    if _starts_with(stream, codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return io.TextIOWrapper(stream, "utf-32")
    if _starts_with(stream, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return io.TextIOWrapper(stream, "utf-16")
    return io.TextIOWrapper(stream, "utf-8-sig", errors="surrogateescape")


def _check_text(path: Path, first_line: int, text: str) -> None:
    # A NUL is valid UTF-8, but it is what UTF-16 without a byte-order mark looks like.
    if bad := re.search("[\0\udc80-\udcff]", text):
        line = first_line + text.count("\n", 0, bad.start())
        byte = ord(bad[0]) % 256
        raise UserError(
            f"{path}, line {line}: this is not UTF-8 text (byte 0x{byte:02X}). "
            "Save the file as UTF-8, without NUL bytes."
        )


def _cut(text: str) -> list[str]:
    """`text` in parts of a bounded length, cut before a space where there is one."""
    parts, start = [], 0
    while len(text) - start > _LONGEST_DOCUMENT:
        limit = start + _LONGEST_DOCUMENT
        space = text.rfind(" ", start + _LONGEST_DOCUMENT // 2, limit)
        end = space if space > 0 else limit
        parts.append(text[start:end])
        start = end
    return [*parts, text[start:]]


def _read_txt(path: Path, file: IO[str], document: str) -> Iterator[str]:
    rest, line = "", 1
    while block := file.read(_LONGEST_DOCUMENT):
        _check_text(path, line, block)
        line += block.count("\n")
        if document == "auto":
            document = "paragraph" if re.search(_BLANK_LINE, block.strip()) else "line"
        *finished, rest = re.split(_SEPARATORS[document], rest + block)
        *parts, rest = _cut(rest)
        yield from filter(None, map(str.strip, finished + parts))
    yield from filter(None, [rest.strip()])


def _read_json(path: Path, file: IO[str], fields: _Fields) -> Iterator[_Record]:
    for place, record in _json_objects(path, file, next(iter(fields))):
        _check_fields(place, fields, list(record))
        yield place, [text and encodable(text) for text in _strings(place, fields, record)]


def _json_objects(path: Path, file: IO[str], field: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for place, record in _json_records(path, file):
        if not isinstance(record, dict):
            example = json.dumps({field: "..."})
            raise UserError(f"{place}: a record must be an object, such as {example}.")
        yield place, record


def _json_records(path: Path, file: IO[str]) -> Iterator[tuple[str, Any]]:
    """Each record with its place: one a line, or the items of a file that is one array."""
    lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
    for index, (number, line) in enumerate(lines):
        is_array = index == 0 and line.lstrip().startswith("[")
        text = line + file.read() if is_array else line.rstrip()
        _check_text(path, number, text)
        try:
            value = json.loads(text)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{path}, line {number + error.lineno - 1}: not valid JSON ({error.msg}, column "
                f"{error.colno}). Each line must be one object."
            ) from error
        if is_array:
            yield from ((f"{path}, record {i}", record) for i, record in enumerate(value, 1))
        else:
            yield f"{path}, line {number}", value


def _read_parquet(path: Path, file: IO[bytes], fields: _Fields) -> Iterator[_Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        _check_fields(str(path), fields, present := table.schema_arrow.names)
        batches = table.iter_batches(256, columns=[field for field in fields if field in present])
        records = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        for row, record in enumerate(records, 1):
            yield (place := f"{path}, row {row}"), _strings(place, fields, record)
    except pyarrow.ArrowException as error:
        raise OSError(error) from error


def _check_fields(place: str, fields: _Fields, present: list[str]) -> None:
    for field, flag in fields.items():
        if flag is not None and field not in present:
            pairs = ", or a pair with --source-field and --target-field" if len(fields) == 1 else ""
            mend = f"Choose one with {flag}{pairs}" if flag else "Every record needs it"
            raise UserError(f"{place}: there is no field {field!r}, only {present}. {mend}.")


def _strings(place: str, fields: _Fields, record: dict[str, Any]) -> list[str | None]:
    for field, flag in fields.items():
        if not isinstance(value := record.get(field), str | None):
            other = f", or choose another field with {flag}" if flag else ""
            raise UserError(
                f"{place}: {field!r} holds {type(value).__name__}, not text. "
                f"Mend the record{other}."
            )
    return [record.get(field) for field in fields]


def sample_documents() -> list[str]:
    """The paragraphs of Python's language reference, which every installation carries."""
    from pydoc_data.topics import topics

    paragraphs = re.split(_BLANK_LINE, "\n\n".join(topics.values()))
    unwrapped = (" ".join(paragraph.split()) for paragraph in paragraphs)
    prose = (text for text in unwrapped if sum(map(str.isalpha, text)) > len(text) / 2)
    # Topics quote each other, and a repeat could land on both sides of the held-out split.
    return list(dict.fromkeys(prose))
