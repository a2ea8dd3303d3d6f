"""What a step takes in arithmetic and memory, what a device has, and so how the step is laid out.

The sizes are arithmetic, so that choosing compiles nothing. They err on the large side.
"""

import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

import utils
from model import Batch, param_table
from plaintrain import trees
from plaintrain.settings import Config, ModelConfig, UserError
from plaintrain.system import hosts
from plaintrain.system.flops import chip

_MOST_UNROLLED = 32  # layers; the time to compile grows with them
_FILLED = 0.85  # of the memory, at most; the rest is for what the arithmetic misses
_FOR_LOGITS = 0.15  # of the memory, at most
_LOGIT = 8  # bytes, with its gradient, where the compiler writes both in float32
_LEAST_CHUNK = 1024
_IF_UNKNOWN = 2**34  # bytes of a device

# --- What there is ---


def card_share() -> float:
    """How much of a GPU's memory JAX takes."""
    return float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION") or 0.75)


def capacity(mesh: Mesh) -> float | None:
    """The bytes that a step may have on each device, if that is known."""
    device = mesh.devices.flat[0]
    if device.platform == "cpu":
        return hosts.host_bytes() * jax.process_count() / mesh.size
    if device.platform == jax.default_backend():  # and not a stand-in of --plan
        return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    known, share = chip(device), card_share() if device.platform == "gpu" else 1
    return known.gib * 2**30 * share if known and known.gib else None


# --- What a step takes ---


def itemsize(cfg: Config, mesh: Mesh) -> int:
    """The bytes of an activation."""
    return 4 if "32" in utils.precision(cfg, mesh) else 2


def weight_bytes(net: ModelConfig, mesh: Mesh) -> float:
    """Return the size of a device's shard of the weights."""
    specs = jax.tree.leaves(param_table(net))
    total = sum(math.prod(spec.shape) * np.dtype(spec.dtype).itemsize for spec in specs)
    return total / (utils.fsdp_size(mesh) * utils.tensor_size(mesh))


def state_bytes(cfg: Config, mesh: Mesh) -> float:
    """Return the size of a device's shard of the weights and the optimizer state."""
    moments = {"adamw": 2, "lion": 1, "muon": 1}.get(cfg.optim.name, 0)
    optimizer = 4 * moments * trees.size(param_table(cfg.model), frozen=False)
    shards = utils.fsdp_size(mesh) * utils.tensor_size(mesh)
    return weight_bytes(cfg.model, mesh) + optimizer / shards


def _stacks(net: ModelConfig, batch: Batch, ring: int) -> dict[str, tuple[int, float]]:
    """For each stack of layers, its width and how many places of a row it has on a device."""
    stacks = {"decoder": (net.width, batch.tokens.shape[1] / ring)}
    if batch.source is not None:  # The decoder also has the source's keys and values.
        stacks["encoder"] = net.width, batch.source.tokens.shape[1]
        stacks["decoder"] = max(stacks.values())
    for stage, side in enumerate(net.image_sides):
        stacks[f"image_stage_{stage}"] = net.image_widths[stage], side**2
    return stacks


def _activations(cfg: Config, mesh: Mesh, batch: Batch) -> float:
    """The bytes that all layers store for the backward pass, and those of the layer at work."""
    net, table, size = cfg.model, param_table(cfg.model), itemsize(cfg, mesh)
    rows = batch.tokens.shape[0] / utils.row_groups(mesh) / cfg.micro_batches
    stacks, stored, at_work = _stacks(net, batch, utils.ring_size(mesh)), 0.0, 0.0
    for name, (width, length) in stacks.items():
        leaves = jax.tree.leaves_with_path(table[name]["layers"])
        matrices = [s for path, s in leaves if s.role == "matrix" and path[-1].key == "weight"]
        uses = 1.5 * net.experts_per_token  # Experts' tokens may be padded by half.
        outputs = sum(s.shape[-1] * (uses if "E" in s.axes else 1) for s in matrices)
        light = outputs / utils.tensor_size(mesh) + 3 * width  # numbers for each token
        shares = {"none": 1.7, "light": 1.2 if net.unroll else 1}
        kept = shares[net.remat] * light if net.remat in shares else width
        if length > net.mlp_chunk and net.remat != "full":
            kept = 2 * width
        stored += rows * length * kept * matrices[0].shape[0] * size
        at_work = max(at_work, rows * length * 3 * light * size)
    if utils.attention_kernel(cfg, mesh) == "xla":  # The scores, their softmax and its gradient.
        length = stacks["decoder"][1]
        at_work += 12 * rows * net.heads * length * min(length, net.attention_block)
    return stored + at_work


