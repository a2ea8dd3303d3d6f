"""Hugging Face folders in and out.

transformers keeps each layer apart and each matrix as (outputs, inputs). We stack the layers and
keep a matrix as (inputs, outputs). Only safetensors are read, so nothing in a folder is executed.
"""

import json
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

import hub
from config import ModelConfig, UserError
from model import Params, ParamSpec, param_table
from tokenizer import Tokenizer, save_tokenizer

# Each size of ours, and the keys of config.json that must all hold it.
SIZES = {
    "vocab_size": ["vocab_size"],
    "width": ["d_model"],
    "heads": ["encoder_attention_heads", "decoder_attention_heads"],
    "mlp_width": ["encoder_ffn_dim", "decoder_ffn_dim"],
    "encoder_layers": ["encoder_layers"],
    "decoder_layers": ["decoder_layers"],
    "max_positions": ["max_position_embeddings"],
}
# What model.py computes, where transformers has a choice. These are its defaults too.
_FIXED = {"activation_function": "gelu", "scale_embedding": False, "tie_word_embeddings": True}
_MODULES = {
    "embed_norm": "layernorm_embedding",
    "layers.self_attention.norm": "layers.{}.self_attn_layer_norm",
    "layers.cross_attention.norm": "layers.{}.encoder_attn_layer_norm",
    "layers.mlp.norm": "layers.{}.final_layer_norm",
    "layers.mlp.up": "layers.{}.fc1",
    "layers.mlp.down": "layers.{}.fc2",
    **{
        f"layers.{ours}.{name}": f"layers.{{}}.{theirs}.{name}_proj"
        for ours, theirs in (("self_attention", "self_attn"), ("cross_attention", "encoder_attn"))
        for name in ("q", "k", "v", "out")
    },
}
# A tied table is saved under any one of its names.
_TIED = ("shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head")


def _names(path: jax.tree_util.KeyPath, spec: ParamSpec) -> list[str]:
    """What transformers calls a parameter: one name for each of its layers."""
    match jax.tree_util.keystr(path, simple=True, separator=".").split("."):
        case ["embed"]:
            name = "shared.weight"
        case [stack, "positions"]:
            name = f"{stack}.embed_positions.weight"
        case [stack, *module, leaf]:
            name = f"{stack}.{_MODULES['.'.join(module)]}.{leaf.replace('scale', 'weight')}"
    return [name.format(layer) for layer in range(spec.shape[0] if spec.stacked else 1)]


# --- In ---


def find_model(name: str) -> Path:
    """The folder of a model that is given by its folder, its run's folder or its hub name."""
    files = ["config.json", "model*.safetensors*", "tokenizer.json", "vocab.json", "merges.txt"]
    folder = hub.model_folder(name, files)
    for candidate in (folder, folder / "model"):
        if (candidate / "config.json").is_file():
            return candidate
    raise UserError(f"{name} has no config.json; give a Hugging Face model or a finished run.")


def load_config(folder: Path, recipe: ModelConfig | None = None) -> ModelConfig:
    """The architecture in `folder`. Dropout and the other training settings are `recipe`'s."""
    path = folder / "config.json"
    try:
        theirs = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}); mend or replace it.") from error

    def require(key: str, wanted: object, default: object = None) -> None:
        if (value := theirs.get(key, default)) != wanted:
            raise UserError(
                f"{path} has {key} = {value!r}, and plaintrain can only compute {wanted!r}; "
                "choose another model."
            )

    require("model_type", "bart")
    require("decoder_start_token_id", theirs.get("eos_token_id", 2), default=2)
    for key, value in _FIXED.items():
        require(key, value, default=value)
    sizes = {}
    for ours, (key, *same) in SIZES.items():
        if not isinstance(theirs.get(key), int):
            raise UserError(f"{path} gives no whole number for {key}; mend or replace it.")
        sizes[ours] = theirs[key]
        for other in same:
            require(other, theirs[key])
    return replace(recipe or ModelConfig(), **sizes)


