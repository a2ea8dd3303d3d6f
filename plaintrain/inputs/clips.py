"""The Large World Model's records in, documents of text and vision codes out.

    {"fields": "[vision],caption", "vision": [17, 4093, ...], "caption": "a cat"}

becomes BOS, <vision>, each frame's codes and its end, </vision>, the caption, EOS. The two tags
are ordinary text, so a pretrained tokenizer needs no new id for them.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import data
from data import CODE, DOCUMENT, UNSCORED, Corpus
from plaintrain.inputs import held_out, pieces, readers, text
from plaintrain.inputs.encoder import Documents, Encoder
from plaintrain.inputs.held_out import Pool
from plaintrain.inputs.readers import Reading
from plaintrain.inputs.tokenizer import Tokenizer, encode
from plaintrain.settings import Config, ModelConfig, UserError

PAIRED = False
SAMPLE = (
    "drawn clips of moving shapes.\nFor real data, run prepare.py on pictures or folders of "
    "frames, and pass its --out as --data"
)
describe = text.describe

OPENING, CLOSING = "<vision>", "</vision>"

_CONTROLS = {"<|bos|>": "bos", "<|eos|>": "eos"}


class _Field(NamedTuple):
    value: str | np.ndarray  # a text, or the codes of frames with their ends
    scored: bool = True
    control: bool = False  # Then the text is the name of a control token.


def holds_records(path: Path) -> bool:
    """Whether `path` is JSON whose first record names its "fields"."""
    is_json = readers.file_format(path) in (".jsonl", ".json")
    return is_json and "fields" in (readers.first_fields(path) or [])


def with_ends(cfg: ModelConfig, frames: np.ndarray, max_frames: int = 0) -> np.ndarray:
    """The codes of `frames`, each followed by the end of a frame, the last by the clip's."""
    if 0 < max_frames < len(frames):
        frames = frames[np.linspace(0, len(frames) - 1, max_frames).astype(int)]
    codes = np.pad(frames, [(0, 0), (0, 1)], constant_values=cfg.vision_codes).ravel()
    codes[-1] += 1
    return codes


def _frames(cfg: ModelConfig, name: str, values: list[Any]) -> np.ndarray:
    if not cfg.vision_codes:
        raise UserError(f"{name!r} holds codes, and the model reads text only; use an lwm preset")
    if set(map(type, values)) - {int}:
        wrong = next(value for value in values if type(value) is not int)
        raise UserError(f"{name!r} holds {wrong!r:.40}, and codes are whole numbers in one list")
    if not values or len(values) % cfg.frame_codes:
        raise UserError(
            f"{name!r} has {len(values):,} codes, which is not whole frames of {cfg.frame_codes}. "
            "Keep the data's codebook beside it, or give --model.frame-codes"
        )
    if outside := [code for code in (min(values), max(values)) if not 0 <= code < cfg.vision_codes]:
        raise UserError(
            f"{name!r} has the code {outside[0]}, and the model's are 0 to {cfg.vision_codes - 1}. "
            "Leave the ends of frames out, or give --model.vision-codes"
        )
    return np.array(values).reshape(-1, cfg.frame_codes)


def _fields(cfg: Config, record: dict[str, Any]) -> Iterator[_Field]:
    """In the order that the record gives. One without "fields" is plain text."""
    order = record.get("fields", cfg.text_field)
    if not isinstance(order, str):
        raise UserError("'fields' must be a text, such as \"[vision],caption\"")
    for entry in map(str.strip, order.split(",")):
        name = re.sub(r"^\[\s*(.*?)\s*\]$", r"\1", entry)
        scored, parts = name == entry, name.split("+")
        if name in _CONTROLS:
            yield _Field(_CONTROLS[name], scored, control=True)
        elif missing := [part for part in parts if part not in record]:
            raise UserError(f"there is no field {missing[0]!r}, only {list(record)}")
        elif isinstance(record.get(name), list):
            codes = with_ends(cfg.model, _frames(cfg.model, name, record[name]), cfg.max_frames)
            yield from (_Field(value, scored) for value in (OPENING, codes, CLOSING))
        elif wrong := [part for part in parts if not isinstance(record[part], str)]:
            kind = type(record[wrong[0]]).__name__
            raise UserError(f"{wrong[0]!r} holds {kind}, not text or a list of codes")
        else:
            joined = " ".join(record[part] for part in parts)
            if len(joined) > readers.LONGEST_EXAMPLE:
                raise UserError(
                    f"{name!r} is past the limit of {readers.LONGEST_EXAMPLE:,} characters"
                )
            yield _Field(readers.encodable(joined), scored)