def needed(cfg: Config, mesh: Mesh, batch: Batch) -> float:
    """The bytes of a step on a device, in a layout that is settled. `batch` may be only shapes."""
    net, table, size = cfg.model, param_table(cfg.model), itemsize(cfg, mesh)
    fsdp, tensor = utils.fsdp_size(mesh), utils.tensor_size(mesh)
    gradients = 4 * trees.size(table, frozen=False) * min(cfg.accum, 2) / (fsdp * tensor)
    if cfg.gradient_release:
        gradients /= net.decoder_layers
    # The compiler may cast all weights at once.
    copies = 2 * trees.size(table, dtype="float32") / (fsdp * tensor) * (size == 2)
    if fsdp > 1:  # The tables and two layers are gathered, and have whole gradients.
        layer = trees.size(table["decoder"]["layers"]) / net.decoder_layers / tensor
        copies += (4 + size) * (trees.size(table, role="embedding") + 2 * layer)
    logits = _LOGIT * net.loss_chunk * net.vocab_size
    return state_bytes(cfg, mesh) + gradients + copies + _activations(cfg, mesh, batch) + logits


def compiled_peak(compiled: Any, mesh: Mesh) -> int:
    """Return the bytes that the compiler has planned for a step on each device."""
    sizes = compiled.memory_analysis()
    if mesh.devices.flat[0].platform == "tpu":
        return sizes.peak_memory_in_bytes
    # Elsewhere, the temporaries are one block, gaps and all.
    return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes


# --- The choice ---


def _unrolling_pays(cfg: Config, mesh: Mesh) -> bool:
    """Without fused attention the compiler might keep all scores, and under FSDP all weights."""
    net = cfg.model
    layers = net.encoder_layers + net.decoder_layers
    layers += 2 * sum(net.image_depths) if net.image_size else 0
    is_fused = utils.attention_kernel(cfg, mesh) != "xla"
    return is_fused and utils.fsdp_size(mesh) == 1 and (net.unroll or layers <= _MOST_UNROLLED)


def _chunks(cfg: Config, mesh: Mesh, batch: Batch, room: float) -> list[int]:
    """From all of a device's tokens down, by halves. A CPU's caches like the least best."""
    chunk, chunks = math.ceil(math.prod(batch.tokens.shape) / mesh.size / cfg.micro_batches), []
    while chunk > _LEAST_CHUNK and mesh.devices.flat[0].platform != "cpu":
        if _LOGIT * chunk * cfg.model.vocab_size <= _FOR_LOGITS * room:
            chunks.append(chunk)
        chunk = math.ceil(chunk / 2)
    return [*chunks, min(chunk, _LEAST_CHUNK)]


def fitted(cfg: Config, mesh: Mesh, batch: Batch, reserved: float = 0) -> Config:
    """Return `cfg` with the fastest unrolling, rematerialization and loss chunk that fit.

    Flags overrule the choice. `reserved` is the bytes that a frozen model takes on each device.
    """
    net, room = cfg.model, capacity(mesh) or _IF_UNKNOWN
    is_short = 256 < batch.tokens.shape[1] <= net.attention_block == ModelConfig.attention_block
    if mesh.devices.flat[0].platform == "cpu" and is_short and not net.encoder_layers:
        net = replace(net, attention_block=128)  # To skip tiles in the future saves a tenth there.
    unrolls = (net.unroll or net.unroll_if_fused) and _unrolling_pays(cfg, mesh)
    # A scan copies all that it stores, so to store everything pays only without one.
    layouts: list[tuple[bool, Any]] = [(True, "none"), (True, "light")] * unrolls
    layouts += [(net.unroll, "light"), (net.unroll, "full")]
    if net.remat != "auto":
        layouts = [pair for pair in layouts if pair[1] == net.remat] or [(net.unroll, net.remat)]
    if cfg.gradient_release:  # Its own scan stores only each layer's input.
        layouts = [(False, "full")]
    for unroll, remat in layouts:
        layers = replace(net, unroll=unroll, remat=remat)
        for chunk in [net.loss_chunk] if net.loss_chunk else _chunks(cfg, mesh, batch, room):
            tried = replace(cfg, model=replace(layers, loss_chunk=chunk))
            if needed(tried, mesh, batch) + reserved <= _FILLED * room:
                return tried
    return tried


