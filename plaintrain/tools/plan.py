"""--plan: compile the training step for a TPU slice or for H100s, without having them.

The compiler needs only shapes and a description of the devices. We print the step's peak memory,
its FLOPs, and the collectives that we find in the compiled program's text (XLA's HLO).
"""

import importlib.util
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental.topologies import get_topology_desc
from jax.sharding import Mesh

import data
import utils
from model import Batch
from plaintrain.inputs import packing
from plaintrain.runs import setup, summary
from plaintrain.settings import Config, UserError
from plaintrain.system import flops, memory
from plaintrain.system.console import say
from plaintrain.tools import tpu_names

_GIB = 2**30
_EXAMPLES = "give one such as v4-32, v5litepod-8, v6e-16, v5p:4x4x8 or h100:8"
_ASSUMED_MFU = 0.4

# --- Parsing the compiled step's HLO text ---


_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "collective-permute", "all-to-all")
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z0-9-]*)\(([^)]*)")
_CALLED = re.compile(
    r"(?:calls|body|true_computation|false_computation)=%([\w.-]+)|branch_computations=\{(.*?)\}"
)


class Operation(NamedTuple):
    """One HLO instruction of the step."""

    name: str
    result: str  # the shape of the result
    kind: str  # the opcode, such as "all-gather"
    inputs: list[str]  # the names of the operands
    line: str
    caller: str  # the name of the computation that contains the instruction
    times: int = 1  # how often one step runs the instruction

    @property
    def called(self) -> list[str]:
        """Return the names of the computations that a fusion, a loop or a conditional calls."""
        names = " ".join(map("".join, _CALLED.findall(self.line)))
        return re.findall(r"[\w.-]+", names)


# A program has each computation's instructions by name. The main computation is called "entry".
Program = dict[str, dict[str, Operation]]


def parse(text: str) -> Program:
    """Parse the instructions in a compiled step's `as_text()`."""
    program: Program = {}
    for entry, caller, body in re.findall(r"(?ms)^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)\n\}$", text):
        instructions = {}
        for line in re.split(r"\n(?=  (?:ROOT )?%)", body):  # A kernel call may span several lines.
            if match := _INSTRUCTION.match(line):
                name, result, kind, operands = match.groups()
                inputs = re.findall(r"%([\w.-]+)", operands)
                instructions[name] = Operation(name, result, kind, inputs, line, caller)
        program["entry" if entry else caller] = instructions
    return program


def trips(program: Program, op: Operation) -> int:
    """Return how often `op` runs the computations that it calls.

    A loop counts once if its trip count depends on the data.
    """
    if known := re.search(r'known_trip_count":\{"n":"(\d+)', op.line):
        return int(known[1])
    loop = re.search(r"condition=%([\w.-]+)", op.line)
    if not loop:
        return 1
    # A scan counts from 0 up to the one constant in its condition.
    condition = "\n".join(each.line for each in program[loop[1]].values())
    limits = re.findall(r"= s32\[\]\S* constant\((\d+)\)", condition)
    return int(limits[0]) if len(limits) == 1 else 1


def operations(text: str) -> Iterator[Operation]:
    """Yield every instruction of the step, including those in loops, conditionals and fusions."""
    program = parse(text)

    def walk(name: str, times: int) -> Iterator[Operation]:
        for op in program[name].values():
            yield op._replace(times=times)
            for called in op.called:
                yield from walk(called, times * trips(program, op))

    return walk("entry", 1)


def arrays_in(shape: str) -> list[tuple[float, list[int]]]:
    """Return the bytes per element and the dimensions of each array in an HLO `shape`."""
    arrays = re.findall(r"(?:pred|(?:bf|[fsu])(\d+)\w*)\[([\d,]*)\]", shape)
    return [(int(bits or 8) / 8, [*map(int, re.findall(r"\d+", dims))]) for bits, dims in arrays]


def shape_bytes(shape: str) -> float:
    """Return the total bytes of the arrays in an HLO `shape`."""
    return sum(itemsize * math.prod(dims) for itemsize, dims in arrays_in(shape))


