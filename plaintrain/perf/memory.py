"""What a device holds, what a step would take of that, and so how the step is laid out.

The sizes are arithmetic, so that choosing compiles nothing. They err on the large side.
"""

import math
import os
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

import utils
from config import Config, ModelConfig
from model import Batch, param_table
from plaintrain.perf import flops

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
        return utils.host_bytes() * jax.process_count() / mesh.size
    if device.platform == jax.default_backend():  # and not a stand-in of --plan
        return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    chip, share = flops.chip(device), card_share() if device.platform == "gpu" else 1
    return chip.gib * 2**30 * share if chip and chip.gib else None


# --- What a step takes ---


def itemsize(cfg: Config, mesh: Mesh) -> int:
    """The bytes of an activation."""
    return 4 if "32" in utils.precision(cfg, mesh) else 2


def _numbers(table: Any, **wanted: Any) -> int:
    """In those parameters of `table` whose specs have the `wanted` values."""
    specs = (s for s in jax.tree.leaves(table) if wanted.items() <= vars(s).items())
    return sum(math.prod(spec.shape) for spec in specs)


def state_bytes(cfg: Config, mesh: Mesh) -> float:
    """Of the weights and the optimizer's state on a device, if all of them are split."""
    table, moments = param_table(cfg.model), {"adamw": 2, "lion": 1, "muon": 1}
    weights = sum(math.prod(s.shape) * np.dtype(s.dtype).itemsize for s in jax.tree.leaves(table))
    optimizer = 4 * moments.get(cfg.optim.name, 0) * _numbers(table, frozen=False)
    return (weights + optimizer) / (utils.fsdp_size(mesh) * utils._tensor_size(mesh))


def _stacks(net: ModelConfig, batch: Batch, ring: int) -> dict[str, tuple[int, float]]:
    """For each stack of layers, its width and how many places of a row it has on a device."""
    stacks = {"decoder": (net.width, batch.tokens.shape[1] / ring)}
    if batch.source is not None:  # The decoder also has the source's keys and values.
        stacks["encoder"] = net.width, batch.source.tokens.shape[1]
        stacks["decoder"] = max(stacks.values())
    side = net.image_size
    for stage, width in enumerate(net.image_widths if side else ()):
        side += 2 * net.image_paddings[stage] - net.image_kernels[stage]
        side = side // net.image_strides[stage] + 1
        stacks[f"image_stage_{stage}"] = width, side**2
    return stacks


def _activations(cfg: Config, mesh: Mesh, batch: Batch) -> float:
    """The bytes that all layers store for the backward pass, and those of the layer at work."""
    net, table, size = cfg.model, param_table(cfg.model), itemsize(cfg, mesh)
    rows = batch.tokens.shape[0] / utils._row_groups(mesh) / cfg.micro_batches
    stacks, stored, at_work = _stacks(net, batch, utils.ring_size(mesh)), 0.0, 0.0
    for name, (width, length) in stacks.items():
        leaves = jax.tree.leaves_with_path(table[name]["layers"])
        matrices = [s for path, s in leaves if s.role == "matrix" and path[-1].key == "weight"]
        uses = 1.5 * net.experts_per_token  # Experts' tokens may be padded by half.
        outputs = sum(s.shape[-1] * (uses if "E" in s.axes else 1) for s in matrices)
        light = outputs / utils._tensor_size(mesh) + 3 * width  # numbers for each token
        kept = {"none": 1.7 * light, "light": (1.2 if net.unroll else 1) * light}.get(
            net.remat, width
        )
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
    fsdp, tensor = utils.fsdp_size(mesh), utils._tensor_size(mesh)
    gradients = 4 * _numbers(table, frozen=False) * min(cfg.accum, 2) / (fsdp * tensor)
    if cfg.gradient_release:
        gradients /= net.decoder_layers
    # The compiler may cast all weights at once.
    copies = 2 * _numbers(table, dtype="float32") / (fsdp * tensor) * (size == 2)
    if fsdp > 1:  # The tables and two layers are gathered, and have whole gradients.
        layer = _numbers(table["decoder"]["layers"]) / net.decoder_layers / tensor
        copies += (4 + size) * (_numbers(table, role="embedding") + 2 * layer)
    logits = _LOGIT * net.loss_chunk * net.vocab_size
    return state_bytes(cfg, mesh) + gradients + copies + _activations(cfg, mesh, batch) + logits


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


def fitted(cfg: Config, mesh: Mesh, batch: Batch) -> Config:
    """`cfg` with the fastest unrolling, recomputation and loss chunk that fit. Flags overrule."""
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
            if needed(tried, mesh, batch) <= _FILLED * room:
                return tried
    return tried
