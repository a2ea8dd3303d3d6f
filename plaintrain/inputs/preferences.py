"""Read a record that has several answers to one prompt, such as a chosen and a rejected one."""

from collections import Counter
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

from plaintrain.inputs import chats, fields
from plaintrain.inputs.chats import Chat
from plaintrain.inputs.fields import Record, text_of, value_of
from plaintrain.settings import UserError


def _turns(record: Record, name: str) -> list[Any]:
    """Return the messages in a field, or none if it holds text, even text that is JSON."""
    value = value_of(record, name)
    turns = chats.listed(value)
    is_turn = turns and chats.role_of(turns[0]) and fields.first_of(turns[0], "content", "value")
    return turns if is_turn or isinstance(value, list) else []


def is_chat(record: Record, names: Sequence[str]) -> bool:
    """Return whether the record goes through the chat template: it has messages or a "system"."""
    return fields.has(record, "system") or any(_turns(record, name) for name in names)


def _as_chats(record: Record, names: Sequence[str], remarks: Counter[str]) -> list[Chat]:
    """Return a chat for each answer. A field of plain text counts as one message.

    Many data sets repeat the prompt's messages in each answer, so shared turns join the prompt.
    """
    prompt = _turns(record, names[0])
    answers = [
        _turns(record, name) or [{"role": "assistant", "content": text_of(record, name)}]
        for name in names[1:]
    ]
    if chats.role_of(answers[0][0]) != "assistant":
        shared = []
        for turns in zip(*(answer[:-1] for answer in answers), strict=False):
            if turns.count(turns[0]) < len(turns):
                break
            shared.append(turns[0])
        prompt = shared if shared[: len(prompt)] == prompt else prompt + shared
        answers = [answer[len(shared) :] for answer in answers]
    elif not prompt:
        prompt = [{"role": "user", "content": text_of(record, names[0], "--source-field")}]
    return [chats.of_turns(record, prompt, answer, remarks) for answer in answers]


def read(record: Record, names: Sequence[str], remarks: Counter[str]) -> list[Any]:
    """Return a chat or a (prompt, answer) pair for each answer. `names` start with the prompt's."""
    if missing := [name for name in names[1:] if not fields.has(record, name)]:
        raise UserError(f"there is no answer in {missing[0]!r}. Every record needs one.")
    if is_chat(record, names):
        return _as_chats(record, names, remarks)
    answers = [text_of(record, name) for name in names[1:]]
    # Without a prompt, the answers are whole dialogues, as in Anthropic's HH. Like TRL, we take
    # their common prefix as the prompt.
    shared = commonprefix(answers).removesuffix(" ")  # noqa: RUF071
    if fields.has(record, names[0]) or "\n" not in shared.strip():
        return [(text_of(record, names[0], "--source-field"), answer) for answer in answers]
    return [(shared, answer.removeprefix(shared)) for answer in answers]
