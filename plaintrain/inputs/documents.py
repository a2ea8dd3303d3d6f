"""Tokenize examples into the one form that every kind of data has: ids, with a flag for each.

A source or a prompt is only a prefix whose flags say that it is not a target.
"""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from os.path import commonprefix
from typing import Any

import numpy as np

from data import DOCUMENT, UNSCORED
from plaintrain.inputs import records, templates, token_cache
from plaintrain.inputs.encoder import Encoder
from plaintrain.inputs.records import CHATS, CLIPS, PAIRS, PREFERENCES, TEXT, Example
from plaintrain.inputs.token_cache import Documents
from plaintrain.inputs.tokenizer import Tokenizer, with_markup, with_special_token_ids
from plaintrain.settings import Config

TEMPLATED = "In {} texts with a special token at the start or the end, all such tokens are ids."
NO_TARGET = 2**31  # the prompt length of a sequence that has no target

Tokens = tuple[Any, Any, int]  # a sequence's ids, their flags, and the length of its prompt


def _prompt_and_target(prompt: list[int], target: list[int]) -> Tokens:
    return prompt + target, np.repeat([UNSCORED, 0], [len(prompt), len(target)]), len(prompt)


class DocumentMaker:
    """Tokenizes the examples of one `kind` of data."""

    def __init__(self, cfg: Config, kind: str, tokenizer: Tokenizer) -> None:
        self._kind = kind
        self._tokenizer = tokenizer
        self._as_ids = cfg.control_tokens == "ids"
        self._has_encoder = cfg.model.encoder_layers > 0
        self._bos = str(tokenizer.backend.id_to_token(tokenizer.bos))
        self._eos = str(tokenizer.backend.id_to_token(tokenizer.eos))
        if self._as_ids:
            tokenizer = with_special_token_ids(tokenizer)
        elif kind not in (*records.STREAMS, CHATS):
            tokenizer = with_markup(tokenizer)
        self._encoder = Encoder(tokenizer)
        added = tokenizer.backend.get_added_tokens_decoder().values()
        as_text = [token.content for token in added if token.special and not self._as_ids]
        self._stays_text = re.compile("|".join(map(re.escape, as_text)) or "(?!)")

    # --- Special tokens that the data spells ---

    @cached_property
    def _encoder_of_specials(self) -> Encoder:
        return Encoder(with_special_token_ids(self._tokenizer))

    def _is_templated(self, example: Example) -> bool:
        """Return whether a decoder's text starts or ends with a special token.

        A chat template has probably written such a text, so all its special tokens become ids.
        """
        if self._has_encoder or example.form not in (TEXT, PAIRS):
            return False
        text = "".join(example.texts).strip()
        opens = text.startswith(self._tokenizer.edges)
        ends = text.endswith(self._tokenizer.edges)
        if opens != ends and "<s>" in text and "</s>" in text:  # HTML has these tags too.
            return False
        return opens or ends

    def _without_eos(self, text: str) -> str:
        """Remove a closing EOS, since every sequence gets one."""
        return text.rstrip().removesuffix(self._eos) if text.rstrip().endswith(self._eos) else text

    def _unframed(self, texts: list[str]) -> list[str]:
        """Remove an encoder-decoder's own BOS and EOS, where they would become ids."""
        if not (self._as_ids and self._has_encoder):
            return texts
        return [self._without_eos(text).removeprefix(self._bos) for text in texts]

    # --- Each form ---

    def _plain_text(self, examples: list[Example]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the tokens, flags and lengths. A text without any id has the length 0."""
        texts = self._unframed([example.value for example in examples])
        inner_flags: Any = 0
        if self._has_encoder:
            ids, counts, inner_flags = self._encoder.with_boundaries(texts)
        else:
            ids, counts = self._encoder.flat(texts)
        lengths = np.where(counts > 0, counts + 2, 0)
        ends = lengths.cumsum()[counts > 0]
        starts = ends - lengths[counts > 0]
        is_inner = np.ones(lengths.sum(), bool)
        is_inner[starts] = is_inner[ends - 1] = False
        tokens = np.full(len(is_inner), self._tokenizer.eos, "<u4")
        tokens[is_inner] = ids
        tokens[starts] = self._tokenizer.bos
        flags = np.zeros(len(is_inner), np.uint8)
        flags[is_inner] = inner_flags
        return tokens, flags, lengths

    def _target_ids(self, source: list[int], both: list[int], remarks: Counter[str]) -> list[int]:
        """Return the ids that follow `source`, given those of source and target as one text."""
        if both[: len(source)] == source:
            return both[len(source) :]
        remarks["In {} pairs, a token that would span source and target is split in two."] += 1
        spell: Any = self._tokenizer.backend.id_to_token
        end = len(commonprefix([source, both]))  # noqa: RUF071
        tail = "".join(map(spell, source[end:]))
        merged = ""
        while len(merged) < len(tail) and end < len(both):
            merged += spell(both[end])
            end += 1
        rest = merged.removeprefix(tail)
        pieces = self._tokenizer.backend.model.tokenize(rest) if rest else []
        return [piece.id for piece in pieces] + both[end:]

    def _pairs(self, examples: list[Example], is_templated: bool, remarks: Any) -> Iterator[Tokens]:
        tokenizer = self._tokenizer
        sources, targets = map(list, zip(*(example.value for example in examples), strict=True))
        if self._has_encoder:
            ids = self._encoder.each(self._unframed(sources + targets))
            ids = [[tokenizer.bos, *each, tokenizer.eos] for each in ids]
            yield from map(_prompt_and_target, ids, ids[len(sources) :])
            return
        # A decoder's source has the ids that it has as a prompt, and the target continues it.
        encoder = self._encoder
        if is_templated:
            encoder = self._encoder_of_specials
            targets = list(map(self._without_eos, targets))
        ids = encoder.each(sources + list(map(str.__add__, sources, targets)))
        for source, both in zip(ids, ids[len(sources) :], strict=False):
            target = self._target_ids(source, both, remarks)
            yield _prompt_and_target(tokenizer.with_bos(source), [*target, tokenizer.eos])

    def _chat(self, example: Example, remarks: Counter[str]) -> list[Tokens]:
        template = templates.template(self._tokenizer, self._as_ids)
        sequences = template.sequences(example.value.messages, example.value.options, remarks)
        # Answers are found by their index, so each answer must give exactly one sequence.
        if self._kind == PREFERENCES and len(sequences) != 1:
            return [([self._tokenizer.bos], [0], NO_TARGET)]
        if not sequences:
            remarks["skipped {} conversations in which the assistant says nothing"] += 1
        return [(ids, np.where(mask, 0, UNSCORED), int(mask.argmax())) for ids, mask in sequences]

    def _clip(self, example: Example) -> Tokens:
        ids = [[self._tokenizer.bos]]
        flags = [0]
        for value, flag, is_special in example.value:
            if is_special:
                value = [getattr(self._tokenizer, value)]
            elif isinstance(value, str):
                value = self._encoder.flat([value])[0]
            ids.append(value)
            flags.append(flag)
        ids.append([self._tokenizer.eos])  # The EOS is always a target.
        return np.concatenate(ids), np.repeat([*flags, 0], list(map(len, ids))), 0

    def _sequences(self, examples: list[Example], is_templated: bool, remarks: Any) -> list[list]:
        """Return the sequences of each example. All have the same form."""
        form = examples[0].form
        if form == PAIRS:
            return [[pair] for pair in self._pairs(examples, is_templated, remarks)]
        if form == CHATS:
            return [self._chat(example, remarks) for example in examples]
        if form == CLIPS:
            return [[self._clip(example)] for example in examples]
        sequences = []
        for ids in self._encoder_of_specials.each([self._without_eos(e.value) for e in examples]):
            tokens = [*self._tokenizer.with_bos(ids), self._tokenizer.eos]
            is_empty = ids in ([], [self._tokenizer.bos])
            sequences.append([] if is_empty else [(tokens, [0] * len(tokens), 0)])
        return sequences

    def documents(
        self, examples: list[Example], remarks: Counter[str]
    ) -> Iterator[tuple[Documents, np.ndarray]]:
        """Yield the documents of `examples`, with the number of each one's example."""
        first = 0
        groups = groupby(examples, lambda example: (example.form, self._is_templated(example)))
        for (form, is_templated), group in groups:
            alike = list(group)
            texts = [text for example in alike for text in example.texts]
            if is_templated:
                remarks[TEMPLATED] += len(alike)
            elif found := next(filter(None, map(self._stays_text.search, texts)), None):
                remarks[
                    f"Warning: the data spells the special token {found[0]}, which stays text. "
                    "--control-tokens ids gives such tokens their ids."
                ] = 1
            if form == TEXT and not is_templated:
                tokens, flags, lengths = self._plain_text(alike)
                numbers = np.flatnonzero(lengths)
                lengths = lengths[numbers]
                prompts: Any = 0
            else:
                each = self._sequences(alike, is_templated, remarks)
                numbers = np.repeat(range(len(each)), list(map(len, each)))
                ids, all_flags, prompts = ([s[n] for own in each for s in own] for n in range(3))
                tokens = np.concatenate([[], *ids]).astype("<u4")
                flags = np.concatenate([[], *all_flags]).astype(np.uint8)
                lengths = np.array(list(map(len, ids)), int)
            ends = lengths.cumsum()
            flags[ends - lengths] = DOCUMENT

            index = records.index_of(alike)[numbers]
            index["prompt"] = prompts
            plain = index["content"] == 0  # Token files have no text, so ids are compared too.
            starts = (ends - lengths)[plain]
            index["content"][plain] = token_cache.hashes(tokens, starts + 1, ends[plain] - 1)
            yield Documents(tokens, flags, lengths, index), first + numbers
            first += len(alike)
