"""Read and write peft's LoRA adapters, and merge them into a model's tensors during loading."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from plaintrain.hf import families
from plaintrain.inputs import fields
from plaintrain.settings import UserError, require
from plaintrain.system import storage

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
BASE = "base_weights.json"  # This file holds the digest of the base's weights. peft ignores it.
BASE_COPY = "init-checkpoint"  # A LoRA run that began from a checkpoint exports it to this folder.
# Trained rows of an embedding or output head. Despite "delta", they replace the base's rows.
ROWS = ".token_adapter.trainable_tokens_delta"
_PREFIX = "base_model.model."
# With any of these options, an adapted weight is not simply the base's weight plus B @ A.
_VARIANTS = ["use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens"]
_VARIANTS += ["layer_replication", "target_parameters", "loftq_config", "arrow_config"]
_VARIANTS += ["kasa_config"]
# The other initializations change the base's weights.
_SUPPORTED_INITS = True, False, None, "gaussian", "orthogonal", "eva"


class Adapter(NamedTuple):
    """A LoRA adapter. Its tensors are keyed by the names of the base model's modules."""

    pairs: dict[str, tuple[np.ndarray, np.ndarray]]  # A and scaled B; a key has {} for the letter
    others: dict[str, np.ndarray]  # tensors that replace the base's, whole or only some ROWS
    settings: dict[str, Any]  # the content of adapter_config.json


def _module(key: str) -> str:
    return key.partition(".lora_")[0]


def _scale(settings: dict[str, Any], module: str, rank: int) -> float:
    """Return the factor by which peft multiplies B @ A in this `module`."""
    patterns = (settings.get("alpha_pattern") or {}).items()
    alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = next(alphas, settings.get("lora_alpha", 8))
    return alpha / (rank**0.5 if settings.get("use_rslora") else rank)


def read(folder: Path) -> Adapter | None:
    """Return the adapter in `folder`, or None if there is none."""
    settings = fields.read_object(folder / CONFIG)
    if not settings:
        return None
    try:
        require(settings, "peft_type", "LORA")
        require(settings, "init_lora_weights", *_SUPPORTED_INITS)
        for key in _VARIANTS:
            require(settings, key, None, False, {}, [])
        with safetensors.safe_open(folder / WEIGHTS, "numpy") as file:
            stored = {name: file.get_tensor(name).astype("f4") for name in file.offset_keys()}
        others = {name.removeprefix(_PREFIX): x for name, x in stored.items()}
        pairs = {}
        for name in [name for name in others if re.search(r"\.lora_(embedding_)?A\b", name)]:
            key = re.sub(r"(\.lora_(embedding_)?)A\b", r"\1{}", name)
            A = others.pop(name)
            B = others.pop(key.format("B"))
            pairs[key] = A, B * np.float32(_scale(settings, _module(key), len(A)))
    except UserError as error:
        raise UserError(f"{folder / CONFIG} {error}; merge it with peft first.") from error
    except (OSError, safetensors.SafetensorError, LookupError, TypeError, re.error) as error:
        raise UserError(
            f"the adapter in {folder} does not load ({error!r}); save it again."
        ) from error
    return Adapter(pairs, others, settings)


class _LowRankSum:
    """A lazy `tensor + left @ right`. Indexing computes only the requested slice."""

    def __init__(self, tensor: Any, left: np.ndarray, right: np.ndarray) -> None:
        self._parts = tensor, left, right
        self.shape = tensor.shape
        if (len(left), right.shape[-1]) != self.shape or left.shape[1:] != right.shape[:1]:
            raise UserError("its adapter has other shapes, so it belongs to another model")

    def __getitem__(self, index: Any) -> np.ndarray:
        tensor, left, right = self._parts
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        return tensor[index].astype(np.float32) + left[rows] @ right[:, columns]


