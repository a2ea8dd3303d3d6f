"""Jinja for chat templates, in a process of its own: a template is a stranger's program.

Its sandbox keeps it from files, but only the system can bound its time and memory. This file is
also that process's script, so it imports nothing of ours.
"""

import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2.sandbox

# What a template may take: so much, and so much more for each byte of the conversation.
_SECONDS, _SECONDS_A_BYTE = 3, 2e-6
_CHARACTERS, _CHARACTERS_A_BYTE = 100_000, 20
_BYTES = 2**30
_TURNS = threading.Lock()


class Refusal(Exception):
    """Why a template gives no text."""


# --- In its own process ---


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@cache
def _compiled(source: str) -> jinja2.Template:
    """With what transformers gives a template. A generation block lies between two `_marks`."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters |= {"tojson": _to_json, "between": lambda text, mark: f"{mark}{text}{mark}"}
    sandbox.globals["raise_exception"] = _raise
    source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1filter between(_marks)", source)
    return sandbox.from_string(re.sub(r"(\{%[-+]?\s*end)generation\b", r"\1filter", source))


def _answer(source: str, content: bytes) -> tuple[str, str]:
    """A text, or else a cause."""
    signal.setitimer(signal.ITIMER_PROF, _SECONDS + _SECONDS_A_BYTE * len(content))  # It kills.
    most, parts, size = _CHARACTERS + _CHARACTERS_A_BYTE * len(content), [], 0
    try:
        date = (values := json.loads(content))["_date"]
        now = datetime.fromisoformat(date) if date else datetime.now()
        for part in _compiled(source).generate(values, strftime_now=now.strftime):
            parts.append(part)
            if (size := size + len(part)) > most:
                return "", f"writes more than {most:,} characters for this conversation"
        return "".join(parts), ""
    except MemoryError:
        return "", f"takes more than {_BYTES // 2**30} GiB of memory"
    except jinja2.TemplateSyntaxError as error:
        return "", f"is not valid ({error!s:.300})"
    except Exception as error:  # A template is a program, and may fail in any way.
        return "", f"refuses this conversation ({error!s:.300})"


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(ValueError):  # It has a lower limit already.
        resource.setrlimit(resource.RLIMIT_DATA, (_BYTES, _BYTES))
    with suppress(BrokenPipeError, ValueError):  # Its parent has ended.
        for source in sys.stdin.buffer:
            sys.stdout.write(
                json.dumps(_answer(json.loads(source), sys.stdin.buffer.readline())) + "\n"
            )
            sys.stdout.flush()


# --- In the process that asks ---


@cache
def _process(parent: int) -> Any:
    command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe)


def render(source: str, values: dict[str, Any]) -> str:
    """What the template `source` writes on the `_date` among its `values`, or else now."""
    with _TURNS:
        process, line = _process(os.getpid()), b""
        try:
            process.stdin.write(
                f"{json.dumps(source)}\n{json.dumps(values, default=str)}\n".encode()
            )
            process.stdin.flush()
            line = process.stdout.readline()
        finally:
            if not line:
                process.kill()
                process.communicate()
                _process.cache_clear()
    text, cause = json.loads(line) if line else ("", f"does not end within {_SECONDS} seconds")
    if cause:
        raise Refusal(cause)
    return text


if __name__ == "__main__":
    _serve()
