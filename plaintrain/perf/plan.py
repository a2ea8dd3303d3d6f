"""--plan: the training step through a TPU's or an H100's real compiler, from shapes alone."""

import importlib.util
import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

import data
import utils
from config import Config, UserError
from model import Batch
from plaintrain.perf import advice, flops, h100, hlo, memory
from plaintrain.runs import setup, summary
from plaintrain.system.console import say

_GIB = 2**30
_EXAMPLES = "give one such as v5e:2x4, v6e:4x4, v4:2x2x1, v5p:4x4x4 or h100:8"


def _stand_ins(target: str) -> AbstractContextManager[list[Any]]:
    """Devices that compile, and cannot run. A real one is left to the run that has it."""
    cards = re.fullmatch(r"h100:([1-9]\d{0,3})", target)
    if not cards and not re.fullmatch(r"\w+:[1-9]\d{0,2}(x[1-9]\d{0,2}){1,2}", target):
        raise UserError(f"--plan {target!r} is not a TPU slice or a number of H100s; {_EXAMPLES}.")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # Stand-ins cannot load from it.
    return h100.stand_ins(int(cards[1])) if cards else nullcontext(_tpu_slice(target))


def _tpu_slice(topology: str) -> list[Any]:
    from jax._src import cloud_tpu_init
    from jax.experimental.topologies import get_topology_desc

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
    model, target = cfg.model, data.pack([], cfg.seq_len, pad=0)
    source = data.pack([], min(model.image_tokens + cfg.seq_len, model.max_positions), pad=0)
    if side := model.image_size:
        source = replace(source, pixels=np.zeros((side, side, 3), np.uint8))
    row = Batch(
        tokens=target.tokens,
        targets=target.tokens,
        weights=target.tokens.astype(np.float32),
        positions=target.positions,
        segments=target.segments,
        source=source if model.encoder_layers else None,
    )
    sharding = utils.row_sharding(mesh)
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype, sharding=sharding), row
    )


def _print_memory(peak: float, state_shapes: Any, mesh: Mesh) -> None:
    room, state = memory.capacity(mesh), advice.bytes_a_device(state_shapes)
    say(f"peak memory: {peak / _GIB:.2f} GiB")
    if room:
        say(f"  capacity: {room / _GIB:.4g} GiB a device, so {peak / room:.0%} of it")
    say(f"  state: {state / _GIB:.2f} GiB (weights and optimizer)")
    say(f"  temporaries: {(peak - state) / _GIB:.2f} GiB (activations, gradients, gathers)")


def _print_work(cfg: Config, mesh: Mesh, batch: Batch, text: str) -> None:
    (rows, length), device = batch.tokens.shape, mesh.devices.flat[0]
    work = rows * flops.per_row(cfg.model, batch)
    say(f"model FLOPs: {work:.3g} a step")
    if chip := flops.chip(device):
        seconds = work / (chip.flops * mesh.size)
        say(f"least step time: {seconds:.3g} s, or {rows * length / seconds:,.0f} tokens/s")
    if device.platform == "gpu":
        floor = sum((parts := h100.floor(text)).values())
        speed = f"at most {rows * length / floor:,.0f} tokens/s"
        say(f"floor: {1000 * floor:,.1f} ms, or {speed}; a bound from the kernels, not a timing")
        for part, seconds in parts.items():
            say(f"  {part}: {1000 * seconds:,.1f} ms")
    else:
        cycles = sum(op.cycles for op in hlo.operations(text))
        say(f"estimated cycles: {cycles / 1e6:,.1f}M, without attention kernels and collectives")
    collectives = hlo.collectives(text)
    say("collectives: " + ("in a step, with their results on a device" if collectives else "none"))
    for kind, (count, size) in collectives.items():
        say(f"  {kind}: {count:,}, {size / _GIB:,.2f} GiB")


def _compiled(cfg: Config, mesh: Mesh, rows: int, state: Any, lowered: Any) -> Any:
    """Print the step's memory, and fail with advice if that is too much."""
    try:
        with advice.on_memory(cfg, mesh, rows, state):
            compiled = lowered.compile()
    except advice.OutOfMemory as error:
        if needed := advice.bytes_needed(error.__cause__):
            _print_memory(needed, state, mesh)
        raise
    sizes = compiled.memory_analysis()
    peak = sizes.peak_memory_in_bytes
    if mesh.devices.flat[0].platform == "gpu":  # Its temporaries are one block, gaps and all.
        peak = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes
    _print_memory(peak, state, mesh)
    if mesh.devices.flat[0].platform == "gpu" and peak > (memory.capacity(mesh) or peak):
        raise advice.too_large(cfg, mesh, rows, state, peak)  # Only a TPU's compiler says so.
    return compiled


def show(cfg: Config, make_step: Callable[..., Any], state_shapes: Callable[..., Any]) -> None:
    """Print what the step that these two of train.py's functions give would take on `cfg.plan`."""
    with _stand_ins(str(cfg.plan).lower()) as devices:
        mesh = utils.make_mesh(devices, **vars(cfg.mesh))
        cfg, rows = setup.without_data(cfg, mesh)
        state, batch = state_shapes(cfg, mesh), batch_shapes(cfg, mesh, rows)
        say(summary.of_plan(cfg, mesh, batch))
        lowered = make_step(cfg, mesh, cfg.steps or 100_000).lower(state, batch)
        cfg = memory.fitted(cfg, mesh, batch)
        _print_work(cfg, mesh, batch, _compiled(cfg, mesh, rows, state, lowered).as_text())
