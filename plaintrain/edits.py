"""Tell whether the code of the model or of the training step differs from the release's.

The tests vouch for the released code, so only edited code is checked when a run starts.
Maintainers keep `RELEASED` equal to `version()`, which a test checks. A fork should leave it alone.
"""

import hashlib
import inspect
import re
import uuid
from functools import cache
from pathlib import Path

import model

RELEASED = "a7e9061a7e85b899"

TOP_LEVEL = "attention.py", "loss.py", "model.py", "train.py", "utils.py"
_OURS = {"config", "data", "optim", "settings"}  # Editing these needs no check.
_THIS_PROCESS = uuid.uuid4().hex
_REPLACEMENTS: set[object] = set()  # They are kept alive, so that no id is used twice.


def _code_of(files: list[Path]) -> str:
    """Return the files' text without comment lines, and with imports as the wheel also has them."""
    text = "\n".join(file.read_text("utf-8") for file in files)
    text = re.sub(r"(?m)^\s*(#.*)?\n", "", text)
    return re.sub(r"from plaintrain (?=import)|(?<=from )plaintrain\.", "", text)


@cache
def hash_of_files() -> str:
    """Return a hash of the files that compute the model and the training step."""
    package = Path(__file__).parent
    root = Path(model.__file__).parent
    files = [root / name for name in TOP_LEVEL]
    files += [package / "search.py", package / "trees.py", *sorted(package.glob("nn/*.py"))]
    code = _code_of(files)
    # An edit may live in a new file beside model.py.
    imported = sorted(set(re.findall(r"(?m)^ *(?:import|from) (\w+)", code)) - _OURS)
    helpers = [root / f"{name}.py" for name in imported]
    code += _code_of([path for path in helpers if path.exists() and path not in files])
    return hashlib.sha256(code.encode()).hexdigest()[:16]


@cache
def _defined_in_model() -> list[str]:
    return re.findall(r"(?m)^def (\w+)", Path(model.__file__).read_text("utf-8"))


def version() -> str:
    """Return a hash of the code. It also changes if a program replaces a function of model.py."""
    functions = [inspect.unwrap(getattr(model, name)) for name in _defined_in_model()]
    replaced = [each for each in functions if getattr(each, "__module__", "") != model.__name__]
    if replaced:
        _REPLACEMENTS.update(replaced)
        return f"{hash_of_files()}-{_THIS_PROCESS}-{'-'.join(str(id(f)) for f in replaced)}"
    return hash_of_files()


def is_edited() -> bool:
    """Return whether this is any other code than the release's."""
    return version() != RELEASED
