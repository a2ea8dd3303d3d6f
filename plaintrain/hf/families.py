"""Translate each model family of transformers: the keys of its config.json and its weights' names.

A model that belongs to no family is saved with our own names, under the model type "plaintrain".
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from plaintrain.hf import florence
from plaintrain.inputs.tokenizer import Tokenizer
from plaintrain.settings import Architecture, ModelConfig, UserError, require

# The settings that a model's folder decides.
ARCHITECTURE = [field.name for field in fields(Architecture)]
# Any type's config.json may hold these settings under our own names. transformers ignores them.
VISION = ("vision_codes", "frame_codes")


@dataclass(frozen=True, kw_only=True)
class Family:
    """How one model_type of transformers maps to our settings and parameters.

    A "setting" is a field of our ModelConfig, and a "key" is an entry of config.json.
    """

    class_name: str
    block: dict[str, Any]  # the settings that have the same value in every model of the family
    fits: Callable[[ModelConfig], bool] = lambda _: True  # checks conditions on the other settings
    keys: dict[str, list[str]]  # for each setting that varies, the keys that must all hold it
    fixed: dict[str, Any]  # keys for which model.py supports only transformers' default value
    defaults: dict[str, Any]  # the defaults of the other keys that a file may leave out
    equal: tuple[str, ...] = ()  # further keys that must equal each other
    carries: tuple[str, ...] = ()  # settings that only some families' `read` and `write` handle
    read: Callable[[dict], dict] = lambda _: {}  # returns further settings, and may fill in keys
    write: Callable[[ModelConfig], dict[str, Any]]  # returns further keys
    modules: dict[str, str]  # transformers' name for each module; {0} is the layer, {1} the expert
    has_biases: bool = False  # whether it always has biases, so a model without them exports zeros
    transposed: bool = True  # whether a matrix is stored as (outputs, inputs)
    constants: Callable[[ModelConfig], dict[str, np.ndarray]] = lambda _: {}  # stored, not learned


# --- Reading keys ---


def setting(hf_config: dict[str, Any], key: str, name: str) -> Any:
    """Return `hf_config[key]`, and raise unless it has the type of our setting `name`."""
    default = getattr(ModelConfig(), name)
    value = hf_config.get(key)
    if default is None:
        return value
    is_list = isinstance(default, tuple)
    kind = type(default[0] if is_list else default)
    items = value if is_list else [value]
    allowed = (int, float) if kind is float else (kind,)
    if not isinstance(items, list | tuple) or any(type(item) not in allowed for item in items):
        wanted = {int: "whole number", float: "number", bool: "true or false", str: "name"}[kind]
        if is_list:
            wanted = f"list of {wanted}s"
        raise UserError(f"gives no {wanted} for {key}")
    return tuple(map(kind, items)) if is_list else kind(value)


def section(hf_config: dict[str, Any], key: str) -> dict[str, Any]:
    """Return the JSON object under `key`, or an empty dict if the key is missing."""
    found = hf_config.get(key) or {}
    if not isinstance(found, dict):
        raise UserError(f"gives no object for {key}")
    return found


# --- BART and Florence-2 ---


_BART_AND_GPT2_BLOCK = {"norm": "layer", "positions": "learned", "experts": 0}


def _write_bart(cfg: ModelConfig) -> dict[str, Any]:
    return {
        "dropout": cfg.dropout,
        "attention_dropout": 0.0,
        "activation_dropout": 0.0,
        "init_std": cfg.init_std,
        "normalize_before": False,  # CTranslate2 reads it.
    }


_BART = Family(
    class_name="BartForConditionalGeneration",
    block=_BART_AND_GPT2_BLOCK
    | {"norm_place": "post", "norm_eps": 1e-5, "activation": "gelu", "tie_embeddings": True},
    fits=lambda cfg: cfg.encoder_layers > 0 and not cfg.image_size,
    keys={
        "vocab_size": ["vocab_size"],
        "width": ["d_model"],
        "heads": ["encoder_attention_heads", "decoder_attention_heads"],
        "mlp_width": ["encoder_ffn_dim", "decoder_ffn_dim"],
        "encoder_layers": ["encoder_layers"],
        "decoder_layers": ["decoder_layers"],
        "max_positions": ["max_position_embeddings"],
    },
    fixed={"activation_function": "gelu", "scale_embedding": False, "tie_word_embeddings": True},
    defaults={"eos_token_id": 2, "decoder_start_token_id": 2},
    equal=("eos_token_id", "decoder_start_token_id"),
    write=_write_bart,
    modules={
        "embed": "model.shared",
        "positions": "model.{stack}.embed_positions",
        "embed_norm": "model.{stack}.layernorm_embedding",
        "layers": "model.{stack}.layers.{0}.",
        "self_attention.norm": "self_attn_layer_norm",
        **{f"self_attention.{name}": f"self_attn.{name}_proj" for name in (*"qkv", "out")},
        "cross_attention.norm": "encoder_attn_layer_norm",
        **{f"cross_attention.{name}": f"encoder_attn.{name}_proj" for name in (*"qkv", "out")},
        "mlp.norm": "final_layer_norm",
        "mlp.up": "fc1",
        "mlp.down": "fc2",
    },
    has_biases=True,
    constants=lambda cfg: {"final_logits_bias": np.zeros((1, cfg.vocab_size), np.float32)},
)
# Florence-2's config.json nests the configs of a BART and an image encoder. See `_read_florence`.
_FLORENCE = replace(
    _BART,
    class_name="Florence2ForConditionalGeneration",
    fits=lambda cfg: cfg.image_size > 0,
    modules={k: v.replace("model.", "model.language_model.") for k, v in _BART.modules.items()},
    constants=lambda cfg: {florence.FRAME_POSITIONS: florence.frame_positions(cfg)},
)

# --- GPT-2 ---

_GELUS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu"}


def _read_gpt2(hf_config: dict[str, Any]) -> dict[str, Any]:
    hf_config["n_inner"] = hf_config.get("n_inner") or 4 * setting(hf_config, "n_embd", "width")
    return {"activation": _GELUS[require(hf_config, "activation_function", *_GELUS)]}


def _write_gpt2(cfg: ModelConfig) -> dict[str, Any]:
    return {
        "activation_function": next(key for key in _GELUS if _GELUS[key] == cfg.activation),
        "initializer_range": cfg.init_std,
        "embd_pdrop": cfg.dropout,
        "resid_pdrop": cfg.dropout,
        "attn_pdrop": 0.0,
        "n_ctx": cfg.max_positions,  # llama.cpp reads it.
    }


_GPT2 = Family(
    class_name="GPT2LMHeadModel",
    block=_BART_AND_GPT2_BLOCK | {"encoder_layers": 0, "norm_place": "pre"},
    fits=lambda cfg: cfg.activation in _GELUS.values(),
    keys={
        "vocab_size": ["vocab_size"],
        "width": ["n_embd"],
        "heads": ["n_head"],
        "mlp_width": ["n_inner"],
        "decoder_layers": ["n_layer"],
        "max_positions": ["n_positions"],
        "norm_eps": ["layer_norm_epsilon"],
        "tie_embeddings": ["tie_word_embeddings"],
    },
    fixed={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    defaults={
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
    },
    read=_read_gpt2,
    write=_write_gpt2,
    modules={
        "embed": "transformer.wte",
        "positions": "transformer.wpe",
        "final_norm": "transformer.ln_f",
        "layers": "transformer.h.{0}.",
        "self_attention.norm": "ln_1",
        **{f"self_attention.{name}": "attn.c_attn" for name in "qkv"},  # concatenated
        "self_attention.out": "attn.c_proj",
        "mlp.norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    },
    has_biases=True,
    transposed=False,
)

# --- LLaMA, Mistral, Qwen and Mixtral ---

# For each type of RoPE scaling, our settings and their keys.
_ROPE_KEYS = {
    "default": {},
    "linear": {"rope_factor": "factor"},
    "llama3": {
        "rope_factor": "factor",
        "rope_original_positions": "original_max_position_embeddings",
        "rope_low_turns": "low_freq_factor",
        "rope_high_turns": "high_freq_factor",
    },
    "yarn": {
        "rope_factor": "factor",
        "rope_original_positions": "original_max_position_embeddings",
        "rope_low_turns": "beta_slow",
        "rope_high_turns": "beta_fast",
        "rope_gain": "attention_factor",
    },
}
_LLAMA_KEYS = {
    "vocab_size": ["vocab_size"],
    "width": ["hidden_size"],
    "heads": ["num_attention_heads"],
    "kv_heads": ["num_key_value_heads"],
    "mlp_width": ["intermediate_size"],
    "decoder_layers": ["num_hidden_layers"],
    "max_positions": ["max_position_embeddings"],
    "norm_eps": ["rms_norm_eps"],
    "tie_embeddings": ["tie_word_embeddings"],
}
_LLAMA_MODULES = {
    "embed": "model.embed_tokens",
    "final_norm": "model.norm",
    "layers": "model.layers.{0}.",
    "self_attention.norm": "input_layernorm",
    "self_attention.out": "self_attn.o_proj",
    **{f"self_attention.{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"self_attention.{name}.scale": f"self_attn.{name}_norm" for name in "qk"},
    "mlp.norm": "post_attention_layernorm",
}
_LLAMA_BLOCK = {"encoder_layers": 0, "norm": "rms", "norm_place": "pre", "positions": "rope"}


def _with_yarn_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """Fill in the YaRN keys that `given` leaves out, as transformers does."""
    positions = setting(given, "max_position_embeddings", "max_positions")
    original = "original_max_position_embeddings"
    rope: dict[str, Any] = {"beta_slow": 1, "beta_fast": 32, original: positions}
    rope |= {key: value for key, value in given.items() if value is not None}
    require(rope, "truncate", True, None)
    rope.setdefault("factor", positions / max(setting(rope, original, "window"), 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        slope = 0.1 * math.log(max(setting(rope, "factor", "rope_factor"), 1))
        numerator = 1 + slope * setting(rope, "mscale", "rope_gain")
        denominator = 1 + slope * setting(rope, "mscale_all_dim", "rope_gain")
        rope.setdefault("attention_factor", numerator / denominator)
    return {"attention_factor": 0} | rope


def _read_llama(hf_config: dict[str, Any]) -> dict[str, Any]:
    """Read the head dimension and the RoPE settings from the keys of transformers 4 or 5."""
    heads = setting(hf_config, "num_attention_heads", "heads")
    hf_config["num_key_value_heads"] = hf_config.get("num_key_value_heads") or heads
    head_dim = hf_config.get("head_dim") and setting(hf_config, "head_dim", "head_width")
    is_implied = not head_dim or head_dim * heads == setting(hf_config, "hidden_size", "width")
    given = section(hf_config, "rope_scaling") or section(hf_config, "rope_parameters")
    rope = hf_config | {"rope_type": given.get("type", "default")} | given
    require(rope, "partial_rotary_factor", 1, None)
    require(rope, "rope_interleaved", False, None)
    kind = require(rope, "rope_type", *_ROPE_KEYS)
    if kind == "yarn":
        rope = _with_yarn_defaults(rope)
    keys = {"rope_base": "rope_theta"} | _ROPE_KEYS[kind]
    scaling = {"rope_scaling": "none" if kind == "default" else kind}
    settings = {name: setting(rope, key, name) for name, key in keys.items()}
    return scaling | settings | {"head_width": 0 if is_implied else head_dim}


def _read_windowed(hf_config: dict[str, Any]) -> dict[str, Any]:
    """Read a LLaMA's settings and a sliding window.

    Qwen can use its window in only some layers. That is an error, since our layers are all alike.
    """
    window = hf_config["sliding_window"] and setting(hf_config, "sliding_window", "window")
    if hf_config["model_type"].startswith("qwen"):
        layers = setting(hf_config, "num_hidden_layers", "window")
        first_sliding = setting(hf_config, "max_window_layers", "window")
        uses_window = window and hf_config["use_sliding_window"]
        layer_types = hf_config.get("layer_types") or [
            "sliding_attention" if uses_window and layer >= first_sliding else "full_attention"
            for layer in range(layers)
        ]
        hf_config["layer_types"] = sorted(set(map(str, layer_types)))
        distinct = require(hf_config, "layer_types", ["full_attention"], ["sliding_attention"])
        if distinct == ["full_attention"]:
            window = 0
    else:
        require(hf_config, "layer_types", None)
    # A Mistral without a window would otherwise be exported as a LLaMA.
    exported_as = "mistral" if hf_config["model_type"] == "mistral" and not window else ""
    return _read_llama(hf_config) | {"window": window or 0, "exported_as": exported_as}


def _write_llama(cfg: ModelConfig) -> dict[str, Any]:
    """Return a LLaMA's further keys in the format of transformers 4, which 5 also reads."""
    hf_config: dict[str, Any] = {"initializer_range": cfg.init_std, "rope_theta": cfg.rope_base}
    hf_config["head_dim"] = cfg.head_size
    if cfg.rope_scaling != "none":
        scaling = {key: getattr(cfg, name) for name, key in _ROPE_KEYS[cfg.rope_scaling].items()}
        scaling = {k: v for k, v in scaling.items() if v or k != "attention_factor"}
        hf_config["rope_scaling"] = {"rope_type": cfg.rope_scaling} | scaling
    return hf_config


