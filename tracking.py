"""Weights & Biases. Whatever goes wrong there is said once, and training goes on without it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from PIL import Image
from tqdm import tqdm

import images
from run import Run


class Tracker:
    """A run's wandb run, unless that is disabled. Leaving its `with` finishes it."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._logger: Any = None

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._logger = None
            tqdm.write(f"Warning: wandb failed ({error!r}). metrics.jsonl still gets every row.")
            with suppress(Exception, SystemExit):  # Else it fails again, loudly, at the exit.
                sys.modules["wandb"].teardown()

    def __enter__(self) -> "Tracker":
        run = self._run
        if run.cfg.wandb == "disabled":
            return self
        with self._guarded():
            import wandb

            self._logger = wandb.init(
                mode=run.cfg.wandb,
                project=os.environ.get("WANDB_PROJECT", "plaintrain"),
                name=os.environ.get("WANDB_NAME", run.out.resolve().name),
                id=run.id,
                resume="allow" if run.cfg.wandb == "online" else None,
                dir=run.local,
                config=asdict(run.cfg) | {"batch_size": run.batch_size, "steps": run.steps},
                settings=wandb.Settings(finish_timeout=60),  # Else it waits for ever for a server.
            )
            # Not log(step=...), which drops the rows that a resume writes a second time.
            self._logger.define_metric("*", step_metric="step")
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if self._logger:
            with self._guarded():
                self._logger.finish(exit_code=int(kind is not None))

    def log(self, row: dict[str, Any]) -> None:
        """Send a row of metrics."""
        if self._logger:
            with self._guarded():
                self._logger.log(row)

    def log_predictions(self, step: int, records: list[dict[str, str]]) -> None:
        """Send `records` as a table."""
        if self._logger:
            with self._guarded():
                self._logger.log({"step": step, "predictions": _table(records)})


def _table(records: list[dict[str, str]]) -> Any:
    import wandb

    def cell(name: str, text: str) -> Any:
        if name != "image":
            return text
        return wandb.Image(Image.fromarray(images.load_image(Path(text), 224)))

    rows = [[cell(*item) for item in record.items()] for record in records]
    return wandb.Table(list(records[0]), rows)
