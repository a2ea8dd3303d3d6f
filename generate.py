"""Generate with a trained model: prompts in, the cached loop, text or a picture out.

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
    with_control_ids,
    with_markup,
)
from plaintrain.nn import lora, parallel
from plaintrain.runs import edit_checks, models, outputs
from plaintrain.search import Decoding
from plaintrain.settings import Config, MeshConfig, ModelConfig, UserError, check_range, flag_named
from plaintrain.system import console, hosts, storage
from plaintrain.system.console import say, singular
from plaintrain.trees import Params

_NEW_TOKENS, _NEW_FRAMES, _MOST_NEW = 100, 16, 2**17
_AT_ONCE = 16  # prompts, unless they are long or have beams
_BUCKET = 16  # Prompts are padded to a multiple of this, so that similar ones share a compilation.

# --- A model's own settings ---


def read_decoding(settings: dict[str, Any], tokenizer: Tokenizer) -> Decoding:
    """From the keys of transformers' generation_config.json."""
    given = {
        name: settings[key] for key, name in generation_config.GENERATION.items() if key in settings
    }
    given["temperature"] = given.get("temperature", 1.0) if settings.get("do_sample") else 0.0
    eos = settings.get("eos_token_id", tokenizer.eos)
    try:
        decoding = Decoding(**given, eos=tuple(map(int, np.ravel(eos))))
        hash(decoding)
    except (UserError, TypeError, ValueError) as error:
        raise UserError(f"the model's generation settings are not usable: {error}") from error
    return replace(decoding, beams=1) if decoding.temperature else decoding


# --- Ids ---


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
    params = lora.with_rows(params)
    params = params | {"head": head(params, "vision_" if codes else "")}
    step, kept = begin(params, cfg, prompts.tokens_BL, start, source, dtype)
    step = search.drawing(step, cfg, start) if codes else step
    loop = search.beam_search if decoding.beams > 1 else search.one_by_one
    prompts = prompts._replace(keys_B=jax.random.wrap_key_data(prompts.keys_B, impl="threefry2x32"))
    return loop(decoding, step, kept, prompts, start)[:, start:]


def _padded(prompts: Sequence[Sequence[int]], least: int, *, left: bool) -> np.ndarray:
    longest = max(least, *map(len, prompts))
    rows = np.full((len(prompts), longest + (-longest % _BUCKET if longest > 1 else 0)), -1, "i4")
    for row, ids in zip(rows, prompts, strict=True):
        row[slice(-len(ids), None) if left else slice(len(ids))] = ids
    return rows


def _seeds(prompts: Sequence[Sequence[int]], seed: int) -> np.ndarray:
    """A row's luck follows from its prompt and how often that came before, not from its place."""
    seen: Counter[int] = Counter()
    seeds = []
    for ids in prompts:
        name = zlib.crc32(np.array(ids, "<i4").data)
        seeds.append(np.random.SeedSequence([seed, name, seen[name]]).generate_state(2))
        seen[name] += 1
    return np.stack(seeds)


def _wanted_tokens(decoding: Decoding, lengths: Any) -> Any:
    """Return the most new tokens that the settings allow after prompts of these `lengths`."""
    if decoding.max_length and not decoding.max_new_tokens:
        return np.maximum(decoding.max_length - lengths, 1)
    return np.full_like(lengths, min(decoding.max_new_tokens or _NEW_TOKENS, 2**31 - 1))


def _limits(cfg: ModelConfig, decoding: Decoding, lengths: np.ndarray) -> list[np.ndarray]:
    """Return the least and the most new tokens after prompts of these `lengths`."""
    least = decoding.min_length - lengths
    if decoding.min_new_tokens is not None:
        least[:] = min(decoding.min_new_tokens, cfg.max_positions)
    return [least, np.minimum(_wanted_tokens(decoding, lengths), cfg.max_positions + 1 - lengths)]


