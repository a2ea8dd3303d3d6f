"""Detect what kind of data a file holds, and turn each record into examples that have a key.

The key decides the validation split. It is a hash of the text, so it is the same under every
tokenizer: a document's text, a prompt, an image's pixels or a clip's codes. A pair, a chat and a
preference that have the same prompt have the same key.
"""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from data import CODE
from plaintrain.inputs import chats, clips, fields, preferences
from plaintrain.inputs.fields import Record, has, text_of, value_of
from plaintrain.inputs.readers import Reading
from plaintrain.inputs.sources import Source
from plaintrain.inputs.token_cache import INDEX
from plaintrain.settings import Config, UserError
from plaintrain.system.console import say

# The kinds of data. The first three are packed as one stream, and the others example by example.
TEXT = "text"
TOKENS = "tokens"
CLIPS = "clips"
PAIRS = "pairs"
CHATS = "chats"
CAPTIONS = "captions"
PREFERENCES = "preferences"
STREAMS = TEXT, TOKENS, CLIPS

_TEXT_FLAGS = "--text-field, or a pair with --source-field and --target-field"


class Example(NamedTuple):
    """An example becomes one sequence of tokens, except that a chat may become several."""

    form: str  # TEXT, CLIPS, PAIRS or CHATS
    value: Any  # a text, a list of clips.Part, a (source, target) pair, or a chats.Chat
    texts: list[str]  # what a new BPE may learn from
    key: int
    content: int = 0  # a hash of the whole example; a text later gets the hash of its ids


def key_of(*texts: str) -> int:
    """Hash texts, regardless of the space around each."""
    return xxh3_64_intdigest("\n\n".join(map(str.strip, texts)).encode())


def _pair(source: str, target: str) -> Example:
    fields.check_size(max(len(source), len(target)), fields.LONGEST_EXAMPLE)
    # A dialogue that is spelled out as text has the key that it would have as a chat.
    dialogue = re.match(r"(?s)\s*Human:(.*?)\n\nAssistant:", source)
    key = key_of(dialogue[1] if dialogue else source)
    return Example(PAIRS, (source, target), [source, target], key, key_of(source, target))


def _chat(chat: chats.Chat) -> Example:
    turns = [message for message in chat.messages if message["role"] != "system"]
    opening = list(takewhile(lambda message: message["role"] != "assistant", turns))
    key = key_of(*chats.texts(opening or turns[:2]))
    return Example(CHATS, chat, chats.texts(chat.messages), key, key_of(*chats.texts(turns)))


def _clip(parts: list[clips.Part], pixel_hash: Any) -> Example:
    texts = [part.value for part in parts if isinstance(part.value, str) and not part.is_special]
    codes = [part.value for part in parts if part.flags & CODE]
    if not codes:
        return Example(CLIPS, parts, texts, key_of(*texts))
    content = 2**64 - 1 - xxh3_64_intdigest(np.concatenate(codes).astype("<u4").data)
    # prepare.py adds a hash of the pixels, by which it kept validation images out of the codebook.
    key = int(pixel_hash, 16) if re.fullmatch("[0-9a-f]{16}", str(pixel_hash)) else content
    return Example(CLIPS, parts, texts, key, content)


def _names_pairs(cfg: Config) -> bool:
    return (cfg.source_field, cfg.target_field) != (Config.source_field, Config.target_field)


def _sides(cfg: Config) -> tuple[str, str]:
    """Return the fields of a chat that has its prompt and its completion in two lists."""
    return (cfg.source_field, cfg.target_field) if _names_pairs(cfg) else ("prompt", "completion")


def headers(cfg: Config) -> list[Any]:
    """Return the sets of column names by which a table's header is found."""
    return [[cfg.text_field], [cfg.source_field, cfg.target_field], chats.ALPACA, _sides(cfg)]


