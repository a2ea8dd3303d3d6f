"""Which run a folder belongs to: the settings that define a run, its name and its record."""

import hashlib
import json
import re
from dataclasses import asdict, fields, is_dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import config
from config import Config, UserError
from plaintrain.inputs.tokenizer import Tokenizer, has_tokenizer, save_tokenizer
from plaintrain.system import storage

FORMAT = 2


def _flat(cfg: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in json.loads(json.dumps(cfg)).items():
        is_section = isinstance(value, dict)
        flat |= {f"{name}.{key}": value[key] for key in value} if is_section else {name: value}
    return flat


PER_HOST = set(_flat(asdict(config._PerHost())))
_FREE = PER_HOST | set(_flat(asdict(config._Free()) | {"model": asdict(config._ModelFree())}))
# These are compared by what they hold, so that files may move.
_BY_CONTENT = {"data", "eval_data", "tokenizer"}
_DAMAGE = ValueError, LookupError, TypeError, AttributeError, RecursionError
_OUTPUTS = ("checkpoints", "metrics.jsonl", "predictions.jsonl", "model", "tokenizer", "adapter")


def settings(cfg: dict[str, Any], without: set[str] = _FREE) -> dict[str, Any]:
    """The settings, by default those that define a run, flat and as JSON would give them back."""
    return {name: value for name, value in _flat(cfg).items() if name not in without}


def flag(name: str) -> str:
    """A setting as the command line spells it."""
    return "--" + name.replace("model.lora_", "lora.").replace("_", "-")


def find(cfg: Config) -> Path:
    """--out, or else a folder that is named after the settings."""
    if cfg.out is not None:
        if not cfg.out or ("://" in cfg.out and not storage.in_bucket(cfg.out)):
            raise UserError(
                f"--out {cfg.out!r} is not a folder on this machine or a gs:// one; give either."
            )
        return storage.locate(cfg.out)
    # Only what differs from the defaults counts, so a new setting renames no run.
    defaults = settings(asdict(Config()))
    changed = {k: v for k, v in settings(asdict(cfg)).items() if v != defaults[k]}
    if cfg.is_idle:  # To evaluate --init, not what grew from it.
        changed["steps"] = 0
    digest = hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()
    return Path("runs") / f"{cfg.preset}-{digest[:8]}"


def refuse_an_unfit_path(out: Path) -> None:
    """Orbax takes a checkpoint's path for a pattern, and would save nothing that opens."""
    path = str(out if storage.in_bucket(out) else out.resolve())
    if found := re.search(r"\[[^/][^/]*?\]|\\", path):
        raise UserError(
            f"checkpoints cannot be saved in {path}, because of its {found[0]}. "
            "Give an --out whose whole path has no square brackets and no backslash."
        )


def read_record(out: Path) -> dict[str, Any] | None:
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
        if record["format"] not in (1, FORMAT):
            raise UserError(f"{path} has format {record['format']}; upgrade plaintrain for it.")
        values, hashes = _typed(Config, record["config"]), record["fingerprints"]
        if None in (values["batch_size"], values["tokenizer"], values["model"]["vocab_size"]):
            raise TypeError("it has no batch size")
        if not all(
            isinstance(text, str) for text in (record["id"], hashes["data"], *hashes.values())
        ):
            raise TypeError("its id or a fingerprint is no text")
        kept = {key: record[key] for key in ("format", "id", "config", "fingerprints")}
        kept |= {key: dict(record.get(key, {})) for key in ("generation", "result")}
        return kept | {key: int(record.get(key, 0)) for key in ("rows", "data_start")}
    except _DAMAGE as error:
        raise _damaged(path, error) from error


def parent(branch: str) -> tuple[Path, dict[str, Any], int | None]:
    """The folder and the record of the run in RUN[@STEP], and the step."""
    name, at, step = branch.rpartition("@")
    name, step = (name, step) if at and re.fullmatch(r"\d{1,18}", step) else (branch, "")
    if not (record := read_record(folder := storage.locate(name))):
        raise UserError(f"--branch {branch}: {folder} holds no run; give RUN or RUN@STEP.")
    return folder, record, int(step) if step else None


def _damaged(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} is damaged ({error!r:.200}); restore a copy, or give another --out.")


def _fits(value: Any, kind: Any) -> bool:
    if get_origin(kind) is Annotated:
        return _fits(value, get_args(kind)[0])
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if get_origin(kind) is tuple:
        return isinstance(value, list) and all(_fits(item, get_args(kind)[0]) for item in value)
    if get_args(kind):
        return any(_fits(value, option) for option in get_args(kind))
    return isinstance(value, int | float if kind in (int, float, bool) else kind)


def _typed(section: Any, values: dict[str, Any]) -> dict[str, Any]:
    """The recorded settings of a dataclass, if each has its field's type."""
    found = {}
    for field in (field for field in fields(section) if field.name in values.keys()):  # noqa: SIM118
        value = values[field.name]
        if is_dataclass(field.type):
            value = _typed(field.type, value)
        elif not _fits(value, field.type):
            raise TypeError(f"{field.name} is {value!r}")
        found[field.name] = tuple(value) if isinstance(value, list) else value
    return found


def as_config(recorded: dict[str, Any], path: Path) -> Config:
    """The config that the file `path` has recorded."""
    try:
        values = _typed(Config, recorded)
        return Config(
            **{
                k: replace(getattr(Config, k), **v) if isinstance(v, dict) else v
                for k, v in values.items()
            }
        )
    except (UserError, *_DAMAGE) as error:
        raise _damaged(path, error) from error


def claim(out: Path, record: dict[str, Any], tokenizer: Tokenizer) -> None:
    """Give the folder the `record` and the tokenizer that the run starts with."""
    if not (present := read_record(out)):
        storage.write(out / "run.json", json.dumps({"format": FORMAT} | record, indent=2))
    elif present["id"] != record["id"]:
        raise UserError(f"another run has started in {out} meanwhile; repeat the command.")
    if not has_tokenizer(out / "tokenizer"):
        save_tokenizer(tokenizer, out / "tokenizer")


def note(out: Path, result: dict[str, Any]) -> None:
    """Record what the exported model is."""
    record = json.loads((out / "run.json").read_bytes())
    storage.write(out / "run.json", json.dumps(record | {"result": result}, indent=2))


def protect_result(out: Path) -> None:
    """Without its checkpoints a run starts over, which must not replace a model that it trained."""
    if any(path.name.isdecimal() for path in out.glob("checkpoints/*")):
        return
    metrics = out / "metrics.jsonl"
    if (out / "model").exists() and (not metrics.exists() or b'"loss"' in metrics.read_bytes()):
        raise UserError(
            f"{out} has a trained model but no checkpoint to go on from. "
            f"To start from that model, give --init {out} and another --out."
        )


def refuse(out: Path, differences: list[str]) -> None:
    """Fail if there are any `differences` from the run in `out`."""
    if differences:
        raise UserError(
            f"{out} holds a different run: {'; '.join(differences)}. "
            "Repeat its settings to resume it, or give another --out."
        )


def refuse_other_content(out: Path, record: dict[str, Any], fingerprints: dict[str, str]) -> None:
    """Fail if any of these is not that of the run in `out`."""
    changed = [k for k, v in fingerprints.items() if record["fingerprints"].get(k, v) != v]
    refuse(out, [f"what {flag(name)} holds has changed" for name in changed])


def as_recorded(cfg: Config, out: Path, recorded: dict[str, Any]) -> Config:
    """`cfg`, with what it leaves open as the run in `out` settled it. All else must agree."""
    vocab_size = cfg.model.vocab_size or recorded["model"]["vocab_size"]
    cfg = replace(
        cfg,
        batch_size=cfg.batch_size or recorded["batch_size"],
        model=replace(cfg.model, vocab_size=vocab_size),
    )
    refuse(out, differences(cfg, recorded))
    return cfg


def differences(cfg: Config, recorded: dict[str, Any]) -> list[str]:
    """Those between `cfg` and a run's settings, in what defines a run and is known by its name."""
    theirs = settings(asdict(Config())) | settings(recorded)
    return [
        f"{flag(name)} is {theirs[name]} there and {value} here"
        for name, value in settings(asdict(cfg)).items()
        if value != theirs[name] and name not in _BY_CONTENT
    ]
