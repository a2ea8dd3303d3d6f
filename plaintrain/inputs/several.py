"""Records with several answers to one prompt, such as preferences, for a program's own rows.

Each answer has the ids and the targets that it would have as a pair or as a conversation.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from data import UNSCORED
from plaintrain.inputs import bpe, chats, dataset, held_out, pairs, readers, templates
from plaintrain.inputs.encoder import Encoder
from plaintrain.inputs.tokenizer import (
    Tokenizer,
    load_tokenizer,
    train_bpe,
    with_control_ids,
    with_markup,
)
from plaintrain.settings import Config, UserError

_DATE = "2025-01-01"  # for a template. A run is known by these rows, so they cannot have its date.

Answer = tuple[list[int], list[bool]]  # its ids after the prompt's, and which of them are targets


class Answers(NamedTuple):
    """For each record, one for each field."""

    tokenizer: Tokenizer
    train: list[list[Answer]]
    held_out: list[list[Answer]]


def _records(
    files: list[Any], prompt: str, fields: Sequence[str], remarks: Counter[str]
) -> Iterator[list[Any]]:
    """Each as a pair or a conversation for each field."""
    texts = readers.Reading(fields=dict.fromkeys([prompt, *fields], ""), remarks=remarks)
    for file, (place, given) in (
        (f, each) for f in files for each in readers.whole_records(f, texts.headers)
    ):
        record = readers.without_added_nulls(file, given)
        if any(isinstance(readers.value_of(place, record, name), list) for name in texts.fields):
            readings = (
                readers.Reading(fields=dict.fromkeys([prompt, name]), remarks=remarks)
                for name in fields
            )
            yield [chats.conversation(place, record, reading) for reading in readings]
        elif all(
            map(
                str.strip, found := [readers.text_of(place, record, n, texts) for n in texts.fields]
            )
        ):
            yield [[found[0], answer] for answer in found[1:]]
        else:
            remarks["skipped {} records with an empty field"] += 1


def _kind(record: list[Any]) -> Any:
    return chats if isinstance(record[0], chats.Conversation) else pairs


def _prompt_key(record: list[Any]) -> int:
    return xxh3_64_intdigest(_kind(record).contents(record[0])[2].encode(errors="surrogatepass"))


def _encoded(
    cfg: Config, encoder: Encoder, record: list[Any], remarks: Counter[str]
) -> list[Answer]:
    """Each is cut to a row. None is left if one of them then has no target."""
    kind, answers = _kind(record), []
    for own in record:
        for tokens, marks, (before, _) in kind.documents(cfg, [own], encoder, remarks):
            bos = [encoder.tokenizer.bos] * (kind is pairs and encoder.tokenizer.bos_in_prompts)
            prompt, answer = (
                bos + tokens[1 : before - 1].tolist(),
                slice(before + 1, None if kind is pairs else -1),
            )
            ids, is_target = (
                prompt + tokens[answer].tolist(),
                [False] * len(prompt) + (marks[answer] != UNSCORED).tolist(),
            )
            if len(ids) > cfg.seq_len + 1:
                remarks[f"Truncated to --seq-len {cfg.seq_len}: the end of {{}} answers."] += 1
            answers.append((ids[: cfg.seq_len + 1], is_target[: cfg.seq_len + 1]))
    if len(answers) == len(record) and all(any(is_target[1:]) for _, is_target in answers):
        return answers
    remarks[f"skipped {{}} records with no answer within --seq-len {cfg.seq_len}"] += 1
    return []


def read(cfg: Config, prompt: str, fields: Sequence[str]) -> Answers:
    """Those of --data. No held-out prompt is trained on, unless --eval-data is the very same."""
    if cfg.model.encoder_layers or not cfg.data:
        raise UserError(f"give a decoder, and as --data records with {[prompt, *fields]}.")
    remarks = Counter[str]()
    trained, apart = (
        list(_records(files, prompt, fields, remarks)) for files in dataset.find_data(cfg)
    )
    keys = np.array(list(map(_prompt_key, trained)), np.uint64)
    if trained and not apart:
        _, part = held_out.draw(
            held_out.Pool(None, keys, groups=keys), cfg.eval_fraction, held_out.Past()
        )
        apart = [trained[number] for number in part.chosen or ()]
    barred = set(map(_prompt_key, apart))
    trained = [
        r for r, key in zip(trained, keys.tolist(), strict=True) if key not in barred
    ] or trained

    if size := bpe.size(cfg):
        texts = (
            text for record in trained for own in record for text in _kind(record).contents(own)[0]
        )
        tokenizer = dataset.for_model(cfg, replace(train_bpe(texts, size), for_decoder=True))
    else:
        tokenizer = dataset.for_model(cfg, load_tokenizer(cfg.tokenizer, for_decoder=True))
    if any(_kind(record) is chats for record in trained + apart):
        tokenizer = replace(templates.with_template(tokenizer), date=_DATE)
    words = with_control_ids(tokenizer) if cfg.control_tokens == "ids" else with_markup(tokenizer)
    encoders = {chats: Encoder(tokenizer), pairs: Encoder(words)}
    trained, apart = (
        [
            found
            for record in part
            if (found := _encoded(cfg, encoders[_kind(record)], record, remarks))
        ]
        for part in (trained, apart)
    )
    readers.say_remarks(remarks)
    if not (trained and apart):
        raise UserError("no record is left to train on, or none to hold out; give more --data.")
    return Answers(tokenizer, trained, apart)
