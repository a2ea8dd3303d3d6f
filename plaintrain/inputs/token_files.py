"""Read the token files of nanoGPT, llm.c and Megatron in place, without tokenizing."""

import hashlib
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data import DOCUMENT, SENTENCE, WORD, Corpus
from plaintrain.inputs import cache, token_cache
from plaintrain.inputs.files import COMPRESSED, File
from plaintrain.inputs.token_cache import INDEX, Flat, ShardedArray
from plaintrain.inputs.tokenizer import Tokenizer
from plaintrain.settings import Config, UserError

# llm.c opens a file with 256 int32: a magic number, a version, the number of tokens, then zeros.
_HEADER_BYTES = 1024
_SHARD_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
# Megatron's .idx opens with a name, a version, the code of the ids' type and two counts.
_INDEX = struct.Struct("<9sQBQQ")
_INDEX_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4"}
_BLOCK = 2**23


class TokenFile(NamedTuple):
    """Where the ids lie in a file."""

    ids: Flat
    idx: Path | None = None  # Megatron's .idx, which says where the documents are


def _megatron(path: Path, index: Path) -> TokenFile:
    with index.open("rb") as file:
        header = file.read(_INDEX.size).ljust(_INDEX.size, b"\0")
    name, _, code, count, bounds = _INDEX.unpack(header)
    is_whole = count and index.stat().st_size >= _INDEX.size + 12 * count + 8 * bounds
    if name != b"MMIDIDX\0\0" or code not in _INDEX_TYPES or not is_whole:
        raise UserError(f"{index} is not a whole index of Megatron's; replace it or move it away.")
    length = int(np.memmap(index, "<i4", "r", _INDEX.size, count).sum(dtype=np.int64))
    if path.stat().st_size != length * np.dtype(_INDEX_TYPES[code]).itemsize:
        raise UserError(f"{path} does not have the {length:,} ids of {index}; copy both again.")
    return TokenFile(Flat(path, _INDEX_TYPES[code], length), index)


def _megatron_ends(index: Path) -> np.ndarray:
    """Return where each document ends. A document is one or more of Megatron's sequences."""
    *_, count, bounds = _INDEX.unpack(np.fromfile(index, "u1", _INDEX.size).data)
    ends = np.append(0, np.fromfile(index, "<i4", count, offset=_INDEX.size).cumsum(dtype=np.int64))
    firsts = np.fromfile(index, "<i8", bounds, offset=_INDEX.size + 12 * count)
    return np.union1d(ends[firsts.clip(0, count)], ends[[0, -1]])[1:]


def _bare_type(path: Path, size: int) -> str:
    """Guess the dtype of headerless ids. The upper half of a wide id is zero or nearly zero."""
    for half, whole in ("<u4", "<i8"), ("<u2", "<u4"):
        if size >= 32 and size % np.dtype(whole).itemsize == 0:
            count = min(size, 2**20) // np.dtype(half).itemsize
            low, high = np.fromfile(path, half, count).reshape(-1, 2).max(0).tolist()
            if high < (16 if half == "<u2" else 1) and low > 16 * high:
                return whole
    return "<u2"


