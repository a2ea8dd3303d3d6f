"""Read the file of generate.py's --prompts, and format the lines that it writes."""

import json
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple

from plaintrain.inputs import chats, fields, readers, text_files
from plaintrain.inputs.fields import Record, text_of, value_of
from plaintrain.inputs.files import File
from plaintrain.inputs.sources import list_entry
from plaintrain.settings import Config, UserError

_TEXTS = "prompt", "source", "prefix"
_IMAGES = "image", "file_name"


class Asked(NamedTuple):
    """One record of the file."""

    place: str
    record: Record
    prompt: str | chats.Chat
    image: Path | None


def _prompt(file: File, record: Record) -> tuple[Record, str | chats.Chat, Path | None]:
    name = fields.first_of(record, *chats.LISTS, *_TEXTS)
    image_field = fields.first_of(record, *_IMAGES)
    image = file.local.parent / text_of(record, image_field) if image_field else None
    if name and (name in chats.LISTS or isinstance(value_of(record, name), list)):
        chat = chats.of_turns(record, [], chats.listed(value_of(record, name)), Counter())
        while chat.messages and chat.messages[-1]["role"] == "assistant":  # The model writes that.
            chat.messages.pop()
        if chat.messages:
            return record, chat, image
    elif name or image:
        return record, text_of(record, name) if name else "<CAPTION>", image
    raise UserError(
        f"a record needs a 'prompt', a 'source' or 'messages', and has {[*record]!s:.200}."
    )


def read(name: str) -> list[Asked]:
    """Read all the prompts, so that a mistake is found before anything is generated."""
    headers = [[field] for field in (*_TEXTS, *_IMAGES, *chats.LISTS)]
    asked = []
    for file in list_entry(Config(), name):
        records = readers.raw_records(file, readers.Reading(headers))
        if readers.is_plain_text(file, headers):
            lines = enumerate(text_files.lines(file), 1)
            records = (
                (f"line {n}", {"prompt": text.rstrip("\n")}) for n, text in lines if text.strip()
            )
        for place, found in readers.convert(file, records, partial(_prompt, file)):
            asked.append(Asked(f"{file}, {place}", *found))
    if not asked:
        raise UserError(f"there is no prompt in {name}; give another file as --prompts.")
    return asked


def line(record: Record, completion: str) -> bytes:
    """Add a completion to `record`. One that it already has is kept under a longer name."""
    name = "completion"
    while name in record:
        name = f"given_{name}"
    kept = {name: record["completion"]} if "completion" in record else {}
    text = json.dumps(record | kept | {"completion": completion}, ensure_ascii=False, default=str)
    return f"{fields.encodable(text)}\n".encode()
