"""Training state on disk, through Orbax. docs/formats.md gives the layout.

A save goes on in the background and counts only once it is whole, so a kill at any moment leaves
the checkpoint before it usable.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import jax
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import storage
from config import UserError

FORMAT = 1

_State = TypeVar("_State")


def _stored(state: Any) -> Any:
    """`state` without its fields that are None, so that a new optional one is no new format."""
    if is_dataclass(state) and any(value is None for value in vars(state).values()):
        return {name: value for name, value in vars(state).items() if value is not None}
    return state


@contextmanager
def _naming(folder: Path, instead: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax passes on whatever its storage layers raise.
        raise UserError(
            f"the checkpoint {folder} does not open ({str(error).splitlines()[0][:300]}). "
            f"Move it away to {instead}."
        ) from error


class _LatestAndOne(ocp.checkpoint_managers.PreservationPolicy):
    """Orbax's own policy for the best would keep for ever every save that has no metrics."""

    step: int | None = None

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        kept = {*sorted(saved.step for saved in checkpoints)[-2:], self.step}
        return [saved.step in kept for saved in checkpoints]


class Checkpoints:
    """A run's two latest checkpoints and its best. Leaving its `with` waits for a save to end."""

    def __init__(self, folder: Path) -> None:
        self._policy = _LatestAndOne()
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self._policy, cleanup_tmp_directories=True
        )
        folder = folder if storage.in_bucket(folder) else folder.resolve()
        self._manager = ocp.CheckpointManager(folder, options=options)

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, *error: object) -> None:
        self._manager.close()

    @property
    def latest(self) -> int | None:
        """The step of the latest checkpoint, if there is one."""
        return self._manager.latest_step()

    def save(
        self, step: int, state: Any, progress: dict[str, Any], *, keep: int | None = None
    ) -> None:
        """Start to save a pytree of arrays, and beside it the host's counters as JSON.

        The checkpoint of the step `keep` stays, however old it is.
        """
        self._policy.step = keep
        header = ocp.args.JsonSave({"format": FORMAT, "progress": dict(progress)})
        items = ocp.args.Composite(state=ocp.args.StandardSave(_stored(state)), header=header)
        self._manager.save(step, args=items, force=True)

    def restore(self, step: int, like: _State, mesh: Mesh) -> tuple[_State, dict[str, Any]]:
        """What `save` was given, on `mesh` whichever mesh saved it.

        It has the shapes of `like`, and its shardings where those are on `mesh`; else it is whole.
        """
        folder = self._manager.directory / str(step)

        def read(name: str, args: Any) -> Any:
            with _naming(folder, "go on from the one before it"):
                return self._manager.restore(step, args=ocp.args.Composite(**{name: args}))[name]

        header = read("header", ocp.args.JsonRestore())
        if header["format"] != FORMAT:
            raise UserError(f"{folder} has format {header['format']}; upgrade plaintrain for it.")

        def placed(x: Any) -> jax.ShapeDtypeStruct:
            sharding = getattr(x, "sharding", None)
            if getattr(sharding, "mesh", None) != mesh:
                sharding = NamedSharding(mesh, PartitionSpec())
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        state = read("state", ocp.args.StandardRestore(jax.tree.map(placed, _stored(like))))
        if _stored(like) is not like:
            state = replace(like, **state)  # type: ignore[type-var]
        return state, header["progress"]

    def restore_params(self, step: int, like: Any) -> Any:
        """The weights alone, placed as `like` is. None if that checkpoint is gone."""
        self._manager.wait_until_finished()
        if step not in self._manager.all_steps():
            return None
        folder, item = self._manager.directory / str(step), {"params": like}
        places = ocp.checkpoint_utils.construct_restore_args(item)
        args = ocp.args.PyTreeRestore(item, restore_args=places, partial_restore=True)
        with _naming(folder, "export the latest"), ocp.PyTreeCheckpointer() as reader:
            return reader.restore(folder / "state", args=args)["params"]