def _check_room(cfg: ModelConfig, rows: int, length: int, new: int) -> None:
    """For so many `rows`, beams included, and at most so many `new` tokens."""
    if new > _MOST_NEW:
        raise UserError(
            f"{new:,} new tokens are past the limit of {_MOST_NEW:,}; "
            "lower --max-new-tokens or --frames."
        )
    each = 2 * cfg.decoder_layers * (cfg.kv_heads or cfg.heads) * cfg.head_size
    needed = 4 * rows * (2 * length * each + 3 * cfg.vocab_size)  # A step holds two caches.
    memory = jax.local_devices()[0].memory_stats() or {}
    room = memory.get("bytes_limit") or hosts.host_bytes() / 2
    if needed > room * jax.device_count():
        raise UserError(
            f"{rows:,} rows of {length:,} tokens take about {needed / 2**30:,.1f} GiB, more than "
            "there is; lower --beams, --max-new-tokens or --frames, or give fewer prompts."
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
    """The new ids after each prompt, with the EOS if one came. All hosts call this together.

    An encoder-decoder's prompt is its source. With `pixels`, the picture's tokens go before it.
    With `codes`, the new ids are those of vision codes, in frames that each have their end.
    """
    for ids in prompts:
        if not 0 < len(ids) <= (room := cfg.max_positions - cfg.image_tokens):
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

    source, seeds = None, seed if isinstance(seed, np.ndarray) else _seeds(prompts, seed)
    if cfg.encoder_layers:
        sources = [[0] * cfg.image_tokens + list(ids) for ids in prompts]
        tokens = _padded(sources, padded_to, left=False)
        positions = np.where(tokens >= 0, np.arange(tokens.shape[1]), 0)
        source = Source(tokens=tokens, positions=positions, segments=tokens >= 0, pixels=pixels)
        prompts = [decoding.eos[:1]] * len(prompts)  # BART's decoder starts from an EOS.
    least, most = _limits(cfg, decoding, np.array(list(map(len, prompts))))
    tokens = _padded(prompts, 0 if source else padded_to, left=True)
    _check_room(cfg, len(tokens) * decoding.beams, tokens.shape[1] + int(most.max()), most.max())
    start, tokens = tokens.shape[1], np.pad(tokens, [(0, 0), (0, most.max())], constant_values=-1)
    arrays: Any = tokens, least, most, seeds
    rows = search.Prompts(*arrays)
    begin = search.begin if edit_checks.kv_cache_agrees(cfg) else search.begin_without_cache
    if not fingerprint.matches_transformers(cfg):  # Tiled attention might not follow the edit.
        cfg = edit_checks.dense(cfg)
    new = _loop(search.unstacked(params), cfg, decoding, rows, source, start, dtype, codes, begin)
    return [row[row >= 0].tolist() for row in process_allgather(new, tiled=True)]


# --- Text ---


@dataclass(frozen=True, kw_only=True)
class Model:
    """All that `complete` needs. For other settings, replace its `decoding`."""

    cfg: ModelConfig
    params: Params
    tokenizer: Tokenizer
    decoding: Decoding
    codebook: Book | None = None
    plain: Tokenizer | None = None  # To this one, all special tokens are control tokens.


def _load_params(found: models.Named, cfg: ModelConfig, tensor: int) -> Params:
    """Split as in training, with the compiler left to add up the parts. No device has it whole."""
    if tensor == 1:
        return jax.device_put(search.unstacked(found.params(cfg)))
    parallel.check(cfg, tensor)
    mesh = utils.make_mesh(jax.local_devices(), tensor=tensor)
    first = Mesh(mesh.devices[:1], mesh.axis_names, mesh.axis_types)
    params = found.params(cfg, utils.shardings(param_table(cfg), cfg, first))
    return search.unstacked(params, consume=True)


def weights(name: str) -> tuple[Params, ModelConfig, Tokenizer]:
    """Those of any model that `load` takes, in numpy and as training has them."""
    cfg = (found := models.find(name)).config()
    words = load_tokenizer(str(found.tokenizer()), for_decoder=not cfg.encoder_layers)
    return found.params(cfg), cfg, words


def load(name: str, *, tokenizer: str | None = None, tensor: int = 1) -> Model:
    """The model of a run, RUN@STEP, a Hugging Face folder or a hub name, on `tensor` devices."""
    MeshConfig(tensor=tensor)  # It checks the number.
    found = models.find(name)
    cfg, settings = found.config(), found.generation()
    if isinstance(found, models.Saved) and not name.endswith(f"@{found.step}"):
        say(f"{name} has no model yet, so this is its step {found.step:,}.", aside=True)
    words = load_tokenizer(tokenizer or str(found.tokenizer()), for_decoder=not cfg.encoder_layers)
    if ignored := [key for key in settings if key in generation_config.UNAPPLIED]:
        say(f"Warning: the model's {', '.join(ignored)} is not applied.", aside=True)
    return Model(
        cfg=cfg,
        decoding=read_decoding(settings, words),
        params=_load_params(found, cfg, tensor),
        tokenizer=with_markup(words, mask=True),
        codebook=codebook.find([found.folder]),
        plain=words,
    )


def new_text(tokenizer: Tokenizer, before: Sequence[int], ids: Sequence[int]) -> str:
    """What `ids` add to `before`. Decoded alone, they might lose the space that they open with."""
    old, whole = tokenizer.backend.decode_batch([list(before), [*before, *ids]])
    return whole.removeprefix(old) if whole.startswith(old) else tokenizer.backend.decode(ids)


def _codebook(model: Model) -> Book:
    cfg, book = model.cfg, model.codebook
    if not cfg.vision_codes:
        raise UserError("this model has no vision codes, so it draws nothing; train an lwm preset.")
    if book is None or (len(book), book.grid**2) != (cfg.vision_codes, cfg.frame_codes):
        raise UserError(
            f"the model's folder has no {codebook.FILE} for its {cfg.vision_codes:,} codes, so "
            "nothing says what they look like. prepare.py writes one beside the data."
        )
    return book


def _clip_ids(model: Model, path: Path | str) -> list[int]:
    book, (clip, *others) = _codebook(model), find_clips([str(path)])
    if others:
        raise UserError(f"{path} has several pictures or clips; give one as --image.")
    frames = codebook.encode(book, np.stack(list(pixels_of(clip, book))))
    return clips.prompt_ids(model.cfg, model.tokenizer, frames)


_with_control_ids = lru_cache(maxsize=1)(with_control_ids)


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
                "--chat and conversations are for a decoder, and take no --image. To read a "
                "record's field as plain text, name it with --source-field."
            )
        return templates.template(model.plain or tokenizer).prompt(*prompt)
    text = florence.spell_out(prompt) if cfg.image_size else prompt
    ids = [id for part in fields.cut(text) for id in encode(_with_control_ids(tokenizer), part)]
    if cfg.encoder_layers:
        return [tokenizer.bos, *ids, tokenizer.eos]
    if image:
        return [tokenizer.bos, *_clip_ids(model, image), *ids]
    return tokenizer.opened(ids) or [tokenizer.bos]


