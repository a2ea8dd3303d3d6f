"""Conversations: from the records that they are published in, to a store, to rows.

Each is stored as a pair is. Its source is all before the first target, so that conversations which
open alike are held out together, and marks say which of the rest is no target.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import tokenizers

from data import UNSCORED
from plaintrain.inputs import pairs, parsers, pieces, readers, renderer
from plaintrain.inputs.encoder import Documents, Encoder, framed
from plaintrain.inputs.held_out import Pool
from plaintrain.inputs.readers import Reading, text_of, value_of
from plaintrain.inputs.tokenizer import Tokenizer, settings_of
from plaintrain.settings import Config, UserError
from plaintrain.system.console import say

# --- Through the chat template ---


PLAIN = (
    "{% for message in messages %}{{ message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)
# Unicode keeps these three for a program's own use. The first hides a control token's spelling
# from the tokenizer, which then drops it. The others find an answer in what the template writes.
_GUARD, _OPEN, _CLOSE = "\ufdd0\ufdd1\ufdd2"

Messages = list[dict[str, Any]]


def with_template(tokenizer: Tokenizer) -> Tokenizer:
    """`tokenizer` with its own template, or else the plain one."""
    opening = "{{ bos_token }}" * tokenizer.bos_in_prompts
    return replace(tokenizer, chat_template=tokenizer.chat_template or opening + PLAIN)


def _marked(message: dict[str, Any], inside: bool) -> dict[str, Any]:
    """With marks around its content, or `inside` the space around that."""
    text = message["content"]
    start, end = (len(text) - len(text.lstrip()), len(text.rstrip())) if inside else (0, len(text))
    end = max(start, end)
    return message | {"content": text[:start] + _OPEN + text[start:end] + _CLOSE + text[end:]}


class Template:
    """The template of `tokenizer`. Control tokens inside a message stay text, unless `as_ids`."""

    def __init__(self, tokenizer: Tokenizer, as_ids: bool = False) -> None:
        tokenizer = with_template(tokenizer)
        named = {k: v for k, v in settings_of(tokenizer).items() if k.endswith("_token") and v}
        self._tokens = {k: v["content"] if isinstance(v, dict) else v for k, v in named.items()}
        self._source = str(tokenizer.chat_template)

        layout = json.loads(tokenizer.backend.to_str())
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(layout))
        controls = [token for token in layout["added_tokens"] if token["special"]]
        spellings = sorted((token["content"] for token in controls), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, spellings)))
        self._as_ids, self._control_ids = as_ids, {token["id"] for token in controls}
        for token in controls:
            token["normalized"] = False
        drop = {"type": "Replace", "pattern": {"String": _GUARD}, "content": ""}
        steps = list(filter(None, [drop, layout["normalizer"]]))
        layout["normalizer"] = {"type": "Sequence", "normalizers": steps}
        self._guarded = tokenizers.Tokenizer.from_str(json.dumps(layout))

    def _as_text(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._as_text(item) for key, item in value.items() if item is not None}
        if isinstance(value, list):
            return list(map(self._as_text, value))
        if not isinstance(value, str):
            return value
        text = re.sub("[\ud800-\udfff\ufdd0-\ufdd2]", "\ufffd", value)
        return text if self._as_ids else self._control.sub(lambda m: _GUARD.join(m[0]), text)

    def _render(self, messages: Messages, tools: Any, prompting: bool = False) -> str:
        given = {"messages": messages, "tools": tools, "documents": None}
        try:
            return renderer.render(
                self._source, add_generation_prompt=prompting, **given, **self._tokens
            )
        except renderer.Refusal as error:
            raise UserError(f"the chat template {error}.") from error

    def _encode(self, text: str) -> tokenizers.Encoding:
        return (self._guarded if _GUARD in text else self._backend).encode(text)

    def prompt(self, messages: Messages) -> list[int]:
        """The ids after which the assistant answers."""
        return self._encode(self._render(self._as_text(messages), None, prompting=True)).ids

    def _answers(self, messages: Messages, tools: Any, text: str) -> list[tuple[int, int]]:
        """Where the assistant's words lie in `text`, which is what `messages` are rendered as."""
        answers = [message for message in messages if message["role"] == "assistant"]
        for inside in False, True:  # If the template trims an answer, the marks must go inside.
            marked = [_marked(m, inside) if m["role"] == "assistant" else m for m in messages]
            *parts, rest = self._render(marked, tools).split(_CLOSE)
            if "".join([*parts, rest]).replace(_OPEN, "") == text and len(parts) == len(answers):
                break
        else:
            raise UserError("the chat template rewrites the answers, so they cannot be found.")
        spans, end = [], 0
        for part, answer in zip(parts, answers, strict=True):
            end += len(part) - part.count(_OPEN)
            length = len(part.rpartition(_OPEN)[2])
            if _OPEN not in part:  # Its start was left out, as earlier reasoning often is.
                same = map(str.__eq__, reversed(part), reversed(answer["content"]))
                length = sum(takewhile(bool, same))
                length = len(part[len(part) - length :].lstrip())
            spans.append((end - length, end))
        return spans

    def scored(self, messages: Messages, tools: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and which are targets: each answer, and the control token that ends it."""
        messages, tools = self._as_text(messages), self._as_text(tools)
        encoding = self._encode(text := self._render(messages, tools))
        starts, ends = np.array(encoding.offsets, int).reshape(-1, 2).T
        is_target = np.zeros(len(encoding), bool)
        answers = (message for message in messages if message["role"] == "assistant")
        for (start, end), answer in zip(self._answers(messages, tools, text), answers, strict=True):
            closing = self._control.search(text, end)
            if closing and (answer.get("tool_calls") or not text[end : closing.start()].strip()):
                end = closing.end()
            is_target[ends.searchsorted(start, "right") : starts.searchsorted(end)] |= start < end
        return np.array(encoding.ids, np.uint32), is_target

    def turn_end(self) -> int | None:
        """The id of the control token that ends an answer, if one does."""
        with suppress(UserError, IndexError):
            turns = [{"role": role, "content": "a"} for role in ("user", "assistant")]
            ids, is_target = self.scored(turns)
            return last if (last := int(ids[is_target][-1])) in self._control_ids else None
        return None


template = lru_cache(maxsize=2)(Template)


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
    messages: Messages
    tools: list[Any] | None


def _message(place: str, turn: Any, reading: Reading) -> dict[str, Any]:
    role = value_of(place, turn, "role") or value_of(place, turn, "from")
    name = "content" if value_of(place, turn, "value") is None else "value"
    is_whole = isinstance(role, str) and {name, "tool_calls"} & {key.lower() for key in turn}
    if not is_whole:
        raise UserError(f"{place}: a turn needs a role and a content, and one is {turn!r:.80}.")
    parts, role = value_of(place, turn, name), role.strip().lower()
    if not isinstance(parts, list):
        content = text_of(place, turn, name, reading)
    elif all(isinstance(value_of(place, part, "text"), str) for part in parts):
        content = "".join(value_of(place, part, "text") for part in parts)
    else:
        raise UserError(f"{place}: a turn holds something other than text; leave it out.")
    if (role := _ROLES.get(role, role)) not in ("user", "assistant", "system", "tool"):
        reading.remarks[
            f"Warning: {{}} turns have the role {role!r:.30}, and so are no targets."
        ] += 1
    return turn | {"role": role, "content": content}


def _messages(place: str, record: dict[str, Any], reading: Reading) -> Messages:
    turns = next((t for name in LISTS if (t := value_of(place, record, name)) is not None), None)
    if turns is None and all(value_of(place, record, name, place) is not place for name in ALPACA):
        task, more, answer = (
            text_of(place, record, n, reading) for n in ("instruction", "input", "output")
        )
        turns = [{"role": "user", "content": "\n\n".join(filter(str.strip, [task, more]))}]
        turns += [{"role": "assistant", "content": answer}] * bool(answer.strip())
    if not isinstance(turns, list):
        raise UserError(
            f"{place}: a conversation needs a list as 'messages' or 'conversations', or else an "
            "'instruction' and an 'output'. Mend the record."
        )
    messages = [_message(place, turn, reading) for turn in turns]
    if (
        (system := text_of(place, record, "system", reading))
        and messages
        and messages[0]["role"] != "system"
    ):
        messages.insert(0, {"role": "system", "content": system})
    parsers.check_size(place, sum(len(m["content"]) for m in messages), _MOST_CHARACTERS)
    return messages


def _read(
    reading: Reading, path: Path, raw: IO[bytes], part: range | None
) -> Iterator[Conversation]:
    for place, record in readers.objects(path, raw, FIELDS, [ALPACA], part):
        parsers.check_depth(place, record)
        tools = value_of(place, record, "tools")
        tools = tools if isinstance(tools, list) else None
        yield Conversation(place, _messages(place, record, reading), tools)


def reading(cfg: Config, eos: str = "") -> Reading:
    """What to take from a file."""
    return Reading(fields=FIELDS)


def records(cfg: Config, reading: Reading, parts: Sequence[readers.Span]) -> Iterator[Conversation]:
    """Each conversation."""
    return readers.read_spans(_read, reading, parts)


def contents(conversation: Conversation) -> tuple[list[str], str, str]:
    """A record's texts, what its copies have too, and what its group has."""
    turns = [(message["role"], message["content"]) for message in conversation.messages]
    opening = list(takewhile(lambda turn: turn[0] != "assistant", turns))
    return [content for _, content in turns], repr(turns), repr(opening)


def documents(
    cfg: Config, conversations: Iterable[Conversation], encoder: Encoder, remarks: Counter[str]
) -> Iterator[Documents]:
    """Two for each conversation that has a target."""
    own = template(encoder.tokenizer, cfg.control_tokens == "ids")
    for place, messages, tools in conversations:
        encoder.remark_on([message["content"] for message in messages], remarks)
        ids, is_target = np.zeros(0, int), np.zeros(0, bool)
        try:
            if any(message["role"] == "assistant" for message in messages):
                ids, is_target = own.scored(messages, tools)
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
    examples = replace(whole.content.only(fit), is_chat=True)
    return Pool(examples, whole.keys[fit], groups=whole.groups[fit])
