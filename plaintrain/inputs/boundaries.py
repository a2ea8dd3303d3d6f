"""Find where words and sentences start, in any script. BART's noise works on these units."""

import sys
from collections.abc import Sequence
from functools import cache

import numpy as np
import regex

from data import SENTENCE, WORD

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
    # Scripts without spaces between words: each of their characters may start a word.
    _UNSPACED: r"(?!\p{M})[\p{Han}\p{Hiragana}\p{Katakana}\p{Tibetan}\p{Line_Break=SA}]",
    _TERMINAL: r"[\p{Sentence_Terminal}…།]",
    _THAI: r"[\p{Thai}\p{Lao}]",
}


@cache
def _character_classes() -> np.ndarray:
    """Return the classes of every code point. A lookup is far faster than a regex search."""
    codes = np.arange(sys.maxunicode + 1, dtype="<u4")
    everything = codes.tobytes().decode("utf-32-le", "surrogatepass")
    table = np.zeros(len(codes), np.uint8)
    for bit, pattern in _CLASSES.items():
        for match in regex.finditer(f"(?:{pattern})+", everything):
            table[slice(*match.span())] |= bit
    return table


def _sentence_starts(
    texts: Sequence[str], text_starts: np.ndarray, positions: np.ndarray
) -> list[int]:
    """Return where sentences start. A full search would be slow, so only `positions` are tried."""
    starts = [0]
    numbers = text_starts.searchsorted(positions, "right") - 1
    columns = positions.tolist(), numbers.tolist(), text_starts[numbers].tolist()
    for position, number, text_start in zip(*columns, strict=True):
        if position >= starts[-1] and (
            match := _SENTENCE_END.match(texts[number], position - text_start)
        ):
            starts.append(text_start + match.end())
    return starts[1:]


def flags(texts: Sequence[str], starts: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Return a word or sentence flag for each token. `starts` are offsets in the joined `texts`.

    A character can span several tokens. `whole` marks the tokens that begin at the start of a
    character, and only those tokens get a flag.
    """
    codes = np.frombuffer("".join(texts).encode("utf-32-le"), "<u4")
    classes = _character_classes().take(codes)
    is_space = (classes & _SPACE).view(bool)
    words = 1 + np.flatnonzero(~is_space[:-1] & (classes[1:] & (_SPACE | _UNSPACED) > 0))

    may_end = classes & _TERMINAL > 0
    may_end[:-1] |= (classes[:-1] & _THAI > 0) & is_space[1:]
    before_lines = words.searchsorted(np.flatnonzero(codes == ord("\n")), "right") - 1
    may_end[words[before_lines[before_lines >= 0]] - 1] = True
    text_starts = np.cumsum([0, *map(len, texts)])[:-1]
    sentences = _sentence_starts(texts, text_starts, np.flatnonzero(may_end))

    result = np.zeros(len(starts), np.uint8)
    candidates = np.flatnonzero(whole)
    for flag, positions in (WORD, words), (SENTENCE, sentences):
        following = starts[candidates].searchsorted(positions)
        result[candidates[following[following < len(candidates)]]] = flag
    return result
