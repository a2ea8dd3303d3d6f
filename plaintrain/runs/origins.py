"""What a run takes over: from the model of --init, the run of --branch, or its own past."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import checkpoint
import convert
from config import PRESETS
from plaintrain.hf import families
from plaintrain.inputs.tokenizer import has_tokenizer
from plaintrain.nn import lora
from plaintrain.runs import folders, models
from plaintrain.runs.folders import Record
from plaintrain.settings import Config, ModelConfig, UserError
from plaintrain.system import storage


@dataclass(frozen=True, kw_only=True)
class Origin:
    """An architecture with its tokenizer, and where its weights are."""

    flag: str  # as messages name it
    folder: Path  # It may have a codebook.
    model: ModelConfig
    tokenizer: str | None
    generation: dict[str, Any]
    init: str | None
    fingerprints: dict[str, str]  # "init" is a hash of those weights.
    record: Record | None = None  # of the run in `folder`, unless that is a model's
    step: int = 0  # the checkpoint there that a new branch starts from
    weights: models.Named | None = None  # if the run takes them from a model


def of_init(cfg: Config, record: Record | None = None, *, weights: bool = True) -> Origin:
    """The model of --init, as the run that has this `record` took it."""
    found = models.as_taken(cfg, models.find(str(cfg.init), weights=weights), record)
    # A run that has begun is checked against its own checkpoint instead.
    architecture = found.config(cfg.model, verify=weights and record is None)
    words, name = storage.resolved(found.tokenizer()), folders.run_and_step(str(cfg.init))[0]
    return Origin(
        flag="--init",
        folder=found.folder,
        model=architecture,
        tokenizer=str(words) if has_tokenizer(words) else None,
        generation=found.generation(),
        init=f"{name}@{found.step}" if isinstance(found, models.Saved) else cfg.init,
        weights=found,
        fingerprints={"init": found.digest(cfg)} if weights else {},
    )


def _of_run(cfg: Config, flag: str, folder: Path, record: Record) -> Origin:
    theirs = record.config
    is_other = cfg.init not in (None, theirs.init, PRESETS.get(cfg.preset, Config()).init)
    if is_other and not (theirs.model.lora_rank and theirs.init):  # An adapter's base may move.
        raise UserError("--branch brings the weights; leave --init out.")
    kept = families.ARCHITECTURE + ["lora_tokens"] * bool(cfg.model.lora_rank)
    architecture = {name: getattr(theirs.model, name) for name in kept}
    return Origin(
        flag=flag,
        folder=folder,
        model=replace(cfg.model, **architecture),
        tokenizer="bytes" if theirs.tokenizer == "bytes" else str(folder / "tokenizer"),
        generation=record.generation or convert.load_generation(folder / "model"),
        init=cfg.init if is_other else theirs.init,
        fingerprints={k: v for k, v in record.fingerprints.items() if k == "init"},
        record=record,
    )


def of_parent(cfg: Config) -> Origin:
    """The run of --branch."""
    folder, record, step = folders.parent(str(cfg.branch))
    saved = checkpoint.saved_steps(folder / "checkpoints")
    if not saved or step not in (None, *saved):
        has = f"only those of the steps {', '.join(map(str, saved))}" if saved else "none"
        raise UserError(f"--branch {cfg.branch} needs a checkpoint, and {folder} has {has}.")
    ours, theirs = folders.settings(cfg), folders.settings(record.config)
    kept = ["optim.name", "model.freeze_image_encoder", "model.lora_rank", "model.lora_targets"]
    kept += ["seed"] * bool(cfg.model.lora_rank and not theirs["init"])  # It makes the base.
    if name := next((name for name in kept if ours[name] != theirs[name]), None):
        raise UserError(
            f"--branch keeps the optimizer's state, so {folders.flag(name)} must stay "
            f"{theirs[name]}. To take only the weights, give --init {folder} instead."
        )
    return replace(_of_run(cfg, "--branch", folder, record), step=step or saved[-1])


def _with_base(cfg: Config, origin: Origin) -> Origin:
    """Adapters' checkpoints lack the frozen weights, so a branch needs its parent's --init."""
    if not (cfg.model.lora_rank and origin.init):
        return origin
    if kept := models.kept_base(origin.folder):
        return replace(origin, weights=kept)
    mend = f"Give the model that {origin.folder} adapts as --init."
    try:
        base = of_init(replace(cfg, init=origin.init), origin.record)
    except UserError as error:
        raise UserError(f"{error} {mend}") from error
    if base.fingerprints != origin.fingerprints:
        raise UserError(f"{origin.init} no longer has the weights that it had, or others. {mend}")
    return replace(origin, weights=base.weights)


def find(cfg: Config, out: Path, begun: Record | None, notes: list[str]) -> Origin | None:
    """A run that has `begun` needs no run that it branched from, and --init only for LoRA."""
    if cfg.branch is not None:
        return _with_base(cfg, _of_run(cfg, "--branch", out, begun) if begun else of_parent(cfg))
    if begun and cfg.init and folders.run_and_step(begun.config.init or "")[0] == cfg.init:
        cfg = replace(cfg, init=begun.config.init)  # That run may have gone on since.
    if begun and cfg.init == begun.config.init and models.kept_base(out):
        return _with_base(cfg, _of_run(cfg, "--init", out, begun))
    try:
        return None if cfg.init is None else of_init(cfg, begun)
    except UserError:
        if not begun or cfg.model.lora_rank or cfg.init != begun.config.init:
            raise
        notes.append(f"--init {cfg.init} does not open, but the checkpoint has all that it gave.")
        return _of_run(cfg, "--init", out, begun)


def _with_vision(cfg: Config, text: ModelConfig, notes: list[str]) -> ModelConfig:
    """The `text` model of --init with the codes of `cfg`, and with its reach if that is longer."""
    if text.encoder_layers:
        raise UserError(
            f"{cfg.init or cfg.branch} has an encoder, and vision codes need a decoder."
        )
    if cfg.model.lora_rank:
        raise UserError(
            f"{cfg.init} has no vision tables, and --lora.rank would not train new ones."
        )
    changes = {name: getattr(cfg.model, name) for name in families.VISION}
    notes.append(f"{cfg.init} reads only text, so the vision tables start fresh.")
    if text.positions == "rope":
        changes["max_positions"] = max(text.max_positions, cfg.model.max_positions)
        if cfg.model.rope_base > text.rope_base:
            changes["rope_base"] = cfg.model.rope_base
            notes.append(
                f"Its RoPE base rises to {cfg.model.rope_base:g}; "
                f"--model.rope-base {text.rope_base:g} keeps it."
            )
    return replace(text, **changes)


def with_teacher(
    cfg: Config, origin: Origin | None, frozen: str | bool
) -> tuple[Config, Origin | None]:
    """Find the `frozen` model of a custom loss. Without an `origin`, it brings the tokenizer."""
    start = cfg.init or (origin.init if origin else None)
    name = frozen if isinstance(frozen, str) else start
    if not (frozen and name):
        return cfg, None
    if name == start and origin and origin.weights:
        return cfg, origin
    teacher = of_init(replace(cfg, init=name, model=lora.base(cfg.model)))
    preset = PRESETS.get(cfg.preset, Config())
    is_open = cfg.tokenizer.startswith("bpe") or cfg.tokenizer == preset.tokenizer
    if is_open and teacher.tokenizer and not origin:
        model = replace(cfg.model, vocab_size=teacher.model.vocab_size)
        cfg = replace(cfg, tokenizer=teacher.tokenizer, model=model)
    return cfg, teacher


def applied(cfg: Config, origin: Origin, notes: list[str]) -> Config:
    """`cfg` with the architecture and the tokenizer of `origin`."""
    preset, model = PRESETS.get(cfg.preset, Config()), origin.model
    if cfg.model.image_size and not model.image_size:
        raise UserError(
            f"{origin.flag} {cfg.branch or cfg.init} has no image encoder; give a Florence-2 model."
        )
    if cfg.model.vision_codes and not model.vision_codes:
        if origin.record:
            raise UserError(f"{origin.folder} has no vision tables; give its model as --init.")
        model = _with_vision(cfg, model, notes)
    stretched = {}
    for name in families.ARCHITECTURE:
        asked, loaded = getattr(cfg.model, name), getattr(model, name)
        left_open = asked == 0 and name in ("vocab_size", "max_positions", "kv_heads")
        left_open |= name == "head_width" and asked == model.head_size
        left_open |= asked == getattr(preset.model, name) and f"model.{name}" not in cfg.repeated
        if left_open or asked == loaded:
            continue
        for_rope = model.positions == "rope" and name.startswith(("rope_", "max_positions"))
        if not for_rope and name != "image_size":
            flag = folders.flag(f"model.{name}")
            raise UserError(f"{flag} is {asked}, but {origin.flag} brings {loaded}; leave it out.")
        stretched[name] = asked  # No weight has a shape that depends on these.
    cfg = replace(cfg, model=replace(model, **stretched), init=origin.init)
    known = [cfg.init, origin.tokenizer] + [preset.tokenizer] * ("tokenizer" not in cfg.repeated)
    if origin.record:
        known.append(origin.record.config.tokenizer)
        cfg = replace(cfg, batch_size=cfg.batch_size or origin.record.config.batch_size)
    if not origin.tokenizer:
        notes.append(f"{cfg.init} has no tokenizer, so --tokenizer {cfg.tokenizer} is used.")
    elif cfg.tokenizer not in known:
        notes.append(
            f"{origin.flag} brings its own tokenizer; --tokenizer {cfg.tokenizer} is not used."
        )
    return replace(cfg, tokenizer=origin.tokenizer or cfg.tokenizer)
