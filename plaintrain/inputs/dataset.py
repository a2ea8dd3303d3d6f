"""A run's data: found, recognised as one of the kinds, tokenised and split.

A kind is a module with these. One that has no text, or no files to stream, lacks the first few.

    reading     what to take from a file
    records     each record of some parts of files
    contents    a record's texts, what its copies have too, and what its group has
    documents   records as ids, for a token store
    open        all of a source, tokenised
    rows        those of a part of that; with `whole`, as they are evaluated
    describe    that part in a line of the summary
    notes       what the user should hear of the parts to train and to evaluate on
    PAIRED      whether it has examples with a source and a target, and not documents
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import data
from data import Rows
from plaintrain.hf import families, hub
from plaintrain.inputs import (
    bpe,
    captions,
    chats,
    clips,
    codebook,
    held_out,
    ids,
    mixtures,
    pairs,
    readers,
    sources,
    templates,
    text,
)
from plaintrain.inputs.cache import cached, digest, file_hash, remembered
from plaintrain.inputs.encoder import TEMPLATED
from plaintrain.inputs.held_out import Part, Past, Split
from plaintrain.inputs.pieces import Found
from plaintrain.inputs.tokenizer import (
    Tokenizer,
    as_qwen,
    load_tokenizer,
    numbers_tokenizer,
    with_image_token,
)
from plaintrain.settings import Config, UserError
from plaintrain.system import workers
from plaintrain.system.console import progress_bar, say, singular

_SAMPLED = 64  # of a program's own rows, which tell one set of them from another

# --- Recognising ---


def _survey(cfg: Config, path: Path) -> tuple[str, int]:
    """A .bin file's hash and largest id."""
    file = ids.open_file(path)
    return remembered(cfg, path, f"ids-{file.dtype[-2:]}", partial(ids.survey, file))


def _first_fields(cfg: Config, files: list[Path]) -> tuple[Any, set[str]]:
    """The first file that is not empty, and its first record's fields, in lower case too."""
    headers = [[cfg.text_field], list(pairs.fields(cfg)), chats.ALPACA, chats.sides(cfg)]
    for path in files:
        find = partial(readers.first_fields, path, headers)
        fields = find() if isinstance(path, Path) else remembered(cfg, path, digest(headers), find)
        if fields is not None:
            return path, {name.strip().casefold() for name in fields} | set(fields)
    return files and files[0], set()


def _has_sides(cfg: Config, fields: set[str]) -> bool:
    """Whether a source and a target are lists of messages."""
    return {f"{name.casefold()}[]" for name in chats.sides(cfg)} <= fields


def _holds_pairs(cfg: Config, path: Path, fields: set[str]) -> bool:
    """Many corpora of plain text have a field "source" too, so the text's field goes first."""
    has_text = cfg.text_field in fields
    if "image" in fields and has_text:
        say(f"This model has no image encoder, so only the text of {path} is read.")
    if (cfg.source_field, cfg.target_field) == (Config.source_field, Config.target_field):
        return not has_text and set(pairs.fields(cfg)) <= fields
    named = {name.partition(".")[0].casefold() for name in pairs.fields(cfg)}
    return not cfg.data_weights or named <= fields  # The flags serve those sources that have them.


def _holds_conversations(cfg: Config, path: Path, fields: set[str]) -> bool:
    lists = [name for name in chats.LISTS if name in fields]
    lists += chats.sides(cfg) if _has_sides(cfg, fields) else []
    if not (lists or set(chats.ALPACA) <= fields):
        return False
    if cfg.text_field in fields and cfg.text_field not in (*lists, "instruction"):
        mend = f"--text-field {[*lists, 'instruction'][0]}"
        say(f"Only the {cfg.text_field!r} of {path} is read. For its conversations, give {mend}.")
        return False
    if cfg.model.encoder_layers:
        raise UserError(
            f"{path} holds conversations, which need a decoder, such as one from --init. "
            "For pairs, give --source-field and --target-field."
        )
    return True


def _holds_records(cfg: Config, files: list[Path], first: Path, fields: set[str]) -> bool:
    """For a model without vision codes, "fields" may also be some other thing beside a text."""
    if cfg.model.vision_codes:
        return any(map(clips.holds_records, files))
    if cfg.model.encoder_layers or {cfg.text_field, cfg.source_field} & fields:
        return False
    return "fields" in fields and isinstance(first, Path) and clips.holds_records(first)


