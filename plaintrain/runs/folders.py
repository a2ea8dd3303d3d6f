"""A run's folder: its name, the record of what defines the run, its starts and its lock."""

import glob
import hashlib
import importlib.metadata
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import filelock
import jax
from pydantic import TypeAdapter

import checkpoint
from plaintrain.settings import Config, Free, HostsConfig, ModelFree, PerHost, UserError
from plaintrain.system import hosts, storage
from plaintrain.system.console import say

FORMAT = 3

_DAMAGE = UserError, ValueError, LookupError, TypeError, AttributeError, RecursionError
_OUTPUTS = "checkpoints metrics.jsonl predictions.jsonl model tokenizer adapter init-checkpoint"
# What a launch writes before its first checkpoint, besides run.json.
_EARLY_FILES = "starts.jsonl metrics.jsonl predictions.jsonl loss.png split.json trained.keys"
_EARLY_FILES += " tokenizer codebook.safetensors init-checkpoint"
_PACKAGES = "plaintrain jax jaxlib libtpu jax-cuda12-plugin jax-cuda13-plugin"
_PACKAGES += " optax orbax-checkpoint numpy tokenizers"
_TOP_LEVEL = (
    "attention checkpoint config convert data generate loss model optim prepare train utils"
)
_RENEWAL_SECONDS = 10
_OWN = {
    "loss": "it has another loss",
    "frozen": "its frozen model has other weights",
    "collator": "it has another collator",
    "rows": "its collator makes other sequences",
}

# --- The settings that define a run ---


def _flat(section: Any) -> dict[str, Any]:
    """As JSON would give them back."""
    flat: dict[str, Any] = {}
    for name, value in json.loads(json.dumps(asdict(section))).items():
        is_section = isinstance(value, dict)
        flat |= {f"{name}.{key}": value[key] for key in value} if is_section else {name: value}
    return flat


PER_HOST = set(_flat(PerHost()))
_FREE = PER_HOST | set(_flat(Free())) | {f"model.{name}" for name in _flat(ModelFree())}
_BY_CONTENT = {"data", "eval_data", "tokenizer"}  # They are compared so, and their files may move.


def settings(cfg: Config, without: set[str] = _FREE) -> dict[str, Any]:
    """By their flat names, and by default those that define a run."""
    return {name: value for name, value in _flat(cfg).items() if name not in without}


def flag(name: str) -> str:
    """A setting as the command line spells it."""
    return "--" + name.replace("model.lora_", "lora.").replace("_", "-")


def differences(cfg: Config, recorded: Config) -> list[str]:
    """In what defines a run and is known by its name."""
    theirs = settings(recorded)
    return [
        f"{flag(name)} is {theirs[name]} there and {value} here"
        for name, value in settings(cfg).items()
        if value != theirs[name] and name not in _BY_CONTENT
    ]


def find(cfg: Config, custom_loss: Any = None, collator_name: Any = None) -> Path:
    """--out, or else a folder that is named after the settings."""
    if cfg.out == "":
        raise UserError("--out is empty; give a folder on this machine or a gs:// one.")
    if cfg.out:
        return storage.locate(cfg.out)
    # Only what differs from the defaults counts, so a new setting renames no run.
    defaults = settings(Config())
    changed = {name: value for name, value in settings(cfg).items() if value != defaults[name]}
    if cfg.is_idle:  # To evaluate --init, not what grew from it.
        changed["steps"] = 0
    if custom_loss:
        changed["loss"] = custom_loss.name, custom_loss.frozen
    if collator_name:
        changed["collator"] = collator_name
    # These overrule the model of --init even if they have the preset's value.
    if stretched := [
        name for name in cfg.repeated if re.search("rope|max_positions|image_size", name)
    ]:
        changed["repeated"] = stretched
    digest = hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()
    return Path("runs") / f"{cfg.preset}-{digest[:8]}"


def _refuse_an_unfit_path(out: Path) -> None:
    """Orbax takes a checkpoint's path for a pattern, and would save nothing that opens."""
    path = str(storage.resolved(out))
    if found := re.search(r"\[[^/][^/]*?\]|\\", path):
        raise UserError(
            f"checkpoints cannot be saved in {path}, because of its {found[0]}. "
            "Give an --out whose whole path has no square brackets and no backslash."
        )


