"""Plain text: an encoder-decoder restores it, and a decoder continues it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import data
from data import Corpus
from plaintrain.inputs import held_out, parsers, pieces, readers
from plaintrain.inputs.encoder import Documents, Encoder
from plaintrain.inputs.held_out import Pool
from plaintrain.inputs.readers import Reading
from plaintrain.inputs.tokenizer import Tokenizer
from plaintrain.settings import Config

PAIRED = False
rows = data.text_rows
SAMPLE = (
    "a small sample: Python's own language reference.\n"
    "For real data, pass --data FILE_OR_FOLDER or --data wikipedia"
)


def reading(cfg: Config, eos: str) -> Reading:
    return Reading(fields={cfg.text_field: "--text-field"}, txt_document=cfg.txt_document, eos=eos)


def records(cfg: Config, reading: Reading, parts: Sequence[readers.Span]) -> Iterator[str]:
    for _, (text,) in readers.read_spans(readers.texts, reading, parts):
        yield from parsers.cut(text)


def contents(text: str) -> tuple[list[str], str, str]:
    return [text], text, text


def documents(
    cfg: Config, texts: Iterable[str], encoder: Encoder, remarks: Counter[str]
) -> Iterator[Documents]:
    return encoder.documents(texts, remarks, marked=cfg.model.encoder_layers > 0)


def describe(corpus: Corpus, rows: int) -> str:
    few = {None: "ids from .bin", 0: "the end of a document", 1: "1 document"}
    documents = few.get(corpus.documents) or f"{corpus.documents:,} documents"
    return f"{documents}, {len(corpus):,} tokens, {rows:,} rows"


def notes(cfg: Config, train: Corpus, apart: Corpus) -> list[str]:
    return []


def open(cfg: Config, found: pieces.Found, tokenizer: Tokenizer) -> Pool:
    eos = str(tokenizer.backend.id_to_token(tokenizer.eos))
    return held_out.of_store(pieces.store(cfg, found, tokenizer, reading(cfg, eos)))
