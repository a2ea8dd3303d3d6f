"""An H100 without one: stand-ins to compile for, and the floor of a step that was compiled so.

A kernel's floor is the longer of its products and its memory traffic, and a launch. It knows
nothing of tiling, the L2 cache, overlap or the links between cards, and is no measured time.
"""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental.topologies import get_topology_desc

from config import UserError
from plaintrain.perf import hlo

_PRODUCTS, _ATTENTION, _BYTES = 750e12, 400e12, 3e12  # a second, as the best kernels reach them
_LAUNCH = 2e-6
_FREE = "parameter constant tuple get-tuple-element bitcast after-all partition-id opt-barrier"
_SLICES, _UPDATES = ("slice", "dynamic-slice", "gather"), {"dynamic-update-slice": 1, "scatter": 2}
_CARD = """gpu_device_info {
  name: "NVIDIA H100 80GB HBM3" device_memory_size: 84942979072 memory_bandwidth: 3352320000000
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  driver_version: "13.0.0" runtime_version: "13.0.0" dnn_version: "9.19.0" }
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 19 }"""


@contextmanager
def stand_ins(count: int) -> Iterator[list[Any]]:
    """So many cards, which compile and cannot run."""
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"  # It would log that a step is too large; we say so.
    names = cudnn._custom_name_maps
    if jax.__version_info__ >= (0, 12):  # Its compiler would have cuDNN itself build attention.
        names = {key: f"planned{name}" for key, name in names.items()}
        os.environ["XLA_FLAGS"] = f"{os.getenv('XLA_FLAGS', '')} --xla_gpu_mock_custom_calls=true"
    try:
        cards = get_topology_desc(platform="cuda", target_config=_CARD, topology=f"1x1x{count}")
    except (RuntimeError, NotImplementedError) as error:
        cause = str(error).splitlines()[0][:200]
        mend = 'needs NVIDIA\'s compiler, on Linux: pip install "jax[cuda13]"'
        raise UserError(f"--plan h100:{count} {mend} ({cause}).") from error
    with mock.patch.multiple(  # JAX would ask this machine for its card and its cuDNN.
        cudnn,
        _custom_name_maps=names,
        check_cudnn_version=lambda: 91900,
        check_compute_capability=lambda least: float(least) <= 9,
        is_cuda_compute_capability_equal=lambda capability: capability == "9.0",
    ):
        yield list(cards.devices)


class Kernel(NamedTuple):
    """One launch, or one in each trip of a loop."""

    seconds: float  # over all trips
    part: str  # "products", "attention" or "the rest"
    op: hlo.Operation


def _product(ops: dict[str, hlo.Operation], op: hlo.Operation) -> float:
    """Seconds of arithmetic. Float32 takes twice as long."""
    width, left = hlo.arrays(ops[op.inputs[0]].result)[0]
    axes = re.findall(r'lhs_contracting_dim\w+"?[=:] ?[{\[](.*?)[}\]]', op.line)[0]
    summed = math.prod(left[int(axis)] for axis in re.findall(r"\d+", axes))
    return 2 * math.prod(hlo.arrays(op.result)[0][1]) * summed * (1 + (width == 4)) / _PRODUCTS


def _attention(ops: dict[str, hlo.Operation], op: hlo.Operation) -> float:
    """Seconds for two products forwards or five backwards, of which a causal mask skips half."""
    q_BTHK, k_BSGK = (hlo.arrays(ops[name].result)[0][1] for name in op.inputs[:2])
    products = (5 if "Backward" in op.line else 2) / (2 if "CAUSAL" in op.line else 1)
    return 2 * products * math.prod(q_BTHK) * k_BSGK[1] / _ATTENTION


def _read(fusion: dict[str, hlo.Operation], op: hlo.Operation) -> float:
    """The bytes that `fusion` reads of `op`: only slices, if nothing else uses it."""

    def taken(user: hlo.Operation) -> float:
        if user.kind == "bitcast":
            return _read(fusion, user)
        if user.inputs[0] == op.name and user.kind in (*_SLICES, *_UPDATES):
            return hlo.size(user.result) * (user.kind in _SLICES)
        return hlo.size(op.result)

    each = [taken(user) for user in fusion.values() if op.name in user.inputs]
    return min(hlo.size(op.result), sum(each or [math.inf]))


def _traffic(fusion: dict[str, hlo.Operation]) -> float:
    """The bytes that it reads and writes. An update in place writes only what it changes."""
    ops = list(fusion.values())
    moved = hlo.size(ops[-1].result) + sum(_read(fusion, x) for x in ops if x.kind == "parameter")
    for op in (op for op in ops if op.kind in _UPDATES):
        moved += hlo.size(fusion[op.inputs[_UPDATES[op.kind]]].result) - hlo.size(op.result)
    return moved


def _kernel(program: hlo.Program, ops: dict, op: hlo.Operation, times: int) -> Kernel:
    written = hlo.size(re.sub(r"[su]8\[\d+\]", "", op.result))  # without a library's scratch
    moved = written + sum(hlo.size(ops[name].result) for name in op.inputs)
    part, work = "the rest", 0.0
    if op.kind in ("fusion", "fusion-start"):
        moved = _traffic(fusion := program[op.called[0]])
        if dots := [_product(fusion, each) for each in fusion.values() if each.kind == "dot"]:
            part, work = "products", sum(dots)
    elif "__cublas" in op.line:
        part, work = "products", _product(ops, op)
    elif "fmha" in op.line:
        part, work = "attention", _attention(ops, op)
    return Kernel(times * (max(work, moved / _BYTES) + _LAUNCH), part, op)


def kernels(program: hlo.Program, name: str = "entry", times: int = 1) -> Iterator[Kernel]:
    """Those of a step, through its loops and the slowest branch of each choice."""
    for op in program[name].values():
        if op.kind in ("while", "conditional"):
            each = [[*kernels(program, way, times * hlo.trips(program, op))] for way in op.called]
            yield from max(each, key=lambda way: sum(kernel.seconds for kernel in way))
        elif '"dynamic_slice_fusion"' in op.line:  # A library's call on a slice, not on a copy.
            yield from (k for k in kernels(program, op.called[0], times) if k.part != "the rest")
        elif op.kind not in _FREE.split() and not op.kind.endswith("-done"):
            yield _kernel(program, program[name], op, times)


def floor(text: str) -> dict[str, float]:
    """The least seconds of a step's "products", of its "attention" and of "the rest"."""
    seconds = dict.fromkeys(["products", "attention", "the rest"], 0.0)
    for kernel in kernels(hlo.parse(text)):
        seconds[kernel.part] += kernel.seconds
    return seconds
