"""Every setting, and the checks on its value. config.py has the presets.

Each field is a flag, and the comment above the field is that flag's help text. The class that
declares a setting gives it its role: whether it defines a run, comes from --init or is exported.
A new setting's default must keep the old behavior, so that no run's name changes.
"""

import math
import re
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, get_args

import tyro


class UserError(Exception):
    """An error that the user can fix. The command line prints it without a traceback."""


_Matrix = Literal["q", "k", "v", "out", "gate", "up", "down"]


def flag_named(name: str) -> Any:
    """Return an annotation that gives a field the flag --`name`, without its section's prefix."""
    return tyro.conf.arg(name=name, prefix_name=False)


def require(theirs: dict[str, Any], key: str, *allowed: object) -> Any:
    """Return `theirs[key]` from another library's settings. Raise unless it is `allowed`."""
    value = theirs.get(key)
    if value not in allowed:
        choices = " or ".join(map(repr, allowed))
        raise UserError(f"has {key} = {value!r:.200}, and plaintrain can only compute {choices}")
    return value


def check_range(section: object, prefix: str, low: float, high: float, *names: str) -> None:
    """Raise unless each named setting of `section` lies between `low` and `high`, inclusive."""
    for name in names:
        value = getattr(section, name)
        flag = f"--{prefix}{name.replace('_', '-')}".replace("model.lora-", "lora.")
        if isinstance(value, int) and abs(value) >= 2**63:
            raise UserError(f"{flag} is too large; give a number of fewer than 19 digits.")
        if value not in (None, "epoch") and not (math.isfinite(value) and low <= value <= high):
            allowed = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise UserError(f"{flag} is {value}; it must be {allowed}.")


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The settings that define a model's function. They are exported, and --init loads them."""

    # Vocabulary size. 0 takes the tokenizer's size.
    vocab_size: int = 0
    # Hidden size: the width of the residual stream.
    width: int = 768
    # Number of attention heads.
    heads: int = 12
    # Head dimension. 0 means the hidden size divided by the number of heads.
    head_width: int = 0
    # Number of key/value heads, for grouped-query attention. 0 means one for each query head.
    kv_heads: int = 0
    # Intermediate size of each MLP or expert.
    mlp_width: int = 3072
    # Number of encoder layers. With 0, the model is a decoder that predicts the next token.
    encoder_layers: int = 6
    # Number of decoder layers.
    decoder_layers: int = 6
    # Maximum sequence length, which is also the length of a learned position table.
    max_positions: int = 1024

    # LayerNorm or RMSNorm.
    norm: Literal["layer", "rms"] = "layer"
    # post normalizes the embeddings and each residual sum. pre normalizes each sublayer's input and
    # the last layer's output.
    norm_place: Literal["post", "pre"] = "post"
    # The epsilon that a norm adds to the variance.
    norm_eps: float = 1e-5
    # The MLP's activation. gelu_tanh is GPT-2's approximation, and swiglu adds a gate matrix.
    activation: Literal["gelu", "gelu_tanh", "swiglu"] = "gelu"
    # Use biases in attention, MLPs and LayerNorms. Experts never have biases.
    biases: bool = True
    # Use biases on queries, keys and values, even if the model has no other biases.
    qkv_biases: bool = False
    # Apply RMSNorm to each head's queries and keys.
    qk_norm: bool = False
    # In cross-attention, take each key from the source token before its value's token, which makes
    # copying quick to learn. transformers has no such model.
    shifted_keys: bool = False
    # Sliding-window attention: a token sees only the tokens that are fewer than this many positions
    # away. 0 means no window.
    window: int = 0
    # Use the embedding table as the output head.
    tie_embeddings: bool = True
    # Learned position embeddings, or rotary embeddings (RoPE).
    positions: Literal["learned", "rope"] = "learned"
    # RoPE: the base of the frequencies (theta).
    rope_base: float = 10_000.0
    # RoPE: linear divides all frequencies by --model.rope-factor. llama3 and yarn divide only the
    # low frequencies.
    rope_scaling: Literal["none", "linear", "llama3", "yarn"] = "none"
    # RoPE: the factor by which scaling divides the frequencies.
    rope_factor: float = 1.0
    # llama3 and yarn: the model's original context length, before scaling.
    rope_original_positions: int = 8192
    # llama3 and yarn: a frequency with fewer rotations than this in the original context is divided
    # by the full factor.
    rope_low_turns: float = 1.0
    # llama3 and yarn: a frequency with more rotations than this in the original context is not
    # scaled. For yarn, the default is 32.
    rope_high_turns: float = 4.0
    # yarn: a multiplier on queries and keys. 0 means 1 + ln(--model.rope-factor) / 10.
    rope_gain: float = 0.0
    # Mixture of experts: the number of experts that replace each MLP. 0 means a dense MLP.
    experts: int = 0
    # Number of experts that each token is routed to.
    experts_per_token: int = 2
    # The transformers model type to export as, if several types compute this model.
    exported_as: str = ""

    # Number of vision codes, the tokens of images and video, which have their own embedding and
    # output head. The next two ids end a frame and a clip. 0 means text only. A codebook beside
    # --data overrides this.
    vision_codes: int = 0
    # Number of vision codes in a frame. A codebook beside --data overrides this.
    frame_codes: int = 256

    # Side of the square that images are resized to. 0 means that the model has no image encoder.
    image_size: int = 0
    # Number of channels in each stage of the image encoder.
    image_widths: tuple[int, ...] = (128, 256, 512, 1024)
    # Number of layers in each stage. A layer attends within windows and then across channels.
    image_depths: tuple[int, ...] = (1, 1, 9, 1)
    # Number of heads of window attention in each stage.
    image_heads: tuple[int, ...] = (4, 8, 16, 32)
    # Number of groups of channel attention in each stage.
    image_groups: tuple[int, ...] = (4, 8, 16, 32)
    # Kernel size of the convolution that starts each stage.
    image_kernels: tuple[int, ...] = (7, 3, 3, 3)
    # Stride of the convolution that starts each stage.
    image_strides: tuple[int, ...] = (4, 2, 2, 2)
    # Padding of the convolution that starts each stage.
    image_paddings: tuple[int, ...] = (3, 1, 1, 1)
    # Side of a window in the image encoder's window attention.
    image_window: int = 12
    # Maximum height and width of the last stage's feature map.
    image_positions: int = 50
    # The means to subtract from the red, green and blue values, which run from 0 to 1.
    image_mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    # The standard deviations to divide the red, green and blue values by, after that subtraction.
    image_std: tuple[float, float, float] = (0.229, 0.224, 0.225)