# --- What to say when a step does not fit: the same for --plan and for a real run ---


_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def bytes_needed(error: BaseException | None) -> float | None:
    """What the TPU compiler says that the step would have taken, the state included."""
    used = re.search(r"(?:Used |temporaries \()([\d.]+)([KMGT])(?: of \S+ hbm|\))", str(error))
    return float(used[1]) * _UNITS[used[2]] if used else None


def bytes_a_device(shapes: Any) -> int:
    """Of a tree of arrays or shapes that have shardings."""
    leaves = jax.tree.leaves(shapes)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


_ADVICE = """The usual fixes are:
  --accum N               split each batch into N micro-batches
  --model.remat full      store only each layer's input
  --mesh.fsdp 0           shard the weights and the optimizer state over all devices
  --optim.name adafactor  keep almost no optimizer state, which changes the result
  a lower --batch-size or --seq-len
On a GPU, XLA_PYTHON_CLIENT_MEM_FRACTION=0.92 gives JAX more than its default 75% of the memory.
docs/scale.md lists other options."""


class OutOfMemory(UserError):
    """The step does not fit. Its cause, if it has one, is what JAX raised."""


def too_large(mesh: Mesh, needed: float | str) -> OutOfMemory:
    """Return the error for a step that takes `needed` bytes, or with JAX's message."""
    size = needed if isinstance(needed, str) else f"it needs at least {needed / 2**30:,.1f} GiB"
    kind = mesh.devices.flat[0].device_kind
    return OutOfMemory(f"the step does not fit the memory of a {kind} ({size}). {_ADVICE}")


@contextmanager
def on_memory(mesh: Mesh) -> Iterator[None]:
    """Turn JAX's out-of-memory errors into one message that names the usual fixes."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not re.search("RESOURCE_EXHAUSTED|Out of memory allocating", str(error)):
            raise
        raise too_large(mesh, bytes_needed(error) or str(error).splitlines()[0][:200]) from error


def refuse_the_hopeless(cfg: Config, mesh: Mesh, rows: int, length: int) -> None:
    """Raise if even a lower bound on the memory is too much, for a batch of `rows` by `length`."""
    if 20 * rows * length / jax.process_count() > hosts.host_bytes():
        raise OutOfMemory("one batch is larger than the memory; lower --batch-size or --seq-len.")
    net, held, room = cfg.model, state_bytes(cfg, mesh), capacity(mesh) or math.inf
    stores_products = net.remat in ("none", "light") and not cfg.gradient_release
    vectors = net.decoder_layers * (4 if stores_products and length <= net.mlp_chunk else 1)
    tokens, size = rows * length / (mesh.size * cfg.micro_batches), itemsize(cfg, mesh)
    activations = tokens * (1 if cfg.steps == 0 else vectors) * net.width * size
    if held + activations > room:
        raise too_large(mesh, held + activations)


def wait_for(arrays: Any) -> None:
    """When a CPU's program runs out of memory, one result says so and the others never come."""
    waiting = jax.tree.leaves(arrays)
    while waiting:
        time.sleep(0.01)
        ready = [x.is_ready() for x in waiting]
        jax.block_until_ready(list(compress(waiting, ready)))
        waiting = [x for x, is_ready in zip(waiting, ready, strict=True) if not is_ready]
