"""What to say when a step does not fit: the same for --plan and for a real run."""

import math
import os
import re
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

import model
import utils
from config import Config, UserError
from plaintrain.perf import flops

_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def bytes_needed(error: BaseException | None) -> float | None:
    """What the TPU compiler says that the step would have taken, the state included."""
    used = re.search(r"(?:Used |temporaries \()([\d.]+)([KMGT])(?: of \S+ hbm|\))", str(error))
    return float(used[1]) * _UNITS[used[2]] if used else None


def bytes_a_device(shapes: Any) -> int:
    """Of a tree of arrays or shapes that have shardings."""
    leaves = jax.tree.leaves(shapes)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def _for_the_state(cfg: Config, mesh: Mesh) -> list[str]:
    rings, shards = utils._row_groups(mesh), utils.fsdp_size(mesh)
    mends = {
        f"--mesh.fsdp {rings}: the weights, gradients and optimizer state split {rings} ways": (
            shards < rings
        ),
        "more devices, with --mesh.fsdp 0": shards == rings,
        "--gradient-release --optim.clip-norm 0: one layer's gradient at a time": (
            not cfg.gradient_release and cfg.precision != "fp16" and cfg.accum == 1
        ),
        "--optim.name adafactor: hardly any optimizer state, but another result": (
            cfg.optim.name not in ("adafactor", "sgd_agc")
        ),
    }
    return [mend for mend, applies in mends.items() if applies]


def _for_activations(cfg: Config, mesh: Mesh, rows: int) -> list[str]:
    ring, parts = utils.ring_size(mesh), cfg.micro_batches
    rings = utils._row_groups(mesh)
    each = rows // rings // parts  # rows that a device has at once
    factor = next((n for n in range(2, each + 1) if each % n == 0), 0)
    flag = "--optim.accum" if cfg.gradient_release else "--accum"
    mends = {
        f"{flag} {parts * factor}: {each // max(factor, 1)} rows at a time instead of {each}": (
            factor > 0
        ),
        "--model.remat full: only each layer's input is stored": cfg.model.remat != "full",
        f"--mesh.seq {2 * ring}: each row split over {2 * ring} devices": (
            each == 1 and not cfg.model.encoder_layers and rings % 2 == 0
        ),
        "--precision bf16: activations of half the size": (
            utils.precision(cfg, mesh) in ("fp32", "tf32")
        ),
        "a lower --batch-size or --seq-len" if each > 1 else "a lower --seq-len": True,
    }
    return [mend for mend, applies in mends.items() if applies]


def _advice(cfg: Config, mesh: Mesh, rows: int, size: str, held: float, state_first: bool) -> str:
    """One message, with the settings that would help: first those for the larger part."""
    mends = [_for_activations(cfg, mesh, rows), _for_the_state(cfg, mesh)]
    return (
        f"the step does not fit the memory of a {mesh.devices.flat[0].device_kind} ({size}). The "
        f"state alone takes {held / 2**30:,.1f} GiB. These would help:"
        + "".join(f"\n  {mend}" for part in mends[:: -1 if state_first else 1] for mend in part)
    )


def _for_memory(cfg: Config, mesh: Mesh, rows: int, state: Any, error: BaseException) -> str:
    held, needed, chip = (
        bytes_a_device(state),
        bytes_needed(error),
        flops.chip(mesh.devices.flat[0]),
    )
    room = ((chip and chip.gib) or 0) * 2**30 or needed or math.inf
    size = f"it needs {needed / 2**30:.1f} GiB" if needed else str(error).splitlines()[0][:200]
    # The gradient is as large as the weights.
    return _advice(cfg, mesh, rows, size, held, held + bytes_a_device(state.params) > room / 2)


class OutOfMemory(UserError):
    """The step does not fit. Its cause is what JAX raised."""


@contextmanager
def on_memory(cfg: Config, mesh: Mesh, rows: int, state: Any) -> Iterator[None]:
    """Inside, running out of memory gets advice, for a batch of `rows` and `state`'s shapes."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not re.search("RESOURCE_EXHAUSTED|Out of memory allocating", str(error)):
            raise
        raise OutOfMemory(_for_memory(cfg, mesh, rows, state, error)) from error


def _host_bytes() -> float:
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(limit for limit in limits if limit > 0)])


def refuse_the_hopeless(cfg: Config, mesh: Mesh, rows: int, length: int) -> None:
    """Raise if even a lower bound on the memory is too much, for a batch of `rows` by `length`."""
    net, moments = cfg.model, {"adamw": 2, "lion": 1, "muon": 1}.get(cfg.optim.name, 0)
    if 20 * rows * length / jax.process_count() > _host_bytes():
        raise OutOfMemory("one batch is larger than the memory; lower --batch-size or --seq-len.")
    specs = jax.tree.leaves(model.param_table(net))
    shards = utils.fsdp_size(mesh) * utils._tensor_size(mesh)
    sizes = [np.dtype(s.dtype).itemsize + 4 * moments * (not s.frozen) for s in specs]
    held = sum(size * math.prod(s.shape) for size, s in zip(sizes, specs, strict=True)) / shards
    stores_products = net.remat != "full" and length <= net.mlp_chunk and not cfg.gradient_release
    vectors = 1 if cfg.steps == 0 else net.decoder_layers * (4 if stores_products else 1)
    tokens, size = (
        rows * length / (mesh.size * cfg.micro_batches),
        2 + 2 * ("32" in utils.precision(cfg, mesh)),
    )
    activations, device = tokens * vectors * net.width * size, jax.local_devices()[0]
    room = (device.memory_stats() or {}).get("bytes_limit", math.inf)
    if mesh.devices.flat[0].platform == "cpu":
        room = _host_bytes() * jax.process_count() / mesh.size
    if held + activations > room:
        needs = f"it needs over {(held + activations) / 2**30:,.1f} GiB, of {room / 2**30:,.1f}"
        raise OutOfMemory(_advice(cfg, mesh, rows, needs, held, held > activations))


def wait_for(arrays: Any) -> None:
    """When a CPU's program runs out of memory, one result says so and the others never come."""
    waiting = jax.tree.leaves(arrays)
    while waiting:
        time.sleep(0.01)
        ready = [x.is_ready() for x in waiting]
        jax.block_until_ready(list(compress(waiting, ready)))
        waiting = [x for x, is_ready in zip(waiting, ready, strict=True) if not is_ready]
