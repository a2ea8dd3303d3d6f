"""Encode many texts at once: with fastokens where it gives the same ids, else with tokenizers."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import fastokens
import numpy as np

from plaintrain.inputs import boundaries, fields
from plaintrain.inputs.tokenizer import Tokenizer
from plaintrain.settings import UserError

# fastokens is used only if it encodes these awkward texts as tokenizers does.
_PROBE = [
    "It's 12345.6\u00a0\u2003x\r\n\n  (e\u0301 \ufb01 İß) 川🙂\t\0ไทย'LL ",
    " a",
    "\n",
    "",
    "▁ ▁",
]
# How a byte-level BPE spells the continuation bytes of UTF-8.
_CONTINUATION = re.compile("[\u0122-\u0143\xa1-\xac\xae-\xbf]")


class Encoder:
    """Encodes a corpus in large batches."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = tokenizer.backend
        self._vocab_size = tokenizer.vocab_size
        added = list(self._backend.get_added_tokens_decoder().values())
        serialized = self._backend.to_str()
        layout = json.loads(serialized)
        self._fast = None
        if layout["model"]["type"] == "BPE" and not layout["model"]["dropout"]:
            with suppress(ValueError):  # fastokens lacks some part of this tokenizer.
                self._fast = fastokens.Tokenizer.from_json_str(serialized)
        probe = [*_PROBE, *(f"a {t.content} b{t.content}{t.content}c" for t in added[:300])]
        fast = self._with_fastokens(probe)
        if not fast or not all(map(np.array_equal, fast, self._with_tokenizers(probe)[:2])):
            self._fast = None
        steps = layout["pre_tokenizer"] or {}
        self._is_byte_level = steps.get("type") == "ByteLevel" and not (
            steps["add_prefix_space"] or layout["normalizer"] or any(not t.special for t in added)
        )

    def _with_fastokens(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray] | None:
        with suppress(ValueError):  # A very long word can be too much for its regex engine.
            if self._fast:
                as_text = self._backend.encode_special_tokens
                ids, ends = self._fast.encode_batch_flat(list(texts), False, as_text)
                return np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(ends, "<i8"))
        return None

    def _with_tokenizers(self, texts: Sequence[str], offsets: bool = False) -> tuple:
        """Return the ids and their counts, and with `offsets` where each token starts and ends."""
        encode = self._backend.encode_batch if offsets else self._backend.encode_batch_fast
        ids = []
        spans = []
        counts = []
        position = 0
        try:  # tokenizers needs hundreds of bytes per character, so a huge text goes in parts.
            short = iter(encode([text for text in texts if len(fields.cut(text)) == 1]))
            for parts in map(fields.cut, texts):
                counts.append(0)
                for part in parts:
                    encoding = next(short) if len(parts) == 1 else encode([part])[0]
                    ids.append(np.array(encoding.ids, np.uint32))
                    spans.append(position + np.array(encoding.offsets if offsets else [], int))
                    counts[-1] += len(encoding)
                    position += len(part)
        except Exception as error:  # tokenizers raises nothing narrower.
            raise UserError(
                f"the tokenizer cannot encode this text ({error}); choose another --tokenizer."
            ) from error
        starts, ends = np.concatenate([span.reshape(-1, 2) for span in spans]).T
        return np.concatenate(ids), np.array(counts), starts, ends

    def flat(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids of all `texts` in one array, and how many each text has."""
        return self._with_fastokens(texts) or self._with_tokenizers(texts)[:2]

    def each(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text."""
        ids, counts = self.flat(texts)
        return [part.tolist() for part in np.split(ids, counts.cumsum()[:-1])]

    @cached_property
    def _characters(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each byte-level token's number of character starts, and if it opens with one."""
        counts, opens = np.zeros((2, self._vocab_size), np.int32)
        for token, id in self._backend.get_vocab().items():
            counts[id] = len(_CONTINUATION.sub("", token))
            opens[id] = not _CONTINUATION.match(token)
        return counts, opens > 0

    def with_boundaries(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return what `flat` does, and flags for the tokens that start words and sentences."""
        fast = self._with_fastokens(texts) if self._is_byte_level else None
        if fast:
            ids, counts = fast
            sizes = self._characters[0].take(ids)
        if fast and sizes.sum() == sum(map(len, texts)):  # The tokens cover every character.
            starts = sizes.cumsum() - sizes
            whole = self._characters[1].take(ids)
        else:
            ids, counts, starts, ends = self._with_tokenizers(texts, offsets=True)
            whole = np.append(True, starts[1:] >= ends[:-1])[: len(ids)]
        firsts = (counts.cumsum() - counts)[counts > 0]
        whole[firsts] = True
        flags = boundaries.flags(texts, starts, whole)
        flags[firsts] = 0
        return ids, counts, flags
