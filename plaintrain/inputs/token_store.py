"""The token store: documents in, memory-mapped tokens out. docs/formats.md gives the layout."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
from xxhash import xxh3_64_intdigest

from data import CODE, Corpus
from plaintrain.inputs import joined
from plaintrain.inputs.encoder import Documents, Encoder
from plaintrain.inputs.held_out import Pool
from plaintrain.inputs.tokenizer import Tokenizer
from plaintrain.system import storage

FORMAT = 1

_ARRAYS = "tokens", "marks", "ends"
_MOST_CHECKED_AT_ONCE = 2**26  # tokens; a larger corpus is checked as it is read

# --- Keys ---


def hashes(ids: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """64 bits for each of these stretches, whatever the type of the `ids`."""
    words, bounds = ids.astype("<u4", copy=False).data, map(slice, starts.tolist(), ends.tolist())
    return np.fromiter(map(xxh3_64_intdigest, map(words.__getitem__, bounds)), "<u8")


def _keys(documents: Documents) -> np.ndarray:
    """Of their text. A clip is known by its codes alone, whichever way its record runs."""
    tokens, marks, lengths = documents
    ends = lengths.cumsum()
    keys = hashes(tokens, ends - lengths + 1, ends - 1)
    if len(codes := np.flatnonzero(marks & CODE)):
        first, last = codes.searchsorted([ends - lengths, ends])
        keys = np.where(first < last, ~hashes(tokens[codes], first, last), keys)
    return keys


def _stored(files: Sequence[joined.Flat]) -> Iterator[Documents]:
    tokens, marks, ends = (np.memmap(file.path, file.dtype, "r") for file in files)
    first = start = 0
    while first < len(ends):
        own = ends[first : (first := max(int(ends.searchsorted(start + 2**22)), first + 1))]
        yield Documents(
            tokens[start : own[-1]], marks[start : own[-1]], np.diff(own, prepend=start)
        )
        start = own[-1]


def _key_file(files: Sequence[joined.Flat]) -> joined.Flat:
    """A store that was written without keys gets them now."""
    count, folder = files[-1].length, files[-1].path.parent
    path, sums = folder / "keys.bin", folder / "keys.crc"
    if count and not sums.exists():
        with filelock.FileLock(folder / "keys.lock"):
            with storage.writing(path) as file:
                file.writelines(_keys(documents).data for documents in _stored(files))
            storage.write(sums, joined.sums_of(path))
    if count and not (path.exists() and path.stat().st_size == 8 * count):
        raise joined.damaged(folder, "keys.bin has the wrong size")
    return joined.Flat(path, "<u8", count, 0, sums)


# --- Writing ---


def write(folder: Path, batches: Iterable[Documents], ids: int, remarks: Counter[str]) -> None:
    """Fill the empty `folder` with tokens that are below `ids`, and the `remarks` on them."""
    dtype = "<u2" if ids <= 2**16 else "<u4"
    length = count = largest = 0
    names = *_ARRAYS, "keys"
    with storage._naming(folder), ExitStack() as stack:
        files = [stack.enter_context(open(folder / f"{name}.bin", "wb")) for name in names]
        for documents in batches:
            tokens, marks, lengths = documents
            arrays = tokens.astype(dtype), marks.astype("u1"), length + lengths.cumsum(dtype="<i8")
            for file, array in zip(files, [*arrays, _keys(documents)], strict=True):
                file.write(array.data)
            length, count = length + len(tokens), count + len(lengths)
            largest = max(largest, int(tokens.max(initial=0)))
        for file in files:
            storage.sync(file)
    for name in names:
        storage.write(folder / f"{name}.crc", joined.sums_of(folder / f"{name}.bin"))
    header = {"format": FORMAT, "dtype": dtype, "tokens": length, "documents": count}
    header |= {"largest": largest, "remarks": remarks}
    storage.write(folder / "store.json", json.dumps(header))


def write_store(
    folder: Path, documents: Iterable[str], tokenizer: Tokenizer, *, keep_empty: bool = False
) -> None:
    """Tokenise `documents` into the empty `folder`, in constant memory."""
    batches = Encoder(tokenizer).documents(documents, Counter(), marked=True, keep_empty=keep_empty)
    write(folder, batches, tokenizer.vocab_size, Counter())


# --- Reading ---


class Store(NamedTuple):
    """One or more stores in a row. An array of places can index each of the first three."""

    tokens: Any
    marks: Any
    ends: Any  # for each document, the place after its EOS
    remarks: Counter[str]
    largest: int | None  # id, if that is known
    files: list[list[joined.Flat]]

    def keys(self) -> joined.Joined:
        """For each document, a hash of its content."""
        return joined.Joined(list(map(_key_file, self.files)), np.uint64)


def _files(folder: Path, before: int) -> tuple[list[joined.Flat], dict[str, Any]]:
    header = json.loads((folder / "store.json").read_text())
    if header["format"] != FORMAT:
        raise ValueError(f"it has format {header['format']}, not {FORMAT}")
    dtypes, tokens = (header["dtype"], "u1", "<i8"), header["tokens"]
    files = []
    for name, dtype, length in zip(
        _ARRAYS, dtypes, (tokens, tokens, header["documents"]), strict=True
    ):
        path, size = folder / f"{name}.bin", length * np.dtype(dtype).itemsize
        sums = path.with_suffix(".crc") if "largest" in header else None
        if path.stat().st_size != size or (
            sums and sums.stat().st_size != -(-size // joined.BLOCK) * 4
        ):
            raise ValueError(f"{path.name} or its checksums have the wrong size")
        files.append(joined.Flat(path, dtype, length, 0, sums, before * (name == "ends")))
    return files, header


def _array(files: Sequence[joined.Flat], dtype: type, at_once: bool) -> Any:
    if not at_once:
        return joined.Joined(files, dtype)
    for file in files:
        if file.sums and file.sums.read_bytes() != joined.sums_of(file.path):
            raise joined.damaged(file.path.parent, f"{file.path.name} fails its checksum")
    return joined.Joined([file._replace(sums=None) for file in files], dtype)


def join(folders: Sequence[Path]) -> Store:
    """The stores in `folders`, as one."""
    files, headers, length, remarks = [], [], 0, Counter[str]()
    for folder in folders:
        try:
            own, header = _files(folder, length)
            remarks.update(header.get("remarks", {}))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise joined.damaged(folder, error) from error
        files.append(own)
        headers.append(header)
        length += header["tokens"]
    at_once, dtypes = length <= _MOST_CHECKED_AT_ONCE, (np.int32, np.uint8, np.int64)
    tokens, marks, ends = map(_array, zip(*files, strict=True), dtypes, [at_once] * 3)
    largest = [header.get("largest") for header in headers]
    most = None if None in largest else max(map(int, filter(None, largest)), default=0)
    return Store(tokens, marks, ends, remarks, most, files)


def whole(store: Store) -> Corpus:
    """All its documents."""
    return Corpus(store.tokens, store.marks, np.array([[0, len(store.tokens)]]), len(store.ends))


def open_store(folder: Path) -> Corpus:
    """All documents of a store."""
    return whole(join([folder]))


def pool(store: Store) -> Pool:
    """The same, to choose from."""
    return Pool(whole(store), store.keys(), store.ends)
