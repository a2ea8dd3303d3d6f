"""Generate text or images from prompts with a trained model.

python generate.py runs/RUN --prompt "The value of <mask> is returned."
python generate.py runs/RUN --prompts questions.jsonl --out answers.jsonl
python generate.py runs/LWM_RUN --prompt "a red circle moves left" --out circle.gif
"""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import tyro
from jax import Array
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh
from jax.typing import DTypeLike

import utils
from model import Source, head, param_table
from plaintrain import fingerprint, search
from plaintrain.hf import florence, generation_config
from plaintrain.inputs import chats, clips, codebook, fields, images, prompt_files, templates
from plaintrain.inputs.codebook import Book
from plaintrain.inputs.frames import find_clips, pixels_of
from plaintrain.inputs.tokenizer import (
    Tokenizer,
    encode,
    load_tokenizer,
    with_markup,
    with_special_token_ids,
)
from plaintrain.nn import lora, parallel
from plaintrain.runs import edit_checks, models, outputs
from plaintrain.search import Decoding
from plaintrain.settings import MeshConfig, ModelConfig, UserError, check_range, flag_named
from plaintrain.system import console, hosts, storage
from plaintrain.system.console import say, singular
from plaintrain.trees import Params

_DEFAULT_NEW_TOKENS = 100
_DEFAULT_MAX_FRAMES = 16
_NEW_TOKEN_LIMIT = 2**17
_MAX_BATCH_SIZE = 16  # Long prompts and beam search may get smaller batches.
_BUCKET = 16  # Prompts are padded to a multiple of this, so that similar ones share a compilation.

# --- A model's generation settings ---


def read_decoding(settings: dict[str, Any], tokenizer: Tokenizer) -> Decoding:
    """Build a `Decoding` from the keys of transformers' generation_config.json."""
    given = {
        name: settings[key] for key, name in generation_config.GENERATION.items() if key in settings
    }
    given["temperature"] = given.get("temperature", 1.0) if settings.get("do_sample") else 0.0
    eos = settings.get("eos_token_id", tokenizer.eos)
    try:
        decoding = Decoding(**given, eos=tuple(map(int, np.ravel(eos))))
        hash(decoding)  # jit takes `decoding` as a static argument, so it must be hashable.
    except (UserError, TypeError, ValueError) as error:
        raise UserError(f"the model's generation settings are not usable: {error}") from error
    return replace(decoding, beams=1) if decoding.temperature else decoding


# --- Generating token ids ---


@partial(jax.jit, static_argnames=("cfg", "decoding", "start", "dtype", "codes", "begin"))
def _loop(
    params: Params,
    cfg: ModelConfig,
    decoding: Decoding,
    prompts: search.Prompts,
    source: Source | None,
    start: int,
    dtype: DTypeLike,
    codes: bool,
    begin: Callable,
) -> Array:
    """Prefill the KV cache with the prompts, run the decoding loop, and return the new tokens."""
    params = lora.with_trained_tokens(params)
    params = params | {"head": head(params, "vision_" if codes else "")}
    step, kv_cache = begin(params, cfg, prompts.tokens_BL, start, source, dtype)
    if codes:
        step = search.drawing(step, cfg, start)
    loop = search.beam_search if decoding.beams > 1 else search.greedy_or_sample
    prompts = prompts._replace(keys_B=jax.random.wrap_key_data(prompts.keys_B, impl="threefry2x32"))
    return loop(decoding, step, kv_cache, prompts, start)[:, start:]


def _padded(prompts: Sequence[Sequence[int]], min_length: int, *, left: bool) -> np.ndarray:
    """Stack the prompts into one array, padded with -1 on the left or on the right."""
    length = max(min_length, *map(len, prompts))
    if length > 1:
        length += -length % _BUCKET
    tokens = np.full((len(prompts), length), -1, "i4")
    for sequence, ids in zip(tokens, prompts, strict=True):
        if left:
            sequence[-len(ids) :] = ids
        else:
            sequence[: len(ids)] = ids
    return tokens


