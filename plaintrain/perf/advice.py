"""What to say when a step does not fit: the same for --plan and for a real run."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

import jax
from jax.sharding import Mesh

import utils
from config import Config, UserError
from plaintrain.perf import memory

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
            not cfg.gradient_release and utils.precision(cfg, mesh) != "fp16" and cfg.accum == 1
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
        "XLA_PYTHON_CLIENT_MEM_FRACTION=0.92 in the environment: JAX takes only 75% of a card": (
            mesh.devices.flat[0].platform == "gpu" and memory.card_share() == 0.75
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


class OutOfMemory(UserError):
    """The step does not fit. Its cause, if it has one, is what JAX raised."""


def too_large(cfg: Config, mesh: Mesh, rows: int, state: Any, needed: float | str) -> OutOfMemory:
    """The error for a step that takes `needed` bytes, or of which JAX has said only that text."""
    held, room = bytes_a_device(state), memory.capacity(mesh) or math.inf
    size = needed if isinstance(needed, str) else f"it needs {needed / 2**30:.1f} GiB"
    state_first = held + bytes_a_device(state.params) > room / 2  # with the gradient
    return OutOfMemory(_advice(cfg, mesh, rows, size, held, state_first))


@contextmanager
def on_memory(cfg: Config, mesh: Mesh, rows: int, state: Any) -> Iterator[None]:
    """Inside, running out of memory gets advice, for a batch of `rows` and `state`'s shapes."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not re.search("RESOURCE_EXHAUSTED|Out of memory allocating", str(error)):
            raise
        needed = bytes_needed(error) or str(error).splitlines()[0][:200]
        raise too_large(cfg, mesh, rows, state, needed) from error


def refuse_the_hopeless(cfg: Config, mesh: Mesh, rows: int, length: int) -> None:
    """Raise if even a lower bound on the memory is too much, for a batch of `rows` by `length`."""
    if 20 * rows * length / jax.process_count() > utils.host_bytes():
        raise OutOfMemory("one batch is larger than the memory; lower --batch-size or --seq-len.")
    net, held, room = cfg.model, memory.state_bytes(cfg, mesh), memory.capacity(mesh) or math.inf
    stores_products = net.remat in ("none", "light") and not cfg.gradient_release
    vectors = net.decoder_layers * (4 if stores_products and length <= net.mlp_chunk else 1)
    tokens, size = rows * length / (mesh.size * cfg.micro_batches), memory.itemsize(cfg, mesh)
    activations = tokens * (1 if cfg.steps == 0 else vectors) * net.width * size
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
