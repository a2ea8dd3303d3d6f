"""What a run inherits: from the model of --init, from the run of --branch, or from its own past."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import checkpoint
import convert
from config import PRESETS
from plaintrain.hf import families
from plaintrain.inputs import bpe
from plaintrain.inputs.tokenizer import has_tokenizer, missing_tokenizer, trained_length
from plaintrain.runs import folders, identity, launches, migrations, models
from plaintrain.runs.folders import Record
from plaintrain.settings import Config, ModelConfig, UserError
from plaintrain.system import storage


@dataclass(frozen=True, kw_only=True)
class Origin:
    """An architecture with its tokenizer, and where its weights are."""

    flag: str  # "--init" or "--branch", for messages
    folder: Path
    model: ModelConfig
    tokenizer: str | None
    generation: dict[str, Any]
    base_config: dict[str, Any]  # the keys of config.json that an export keeps
    trained_length: int  # the longest sequence that the weights were trained on
    init: str | None  # the name of the initial weights
    digest: str | None  # and their digest
    record: Record | None = None  # of the run in `folder`, unless that is a model's folder
    step: int = 0  # the checkpoint that a new branch starts from
    state_digest: str = ""  # a hash of that checkpoint
    weights: models.Named | None = None  # None if they come from a checkpoint with its optimizer


class ChangedWeights(UserError):
    """A name no longer stands for the weights that a run began with."""


def _changed(cfg: Config, role: str, out: Path | None, digest: str) -> ChangedWeights:
    other = models.checkpoint_having(cfg, str(cfg.init), digest)
    fix = "Name the original weights instead, by a folder, a hub name or RUN@STEP."
    if other:
        fix = f"To resume, name {other.folder}@{other[1]} instead, which has them, and --out {out}."
    return ChangedWeights(
        f"{role} {cfg.init} does not have the weights that {out} began with. {fix} "
        "For a new run, give another --out."
    )


def _trained_length(tokenizer: Path, model: ModelConfig) -> int:
    """Return the longest training sequence, by the folder of a model's tokenizer."""
    limits = [model.max_positions, trained_length(tokenizer)]
    if tokenizer.name in ("model", "tokenizer") and (tokenizer.parent / "run.json").exists():
        record = folders.read_record(tokenizer.parent)
        if record and not (record.config.init or record.config.branch):
            limits.append(record.config.seq_len)
    return min(filter(None, limits))


def of_init(
    cfg: Config,
    out: Path | None = None,
    digest: str | None = None,
    *,
    weights: bool = True,
    verify: bool = True,
    role: str = "--init",
) -> Origin:
    """Open the model of --init. If the run in `out` has recorded a `digest`, it must match."""
    found = models.find(str(cfg.init), weights=weights)
    if digest:
        matching = models.having(cfg, found, digest)
        if not matching:
            raise _changed(cfg, role, out, digest)
        found = matching
    init = cfg.init
    if isinstance(found, models.Saved):  # Its run may continue, so the name includes the step.
        init = f"{folders.run_and_step(str(init))[0]}@{found.step}"
    tokenizer = storage.resolved(found.tokenizer())
    model = found.config(cfg.model, verify=weights and verify)
    return Origin(
        flag="--init",
        folder=found.folder,
        model=model,
        tokenizer=str(tokenizer) if has_tokenizer(tokenizer) else None,
        generation=found.generation(),
        base_config=found.base_config(),
        trained_length=_trained_length(tokenizer, model),
        init=init,
        digest=digest or (found.digest(cfg) if weights else None),
        weights=found,
    )


def _of_run(cfg: Config, flag: str, folder: Path, record: Record) -> Origin:
    """Describe the model of the run in `folder`, whose checkpoint has the weights."""
    theirs = record.config
    kept = list(families.ARCHITECTURE)
    if cfg.model.lora_rank:
        kept.append("lora_tokens")
    is_renamed = cfg.init not in (None, PRESETS.get(cfg.preset, Config()).init)
    return Origin(
        flag=flag,
        folder=folder,
        model=replace(cfg.model, **{name: getattr(theirs.model, name) for name in kept}),
        tokenizer="bytes" if theirs.tokenizer == "bytes" else str(folder / "tokenizer"),
        generation=record.generation or convert.load_generation(folder / "model"),
        base_config=record.base_config,
        trained_length=_trained_length(folder / "tokenizer", theirs.model),
        init=cfg.init if is_renamed else theirs.init,
        digest=record.fingerprints.get("init"),
        record=record,
    )