def check_usable(out: Path) -> None:
    """Raise unless all hosts can write checkpoints to the same folder `out`. It leaves no file."""
    token = hosts.exchange(uuid.uuid4().hex)[0]
    with ExitStack() as stack:
        with hosts.failing_together():
            _refuse_an_unfit_path(out)
            if out.exists() and not out.is_dir():
                raise UserError(f"--out {out} is a file; give a folder.")
            folder = out
            if not storage.in_bucket(out):
                folder = next(path for path in (out, *out.absolute().parents) if path.exists())
            probe = folder / f".plaintrain-{token}-{jax.process_index()}"
            try:
                probe.write_bytes(b"")
            except Exception as error:  # A bucket's client has errors of its own.
                raise UserError(
                    f"{out} is not writable ({error}); fix its permissions or give another --out."
                ) from error
            stack.callback(probe.unlink)
        with hosts.failing_together():
            # A listing makes a network file system look again, where exists() might not.
            if f".plaintrain-{token}-0" not in (path.name for path in folder.iterdir()):
                raise UserError(
                    f"{out} is not the folder that host 0 sees. All hosts write checkpoints, "
                    "so give an --out on a shared disk or in a gs:// bucket."
                )


# --- run.json ---


@dataclass(frozen=True, kw_only=True)
class Record:
    """docs/formats.md says what each field means."""

    format: int = FORMAT
    first_format: int = FORMAT
    id: str
    config: Config
    fingerprints: dict[str, str]
    generation: dict[str, Any] = field(default_factory=dict)
    rows: int = 0
    data_start: int = 0
    date: str = ""
    has_default_batch_size: bool = False
    benchmarks: list[str] = field(default_factory=list)
    result: dict[str, Any] = field(default_factory=dict)


_RECORD, _CONFIG = TypeAdapter(Record), TypeAdapter(Config)


def _damaged(path: Path, error: Exception) -> UserError:
    cause = " ".join(str(error).split())
    return UserError(f"{path} is damaged ({cause:.200}); restore a copy, or give another --out.")


def damaged_keys(folder: Path) -> UserError:
    """Return the error for a run whose trained.keys is incomplete."""
    return UserError(
        f"{folder}/trained.keys lists what that run has trained on, and is damaged. Restore a "
        f"copy. To start from the model regardless, copy {folder}/model elsewhere for --init."
    )


def read_record(out: Path) -> Record | None:
    """None if the folder is free."""
    path = out / "run.json"
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file; give a folder.")
    if not path.exists():
        if taken := [name for name in _OUTPUTS.split() if (out / name).exists()]:
            raise UserError(f"{out} holds no run, but has {taken[0]} in it; give another --out.")
        return None
    try:
        if (version := (values := json.loads(path.read_bytes()))["format"]) in range(1, FORMAT + 1):
            record = _RECORD.validate_python(values)
            if not (record.config.batch_size and "data" in record.fingerprints):
                raise ValueError("it has no batch size, or no hash of the data")
            return record
    except _DAMAGE as error:
        raise _damaged(path, error) from error
    raise UserError(f"{path} has format {version}; upgrade plaintrain for it.")


def has_weights(out: Path) -> bool:
    """Return whether `out` has a checkpoint or an export. Only those bind it to its settings."""
    is_exported = (out / "model").exists() or (out / "adapter").exists()
    return is_exported or bool(checkpoint.saved_steps(out / "checkpoints"))


def _is_same_run(ours: Record, theirs: Record) -> bool:
    """Return whether two launches have the same settings and data."""
    names = "format", "fingerprints", "rows", "data_start", "date"
    is_same = all(getattr(ours, name) == getattr(theirs, name) for name in names)
    return is_same and not differences(ours.config, theirs.config)


def _set_aside(out: Path) -> None:
    """Move the files of a launch that saved no weights out of the way.

    run.json stays until it is overwritten, so after a kill the next launch finishes the job.
    """
    aside = out / "replaced" / str(len(list(out.glob("replaced/*"))))
    storage.write(aside / "run.json", (out / "run.json").read_bytes())
    for name in _EARLY_FILES.split():
        if (out / name).exists():
            storage.move(out / name, aside / name)
    say(f"{out} held a different run that had no checkpoint. Its files are now in {aside}.")


