"""Write to the terminal or a log: escape untrusted text, show progress, and report errors."""

import errno
import io
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from itertools import pairwise
from typing import Any

from tqdm import tqdm

from plaintrain.settings import UserError

# A terminal would act on these: control characters (except tab and line feed) and bidi overrides.
_CONTROL_CHARACTERS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# Markdown would treat these characters as markup. An underscore inside a word is plain text.
_MARKUP = re.compile(
    r"\\(?![^\W_])|[`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//|\w+:)|(?<=\bwww)\."
)
_SECRET_FLAG = r"--[\w-]*(?:key|token|secret|password)"
_URL_SECRETS = re.compile(r"(?<=://)[^/@]*:[^/]*@|(?<=https://)[^/@]+@|\?[\w-]+=.*")
_NOUNS = "answer|clip|conversation|document|evaluation|example|file|frame|layer|pair|head"
_NOUNS += "|image|preference|prompt|question|record|row|sequence|source|text|token|turn"


def printable(text: str) -> str:
    """Escape the characters that a terminal would act on or cannot encode."""
    text = _CONTROL_CHARACTERS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def as_markdown(text: str) -> str:
    """Escape `text`, so that it is one line of plain text in Markdown."""
    return printable(_MARKUP.sub(r"\\\g<0>", " ".join(text.split())))


def without_secrets(value: Any) -> Any:
    """Remove the passwords and queries of URLs, and the values of flags such as --api-key."""
    if isinstance(value, dict):
        return {key: without_secrets(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [
            "" if re.fullmatch(_SECRET_FLAG, str(before)) else without_secrets(item)
            for before, item in pairwise(["", *value])
        ]
    if not isinstance(value, str):
        return value
    value = re.sub(rf"(?s)^({_SECRET_FLAG}=).*", r"\1", value)
    return _URL_SECRETS.sub("", value) if "://" in value else value


def singular(text: str) -> str:
    """Turn "1 tokens" into "1 token", and likewise for the other nouns in our messages."""
    return re.sub(rf"(?<![\w,.+-])(1 (?:[a-z-]+ )?(?:{_NOUNS}))s\b", r"\1", text)


@contextmanager
def unless_disconnected(descriptor: int) -> Iterator[None]:
    """Discard the output to a terminal or a pipe that has closed, instead of failing.

    A dropped SSH connection closes the terminal, and Ctrl-C also ends the `tee` of a pipeline. In
    both cases the run still has a checkpoint to save.
    """
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EIO, errno.EPIPE):
            raise
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)


def say(text: str, *, aside: bool = False) -> None:
    """Print `text` immediately, above any progress bar. With `aside`, print to standard error."""
    stream = sys.stderr if aside else sys.stdout
    with unless_disconnected(2 if aside else 1):
        tqdm.write(printable(text), file=stream)
        stream.flush()


def say_counts(remarks: Mapping[str, int]) -> None:
    """Print each remark, with its count in place of {}."""
    for remark, count in remarks.items():
        say(singular(remark.replace("{}", f"{count:,}", 1)))


class _LogLines:
    """A file for tqdm that prints each redraw of the bar as a plain line."""

    def write(self, text: str) -> None:
        if line := text.replace("\x1b[A", "").strip():
            with unless_disconnected(2):
                print(line, file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


def silenced() -> redirect_stdout:
    """Discard standard output, for work whose messages are printed at another time."""
    return redirect_stdout(io.StringIO())


def causes(error: BaseException | None) -> list[BaseException]:
    """Return `error`, followed by the chain of exceptions that led to it."""
    return [error, *causes(error.__cause__ or error.__context__)] if error else []


def one_line(error: BaseException) -> str:
    """Return the type of `error` and the start of its message."""
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"


class Abandoned(KeyboardInterrupt):
    """Ctrl-C arrived while threads were working. An ordinary exit would wait for them."""


@contextmanager
def command() -> Iterator[None]:
    """Turn Ctrl-C, or an error that the user can fix, into one message and an exit status."""
    if not sys.stderr.isatty():
        from huggingface_hub.utils.tqdm import disable_progress_bars

        disable_progress_bars()
    try:
        yield
    except KeyboardInterrupt as error:
        say("Interrupted. Run the same command again to resume from what is saved.", aside=True)
        if isinstance(error, Abandoned):
            os._exit(130)
        sys.exit(130)
    except Exception as error:
        if type(error).__module__.startswith(("gcsfs", "aiohttp")):
            sys.exit(printable(f"error: a bucket failed: {error}"))
        if isinstance(error, UserError | OSError):
            sys.exit(printable(f"error: {error}"))
        raise


def progress_bar(label: str, total: int | None, **options: Any) -> tqdm:
    """Return a progress bar. In a log file, it prints a plain line every ten seconds instead.

    With `leave=False`, a task that takes less than ten seconds prints nothing to a log file.
    """
    if sys.stderr.isatty():
        if "postfix" in options:  # Drop the speed and elapsed time, so the bar fits in 80 columns.
            options["bar_format"] = "{bar} {n_fmt}/{total_fmt}, {remaining} left{postfix}"
        return tqdm(desc=label, total=total, mininterval=0.2, dynamic_ncols=True, **options)
    options |= {
        "file": _LogLines(),
        "ncols": 0,
        "delay": 0 if options.get("leave", True) else 10,
    }
    return tqdm(desc=label, total=total, mininterval=10, maxinterval=60, **options)