def reading(cfg: Config, eos: str = "") -> Reading:
    """Without fields, so a file is read whole."""
    return Reading(fields={})


def records(cfg: Config, reading: Reading, parts: Sequence[readers.Span]) -> Iterator[list[_Field]]:
    """Files of plain text may lie among the others."""
    plain = [span for span in parts if not holds_records(span.file)]
    for span in (span for span in parts if span not in plain):
        with readers.opened(span.file) as raw:
            for place, record in readers.objects(span.file, raw, ["text"]):
                reading.latest[:] = [place]
                try:
                    yield list(_fields(cfg, record))
                except UserError as error:
                    raise UserError(f"{place}: {error}.") from error
    as_text = replace(text.reading(cfg, ""), remarks=reading.remarks, latest=reading.latest)
    yield from ([_Field(document)] for document in text.records(cfg, as_text, plain))


def contents(record: list[_Field]) -> tuple[list[str], str, str]:
    texts = [value for value, _, control in record if isinstance(value, str) and not control]
    arrays = [value for value, *_ in record if not isinstance(value, str)]
    codes = [array.astype("<u2").tobytes().decode("latin-1") for array in arrays]
    return texts, (known := "".join(codes or texts)), known


def documents(
    cfg: Config, records: Iterable[list[_Field]], encoder: Encoder, remarks: Counter[str]
) -> Iterator[Documents]:
    """The records, for a store. An EOS is a target in any case."""
    tokenizer = encoder.tokenizer
    for record in records:
        parts: list[tuple[Any, int]] = [([tokenizer.bos], DOCUMENT)]
        for value, scored, control in record:
            mark = 0 if scored else UNSCORED
            if not isinstance(value, str):
                parts.append((value, mark | CODE))
            elif control:
                parts.append(([getattr(tokenizer, value)], mark))
            else:
                parts.append((encode(tokenizer, value, "the field"), mark))
        ids, marks = zip(*parts, ([tokenizer.eos], 0), strict=True)
        lengths = list(map(len, ids))
        yield Documents(np.concatenate(ids), np.repeat(marks, lengths), np.array([sum(lengths)]))


def prompt_ids(cfg: ModelConfig, tokenizer: Tokenizer, frames: np.ndarray) -> list[int]:
    """The codes of `frames` as a batch has them, between their tags."""
    ids = cfg.vocab_size + with_ends(cfg, frames)
    return [*encode(tokenizer, OPENING), *ids.tolist(), *encode(tokenizer, CLOSING)]


def rows(cfg: Config, corpus: Corpus, tokenizer: Tokenizer, whole: bool) -> data.Rows:
    """Training rows too keep a record whole."""
    return data.text_rows(cfg, corpus, tokenizer, whole=True)


def notes(cfg: Config, train: Corpus, apart: Corpus) -> list[str]:
    """How many records are longer than a row."""
    lengths = np.diff(sorted({0, *data.document_starts(train), len(train)})) - 1
    note = (
        f"{(lengths > cfg.seq_len).sum():,} of {len(lengths):,} documents, of up to "
        f"{lengths.max():,} tokens, are cut over rows that do not see each other. "
        "A greater --seq-len or a lower --max-frames keeps a clip with its caption."
    )
    return [note] if lengths.max() > cfg.seq_len else []


def open(cfg: Config, found: pieces.Found, tokenizer: Tokenizer) -> Pool:
    """All of it, tokenised. No clip is cut in two for the split."""
    store = pieces.store(cfg, found, tokenizer, reading(cfg))
    return replace(held_out.of_store(store), by_end=False)
