"""Which settings define a run, and the default folder that is named after them."""

import hashlib
import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from plaintrain.settings import Config, Free, ModelFree, PerHost, UserError
from plaintrain.system import storage


def _flatten(section: Any) -> dict[str, Any]:
    """Return a config's values by names such as "optim.lr", as JSON would give them back."""
    flat: dict[str, Any] = {}
    for name, value in json.loads(json.dumps(asdict(section))).items():
        if isinstance(value, dict):
            flat |= {f"{name}.{key}": value[key] for key in value}
        else:
            flat[name] = value
    return flat


PER_HOST = set(_flatten(PerHost()))
_FREE = PER_HOST | set(_flatten(Free())) | {f"model.{name}" for name in _flatten(ModelFree())}
_BY_CONTENT = {"data", "eval_data", "tokenizer"}  # These are compared by hash, so files may move.


def settings(cfg: Config, without: set[str] = _FREE) -> dict[str, Any]:
    """Return the settings by their flat names. By default, return those that define a run."""
    return {name: value for name, value in _flatten(cfg).items() if name not in without}


def flag(name: str) -> str:
    """Return the command-line flag of a setting."""
    return "--" + name.replace("model.lora_", "lora.").replace("_", "-")


def differences(cfg: Config, recorded: Config) -> list[str]:
    """Describe each defining setting in which two configs differ."""
    theirs = settings(recorded)
    return [
        f"{flag(name)} is {theirs[name]} there and {value} here"
        for name, value in settings(cfg).items()
        if value != theirs[name] and name not in _BY_CONTENT
    ]


def folder(cfg: Config, custom_loss: Any = None, **others: str | None) -> Path:
    """Return --out, or else a folder that is named after the settings and any `others`."""
    if cfg.out == "":
        raise UserError("--out is empty; give a local folder or a gs:// path.")
    if cfg.out:
        return storage.locate(cfg.out)
    # Only what differs from the defaults counts, so a new setting renames no run.
    defaults = settings(Config())
    changed = {name: value for name, value in settings(cfg).items() if value != defaults[name]}
    changed |= {name: value for name, value in others.items() if value}
    if cfg.is_idle:  # Evaluating --init is a different run from training it.
        changed["steps"] = 0
    if custom_loss:
        changed["loss"] = custom_loss.name, custom_loss.frozen
    # These flags override the model of --init even if they have the preset's value.
    overriding = [name for name in cfg.repeated if re.search("rope|max_positions|image_size", name)]
    if overriding:
        changed["repeated"] = overriding
    digest = hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()
    return Path("runs") / f"{cfg.preset}-{digest[:8]}"
