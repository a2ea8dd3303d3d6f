"""Identify the code that makes a run: the library, the user's own files, and a custom loss."""

import ast
import dis
import hashlib
import importlib.metadata
import inspect
import json
import platform
import re
import subprocess
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from plaintrain import edits
from plaintrain.runs import identity
from plaintrain.settings import Config

_ROOT = Path(__file__).resolve().parents[2]
_PACKAGES = "plaintrain jax jaxlib libtpu jax-cuda12-plugin jax-cuda13-plugin"
_PACKAGES += " optax orbax-checkpoint numpy tokenizers"
_TOP_LEVEL = (
    "attention checkpoint config convert data generate loss model optim prepare train utils"
)
_SETTINGS = int, float, str, list, tuple, np.ndarray, FunctionType


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


# --- Files ---


def _git(*arguments: str) -> str:
    """Run git in the library's clone. Outside a clone, return an empty string."""
    with suppress(OSError):
        if (_ROOT / ".git").exists():
            done = subprocess.run(["git", *arguments], cwd=_ROOT, capture_output=True, check=False)
            return done.stdout.decode(errors="replace")
    return ""


def commit() -> str | None:
    """Return the clone's commit, marked if it has edits, or the commit that pip installed."""
    with suppress(ImportError, LookupError):
        if found := _git("describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"):
            return found.strip()
        source = importlib.metadata.distribution("plaintrain").read_text("direct_url.json")
        return json.loads(source or "{}")["vcs_info"]["commit_id"]
    return None


def versions() -> dict[str, str]:
    """Return the versions of Python and of the main packages that are installed."""
    found = {"python": platform.python_version()}
    for name in _PACKAGES.split():
        with suppress(ImportError):
            found[name] = importlib.metadata.version(name)
    return found


def _is_installed(file: str) -> bool:
    """Return whether a file belongs to Python or to an installed package."""
    return bool(re.search(r"-packages/|/lib(64)?/python3|^<frozen", file))


class Code(NamedTuple):
    """The code of one launch."""

    hash: str
    diff: str  # the uncommitted edits of tracked files
    untracked: dict[str, str]  # each other file's hash; its content may hold secrets


def code() -> Code:
    """Describe the library, the script that was launched, and the user's modules that it loaded."""
    package = _ROOT / "plaintrain"
    library = sorted(package.rglob("*.py"))
    if not (package / "train.py").exists():  # The wheel has the top-level files inside.
        library += [_ROOT / f"{name}.py" for name in _TOP_LEVEL.split()]
    modules = list(sys.modules.values())
    loaded = {str(getattr(module, "__dict__", {}).get("__file__")) for module in modules}
    own = {
        Path(file).resolve() for file in loaded if file.endswith(".py") and not _is_installed(file)
    }
    hashes = {file: _sha256(file.read_bytes()) for file in [*library, *own] if file.is_file()}

    tracked = {_ROOT / name for name in _git("ls-files", "-z").split("\0") if name}
    untracked = hashes.keys() - (tracked or set(library))
    return Code(
        hash=_sha256("".join(sorted(hashes.values())).encode())[:12],
        diff=_git("diff", "HEAD", "--", "*.py"),
        untracked={str(file).removeprefix(f"{_ROOT}/"): hashes[file] for file in sorted(untracked)},
    )


# --- Functions ---


def _with_nested(code: CodeType) -> list[CodeType]:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [code, *(each for constant in inner for each in _with_nested(constant))]


def _source(code: CodeType) -> str:
    """Return a function's source without comments and docstring, or else its bytecode."""
    with suppress(OSError, SyntaxError):
        function = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
        if isinstance(function, ast.FunctionDef) and function.name == code.co_name:
            if ast.get_docstring(function):
                del function.body[0]
            return ast.unparse(function)
    parts = [
        (each.co_code, each.co_names, [x for x in each.co_consts if not isinstance(x, CodeType)])
        for each in _with_nested(code)
    ]
    return repr(parts)


def _captured(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable is not assigned yet.
            values.append(cell.cell_contents)
    return values


def _is_users(file: str) -> bool:
    """Return whether a file is the user's code. The library's core is, once it is edited."""
    path = Path(file).resolve()
    if path.parent == _ROOT and path.name in edits.TOP_LEVEL:
        return edits.is_edited()
    return not (_is_installed(file) or _ROOT / "plaintrain" in path.parents)


def _is_users_class(kind: type) -> bool:
    if kind.__module__ in sys.stdlib_module_names:
        return False
    return _is_users(getattr(sys.modules.get(kind.__module__), "__file__", ""))


def _used_by(function: FunctionType) -> list[Any]:
    """Return a function's source, its defaults, and the outer variables that it names."""
    codes = _with_nested(function.__code__)
    names = sorted({name for code in codes for name in code.co_names})
    variables = _captured(function)
    variables += [function.__globals__[name] for name in names if name in function.__globals__]
    for instruction in chain(*map(dis.get_instructions, codes)):
        if instruction.opname == "IMPORT_NAME":
            with suppress(ImportError, ValueError):
                variables.append(importlib.import_module(instruction.argval))
    modules = []
    for each in variables:  # The list grows by what the function may use of each module.
        if isinstance(each, ModuleType) and each not in modules:
            modules.append(each)
            places = [getattr(each, "__file__", None), *getattr(each, "__path__", ())]
            if any(_is_users(place) for place in places if place):
                variables += [vars(each)[name] for name in names if name in vars(each)]
    return [_source(function.__code__), function.__defaults__, function.__kwdefaults__, *variables]


def _parts_of(value: Any) -> list[Any] | None:
    """Return the values that `value` is made of, or None if its repr describes it."""
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType) and _is_users(value.__code__.co_filename):
        return _used_by(value)
    if isinstance(value, type):
        members = [
            each for base in value.__mro__ if _is_users_class(base) for each in vars(base).items()
        ]
        own = [(name, member) for name, member in members if name == "__call__" or name[:2] != "__"]
        return [value.__name__, *own]
    if isinstance(value, Config):  # A longer run, or one in another folder, has the same loss.
        return [identity.settings(value)]
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return [array.shape, str(array.dtype), _sha256(array.tobytes())]
    if hasattr(value, "__wrapped__"):  # such as jax.jit's
        return [value.__wrapped__]
    if isinstance(value, FunctionType):  # A library's closure, such as a schedule, has settings.
        return [value.__qualname__, *(x for x in _captured(value) if isinstance(x, _SETTINGS))]
    if is_dataclass(value) or isinstance(value, SimpleNamespace) or _is_users_class(type(value)):
        return [type(value), getattr(value, "__dict__", None) or repr(value).partition(" at 0x")[0]]
    return None


def _describe(value: Any, enclosing: tuple[int, ...] = ()) -> Iterator[str]:
    if id(value) in enclosing:  # A recursive function names itself.
        return
    parts = _parts_of(value)
    if parts is None:
        yield re.sub(r" at 0x\w+", "", repr(value))
        return
    yield str(len(parts))
    for part in parts:
        yield from _describe(part, (*enclosing, id(value)))


def hash_of_function(function: Callable) -> str:
    """Hash a user's function, with the helpers that it calls and the values that it captures."""
    return _sha256(json.dumps(list(_describe(function))).encode())[:24]