def _for_each(function: Callable, cfg: Config, files: list[Path]) -> list[Any]:
    with workers.threads(8) as threads:
        results = threads.map(partial(function, cfg), files)
        return [*progress_bar("checking files", len(files), iterable=results, leave=False, delay=2)]


def recognise(cfg: Config, files: list[Path]) -> Found:
    """The kind of `files`, and a hash of all that decides their tokens but the tokenizer."""
    if cfg.model.image_size:
        return captions.recognise(cfg, files)
    if with_ids := [path for path in files if readers.file_format(path) == ".bin"]:
        if with_ids != files:
            raise UserError(
                f"{with_ids[0]} holds ids, and other files text; give one kind, or --data-weights."
            )
        digests, largest = zip(*_for_each(_survey, cfg, files), strict=True)
        hashes, most = (dict(zip(files, each, strict=True)) for each in (digests, largest))
        return Found(ids, files, digest(digests), hashes, largest_ids=most)
    hashes = dict(zip(files, _for_each(file_hash, cfg, files), strict=True))
    contents = [[readers.file_format(path), content] for path, content in hashes.items()]
    (first, fields), sample = _first_fields(cfg, files), [] if files else readers.sample_documents()

    def found(kind: Any, *layout: Any) -> Found:
        content = digest(contents or sample, *layout)
        return Found(kind, files, content, hashes, layout, records=sample)

    if _holds_records(cfg, files, first, fields):
        book, model = codebook.find([file.parent for file in files]), cfg.model
        layout = model.vision_codes, model.frame_codes, cfg.max_frames, book and book.digest
        return found(clips, cfg.text_field, cfg.txt_document, layout)
    if cfg.model.vision_codes and not cfg.data_weights:
        say(f"{first} has no vision codes. To make them of pictures, run prepare.py first.")
    if files and not _has_sides(cfg, fields) and _holds_pairs(cfg, first, fields):
        return found(pairs, list(pairs.fields(cfg)))
    if files and _holds_conversations(cfg, first, fields):
        return found(chats, "conversations")
    return found(text, cfg.text_field, cfg.txt_document)


# --- Finding ---


class Files(NamedTuple):
    """What a run reads. Without --data-weights, all of --data is one source."""

    sources: list[Found]
    validation: list[Found | None]  # of each source
    eval_data: Found | None

    @property
    def given(self) -> list[Found]:
        """What the user has set apart to hold out."""
        return [found for found in (*self.validation, self.eval_data) if found]

    @property
    def fingerprints(self) -> dict[str, str]:
        both = {"data": self.sources, "eval_data": self.given}
        return {name: " ".join(found.digest for found in each) for name, each in both.items()}

    @property
    def has_chats(self) -> bool:
        return any(found.kind is chats for found in self.sources + self.given)


def _with_pairs(cfg: Config, *names: Any, held_out: bool) -> sources.Listing:
    train, validation = sources.find(cfg, *names, held_out=held_out)
    return sources.Listing(pairs.joined(cfg, train), pairs.joined(cfg, validation))


def _listing(
    cfg: Config, names: Sequence[str], lister: Callable = _with_pairs, *, held_out: bool = False
) -> sources.Listing:
    pictures = captions.find_files if cfg.model.image_size else None
    listing = lister(cfg, names, pictures, held_out=held_out)
    if cfg.model.vision_codes and not cfg.data and not names:
        sample = cached(cfg, "moving-shapes-1", codebook.draw_sample)
        return sources.Listing([sample / ("valid.jsonl" if held_out else "train.jsonl")], [])
    return listing


def find_data(cfg: Config) -> tuple[list[Path], list[Path]]:
    """The files to train on and to evaluate on."""
    train, validation = _listing(cfg, cfg.data)
    return train, _listing(cfg, cfg.eval_data, held_out=True).train or validation


def find(cfg: Config, lister: Callable = _with_pairs) -> Files:
    """List, hash and recognise what `cfg` names."""
    eval_files = _listing(cfg, cfg.eval_data, lister, held_out=True).train
    evaluated, found, apart = {file.resolve() for file in eval_files}, [], []
    for names in [(name,) for name in cfg.data] if cfg.data_weights else [cfg.data]:
        files, validation = _listing(cfg, names, lister)
        others = [file for file in files if file.resolve() not in evaluated]
        if 0 < len(others) < len(files):
            say("The files of --data that are also in --eval-data are left out of training.")
        found.append(recognise(cfg, others or files))
        is_used = validation and (cfg.data_weights or not eval_files)
        apart.append(recognise(cfg, validation) if is_used else None)
    return Files(found, apart, recognise(cfg, eval_files) if eval_files else None)


