"""Print the presets' roofline bounds on H100s. This needs NVIDIA's compiler, but no GPU.

pip install -e ".[cuda]"
python -m benchmarks.floors
"""

import re
import subprocess
import sys
import time
from pathlib import Path

EXPERTS = """llama_1b --model.width 1024 --model.heads 8 --model.kv-heads 8 --model.decoder-layers 4
--model.mlp-width 1024 --model.experts 16 --batch-size 8"""
CASES = [(1, name) for name in ("bart_base", "gpt2_small", "gpt_fast", "llama_1b", EXPERTS)]
CASES += [(8, name) for name in ("bart_base", "gpt_fast", "llama_7b", "llama_7b --optim.name muon")]
# Each column's pattern finds its value in the output of benchmarks.roofline.
COLUMNS = {
    "layers, remat, loss chunk": r"layout +layers (\w+,) remat( \w+,) loss chunk( \d+)",
    **{part: rf"{part}: (\S+) ms" for part in ("roofline", "matmuls", "attention", "the rest")},
    "peak": r"peak memory: (\S+)",
}


def table_row(gpus: int, flags: str) -> str:
    """Compile one case in a subprocess, and return its row of the table."""
    start = time.monotonic()
    command = [sys.executable, "-m", "benchmarks.roofline", "--preset", *flags.split()]
    command += ["--plan", f"h100:{gpus}"]
    output = subprocess.check_output(command, text=True, cwd=Path(__file__).parent.parent)
    values = ["".join(re.findall(pattern, output)[0]) for pattern in COLUMNS.values()]
    collectives = [
        f"{count} {kind}s, {gib}"
        for kind, count, gib in re.findall(r"  (\S+): (\S+), (\S+) GiB", output)
    ]
    name = "16 experts" if flags == EXPERTS else f"`{flags}`"
    cells = name, str(gpus), *values, f"{time.monotonic() - start:.0f} s", "; ".join(collectives)
    return f"| {' | '.join(cells)} |"


def main() -> None:
    print(f"| preset | GPUs | {' | '.join(COLUMNS)} | planning | collectives |")
    print("|---" * (len(COLUMNS) + 4) + "|")
    for case in CASES:
        print(table_row(*case), flush=True)


if __name__ == "__main__":
    main()
