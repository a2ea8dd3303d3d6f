"""--plan: the training step through the real TPU compiler, from shapes alone and without a TPU."""

import importlib.util
import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

import data
import utils
from config import Config, UserError
from model import Batch
from plaintrain.perf import advice, flops, hlo
from plaintrain.runs import setup, summary
from plaintrain.system.console import say

_GIB = 2**30


def devices_of(topology: str) -> list[Any]:
    """Stand-ins for the chips of a slice such as "v5e:4x4". They compile, and cannot run."""
    from jax._src import cloud_tpu_init
    from jax.experimental.topologies import get_topology_desc

    examples = "give one such as v5e:2x4, v6e:4x4, v4:2x2x1 or v5p:4x4x4"
    if not re.fullmatch(r"\w+:[1-9]\d{0,2}(x[1-9]\d{0,2}){1,2}", topology):
        raise UserError(f"--plan {topology!r} is not a TPU slice; {examples}.")
    if importlib.util.find_spec("libtpu") is None:
        raise UserError('--plan needs the TPU compiler, on Linux: pip install "jax[tpu]".')
    # So that the library asks no metadata server, and leaves a real TPU to the run that has it.
    jax.config.update("jax_platforms", "cpu")
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost")
    os.environ.update(TPU_ACCELERATOR_TYPE="v5litepod-8", ALLOW_MULTIPLE_LIBTPU_LOAD="1")
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    jax.config.update("jax_enable_compilation_cache", False)  # Stand-ins cannot load from it.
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
            f"the TPU compiler has no slice {topology} ({cause}); {examples}."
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
    chip, state = flops.chip(mesh.devices.flat[0]), advice.bytes_a_device(state_shapes)
    say(f"peak memory: {peak / _GIB:.2f} GiB")
    if chip and chip.gib:
        say(f"  capacity: {chip.gib:g} GiB a device, so {peak / _GIB / chip.gib:.0%} of it")
    say(f"  state: {state / _GIB:.2f} GiB (weights and optimizer)")
    say(f"  temporaries: {(peak - state) / _GIB:.2f} GiB (activations, gradients, gathers)")


def _print_work(cfg: Config, mesh: Mesh, batch: Batch, text: str) -> None:
    rows, length = batch.tokens.shape
    work = rows * flops.per_row(cfg.model, batch)
    say(f"model FLOPs: {work:.3g} a step")
    if chip := flops.chip(mesh.devices.flat[0]):
        seconds = work / (chip.flops * mesh.size)
        say(f"least step time: {seconds:.3g} s, or {rows * length / seconds:,.0f} tokens/s")
    cycles = sum(op.cycles for op in hlo.operations(text))
    say(f"estimated cycles: {cycles / 1e6:,.1f}M, without attention kernels and collectives")
    collectives = hlo.collectives(text)
    say("collectives: " + ("in a step, with their results on a device" if collectives else "none"))
    for kind, (count, size) in collectives.items():
        say(f"  {kind}: {count:,}, {size / _GIB:,.2f} GiB")


def show(cfg: Config, make_step: Callable[..., Any], state_shapes: Callable[..., Any]) -> None:
    """Print what the step that these two of train.py's functions give would take on `cfg.plan`."""
    mesh = utils.make_mesh(devices_of(str(cfg.plan)), **vars(cfg.mesh))
    cfg, rows = setup.without_data(cfg, mesh)
    state, batch = state_shapes(cfg, mesh), batch_shapes(cfg, mesh, rows)
    say(summary.of_plan(cfg, summary.describe_devices(cfg, mesh), rows))
    lowered = make_step(cfg, mesh, cfg.steps or 100_000).lower(state, batch)
    try:
        with advice.on_memory(cfg, mesh, rows, state):
            compiled = lowered.compile()
    except advice.OutOfMemory as error:
        if needed := advice.bytes_needed(error.__cause__):
            _print_memory(needed, state, mesh)
        raise
    _print_memory(compiled.memory_analysis().peak_memory_in_bytes, state, mesh)
    _print_work(cfg, mesh, batch, compiled.as_text())
