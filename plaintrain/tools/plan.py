"""--plan: compile the training step for a TPU or for H100s, from shapes alone."""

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

# --- What a compiled step does, read from its text ---


_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "collective-permute", "all-to-all")
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z0-9-]*)\(([^)]*)")
_CALLED = re.compile(
    r"(?:calls|body|true_computation|false_computation)=%([\w.-]+)|branch_computations=\{(.*?)\}"
)


class Operation(NamedTuple):
    """One instruction of the step."""

    name: str
    result: str  # its shape
    kind: str
    inputs: list[str]  # names
    line: str
    caller: str  # the name of the computation that it is in
    times: int = 1  # how often a step runs it

    @property
    def called(self) -> list[str]:
        """The computations inside a fusion, a loop or a choice."""
        return re.findall(r"[\w.-]+", " ".join(map("".join, _CALLED.findall(self.line))))


Program = dict[str, dict[str, Operation]]  # by computation, of which one is "entry", and by name


def parse(text: str) -> Program:
    """The instructions of a compiled step's `as_text()`."""
    program: Program = {}
    for entry, name, body in re.findall(r"(?ms)^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)\n\}$", text):
        found = program["entry" if entry else name] = {}
        for line in re.split(r"\n(?=  (?:ROOT )?%)", body):  # A kernel's has line breaks in it.
            if m := _INSTRUCTION.match(line):
                inputs = re.findall(r"%([\w.-]+)", m[4])
                found[m[1]] = Operation(m[1], m[2], m[3], inputs, line, name)
    return program


def trips(program: Program, op: Operation) -> int:
    """How often `op` runs what it calls. A loop whose trips follow from the data counts once."""
    if known := re.search(r'known_trip_count":\{"n":"(\d+)', op.line):
        return int(known[1])
    if not (loop := re.search(r"condition=%([\w.-]+)", op.line)):
        return 1
    # A scan counts from 0 up to the one constant in its condition.
    condition = "\n".join(each.line for each in program[loop[1]].values())
    limits = re.findall(r"= s32\[\]\S* constant\((\d+)\)", condition)
    return int(limits[0]) if len(limits) == 1 else 1


def operations(text: str) -> Iterator[Operation]:
    """Every instruction, through loops, branches and fusions."""
    program = parse(text)

    def inside(name: str, times: int) -> Iterator[Operation]:
        for op in program[name].values():
            yield op._replace(times=times)
            for called in op.called:
                yield from inside(called, times * trips(program, op))

    return inside("entry", 1)


def arrays_in(shape: str) -> list[tuple[float, list[int]]]:
    """For each array of `shape`, the bytes of a number and the lengths of its axes."""
    found = re.findall(r"(?:pred|(?:bf|[fsu])(\d+)\w*)\[([\d,]*)\]", shape)
    return [(int(bits or 8) / 8, [*map(int, re.findall(r"\d+", axes))]) for bits, axes in found]


def shape_bytes(shape: str) -> float:
    """In bytes."""
    return sum(width * math.prod(axes) for width, axes in arrays_in(shape))


def collectives(text: str) -> dict[str, tuple[int, int]]:
    """For each kind, how many a step has, and the bytes of their results on one device."""
    counts, sizes, seen = Counter[str](), Counter[str](), set()
    for op in operations(text):
        kind = op.kind.removesuffix("-done")  # Its "-start" has the operands in its shape too.
        if kind not in _COLLECTIVES:
            continue
        # One that overlaps with other work is written out in each fusion that it runs beside.
        if chain := re.search(r'chain_id="(\d+)"', op.line):
            if chain[1] in seen:
                continue
            seen.add(chain[1])
        if op.caller.startswith("all-reduce-scatter"):  # How the TPU compiler spells one.
            kind = "reduce-scatter"
        counts[kind] += op.times
        sizes[kind] += op.times * int(shape_bytes(op.result))
    return {kind: (counts[kind], sizes[kind]) for kind in _COLLECTIVES if kind in counts}


# --- An H100 without one ---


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
def _h100s(count: int) -> Iterator[list[Any]]:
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


_GIB = 2**30
_EXAMPLES = "give one such as v4-32, v5litepod-8, v6e-16, v5p:4x4x8 or h100:8"
_ASSUMED_MFU = 0.4


