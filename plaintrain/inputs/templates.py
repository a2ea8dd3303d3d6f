"""A conversation through a tokenizer's chat template: its ids, and which of them are targets."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from typing import Any

import numpy as np
import tokenizers

from config import UserError
from plaintrain.inputs import renderer
from plaintrain.inputs.tokenizer import Tokenizer, _settings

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
        named = {k: v for k, v in _settings(tokenizer).items() if k.endswith("_token") and v}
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