def claim(out: Path, record: Record, *, is_locked: bool = False) -> str:
    """Write `record` into `out`, unless the same run is there already. Return the run's id."""
    present = read_record(out)
    if present and has_weights(out) and present.id != record.id:
        raise UserError(f"another run has started in {out} meanwhile; repeat the command.")
    if present and (present.id == record.id or _is_same_run(record, present)):
        return present.id
    with held(out) if present and not is_locked else nullcontext():
        if present:
            _set_aside(out)
        storage.write(out / "run.json", json.dumps(asdict(record), indent=2))
    return record.id


def note(out: Path, result: dict[str, Any]) -> None:
    """Record what the exported model is."""
    values = json.loads((out / "run.json").read_bytes())
    storage.write(out / "run.json", json.dumps(values | {"result": result}, indent=2))


def run_and_step(name: str) -> tuple[str, int | None]:
    """Of RUN[@STEP]."""
    found = re.fullmatch(r"(?s)(.*)@(\d{1,18})", name)
    return (found[1], int(found[2])) if found else (name, None)


def parent(branch: str) -> tuple[Path, Record, int | None]:
    """The folder and the record of the run in RUN[@STEP], and the step."""
    name, step = run_and_step(branch)
    if not (record := read_record(folder := storage.locate(name))):
        raise UserError(f"--branch {branch}: {folder} holds no run; give RUN or RUN@STEP.")
    return folder, record, step


def refuse(out: Path, differences: list[str]) -> None:
    """Fail if there are any `differences` from the run in `out`."""
    if differences:
        raise UserError(
            f"{out} holds a different run: {'; '.join(differences)}. "
            "Repeat its settings to resume it, or give another --out."
        )


def refuse_other_content(out: Path, record: Record | None, fingerprints: dict[str, str]) -> None:
    """Fail if any of these is not that of the run in `out`."""
    changed = [k for k, v in fingerprints.items() if record and record.fingerprints.get(k, v) != v]
    refuse(out, [_OWN.get(name) or f"what {flag(name)} holds has changed" for name in changed])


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


# --- starts.jsonl ---


def _git(*arguments: str) -> str:
    """Nothing outside a clone."""
    root = Path(__file__).parents[2]
    with suppress(OSError):
        if (root / ".git").exists():
            done = subprocess.run(["git", *arguments], cwd=root, capture_output=True, check=False)
            return done.stdout.decode(errors="replace")
    return ""


def commit() -> str | None:
    """Of the clone, marked if it has edits, or of the git URL that was installed."""
    with suppress(ImportError, LookupError):
        if found := _git("describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"):
            return found.strip()
        source = importlib.metadata.distribution("plaintrain").read_text("direct_url.json")
        return json.loads(source or "{}")["vcs_info"]["commit_id"]
    return None


def versions() -> dict[str, str]:
    """Return the versions of Python and of the main packages that are installed."""
    found = {"python": platform.python_version()}
    for name in _PACKAGES.split():
        with suppress(ImportError):
            found[name] = importlib.metadata.version(name)
    return found


def _code() -> tuple[str, str]:
    """A hash of the source, and its uncommitted edits with the new files that are imported."""
    package = Path(__file__).parents[1]
    beside = [package.with_name(f"{name}.py") for name in _TOP_LEVEL.split()]
    files = sorted(package.rglob("*.py")) + beside * (not (package / "train.py").exists())
    modules = [*sys.modules.values()]
    imported = {getattr(module, "__dict__", {}).get("__file__") for module in modules}
    new = _git("ls-files", "-z", "--others", "--exclude-standard", "*.py").split("\0")
    new = [name for name in new if str(package.parent / name) in imported]
    diff = _git("diff", "HEAD", "--", "*.py")
    diff += "".join(_git("diff", "--no-index", os.devnull, name) for name in new)
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12], diff


def _lines(out: Path) -> list[bytes]:
    path = out / "starts.jsonl"
    return list(filter(bytes.strip, path.read_bytes().splitlines())) if path.exists() else []


