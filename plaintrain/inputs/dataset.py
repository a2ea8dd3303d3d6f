"""Open a run's data: find the files, make the tokenizer, and tokenize each source."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from plaintrain.hf import families, hub
from plaintrain.inputs import (
    bpe,
    cache,
    captions,
    codebook,
    mixtures,
    parallel_files,
    preferences,
    readers,
    records,
    samples,
    sources,
    split,
    templates,
    token_cache,
    token_files,
    tokenizing,
)
from plaintrain.inputs.fields import Record, some
from plaintrain.inputs.files import File
from plaintrain.inputs.packing import Examples
from plaintrain.inputs.records import CHATS, CLIPS, PAIRS, PREFERENCES, STREAMS, TEXT, TOKENS
from plaintrain.inputs.sources import Listing, Source
from plaintrain.inputs.split import Pool, Split, Subset
from plaintrain.inputs.tokenizer import (
    ALL_FILES,
    Tokenizer,
    as_qwen,
    load_tokenizer,
    missing_tokenizer,
    numbers_tokenizer,
    with_image_token,
)
from plaintrain.settings import Config, UserError
from plaintrain.system import workers
from plaintrain.system.console import progress_bar, say, say_counts, singular

# --- Finding the sources ---


class Sources(NamedTuple):
    """What a run reads. Without --data-weights, all of --data is one source."""

    training: list[Source]
    validation: list[Source | None]  # the validation split of each source
    eval_data: Source | None

    @property
    def given(self) -> list[Source]:
        """Return the validation sets that have files of their own."""
        return [source for source in (*self.validation, self.eval_data) if source]

    @property
    def fingerprints(self) -> dict[str, str]:
        both = {"data": self.training, "eval_data": self.given}
        return {name: " ".join(source.digest for source in each) for name, each in both.items()}

    @property
    def has_chats(self) -> bool:
        return any("conversations" in source.settings for source in self.training + self.given)


def listing(cfg: Config, names: Sequence[str], **options: bool) -> Listing:
    """List the files of some entries of --data or --eval-data."""
    choose = captions.choose if cfg.model.image_size else sources.text_files
    return sources.find(cfg, names, choose, **options)


def _hashes(cfg: Config, files: list[File], function: Any = cache.file_hash) -> dict[File, Any]:
    with workers.threads(8) as threads:
        results = threads.map(partial(function, cfg), files)
        bar = progress_bar("checking files", len(files), iterable=results, leave=False, delay=2)
        return dict(zip(files, bar, strict=True))


def _kind(cfg: Config, files: list[File], answers: Sequence[str]) -> str:
    """Detect the kind from the first record. Preferences that need the template count as chats."""
    reading = readers.Reading(
        [answers[1:]] if answers else records.headers(cfg), (), cfg.text_field
    )

    def of_record(file: File, record: Record) -> str:
        if answers:
            return CHATS if preferences.is_chat(record, answers) else PAIRS
        return records.kind_of(cfg, file, record)

    def of_file(file: File) -> str | None:
        return next(
            (kind for _, kind in readers.read(file, reading, partial(of_record, file))), None
        )

    def remembered(file: File) -> str | None:  # This downloads a remote file only once.
        flags = cfg.model.vision_codes, cfg.model.encoder_layers, bool(cfg.data_weights), answers
        name = f"kind-{cache.digest(records.headers(cfg), flags)}"
        return cache.remembered(cfg, file, name, partial(of_file, file))

    kinds = filter(None, (remembered(file) if file.remote else of_file(file) for file in files))
    first = next(kinds, TEXT)
    if cfg.model.vision_codes and first != CLIPS:  # Files of plain text may lie among the clips.
        if CLIPS in kinds:
            return CLIPS
        if not cfg.data_weights:
            say(f"{files[0]} has no vision codes. To make them from images, run prepare.py first.")
    return first


def settings_of(cfg: Config, kind: str, files: list[File]) -> list[Any]:
    """Return the settings that decide the tokens of this `kind` of data."""
    if kind == CHATS:
        return ["conversations"]
    if kind == PAIRS:
        return [[cfg.source_field, cfg.target_field]]
    if kind == TEXT:
        return [cfg.text_field, cfg.txt_document]
    book = codebook.find([file.local.parent for file in files])
    codes = cfg.model.vision_codes, cfg.model.frame_codes, cfg.max_frames, book and book.digest
    return [cfg.text_field, cfg.txt_document, codes]


def digest_of(hashes: dict[File, str], settings: list[Any]) -> str:
    return cache.digest([[file.format, content] for file, content in hashes.items()], *settings)


def source_of(cfg: Config, files: list[File], answers: Sequence[str] = ()) -> Source:
    """Hash `files`, and tell what kind of data they hold."""
    if cfg.model.image_size:
        return captions.source(cfg, files)
    if with_ids := sources.of_format(files, ".bin"):
        if with_ids != files:
            raise UserError(
                f"{with_ids[0]} holds ids, and other files text; give one kind, or --data-weights."
            )
        hashes = {file: found[0] for file, found in _hashes(cfg, files, token_files.survey).items()}
        return Source(TOKENS, hashes, [], cache.digest(list(hashes.values())))
    files = parallel_files.joined(cfg, files)
    hashes = _hashes(cfg, files)
    kind = _kind(cfg, files, answers)
    settings = settings_of(cfg, kind, files)
    if answers:
        kind = PREFERENCES
        settings = [answers, *settings]
    return Source(kind, hashes, settings, digest_of(hashes, settings))


def find(
    cfg: Config, answers: Sequence[str] = (), benchmarks: Collection[str] = (), strict: bool = True
) -> Sources:
    """Find the data that `cfg` names. Files that have the hashes of `benchmarks` are left out.

    For preference data, `answers` has the name of the prompt's field, and then of each answer's.
    """
    if answers and (cfg.model.encoder_layers or not cfg.data):
        raise UserError(f"give a decoder, and as --data records with {list(answers)}.")
    eval_files = listing(cfg, cfg.eval_data, to_validate=True).validation
    evaluated = {file.identity for file in eval_files}
    entries = [(name,) for name in cfg.data] if cfg.data_weights else [cfg.data]
    names = mixtures.names(cfg.data) if cfg.data_weights else ["--data"]
    weights = mixtures.whole_numbers(cfg.data_weights or [1])

    training = []
    validation: list[Source | None] = []
    for entry, name, weight in zip(entries, names, weights, strict=True):
        files, validation_files = (
            listing(cfg, entry, strict=strict)[:2] if entry else samples.files(cfg)
        )
        if benchmarks:
            hashes = _hashes(cfg, [file for file in files if file.format != ".bin"])
            if scored := [file for file in hashes if hashes[file] in benchmarks]:
                say(f"Not trained on, as a benchmark: {some(scored)}")
            files = [file for file in files if file not in scored]
            if not files:
                raise UserError(f"{name} has only --benchmarks, which are never trained on.")
        others = [file for file in files if file.identity not in evaluated]
        if 0 < len(others) < len(files):
            say("The files of --data that are also in --eval-data are left out of training.")
        training.append(replace(source_of(cfg, others or files, answers), name=name, weight=weight))
        validation.append(None)
        if validation_files and (cfg.data_weights or not eval_files):
            found = source_of(cfg, validation_files, answers)
            validation[-1] = replace(found, name=name, weight=weight)
    eval_data = replace(source_of(cfg, eval_files, answers), weight=0) if eval_files else None
    return Sources(training, validation, eval_data)


def _given_for_each(cfg: Config, found: Sources) -> list[Source | None]:
    """Return the validation set that each source has instead of holding out records of its own."""
    return found.validation if cfg.data_weights else [found.eval_data or found.validation[0]]


# --- The tokenizer ---


def most_ids(cfg: Config) -> int:
    """Return the most ids that the run's tokenizer will have, without reading any data."""
    for_decoder = cfg.model.encoder_layers == 0
    size = bpe.size(cfg) or load_tokenizer(cfg.tokenizer, for_decoder=for_decoder).vocab_size
    return size + 1 if cfg.model.image_size else size  # An image model adds the image token.


