"""From a config to a run: every open choice settled, and a folder that belongs to it alone."""

import hashlib
import json
import math
import uuid
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

import convert
import data
from config import PRESETS, Config, UserError
from prepare import Prepared, prepare
from tokenizer import has_tokenizer, save_tokenizer

FORMAT = 1

# These may change when a run goes on. All other settings define it.
_FREE = {"out", "cache_dir", "steps", "epochs", "log_every", "eval_every", "save_every"}
_FREE |= {"wandb", "jax_smi", "model.unroll", "model.loss_chunk"}
# These are compared by what they hold, so that files may move.
_BY_CONTENT = {"data", "eval_data", "tokenizer"}
_OUTPUTS = ("checkpoints", "metrics.jsonl", "model", "tokenizer")


@dataclass(frozen=True, kw_only=True)
class Run:
    """What the loop needs. In `cfg`, the model's sizes are settled."""

    cfg: Config
    out: Path
    id: str  # the same after a resume
    steps: int
    batch_size: int
    text: Prepared
    train_rows: data.Rows
    eval_rows: data.Rows
    init_folder: Path | None
    notes: list[str]  # choices that the user should hear about


# --- The folder ---


def _settings(cfg: dict[str, Any]) -> dict[str, Any]:
    """The settings that define a run, flat and as JSON would give them back."""
    flat: dict[str, Any] = {}
    for name, value in json.loads(json.dumps(cfg)).items():
        is_section = isinstance(value, dict)
        flat |= {f"{name}.{key}": value[key] for key in value} if is_section else {name: value}
    return {name: value for name, value in flat.items() if name not in _FREE}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _folder(cfg: Config) -> Path:
    if cfg.out is not None:
        if "://" in cfg.out or not cfg.out:
            raise UserError(f"--out {cfg.out!r} is not a folder on this machine; give one.")
        return Path(cfg.out).expanduser()
    # Only what differs from the defaults counts, so a new setting renames no run.
    defaults = _settings(asdict(Config()))
    changed = {k: v for k, v in _settings(asdict(cfg)).items() if v != defaults[k]}
    if 0 in (cfg.steps, cfg.epochs):  # To evaluate --init is not to evaluate what grew from it.
        changed["steps"] = 0
    digest = hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()
    return Path("runs") / f"{cfg.preset}-{digest[:8]}"


def _read_record(out: Path) -> dict[str, Any] | None:
    """The run.json of the run in `out`, or None if the folder is free."""
    path = out / "run.json"
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file; give a folder.")
    if not path.exists():
        if taken := [name for name in _OUTPUTS if (out / name).exists()]:
            raise UserError(f"{out} holds no run, but has {taken[0]} in it; give another --out.")
        return None
    try:
        record = json.loads(path.read_bytes())
        if record["format"] != FORMAT:
            raise UserError(f"{path} has format {record['format']}; upgrade plaintrain for it.")
        return {key: record[key] for key in ("id", "config", "fingerprints")}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error!r}); give another --out.") from error


def _write_record(run: Run) -> None:
    """Claim the folder with the settings and the tokenizer that the run starts with."""
    run.out.mkdir(parents=True, exist_ok=True)
    record = {
        "format": FORMAT,
        "id": run.id,
        "config": asdict(run.cfg) | {"batch_size": run.batch_size},
        "fingerprints": run.text.fingerprints,
    }
    if not (run.out / "run.json").exists():
        draft = run.out / ".run.json.unfinished"
        draft.write_text(json.dumps(record, indent=2))
        draft.rename(run.out / "run.json")
    if not (run.out / "tokenizer").exists():
        draft = run.out / ".tokenizer.unfinished"
        draft.mkdir(exist_ok=True)
        save_tokenizer(run.text.tokenizer, draft)
        draft.rename(run.out / "tokenizer")


def _protect_result(out: Path) -> None:
    """Without its checkpoints a run starts over, which must not replace a model that it trained."""
    if any(path.name.isdecimal() for path in out.glob("checkpoints/*")):
        return
    metrics = out / "metrics.jsonl"
    if (out / "model").exists() and (not metrics.exists() or b'"loss"' in metrics.read_bytes()):
        raise UserError(
            f"{out} has a trained model but no checkpoint to go on from. "
            f"To start from that model, give --init {out} and another --out."
        )


def _refuse(out: Path, differences: list[str]) -> None:
    if differences:
        raise UserError(
            f"{out} holds a different run: {'; '.join(differences)}. "
            "Repeat its settings to resume it, or give another --out."
        )


def _as_recorded(cfg: Config, out: Path, recorded: dict[str, Any]) -> Config:
    """`cfg`, with what it leaves open as the run in `out` settled it. All else must agree."""
    vocab_size = cfg.model.vocab_size or recorded["model"]["vocab_size"]
    cfg = replace(
        cfg,
        batch_size=cfg.batch_size or recorded["batch_size"],
        model=replace(cfg.model, vocab_size=vocab_size),
    )
    theirs = _settings(asdict(Config())) | _settings(recorded)
    differences = [
        f"{_flag(name)} is {theirs[name]} there and {value} here"
        for name, value in _settings(asdict(cfg)).items()
        if value != theirs[name] and name not in _BY_CONTENT
    ]
    _refuse(out, differences)
    return cfg


