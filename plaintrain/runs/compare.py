"""Compare runs: the settings in which they differ, their best scores, and their curves.

python -m plaintrain.runs.compare runs/a runs/b --picture compare.png
"""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import tyro

from plaintrain.inputs import cache
from plaintrain.runs import folders, identity, launches, plots
from plaintrain.runs.plots import Curve
from plaintrain.settings import UserError
from plaintrain.system import console, journal, storage

# Seeds may differ in these. A name does not matter, since a hash stands for its content.
_IGNORED = "--seed --data --eval-data --tokenizer --init --branch --benchmarks --predictions"
_IGNORED += " --log-every --save-every --keep-every"
_HIGHER_IS_BETTER = re.compile("accuracy|margin|tokens_per_s|mfu")


class Result(NamedTuple):
    """What is known of one run."""

    name: str
    facts: dict[str, Any]  # its settings by flag, and hashes of its code and inputs
    metric: str
    rows: list[dict[str, Any]]  # the lines of metrics.jsonl
    launch_steps: list[int]  # the step that each launch began at
    scores: list[tuple[int, float]]  # each step's metric, without those of a parent
    best: float | None
    best_step: int | None


def _rank(metric: str, value: Any) -> tuple:
    """Return a key that sorts the best value first. Only values of one metric can be ranked."""
    sign = -1 if _HIGHER_IS_BETTER.search(metric) else 1
    return metric, value is None, sign * (value or 0)


def _read(name: str, metric: str | None) -> Result:
    folder = storage.locate(name)
    cfg = launches.latest_settings(folder)
    record = folders.read_record(folder)
    assert record
    path = folder / "metrics.jsonl"
    lines = path.read_bytes().splitlines() if path.exists() else []
    rows = list(filter(None, map(journal.parse_row, lines)))
    steps_done = max((row["step"] for row in rows), default=0)

    history = launches.read(folder)
    trained = [launch for launch in history if launch["steps"] > launch["from_step"]] or history
    is_finished = bool(record.result) and (
        cfg.patience or not trained or steps_done >= trained[-1]["steps"]
    )
    hashes = record.fingerprints
    settings = identity.settings(cfg, without=identity.PER_HOST | {"repeated"})
    facts = {identity.flag(name): value for name, value in settings.items()} | {
        "loss": hashes.get("loss"),
        "loss code": hashes.get("loss_code", "")[:6],
        "code": " ".join(dict.fromkeys(launch["code"][:6] for launch in trained)) or f"? {name}",
        "data hash": cache.digest([hashes.get(k) for k in ("data", "eval_data", "tokenizer")])[:6],
        "init hash": hashes.get("init", "")[:6],
        "branch point": hashes.get("branch", "")[:6] or cfg.branch,
        "frozen model": hashes.get("frozen", "")[:6],
        "collator": hashes.get("collator"),
        "unfinished at": None if is_finished else steps_done,
    }

    metric = metric or ("eval_objective" if "loss" in hashes else "eval_loss")
    first = launches.own_steps_after(folder)
    points = zip(*plots.points(rows, metric), strict=True)
    scores = [(int(step), float(value)) for step, value in points if step > first]
    # As in training, the initial weights do not compete unless there are no others.
    competing = [score for score in scores if score[0] > 0] or scores
    best_step, best = min(competing, key=lambda s: _rank(metric, s[1]), default=(None, None))
    launch_steps = [launch["from_step"] for launch in trained]
    return Result(name, facts, metric, rows, launch_steps, scores, best, best_step)


# --- Tables ---


def _text(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(str, value))
    return "" if value is None else str(value)


