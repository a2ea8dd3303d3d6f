"""A run's folder: the record in run.json, the checks before a launch uses it, and its lock."""

import json
import re
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import filelock
import jax
from pydantic import TypeAdapter

import checkpoint
from plaintrain.runs import identity
from plaintrain.settings import Config, UserError
from plaintrain.system import hosts, storage
from plaintrain.system.console import say, without_secrets

FORMAT = 3
PARSING_ERRORS = UserError, ValueError, LookupError, TypeError, AttributeError, RecursionError

_OUTPUTS = "checkpoints metrics.jsonl predictions.jsonl model tokenizer adapter init-checkpoint"
# What a launch writes before its first checkpoint, besides run.json.
_EARLY_FILES = "starts.jsonl metrics.jsonl predictions.jsonl loss.png split.json trained.keys"
_EARLY_FILES += " tokenizer codebook.safetensors init-checkpoint"
_RENEWAL_SECONDS = 10
_CHANGES = {
    "loss": "it has another loss",
    "loss_code": "its loss has other code, or uses other values",
    "frozen": "it has another frozen model",
    "collator": "it has another collator",
    "rows": "its collator makes other sequences",
}

# --- run.json ---


@dataclass(frozen=True, kw_only=True)
class Record:
    """The content of run.json. docs/formats.md explains each field."""

    format: int = FORMAT
    first_format: int = FORMAT
    id: str
    config: Config
    fingerprints: dict[str, str]
    generation: dict[str, Any] = field(default_factory=dict)
    base_config: dict[str, Any] = field(default_factory=dict)
    rows: int = 0
    data_start: int = 0
    first_step: int = 0
    date: str = ""
    has_default_batch_size: bool = False
    benchmarks: list[str] = field(default_factory=list)
    kept_every: list[int] = field(default_factory=list)
    typed_init: str = ""
    earlier_exports: dict[str, int] = field(default_factory=dict)
    result: dict[str, Any] = field(default_factory=dict)


_RECORD = TypeAdapter(Record)


def damaged(path: Path, error: Exception) -> UserError:
    """Return the error for a run's file that does not parse."""
    cause = " ".join(str(error).split())
    return UserError(f"{path} is damaged ({cause:.200}); restore a copy, or give another --out.")


def damaged_keys(folder: Path) -> UserError:
    """Return the error for a run whose trained.keys is incomplete."""
    return UserError(
        f"{folder}/trained.keys lists what that run has trained on, and is damaged. Restore a "
        f"copy. To start from the model regardless, copy {folder}/model elsewhere for --init."
    )


def read_record(out: Path) -> Record | None:
    """Return the record of the run in `out`, or None if the folder is free."""
    path = out / "run.json"
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file; give a folder.")
    if not path.exists():
        if taken := [name for name in _OUTPUTS.split() if (out / name).exists()]:
            raise UserError(f"{out} holds no run, but has {taken[0]} in it; give another --out.")
        return None
    try:
        values = json.loads(path.read_bytes())
        if values["format"] in range(1, FORMAT + 1):
            record = _RECORD.validate_python(values)
            if not (record.config.batch_size and "data" in record.fingerprints):
                raise ValueError("it has no batch size, or no hash of the data")
            return record
    except PARSING_ERRORS as error:
        raise damaged(path, error) from error
    raise UserError(f"{path} has format {values['format']}; upgrade plaintrain to open it.")


def write_record(out: Path, record: Record) -> None:
    """Replace run.json."""
    storage.write(out / "run.json", json.dumps(without_secrets(asdict(record)), indent=2))


def update_record(out: Path, **changes: Any) -> None:
    """Change some fields of run.json."""
    values = json.loads((out / "run.json").read_bytes())
    if values | changes != values:
        storage.write(out / "run.json", json.dumps(values | changes, indent=2))


# --- Names ---


def run_and_step(name: str) -> tuple[str, int | None]:
    """Split RUN@STEP into its two parts. The step is None for any other name."""
    found = re.fullmatch(r"(?s)(.*)@(\d{1,18})", name)
    if not found:
        return name, None
    if not storage.locate(name).exists():
        return found[1], int(found[2])
    if (storage.locate(found[1]) / "run.json").exists():
        raise UserError(f"{name} is both a folder and a step of {found[1]}; rename the folder.")
    return name, None


def parent(branch: str) -> tuple[Path, Record, int | None]:
    """Return the folder, the record and the step of the run that --branch names."""
    name, step = run_and_step(branch)
    folder = storage.locate(name)
    record = read_record(folder)
    if not record:
        raise UserError(f"--branch {branch}: {folder} holds no run; give RUN or RUN@STEP.")
    return folder, record, step


