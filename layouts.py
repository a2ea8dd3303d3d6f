"""How transformers describes each family: the keys of config.json and the names of the weights.

A model that is none of its five is described in our own terms, under the type "plaintrain".
"""

from dataclasses import fields, replace
from typing import Any

import florence
from config import ModelConfig, UserError
from tokenizer import Tokenizer

FORMAT = 1  # of the "plaintrain" type

_RECIPE = ["load_balance_weight", "dropout", "init_std", "remat", "unroll", "loss_chunk"]
_RECIPE += ["freeze_image_encoder", "drop_path", "attention_block", "mlp_chunk", "unroll_if_fused"]
# The settings that a model's folder decides.
ARCHITECTURE = [field.name for field in fields(ModelConfig) if field.name not in _RECIPE]
# These go under our own names beside any type's keys. transformers passes over them.
VISION = ("vision_codes", "frame_codes")

# --- config.json ---

_LLAMA_BLOCK = {"encoder_layers": 0, "norm": "rms", "norm_place": "pre", "positions": "rope"}
_LEARNED = {"norm": "layer", "positions": "learned", "experts": 0}
# The settings of ours that a type leaves no choice in.
_BLOCKS: dict[str, dict[str, Any]] = {
    "bart": _LEARNED
    | {"norm_place": "post", "norm_eps": 1e-5, "activation": "gelu", "tie_embeddings": True},
    "gpt2": _LEARNED | {"encoder_layers": 0, "norm_place": "pre"},
    "llama": _LLAMA_BLOCK | {"activation": "swiglu", "experts": 0},
    "mixtral": _LLAMA_BLOCK | {"activation": "swiglu", "biases": False},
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
# Each other setting of ours, and the keys of theirs that must all hold it.
KEYS = {
    "bart": {
        "vocab_size": ["vocab_size"],
        "width": ["d_model"],
        "heads": ["encoder_attention_heads", "decoder_attention_heads"],
        "mlp_width": ["encoder_ffn_dim", "decoder_ffn_dim"],
        "encoder_layers": ["encoder_layers"],
        "decoder_layers": ["decoder_layers"],
        "max_positions": ["max_position_embeddings"],
    },
    "gpt2": {
        "vocab_size": ["vocab_size"],
        "width": ["n_embd"],
        "heads": ["n_head"],
        "mlp_width": ["n_inner"],
        "decoder_layers": ["n_layer"],
        "max_positions": ["n_positions"],
        "norm_eps": ["layer_norm_epsilon"],
        "tie_embeddings": ["tie_word_embeddings"],
    },
    "llama": _LLAMA_KEYS | {"biases": ["attention_bias", "mlp_bias"]},
    "mixtral": _LLAMA_KEYS
    | {"experts": ["num_local_experts"], "experts_per_token": ["num_experts_per_tok"]},
}
_ROPE_KEYS = {
    "default": {},
    "linear": {"rope_factor": "factor"},
    "llama3": {
        "rope_factor": "factor",
        "rope_original_positions": "original_max_position_embeddings",
        "rope_low_turns": "low_freq_factor",
        "rope_high_turns": "high_freq_factor",
    },
}
_GELUS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu"}

# What model.py computes, where transformers has a choice. These are its defaults too.
_FIXED: dict[str, dict[str, Any]] = {
    "bart": {"activation_function": "gelu", "scale_embedding": False, "tie_word_embeddings": True},
    "gpt2": {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    "llama": {"hidden_act": "silu"},
    "mixtral": {"hidden_act": "silu", "sliding_window": None, "router_jitter_noise": 0.0},
}
# What transformers takes for the other keys that a file may leave out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "bart": {"eos_token_id": 2, "decoder_start_token_id": 2},
    "gpt2": {
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
    },
    "llama": {
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "tie_word_embeddings": False,
        "attention_bias": False,
        "mlp_bias": False,
    },
    "mixtral": {
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
    },
}
_CLASSES = {
    "bart": "BartForConditionalGeneration",
    "florence2": "Florence2ForConditionalGeneration",
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mixtral": "MixtralForCausalLM",
}


def model_type(cfg: ModelConfig) -> str:
    """The type of transformers that computes exactly `cfg`, or "plaintrain" if none does."""
    ungrouped = cfg.kv_heads in (0, cfg.heads)
    possible = {
        "bart": ungrouped and cfg.encoder_layers > 0,
        "gpt2": ungrouped and cfg.activation in _GELUS.values(),
    }
    for name, block in _BLOCKS.items():
        if possible.get(name, True) and all(getattr(cfg, key) == block[key] for key in block):
            return "florence2" if cfg.image_size else name
    return "plaintrain"


def _require(theirs: dict[str, Any], key: str, *allowed: object) -> Any:
    if (value := theirs.get(key)) not in allowed:
        choices = " or ".join(map(repr, allowed))
        raise UserError(f"has {key} = {value!r}, and plaintrain can only compute {choices}")
    return value


def _value(theirs: dict[str, Any], key: str, ours: str) -> Any:
    """`theirs[key]`, if it can be the setting `ours`."""
    like, value = getattr(ModelConfig(), ours), theirs.get(key)
    several = isinstance(like, tuple)
    kind, items = (type(like[0]), value) if several else (type(like), [value])
    fitting = (int, float) if kind is float else (kind,)
    if not isinstance(items, list | tuple) or any(type(item) not in fitting for item in items):
        wanted = {int: "whole number", float: "number", bool: "true or false", str: "name"}[kind]
        raise UserError(f"gives no {f'list of {wanted}s' if several else wanted} for {key}")
    return tuple(map(kind, items)) if several else kind(value)


def _section(theirs: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(section := theirs.get(key) or {}, dict):
        raise UserError(f"gives no object for {key}")
    return section


def _read_rope(theirs: dict[str, Any]) -> dict[str, Any]:
    """From the keys of transformers 4 or 5."""
    given = _section(theirs, "rope_scaling") or _section(theirs, "rope_parameters")
    rope = theirs | {"rope_type": given.get("type", "default")} | given
    _require(rope, "partial_rotary_factor", 1, None)
    _require(rope, "rope_interleaved", False, None)
    kind = _require(rope, "rope_type", *_ROPE_KEYS)
    keys = {"rope_base": "rope_theta"} | _ROPE_KEYS[kind]
    scaling = {"rope_scaling": "none" if kind == "default" else kind}
    return scaling | {ours: _value(rope, key, ours) for ours, key in keys.items()}


def _read_processing(theirs: dict[str, Any]) -> dict[str, Any]:
    """From the settings of an image processor."""
    theirs = florence.FIXED_PROCESSING | theirs
    for key, value in florence.FIXED_PROCESSING.items():
        _require(theirs, key, value)
    side = _value(_section(theirs, "size"), "height", "image_size")
    size = _require(theirs, "size", {"height": side, "width": side})
    if theirs.get("do_center_crop", True):
        _require(theirs, "crop_size", size)
    colours = {name: _value(theirs, name, name) for name in ("image_mean", "image_std")}
    return colours | {"image_size": side}


def _read_florence(theirs: dict[str, Any]) -> dict[str, Any]:
    defaults = dict(florence.VISION_KEYS.values()) | {"patch_prenorm": [False, True, True, True]}
    vision = defaults | florence.FIXED | _section(theirs, "vision_config")
    if "dim_embed" in vision and "embed_dim" not in theirs["vision_config"]:
        raise UserError(
            "is in the layout of Florence-2's remote code, and plaintrain reads transformers' own, "
            "as in florence-community/Florence-2-base"
        )
    text = {"model_type": "bart"} | _section(theirs, "text_config")
    _require(text, "model_type", "bart")
    _require(theirs, "tie_word_embeddings", True, None)
    _require(theirs, "quantization_config", None)
    settings = _read_settings(text)
    settings |= {ours: _value(vision, key, ours) for ours, (key, _) in florence.VISION_KEYS.items()}
    prenorm = [stage > 0 for stage in range(len(settings["image_widths"]))]
    for key, value in (florence.FIXED | {"patch_prenorm": prenorm}).items():
        _require(vision, key, value)
    processing = _section(theirs, "image_processor")
    return settings | (_read_processing(processing) if processing else {})


def _read_settings(theirs: dict[str, Any]) -> dict[str, Any]:
    if theirs.get("model_type") == "florence2":
        return _read_florence(theirs)
    if theirs.get("model_type") == "plaintrain":
        _require(theirs, "format", FORMAT)
        return {name: _value(theirs, name, name) for name in ARCHITECTURE if name in theirs}
    kind = _require(theirs, "model_type", *_BLOCKS, "florence2")
    theirs = _FIXED[kind] | _DEFAULTS[kind] | theirs
    for key, value in (_FIXED[kind] | {"quantization_config": None}).items():
        _require(theirs, key, value)

    settings = dict(_BLOCKS[kind])
    if kind == "bart":
        _require(theirs, "decoder_start_token_id", theirs["eos_token_id"])
    elif kind == "gpt2":
        settings["activation"] = _GELUS[_require(theirs, "activation_function", *_GELUS)]
        theirs["n_inner"] = theirs.get("n_inner") or 4 * _value(theirs, "n_embd", "width")
    else:
        settings |= _read_rope(theirs)
        heads = _value(theirs, "num_attention_heads", "heads")
        theirs["num_key_value_heads"] = theirs.get("num_key_value_heads") or heads
        _require(theirs, "head_dim", _value(theirs, "hidden_size", "width") // (heads or 1), None)
    for ours, (key, *same) in KEYS[kind].items():
        settings[ours] = _value(theirs, key, ours)
        for other in same:
            _require(theirs, other, theirs[key])
    return settings


def read_config(theirs: dict[str, Any], recipe: ModelConfig) -> ModelConfig:
    """The architecture of a config.json, with the training settings of `recipe`.

    For Florence-2, the image processor's settings go under "image_processor", if there are any.
    """
    settings = _read_settings(theirs)
    settings |= {name: _value(theirs, name, name) for name in VISION if name in theirs}
    if theirs["model_type"] == "florence2":
        settings.setdefault("image_size", recipe.image_size or 768)
    try:
        return ModelConfig(**settings, **{name: getattr(recipe, name) for name in _RECIPE})
    except UserError as error:
        raise UserError(f"is not a possible model: {str(error).rstrip('.')}") from error


def write_configs(cfg: ModelConfig, tokenizer: Tokenizer) -> dict[str, dict[str, Any]]:
    """The content of each JSON file but the tokenizer's, with config.json last."""
    kind = model_type(cfg)
    ids = {"bos_token_id": tokenizer.bos, "eos_token_id": tokenizer.eos}
    generation = ids | {"pad_token_id": tokenizer.pad}
    if cfg.encoder_layers:
        ids = generation | {"decoder_start_token_id": tokenizer.eos}
        generation = ids | {"forced_bos_token_id": tokenizer.bos}
        generation |= {"forced_eos_token_id": tokenizer.eos}
    theirs = {"model_type": kind, "dtype": "float32", **ids}

    if kind == "florence2":
        text = write_configs(replace(cfg, image_size=0), tokenizer)
        del text["config.json"]["architectures"]
        theirs |= {"architectures": [_CLASSES[kind]], "image_token_id": tokenizer.image}
        theirs |= {"text_config": text["config.json"], "vision_config": florence.vision_config(cfg)}
        return florence.processor_configs(cfg) | text | {"config.json": theirs}
    if kind == "plaintrain":
        theirs |= {"format": FORMAT} | {name: getattr(cfg, name) for name in ARCHITECTURE}
    else:
        cfg = replace(cfg, kv_heads=cfg.kv_heads or cfg.heads)
        theirs |= {"architectures": [_CLASSES[kind]]} | _FIXED[kind] | _particulars(kind, cfg)
        theirs |= {key: getattr(cfg, ours) for ours, keys in KEYS[kind].items() for key in keys}
        theirs |= {name: getattr(cfg, name) for name in VISION if cfg.vision_codes}
    return {"generation_config.json": generation, "config.json": theirs}


def _particulars(kind: str, cfg: ModelConfig) -> dict[str, Any]:
    if kind == "bart":
        inner = {"attention_dropout": 0.0, "activation_dropout": 0.0}
        return inner | {"dropout": cfg.dropout, "init_std": cfg.init_std}
    theirs: dict[str, Any] = {"initializer_range": cfg.init_std}
    if kind == "gpt2":
        theirs["activation_function"] = next(k for k in _GELUS if _GELUS[k] == cfg.activation)
        return theirs | {"embd_pdrop": cfg.dropout, "resid_pdrop": cfg.dropout, "attn_pdrop": 0.0}
    theirs["rope_theta"] = cfg.rope_base  # The keys of transformers 4, which 5 also reads.
    if cfg.rope_scaling != "none":
        scaling = {key: getattr(cfg, ours) for ours, key in _ROPE_KEYS[cfg.rope_scaling].items()}
        theirs["rope_scaling"] = {"rope_type": cfg.rope_scaling} | scaling
    return theirs


# --- generation_config.json ---

# Their keys, and our names for them. Whether to sample and the EOS ids come beside these.
GENERATION = {
    "num_beams": "beams",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "forced_bos_token_id": "forced_bos",
    "forced_eos_token_id": "forced_eos",
    **{key: key for key in ("temperature", "top_k", "top_p", "length_penalty", "early_stopping")},
    **{key: key for key in ("max_new_tokens", "min_new_tokens", "max_length", "min_length")},
}
# What generate.py does not do, with the value that asks for nothing.
UNAPPLIED = {
    "repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "typical_p": 1,
    "min_p": 0,
}


def read_generation(theirs: dict[str, Any]) -> dict[str, Any]:
    """The settings for generating that a generation_config.json or a config.json has."""
    keys = [*GENERATION, *UNAPPLIED, "do_sample", "eos_token_id"]
    theirs = _section(theirs, "text_config") | {k: v for k, v in theirs.items() if v is not None}
    return {key: theirs[key] for key in keys if theirs.get(key) not in (None, UNAPPLIED.get(key))}


# --- The weights' names ---

_LLAMA_MODULES = {
    "embed": "model.embed_tokens",
    "final_norm": "model.norm",
    "layers": "model.layers.{0}.",
    "self_attention.norm": "input_layernorm",
    "self_attention.out": "self_attn.o_proj",
    **{f"self_attention.{name}": f"self_attn.{name}_proj" for name in "qkv"},
    "mlp.norm": "post_attention_layernorm",
}
# {0} is the layer, and {1} the expert.
_MODULES = {
    "bart": {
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
    "gpt2": {
        "embed": "transformer.wte",
        "positions": "transformer.wpe",
        "final_norm": "transformer.ln_f",
        "layers": "transformer.h.{0}.",
        "self_attention.norm": "ln_1",
        **{f"self_attention.{name}": "attn.c_attn" for name in "qkv"},  # side by side
        "self_attention.out": "attn.c_proj",
        "mlp.norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    },
    "llama": _LLAMA_MODULES
    | {f"mlp.{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "mixtral": _LLAMA_MODULES
    | {
        "mlp.router": "block_sparse_moe.gate",
        "mlp.gate": "block_sparse_moe.experts.{1}.w1",
        "mlp.down": "block_sparse_moe.experts.{1}.w2",
        "mlp.up": "block_sparse_moe.experts.{1}.w3",
    },
}


def weight_name(kind: str, path: str, outer: tuple[int, ...]) -> str:
    """What the type `kind` calls our parameter `path`, at the layer and expert `outer`."""
    if kind == "plaintrain" or path.startswith("vision_"):
        return ".".join([path, *map(str, outer)])
    parts, ending = path.split("."), ".bias" if path.endswith("bias") else ".weight"
    if path.startswith("image_"):
        return florence.module_name(parts, outer) + ending
    if kind == "florence2":
        return weight_name("bart", path, outer).replace("model.", "model.language_model.", 1)
    modules = _MODULES[kind] | {"head": "lm_head"}
    match parts:
        case [table] | [_, table]:
            module = modules[table]
        case [_, "layers", branch, part, _]:
            module = modules["layers"] + modules[f"{branch}.{part}"]
        case _:
            module = modules[parts[1]]
    return module.format(*outer, stack=parts[0]) + ending
