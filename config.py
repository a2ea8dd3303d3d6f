"""Every setting, the checks on it, and the presets.

Each field is a flag, and the comment above it is that flag's help text.
"""

import argparse
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NoReturn


class UserError(Exception):
    """Something the user can mend. The command line prints it without a traceback."""


def _check_range(section: object, prefix: str, low: float, high: float, *names: str) -> None:
    for name in names:
        value = getattr(section, name)
        if value is not None and not (math.isfinite(value) and low <= value <= high):
            allowed = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise UserError(f"--{prefix}{name.replace('_', '-')} is {value}; it must be {allowed}.")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The network. With --init, the sizes come from the loaded model."""

    # Rows of the embedding table; 0 takes the tokenizer's size.
    vocab_size: int = 0
    # Width of the residual stream.
    width: int = 768
    # Attention heads; they must divide the width.
    heads: int = 12
    # Hidden width of each MLP.
    mlp_width: int = 3072
    # Blocks in the encoder.
    encoder_layers: int = 6
    # Blocks in the decoder.
    decoder_layers: int = 6
    # Length of the learned position tables, and so the longest possible row.
    max_positions: int = 1024
    # Dropout on the embeddings and on the output of every attention and MLP.
    dropout: float = 0.1
    # Standard deviation of fresh matrices and embeddings.
    init_std: float = 0.02
    # Unroll the layers instead of scanning them: slower to compile, at times faster to run.
    unroll: bool = False
    # Tokens whose logits exist at once on a device.
    loss_chunk: int = 1024

    def __post_init__(self) -> None:
        _check_range(self, "model.", 1, math.inf, "width", "heads", "mlp_width", "loss_chunk")
        _check_range(self, "model.", 1, math.inf, "encoder_layers", "decoder_layers")
        _check_range(self, "model.", 0, math.inf, "vocab_size", "max_positions", "init_std")
        _check_range(self, "model.", 0, 0.99, "dropout")
        if self.width % self.heads:
            raise UserError(
                f"--model.heads {self.heads} does not divide --model.width {self.width}; "
                "change one of them."
            )


@dataclass(frozen=True, kw_only=True)
class NoiseConfig:
    """What the encoder's input suffers. The defaults are those of the BART paper."""

    # Share of the tokens that are hidden.
    mask_rate: float = 0.3
    # Mean of the Poisson length of a hidden span, in words. A span of none inserts a <mask>.
    mean_span: float = 3.0
    # Share of the sentences that are shuffled among themselves; 0 keeps the order.
    permute_rate: float = 1.0

    def __post_init__(self) -> None:
        _check_range(self, "noise.", 0, 1, "mask_rate", "permute_rate")
        _check_range(self, "noise.", 0.1, math.inf, "mean_span")


@dataclass(frozen=True, kw_only=True)
class OptimConfig:
    """The optimizer and its learning rate."""

    # The flag also brings the optimizer's own defaults: sgd_agc runs at a constant 0.03,
    # without warm-up, weight decay or global clipping.
    name: Literal["adamw", "sgd_agc"] = "adamw"
    # Peak learning rate.
    lr: float = 3e-4
    # What the rate does after the warm-up.
    schedule: Literal["cosine", "constant"] = "cosine"
    # Updates over which the rate climbs to its peak.
    warmup_steps: int = 1000
    # The rate of the last update under a decaying schedule, as a share of the peak.
    final_lr_ratio: float = 0.1
    # Decoupled weight decay on matrices and embeddings, never on norms and biases.
    weight_decay: float = 0.01
    # Clip the gradient to this global norm; 0 is off.
    clip_norm: float = 1.0
    # AdamW: decay of the first moment.
    beta1: float = 0.9
    # AdamW: decay of the second moment.
    beta2: float = 0.98
    # AdamW: added to the root of the second moment.
    eps: float = 1e-8
    # sgd_agc: the most that a unit's gradient norm may be, as a share of its weight norm.
    agc_clip: float = 0.1
    # sgd_agc: the least that a unit's weight norm counts for.
    agc_eps: float = 1e-3

    def __post_init__(self) -> None:
        _check_range(self, "optim.", 0, math.inf, "lr", "warmup_steps", "weight_decay")
        _check_range(self, "optim.", 0, math.inf, "clip_norm", "eps", "agc_clip", "agc_eps")
        _check_range(self, "optim.", 0, 1, "final_lr_ratio")
        _check_range(self, "optim.", 0, 0.999999, "beta1", "beta2")


