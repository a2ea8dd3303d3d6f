"""Read the fields of a record, and enforce the limits on its size and nesting."""

import json
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from plaintrain.settings import UserError

LONGEST_RECORD = 100_000_000  # characters
LONGEST_EXAMPLE = 10_000_000  # characters of a text that cannot be cut, such as a prompt or a chat
# A tokenizer needs hundreds of bytes for each character, so a longer text is cut into parts.
_LONGEST_PART = 1_000_000
_DEEPEST = 64
_MISSING: Any = object()

Record = dict[str, Any]


def some(names: Sequence[object], separator: str = ", ") -> str:
    """List the first few `names`, for a message."""
    rest = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    return separator.join(map(str, names[:5])) + rest


def check_size(characters: int, limit: int, place: str = "") -> None:
    """Raise if a record is longer than `limit`."""
    if characters > limit:
        raise UserError(
            f"{place}the record is past the limit of {limit:,} characters. "
            "Split it. Plain text in a .txt file may have any length."
        )


def check_depth(value: Any) -> None:
    """Raise if lists and objects are nested too deeply."""
    level = [value]
    for _ in range(_DEEPEST + 1):
        nested = [each for each in level if isinstance(each, dict | list)]
        level = [x for each in nested for x in (each.values() if isinstance(each, dict) else each)]
        if not level:
            return
    raise UserError(f"it is nested more than {_DEEPEST} deep, which is the limit.")


def cut(text: str) -> list[str]:
    """Cut a long text into parts, before a space where there is one."""
    parts = []
    start = 0
    while len(text) - start > _LONGEST_PART:
        limit = start + _LONGEST_PART
        space = text.rfind(" ", start + _LONGEST_PART // 2, limit)
        end = space if space > 0 else limit
        parts.append(text[start:end])
        start = end
    return [*parts, text[start:]]


def value_of(record: Any, name: str, default: Any = None) -> Any:
    """Return the field `name`, in any letter case. Dots lead into an object or a list."""
    if isinstance(record, list):
        record = {str(number): item for number, item in enumerate(record)}
    if not isinstance(record, dict):
        return None if record is None else default
    if name in record:
        return record[name]
    alike = [key for key in record if key.strip().casefold() == name.casefold()]
    if len(alike) > 1:
        raise UserError(f"{name!r} may mean {alike[0]!r} or {alike[1]!r}; name one.")
    if alike or "." not in name:
        return record[alike[0]] if alike else default
    outer, _, inner = name.partition(".")
    return value_of(value_of(record, outer, _MISSING), inner, default)


def has(record: Record, *names: str) -> bool:
    """Return whether `record` has all these fields, even if they are null."""
    return all(value_of(record, name, _MISSING) is not _MISSING for name in names)


def first_of(record: Record, *names: str) -> str | None:
    """Return the first of `names` whose field is not null."""
    return next((name for name in names if value_of(record, name) is not None), None)


def text_of(record: Record, name: str, flag: str = "") -> str:
    """Return a field as text. A number is as it was written, and null and NaN are empty.

    With the `flag` that chooses the field, a missing field is an error.
    """
    value = record.get(name) or value_of(record, name, _MISSING)
    if isinstance(value, str):
        return encodable(value)
    if value is _MISSING and flag:
        names = f"{list(record)!s:.500}"  # A table without a header has its text there.
        raise UserError(f"there is no field {name!r}, only {names}. Choose one with {flag}.")
    if value is None or value is _MISSING or value != value:
        return ""
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        return str(value)
    fix = "Fix the record"
    if flag:
        fix += f", or choose another field with {flag}"
    if flag and isinstance(value, dict) and value:
        fix += f", such as {name}.{next(iter(value))}"
    raise UserError(f"{name!r} holds {type(value).__name__}, not text. {fix}.")


def encodable(text: str) -> str:
    """Replace half of a surrogate pair, which JSON can spell but no tokenizer accepts."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        return re.sub("[\ud800-\udfff]", "\ufffd", text)
    return text


def read_object(path: Path) -> Record:
    """Read a small JSON file, such as a model's config. A missing file counts as empty."""
    try:
        found = json.loads(path.read_bytes()) if path.exists() else {}
        check_depth(found)
        return dict(found)
    except (UserError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is not a JSON object ({error}); fix or replace it.") from error
