"""The presets, and the command line that changes them. plaintrain/settings.py has each setting."""

import difflib
import re
import sys
import textwrap
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import fields, make_dataclass, replace
from pathlib import Path
from typing import Any

import tyro

from plaintrain import trees
from plaintrain.runs import identity, launches
from plaintrain.settings import (
    Architecture,
    Config,
    MeshConfig,
    ModelConfig,
    OptimConfig,
    UserError,
)
from plaintrain.system import console

# --- The published architectures ---

_BART_BASE = ModelConfig(vocab_size=50265)  # 139M parameters
_BART_LARGE = replace(  # 406M
    _BART_BASE, width=1024, heads=16, mlp_width=4096, encoder_layers=12, decoder_layers=12
)
_GPT = ModelConfig(encoder_layers=0, norm_place="pre", activation="gelu_tanh", dropout=0.0)
_LLAMA = replace(
    _GPT, norm="rms", activation="swiglu", positions="rope", biases=False, tie_embeddings=False
)
_LLAMA_7B = replace(  # 6.7B
    _LLAMA, vocab_size=32000, width=4096, heads=32, mlp_width=11008, decoder_layers=32
)
_TINYLLAMA = replace(_LLAMA_7B, width=2048, kv_heads=4, mlp_width=5632, decoder_layers=22)  # 1.1B
_LLAMA_70B = replace(  # 69.0B
    _LLAMA_7B, width=8192, heads=64, kv_heads=8, mlp_width=28672, decoder_layers=80
)
_MIXTRAL = replace(_LLAMA_7B, kv_heads=8, mlp_width=14336, experts=8, rope_base=1e6)  # 46.7B
_FLORENCE_LARGE = replace(  # 770M
    _BART_LARGE,
    vocab_size=51289,
    image_size=768,
    image_widths=(256, 512, 1024, 2048),
    image_heads=(8, 16, 32, 64),
    image_groups=(8, 16, 32, 64),
)

# --- The presets ---


def _tiny(model: ModelConfig, **sizes: Any) -> ModelConfig:
    return replace(replace(model, width=64, heads=4, mlp_width=256, decoder_layers=2), **sizes)


_DECODER_RECIPE = OptimConfig(warmup_steps=2000, weight_decay=0.1, beta2=0.95)
# A tiny preset trains in one to three minutes on two CPU cores, and downloads nothing.
_TINY = Config(
    tokenizer="bpe:1024",
    eval_fraction=0.05,
    steps=1000,
    eval_every=250,
    save_every=500,
    optim=replace(_DECODER_RECIPE, lr=3e-3, warmup_steps=50),
    rows_per_accelerator=16,
    rows_on_cpu=16,
    seq_len=64,
)
# The published tokenizers need a login, so these presets train one unless given --tokenizer.
_LARGE = Config(
    tokenizer="bpe:32000",
    mesh=MeshConfig(fsdp=0),
    optim=_DECODER_RECIPE,
    rows_per_accelerator=2,
    rows_on_cpu=1,
    seq_len=2048,
)
_FINETUNE = Config(
    eval_fraction=0.1,
    epochs=20,
    eval_every="epoch",
    save_every="epoch",
    patience=5,
    optim=OptimConfig(lr=3e-5, warmup_steps=100, beta2=0.999),
    rows_per_accelerator=16,
    seq_len=512,
)
_FLORENCE = replace(
    _FINETUNE,
    optim=replace(_FINETUNE.optim, lr=1e-5),
    rows_per_accelerator=4,
    rows_on_cpu=1,
    seq_len=256,
)