def kind_of(cfg: Config, file: object, record: Record) -> str:
    """Detect the kind of a file from its first record."""
    has_text = has(record, cfg.text_field)
    pair = cfg.source_field, cfg.target_field
    if pair[0] == pair[1]:
        raise UserError("--source-field and --target-field are the same; change one of them.")
    if has_text and has(record, "image"):
        say(f"This model has no image encoder, so only the text of {file} is read.")
    # Beside a text, "fields" and "source" often mean something else.
    is_clip = cfg.model.vision_codes or not (
        cfg.model.encoder_layers or has_text or has(record, pair[0])
    )
    if "fields" in record and is_clip:
        return CLIPS

    lists = [name for name in chats.LISTS if has(record, name)]
    if all(isinstance(value_of(record, name), list) for name in _sides(cfg)):
        lists += _sides(cfg)
    elif _names_pairs(cfg):
        # In a mixture, the two flags may apply to only some of the sources.
        if has(record, *pair) or not cfg.data_weights:
            return PAIRS
    elif has(record, *pair) and not has_text:
        return PAIRS
    if not (lists or has(record, *chats.ALPACA)):
        return TEXT
    lists.append("instruction")
    if has_text and cfg.text_field not in lists:
        say(
            f"Only the {cfg.text_field!r} of {file} is read. "
            f"For its chats, give --text-field {lists[0]}."
        )
        return TEXT
    if cfg.model.encoder_layers:
        raise UserError(
            f"{file} holds conversations, which need a decoder, such as one from --init. "
            "For pairs, give --source-field and --target-field."
        )
    return CHATS


@dataclass(frozen=True)
class Parser:
    """Turns the records of one kind into examples."""

    cfg: Config
    kind: str
    answers: tuple[str, ...] = ()  # for preferences: the prompt's field, then each answer's

    def reading(self, eos: str) -> Reading:
        """Return what to read of a file of this kind."""
        cfg = self.cfg
        if self.kind in STREAMS:
            columns = [cfg.text_field] if self.kind == TEXT else []
            return Reading([[cfg.text_field]], columns, cfg.text_field, cfg.txt_document, eos)
        if self.kind == PAIRS:
            pair = [cfg.source_field, cfg.target_field]
            return Reading([pair], [*pair, "input"])
        return Reading([self.answers[1:]] if self.answers else headers(cfg))

    def examples(self, record: Record, remarks: Counter[str]) -> list[Example]:
        """Return a record's examples. An empty record has none, and is counted in `remarks`."""
        cfg = self.cfg
        if self.kind == CLIPS and "fields" in record:
            return [_clip(clips.read(cfg, record), record.get("pixel_hash"))]

        if self.kind in STREAMS:
            text = text_of(record, cfg.text_field, _TEXT_FLAGS)
            if text and not text.isspace():
                return [Example(TEXT, part, [part], key_of(part)) for part in fields.cut(text)]
            remarks[f"skipped {{}} records whose {cfg.text_field!r} is empty"] += 1
            return []

        if self.kind == CAPTIONS:  # captions.py writes these records.
            key = record["key"]
            return [_pair(record["prompt"], record["text"])._replace(key=key, content=key)]

        if self.kind == CHATS:
            return [_chat(chats.read(record, _sides(cfg), remarks))]

        if self.kind == PREFERENCES:
            answers = preferences.read(record, self.answers, remarks)
            if not isinstance(answers[0], chats.Chat) and not all(map(str.strip, sum(answers, ()))):
                remarks["skipped {} records with an empty field"] += 1
                return []
            examples = [_chat(a) if isinstance(a, chats.Chat) else _pair(*a) for a in answers]
            first = examples[0]  # All answers of a record stay on one side of the split.
            return [each._replace(key=first.key, content=first.content) for each in examples]

        source = text_of(record, cfg.source_field, "--source-field")
        target = text_of(record, cfg.target_field, "--target-field")
        if not (source.strip() and target.strip()):
            names = f"{cfg.source_field!r} or {cfg.target_field!r}"
            remarks[f"skipped {{}} records whose {names} is empty"] += 1
            return []
        if cfg.source_field == "instruction" and cfg.target_field != "input":
            source = chats.with_input(record, source)
        return [_pair(source, target)]


def index_of(examples: list[Example]) -> np.ndarray:
    """Return what the split needs to know about each example."""
    rows = [(e.key, e.key, e.content, sum(map(len, e.texts)), 0) for e in examples]
    return np.array(rows, INDEX)


def parser_of(cfg: Config, source: Source) -> Parser:
    """Return the parser for a source's records."""
    return Parser(cfg, source.kind, tuple(source.settings[0]) if source.kind == PREFERENCES else ())
