"""Render chat templates in a separate process, because a template is untrusted code.

Jinja's sandbox keeps a template away from files, but only the operating system can limit its time
and memory. This file is also the script of that process, so it imports nothing from plaintrain.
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

# The limits for one rendering: a fixed amount, and some more for each byte of the conversation.
_SECONDS = 3
_SECONDS_PER_BYTE = 2e-6
_CHARACTERS = 100_000
_CHARACTERS_PER_BYTE = 20

_MEMORY_BYTES = 2**30
_LOCK = threading.Lock()


# --- In the separate process ---


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@cache
def _compile(source: str) -> jinja2.Template:
    """Compile a template as transformers does. Its generation blocks get `_marks` on both sides."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters |= {"tojson": _to_json, "between": lambda text, mark: f"{mark}{text}{mark}"}
    sandbox.globals["raise_exception"] = _raise
    source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1filter between(_marks)", source)
    return sandbox.from_string(re.sub(r"(\{%[-+]?\s*end)generation\b", r"\1filter", source))


def _handle_request(request: bytes) -> tuple[str, str]:
    """Return the rendered text and "", or "" and the cause of the failure."""
    # When this timer of CPU time expires, its signal kills the process.
    signal.setitimer(signal.ITIMER_PROF, _SECONDS + _SECONDS_PER_BYTE * len(request))
    limit = _CHARACTERS + _CHARACTERS_PER_BYTE * len(request)
    parts = []
    size = 0
    try:
        source, variables = json.loads(request)
        now = datetime.fromisoformat(variables["_date"]) if variables["_date"] else datetime.now()
        for part in _compile(source).generate(variables, strftime_now=now.strftime):
            parts.append(part)
            size += len(part)
            if size > limit:
                return "", f"writes more than {limit:,} characters for this conversation"
        return "".join(parts), ""
    except MemoryError:
        return "", f"takes more than {_MEMORY_BYTES // 2**30} GiB of memory"
    except jinja2.TemplateSyntaxError as error:
        return "", f"is not valid ({error!s:.300})"
    except Exception as error:  # A template is a program, and may fail in any way.
        return "", f"rejects this conversation ({error!s:.300})"


def _serve() -> None:
    """Answer each line of JSON on standard input with a line of JSON on standard output."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(ValueError):  # The process has a lower limit already.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    with suppress(BrokenPipeError):  # The parent has exited.
        for request in sys.stdin.buffer:
            sys.stdout.write(json.dumps(_handle_request(request)) + "\n")
            sys.stdout.flush()


# --- In the training process ---


@cache
def _process(parent: int) -> Any:
    """Start the rendering process. The cache's key is `parent`, so a fork starts its own."""
    command = [sys.executable, "-P", __file__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def render(source: str, variables: dict[str, Any]) -> tuple[str, str]:
    """Return the rendered text and "", or "" and the cause of the failure.

    The variable `_date` is the date that the template sees as today.
    """
    with _LOCK:
        process = _process(os.getpid())
        reply = b""
        try:
            process.stdin.write(json.dumps([source, variables], default=str).encode() + b"\n")
            process.stdin.flush()
            reply = process.stdout.readline()
        finally:
            if not reply:
                process.kill()
                process.communicate()
                _process.cache_clear()
    return json.loads(reply) if reply else ("", f"does not end within {_SECONDS} seconds")


if __name__ == "__main__":
    _serve()