def collectives(text: str) -> dict[str, tuple[int, int]]:
    """Return each kind of collective's count per step, and the bytes of its results per device."""
    counts = Counter[str]()
    sizes = Counter[str]()
    seen_chains = set()
    for op in operations(text):
        # An asynchronous collective counts at its "-done". The shape of its "-start" would include
        # the operands.
        kind = op.kind.removesuffix("-done")
        if kind not in _COLLECTIVES:
            continue
        # A collective that overlaps with other work is repeated in each fusion that it runs beside.
        if chain := re.search(r'chain_id="(\d+)"', op.line):
            if chain[1] in seen_chains:
                continue
            seen_chains.add(chain[1])
        if op.caller.startswith("all-reduce-scatter"):  # This is the TPU compiler's name for it.
            kind = "reduce-scatter"
        counts[kind] += op.times
        sizes[kind] += op.times * int(shape_bytes(op.result))
    return {kind: (counts[kind], sizes[kind]) for kind in _COLLECTIVES if kind in counts}


# --- Stand-in devices, which can compile a step but not run it ---


_H100_CONFIG = """gpu_device_info {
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
def _h100s(count: int) -> Iterator[list[Any]]:
    """Yield `count` stand-ins for H100 GPUs."""
    # XLA would log that a step is too large, which we report ourselves.
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    names = cudnn._custom_name_maps
    if jax.__version_info__ >= (0, 12):
        # This version's compiler would ask cuDNN to build attention, so rename and mock the calls.
        names = {key: f"planned{name}" for key, name in names.items()}
        os.environ["XLA_FLAGS"] = f"{os.getenv('XLA_FLAGS', '')} --xla_gpu_mock_custom_calls=true"
    try:
        gpus = get_topology_desc(
            platform="cuda", target_config=_H100_CONFIG, topology=f"1x1x{count}"
        )
    except (RuntimeError, NotImplementedError) as error:
        cause = str(error).splitlines()[0][:200]
        fix = 'needs NVIDIA\'s compiler, on Linux: pip install "jax[cuda13]"'
        raise UserError(f"--plan h100:{count} {fix} ({cause}).") from error
    with mock.patch.multiple(  # JAX would ask this machine for its GPU and cuDNN versions.
        cudnn,
        _custom_name_maps=names,
        check_cudnn_version=lambda: 91900,
        check_compute_capability=lambda minimum: float(minimum) <= 9,
        is_cuda_compute_capability_equal=lambda capability: capability == "9.0",
    ):
        yield list(gpus.devices)


def _stand_ins(target: str) -> AbstractContextManager[list[Any]]:
    """Return a context with stand-ins for `target`. A real accelerator stays free for its run."""
    gpus = re.fullmatch(r"h100:([1-9]\d{0,3})", target)
    topology = tpu_names.topology(target)
    if not (gpus or topology):
        raise UserError(f"--plan {target!r} is not a TPU slice or a number of H100s; {_EXAMPLES}.")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # Stand-ins cannot load from it.
    return _h100s(int(gpus[1])) if gpus else nullcontext(_tpu_slice(str(topology)))


def _tpu_slice(topology: str) -> list[Any]:
    """Return stand-ins for the devices of a TPU slice, such as "v4:2x2x4"."""
    from jax._src import cloud_tpu_init

    if importlib.util.find_spec("libtpu") is None:
        raise UserError('--plan needs the TPU compiler, on Linux: pip install "jax[tpu]".')
    # Keep the TPU library from asking a metadata server, and from taking its lock.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost")
    os.environ.update(TPU_ACCELERATOR_TYPE="v5litepod-8", ALLOW_MULTIPLE_LIBTPU_LOAD="1")
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    # Otherwise JAX 0.12 writes its kernels for a newer compiler than the installed one.
    cloud_tpu_init.running_in_cloud_tpu_vm = True
    options: dict[str, Any] = {}
    if topology.startswith("v4:"):  # As on a TPU VM, a chip's two cores are one device.
        options["chip_config_name"] = "megacore"
    if topology.endswith(":1x1"):
        options["chips_per_host_bounds"] = (1, 1, 1)
    try:
        return list(get_topology_desc(topology, platform="tpu", **options).devices)
    except jax.errors.JaxRuntimeError as error:
        cause = str(error).splitlines()[0][:200]
        raise UserError(
            f"the TPU compiler has no slice {topology} ({cause}); {_EXAMPLES}."
        ) from error


# --- The plan ---


def batch_shapes(cfg: Config, mesh: Mesh, rows: int) -> Batch:
    """Return the shapes of a training batch of `rows` sequences.

    Real batches of sequence-to-sequence data or of captions can have shorter sequences.
    """
    net = cfg.model
    sequence = packing.decoder_row([([0, 0], [1, 1])], cfg.seq_len)
    if net.encoder_layers:
        source = data.pack([], min(net.image_tokens + cfg.seq_len, net.max_positions), pad=0)
        pixels = np.zeros((net.image_size, net.image_size, 3), np.uint8) if net.image_size else None
        sequence = replace(sequence, source=replace(source, pixels=pixels))
    sharding = utils.batch_sharding(mesh)
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype, sharding=sharding), sequence
    )


def _print_memory(peak: float, state_shapes: Any, mesh: Mesh) -> None:
    capacity = memory.capacity(mesh)
    state = memory.bytes_per_device(state_shapes)
    say(f"peak memory: {peak / _GIB:.2f} GiB")
    if capacity:
        say(f"  capacity: {capacity / _GIB:.4g} GiB per device, so {peak / capacity:.0%} of it")
    say(f"  state: {state / _GIB:.2f} GiB (weights and optimizer)")
    say(f"  temporaries: {(peak - state) / _GIB:.2f} GiB (activations, gradients, gathers)")


def duration(cfg: Config, tokens_per_step: int, seconds_at_peak: float) -> str:
    """Describe how long the run would take, if a step takes `seconds_at_peak` at 100% MFU."""
    if cfg.steps is None and cfg.tokens is None:
        return "unknown, since --epochs depends on the data; give --steps or --tokens to see it"
    steps = cfg.steps or math.ceil((cfg.tokens or 0) / tokens_per_step)
    hours = steps * seconds_at_peak / _ASSUMED_MFU / 3600
    shown = f"{hours:,.1f}" if hours >= 1 else f"{hours:.2g}"
    return f"{steps:,} steps, or {shown} hours at an assumed MFU of {_ASSUMED_MFU:.0%}"


def _print_flops_and_collectives(cfg: Config, mesh: Mesh, batch: Batch, text: str) -> None:
    batch_size, length = batch.tokens.shape
    tokens = batch_size * length
    step_flops = batch_size * flops.per_sequence(cfg.model, batch)
    say(f"model FLOPs: {step_flops:.3g} per step")
    if chip := flops.chip(mesh.devices.flat[0]):
        seconds = step_flops / (chip.flops * mesh.size)
        say(f"least step time: {seconds:.3g} s, or {tokens / seconds:,.0f} tokens/s")
        say(f"run length: {duration(cfg, tokens, seconds)}")
    by_kind = collectives(text)
    say("collectives: " + ("count per step, and size of results per device" if by_kind else "none"))
    for kind, (count, size) in by_kind.items():
        say(f"  {kind}: {count:,}, {size / _GIB:,.2f} GiB")


def _compile_and_print_memory(mesh: Mesh, state: Any, lowered: Any) -> Any:
    """Compile the step and print its memory. Raise if it does not fit."""
    try:
        with memory.explaining_out_of_memory(mesh):
            compiled = lowered.compile()
    except memory.OutOfMemory as error:
        if needed := memory.bytes_in_error(error.__cause__):
            _print_memory(needed, state, mesh)
        raise
    peak = memory.compiled_peak(compiled, mesh)
    _print_memory(peak, state, mesh)
    if mesh.devices.flat[0].platform == "gpu" and peak > (memory.capacity(mesh) or peak):
        raise memory.too_large(mesh, peak)  # Only a TPU's compiler raises this by itself.
    return compiled


def show(cfg: Config, init_state: Callable, make_step: Callable) -> str:
    """Print what train.py's step would need on `cfg.plan`, and return the compiled step's text."""
    with _stand_ins(str(cfg.plan).lower()) as devices:
        mesh = utils.make_mesh(devices, **vars(cfg.mesh))
        cfg = setup.without_data(cfg, mesh)
        batch = batch_shapes(cfg, mesh, cfg.batch_size or 0)
        cfg = memory.fitted(cfg, mesh, batch)
        say(summary.without_data(cfg, mesh))
        state = utils.shapes_of(lambda: init_state(cfg, mesh), cfg.model, mesh)
        lowered = make_step(cfg, mesh, cfg.steps or 100_000).lower(state, batch)
        text = _compile_and_print_memory(mesh, state, lowered).as_text()
        _print_flops_and_collectives(cfg, mesh, batch, text)
        return text
