"""Flat files of numbers, read in place as one array and checked a block at a time."""

import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from config import UserError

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


@lru_cache(maxsize=256)  # Each map holds a file open, and a data set may have thousands.
def _map(path: Path, offset: int, _owner: object) -> np.ndarray:
    return np.asarray(np.memmap(path, np.uint8, "r", offset))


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
            sums = _map(file.sums, 0, self).view("<u4")
            places = np.arange(index.start, index.stop, each) if isinstance(index, slice) else index
            for block in set((places // each).tolist()):
                if zlib.crc32(content[block * BLOCK : (block + 1) * BLOCK].data) != sums[block]:
                    raise damaged(file.path.parent, f"{file.path.name} fails its checksum")
        return np.add(
            content.view(file.dtype)[index], file.shift, dtype=self._dtype, casting="unsafe"
        )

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