def _seeds(prompts: Sequence[Sequence[int]], seed: int) -> np.ndarray:
    """Seed each prompt by its ids and by how often it came before, not by its index."""
    seen: Counter[int] = Counter()
    seeds = []
    for ids in prompts:
        checksum = zlib.crc32(np.array(ids, "<i4").data)
        seeds.append(np.random.SeedSequence([seed, checksum, seen[checksum]]).generate_state(2))
        seen[checksum] += 1
    return np.stack(seeds)


def _wanted_tokens(decoding: Decoding, lengths: Any) -> Any:
    """Return the most new tokens that the settings allow after prompts of these `lengths`."""
    if decoding.max_length and not decoding.max_new_tokens:
        return np.maximum(decoding.max_length - lengths, 1)
    return np.full_like(lengths, min(decoding.max_new_tokens or _DEFAULT_NEW_TOKENS, 2**31 - 1))


def _limits(cfg: ModelConfig, decoding: Decoding, lengths: np.ndarray) -> list[np.ndarray]:
    """Return the minimum and maximum numbers of new tokens after prompts of these `lengths`."""
    min_new = decoding.min_length - lengths
    if decoding.min_new_tokens is not None:
        min_new[:] = min(decoding.min_new_tokens, cfg.max_positions)
    max_new = np.minimum(_wanted_tokens(decoding, lengths), cfg.max_positions + 1 - lengths)
    return [min_new, max_new]


def _check_size(cfg: ModelConfig, sequences: int, length: int, new_tokens: int) -> None:
    """Raise if there are too many new tokens, or if the KV cache would not fit in memory.

    Each beam counts as one of the `sequences`, and `length` includes the new tokens.
    """
    if new_tokens > _NEW_TOKEN_LIMIT:
        raise UserError(
            f"{new_tokens:,} new tokens are past the limit of {_NEW_TOKEN_LIMIT:,}; "
            "lower --max-new-tokens or --frames."
        )
    kv_per_token = 2 * cfg.decoder_layers * (cfg.kv_heads or cfg.heads) * cfg.head_size
    # A decoding step holds two copies of the KV cache.
    needed_bytes = 4 * sequences * (2 * length * kv_per_token + 3 * cfg.vocab_size)
    memory = jax.local_devices()[0].memory_stats() or {}
    device_bytes = memory.get("bytes_limit") or hosts.host_bytes() / 2
    if needed_bytes > device_bytes * jax.device_count():
        raise UserError(
            f"{sequences:,} sequences of {length:,} tokens take about {needed_bytes / 2**30:,.1f} "
            "GiB, more than the devices have; lower --beams, --max-new-tokens or --frames, or give "
            "fewer prompts."
        )


def generate_ids(
    params: Params,
    cfg: ModelConfig,
    decoding: Decoding,
    prompts: Sequence[Sequence[int]],
    *,
    pixels: np.ndarray | None = None,
    seed: int | np.ndarray = 0,
    dtype: DTypeLike = "float32",
    codes: bool = False,
    padded_to: int = 0,
) -> list[list[int]]:
    """Return the new ids after each prompt, including any EOS. All hosts call this together.

    An encoder-decoder's prompt is its source. With `pixels`, the image's tokens precede the prompt.
    With `codes`, the new ids are vision codes, and each frame closes with an end token.
    """
    room = cfg.max_positions - cfg.image_tokens
    for ids in prompts:
        if not 0 < len(ids) <= room:
            raise UserError(f"a prompt has {len(ids):,} tokens, and the model reads 1 to {room:,}.")
        if wrong := [id for id in ids if not 0 <= id < cfg.vocab_size + cfg.vision_vocab_size]:
            raise UserError(
                f"a prompt has the id {wrong[0]}, for which the model has no embedding."
            )
    if decoding.beams > 1 and decoding.temperature:
        raise UserError(
            "--beams searches, and --temperature, --top-k and --top-p sample; give one."
        )
    if not prompts:
        return []

    source = None
    seeds = seed if isinstance(seed, np.ndarray) else _seeds(prompts, seed)
    if cfg.encoder_layers:
        sources = [[0] * cfg.image_tokens + list(ids) for ids in prompts]
        tokens = _padded(sources, padded_to, left=False)
        positions = np.where(tokens >= 0, np.arange(tokens.shape[1]), 0)
        source = Source(tokens=tokens, positions=positions, segments=tokens >= 0, pixels=pixels)
        prompts = [decoding.eos[:1]] * len(prompts)  # BART's decoder starts from an EOS.
    min_new, max_new = _limits(cfg, decoding, np.array(list(map(len, prompts))))
    tokens = _padded(prompts, 0 if source else padded_to, left=True)
    start = tokens.shape[1]  # the index of the first new token
    new_tokens = int(max_new.max())
    _check_size(cfg, len(tokens) * decoding.beams, start + new_tokens, new_tokens)
    tokens = np.pad(tokens, [(0, 0), (0, new_tokens)], constant_values=-1)
    arrays: Any = tokens, min_new, max_new, seeds
    batch = search.Prompts(*arrays)
    begin = search.begin if edit_checks.kv_cache_agrees(cfg) else search.begin_without_cache
    if not fingerprint.matches_transformers(cfg):  # Tiled attention might not follow the edit.
        cfg = edit_checks.dense(cfg)
    new = _loop(search.unstacked(params), cfg, decoding, batch, source, start, dtype, codes, begin)
    return [ids[ids >= 0].tolist() for ids in process_allgather(new, tiled=True)]