_UNNAMED = {
    "bart_tiny": replace(
        _TINY,
        steps=2000,
        seq_len=48,
        # With an init_std of 0.02, attention this narrow stays uniform and the source is ignored.
        model=_tiny(ModelConfig(), encoder_layers=2, dropout=0.0, init_std=0.1),
        optim=OptimConfig(lr=5e-3, warmup_steps=50),
    ),
    "bart_base": Config(epochs=12, model=_BART_BASE),
    "bart_large": Config(
        epochs=12,
        model=_BART_LARGE,
        optim=OptimConfig(lr=1e-4, warmup_steps=4000),
        rows_per_accelerator=32,
        rows_on_cpu=2,
    ),
    "gpt_tiny": replace(_TINY, model=_tiny(_GPT)),
    "llama_tiny": replace(_TINY, model=_tiny(_LLAMA, kv_heads=2, mlp_width=192)),
    "moe_tiny": replace(_TINY, model=_tiny(_LLAMA, kv_heads=2, mlp_width=64, experts=8)),
    "gpt2_small": Config(
        tokenizer="openai-community/gpt2",
        tokens=1e10,
        model=replace(_GPT, vocab_size=50257, decoder_layers=12),  # 124M parameters
        optim=replace(_DECODER_RECIPE, lr=6e-4),
        rows_per_accelerator=16,
        rows_on_cpu=1,
        seq_len=1024,
    ),
    # The next four presets train on 20 tokens per active parameter.
    "llama_1b": replace(
        _LARGE, tokens=2.2e10, rows_per_accelerator=4, model=replace(_TINYLLAMA, max_positions=2048)
    ),
    "llama_7b": replace(_LARGE, tokens=1.35e11, model=replace(_LLAMA_7B, max_positions=4096)),
    "llama_70b": replace(
        _LARGE,
        tokens=1.38e12,
        mesh=MeshConfig(fsdp=0, tensor=4),
        optim=replace(_DECODER_RECIPE, lr=1.5e-4),
        model=replace(_LLAMA_70B, max_positions=4096),
        seq_len=4096,
    ),
    "mixtral_8x7b": replace(_LARGE, tokens=2.6e11, model=replace(_MIXTRAL, max_positions=32768)),
    "lwm_tiny": replace(
        _TINY,
        steps=1500,
        model=_tiny(
            _LLAMA,
            mlp_width=192,
            max_positions=2**20,
            vision_codes=8192,
            init_std=0.1,
            attention_block=128,
        ),
        rows_per_accelerator=4,
        rows_on_cpu=4,
        seq_len=512,
    ),
    "lwm_7b": replace(  # This preset expects a LLaMA as --init.
        _LARGE,
        epochs=1,
        model=replace(_LLAMA_7B, max_positions=2**20, rope_base=5e7, vision_codes=8192),
        rows_per_accelerator=1,
        seq_len=8192,
    ),
    # This preset is for sequence-to-sequence data, and works with any --init.
    "finetune": replace(_FINETUNE, init="facebook/bart-base"),
    "florence_tiny": replace(
        _FINETUNE,
        tokenizer="bpe:1024",
        epochs=12,
        model=_tiny(
            ModelConfig(encoder_layers=1, init_std=0.1),
            mlp_width=128,
            decoder_layers=1,
            image_size=32,
            image_widths=(32, 64),
            image_depths=(1, 1),
            image_heads=(2, 4),
            image_groups=(2, 4),
            image_kernels=(7, 3),
            image_strides=(4, 2),
            image_paddings=(3, 1),
            image_window=4,
        ),
        optim=OptimConfig(lr=2e-3, warmup_steps=50, weight_decay=0.1),
        rows_per_accelerator=32,
        rows_on_cpu=32,
        seq_len=64,
    ),
    # The next two presets expect --init. florence2_base has 231M parameters.
    "florence2_base": replace(_FLORENCE, model=ModelConfig(vocab_size=51289, image_size=768)),
    "florence2_large": replace(_FLORENCE, mesh=MeshConfig(fsdp=0), model=_FLORENCE_LARGE),
}