def applied(adapter: Adapter, tensors: dict[str, Any], tied: list[str]) -> dict[str, Any]:
    """Return `tensors`, which are keyed by their `families.bare` names, with `adapter` merged in.

    The names in `tied` all refer to the same embedding.
    """
    tensors = dict(tensors)

    def name_in_base(name: str) -> str:
        name = families.bare(name)
        if name not in tensors:
            raise UserError(f"its adapter is for {name}, which it does not have")
        return name

    # Replace whole tensors first, and then single rows.
    for name, tensor in sorted(adapter.others.items(), key=lambda item: item[0].endswith(ROWS)):
        if not name.endswith(ROWS):
            tensors[name_in_base(re.sub(r"\.(token_adapter|base_layer)\b", "", name))] = tensor
            continue
        module = name.removesuffix(ROWS)
        ids = adapter.settings["trainable_token_indices"]
        if isinstance(ids, dict):  # Take the ids of this module, or else the first that are listed.
            matching = [module_ids for key, module_ids in ids.items() if module.endswith(key)]
            ids = [*matching, *ids.values()][0]
        name = name_in_base(f"{module}.weight")
        table = tensors[name]
        one_hot = np.arange(table.shape[0])[:, None] == np.array(ids)
        old_rows = np.concatenate([table[id : id + 1] for id in ids])
        table = _LowRankSum(table, one_hot, tensor - old_rows)
        tensors |= dict.fromkeys(tied if name in tied else [name], table)
    for key, (A, B) in adapter.pairs.items():
        # GPT-2's matrices and all embeddings are stored as (inputs, outputs).
        is_transposed = re.search(r"\.(c_attn|c_proj|c_fc)\.lora|\.lora_embedding", key)
        name = name_in_base(f"{_module(key)}.weight")
        factors = (A.T, B.T) if is_transposed else (B, A)
        tensors[name] = _LowRankSum(tensors[name], *factors)
    return tensors


def combine(earlier: Adapter, adapter: Adapter) -> Adapter:
    """Return one adapter that has the effect of both, by concatenating their matrices."""
    keys = dict.fromkeys([*earlier.pairs, *adapter.pairs])
    pairs = {}
    rank = adapter.settings["r"] + max((len(A) for A, _ in earlier.pairs.values()), default=0)
    for key in keys:
        both = [each.pairs[key] for each in (earlier, adapter) if key in each.pairs]
        As, Bs = zip(*both, strict=True)
        padding = 0, rank - sum(map(len, As))  # Zeros bring every module to the same rank.
        A = np.pad(np.vstack(As), [padding, (0, 0)])
        B = np.pad(np.hstack(Bs), [(0, 0), padding])
        pairs[key] = A, B
    names = "modules_to_save", "trainable_token_indices", "bias"
    settings = adapter.settings | {k: earlier.settings[k] for k in names if earlier.settings.get(k)}
    settings |= {"r": rank, "lora_alpha": rank, "target_modules": sorted(map(_module, keys))}
    return Adapter(pairs, earlier.others | adapter.others, settings)


def write(folder: Path, adapter: Adapter) -> None:
    """Write `adapter` to `folder` in peft's format."""
    tensors = dict(adapter.others)
    for key, (A, B) in adapter.pairs.items():
        tensors[key.format("A")] = A
        tensors[key.format("B")] = B / np.float32(_scale(adapter.settings, _module(key), len(A)))
    named = {_PREFIX + name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    storage.write(folder / WEIGHTS, safetensors.numpy.save(named, {"format": "pt"}))
    storage.write(folder / CONFIG, json.dumps(adapter.settings, indent=2))


def write_base(folder: Path, digest: str) -> None:
    """Record which weights the adapter in `folder` is for."""
    storage.write(folder / BASE, json.dumps({"digest": digest}))


def read_base(folder: Path) -> str | None:
    """Return the digest of the weights that the adapter in `folder` is for, if it has one."""
    return fields.read_object(folder / BASE).get("digest")
