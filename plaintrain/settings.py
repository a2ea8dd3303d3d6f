"""Every setting, and the checks on it. config.py has the presets.

Each field is a flag, and the comment above it is that flag's help text. The class that declares it
is its role, from which follows whether it defines a run, comes from --init or goes into an export.
A new setting's default must be the behaviour without it, since that changes no run's name.
"""

import math
import re
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, get_args

import tyro


class UserError(Exception):
    """Something the user can mend. The command line prints it without a traceback."""


_Matrix = Literal["q", "k", "v", "out", "gate", "up", "down"]


def flag_named(name: str) -> Any:
    return tyro.conf.arg(name=name, prefix_name=False)


def require(theirs: dict[str, Any], key: str, *allowed: object) -> Any:
    """`theirs[key]`, of another library's settings, if it is one of those `allowed`."""
    if (value := theirs.get(key)) not in allowed:
        choices = " or ".join(map(repr, allowed))
        raise UserError(f"has {key} = {value!r:.200}, and plaintrain can only compute {choices}")
    return value


def check_range(section: object, prefix: str, low: float, high: float, *names: str) -> None:
    for name in names:
        value, flag = getattr(section, name), f"--{prefix}{name.replace('_', '-')}"
        flag = flag.replace("model.lora-", "lora.")
        if isinstance(value, int) and abs(value) >= 2**63:
            raise UserError(f"{flag} is too large; give a number of fewer than 19 digits.")
        if value not in (None, "epoch") and not (math.isfinite(value) and low <= value <= high):
            allowed = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise UserError(f"{flag} is {value}; it must be {allowed}.")


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What a trained model computes. It is exported with the weights, and --init brings it."""

    # Rows of the embedding table; 0 takes the tokenizer's size.
    vocab_size: int = 0
    # Width of the residual stream.
    width: int = 768
    # Attention heads.
    heads: int = 12
    # Width of each; 0 is the model's over the heads.
    head_width: int = 0
    # Heads of keys and values, each shared by a group of query heads; 0 gives each its own.
    kv_heads: int = 0
    # Hidden width of each MLP or expert.
    mlp_width: int = 3072
    # Blocks in the encoder. With none, the model is a decoder that predicts the next token.
    encoder_layers: int = 6
    # Blocks in the decoder.
    decoder_layers: int = 6
    # The longest possible row, and the length of learned position tables.
    max_positions: int = 1024

    # LayerNorm or RMSNorm.
    norm: Literal["layer", "rms"] = "layer"
    # post: after each sum and on the embeddings. pre: before each branch and at the end.
    norm_place: Literal["post", "pre"] = "post"
    # Added to the variance in a norm.
    norm_eps: float = 1e-5
    # The MLP's activation. gelu_tanh is GPT-2's approximation; swiglu adds a gate matrix.
    activation: Literal["gelu", "gelu_tanh", "swiglu"] = "gelu"
    # Biases in attention, MLPs and LayerNorms. Experts have none.
    biases: bool = True
    # Biases on queries, keys and values even where there are no others.
    qkv_biases: bool = False
    # An RMSNorm on each head's queries and keys.
    qk_norm: bool = False
    # Cross-attention takes each key from the source's place before its value, which makes copying
    # quick to learn. transformers has no such model.
    shifted_keys: bool = False
    # A token sees only those that are fewer places away than this; 0 is all.
    window: int = 0
    # Use the embedding table as the output head.
    tie_embeddings: bool = True
    # A learned table of positions, or rotary embeddings (RoPE).
    positions: Literal["learned", "rope"] = "learned"
    # RoPE: the base of the frequencies.
    rope_base: float = 10_000.0
    # RoPE: linear slows all frequencies by --model.rope-factor, llama3 and yarn only the low ones.
    rope_scaling: Literal["none", "linear", "llama3", "yarn"] = "none"
    # RoPE: how much a scaling slows the frequencies.
    rope_factor: float = 1.0
    # llama3 and yarn: the row length that the model had before it.
    rope_original_positions: int = 8192
    # llama3 and yarn: a frequency with fewer turns than this in that length is slowed in full.
    rope_low_turns: float = 1.0
    # llama3 and yarn: a frequency with more turns than this in that length is kept; 32 for yarn.
    rope_high_turns: float = 4.0
    # yarn: a factor on queries and keys; 0 is 1 + ln(--model.rope-factor) / 10.
    rope_gain: float = 0.0
    # Experts in place of each MLP; 0 is a plain MLP.
    experts: int = 0
    # Experts that each token goes to.
    experts_per_token: int = 2
    # Where several model types of transformers compute this model, the one to export it as.
    exported_as: str = ""

    # Codes that pictures and video are spelled in, with an embedding and a head of their own. The
    # next two ids end a frame and a clip. 0 is text only. A codebook beside --data overrules it.
    vision_codes: int = 0
    # Codes in a frame. A codebook beside --data overrules it too.
    frame_codes: int = 256

    # Side of the square that pictures are resized to. 0 is a model without an image encoder.
    image_size: int = 0
    # Channels in each stage of the image encoder. The next six also have a number for each stage.
    image_widths: tuple[int, ...] = (128, 256, 512, 1024)
    # Layers, each of which attends in windows and then across channels.
    image_depths: tuple[int, ...] = (1, 1, 9, 1)
    # Heads of the attention in windows.
    image_heads: tuple[int, ...] = (4, 8, 16, 32)
    # Groups of the attention across channels.
    image_groups: tuple[int, ...] = (4, 8, 16, 32)
    # Side of the convolution that opens the stage.
    image_kernels: tuple[int, ...] = (7, 3, 3, 3)
    # Its stride.
    image_strides: tuple[int, ...] = (4, 2, 2, 2)
    # Its padding.
    image_paddings: tuple[int, ...] = (3, 1, 1, 1)
    # Side of a window.
    image_window: int = 12
    # The most rows and columns that the last stage may have.
    image_positions: int = 50
    # Subtracted from red, green and blue, which run from 0 to 1.
    image_mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    # What they are then divided by.
    image_std: tuple[float, float, float] = (0.229, 0.224, 0.225)


@dataclass(frozen=True, kw_only=True)
class ModelRecipe:
    """How a model is trained. It defines a run, and stays the preset's under --init."""

    # Train all but the image encoder. Its projector still learns.
    freeze_image_encoder: bool = False
    # How often the image encoder's last block skips a branch. It falls to 0 towards the first.
    drop_path: float = 0.1
    # Weight of the experts' load-balancing loss.
    load_balance_weight: float = 0.01
    # Dropout on the embeddings and on the output of every attention and MLP.
    dropout: float = 0.1
    # Standard deviation of fresh matrices and embeddings.
    init_std: float = 0.02
    # muP: each matrix starts and learns as if it had this many inputs, so that the best rate of a
    # narrow model is that of a wide one; 0 is off.
    mup_width: int = 0

    # Freeze the model, and train adapters of this rank beside its matrices; 0 trains it all.
    lora_rank: Annotated[int, flag_named("lora.rank")] = 0
    # An adapter's output is scaled by this over the rank; 0 is the rank.
    lora_alpha: Annotated[float, flag_named("lora.alpha")] = 0.0
    # The matrices of each block that get one, where it has them.
    lora_targets: Annotated[tuple[_Matrix, ...], flag_named("lora.targets")] = get_args(_Matrix)
    # The type that the frozen matrices and embeddings are held in.
    lora_base: Annotated[Literal["fp32", "bf16"], flag_named("lora.base")] = "fp32"
    # Ids whose rows of the head learn too. Without it, the control tokens that the base never said.
    lora_tokens: Annotated[tuple[int, ...], flag_named("lora.tokens")] = ()


