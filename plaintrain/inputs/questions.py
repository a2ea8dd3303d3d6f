"""The files of --benchmarks, with lm-evaluation-harness's prompts, spaces and tokenising."""

import csv
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from plaintrain.inputs import parsers, readers, sources
from plaintrain.inputs.readers import Reading, text_of, value_of
from plaintrain.inputs.tokenizer import Tokenizer, encode, with_control_ids
from plaintrain.settings import Config, UserError

_NAMES = {"context": "query", "choices": "endings", "answer": "label"}  # ours, and HellaSwag's
_PUBLISHED = "text subject activity_label ctx_a ctx_b question answerKey goal sol1 sol2"
_FIELDS: dict[str, Any] = dict.fromkeys([*_NAMES, *_NAMES.values(), "target", *_PUBLISHED.split()])
_MMLU = "The following are multiple choice questions (with answers) about {}.\n\n"


class Question(NamedTuple):
    """With an `answer`, the likeliest continuation must be that one. Without, the only one."""

    continuations: list[tuple[list[int], list[int]]]  # each with its context
    characters: list[int]
    answer: int | None


def _answer(place: str, given: Any, choices: list[str]) -> int:
    """Its number from 0, its letter or its text."""
    spelled, numbers = str(given).strip(), range(len(choices))
    meant = {n for n in numbers if spelled in (str(n), f"{n}.0")}
    if isinstance(given, str):
        by_text = {n for n in numbers if choices[n].strip() == spelled}
        meant |= by_text or {n for n in numbers if spelled.upper() == chr(ord("A") + n)}
    if len(meant) != 1:
        raise UserError(
            f"{place}: the answer {given!r:.40} names {len(meant)} of the {len(choices)} choices; "
            "give its number, counted from 0 and without quotes."
        )
    return meant.pop()


def _encoded(cfg: Config, words: Tokenizer, context: str, text: str) -> tuple[list[int], list[int]]:
    """The space between the two, which is added if neither has it, goes with the second."""
    space = context[len(context.rstrip()) :] or " " * (not text[0].isspace())
    context, text, room = context.rstrip(), space + text, cfg.model.max_positions
    before = encode(words, context, "the context")
    if cfg.model.encoder_layers:
        after = encode(words, text, "the continuation")
        before, room = [words.bos, *before[max(len(before) + 2 - room, 0) :], words.eos], room - 1
    else:
        after = encode(words, context + text, "the continuation")[len(before) :]
        before = words.opened(before) or [words.bos]
        before = before[max(len(before) + len(after) - 1 - room, 0) :]  # Its start gives way.
    if not 0 < len(after) <= room or max(before + after) >= cfg.model.vocab_size:
        raise UserError(f"the model has no room or no embedding for {text!r:.40}")
    return before, after


