"""Apply a chat template, and find the tokens that the assistant would generate.

An answer is the text that a turn adds to its prompt. Some templates write a turn differently once
other turns follow it, for example by dropping its reasoning. A new sequence starts there, so that
every answer is learned exactly as it would be generated.
"""

import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from plaintrain.inputs import fields, renderer
from plaintrain.inputs.tokenizer import Tokenizer, settings_of
from plaintrain.settings import UserError

# The template of a tokenizer that has none.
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
# Unicode reserves these two characters for a program's own use. _GUARD hides a special token's
# spelling from the tokenizer, which then drops the guard. _MARK surrounds a generation block.
_GUARD, _MARK = "\ufdd0\ufdd1"
_LEFT_OUT = "Warning: the chat template leaves out the {} of {{}} {}."

Message = dict[str, Any]
Messages = list[Message]


class _Rejected(UserError):
    """The template raised an error for these messages, and may accept others."""


class _Rendered(NamedTuple):
    """A rendered text, and the start and end of each answer in it, by the index of its message."""

    text: str
    spans: dict[int, tuple[int, int]]


class _Endings(NamedTuple):
    """What a template writes after an answer."""

    token: str = ""  # the special token at which the assistant stops
    trailer: str = ""  # what follows that token at the end of the text
    is_next_role: bool = False  # whether the token is really the start of the user's next turn


def with_template(tokenizer: Tokenizer) -> Tokenizer:
    """Give `tokenizer` the plain template if it has none."""
    opening = "{{ bos_token }}" if tokenizer.bos_in_prompts else ""
    return replace(tokenizer, chat_template=tokenizer.chat_template or opening + PLAIN)


def _shared_length(prompt: str, text: str) -> int:
    """Return the length of the common prefix. If it ends inside a tag, leave that tag out."""
    if text.startswith(prompt):
        return len(prompt)
    return len(re.sub(r"<[^\s<>]{0,40}\Z", "", commonprefix([prompt, text])))  # noqa: RUF071


def _edge_words_in(part: str | None, text: str) -> list[bool]:
    """Return whether the first and the last word of `part` are in `text`, or [] if it has none."""
    words = re.sub("</?think>", " ", part or "").split()
    return [word in text for word in words[:1] + words[-1:]]


def _with_string_arguments(message: Message) -> Message:
    """Spell the arguments of a message's tool calls as JSON, which some templates require."""
    message = json.loads(json.dumps(message, default=str))
    for function in (call["function"] for call in message.get("tool_calls", ())):
        if not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return message


