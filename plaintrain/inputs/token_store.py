"""The token store: documents in, memory-mapped tokens out. docs/formats.md gives the layout."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import data
from config import Config
from data import Corpus
from plaintrain.inputs import joined
from plaintrain.inputs.encoder import Documents, Encoder
from plaintrain.inputs.tokenizer import Tokenizer
from plaintrain.system import storage

FORMAT = 1

_ARRAYS = "tokens", "marks", "ends"
_MOST_HELD_OUT_TOKENS = 1_000_000
_MOST_CHECKED_AT_ONCE = 2**26  # tokens; a larger corpus is checked as it is read

# --- Writing ---


def write(folder: Path, batches: Iterable[Documents], ids: int, remarks: Counter[str]) -> None:
    """Fill the empty `folder` with tokens that are below `ids`, and the `remarks` on them."""
    dtype = "<u2" if ids <= 2**16 else "<u4"
    length = count = largest = 0
    with storage._naming(folder), ExitStack() as stack:
        files = [stack.enter_context(open(folder / f"{name}.bin", "wb")) for name in _ARRAYS]
        for tokens, marks, lengths in batches:
            arrays = tokens.astype(dtype), marks.astype("u1"), length + lengths.cumsum(dtype="<i8")
            for file, array in zip(files, arrays, strict=True):
                file.write(array.data)
            length, count = length + len(tokens), count + len(lengths)
            largest = max(largest, int(tokens.max(initial=0)))
        for file in files:
            storage.sync(file)
    for name in _ARRAYS:
        storage.write(folder / f"{name}.crc", joined.sums_of(folder / f"{name}.bin"))
    header = {"format": FORMAT, "dtype": dtype, "tokens": length, "documents": count}
    header |= {"largest": largest, "remarks": remarks}
    storage.write(folder / "store.json", json.dumps(header))


def write_tokens(
    folder: Path, documents: Iterable[tuple[np.ndarray, np.ndarray]], ids: int
) -> None:
    """Fill the empty `folder` with documents' tokens, which are below `ids`, and their marks."""
    singly = (Documents(tokens, marks, np.array([len(tokens)])) for tokens, marks in documents)
    write(folder, singly, ids, Counter())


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
    name: str  # It differs with the content.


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
    return Store(tokens, marks, ends, remarks, most, " ".join(folder.name for folder in folders))


def whole(store: Store) -> Corpus:
    """All its documents."""
    return Corpus(store.tokens, store.marks, np.array([[0, len(store.tokens)]]), len(store.ends))


def open_store(folder: Path) -> Corpus:
    """All documents of a store."""
    return whole(join([folder]))


def document_ends(folder: Path) -> np.ndarray:
    """For each document of a store, the place after its EOS."""
    ends = join([folder]).ends
    return ends[np.arange(len(ends))]


# --- Holding out ---


def _held_out_tokens(length: int, fraction: float) -> int:
    return min(int(fraction * length), _MOST_HELD_OUT_TOKENS)


def start_of(corpus: Corpus) -> Corpus:
    """A corpus of one stretch, or as many of its first documents as are ever held out."""
    if len(corpus) <= _MOST_HELD_OUT_TOKENS:
        return corpus
    start = replace(corpus, _stretches=np.array([[0, _MOST_HELD_OUT_TOKENS]]))
    starts = data._document_starts(start)
    if not starts or starts[-1] < _MOST_HELD_OUT_TOKENS // 2:
        return replace(start, documents=corpus.documents and len(starts))
    documents = corpus.documents and len(starts) - 1
    return replace(start, _stretches=np.array([[0, starts[-1]]]), documents=documents)


def split_off_end(corpus: Corpus, fraction: float) -> tuple[Corpus, Corpus]:
    """A corpus of one stretch as a training corpus, and about `fraction` of it from its end."""
    cut = len(corpus) - max(_held_out_tokens(len(corpus), fraction), 2)
    # The head takes one token more: its last one is read as an EOS, or only as a target.
    head = replace(corpus, _stretches=np.array([[0, cut + 1]]))
    tail = replace(corpus, _stretches=np.array([[cut, len(corpus)]]))
    return head, replace(tail, documents=corpus.documents and 0)


def split(store: Store, fraction: float, rules: int = Config.data_rules) -> tuple[Corpus, Corpus]:
    """A training corpus, and about `fraction` of the store held out in whole documents.

    The choice is random but takes no seed, so that runs on the same data can be compared.
    """
    tokens, marks, ends = store[:3]
    if len(ends) == 1:  # There is no other document to hold out, so its end has to do.
        return split_off_end(whole(store), fraction)

    budget = wanted = _held_out_tokens(len(tokens), fraction)
    drawn = np.random.default_rng(0).choice(len(ends), min(len(ends), 100_000), replace=False)
    starts = np.where(drawn > 0, ends[np.maximum(drawn - 1, 0)], 0)
    chosen, too_long = [], []
    for start, end in zip(starts.tolist(), ends[drawn].tolist(), strict=True):
        if end - start <= budget:
            chosen.append([start, end])
            budget -= end - start
        else:
            too_long.append([start, end])
    # Where only scraps fit, their loss would say nothing. The next shortest document joins them.
    if too_long and (not chosen or (rules > 1 and budget > 0.75 * wanted)):
        start, end = min(too_long, key=lambda bounds: bounds[1] - bounds[0])
        if chosen and end - start > len(tokens) / 2:
            return split_off_end(whole(store), fraction)
        chosen.append([start, end])
    held_out = np.array(sorted(chosen))
    between = np.concatenate([[0], held_out.ravel(), [len(tokens)]]).reshape(-1, 2)
    return (
        Corpus(tokens, marks, between, len(ends) - len(held_out)),
        Corpus(tokens, marks, held_out, len(held_out)),
    )


def split_store(folder: Path, fraction: float) -> tuple[Corpus, Corpus]:
    """`split` of the store in `folder`."""
    return split(join([folder]), fraction)
