"""What reaches the terminal or a log: users' text as plain text, and one message for a mistake."""

import errno
import io
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any

from tqdm import tqdm

from plaintrain.settings import UserError

# A terminal obeys these: all control characters but the tab and the line feed, and bidi overrides.
_OBEYED = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# What Markdown would obey. An underscore inside a word is plain.
_MARKUP = re.compile(
    r"\\(?![^\W_])|[`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//|\w+:)|(?<=\bwww)\."
)
_SECRETS = re.compile(
    r"""(?<=://)[^/\s"@]*:[^/\s"]*@|(?<=https://)[^/\s"@]+@|(?P<url>\w)\?[\w-]+=[^\s"']*"""
    r"""|(?P<flag>--[\w-]*(?:key|token|secret|password)[= ])[^\s"]+"""
)
_NOUNS = "answer|clip|conversation|document|evaluation|example|file|frame|layer|pair|picture|head"
_NOUNS += "|image|preference|prompt|question|record|row|sequence|source|text|token|turn"


def printable(text: str) -> str:
    """`text`, with backslash escapes for what a terminal would obey or cannot encode."""
    text = _OBEYED.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def as_markdown(text: str) -> str:
    """Escape `text`, so that it is one line of plain text in Markdown."""
    return printable(_MARKUP.sub(r"\\\g<0>", " ".join(text.split())))


def without_secrets(text: str) -> str:
    """Remove the passwords and queries of URLs, and the values of flags such as --api-key."""
    return _SECRETS.sub(lambda found: found["url"] or found["flag"] or "", text)


def singular(text: str) -> str:
    """One of our own lines, with "1 row" for "1 rows"."""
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
    """Print `text` at once and above any bar; `aside`, to standard error."""
    stream = sys.stderr if aside else sys.stdout
    with unless_disconnected(2 if aside else 1):
        tqdm.write(printable(text), file=stream)
        stream.flush()


def say_counts(remarks: Mapping[str, int]) -> None:
    """Print each remark, with its count in place of {}."""
    for remark, count in remarks.items():
        say(singular(remark.replace("{}", f"{count:,}", 1)))


class _Lines:
    """A file for tqdm that makes a plain line of each redrawing."""

    def write(self, text: str) -> None:
        if line := text.replace("\x1b[A", "").strip():
            with unless_disconnected(2):
                print(line, file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


def silenced() -> redirect_stdout:
    """Inside, nothing is said: it has been, or will be."""
    return redirect_stdout(io.StringIO())


def causes(error: BaseException | None) -> list[BaseException]:
    """`error`, and each that led to it."""
    return [error, *causes(error.__cause__ or error.__context__)] if error else []


def one_line(error: BaseException) -> str:
    """Return the type of `error` and the start of its message."""
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"


class Abandoned(KeyboardInterrupt):
    """Threads are still at work, which an ordinary exit would wait for."""


@contextmanager
def command() -> Iterator[None]:
    """Inside, what a user can mend ends the process with one message."""
    if not sys.stderr.isatty():
        from huggingface_hub.utils.tqdm import disable_progress_bars

        disable_progress_bars()
    try:
        yield
    except KeyboardInterrupt as error:
        say("Interrupted. The same command goes on from what is saved.", aside=True)
        (os._exit if isinstance(error, Abandoned) else sys.exit)(130)
    except Exception as error:
        is_of_a_bucket = type(error).__module__.startswith(("gcsfs", "aiohttp"))
        if not (isinstance(error, UserError | OSError) or is_of_a_bucket):
            raise
        sys.exit(printable(f"error: {'a bucket failed: ' * is_of_a_bucket}{error}"))


def progress_bar(label: str, total: int | None, **options: Any) -> tqdm:
    """A bar on a terminal. In a log, a plain line every ten seconds, and none for a short task."""
    if sys.stderr.isatty():
        if "postfix" in options:  # With the rate and the time so far, 80 columns leave it no bar.
            options["bar_format"] = "{bar} {n_fmt}/{total_fmt}, {remaining} left{postfix}"
        return tqdm(desc=label, total=total, mininterval=0.2, dynamic_ncols=True, **options)
    options |= {
        "file": _Lines(),
        "ncols": 0,
        "delay": 0 if options.get("leave", True) else 10,
    }
    return tqdm(desc=label, total=total, mininterval=10, maxinterval=60, **options)
