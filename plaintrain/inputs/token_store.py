"""The token store: documents in, memory-mapped tokens out. docs/formats.md gives the layout."""

import json
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
import pyarrow
from xxhash import xxh3_64_intdigest

from data import CODE, Corpus
from plaintrain.inputs.encoder import Documents
from plaintrain.settings import UserError
from plaintrain.system import storage

# --- Flat files of numbers, read in place as one array and checked a block at a time ---


BLOCK = 2**14  # bytes that have one checksum
_AT_ONCE = 2**16  # numbers, which make whole blocks


class Flat(NamedTuple):
    """Where numbers lie in a file."""

    path: Path
    dtype: str
    length: int
    offset: int = 0
    sums: Path | None = None  # a file with the CRC-32 of each block
    shift: int = 0  # added to each number


# Batches read from all shards at random, so all must stay mapped. A shard has two maps, and Linux
# allows a process 65,530.
_MOST_MAPS = 2**15


@lru_cache(maxsize=_MOST_MAPS)
def _map(path: Path, offset: int, _owner: object) -> np.ndarray:
    """Map a file's bytes into memory. Unlike np.memmap, this does not keep the file open."""
    with pyarrow.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8, offset=offset)


@lru_cache(maxsize=_MOST_MAPS)
def _checksums(path: Path, _owner: object) -> np.ndarray:
    return np.fromfile(path, "<u4")


def is_among(numbers: np.ndarray, file: Flat) -> np.ndarray:
    """Which are in a `file` of rising numbers."""
    own = _map(file.path, file.offset, None).view(file.dtype)
    return own[own.searchsorted(numbers).clip(max=len(own) - 1)] == numbers


def sums_of(path: Path) -> bytes:
    """The content of a file of checksums."""
    with path.open("rb") as file:
        return np.array(list(map(zlib.crc32, iter(lambda: file.read(BLOCK), b""))), "<u4").tobytes()


def damaged(folder: Path, cause: object) -> UserError:
    """The error for a token store."""
    return UserError(
        f"the token store {folder} does not open ({cause}); delete it to have it made again."
    )


