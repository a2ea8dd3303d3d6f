"""Training state on disk, through Orbax. docs/formats.md gives the layout.

A save goes on in the background and counts only once it is whole, so a kill at any moment leaves
the checkpoint before it usable.
"""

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


class Checkpoints:
    """The two latest checkpoints of a run. Leaving its `with` waits for a save in progress."""

    def __init__(self, folder: Path) -> None:
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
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

    def save(self, step: int, state: Any, progress: dict[str, Any]) -> None:
        """Start to save a pytree of arrays, and beside it the host's counters as JSON."""
        header = ocp.args.JsonSave({"format": FORMAT, "progress": dict(progress)})
        items = ocp.args.Composite(state=ocp.args.StandardSave(_stored(state)), header=header)
        self._manager.save(step, args=items, force=True)

    def restore(self, step: int, like: _State, mesh: Mesh) -> tuple[_State, dict[str, Any]]:
        """What `save` was given, on `mesh` whichever mesh saved it.

        It has the shapes of `like`, and its shardings where those are on `mesh`; else it is whole.
        """
        folder = self._manager.directory / str(step)

        def read(name: str, args: Any) -> Any:
            try:
                return self._manager.restore(step, args=ocp.args.Composite(**{name: args}))[name]
            except Exception as error:  # Orbax passes on whatever its storage layers raise.
                raise UserError(
                    f"the checkpoint {folder} does not open ({str(error).splitlines()[0][:300]}). "
                    "Move it away to go on from the one before it."
                ) from error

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
