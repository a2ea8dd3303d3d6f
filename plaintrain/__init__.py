"""A minimal library for training transformers in pure-functional JAX.

Its interface is the modules that a clone has at its top level. The folders here are machinery.
"""

import importlib as _importlib
import pathlib as _pathlib


def __getattr__(name: str) -> object:
    """In a clone, `plaintrain.model` is `model` itself: a copy would have its own `Batch` class."""
    package = _pathlib.Path(__file__).resolve().parent
    beside = package.with_name(f"{name}.py")
    if (package / "train.py").exists() or not beside.exists():  # The wheel has them inside.
        raise AttributeError(f"module 'plaintrain' has no attribute {name!r}")
    module = _importlib.import_module(name)
    if not beside.samefile(str(module.__file__)):
        raise ImportError(f"{module.__file__} hides {beside}; install plaintrain without -e.")
    return module
