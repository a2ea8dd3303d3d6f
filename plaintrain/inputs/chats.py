"""Conversations: from the records that they are published in, to a store, to rows.

Each is stored as a pair is. Its source is all before the first target, so that conversations which
open alike are held out together, and marks say which of the rest is no target.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from data import UNSCORED
from plaintrain.inputs import pairs, parsers, pieces, readers
from plaintrain.inputs.encoder import Documents, Encoder, framed
from plaintrain.inputs.held_out import Pool
from plaintrain.inputs.readers import Reading, text_of, value_of
from plaintrain.inputs.templates import Messages, template
from plaintrain.inputs.tokenizer import Tokenizer
from plaintrain.settings import Config, UserError
from plaintrain.system.console import say, singular

PAIRED = True
rows, notes = pairs.rows, pairs.notes

LISTS = "messages", "conversations", "conversation"
ALPACA = ["instruction", "output"]
_BESIDE = "input", "history", "system", "tools", "functions", "documents", "chat_template_kwargs"
_ROLES = {"human": "user", "prompter": "user", "observation": "tool", "function": "tool"}
_ROLES |= dict.fromkeys(["gpt", "chatgpt", "bot", "model", "bard", "bing"], "assistant")
_KNOWN_ROLES = "user", "assistant", "system", "developer", "tool", "ipython"
REASONING = "reasoning_content", "thinking", "reasoning"
_MOST_CHARACTERS = 1_000_000


class Conversation(NamedTuple):
    """In transformers' layout."""

    place: str
    messages: Messages
    given: dict[str, Any]  # to the template beside them, such as "tools"


def sides(cfg: Config) -> list[str]:
    """The fields of a conversation in two lists, of which only the second is learned."""
    is_named = (cfg.source_field, cfg.target_field) != (Config.source_field, Config.target_field)
    return [cfg.source_field, cfg.target_field] if is_named else ["prompt", "completion"]


# --- From a record to transformers' layout ---


def _parsed(place: str, value: Any) -> Any:
    """Tables and APIs keep a list or an object as a string of JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            parsers.check_depth(place, value := json.loads(value))
    return value


def listed(place: str, value: Any) -> list[Any]:
    """`value` as a list, of which it may be the one item."""
    value = _parsed(place, value)
    return value if isinstance(value, list) else [value] if value else []


def _call(place: str, call: Any) -> dict[str, Any]:
    call = readers.without_nulls(_parsed(place, call), 1)
    function = value_of(place, call, "function", call)
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UserError(f"{place}: a tool call needs a 'name', and one is {call!r:.80}.")
    arguments = _parsed(place, function.get("arguments") or {})
    function = {"name": function["name"]} | function | {"arguments": arguments}
    return {"type": "function"} | (call if "function" in call else {}) | {"function": function}


def role_of(place: str, turn: Any) -> str:
    """In transformers' words. What is no turn has none."""
    role = value_of(place, turn, "role") or value_of(place, turn, "from")
    role = role.strip().lower() if isinstance(role, str) else ""
    return _ROLES.get(role, role)


def _message(place: str, turn: Any, reading: Reading) -> dict[str, Any]:
    if not (role := role_of(place, turn)):
        raise UserError(f"{place}: a turn needs a role and a content, and one is {turn!r:.80}.")
    name = "content" if value_of(place, turn, "value") is None else "value"
    turn = {key.strip().lower(): value for key, value in turn.items() if value is not None}
    if role == "function_call":
        role, turn = "assistant", turn | {"tool_calls": turn.get(name), name: None}
    calls = listed(place, turn.pop("tool_calls", None) or turn.pop("function_call", None))
    if isinstance(parts := turn.get(name), dict) or (role == "tool" and not _is_text(place, parts)):
        content = json.dumps(parts, ensure_ascii=False, default=str)  # what a tool gave back
    elif not isinstance(parts, list):
        content = text_of(place, turn, name, reading)
    elif _is_text(place, parts):
        content = "".join(value_of(place, part, "text") for part in parts)
    else:
        raise UserError(f"{place}: a turn holds something other than text; leave it out.")
    if role not in _KNOWN_ROLES:
        reading.remarks[f"Warning: no target in {{}} turns with the role {role!r:.30}."] += 1
    if (weight := str(turn.get("weight", 1)).lower()) in ("0", "0.0", "false"):
        turn["weight"] = 0
    elif weight not in ("1", "1.0", "true"):
        reading.remarks["Warning: in {} turns, a weight that is not 0 counts as 1."] += 1
    thought = next(filter(None, map(turn.get, REASONING)), None)
    if role == "assistant" and isinstance(thought, str):
        turn = {"thinking": thought} | turn | {"reasoning_content": thought}
    message = turn | {"role": role, "content": None if calls and parts is None else content}
    return message | ({"tool_calls": [_call(place, call) for call in calls]} if calls else {})


def _is_text(place: str, parts: Any) -> bool:
    return not isinstance(parts, list) or all(
        isinstance(value_of(place, part, "text"), str) for part in parts
    )


def _of_alpaca(place: str, record: dict[str, Any], reading: Reading) -> list[Any]:
    task, answer, more = (text_of(place, record, name, reading) for name in (*ALPACA, "input"))
    history = listed(place, value_of(place, record, "history"))
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise UserError(f"{place}: 'history' must be a list of [question, answer]. Mend it.")
    return [
        {"role": role, "content": content}
        for pair in [*history, ["\n\n".join(filter(str.strip, [task, more])), answer]]
        for role, content in zip(["user", "assistant"], pair, strict=True)
    ]


