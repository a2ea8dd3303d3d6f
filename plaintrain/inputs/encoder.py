"""Many texts to ids at once: by fastokens where it gives the same ids, else by tokenizers."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import groupby
from typing import NamedTuple

import fastokens
import numpy as np
import regex

from data import DOCUMENT, SENTENCE, WORD
from plaintrain.inputs import parsers
from plaintrain.inputs.tokenizer import Tokenizer, with_control_ids
from plaintrain.settings import UserError

TEMPLATED = "In {} texts with a control token at the start or the end, all such tokens are ids."
_BATCH_CHARACTERS = 500_000
_PROBE = [
    "It's 12345.6\u00a0\u2003x\r\n\n  (e\u0301 \ufb01 İß) 川🙂\t\0ไทย'LL ",
    " a",
    "\n",
    "",
    "▁ ▁",
]
# How a byte-level BPE spells the bytes that go on with a character.
_CONTINUING = re.compile("[\u0122-\u0143\xa1-\xac\xae-\xbf]")


class Documents(NamedTuple):
    """Some of them, one after another."""

    tokens: np.ndarray
    marks: np.ndarray
    lengths: np.ndarray


class Encoder:
    """`tokenizer`, for a corpus."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, backend = tokenizer, tokenizer.backend
        added = backend.get_added_tokens_decoder().values()
        self._split = backend.encode_special_tokens
        controls = [token.content for token in added if token.special and self._split]
        self._controls = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        self._edges = re.compile("|".join(map(re.escape, tokenizer.edges)) or "(?!)")
        self._fast, self._is_byte_level = None, False
        layout = json.loads(text := backend.to_str())
        probe = [*_PROBE, *(f"a {t.content} b{t.content}{t.content}c" for t in list(added)[:300])]
        if layout["model"]["type"] == "BPE" and not layout["model"]["dropout"]:
            with suppress(ValueError):  # It says which part it does not have.
                self._fast = fastokens.Tokenizer.from_json_str(text)
        quick = self._quickly(probe)
        if not quick or not all(map(np.array_equal, quick, self._slowly(probe)[:2])):
            self._fast = None
        steps = layout["pre_tokenizer"] or {}
        self._is_byte_level = steps.get("type") == "ByteLevel" and not (
            steps["add_prefix_space"] or layout["normalizer"] or any(not t.special for t in added)
        )

    def _quickly(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray] | None:
        with suppress(ValueError):  # A very long word can be too much for its regex engine.
            if self._fast:
                ids, ends = self._fast.encode_batch_flat(list(texts), False, self._split)
                return np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(ends, "<i8"))
        return None

    def _slowly(self, texts: Sequence[str], places: bool = False) -> tuple[np.ndarray, ...]:
        """The ids and their counts; with `places`, the characters where each starts and ends."""
        backend, ids, spans, counts, first = self.tokenizer.backend, [], [], [], 0
        try:  # It takes hundreds of bytes for each character, so a huge text goes in parts.
            encode = backend.encode_batch if places else backend.encode_batch_fast
            short = iter(encode([text for text in texts if len(parsers.cut(text)) == 1]))
            for parts in map(parsers.cut, texts):
                counts.append(0)
                for part in parts:
                    encoding = next(short) if len(parts) == 1 else encode([part])[0]
                    ids.append(np.array(encoding.ids, np.uint32))
                    spans.append(first + np.array(encoding.offsets if places else [], int))
                    counts[-1] += len(encoding)
                    first += len(part)
        except Exception as error:  # tokenizers raises nothing narrower.
            raise UserError(
                f"the tokenizer cannot encode this text ({error}); choose another --tokenizer."
            ) from error
        joined = np.concatenate([span.reshape(-1, 2) for span in spans])
        return np.concatenate(ids), np.array(counts), *joined.T

    def ids(self, texts: Sequence[str]) -> tuple[np.ndarray, ...]:
        """Those of all `texts` in a row, and how many each has."""
        return self._quickly(texts) or self._slowly(texts)[:2]

    @cached_property
    def _characters(self) -> tuple[np.ndarray, np.ndarray]:
        """For each id of a byte-level BPE: how many start in it, and whether it opens with one."""
        counts, opens = np.zeros((2, self.tokenizer.vocab_size), np.int32)
        for token, id in self.tokenizer.backend.get_vocab().items():
            counts[id], opens[id] = len(_CONTINUING.sub("", token)), not _CONTINUING.match(token)
        return counts, opens > 0

    def _marked(self, texts: Sequence[str]) -> tuple[np.ndarray, ...]:
        quick = self._quickly(texts) if self._is_byte_level else None
        if quick and (sizes := self._characters[0].take(quick[0])).sum() == sum(map(len, texts)):
            (ids, counts), starts = quick, sizes.cumsum() - sizes
            whole = self._characters[1].take(ids)
        else:
            ids, counts, starts, ends = self._slowly(texts, places=True)
            whole = np.append(True, starts[1:] >= ends[:-1])[: len(ids)]
        firsts = (counts.cumsum() - counts)[counts > 0]
        whole[firsts] = True
        found = _marks_of(texts, starts, whole)
        found[firsts] = 0
        return ids, counts, found

    def remark_on(self, texts: Iterable[str], remarks: Counter[str]) -> None:
        """Note a control token that stays text."""
        if match := self._controls.search("\0".join(texts)):
            remarks[
                f"Warning: the data spells the control token {match[0]}, which stays text. "
                "--control-tokens ids gives such tokens their ids."
            ] = 1

    def is_templated(self, text: str) -> bool:
        """Whether a control token opens or ends a decoder's text. Then all that it spells count."""
        if not (self.tokenizer.for_decoder and self._edges.search(text)):
            return False
        text, edges = text.strip(), self.tokenizer.edges
        opens, ends = text.startswith(edges), text.endswith(edges)
        return opens and ends if "<s>" in text and "</s>" in text else opens or ends  # HTML has it.

    @cached_property
    def spelling(self) -> "Encoder":
        """One that gives control tokens their ids."""
        return Encoder(with_control_ids(self.tokenizer))

    def without_eos(self, text: str) -> str:
        """A templated `text`, without the EOS that every document gets."""
        eos = str(self.tokenizer.backend.id_to_token(self.tokenizer.eos))
        return text.rstrip().removesuffix(eos) if text.rstrip().endswith(eos) else text

    def unframed(self, text: str) -> str:
        """Without a BOS and an EOS of its own, where those would become ids."""
        bos = str(self.tokenizer.backend.id_to_token(self.tokenizer.bos))
        is_spelled = self.tokenizer.edges and not (self._split or self.tokenizer.for_decoder)
        return self.without_eos(text).removeprefix(bos) if is_spelled else text

    def _templated(self, texts: Iterable[str]) -> Iterator[Documents]:
        """Each opens as a prompt does."""
        ids, counts = self.spelling.ids(list(map(self.without_eos, texts)))
        for own in np.split(ids, counts.cumsum()[:-1]):
            if own.tolist() not in ([], [self.tokenizer.bos]):
                tokens = np.array([*self.tokenizer.opened(own.tolist()), self.tokenizer.eos], "<u4")
                marks = DOCUMENT * (np.arange(len(tokens)) == 0)
                yield Documents(tokens, marks, np.array([len(tokens)]))

    def documents(
        self, texts: Iterable[str], remarks: Counter[str], *, marked: bool
    ) -> Iterator[Documents]:
        """Each text as BOS, ids, EOS. Its words and sentences are `marked` only if asked."""
        for is_templated, alike in groupby(texts, self.is_templated):
            for batch in batches(alike):
                if is_templated:
                    remarks[TEMPLATED] += len(batch)
                    yield from self._templated(batch)
                    continue
                self.remark_on(batch, remarks)
                batch = batch if self._split else list(map(self.unframed, batch))
                ids, counts, *found = self._marked(batch) if marked else self.ids(batch)
                yield framed(self.tokenizer, ids, counts[counts > 0], *found)


