"""Find a model by its name, which is a Hugging Face folder or a run's checkpoint.

A name only says where to look. What identifies a model is the digest of its weights, which is the
same for a checkpoint and for its export.
"""

import re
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
from plaintrain.hf import adapters, families
from plaintrain.inputs import cache, fields
from plaintrain.inputs.tokenizer import has_tokenizer
from plaintrain.nn import lora
from plaintrain.runs import folders, launches, migrations
from plaintrain.runs.folders import Record
from plaintrain.settings import Config, ModelConfig, UserError
from plaintrain.system import storage
from plaintrain.trees import Params


class Exported(NamedTuple):
    """A Hugging Face folder, which holds a model, an adapter or both."""

    folder: Path
    adapted: bool = True  # whether an adapter beside the weights is applied

    def config(self, recipe: ModelConfig | None = None, *, verify: bool = True) -> ModelConfig:
        return convert.load_config(self.folder, recipe, verify=verify)

    def generation(self) -> dict[str, Any]:
        return convert.load_generation(self.folder)

    def base_config(self) -> dict[str, Any]:
        """Return what an export inherits of config.json, and the model's name on the hub."""
        theirs = fields.read_object(convert.base_of(self.folder) / "config.json")
        on_hub = re.search("/models--([^/]+)/snapshots/", str(self.folder))
        name = {"_hub_name": on_hub[1].replace("--", "/")} if on_hub else {}
        return families.inheritable(theirs) | name

    def tokenizer(self) -> Path:
        """Return the tokenizer's folder. An adapter may bring its own."""
        return self.folder if has_tokenizer(self.folder) else convert.base_of(self.folder)

    def digest(self, cfg: Config) -> str:
        return convert.weights_digest(cfg, self.folder, adapted=self.adapted)

    def params(self, cfg: ModelConfig, shardings: Params | None = None) -> Params:
        return convert.load_params(self.folder, cfg, shardings, adapted=self.adapted)

    def head(self, cfg: ModelConfig) -> np.ndarray:
        return convert.load_head(self.folder, cfg)


class Saved(NamedTuple):
    """A checkpoint of the run in `folder`. It has the same methods as `Exported`."""

    folder: Path
    step: int
    record: Record
    base: Any = None  # a LoRA run's base, if it has been found already

    @property
    def _checkpoint(self) -> Path:
        return self.folder / "checkpoints" / str(self.step)

    def config(self, recipe: ModelConfig | None = None, *, verify: bool = True) -> ModelConfig:
        own = self.record.config.model
        if verify:
            counters = checkpoint.header(self._checkpoint)["progress"]
            verify_code(self.folder, own, counters, f"{self.folder}@{self.step}")
        architecture = {name: getattr(own, name) for name in families.ARCHITECTURE}
        return replace(recipe or ModelConfig(), **architecture)

    def generation(self) -> dict[str, Any]:
        return self.record.generation or convert.load_generation(self.folder / "model")

    def base_config(self) -> dict[str, Any]:
        return families.inheritable(self.record.base_config)

    def tokenizer(self) -> Path:
        return self.folder / "tokenizer"

    def _field(self) -> str:
        """Return the field of the saved state that holds the model's weights."""
        field = checkpoint.header(self._checkpoint)["progress"].get("final_weights", "params")
        if not field:
            raise UserError(
                f"train.final_weights is no field of {self._checkpoint}; export that step instead."
            )
        return field

    def digest(self, cfg: Config) -> str:
        prefix = f"{self._field()}."
        checksums = checkpoint.header(self._checkpoint).get("checksums", {})
        own = {k.removeprefix(prefix): v for k, v in checksums.items() if k.startswith(prefix)}
        if not own:
            return cache.digest(self.record.id, self.step)
        if self.record.config.model.lora_rank:
            own["base"] = self.record.fingerprints.get("init")
        return convert.digest_of_checksums(own)

    def params(self, cfg: ModelConfig, shardings: Params | None = None) -> Params:
        """Return the weights. Those of a LoRA run are merged into its base."""
        own = self.record.config.model
        table = model.param_table(own)
        stored = trees.trainable(table, table) if own.lora_rank else table
        by_path = trees.by_path(shardings or {})
        replicated: Any = SingleDeviceSharding(jax.local_devices()[0])
        if shardings:
            replicated = NamedSharding(by_path["embed"].mesh, PartitionSpec())
        shapes = [
            jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=by_path.get(path, replicated))
            for path, spec in trees.by_path(stored).items()
        ]
        like = jax.tree.unflatten(jax.tree.structure(stored), shapes)
        params = checkpoint.restore_field(self._checkpoint, self._field(), like)
        if own.lora_rank:
            base = (self.base or self._find_base()).params(lora.base(own), shardings)
            params = lora.merged(own, trees.merged(base, params))
        wanted = trees.by_path(model.param_table(cfg))
        cast = [x.astype(wanted[path].dtype) for path, x in trees.by_path(params).items()]
        params = jax.tree.unflatten(jax.tree.structure(params), cast)
        return params if shardings else jax.device_get(params)

    def _find_base(self) -> "Exported | Saved":
        if kept := kept_base(self.folder):
            return kept
        cfg = launches.latest_settings(self.folder)
        digest = self.record.fingerprints.get("init", "")
        problem = "has other weights now"
        try:
            name = cfg.init or ""
            base = having(cfg, find(name), digest) or checkpoint_having(cfg, name, digest)
        except UserError:
            base = None
            problem = "does not open"
        if not base:
            raise UserError(
                f"{self.folder}@{self.step} has only adapters, and its base {cfg.init} {problem}. "
                f"To say where the base is, repeat the run's command with --out {self.folder} "
                "--init BASE."
            )
        return base

    def head(self, cfg: ModelConfig) -> np.ndarray:
        return np.asarray(model.head(self.params(cfg)))