def add_start(out: Path, cfg: Config, command: Sequence[str] | None, **facts: int) -> None:
    """Record a start, with its `facts`: "from_step", "steps", and whether its best is "afresh"."""
    if not hosts.is_first():
        return
    code, diff = _code()
    start = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": shlex.join(command or sys.argv),
        "folder": os.getcwd(),
        "commit": commit(),
        "code": code,
        "versions": versions(),
        **facts,
        "config": asdict(cfg),
    }
    lines = _lines(out)
    if facts["from_step"] and lines and f'"code": "{code}"'.encode() not in lines[-1]:
        say(f"Warning: the last start had other code; {out}/starts.jsonl says which.")
    try:
        if diff:
            storage.write(out / "code" / f"{code}.diff", diff)
        storage.write(out / "starts.jsonl", b"\n".join([*lines, json.dumps(start).encode(), b""]))
    except OSError as error:
        say(f"Warning: this start is not recorded ({error}).")


def first_start(out: Path) -> dict[str, Any]:
    """Empty if none is recorded."""
    try:
        return dict(json.loads(next(iter(_lines(out)), b"{}")))
    except _DAMAGE as error:
        raise _damaged(out / "starts.jsonl", error) from error


def kept_every(out: Path, cfg: Config) -> list[int]:
    """Each --keep-every that the run has had, so that a resume without it deletes nothing."""
    found = re.findall(rb'"keep_every": (\d+)', b"".join(_lines(out)))
    return sorted({cfg.keep_every, *map(int, found)} - {0})


def own_steps_after(out: Path) -> int:
    """The step up to which the held-out losses are of a parent, or of other rows; or -1."""
    after = -1
    for number, start in enumerate(map(json.loads, _lines(out))):
        if start.get("afresh", number == 0 and start["config"].get("branch")):
            after = start["from_step"]
    return after


def latest_settings(out: Path) -> Config:
    """Those of the latest start that was to train, with its relative paths made to hold here."""
    if not (record := read_record(out)):
        raise UserError(f"{out} holds no run.")
    cfg, folder = record.config, os.getcwd()
    try:
        if starts := [start for start in map(json.loads, _lines(out)) if start["steps"]]:
            cfg = _CONFIG.validate_python(starts[-1]["config"])
            folder = str(starts[-1]["folder"])
    except _DAMAGE as error:
        raise _damaged(out / "starts.jsonl", error) from error

    def here(name: str) -> str:
        there = os.path.join(folder, name)
        is_there = folder != os.getcwd() and (os.path.exists(there) or glob.glob(there))
        return there if is_there else name

    return replace(
        cfg,
        data=tuple(map(here, cfg.data)),
        eval_data=tuple(map(here, cfg.eval_data)),
        benchmarks=tuple(map(here, cfg.benchmarks)),
        init=cfg.init and (here(cfg.init) if cfg.model.lora_rank else cfg.init),
        tokenizer=here(cfg.tokenizer),
        cache_dir=cfg.cache_dir and here(cfg.cache_dir),
        out=None,
        hosts=HostsConfig(),
        profile=0,
    )


def defaults(out: str | None, branch: str | None) -> Config | None:
    """What stands in for a preset: the settings of the run in `out`, else of the one to branch."""
    if out and (record := read_record(folder := find(Config(out=out)))):
        cfg = latest_settings(folder)
        if record.has_default_batch_size and not has_weights(folder):
            return replace(cfg, batch_size=None)  # This launch may have other devices.
        return cfg
    return None if branch is None else latest_settings(parent(branch)[0])


# --- The lock ---


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """Inside, `folder` is this run's alone. The lock ends with its process, however that ends."""
    path = folder / "run.lock"
    busy = UserError(f"another run is using {folder}; stop it first, or give another --out.")

    def content() -> bytes | None:
        return path.read_bytes() if path.exists() else None

    if storage.in_bucket(folder):  # It has no locks. A run keeps changing a file, and we watch it.
        if seen := content():
            say(f"Watching {path} to see whether its run is still alive.")
            time.sleep(2.5 * _RENEWAL_SECONDS)
            if content() not in (seen, None):
                raise busy
        lock: Any = storage.renewed(path, _RENEWAL_SECONDS)
    else:
        try:
            lock = filelock.FileLock(path).acquire(blocking=False)
        except filelock.Timeout as error:
            raise busy from error
    with lock:
        yield
