"""Convert a chat record, in any of the published layouts, to the messages of transformers."""

import json
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

from plaintrain.inputs import fields
from plaintrain.inputs.fields import Record, text_of, value_of
from plaintrain.inputs.templates import Message, Messages
from plaintrain.settings import UserError

LISTS = "messages", "conversations", "conversation"
ALPACA = "instruction", "output"
_REASONING = "reasoning_content", "thinking", "reasoning"
_ROLES = {"human": "user", "prompter": "user", "observation": "tool", "function": "tool"}
_ROLES |= dict.fromkeys(["gpt", "chatgpt", "bot", "model", "bard", "bing"], "assistant")
_KNOWN_ROLES = "user", "assistant", "system", "developer", "tool", "ipython"


class Chat(NamedTuple):
    """A conversation, and the template's other variables, such as "tools"."""

    messages: Messages
    options: dict[str, Any]


def parsed(value: Any) -> Any:
    """Parse a list or an object that a table or an API keeps as a string of JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    fields.check_depth(value)
    return value


def listed(value: Any) -> list[Any]:
    """Return `value` as a list. A single item becomes a list of one."""
    value = parsed(value)
    if isinstance(value, list):
        return value
    return [value] if value else []


def role_of(turn: Any) -> str:
    """Return a turn's role as transformers calls it, or "" if `turn` is not a turn."""
    role = value_of(turn, "role") or value_of(turn, "from")
    role = role.strip().lower() if isinstance(role, str) else ""
    return _ROLES.get(role, role)


def _tool_call(call: Any) -> dict[str, Any]:
    call = parsed(call)
    function = value_of(call, "function") or call
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UserError(f"a tool call needs a 'name', and one is {call!r:.80}.")
    others = {} if function is call else {k: v for k, v in call.items() if v is not None}
    function = {"name": function["name"]} | function
    function["arguments"] = parsed(function.get("arguments") or {})
    return {"type": "function"} | others | {"function": function}


def _content(turn: Record, name: str, role: str) -> str:
    value = turn.get(name)
    if not isinstance(value, list | dict):
        return text_of(turn, name)
    texts = [value_of(part, "text") for part in value]
    if isinstance(value, list) and all(isinstance(text, str) for text in texts):
        return "".join(texts)
    if isinstance(value, dict) or role == "tool":
        return json.dumps(value, ensure_ascii=False, default=str)
    raise UserError("a turn holds something other than text; leave it out.")


def _message(turn: Any, remarks: Counter[str]) -> Message:
    role = role_of(turn)
    if not role:
        raise UserError(f"a turn needs a role and a content, and one is {turn!r:.80}.")
    turn = {key.strip().lower(): value for key, value in turn.items() if value is not None}
    name = "value" if "value" in turn else "content"
    calls = turn.pop("tool_calls", None) or turn.pop("function_call", None)
    if role == "function_call":
        role = "assistant"
        calls = turn.pop(name, None)
    if role not in _KNOWN_ROLES:
        remarks[f"Warning: no target in {{}} turns with the role {role!r:.30}."] += 1
    message = turn | {"role": role, "content": _content(turn, name, role)}

    if calls := listed(calls):
        message["tool_calls"] = list(map(_tool_call, calls))
        if name not in turn:
            message["content"] = None
    thought = next(filter(None, map(turn.get, _REASONING)), None)
    if role == "assistant" and isinstance(thought, str):  # Templates know it by two names.
        message |= {"reasoning_content": thought, "thinking": thought}
    weight = str(turn.get("weight", 1)).lower()
    if weight in ("0", "0.0", "false"):
        message["weight"] = 0
    elif weight not in ("1", "1.0", "true"):
        remarks["Warning: in {} turns, a weight that is not 0 counts as 1."] += 1
    return message


def with_input(record: Record, instruction: str) -> str:
    """Append Alpaca's "input" to an instruction."""
    return "\n\n".join(filter(str.strip, [instruction, text_of(record, "input")]))


def alpaca_turns(record: Record) -> list[Any]:
    """Return the turns of a record that has an "instruction"."""
    history = listed(value_of(record, "history"))
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise UserError("'history' must be a list of [question, answer]. Fix the record.")
    last = with_input(record, text_of(record, "instruction")), text_of(record, "output")
    return [
        {"role": role, "content": content}
        for pair in [*history, last]
        for role, content in zip(["user", "assistant"], pair, strict=True)
    ]


def of_turns(record: Record, prompt: list[Any], turns: list[Any], remarks: Counter[str]) -> Chat:
    """Build a chat from `prompt`, which has no target, and `turns`, with the record's extras."""
    messages = [_message(turn, remarks) | {"weight": 0} for turn in prompt]
    messages += [_message(turn, remarks) for turn in turns]
    if messages and (system := text_of(record, "system")):
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif messages[0]["content"] != system:
            remarks["Warning: in {} records, a system turn overrules the 'system'."] += 1

    functions = value_of(record, "functions")
    tools = list(map(parsed, listed(value_of(record, "tools") or functions)))
    if not all(isinstance(tool, dict) for tool in tools):
        remarks["Warning: the 'tools' of {} records are no JSON, and are left out."] += 1
        tools = []
    # These layouts list bare functions, without the wrapper that templates expect.
    if functions or any("from" in message for message in messages):
        tools = [t if "function" in t else {"type": "function", "function": t} for t in tools]
    options = parsed(value_of(record, "chat_template_kwargs"))
    options = dict(options) if isinstance(options, dict) else {}
    lists = {"tools": tools, "documents": listed(value_of(record, "documents"))}
    chat = Chat(messages, options | {name: items for name, items in lists.items() if items})
    fields.check_size(len(repr(chat)), fields.LONGEST_EXAMPLE)
    return chat


def read(record: Record, sides: tuple[str, str], remarks: Counter[str]) -> Chat:
    """Read a chat. `sides` are the fields of the layout that has a prompt and a completion."""
    prompt, turns = (parsed(value_of(record, name)) for name in sides)
    if not (isinstance(prompt, list) and isinstance(turns, list)):
        prompt = []
        name = fields.first_of(record, *LISTS)
        turns = name and parsed(value_of(record, name))
    if turns is None and fields.has(record, *ALPACA):
        turns = alpaca_turns(record)
    if not isinstance(turns, list):
        raise UserError(
            "a conversation needs a list as 'messages' or 'conversations', or else an "
            "'instruction' and an 'output'. Fix the record."
        )
    return of_turns(record, prompt, turns, remarks)


def texts(messages: Messages) -> list[str]:
    """Return every text in `messages`: reasoning, content and tool calls."""
    found = []
    for message in messages:
        found += [message.get("reasoning_content"), message["content"]]
        for call in message.get("tool_calls", ()):
            found.append(json.dumps(call["function"], ensure_ascii=False, default=str))
    return [fields.encodable(text) for text in found if text and isinstance(text, str)]
