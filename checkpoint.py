"""Save and restore the training state with Orbax. docs/formats.md describes the files.

A save runs in the background and counts only once it is complete, so a kill at any moment leaves
the previous checkpoint usable. Orbax does not notice a flipped bit, so we also store checksums.
"""

import json
import re
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import fields, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from orbax.checkpoint import checkpoint_managers as policies
from orbax.checkpoint._src.metadata import array_metadata_store

from plaintrain.settings import UserError
from plaintrain.system import hosts, storage
from plaintrain.system.console import causes, say
from plaintrain.trees import by_path

FORMAT = 1

_State = TypeVar("_State")
_WAITS = (0, 0, 1, 2, 4)  # seconds before each attempt to read
_STORAGE_FAULT = (
    r"UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED"
    r"|CANCELLED|UNKNOWN|HTTP \d|(?i:service unavailable|timed out)|\[OS error (?!2:)"
    r"|http_response_code='(?!404|416|20)|os_error_code='(?!2'|ENOENT)"
)

# --- Checksums ---


@jax.jit  # Arrays of one shape, such as a weight and its moments, are traced once.
def _checksum(x: Array) -> Array:
    """Return a checksum that changes if any one element does.

    Integers add up exactly in any order, so the checksum is the same on any mesh.
    """
    x = jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
    bits = lax.bitcast_convert_type(x if x.itemsize == 4 else x.astype(jnp.float32), jnp.uint32)
    for axis in range(x.ndim):
        bits = (bits ^ bits >> 16) * (2 * lax.broadcasted_iota(jnp.uint32, x.shape, axis) + 3)
    return bits.sum(dtype=jnp.uint32)


def checksum_of_part(x: np.ndarray, index: tuple[int, ...]) -> int:
    """Return what `array[index]`, such as one layer, adds to `_checksum(array)`, without JAX."""
    bits = x.astype(np.float32).view(np.uint32).reshape((1,) * len(index) + x.shape)
    for axis, size in enumerate(bits.shape):
        positions = np.arange(size, dtype=np.uint32) + (index[axis] if axis < len(index) else 0)
        bits ^= bits >> 16
        bits *= (2 * positions + 3).reshape(-1, *[1] * (bits.ndim - axis - 1))
    return int(bits.sum(dtype=np.uint32))


_checksum_each = jax.jit(partial(jax.tree.map, _checksum))


def _checksums(tree: Any) -> dict[str, int]:
    """Return each array's checksum by its path. All hosts call this together.

    The devices compute the checksums, so no host has to see a whole array. Replicas can drift apart
    by a bit, so we take the results of replica 0, which is the one that Orbax saves.
    """
    local = {
        path: int(shard.data)
        for path, checksum in by_path(_checksum_each(tree)).items()
        for shard in checksum.addressable_shards
        if shard.replica_id == 0
    }
    return {path: value for of_host in hosts.exchange(local) for path, value in of_host.items()}


def _crc(header: dict[str, Any]) -> int:
    rest = {key: value for key, value in header.items() if key != "crc"}
    return zlib.crc32(json.dumps(rest, sort_keys=True).encode())


# --- Reading ---


class _Damaged(UserError):
    """The checkpoint does not hold what was saved."""


class _Unreadable(UserError):
    """The storage did not respond, so the checkpoint itself may be intact."""


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error


def _is_damage(error: BaseException, folder: Path) -> bool:
    """Return whether `error` means that a part is missing or corrupt, not that the storage failed.

    tensorstore tells the two apart only in the text of its messages.
    """
    kinds = ValueError, LookupError, TypeError, AttributeError, AssertionError, FileNotFoundError
    for cause in causes(error):
        is_io = isinstance(cause, OSError) and not isinstance(cause, kinds)
        if is_io or re.search(_STORAGE_FAULT, str(cause).replace(str(folder), "")):
            return False
    return isinstance(_root_cause(error), kinds)


def _short_cause(error: BaseException) -> str:
    """Describe the root cause briefly. Orbax and its storage layers each add pages of text."""
    error = _root_cause(error)
    text = " ".join(str(error).split(" [")[0].split())
    return f"{text[:150]} ... {text[-150:]}" if len(text) > 300 else text or type(error).__name__


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    """If the enclosed read fails on any host, raise `_Damaged` or `_Unreadable` on every host."""
    fault = None
    try:
        yield
    except jax.errors.JaxRuntimeError:
        raise
    except Exception as error:  # Orbax passes on whatever its storage layers raise.
        fault = _is_damage(error, folder), _short_cause(error)
    if faults := sorted(filter(None, hosts.exchange(fault))):
        is_damage, cause = faults[0]  # A storage failure sorts before damage.
        kind = _Damaged if is_damage else _Unreadable
        raise kind(f"the checkpoint {folder} does not open ({cause})")