@dataclass(frozen=True, kw_only=True)
class ModelRecipe:
    """The settings for training a model. They define a run, and --init does not change them."""

    # Freeze the image encoder. Its projector still trains.
    freeze_image_encoder: bool = False
    # Stochastic depth: the probability that the image encoder's last block skips a sublayer. The
    # probability falls to 0 toward the first block.
    drop_path: float = 0.1
    # Weight of the experts' load-balancing loss.
    load_balance_weight: float = 0.01
    # Dropout on the embeddings and on the output of every attention and MLP sublayer.
    dropout: float = 0.1
    # Standard deviation of the initial matrices and embeddings.
    init_std: float = 0.02
    # muP's base width: each matrix is initialized and learns as if it had this many inputs, so the
    # best learning rate of a narrow model transfers to a wide model. 0 turns muP off.
    mup_width: int = 0

    # Freeze the model, and train LoRA adapters of this rank. 0 trains the whole model.
    lora_rank: Annotated[int, flag_named("lora.rank")] = 0
    # An adapter's output is scaled by alpha / rank. 0 sets alpha to the rank.
    lora_alpha: Annotated[float, flag_named("lora.alpha")] = 0.0
    # The matrices of each block that get an adapter, if the block has them.
    lora_targets: Annotated[tuple[_Matrix, ...], flag_named("lora.targets")] = get_args(_Matrix)
    # The dtype in which the frozen matrices and embeddings are held.
    lora_base: Annotated[Literal["fp32", "bf16"], flag_named("lora.base")] = "fp32"
    # Token ids whose rows of the output head are trained too. By default, these are the special
    # tokens among the targets that the base model has not learned to generate.
    lora_tokens: Annotated[tuple[int, ...], flag_named("lora.tokens")] = ()