def _new_tokenizer(cfg: Config, found: Sources) -> Tokenizer:
    everything = found.training + found.given
    with_ids = [source for source in everything if source.kind == TOKENS]
    if with_ids and with_ids != everything:
        raise UserError("to use text beside .bin files, name the --tokenizer that made those.")
    if with_ids:
        count = 1 + max(token_files.survey(cfg, f)[1] for source in with_ids for f in source.hashes)
        say(
            f"A .bin file has no text to train a tokenizer on, so its {count:,} ids stay numbers. "
            "For a model that reads text, name the --tokenizer that made it."
        )
        return numbers_tokenizer(count, for_decoder=cfg.model.encoder_layers == 0)
    if cfg.init:
        raise missing_tokenizer(cfg.init, hub.model_folder(cfg.init, ALL_FILES))
    pairs = zip(found.training, _given_for_each(cfg, found), strict=True)
    return bpe.trained(cfg, found.training, [s for s, given in pairs if not given], found.given)


def make_tokenizer(cfg: Config, found: Sources) -> Tokenizer:
    """Load or train the tokenizer, and add what this model and this data need."""
    if bpe.size(cfg):
        tokenizer = _new_tokenizer(cfg, found)
    else:
        tokenizer = load_tokenizer(cfg.tokenizer, for_decoder=cfg.model.encoder_layers == 0)
    if cfg.model.image_size:
        tokenizer = with_image_token(tokenizer)
    if families.model_type(cfg.model) == "qwen2":
        tokenizer = as_qwen(tokenizer)
    # A padding token that was added after pretraining has no embedding.
    if cfg.init and 0 < cfg.model.vocab_size <= tokenizer.pad:
        tokenizer = replace(tokenizer, pad=tokenizer.eos)
    return templates.with_template(tokenizer) if found.has_chats else tokenizer


