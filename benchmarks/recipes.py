"""Measure how much sooner the fast presets reach the validation loss of the plain presets.

    python -m benchmarks.recipes train.jsonl valid.jsonl --picture docs/recipes.png

Each number comes from separate runs with a complete learning rate schedule. Finished runs are read
back, not repeated, so you can stop and restart the script. It takes about two hours on one core.
"""

import contextlib
import io
import json
from dataclasses import replace
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

import tyro
from matplotlib.figure import Figure

import train
from config import PRESETS, Config
from plaintrain.runs import identity
from plaintrain.system import hosts

_SEEDS = 3


class Result(NamedTuple):
    """A finished run."""

    loss: float  # the final validation loss
    steps: int
    tokens: int
    seconds: float  # steps times the median step time, which leaves out compiling and evaluating
    curve: list[tuple[float, float]]  # (seconds, validation loss) at each evaluation


def run(cfg: Config, out: Path) -> Result:
    """Train as `cfg` says, unless `out` already holds that run, and return the result."""
    out /= f"{identity.folder(cfg).name}-{cfg.steps or 'epoch'}"
    if not (out / "model").exists():
        eval_every = (cfg.steps or 1000) // 6 if cfg.seed == 1 else 0  # Only seed 1 is plotted.
        no_extras: Any = {"save_every": 0, "keep_best": False, "predictions": 0, "jax_smi": False}
        with contextlib.redirect_stdout(io.StringIO()):
            train.train(replace(cfg, out=str(out), log_every=1, eval_every=eval_every, **no_extras))
    records = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
    steps = [record for record in records if "loss" in record]
    step_time = median(record["step_time"] for record in steps if "step_time" in record)
    curve = [
        (record["step"] * step_time, record["eval_loss"])
        for record in records
        if "eval_loss" in record
    ]
    seconds, loss = curve[-1]
    return Result(loss, steps[-1]["step"], steps[-1]["tokens"], seconds, curve)


def changed(cfg: Config, model: dict | None = None, **optim: Any) -> Config:
    """Return `cfg` with the given settings of the model and of the optimizer."""
    return replace(cfg, model=replace(cfg.model, **model or {}), optim=replace(cfg.optim, **optim))


def tuned(cfg: Config, out: Path) -> Config:
    """Return `cfg` with a learning rate that beats its half and its double on the first seed."""
    losses: dict[float, float] = {}
    best = cfg.optim.lr
    while untried := [lr for lr in (best, best / 2, best * 2) if lr not in losses]:
        losses[untried[0]] = run(changed(cfg, lr=untried[0]), out).loss
        best = min(losses, key=losses.__getitem__)
    tried = ", ".join(f"{lr:g}: {losses[lr]:.3f}" for lr in sorted(losses))
    print(f"{cfg.preset} at hidden size {cfg.model.width}, by learning rate: {tried}", flush=True)
    return changed(cfg, lr=best)


def over_seeds(label: str, cfg: Config, out: Path) -> list[Result]:
    """Train with every seed, print a summary line, and return the results."""
    results = [run(replace(cfg, seed=seed), out) for seed in range(_SEEDS)]
    losses = [result.loss for result in results]
    first = results[0]
    print(
        f"{label}: {mean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f}) "
        f"at learning rate {cfg.optim.lr:g}, {first.steps:,} steps, {first.tokens:,} tokens, "
        f"{median(result.seconds for result in results):.0f} s",
        flush=True,
    )
    return results


def widened(cfg: Config, *, steps: int | None = None, epochs: int | None = None) -> Config:
    """Return `cfg` with three times the hidden size and MLP width, and half the learning rate."""
    sizes = {"width": 3 * cfg.model.width, "mlp_width": 3 * cfg.model.mlp_width}
    return replace(changed(cfg, sizes, lr=cfg.optim.lr / 2), steps=steps, epochs=epochs)


def ablations(fast: Config, plain: Config) -> dict[str, Config]:
    """Return variants of `fast` by name, each with one change reverted to its value in `plain`."""

    def revert(*names: str, **optim: Any) -> Config:
        return changed(fast, {name: getattr(plain.model, name) for name in names}, **optim)

    decay = {name: getattr(plain.optim, name) for name in ("schedule", "final_lr_ratio")}
    variants = {
        "Muon": revert(name="adamw", lr=plain.optim.lr),
        "Muon's lower momentum": revert(muon_momentum=plain.optim.muon_momentum),
        "the linear decay": revert(**decay),
        "RoPE": revert("positions"),
        "the norm on queries and keys": revert("qk_norm"),
        "SwiGLU": revert("activation", "mlp_width"),
        "RMSNorm and no biases": revert("norm", "biases"),
        "pre-norm and small initial weights": revert("norm_place", "init_std"),
        "an untied output head": revert("tie_embeddings"),
        "biases on q, k and v": revert("qkv_biases"),
        "shifted keys": revert("shifted_keys"),
        "any change to the model": replace(fast, model=plain.model),
        "fully packed sequences": replace(fast, pack=False),
    }
    return {name: cfg for name, cfg in variants.items() if cfg != fast}


def main(
    text: str, eval_text: str, /, out: Path = Path("runs/recipes"), picture: Path | None = None
) -> None:
    """Print each recipe's loss, tokens and time at both sizes, and what each change is worth.

    Args:
        text: The training text.
        eval_text: The validation text.
        out: The folder for the runs.
        picture: The file for a plot of the validation loss against time.
    """
    hosts.quiet_libraries()
    figure = Figure(figsize=(8, 5.4), layout="constrained")
    for family, panels in zip(("gpt", "bart"), figure.subplots(2, 2), strict=True):
        plain, fast = (
            replace(PRESETS[f"{family}{kind}_tiny"], data=(text,), eval_data=(eval_text,))
            for kind in ("", "_fast")
        )
        plain_narrow = tuned(plain, out)
        plain_wide = tuned(widened(plain, epochs=1), out)
        # The wide fast model trains on half as many tokens as the wide plain model.
        tokens_per_step = fast.seq_len * fast.rows_on_cpu
        fast_wide = widened(fast, steps=run(plain_wide, out).tokens // (2 * tokens_per_step))
        for axes, pair in zip(panels, [(plain_narrow, fast), (plain_wide, fast_wide)], strict=True):
            for cfg in pair:
                results = over_seeds(f"{cfg.preset} at hidden size {cfg.model.width}", cfg, out)
                seconds, losses = zip(*results[1].curve[1:], strict=True)
                axes.plot(seconds, losses, ".-", label=cfg.preset)
            axes.set(
                title=f"hidden size {cfg.model.width}", xlabel="seconds", ylabel="validation loss"
            )
            axes.set_xlim(0)
            axes.grid(alpha=0.3)
            axes.legend()
        for name, cfg in ablations(fast, plain_narrow).items():
            print(f"  without {name}: {run(cfg, out).loss - run(fast, out).loss:+.3f}", flush=True)
    if picture:
        figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    tyro.cli(main)
