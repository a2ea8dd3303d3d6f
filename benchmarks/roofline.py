"""Estimate a step's time from its compiled HLO, without an accelerator. The flags are --plan's.

python -m benchmarks.roofline --preset gpt2_small --plan h100:1

For an H100, each kernel takes the longer of its matmul time and its memory time, plus a launch
overhead. This roofline bound ignores tiling, the L2 cache, overlap and the links between GPUs, and
is not a measured time. For a TPU, the script adds up the compiler's own estimates of cycles.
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

# The speeds that the best kernels reach on an H100.
_MATMUL_FLOPS_PER_S = 750e12
_ATTENTION_FLOPS_PER_S = 400e12
_BYTES_PER_S = 3e12
_LAUNCH_SECONDS = 2e-6

_FREE = "parameter constant tuple get-tuple-element bitcast after-all partition-id opt-barrier"
_SLICES = "slice", "dynamic-slice", "gather"
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}  # the index of the input with the new values


class Kernel(NamedTuple):
    """A GPU kernel, which is launched once, or once in each iteration of a loop."""

    seconds: float  # over all iterations
    part: str  # "matmuls", "attention" or "the rest"


def _matmul_seconds(ops: dict[str, Operation], op: Operation) -> float:
    """Return the seconds of a matmul's arithmetic. Float32 takes twice as long."""
    item_bytes, left_shape = arrays_in(ops[op.inputs[0]].result)[0]
    _, result_shape = arrays_in(op.result)[0]
    axes = re.findall(r'lhs_contracting_dim\w+"?[=:] ?[{\[](.*?)[}\]]', op.line)[0]
    contracted = math.prod(left_shape[int(axis)] for axis in re.findall(r"\d+", axes))
    seconds = 2 * math.prod(result_shape) * contracted / _MATMUL_FLOPS_PER_S
    return 2 * seconds if item_bytes == 4 else seconds


def _attention_seconds(ops: dict[str, Operation], op: Operation) -> float:
    """Return the seconds of two matmuls forward or five backward. A causal mask skips half."""
    q_BTHK, k_BSGK = (arrays_in(ops[name].result)[0][1] for name in op.inputs[:2])
    matmuls = 5 if "Backward" in op.line else 2
    seconds = 2 * matmuls * math.prod(q_BTHK) * k_BSGK[1] / _ATTENTION_FLOPS_PER_S
    return seconds / 2 if "CAUSAL" in op.line else seconds


def _bytes_read(fusion: dict[str, Operation], op: Operation) -> float:
    """Return the bytes of `op` that `fusion` reads. If `op` is only sliced, the slices count."""

    def read_by(user: Operation) -> float:
        if user.kind == "bitcast":
            return _bytes_read(fusion, user)
        if user.inputs[0] == op.name and user.kind in (*_SLICES, *_UPDATES):
            return shape_bytes(user.result) if user.kind in _SLICES else 0
        return shape_bytes(op.result)

    reads = [read_by(user) for user in fusion.values() if op.name in user.inputs]
    return min(shape_bytes(op.result), sum(reads or [math.inf]))


def _traffic(fusion: dict[str, Operation]) -> float:
    """Return the bytes that `fusion` reads and writes. An in-place update writes only its part."""
    ops = list(fusion.values())
    read = sum(_bytes_read(fusion, op) for op in ops if op.kind == "parameter")
    traffic = read + shape_bytes(ops[-1].result)
    for op in ops:
        if op.kind in _UPDATES:
            new_values = fusion[op.inputs[_UPDATES[op.kind]]]
            traffic += shape_bytes(new_values.result) - shape_bytes(op.result)
    return traffic


def _kernel(program: Program, ops: dict, op: Operation, times: int) -> Kernel:
    """Estimate the time of the kernel that runs `op`, which a step launches `times` times."""
    written = shape_bytes(re.sub(r"[su]8\[\d+\]", "", op.result))  # without a library's workspace
    traffic = written + sum(shape_bytes(ops[name].result) for name in op.inputs)
    part = "the rest"
    arithmetic_seconds = 0.0
    if op.kind in ("fusion", "fusion-start"):
        fusion = program[op.called[0]]
        traffic = _traffic(fusion)
        dots = [_matmul_seconds(fusion, each) for each in fusion.values() if each.kind == "dot"]
        if dots:
            part = "matmuls"
            arithmetic_seconds = sum(dots)
    elif "__cublas" in op.line:
        part = "matmuls"
        arithmetic_seconds = _matmul_seconds(ops, op)
    elif "fmha" in op.line:
        part = "attention"
        arithmetic_seconds = _attention_seconds(ops, op)
    seconds = max(arithmetic_seconds, traffic / _BYTES_PER_S) + _LAUNCH_SECONDS
    return Kernel(times * seconds, part)


def kernels(program: Program, name: str = "entry", times: int = 1) -> Iterator[Kernel]:
    """Yield a step's kernels, following its loops and the slowest branch of each conditional."""
    for op in program[name].values():
        if op.kind in ("while", "conditional"):
            branches = [
                list(kernels(program, called, times * trips(program, op))) for called in op.called
            ]
            yield from max(branches, key=lambda branch: sum(kernel.seconds for kernel in branch))
        elif '"dynamic_slice_fusion"' in op.line:  # A library reads the slice without a copy.
            yield from (k for k in kernels(program, op.called[0], times) if k.part != "the rest")
        elif op.kind not in _FREE.split() and not op.kind.endswith("-done"):
            yield _kernel(program, program[name], op, times)


def h100_roofline(text: str) -> dict[str, float]:
    """Return the roofline bounds, in seconds, of a step's "matmuls", "attention" and "the rest"."""
    seconds = dict.fromkeys(["matmuls", "attention", "the rest"], 0.0)
    for kernel in kernels(parse(text)):
        seconds[kernel.part] += kernel.seconds
    return seconds


def tpu_cycles(text: str) -> int:
    """Add up the compiler's estimates, which leave out custom kernels, collectives and gathers."""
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