def batches(texts: Iterable[str]) -> Iterator[list[str]]:
    """Lists of a bounded size. A source and its target stay in one."""
    batch, characters = [], 0
    for text in texts:
        batch.append(text)
        characters += len(text) + 20
        if characters >= _BATCH_CHARACTERS and len(batch) % 2 == 0:
            yield batch
            batch, characters = [], 0
    yield from filter(None, [batch])


def framed(
    tokenizer: Tokenizer, ids: np.ndarray, counts: np.ndarray, marks: np.ndarray | int = 0
) -> Documents:
    """Documents of so many `ids` each, between a BOS and an EOS."""
    ends = (counts + 2).cumsum()
    firsts, inside = ends - counts - 2, np.ones((counts + 2).sum(), bool)
    inside[firsts] = inside[ends - 1] = False
    tokens, all_marks = np.full(len(inside), tokenizer.eos, "<u4"), np.zeros(len(inside), np.uint8)
    tokens[inside], tokens[firsts] = ids, tokenizer.bos
    all_marks[inside], all_marks[firsts] = marks, DOCUMENT
    return Documents(tokens, all_marks, counts + 2)


# --- Where words and sentences start, for BART's noise ---


# A match ends where the next sentence starts. A space belongs to the word after it.
_SENTENCE_END = regex.compile(
    r"""(?: (?<!\b\p{Lu}|\b(?:Mr|Mrs|Ms|Dr|Prof|St))\. | [!?…] )  # not an initial or a title,
        [\p{Pe}\p{Pf}"']* (?=\s++\P{Ll})                          # then a space and no lower case
    | (?:(?![.!?])[\p{Sentence_Terminal}།])++ [\p{Pe}\p{Pf}]*     # 。 । ؟ ። need no space
    | \S(?=[^\S\n]*+\n\s*+\P{Ll})                                 # a heading or an item of a list
    | [\p{Thai}\p{Lao}](?=\s+[\p{Thai}\p{Lao}])                   # these end a sentence by a space
    """,
    regex.VERBOSE | regex.VERSION1,
)
_SPACE, _UNSPACED, _TERMINAL, _THAI = 1, 2, 4, 8
_CLASSES = {
    _SPACE: r"\s",
    # Scripts without spaces between words: each of their characters may start one.
    _UNSPACED: r"(?!\p{M})[\p{Han}\p{Hiragana}\p{Katakana}\p{Tibetan}\p{Line_Break=SA}]",
    _TERMINAL: r"[\p{Sentence_Terminal}…།]",
    _THAI: r"[\p{Thai}\p{Lao}]",
}