@dataclass(frozen=True, kw_only=True)
class ModelFree:
    """The settings for speed and memory. They keep the result, and may change on a resume."""

    # Gradient checkpointing: what the backward pass recomputes instead of storing. light recomputes
    # everything except the matmuls with weights and attention. full recomputes whole blocks, for
    # the least memory and about a third more FLOPs. auto recomputes as little as memory allows.
    remat: Literal["auto", "none", "light", "full"] = "auto"
    # Always unroll the layers, or never. Unrolling compiles more slowly than a scan, but it copies
    # less.
    unroll: bool = False
    # Unroll the layers where that helps: with fused attention, without FSDP, and with spare memory.
    unroll_if_fused: bool = True
    # Number of tokens whose logits a device holds at once. 0 chooses by the device's memory.
    loss_chunk: int = 0
    # In a sequence longer than this, attention is computed in tiles of this many queries and keys.
    attention_block: int = 512
    # A sequence longer than this goes through the MLP in chunks of this many tokens, and each layer
    # stores only its input and attention's output.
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
        check(1e-6 if self.rope_scaling == "yarn" else 0.0, math.inf, "rope_low_turns")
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
        if self.kv_heads and self.heads % self.kv_heads:
            raise UserError(
                f"--model.kv-heads {self.kv_heads} does not divide --model.heads {self.heads}; "
                "change one of them."
            )
        if not self.head_width and self.width % self.heads:
            raise UserError(
                f"--model.heads {self.heads} does not divide --model.width {self.width}; "
                "change one of them."
            )
        if self.positions == "rope" and self.head_size % 2:
            raise UserError(
                "RoPE needs an even head dimension; change --model.heads or --model.width."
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
            raise UserError("--model.image-size needs --model.encoder-layers to read the image.")
        stages = len(self.image_widths) or 1
        for name in ("widths", "depths", "heads", "groups", "kernels", "strides", "paddings"):
            values = getattr(self, f"image_{name}")
            minimum = 0 if name == "paddings" else 1
            if len(values) != stages or min(values) < minimum:
                raise UserError(
                    f"--model.image-{name} needs a number of {minimum} or more for each of the "
                    f"{stages} stages of --model.image-widths."
                )
        parts = zip(self.image_widths, self.image_heads, self.image_groups, strict=True)
        if any(width % math.lcm(2, heads, groups) for width, heads, groups in parts):
            raise UserError(
                "each of --model.image-widths must be even, and divisible by its stage's "
                "--model.image-heads and --model.image-groups."
            )
        if not all(map(math.isfinite, self.image_mean + self.image_std)) or 0 in self.image_std:
            raise UserError(
                "--model.image-mean and --model.image-std must be finite, and the std nonzero."
            )
        side = self.image_sides[-1]
        if not 1 <= side <= self.image_positions:
            raise UserError(
                f"--model.image-size {self.image_size} gives a last feature map of {side} rows, "
                f"but the model has positions for 1 to {self.image_positions}; change the size."
            )
        if self.image_tokens + 3 > self.max_positions:
            raise UserError(
                f"--model.image-size {self.image_size} makes {self.image_tokens} tokens, too many "
                f"for the model's {self.max_positions} positions; lower it."
            )

    @property
    def head_size(self) -> int:
        """The head dimension."""
        return self.head_width or self.width // self.heads

    @property
    def vision_vocab_size(self) -> int:
        """The number of vision codes and their two end tokens, rounded up to a multiple of 256."""
        return math.ceil((self.vision_codes + 2) / 256) * 256 if self.vision_codes else 0

    @property
    def image_sides(self) -> list[int]:
        """The side of the square feature map in each stage of the image encoder."""
        if not self.image_size:
            return []
        stages = self.image_kernels, self.image_strides, self.image_paddings
        sides = [self.image_size]
        for kernel, stride, padding in zip(*stages, strict=True):
            sides.append((sides[-1] + 2 * padding - kernel) // stride + 1)
        return sides[1:]

    @property
    def image_tokens(self) -> int:
        """The number of positions that an image takes in the source."""
        return self.image_sides[-1] ** 2 + 1 if self.image_size else 0


@dataclass(frozen=True, kw_only=True)
class NoiseConfig:
    """The noise on the encoder's input. The defaults follow the BART paper."""

    # Fraction of the tokens that are masked.
    mask_rate: float = 0.3
    # Mean of a masked span's Poisson-distributed length, in words. An empty span inserts a <mask>.
    mean_span: float = 3.0
    # Fraction of the sentences that are shuffled among themselves. 0 keeps their order.
    permute_rate: float = 1.0

    def __post_init__(self) -> None:
        check_range(self, "noise.", 0, 1, "mask_rate", "permute_rate")
        check_range(self, "noise.", 0.1, 10**9, "mean_span")


@dataclass(frozen=True, kw_only=True)
class OptimConfig:
    """The optimizer and its learning rate."""

    # The optimizer. adafactor and muon keep the preset's other settings, and lion takes a fifth of
    # the preset's learning rate. sgd_agc uses a constant learning rate of 0.03, without warmup,
    # weight decay or global clipping.
    name: Literal["adamw", "sgd_agc", "lion", "adafactor", "muon"] = "adamw"
    # Peak learning rate.
    lr: float = 3e-4
    # The learning-rate schedule after the warmup. wsd (warmup-stable-decay) holds the peak, and
    # then decays linearly.
    schedule: Literal["cosine", "constant", "linear", "inverse_sqrt", "wsd"] = "cosine"
    # Number of steps over which the learning rate rises linearly to its peak.
    warmup_steps: int = 1000
    # cosine, linear and wsd: the learning rate of the last step, as a fraction of the peak.
    final_lr_ratio: float = 0.1
    # wsd: the fraction of the run over which the learning rate decays.
    decay_fraction: float = 0.2
    # Decoupled weight decay on matrices and embeddings. Norms and biases never decay.
    weight_decay: float = 0.01
    # Clip the gradient to this global norm. 0 turns clipping off.
    clip_norm: float = 1.0
    # adamw, lion, and muon's Adam part: the decay of the first moment.
    beta1: float = 0.9
    # adamw and muon's Adam part: the decay of the second moment. lion: the decay of the momentum.
    beta2: float = 0.98
    # adamw and muon's Adam part: the epsilon that is added to the root of the second moment.
    eps: float = 1e-8
    # sgd_agc: the maximum ratio of a unit's gradient norm to its weight norm.
    agc_clip: float = 0.1
    # sgd_agc: a lower bound on the weight norm in that ratio.
    agc_eps: float = 1e-3
    # muon: the decay of the matrices' momentum.
    muon_momentum: float = 0.95
    # fp16: the initial loss scale. The scale halves at each overflow.
    loss_scale: float = 65536.0
    # fp16: the loss scale doubles after this many steps without an overflow.
    loss_scale_interval: int = 2000
    # adamw with --gradient-release: the number of micro-batches whose gradients each go into Adam's
    # moments before the weights are updated once. This only approximates gradient accumulation
    # (--accum), so it changes the result.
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
    """How the devices share the work. Each group of seq x tensor devices has its own sequences."""

    # FSDP: the number of devices that shard one copy of the weights, gradients and optimizer state.
    # 0 takes all the devices that --mesh.seq and --mesh.tensor leave.
    fsdp: int = 1
    # Sequence parallelism: the number of devices that split each sequence of a decoder, using ring
    # attention.
    seq: int = 1
    # Tensor parallelism: the number of devices that split each layer's heads and MLP width.
    tensor: int = 1

    def __post_init__(self) -> None:
        check_range(self, "mesh.", 0, math.inf, "fsdp")
        check_range(self, "mesh.", 1, math.inf, "seq", "tensor")


@dataclass(frozen=True, kw_only=True)
class HostsConfig:
    """Multi-host training. A TPU pod and SLURM need none of these settings."""

    # The ADDRESS:PORT at which host 0 waits for the other hosts.
    coordinator: str | None = None
    # Number of hosts. 1 makes this host train alone, even on a pod or under SLURM.
    count: int | None = None
    # This host's index, counted from 0.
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
    """The settings that define a run. Changing any of them makes a different run."""

    # The default settings, which the other flags override: bart_tiny, bart_base, bart_large,
    # bart_fast_tiny, bart_fast, gpt_tiny, gpt2_small, gpt_fast_tiny, gpt_fast, llama_tiny,
    # llama_1b, llama_7b, llama_70b, moe_tiny, mixtral_8x7b, lwm_tiny, lwm_7b, finetune,
    # florence_tiny, florence2_base or florence2_large.
    preset: str = "custom"
    # The training data: .txt, .jsonl, .json, .csv, .tsv, .parquet or .arrow files (compressed or
    # not), folders, globs, gs://BUCKET/PATH, hf://datasets/OWNER/NAME/PATH, "wikipedia", or .bin
    # token files. Records with a source and a target are sequence-to-sequence data, and records
    # with messages are chat data. A model with an image encoder takes a folder of images with .txt
    # captions, or a .jsonl that names the images. A model with vision codes takes LWM's .jsonl,
    # which prepare.py makes. By default, a full-size text preset on an accelerator downloads a
    # corpus, and any other run uses sample data.
    data: tuple[str, ...] = ()
    # Mixture weights: for each entry of --data, its share of the sequences. By default, all entries
    # form one corpus.
    data_weights: tuple[float, ...] = ()
    # Whether a special token that is written in the data, such as </s> or <|im_start|>, is
    # tokenized as plain text or as its id.
    control_tokens: Literal["text", "ids"] = "text"
    # The validation set. By default, this is the validation split of --data, or else some of its
    # documents.
    eval_data: tuple[str, ...] = ()
    # Without --eval-data, the fraction of the data that is held out for validation, up to a million
    # tokens or 2,000 examples.
    eval_fraction: float = 0.02
    # The field or column that holds the text.
    text_field: str = "text"
    # The field that holds the source of a sequence-to-sequence record, which lacks --text-field.
    source_field: str = "source"
    # The field that holds the target of a sequence-to-sequence record.
    target_field: str = "target"
    # The prompt for images that have no prompt of their own: a task such as <OCR>, or any text.
    prompt: str = "<CAPTION>"
    # Maximum number of frames per clip, spaced evenly from the first to the last. 0 keeps them all.
    max_frames: int = 0
    # What counts as a document in a .txt file. auto means a paragraph if the file has blank lines,
    # and otherwise a line.
    txt_document: Literal["auto", "paragraph", "line", "file"] = "auto"
    # A hub name, a folder, a tokenizer.json, "bytes", or "bpe:SIZE" to train a tokenizer on --data.
    tokenizer: str = "facebook/bart-base"
    # Take the architecture, weights and tokenizer from this hub name, folder, run or RUN@STEP.
    init: str | None = None
    # Start from a checkpoint of this RUN or RUN@STEP, with its optimizer state and its step.
    # Without --preset, the settings also come from that run.
    branch: str | None = None
    # Global batch size: the sequences per step, over all devices and micro-batches. By default, it
    # follows from --rows-per-accelerator or --rows-on-cpu.
    batch_size: int | None = None
    # Without --batch-size, the per-device batch size on a TPU or GPU. Devices that split the same
    # sequences count as one device.
    rows_per_accelerator: int = 80
    # Without --batch-size, the batch size on a CPU.
    rows_on_cpu: int = 4
    # Sequence length, in tokens.
    seq_len: int = 256
    # Pack several sequence-to-sequence examples or chats into each sequence. They cannot attend to
    # each other. In denoising, fill sequences to 99% instead of 94%, by cutting inside words.
    pack: bool = False
    # The dtype of the computation. The weights stay in float32, so bf16 and fp16 are mixed
    # precision. auto means bf16 on accelerators, fp16 on a GPU without bf16, and fp32 on a CPU.
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16"] = "auto"
    # Seeds the weights, the order of the data, the noise and the dropout.
    seed: int = 0

    model: ModelConfig = ModelConfig()
    noise: NoiseConfig = NoiseConfig()
    optim: OptimConfig = OptimConfig()


@dataclass(frozen=True, kw_only=True)
class Free:
    """The settings that may change on a resume."""

    # The run's folder, local or gs://BUCKET/PATH. The default is runs/PRESET-HASH, with a hash of
    # the settings that define the run. Given alone, --out resumes that run with its own settings.
    out: str | None = None
    # Number of steps to train for. 0 only evaluates.
    steps: int | None = None
    # Number of passes over the data to train for.
    epochs: int | None = None
    # Token budget: the number of target tokens to train on, such as 1e10.
    tokens: float | None = None
    # Gradient accumulation: the number of micro-batches per step. More micro-batches need less
    # memory, and give the same result.
    accum: int = 1
    # Update each layer as soon as it has its gradient. This needs less memory, for the same result.
    gradient_release: bool = False
    # The attention kernel. auto uses splash on TPU v4 and later and cuDNN on a GPU, if the
    # precision and the shapes allow, and otherwise plain XLA. On a CPU, splash is interpreted,
    # which is slow.
    attention: Literal["auto", "xla", "splash"] = "auto"
    # Log the training metrics every this many steps. 0 logs only the first and the last step.
    log_every: int = 10
    # Steps between evaluations, or "epoch". 0 evaluates only at the start and the end.
    eval_every: int | Literal["epoch"] = 1000
    # Steps between checkpoints, or "epoch". 0 saves only the best and the last step.
    save_every: int | Literal["epoch"] = 1000
    # Also save a checkpoint every this many steps, and never delete it. 0 turns this off.
    keep_every: int = 0
    # Keep the checkpoint with the lowest validation loss, and export it instead of the last one.
    keep_best: bool = True
    # Early stopping: stop after this many consecutive evaluations without a lower validation loss.
    # 0 turns this off.
    patience: int = 0
    # Number of validation examples whose generated output is shown at each evaluation.
    predictions: int = 3
    # Files of benchmark questions to score at each evaluation. Each record has {"context",
    # "choices", "answer"} or {"context", "target"}.
    benchmarks: tuple[str, ...] = ()
    # Instead of training, compile the step for a TPU such as v4-32 or v5e:4x4, or for N GPUs as
    # h100:N, and print its memory and duration. This needs no accelerator, only the extra [tpu] or
    # [cuda].
    plan: str | None = None
    # Instead of training, verify gradients, generation, checkpoints and exports on these devices,
    # with this model's shapes and very few layers. This takes a few minutes and reads no data.
    check: bool = False
    # Instead of training, print this step's batch, with the file and record of each document.
    show_batch: int | None = None

    # The flags that were typed with the preset's own value. Like other flags, they override --init.
    repeated: tyro.conf.Suppress[tuple[str, ...]] = ()

    mesh: MeshConfig = MeshConfig()


@dataclass(frozen=True, kw_only=True)
class PerHost:
    """The settings that may change on a resume, and may also differ between a run's hosts."""

    # The folder for the token cache and compiled steps. The default is $PLAINTRAIN_CACHE or
    # ~/.cache/plaintrain. Hosts that share this folder, on a disk or as gs://BUCKET/PATH, divide
    # the tokenizing among themselves.
    cache_dir: str | None = None
    # Number of processes that build batches. With 0, a thread builds them. On an accelerator, the
    # default is one process for each core but the first, up to 32.
    data_workers: int | None = None
    # Also log to Weights & Biases. Only "online" can ask for a login.
    wandb: Literal["disabled", "offline", "online"] = "disabled"
    # The Weights & Biases project. The default is $WANDB_PROJECT or "plaintrain".
    wandb_project: str | None = None
    # Keep a device memory profile in OUT/jax-smi for the jax-smi viewer.
    jax_smi: bool = True
    # Profile this many steps, after the first two of this launch. The trace goes to OUT/profile.
    profile: int = 0
    # Keep compiled steps, so that a restart does not compile again. They go into --cache-dir, or
    # into OUT/compiled if the run is in a bucket or has several hosts.
    compilation_cache: bool = True

    # Whether --init was not typed, but taken from the stored settings of the run in --out.
    init_is_stored: tyro.conf.Suppress[bool] = False
    # A program's own flags, such as --beta=0.1, which a resume or a branch takes as its defaults.
    own_flags: tyro.conf.Suppress[tuple[str, ...]] = ()

    hosts: HostsConfig = HostsConfig()


@dataclass(frozen=True, kw_only=True)
class Config(PerHost, Free, Recipe):
    """Train a transformer. To resume a run, run the same command again."""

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
        """Whether the run is set to take no steps."""
        return 0 in (self.steps, self.epochs, self.tokens)

    def only_evaluates(self, has_begun: bool) -> bool:
        """Return whether the run only evaluates the model of --init, without training data."""
        return self.is_idle and bool(self.init) and not (self.data or self.branch or has_begun)

    @property
    def micro_batches(self) -> int:
        """The number of micro-batches per step. At most one of the two settings is above 1."""
        return self.accum * self.optim.accum

    def _check_release(self) -> None:
        """Raise an error that lists every setting that conflicts with --gradient-release."""
        name = self.optim.name
        why = "needs the whole gradient before any update"
        conflicts = {
            f"global clipping, which {why}; give --optim.clip-norm 0": self.optim.clip_norm > 0,
            f"fp16's loss scaling, which {why}; give --precision bf16": self.precision == "fp16",
            "--accum, which adds up whole gradients; give --optim.accum": self.accum > 1,
        }
        if name not in ("adamw", "lion"):
            why = "where it would take norms of shards; give"
            conflicts[f"{name} under FSDP, {why} --mesh.fsdp 1"] = self.mesh.fsdp != 1
            conflicts[f"{name} under tensor parallelism, {why} --mesh.tensor 1"] = (
                self.mesh.tensor > 1
            )
        if found := [conflict for conflict, present in conflicts.items() if present]:
            raise UserError(f"--gradient-release cannot work with {', nor with '.join(found)}.")


if roleless := [*Config.__annotations__, *ModelConfig.__annotations__]:
    raise TypeError(f"{roleless[0]} has no role; declare it in one of the classes that give one.")
