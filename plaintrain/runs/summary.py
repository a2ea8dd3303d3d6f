"""What a run says before its first step."""

import math

import jax
from jax.sharding import Mesh

import utils
from config import Config
from model import Batch, count_params, param_table
from plaintrain.inputs import mixtures
from plaintrain.perf import memory
from plaintrain.runs.setup import Run
from plaintrain.system.console import say


def _table(lines: dict[str, str]) -> str:
    return "\n".join(f"{name:<10}{line}" for name, line in lines.items())


def _describe_model(cfg: Config) -> str:
    model = cfg.model
    layers = f"{model.encoder_layers}+{model.decoder_layers}".removeprefix("0+")
    parts = [f"{count_params(model):,} parameters", f"{layers} layers of width {model.width}"]
    if model.experts:
        parts.append(f"{model.experts_per_token} of {model.experts} experts")
    if model.image_size:
        frozen = " by a frozen encoder" if model.freeze_image_encoder else ""
        parts.append(
            f"pictures of {model.image_size} pixels as {model.image_tokens} tokens{frozen}"
        )
    parts.append(f"vocabulary {model.vocab_size:,}")
    if model.vision_codes:
        parts.append(f"{model.vision_codes:,} vision codes, {model.frame_codes} a frame")
    if model.lora_rank:
        trained = sum(
            math.prod(s.shape) for s in jax.tree.leaves(param_table(model)) if not s.frozen
        )
        parts.append(f"LoRA of rank {model.lora_rank} trains {trained:,}")
    origin = cfg.branch or cfg.init
    return ", ".join(parts + ([f"from {origin}"] if origin else []))


def describe_devices(cfg: Config, mesh: Mesh) -> str:
    """Their kind and number, and how the step will use them."""
    parts = [f"{mesh.size} x {mesh.devices.flat[0].device_kind}", utils.precision(cfg, mesh)]
    if jax.process_count() > 1:
        parts.append(f"on {jax.process_count()} hosts")
    sizes = {"FSDP": utils.fsdp_size(mesh), "layers split": utils._tensor_size(mesh)}
    if splits := " and ".join(f"{name} over {size}" for name, size in sizes.items() if size > 1):
        table = param_table(cfg.model)
        places = jax.tree.leaves(utils.shardings(table, cfg.model, mesh))
        pairs = zip(jax.tree.leaves(table), places, strict=True)
        held = sum(math.prod(place.shard_shape(spec.shape)) for spec, place in pairs)
        parts.append(f"{splits}: each holds {held / count_params(cfg.model):.1%}")
    if (seq := utils.ring_size(mesh)) > 1:
        parts.append(f"each row on a ring of {seq}")
    parts.append(f"{utils.attention_kernel(cfg, mesh)} attention")
    return ", ".join(parts)


def _describe_batch(cfg: Config, rows: int, most: str = "") -> str:
    micro = f" in {cfg.micro_batches} micro-batches" if cfg.micro_batches > 1 else ""
    return f"{rows} rows x {most}{cfg.seq_len} tokens{micro}"


def _describe_layout(cfg: Config, mesh: Mesh, batch: Batch) -> str:
    net = memory.fitted(cfg, mesh, batch).model
    layers = "unrolled" if net.unroll else "scanned"
    return f"layers {layers}, remat {net.remat}, loss chunk {net.loss_chunk}"


def _scored(counts: dict[str, int]) -> dict[str, str]:
    each = [f"{name}, {count:,} questions" for name, count in counts.items()]
    return {"scored": "; ".join(each)} if each else {}


def of_plan(cfg: Config, mesh: Mesh, batch: Batch) -> str:
    """The part that needs no data."""
    lines = {"devices": describe_devices(cfg, mesh), "model": _describe_model(cfg)}
    step = f"{_describe_batch(cfg, len(batch.tokens))}, {cfg.optim.name}"
    return _table(lines | {"a step": step, "layout": _describe_layout(cfg, mesh, batch)})


def _of_run(run: Run, mesh: Mesh, start: int) -> str:
    """What is about to happen after `start` updates, and each choice that was made for the user."""
    drawn = max(run.steps - run.data_start, 0) * run.batch_size
    cfg, epochs = run.cfg, drawn / run.train_rows.count
    kind, devices = run.text.kind, describe_devices(cfg, mesh)
    most, counts = "up to " * run.text.paired, {k: len(v) for k, v in run.benchmarks.items()}
    if run.only_evaluates:
        lines = {"devices": devices, "model": _describe_model(cfg)}
        if run.text.held_out is not None:
            source = "" if cfg.eval_data else "of the built-in sample (see --eval-data), "
            lines["text"] = source + kind.describe(run.text.held_out, run.eval_rows.count)
        return "\n".join([_table(lines | _scored(counts) | {"output": str(run.out)}), *run.notes])
    lines = {
        "devices": devices,
        "model": _describe_model(cfg),
        "data": kind.describe(run.text.train, run.train_rows.count),
        "held out": kind.describe(run.text.held_out, count)
        if (count := run.eval_rows.count)
        else "nothing",
        **_scored(counts),
        "steps": f"{run.steps:,} of {_describe_batch(cfg, run.batch_size, most)} "
        f"({epochs:.1f} epochs), {cfg.optim.name} at {cfg.optim.lr:g}",
        "layout": _describe_layout(cfg, mesh, run.batch_shapes),
        "output": str(run.out),
    }
    if cfg.data_weights:
        below = "\n" + " " * 12
        lines["data"] += below + below.join(
            mixtures.describe_each(run.text.train, run.train_rows, drawn)
        )
        lines["held out"] += below + below.join(
            mixtures.describe_each(run.text.held_out, run.eval_rows)
        )
    notes = list(run.notes)
    if run.local != run.out:
        notes.append(f"wandb, jax-smi and --profile keep their files in {run.local}.")
    if not cfg.data:
        notes.append(f"No --data was given, so this trains on {kind.SAMPLE}.")
    if start:
        notes.append(f"Resuming from the checkpoint of step {start:,}.")
    return "\n".join([_table(lines), *notes])


def print_summary(run: Run, mesh: Mesh, start: int) -> None:
    """Say what is about to happen, and every choice that was made for the user."""
    say(_of_run(run, mesh, start))
