"""SIGKILL a run again and again, and check that it ends like a run that was never killed.

    python -m benchmarks.kills --runs 10       # 50 kills

Each run starts with an empty cache. It is killed five times: while it tokenizes, at a random time
after its launch, during a random save, after a random step and during its export. Then it finishes.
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


def run_until(folder: Path, should_kill: Callable[[], object]) -> bool:
    """Train in `folder` until `should_kill()` is true. Return False if the run ends before that."""
    folder.mkdir(exist_ok=True)
    command = [sys.executable, str(Path(__file__).parent.parent / "train.py"), *FLAGS.split()]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        while process.poll() is None and not should_kill():
            time.sleep(0.003)
        process.kill()
    assert process.wait() in (0, -signal.SIGKILL), (folder / "log").read_text()
    return process.returncode != 0


def result(folder: Path) -> tuple[bytes, list[dict[str, Any]]]:
    """Return the exported weights, and the metrics without their timings."""
    records = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    blank_timings = dict.fromkeys(("step_time", "tokens_per_s", "data_wait", "mfu"))
    untimed = [record | blank_timings for record in records]
    return (folder / "run/model/model.safetensors").read_bytes(), untimed


def kill_five_times(folder: Path, seconds: float, rng: random.Random) -> Counter[str]:
    """Count the kills by the phase that they hit, judging by the files that they leave behind.

    An uninterrupted run takes about `seconds`.
    """

    def exists(pattern: str) -> bool:
        return any(folder.glob(pattern))

    def random_step(within: int) -> int:
        """Return a step that is at most `within` steps after the latest checkpoint."""
        saved = [int(p.name) for p in folder.glob("run/checkpoints/*") if p.name.isdecimal()]
        return max(saved, default=0) + rng.randint(1, within)

    def is_past(step: int) -> bool:
        metrics = folder / "run/metrics.jsonl"
        return metrics.exists() and b'{"step": %d,' % step in metrics.read_bytes()

    hits = Counter[str]()
    partial_tokens = "cache/unfinished-*/tokens-*/tokens.bin"
    killed = run_until(folder, lambda: exists(partial_tokens))
    hits["tokenizing"] += killed and exists(partial_tokens)

    deadline = time.monotonic() + rng.uniform(0, seconds)
    hits["a random time"] += run_until(folder, lambda: time.monotonic() > deadline or is_past(50))

    step = random_step(20)
    partial_save = "run/checkpoints/*tmp*/" + rng.choice(["*", "state*/*"])
    killed = run_until(folder, lambda: is_past(step) and exists(partial_save))
    phase = "a save" if exists("run/checkpoints/*tmp*") else "just after a save"
    hits[phase] += killed

    step = random_step(30)
    hits["a random step"] += run_until(folder, lambda: is_past(step))

    hits["the export"] += run_until(folder, lambda: exists("run/model"))
    return hits


def main(runs: int = 10, seed: int = 0) -> Counter[str]:
    """Fail unless each of `runs` ends with the reference's weights and metrics, bit for bit."""
    hits = Counter[str]()
    rng = random.Random(seed)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "text.txt").write_text("\n".join(samples.documents() * 3), "utf-8")
        reference = Path(scratch, "reference")
        start = time.monotonic()
        run_until(reference, lambda: False)
        seconds = time.monotonic() - start
        expected = result(reference)
        logged_steps = [record["step"] for record in expected[1] if "loss" in record]
        assert logged_steps == list(range(1, STEPS + 1))
        for number in range(1, runs + 1):
            folder = Path(scratch, str(number))
            hits += kill_five_times(folder, seconds, rng)
            run_until(folder, lambda: False)
            assert result(folder) == expected, f"run {number} differs from the reference"
            print(
                f"{number} runs match the reference after {hits.total()} kills: {dict(hits)}",
                flush=True,
            )
    return hits


if __name__ == "__main__":
    tyro.cli(main)
