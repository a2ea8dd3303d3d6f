"""Read the files of --benchmarks, with the prompts and tokenization of lm-evaluation-harness."""

import csv
import re
from functools import partial
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple

from plaintrain.inputs import readers, sources, text_files
from plaintrain.inputs.chats import listed, parsed
from plaintrain.inputs.fields import Record, has, text_of, value_of
from plaintrain.inputs.files import COMPRESSED, File
from plaintrain.inputs.tokenizer import Tokenizer, encode, with_special_token_ids
from plaintrain.settings import Config, UserError

# Each of our own fields may also have the name that HellaSwag uses.
_ALIASES = {"context": "query", "choices": "endings", "answer": "label"}
# For each published benchmark: its required fields, and its optional fields.
_FORMS = {
    "HellaSwag": ("activity_label ctx_a ctx_b endings", "label ctx ind source_id split split_type"),
    "PIQA": ("goal sol1 sol2", "label"),
    "ARC": ("question answerkey", "choices"),
    "MMLU": ("question choices", "answer subject"),
    "LAMBADA": ("text", "domain"),
}
_QUESTION_PARTS = "context|query|question|question_stem|passage|article|premise|prompt"
_ID_FIELDS = {"id", "idx", "index", "", "unnamed: 0", "__index_level_0__"}
_MMLU_INTRO = "The following are multiple choice questions (with answers) about {}.\n\n"


class Question(NamedTuple):
    """A tokenized question.

    With an `answer`, the model is right if that continuation is the likeliest. Without an answer,
    there is a single continuation, and the model is right if greedy decoding would produce it.
    """

    continuations: list[tuple[list[int], list[int]]]  # (context ids, continuation ids) pairs
    characters: list[int]  # the length of each continuation's text
    answer: int | None
    length: int  # the sequence length that the longest pair needs


def positions(cfg: Config, context: list[int], continuation: list[int]) -> int:
    """Return the sequence length that scoring a continuation takes."""
    if cfg.model.encoder_layers:
        return max(len(context), len(continuation) + 1)
    return len(context) + len(continuation) - 1


def _answer_index(given: Any, choices: list[str]) -> int:
    """Return the index of the right choice, which is `given` as an index, a letter or its text."""
    spelled = str(given).strip()
    indexes = range(len(choices))
    matches = {n for n in indexes if spelled in (str(n), f"{n}.0")}
    if isinstance(given, str):
        by_text = {n for n in indexes if choices[n].strip() == spelled}
        matches |= by_text or {n for n in indexes if spelled.upper() == chr(ord("A") + n)}
    if len(matches) != 1:
        raise UserError(
            f"the answer {given!r:.40} names {len(matches)} of the {len(choices)} choices; "
            "give its number, counted from 0 and without quotes."
        )
    return matches.pop()


def _encode_pair(
    cfg: Config, tokenizer: Tokenizer, context: str, text: str
) -> tuple[list[int], list[int]]:
    """Return the ids of a context and of its continuation `text`. A long context loses its start.

    The space between the two belongs to the continuation, and is added if neither has one.
    """
    space = context[len(context.rstrip()) :]
    if not (space or text[0].isspace()):
        space = " "
    context = context.rstrip()
    text = space + text
    max_length = cfg.model.max_positions
    context_ids = encode(tokenizer, context, "the context")
    if cfg.model.encoder_layers:
        text_ids = encode(tokenizer, text, "the continuation")
        excess = max(len(context_ids) + 2 - max_length, 0)
        context_ids = [tokenizer.bos, *context_ids[excess:], tokenizer.eos]
        max_length -= 1  # The target starts with a BOS.
    else:
        text_ids = encode(tokenizer, context + text, "the continuation")[len(context_ids) :]
        context_ids = tokenizer.with_bos(context_ids) or [tokenizer.bos]
        excess = max(len(context_ids) + len(text_ids) - 1 - max_length, 0)
        context_ids = context_ids[excess:]
    if not 0 < len(text_ids) <= max_length or max(context_ids + text_ids) >= cfg.model.vocab_size:
        raise UserError(f"the model has no room or no embedding for {text!r:.40}.")
    return context_ids, text_ids


