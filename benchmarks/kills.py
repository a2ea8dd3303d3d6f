"""SIGKILL a run again and again, and check that it ends as one that was never killed.

    python -m benchmarks.kills --runs 10       # 50 kills

Each run starts with an empty cache. It is killed while it tokenises, at a random time after its
start, in a random save, after a random step and in its export, and is then let finish.
"""

import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tyro

from plaintrain.inputs import samples

STEPS = 120
FLAGS = f"""--preset bart_tiny --data ../text.txt --eval-fraction 0.002 --tokenizer bytes
--model.width 16 --model.heads 2 --model.mlp-width 32 --model.encoder-layers 1
--model.decoder-layers 1 --model.dropout 0.1 --steps {STEPS} --log-every 1 --eval-every 25
--save-every 10 --predictions 0 --cache-dir cache --out run"""


def run_until(folder: Path, moment: Callable[[], object]) -> bool:
    """Start the command in `folder`, and kill it once `moment` holds. False if it ends first."""
    folder.mkdir(exist_ok=True)
    command = [sys.executable, str(Path(__file__).parent.parent / "train.py"), *FLAGS.split()]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        while process.poll() is None and not moment():
            time.sleep(0.003)
        process.kill()
    assert process.wait() in (0, -signal.SIGKILL), (folder / "log").read_text()
    return process.returncode != 0


def result(folder: Path) -> tuple[bytes, list[dict[str, Any]]]:
    """The exported weights, and the metrics without their timings."""
    rows = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    untimed = [
        row | dict.fromkeys(("step_time", "tokens_per_s", "data_wait", "mfu")) for row in rows
    ]
    return (folder / "run/model/model.safetensors").read_bytes(), untimed


def kill_five_times(folder: Path, seconds: float, rng: random.Random) -> Counter[str]:
    """The kills by what they hit, going by what is left. A whole run takes about `seconds`."""

    def has(pattern: str) -> bool:
        return any(folder.glob(pattern))

    def later(than: int) -> int:
        saved = [int(p.name) for p in folder.glob("run/checkpoints/*") if p.name.isdecimal()]
        return max(saved, default=0) + rng.randint(1, than)

    def is_past(step: int) -> bool:
        metrics = folder / "run/metrics.jsonl"
        return metrics.exists() and b'{"step": %d,' % step in metrics.read_bytes()

    hits, draft = Counter[str](), "cache/unfinished-*/tokens-*/tokens.bin"
    hits["tokenising"] += run_until(folder, lambda: has(draft)) and has(draft)
    deadline = time.monotonic() + rng.uniform(0, seconds)
    hits["a random time"] += run_until(folder, lambda: time.monotonic() > deadline or is_past(50))
    step, draft = later(20), "run/checkpoints/*tmp*/" + rng.choice(["*", "state*/*"])
    killed = run_until(folder, lambda: is_past(step) and has(draft))
    hits["a save" if has("run/checkpoints/*tmp*") else "just after a save"] += killed
    step = later(30)
    hits["a random step"] += run_until(folder, lambda: is_past(step))
    hits["the export"] += run_until(folder, lambda: has("run/model"))
    return hits


def main(runs: int = 10, seed: int = 0) -> Counter[str]:
    """Fail unless each of `runs` ends with the reference's weights and metrics, bit for bit."""
    hits, rng = Counter[str](), random.Random(seed)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "text.txt").write_text("\n".join(samples.documents() * 3), "utf-8")
        start = time.monotonic()
        run_until(reference := Path(scratch, "reference"), lambda: False)
        seconds, expected = time.monotonic() - start, result(reference)
        assert [row["step"] for row in expected[1] if "loss" in row] == list(range(1, STEPS + 1))
        for number in range(1, runs + 1):
            hits += kill_five_times(folder := Path(scratch, str(number)), seconds, rng)
            run_until(folder, lambda: False)
            assert result(folder) == expected, f"run {number} differs from the reference"
            print(f"{number} runs equal it, after {hits.total()} kills: {dict(hits)}", flush=True)
    return hits


if __name__ == "__main__":
    tyro.cli(main)
