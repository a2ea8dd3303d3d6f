"""Send a run's metrics and sample predictions to Weights & Biases."""

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import jax
from PIL import Image

import utils
from plaintrain.inputs import images
from plaintrain.runs.run import Run
from plaintrain.system.console import say


class Tracker:
    """A run's wandb run. If wandb fails, this warns once, and training continues without it."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._is_on = run.cfg.wandb != "disabled"
        self._logger: Any = None

    def _attempt(self, action: Callable[[], Any]) -> Any:
        try:
            return action() if self._is_on else None
        except Exception as error:
            self._is_on = False
            say(f"Warning: wandb failed ({error!r}). metrics.jsonl still gets every metric.")
            with suppress(Exception, SystemExit):  # Otherwise it fails again, loudly, at exit.
                sys.modules["wandb"].teardown()

    def __enter__(self) -> Self:
        run = self._run
        self._logger = self._attempt(
            lambda: utils.start_wandb(
                run.cfg, run.id, run.out.resolve().name, run.local, steps=run.steps
            )
        )
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._attempt(lambda: self._logger.finish(exit_code=int(kind is not None)))

    def log(self, row: dict[str, Any]) -> None:
        """Send one step's metrics. Each number in a list gets a curve of its own."""
        leaves = jax.tree.leaves_with_path(row, is_leaf=lambda value: value is None)
        flat = {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}
        self._attempt(lambda: self._logger.log(flat))

    def log_predictions(self, step: int, records: list[dict[str, str]]) -> None:
        """Send sample predictions as a table."""
        self._attempt(lambda: self._logger.log({"step": step, "predictions": _table(records)}))


def _table(records: list[dict[str, str]]) -> Any:
    import wandb

    def cell(name: str, text: str) -> Any:
        if name != "image":
            return text
        return wandb.Image(Image.fromarray(images.load_image(Path(text), 224)))

    rows = [[cell(*item) for item in record.items()] for record in records]
    return wandb.Table(list(records[0]), rows)