def _markdown(rows: list[dict[str, Any]]) -> str:
    """Format a Markdown table that is aligned for a terminal."""

    def cell(column: str, value: Any) -> str:
        is_score = isinstance(value, float) and not column.startswith("--")
        return f"{value:.4f}" if is_score else console.as_markdown(_text(value))

    cells = [[cell(name, name) for name in rows[0]]]
    cells += [[cell(*item) for item in row.items()] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def _csv(rows: list[dict[str, Any]]) -> str:
    """Format CSV in which no text opens as a formula, whichever separator a spreadsheet assumes."""

    def cell(value: Any) -> Any:
        if isinstance(value, int | float):
            return value
        text = console.printable(_text(value)).replace("\n", "\\n")
        return re.sub(r"""(^|[,;:|\s"])(?=[=+\-@])""", r"\1'", text)

    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(cell(name.removeprefix("--")) for name in rows[0])
    writer.writerows(map(cell, row.values()) for row in rows)
    return file.getvalue()


def _shared(names: Iterable[str]) -> list[str]:
    """Return the facts that all seeds of one experiment have in common."""
    return [name for name in names if name not in _IGNORED.split()]


def _tables(groups: list[list[Result]], results: list[Result], columns: list[str]) -> tuple:
    """Return a row for each run, and a row for each group of seeds. The best come first."""
    metrics = {result.metric for result in results}
    best = f"best {metrics.pop()}" if len(metrics) == 1 else "best"

    def describe(result: Result, names: list[str]) -> dict[str, Any]:
        facts = {name: result.facts[name] for name in names}
        return facts | {"metric": result.metric} if metrics else facts

    runs = [
        {"run": result.name}
        | describe(result, columns)
        | {"steps done": max((row["step"] for row in result.rows), default=0)}
        | {
            best: result.best,
            "at step": result.best_step,
            "last": result.scores[-1][1] if result.scores else None,
        }
        for result in sorted(results, key=lambda result: _rank(result.metric, result.best))
    ]
    means = []
    for group in groups:
        values = [result.best for result in group if result.best is not None]
        if values:
            row = describe(group[0], _shared(columns))
            row["runs"] = len(values)
            row[f"mean {best}"] = np.mean(values)
            row["standard deviation"] = np.std(values, ddof=1) if len(values) > 1 else None
            means.append((_rank(group[0].metric, np.mean(values)), row))
    return runs, [row for _, row in sorted(means, key=lambda pair: pair[0])]


# --- Curves ---


def _x_values(result: Result, steps: np.ndarray, axis: str) -> np.ndarray:
    """Convert steps to the target tokens or the seconds of training up to each."""
    logged, values = plots.points(result.rows, "tokens" if axis == "tokens" else "step_time")
    if axis == "steps" or not len(logged):
        return steps
    if axis == "seconds":  # step_time is the mean since the line before.
        compiles = np.isin(
            np.arange(len(logged)), logged.searchsorted(result.launch_steps, "right")
        )
        if not compiles.all():
            values[compiles] = np.median(values[~compiles])
        values = np.cumsum(values * np.diff(logged, prepend=0))
    return np.interp(steps, [0, *logged], [0, *values])


def _curve(group: list[Result], axis: str, columns: list[str]) -> Curve:
    """Return the mean of a group's curves, over the steps that all its runs have."""
    curves = [np.reshape(result.scores, (-1, 2)).T for result in group]
    steps = min((steps for steps, _ in curves), key=len)
    x = np.mean([_x_values(result, steps, axis) for result in group], axis=0)
    ys = np.array([np.interp(steps, *curve) if len(steps) else steps for curve in curves])
    if len(group) == 1:
        return Curve(group[0].name, x, ys[0])
    facts = [f"{name} {_text(group[0].facts[name])}" for name in _shared(columns)]
    label = ", ".join([*facts, f"{len(group)} seeds"])
    return Curve(label.replace("--", ""), x, ys.mean(0), ys.std(0, ddof=1))


def _groups_of_seeds(results: list[Result]) -> list[list[Result]]:
    """Group the runs that differ only in their seed. A copy of a run counts once."""
    groups: dict[str, dict[int, Result]] = defaultdict(dict)
    for result in results:
        key = repr([result.facts[name] for name in _shared(result.facts)])
        groups[key].setdefault(result.facts["--seed"], result)
    return [list(group.values()) for group in groups.values()]


def compare(
    runs: Annotated[tuple[str, ...], tyro.conf.Positional],
    metric: str | None = None,
    x: Literal["steps", "tokens", "seconds"] = "steps",
    picture: str | None = None,
    csv: str | None = None,
) -> None:
    """Print a table of runs and a table of their means over seeds.

    Args:
        runs: Their folders, local or gs://. They need not have finished.
        metric: Any metric in metrics.jsonl. By default, the one that chose each run's best step.
        x: The plot's x-axis. Seconds leave out compiling, evaluating and saving.
        picture: Plot the curves into this .png, .pdf, .svg or other file that matplotlib writes.
        csv: Also write the table of runs into this CSV file.
    """
    if not runs:
        raise UserError("give the folders of some runs.")
    results = [_read(name, metric) for name in dict.fromkeys(runs)]
    if metric and all(result.best is None for result in results):
        rows = [row for result in results for row in result.rows]
        known = sorted({name for row in rows for name in row if type(row[name]) in (int, float)})
        raise UserError(f"no run has the metric {metric}; choose one of {', '.join(known)}.")
    columns = [name for name in results[0].facts if len({repr(r.facts[name]) for r in results}) > 1]
    groups = _groups_of_seeds(results)
    if picture:
        curves = [_curve(group, x, columns) for group in groups]
        y_label = " or ".join(sorted({result.metric for result in results}))
        image = plots.draw(curves, x, y_label, Path(picture).suffix.lower()[1:], zoom=True)
        storage.write(storage.locate(picture), image)
    table, means = _tables(groups, results, columns)
    console.say(_markdown(table))
    if "--seed" in columns and means:
        console.say(f"\n{_markdown(means)}")
    if csv:
        storage.write(storage.locate(csv), _csv(table))


def main(args: Sequence[str] | None = None) -> None:
    """Compare the runs that the command line names."""
    with console.command():
        tyro.cli(compare, args=args)


if __name__ == "__main__":
    main()
