"""The file of generate.py's --prompts, and the lines that it writes."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from plaintrain.inputs import chats, readers
from plaintrain.settings import Config, UserError
from plaintrain.system import storage

_TEXTS = "prompt", "source", "prefix"
_PICTURES = "image", "file_name"


class Asked(NamedTuple):
    """One record."""

    place: str
    record: dict[str, Any]
    prompt: str | chats.Conversation
    picture: Path | None


def _asked(path: Path, place: str, record: dict[str, Any]) -> Asked:
    def first(*names: str) -> str | None:
        return next((n for n in names if readers.value_of(place, record, n) is not None), None)

    reading, name = chats.reading(Config()), first(*chats.LISTS, *_TEXTS)
    at = first(*_PICTURES)
    picture = path.parent / readers.text_of(place, record, at, reading) if at else None
    if name in chats.LISTS or isinstance(name and readers.value_of(place, record, name), list):
        turns = {"messages": readers.value_of(place, record, str(name)), "completion": None}
        own = chats.conversation(place, readers.without_added_nulls(path, record | turns), reading)
        while own.messages and own.messages[-1]["role"] == "assistant":  # That is the one to write.
            own.messages.pop()
        if own.messages:
            return Asked(place, record, own, picture)
    elif name or picture:
        text = readers.text_of(place, record, name, reading) if name else "<CAPTION>"
        return Asked(place, record, text, picture)
    raise UserError(
        f"{place}: a record needs a 'prompt', a 'source' or 'messages', and has {[*record]!s:.200}."
    )


def read(name: str) -> list[Asked]:
    """All of them, so that a fault is found before anything is generated."""
    path, headers = storage.locate(name), [[field] for field in (*_TEXTS, *_PICTURES, *chats.LISTS)]
    asked = [_asked(path, place, record) for place, record in readers.whole_records(path, headers)]
    if not asked:
        raise UserError(f"there is no prompt in {name}; give another file as --prompts.")
    return asked


def line(record: dict[str, Any], completion: str) -> bytes:
    """A completion that the record had is kept, under a longer name."""
    name = "completion"
    while name in record:
        name = f"given_{name}"
    kept = {name: record["completion"]} if "completion" in record else {}
    text = json.dumps(record | kept | {"completion": completion}, ensure_ascii=False, default=str)
    return f"{readers.encodable(text)}\n".encode()
