"""starts.jsonl, which has a line for each launch of a run: its command, code and settings."""

import glob
import json
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from plaintrain.runs import folders, identity, provenance
from plaintrain.settings import Config, HostsConfig, UserError
from plaintrain.system import hosts, storage
from plaintrain.system.console import say, singular, without_secrets

_FILE = "starts.jsonl"
_CONFIG = TypeAdapter(Config)


def _lines(out: Path) -> list[bytes]:
    path = out / _FILE
    return list(filter(bytes.strip, path.read_bytes().splitlines())) if path.exists() else []


def read(out: Path) -> list[dict[str, Any]]:
    """Return a run's launches, in order. A run may have none on record."""
    try:
        return [dict(json.loads(line)) for line in _lines(out)]
    except folders.PARSING_ERRORS as error:
        raise folders.damaged(out / _FILE, error) from error


def add(out: Path, cfg: Config, command: Sequence[str] | None, **facts: int) -> None:
    """Record a launch. Its `facts` are "from_step", "steps" and "afresh"."""
    if not hosts.is_first():
        return
    code = provenance.code()
    launch = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": shlex.join(without_secrets(list(command or sys.argv))),
        "folder": os.getcwd(),
        "commit": provenance.commit(),
        "code": code.hash,
        "untracked": code.untracked,
        "versions": provenance.versions(),
        **facts,
        "config": without_secrets(asdict(cfg)),
    }
    lines = _lines(out)
    if facts["from_step"] and lines and f'"code": "{code.hash}"'.encode() not in lines[-1]:
        say(f"Warning: the last launch had other code; {out / _FILE} says which.")
    lines.append(json.dumps(launch).encode())
    stored = []
    try:
        if code.diff:
            path = out / "code" / f"{code.hash}.diff"
            storage.write(path, code.diff)
            stored.append(f"the diff of tracked files in {path}")
        storage.write(out / _FILE, b"\n".join([*lines, b""]))
    except OSError as error:
        say(f"Warning: this launch is not recorded ({error}).")
        return
    if code.untracked:
        count = singular(f"{len(code.untracked)} untracked files")
        stored.append(f"only the name and hash of {count} in {out / _FILE}")
    if stored:
        say(f"Stored {', and '.join(stored)}.")


def own_steps_after(out: Path) -> int:
    """Return the last step whose validation loss is a parent's or is on other data, or -1."""
    after = -1
    for number, launch in enumerate(read(out)):
        if launch.get("afresh", number == 0 and launch["config"].get("branch")):
            after = launch["from_step"]
    return after


def latest_settings(out: Path) -> Config:
    """Return the config of the latest launch that was to train, with paths that work from here."""
    record = folders.read_record(out)
    if not record:
        raise UserError(f"{out} holds no run.")
    cfg = record.config
    folder = os.getcwd()
    try:
        if launches := [launch for launch in read(out) if launch["steps"]]:
            cfg = _CONFIG.validate_python(launches[-1]["config"])
            folder = str(launches[-1]["folder"])
    except (ValueError, LookupError) as error:
        raise folders.damaged(out / _FILE, error) from error

    def from_here(name: str) -> str:
        there = os.path.join(folder, name)
        exists = os.path.exists(folders.run_and_step(there)[0]) or glob.glob(there)
        return there if folder != os.getcwd() and exists else name

    return replace(
        cfg,
        data=tuple(map(from_here, cfg.data)),
        eval_data=tuple(map(from_here, cfg.eval_data)),
        benchmarks=tuple(map(from_here, cfg.benchmarks)),
        init=cfg.init and from_here(cfg.init),
        tokenizer=from_here(cfg.tokenizer),
        cache_dir=cfg.cache_dir and from_here(cfg.cache_dir),
        out=None,
        hosts=HostsConfig(),
        profile=0,
    )


def defaults(out: str | None, branch: str | None) -> Config | None:
    """Return what replaces a preset: the settings of the run in `out`, or else of `branch`."""
    folder = identity.folder(Config(out=out)) if out else None
    if folder and (record := folders.read_record(folder)):
        cfg = latest_settings(folder)
        if record.has_default_batch_size and not folders.has_weights(folder):
            return replace(cfg, batch_size=None)  # This launch may have other devices.
        return cfg
    return None if branch is None else latest_settings(folders.parent(branch)[0])