@dataclass(frozen=True, kw_only=True)
class ModelFree:
    """How the arithmetic is laid out. It leaves the result alone, and may change on a resume."""

    # What the backward pass computes again instead of storing. light: all but the products with
    # weights and attention. full: whole blocks, for the least memory and about a third more
    # arithmetic. auto: as little as the device's memory allows.
    remat: Literal["auto", "none", "light", "full"] = "auto"
    # Always unroll the layers, or never. That is slower to compile than a scan, and copies less.
    unroll: bool = False
    # Unroll them where it pays: with fused attention, without FSDP, and with memory to spare.
    unroll_if_fused: bool = True
    # Tokens whose logits exist at once on a device; 0 goes by the device's memory.
    loss_chunk: int = 0
    # A longer row's attention is computed in tiles of this many queries and keys.
    attention_block: int = 512
    # A longer row goes through the MLP this many tokens at a time, and of its layers only the input
    # and attention's output are stored.
    mlp_chunk: int = 4096


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ModelFree, ModelRecipe, Architecture):
    """The network. With --init, the architecture comes from the loaded model."""

    def __post_init__(self) -> None:
        check = partial(check_range, self, "model.")
        check(1, math.inf, "width", "heads", "mlp_width", "decoder_layers")
        check(1, math.inf, "rope_base", "rope_factor", "rope_original_positions")
        check(0, math.inf, "vocab_size", "kv_heads", "encoder_layers", "max_positions", "experts")
        check(0, math.inf, "init_std", "norm_eps", "load_balance_weight")
        check(0, math.inf, "rope_gain", "mup_width")
        check(1e-6 * (self.rope_scaling == "yarn"), math.inf, "rope_low_turns")
        check(self.rope_low_turns + 1e-6, math.inf, "rope_high_turns")
        check(1, self.experts or math.inf, "experts_per_token")
        check(0, math.inf, "image_size", "vision_codes", "loss_chunk")
        check(1, math.inf, "image_window", "image_positions", "frame_codes")
        check(1, math.inf, "attention_block", "mlp_chunk")
        check(0, 0.99, "dropout", "drop_path")
        check(0, 2**31 - 1, "head_width", "window", "lora_rank", "lora_alpha")
        if not self.lora_rank and (self.lora_alpha or self.lora_tokens or self.lora_base != "fp32"):
            raise UserError("the other --lora flags need a --lora.rank.")
        if not all(0 <= id < (self.vocab_size or math.inf) for id in self.lora_tokens):
            raise UserError("--lora.tokens has an id that the model lacks.")
        for part, whole in [("kv_heads", "heads")] + [("heads", "width")] * (not self.head_width):
            if getattr(self, whole) % (getattr(self, part) or 1):
                raise UserError(
                    f"--model.{part.replace('_', '-')} {getattr(self, part)} does not divide "
                    f"--model.{whole} {getattr(self, whole)}; change one of them."
                )
        if self.positions == "rope" and self.head_size % 2:
            raise UserError(
                "RoPE needs heads of even width; change --model.heads or --model.width."
            )
        if self.rope_scaling == "none" and self.rope_factor != 1:
            raise UserError("--model.rope-factor needs a --model.rope-scaling.")
        if self.vision_codes and self.encoder_layers:
            raise UserError("--model.vision-codes needs a decoder; give --model.encoder-layers 0.")
        if self.shifted_keys and not self.encoder_layers:
            raise UserError("--model.shifted-keys needs an encoder; give --model.no-shifted-keys.")
        if self.image_size:
            self._check_image_encoder()

    def _check_image_encoder(self) -> None:
        if not self.encoder_layers:
            raise UserError("--model.image-size needs --model.encoder-layers to read the picture.")
        stages = len(self.image_widths) or 1
        for name in ("widths", "depths", "heads", "groups", "kernels", "strides", "paddings"):
            values, least = getattr(self, f"image_{name}"), int(name != "paddings")
            if len(values) != stages or min(values) < least:
                raise UserError(
                    f"--model.image-{name} needs a number of {least} or more for each of the "
                    f"{stages} stages of --model.image-widths."
                )
        parts = zip(self.image_widths, self.image_heads, self.image_groups, strict=True)
        if any(width % math.lcm(2, heads, groups) for width, heads, groups in parts):
            raise UserError(
                "each of --model.image-widths must be even, and divide by its --model.image-heads "
                "and its --model.image-groups."
            )
        if not all(map(math.isfinite, self.image_mean + self.image_std)) or 0 in self.image_std:
            raise UserError(
                "--model.image-mean and --model.image-std must be finite, the std not 0."
            )
        if not 1 <= (side := self.image_sides[-1]) <= self.image_positions:
            raise UserError(
                f"--model.image-size {self.image_size} ends as {side} rows, and the "
                f"model has positions for 1 to {self.image_positions}; change the size."
            )
        if self.image_tokens + 3 > self.max_positions:
            raise UserError(
                f"--model.image-size {self.image_size} makes {self.image_tokens} tokens, too many "
                f"for the model's {self.max_positions} positions; lower it."
            )

    @property
    def head_size(self) -> int:
        """The width of a head."""
        return self.head_width or self.width // self.heads

    @property
    def vision_vocab_size(self) -> int:
        """Rows of the vision tables: the codes and the two ends, up to a multiple of 256."""
        return math.ceil((self.vision_codes + 2) / 256) * 256 if self.vision_codes else 0

    @property
    def image_sides(self) -> list[int]:
        """Rows, and columns, of each stage of the image encoder."""
        stages = self.image_kernels, self.image_strides, self.image_paddings
        sides = [self.image_size]
        for kernel, stride, padding in zip(*stages, strict=True) if self.image_size else ():
            sides.append((sides[-1] + 2 * padding - kernel) // stride + 1)
        return sides[1:]

    @property
    def image_tokens(self) -> int:
        """How many places of a source its picture takes."""
        return self.image_sides[-1] ** 2 + 1 if self.image_size else 0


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
        check_range(self, "noise.", 0, 1, "mask_rate", "permute_rate")
        check_range(self, "noise.", 0.1, 10**9, "mean_span")


@dataclass(frozen=True, kw_only=True)
class OptimConfig:
    """The optimizer and its learning rate."""

    # adafactor and muon keep the preset's other settings, and lion takes a fifth of its rate.
    # sgd_agc runs at a constant 0.03, without warm-up, weight decay or global clipping.
    name: Literal["adamw", "sgd_agc", "lion", "adafactor", "muon"] = "adamw"
    # Peak learning rate.
    lr: float = 3e-4
    # What the rate does after the warm-up. wsd holds it, then lowers it linearly.
    schedule: Literal["cosine", "constant", "linear", "inverse_sqrt", "wsd"] = "cosine"
    # Updates over which the rate climbs to its peak.
    warmup_steps: int = 1000
    # cosine, linear and wsd: the rate of the last update, as a share of the peak.
    final_lr_ratio: float = 0.1
    # wsd: the share of the run over which the rate falls.
    decay_fraction: float = 0.2
    # Decoupled weight decay on matrices and embeddings, never on norms and biases.
    weight_decay: float = 0.01
    # Clip the gradient to this global norm; 0 is off.
    clip_norm: float = 1.0
    # adamw, lion, and muon's Adam part: decay of the first moment.
    beta1: float = 0.9
    # adamw and muon's Adam part: decay of the second moment. lion: of the momentum that it keeps.
    beta2: float = 0.98
    # adamw and muon's Adam part: added to the root of the second moment.
    eps: float = 1e-8
    # sgd_agc: the most that a unit's gradient norm may be, as a share of its weight norm.
    agc_clip: float = 0.1
    # sgd_agc: the least that a unit's weight norm counts for.
    agc_eps: float = 1e-3
    # muon: decay of the matrices' momentum.
    muon_momentum: float = 0.95
    # fp16: the loss scale to start from. It halves at each overflow.
    loss_scale: float = 65536.0
    # fp16: updates without an overflow after which the loss scale doubles.
    loss_scale_interval: int = 2000
    # adamw with --gradient-release: micro-batches that each go into Adam's moments before the
    # weights move once. This only approximates --accum, and so changes the result.
    accum: int = 1

    def __post_init__(self) -> None:
        check_range(self, "optim.", 0, math.inf, "lr", "weight_decay")
        check_range(self, "optim.", 0, 10**9, "warmup_steps")
        check_range(self, "optim.", 0, math.inf, "clip_norm", "eps", "agc_clip", "agc_eps")
        check_range(self, "optim.", 0, 1, "final_lr_ratio", "decay_fraction")
        check_range(self, "optim.", 0, 0.999999, "beta1", "beta2", "muon_momentum")
        check_range(self, "optim.", 1, 1e30, "loss_scale")
        check_range(self, "optim.", 1, 2**31 - 1, "loss_scale_interval", "accum")


@dataclass(frozen=True, kw_only=True)
class MeshConfig:
    """How the devices share the work. Each group of seq x tensor devices takes its own rows."""

    # Devices that split one copy of the weights, gradients and optimizer state; 0 is all that
    # the next two leave.
    fsdp: int = 1
    # Devices that split each row of a decoder, and attend around a ring.
    seq: int = 1
    # Devices that split each layer's heads and MLP width, and add up their results.
    tensor: int = 1

    def __post_init__(self) -> None:
        check_range(self, "mesh.", 0, math.inf, "fsdp")
        check_range(self, "mesh.", 1, math.inf, "seq", "tensor")


@dataclass(frozen=True, kw_only=True)
class HostsConfig:
    """Several processes in one run. A TPU pod and SLURM need none of these."""

    # ADDRESS:PORT at which host 0 waits for the others.
    coordinator: str | None = None
    # How many hosts there are. 1 keeps this one alone, on a pod or under SLURM too.
    count: int | None = None
    # Which of them this is, from 0.
    index: int | None = None

    def __post_init__(self) -> None:
        check_range(self, "hosts.", 1, math.inf, "count")
        check_range(self, "hosts.", 0, (self.count or math.inf) - 1, "index")
        missing = [self.coordinator, self.count, self.index].count(None)
        if self.count != 1 and 0 < missing < 3:
            raise UserError("give all of --hosts.coordinator, --hosts.count and --hosts.index.")
        if self.coordinator is not None and not re.fullmatch(r"[^/]+:\d{1,5}", self.coordinator):
            raise UserError(f"--hosts.coordinator is {self.coordinator!r}; give ADDRESS:PORT.")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What defines a run: to change any of it makes another."""

    # The recipe that the other flags change: bart_tiny, bart_base, bart_large, bart_fast_tiny,
    # bart_fast, gpt_tiny, gpt2_small, gpt_fast_tiny, gpt_fast, llama_tiny, llama_1b, llama_7b,
    # llama_70b, moe_tiny, mixtral_8x7b, lwm_tiny, lwm_7b, finetune, florence_tiny, florence2_base
    # or florence2_large.
    preset: str = "custom"
    # Text to train on: .txt, .jsonl, .json, .csv, .tsv, .parquet or .arrow (packed too), folders,
    # globs, gs://BUCKET/PATH, hf://datasets/OWNER/NAME/PATH or "wikipedia"; or .bin token files.
    # Records with a source and a target are pairs, and those with messages conversations. A model
    # with an image encoder takes a folder of pictures with .txt captions, or a .jsonl that names
    # them. One with vision codes takes LWM's .jsonl, which prepare.py makes. Without it, a
    # full-size text preset on an accelerator downloads a corpus, and any other run has a sample.
    data: tuple[str, ...] = ()
    # For each entry of --data, its share of the rows. Without them, all are one corpus.
    data_weights: tuple[float, ...] = ()
    # What a control token such as </s> or <|im_start|> becomes where the data spells it.
    control_tokens: Literal["text", "ids"] = "text"
    # Text to evaluate on. Without it, the validation split of --data, or else some documents.
    eval_data: tuple[str, ...] = ()
    # Share held out when there is no --eval-data, up to a million tokens or 2,000 examples.
    eval_fraction: float = 0.02
    # The field or column that holds the text.
    text_field: str = "text"
    # The field that holds a pair's source, in records that lack --text-field.
    source_field: str = "source"
    # The field that holds a pair's target.
    target_field: str = "target"
    # The prompt of pictures that have none of their own: a task such as <OCR>, or any text.
    prompt: str = "<CAPTION>"
    # The most frames of a clip, chosen evenly from its first to its last; 0 keeps all.
    max_frames: int = 0
    # What a document is in a .txt file. auto: a paragraph if it has blank lines, else a line.
    txt_document: Literal["auto", "paragraph", "line", "file"] = "auto"
    # A hub name, a folder or tokenizer.json, "bytes", or "bpe:SIZE" to train one on --data.
    tokenizer: str = "facebook/bart-base"
    # Take the architecture, weights and tokenizer from this hub name, folder, run or RUN@STEP.
    init: str | None = None
    # Start from a checkpoint of this RUN or RUN@STEP, with its optimizer state and its step.
    # Without --preset, the settings are that run's.
    branch: str | None = None
    # Rows in one update, over all devices and micro-batches. Without it, one of the next two.
    batch_size: int | None = None
    # Without --batch-size, rows for each TPU chip or GPU, or for each group that shares its rows.
    rows_per_accelerator: int = 80
    # Rows on a CPU when there is no --batch-size.
    rows_on_cpu: int = 4
    # Tokens in a row.
    seq_len: int = 256
    # Put several pairs or conversations in a row; they cannot see each other. Fill rows of text to
    # denoise to 99% instead of 94%, by cutting inside words.
    pack: bool = False
    # Type of the computation; weights stay float32. auto: bf16 on accelerators, fp16 on a GPU
    # that lacks it, and fp32 on a CPU.
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16"] = "auto"
    # Seeds the weights, the order of the rows, the noise and the dropout.
    seed: int = 0

    model: ModelConfig = ModelConfig()
    noise: NoiseConfig = NoiseConfig()
    optim: OptimConfig = OptimConfig()


@dataclass(frozen=True, kw_only=True)
class Free:
    """What may change on a resume."""

    # The run's folder, local or gs://BUCKET/PATH. Without it, runs/PRESET-HASH, from the settings
    # that define the run. Alone, it resumes that run with its own settings.
    out: str | None = None
    # Length of the run in updates; 0 only evaluates.
    steps: int | None = None
    # Length of the run in passes over the data.
    epochs: int | None = None
    # Length of the run in target tokens, such as 1e10.
    tokens: float | None = None
    # Micro-batches that an update is computed in. More take less memory, for the same result.
    accum: int = 1
    # Update each layer as soon as its gradient exists: less memory, for the same result.
    gradient_release: bool = False
    # auto: splash on TPU v4 and later, cuDNN on a GPU, each where the precision and the shapes
    # allow, else XLA's operations. On a CPU, splash is interpreted, which is slow.
    attention: Literal["auto", "xla", "splash"] = "auto"
    # Updates between training rows in the metrics; 0 logs only the first and the last.
    log_every: int = 10
    # Updates between evaluations, or "epoch"; 0 evaluates only at the start and the end.
    eval_every: int | Literal["epoch"] = 1000
    # Updates between checkpoints, or "epoch"; 0 saves only the best and the last.
    save_every: int | Literal["epoch"] = 1000
    # Also save every so many updates, and keep those checkpoints; 0 keeps none of the kind.
    keep_every: int = 0
    # Keep the checkpoint with the lowest held-out loss, and export it rather than the last.
    keep_best: bool = True
    # Stop after this many evaluations in a row without a lower held-out loss; 0 never does.
    patience: int = 0
    # Held-out examples to generate for and show at each evaluation.
    predictions: int = 3
    # Files of questions to score at each evaluation: {"context", "choices", "answer"} or
    # {"context", "target"} in each record.
    benchmarks: tuple[str, ...] = ()
    # Do not train: compile the step for a TPU such as v4-32 or v5e:4x4, or for N GPUs as h100:N,
    # and print its memory and duration. This needs no accelerator, only the extra [tpu] or [cuda].
    plan: str | None = None
    # Do not train: verify gradients, generation, checkpoints and exports on these devices, with
    # this model's shapes and very few layers. It takes a few minutes and reads no data.
    check: bool = False
    # Do not train: print the rows of this update, each document with its file and record.
    show_batch: int | None = None

    # The flags that were given with the preset's own value. They overrule --init as any other does.
    repeated: tyro.conf.Suppress[tuple[str, ...]] = ()

    mesh: MeshConfig = MeshConfig()


@dataclass(frozen=True, kw_only=True)
class PerHost:
    """What may change on a resume, and differ between the hosts of a run too."""

    # For token stores and compiled steps. Without it, $PLAINTRAIN_CACHE or ~/.cache/plaintrain.
    # Hosts that share it, on a disk or as gs://BUCKET/PATH, divide the tokenising.
    cache_dir: str | None = None
    # Processes that build batches; with 0, a thread does. Without it, on an accelerator, one for
    # each core but the first, up to 32.
    data_workers: int | None = None
    # Also log to Weights & Biases. Only "online" can ask for a login.
    wandb: Literal["disabled", "offline", "online"] = "disabled"
    # Its project there. Without it, $WANDB_PROJECT or "plaintrain".
    wandb_project: str | None = None
    # Keep a device memory profile in OUT/jax-smi for the jax-smi viewer.
    jax_smi: bool = True
    # Trace this many updates, after the first two of this start, into OUT/profile.
    profile: int = 0
    # Keep compiled steps, so that a restart does not compile again. They go into the cache, or into
    # OUT/compiled if the run is in a bucket or has several hosts.
    compilation_cache: bool = True

    hosts: HostsConfig = HostsConfig()


@dataclass(frozen=True, kw_only=True)
class Config(PerHost, Free, Recipe):
    """Train a transformer. The same command again resumes the run."""

    def __post_init__(self) -> None:
        check_range(self, "", 0, 2**31 - 1, "steps", "epochs", "seed")
        check_range(self, "", 0, math.inf, "tokens", "log_every", "eval_every", "save_every")
        check_range(self, "", 1, 2**20, "batch_size", "rows_per_accelerator", "rows_on_cpu")
        check_range(self, "", 1, math.inf, "accum")
        check_range(self, "", 0, math.inf, "patience", "predictions", "max_frames", "profile")
        check_range(self, "", 0, math.inf, "keep_every", "show_batch")
        check_range(self, "", 0, 1024, "data_workers")
        check_range(self, "", 4, 2**30, "seq_len")
        check_range(self, "", 0, 0.5, "eval_fraction")
        if [self.steps, self.epochs, self.tokens].count(None) < 2:
            raise UserError("--steps, --epochs and --tokens each set the length; give only one.")
        if [self.plan is not None, self.check, self.show_batch is not None].count(True) > 1:
            raise UserError("give only one of --plan, --check and --show-batch.")
        if weights := self.data_weights:
            if len(weights) != len(self.data):
                counts = f"{len(weights)} numbers, and --data {len(self.data)} entries"
                raise UserError(f"--data-weights has {counts}; give one for each, and quote globs.")
            if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
                raise UserError("--data-weights must be 0 or more, and not all 0.")
        if self.optim.accum > 1 and not (self.gradient_release and self.optim.name == "adamw"):
            raise UserError("--optim.accum needs --gradient-release and adamw; else give --accum.")
        has_no_mup = self.model.norm_place == "post" or self.optim.name in ("muon", "sgd_agc")
        if self.model.mup_width and has_no_mup:
            raise UserError(
                "--model.mup-width needs --model.norm-place pre, and adamw, lion or adafactor."
            )
        if self.gradient_release:
            self._check_release()

    @property
    def is_idle(self) -> bool:
        """Whether the run is to make no update."""
        return 0 in (self.steps, self.epochs, self.tokens)

    def only_evaluates(self, has_begun: bool) -> bool:
        """Whether it is about the model of --init alone."""
        return self.is_idle and bool(self.init) and not (self.data or self.branch or has_begun)

    @property
    def micro_batches(self) -> int:
        """The parts that a batch goes through in. At most one of the two settings is above 1."""
        return self.accum * self.optim.accum

    def _check_release(self) -> None:
        name, whole = self.optim.name, "needs the whole gradient before any update"
        conflicts = {
            f"global clipping, which {whole}; give --optim.clip-norm 0": self.optim.clip_norm > 0,
            f"fp16's loss scaling, which {whole}; give --precision bf16": self.precision == "fp16",
            "--accum, which adds up whole gradients; give --optim.accum": self.accum > 1,
        }
        if name not in ("adamw", "lion"):
            why = "where it would take norms of shards; give"
            conflicts[f"{name} under FSDP, {why} --mesh.fsdp 1"] = self.mesh.fsdp != 1
            conflicts[f"{name} on split layers, {why} --mesh.tensor 1"] = self.mesh.tensor > 1
        if found := [conflict for conflict, present in conflicts.items() if present]:
            raise UserError(f"--gradient-release cannot work with {', nor with '.join(found)}.")


if roleless := [*Config.__annotations__, *ModelConfig.__annotations__]:
    raise TypeError(f"{roleless[0]} has no role; declare it in one of the classes that give one.")