def of_parent(cfg: Config) -> Origin:
    """Open the run of --branch."""
    folder, record, step = folders.parent(str(cfg.branch))
    saved = checkpoint.saved_steps(folder / "checkpoints")
    if not saved or step not in (None, *saved):
        has = f"only those of the steps {', '.join(map(str, saved))}" if saved else "none"
        raise UserError(f"--branch {cfg.branch} needs a checkpoint, and {folder} has {has}.")
    ours = identity.settings(cfg)
    theirs = identity.settings(record.config)
    kept = ["optim.name", "model.freeze_image_encoder", "model.lora_rank", "model.lora_targets"]
    if cfg.model.lora_rank and not theirs["init"]:  # Then the seed makes the frozen weights.
        kept.append("seed")
    for name in kept:
        if ours[name] != theirs[name]:
            raise UserError(
                f"--branch keeps the optimizer's state, so {identity.flag(name)} must stay "
                f"{theirs[name]}. To take only the weights, give --init {folder} instead."
            )
    origin = _of_run(cfg, "--branch", folder, record)
    has_base = cfg.model.lora_rank and theirs["init"]  # LoRA's base may have moved.
    if not has_base and origin.init not in _names_of_init(folder, record):
        raise UserError("--branch brings the weights; leave --init out.")
    step = step or saved[-1]
    return replace(origin, step=step, state_digest=migrations.state_digest(folder, step, record))


def _names_of_init(folder: Path, record: Record) -> list[str | None]:
    """Return the names by which a run's first and latest launches found its initial weights."""
    return [record.config.init, launches.latest_settings(folder).init]


def _with_lora_base(cfg: Config, origin: Origin) -> Origin:
    """Add the frozen weights, which a LoRA run's checkpoints do not have."""
    if not (cfg.model.lora_rank and origin.init):
        return origin
    if kept := models.kept_base(origin.folder):
        return replace(origin, weights=kept)
    try:
        base = of_init(replace(cfg, init=origin.init), origin.folder, origin.digest, verify=False)
    except UserError as error:
        fix = f"Give the model that {origin.folder} adapts as --init."
        raise UserError(f"{error} {fix}") from error
    return replace(origin, weights=base.weights)


def _of_resumed(cfg: Config, out: Path, record: Record, notes: list[str]) -> Origin:
    """Open the --init of a run that has a checkpoint. It may be gone, unless the run uses LoRA."""
    # If --init was an unfinished run, its name has the step that was the latest.
    if cfg.init == (record.typed_init or str(record.config.init).rpartition("@")[0]):
        cfg = replace(cfg, init=record.config.init)
    is_known_name = cfg.init == record.config.init or cfg.init in _names_of_init(out, record)
    if is_known_name and models.kept_base(out):
        return _with_lora_base(cfg, _of_run(cfg, "--init", out, record))
    try:  # The run checks the code against its own checkpoint instead.
        return of_init(cfg, out, record.fingerprints.get("init"), verify=False)
    except ChangedWeights as error:
        if cfg.model.lora_rank:
            raise
        if not cfg.init_is_stored:
            raise ChangedWeights(f"{error} To resume without it, give only --out {out}.") from error
    except UserError as error:
        if cfg.model.lora_rank:
            raise UserError(f"{error} Give the model that {out} adapts as --init.") from error
        if not is_known_name:
            raise
    notes.append(f"--init {cfg.init} is gone or changed, but the checkpoint has all the weights.")
    return _of_run(cfg, "--init", out, record)


def find(
    cfg: Config, out: Path, record: Record | None, is_resumed: bool, notes: list[str]
) -> Origin | None:
    """Open --branch or --init, for the run in `out` that may have a `record` already."""
    if cfg.branch is not None:
        origin = _of_run(cfg, "--branch", out, record) if record and is_resumed else of_parent(cfg)
        return _with_lora_base(cfg, origin)
    if cfg.init is None:
        return None
    if record and is_resumed:
        return _of_resumed(cfg, out, record, notes)
    return of_init(cfg, out, record.fingerprints.get("init") if record else None)


