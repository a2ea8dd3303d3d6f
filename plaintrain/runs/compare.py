"""Several runs side by side: the settings in which they differ, their best losses and their curves.

python -m plaintrain.runs.compare runs/a runs/b --picture compare.png
"""

import csv
import io
import json
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import tyro

from plaintrain.runs import folders
from plaintrain.runs.reporter import plot
from plaintrain.settings import UserError
from plaintrain.system import console, storage

_BEST = "best held-out loss"
# What Markdown would obey. An underscore inside a word is plain.
_MARKUP = re.compile(
    r"\\(?![^\W_])|[`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//|\w+:)|(?<=\bwww)\."
)


def _plain(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(str, value))
    return "" if value is None else str(value)


def _cell(text: str) -> str:
    return console.printable(_MARKUP.sub(r"\\\g<0>", " ".join(text.split())))


def _table(rows: list[dict[str, Any]]) -> str:
    """In Markdown, aligned for a terminal."""
    cells = [[_cell(_plain(value)) for value in row] for row in [rows[0], *map(dict.values, rows)]]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def _as_csv(rows: list[dict[str, Any]]) -> str:
    """A spreadsheet would take a text that opens with one of = + - @ for a formula."""

    def cell(value: Any) -> Any:
        is_number = isinstance(value, int | float)
        return value if is_number else re.sub(r"^(?=[=+\-@\t\r])", "'", _plain(value))

    writer = csv.writer(file := io.StringIO(), lineterminator="\n")
    writer.writerow(name.removeprefix("--") for name in rows[0])
    writer.writerows(map(cell, row.values()) for row in rows)
    return file.getvalue()


def _over_seeds(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One row for the runs that differ only in their seed, the best first."""
    groups = defaultdict(list)
    for row in rows:
        if row[_BEST] is not None:
            flags = {k: _plain(v) for k, v in row.items() if k.startswith("--") and k != "--seed"}
            groups[tuple(flags.items())].append(row[_BEST])
    return [
        dict(flags)
        | {"runs": len(losses), f"mean {_BEST}": f"{statistics.mean(losses):.4f}"}
        | {"standard deviation": f"{statistics.stdev(losses):.4f}" if losses[1:] else None}
        for flags, losses in sorted(groups.items(), key=lambda item: statistics.mean(item[1]))
    ]


def _results(rows: list[dict[str, Any]], after: int) -> dict[str, Any]:
    """Only the losses `after` that step are the run's own."""
    own = [row for row in rows if row["step"] > after and isinstance(row.get("eval_loss"), float)]
    best = min(((row["eval_loss"], row["step"]) for row in own), default=None)
    return {
        "steps done": max((row["step"] for row in rows), default=0),
        _BEST: best and best[0],
        "at step": best and best[1],
    }


def compare(
    runs: Annotated[tuple[str, ...], tyro.conf.Positional],
    picture: str = "compare.png",
    csv: str | None = None,
) -> None:
    """Print a table of runs and one of their means over seeds, and draw their curves.

    Args:
        runs: Their folders, local or gs://. They need not have finished.
        picture: Where the curves go: a .png, .pdf, .svg, .jpg or any other that matplotlib writes.
        csv: Where the table of runs goes as CSV too.
    """
    if not runs:
        raise UserError("give the folders of some runs.")
    settings, metrics = {}, {}
    for name in runs:
        cfg = folders.latest_settings(folder := storage.locate(name))
        own = folders.settings(cfg, without=folders.PER_HOST | {"repeated"})
        record = folders.read_record(folder)
        settings[name] = own | {"loss": record and record.fingerprints.get("loss")}
        path = folder / "metrics.jsonl"
        lines = path.read_bytes().splitlines() if path.exists() else []
        metrics[name] = [row for row in map(storage.as_row, lines) if row]
    curves = plot(metrics, "", Path(picture).suffix.lower()[1:])
    differing = [
        k for k in settings[runs[0]] if len({json.dumps(s[k]) for s in settings.values()}) > 1
    ]
    rows = [
        {"run": name}
        | {folders.flag(key): settings[name][key] for key in differing}
        | _results(metrics[name], folders.own_steps_after(storage.locate(name)))
        for name in settings
    ]
    console.say(_table([row | {_BEST: row[_BEST] and f"{row[_BEST]:.4f}"} for row in rows]))
    if "seed" in differing and (means := _over_seeds(rows)):
        console.say(f"\n{_table(means)}")
    if csv:
        storage.write(storage.locate(csv), _as_csv(rows))
    storage.write(storage.locate(picture), curves)
    console.say(f"\nTheir curves are in {picture}", aside=True)


def main(args: Sequence[str] | None = None) -> None:
    """Compare as the command line says."""
    with console.command():
        tyro.cli(compare, args=args)


if __name__ == "__main__":
    main()
