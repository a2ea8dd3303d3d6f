"""The picture of a run's losses."""

import io
from typing import Any


def draw(rows: list[dict[str, Any]], title: str) -> bytes:
    """A PNG of the training and held-out losses among the `rows` of metrics.jsonl."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), dpi=110)
    axes = figure.add_axes((0.09, 0.12, 0.88, 0.8))
    for name, label, style in ("loss", "training", "-"), ("eval_loss", "held out", "o-"):
        steps, losses = ([row[key] for row in rows if name in row] for key in ("step", name))
        axes.plot(steps, losses, style, label=label, linewidth=1, markersize=3)
    axes.set(xlabel="step", ylabel="loss, in nats a token")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    figure.savefig(picture := io.BytesIO(), format="png")
    return picture.getvalue()