def refuse_ambiguous_name(out: Path, inputs: Iterable[Any]) -> None:
    """Raise if a new run in `out` would give a name two meanings. `inputs` are names it reads."""
    path = storage.resolved(out)
    names = (name for name in inputs if name and isinstance(name, str))
    is_reserved = (
        folder.name in _OUTPUTS.split() and (folder.parent / "run.json").exists()
        for folder in (path, *path.parents)
    )
    if re.search(r"@\d+$", path.name):
        cause = "would be taken for RUN@STEP"
    elif (out / "config.json").exists() or (out / "adapter_config.json").exists():
        cause = "holds a model"
    elif any(str(path) in (name.rstrip("/"), str(Path(name).resolve())) for name in names):
        cause = "is also the name of one of this run's inputs"
    elif any(is_reserved):
        cause = "is a part of another run"
    else:
        return
    raise UserError(f"--out {out} {cause}; give another --out.")


# --- Checks before a launch ---


def check_usable(out: Path) -> None:
    """Raise unless all hosts can write checkpoints to the same folder `out`. It leaves no file."""
    token = hosts.exchange(uuid.uuid4().hex)[0]
    with ExitStack() as stack:
        with hosts.failing_together():
            path = str(storage.resolved(out))
            if found := re.search(r"\[[^/][^/]*?\]|\\", path):  # Orbax reads a path as a glob.
                raise UserError(
                    f"checkpoints cannot be saved in {path}, because of its {found[0]}. "
                    "Give an --out whose whole path has no square brackets and no backslash."
                )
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


def refuse_differences(out: Path, differences: list[str]) -> None:
    """Raise if this launch has any `differences` from the run in `out`."""
    if differences:
        raise UserError(
            f"{out} holds a different run: {'; '.join(differences)}. "
            "Repeat its settings to resume it, or give another --out."
        )


def refuse_other_content(out: Path, record: Record | None, fingerprints: dict[str, str]) -> None:
    """Raise if the run in `out` has recorded another value for any of these `fingerprints`."""
    recorded = record.fingerprints if record else {}
    changes = [
        _CHANGES.get(name) or f"what {identity.flag(name)} holds has changed"
        for name, value in fingerprints.items()
        if recorded.get(name, value) != value
    ]
    refuse_differences(out, changes)


def protect_result(out: Path) -> None:
    """Raise if a run has lost its checkpoints, because starting over would replace its model."""
    if any(path.name.isdecimal() for path in out.glob("checkpoints/*")):
        return
    metrics = out / "metrics.jsonl"
    if (out / "model").exists() and (not metrics.exists() or b'"loss"' in metrics.read_bytes()):
        raise UserError(
            f"{out} has a trained model but no checkpoint to resume from. "
            f"To start from that model, give --init {out} and another --out."
        )


# --- Claiming the folder ---


def has_weights(out: Path) -> bool:
    """Return whether `out` has a checkpoint or an export. Only those bind it to its settings."""
    is_exported = (out / "model").exists() or (out / "adapter").exists()
    return is_exported or bool(checkpoint.saved_steps(out / "checkpoints"))


def _is_same_run(ours: Record, theirs: Record) -> bool:
    """Return whether two launches have the same settings and data."""
    names = "format", "fingerprints", "rows", "data_start", "first_step", "date"
    is_same = all(getattr(ours, name) == getattr(theirs, name) for name in names)
    return is_same and not identity.differences(ours.config, theirs.config)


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
    with locked(out) if present and not is_locked else nullcontext():
        if present:
            _set_aside(out)
        write_record(out, record)
    return record.id


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder`. The lock ends with its process, even after a kill."""
    path = folder / "run.lock"
    busy = UserError(f"another run is using {folder}; stop it first, or give another --out.")

    def content() -> bytes | None:
        return path.read_bytes() if path.exists() else None

    if storage.in_bucket(folder):  # A bucket has no locks, so a live run keeps changing a file.
        if seen := content():
            say(f"Watching {path} to see whether its run is still alive.")
            time.sleep(2.5 * _RENEWAL_SECONDS)
            if content() not in (seen, None):
                raise busy
        lock: Any = storage.heartbeat(path, _RENEWAL_SECONDS)
    else:
        try:
            lock = filelock.FileLock(path).acquire(blocking=False)
        except filelock.Timeout as error:
            raise busy from error
    with lock:
        yield