_LLAMA = Family(
    class_name="LlamaForCausalLM",
    block=_LLAMA_BLOCK | {"activation": "swiglu", "experts": 0},
    keys=_LLAMA_KEYS | {"biases": ["attention_bias", "mlp_bias"]},
    fixed={"hidden_act": "silu"},
    defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4}
    | dict.fromkeys(["tie_word_embeddings", "attention_bias", "mlp_bias"], False),
    read=_read_llama,
    write=_write_llama,
    carries=("head_width",),
    modules=_LLAMA_MODULES | {f"mlp.{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
)
_MISTRAL = replace(
    _LLAMA,
    class_name="MistralForCausalLM",
    block=_LLAMA.block | {"biases": False},
    keys=_LLAMA_KEYS,
    defaults=_LLAMA.defaults | {"num_key_value_heads": 8, "sliding_window": 4096},
    read=_read_windowed,
    write=lambda cfg: _write_llama(cfg) | {"sliding_window": cfg.window or None},
    carries=("head_width", "window"),
)
_QWEN2 = replace(
    _MISTRAL,
    class_name="Qwen2ForCausalLM",
    block=_MISTRAL.block | {"qkv_biases": True},
    defaults=_MISTRAL.defaults
    | {"num_key_value_heads": 32, "use_sliding_window": False, "max_window_layers": 28},
    write=lambda cfg: (
        _MISTRAL.write(cfg) | {"use_sliding_window": cfg.window > 0, "max_window_layers": 0}
    ),
)
_QWEN3 = replace(
    _QWEN2,
    class_name="Qwen3ForCausalLM",
    block=_MISTRAL.block | {"qk_norm": True},
    fixed=_LLAMA.fixed | {"attention_bias": False},
    defaults=_QWEN2.defaults | {"head_dim": 128},
)
_MIXTRAL = replace(
    _MISTRAL,
    class_name="MixtralForCausalLM",
    block=_LLAMA_BLOCK | {"activation": "swiglu", "biases": False},
    keys=_LLAMA_KEYS
    | {"experts": ["num_local_experts"], "experts_per_token": ["num_experts_per_tok"]},
    fixed={"hidden_act": "silu", "router_jitter_noise": 0.0},
    defaults={"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
    | {"tie_word_embeddings": False, "sliding_window": None},
    modules=_LLAMA_MODULES
    | {
        "mlp.router": "block_sparse_moe.gate",
        "mlp.gate": "block_sparse_moe.experts.{1}.w1",
        "mlp.down": "block_sparse_moe.experts.{1}.w2",
        "mlp.up": "block_sparse_moe.experts.{1}.w3",
    },
)

# --- A model's family ---

FAMILIES = {"bart": _BART, "gpt2": _GPT2, "llama": _LLAMA, "mistral": _MISTRAL, "qwen2": _QWEN2}
FAMILIES |= {"qwen3": _QWEN3, "mixtral": _MIXTRAL, "florence2": _FLORENCE}
# Wherever one of these settings has an effect, the family's `fits`, `read` and `write` handle it.
_CARRIED = {"activation", "biases", "kv_heads", "experts_per_token", "rope_base", "rope_scaling"}
_CARRIED |= {*_ROPE_KEYS["yarn"], *VISION, *florence.VISION_KEYS}
_CARRIED |= {"image_size", "image_mean", "image_std", "exported_as"}


def model_type(cfg: ModelConfig) -> str:
    """Return the model type of transformers that has exactly the settings of `cfg`.

    An architecture setting that a family does not know must be at its default. If no family
    matches, the type is "plaintrain".
    """
    for name, family in sorted(FAMILIES.items(), key=lambda item: item[0] != cfg.exported_as):
        unknown = set(ARCHITECTURE) - _CARRIED - {*family.keys, *family.carries}
        required = {key: getattr(ModelConfig, key) for key in unknown} | family.block
        fits = family.fits(cfg) and ("kv_heads" in family.keys or cfg.kv_heads in (0, cfg.heads))
        if fits and all(getattr(cfg, key) == required[key] for key in required):
            return name
    return "plaintrain"


def weight_name(kind: str, path: str, outer: tuple[int, ...]) -> str:
    """Return the name that the type `kind` gives our parameter `path`.

    `outer` is the index of the layer, and of the expert.
    """
    if kind == "plaintrain" or path.startswith("vision_"):
        return ".".join([path, *map(str, outer)])
    parts = path.split(".")
    ending = ".bias" if path.endswith("bias") else ".weight"
    if path.startswith("image_"):
        return florence.module_name(parts, outer) + ending
    modules = FAMILIES[kind].modules | {"head": "lm_head"}
    match parts:
        case [table] | [_, table]:
            module = modules[table]
        case [_, "layers", sublayer, part, leaf]:
            inner = modules.get(f"{sublayer}.{part}.{leaf}") or modules[f"{sublayer}.{part}"]
            module = modules["layers"] + inner
        case _:
            module = modules[parts[1]]
    return module.format(*outer, stack=parts[0]) + ending


FORMAT = 1  # the version of config.json for the "plaintrain" type

# --- config.json ---


def _read_processing(hf_config: dict[str, Any]) -> dict[str, Any]:
    """Read the image size and normalization from the config of an image processor."""
    hf_config = florence.FIXED_PROCESSING | hf_config
    for key, value in florence.FIXED_PROCESSING.items():
        require(hf_config, key, value)
    side = setting(section(hf_config, "size"), "height", "image_size")
    size = require(hf_config, "size", {"height": side, "width": side})
    if hf_config.get("do_center_crop", True):
        require(hf_config, "crop_size", size)
    normalization = {name: setting(hf_config, name, name) for name in ("image_mean", "image_std")}
    return normalization | {"image_size": side}


def _read_florence(hf_config: dict[str, Any]) -> dict[str, Any]:
    """Read the settings of Florence-2's BART, image encoder and image processor."""
    defaults = dict(florence.VISION_KEYS.values()) | {"patch_prenorm": [False, True, True, True]}
    vision = defaults | florence.FIXED | section(hf_config, "vision_config")
    if "dim_embed" in vision and "embed_dim" not in hf_config["vision_config"]:
        raise UserError(
            "is in the layout of Florence-2's remote code, and plaintrain reads transformers' own, "
            "as in florence-community/Florence-2-base"
        )
    text = {"model_type": "bart"} | section(hf_config, "text_config")
    require(text, "model_type", "bart")
    require(hf_config, "tie_word_embeddings", True, None)
    require(hf_config, "quantization_config", None)
    settings = _read_settings(text)
    settings |= {
        name: setting(vision, key, name) for name, (key, _) in florence.VISION_KEYS.items()
    }
    prenorm = [stage > 0 for stage in range(len(settings["image_widths"]))]
    for key, value in (florence.FIXED | {"patch_prenorm": prenorm}).items():
        require(vision, key, value)
    processing = section(hf_config, "image_processor")
    return settings | (_read_processing(processing) if processing else {})


def _read_settings(hf_config: dict[str, Any]) -> dict[str, Any]:
    """Return the architecture settings in a config.json. Raise if model.py cannot compute it."""
    if hf_config.get("model_type") == "florence2":
        return _read_florence(hf_config)
    if hf_config.get("model_type") == "plaintrain":
        require(hf_config, "format", FORMAT)
        return {name: setting(hf_config, name, name) for name in ARCHITECTURE if name in hf_config}
    family = FAMILIES[require(hf_config, "model_type", *FAMILIES)]
    hf_config = family.fixed | family.defaults | hf_config
    for key, value in (family.fixed | {"quantization_config": None}).items():
        require(hf_config, key, value)
    settings = family.block | family.read(hf_config)
    settings |= {name: setting(hf_config, keys[0], name) for name, keys in family.keys.items()}
    for keys in *family.keys.values(), family.equal:
        for key in keys[1:]:
            require(hf_config, key, hf_config[keys[0]])
    return settings


def read_config(hf_config: dict[str, Any], recipe: ModelConfig) -> ModelConfig:
    """Return the architecture in a config.json, with the training settings of `recipe`.

    For Florence-2, pass the image processor's config, if there is one, under "image_processor".
    """
    settings = _read_settings(hf_config)
    settings |= {name: setting(hf_config, name, name) for name in VISION if name in hf_config}
    if hf_config["model_type"] == "florence2":
        settings.setdefault("image_size", recipe.image_size or 768)
    try:
        training = {name: value for name, value in vars(recipe).items() if name not in ARCHITECTURE}
        return ModelConfig(**settings, **training)
    except UserError as error:
        raise UserError(f"is not a possible model: {str(error).rstrip('.')}") from error


# These keys describe the base's files, or are other spellings of what `write_configs` writes.
_STALE = {"torch_dtype", "transformers_version", "auto_map", "fingerprint", "edited", *VISION}
_STALE |= {"rope_parameters", "rope_scaling", "original_max_position_embeddings", "layer_types"}


def inheritable(hf_config: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of a base model's config.json that an export keeps or overrides."""
    return {key: value for key, value in hf_config.items() if key not in _STALE and key[:1] != "_"}


def generation_settings(cfg: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the generation settings that follow from how plaintrain trains a model."""
    ids = {
        "bos_token_id": tokenizer.bos,
        "eos_token_id": tokenizer.eos,
        "pad_token_id": tokenizer.pad,
    }
    if cfg.encoder_layers:
        ids |= {
            "decoder_start_token_id": tokenizer.eos,
            "forced_bos_token_id": tokenizer.bos,
            "forced_eos_token_id": tokenizer.eos,
        }
    return ids


def write_configs(cfg: ModelConfig, tokenizer: Tokenizer, kind: str) -> dict[str, dict[str, Any]]:
    """Return the JSON files of an export as the type `kind`, by name, with config.json last.

    The tokenizer's files are not included.
    """
    generation = generation_settings(cfg, tokenizer)
    omitted = "forced" if cfg.encoder_layers else "pad"  # a prefix of keys to leave out
    ids = {key: value for key, value in generation.items() if not key.startswith(omitted)}
    hf_config = {"model_type": kind, "dtype": "float32", **ids}

    if kind == "florence2":
        text = write_configs(replace(cfg, image_size=0), tokenizer, "bart")
        del text["config.json"]["architectures"]
        hf_config |= {
            "architectures": [FAMILIES[kind].class_name],
            "image_token_id": tokenizer.image,
            "text_config": text["config.json"],
            "vision_config": florence.vision_config(cfg),
        }
        return florence.processor_configs(cfg) | text | {"config.json": hf_config}
    if kind == "plaintrain":
        hf_config |= {"format": FORMAT} | {name: getattr(cfg, name) for name in ARCHITECTURE}
    else:
        cfg = replace(cfg, kv_heads=cfg.kv_heads or cfg.heads)
        family = FAMILIES[kind]
        hf_config |= {"architectures": [family.class_name]} | family.fixed | family.write(cfg)
        hf_config |= {key: getattr(cfg, name) for name, keys in family.keys.items() for key in keys}
        hf_config |= {name: getattr(cfg, name) for name in VISION if cfg.vision_codes}
    return {"generation_config.json": generation, "config.json": hf_config}


def bare(name: str) -> str:
    """Strip the prefixes that a model with a head adds to a weight's name, such as "model."."""
    return re.sub(r"^(model\.)?(transformer\.|language_model\.)?", "", name)
