"""How much sooner the fast presets reach the held-out loss of the plain ones.

    python -m benchmarks.recipes train.jsonl valid.jsonl --picture docs/recipes.png

Each figure is from runs of their own, with a whole schedule. Finished runs are read again, not
repeated, so the script can be stopped and started. All of it takes about two hours on one core.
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

    loss: float  # held out, at its end
    steps: int
    tokens: int
    seconds: float  # its steps at their median time, so without compiling and evaluating
    curve: list[tuple[float, float]]  # the held-out loss by such seconds


def run(cfg: Config, out: Path) -> Result:
    """Train as `cfg` says, unless that has been done under `out`."""
    out /= f"{identity.folder(cfg).name}-{cfg.steps or 'epoch'}"
    if not (out / "model").exists():
        every = (cfg.steps or 1000) // 6 if cfg.seed == 1 else 0  # Only one seed is drawn.
        bare: Any = {"save_every": 0, "keep_best": False, "predictions": 0, "jax_smi": False}
        with contextlib.redirect_stdout(io.StringIO()):
            train.train(replace(cfg, out=str(out), log_every=1, eval_every=every, **bare))
    rows = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
    updates = [row for row in rows if "loss" in row]
    each = median(row["step_time"] for row in updates if "step_time" in row)
    curve = [(row["step"] * each, row["eval_loss"]) for row in rows if "eval_loss" in row]
    return Result(curve[-1][1], updates[-1]["step"], updates[-1]["tokens"], curve[-1][0], curve)


def changed(cfg: Config, model: dict | None = None, **optim: Any) -> Config:
    """With other settings of the model and of the optimizer."""
    return replace(cfg, model=replace(cfg.model, **model or {}), optim=replace(cfg.optim, **optim))


def tuned(cfg: Config, out: Path) -> Config:
    """`cfg` at the rate that beats its half and its double on the first seed."""
    losses, best = dict[float, float](), cfg.optim.lr
    while untried := [lr for lr in (best, best / 2, best * 2) if lr not in losses]:
        losses[untried[0]] = run(changed(cfg, lr=untried[0]), out).loss
        best = min(losses, key=losses.__getitem__)
    tried = ", ".join(f"{lr:g}: {losses[lr]:.3f}" for lr in sorted(losses))
    print(f"{cfg.preset} at width {cfg.model.width}, by rate: {tried}", flush=True)
    return changed(cfg, lr=best)


def over_seeds(label: str, cfg: Config, out: Path) -> list[Result]:
    """The runs of all seeds, of which it prints a line."""
    results = [run(replace(cfg, seed=seed), out) for seed in range(_SEEDS)]
    losses, first = [result.loss for result in results], results[0]
    print(
        f"{label}: {mean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f}) "
        f"at {cfg.optim.lr:g}, {first.steps:,} steps, {first.tokens:,} tokens, "
        f"{median(result.seconds for result in results):.0f} s",
        flush=True,
    )
    return results


def widened(cfg: Config, *, steps: int | None = None, epochs: int | None = None) -> Config:
    """At three times the width, with half the rate."""
    sizes = {"width": 3 * cfg.model.width, "mlp_width": 3 * cfg.model.mlp_width}
    return replace(changed(cfg, sizes, lr=cfg.optim.lr / 2), steps=steps, epochs=epochs)


def ablations(fast: Config, plain: Config) -> dict[str, Config]:
    """`fast`, with each of its changes put back to what `plain` has."""

    def back(*names: str, **optim: Any) -> Config:
        return changed(fast, {name: getattr(plain.model, name) for name in names}, **optim)

    decay = {name: getattr(plain.optim, name) for name in ("schedule", "final_lr_ratio")}
    variants = {
        "Muon": back(name="adamw", lr=plain.optim.lr),
        "Muon's lower momentum": back(muon_momentum=plain.optim.muon_momentum),
        "the linear decay": back(**decay),
        "RoPE": back("positions"),
        "the norm on queries and keys": back("qk_norm"),
        "SwiGLU": back("activation", "mlp_width"),
        "RMSNorm and no biases": back("norm", "biases"),
        "pre-norm and a small start": back("norm_place", "init_std"),
        "a head of its own": back("tie_embeddings"),
        "biases on q, k and v": back("qkv_biases"),
        "shifted keys": back("shifted_keys"),
        "any change to the model": replace(fast, model=plain.model),
        "full rows": replace(fast, pack=False),
    }
    return {name: cfg for name, cfg in variants.items() if cfg != fast}


def main(
    text: str, held_out: str, /, out: Path = Path("runs/recipes"), picture: Path | None = None
) -> None:
    """Print each recipe's loss, tokens and time at both widths, and what each change is worth.

    Args:
        text: To train on.
        held_out: To evaluate on.
        out: For the runs.
        picture: Where to draw the loss against time.
    """
    hosts.quiet_libraries()
    figure = Figure(figsize=(8, 5.4), layout="constrained")
    for family, panels in zip(("gpt", "bart"), figure.subplots(2, 2), strict=True):
        plain, fast = (
            replace(PRESETS[f"{family}{kind}_tiny"], data=(text,), eval_data=(held_out,))
            for kind in ("", "_fast")
        )
        narrow, wide = tuned(plain, out), tuned(widened(plain, epochs=1), out)
        row = fast.seq_len * fast.rows_on_cpu
        half = widened(fast, steps=run(wide, out).tokens // (2 * row))
        for axes, pair in zip(panels, [(narrow, fast), (wide, half)], strict=True):
            for cfg in pair:
                results = over_seeds(f"{cfg.preset} at width {cfg.model.width}", cfg, out)
                axes.plot(*zip(*results[1].curve[1:], strict=True), ".-", label=cfg.preset)
            axes.set(title=f"width {cfg.model.width}", xlabel="seconds", ylabel="held-out loss")
            axes.set_xlim(0)
            axes.grid(alpha=0.3)
            axes.legend()
        for name, cfg in ablations(fast, narrow).items():
            print(f"  without {name}: {run(cfg, out).loss - run(fast, out).loss:+.3f}", flush=True)
    if picture:
        figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    tyro.cli(main)