def from_transformers(tensors: Mapping[str, np.ndarray], cfg: ModelConfig) -> Params:
    """Our float32 parameters from a state dict of transformers."""
    tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    if np.any(tensors.get("final_logits_bias", 0)):
        raise UserError("its final_logits_bias is not zero, and plaintrain's head has no bias")
    tied = [tensors[f"{name}.weight"] for name in _TIED if f"{name}.weight" in tensors]
    if not all(np.array_equal(tied[0], table) for table in tied[1:]):
        raise UserError("its embeddings and its head differ, and plaintrain ties them")
    if tied:
        tensors["shared.weight"] = tied[0]

    def gather(path: jax.tree_util.KeyPath, spec: ParamSpec) -> np.ndarray:
        layers = []
        for name in _names(path, spec):
            if name not in tensors:
                raise UserError(f"it has no weight {name}")
            layers.append(tensors[name].T if spec.role == "matrix" else tensors[name])
            if layers[-1].shape != (spec.shape[1:] if spec.stacked else spec.shape):
                raise UserError(f"{name} has the shape {tensors[name].shape}, against config.json")
        return np.stack(layers, dtype=np.float32).reshape(spec.shape)

    return jax.tree.map_with_path(gather, param_table(cfg))


def load_params(folder: Path, cfg: ModelConfig) -> Params:
    """The weights in `folder`, from one safetensors file or from shards."""
    whole = folder / "model.safetensors"
    files = [whole] if whole.exists() else sorted(folder.glob("model-*.safetensors"))
    if not files:
        raise UserError(
            f"{folder} has no model.safetensors. Pickled weights are never opened: "
            "load the model in transformers and call save_pretrained."
        )
    try:
        tensors: dict[str, np.ndarray] = {}
        for file in files:
            tensors |= safetensors.numpy.load_file(file)
        return from_transformers(tensors, cfg)
    except (UserError, safetensors.SafetensorError) as error:
        raise UserError(f"the model in {folder} does not load: {error}. Choose another.") from error


# --- Out ---


def to_transformers(params: Params, cfg: ModelConfig) -> dict[str, np.ndarray]:
    """The state dict of BartForConditionalGeneration, with the tied table once."""
    tensors = {"final_logits_bias": np.zeros((1, cfg.vocab_size), np.float32)}
    specs = jax.tree.leaves_with_path(param_table(cfg))
    for (path, spec), param in zip(specs, jax.tree.leaves(jax.device_get(params)), strict=True):
        for name, layer in zip(_names(path, spec), param if spec.stacked else [param], strict=True):
            # safetensors would write a transposed view's memory as it lies.
            layer = np.ascontiguousarray(layer.T if spec.role == "matrix" else layer)
            tensors[f"model.{name}"] = layer
    return tensors


def _configs(cfg: ModelConfig, tokenizer: Tokenizer) -> dict[str, dict[str, Any]]:
    ids = {
        "bos_token_id": tokenizer.bos,
        "pad_token_id": tokenizer.pad,
        "eos_token_id": tokenizer.eos,
        "decoder_start_token_id": tokenizer.eos,
    }
    model = {
        "model_type": "bart",
        "architectures": ["BartForConditionalGeneration"],
        "dtype": "float32",
        "dropout": cfg.dropout,
        "attention_dropout": 0.0,
        "activation_dropout": 0.0,
        "init_std": cfg.init_std,
        **{key: getattr(cfg, ours) for ours, keys in SIZES.items() for key in keys},
    }
    forced = {"forced_bos_token_id": tokenizer.bos, "forced_eos_token_id": tokenizer.eos}
    return {"config.json": model | _FIXED | ids, "generation_config.json": ids | forced}


def export(folder: Path, params: Params, cfg: ModelConfig, tokenizer: Tokenizer) -> None:
    """Write a folder that transformers loads. Files there are replaced only by whole ones."""
    draft = folder.with_name(f".{folder.name}.unfinished")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    save_tokenizer(tokenizer, draft)
    for name, settings in _configs(cfg, tokenizer).items():
        (draft / name).write_text(json.dumps(settings, indent=2))
    weights = draft / "model.safetensors"
    try:
        safetensors.numpy.save_file(to_transformers(params, cfg), weights, {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"{weights} could not be written ({error})") from error
    shutil.copymode(draft / "config.json", weights)  # safetensors ignores the umask.

    # File by file, so that what the user has added, such as a model card, stays.
    folder.mkdir(exist_ok=True)
    for file in sorted(draft.iterdir(), key=lambda file: file.name == "config.json"):
        file.replace(folder / file.name)
    draft.rmdir()