class Joined:
    """The numbers of `files`, for an array of places to index."""

    def __init__(self, files: Sequence[Flat], dtype: type) -> None:
        self.files, self._dtype = files, dtype
        self.starts = np.cumsum([0, *(file.length for file in files)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def blocks(self) -> Iterator[np.ndarray]:
        """All of them in order, a few at a time."""
        for file in self.files:
            for start in range(0, file.length, _AT_ONCE):
                yield self._read(file, slice(start, min(start + _AT_ONCE, file.length)))

    def _read(self, file: Flat, index: np.ndarray | slice) -> np.ndarray:
        content, each = _map(file.path, file.offset, self), BLOCK // np.dtype(file.dtype).itemsize
        if file.sums:
            sums = _checksums(file.sums, self)
            places = np.arange(index.start, index.stop, each) if isinstance(index, slice) else index
            for block in set((places // each).tolist()):
                if zlib.crc32(content[block * BLOCK : (block + 1) * BLOCK].data) != sums[block]:
                    raise damaged(file.path.parent, f"{file.path.name} fails its checksum")
        numbers = content.view(file.dtype)[index]
        return np.add(numbers, file.shift, dtype=self._dtype, casting="unsafe")

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        numbers = self.starts.searchsorted(index, "right") - 1
        if len(index) and (numbers == numbers[0]).all():  # as nearly every row is
            return self._read(self.files[numbers[0]], index - self.starts[numbers[0]])
        values: np.ndarray = np.empty(len(index), self._dtype)
        order = numbers.argsort(kind="stable")
        for inside in np.split(order, 1 + np.flatnonzero(np.diff(numbers[order]))):
            if len(inside):
                number = numbers[inside[0]]
                values[inside] = self._read(self.files[number], index[inside] - self.starts[number])
        return values


FORMAT = 1

_ARRAYS = "tokens", "marks", "ends"
MOST_CHECKED_AT_ONCE = 2**26  # tokens; a larger corpus is checked as it is read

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


def _stored(files: Sequence[Flat]) -> Iterator[Documents]:
    tokens, marks, ends = (np.memmap(file.path, file.dtype, "r") for file in files)
    first = start = 0
    while first < len(ends):
        own = ends[first : (first := max(int(ends.searchsorted(start + 2**22)), first + 1))]
        inside = slice(start, own[-1])
        yield Documents(tokens[inside], marks[inside], np.diff(own, prepend=start))
        start = own[-1]


def _key_file(files: Sequence[Flat]) -> Flat:
    """A store that was written without keys gets them now."""
    count, folder = files[-1].length, files[-1].path.parent
    path, sums = folder / "keys.bin", folder / "keys.crc"
    if count and not sums.exists():
        with filelock.FileLock(folder / "keys.lock"):
            with storage.writing(path) as file:
                file.writelines(_keys(documents).data for documents in _stored(files))
            storage.write(sums, sums_of(path))
    if count and not (path.exists() and path.stat().st_size == 8 * count):
        raise damaged(folder, "keys.bin has the wrong size")
    return Flat(path, "<u8", count, 0, sums)


# --- Writing ---


def write(folder: Path, batches: Iterable[Documents], ids: int, remarks: Counter[str]) -> None:
    """Fill the empty `folder` with tokens that are below `ids`, and the `remarks` on them."""
    dtype = "<u2" if ids <= 2**16 else "<u4"
    length = count = largest = 0
    names = *_ARRAYS, "keys"
    with storage.naming(folder), ExitStack() as stack:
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
        storage.write(folder / f"{name}.crc", sums_of(folder / f"{name}.bin"))
    header = {"format": FORMAT, "dtype": dtype, "tokens": length, "documents": count}
    header |= {"largest": largest, "remarks": remarks}
    storage.write(folder / "store.json", json.dumps(header))


# --- Reading ---


class Store(NamedTuple):
    """One or more stores in a row. An array of places can index each of the first three."""

    tokens: Any
    marks: Any
    ends: Any  # for each document, the place after its EOS
    remarks: Counter[str]
    largest: int | None  # id, if that is known
    files: list[list[Flat]]
    spans: Any = ()  # for each store, the parts of the user's files that it is of

    def keys(self) -> Joined:
        """For each document, a hash of its content."""
        return Joined(list(map(_key_file, self.files)), np.uint64)


def _files(folder: Path, before: int) -> tuple[list[Flat], dict[str, Any]]:
    header = json.loads((folder / "store.json").read_text())
    if header["format"] != FORMAT:
        raise ValueError(f"it has format {header['format']}, not {FORMAT}")
    dtypes, tokens = (header["dtype"], "u1", "<i8"), header["tokens"]
    files, lengths = [], (tokens, tokens, header["documents"])
    for name, dtype, length in zip(_ARRAYS, dtypes, lengths, strict=True):
        path, size = folder / f"{name}.bin", length * np.dtype(dtype).itemsize
        sums = path.with_suffix(".crc") if "largest" in header else None
        if path.stat().st_size != size or (sums and sums.stat().st_size != -(-size // BLOCK) * 4):
            raise ValueError(f"{path.name} or its checksums have the wrong size")
        files.append(Flat(path, dtype, length, 0, sums, before * (name == "ends")))
    return files, header


def _array(files: Sequence[Flat], dtype: type, at_once: bool) -> Any:
    if not at_once:
        return Joined(files, dtype)
    for file in files:
        if file.sums and file.sums.read_bytes() != sums_of(file.path):
            raise damaged(file.path.parent, f"{file.path.name} fails its checksum")
    return Joined([file._replace(sums=None) for file in files], dtype)


def join(folders: Sequence[Path]) -> Store:
    """The stores in `folders`, as one."""
    files, headers, length, remarks = [], [], 0, Counter[str]()
    for folder in folders:
        try:
            own, header = _files(folder, length)
            remarks.update(header.get("remarks", {}))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise damaged(folder, error) from error
        files.append(own)
        headers.append(header)
        length += header["tokens"]
    at_once, dtypes = length <= MOST_CHECKED_AT_ONCE, (np.int32, np.uint8, np.int64)
    tokens, marks, ends = map(_array, zip(*files, strict=True), dtypes, [at_once] * 3)
    largest = [header.get("largest") for header in headers]
    most = None if None in largest else max(map(int, filter(None, largest)), default=0)
    return Store(tokens, marks, ends, remarks, most, files)


def whole(store: Store) -> Corpus:
    """All its documents."""
    return Corpus(store.tokens, store.marks, np.array([[0, len(store.tokens)]]), len(store.ends))
