"""Read the files of --benchmarks, with the prompts and tokenization of lm-evaluation-harness."""

import csv
import re
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from plaintrain.inputs import readers, sources, text_files
from plaintrain.inputs.fields import Record, text_of, value_of
from plaintrain.inputs.files import COMPRESSED, File
from plaintrain.inputs.tokenizer import Tokenizer, encode, with_control_ids
from plaintrain.settings import Config, UserError

_NAMES = {"context": "query", "choices": "endings", "answer": "label"}  # ours, and HellaSwag's
_MMLU = "The following are multiple choice questions (with answers) about {}.\n\n"


class Question(NamedTuple):
    """With an `answer`, the likeliest continuation must be that one. Without, the only one."""

    continuations: list[tuple[list[int], list[int]]]  # each with its context
    characters: list[int]
    answer: int | None


def _answer(given: Any, choices: list[str]) -> int:
    """Its number from 0, its letter or its text."""
    spelled, numbers = str(given).strip(), range(len(choices))
    meant = {n for n in numbers if spelled in (str(n), f"{n}.0")}
    if isinstance(given, str):
        by_text = {n for n in numbers if choices[n].strip() == spelled}
        meant |= by_text or {n for n in numbers if spelled.upper() == chr(ord("A") + n)}
    if len(meant) != 1:
        raise UserError(
            f"the answer {given!r:.40} names {len(meant)} of the {len(choices)} choices; "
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
        raise UserError(f"the model has no room or no embedding for {text!r:.40}.")
    return before, after


def _cleaned(text: str) -> str:
    """HellaSwag's texts from wikiHow have tags in brackets."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def _as_published(record: Record, subject: str) -> Record:
    """In our fields, if it is a record of HellaSwag, ARC, PIQA, MMLU or LAMBADA."""
    field = partial(value_of, record)
    text = partial(text_of, record)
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
            choices = {key: [value_of(c, key) for c in choices] for key in ("text", "label")}
        texts, labels = value_of(choices, "text"), value_of(choices, "label")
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


def _question(cfg: Config, words: Tokenizer, record: Record) -> Question:
    def field(name: str) -> str:
        return name if value_of(record, name) is not None else _NAMES[name]

    answer = None
    if isinstance(choices := value_of(record, field("choices")), list):
        texts = [text_of({"a choice": choice}, "a choice") for choice in choices]
        answer = _answer(value_of(record, field("answer")), texts)
    else:
        texts = [text_of(record, "target")]
    if value_of(record, field("context")) is None or not all(texts):
        raise UserError(
            "a question needs a 'context', and either a 'target' or a list of 'choices' "
            "with an 'answer', none of them empty. Fix the record."
        )
    context = text_of(record, field("context"))
    continuations = [_encoded(cfg, words, context, text) for text in texts]
    return Question(continuations, list(map(len, texts)), answer)


def find(cfg: Config) -> dict[str, File]:
    """Return the files, by the names under which their scores are logged."""
    if cfg.benchmarks and cfg.model.image_size:
        raise UserError("--benchmarks are text, and this model needs an image; leave them out.")
    found = {
        file.identity: file for name in cfg.benchmarks for file in sources.list_entry(cfg, name)
    }
    files = {}
    for file in found.values():
        name = Path(file.local.stem).stem if file.name.endswith(COMPRESSED) else file.local.stem
        if shard := re.fullmatch(r"(.*)-0+-of-0*1", name):  # On the hub, its folder names it.
            name = f"{Path(str(file)).absolute().parent.name}_{shard[1]}"
        if name in files or name in ("eval", "text", "vision"):
            raise UserError(
                f"{file} would be logged as {name}_accuracy, which is taken; rename it."
            )
        files[name] = file
    return files


def _headerless_mmlu(file: File) -> list[tuple[str, Record]]:
    """MMLU's own tables have a question, four choices and a letter in each row."""
    for separator in ",;\t":
        rows = csv.reader(text_files.lines(file), delimiter=separator, skipinitialspace=True)
        table = [row for row in rows if "".join(row[2:]).strip()]  # without titles and blank rows
        if table and all("".join(row[5:]).strip() in ("A", "B", "C", "D") for row in table):
            return [
                (
                    f"question {number}",
                    {"question": row[0], "choices": row[1:5], "answer": row[5].strip()},
                )
                for number, row in enumerate(table, 1)
            ]
    return []


def read_questions(cfg: Config, file: File, tokenizer: Tokenizer) -> list[Question]:
    """Read and tokenize all the questions in one file."""
    tokenizer = with_control_ids(tokenizer)
    mmlu = re.fullmatch(r"(\w+)_(test|val|dev)", file.local.stem)
    piqa_labels = file.local.with_name(f"{file.local.stem}-labels.lst")
    labels = iter(text_files.read_text(File(piqa_labels)).split() if piqa_labels.exists() else ())

    def convert(record: Record) -> Question:
        record = {"label": label} | record if (label := next(labels, None)) else record
        return _question(cfg, tokenizer, _as_published(record, mmlu[1] if mmlu else ""))

    records: Any = mmlu and file.format == ".csv" and _headerless_mmlu(file)
    records = records or readers.raw_records(file, readers.Reading([["context", "target"]]))
    questions = [question for _, question in readers.convert(file, records, convert)]
    if not questions:
        raise UserError(f"there is no question in {file}; give another file as --benchmarks.")
    return questions