def _batches(lengths: list[int], beams: int) -> Iterator[tuple[list[int], int, int]]:
    """The prompts' numbers, with the rows and the length to pad them to. Many get a few shapes."""
    if len(lengths) <= _AT_ONCE:
        yield list(range(len(lengths))), len(lengths), 0
        return
    order = sorted(range(len(lengths)), key=lambda number: -lengths[number])
    while order:
        length = max(2 ** (lengths[order[0]] - 1).bit_length(), 2 * _BUCKET)
        rows = min(max(2**15 // (length * beams), 1), _AT_ONCE)
        yield order[:rows], rows, length
        del order[:rows]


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
    cut = longest = 0
    for prompt, ids in zip(prompts, results, strict=True):
        start = 1 if cfg.encoder_layers else len(prompt)
        if start + len(ids) > cfg.max_positions:
            has_ended = ids[-1] in model.decoding.eos and model.decoding.forced_eos is None
            cut += not has_ended and len(ids) < _wanted_tokens(model.decoding, start)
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
    """Return the new ids after any number of prompts. Those of similar length share a batch."""
    cfg = model.cfg
    seeds = _seeds(prompts, 0) if seeds is None else seeds
    results: list[list[int]] = [[] for _ in prompts]
    lengths = [len(ids) + cfg.image_tokens for ids in prompts]
    are_few = len(prompts) <= _AT_ONCE
    bar = console.progress_bar("generating", len(prompts), unit="prompt", disable=are_few)
    with bar, jax.default_matmul_precision("highest"):
        for numbers, batch_size, length in _batches(lengths, model.decoding.beams):
            batch = np.resize(numbers, batch_size)  # The last batch is filled with repeats.
            pixels = None
            if cfg.image_size:
                pixels = np.stack(
                    [images.load_image(Path(image_files[n]), cfg.image_size) for n in batch]
                )
            new = generate_ids(
                model.params,
                cfg,
                model.decoding,
                [prompts[number] for number in batch],
                pixels=pixels,
                seed=seeds[batch],
                padded_to=length,
            )
            for number, ids in zip(numbers, new, strict=False):
                results[number] = ids
            bar.update(len(numbers))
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
    """The new text for each prompt. A model that has an image encoder needs a picture for each.

    One that has vision codes may get one for each, or a GIF, or a folder of frames. With `chat`,
    each prompt is a user's message, and the text is the assistant's answer.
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
    """For each caption, the vision codes of a clip, (frames, codes in a frame).

    Without a number of `frames`, the model ends each clip, after 16 at the latest.
    """
    cfg, tokenizer, each = model.cfg, model.tokenizer, model.cfg.frame_codes + 1
    if isinstance(prompts, str) or not cfg.vision_codes:
        raise UserError("to draw takes a list of prompts, and a model that has vision codes.")
    opening = encode(tokenizer, clips.OPENING)
    encoded = [[tokenizer.bos, *encode(tokenizer, prompt), *opening] for prompt in prompts]
    room = (cfg.max_positions - max(map(len, encoded), default=0)) // each
    if room < (frames or 1):
        raise UserError(f"after this prompt, the model has positions for {max(room, 0)} frames.")
    decoding = replace(
        model.decoding,
        eos=(cfg.vocab_size + cfg.vision_codes + 1,),
        min_new_tokens=(frames or 1) * each - 1,
        max_new_tokens=(frames or min(_NEW_FRAMES, room)) * each,
        no_repeat_ngram=0,
        repetition_penalty=1.0,
    )
    with jax.default_matmul_precision("highest"):
        new = generate_ids(model.params, cfg, decoding, encoded, seed=seed, codes=True)
    return [np.reshape(ids, (-1, each))[:, :-1] - cfg.vocab_size for ids in new]


# --- The command line ---


@dataclass(frozen=True, kw_only=True)
class _Flags:
    """Print what a model generates. A setting that is not given is the model's own."""

    # A run, RUN@STEP, a Hugging Face folder, an adapter or a hub name.
    model: Annotated[str, tyro.conf.Positional]
    # A decoder continues it, and an encoder-decoder reads it. For Florence-2, <CAPTION> if empty.
    prompt: str = ""
    # A file of records, with fields as in training, or a .txt with one prompt on each line.
    prompts: str | None = None
    # The field of --prompts that holds the prompt, as in training.
    source_field: str = Config.source_field
    # The field of --prompts that holds a text to continue, or a conversation, as in training.
    text_field: str = Config.text_field
    # Put the prompt into the model's chat template, as a user's message.
    chat: bool = False
    # A picture to caption. A model with vision codes also takes a GIF or a folder of frames.
    image: str | None = None
    # With --prompts, the .jsonl that gets each record again with a completion. For a model with
    # vision codes, draw the prompt into this .png or .gif, by default sampling.
    out: str | None = None
    # Frames to draw. Without it, 1 in a PNG, and in a GIF as many as the model likes, up to 16.
    frames: int | None = None
    # Beams to search with; 1 is greedy.
    beams: int | None = None
    # The most tokens to generate; 100 if the model has no setting.
    max_new_tokens: int | None = None
    # The least tokens to generate.
    min_new_tokens: int | None = None
    # Draw tokens at random, from logits divided by this; 0 takes the best.
    temperature: float | None = None
    # Draw only from this many of the best tokens; 0 is all, and 50 if the model has no setting.
    top_k: int | None = None
    # Draw only from the best tokens that together have this probability.
    top_p: float | None = None
    # A finished beam's score is divided by its length to this power; more favours long texts.
    length_penalty: float | None = None
    # Never repeat this many tokens in a row; 0 allows it.
    no_repeat_ngram: int | None = None
    # Above 1, a token that has come before, in a decoder's prompt too, becomes less likely.
    repetition_penalty: float | None = None
    # Seeds the draws.
    seed: int = 0
    # For a model that comes without one: a hub name, a folder, a tokenizer.json or "bytes".
    tokenizer: str | None = None
    # Devices that split each layer's heads and MLP width, for a model that does not fit one.
    tensor: Annotated[int, flag_named("mesh.tensor")] = 1


def _overruled(own: Decoding, flags: _Flags) -> Decoding:
    """To ask for beams turns the model's sampling off, and to ask for sampling its beams."""
    given = {k: v for k, v in vars(flags).items() if v is not None and hasattr(own, k)}
    if flags.temperature or {"top_k", "top_p"} & given.keys():
        given = {"beams": 1, "temperature": own.temperature or 1.0} | given
    elif flags.beams or flags.temperature == 0:
        given = {"beams": 1, "temperature": 0.0} | given
    return replace(own, **given)


def _check(flags: _Flags) -> None:
    """A wrong flag should not wait for a download."""
    check_range(flags, "", 0, math.inf, "seed")
    check_range(flags, "", 1, math.inf, "frames")
    _overruled(Decoding(), flags)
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
    book = _codebook(model)
    # The likeliest code is nearly always the background's, so greedy drawing gives little else.
    sampling = replace(model.decoding, beams=1, temperature=model.decoding.temperature or 1.0)
    model = replace(model, decoding=_overruled(sampling, flags))
    frames = flags.frames or (1 if path.suffix.lower() == ".png" else None)
    (codes,) = draw(model, [flags.prompt], frames=frames, seed=flags.seed)
    outputs.write(path, codebook.image_file(book, codebook.decode(book, codes), path.suffix))
    say(f"{path} has {len(codes)} frame{'s' * (len(codes) > 1)}.", aside=True)


def _answer_file(model: Model, flags: _Flags, prompts: list[prompt_files.Prompt]) -> None:
    """Write --out. Each answer depends on its prompt alone, so a repeated one is answered once."""
    room = model.cfg.max_positions - model.cfg.image_tokens
    kept = max(room - (model.decoding.max_new_tokens or _NEW_TOKENS), room // 2)
    inputs = []
    truncated = 0
    for each in prompts:
        try:
            ids = _prompt_ids(model, each.prompt, each.image, chat=False)
        except UserError as error:
            raise UserError(f"{each.place}: {error}") from error
        if len(ids) > room:  # As in training, a source loses its end, and a decoder's its start.
            ids = [*ids[: room - 1], ids[-1]] if model.cfg.encoder_layers else ids[-kept:]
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
        _check(flags)
        prompts = []
        if flags.prompts is not None:
            names = Config(text_field=flags.text_field, source_field=flags.source_field)
            prompts = prompt_files.read(names, flags.prompts, flags.chat)
        if flags.out:
            outputs.check(storage.locate(flags.out))
        model = load(flags.model, tokenizer=flags.tokenizer, tensor=flags.tensor)
        if flags.out and not prompts:
            _draw_to_file(model, flags, storage.locate(flags.out))
            return
        model = replace(model, decoding=_overruled(model.decoding, flags))
        if prompts:
            _answer_file(model, flags, prompts)
            return
        pictures = [flags.image] if flags.image else []
        prompt = flags.prompt or ("<CAPTION>" if model.cfg.image_size else "")
        (text,) = complete(model, [prompt], pictures, seed=flags.seed, chat=flags.chat)
        say(text)


if __name__ == "__main__":
    main()