# --- Generating text and images ---


@dataclass(frozen=True, kw_only=True)
class Model:
    """A loaded model, ready for `complete`. To use other settings, replace its `decoding`."""

    cfg: ModelConfig
    params: Params
    tokenizer: Tokenizer
    decoding: Decoding
    codebook: Book | None = None
    plain: Tokenizer | None = None  # the tokenizer before `with_markup`, for chat templates


def _load_params(found: models.Named, cfg: ModelConfig, tensor: int) -> Params:
    """Load the weights onto `tensor` devices, sharded as in training.

    With several devices, none holds the whole model, and the compiler inserts the collectives.
    """
    if tensor == 1:
        return jax.device_put(search.unstacked(found.params(cfg)))
    parallel.check(cfg, tensor)
    mesh = utils.make_mesh(jax.local_devices(), tensor=tensor)
    one_replica = Mesh(mesh.devices[:1], mesh.axis_names, mesh.axis_types)
    params = found.params(cfg, utils.shardings(param_table(cfg), cfg, one_replica))
    return search.unstacked(params, consume=True)


def weights(name: str) -> tuple[Params, ModelConfig, Tokenizer]:
    """Return the parameters, config and tokenizer of any model that `load` accepts.

    The parameters are numpy arrays, with the layers stacked as in training.
    """
    found = models.find(name)
    cfg = found.config()
    tokenizer = load_tokenizer(str(found.tokenizer()), for_decoder=not cfg.encoder_layers)
    return found.params(cfg), cfg, tokenizer


def load(name: str, *, tokenizer: str | None = None, tensor: int = 1) -> Model:
    """Load a run, RUN@STEP, a Hugging Face folder or a hub model onto `tensor` devices."""
    MeshConfig(tensor=tensor)  # This raises an error if the number is out of range.
    found = models.find(name)
    cfg = found.config()
    settings = found.generation()
    if isinstance(found, models.Saved) and not name.endswith(f"@{found.step}"):
        say(f"{name} has no model yet, so this is its step {found.step:,}.", aside=True)
    plain = load_tokenizer(tokenizer or str(found.tokenizer()), for_decoder=not cfg.encoder_layers)
    if ignored := [key for key in settings if key in generation_config.UNAPPLIED]:
        say(f"Warning: the model's {', '.join(ignored)} is not applied.", aside=True)
    return Model(
        cfg=cfg,
        decoding=read_decoding(settings, plain),
        params=_load_params(found, cfg, tensor),
        tokenizer=with_markup(plain, mask=True),
        codebook=codebook.find([found.folder]),
        plain=plain,
    )


def new_text(tokenizer: Tokenizer, before: Sequence[int], ids: Sequence[int]) -> str:
    """Return the text that `ids` add to `before`. Decoding `ids` alone can drop a leading space."""
    prefix, whole = tokenizer.backend.decode_batch([list(before), [*before, *ids]])
    return whole.removeprefix(prefix) if whole.startswith(prefix) else tokenizer.backend.decode(ids)


