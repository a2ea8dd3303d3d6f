"""Estimate a step's memory, choose the fastest settings that fit, and explain a step that does not.

The settings are unrolling, rematerialization and the loss chunk. The estimates are plain
arithmetic, so choosing compiles nothing. They err on the large side.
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

_MAX_UNROLLED_LAYERS = 32  # Compile time grows with the number of unrolled layers.
_FILLED = 0.85  # A step may fill this share of memory. The rest covers what the estimate misses.
_LOGITS_SHARE = 0.15  # The logits of one loss chunk may fill this share of memory.
_BYTES_PER_LOGIT = 8  # The compiler may store both a logit and its gradient in float32.
_MIN_LOSS_CHUNK = 1024  # tokens
_DEFAULT_CAPACITY = 2**34  # bytes, for a device whose memory is unknown

# --- The memory of a device ---


def _gpu_memory_fraction() -> float:
    """Return the fraction of a GPU's memory that JAX allocates."""
    return float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION") or 0.75)


def capacity(mesh: Mesh) -> float | None:
    """Return the bytes that a step may use on each device, or None if that is unknown."""
    device = mesh.devices.flat[0]
    if device.platform == "cpu":
        return hosts.host_bytes() * jax.process_count() / mesh.size
    if device.platform == jax.default_backend():  # It is real, and not a stand-in of --plan.
        return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    specs = chip(device)
    fraction = _gpu_memory_fraction() if device.platform == "gpu" else 1
    return specs.gib * 2**30 * fraction if specs and specs.gib else None


# --- The memory of a step ---


def itemsize(cfg: Config, mesh: Mesh) -> int:
    """Return the bytes of one activation value."""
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


def _stack_shapes(net: ModelConfig, batch: Batch, ring: int) -> dict[str, tuple[int, float]]:
    """Return the hidden size and the per-device sequence length of each stack of layers."""
    stacks = {"decoder": (net.width, batch.tokens.shape[1] / ring)}
    if batch.source is not None:
        stacks["encoder"] = net.width, batch.source.tokens.shape[1]
        # The decoder also holds the source's keys and values, so it counts with the longer length.
        stacks["decoder"] = max(stacks.values())
    for stage, side in enumerate(net.image_sides):
        stacks[f"image_stage_{stage}"] = net.image_widths[stage], side**2
    return stacks


def _activation_bytes(cfg: Config, mesh: Mesh, batch: Batch) -> float:
    """Estimate the bytes that all layers save for the backward pass, plus one active layer's."""
    net = cfg.model
    table = param_table(net)
    value_bytes = itemsize(cfg, mesh)
    sequences = batch.tokens.shape[0] / utils.batch_shards(mesh) / cfg.micro_batches
    stacks = _stack_shapes(net, batch, utils.ring_size(mesh))
    saved = 0.0
    active = 0.0
    for name, (width, length) in stacks.items():
        leaves = jax.tree.leaves_with_path(table[name]["layers"])
        matrices = [s for path, s in leaves if s.role == "matrix" and path[-1].key == "weight"]
        layers = matrices[0].shape[0]
        expert_copies = 1.5 * net.experts_per_token  # Padding may add half to an expert's tokens.
        matmul_outputs = sum(
            s.shape[-1] * (expert_copies if "E" in s.axes else 1) for s in matrices
        )

        # Count the values that a layer saves for each token, relative to light rematerialization.
        light = matmul_outputs / utils.tensor_size(mesh) + 3 * width
        factors = {"none": 1.7, "light": 1.2 if net.unroll else 1}
        per_token = factors[net.remat] * light if net.remat in factors else width
        if length > net.mlp_chunk and net.remat != "full":
            per_token = 2 * width  # the layer's input and attention's output
        saved += sequences * length * per_token * layers * value_bytes
        active = max(active, sequences * length * 3 * light * value_bytes)
    if utils.attention_kernel(cfg, mesh) == "xla":
        # Unfused attention holds the scores, their softmax and its gradient, all in float32.
        _, length = stacks["decoder"]
        active += 12 * sequences * net.heads * length * min(length, net.attention_block)
    return saved + active