def fingerprint(tokenizer: Tokenizer, with_template: bool = False) -> str:
    """Hash the vocabulary. The saved file would change with the library that writes it."""
    vocab = sorted(tokenizer.backend.get_vocab().items())
    template = cache.digest(tokenizer.chat_template) if with_template else ""
    return cache.digest(vocab, *tokenizer.decoder_special_ids) + template


# --- Tokenizing ---


def _examples(cfg: Config, source: Source, shards: token_cache.Shards) -> tuple[Examples, Any]:
    """Return the examples that have a target within the sequence length, and their entries."""
    numbers = np.arange(len(shards.ends))
    entries = shards.entries[numbers]
    ends = shards.ends[numbers]
    starts = np.append(0, ends[:-1])
    bounds = np.stack([starts, starts + entries["prompt"], ends], axis=1)
    examples = Examples(
        shards.corpus, source.kind, bounds, [each.image for each in source.captions]
    )
    if source.kind in (CHATS, PREFERENCES):
        count = len(source.settings[0]) - 1 if source.kind == PREFERENCES else 1
        prompts = entries["prompt"].reshape(-1, count).max(1)
        fits = prompts <= cfg.seq_len
        if not fits.any():
            fix = f"give --seq-len {prompts.min() + 1} or more"
            raise UserError(
                f"no answer in {some([*source.hashes])} starts within a sequence; {fix}."
            )
        if skipped := (~fits).sum():
            message = f"skipped {skipped:,} examples with no target within --seq-len {cfg.seq_len}"
            say(singular(message))
        numbers = np.flatnonzero(fits.repeat(count))
    entries = split.with_large_groups_split(entries[numbers], cfg.eval_fraction)
    return examples.select(numbers), entries


