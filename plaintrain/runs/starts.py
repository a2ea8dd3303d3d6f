"""starts.jsonl: how each start of a run was made. The latest gives `--out RUN` its settings."""

import glob
import importlib.metadata
import json
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path

from config import Config, HostsConfig, UserError
from plaintrain.runs import folders
from plaintrain.system import hosts, storage
from plaintrain.system.console import say

_PACKAGES = "plaintrain jax jaxlib libtpu optax orbax-checkpoint numpy tokenizers"


def _commit() -> str | None:
    """Of the clone, marked if it has edits, or of the git URL that was installed."""
    root = Path(__file__).parents[2]
    with suppress(OSError, subprocess.SubprocessError, ImportError, LookupError):
        if (root / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.check_output(
                command, cwd=root, text=True, stderr=subprocess.DEVNULL
            ).strip()
        source = importlib.metadata.distribution("plaintrain").read_text("direct_url.json")
        return json.loads(source or "{}")["vcs_info"]["commit_id"]
    return None


def _lines(out: Path) -> list[bytes]:
    path = out / "starts.jsonl"
    return path.read_bytes().splitlines() if path.exists() else []


def add(out: Path, cfg: Config, command: Sequence[str] | None, **facts: int) -> None:
    """Record a start, with its `facts`: "from_step", "steps", and whether its best is "afresh"."""
    versions = {"python": platform.python_version()}
    for name in _PACKAGES.split():
        with suppress(ImportError):
            versions[name] = importlib.metadata.version(name)
    start = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": shlex.join(command or sys.argv),
        "folder": os.getcwd(),
        "commit": _commit(),
        "versions": versions,
        **facts,
        "config": asdict(cfg),
    }
    if hosts.is_first():
        lines = [*_lines(out), json.dumps(start).encode(), b""]
        try:
            storage.write(out / "starts.jsonl", b"\n".join(lines))
        except OSError as error:
            say(f"Warning: this start is not recorded ({error}).")


def own_steps_after(out: Path) -> int:
    """The step up to which the held-out losses are of a parent, or of other rows; or -1."""
    after = -1
    for number, line in enumerate(filter(bytes.strip, _lines(out))):
        start = json.loads(line)
        if start.get("afresh", number == 0 and start["config"].get("branch")):
            after = start["from_step"]
    return after


def settings(out: Path) -> Config:
    """Those of the latest start that was to train, with its relative paths made to hold here."""
    if not (record := folders.read_record(out)):
        raise UserError(f"{out} holds no run.")
    values, path, folder = record["config"], out / "run.json", os.getcwd()
    try:
        for start in map(json.loads, filter(bytes.strip, _lines(out))):
            if start["steps"]:
                values, path, folder = start["config"], out / "starts.jsonl", str(start["folder"])
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise UserError(f"{out}/starts.jsonl is damaged ({error!r}); give --preset.") from error

    def here(name: str) -> str:
        there = os.path.join(folder, name)
        return (
            there if folder != os.getcwd() and (os.path.exists(there) or glob.glob(there)) else name
        )

    cfg = folders.as_config(values, path)
    cfg = replace(cfg, data=tuple(map(here, cfg.data)), eval_data=tuple(map(here, cfg.eval_data)))
    cfg = replace(cfg, benchmarks=tuple(map(here, cfg.benchmarks)))
    cfg = replace(
        cfg,
        init=cfg.init and (here(cfg.init) if cfg.model.lora_rank else cfg.init),
        tokenizer=here(cfg.tokenizer),
        cache_dir=cfg.cache_dir and here(cfg.cache_dir),
    )
    return replace(cfg, out=None, hosts=HostsConfig(), profile=0)


def defaults(out: str | None, branch: str | None) -> Config | None:
    """What stands in for a preset: the settings of the run in `out`, else of the one to branch."""
    if out and folders.read_record(folder := folders.find(Config(out=out))):
        return settings(folder)
    return None if branch is None else settings(folders.parent(branch)[0])
