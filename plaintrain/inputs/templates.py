"""A conversation through a chat template: transformers' ids, and which the assistant generates.

Those are the template's generation blocks, or else what each of its turns adds to its prompt. A
template may write a turn otherwise once others follow it, so the turn is then found again in the
whole text, by the message before it and the token that ends it.
"""

import json
import re
from bisect import bisect_left
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from plaintrain.inputs import renderer
from plaintrain.inputs.tokenizer import Tokenizer, settings_of
from plaintrain.settings import UserError

PLAIN = (
    "{% if tools %}{{ 'Tools:\\n' + tools | tojson + '\\n' }}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize + ':\\n' }}"
    "{% set thought = message.reasoning_content %}"
    "{{ '<think>' ~ thought ~ '</think>' if thought else '' }}{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    "{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)
REASONING = "reasoning_content", "thinking", "reasoning"
# Unicode keeps these three for a program's own use. The first hides a control token's spelling
# from the tokenizer, which then drops it. The others mark a place in what the template writes.
_GUARD, _OPEN, _CLOSE = "\ufdd0\ufdd1\ufdd2"
_MOST_IN_A_PROMPT = 1000  # messages: the opening, and those since the answer before
_UNSHOWN = "Warning: the chat template leaves out the {} of {{}} {}."

Messages = list[dict[str, Any]]
Span = tuple[int, int]


def with_template(tokenizer: Tokenizer) -> Tokenizer:
    """`tokenizer` with its own template, or else the plain one."""
    opening = "{{ bos_token }}" * tokenizer.bos_in_prompts
    return replace(tokenizer, chat_template=tokenizer.chat_template or opening + PLAIN)


def _marked(message: dict[str, Any], number: int) -> dict[str, Any]:
    """With its number at a word's start, where no template trims or tests its content."""
    text = message["content"]
    found = re.search(r"(?<!\S)\w", text) or re.search(r"\S\s*\Z", text)
    if not found:
        return message
    at = found.start()
    return message | {"content": f"{text[:at]}{_OPEN}{number}{_CLOSE}{text[at:]}"}


def _agreeing(prompt: str, text: str) -> int:
    """How far `text` starts as `prompt` does. Two tags that only open alike do not agree."""
    if text.startswith(prompt):
        return len(prompt)
    return len(re.sub(r"<[^\s<>]{0,40}\Z", "", commonprefix([prompt, text])))  # noqa: RUF071


def _shows(text: str, part: Any) -> list[bool]:
    """Whether `text` has the first word of `part`, and its last. Nothing for an empty one."""
    words = re.sub("</?think>", " ", str(part or "")).split()
    return [word in text for word in words[:1] + words[-1:]]


def _with_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    """Under both names that templates know it by, as transformers has it."""
    thought = next(filter(None, map(message.get, REASONING)), None)
    is_said = message["role"] == "assistant" and isinstance(thought, str)
    return {"thinking": thought} | message | {"reasoning_content": thought} if is_said else message


def _spellings(messages: Messages) -> list[Messages]:
    """Templates differ in how they take a call's arguments, and no content beside it."""

    def as_string(call: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(given := call["function"]["arguments"], str):
            given = json.dumps(given, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": given}}

    if not any("tool_calls" in m for m in messages):
        return [messages]
    strings = [
        m | {"tool_calls": [*map(as_string, m["tool_calls"])]} if "tool_calls" in m else m
        for m in messages
    ]
    return [
        each
        for turns in (messages, strings)
        for each in (turns, [m | {"content": m["content"] or ""} for m in turns])
    ]


class _Endings(NamedTuple):
    """What a template writes after a plain answer."""

    last: str = ""  # up to the token that ends the last one,
    trailer: str = ""  # and after that
    earlier: str = ""  # up to the token that ends another, or else up to the next message


class Template:
    """The template of `tokenizer`. Control tokens inside a message stay text, unless `as_ids`."""

    def __init__(self, tokenizer: Tokenizer, as_ids: bool = False) -> None:
        tokenizer = with_template(tokenizer)
        named = {k: v for k, v in settings_of(tokenizer).items() if k.endswith("_token") and v}
        self._tokens = {k: v["content"] if isinstance(v, dict) else v for k, v in named.items()}
        self._source, self._date = str(tokenizer.chat_template), tokenizer.date

        layout = json.loads(tokenizer.backend.to_str())
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(layout))
        controls = [token for token in layout["added_tokens"] if token["special"]]
        self._controls = tuple(sorted((t["content"] for t in controls), key=len, reverse=True))
        self._control = re.compile("|".join(map(re.escape, self._controls)))
        self._as_ids = as_ids
        for token in controls:
            token["normalized"] = False
        drop = {"type": "Replace", "pattern": {"String": _GUARD}, "content": ""}
        steps = list(filter(None, [drop, layout["normalizer"]]))
        layout["normalizer"] = {"type": "Sequence", "normalizers": steps}
        self._guarded = tokenizers.Tokenizer.from_str(json.dumps(layout))

    def _as_text(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._as_text, value))
        if not isinstance(value, str):
            return value
        text = re.sub("[\ud800-\udfff\ufdd0-\ufdd2]", "\ufffd", value)
        return text if self._as_ids else self._control.sub(lambda m: _GUARD.join(m[0]), text)

    def _render(self, messages: Messages, given: dict[str, Any], prompting: bool = False) -> str:
        values = {"tools": None, "documents": None, **self._tokens, **given, "messages": messages}
        values |= {"add_generation_prompt": prompting, "_date": self._date}
        try:
            return renderer.render(self._source, values)
        except renderer.Refusal as error:
            raise UserError(f"the chat template {error}.") from error

    def _rendered(self, messages: Messages, given: dict[str, Any]) -> tuple[Messages, str]:
        """In the first spelling that the template takes, without writing a None for a null."""
        found, errors = [], []
        for each in _spellings(list(map(_with_reasoning, messages))):
            try:
                found.append((each, self._render(each, given)))
            except UserError as error:
                if "refuses" not in str(error):
                    raise
                errors.append(error)
        if not found:
            raise errors[-1]
        return min(found, key=lambda pair: pair[1].count("None"))

    def _encode(self, text: str) -> tokenizers.Encoding:
        return (self._guarded if _GUARD in text else self._backend).encode(text)

    def prompt(self, messages: Messages, given: dict[str, Any] | None = None) -> list[int]:
        """The ids after which the assistant answers."""
        messages, rest = self._as_text([messages, given or {}])
        return self._encode(self._render(self._rendered(messages, rest)[0], rest, True)).ids

    # --- Where the assistant's turns lie ---

    @cached_property
    def _endings(self) -> _Endings:
        roles = enumerate(["user", "assistant"] * 2)
        with suppress(UserError):
            text = self._render([{"role": r, "content": f"{_OPEN}{n}"} for n, r in roles], {})
            between, last = (text.partition(f"{_OPEN}{n}")[2].partition(_OPEN)[0] for n in (1, 3))
            own, other = (
                each[: found.end()] if (found := self._control.search(each)) else each
                for each in (last, between)
            )
            both = own + self._tokens["eos_token"]  # One may close the text, and one the turn.
            if last.startswith(both) and between.startswith(both):
                own = other = both
            return _Endings(own.rstrip(), last[len(own.rstrip()) :], other)
        return _Endings()

    def _last_control(self, text: str) -> str:
        return next((each for each in self._controls if text.endswith(each)), "")

    def turn_end(self) -> int | None:
        """The id of the control token that ends an answer, if one does."""
        last, _, earlier = self._endings
        return self._backend.token_to_id(self._last_control(last or earlier) or _OPEN)

    def _blocks(self, messages: Messages, given: dict[str, Any], text: str) -> list[Span]:
        """The template's generation blocks, if it has any."""
        if "endgeneration" not in self._source:
            return []
        parts = self._render(messages, given | {"_marks": _OPEN}).split(_OPEN)
        ends = np.cumsum(list(map(len, parts))).tolist()
        return list(zip(ends[:-1:2], ends[1::2], strict=False)) if "".join(parts) == text else []

    def _places(self, messages: Messages, given: dict[str, Any], text: str) -> dict[int, int]:
        """For each other message that the template shows, a place inside it."""
        marked = [m if m["role"] == "assistant" else _marked(m, n) for n, m in enumerate(messages)]
        with suppress(UserError):
            parts = re.split(rf"{_OPEN}(\d+){_CLOSE}", self._render(marked, given))
            if "".join(parts[::2]) == text:
                ends = np.cumsum(list(map(len, parts[::2]))).tolist()
                return dict(zip(map(int, parts[1::2]), ends, strict=False))
        return {}

    def _end(self, text: str, said: str, start: int, limit: int | None) -> int:
        """Of the turn from `start`, which is `said` as the last one, and ends before `limit`."""
        if text.startswith(said, start):
            return start + len(said)
        earlier = self._endings.earlier
        closing = {self._last_control(said) or said[-16:], self._last_control(earlier)} - {""}
        find = text.rfind if limit else text.find
        ends = [at + len(each) for each in closing if (at := find(each, start, limit)) >= 0]
        if not ends and earlier and (at := find(earlier, start, limit)) >= 0:
            ends = [at]
        if not ends:
            raise UserError("the chat template rewrites the answers, so they cannot be found.")
        return max(ends) if limit else min(ends)

    def _added(
        self, messages: Messages, given: dict[str, Any], text: str, places: dict[int, int]
    ) -> list[Span]:
        """What each turn adds. Its prompt skips the middle, or time would grow as a square."""
        turns = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        placed, spans, end, (closing, trailer, _) = sorted(places), [], 0, self._endings
        for number in turns:
            if not placed or placed[0] > number:
                before, at, mark = messages[:number], 0, _OPEN
            else:
                known = placed[bisect_left(placed, number) - 1]
                since = turns[max(bisect_left(turns, known) - 1, 0)]
                kept = [*range(turns[0]), *range(since, number)]
                before = [_marked(messages[n], 0) if n == known else messages[n] for n in kept]
                at, mark = places[known], f"{_OPEN}0{_CLOSE}"
            if len(before) > _MOST_IN_A_PROMPT:
                raise UserError(f"over {_MOST_IN_A_PROMPT:,} turns lead to one answer; split it.")
            whole = self._render([*before, messages[number]], given).rpartition(mark)[2]
            if number:
                prompt = self._render(before, given, True).rpartition(mark)[2]
            else:  # Few templates take no message at all.
                prompt = whole[: max(whole.rfind((messages[0]["content"] or "").strip()), 0)]
            start = at + _agreeing(prompt, text[at : at + len(prompt)])
            if start < end:  # The prompt has the turn before as the last, and so has it otherwise.
                header = prompt.rpartition(closing or _OPEN)[2]
                start = end + _agreeing(header, text[end : end + len(header)])
            said = whole[_agreeing(prompt, whole) :].removesuffix(trailer)
            if number == len(messages) - 1:
                end = len(text.removesuffix(trailer))
            else:
                end = self._end(text, said, start, places.get(number + 1))
            spans.append((start, end))
        return spans

    def _closed(self, text: str, start: int, end: int) -> Span:
        """With the control token that follows, unless one ends it already."""
        closing = self._control.search(text, end)
        is_open = not text[start:end].rstrip().endswith(self._controls)
        if start < end and is_open and closing and not text[end : closing.start()].strip():
            end = closing.end()
        return start, end

    # --- Targets ---

    def _is_scored(self, turn: dict[str, Any], said: str, remarks: Counter[str]) -> bool:
        """Whether a turn that is written as `said` is to be learned."""
        thought, _, content = (turn["content"] or "").rpartition("</think>")
        thought = turn.get("reasoning_content") or thought
        calls = [call["function"]["name"] for call in turn.get("tool_calls", ())]
        if not all(name in said for name in calls):
            remarks[_UNSHOWN.format("tool calls", "turns, and no target is left there")] += 1
            return False
        for name, part in ("reasoning", thought), ("text", content):
            if not all(_shows(said, part)):
                remarks[_UNSHOWN.format(name, "turns")] += 1
        if not (calls or any(_shows(said, content) + _shows(said, thought))):
            remarks["There is no target in {} empty answers."] += 1
            return False
        return turn.get("weight") != 0

    def scored(
        self, messages: Messages, given: dict[str, Any] | None = None, remarks: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and which are targets. `given` is for the template too, such as "tools"."""
        messages, rest = self._as_text([messages, given or {}])
        messages, text = self._rendered(messages, rest)
        remarks = Counter() if remarks is None else remarks
        turns = [message for message in messages if message["role"] == "assistant"]
        blocks, places = self._blocks(messages, rest, text), self._places(messages, rest, text)
        spans = blocks if len(blocks) == len(turns) else self._added(messages, rest, text, places)

        encoding = self._encode(text)
        starts, ends = np.array(encoding.offsets, int).reshape(-1, 2).T

        def within(each: list[Span]) -> np.ndarray:
            inside = np.zeros(len(encoding), bool)
            for start, end in (self._closed(text, *span) for span in each if span[0] < span[1]):
                inside[ends.searchsorted(start, "right") : starts.searchsorted(end)] = True
            return inside

        both = zip(turns, spans, strict=True)
        learned = [at for turn, at in both if self._is_scored(turn, text[slice(*at)], remarks)]
        is_target = within(learned) & within(blocks or spans)

        for number, message in enumerate(messages):
            role, content = message["role"], message["content"]
            if role != "assistant" and number not in places and not all(_shows(text, content)):
                remarks[_UNSHOWN.format("text", f"turns with the role {role!r:.30}")] += 1
        for name in {"tools", "documents"} & rest.keys():
            if self._render(messages, rest | {name: None}) == text:
                remarks[_UNSHOWN.format(name, "conversations")] += 1
        return np.array(encoding.ids, np.uint32), is_target


template = lru_cache(maxsize=2)(Template)
