"""Token files that other trainers made, read in place: nanoGPT's, llm.c's and Megatron's."""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from data import DOCUMENT, SENTENCE, WORD, Corpus
from plaintrain.inputs import cache, text, token_store
from plaintrain.inputs.held_out import Pool
from plaintrain.inputs.parsers import PACKED
from plaintrain.inputs.pieces import Found
from plaintrain.inputs.token_store import Flat, Joined
from plaintrain.inputs.tokenizer import Tokenizer
from plaintrain.settings import Config, UserError

PAIRED = False
rows, describe, notes = text.rows, text.describe, text.notes

# llm.c opens a file with 256 int32: a magic number, a version, the number of tokens, then zeros.
_HEADER_BYTES = 1024
_SHARD_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
# Megatron's .idx opens with a name, a version, the code of the ids' type and two counts.
_INDEX = struct.Struct("<9sQBQQ")
_INDEX_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4"}
_BLOCK = 2**23


@dataclass(frozen=True)
class TokenFile:
    """Where the ids lie in a file."""

    path: Path
    dtype: str
    offset: int
    length: int
    index: Path | None = None  # Megatron's, which says where its documents are


def _indexed(path: Path, index: Path) -> TokenFile:
    with index.open("rb") as file:
        name, _, code, count, bounds = _INDEX.unpack(
            file.read(_INDEX.size).ljust(_INDEX.size, b"\0")
        )
    is_whole = count and index.stat().st_size >= _INDEX.size + 12 * count + 8 * bounds
    if name != b"MMIDIDX\0\0" or code not in _INDEX_TYPES or not is_whole:
        raise UserError(f"{index} is not a whole index of Megatron's; replace it or move it away.")
    length = int(np.memmap(index, "<i4", "r", _INDEX.size, count).sum(dtype=np.int64))
    if path.stat().st_size != length * np.dtype(_INDEX_TYPES[code]).itemsize:
        raise UserError(f"{path} does not have the {length:,} ids of {index}; copy both again.")
    return TokenFile(path, _INDEX_TYPES[code], 0, length, index)


def _indexed_ends(index: Path) -> np.ndarray:
    """Of its documents, each of which is some of its sequences."""
    *_, count, bounds = _INDEX.unpack(np.fromfile(index, "u1", _INDEX.size).data)
    ends = np.append(0, np.fromfile(index, "<i4", count, offset=_INDEX.size).cumsum(dtype=np.int64))
    firsts = np.fromfile(index, "<i8", bounds, offset=_INDEX.size + 12 * count)
    return np.union1d(ends[firsts.clip(0, count)], ends[[0, -1]])[1:]


def _bare_type(path: Path, size: int) -> str:
    """In wider ids, every second half is 0 or hardly more, which in text no second id is."""
    for half, whole in ("<u4", "<i8"), ("<u2", "<u4"):
        if size >= 32 and size % np.dtype(whole).itemsize == 0:
            count = min(size, 2**20) // np.dtype(half).itemsize
            low, high = np.fromfile(path, half, count).reshape(-1, 2).max(0).tolist()
            if high < (16 if half == "<u2" else 1) and low > 16 * high:
                return whole
    return "<u2"


