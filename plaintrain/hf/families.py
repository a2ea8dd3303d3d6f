"""Each family of transformers: its keys in config.json, read and written, and its weights' names.

A model that is none of them is described in our own terms, under the type "plaintrain".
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
# These go under our own names beside any type's keys. transformers passes over them.
VISION = ("vision_codes", "frame_codes")


@dataclass(frozen=True, kw_only=True)
class Family:
    """A model_type of transformers."""

    class_name: str
    block: dict[str, Any]  # the settings of ours that it leaves no choice in
    fits: Callable[[ModelConfig], bool] = lambda _: True  # its conditions on the others
    keys: dict[str, list[str]]  # for each other setting, the keys of theirs that must all hold it
    fixed: dict[str, Any]  # what model.py computes, where it has a choice; these are its defaults
    defaults: dict[str, Any]  # for the other keys that a file may leave out
    equal: tuple[str, ...] = ()  # further keys that must agree
    carries: tuple[str, ...] = ()  # settings that only some families read and write
    read: Callable[[dict], dict] = lambda _: {}  # further settings; it may fill in keys
    write: Callable[[ModelConfig], dict[str, Any]]  # further keys
    modules: dict[str, str]  # for each part of ours; {0} is the layer, and {1} the expert
    has_biases: bool = False  # in any case, so that a model without gets zeros
    transposed: bool = True  # whether a matrix is (outputs, inputs)
    constants: Callable[[ModelConfig], dict[str, np.ndarray]] = lambda _: {}  # stored, not learned


# --- Reading keys ---


def setting(theirs: dict[str, Any], key: str, ours: str) -> Any:
    """`theirs[key]`, if it can be the setting `ours`."""
    like, value = getattr(ModelConfig(), ours), theirs.get(key)
    if like is None:
        return value
    several = isinstance(like, tuple)
    kind, items = (type(like[0]), value) if several else (type(like), [value])
    fitting = (int, float) if kind is float else (kind,)
    if not isinstance(items, list | tuple) or any(type(item) not in fitting for item in items):
        wanted = {int: "whole number", float: "number", bool: "true or false", str: "name"}[kind]
        raise UserError(f"gives no {f'list of {wanted}s' if several else wanted} for {key}")
    return tuple(map(kind, items)) if several else kind(value)


def section(theirs: dict[str, Any], key: str) -> dict[str, Any]:
    """The object under `key`, which may be missing."""
    if not isinstance(found := theirs.get(key) or {}, dict):
        raise UserError(f"gives no object for {key}")
    return found


# --- BART and Florence-2 ---


_LEARNED = {"norm": "layer", "positions": "learned", "experts": 0}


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
    block=_LEARNED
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
# Its config.json holds a BART's and the image encoder's, which `_read_florence` takes apart.
_FLORENCE = replace(
    _BART,
    class_name="Florence2ForConditionalGeneration",
    fits=lambda cfg: cfg.image_size > 0,
    modules={k: v.replace("model.", "model.language_model.") for k, v in _BART.modules.items()},
    constants=lambda cfg: {florence.FRAME_POSITIONS: florence.frame_positions(cfg)},
)

# --- GPT-2 ---

_GELUS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu"}


def _read_gpt2(theirs: dict[str, Any]) -> dict[str, Any]:
    theirs["n_inner"] = theirs.get("n_inner") or 4 * setting(theirs, "n_embd", "width")
    return {"activation": _GELUS[require(theirs, "activation_function", *_GELUS)]}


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
    block=_LEARNED | {"encoder_layers": 0, "norm_place": "pre"},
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
        **{f"self_attention.{name}": "attn.c_attn" for name in "qkv"},  # side by side
        "self_attention.out": "attn.c_proj",
        "mlp.norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    },
    has_biases=True,
    transposed=False,
)

# --- LLaMA and its kin ---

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
_LAYER_COUNTS = "num_hidden_layers", "max_window_layers"
_LAYER_KINDS = "full_attention", "sliding_attention"
_LLAMA_BLOCK = {"encoder_layers": 0, "norm": "rms", "norm_place": "pre", "positions": "rope"}


def _with_yarn_defaults(given: dict[str, Any]) -> dict[str, Any]:
    positions = setting(given, "max_position_embeddings", "max_positions")
    original = "original_max_position_embeddings"
    rope: dict[str, Any] = {"beta_slow": 1, "beta_fast": 32, original: positions}
    rope |= {key: value for key, value in given.items() if value is not None}
    require(rope, "truncate", True, None)
    rope.setdefault("factor", positions / max(setting(rope, original, "window"), 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        step = 0.1 * math.log(max(setting(rope, "factor", "rope_factor"), 1))
        over, under = (setting(rope, key, "rope_gain") for key in ("mscale", "mscale_all_dim"))
        rope.setdefault("attention_factor", (1 + step * over) / (1 + step * under))
    return {"attention_factor": 0} | rope


def _read_llama(theirs: dict[str, Any]) -> dict[str, Any]:
    """From the keys of transformers 4 or 5."""
    heads = setting(theirs, "num_attention_heads", "heads")
    theirs["num_key_value_heads"] = theirs.get("num_key_value_heads") or heads
    K = theirs.get("head_dim") and setting(theirs, "head_dim", "head_width")
    is_implied = not K or K * heads == setting(theirs, "hidden_size", "width")
    given = section(theirs, "rope_scaling") or section(theirs, "rope_parameters")
    rope = theirs | {"rope_type": given.get("type", "default")} | given
    require(rope, "partial_rotary_factor", 1, None)
    require(rope, "rope_interleaved", False, None)
    kind = require(rope, "rope_type", *_ROPE_KEYS)
    rope = _with_yarn_defaults(rope) if kind == "yarn" else rope
    keys = {"rope_base": "rope_theta"} | _ROPE_KEYS[kind]
    scaling = {"rope_scaling": "none" if kind == "default" else kind}
    settings = {ours: setting(rope, key, ours) for ours, key in keys.items()}
    return scaling | settings | {"head_width": 0 if is_implied else K}


def _read_windowed(theirs: dict[str, Any]) -> dict[str, Any]:
    """Qwen may have its window in only some layers, and ours are all alike."""
    window = theirs["sliding_window"] and setting(theirs, "sliding_window", "window")
    if theirs["model_type"].startswith("qwen"):
        layers, first = (setting(theirs, key, "window") for key in _LAYER_COUNTS)
        has = [bool(window and theirs["use_sliding_window"]) and n >= first for n in range(layers)]
        kinds = theirs.get("layer_types") or [_LAYER_KINDS[each] for each in has]
        theirs["layer_types"] = sorted(set(map(str, kinds)))
        alike = require(theirs, "layer_types", *([kind] for kind in _LAYER_KINDS))
        window = window if alike == [_LAYER_KINDS[True]] else 0
    else:
        require(theirs, "layer_types", None)
    is_mistral = theirs["model_type"] == "mistral" and not window  # Else it would be a LLaMA.
    return _read_llama(theirs) | {"window": window or 0, "exported_as": "mistral" * is_mistral}


def _write_llama(cfg: ModelConfig) -> dict[str, Any]:
    """In the keys of transformers 4, which 5 also reads."""
    theirs: dict[str, Any] = {"initializer_range": cfg.init_std, "rope_theta": cfg.rope_base}
    theirs["head_dim"] = cfg.head_size
    if cfg.rope_scaling != "none":
        scaling = {key: getattr(cfg, ours) for ours, key in _ROPE_KEYS[cfg.rope_scaling].items()}
        scaling = {k: v for k, v in scaling.items() if v or k != "attention_factor"}
        theirs["rope_scaling"] = {"rope_type": cfg.rope_scaling} | scaling
    return theirs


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
# Every family that these have an effect in carries them by `fits`, `read` and `write`.
_CARRIED = {"activation", "biases", "kv_heads", "experts_per_token", "rope_base", "rope_scaling"}
_CARRIED |= {*_ROPE_KEYS["yarn"], *VISION, *florence.VISION_KEYS}
_CARRIED |= {"image_size", "image_mean", "image_std", "exported_as"}


def model_type(cfg: ModelConfig) -> str:
    """The type of transformers that has exactly the settings of `cfg`, or else "plaintrain".

    An architecture setting that a family does not know must be at its default.
    """
    for name, family in sorted(FAMILIES.items(), key=lambda item: item[0] != cfg.exported_as):
        unknown = set(ARCHITECTURE) - _CARRIED - {*family.keys, *family.carries}
        required = {key: getattr(ModelConfig, key) for key in unknown} | family.block
        fits = family.fits(cfg) and ("kv_heads" in family.keys or cfg.kv_heads in (0, cfg.heads))
        if fits and all(getattr(cfg, key) == required[key] for key in required):
            return name
    return "plaintrain"


def weight_name(kind: str, path: str, outer: tuple[int, ...]) -> str:
    """What the type `kind` calls our parameter `path`, at the layer and expert `outer`."""
    if kind == "plaintrain" or path.startswith("vision_"):
        return ".".join([path, *map(str, outer)])
    parts, ending = path.split("."), ".bias" if path.endswith("bias") else ".weight"
    if path.startswith("image_"):
        return florence.module_name(parts, outer) + ending
    modules = FAMILIES[kind].modules | {"head": "lm_head"}
    match parts:
        case [table] | [_, table]:
            module = modules[table]
        case [_, "layers", branch, part, leaf]:
            inner = modules.get(f"{branch}.{part}.{leaf}") or modules[f"{branch}.{part}"]
            module = modules["layers"] + inner
        case _:
            module = modules[parts[1]]
    return module.format(*outer, stack=parts[0]) + ending


FORMAT = 1  # of the "plaintrain" type

# --- config.json ---


def _read_processing(theirs: dict[str, Any]) -> dict[str, Any]:
    """From the settings of an image processor."""
    theirs = florence.FIXED_PROCESSING | theirs
    for key, value in florence.FIXED_PROCESSING.items():
        require(theirs, key, value)
    side = setting(section(theirs, "size"), "height", "image_size")
    size = require(theirs, "size", {"height": side, "width": side})
    if theirs.get("do_center_crop", True):
        require(theirs, "crop_size", size)
    colours = {name: setting(theirs, name, name) for name in ("image_mean", "image_std")}
    return colours | {"image_size": side}


def _read_florence(theirs: dict[str, Any]) -> dict[str, Any]:
    defaults = dict(florence.VISION_KEYS.values()) | {"patch_prenorm": [False, True, True, True]}
    vision = defaults | florence.FIXED | section(theirs, "vision_config")
    if "dim_embed" in vision and "embed_dim" not in theirs["vision_config"]:
        raise UserError(
            "is in the layout of Florence-2's remote code, and plaintrain reads transformers' own, "
            "as in florence-community/Florence-2-base"
        )
    text = {"model_type": "bart"} | section(theirs, "text_config")
    require(text, "model_type", "bart")
    require(theirs, "tie_word_embeddings", True, None)
    require(theirs, "quantization_config", None)
    settings = _read_settings(text)
    settings |= {
        ours: setting(vision, key, ours) for ours, (key, _) in florence.VISION_KEYS.items()
    }
    prenorm = [stage > 0 for stage in range(len(settings["image_widths"]))]
    for key, value in (florence.FIXED | {"patch_prenorm": prenorm}).items():
        require(vision, key, value)
    processing = section(theirs, "image_processor")
    return settings | (_read_processing(processing) if processing else {})


def _read_settings(theirs: dict[str, Any]) -> dict[str, Any]:
    if theirs.get("model_type") == "florence2":
        return _read_florence(theirs)
    if theirs.get("model_type") == "plaintrain":
        require(theirs, "format", FORMAT)
        return {name: setting(theirs, name, name) for name in ARCHITECTURE if name in theirs}
    family = FAMILIES[require(theirs, "model_type", *FAMILIES)]
    theirs = family.fixed | family.defaults | theirs
    for key, value in (family.fixed | {"quantization_config": None}).items():
        require(theirs, key, value)
    settings = family.block | family.read(theirs)
    settings |= {ours: setting(theirs, keys[0], ours) for ours, keys in family.keys.items()}
    for keys in *family.keys.values(), family.equal:
        for key in keys[1:]:
            require(theirs, key, theirs[keys[0]])
    return settings


def read_config(theirs: dict[str, Any], recipe: ModelConfig) -> ModelConfig:
    """The architecture of a config.json, with the training settings of `recipe`.

    For Florence-2, the image processor's settings go under "image_processor", if there are any.
    """
    settings = _read_settings(theirs)
    settings |= {name: setting(theirs, name, name) for name in VISION if name in theirs}
    if theirs["model_type"] == "florence2":
        settings.setdefault("image_size", recipe.image_size or 768)
    try:
        others = {name: value for name, value in vars(recipe).items() if name not in ARCHITECTURE}
        return ModelConfig(**settings, **others)
    except UserError as error:
        raise UserError(f"is not a possible model: {str(error).rstrip('.')}") from error


# These keys describe the base's files, or are other spellings of what `write_configs` writes.
_STALE = {"torch_dtype", "transformers_version", "auto_map", "fingerprint", "edited", *VISION}
_STALE |= {"rope_parameters", "rope_scaling", "original_max_position_embeddings", "layer_types"}


def inheritable(theirs: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of a base model's config.json that an export keeps unless it has its own."""
    return {key: value for key, value in theirs.items() if key not in _STALE and key[:1] != "_"}