def needed(cfg: Config, mesh: Mesh, batch: Batch) -> float:
    """Estimate the bytes that a step needs on each device.

    `cfg` must have the settings that `fitted` resolves. `batch` may hold only shapes.
    """
    net = cfg.model
    table = param_table(net)
    value_bytes = itemsize(cfg, mesh)
    fsdp = utils.fsdp_size(mesh)
    tensor = utils.tensor_size(mesh)
    # Accumulation holds two gradients: the running sum, and that of the current micro-batch.
    gradients = 4 * trees.size(table, frozen=False) * min(cfg.accum, 2) / (fsdp * tensor)
    if cfg.gradient_release:
        gradients /= net.decoder_layers
    copies = 0.0
    if value_bytes == 2:  # The compiler may cast all weights to 16 bits at once.
        copies += 2 * trees.size(table, dtype="float32") / (fsdp * tensor)
    if fsdp > 1:  # The embeddings and two layers are gathered, and have unsharded gradients.
        layer = trees.size(table["decoder"]["layers"]) / net.decoder_layers / tensor
        copies += (4 + value_bytes) * (trees.size(table, role="embedding") + 2 * layer)
    activations = _activation_bytes(cfg, mesh, batch)
    logits = _BYTES_PER_LOGIT * net.loss_chunk * net.vocab_size
    return state_bytes(cfg, mesh) + gradients + copies + activations + logits


def compiled_peak(compiled: Any, mesh: Mesh) -> int:
    """Return the bytes that the compiler has planned for a step on each device."""
    sizes = compiled.memory_analysis()
    if mesh.devices.flat[0].platform == "tpu":
        return sizes.peak_memory_in_bytes
    # On other platforms, the temporaries are allocated as one block, which includes its gaps.
    return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes


# --- Choosing the settings ---


def _unrolling_pays(cfg: Config, mesh: Mesh) -> bool:
    """Return whether unrolling the layers is worth its memory and compile time.

    In unrolled layers, the compiler might keep every layer's attention scores if attention is not
    fused, and every layer's gathered weights under FSDP.
    """
    net = cfg.model
    layers = net.encoder_layers + net.decoder_layers
    if net.image_size:
        layers += 2 * sum(net.image_depths)
    is_fused = utils.attention_kernel(cfg, mesh) != "xla"
    may_unroll = net.unroll or layers <= _MAX_UNROLLED_LAYERS
    return is_fused and utils.fsdp_size(mesh) == 1 and may_unroll


def _loss_chunks(cfg: Config, mesh: Mesh, batch: Batch, available: float) -> list[int]:
    """Return the loss chunks to try: all of a device's tokens, then half as many, and so on.

    A CPU gets only the smallest chunk, which suits its caches best.
    """
    chunk = math.ceil(math.prod(batch.tokens.shape) / mesh.size / cfg.micro_batches)
    chunks = []
    while chunk > _MIN_LOSS_CHUNK and mesh.devices.flat[0].platform != "cpu":
        if _BYTES_PER_LOGIT * chunk * cfg.model.vocab_size <= _LOGITS_SHARE * available:
            chunks.append(chunk)
        chunk = math.ceil(chunk / 2)
    return [*chunks, min(chunk, _MIN_LOSS_CHUNK)]


def fitted(cfg: Config, mesh: Mesh, batch: Batch, reserved: float = 0) -> Config:
    """Return `cfg` with the fastest unrolling, rematerialization and loss chunk that fit.

    If nothing fits, return the settings that need the least memory. Flags overrule the choice.
    `reserved` is the bytes that a frozen model takes on each device.
    """
    net = cfg.model
    available = capacity(mesh) or _DEFAULT_CAPACITY
    is_cpu = mesh.devices.flat[0].platform == "cpu"
    has_default_block = net.attention_block == ModelConfig.attention_block
    is_short = 256 < batch.tokens.shape[1] <= net.attention_block
    if is_cpu and has_default_block and is_short and not net.encoder_layers:
        # With smaller tiles, causal attention skips the masked ones, which saves a CPU about 10%.
        net = replace(net, attention_block=128)

    # List the (unroll, remat) pairs from the fastest to the smallest.
    layouts: list[tuple[bool, Any]] = []
    if (net.unroll or net.unroll_if_fused) and _unrolling_pays(cfg, mesh):
        # A scan copies every activation that it saves, so saving them all pays only when unrolled.
        layouts += [(True, "none"), (True, "light")]
    layouts += [(net.unroll, "light"), (net.unroll, "full")]
    if net.remat != "auto":
        layouts = [pair for pair in layouts if pair[1] == net.remat] or [(net.unroll, net.remat)]
    if cfg.gradient_release:  # Gradient release has its own scan, which saves only layer inputs.
        layouts = [(False, "full")]

    chunks = [net.loss_chunk] if net.loss_chunk else _loss_chunks(cfg, mesh, batch, available)
    for unroll, remat in layouts:
        for chunk in chunks:
            candidate = replace(
                cfg, model=replace(net, unroll=unroll, remat=remat, loss_chunk=chunk)
            )
            if needed(candidate, mesh, batch) + reserved <= _FILLED * available:
                return candidate
    return candidate