def _cleaned(text: str) -> str:
    """HellaSwag's texts from wikiHow have tags in brackets."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def _as_published(place: str, record: dict[str, Any], subject: str) -> dict[str, Any]:
    """In our fields, if it is a record of HellaSwag, ARC, PIQA, MMLU or LAMBADA."""
    field = partial(value_of, place, record)
    text = partial(text_of, place, record, reading=Reading(fields=_FIELDS))
    choices = field("choices") or field("question.choices")
    label = int(label) if re.fullmatch(r"\d{1,3}", label := text("label").strip()) else label
    if field("context") is not None or field("query") is not None:
        return record
    if field("ctx_a") is not None and isinstance(endings := field("endings"), list):
        activity, ending = text("activity_label"), text("ctx_b").capitalize()
        context = _cleaned(f"{activity}: {text('ctx_a')} {ending}")
        return {"context": context, "choices": [_cleaned(str(e)) for e in endings], "answer": label}
    if field("goal") is not None:
        context = f"Question: {text('goal')}\nAnswer:"
        return {"context": context, "choices": [text("sol1"), text("sol2")], "answer": label}
    if field("answerKey") is not None and isinstance(choices, list | dict):
        if isinstance(choices, list):
            choices = {key: [value_of(place, c, key) for c in choices] for key in ("text", "label")}
        texts, labels = value_of(place, choices, "text"), value_of(place, choices, "label")
        numbers = {str(each): number for number, each in enumerate(labels or ())}
        question = text("question.stem" if isinstance(field("question"), dict) else "question")
        context = f"Question: {question}\nAnswer:"
        return {"context": context, "choices": texts, "answer": numbers.get(text("answerKey"))}
    if field("question") is not None and isinstance(choices, list) and len(choices) <= 26:
        letters = [chr(ord("A") + number) for number in range(len(choices))]
        about = (text("subject") or subject).replace("_", " ")
        lines = [text("question").strip(), *map("{}. {}".format, letters, choices), "Answer:"]
        context = _MMLU.format(about) * bool(about) + "\n".join(lines)
        return {"context": context, "choices": letters, "answer": field("answer")}
    if " " in text("text"):
        context, _, word = text("text").rpartition(" ")
        return {"context": context, "target": f" {word}"}
    return record


def _question(cfg: Config, words: Tokenizer, place: str, record: dict[str, Any]) -> Question:
    def field(name: str) -> str:
        return name if value_of(place, record, name) is not None else _NAMES[name]

    reading, answer = Reading(fields=_FIELDS), None
    if isinstance(choices := value_of(place, record, field("choices")), list):
        texts = [text_of(place, {"a choice": choice}, "a choice", reading) for choice in choices]
        answer = _answer(place, value_of(place, record, field("answer")), texts)
    else:
        texts = [text_of(place, record, "target", reading)]
    if value_of(place, record, field("context")) is None or not all(texts):
        raise UserError(
            f"{place}: a question needs a 'context', and either a 'target' or a list of 'choices' "
            "with an 'answer', none of them empty. Mend the record."
        )
    context = text_of(place, record, field("context"), reading)
    try:
        continuations = [_encoded(cfg, words, context, text) for text in texts]
    except UserError as error:
        raise UserError(f"{place}: {error}.") from error
    return Question(continuations, list(map(len, texts)), answer)


def find_benchmarks(cfg: Config) -> dict[str, Path]:
    """The files, by the names that their scores go under."""
    if cfg.benchmarks and cfg.model.image_size:
        raise UserError("--benchmarks are text, and this model needs a picture; leave them out.")
    files: dict[str, Path] = {}
    for path in sources.find_files(cfg.benchmarks):
        name = Path(path.stem).stem if path.suffix.lower() in parsers.PACKED else path.stem
        if shard := re.fullmatch(r"(.*)-0+-of-0*1", name):  # On the hub, its folder names it.
            name = f"{path.absolute().parent.name}_{shard[1]}"
        if name in files or name in ("eval", "text", "vision"):
            raise UserError(
                f"{path} would be logged as {name}_accuracy, which is taken; rename it."
            )
        files[name] = path
    return files


def _records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """MMLU's own tables have no header, and PIQA's own answers are in a file beside it."""
    is_table = readers.file_format(path) == ".csv" and re.search(r"_(test|val|dev)$", path.stem)
    for mark in ",;\t" if is_table else "":
        with readers.opened(path) as raw:
            rows = [*csv.reader(parsers.lines(path, raw), delimiter=mark, skipinitialspace=True)]
        rows = [row for row in rows if "".join(row[2:]).strip()]  # without titles and empty ones
        if rows and all("".join(row[5:]).strip() in ("A", "B", "C", "D") for row in rows):
            for number, row in enumerate(rows, 1):
                record = {"question": row[0], "choices": row[1:5], "answer": row[5].strip()}
                yield f"{path}, question {number}", record
            return
    beside = path.with_name(f"{path.stem}-labels.lst")
    labels = iter(readers.read_text(beside).split() if beside.exists() else ())
    with readers.opened(path) as raw:
        for place, record in readers.objects(path, raw, _FIELDS, [["context", "target"]]):
            yield place, {"label": label} | record if (label := next(labels, None)) else record


def read_questions(cfg: Config, path: Path, tokenizer: Tokenizer) -> list[Question]:
    """All in one file."""
    words = with_control_ids(tokenizer)
    subject = found[1] if (found := re.fullmatch(r"(\w+)_(test|val|dev)", path.stem)) else ""
    questions = [
        _question(cfg, words, at, _as_published(at, record, subject))
        for at, record in _records(path)
    ]
    if not questions:
        raise UserError(f"there is no question in {path}; give another file as --benchmarks.")
    return questions