def generation_settings(cfg: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    """Those that follow from how a model is trained here."""
    ids = {
        "bos_token_id": tokenizer.bos,
        "eos_token_id": tokenizer.eos,
        "pad_token_id": tokenizer.pad,
    }
    forced = {"forced_bos_token_id": tokenizer.bos, "forced_eos_token_id": tokenizer.eos}
    return ids | {"decoder_start_token_id": tokenizer.eos} | forced if cfg.encoder_layers else ids


def write_configs(cfg: ModelConfig, tokenizer: Tokenizer, kind: str) -> dict[str, dict[str, Any]]:
    """For the type `kind`, the content of each JSON file but the tokenizer's; config.json last."""
    generation = generation_settings(cfg, tokenizer)
    others = ("forced",) if cfg.encoder_layers else ("pad",)
    ids = {key: value for key, value in generation.items() if not key.startswith(others)}
    theirs = {"model_type": kind, "dtype": "float32", **ids}

    if kind == "florence2":
        text = write_configs(replace(cfg, image_size=0), tokenizer, "bart")
        del text["config.json"]["architectures"]
        theirs |= {"architectures": [FAMILIES[kind].class_name], "image_token_id": tokenizer.image}
        theirs |= {"text_config": text["config.json"], "vision_config": florence.vision_config(cfg)}
        return florence.processor_configs(cfg) | text | {"config.json": theirs}
    if kind == "plaintrain":
        theirs |= {"format": FORMAT} | {name: getattr(cfg, name) for name in ARCHITECTURE}
    else:
        cfg, family = replace(cfg, kv_heads=cfg.kv_heads or cfg.heads), FAMILIES[kind]
        theirs |= {"architectures": [family.class_name]} | family.fixed | family.write(cfg)
        theirs |= {key: getattr(cfg, ours) for ours, keys in family.keys.items() for key in keys}
        theirs |= {name: getattr(cfg, name) for name in VISION if cfg.vision_codes}
    return {"generation_config.json": generation, "config.json": theirs}


def bare(name: str) -> str:
    """A weight's name as a model without a head saves it."""
    return re.sub(r"^(model\.)?(transformer\.|language_model\.)?", "", name)
