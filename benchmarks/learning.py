"""Show that finished runs have learned to use their sources, and draw their curves.

    python -m benchmarks.learning RUN_FOLDER... [--picture FILE.png]

Run it where the runs were started, since it opens their data again.
"""

import json
from pathlib import Path

import numpy as np
import tyro
from matplotlib.figure import Figure

import convert
import data
import train
import utils
from benchmarks.pairs import Pair, one_a_row, pairs_in
from config import Config, ModelConfig, NoiseConfig, OptimConfig
from run import Run, open_run


def reopen(folder: Path) -> Run:
    """The run in `folder`, from the settings that it recorded."""
    settings = json.loads((folder / "run.json").read_text())["config"]
    sections = {"model": ModelConfig, "noise": NoiseConfig, "optim": OptimConfig}
    settings |= {name: section(**settings[name]) for name, section in sections.items()}
    return open_run(Config(**settings | {"out": str(folder)}), utils.make_mesh())


def mean_loss(run: Run, pairs: list[Pair]) -> float:
    """The final model's loss on `pairs`, in nats a target token."""
    cfg, size = run.cfg, run.batch_size
    params = convert.load_params(run.out / "model", cfg.model)
    eval_step = train.make_eval_step(cfg, utils.make_mesh())
    pairs = pairs + [([], [])] * (-len(pairs) % size)
    sums = [
        eval_step(params, one_a_row(pairs[start : start + size], cfg.seq_len, run.text.tokenizer))
        for start in range(0, len(pairs), size)
    ]
    return sum(float(part["loss"]) for part in sums) / sum(float(part["tokens"]) for part in sums)


def unigram_entropy(pairs: list[Pair]) -> float:
    """The least loss on these very targets that any model without context can have."""
    _, counts = np.unique(np.concatenate([target for _, target in pairs]), return_counts=True)
    shares = counts / counts.sum()
    return float(-(shares * np.log(shares)).sum())


def main(folders: list[Path], /, picture: Path | None = None) -> None:
    """Print each run's held-out loss with the right sources and with swapped ones.

    Args:
        folders: Finished runs on the same data.
        picture: Where to save their curves.
    """
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for folder in folders:
        run = reopen(folder)
        batches = data.eval_batches(run.eval_rows, run.batch_size)
        pairs = [pair for batch in batches for pair in pairs_in(batch)]
        # Each target gets the source from half the set away, so from another document.
        swapped = [(pairs[n - len(pairs) // 2][0], target) for n, (_, target) in enumerate(pairs)]
        entropy = unigram_entropy(pairs)
        print(
            f"{folder}: held-out loss {mean_loss(run, pairs):.3f}, with swapped sources "
            f"{mean_loss(run, swapped):.3f}, unigram entropy {entropy:.3f}"
        )
        rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        curve = [(row["step"], row["eval_loss"]) for row in rows if "eval_loss" in row]
        axes.plot(*zip(*curve, strict=True), label=f"{run.cfg.optim.name} at {run.cfg.optim.lr}")

    axes.axhline(entropy, color="grey", linestyle="--", label="unigram entropy")
    axes.set(xlabel="step", ylabel="held-out loss (nats a token)", ylim=0)
    axes.grid(alpha=0.3)
    axes.legend()
    if picture:
        figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    tyro.cli(main)
