"""Records with several answers to one prompt, such as preferences, for a program's own rows.

Each answer has the ids and the targets that it would have as a pair or as a conversation.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from data import UNSCORED
from plaintrain.inputs import bpe, cache, chats, dataset, held_out, pairs, readers, templates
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
Record = list[Any]  # a pair or a conversation for each answer


class Answers(NamedTuple):
    """For each record, one for each field."""

    tokenizer: Tokenizer
    train: list[list[Answer]]
    held_out: list[list[Answer]]
    digest: str  # of the files


def _turns(place: str, value: Any) -> list[Any]:
    """Empty unless `value` is a list or a message, which a table may have as a string of JSON."""
    turns = chats.listed(place, value)
    return turns if turns is value or (turns and chats.role_of(place, turns[0])) else []


def _conversations(place: str, record: Any, names: list[str], remarks: Counter[str]) -> Record:
    """A text among them is one message. Many data sets repeat the prompt in each answer."""
    prompt, *values = (readers.value_of(place, record, name) for name in names)
    if missing := [name for name, value in zip(names[1:], values, strict=True) if value is None]:
        raise UserError(f"{place}: there is no answer in {missing[0]!r}. Every record needs one.")
    answers = [_turns(place, v) or [{"role": "assistant", "content": v or ""}] for v in values]
    opening = _turns(place, prompt)
    if chats.role_of(place, answers[0][0]) != "assistant":
        columns = zip(*(turns[:-1] for turns in answers), strict=False)
        same = [each[0] for each in takewhile(lambda x: x.count(x[0]) == len(x), columns)]
        opening = same if same[: len(opening)] == opening else opening + same
        answers = [turns[len(same) :] for turns in answers]
    elif not opening:
        text = readers.text_of(place, record, names[0], readers.Reading(fields={names[0]: ""}))
        opening = [{"role": "user", "content": text}]
    reading = replace(chats.reading(Config()), remarks=remarks)
    sides = ({"prompt": opening, "completion": turns} for turns in answers)
    return [chats.conversation(place, record | both, reading) for both in sides]


def _records(files: list[Any], names: list[str], remarks: Counter[str]) -> Iterator[Record]:
    """The first of the `names` is the prompt's."""
    reading = readers.Reading(fields=dict.fromkeys(names, ""), remarks=remarks)
    for file in files:
        for place, given in readers.whole_records(file, [names, names[1:]]):
            record = readers.without_added_nulls(file, given)
            if any(_turns(place, readers.value_of(place, record, name)) for name in names):
                yield _conversations(place, record, names, remarks)
                continue
            prompt, *answers = texts = [readers.text_of(place, record, n, reading) for n in names]
            if readers.value_of(place, record, "system"):
                remarks["Warning: {} records have no messages, so their 'system' is left out."] += 1
            if all(map(str.strip, texts)):
                yield [[prompt, answer] for answer in answers]
            else:
                remarks["skipped {} records with an empty field"] += 1


def _kind(record: Record) -> Any:
    return chats if isinstance(record[0], chats.Conversation) else pairs


def _prompt_key(record: Record) -> int:
    return bpe.key_of(_kind(record).contents(record[0])[2])


def _split(cfg: Config, trained: list[Record], apart: list[Record]) -> list[list[Record]]:
    """No held-out prompt is trained on, unless --eval-data is the very same."""
    keys = np.array(list(map(_prompt_key, trained)), np.uint64)
    if trained and not apart:
        pool = held_out.Pool(None, keys, groups=keys)
        _, part = held_out.draw(pool, cfg.eval_fraction, held_out.Past())
        apart = [trained[number] for number in part.chosen or ()]
    barred = set(map(_prompt_key, apart))
    rest = [record for record, key in zip(trained, keys.tolist(), strict=True) if key not in barred]
    return [rest or trained, apart]


def _tokenizer(cfg: Config, trained: list[Record], has_chats: bool) -> Tokenizer:
    if size := bpe.size(cfg):
        texts = (text for each in trained for one in each for text in _kind(each).contents(one)[0])
        tokenizer = replace(train_bpe(texts, size), for_decoder=True)
    else:
        tokenizer = load_tokenizer(cfg.tokenizer, for_decoder=True)
    tokenizer = dataset.for_model(cfg, tokenizer)
    return replace(templates.with_template(tokenizer), date=_DATE) if has_chats else tokenizer


def _encoded(cfg: Config, encoder: Encoder, record: Record, remarks: Counter[str]) -> list[Answer]:
    """Each is cut to a row. None is left if one of them then has no target."""
    kind, words, answers = _kind(record), encoder.tokenizer, []
    bos = [words.bos] * (kind is pairs and words.bos_in_prompts)
    for own in record:
        for tokens, marks, (before, _) in kind.documents(cfg, [own], encoder, remarks):
            prompt = bos + tokens[1 : before - 1].tolist()
            answer = slice(before + 1, None if kind is pairs else -1)
            ids = prompt + tokens[answer].tolist()
            is_target = [False] * len(prompt) + (marks[answer] != UNSCORED).tolist()
            if len(ids) > cfg.seq_len + 1:
                remarks[f"Truncated to --seq-len {cfg.seq_len}: the end of {{}} answers."] += 1
            answers.append((ids[: cfg.seq_len + 1], is_target[: cfg.seq_len + 1]))
    if len(answers) == len(record) and all(any(is_target[1:]) for _, is_target in answers):
        return answers
    remarks[f"skipped {{}} records with no answer within --seq-len {cfg.seq_len}"] += 1
    return []


def read(cfg: Config, prompt: str, fields: Sequence[str]) -> Answers:
    """Those of --data and --eval-data."""
    if cfg.model.encoder_layers or not cfg.data:
        raise UserError(f"give a decoder, and as --data records with {[prompt, *fields]}.")
    files, remarks = dataset.find_data(cfg), Counter[str]()
    parts = _split(cfg, *(list(_records(each, [prompt, *fields], remarks)) for each in files))
    tokenizer = _tokenizer(cfg, parts[0], chats in map(_kind, parts[0] + parts[1]))
    words = with_control_ids(tokenizer) if cfg.control_tokens == "ids" else with_markup(tokenizer)
    encoders = {chats: Encoder(tokenizer), pairs: Encoder(words)}

    def encoded(records: list[Record]) -> list[list[Answer]]:
        return list(filter(None, (_encoded(cfg, encoders[_kind(r)], r, remarks) for r in records)))

    trained, apart = map(encoded, parts)
    readers.say_remarks(remarks)
    if not (trained and apart):
        raise UserError("no record is left to train on, or none to hold out; give more --data.")
    digest = cache.digest([[cache.file_hash(cfg, file) for file in each] for each in files])
    return Answers(tokenizer, trained, apart, digest)