def _codebook(model: Model) -> Book:
    """Return the model's codebook. Raise if it is missing or does not match the vision codes."""
    cfg = model.cfg
    book = model.codebook
    if not cfg.vision_codes:
        raise UserError("this model has no vision codes, so it draws nothing; train an lwm preset.")
    if book is None or (len(book), book.grid**2) != (cfg.vision_codes, cfg.frame_codes):
        raise UserError(
            f"the model's folder has no {codebook.FILE} for its {cfg.vision_codes:,} codes, so "
            "they cannot be mapped to pixels. prepare.py writes one beside the data."
        )
    return book


def _clip_ids(model: Model, path: Path | str) -> list[int]:
    """Encode the image or clip at `path` as the ids of its vision codes, for use in a prompt."""
    book = _codebook(model)
    clip, *others = find_clips([str(path)])
    if others:
        raise UserError(f"{path} has several images or clips; give one as --image.")
    frames = codebook.encode(book, np.stack(list(pixels_of(clip, book))))
    return clips.prompt_ids(model.cfg, model.tokenizer, frames)


_with_special_token_ids = lru_cache(maxsize=1)(with_special_token_ids)


def _prompt_ids(model: Model, prompt: Any, image: Path | str | None, chat: bool) -> list[int]:
    """Encode a prompt, which is a text or a `chats.Chat`."""
    cfg = model.cfg
    tokenizer = model.tokenizer
    if isinstance(prompt, str):
        fields.check_size(len(prompt), fields.LONGEST_EXAMPLE)
        if chat:
            prompt = chats.Chat([{"role": "user", "content": prompt}], {})
    if cfg.image_size and not image:
        raise UserError("this model needs an --image for each prompt.")
    if image and not (cfg.image_size or cfg.vision_codes):
        raise UserError("this model takes no --image.")
    if isinstance(prompt, chats.Chat):
        if cfg.encoder_layers or image:
            raise UserError(
                "--chat and chat data are for a decoder, and take no --image. To read a "
                "record's field as plain text, name it with --source-field."
            )
        return templates.template(model.plain or tokenizer).prompt(*prompt)
    text = florence.spell_out(prompt) if cfg.image_size else prompt
    ids = [
        id for part in fields.cut(text) for id in encode(_with_special_token_ids(tokenizer), part)
    ]
    if cfg.encoder_layers:
        return [tokenizer.bos, *ids, tokenizer.eos]
    if image:
        return [tokenizer.bos, *_clip_ids(model, image), *ids]
    return tokenizer.with_bos(ids) or [tokenizer.bos]


