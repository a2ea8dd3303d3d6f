"""Choose the corpus that a full-size preset trains on, on an accelerator and without --data."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from plaintrain.inputs.cache import cache_folder
from plaintrain.inputs.sources import WIKIPEDIA
from plaintrain.settings import Config, UserError
from plaintrain.system.console import say


class _Corpus(NamedTuple):
    path: str
    name: str
    download_gb: int  # Both sizes are rough.
    tokens_gb: int
    presets: str


_DOWNLOADS_GB = 9  # The downloads that are on the disk at any one time take about this much.
_EDU = "hf://datasets/HuggingFaceFW/fineweb-edu/sample"
_CORPORA = [
    _Corpus(
        WIKIPEDIA, "the English Wikipedia (CC BY-SA)", 12, 15, "bart_base bart_large bart_fast"
    ),
    _Corpus(
        f"{_EDU}/10BT", "10B tokens of FineWeb-Edu (ODC-By)", 29, 32, "gpt2_small gpt_fast llama_1b"
    ),
    _Corpus(
        f"{_EDU}/100BT",
        "100B tokens of FineWeb-Edu (ODC-By)",
        290,
        320,
        "llama_7b llama_70b mixtral_8x7b",
    ),
]


def _room_gb(cache: Path) -> float:
    """Return the free disk space, plus that of cached tokens, which may be the corpus's own."""
    existing = next(path for path in (cache, *cache.absolute().parents) if path.exists())
    cached = sum(file.stat().st_size for file in cache.glob("tokens-*/*.bin"))
    return (shutil.disk_usage(existing).free + cached) / 1e9


def with_default(cfg: Config, platform: str, earlier: Config | None) -> Config:
    """Give `cfg` its preset's corpus if it has no --data. A run keeps its `earlier` choice."""
    corpus = next((each for each in _CORPORA if cfg.preset in each.presets.split()), None)
    if cfg.data or not corpus:
        return cfg
    trains = platform != "cpu" and not cfg.is_idle
    if not (earlier.data == (corpus.path,) if earlier else trains):
        return cfg
    cache = cache_folder(cfg)
    needed = corpus.tokens_gb + _DOWNLOADS_GB
    room = _room_gb(cache)
    if room < needed:
        raise UserError(
            f"without --data, {cfg.preset} trains on {corpus.name}. That needs about {needed} GB "
            f"of disk in {cache}, which has room for {room:,.0f}. Give a --cache-dir on a larger "
            "disk, or other --data."
        )
    say(
        f"No --data was given, so this trains on {corpus.name}: {corpus.path}\n"
        f"Unless they are there already, it downloads about {corpus.download_gb} GB, a few files "
        f"at a time, and keeps about {corpus.tokens_gb} GB of tokens in {cache} on each host."
    )
    return replace(cfg, data=(corpus.path,))