def _stand_ins(target: str) -> AbstractContextManager[list[Any]]:
    """Devices that compile, and cannot run. A real one is left to the run that has it."""
    cards = re.fullmatch(r"h100:([1-9]\d{0,3})", target)
    topology = tpu_names.topology(target)
    if not (cards or topology):
        raise UserError(f"--plan {target!r} is not a TPU slice or a number of H100s; {_EXAMPLES}.")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # Stand-ins cannot load from it.
    return _h100s(int(cards[1])) if cards else nullcontext(_tpu_slice(str(topology)))


def _tpu_slice(topology: str) -> list[Any]:
    from jax._src import cloud_tpu_init

    if importlib.util.find_spec("libtpu") is None:
        raise UserError('--plan needs the TPU compiler, on Linux: pip install "jax[tpu]".')
    # So that the library asks no metadata server, and takes no lock.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost")
    os.environ.update(TPU_ACCELERATOR_TYPE="v5litepod-8", ALLOW_MULTIPLE_LIBTPU_LOAD="1")
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    # Else JAX 0.12 writes its kernels for the next compiler, not for the one that is installed.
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


def batch_shapes(cfg: Config, mesh: Mesh, rows: int) -> Batch:
    """A batch as training would have it. Rows of pairs or captions can be shorter than these."""
    net, row = cfg.model, packing.decoder_row([([0, 0], [1, 1])], cfg.seq_len)
    if net.encoder_layers:
        source = data.pack([], min(net.image_tokens + cfg.seq_len, net.max_positions), pad=0)
        pixels = np.zeros((net.image_size, net.image_size, 3), np.uint8) if net.image_size else None
        row = replace(row, source=replace(source, pixels=pixels))
    sharding = utils.row_sharding(mesh)
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype, sharding=sharding), row
    )


def _print_memory(peak: float, state_shapes: Any, mesh: Mesh) -> None:
    room, state = memory.capacity(mesh), memory.bytes_a_device(state_shapes)
    say(f"peak memory: {peak / _GIB:.2f} GiB")
    if room:
        say(f"  capacity: {room / _GIB:.4g} GiB a device, so {peak / room:.0%} of it")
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


def _print_work(cfg: Config, mesh: Mesh, batch: Batch, text: str) -> None:
    (rows, length), device = batch.tokens.shape, mesh.devices.flat[0]
    work = rows * flops.per_row(cfg.model, batch)
    say(f"model FLOPs: {work:.3g} a step")
    if chip := flops.chip(device):
        seconds = work / (chip.flops * mesh.size)
        say(f"least step time: {seconds:.3g} s, or {rows * length / seconds:,.0f} tokens/s")
        say(f"run length: {duration(cfg, rows * length, seconds)}")
    each = collectives(text)
    say("collectives: " + ("in a step, with their results on a device" if each else "none"))
    for kind, (count, size) in each.items():
        say(f"  {kind}: {count:,}, {size / _GIB:,.2f} GiB")


def _compiled(mesh: Mesh, state: Any, lowered: Any) -> Any:
    """Compile the step and print its memory. Raise if it does not fit."""
    try:
        with memory.on_memory(mesh):
            compiled = lowered.compile()
    except memory.OutOfMemory as error:
        if needed := memory.bytes_needed(error.__cause__):
            _print_memory(needed, state, mesh)
        raise
    peak = memory.compiled_peak(compiled, mesh)
    _print_memory(peak, state, mesh)
    if mesh.devices.flat[0].platform == "gpu" and peak > (memory.capacity(mesh) or peak):
        raise memory.too_large(mesh, peak)  # Only a TPU's compiler raises this by itself.
    return compiled


def show(cfg: Config, init_state: Callable, make_step: Callable) -> str:
    """Print what train.py's step would take on `cfg.plan`, and return the compiled step's text."""
    with _stand_ins(str(cfg.plan).lower()) as devices:
        mesh = utils.make_mesh(devices, **vars(cfg.mesh))
        cfg = setup.without_data(cfg, mesh)
        batch = batch_shapes(cfg, mesh, cfg.batch_size or 0)
        cfg = memory.fitted(cfg, mesh, batch)
        say(summary.without_data(cfg, mesh))
        state = utils.shapes_of(lambda: init_state(cfg, mesh), cfg.model, mesh)
        lowered = make_step(cfg, mesh, cfg.steps or 100_000).lower(state, batch)
        text = _compiled(mesh, state, lowered).as_text()
        _print_work(cfg, mesh, batch, text)
        return text