def _with_vision(cfg: Config, text: ModelConfig, notes: list[str]) -> ModelConfig:
    """Give the `text` model of --init the vision codes of `cfg`, and its context if longer."""
    if text.encoder_layers:
        raise UserError(f"{cfg.init} has an encoder, and vision codes need a decoder.")
    if cfg.model.lora_rank:
        raise UserError(
            f"{cfg.init} has no vision tables, and --lora.rank would not train new ones."
        )
    changes = {name: getattr(cfg.model, name) for name in families.VISION}
    notes.append(f"{cfg.init} reads only text, so the vision tables start from random weights.")
    if text.positions == "rope":
        changes["max_positions"] = max(text.max_positions, cfg.model.max_positions)
        if cfg.model.rope_base > text.rope_base:
            changes["rope_base"] = cfg.model.rope_base
            notes.append(
                f"Its RoPE base rises to {cfg.model.rope_base:g}; "
                f"--model.rope-base {text.rope_base:g} keeps it."
            )
    return replace(text, **changes)


def _architecture(cfg: Config, origin: Origin, notes: list[str]) -> ModelConfig:
    """Return the origin's architecture. Flags may change only what no weight's shape depends on."""
    preset = PRESETS.get(cfg.preset, Config())
    model = origin.model
    if cfg.model.image_size and not model.image_size:
        raise UserError(
            f"{origin.flag} {cfg.branch or cfg.init} has no image encoder; give a Florence-2 model."
        )
    if cfg.model.vision_codes and not model.vision_codes:
        if origin.record:
            raise UserError(f"{origin.folder} has no vision tables; give its model as --init.")
        model = _with_vision(cfg, model, notes)
    overrides = {}
    for name in families.ARCHITECTURE:
        given = getattr(cfg.model, name)
        loaded = getattr(model, name)
        is_unset = given == 0 and name in ("vocab_size", "max_positions", "kv_heads")
        is_default = given == getattr(preset.model, name) and f"model.{name}" not in cfg.repeated
        is_same = given == loaded or (name == "head_width" and given == model.head_size)
        if is_unset or is_default or is_same:
            continue
        is_for_rope = model.positions == "rope" and name.startswith(("rope_", "max_positions"))
        if not is_for_rope and name != "image_size":
            flag = identity.flag(f"model.{name}")
            raise UserError(f"{flag} is {given}, but {origin.flag} brings {loaded}; leave it out.")
        overrides[name] = given
    return replace(model, **overrides)


def names_tokenizer(cfg: Config) -> bool:
    """Return whether the user chose the tokenizer, and not the preset."""
    is_presets = cfg.tokenizer == PRESETS.get(cfg.preset, Config()).tokenizer
    return not is_presets or "tokenizer" in cfg.repeated


def check_tokenizer(cfg: Config, origin: Origin) -> None:
    """Raise if a model would get the preset's tokenizer in place of its own.

    dataset.py refuses a new BPE, because only the data tells whether one would be trained.
    """
    if not (origin.tokenizer or names_tokenizer(cfg) or bpe.size(cfg)):
        raise missing_tokenizer(str(origin.init), convert.base_of(origin.folder))


def _tokenizer(cfg: Config, origin: Origin, notes: list[str]) -> str:
    """Return the origin's tokenizer, if it has one."""
    if not origin.tokenizer:
        notes.append(f"{cfg.init} has no tokenizer, so --tokenizer {cfg.tokenizer} is used.")
        return cfg.tokenizer
    same = [origin.init, origin.tokenizer, origin.record and origin.record.config.tokenizer]
    if names_tokenizer(cfg) and cfg.tokenizer not in same:
        notes.append(
            f"{origin.flag} brings its own tokenizer; --tokenizer {cfg.tokenizer} is not used."
        )
    return origin.tokenizer


def inherit(cfg: Config, origin: Origin, notes: list[str]) -> Config:
    """Give `cfg` the architecture and the tokenizer of `origin`, and a parent's batch size."""
    parents_batch_size = origin.record.config.batch_size if origin.record else None
    return replace(
        cfg,
        model=_architecture(cfg, origin, notes),
        tokenizer=_tokenizer(cfg, origin, notes),
        init=origin.init,
        batch_size=cfg.batch_size or parents_batch_size,
    )