def _batches(lengths: list[int], beams: int) -> Iterator[tuple[list[int], int, int]]:
    """Yield the indexes of each batch's prompts, and the batch size and length to pad it to.

    If there are many prompts, lengths are rounded up to powers of two, so few shapes are compiled.
    """
    if len(lengths) <= _MAX_BATCH_SIZE:
        yield list(range(len(lengths))), len(lengths), 0
        return
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    while order:
        length = max(2 ** (lengths[order[0]] - 1).bit_length(), 2 * _BUCKET)
        batch_size = min(max(2**15 // (length * beams), 1), _MAX_BATCH_SIZE)
        yield order[:batch_size], batch_size, length
        del order[:batch_size]


def warn_if_past_training(tokenizer: Tokenizer, length: int) -> None:
    """Warn if a sequence of this `length` is longer than any that the model was trained on."""
    if length > (tokenizer.max_length or length):
        say(
            f"Warning: a sequence has {length:,} tokens, and the model was trained on at most "
            f"{tokenizer.max_length:,}. Expect worse results past that length.",
            aside=True,
        )


def _warn_of_lengths(
    model: Model, prompts: Sequence[Sequence[int]], results: list[list[int]]
) -> None:
    """Report the answers that the position limit cut short, and any untrained positions."""
    cfg = model.cfg
    cut = 0
    longest = 0
    for prompt, ids in zip(prompts, results, strict=True):
        start = 1 if cfg.encoder_layers else len(prompt)
        if start + len(ids) > cfg.max_positions:
            has_ended = ids[-1] in model.decoding.eos and model.decoding.forced_eos is None
            if not has_ended and len(ids) < _wanted_tokens(model.decoding, start):
                cut += 1
        longest = max(longest, len(prompt) + cfg.image_tokens, start + len(ids) - 1)
    if cut:
        warning = (
            f"Warning: the model's limit of {cfg.max_positions:,} positions cut {cut:,} answers"
        )
        say(singular(f"{warning} short. A shorter prompt leaves more room."), aside=True)
    warn_if_past_training(model.tokenizer, longest)


def continuations(
    model: Model,
    prompts: Sequence[Sequence[int]],
    image_files: Sequence[Any] = (),
    seeds: np.ndarray | None = None,
) -> list[list[int]]:
    """Return the new ids after any number of prompts. Prompts of similar length share a batch."""
    cfg = model.cfg
    seeds = _seeds(prompts, 0) if seeds is None else seeds
    results: list[list[int]] = [[] for _ in prompts]
    lengths = [len(ids) + cfg.image_tokens for ids in prompts]
    is_one_batch = len(prompts) <= _MAX_BATCH_SIZE
    bar = console.progress_bar("generating", len(prompts), unit="prompt", disable=is_one_batch)
    with bar, jax.default_matmul_precision("highest"):
        for indexes, batch_size, length in _batches(lengths, model.decoding.beams):
            batch = np.resize(indexes, batch_size)  # The last batch is filled with repeats.
            pixels = None
            if cfg.image_size:
                pixels = np.stack(
                    [images.load_image(Path(image_files[n]), cfg.image_size) for n in batch]
                )
            new = generate_ids(
                model.params,
                cfg,
                model.decoding,
                [prompts[index] for index in batch],
                pixels=pixels,
                seed=seeds[batch],
                padded_to=length,
            )
            for index, ids in zip(indexes, new, strict=False):
                results[index] = ids
            bar.update(len(indexes))
    _warn_of_lengths(model, prompts, results)
    return results


def _answers(
    model: Model, prompts: Sequence[Sequence[int]], image_files: Sequence[Any], seeds: np.ndarray
) -> list[str]:
    """Return the new text after each prompt's ids."""
    texts = []
    for prompt, ids in zip(prompts, continuations(model, prompts, image_files, seeds), strict=True):
        if ids and ids[-1] in model.decoding.eos:
            ids.pop()
        texts.append(new_text(model.tokenizer, [] if model.cfg.encoder_layers else prompt, ids))
    return texts


def complete(
    model: Model,
    prompts: Sequence[str],
    pictures: Sequence[Path | str] = (),
    *,
    seed: int = 0,
    chat: bool = False,
) -> list[str]:
    """Return the new text for each prompt.

    A model with an image encoder needs one image per prompt in `pictures`. A model with vision
    codes optionally takes one image, GIF or folder of frames per prompt. With `chat`, each prompt
    is a user's message, and the new text is the assistant's answer.
    """
    if isinstance(prompts, str):
        raise UserError("give a list of prompts, not one string.")
    if pictures and len(pictures) != len(prompts):
        raise UserError("this model needs an --image for each prompt, or for none.")
    encoded = [_prompt_ids(model, *pair, chat) for pair in zip_longest(prompts, pictures)]
    return _answers(model, encoded, pictures, _seeds(encoded, seed)) if encoded else []


def draw(
    model: Model, prompts: Sequence[str], *, frames: int | None = None, seed: int = 0
) -> list[np.ndarray]:
    """Generate a clip for each caption. Return its vision codes as (frames, codes per frame).

    If `frames` is None, the model decides where each clip ends, after at most 16 frames.
    """
    cfg = model.cfg
    tokenizer = model.tokenizer
    frame_length = cfg.frame_codes + 1  # Each frame closes with an end token.
    if isinstance(prompts, str) or not cfg.vision_codes:
        raise UserError("drawing needs a list of prompts and a model that has vision codes.")
    opening = encode(tokenizer, clips.OPENING)
    encoded = [[tokenizer.bos, *encode(tokenizer, prompt), *opening] for prompt in prompts]
    max_frames = (cfg.max_positions - max(map(len, encoded), default=0)) // frame_length
    if max_frames < (frames or 1):
        raise UserError(
            f"after this prompt, the model has positions for {max(max_frames, 0)} frames."
        )
    decoding = replace(
        model.decoding,
        eos=(cfg.vocab_size + cfg.vision_codes + 1,),
        min_new_tokens=(frames or 1) * frame_length - 1,
        max_new_tokens=(frames or min(_DEFAULT_MAX_FRAMES, max_frames)) * frame_length,
        no_repeat_ngram=0,
        repetition_penalty=1.0,
    )
    with jax.default_matmul_precision("highest"):
        new = generate_ids(model.params, cfg, decoding, encoded, seed=seed, codes=True)
    return [np.reshape(ids, (-1, frame_length))[:, :-1] - cfg.vocab_size for ids in new]


# --- The command line ---


@dataclass(frozen=True, kw_only=True)
class _Flags:
    """Print what a model generates. Settings that you do not give come from the model."""

    # A run, RUN@STEP, a Hugging Face folder, an adapter or a hub name.
    model: Annotated[str, tyro.conf.Positional]
    # The text that a decoder continues, or an encoder-decoder's source. For Florence-2, the default
    # is <CAPTION>.
    prompt: str = ""
    # A file of records, with fields as in training, or a .txt with one prompt on each line.
    prompts: str | None = None
    # The field of --prompts that holds the prompt, as in training.
    source_field: str | None = None
    # The field of --prompts that holds a text to continue, or chat messages, as in training.
    text_field: str | None = None
    # Put the prompt into the model's chat template, as a user's message.
    chat: bool = False
    # An image to caption. A model with vision codes also takes a GIF or a folder of frames.
    image: str | None = None
    # With --prompts, the .jsonl file to write each record to, with its completion. Otherwise, the
    # .png or .gif that a model with vision codes draws the prompt into. Drawing samples by default.
    out: str | None = None
    # The number of frames to draw. By default, a PNG has 1, and for a GIF the model picks up to 16.
    frames: int | None = None
    # The number of beams for beam search; 1 is greedy decoding.
    beams: int | None = None
    # The maximum number of tokens to generate; 100 if the model has no setting.
    max_new_tokens: int | None = None
    # The minimum number of tokens to generate.
    min_new_tokens: int | None = None
    # Sample from the logits divided by this temperature; 0 picks the likeliest token.
    temperature: float | None = None
    # Sample only from this many of the likeliest tokens; 0 means all. It is 50 if the model has no
    # setting.
    top_k: int | None = None
    # Sample only from the likeliest tokens whose probabilities add up to this (nucleus sampling).
    top_p: float | None = None
    # A finished beam's score is divided by its length to this power; higher favors longer texts.
    length_penalty: float | None = None
    # Never repeat an n-gram of this many tokens; 0 allows repeats.
    no_repeat_ngram: int | None = None
    # Above 1, tokens that have already appeared, including in a decoder's prompt, get less likely.
    repetition_penalty: float | None = None
    # The random seed for sampling.
    seed: int = 0
    # The tokenizer, if the model has none: a hub name, a folder, a tokenizer.json or "bytes".
    tokenizer: str | None = None
    # Tensor parallelism, for a model that does not fit on one device: the number of devices that
    # split each layer's heads and MLP width.
    tensor: Annotated[int, flag_named("mesh.tensor")] = 1


def _with_flags(decoding: Decoding, flags: _Flags) -> Decoding:
    """Override `decoding` with the flags.

    Asking for beams turns the model's sampling off, and asking for sampling turns its beams off.
    """
    given = {k: v for k, v in vars(flags).items() if v is not None and hasattr(decoding, k)}
    if flags.temperature or {"top_k", "top_p"} & given.keys():
        given = {"beams": 1, "temperature": decoding.temperature or 1.0} | given
    elif flags.beams or flags.temperature == 0:
        given = {"beams": 1, "temperature": 0.0} | given
    return replace(decoding, **given)


def _check_flags(flags: _Flags) -> None:
    """Check the flags before the model loads, so that an error does not wait for a download."""
    check_range(flags, "", 0, math.inf, "seed")
    check_range(flags, "", 1, math.inf, "frames")
    _with_flags(Decoding(), flags)
    if flags.prompts is not None:
        if not (flags.out or "").lower().endswith(".jsonl"):
            raise UserError("--prompts needs an --out FILE.jsonl.")
        if flags.prompt or flags.image or flags.frames:
            raise UserError("--prompts takes no --prompt, --image or --frames.")
    elif flags.out is None:
        if flags.frames:
            raise UserError("--frames is for drawing; give --out FILE.gif too.")
    elif Path(flags.out).suffix.lower() not in codebook.IMAGE_ENDINGS:
        raise UserError(
            f"--out is {flags.out!r}; give a name that ends in .png or .gif, or --prompts."
        )
    elif flags.image or flags.max_new_tokens or flags.min_new_tokens:
        raise UserError("--out draws --frames from the prompt; give no --image or token counts.")


def _draw_to_file(model: Model, flags: _Flags, path: Path) -> None:
    """Draw --prompt, and write the image or clip to `path`."""
    book = _codebook(model)
    # The likeliest code is nearly always the background's, so greedy drawing gives little else.
    sampling = replace(model.decoding, beams=1, temperature=model.decoding.temperature or 1.0)
    model = replace(model, decoding=_with_flags(sampling, flags))
    frames = flags.frames or (1 if path.suffix.lower() == ".png" else None)
    (codes,) = draw(model, [flags.prompt], frames=frames, seed=flags.seed)
    outputs.write(path, codebook.image_file(book, codebook.decode(book, codes), path.suffix))
    noun = "frames" if len(codes) > 1 else "frame"
    say(f"{path} has {len(codes)} {noun}.", aside=True)


def _answer_file(model: Model, flags: _Flags, prompts: list[prompt_files.Prompt]) -> None:
    """Write each record to --out with its answer.

    An answer depends only on its prompt, so a repeated prompt is generated only once.
    """
    room = model.cfg.max_positions - model.cfg.image_tokens
    kept_tokens = max(room - (model.decoding.max_new_tokens or _DEFAULT_NEW_TOKENS), room // 2)
    inputs = []
    truncated = 0
    for each in prompts:
        try:
            ids = _prompt_ids(model, each.prompt, each.image, chat=False)
        except UserError as error:
            raise UserError(f"{each.place}: {error}") from error
        if len(ids) > room:
            # As in training, a source loses its end, and a decoder's prompt loses its start.
            ids = [*ids[: room - 1], ids[-1]] if model.cfg.encoder_layers else ids[-kept_tokens:]
            truncated += 1
        inputs.append((tuple(ids), each.image))
    if truncated:
        warning = f"Warning: {truncated:,} prompts had to be cut to the model's {room:,} positions."
        say(singular(warning), aside=True)

    distinct = list(dict.fromkeys(inputs))
    encoded, image_files = zip(*distinct, strict=True)
    seeds = np.concatenate([_seeds([ids], flags.seed) for ids in encoded])
    answers = dict(zip(distinct, _answers(model, encoded, image_files, seeds), strict=True))
    pairs = zip(prompts, inputs, strict=True)
    lines = [prompt_files.with_completion(each.record, answers[key]) for each, key in pairs]
    outputs.write(storage.locate(str(flags.out)), b"".join(lines))
    say(f"{flags.out} has {singular(f'{len(prompts):,} answers')}.", aside=True)


def main(args: Sequence[str] | None = None) -> None:
    """Generate as the command line says. Only the new text goes to standard output."""
    flags = tyro.cli(_Flags, args=args)
    hosts.quiet_libraries()
    with console.command():
        _check_flags(flags)
        prompts = []
        if flags.prompts is not None:
            prompts = prompt_files.read(
                flags.prompts, flags.chat, flags.source_field, flags.text_field
            )
        if flags.out:
            outputs.check(storage.locate(flags.out))
        model = load(flags.model, tokenizer=flags.tokenizer, tensor=flags.tensor)
        if flags.out and not prompts:
            _draw_to_file(model, flags, storage.locate(flags.out))
            return
        model = replace(model, decoding=_with_flags(model.decoding, flags))
        if prompts:
            _answer_file(model, flags, prompts)
            return
        image_files = [flags.image] if flags.image else []
        prompt = flags.prompt or ("<CAPTION>" if model.cfg.image_size else "")
        (text,) = complete(model, [prompt], image_files, seed=flags.seed, chat=flags.chat)
        say(text)


if __name__ == "__main__":
    main()