def open_file(path: Path) -> TokenFile:
    """Find the ids in `path`, by its header or its .idx if it has either."""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(_HEADER_BYTES)
    if path.suffix.lower() in COMPRESSED or head.startswith(b"PK\x03\x04"):
        raise UserError(
            f"{path} is an archive, not a file of token ids; unpack it or leave it out."
        )
    if size == 0:
        raise UserError(f"{path} is empty; leave it out.")
    if path.with_suffix(".idx").exists():
        return _megatron(path, path.with_suffix(".idx"))

    header = np.frombuffer(head.ljust(_HEADER_BYTES, b"\0"), "<i4")
    magic, version, length = header[:3].tolist()
    if dtype := _SHARD_TYPES.get((magic, version)):
        expected = _HEADER_BYTES + length * np.dtype(dtype).itemsize
        if size != expected or length <= 0:
            raise UserError(
                f"{path} has {size:,} bytes, but its header promises {length:,} tokens, which "
                f"make {expected:,}; copy it again."
            )
        return TokenFile(Flat(path, dtype, length, _HEADER_BYTES))
    if magic // 10_000 == 2024 and size >= _HEADER_BYTES and not header[64:].any():
        raise UserError(
            f"{path} has an llm.c header (magic {magic}, version {version}) that is not a token "
            "shard's; leave it out."
        )
    if size % 2:
        raise UserError(f"{path} has an odd number of bytes, so it is not uint16; copy it again.")
    dtype = _bare_type(path, size)
    return TokenFile(Flat(path, dtype, size // np.dtype(dtype).itemsize))


def _scan(ids: Flat) -> tuple[str, int]:
    digest = hashlib.sha256()
    largest = 0
    with ids.path.open("rb") as stream:
        stream.seek(ids.offset)
        while block := stream.read(_BLOCK):
            digest.update(block)
            values = np.frombuffer(block, ids.dtype)
            if values.dtype.kind == "i" and values.min() < 0:
                raise UserError(f"{ids.path} has the id {values.min()}; copy it again.")
            largest = max(largest, int(values.max()))
    return digest.hexdigest(), largest


def survey(cfg: Config, file: File) -> tuple[str, int]:
    """Return a hash of a file's ids, and the largest id."""
    ids = open_file(file.fetch()).ids
    return cache.remembered(cfg, File(file.local), f"ids-{ids.dtype[-2:]}", partial(_scan, ids))


@dataclass(frozen=True)
class _Flags:
    """Stands in for an array of boundary flags, and computes them from the ids."""

    ids: ShardedArray
    starts: np.ndarray  # for each id, the unit that starts with it
    ends_sentence: np.ndarray  # for each id
    eos: int | None  # In files that have no BOS, a document starts after this id.
    ends: dict[int, Flat]  # where the documents end in each file that has an .idx, by its number

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        flags = self.starts[self.ids[positions]]
        previous = self.ids[np.maximum(positions - 1, 0)]
        flags[(flags == WORD) & self.ends_sentence[previous]] = SENTENCE
        if self.eos is not None:
            flags[(previous == self.eos) | np.isin(positions, self.ids.starts)] = DOCUMENT
        numbers = self.ids.starts.searchsorted(positions, "right") - 1
        for number in self.ends.keys() & set(numbers.tolist()):
            inside = numbers == number
            local = positions[inside] - self.ids.starts[number]
            ends = token_cache.mapped(self.ends[number])[0]
            opens = (ends[ends.searchsorted(local)] == local) | (local == 0)
            flags[inside] = np.where(opens, DOCUMENT, flags[inside] % DOCUMENT)
        return flags


def _corpus(
    files: Sequence[TokenFile], tokenizer: Tokenizer, has_documents: bool, ends: dict
) -> Corpus:
    """Open `files` as one stream. A document starts at a BOS or, without any, after an EOS."""
    # Decode each id after another one, since a decoder may drop the space that opens a text.
    pairs = [[tokenizer.eos], *([tokenizer.eos, id] for id in range(tokenizer.vocab_size))]
    prefix, *texts = tokenizer.backend.decode_batch(pairs, skip_special_tokens=False)
    spellings = [text.removeprefix(prefix) for text in texts]
    starts = np.array([WORD if text[:1].isspace() else 0 for text in spellings], np.uint8)
    ends_sentence = np.array([text.endswith((".", "!", "?")) for text in spellings])
    ids = ShardedArray([file.ids for file in files], np.int32)
    eos = None
    if has_documents:
        starts[tokenizer.bos] = DOCUMENT
        first_ids = ids[np.arange(1, min(len(ids), 2**18))]
        if tokenizer.eos in first_ids and tokenizer.bos not in first_ids:
            eos = tokenizer.eos
    return Corpus(
        ids, _Flags(ids, starts, ends_sentence, eos, ends), np.array([[0, len(ids)]]), None
    )


def _write_index(file: TokenFile, separators: list[int], folder: Path) -> None:
    """Write the documents' ends and hashes, so that the split can detect duplicates.

    Without an .idx, a document starts at a BOS, after an EOS, or else with each block of ids.
    """
    given = _megatron_ends(file.idx) if file.idx else None
    path, dtype, length, offset, _ = file.ids
    whole = np.memmap(path, dtype, "r", offset, length)
    start = 0
    with (folder / "ends.bin").open("wb") as all_ends, (folder / "index.bin").open("wb") as index:
        while start < length:
            end = start + _BLOCK // 8
            if given is not None:
                ends = given[given.searchsorted(start + 1) : given.searchsorted(end) + 1] - start
                end = start + ends[-1]
            ids = np.asarray(whole[start:end])
            found = np.flatnonzero(np.isin(ids, separators, kind="sort"))
            if given is None:
                ends = np.unique(found + ~np.isin(ids[found], separators[:1]))
            if start + len(ids) == length or not ends.any():
                ends = np.union1d(ends, len(ids))
            ends = ends[ends > 0]
            starts = np.append(0, ends[:-1])
            firsts = starts + np.isin(starts, found)
            lasts = ends - np.isin(ends - 1, found)
            # An empty document is merged into its neighbor.
            kept = firsts < lasts if (firsts < lasts).any() else starts == 0
            entries = np.zeros(kept.sum(), INDEX)
            hashes = token_cache.hashes(ids, firsts[kept], lasts[kept])
            entries["key"] = entries["group"] = entries["content"] = hashes
            entries["size"] = (ends - starts)[kept]
            index.write(entries.tobytes())
            all_ends.write((start + np.append(starts[kept][1:], ends[-1])).astype("<i8").tobytes())
            start += int(ends[-1])


def open_all(cfg: Config, files: Sequence[File], tokenizer: Tokenizer) -> token_cache.Shards:
    """Open token files as the shards of the token cache are opened."""
    vocab_size = min(tokenizer.vocab_size, (cfg.init and cfg.model.vocab_size) or 2**62)
    # No other trainer has our byte tokenizer, so its BOS is just another id in their files.
    separators = [] if cfg.tokenizer == "bytes" else [tokenizer.bos, tokenizer.eos]
    opened = []
    ends = []
    entries = []
    length = 0
    for file in files:
        content, largest = survey(cfg, file)
        if largest >= vocab_size:  # On a device, it would silently get another id's embedding.
            raise UserError(
                f"{file} has the id {largest:,}, and the tokenizer only {vocab_size:,} ids; "
                "name the --tokenizer that made it."
            )
        layout = open_file(file.local)
        opened.append(layout)
        idx = layout.idx and cache.file_hash(cfg, File(layout.idx))
        name = f"index-{cache.digest(content, layout.ids.dtype, separators, idx)}"
        folder = cache.cached(cfg, name, partial(_write_index, layout, separators))
        count = (folder / "ends.bin").stat().st_size // 8
        ends.append(Flat(folder / "ends.bin", "<i8", count, shift=length))
        entries.append(Flat(folder / "index.bin", INDEX, count))
        length += layout.ids.length
    indexed = {n: ends[n] for n, file in enumerate(opened) if file.idx and tokenizer.for_decoder}
    corpus = _corpus(opened, tokenizer, tokenizer.for_decoder and bool(separators), indexed)
    arrays = ShardedArray(ends, np.int64), ShardedArray(entries, INDEX)
    return token_cache.Shards(corpus, *arrays, Counter(), 0)