@dataclass(frozen=True, kw_only=True)
class Config:
    """Train a transformer. The same command again resumes the run."""

    # The recipe that the other flags change: bart_tiny, bart_base or bart_large.
    preset: str = "custom"
    # Text to train on: .txt, .jsonl or .parquet files (gzipped too), folders, globs,
    # hf://datasets/OWNER/NAME/PATH or "wikipedia". Without it, a small built-in sample.
    data: tuple[str, ...] = ()
    # Text to evaluate on. Without it, whole documents are held out of --data.
    eval_data: tuple[str, ...] = ()
    # Share of the tokens held out when there is no --eval-data, up to a million tokens.
    eval_fraction: float = 0.02
    # The JSON field or Parquet column that holds the text.
    text_field: str = "text"
    # What a document is in a .txt file. auto: a paragraph if it has blank lines, else a line.
    txt_document: Literal["auto", "paragraph", "line", "file"] = "auto"
    # A hub name, a folder or tokenizer.json, "bytes", or "bpe:SIZE" to train one on --data.
    tokenizer: str = "facebook/bart-base"
    # Take the architecture, weights and tokenizer from this hub name or folder.
    init: str | None = None
    # The run's folder. Without it, runs/PRESET-HASH, from the settings that define the run.
    out: str | None = None
    # Where token stores are kept. Without it, $PLAINTRAIN_CACHE or ~/.cache/plaintrain.
    cache_dir: str | None = None

    # Length of the run in updates; 0 only evaluates.
    steps: int | None = None
    # Length of the run in passes over the data.
    epochs: int | None = None
    # Rows in one update, over all devices. Without it, one of the next two decides.
    batch_size: int | None = None
    # Rows for each TPU chip or GPU when there is no --batch-size.
    rows_per_accelerator: int = 80
    # Rows on a CPU when there is no --batch-size.
    rows_on_cpu: int = 4
    # Tokens in a row.
    seq_len: int = 256
    # Type of the computation; weights stay float32. auto: bf16 on accelerators, fp32 on a CPU.
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    # Seeds the weights, the order of the rows, the noise and the dropout.
    seed: int = 0

    # Updates between training rows in the metrics; 0 logs only the first and the last.
    log_every: int = 10
    # Updates between evaluations; 0 evaluates only at the start and the end.
    eval_every: int = 1000
    # Updates between checkpoints; 0 saves only at the end.
    save_every: int = 1000
    # Also log to Weights & Biases. Only "online" can ask for a login.
    wandb: Literal["disabled", "offline", "online"] = "disabled"
    # Keep a device memory profile in OUT/jax-smi for the jax-smi viewer.
    jax_smi: bool = True

    model: ModelConfig = ModelConfig()
    noise: NoiseConfig = NoiseConfig()
    optim: OptimConfig = OptimConfig()

    def __post_init__(self) -> None:
        _check_range(self, "", 0, 2**31 - 1, "steps", "epochs", "seed")
        _check_range(self, "", 0, math.inf, "log_every", "eval_every", "save_every")
        _check_range(self, "", 1, math.inf, "batch_size", "rows_per_accelerator", "rows_on_cpu")
        _check_range(self, "", 4, math.inf, "seq_len")
        _check_range(self, "", 0, 0.5, "eval_fraction")
        if self.steps is not None and self.epochs is not None:
            raise UserError("--steps and --epochs both set the length of the run; give only one.")


PRESETS = {
    # Two CPU cores, about two minutes, nothing to download.
    "bart_tiny": Config(
        preset="bart_tiny",
        tokenizer="bpe:1024",
        eval_fraction=0.05,
        steps=2000,
        rows_per_accelerator=16,
        rows_on_cpu=16,
        seq_len=48,
        eval_every=250,
        save_every=500,
        model=ModelConfig(
            width=64,
            heads=4,
            mlp_width=256,
            encoder_layers=2,
            decoder_layers=2,
            dropout=0.0,
            # From 0.02, attention this narrow stays flat, and the decoder ignores its source.
            init_std=0.1,
        ),
        optim=OptimConfig(lr=5e-3, warmup_steps=50),
    ),
    # 139M parameters: the shape of facebook/bart-base.
    "bart_base": Config(preset="bart_base", epochs=12, model=ModelConfig(vocab_size=50265)),
    # 406M parameters: the shape of facebook/bart-large, which has the same tokenizer.
    "bart_large": Config(
        preset="bart_large",
        epochs=12,
        rows_per_accelerator=32,
        rows_on_cpu=2,
        model=ModelConfig(
            vocab_size=50265,
            width=1024,
            heads=16,
            mlp_width=4096,
            encoder_layers=12,
            decoder_layers=12,
        ),
        optim=OptimConfig(lr=1e-4, warmup_steps=4000),
    ),
}

# Where --optim.name picks another optimizer than the preset's, its settings start from these.
OPTIMIZERS = {
    "adamw": OptimConfig(),
    "sgd_agc": OptimConfig(
        name="sgd_agc", lr=0.03, schedule="constant", warmup_steps=0, weight_decay=0, clip_norm=0
    ),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see --help.")


def _defaults(args: Sequence[str] | None) -> Config:
    """The preset, without the choices that a given flag makes stale."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    for flag in ("--preset", "--steps", "--epochs", "--tokenizer"):
        parser.add_argument(flag)
    parser.add_argument("--optim.name", dest="optimizer")
    parser.add_argument("-h", "--help", action="store_true")
    given, _ = parser.parse_known_args(args)

    if given.help and given.preset is None:
        return PRESETS["bart_base"]
    if given.preset not in PRESETS:
        cause = f"there is no preset {given.preset!r}" if given.preset else "--preset is missing"
        raise UserError(f"{cause}; choose one of {', '.join(PRESETS)}.")
    cfg = PRESETS[given.preset]
    if given.steps or given.epochs:
        cfg = replace(cfg, steps=None, epochs=None)
    if given.tokenizer not in (None, cfg.tokenizer):
        cfg = replace(cfg, model=replace(cfg.model, vocab_size=0))
    if given.optimizer in OPTIMIZERS and given.optimizer != cfg.optim.name:
        cfg = replace(cfg, optim=OPTIMIZERS[given.optimizer])
    return cfg


def parse_args(args: Sequence[str] | None = None) -> Config:
    """The config that a command line asks for."""
    import tyro

    return tyro.cli(Config, args=args, default=_defaults(args))
