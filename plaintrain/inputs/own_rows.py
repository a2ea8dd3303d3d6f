"""Rows that a program brings itself, in place of --data and --eval-data."""

import sys
from dataclasses import replace
from typing import Any

import jax

from config import Config, UserError
from data import Rows, eval_row
from plaintrain.inputs import bpe, text
from plaintrain.inputs.cache import digest
from plaintrain.inputs.tokenizer import Tokenizer, load_tokenizer, numbers_tokenizer
from prepare import Prepared, fingerprint

PAIRED, notes = False, text.notes
_SAMPLED = 64  # rows that tell one data set from another


def _name(rows: Rows) -> tuple[str]:
    sample = [eval_row(rows, index) for index in range(0, rows.count, -(-rows.count // _SAMPLED))]
    return (digest(rows.count, [array.tobytes().hex() for array in jax.tree.leaves(sample)]),)


def named(cfg: Config, rows: Rows | None, held_out: Rows | None) -> Config:
    """`cfg` with the rows' length, and with hashes of them in place of files' names."""
    if not rows or cfg.data or cfg.eval_data:
        raise UserError("give rows, with eval_rows or without, and then no data or eval_data.")
    if min(rows.count, held_out.count if held_out else rows.count - 1) < 1:
        raise UserError("there must be a row to train on, and one to evaluate on.")
    cfg = replace(cfg, data=_name(rows), eval_data=_name(held_out) if held_out else ())
    return replace(cfg, seq_len=len(eval_row(rows, 0).tokens))


def _checked(cfg: Config, row: Any) -> Any:
    """On a device, an index past a table gives no error, only a wrong row."""
    ids, source = cfg.model.vocab_size + cfg.model.vision_vocab_size, row.source or row
    if bool(row.source) != bool(cfg.model.encoder_layers):
        raise UserError("a row must have a source exactly if the model has an encoder.")
    if any(x.min() < 0 or x.max() >= ids for x in (row.tokens, row.targets, source.tokens)):
        raise UserError(f"a row has an id outside the model's 0 to {ids - 1:,}.")
    if max(row.positions.max(), source.positions.max()) >= cfg.model.max_positions:
        raise UserError(f"a row has a position past the model's {cfg.model.max_positions:,}.")
    return row


def rows(cfg: Config, given: Rows, tokenizer: Tokenizer, whole: bool) -> Rows:
    """The same, each checked as it is built."""
    return replace(given, build=lambda *args: _checked(cfg, given.build(*args)))


def describe(given: Rows, count: int) -> str:
    """For the summary."""
    return f"{count:,} rows of the caller's"


def prepare(cfg: Config, rows: Rows, held_out: Rows | None) -> Prepared:
    """For a `named` config. Without `held_out` rows, the last ones are."""
    if not held_out:
        count, build = max(round(cfg.eval_fraction * rows.count), 1), rows.build
        rows = replace(rows, count=rows.count - count)
        held_out = replace(rows, count=count, build=lambda n, rng: build(rows.count + n, rng))
    for_decoder = cfg.model.encoder_layers == 0
    if size := bpe.size(cfg):  # There is no text to train one on. The last ids are the controls.
        ids = (cfg.model.vocab_size or size) - (1 if for_decoder else 4)
        words = numbers_tokenizer(ids, for_decoder=for_decoder)
    else:
        words = load_tokenizer(cfg.tokenizer, for_decoder=for_decoder)
    hashes = {
        "data": cfg.data[0],
        "eval_data": "".join(cfg.eval_data),
        "tokenizer": fingerprint(words),
    }
    return Prepared(
        tokenizer=words,
        train=rows,
        held_out=held_out,
        fingerprints=hashes,
        kind=sys.modules[__name__],
    )