def _fast(base: str, mlp_width: int, lr: float, warmup_steps: int, **overrides: Any) -> Config:
    """Give the preset `base` Qwen3's block and Muon, which reach its loss with fewer tokens."""
    cfg = _UNNAMED[base]
    model = replace(
        cfg.model,
        norm="rms",
        norm_place="pre",
        positions="rope",
        qk_norm=True,
        activation="swiglu",
        mlp_width=mlp_width,
        biases=False,
        init_std=0.02,
    )
    optim = replace(
        cfg.optim,
        name="muon",
        muon_momentum=0.85,
        lr=lr,
        warmup_steps=warmup_steps,
        beta2=0.95,
        schedule="wsd",
        decay_fraction=0.7,
        final_lr_ratio=0.0,
    )
    has_encoder = model.encoder_layers > 0
    if has_encoder:
        model = replace(model, shifted_keys=True, qkv_biases=True)
    elif base == "gpt_tiny":
        # An untied output head takes the place of the position table's parameters. It would make
        # gpt2_small a third larger.
        model = replace(model, tie_embeddings=False)
    return replace(cfg, model=model, optim=optim, pack=has_encoder, **overrides)


_UNNAMED |= {
    "bart_fast_tiny": _fast("bart_tiny", 176, 0.006, 20, steps=600),
    "bart_fast": _fast("bart_base", 2048, 1e-3, 1000, epochs=6),
    "gpt_fast_tiny": _fast("gpt_tiny", 176, 0.02, 20, steps=200, eval_every=100),
    "gpt_fast": _fast("gpt2_small", 2048, 2e-3, 1000, tokens=5e9),
}
PRESETS = {name: replace(cfg, preset=name) for name, cfg in _UNNAMED.items()}

# If --optim.name switches to one of these optimizers, its settings here replace the preset's.
OPTIMIZERS = {
    "adamw": OptimConfig(),
    "sgd_agc": OptimConfig(
        name="sgd_agc", lr=0.03, schedule="constant", warmup_steps=0, weight_decay=0, clip_norm=0
    ),
}


# --- The command line ---

_HELP = """\
Train a transformer. To resume a run, run the same command again.

  python train.py --preset bart_tiny
  python train.py --preset gpt2_small --data texts/ --tokens 1e9 --optim.lr 1e-3
  python train.py --preset finetune --init MODEL --data a.jsonl --lora.rank 16

{presets}

  --preset NAME        the default settings, which the other flags override
  --config FILE.toml   read flags from a file; the command line overrides them
  --data PATH...       text, source-target pairs, chats, images or token files
  --eval-data PATH...  the validation set; by default, a part of --data
  --tokenizer NAME     a hub name, a folder, bytes, or bpe:SIZE to train one
  --init MODEL         start from a hub name, a folder, a run or RUN@STEP
  --out FOLDER         the run's folder; given alone, it resumes that run
  --steps N            the number of steps; or give --epochs or --tokens
  --batch-size N       sequences per step; --accum N makes N micro-batches
  --seq-len N          tokens per sequence
  --optim.lr LR        the peak learning rate, after --optim.warmup-steps N
  --optim.name NAME    adamw, muon, lion, adafactor or sgd_agc
  --model.width N      the hidden size; also --model.heads, --model.mlp-width
  --lora.rank N        train LoRA adapters, and freeze the model
  --mesh.fsdp N        devices that shard one copy of the model; 0 means all
  --seed N             seeds the weights, data order, noise and dropout
  --eval-every N       steps between evaluations; likewise --save-every
  --keep-every N       keep the checkpoint of every Nth step
  --show-batch STEP    print that step's batch, without training
  --check              verify this machine's devices, without training
  --plan v4-32         estimate the memory and hours on a TPU, or on h100:N
  --help-all           list every flag, with the values of --preset"""
_LENGTHS = {"steps", "epochs", "tokens"}

# Each flag's name, such as "optim.lr", with the words that were typed for it.
_Flags = dict[str, list[str]]


def _name_of(flag: str) -> str:
    """Return a flag's name without its dashes, its "no-" and its "=VALUE"."""
    section, dot, name = flag.lstrip("-").partition("=")[0].replace("_", "-").rpartition(".")
    return section + dot + name.removeprefix("no-")