def open_file(path: Path) -> TokenFile:
    """The layout of `path`: what its header or its .idx says, else ids from the start."""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(_HEADER_BYTES)
    if path.suffix.lower() in PACKED or head.startswith(b"PK\x03\x04"):
        raise UserError(
            f"{path} is an archive, not a file of token ids; unpack it or leave it out."
        )
    if size == 0:
        raise UserError(f"{path} is empty; leave it out.")
    if path.with_suffix(".idx").exists():
        return _indexed(path, path.with_suffix(".idx"))

    header = np.frombuffer(head.ljust(_HEADER_BYTES, b"\0"), "<i4")
    magic, version, length = header[:3].tolist()
    if dtype := _SHARD_TYPES.get((magic, version)):
        expected = _HEADER_BYTES + length * np.dtype(dtype).itemsize
        if size != expected or length <= 0:
            raise UserError(
                f"{path} has {size:,} bytes, but its header promises {length:,} tokens, which "
                f"make {expected:,}; copy it again."
            )
        return TokenFile(path, dtype, _HEADER_BYTES, length)
    if magic // 10_000 == 2024 and size >= _HEADER_BYTES and not header[64:].any():
        raise UserError(
            f"{path} has an llm.c header (magic {magic}, version {version}) that is not a token "
            "shard's; leave it out."
        )
    if size % 2:
        raise UserError(f"{path} has an odd number of bytes, so it is not uint16; copy it again.")
    return TokenFile(path, dtype := _bare_type(path, size), 0, size // np.dtype(dtype).itemsize)


def survey(file: TokenFile) -> tuple[str, int]:
    """A hash of the ids, and the largest of them."""
    digest, largest = hashlib.sha256(), 0
    with file.path.open("rb") as stream:
        stream.seek(file.offset)
        while block := stream.read(_BLOCK):
            digest.update(block)
            ids = np.frombuffer(block, file.dtype)
            if ids.dtype.kind == "i" and ids.min() < 0:
                raise UserError(f"{file.path} has the id {ids.min()}; copy it again.")
            largest = max(largest, int(ids.max()))
    return digest.hexdigest(), largest


@dataclass(frozen=True)
class _Marks:
    """A store's marks, told from the ids."""

    ids: Joined
    starts: np.ndarray  # for each id, the unit that starts with it
    ends_sentence: np.ndarray
    eos: int | None  # In files that have no BOS, a document starts after this.
    indexed: dict[int, Flat]  # for each file that has an index, by its number, its documents' ends

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        marks, before = self.starts[self.ids[index]], self.ids[np.maximum(index - 1, 0)]
        marks[(marks == WORD) & self.ends_sentence[before]] = SENTENCE
        if self.eos is not None:
            marks[(before == self.eos) | np.isin(index, self.ids.starts)] = DOCUMENT
        numbers = self.ids.starts.searchsorted(index, "right") - 1
        for number in self.indexed.keys() & set(numbers.tolist()):
            places = index[inside := numbers == number] - self.ids.starts[number]
            opens = token_store.is_among(places, self.indexed[number]) | (places == 0)
            marks[inside] = np.where(opens, DOCUMENT, marks[inside] % DOCUMENT)
        return marks


def open_corpus(
    files: Sequence[TokenFile],
    tokenizer: Tokenizer,
    *,
    separated: bool,
    indexed: dict[int, Flat] | None = None,
) -> Corpus:
    """`files` as one stream. If `separated`, a document starts at a BOS, else after an EOS."""
    # Each token after another, since a decoder may drop the space that a text opens with.
    decode, before = tokenizer.backend.decode_batch, tokenizer.eos
    (opening,) = decode([[before]], skip_special_tokens=False)
    pairs = decode([[before, id] for id in range(tokenizer.vocab_size)], skip_special_tokens=False)
    spellings = [pair.removeprefix(opening) for pair in pairs]
    starts = np.array([WORD * spelling[:1].isspace() for spelling in spellings], np.uint8)
    ends_sentence = np.array([spelling.endswith((".", "!", "?")) for spelling in spellings])
    if separated:
        starts[tokenizer.bos] = DOCUMENT
    ids = Joined(
        [Flat(file.path, file.dtype, file.length, file.offset) for file in files], np.int32
    )
    opening_ids = ids[np.arange(1, min(len(ids), 2**18))]
    by_eos = separated and tokenizer.eos in opening_ids
    eos = tokenizer.eos if by_eos and tokenizer.bos not in opening_ids else None
    marks = _Marks(ids, starts, ends_sentence, eos, indexed or {})
    return Corpus(ids, marks, np.array([[0, len(ids)]]), None)


def _write_documents(file: TokenFile, controls: list[int], folder: Path) -> None:
    """Their ends and keys. Without an index, one opens at a BOS, after an EOS or at a block."""
    given = _indexed_ends(file.index) if file.index else None
    whole, start = np.memmap(file.path, file.dtype, "r", file.offset, file.length), 0
    with (folder / "ends.bin").open("wb") as all_ends, (folder / "keys.bin").open("wb") as keys:
        while start < file.length:
            end = start + _BLOCK // 8
            if given is not None:
                own = given[slice(*given.searchsorted([start + 1, end]) + np.array([0, 1]))] - start
                end = start + own[-1]
            ids = np.asarray(whole[start:end])
            at = np.flatnonzero(np.isin(ids, controls, kind="sort"))
            ends = np.unique(at + (ids[at] != controls[0])) if controls else at
            ends = ends if given is None else own
            if start + len(ids) == file.length or not ends.any():
                ends = np.union1d(ends, len(ids))
            starts = np.append(0, (ends := ends[ends > 0])[:-1])
            firsts, lasts = starts + np.isin(starts, at), ends - np.isin(ends - 1, at)
            kept = firsts < lasts if (firsts < lasts).any() else starts == 0  # Empty ones join in.
            keys.write(token_store.hashes(ids, firsts[kept], lasts[kept]).data)
            all_ends.write((start + np.append(starts[kept][1:], ends[-1])).astype("<i8").data)
            start += int(ends[-1])


def open(cfg: Config, found: Found, tokenizer: Tokenizer) -> Pool:
    """All of it, in place."""
    size = min(tokenizer.vocab_size, (cfg.init and cfg.model.vocab_size) or 2**62)
    for path, largest in found.largest_ids.items():
        if largest >= size:  # On a device, it would give no error, only a wrong row.
            raise UserError(
                f"{path} has the id {largest:,}, and the tokenizer only {size:,} ids; "
                "name the --tokenizer that made it."
            )
    # No other trainer has our byte tokenizer, so its BOS is just another id in their files.
    controls = [tokenizer.bos, tokenizer.eos] * (cfg.tokenizer != "bytes")
    files, keys, ends, before = list(map(open_file, found.files)), [], [], 0
    for file in files:
        index = file.index and cache.file_hash(cfg, file.index)
        name = f"documents-{cache.digest(found.hashes[file.path], file.dtype, controls, index)}"
        folder = cache.cached(cfg, name, partial(_write_documents, file, controls))
        count = (folder / "ends.bin").stat().st_size // 8
        keys.append(Flat(folder / "keys.bin", "<u8", count))
        ends.append(Flat(folder / "ends.bin", "<i8", count, shift=before))
        before += file.length
    indexed = {n: ends[n] for n, file in enumerate(files) if file.index and tokenizer.for_decoder}
    separated = tokenizer.for_decoder and bool(controls)
    corpus = open_corpus(files, tokenizer, separated=separated, indexed=indexed)
    return Pool(corpus, Joined(keys, np.uint64), Joined(ends, np.int64), by_end=True)
