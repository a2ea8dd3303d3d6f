"""peft's LoRA adapters: read, laid over a model's tensors as those are read, and written."""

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

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE = "base_weights.json"  # It has the digest of the base's weights. peft ignores it.
BASE_COPY = "init-checkpoint"  # A LoRA run that began from a checkpoint has it here, as a model.
ROWS = ".token_adapter.trainable_tokens_delta"  # In spite of the name, they replace a table's own.
_PREFIX = "base_model.model."
# With any of these, it is no plain sum of the base's weights and a product.
_VARIANTS = ["use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens"]
_VARIANTS += ["layer_replication", "target_parameters", "loftq_config", "arrow_config"]
_VARIANTS += ["kasa_config"]
_PLAIN_STARTS = True, False, None, "gaussian", "orthogonal", "eva"  # Others change the base.


class Adapter(NamedTuple):
    """By the names of the base's modules."""

    pairs: dict[str, tuple[np.ndarray, np.ndarray]]  # A and scaled B; a key has {} for the letter
    others: dict[str, np.ndarray]  # whole tensors, and ROWS
    settings: dict[str, Any]


def _module(key: str) -> str:
    return key.partition(".lora_")[0]


def _scale(settings: dict[str, Any], module: str, rank: int) -> float:
    own = (settings.get("alpha_pattern") or {}).items()
    alphas = (alpha for pattern, alpha in own if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = next(alphas, settings.get("lora_alpha", 8))
    return alpha / (rank**0.5 if settings.get("use_rslora") else rank)


def read(folder: Path) -> Adapter | None:
    """The one in `folder`, if it has one."""
    if not (settings := fields.read_object(folder / CONFIG)):
        return None
    try:
        require(settings, "peft_type", "LORA")
        require(settings, "init_lora_weights", *_PLAIN_STARTS)
        for key in _VARIANTS:
            require(settings, key, None, False, {}, [])
        with safetensors.safe_open(folder / WEIGHTS, "numpy") as file:
            stored = {name: file.get_tensor(name).astype("f4") for name in file.offset_keys()}
        others = {name.removeprefix(_PREFIX): x for name, x in stored.items()}
        pairs = {}
        for name in [name for name in others if re.search(r"\.lora_(embedding_)?A\b", name)]:
            key = re.sub(r"(\.lora_(embedding_)?)A\b", r"\1{}", name)
            A, B = others.pop(name), others.pop(key.format("B"))
            pairs[key] = A, B * np.float32(_scale(settings, _module(key), len(A)))
    except UserError as error:
        raise UserError(f"{folder / CONFIG} {error}; merge it with peft first.") from error
    except (OSError, safetensors.SafetensorError, LookupError, TypeError, re.error) as error:
        raise UserError(
            f"the adapter in {folder} does not load ({error!r}); save it again."
        ) from error
    return Adapter(pairs, others, settings)


class _Sum:
    """A tensor and a product of two thin matrices. Only what is sliced out of it is computed."""

    def __init__(self, tensor: Any, left: np.ndarray, right: np.ndarray) -> None:
        self._parts, self.shape = (tensor, left, right), tensor.shape
        if (len(left), right.shape[-1]) != self.shape or left.shape[1:] != right.shape[:1]:
            raise UserError("its adapter has other shapes, and so is of another model")

    def __getitem__(self, index: Any) -> np.ndarray:
        tensor, left, right = self._parts
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        return tensor[index].astype(np.float32) + left[rows] @ right[:, columns]


def applied(adapter: Adapter, tensors: dict[str, Any], tied: list[str]) -> dict[str, Any]:
    """`tensors`, which have their `families.bare` names, with the adapter. The `tied` are one."""
    tensors = dict(tensors)

    def own(name: str) -> str:
        if (name := families.bare(name)) not in tensors:
            raise UserError(f"its adapter is for {name}, which it does not have")
        return name

    for name, tensor in sorted(adapter.others.items(), key=lambda item: item[0].endswith(ROWS)):
        if not name.endswith(ROWS):
            tensors[own(re.sub(r"\.(token_adapter|base_layer)\b", "", name))] = tensor
            continue
        module, ids = name.removesuffix(ROWS), adapter.settings["trainable_token_indices"]
        if isinstance(ids, dict):
            fitting = [each for key, each in ids.items() if module.endswith(key)]
            ids = [*fitting, *ids.values()][0]
        table = tensors[name := own(f"{module}.weight")]
        chosen = np.arange(table.shape[0])[:, None] == np.array(ids)
        table = _Sum(table, chosen, tensor - np.concatenate([table[id : id + 1] for id in ids]))
        tensors |= dict.fromkeys(tied if name in tied else [name], table)
    for key, (A, B) in adapter.pairs.items():
        is_transposed = re.search(r"\.(c_attn|c_proj|c_fc)\.lora|\.lora_embedding", key)
        name = own(f"{_module(key)}.weight")
        tensors[name] = _Sum(tensors[name], *((A.T, B.T) if is_transposed else (B, A)))
    return tensors


def on_top(earlier: Adapter, adapter: Adapter) -> Adapter:
    """One that adds what both do, with their matrices side by side."""
    keys, pairs = dict.fromkeys([*earlier.pairs, *adapter.pairs]), {}
    rank = adapter.settings["r"] + max((len(A) for A, _ in earlier.pairs.values()), default=0)
    for key in keys:
        both = [each.pairs[key] for each in (earlier, adapter) if key in each.pairs]
        As, Bs = zip(*both, strict=True)
        spare = 0, rank - sum(map(len, As))
        pairs[key] = np.pad(np.vstack(As), [spare, (0, 0)]), np.pad(np.hstack(Bs), [(0, 0), spare])
    names = "modules_to_save", "trainable_token_indices", "bias"
    settings = adapter.settings | {k: earlier.settings[k] for k in names if earlier.settings.get(k)}
    settings |= {"r": rank, "lora_alpha": rank, "target_modules": sorted(map(_module, keys))}
    return Adapter(pairs, earlier.others | adapter.others, settings)


def write(folder: Path, adapter: Adapter) -> None:
    """As peft saves one."""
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
