"""Tokenise a run's data ahead, or make vision codes of pictures. train.py needs neither for text.

python prepare.py --preset bart_base --data corpus/     # the flags of train.py
python prepare.py frames/ --out clips/                  # pictures to codes, for the lwm presets
"""

import sys
from collections.abc import Sequence

import tyro

from config import parse_args
from plaintrain.inputs import cache, codebook, dataset, several, sources
from plaintrain.inputs.dataset import Prepared
from plaintrain.runs import origins, setup
from plaintrain.settings import Config
from plaintrain.system import console


def _with_origin(cfg: Config) -> Config:
    """With the architecture and the tokenizer of --init or --branch."""
    origin = origins.of_parent(cfg) if cfg.branch else None
    origin = origin or (origins.of_init(cfg, weights=False) if cfg.init else None)
    fed = origins.applied(cfg, origin, []) if origin else cfg
    return setup.with_codebook(fed, origin)[0]


def prepare(cfg: Config) -> Prepared:
    """Find, tokenise and split the data of a new run, or take it from the cache."""
    files = dataset.find(cfg := _with_origin(cfg))
    tokenizer, pasts = dataset.make_tokenizer(cfg, files)
    split = dataset.draw(cfg, dataset.tokenise(cfg, files, tokenizer), pasts)
    return dataset.prepared(cfg, files, tokenizer, split)


def answers(cfg: Config, prompt: str, *fields: str) -> several.Answers:
    """Likewise for a decoder's records that have a `prompt` and an answer in each of `fields`."""
    return several.read(_with_origin(cfg), prompt, fields)


def _ahead(asked: Config) -> None:
    """Fill the cache that train.py will look in, on a machine that need not hold the model."""
    text = prepare(cfg := sources.with_default(asked, "any", None))
    cfg = _with_origin(cfg)
    where = cache.cache_name(cfg) or cache.cache_folder(cfg)
    console.say(f"Tokenised, in {where}: {text.describe(text.train, text.rows(cfg)[0])}")


def main(args: Sequence[str] | None = None) -> None:
    """With --preset, tokenise for that command of train.py. Else turn pictures into codes."""
    args = sys.argv[1:] if args is None else args
    with console.command():
        if {"--preset", "--data", "--config"} & {argument.partition("=")[0] for argument in args}:
            _ahead(parse_args(args))
        else:
            codebook.write_data(tyro.cli(codebook.Flags, args=args))


if __name__ == "__main__":
    main()