def _without_wikihow_tags(text: str) -> str:
    """Remove the tags in brackets that HellaSwag's texts from wikiHow have."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def _form(record: Record) -> str | None:
    """Return the benchmark that has exactly this record's fields, or None for our own form.

    Any other field may be a part of the question, so scoring without it would be wrong.
    """
    names = {key.strip().lower() for key, value in record.items() if value is not None}
    parts = [name for name in names if re.fullmatch(_QUESTION_PARTS, name)]
    if parts in (["context"], ["query"]):
        return None
    for form, fields in _FORMS.items():
        required, optional = (set(each.split()) for each in fields)
        if required <= names <= required | optional | _ID_FIELDS:
            return form
    raise UserError(
        f"a question needs a 'context', or exactly the fields of one of {', '.join(_FORMS)}, and "
        f"this has {sorted(names)!s:.200}. For any other benchmark, run examples/harness.py."
    )


def _in_our_form(record: Record, subject: str) -> Record:
    """Build the context and the choices of a published benchmark's record."""
    text = partial(text_of, record)
    form = _form(record)
    label: Any = text("label").strip()
    label = int(label) if re.fullmatch(r"\d{1,3}", label) else label
    if form is None:
        return record
    if form == "HellaSwag":
        context = _without_wikihow_tags(
            f"{text('activity_label')}: {text('ctx_a')} {text('ctx_b').capitalize()}"
        )
        endings = [
            _without_wikihow_tags(str(ending)) for ending in listed(value_of(record, "endings"))
        ]
        return {"context": context, "choices": endings, "answer": label}
    if form == "LAMBADA":
        context, space, word = text("text").rpartition(" ")
        return {"context": context if space else None, "target": f" {word}"}

    is_nested = isinstance(value_of(record, "question"), dict)  # as in ARC's own files
    question_field = "question.stem" if is_nested else "question"
    question = text("goal" if form == "PIQA" else question_field)
    choices = parsed(value_of(record, "question.choices" if is_nested else "choices"))
    if not question.strip():
        raise UserError("the question is empty. Fix the record.")
    context = f"Question: {question}\nAnswer:"
    if form == "PIQA":
        return {"context": context, "choices": [text("sol1"), text("sol2")], "answer": label}
    if form == "ARC":
        if isinstance(choices, list):
            choices = {key: [value_of(each, key) for each in choices] for key in ("text", "label")}
        numbers = {str(each): n for n, each in enumerate(value_of(choices, "label") or ())}
        answer = numbers.get(text("answerKey"))
        return {"context": context, "choices": value_of(choices, "text"), "answer": answer}
    if not (isinstance(choices, list) and all(isinstance(c, str | int | float) for c in choices)):
        raise UserError("'choices' must be a list of texts. Fix the record.")
    letters = ascii_uppercase[: len(choices)]
    lines = [question.strip(), *map("{}. {}".format, letters, choices), "Answer:"]
    topic = (text("subject") or subject).replace("_", " ")
    context = (_MMLU_INTRO.format(topic) if topic else "") + "\n".join(lines)
    return {"context": context, "choices": list(letters), "answer": value_of(record, "answer")}


def _question(cfg: Config, tokenizer: Tokenizer, record: Record) -> Question:
    """Tokenize a record that is in our own form."""

    def field(name: str) -> str:
        return name if value_of(record, name) is not None else _ALIASES[name]

    answer = None
    choices = parsed(value_of(record, field("choices")))
    if isinstance(choices, list):
        texts = [text_of({"a choice": choice}, "a choice") for choice in choices]
        answer = _answer_index(value_of(record, field("answer")), texts)
    else:
        texts = [text_of(record, "target")]
    if value_of(record, field("context")) is None or not all(texts):
        raise UserError(
            "a question needs a 'context', and either a 'target' or a list of 'choices' "
            "with an 'answer', none of them empty. Fix the record."
        )
    context = text_of(record, field("context"))
    continuations = [_encode_pair(cfg, tokenizer, context, text) for text in texts]
    length = max(positions(cfg, *pair) for pair in continuations)
    return Question(continuations, list(map(len, texts)), answer, length)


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
        # On the hub, a file is named only after its split, so add the name of its folder.
        if shard := re.fullmatch(r"(.*)-0+-of-0*1", name):
            name = f"{Path(str(file)).absolute().parent.name}_{shard[1]}"
        if name in files or name in ("eval", "text", "vision"):
            raise UserError(
                f"{file} would be logged as {name}_accuracy, which is taken; rename it."
            )
        files[name] = file
    return files


def _headerless_mmlu(file: File) -> list[tuple[str, Record]]:
    """Read MMLU's original CSV format, or return [] if `file` is not in that format.

    The format has no header. Each row has a question, four choices and the answer's letter.
    """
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
    tokenizer = with_special_token_ids(tokenizer)
    mmlu = re.fullmatch(r"(\w+)_(test|val|dev)", file.local.stem)  # The name gives the subject.
    piqa_labels = file.local.with_name(f"{file.local.stem}-labels.lst")
    labels = iter(text_files.read_text(File(piqa_labels)).split() if piqa_labels.exists() else ())

    def convert(record: Record) -> Question:
        if has(record, "goal"):
            record = {"label": next(labels, None)} | record
        return _question(cfg, tokenizer, _in_our_form(record, mmlu[1] if mmlu else ""))

    records: Any = _headerless_mmlu(file) if mmlu and file.format == ".csv" else []
    records = records or readers.raw_records(file, readers.Reading([["context", "target"]]))
    questions = [question for _, question in readers.convert(file, records, convert)]
    if not questions:
        raise UserError(f"there is no question in {file}; give another file as --benchmarks.")
    return questions
