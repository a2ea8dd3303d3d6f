"""Measure llama_tiny's validation loss by hidden size and learning rate, with and without muP.

python -m benchmarks.mup train.jsonl valid.jsonl
"""

import io
import tempfile
from contextlib import redirect_stderr, redirect_stdout

import tyro

import train
from config import parse_args


def main(
    data: str,
    eval_data: str,
    /,
    widths: tuple[int, ...] = (64, 256),
    rates: tuple[float, ...] = (0.0005, 0.001, 0.002, 0.004, 0.008, 0.016, 0.032),
    steps: int = 300,
) -> None:
    """Print a table with a column for each learning rate. The lowest loss of each row is bold."""
    print(f"| | hidden size | {' | '.join(map(str, rates))} |")
    print("|---" * (2 + len(rates)) + "|")
    for name, mup_width in ("plain", 0), ("muP", 64):
        for width in widths:
            losses = []
            for rate in rates:
                flags = f"--preset llama_tiny --model.width {width} --model.mlp-width {3 * width}"
                flags += f" --model.mup-width {mup_width} --optim.lr {rate} --steps {steps}"
                flags += " --eval-every 0 --predictions 0 --no-jax-smi"
                quiet = io.StringIO()
                with (
                    tempfile.TemporaryDirectory() as out,
                    redirect_stdout(quiet),
                    redirect_stderr(quiet),
                ):
                    files = "--data", data, "--eval-data", eval_data, "--out", out
                    state = train.train(parse_args([*flags.split(), *files]))
                losses.append(state.outcome.metrics["eval_loss"])
            cells = (f"**{x:.3f}**" if x == min(losses) else f"{x:.3f}" for x in losses)
            print(f"| {name} | {width} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
