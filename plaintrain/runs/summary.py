"""The summary that a run prints before its first step."""

import math

import jax
from jax.sharding import Mesh

import utils
from model import param_table
from plaintrain import trees
from plaintrain.inputs import bpe, samples
from plaintrain.runs.run import Run
from plaintrain.settings import Config, ModelConfig
from plaintrain.system.console import singular

LABEL_WIDTH = 12
_POOR_BYTES_PER_TOKEN = 3  # BART's tokenizer has over 4 on English.


def _table(lines: dict[str, str]) -> str:
    return "\n".join(
        f"{label:<{LABEL_WIDTH}}{line if label == 'output' else singular(line)}"
        for label, line in lines.items()
        if line
    )


def describe_model(model: ModelConfig) -> str:
    """Describe an architecture in one line."""
    layers = f"{model.encoder_layers}+{model.decoder_layers}".removeprefix("0+")
    parts = [
        f"{trees.size(param_table(model)):,} parameters",
        f"{layers} layers of width {model.width}",
        f"{model.heads} heads of {model.head_size}",
        f"MLP width {model.mlp_width}",
    ]
    if model.experts:
        parts.append(f"{model.experts_per_token} of {model.experts} experts")
    if model.image_size:
        frozen = " by a frozen encoder" if model.freeze_image_encoder else ""
        parts.append(f"images of {model.image_size} pixels as {model.image_tokens} tokens{frozen}")
    parts.append(f"vocabulary {model.vocab_size:,}")
    if model.vision_codes:
        parts.append(f"{model.vision_codes:,} vision codes, {model.frame_codes} a frame")
    if model.lora_rank:
        trained = trees.size(param_table(model), frozen=False)
        parts.append(f"LoRA of rank {model.lora_rank} trains {trained:,}")
    return ", ".join(parts)


def describe_devices(cfg: Config, mesh: Mesh) -> str:
    """Describe the devices, and how the step will use them."""
    parts = [f"{mesh.size} x {mesh.devices.flat[0].device_kind}", utils.precision(cfg, mesh)]
    if jax.process_count() > 1:
        parts.append(f"on {jax.process_count()} hosts")
    sizes = {"FSDP": utils.fsdp_size(mesh), "tensor parallelism": utils.tensor_size(mesh)}
    if splits := " and ".join(f"{name} over {size}" for name, size in sizes.items() if size > 1):
        table = param_table(cfg.model)
        shardings = jax.tree.leaves(utils.shardings(table, cfg.model, mesh))
        pairs = zip(jax.tree.leaves(table), shardings, strict=True)
        per_device = sum(math.prod(sharding.shard_shape(spec.shape)) for spec, sharding in pairs)
        parts.append(f"{splits}: each holds {per_device / trees.size(table):.1%}")
    if utils.ring_size(mesh) > 1:
        parts.append(f"sequence parallelism over {utils.ring_size(mesh)}")
    parts.append(f"{utils.attention_kernel(cfg, mesh)} attention")
    return ", ".join(parts)


def _devices_and_model(cfg: Config, mesh: Mesh) -> dict[str, str]:
    model = describe_model(cfg.model)
    if cfg.branch or cfg.init:
        model += f", from {cfg.branch or cfg.init}"
    return {"devices": describe_devices(cfg, mesh), "model": model}


def _describe_batch(cfg: Config, is_padded: bool = False) -> str:
    batch = f"{cfg.batch_size} sequences x {'up to ' if is_padded else ''}{cfg.seq_len} tokens"
    if cfg.micro_batches > 1:
        batch += f" in {cfg.micro_batches} micro-batches"
    return batch


def _describe_layout(model: ModelConfig) -> str:
    layers = "unrolled" if model.unroll else "scanned"
    return f"layers {layers}, remat {model.remat}, loss chunk {model.loss_chunk}"


def without_data(cfg: Config, mesh: Mesh) -> str:
    """Summarize a run for --plan and --check."""
    lines = _devices_and_model(cfg, mesh)
    lines["a step"] = f"{_describe_batch(cfg)}, {cfg.optim.name}"
    lines["layout"] = _describe_layout(cfg.model)
    return _table(lines)


def of_run(run: Run, start: int) -> str:
    """Summarize a launch that begins after `start` steps, with each choice made for the user."""
    cfg = run.cfg
    indent = "\n" + " " * (LABEL_WIDTH + 2)
    validation = indent.join(run.text.describe(run.text.evaluated, run.eval_rows))
    scored = "; ".join(f"{name}, {len(each):,} questions" for name, each in run.benchmarks.items())
    lines = _devices_and_model(cfg, run.mesh)
    notes = list(map(singular, run.notes))
    if run.only_evaluates:
        if run.text.evaluated:
            source = "" if cfg.eval_data else "of the built-in sample (see --eval-data), "
            lines["validation"] = source + validation
        return "\n".join([_table(lines | {"benchmarks": scored, "output": str(run.out)}), *notes])

    sequences = max(run.steps - run.data_start, 0) * run.batch_size
    epochs = sequences / run.train_rows.count
    density = run.text.bytes_per_token()
    if density:
        can_change = not (run.origin or run.teacher or bpe.size(cfg) or cfg.tokenizer == "bytes")
        if density < _POOR_BYTES_PER_TOKEN and can_change and not start:
            notes.append(
                f"Warning: {density:.1f} bytes per token is poor, so {cfg.tokenizer} may not suit "
                "this text. Give --tokenizer bpe:32000 to train a tokenizer on your data."
            )
    lines |= {
        "data": indent.join(run.text.describe(run.text.split.training, run.train_rows, sequences)),
        "validation": validation,
        "tokenizer": f"{density:.1f} bytes per token" if density else "",
        "benchmarks": scored,
        "steps": f"{run.steps:,} of {_describe_batch(cfg, run.text.paired)} "
        f"({epochs:.1f} epochs), {cfg.optim.name} at {cfg.optim.lr:g}",
        "layout": _describe_layout(cfg.model),
        "output": str(run.out),
    }
    if run.local != run.out:
        notes.append(f"wandb, jax-smi and --profile keep their files in {run.local}.")
    if run.custom_loss:
        notes.append(f"The objective is {run.custom_loss.name}, which also chooses the best step.")
    if not cfg.data:
        notes.append(f"No --data was given, so this trains on {samples.describe(cfg)}.")
    if start:
        notes.append(f"Resuming from the checkpoint of step {start:,}.")
    return "\n".join([_table(lines), *notes])
