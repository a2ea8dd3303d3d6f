"""How many tokens Muon and AdamW each need for the same held-out loss, both at tuned rates.

    python -m benchmarks.muon --preset llama_tiny --tokens 700000 --data ... --out runs/muon

It takes train.py's flags. AdamW's best run at --tokens sets the loss to reach. Each of Muon's
budgets is a run of its own, with its whole schedule: a point on a longer run's curve would still
have a high rate, and so a worse loss. Finished runs are read again, not repeated.
"""

import contextlib
import io
import json
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import train
from config import Config, parse_args

_SHARES = (0.5, 0.7, 1.0)  # of AdamW's tokens
_SEEDS = 3


def final_loss(cfg: Config, **changes: Any) -> float:
    """The held-out loss at the end of a run with these changes to `cfg`."""
    cfg = replace(cfg, **changes)
    out = Path(cfg.out or "runs/muon") / f"{cfg.optim.name}-{cfg.tokens:.0f}-{cfg.optim.lr:g}"
    out /= f"seed-{cfg.seed}"
    if not (out / "model").exists():
        with contextlib.redirect_stdout(io.StringIO()):
            train.train(replace(cfg, out=str(out), eval_every=0, save_every=0, jax_smi=False))
    return json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["eval_loss"]


def tuned_loss(cfg: Config, name: Any, tokens: float) -> float:
    """The mean loss over seeds, at the rate that beats its half and its double on the first."""
    cfg = replace(cfg, tokens=tokens, optim=replace(cfg.optim, name=name))
    losses: dict[float, float] = {}
    best = cfg.optim.lr
    while untried := [lr for lr in (best / 2, best, best * 2) if lr not in losses]:
        losses |= {lr: final_loss(cfg, optim=replace(cfg.optim, lr=lr)) for lr in untried}
        best = min(losses, key=losses.__getitem__)
    tuned = replace(cfg.optim, lr=best)
    seeds = [final_loss(cfg, optim=tuned, seed=cfg.seed + n) for n in range(_SEEDS)]
    tried = ", ".join(f"{lr:g}: {loss:.3f}" for lr, loss in sorted(losses.items()))
    print(
        f"{name}, {tokens:,.0f} tokens, rate {best:g}: {statistics.mean(seeds):.3f} "
        f"({min(seeds):.3f} to {max(seeds):.3f}); rates tried: {tried}",
        flush=True,
    )
    return statistics.mean(seeds)


def main() -> None:
    cfg = parse_args()
    if not cfg.tokens:
        raise SystemExit("Give AdamW's budget with --tokens.")
    target = tuned_loss(cfg, "adamw", cfg.tokens)
    budgets = [cfg.tokens * share for share in _SHARES]
    losses = [tuned_loss(cfg, "muon", tokens) for tokens in budgets]
    if not losses[-1] <= target <= losses[0]:
        raise SystemExit(f"AdamW's {target:.3f} is outside Muon's losses; change _SHARES.")
    needed = np.exp(np.interp(target, losses[::-1], np.log(budgets)[::-1]))
    print(f"Muon reaches {target:.3f} at {needed:,.0f} tokens: {cfg.tokens / needed:.2f}x fewer.")


if __name__ == "__main__":
    main()