def _split_into_flags(args: Sequence[str]) -> list[tuple[str, list[str]]]:
    flags: list[tuple[str, list[str]]] = [("", [])]
    for arg in args:
        if arg.startswith("--") or arg == "-h":
            flags.append((_name_of(arg), []))
        flags[-1][1].append(arg)
    return flags


def _value(words: list[str] | None) -> str | None:
    """Return the value in the words of a flag that takes one."""
    if not words:
        return None
    expected = 1 if "=" in words[0] else 2
    if len(words) != expected:
        raise UserError(f"{words[0]} takes one value; see --help.")
    return words[1] if len(words) == 2 else words[0].partition("=")[2]


def _read_config_file(path: str, known: set[str]) -> _Flags:
    """Return the flags that a TOML file stands for."""
    try:
        values = trees.by_path(tomllib.loads(Path(path).expanduser().read_text("utf-8-sig")), list)
    except (ValueError, RecursionError) as error:
        raise UserError(f"--config {path} is not TOML in UTF-8 ({error}); fix it.") from error
    flags = {}
    for key, value in values.items():
        flag = identity.flag(key.lower())
        if flag not in known:
            nearest = difflib.get_close_matches(flag, known, 1) or ["--help-all"]
            raise UserError(f"--config {path} sets {flag}, which is not a flag; see {nearest[0]}.")
        if isinstance(value, list):
            words = [flag, *map(str, value)]
        elif isinstance(value, bool):
            section, dot, name = flag[2:].rpartition(".")
            words = [flag if value else f"--{section}{dot}no-{name}"]
        else:
            words = [f"{flag}={value}"]
        flags[_name_of(flag)] = words
    return flags


def _typed_flags(args: Sequence[str], own: Iterable[str]) -> _Flags:
    """Return the flags of the --config files, overridden by the command line's own flags."""
    typed = _split_into_flags(args)
    known = set(map(identity.flag, [*identity.settings(Config(), without=set()), *own]))
    paths = [str(_value(words)) for name, words in typed if name == "config"]
    flags: _Flags = {"": []}
    from_files = [_read_config_file(path, known) for path in paths]
    for source in [*from_files, dict(typed)]:
        if source.keys() & _LENGTHS:  # --steps, --epochs and --tokens override one another.
            flags = {name: words for name, words in flags.items() if name not in _LENGTHS}
        flags |= source
    flags.pop("config", None)
    return flags


def _with_optimizer(recipe: OptimConfig, name: str) -> OptimConfig:
    """Return the default optimizer settings when --optim.name switches away from the preset's."""
    if name == "lion":  # Lion's updates all have size 1, and AdamW's are about a fifth of that.
        return replace(recipe, lr=recipe.lr / 5, weight_decay=recipe.weight_decay * 5, beta2=0.99)
    if recipe.name == "muon" and name == "adamw":  # The two use the same learning rate.
        return recipe
    return OPTIMIZERS.get(name, recipe)


def _preset(flags: _Flags) -> Config:
    """Return the config that the flags change: a preset, or a resumed or parent run's config."""
    name = _value(flags.get("preset"))
    out = _value(flags.get("out"))
    if name is None and "help-all" in flags:
        return PRESETS["bart_base"]
    cfg = launches.defaults(out, _value(flags.get("branch"))) if name is None else PRESETS.get(name)
    if cfg is None:
        cause = f"there is no preset {name!r}" if name else "--preset is missing"
        if out and not name:
            cause += f", and {out} holds no run"
        raise UserError(f"{cause}; choose one of {', '.join(PRESETS)}.")
    return cfg


