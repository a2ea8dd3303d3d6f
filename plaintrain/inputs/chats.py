"""Conversations: from the records that they are published in, to a store, to rows.

Each is stored as a pair is. Its source is all before the first target, so that conversations which
open alike are held out together, and marks say which of the rest is no target.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from config import Config, UserError
from data import UNSCORED
from plaintrain.inputs import pairs, parsers, pieces, readers, spans, templates
from plaintrain.inputs.encoder import Documents, Encoder, framed
from plaintrain.inputs.held_out import Pool
from plaintrain.inputs.readers import Reading, text_of, value_of
from plaintrain.inputs.tokenizer import Tokenizer
from plaintrain.system.console import say

PAIRED = True
rows, notes = pairs.rows, pairs.notes

LISTS = "messages", "conversations", "conversation"
ALPACA = ["instruction", "output"]
FIELDS: dict[str, str | None] = dict.fromkeys([*LISTS, *ALPACA, "input", "system", "tools"])
_ROLES = {"human": "user", "prompter": "user", "gpt": "assistant", "chatgpt": "assistant"}
_ROLES |= dict.fromkeys(["bot", "model", "bard", "bing"], "assistant")
_MOST_CHARACTERS = 1_000_000


class Conversation(NamedTuple):
    """In transformers' layout."""

    place: str
    messages: templates.Messages
    tools: list[Any] | None


def _message(place: str, turn: Any, how: Reading) -> dict[str, Any]:
    role = value_of(place, turn, "role") or value_of(place, turn, "from")
    name = "content" if value_of(place, turn, "value") is None else "value"
    is_whole = isinstance(role, str) and {name, "tool_calls"} & {key.lower() for key in turn}
    if not is_whole:
        raise UserError(f"{place}: a turn needs a role and a content, and one is {turn!r:.80}.")
    parts, role = value_of(place, turn, name), role.strip().lower()
    if not isinstance(parts, list):
        content = text_of(place, turn, name, how)
    elif all(isinstance(value_of(place, part, "text"), str) for part in parts):
        content = "".join(value_of(place, part, "text") for part in parts)
    else:
        raise UserError(f"{place}: a turn holds something other than text; leave it out.")
    if (role := _ROLES.get(role, role)) not in ("user", "assistant", "system", "tool"):
        how.remarks[f"Warning: {{}} turns have the role {role!r:.30}, and so are no targets."] += 1
    return turn | {"role": role, "content": content}


def _messages(place: str, record: dict[str, Any], how: Reading) -> templates.Messages:
    turns = next((t for name in LISTS if (t := value_of(place, record, name)) is not None), None)
    if turns is None and all(value_of(place, record, name, place) is not place for name in ALPACA):
        task, more, answer = (
            text_of(place, record, n, how) for n in ("instruction", "input", "output")
        )
        turns = [{"role": "user", "content": "\n\n".join(filter(str.strip, [task, more]))}]
        turns += [{"role": "assistant", "content": answer}] * bool(answer.strip())
    if not isinstance(turns, list):
        raise UserError(
            f"{place}: a conversation needs a list as 'messages' or 'conversations', or else an "
            "'instruction' and an 'output'. Mend the record."
        )
    messages = [_message(place, turn, how) for turn in turns]
    if (
        (system := text_of(place, record, "system", how))
        and messages
        and messages[0]["role"] != "system"
    ):
        messages.insert(0, {"role": "system", "content": system})
    parsers.check_size(place, sum(len(m["content"]) for m in messages), _MOST_CHARACTERS)
    return messages


def _read(how: Reading, path: Path, raw: IO[bytes], part: range | None) -> Iterator[Conversation]:
    for place, record in readers.objects(path, raw, FIELDS, [ALPACA], part):
        parsers.check_depth(place, record)
        tools = value_of(place, record, "tools")
        tools = tools if isinstance(tools, list) else None
        yield Conversation(place, _messages(place, record, how), tools)


def reading(cfg: Config, eos: str = "") -> Reading:
    """What to take from a file."""
    return Reading(fields=FIELDS)


def records(cfg: Config, reading: Reading, parts: Sequence[spans.Span]) -> Iterator[Conversation]:
    """Each conversation."""
    return spans.records(_read, reading, parts)


def contents(conversation: Conversation) -> tuple[list[str], str, str]:
    """A record's texts, what its copies have too, and what its group has."""
    turns = [(message["role"], message["content"]) for message in conversation.messages]
    opening = list(takewhile(lambda turn: turn[0] != "assistant", turns))
    return [content for _, content in turns], repr(turns), repr(opening)


def documents(
    cfg: Config, conversations: Iterable[Conversation], encoder: Encoder, remarks: Counter[str]
) -> Iterator[Documents]:
    """Two for each conversation that has a target."""
    template = templates.template(encoder.tokenizer, cfg.control_tokens == "ids")
    for place, messages, tools in conversations:
        encoder.remark_on([message["content"] for message in messages], remarks)
        ids, is_target = np.zeros(0, int), np.zeros(0, bool)
        try:
            if any(message["role"] == "assistant" for message in messages):
                ids, is_target = template.scored(messages, tools)
        except UserError as error:
            raise UserError(f"{place}: {error}") from error
        is_target[:1] = False  # Nothing predicts it.
        if is_target.any():
            counts = np.array([first := is_target.argmax(), len(ids) - first])
            yield framed(encoder.tokenizer, ids, counts, UNSCORED * ~is_target)
        else:
            remarks["skipped {} conversations in which the assistant says nothing"] += 1


def describe(examples: pairs.Examples, rows: int) -> str:
    """For the summary."""
    return f"{len(examples):,} conversations, {examples.lengths.sum():,} tokens"


def open(cfg: Config, found: pieces.Found, tokenizer: Tokenizer) -> Pool:
    """All that have a target within a row, tokenised."""
    whole = pairs.pool(pieces.store(cfg, found, tokenizer, reading(cfg), tokenizer.chat_template))
    openings = whole.content.lengths[:, 0]
    if not len(fit := np.flatnonzero(openings <= cfg.seq_len)):
        least = f"--seq-len {openings.min() + 1} or more"
        raise UserError(f"no answer in {found.files[0]} starts within a row; give {least}.")
    if skipped := len(openings) - len(fit):
        say(f"skipped {skipped:,} conversations with no target within --seq-len {cfg.seq_len}")
    examples = replace(whole.content.only(fit), _is_chat=True)
    return Pool(examples, whole.keys[fit], groups=whole.groups[fit])
