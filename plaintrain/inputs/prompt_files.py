"""Read the file of generate.py's --prompts, and the references in the file that it writes.

A record's fields mean what they mean in training, except that the answer may be missing.
"""

import json
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple

from plaintrain.inputs import chats, fields, readers, text_files
from plaintrain.inputs.fields import Record, first_of, has, text_of, value_of
from plaintrain.inputs.files import File
from plaintrain.inputs.sources import list_entry
from plaintrain.settings import Config, UserError
from plaintrain.system.console import say

_PROMPTS = "prompt", "instruction", "source", "prefix"
_IMAGES = "image", "file_name"
_ANSWERS = "references", "target", "output", "given_completion"
_CAPTIONS = "text", "caption", "suffix"


class Prompt(NamedTuple):
    """One record of the file."""

    place: str
    record: Record
    field: str | None
    prompt: str | chats.Chat
    image: Path | None


def _prompt_field(record: Record) -> str | None:
    """Return the field that training would read, or else any that can hold a prompt."""
    if first_of(record, *_IMAGES):  # Its "text" is the caption.
        return first_of(record, *chats.LISTS, *_PROMPTS)
    if first_of(record, "prompt", "text") == "text":
        return "text"
    layouts = [("source", "target"), *((name,) for name in chats.LISTS), chats.ALPACA]
    return first_of(record, *(names[0] for names in layouts if has(record, *names)), *_PROMPTS)


def _prompt(
    file: File, as_chat: bool, source_field: str | None, text_field: str | None, record: Record
) -> tuple:
    name = source_field or text_field or _prompt_field(record)
    image_field = first_of(record, *_IMAGES)
    image = file.local.parent / text_of(record, image_field) if image_field else None
    if not name and image:
        return record, name, "<CAPTION>", image
    if not name:
        raise UserError(
            "a record needs a 'prompt', a 'source', a 'text', an 'instruction' or 'messages', and "
            f"has {[*record]!s:.200}. Choose its field with --source-field."
        )

    if name in chats.LISTS or isinstance(value_of(record, name), list):
        turns = chats.listed(value_of(record, name))
    elif name == "instruction" and not source_field:
        turns = chats.alpaca_turns(record)
    else:
        text = text_of(record, name, "--source-field")
        if name == "instruction":
            text = chats.with_input(record, text)
        fields.check_size(len(text), fields.LONGEST_EXAMPLE)
        has_system = name == "prompt" and not source_field and text_of(record, "system")
        if not (as_chat or has_system):
            return record, name, text, image
        turns = [{"role": "user", "content": text}]
    chat = chats.of_turns(record, [], turns, Counter())
    while chat.messages and chat.messages[-1]["role"] == "assistant":  # The model writes this turn.
        chat.messages.pop()
    if not chat.messages:
        raise UserError(f"{name!r} has no turn for the model to answer. Fix the record.")
    return record, name, chat, image


def read(
    name: str, as_chat: bool, source_field: str | None = None, text_field: str | None = None
) -> list[Prompt]:
    """Read all the prompts, so that a mistake is found before anything is generated."""
    names = source_field or text_field or "text", *_PROMPTS, *_IMAGES, *chats.LISTS
    headers = [[field] for field in names]
    prompts = []
    for file in list_entry(Config(), name):
        if readers.is_plain_text(file, headers):
            lines = enumerate(text_files.lines(file), 1)
            records = ((f"line {n}", {"prompt": x.rstrip("\n")}) for n, x in lines if x.strip())
            found = readers.convert(file, records, partial(_prompt, file, as_chat, None, None))
        else:
            convert = partial(_prompt, file, as_chat, source_field, text_field)
            found = readers.read(file, readers.Reading(headers), convert)
        is_table = file.format in (".csv", ".tsv", ".txt")
        for place, (record, *parts) in found:
            if not is_table or "".join(record.values()).strip():  # An empty row is saved as ",,".
                prompts.append(Prompt(f"{file}, {place}", record, *parts))
    if not prompts:
        raise UserError(f"there is no prompt in {name}; give another file as --prompts.")
    if used := sorted({repr(prompt.field) for prompt in prompts if prompt.field}):
        say(f"The prompts are read from {' and '.join(used)}.", aside=True)
    return prompts


def with_completion(record: Record, completion: str) -> bytes:
    """Return `record` as a line of JSON with a completion. An earlier completion is renamed."""
    name = "completion"
    while name in record:
        name = f"given_{name}"
    kept = {name: record["completion"]} if "completion" in record else {}
    text = json.dumps(record | kept | {"completion": completion}, ensure_ascii=False, default=str)
    return f"{fields.encodable(text)}\n".encode()


def references(record: Record, target_field: str | None = None) -> list[str]:
    """Return the right answers in a record: what training would take as its target."""
    captions = _CAPTIONS if first_of(record, *_IMAGES) else ()
    name = target_field or first_of(record, *_ANSWERS, *chats.LISTS, *captions)
    value = value_of(record, name) if name else None
    if name in ("references", *chats.LISTS):  # A table has a list as a string of JSON.
        value = chats.parsed(value)
    items = value if isinstance(value, list) else [value]
    if items and isinstance(items[0], dict):
        last = chats.of_turns({}, [], items, Counter()).messages[-1]
        items = [last["content"]] if last["role"] == "assistant" else []
    texts = [text_of({"a reference": item}, "a reference") for item in items]
    texts = list(filter(str.strip, texts))
    if not texts:
        raise UserError(
            f"there is no reference in {name or 'references or target'}; the record has "
            f"{[*record]!s:.200}. Choose a field with --target-field."
        )
    return texts
