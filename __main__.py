"""The installed commands: `plaintrain`, `plaintrain-generate` and `plaintrain-prepare`.

The modules import each other by their plain names, so that a checkout runs with no installing.
Installed, they lie in one package, and this puts that package's folder on the path.
"""

import importlib
import sys
from pathlib import Path


def _run(module: str) -> None:
    sys.path.insert(0, str(Path(__file__).parent))
    importlib.import_module(module).main()


def main() -> None:
    """Run train.py's command line."""
    _run("train")


def generate() -> None:
    """Run generate.py's command line."""
    _run("generate")


def prepare() -> None:
    """Run prepare.py's command line."""
    _run("prepare")


if __name__ == "__main__":
    main()