def conversation(place: str, record: dict[str, Any], reading: Reading) -> Conversation:
    """That of a record. The last two fields to read are the `sides`."""

    def field(name: str) -> Any:
        return _parsed(place, value_of(place, record, name))

    parsers.check_depth(place, record)
    prompt, turns = map(field, [*reading.fields][-2:])
    if not (isinstance(prompt, list) and isinstance(turns, list)):
        prompt, turns = [], next((t for t in map(field, LISTS) if t is not None), None)
    if turns is None and all(value_of(place, record, name, place) is not place for name in ALPACA):
        turns = _of_alpaca(place, record, reading)
    if not isinstance(turns, list):
        raise UserError(
            f"{place}: a conversation needs a list as 'messages' or 'conversations', or else an "
            "'instruction' and an 'output'. Mend the record."
        )
    messages = [_message(place, turn, reading) | {"weight": 0} for turn in prompt]
    messages += [_message(place, turn, reading) for turn in turns]
    if (system := text_of(place, record, "system", reading)) and messages:
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif messages[0]["content"] != system:
            reading.remarks["Warning: in {} records, a system turn overrules the 'system'."] += 1
    parsers.check_size(place, sum(len(str(m["content"])) for m in messages), _MOST_CHARACTERS)

    tools = [_parsed(place, tool) for tool in listed(place, field("tools") or field("functions"))]
    if not all(isinstance(tool, dict) for tool in tools):
        reading.remarks["Warning: the 'tools' of {} records are no JSON, and are left out."] += 1
        tools = []
    if field("functions") or any("from" in message for message in messages):  # These are bare.
        tools = [t if "function" in t else {"type": "function", "function": t} for t in tools]
    given = options if isinstance(options := field("chat_template_kwargs"), dict) else {}
    lists = {"tools": tools, "documents": listed(place, field("documents"))}
    return Conversation(place, messages, given | {k: v for k, v in lists.items() if v})


def _read(
    reading: Reading, path: Path, raw: IO[bytes], part: range | None
) -> Iterator[Conversation]:
    for place, record in readers.objects(path, raw, reading.fields, [ALPACA], part):
        yield conversation(place, readers.without_added_nulls(path, record), reading)


def reading(cfg: Config, eos: str = "") -> Reading:
    others = [name for name in (*LISTS, *ALPACA, *_BESIDE) if name not in sides(cfg)]
    return Reading(fields=dict.fromkeys([*others, *sides(cfg)]))


def records(cfg: Config, reading: Reading, parts: Sequence[readers.Span]) -> Iterator[Conversation]:
    return readers.read_spans(_read, reading, parts)


def _texts(message: dict[str, Any]) -> list[str]:
    spell = partial(json.dumps, ensure_ascii=False, default=str)
    calls = [spell(call["function"]) for call in message.get("tool_calls", ())]
    return [*(str(message[k]) for k in REASONING if k in message), message["content"] or "", *calls]


def contents(conversation: Conversation) -> tuple[list[str], str, str]:
    turns = [(message["role"], *_texts(message)) for message in conversation.messages]
    opening = list(takewhile(lambda turn: turn[0] != "assistant", turns))
    return [text for turn in turns for text in turn[1:]], repr(turns), repr(opening)


# --- From conversations to examples ---


def documents(
    cfg: Config, conversations: Iterable[Conversation], encoder: Encoder, remarks: Counter[str]
) -> Iterator[Documents]:
    """Two for each conversation that has a target."""
    own = template(encoder.tokenizer, cfg.control_tokens == "ids")
    for place, messages, given in conversations:
        encoder.remark_on([message["content"] or "" for message in messages], remarks)
        try:
            sequences = own.sequences(messages, given, remarks)
        except UserError as error:
            raise UserError(f"{place}: {error}") from error
        for ids, is_target in sequences:
            counts = np.array([first := is_target.argmax(), len(ids) - first])
            yield framed(encoder.tokenizer, ids, counts, UNSCORED * ~is_target)
        if not sequences:
            remarks["skipped {} conversations in which the assistant says nothing"] += 1


def describe(examples: pairs.Examples, rows: int) -> str:
    return f"{len(examples):,} conversations, {examples.lengths.sum():,} tokens"


def open(cfg: Config, found: pieces.Found, tokenizer: Tokenizer) -> Pool:
    """All that have a target within a row, tokenised."""
    source = str(tokenizer.chat_template)
    name = f"{source} {tokenizer.date * ('strftime_now' in source)} {sides(cfg)}"
    whole = pairs.pool(pieces.store(cfg, found, tokenizer, reading(cfg), name))
    openings = whole.content.lengths[:, 0]
    if not len(fit := np.flatnonzero(openings <= cfg.seq_len)):
        least = f"--seq-len {openings.min() + 1} or more"
        raise UserError(f"no answer in {found.files[0]} starts within a row; give {least}.")
    if skipped := len(openings) - len(fit):
        cause = f"no target within --seq-len {cfg.seq_len}"
        say(singular(f"skipped {skipped:,} conversations with {cause}"))
    examples = replace(whole.content.only(fit), is_chat=True)
    return replace(whole, content=examples, keys=whole.keys[fit], groups=whole.groups[fit])
