"""A model's LoRA adapters, as a folder that peft loads."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy

import convert
from config import ModelConfig
from model import Params
from plaintrain.hf import families
from plaintrain.system import hosts, storage


def export(
    folder: Path, params: Params, cfg: ModelConfig, base: str | None, revision: str | None = None
) -> None:
    """Those in `params`, for the model named `base`. All hosts call this, and the first writes."""
    params, tensors, modules = convert._by_path(params), {}, []
    for name, parts in convert._parts(cfg).items():
        if found := list(filter(None, each := [convert._adapter(params, cfg, p) for p in parts])):
            # Matrices that lie side by side share their A. One without an adapter gets a B of 0.
            none = np.zeros_like(found[0][1])
            A, B = found[0][0], np.concatenate([pair[1] if pair else none for pair in each], -1)
            modules.append(module := name.removesuffix(".weight"))
            for letter, matrix in ("A", A), ("B", B):
                tensors[f"base_model.model.{module}.lora_{letter}.weight"] = matrix.T.copy()
    kind = families.model_type(cfg)
    # Where an image encoder may have matrices of the same names, only whole names are safe.
    names = modules if cfg.image_size else [module.rpartition(".")[2] for module in modules]
    if kind in ("gpt2", "plaintrain"):  # There, the last word is not enough.
        names = [".".join(module.split(".")[-2:]) for module in modules]
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if cfg.encoder_layers else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": cfg.lora_rank,
        "lora_alpha": cfg.lora_alpha or cfg.lora_rank,
        "target_modules": sorted(set(names)),
        "fan_in_fan_out": kind == "gpt2",
    }
    with hosts.failing_together():
        if hosts.is_first():
            weights = safetensors.numpy.save(tensors, {"format": "pt"})
            storage.write(folder / "adapter_model.safetensors", weights)
            storage.write(folder / "adapter_config.json", json.dumps(settings, indent=2))
