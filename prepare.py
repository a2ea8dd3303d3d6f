"""Users' files in, a tokenizer and cached token stores out.

train.py does all that by itself. As a command, this does it ahead, or makes vision codes:

python prepare.py --preset bart_base --data corpus/     # the flags of train.py
python prepare.py frames/ --out clips/                  # pictures to codes, for the lwm presets
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tyro

import data
from config import Config, UserError, parse_args
from plaintrain.inputs import (
    bpe,
    captions,
    chats,
    footage,
    held_out,
    ids,
    mixtures,
    remote,
    sources,
    templates,
)
from plaintrain.inputs.cache import cached, digest
from plaintrain.inputs.held_out import Part, Past, Split
from plaintrain.inputs.pieces import Found
from plaintrain.inputs.recognition import recognise
from plaintrain.inputs.tokenizer import (
    Tokenizer,
    load_tokenizer,
    numbers_tokenizer,
    with_image_token,
)
from plaintrain.system import console
from plaintrain.system.console import say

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


def _listing(
    cfg: Config, names: Sequence[str], lister: Callable = sources.find, *, held_out: bool = False
) -> sources.Listing:
    pictures = captions.find_files if cfg.model.image_size else None
    listing = lister(cfg, names, pictures, held_out=held_out)
    if cfg.model.vision_codes and not cfg.data and not names:
        sample = cached(cfg, "moving-shapes-1", footage.draw_sample)
        return sources.Listing([sample / ("valid.jsonl" if held_out else "train.jsonl")], [])
    return listing


def find_data(cfg: Config) -> tuple[list[Path], list[Path]]:
    """The files to train on and to evaluate on."""
    train, validation = _listing(cfg, cfg.data)
    return train, _listing(cfg, cfg.eval_data, held_out=True).train or validation


def find(cfg: Config, lister: Callable = sources.find) -> Files:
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


def tokenizer_size(cfg: Config) -> int:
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


def make_tokenizer(cfg: Config, files: Files) -> tuple[Tokenizer, list[Past]]:
    """With what it leaves each source to hold out."""
    tokenizer, pasts = _new_or_loaded(cfg, files)
    if cfg.model.image_size:
        tokenizer = with_image_token(tokenizer)
    if cfg.init and tokenizer.pad >= cfg.model.vocab_size > 0:  # It was added after the training.
        tokenizer = replace(tokenizer, pad=tokenizer.eos)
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
    return replace(found.kind.open(cfg, found, tokenizer), kind=found.kind)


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
    remote.forget(file for found in files.sources + files.given for file in found.files)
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
    kind: Any  # the module that makes rows of the next two
    train: Any
    held_out: Any
    fingerprints: dict[str, str]
    split: Split | None = None
    turn_end: int | None = None  # of conversations, the id that ends an answer

    @property
    def paired(self) -> bool:
        """Whether each row is made of examples."""
        kinds = [source.kind for source in self.train] if self.kind is mixtures else [self.kind]
        return all(kind.PAIRED for kind in kinds)

    def rows(self, cfg: Config) -> tuple[data.Rows, data.Rows]:
        """To train on, and to evaluate on, of which there may be none."""
        if self.train is None:  # There are only benchmarks. This row gives the step its shapes.
            empty = data.pack_pairs([], [], cfg.seq_len, self.tokenizer)
            train = data.Rows(count=1, build=lambda *_: empty)
        else:
            train = self.kind.rows(cfg, self.train, self.tokenizer, False)
        if not self.held_out:
            return train, data.Rows(count=0, build=train.build)
        rows = self.kind.rows(cfg, self.held_out, self.tokenizer, True)
        if not rows.count or not all(own.count for _, own in rows.mixed):
            raise UserError("the held-out ids have no token to predict; give more as --eval-data.")
        return train, rows


def _say_copies(split: Split) -> None:
    what = "examples" if split.held_out[0].pool.ends is None else "documents"
    keys = [held_out.keys_of([part]) for part in split.held_out if not part.is_trained_on]
    if repeats := sum(len(each) - len(np.unique(each)) for each in keys):
        say(f"Copies: {repeats:,} held-out {what} repeat others, and are held out with them.")
    drawn = sum(len(part.chosen or ()) for part in split.held_out if not split.is_given(part))
    if copies := sum(len(part.without) for part in split.trained) - drawn:
        say(f"Copies: {copies:,} {what} of --data are not trained on, as they are held out too.")
    if seen := sum(len(part.without) for part in split.held_out):
        say(f"Copies: {seen:,} {what} are not held out, as they are trained on too.")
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
        kind, train, apart = (
            files.sources[0].kind,
            split.trained[0].content,
            split.held_out[0].content,
        )
    if split:
        _say_copies(split)
    return Prepared(
        tokenizer=tokenizer,
        kind=kind,
        train=train,
        held_out=apart,
        fingerprints=fingerprints(files, tokenizer),
        split=split,
        turn_end=templates.template(tokenizer).turn_end() if files.has_chats else None,
    )


def prepare(cfg: Config) -> Prepared:
    """Find, tokenise and split the data of a new run, or take it from the cache."""
    files = find(cfg)
    tokenizer, pasts = make_tokenizer(cfg, files)
    return prepared(cfg, files, tokenizer, draw(cfg, tokenise(cfg, files, tokenizer), pasts))


def main(args: Sequence[str] | None = None) -> None:
    """With --preset, tokenise for that command of train.py. Else turn pictures into codes."""
    args = sys.argv[1:] if args is None else args
    with console.command():
        if {"--preset", "--data"} & {argument.partition("=")[0] for argument in args}:
            from plaintrain.runs import ahead  # It settles what a run would.

            ahead.tokenise(parse_args(args))
        else:
            footage.write_data(tyro.cli(footage.Flags, args=args))


if __name__ == "__main__":
    main()