@cache
def _classes() -> np.ndarray:
    """Those of each code point. A look-up is far quicker than a search."""
    codes = np.arange(sys.maxunicode + 1, dtype="<u4")
    everything = codes.tobytes().decode("utf-32-le", "surrogatepass")
    table = np.zeros(len(codes), np.uint8)
    for bit, pattern in _CLASSES.items():
        for match in regex.finditer(f"(?:{pattern})+", everything):
            table[slice(*match.span())] |= bit
    return table


def _sentence_starts(texts: Sequence[str], firsts: np.ndarray, places: np.ndarray) -> list[int]:
    """A search would take most of all the time, so only these `places` are tried."""
    starts, numbers = [0], firsts.searchsorted(places, "right") - 1
    columns = places.tolist(), numbers.tolist(), firsts[numbers].tolist()
    for place, number, first in zip(*columns, strict=True):
        if place >= starts[-1] and (match := _SENTENCE_END.match(texts[number], place - first)):
            starts.append(first + match.end())
    return starts[1:]


def _marks_of(texts: Sequence[str], starts: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """A mark for each token, which `starts` at that character of the joined `texts`.

    A character of several bytes can span tokens, so a unit starts only at one that is `whole`.
    """
    codes = np.frombuffer("".join(texts).encode("utf-32-le"), "<u4")
    classes, firsts = _classes().take(codes), np.cumsum([0, *map(len, texts)])[:-1]
    space = (classes & _SPACE).view(bool)
    words = 1 + np.flatnonzero(~space[:-1] & (classes[1:] & (_SPACE | _UNSPACED) > 0))

    may_end = classes & _TERMINAL > 0
    may_end[:-1] |= (classes[:-1] & _THAI > 0) & space[1:]
    before_lines = words.searchsorted(np.flatnonzero(codes == ord("\n")), "right") - 1
    may_end[words[before_lines[before_lines >= 0]] - 1] = True
    sentences = _sentence_starts(texts, firsts, np.flatnonzero(may_end))

    marks, at = np.zeros(len(starts), np.uint8), np.flatnonzero(whole)
    for mark, places in (WORD, words), (SENTENCE, sentences):
        following = starts[at].searchsorted(places)
        marks[at[following[following < len(at)]]] = mark
    return marks
