"""Tokenize a run's data ahead of time, or turn images into vision codes.

python prepare.py --preset bart_base --data corpus/     # the flags of train.py
python prepare.py frames/ --out clips/                  # images to codes, for the lwm presets
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import tyro

from config import parse_args
from plaintrain.inputs import cache, default_corpora, make_codes
from plaintrain.inputs.packing import Answers
from plaintrain.inputs.prepared import Prepared, answer_fields
from plaintrain.inputs.tokenizer import Tokenizer
from plaintrain.runs import origins, sizes, splits
from plaintrain.settings import Config
from plaintrain.system import console


class Preferences(NamedTuple):
    """Records that have several answers, tokenized and split."""

    tokenizer: Tokenizer
    train: Answers
    held_out: Answers
    digest: str  # a hash of the files


def _with_origin(cfg: Config) -> Config:
    """Give `cfg` the architecture and the tokenizer of --init or --branch."""
    origin = origins.of_parent(cfg) if cfg.branch else None
    origin = origin or (origins.of_init(cfg, weights=False) if cfg.init else None)
    if origin:
        cfg = origins.inherit(cfg, origin, [])
    return sizes.with_codebook(cfg, origin)[0]


def prepare(cfg: Config) -> Prepared:
    """Find, tokenize and split the data, exactly as a new run with this config would."""
    return splits.open_data(_with_origin(cfg))[0]


def answers(cfg: Config, prompt: str, *fields: str) -> Preferences:
    """Do the same for records that have a `prompt` and an answer in each of `fields`."""
    data, _ = splits.open_data(_with_origin(cfg), answers=answer_fields(cfg, fields, prompt))
    return Preferences(data.tokenizer, data.train, data.held_out, cache.digest(data.fingerprints))


def _fill_cache(cfg: Config) -> None:
    """Fill the cache that train.py will look in, on a machine that need not hold the model."""
    data = prepare(default_corpora.with_default(cfg, "any", None))
    where = cache.cache_name(cfg) or cache.cache_folder(cfg)
    summary = data.describe(data.split.training, data.rows(data.cfg)[0])[0]
    console.say(console.singular(f"Tokenized, in {where}: {summary}"))


def main(args: Sequence[str] | None = None) -> None:
    """With --preset, tokenize for that command of train.py. Otherwise, turn images into codes."""
    args = sys.argv[1:] if args is None else args
    with console.command():
        if {"--preset", "--data", "--config"} & {argument.partition("=")[0] for argument in args}:
            _fill_cache(parse_args(args))
        else:
            make_codes.write_data(tyro.cli(make_codes.Flags, args=args))


if __name__ == "__main__":
    main()
