"""Estimate a step's time from its compiled text, without an accelerator. It takes --plan's flags.

python -m benchmarks.roofline --preset gpt2_small --plan h100:1

For an H100, each kernel takes the longer of its matmuls and its memory traffic, plus a launch. This
roofline knows nothing of tiling, the L2 cache, overlap or the links between GPUs, and is not a
measured time. For a TPU, it adds up the compiler's own estimates of cycles.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import train
from config import parse_args
from plaintrain.system import console, hosts
from plaintrain.tools import plan
from plaintrain.tools.plan import Operation, Program, arrays_in, parse, shape_bytes, trips

_MATMULS, _ATTENTION, _BYTES = 750e12, 400e12, 3e12  # a second, as the best kernels reach them
_LAUNCH = 2e-6
_FREE = "parameter constant tuple get-tuple-element bitcast after-all partition-id opt-barrier"
_SLICES, _UPDATES = ("slice", "dynamic-slice", "gather"), {"dynamic-update-slice": 1, "scatter": 2}


class Kernel(NamedTuple):
    """One launch, or one in each trip of a loop."""

    seconds: float  # over all trips
    part: str  # "matmuls", "attention" or "the rest"
    op: Operation


def _matmul(ops: dict[str, Operation], op: Operation) -> float:
    """Seconds of arithmetic. Float32 takes twice as long."""
    width, left = arrays_in(ops[op.inputs[0]].result)[0]
    axes = re.findall(r'lhs_contracting_dim\w+"?[=:] ?[{\[](.*?)[}\]]', op.line)[0]
    summed = math.prod(left[int(axis)] for axis in re.findall(r"\d+", axes))
    return 2 * math.prod(arrays_in(op.result)[0][1]) * summed * (1 + (width == 4)) / _MATMULS


def _attention(ops: dict[str, Operation], op: Operation) -> float:
    """Seconds for two matmuls forward or five backward, of which a causal mask skips half."""
    q_BTHK, k_BSGK = (arrays_in(ops[name].result)[0][1] for name in op.inputs[:2])
    matmuls = (5 if "Backward" in op.line else 2) / (2 if "CAUSAL" in op.line else 1)
    return 2 * matmuls * math.prod(q_BTHK) * k_BSGK[1] / _ATTENTION


def _read(fusion: dict[str, Operation], op: Operation) -> float:
    """The bytes that `fusion` reads of `op`: only slices, if nothing else uses it."""

    def taken(user: Operation) -> float:
        if user.kind == "bitcast":
            return _read(fusion, user)
        if user.inputs[0] == op.name and user.kind in (*_SLICES, *_UPDATES):
            return shape_bytes(user.result) * (user.kind in _SLICES)
        return shape_bytes(op.result)

    each = [taken(user) for user in fusion.values() if op.name in user.inputs]
    return min(shape_bytes(op.result), sum(each or [math.inf]))


def _traffic(fusion: dict[str, Operation]) -> float:
    """The bytes that it reads and writes. An update in place writes only what it changes."""
    ops = list(fusion.values())
    read = sum(_read(fusion, op) for op in ops if op.kind == "parameter")
    moved = read + shape_bytes(ops[-1].result)
    for op in (op for op in ops if op.kind in _UPDATES):
        moved += shape_bytes(fusion[op.inputs[_UPDATES[op.kind]]].result) - shape_bytes(op.result)
    return moved


def _kernel(program: Program, ops: dict, op: Operation, times: int) -> Kernel:
    written = shape_bytes(re.sub(r"[su]8\[\d+\]", "", op.result))  # without a library's scratch
    moved = written + sum(shape_bytes(ops[name].result) for name in op.inputs)
    part, work = "the rest", 0.0
    if op.kind in ("fusion", "fusion-start"):
        moved = _traffic(fusion := program[op.called[0]])
        if dots := [_matmul(fusion, each) for each in fusion.values() if each.kind == "dot"]:
            part, work = "matmuls", sum(dots)
    elif "__cublas" in op.line:
        part, work = "matmuls", _matmul(ops, op)
    elif "fmha" in op.line:
        part, work = "attention", _attention(ops, op)
    return Kernel(times * (max(work, moved / _BYTES) + _LAUNCH), part, op)


def kernels(program: Program, name: str = "entry", times: int = 1) -> Iterator[Kernel]:
    """Those of a step, through its loops and the slowest branch of each choice."""
    for op in program[name].values():
        if op.kind in ("while", "conditional"):
            each = [[*kernels(program, way, times * trips(program, op))] for way in op.called]
            yield from max(each, key=lambda way: sum(kernel.seconds for kernel in way))
        elif '"dynamic_slice_fusion"' in op.line:  # A library's call on a slice, not on a copy.
            yield from (k for k in kernels(program, op.called[0], times) if k.part != "the rest")
        elif op.kind not in _FREE.split() and not op.kind.endswith("-done"):
            yield _kernel(program, program[name], op, times)


def h100_roofline(text: str) -> dict[str, float]:
    """The least seconds of a step's "matmuls", of its "attention" and of "the rest"."""
    seconds = dict.fromkeys(["matmuls", "attention", "the rest"], 0.0)
    for kernel in kernels(parse(text)):
        seconds[kernel.part] += kernel.seconds
    return seconds


def tpu_cycles(text: str) -> int:
    """Add up the compiler's estimates. It gives none for kernels, collectives or gathers."""
    estimates = (
        (re.search(r'"estimated_cycles":"(\d+)"', op.line), op) for op in plan.operations(text)
    )
    return sum(int(found[1]) * op.times for found, op in estimates if found)


def main() -> None:
    hosts.quiet_libraries()
    with console.command():
        cfg = parse_args()
        text = plan.show(cfg, train.init_state, train.make_train_step)
    if not str(cfg.plan).lower().startswith("h100"):
        print(f"estimated cycles: {tpu_cycles(text) / 1e6:,.1f}M")
        return
    parts = h100_roofline(text)
    print(f"roofline: {1000 * sum(parts.values()):,.1f} ms; a lower bound, not a timing")
    for part, seconds in parts.items():
        print(f"  {part}: {1000 * seconds:,.1f} ms")


if __name__ == "__main__":
    main()