class Template:
    """A tokenizer's chat template.

    A special token that is spelled inside a message stays ordinary text, unless `as_ids` is set.
    """

    def __init__(self, tokenizer: Tokenizer, as_ids: bool = False) -> None:
        tokenizer = with_template(tokenizer)
        self._source = str(tokenizer.chat_template)
        self._as_ids = as_ids
        self._variables: dict[str, Any] = {
            "tools": None,
            "documents": None,
            "_date": tokenizer.date,
        }
        for name, token in settings_of(tokenizer).items():
            if name.endswith("_token") and token:
                self._variables[name] = token["content"] if isinstance(token, dict) else token

        config = json.loads(tokenizer.backend.to_str())
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(config))
        specials = [token for token in config["added_tokens"] if token["special"]]
        spellings = sorted((token["content"] for token in specials), key=len, reverse=True)
        self._special_pattern = re.compile("|".join(map(re.escape, spellings)))
        self._special_tokens = tuple(spellings)

        # This second tokenizer drops the guards, but only after it has matched the special tokens.
        for token in specials:
            token["normalized"] = False
        drop_guards = {"type": "Replace", "pattern": {"String": _GUARD}, "content": ""}
        steps = list(filter(None, [drop_guards, config["normalizer"]]))
        config["normalizer"] = {"type": "Sequence", "normalizers": steps}
        self._guarded_backend = tokenizers.Tokenizer.from_str(json.dumps(config))

    # --- Rendering ---

    def _guarded(self, value: Any) -> Any:
        """Hide the special tokens in every string of `value`, by putting guards inside them."""
        if isinstance(value, dict):
            return {self._guarded(key): self._guarded(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._guarded, value))
        if not isinstance(value, str):
            return value
        text = re.sub("[\ud800-\udfff\ufdd0\ufdd1]", "\ufffd", value)
        return (
            text if self._as_ids else self._special_pattern.sub(lambda m: _GUARD.join(m[0]), text)
        )

    def _render(self, messages: Messages, options: dict[str, Any], **more: Any) -> str:
        variables = self._variables | options | {"add_generation_prompt": False} | more
        text, cause = renderer.render(self._source, variables | {"messages": messages})
        if cause:
            error = _Rejected if cause.startswith("rejects") else UserError
            raise error(f"the chat template {cause}.")
        return text

    def _in_accepted_form(self, messages: Messages, options: dict[str, Any]) -> Messages:
        """Return `messages` with their tool calls in a form that this template accepts.

        Templates differ: arguments may be an object or JSON text, and empty content None or "".
        """
        if not any("tool_calls" in message for message in messages):
            return messages
        accepted = []
        for turns in messages, list(map(_with_string_arguments, messages)):
            for form in turns, [turn | {"content": turn["content"] or ""} for turn in turns]:
                with suppress(_Rejected):
                    accepted.append((self._render(form, options).count("None"), form))
        # Prefer the form that prints "None" least. If all are rejected, the caller gets the error.
        return min(accepted, key=lambda pair: pair[0])[1] if accepted else form

    def _encode(self, text: str) -> tokenizers.Encoding:
        return (self._guarded_backend if _GUARD in text else self._backend).encode(text)

    def prompt(self, messages: Messages, options: dict[str, Any] | None = None) -> list[int]:
        """Return the ids of the prompt, after which the assistant would answer."""
        messages, variables = self._guarded([messages, options or {}])
        messages = self._in_accepted_form(messages, variables)
        return self._encode(self._render(messages, variables, add_generation_prompt=True)).ids

    # --- Finding the answers ---

    @cached_property
    def _endings(self) -> _Endings:
        """Find how the template ends an answer, by rendering two exchanges of placeholders."""
        roles = enumerate(["user", "assistant"] * 2)
        try:
            text = self._render([{"role": role, "content": f"{_MARK}{n}"} for n, role in roles], {})
        except _Rejected:
            return _Endings()
        # Take the text that follows the first answer, and the text that follows the last answer.
        earlier, last = (text.partition(f"{_MARK}{n}")[2].partition(_MARK)[0] for n in (1, 3))
        found = self._special_pattern.search(last)
        if not found:
            found = self._special_pattern.search(earlier)
            return _Endings(found[0], is_next_role=True) if found else _Endings()
        with_eos = last[: found.end()] + self._variables["eos_token"]
        if last.startswith(with_eos) and earlier.startswith(with_eos):
            return _Endings(self._variables["eos_token"], last.removeprefix(with_eos))
        return _Endings(found[0], last[found.end() :])

    def turn_end(self) -> int | None:
        """Return the id of the special token that ends an answer, if there is one."""
        return self._backend.token_to_id(self._endings.token or _MARK)

    def _last_answer(self, messages: Messages, options: dict[str, Any]) -> tuple[str, int, int]:
        """Return the text of `messages`, and the start and end of what the last message adds."""
        text = self._render(messages, options)
        end = len(text.removesuffix(self._endings.trailer))
        if len(messages) == 1:  # Few templates can render a prompt without any message.
            return text, max(text.rfind((messages[0]["content"] or "").strip()), 0), end
        prompt = self._render(messages[:-1], options, add_generation_prompt=True)
        # Compare from the previous message on, because the template may move a system prompt.
        previous = (messages[-2]["content"] or "").strip()
        prompt_tail = prompt
        text_tail = text
        if previous and previous in prompt[_shared_length(prompt, text) :]:
            count = prompt.count(previous)
            prompt_tail = prompt.split(previous, count)[-1]
            text_tail = text.split(previous, count)[-1]
        start = len(text) - len(text_tail) + _shared_length(prompt_tail, text_tail)
        return text, start, end

    def _from_generation_blocks(self, marked: str, answers: list[int]) -> _Rendered | None:
        """Take the answers from {% generation %} blocks, if every answer has exactly one."""
        parts = marked.split(_MARK)
        if len(parts) != 2 * len(answers) + 1:
            return None
        ends = np.cumsum(list(map(len, parts))).tolist()
        spans = zip(ends[:-1:2], ends[1::2], strict=True)
        return _Rendered("".join(parts), dict(zip(answers, spans, strict=True)))

    def _as_one_sequence(
        self, messages: Messages, options: dict[str, Any], answers: list[int], text: str
    ) -> _Rendered | None:
        """Find all answers in `text`, or return None if the template rewrites an earlier turn.

        The first exchange stands in for the history of each turn, which keeps the time linear.
        """
        history = messages[: answers[0] + 1]
        first, start, history_end = self._last_answer(history, options)
        spans = {answers[0]: (start, history_end)}
        if not text.startswith(first[:history_end]):
            return None
        for previous, number in pairwise(answers):
            exchange = messages[previous + 1 : number + 1]
            short, start, end = self._last_answer(history + exchange, options)
            offset = spans[previous][1]
            added = short[:end].removeprefix(first[:history_end])
            if not text.startswith(added, offset):
                return None
            spans[number] = offset + start - history_end, offset + len(added)
        return _Rendered(text, spans)

    def _as_several_sequences(
        self, messages: Messages, options: dict[str, Any], answers: list[int]
    ) -> list[_Rendered]:
        """Render the chat up to each answer. A text replaces the previous text if it extends it."""
        texts: list[_Rendered] = []
        previous = _MARK  # No rendered text starts with this character.
        for number in answers:
            text, start, end = self._last_answer(messages[: number + 1], options)
            if self._endings.is_next_role and number + 1 < len(messages):
                text += self._endings.token
            spans = texts.pop().spans if text.startswith(previous) else {}
            texts.append(_Rendered(text, spans | {number: (start, end)}))
            previous = text[:end]
        return texts

    def _texts(self, messages: Messages, options: dict[str, Any], marked: str) -> list[_Rendered]:
        """Return the text and the answers of each sequence. `marked` is the whole chat's text."""
        answers = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        text = marked.replace(_MARK, "")
        with suppress(_Rejected):  # A template may insist on the true history.
            whole = self._from_generation_blocks(marked, answers)
            whole = whole or self._as_one_sequence(messages, options, answers, text)
            if whole:
                return [whole]
        if len(answers) * len(text) > fields.LONGEST_RECORD:
            raise UserError(
                f"the chat template rewrites earlier turns, so these {len(answers):,} answers "
                "would each need a long sequence of their own; split the conversation."
            )
        return self._as_several_sequences(messages, options, answers)

    # --- Targets ---

    def _is_target(self, message: Message, answer: str, remarks: Counter[str]) -> bool:
        """Return whether to learn the `message` that the template wrote as `answer`."""
        calls = [call["function"]["name"] for call in message.get("tool_calls", ())]
        if not all(name in answer for name in calls):
            remarks[_LEFT_OUT.format("tool calls", "turns, and no target is left there")] += 1
            return False
        thought, _, content = (message["content"] or "").rpartition("</think>")
        shown = {
            "reasoning": _edge_words_in(message.get("reasoning_content") or thought, answer),
            "text": _edge_words_in(content, answer),
        }
        for name in shown:
            if not all(shown[name]):
                remarks[_LEFT_OUT.format(name, "turns")] += 1
        if not (calls or any(shown["reasoning"] + shown["text"])):
            remarks["There is no target in {} empty answers."] += 1
            return False
        return message.get("weight") != 0

    def _tokenize(self, text: str, spans: list[tuple[int, int]]) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids of `text`, and a mask of the tokens that overlap `spans`."""
        in_answer = np.zeros(len(text) + 1, bool)
        for start, end in spans:
            in_answer[start:end] = True
            # If the answer does not end in a special token, include the one that directly follows.
            following = self._special_pattern.search(text, end, end + 200)
            is_open = not text[start:end].rstrip().endswith(self._special_tokens)
            if is_open and following and not text[end : following.start()].strip():
                in_answer[end : following.end()] = True
        answer_chars_before = np.append(0, in_answer.cumsum())
        ids = []
        masks = []
        for part in fields.cut(text):
            encoding = self._encode(part)
            starts, ends = np.array(encoding.offsets, int).reshape(-1, 2).T
            ids.append(np.array(encoding.ids, np.uint32))
            masks.append(answer_chars_before[ends] > answer_chars_before[starts])
            answer_chars_before = answer_chars_before[len(part) :]
        return np.concatenate(ids), np.concatenate(masks)

    def sequences(
        self, messages: Messages, options: dict[str, Any] | None = None, remarks: Any = None
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the ids and the loss mask of each sequence that has a target.

        `options` are the template's other variables, such as "tools".
        """
        if not any(message["role"] == "assistant" for message in messages):
            return []
        remarks = Counter() if remarks is None else remarks
        messages, variables = self._guarded([messages, options or {}])
        messages = self._in_accepted_form(messages, variables)
        marked = self._render(messages, variables, _marks=_MARK)
        for message in messages:
            if message["role"] != "assistant" and not all(
                _edge_words_in(message["content"], marked)
            ):
                role = f"turns with the role {message['role']!r:.30}"
                remarks[_LEFT_OUT.format("text", role)] += 1
        for name in {"tools", "documents"} & variables.keys():
            if self._render(messages, variables | {name: None}, _marks=_MARK) == marked:
                remarks[_LEFT_OUT.format(name, "conversations")] += 1

        sequences = []
        for text, spans in self._texts(messages, variables, marked):
            targets = [
                (start, end)
                for number, (start, end) in spans.items()
                if self._is_target(messages[number], text[start:end], remarks)
            ]
            if targets:
                ids, mask = self._tokenize(text, targets)
                mask[:1] = False  # Nothing predicts the first token.
                sequences.append((ids, mask))
        return [(ids, mask) for ids, mask in sequences if mask.any()]


template = lru_cache(maxsize=2)(Template)
