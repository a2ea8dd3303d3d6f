"""Several runs side by side: the settings in which they differ, their best losses and their curves.

python -m plaintrain.runs.compare runs/a runs/b --picture compare.png
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import tyro

from plaintrain.runs import folders
from plaintrain.runs.reporter import plot
from plaintrain.settings import UserError
from plaintrain.system import console, storage

# What Markdown would obey. An underscore inside a word is plain.
_MARKUP = re.compile(
    r"\\(?![^\W_])|[`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//|\w+:)|(?<=\bwww)\."
)


def _cell(value: Any) -> str:
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    text = " ".join(("" if value is None else text).split())
    return console.printable(_MARKUP.sub(r"\\\g<0>", text))


def _table(columns: dict[str, dict[str, Any]]) -> str:
    """In Markdown, aligned for a terminal."""
    rows = [["", *columns]]
    rows += [
        [name, *(run[name] for run in columns.values())] for name in next(iter(columns.values()))
    ]
    cells = [list(map(_cell, row)) for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def _results(rows: list[dict[str, Any]], after: int) -> dict[str, Any]:
    """Only the losses `after` that step are the run's own."""
    own = [row for row in rows if row["step"] > after and isinstance(row.get("eval_loss"), float)]
    best = min(((row["eval_loss"], row["step"]) for row in own), default=None)
    return {
        "steps done": max((row["step"] for row in rows), default=0),
        "best held-out loss": best and f"{best[0]:.4f}",
        "at step": best and best[1],
    }


def compare(
    runs: Annotated[tuple[str, ...], tyro.conf.Positional], picture: str = "compare.png"
) -> None:
    """Print a table of runs, and draw their curves.

    Args:
        runs: Their folders, local or gs://. They need not have finished.
        picture: Where the PNG goes.
    """
    if not runs or Path(picture).suffix.lower() != ".png":
        raise UserError("give the folders of some runs, and as --picture a name that ends in .png.")
    settings, metrics = {}, {}
    for name in runs:
        cfg = folders.latest_settings(folder := storage.locate(name))
        settings[name] = folders.settings(cfg, without=folders.PER_HOST)
        path = folder / "metrics.jsonl"
        lines = path.read_bytes().splitlines() if path.exists() else []
        metrics[name] = [row for row in map(storage.as_row, lines) if row]
    first = settings[runs[0]]
    differing = [key for key in first if len({json.dumps(s[key]) for s in settings.values()}) > 1]
    columns = {
        name: {folders.flag(key): settings[name][key] for key in differing}
        | _results(metrics[name], folders.own_steps_after(storage.locate(name)))
        for name in settings
    }
    console.say(_table(columns))
    storage.write(storage.locate(picture), plot(metrics, ""))
    console.say(f"\nTheir curves are in {picture}", aside=True)


def main(args: Sequence[str] | None = None) -> None:
    """Compare as the command line says."""
    with console.command():
        tyro.cli(compare, args=args)


if __name__ == "__main__":
    main()