def _pool(cfg: Config, source: Source, tokenizer: Tokenizer) -> Pool:
    """Tokenize a source, or find it in the token cache, and open all its documents."""
    if source.kind == TOKENS:
        shards = token_files.open_all(cfg, list(source.hashes), tokenizer)
        return Pool(source, shards.corpus, shards.entries, shards.ends)

    settings = [source.settings, cfg.control_tokens, cfg.model.encoder_layers > 0]
    settings += [
        tokenizer.backend.to_str(),
        tokenizer.decoder_special_ids,
        tokenizer.bos_in_prompts,
    ]
    if source.kind in (CHATS, PREFERENCES):
        date = tokenizer.date if "strftime_now" in str(tokenizer.chat_template) else ""
        settings += [tokenizer.chat_template, date, records.headers(cfg)]
    parser = records.parser_of(cfg, source)
    folders = tokenizing.tokenize(parser, tokenizer, source.hashes, cache.digest(settings))
    shards = token_cache.open_shards([folder for folder, _ in folders])
    if cfg.data or not source.name:  # The user cannot change the built-in sample.
        say_counts(shards.remarks)
    if not len(shards.ends):
        raise UserError(f"there is no text in {some([*source.hashes])}; give other data.")
    if cfg.init and 0 < cfg.model.vocab_size <= shards.largest_id < tokenizer.vocab_size:
        token = tokenizer.backend.id_to_token(shards.largest_id)
        raise UserError(f"the data has the token {token}, for which {cfg.init} has no embedding.")
    pool = Pool(source, shards.corpus, shards.entries, shards.ends, folders, list(shards.remarks))
    if pool.is_stream:
        return pool
    examples, entries = _examples(cfg, source, shards)
    return replace(pool, content=examples, entries=entries)


def for_evaluation(cfg: Config, found: Sources, tokenizer: Tokenizer) -> Split:
    """Tokenize only --eval-data, for a run that takes no training steps."""
    subsets = [Subset(_pool(cfg, found.eval_data, tokenizer))] if found.eval_data else []
    return Split(subsets, subsets)


def tokenize(cfg: Config, found: Sources, tokenizer: Tokenizer) -> Split:
    """Tokenize every source. A source without validation files is on both sides until `draw`."""
    for source, given in zip(found.training, _given_for_each(cfg, found), strict=True):
        if given and (given.kind in STREAMS) != (source.kind in STREAMS):
            raise UserError(
                "one of --data and --eval-data holds pairs and one text; give one kind."
                if cfg.data or given.kind in STREAMS
                else "--eval-data holds pairs, so give pairs as --data too; they may be the same."
            )
    # Validation files come first: they are small, and a mistake in them should not wait for hours.
    overall = for_evaluation(cfg, found, tokenizer).validation
    splits = [split.start_of(_pool(cfg, s, tokenizer)) if s else None for s in found.validation]
    training = [Subset(_pool(cfg, source, tokenizer)) for source in found.training]
    validation = [given or whole for given, whole in zip(splits, training, strict=True)]
    return Split(training, validation + overall if cfg.data_weights else overall or validation)


def draw(cfg: Config, whole: Split, inherited: np.ndarray) -> Split:
    """Split the data of a new run, whose ancestors have trained on the `inherited` keys."""
    result = split.drawn(whole, cfg.eval_fraction, inherited)
    names = cfg.data if cfg.data_weights else ["--data"]
    for name, subset in zip(names, result.training, strict=False):
        if subset.is_empty:
            raise UserError(f"all of {name} is held out; leave it out, or give other --eval-data.")
        if subset.pool.is_stream and len(subset.content) < 3:
            raise UserError(f"{name} is too short to train on and hold any out; give more text.")
    for subset in result.validation:
        if subset.is_empty:
            name = subset.pool.source.name or "--eval-data"
            say(
                f"Warning: {name} has no validation set, as all that it could hold is trained on, "
                "by this run or one that it starts from. Give other --eval-data."
            )
    return result
