"""The token cache: write documents into shards, and read shards as memory-mapped arrays.

docs/formats.md gives the layout.
"""

import json
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow
from xxhash import xxh3_64_intdigest

from data import Corpus
from plaintrain.settings import UserError
from plaintrain.system import storage

FORMAT = 2
# Each document has an entry of this type. The split goes by `key`, which equals `group` unless that
# group is too large. `content` is a hash of the whole document, `size` counts its characters, and
# `prompt` counts the tokens before its first target.
INDEX = np.dtype(
    [("key", "<u8"), ("group", "<u8"), ("content", "<u8"), ("size", "<u4"), ("prompt", "<u4")]
)

_CHECKED_BYTES = 2**14  # Each block of this size has a checksum.
# Batches read from all shards at random, so all must stay mapped. A batch needs two maps of each
# shard, and Linux allows a process 65,530.
_MOST_MAPS = 2**15


class Documents(NamedTuple):
    """Some documents, one after another."""

    tokens: np.ndarray
    flags: np.ndarray
    lengths: np.ndarray
    entries: np.ndarray


def hashes(ids: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Hash each of these stretches of `ids`, whatever their type."""
    words = ids.astype("<u4", copy=False).data
    bounds = zip(starts.tolist(), ends.tolist(), strict=True)
    return np.array([xxh3_64_intdigest(words[start:end]) for start, end in bounds], "<u8")


def write(
    folder: Path, batches: Iterable[Documents], vocab_size: int, remarks: Counter[str]
) -> None:
    """Fill the empty `folder` with a shard. `remarks` are repeated whenever a run opens it."""
    dtype = "<u2" if vocab_size <= 2**16 else "<u4"
    header: dict[str, Any] = {
        "format": FORMAT,
        "dtype": dtype,
        "tokens": 0,
        "documents": 0,
        "largest": 0,
    }
    paths = [folder / f"{name}.bin" for name in ("tokens", "marks", "ends", "index")]
    with storage.naming(folder), ExitStack() as stack:
        files = [stack.enter_context(path.open("wb")) for path in paths]
        for tokens, flags, lengths, index in batches:
            ends = header["tokens"] + lengths.cumsum(dtype="<i8")
            for file, array in zip(files, (tokens.astype(dtype), flags, ends, index), strict=True):
                file.write(array.tobytes())
            header["tokens"] += len(tokens)
            header["documents"] += len(lengths)
            header["largest"] = max(header["largest"], int(tokens.max(initial=0)))
        for file in files:
            storage.sync(file)
    for path in paths:
        content = path.read_bytes()
        starts = range(0, len(content), _CHECKED_BYTES)
        sums = [zlib.crc32(content[start : start + _CHECKED_BYTES]) for start in starts]
        storage.write(path.with_suffix(".crc"), np.array(sums, "<u4").tobytes())
    storage.write(folder / "store.json", json.dumps(header | {"remarks": remarks}))


# --- Reading ---


def _damaged(folder: Path, cause: object) -> UserError:
    return UserError(
        f"the shard {folder} does not open ({cause}); delete it to have it made again."
    )


class Flat(NamedTuple):
    """An array in a file."""

    path: Path
    dtype: Any
    length: int
    offset: int = 0  # bytes before the array
    shift: int = 0  # added to each number


@lru_cache(maxsize=_MOST_MAPS)
def mapped(file: Flat, _owner: object = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the array, its blocks' checksums, and a mask of the blocks not yet checked."""
    checksums = file.path.with_suffix(".crc")
    try:
        with pyarrow.memory_map(str(file.path)) as opened:  # np.memmap would keep the file open.
            array = np.frombuffer(opened.read_buffer(), file.dtype, file.length, file.offset)
        is_ours = file.path.with_name("store.json").exists() and checksums.exists()
        sums = np.fromfile(checksums, "<u4") if is_ours else np.zeros(0)
        return array, sums, np.full(-(-array.nbytes // _CHECKED_BYTES), is_ours)
    except (OSError, ValueError) as error:
        raise _damaged(file.path.parent, error) from error


class ShardedArray:
    """The arrays of many files, read as one by an array of positions."""

    def __init__(self, files: Sequence[Flat], dtype: Any) -> None:
        self.files = files
        self.starts = np.cumsum([0, *(file.length for file in files)])
        self._dtype = dtype

    def __len__(self) -> int:
        return int(self.starts[-1])

    def _read(self, number: int, positions: np.ndarray) -> np.ndarray:
        file = self.files[number]
        array, sums, is_unchecked = mapped(file, self)
        positions = positions - self.starts[number]
        block_length = _CHECKED_BYTES // array.itemsize
        blocks = positions // block_length
        for block in set(blocks[is_unchecked[blocks]].tolist()):
            content = array[block * block_length : (block + 1) * block_length].view(np.uint8)
            if zlib.crc32(content.data) not in sums[block : block + 1]:
                raise _damaged(file.path.parent, f"{file.path.name} fails its checksum")
            is_unchecked[block] = False
        values = array.take(positions).astype(self._dtype, copy=False)
        return values + file.shift if file.shift else values

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        numbers = self.starts.searchsorted(positions, "right") - 1
        if len(positions) and (numbers == numbers[0]).all():  # as for nearly every sequence
            return self._read(numbers[0], positions)
        order = numbers.argsort(kind="stable")
        groups = np.split(order, 1 + np.flatnonzero(np.diff(numbers[order])))
        parts = [self._read(numbers[group[0]], positions[group]) for group in groups if len(group)]
        return np.concatenate([np.zeros(0, self._dtype), *parts]).take(order.argsort(kind="stable"))


class Shards(NamedTuple):
    """Several shards, opened as one."""

    corpus: Corpus
    ends: ShardedArray  # for each document, the position after it
    entries: ShardedArray  # for each document, its entry in the INDEX
    remarks: Counter[str]
    largest_id: int


def open_shards(folders: Sequence[Path]) -> Shards:
    """Open the shards in `folders`, in that order."""
    tokens = []
    flags = []
    ends = []
    entries = []
    remarks = Counter[str]()
    length = 0
    largest = 0
    for folder in folders:
        try:
            header = json.loads((folder / "store.json").read_text())
            if header["format"] > FORMAT:
                raise ValueError(f"it has format {header['format']}")
            tokens.append(Flat(folder / "tokens.bin", header["dtype"], header["tokens"]))
            flags.append(Flat(folder / "marks.bin", "u1", header["tokens"]))
            ends.append(Flat(folder / "ends.bin", "<i8", header["documents"], shift=length))
            entries.append(Flat(folder / "index.bin", INDEX, header["documents"]))
            for file in tokens[-1], flags[-1], ends[-1]:
                if file.path.stat().st_size != file.length * np.dtype(file.dtype).itemsize:
                    raise ValueError(f"{file.path.name} has the wrong size")
            remarks.update(header.get("remarks", {}))
            largest = max(largest, header.get("largest", 0))
            length += header["tokens"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise _damaged(folder, error) from error
    all_ends = ShardedArray(ends, np.int64)
    arrays = ShardedArray(tokens, np.int32), ShardedArray(flags, np.uint8)
    corpus = Corpus(*arrays, np.array([[0, length]]), len(all_ends))
    return Shards(corpus, all_ends, ShardedArray(entries, INDEX), remarks, largest)