def _apart(cfg: Config, files: Files) -> list[Found | None]:
    """For each source, what it holds out instead of a draw of its own."""
    return files.validation if cfg.data_weights else [files.eval_data or files.validation[0]]


# --- The tokenizer ---


def most_ids(cfg: Config) -> int:
    """The most ids that the run's tokenizer will have."""
    for_decoder = cfg.model.encoder_layers == 0
    size = bpe.size(cfg) or load_tokenizer(cfg.tokenizer, for_decoder=for_decoder).vocab_size
    return size + bool(cfg.model.image_size)


def _new_or_loaded(cfg: Config, files: Files) -> tuple[Tokenizer, list[Past]]:
    for_decoder, found = cfg.model.encoder_layers == 0, files.sources + files.given
    if bpe.size(cfg) is None:
        return load_tokenizer(cfg.tokenizer, for_decoder=for_decoder), []
    if len({each.kind is ids for each in found}) > 1:
        raise UserError("to use text beside .bin files, name the --tokenizer that made those.")
    if found[0].kind is ids:
        count = 1 + max(max(each.largest_ids.values()) for each in found)
        say(
            f"A .bin file has no text to train a tokenizer on, so its {count:,} ids stay numbers. "
            "For a model that reads text, name the --tokenizer that made it."
        )
        return numbers_tokenizer(count, for_decoder=for_decoder), []
    if cfg.init:
        raise UserError(
            f"--init {cfg.init} has no tokenizer.json, nor a vocab.json with a merges.txt, and its "
            "weights would not know a new BPE's ids. Name the --tokenizer that it was trained with."
        )
    return bpe.trained(cfg, files.sources, [not found for found in _apart(cfg, files)], files.given)


def for_model(cfg: Config, tokenizer: Tokenizer) -> Tokenizer:
    """As the run's model needs it."""
    if cfg.model.image_size:
        tokenizer = with_image_token(tokenizer)
    if families.model_type(cfg.model) == "qwen2":
        tokenizer = as_qwen(tokenizer)
    if cfg.init and tokenizer.pad >= cfg.model.vocab_size > 0:  # It was added after the training.
        tokenizer = replace(tokenizer, pad=tokenizer.eos)
    return tokenizer


def make_tokenizer(cfg: Config, files: Files) -> tuple[Tokenizer, list[Past]]:
    """With what it leaves each source to hold out."""
    tokenizer, pasts = _new_or_loaded(cfg, files)
    tokenizer = for_model(cfg, tokenizer)
    if files.has_chats:
        tokenizer = templates.with_template(tokenizer)
    return tokenizer, pasts or [Past()] * len(files.sources)


def fingerprint(tokenizer: Tokenizer) -> str:
    """Not the saved file's hash, which changes with the version of the library that writes it."""
    return digest(sorted(tokenizer.backend.get_vocab().items()), *tokenizer.decoder_controls)


def fingerprints(files: Files, tokenizer: Tokenizer) -> dict[str, str]:
    """For each setting that names content, a hash of that content."""
    template = digest(tokenizer.chat_template) if files.has_chats else ""
    return files.fingerprints | {"tokenizer": fingerprint(tokenizer) + template}


# --- Tokenising and holding out ---


def _opened(cfg: Config, found: Found, tokenizer: Tokenizer) -> held_out.Pool:
    return replace(found.kind.open(cfg, found, tokenizer), kind=found.kind, found=found)