def _with_retries(read: Callable[[], _State]) -> _State:
    """Call `read`. Damage counts once it is found twice in a row. Other faults get more retries."""
    last: Exception | None = None
    for wait in _WAITS:
        time.sleep(wait)
        try:
            return read()
        except (_Damaged, _Unreadable) as error:
            if isinstance(error, _Damaged) and isinstance(last, _Damaged):
                raise
            last = error
    raise UserError(f"{last}. That is no sign of damage, and nothing was changed; try again.")


def _read(folder: Path, handler_class: type, args: Any) -> tuple[Any, dict[str, Any]]:
    """Return a checkpoint's arrays, verified by their checksums, and the host's counters.

    We use a bare Orbax handler because it waits for no other host. So a host that fails leaves no
    other host waiting.
    """
    with _reading(folder):
        header = json.loads((folder / "header/metadata").read_bytes())
        version = header["format"]
        has_checksums = set(header) != {"format", "progress"}
        if version == FORMAT and has_checksums and header.get("crc") != _crc(header):
            raise ValueError("its header fails its checksum")
    if version != FORMAT:
        raise UserError(f"{folder} has format {version}; upgrade plaintrain for it.")
    with _reading(folder), closing(handler_class()) as handler:
        tree = handler.restore(folder / "state", args=args)
    found = _checksums(tree) if has_checksums else {}
    with _reading(folder):
        if wrong := [path for path in found if found[path] != header["checksums"][path]]:
            raise ValueError(f"{wrong[0]} fails its checksum")
    return tree, header["progress"]


def _without_none_fields(state: Any) -> Any:
    """Drop the fields that are None, so that a new optional field does not change the format."""
    values = {f.name: getattr(state, f.name) for f in fields(state)} if is_dataclass(state) else {}
    if any(value is None for value in values.values()):
        return {name: value for name, value in values.items() if value is not None}
    return state


def _saved_shapes(folder: Path) -> Any:
    """Return the tree of a checkpoint's shapes. This opens every array, but reads no values."""
    with closing(ocp.StandardCheckpointHandler()) as handler:
        return handler.metadata(folder / "state").tree


def _as_saved(folder: Path, like: _State) -> _State:
    """Return `like`, with None in each optional field that the checkpoint lacks."""
    if not is_dataclass(like):
        return like
    with _reading(folder):
        saved = _saved_shapes(folder)
    lacking = (f.name for f in fields(like) if f.default is None and f.name not in saved)
    return replace(like, **dict.fromkeys(lacking))  # type: ignore[type-var]


def restore(folder: Path, like: _State, mesh: Mesh) -> tuple[_State, dict[str, Any]]:
    """Return the saved state and counters. The state goes onto `mesh`, whichever mesh saved it.

    Each array has the shape of its counterpart in `like`. If that counterpart is on `mesh`, the
    array also takes its sharding. Otherwise the array is replicated.
    """

    def target(x: Any) -> jax.ShapeDtypeStruct:
        sharding = getattr(x, "sharding", None)
        if getattr(sharding, "mesh", None) != mesh:
            sharding = NamedSharding(mesh, PartitionSpec())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    folder = storage.resolved(folder)
    like = _with_retries(partial(_as_saved, folder, like))
    stored = _without_none_fields(like)
    args = ocp.args.StandardRestore(jax.tree.map(target, stored))
    state, progress = _with_retries(partial(_read, folder, ocp.StandardCheckpointHandler, args))
    if stored is not like:
        state = replace(like, **state)  # type: ignore[type-var]
    return state, progress


def header(folder: Path) -> dict[str, Any]:
    """Return a checkpoint's header, without verifying its checksum."""
    with _reading(folder):
        return dict(json.loads((folder / "header/metadata").read_bytes()))


def restore_field(folder: Path, name: str, like: Any) -> Any:
    """Return one field of a saved state, with the shardings of `like`."""
    folder = storage.resolved(folder)
    item = {name: like}
    restore_args = ocp.checkpoint_utils.construct_restore_args(item)
    args = ocp.args.PyTreeRestore(item, restore_args=restore_args, partial_restore=True)
    tree, _ = _with_retries(partial(_read, folder, ocp.PyTreeCheckpointHandler, args))
    return tree[name]


def saved_steps(folder: Path) -> list[int]:
    """Return the steps of the complete checkpoints. Unlike Orbax's manager, delete nothing."""
    saved = [path for path in folder.glob("*") if path.name.isdecimal()]
    if storage.in_bucket(folder):  # In a bucket, even an unfinished save has its final name.
        saved = [path for path in saved if (path / "commit_success.txt").exists()]
    return sorted(int(path.name) for path in saved)


# --- A run's checkpoints ---


