"""The text that a full-size preset trains on when an accelerator's run has no --data."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from config import Config, UserError
from plaintrain.inputs.sources import WIKIPEDIA
from plaintrain.system.console import say
from utils import cache_folder


class _Corpus(NamedTuple):
    path: str
    name: str
    download_gb: int  # Both sizes are rough.
    tokens_gb: int


_PASSING_GB = 9  # of downloaded files, on the disk at once
_EDU = "hf://datasets/HuggingFaceFW/fineweb-edu/sample"
_WIKIPEDIA = _Corpus(WIKIPEDIA, "the English Wikipedia (CC BY-SA)", 12, 15)
_EDU_10 = _Corpus(f"{_EDU}/10BT", "10B tokens of FineWeb-Edu (ODC-By)", 29, 32)
_EDU_100 = _Corpus(f"{_EDU}/100BT", "100B tokens of FineWeb-Edu (ODC-By)", 290, 320)
_BY_PRESET = {"bart_base": _WIKIPEDIA, "bart_large": _WIKIPEDIA, "gpt2_small": _EDU_10}
_BY_PRESET |= {"bart_fast": _WIKIPEDIA, "gpt_fast": _EDU_10, "llama_1b": _EDU_10}
_BY_PRESET |= dict.fromkeys(["llama_7b", "llama_70b", "mixtral_8x7b"], _EDU_100)


def _room_gb(cache: Path) -> float:
    """What is free, and the tokens that are there already, which may be the corpus's own."""
    there = next(path for path in (cache, *cache.absolute().parents) if path.exists())
    held = sum(file.stat().st_size for file in cache.glob("tokens-*/*.bin"))
    return (shutil.disk_usage(there).free + held) / 1e9


def with_default(cfg: Config, platform: str, record: dict[str, Any] | None) -> Config:
    """`cfg` with its preset's corpus, if it is to have that. A run keeps what its `record` had."""
    if cfg.data or not (corpus := _BY_PRESET.get(cfg.preset)):
        return cfg
    trains = platform != "cpu" and not cfg.is_idle
    if not (record["config"].get("data") == [corpus.path] if record else trains):
        return cfg
    cache = cache_folder(cfg)
    if (room := _room_gb(cache)) < (needed := corpus.tokens_gb + _PASSING_GB):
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