# --- Reporting a step that does not fit, for both --plan and a real run ---


_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def bytes_in_error(error: BaseException | None) -> float | None:
    """Return the bytes that the TPU compiler's error says the step needs, including the state."""
    used = re.search(r"(?:Used |temporaries \()([\d.]+)([KMGT])(?: of \S+ hbm|\))", str(error))
    return float(used[1]) * _UNITS[used[2]] if used else None


def bytes_per_device(shapes: Any) -> int:
    """Return the bytes that one device holds of a tree of sharded arrays or shapes."""
    leaves = jax.tree.leaves(shapes)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


_ADVICE = """The usual fixes are:
  --accum N               split each batch into N micro-batches
  --model.remat full      store only each layer's input
  --mesh.fsdp 0           shard the weights and the optimizer state over all devices
  --optim.name adafactor  keep almost no optimizer state, which changes the result
  a lower --batch-size or --seq-len
On a GPU, XLA_PYTHON_CLIENT_MEM_FRACTION=0.92 gives JAX more than its default 75% of the memory.
docs/memory.md lists other options."""


class OutOfMemory(UserError):
    """The step does not fit in memory. If JAX raised an error, that error is the cause."""


def too_large(mesh: Mesh, needed: float | str) -> OutOfMemory:
    """Return the error for a step that does not fit. `needed` is its bytes, or JAX's message."""
    size = needed if isinstance(needed, str) else f"it needs at least {needed / 2**30:,.1f} GiB"
    kind = mesh.devices.flat[0].device_kind
    return OutOfMemory(f"the step does not fit the memory of a {kind} ({size}). {_ADVICE}")


@contextmanager
def explaining_out_of_memory(mesh: Mesh) -> Iterator[None]:
    """Turn JAX's out-of-memory errors into one message that names the usual fixes."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not re.search("RESOURCE_EXHAUSTED|Out of memory allocating", str(error)):
            raise
        raise too_large(mesh, bytes_in_error(error) or str(error).splitlines()[0][:200]) from error


def check_lower_bound(cfg: Config, mesh: Mesh, rows: int, length: int) -> None:
    """Raise if even a lower bound on the memory is too much for `rows` sequences of `length`."""
    # On the host, a batch has five 4-byte arrays.
    if 20 * rows * length / jax.process_count() > hosts.host_bytes():
        raise OutOfMemory("one batch is larger than the memory; lower --batch-size or --seq-len.")
    net = cfg.model
    vectors_per_token = net.decoder_layers  # Every layer saves at least its input.
    saves_matmuls = net.remat in ("none", "light") and not cfg.gradient_release
    if saves_matmuls and length <= net.mlp_chunk:
        vectors_per_token *= 4
    if cfg.steps == 0:  # Evaluation saves nothing for a backward pass.
        vectors_per_token = 1
    tokens = rows * length / (mesh.size * cfg.micro_batches)
    activations = tokens * vectors_per_token * net.width * itemsize(cfg, mesh)
    lower_bound = state_bytes(cfg, mesh) + activations
    if lower_bound > (capacity(mesh) or math.inf):
        raise too_large(mesh, lower_bound)


def wait_for(arrays: Any) -> None:
    """Wait for `arrays` by polling, and raise as soon as any of them has an error.

    When a program on a CPU runs out of memory, one result holds the error and the others never
    become ready, so blocking on all of them would hang.
    """
    waiting = jax.tree.leaves(arrays)
    while waiting:
        time.sleep(0.01)
        ready = [x.is_ready() for x in waiting]
        jax.block_until_ready(list(compress(waiting, ready)))
        waiting = [x for x, is_ready in zip(waiting, ready, strict=True) if not is_ready]