class Checkpoints:
    """A run's checkpoints. All hosts call each method together.

    We keep the two latest steps, the best step, the `pinned` steps and the multiples of
    `kept_every`. Leaving the `with` block waits for any save to finish.
    """

    def __init__(
        self, folder: Path, kept_every: Sequence[int] = (), pinned: Sequence[int] = ()
    ) -> None:
        # By default, Orbax assembles a replicated array from slices of all its replicas. If those
        # differed, the result would match no replica's checksum.
        from_one_replica = ocp.type_handlers.ArrayHandler(
            use_replica_parallel=False, array_metadata_store=array_metadata_store.Store()
        )
        ocp.type_handlers.register_type_handler(jax.Array, from_one_replica, override=True)
        self._kept_every = kept_every
        self._pinned = pinned
        self._policy = policies.AnyPreservationPolicy([policies.LatestN(2)])
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self._policy, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(storage.resolved(folder), options=options)
        self._watcher = ThreadPoolExecutor(1)
        self._saving: tuple[int, Future] | None = None

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, *error: object) -> None:
        self.check(wait=True)
        self._watcher.shutdown()
        with suppress(Exception):  # The manager would raise a failed save's error again.
            self._manager.close()

    @property
    def latest(self) -> int | None:
        """The step of the latest checkpoint, if there is one."""
        return self._manager.latest_step()

    @contextmanager
    def _writing(self, step: int) -> Iterator[None]:
        try:
            yield
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:
            if hosts.is_gone(error):
                raise
            texts = " ".join(map(str, causes(error)))
            is_full = re.search("No space left|File too large|[Qq]uota exceeded", texts)
            fix = "make room" if is_full else "fix that"
            raise UserError(
                f"step {step:,} could not be saved in {self._manager.directory} "
                f"({_short_cause(error)}). The earlier checkpoints are unharmed: {fix}, and run "
                "the same command again."
            ) from error

    def check(self, *, wait: bool = False) -> None:
        """Raise if the background save has failed. With `wait`, first let the save finish."""
        if self._saving and (wait or self._saving[1].done()):
            step, outcome = self._saving
            self._saving = None
            with self._writing(step):
                outcome.result()

    def save(
        self, step: int, state: Any, progress: dict[str, Any], *, keep: int | None = None
    ) -> None:
        """Start saving a pytree of arrays, and the host's counters as JSON.

        The checkpoint of step `keep` is not deleted, however old it is.
        """
        self.check(wait=True)
        # We avoid Orbax's policy for the best step, which never deletes a save without metrics.
        kept = [
            saved
            for saved in self._manager.all_steps()
            if any(saved % interval == 0 for interval in self._kept_every)
        ]
        self._policy.policies = [
            policies.LatestN(2),
            policies.CustomSteps([keep, *kept, *self._pinned]),
        ]
        state = _without_none_fields(state)
        is_first = self.latest is None
        header = {"format": FORMAT, "progress": progress, "checksums": _checksums(state)}
        header = json.loads(json.dumps(header))  # Copy the header as a reader will see it.
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(state),
            header=ocp.args.JsonSave(header | {"crc": _crc(header)}),
        )
        with self._writing(step):
            self._manager.save(step, args=items, force=True)
        self._saving = step, self._watcher.submit(self._finish, step, is_first)

    def _finish(self, step: int, is_first: bool) -> None:
        self._manager.wait_until_finished()
        folder = self._manager.directory / str(step)
        try:
            if is_first and hosts.is_first():  # Orbax can finish a save that is unreadable.
                _saved_shapes(folder)
        except Exception as error:
            if _is_damage(error, folder):  # A storage failure says nothing about the checkpoint.
                raise

    def restore_latest(self, like: _State, mesh: Mesh) -> tuple[_State, dict[str, Any]]:
        """Restore the latest intact checkpoint, and move any later, damaged checkpoints aside."""
        faults: dict[int, str] = {}
        for step in sorted(self._manager.all_steps(), reverse=True):
            try:
                restored = restore(self._manager.directory / str(step), like, mesh)
            except _Damaged as error:
                faults[step] = str(error)
                continue
            for damaged, fault in faults.items():
                say(f"Warning: {fault}. {self._put_aside(damaged)}; falling back to step {step:,}.")
            return restored
        raise UserError(
            f"{'; '.join(faults.values())}. There is no earlier one to fall back to, and nothing "
            "was changed. Restore a copy, or give another --out to start again."
        )

    def _put_aside(self, step: int) -> str:
        """Move a checkpoint away so that `step` can be saved again. Return a note for the user."""
        folder = self._manager.directory
        aside = folder.parent / "damaged" / f"{step}-{len(list(folder.parent.glob('damaged/*')))}"
        with hosts.failing_together(slow=True):
            if hosts.is_first():
                storage.move(folder / str(step), aside)
        self._manager.reload()
        return f"It is now in {aside}"

    def has(self, step: int) -> bool:
        """Return whether `step` has a checkpoint."""
        self.check(wait=True)
        return step in self._manager.all_steps()

    def restore_field(self, step: int, name: str, like: Any) -> Any:
        """Return one field of the checkpoint of `step`, for an export."""
        try:
            return restore_field(self._manager.directory / str(step), name, like)
        except _Damaged as error:
            raise UserError(f"{error}. Move it away to export the latest.") from error