# --- The open choices ---


def _with_init(cfg: Config, folder: Path, notes: list[str]) -> Config:
    """`cfg` with the architecture and the tokenizer of the model in `folder`."""
    preset = PRESETS.get(cfg.preset, Config())
    model = convert.load_config(folder, cfg.model)
    for name in convert.SIZES:
        asked, loaded = getattr(cfg.model, name), getattr(model, name)
        if asked not in (0, loaded, getattr(preset.model, name)):
            flag = _flag(f"model.{name}")
            raise UserError(f"{flag} is {asked}, but --init brings {loaded}; leave {flag} out.")
    if not has_tokenizer(folder):
        notes.append(f"{cfg.init} has no tokenizer, so --tokenizer {cfg.tokenizer} is used.")
        return replace(cfg, model=model)
    if cfg.tokenizer not in (preset.tokenizer, cfg.init):
        notes.append(f"--init brings its own tokenizer; --tokenizer {cfg.tokenizer} is not used.")
    return replace(cfg, model=model, tokenizer=str(folder.resolve()))


def _batch_size(cfg: Config, mesh: Mesh, notes: list[str]) -> int:
    def divisible(rows: int) -> int:
        return math.ceil(rows / mesh.size) * mesh.size

    if cfg.batch_size is None and mesh.devices.flat[0].platform != "cpu":
        return cfg.rows_per_accelerator * mesh.size
    if cfg.batch_size is None:
        rows = divisible(cfg.rows_on_cpu)
        notes.append(
            f"On a CPU, a batch is {rows} rows; a TPU chip or a GPU would take "
            f"{cfg.rows_per_accelerator}. --batch-size changes that."
        )
        return rows
    if cfg.batch_size % mesh.size:
        raise UserError(
            f"a batch of {cfg.batch_size} rows does not divide over {mesh.size} devices; "
            f"a run with --batch-size {divisible(cfg.batch_size)} would."
        )
    return cfg.batch_size


def _with_vocabulary(cfg: Config, needed: int) -> Config:
    # On a device, an id past the table gives no error, only a wrong row.
    if 0 < cfg.model.vocab_size < needed:
        raise UserError(
            f"the tokenizer has {needed:,} ids, and the model only {cfg.model.vocab_size:,}; "
            + ("choose another --init." if cfg.init else "raise --model.vocab-size.")
        )
    return replace(cfg, model=replace(cfg.model, vocab_size=cfg.model.vocab_size or needed))


def open_run(cfg: Config, mesh: Mesh) -> Run:
    """Start the run that `cfg` describes, or find it again. The quick checks come first."""
    if cfg.steps is None and cfg.epochs is None:
        raise UserError("the run has no length; give --steps or --epochs.")
    if jax.process_count() > 1:
        raise UserError("plaintrain trains on one host's devices; run it on a single machine.")
    out, notes = _folder(cfg), list[str]()
    record = _read_record(out)
    init_folder = None if cfg.init is None else convert.find_model(cfg.init)
    if init_folder:
        cfg = _with_init(cfg, init_folder, notes)
    if cfg.seq_len > cfg.model.max_positions:
        raise UserError(
            f"--seq-len {cfg.seq_len} is past the model's {cfg.model.max_positions} positions; "
            + ("lower it." if cfg.init else "lower it, or raise --model.max-positions.")
        )
    if record:
        cfg = _as_recorded(cfg, out, record["config"])
        _protect_result(out)
    batch_size = _batch_size(cfg, mesh, notes)

    # Another version of the BPE trainer might choose other merges, so a run keeps its own.
    same_bpe = record and cfg.tokenizer == record["config"]["tokenizer"]
    keep = same_bpe and cfg.tokenizer.partition(":")[0] == "bpe" and (out / "tokenizer").exists()
    text = prepare(replace(cfg, tokenizer=str(out / "tokenizer")) if keep else cfg)
    if record:
        changed = [k for k, v in record["fingerprints"].items() if v != text.fingerprints[k]]
        _refuse(out, [f"what {_flag(name)} holds has changed" for name in changed])
    cfg = _with_vocabulary(cfg, text.tokenizer.vocab_size)

    train_rows = data.denoising_rows(text.train, text.tokenizer, cfg.noise, cfg.seq_len)
    run = Run(
        cfg=cfg,
        out=out,
        id=record["id"] if record else uuid.uuid4().hex,
        steps=cfg.steps or math.ceil((cfg.epochs or 0) * train_rows.count / batch_size),
        batch_size=batch_size,
        text=text,
        train_rows=train_rows,
        eval_rows=data.denoising_rows(
            text.held_out, text.tokenizer, cfg.noise, cfg.seq_len, whole=True
        ),
        init_folder=init_folder,
        notes=notes,
    )
    _write_record(run)
    return run
