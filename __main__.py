"""The installed `plaintrain` command.

The modules import each other by their plain names, so that a checkout runs with no installing.
Installed, they lie in one package, and this puts that package's folder on the path.
"""

import sys
from pathlib import Path


def main() -> None:
    """Run train.py's command line."""
    sys.path.insert(0, str(Path(__file__).parent))
    import train

    train.main()


if __name__ == "__main__":
    main()
