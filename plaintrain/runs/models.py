"""A model by its name: a Hugging Face folder, or the checkpoint of RUN@STEP or an unfinished run.

Both kinds answer the same questions, and neither is copied to be read.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, SingleDeviceSharding

import checkpoint
import convert
import model
from plaintrain import fingerprint, trees
from plaintrain.hf import families
from plaintrain.inputs import cache
from plaintrain.inputs.tokenizer import has_tokenizer
from plaintrain.nn import lora
from plaintrain.runs import folders
from plaintrain.runs.folders import Record
from plaintrain.settings import Config, ModelConfig, UserError
from plaintrain.system import storage
from plaintrain.trees import Params

BASE = "init-checkpoint"  # A LoRA run that began from one has it here, as a model.


class Exported(NamedTuple):
    """A Hugging Face folder, or an adapter's."""

    folder: Path
    adapted: bool = True  # whether an adapter beside the weights counts

    def config(self, recipe: ModelConfig | None = None, *, verify: bool = True) -> ModelConfig:
        return convert.load_config(self.folder, recipe, verify=verify)

    def generation(self) -> dict[str, Any]:
        return convert.load_generation(self.folder)

    def tokenizer(self) -> Path:
        """An adapter may bring its own."""
        return self.folder if has_tokenizer(self.folder) else convert.base_of(self.folder)

    def digest(self, cfg: Config) -> str:
        return convert.weights_digest(cfg, self.folder, adapted=self.adapted)

    def params(self, cfg: ModelConfig, shardings: Params | None = None) -> Params:
        return convert.load_params(self.folder, cfg, shardings, adapted=self.adapted)

    def head(self, cfg: ModelConfig) -> np.ndarray:
        return convert.load_head(self.folder, cfg)


class Saved(NamedTuple):
    """A checkpoint of the run in `folder`."""

    folder: Path
    step: int
    record: Record

    def config(self, recipe: ModelConfig | None = None, *, verify: bool = True) -> ModelConfig:
        if verify:
            progress = checkpoint.header(self.folder / "checkpoints" / str(self.step))["progress"]
            name = f"{self.folder}@{self.step}"
            fingerprint.verify(self.record.config.model, progress.get("fingerprint"), name)
        own = {name: getattr(self.record.config.model, name) for name in families.ARCHITECTURE}
        return replace(recipe or ModelConfig(), **own)

    def generation(self) -> dict[str, Any]:
        return self.record.generation or convert.load_generation(self.folder / "model")

    def tokenizer(self) -> Path:
        return self.folder / "tokenizer"

    def digest(self, cfg: Config) -> str:
        header = checkpoint.header(self.folder / "checkpoints" / str(self.step))
        return cache.digest(header.get("checksums") or self.record.id, self.step)

    def params(self, cfg: ModelConfig, shardings: Params | None = None) -> Params:
        """Under LoRA, they are merged into its base."""
        own, folder = self.record.config.model, self.folder / "checkpoints" / str(self.step)
        places, table = trees.by_path(shardings or {}), model.param_table(own)
        whole: Any = SingleDeviceSharding(jax.local_devices()[0])
        whole = NamedSharding(places["embed"].mesh, PartitionSpec()) if places else whole
        stored = trees.trainable(table, table) if own.lora_rank else table
        like = [
            jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=places.get(path, whole))
            for path, spec in trees.by_path(stored).items()
        ]
        if not (field := checkpoint.header(folder)["progress"].get("final_weights", "params")):
            raise UserError(
                f"train.final_weights is no field of {folder}; export that step instead."
            )
        shapes = jax.tree.unflatten(jax.tree.structure(stored), like)
        params = checkpoint.restore_field(folder, field, shapes)
        if own.lora_rank:
            base = self._base().params(lora.base(own), shardings)
            params = lora.merged(own, trees.merged(base, params))
        wanted = trees.by_path(model.param_table(cfg))
        cast = [x.astype(wanted[path].dtype) for path, x in trees.by_path(params).items()]
        params = jax.tree.unflatten(jax.tree.structure(params), cast)
        return params if places else jax.device_get(params)

    def _base(self) -> "Exported | Saved":
        if kept := kept_base(self.folder):
            return kept
        cfg = folders.latest_settings(self.folder)
        base = as_taken(cfg, find(cfg.init), self.record) if cfg.init else None
        if not base or base.digest(cfg) != self.record.fingerprints.get("init"):
            raise UserError(f"{self.folder} has only adapters, and {cfg.init} is not their base.")
        return base

    def head(self, cfg: ModelConfig) -> np.ndarray:
        return np.asarray(model.head(self.params(cfg)))


Named = Exported | Saved


def kept_base(run: Path) -> Exported | None:
    """The checkpoint that a LoRA run began from may be gone, so the run has a copy."""
    is_kept = (run / BASE / "config.json").exists()
    return Exported(convert.find_model(str(run / BASE))) if is_kept else None


def as_taken(cfg: Config, found: Named, record: Record | None) -> Named:
    """A run in format 1, and so its branches, took a model without the adapter beside it."""
    theirs = record and record.fingerprints.get("init")
    if not (record and isinstance(found, Exported)) or found.digest(cfg) == theirs:
        return found
    plain = found._replace(adapted=False)
    return plain if plain.digest(cfg) == theirs else found


def find(name: str, *, weights: bool = True) -> Named:
    """A run that has no model yet stands for its latest checkpoint."""
    run, step = folders.run_and_step(name)
    if not ((folder := storage.locate(run)) / "run.json").exists():
        return Exported(convert.find_model(name, weights=weights))
    saved = checkpoint.saved_steps(folder / "checkpoints")
    is_exported = (folder / "model/config.json").exists()
    record = folders.read_record(folder) if step is not None or saved else None
    if step is None and not (record and (not is_exported or record.result.get("step") == 0)):
        return Exported(convert.find_model(name, weights=weights))
    if not record or step not in (None, *saved):
        has = f"only those of the steps {', '.join(map(str, saved))}" if saved else "none"
        raise UserError(f"{name} needs a checkpoint, and {folder} has {has}; see --keep-every.")
    return Saved(folder, step or saved[-1], record)