Named = Exported | Saved


def verify_code(run: Path, net: ModelConfig, counters: dict[str, Any], name: str) -> None:
    """Raise unless this code computes the checkpoint `name`, which has these `counters`."""
    if "fingerprint" in counters:
        fingerprint.verify(net, counters["fingerprint"], name)
    elif (run / "model/config.json").exists():  # Then the run's export tells.
        convert.load_config(run / "model")


def kept_base(run: Path) -> Exported | None:
    """Return a LoRA run's copy of its base. It has one if it began from a checkpoint."""
    if not (run / adapters.BASE_COPY / "config.json").exists():
        return None
    return Exported(convert.find_model(str(run / adapters.BASE_COPY)))


def having(cfg: Config, found: Named, digest: str) -> Named | None:
    """Return `found` if it has the weights whose `digest` a run has recorded."""
    if found.digest(cfg) == digest:
        return found
    if isinstance(found, Saved):
        was_exported = found.record.earlier_exports.get(digest) == found.step
        return found if was_exported or migrations.state_digest(*found[:3]) == digest else None
    for adapted in True, False:
        if migrations.old_model_digest(cfg, found.folder, adapted) == digest:
            return found._replace(adapted=adapted)
    return None


def checkpoint_having(cfg: Config, name: str, digest: str) -> Named | None:
    """Return a checkpoint with this `digest`, of the run that `name` is or is the export of."""
    folder = storage.locate(folders.run_and_step(name)[0])
    folder = folder.parent if folder.name == "model" else folder
    record = folders.read_record(folder) if (folder / "run.json").exists() else None
    if not record:
        return None
    steps = checkpoint.saved_steps(folder / "checkpoints")
    return next(filter(None, (having(cfg, Saved(folder, n, record), digest) for n in steps)), None)


def find(name: str, *, weights: bool = True) -> Named:
    """Find a model. A run that has no export yet stands for its latest checkpoint."""
    run, step = folders.run_and_step(name)
    folder = storage.locate(run)
    record = folders.read_record(folder) if (folder / "run.json").exists() else None
    if record and step is None and (folder / "config.json").exists():
        raise UserError(
            f"{name} is both a run and another model. Give {name}/model for the run's weights, "
            "or copy the other model's files into a folder of their own."
        )
    saved = checkpoint.saved_steps(folder / "checkpoints") if record else []
    if record and step is None and saved:
        is_exported = (folder / "model/config.json").exists() and record.result.get("step") != 0
        step = None if is_exported else saved[-1]
    if not record or step is None:
        folder = convert.find_model(name, weights=weights)
        migrations.check_adapter(folder)
        return Exported(folder)
    if step not in saved:
        has = f"only those of the steps {', '.join(map(str, saved))}" if saved else "none"
        raise UserError(f"{name} needs a checkpoint, and {folder} has {has}; see --keep-every.")
    return Saved(folder, step, record)