def tokenise(cfg: Config, files: Files, tokenizer: Tokenizer) -> Split:
    """Nothing is drawn yet: a source that is given no held-out part is whole on both sides."""
    pairs = list(zip(files.sources, _apart(cfg, files), strict=True))
    if any(apart and apart.kind.PAIRED != found.kind.PAIRED for found, apart in pairs):
        raise UserError(
            "one of --data and --eval-data holds pairs and one text; give one kind."
            if cfg.data or files.sources[0].kind.PAIRED
            else "--eval-data holds pairs, so give pairs as --data too; they may be the same."
        )
    # Held-out files first: they are few, and a mistake in them should not wait for hours.
    overall = [Part(_opened(cfg, files.eval_data, tokenizer))] if files.eval_data else []
    apart = [
        held_out.start_of(_opened(cfg, each, tokenizer)) if each else None
        for each in files.validation
    ]
    trained = [Part(_opened(cfg, found, tokenizer)) for found in files.sources]
    hub.forget(file for found in files.sources + files.given for file in found.files)
    own = [given or whole for given, whole in zip(apart, trained, strict=True)]
    is_used = [weight > 0 for weight in cfg.data_weights or [1]]
    return Split(trained, own + overall if cfg.data_weights else overall or own, is_used)


def draw(cfg: Config, whole: Split, pasts: Sequence[Past]) -> Split:
    """The split of a new run."""
    split = held_out.drawn(whole, cfg.eval_fraction, pasts)
    names = [*cfg.data, "--eval-data"] if cfg.data_weights else ["--data"]
    for name, part in zip(names, split.trained, strict=False):
        if part.is_empty and cfg.data_weights:
            raise UserError(f"all of {name} is held out; leave it out, or give other --eval-data.")
        if part.pool.ends is not None and len(part.content) < 3:
            raise UserError(f"{name} is too short to train on and hold any out; give more text.")
    for name, part in zip(names, split.held_out, strict=False):
        if part.is_empty:
            cause = "the run of --branch has trained on it" if pasts[0].trained else "none is fit"
            raise UserError(
                f"nothing of {name} can be held out, as {cause}; give other --eval-data."
            )
        if part.pool.ends is not None and len(part.content) < 2:
            raise UserError("--eval-data has only one token; give more.")
    return split


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """A run's data, tokenised."""

    tokenizer: Tokenizer
    kind: Any  # the module that makes rows of the next two; None if they are a program's own
    train: Any
    held_out: Any
    fingerprints: dict[str, str]
    split: Split | None = None
    has_chats: bool = False
    turn_end: int | None = None  # the id that ends an answer in the tokenizer's chat template

    @property
    def paired(self) -> bool:
        """Whether each row is made of examples."""
        kinds = [source.kind for source in self.train] if self.kind is mixtures else [self.kind]
        return all(kind and kind.PAIRED for kind in kinds)

    def rows(self, cfg: Config) -> tuple[Rows, Rows]:
        """To train on, and to evaluate on, of which there may be none."""
        if self.kind is None:
            return _checked(cfg, self.train), _checked(cfg, self.held_out)
        if self.train is None:  # There are only benchmarks. This row gives the step its shapes.
            empty = data.pack_pairs([], [], cfg.seq_len, self.tokenizer)
            train = Rows(count=1, build=lambda *_: empty)
        else:
            train = self.kind.rows(cfg, self.train, self.tokenizer, False)
        if not self.held_out:
            return train, Rows(count=0, build=train.build)
        rows = self.kind.rows(cfg, self.held_out, self.tokenizer, True)
        if not rows.count or not all(own.count for _, own in rows.mixed):
            raise UserError("the held-out ids have no token to predict; give more as --eval-data.")
        return train, rows

    def describe(self, part: Any, rows: Rows) -> str:
        """One of the two, for the summary."""
        if not rows.count:
            return "nothing"
        if self.kind is None:
            return f"{rows.count:,} rows of the caller's"
        return self.kind.describe(part, rows.count)

    def notes(self, cfg: Config) -> list[str]:
        """What the user should hear of both."""
        return self.kind.notes(cfg, self.train, self.held_out) if self.kind and self.train else []


def _say_copies(split: Split) -> None:
    what = "examples" if split.held_out[0].pool.ends is None else "documents"
    keys = [held_out.keys_of([part]) for part in split.held_out if not part.is_trained_on]
    if repeats := sum(len(each) - len(np.unique(each)) for each in keys):
        say(singular(f"Copies: {repeats:,} held-out {what}, each held out with what it repeats."))
    drawn = sum(len(part.chosen or ()) for part in split.held_out if not split.is_given(part))
    if copies := sum(len(part.without) for part in split.trained) - drawn:
        say(
            singular(f"Copies: {copies:,} {what} of --data not trained on, for being held out too.")
        )
    if seen := sum(len(part.without) for part in split.held_out):
        say(singular(f"Copies: {seen:,} {what} not held out, for being trained on too."))
    if any(part.is_trained_on for part in split.held_out):
        say("The held-out data is the very same as --data, so it is trained on too.")