def _defaults(flags: _Flags) -> Config:
    """Return the preset, without the choices that a typed flag makes stale."""
    cfg = _preset(flags)
    model = cfg.model
    if flags.keys() & _LENGTHS:
        cfg = replace(cfg, steps=None, epochs=None, tokens=None)
    if _value(flags.get("tokenizer")) not in (None, cfg.tokenizer):
        model = replace(model, vocab_size=0)
    if flags.get("model.unroll", [""])[0].startswith("--model.no"):
        model = replace(model, unroll_if_fused=False)
    if _value(flags.get("model.rope-scaling")) == "yarn" and model.rope_scaling != "yarn":
        model = replace(model, rope_high_turns=32.0)
    optimizer = _value(flags.get("optim.name"))
    if optimizer and optimizer != cfg.optim.name:
        cfg = replace(cfg, optim=_with_optimizer(cfg.optim, optimizer))
    return replace(cfg, model=model, init_is_stored=not flags.keys() & {"preset", "init"})


def _with_repeated(cfg: Config, flags: _Flags) -> Config:
    """Record the flags that were typed with the preset's value, since they override --init too."""
    if not (cfg.init or cfg.branch):
        return cfg
    values = identity.settings(cfg)
    preset = identity.settings(PRESETS.get(cfg.preset, Config()))
    inherited = ["tokenizer", *(f"model.{field.name}" for field in fields(Architecture))]
    typed = [name for name in inherited if name in cfg.repeated or _name_of(name) in flags]
    return replace(cfg, repeated=tuple(name for name in typed if values[name] == preset[name]))


def _whole_number(words: list[str]) -> int:
    """Parse an integer, which may be written as 1e3."""
    (word,) = words
    is_float = re.fullmatch(r"(?i)[\d.]+(e\+?\d\d?|\.0)", word)
    return int(float(word)) if is_float and float(word).is_integer() else int(word)


def _parse(kind: type, args: list[str], default: Any, with_help: bool = False) -> Any:
    """Parse `args` into the dataclass `kind`, with tyro."""
    registry = tyro.constructors.ConstructorRegistry()
    rule = tyro.constructors.PrimitiveConstructorSpec(
        1, "INT", _whole_number, lambda value: isinstance(value, int), lambda value: [str(value)]
    )
    registry.primitive_rule(lambda info: rule if info.type is int else None)
    # Reading the help text from the comments is slow.
    options: Any = () if with_help else (tyro.conf.HelptextFromCommentsOff,)
    return tyro.cli(kind, args=args, default=default, registry=registry, config=options)


def parse_flags(
    args: Sequence[str] | None, about: str | None, own: dict[str, Any]
) -> tuple[Config, dict[str, Any]]:
    """Return the config of a command line, and the values of a program's `own` flags.

    `own` maps those flags to their defaults. The program's --help starts with the text `about`.
    """
    flags = _typed_flags(sys.argv[1:] if args is None else args, own)
    if "help" in flags or "h" in flags:
        text = _HELP.format(presets=textwrap.fill(f"Presets: {', '.join(PRESETS)}", 80))
        console.say(f"{about}\n{text[text.index('Presets') :]}" if about else text)
        raise SystemExit(0)
    defaults = _defaults(flags)
    own_words = []
    if own:
        stored = {_name_of(word): [word] for word in defaults.own_flags}
        given = (flags.pop(name, stored.get(name)) for name in map(_name_of, own))
        own_words = ["=".join(words) for words in given if words]
        kinds = [(name, str | None if own[name] is None else type(own[name])) for name in own]
        own_flags = make_dataclass("Flags", kinds)
        own = vars(_parse(own_flags, own_words, own_flags(**own)))
    words = ["--help" if word == "--help-all" else word for each in flags.values() for word in each]
    cfg = _parse(Config, words, defaults, with_help="help-all" in flags)
    cfg = replace(cfg, own_flags=tuple(own_words))
    return _with_repeated(cfg, flags), own


def parse_args(args: Sequence[str] | None = None, about: str | None = "") -> Config:
    """Return the config that a command line asks for."""
    return parse_flags(args, about, {})[0]
