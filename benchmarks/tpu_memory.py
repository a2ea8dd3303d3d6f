"""The table of docs/measurements.md: each full-size preset through --plan.

    pip install "jax[tpu]"
    python -m benchmarks.tpu_memory                                        # minutes for each row
    python -m benchmarks.tpu_memory --preset llama_7b --topology v5e:4x8   # one row

Other flags are train.py's. A step that does not fit ends the script with --plan's advice.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

CASES = [
    ("v5e:2x4", "--preset bart_base"),
    ("v3:2x2", "--preset bart_base"),
    ("v4:2x2x1", "--preset bart_base"),
    ("v6e:2x4", "--preset bart_base"),
    ("v5e:2x4", "--preset bart_large"),
    ("v5e:2x4", "--preset finetune"),
    ("v5e:2x4", "--preset gpt2_small"),
    ("v5e:2x4", "--preset llama_1b"),
    ("v5e:4x4", "--preset llama_7b"),
    ("v5e:16x16", "--preset mixtral_8x7b"),
    ("v5e:4x8", "--preset lwm_7b"),
    ("v4:8x8x8", "--preset lwm_7b --seq-len 1048576 --mesh.seq 64"),
    ("v5e:2x4", "--preset florence2_base"),
    ("v5e:2x4", "--preset florence2_large"),
]
# For each column, where --plan prints it.
COLUMNS = {
    "rows x tokens": r"a step +(\d+) rows( x \d+)",
    "attention": r"(\w+) attention",
    "state": r"state: ([\d.]+)",
    "peak": r"peak memory: ([\d.]+)",
    "capacity": r"capacity: ([\d.]+)",
    "cycles": r"estimated cycles: ([\d,.]+M)",
    "least step time": r"least step time: (\S+ s)",
}


def row(topology: str, flags: list[str]) -> str:
    """One line of the table."""
    script, start = Path(__file__).parent.parent / "train.py", os.times().children_user
    command = [sys.executable, str(script), *flags, "--plan", topology]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    found = ("".join(re.findall(pattern, done.stdout)[0]) for pattern in COLUMNS.values())
    minutes = (os.times().children_user - start) / 60  # of one core
    name = " ".join(flags).removeprefix("--preset ")
    return f"| `{name}` | {topology} | {' | '.join(found)} | {minutes:.1f} min |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--topology", default="v5e:2x4")
    known, flags = parser.parse_known_args()
    print(f"| preset | slice | {' | '.join(COLUMNS)} | compiling |")
    print("|---" * (len(COLUMNS) + 3) + "|")
    for case in [(known.topology, flags)] if flags else [(t, f.split()) for t, f in CASES]:
        print(row(*case), flush=True)


if __name__ == "__main__":
    main()
