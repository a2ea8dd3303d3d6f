"""Draw loss curves: a run's loss.png, and the comparison of several runs."""

import io
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from plaintrain.settings import UserError
from plaintrain.system.console import printable

SPIKE = 1.2  # A spike is at least this many times the losses around it.


class Curve(NamedTuple):
    """A metric over a run, or its mean and standard deviation over several seeds."""

    label: str
    x: np.ndarray
    y: np.ndarray
    deviation: np.ndarray | None = None


def points(rows: list[dict[str, Any]], metric: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps at which a metric was logged as a number, and its values."""
    found = [(row["step"], row[metric]) for row in rows if type(row.get(metric)) in (int, float)]
    steps, values = np.reshape(found, (-1, 2)).T
    return steps, values


def _zoom(axes: Any, curves: list[Curve]) -> None:
    """Fit the y-axis to the last three quarters, because the initial drop hides the differences."""
    late = []
    for curve in curves:
        is_late = curve.x >= curve.x.max(initial=0) / 4
        margin = 0 if curve.deviation is None else curve.deviation
        late += [*(curve.y - margin)[is_late], *(curve.y + margin)[is_late]]
    if late and (spread := max(late) - min(late)):
        axes.set_ylim(min(late) - 0.1 * spread, max(late) + 0.1 * spread)


def draw(
    curves: list[Curve], x_label: str, y_label: str, kind: str = "png", *, zoom: bool
) -> bytes:
    """Return the content of an image file of this `kind`."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, max(4, len(curves) / 5)), dpi=110)
    kinds = figure.canvas.get_supported_filetypes().keys() - {"pgf", "raw", "rgba"}
    if kind not in kinds:
        raise UserError(f"--picture must end in one of {', '.join(sorted(kinds))}.")
    axes = figure.add_subplot()
    lines = []
    for number, curve in enumerate(curves):
        color: Any = f"C{number}" if len(curves) <= 10 else colormaps["turbo"](number / len(curves))
        marker = "os^"[number % 3] if len(curve.x) <= 30 else None
        lines += axes.plot(curve.x, curve.y, color=color, linewidth=1, marker=marker, markersize=3)
        if curve.deviation is not None:
            band = curve.y - curve.deviation, curve.y + curve.deviation
            axes.fill_between(curve.x, *band, color=color, alpha=0.2, linewidth=0)
    if zoom:
        _zoom(axes, curves)
    axes.set_xlabel(x_label)
    axes.set_ylabel(y_label, parse_math=False)
    axes.grid(alpha=0.3)
    labels = [printable(curve.label) for curve in curves]
    beside: Any = (
        {"loc": "upper left", "bbox_to_anchor": (1, 1)} if zoom else {"loc": "upper right"}
    )
    for text in axes.legend(lines, labels, fontsize="small", **beside).get_texts():
        text.set_parse_math(False)
    file = io.BytesIO()
    figure.savefig(file, format=kind, bbox_inches="tight")
    return file.getvalue()


def of_run(rows: list[dict[str, Any]], metric: str) -> bytes:
    """Draw a run's training and validation `metric`, with any spike between two logged steps."""
    training = [row for row in rows if metric in row]
    if metric == "loss":
        training += [
            {"step": row["max_loss_step"], "loss": row["max_loss"]}
            for before, row in pairwise(training)
            if row.get("max_loss", 0) > SPIKE * max(before["loss"], row["loss"])
        ]
    training.sort(key=lambda row: row["step"])
    curves = [
        Curve("training", *points(training, metric)),
        Curve("validation", *points(rows, f"eval_{metric}")),
    ]
    return draw(curves, "step", metric, zoom=False)
