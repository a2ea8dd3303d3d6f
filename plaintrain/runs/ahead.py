"""Tokenising for a run that is yet to start, on a machine that need not hold its model."""

from config import Config
from plaintrain.inputs import corpora
from plaintrain.runs import origins, setup
from plaintrain.system.console import say
from prepare import prepare
from utils import _cache_name, cache_folder


def tokenise(cfg: Config) -> None:
    """Fill the cache that train.py, with the same flags, will look in."""
    origin = origins.of_init(cfg, weights=False) if cfg.init and not cfg.branch else None
    origin = origin or (origins.of_parent(cfg) if cfg.branch else None)
    cfg = corpora.with_default(origins.applied(cfg, origin, []) if origin else cfg, "any", None)
    text = prepare(setup.with_codebook(cfg, origin)[0] if cfg.model.vision_codes else cfg)
    rows, _ = text.rows(cfg)
    where = _cache_name(cfg) or cache_folder(cfg)
    say(f"Tokenised, in {where}: {text.kind.describe(text.train, rows.count)}")