def prepared(cfg: Config, files: Files, tokenizer: Tokenizer, split: Split | None) -> Prepared:
    """Without a `split`, the run only evaluates, on --eval-data if there is any."""
    if split is None:
        kind = (files.eval_data or files.sources[0]).kind
        train = apart = files.eval_data and kind.open(cfg, files.eval_data, tokenizer).content
    elif cfg.data_weights:
        kind, (train, apart) = mixtures, mixtures.sources(cfg, split)
    else:
        kind = files.sources[0].kind
        train, apart = split.trained[0].content, split.held_out[0].content
    if split:
        _say_copies(split)
    parts = split.trained if split else []
    is_templated = files.has_chats or (
        tokenizer.chat_template
        and any(TEMPLATED in part.pool.remarks or part.pool.kind is pairs for part in parts)
    )
    return Prepared(
        tokenizer=tokenizer,
        kind=kind,
        train=train,
        held_out=apart,
        fingerprints=fingerprints(files, tokenizer),
        split=split,
        has_chats=files.has_chats,
        turn_end=templates.template(tokenizer).turn_end() if is_templated else None,
    )


# --- Rows that a program brings itself, in place of --data and --eval-data ---


def named_after(cfg: Config, rows: Rows | None, apart: Rows | None) -> Config:
    """`cfg` with the rows' length, and with hashes of them in place of files' names."""

    def name(rows: Rows) -> tuple[str]:
        sample = [data.eval_row(rows, n) for n in range(0, rows.count, -(-rows.count // _SAMPLED))]
        content = [np.asarray(array).tobytes().hex() for array in jax.tree.leaves(sample)]
        return (digest(rows.count, content, *filter(None, [rows.digest])),)

    if not rows or cfg.data or cfg.eval_data:
        raise UserError("give rows, with eval_rows or without, and then no data or eval_data.")
    if min(rows.count, apart.count if apart else rows.count - 1) < 1:
        raise UserError("there must be a row to train on, and one to evaluate on.")
    length = len(data.eval_row(rows, 0).tokens)
    return replace(cfg, data=name(rows), eval_data=name(apart) if apart else (), seq_len=length)


def _checked(cfg: Config, rows: Rows) -> Rows:
    """On a device, an index past a table gives no error, only a wrong row."""

    def build(*arguments: Any) -> Any:
        row, count = rows.build(*arguments), cfg.model.vocab_size + cfg.model.vision_vocab_size
        source = row.source or row
        if bool(row.source) != bool(cfg.model.encoder_layers):
            raise UserError("a row must have a source exactly if the model has an encoder.")
        if any(x.min() < 0 or x.max() >= count for x in (row.tokens, row.targets, source.tokens)):
            raise UserError(f"a row has an id outside the model's 0 to {count - 1:,}.")
        if max(row.positions.max(), source.positions.max()) >= cfg.model.max_positions:
            raise UserError(f"a row goes past the model's {cfg.model.max_positions:,} positions.")
        return row

    return replace(rows, build=build)


def of_rows(cfg: Config, rows: Rows, apart: Rows | None, words: Tokenizer | None) -> Prepared:
    """For a config that is `named_after` them. Without any `apart`, the last ones are held out."""
    if not apart:
        count, build = max(round(cfg.eval_fraction * rows.count), 1), rows.build
        rows = replace(rows, count=rows.count - count)
        apart = replace(rows, count=count, build=lambda n, rng: build(rows.count + n, rng))
    for_decoder = cfg.model.encoder_layers == 0
    if not words and (size := bpe.size(cfg)):  # With no text, the last ids are the controls.
        count = (cfg.model.vocab_size or size) - (1 if for_decoder else 4)
        words = numbers_tokenizer(count, for_decoder=for_decoder)
    words = words or load_tokenizer(cfg.tokenizer, for_decoder=for_decoder)
    hashes = {"data": cfg.data[0], "eval_data": "".join(cfg.eval_data)}
    hashes["tokenizer"] = fingerprint(words)
    end = templates.template(words).turn_end() if words.chat_template else None
    return Prepared(
        tokenizer=words, kind=None, train=rows, held_out=apart, fingerprints=hashes, turn_end=end
    )
