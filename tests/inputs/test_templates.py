"""Tool calls and reasoning under published chat templates, which TRL's package has copies of."""

import importlib.util
import json
import re
from collections import Counter
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from transformers import PreTrainedTokenizerFast

import data
from config import UserError, parse_args
from helpers import SMALL_GPT, with_weights
from plaintrain.inputs import templates
from plaintrain.inputs.tokenizer import load_tokenizer, save_tokenizer
from plaintrain.runs.setup import open_run

PUBLISHED = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
FUNCTION = {"name": "tide", "arguments": {"port": "Oban"}}
CALLS = [{"type": "function", "function": FUNCTION}]
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A town."}}}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "Hm.", "parameters": PORT}}
]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


ASKED, AGAIN = turn("user", "High water?"), turn("user", "Sure?")
PLAIN = [
    turn("system", "Be brief."),
    ASKED,
    turn("assistant", "Soon."),
    AGAIN,
    turn("assistant", "Yes."),
]
THOUGHT = dict.fromkeys(["reasoning_content", "thinking"], "Tables say so.")
THINKING = [*PLAIN[1:4], turn("assistant", "Yes.", **THOUGHT)]
CALLING = [ASKED, turn("assistant", "", tool_calls=CALLS), turn("tool", "6:40"), *PLAIN[2:]]


def tokenizer_with(name):
    source, words = (
        (PUBLISHED / f"{name}.jinja").read_text(),
        load_tokenizer("bytes", for_decoder=True),
    )
    controls = re.findall(r"<[|｜][^<>\s'\"]+>|<(?:start|end)_of_\w+>", source)
    words.backend.add_special_tokens(sorted(set(controls)))
    return replace(words, chat_template=source)


def targets(words, sequences):
    """Return the text of each run of targets."""
    pairs = (pair for ids, mask in sequences for pair in zip(ids, mask, strict=True))
    runs = groupby(pairs, lambda pair: pair[1])
    return [words.backend.decode([id for id, _ in run], False) for scored, run in runs if scored]


def theirs(words, messages, **options):
    save_tokenizer(words, Path("words"))
    return PreTrainedTokenizerFast.from_pretrained("words").apply_chat_template(messages, **options)


QWEN_CALL = f"<tool_call>\n{json.dumps(FUNCTION)}\n</tool_call><|im_end|>"
QWEN = ["Soon.<|im_end|>", "Yes.<|im_end|>"]
LLAMA = ["Soon.<|eot_id|>", "Yes.<|eot_id|>"]
NO_THOUGHT = "<think>\n\n</think>\n\n"
FINAL = "<|channel|>final<|message|>"
CASES = [
    ("qwen2_5", CALLING, [QWEN_CALL, *QWEN]),
    ("qwen3", CALLING, [NO_THOUGHT + answer for answer in (QWEN_CALL, *QWEN)]),
    ("qwen3", THINKING, [NO_THOUGHT + QWEN[0], f"<think>\nTables say so.\n</think>\n\n{QWEN[1]}"]),
    (
        "qwen3_thinking_2507",
        THINKING,
        [f"\n</think>\n\n{QWEN[0]}", f"Tables say so.\n</think>\n\n{QWEN[1]}"],
    ),
    ("phi4_mini", PLAIN, ["Soon.<|end|>", "Yes.<|end|>"]),
    ("glm5_1", PLAIN, ["</think>Soon.<|user|>", "</think>Yes."]),
    ("llama3", PLAIN, LLAMA),
    ("llama3_1", CALLING, ['{"name": "tide", "parameters": {"port": "Oban"}}<|eot_id|>', *LLAMA]),
    ("llama3_2", PLAIN, LLAMA),
    ("smollm2", PLAIN, QWEN),
    ("mistral", PLAIN, [" Soon.</s>", " Yes.</s>"]),
    ("phi3", PLAIN, ["Soon.<|end|>", "Yes.<|end|>"]),
    ("gemma3", PLAIN, ["Soon.<end_of_turn>", "Yes.<end_of_turn>"]),
    (
        "glm4moe",
        THINKING,
        ["\n<think></think>\nSoon.<|user|>", "\n<think>Tables say so.</think>\nYes."],
    ),
    (
        "gptoss",
        CALLING,
        [
            ' to=functions.tide<|channel|>commentary json<|message|>{"port": "Oban"}<|call|>',
            f"{FINAL}Soon.<|return|>",
            f"{FINAL}Yes.<|return|>",
        ],
    ),
]


@pytest.mark.parametrize(("name", "messages", "expected"), CASES, ids=[case[0] for case in CASES])
def test_the_ids_are_transformers_and_the_targets_what_a_turn_adds(name, messages, expected):
    words, given = tokenizer_with(name), {"tools": TOOLS} if messages is CALLING else {}
    sequences = templates.Template(words).sequences(messages, given, remarks := Counter())
    assert sequences[-1][0].tolist() == theirs(words, messages, **given)["input_ids"]
    assert targets(words, sequences) == expected and not remarks


def test_each_answer_follows_the_prompt_that_generation_would_give_it():
    """Qwen3 drops the reasoning of earlier turns, so each answer needs a sequence of its own."""
    words = tokenizer_with("qwen3")
    messages = [ASKED, turn("assistant", "Soon.", reasoning_content="Hm."), *THINKING[2:]]
    sequences = templates.Template(words).sequences(messages)
    for (ids, mask), count in zip(sequences, [1, 3], strict=True):
        prompt = theirs(words, messages[:count], add_generation_prompt=True)["input_ids"]
        assert ids[: mask.argmax()].tolist() == prompt
    assert targets(words, sequences)[0] == f"<think>\nHm.\n</think>\n\n{QWEN[0]}"


def test_a_template_that_moves_the_system_prompt_has_only_answers_as_targets():
    source = (
        "{% for m in messages %}{{ 'Be brief. ' if loop.last and m.role == 'user' }}"
        "{{ m.content }}{{ ' => ' if m.role == 'user' else eos_token }}{% endfor %}"
    )
    words = replace(load_tokenizer("bytes", for_decoder=True), chat_template=source)
    assert targets(words, templates.Template(words).sequences(PLAIN[1:])) == [
        "Soon.</s>",
        "Yes.</s>",
    ]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gptoss", "qwen3_coder"])
@pytest.mark.parametrize("messages", [THINKING, CALLING], ids=["thinking", "calling"])
def test_generation_blocks_give_the_mask_of_transformers(name, messages):
    words = tokenizer_with(f"{name}_training")
    ((ids, is_target),) = templates.Template(words).sequences(messages, {"tools": TOOLS})
    expected = theirs(words, messages, tools=TOOLS, return_assistant_tokens_mask=True)
    assert ids.tolist() == expected["input_ids"]
    assert is_target.tolist() == expected["assistant_masks"]


def test_a_template_that_wants_a_null_and_a_string_gets_them():
    words, messages = (
        tokenizer_with("deepseekv3"),
        [ASKED, turn("assistant", None, tool_calls=CALLS)],
    )
    (said,) = targets(words, templates.Template(words).sequences(messages))
    assert 'tide\n```json\n{"port": "Oban"}\n```' in said and "None" not in said


def test_answers_in_a_row_and_one_that_opens_are_found():
    words, messages = tokenizer_with("qwen3"), [PLAIN[2], ASKED, PLAIN[2], THINKING[-1]]
    found = targets(words, templates.Template(words).sequences(messages))
    assert found == [
        QWEN[0],
        NO_THOUGHT + QWEN[0],
        f"<think>\nTables say so.\n</think>\n\n{QWEN[1]}",
    ]


@pytest.mark.parametrize(
    ("name", "messages", "count", "parts"),
    [
        ("smollm2", CALLING, 2, ["tool calls of", "tools of"]),
        ("phi3", CALLING, 2, ["tool calls of", "role 'tool'", "tools of"]),
        ("llama3_1", [ASKED, turn("assistant", "Wait.", tool_calls=CALLS)], 1, ["text of"]),
        ("smollm2", THINKING, 2, ["reasoning of", "tools of"]),
        ("qwen3", [ASKED, turn("assistant", ""), *THINKING[2:]], 1, ["empty answers"]),
    ],
)
def test_what_a_template_does_not_show_is_counted(name, messages, count, parts):
    words, remarks = tokenizer_with(name), Counter()
    found = templates.Template(words).sequences(messages, {"tools": TOOLS}, remarks)
    assert len(targets(words, found)) == count
    assert len(remarks) == len(parts) and all(part in " ".join(remarks) for part in parts)


# --- Records, under the plain template ---


def opened(*flags, file="a.jsonl"):
    files = f"--data {file} --eval-data {file} --seq-len 400 --model.max-positions 400 --steps 0"
    return open_run(parse_args([*SMALL_GPT, *files.split(), *flags]))


def row_of(*records, file="a.jsonl"):
    """The first as text, with its targets in brackets."""
    if file.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(records)), file)
    else:
        Path(file).write_text("".join(json.dumps(record) + "\n" for record in records))
    run = opened(file=file)
    row, decode = data.eval_row(run.train_rows, 0), run.text.tokenizer.backend.decode
    runs = groupby(
        zip(row.targets[row.segments > 0], row.weights, strict=False), lambda pair: pair[1]
    )
    return "".join(
        ("[{}]" if w else "{}").format(decode([id for id, _ in r], False)) for w, r in runs
    )


CALLED = (
    f"Tools:\n{json.dumps(TOOLS)}\nUser:\nHigh water?\nAssistant:\n"
    f"[<tool_call>{json.dumps(FUNCTION)}</tool_call></s>]\nTool:\n6:40\nAssistant:\n[Soon.</s>]\n"
)
AS_STRING = FUNCTION | {"arguments": json.dumps(FUNCTION["arguments"])}
SHAREGPT = [("human", "High water?"), ("function_call", json.dumps(FUNCTION))]
SHAREGPT += [("observation", "6:40"), ("gpt", "Soon.")]
SECOND = "User:\nHigh water?\nAssistant:\n{}\nUser:\nSure?\nAssistant:\n[Yes.</s>]\n"


def calling(**call):
    return [ASKED, {"role": "assistant", **call}, *CALLING[2:4]]


FORMS = {
    "objects": ({"messages": calling(content=None, tool_calls=CALLS), "tools": TOOLS}, CALLED),
    "strings": (
        {"messages": calling(tool_calls=[{"function": AS_STRING}]), "tools": json.dumps(TOOLS)},
        CALLED,
    ),
    "functions": (
        {"messages": calling(function_call=AS_STRING), "functions": [TOOLS[0]["function"]]},
        CALLED,
    ),
    "sharegpt": (
        {
            "conversations": [{"from": r, "value": v} for r, v in SHAREGPT],
            "tools": json.dumps([TOOLS[0]["function"]]),
        },
        CALLED,
    ),
    "weight": (
        {"messages": [ASKED, PLAIN[2] | {"weight": 0}, *PLAIN[3:]]},
        SECOND.format("Soon.</s>"),
    ),
    "sides": ({"prompt": PLAIN[1:4], "completion": PLAIN[4:]}, SECOND.format("Soon.</s>")),
    "empty": ({"messages": [ASKED, turn("assistant", None), *PLAIN[3:]]}, SECOND.format("</s>")),
    "history": (
        {"instruction": "Sure?", "output": "Yes.", "history": [["High water?", "Soon."]]},
        SECOND.format("[Soon.</s>]"),
    ),
    "reasoning": (
        {"messages": [ASKED, PLAIN[2] | {"thinking": "Hm."}, *PLAIN[3:]]},
        SECOND.format("[<think>Hm.</think>Soon.</s>]"),
    ),
}


@pytest.mark.parametrize("file", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("form", FORMS)
def test_each_published_form_gives_its_row(form, file):
    record, expected = FORMS[form]
    assert row_of(record, file=file) == expected


def test_a_null_argument_stays_unless_a_table_has_added_it():
    def record(**arguments):
        return {"messages": calling(tool_calls=[{"name": "tide", "arguments": arguments}])}

    assert '{"port": "Oban", "day": null}' in row_of(record(port="Oban", day=None))
    Path("runs").rename("first")
    assert '{"port": "Oban"}' in row_of(record(port="Oban"), record(day=3), file="a.parquet")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": calling(tool_calls=["tide()"])}, "line 1: a tool call needs a 'name'"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "line 1: 'history' must be"),
    ],
)
def test_a_part_that_cannot_be_read_is_named(record, message):
    with pytest.raises(UserError, match=message):
        row_of(record)


def test_a_templates_date_is_that_of_the_runs_first_day():
    save_tokenizer(tokenizer_with("llama3_2"), Path("words"))
    Path("a.jsonl").write_text(json.dumps({"messages": PLAIN}))
    with_weights(opened("--tokenizer", "words", "--out", "run"))
    record = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(record | {"date": "2025-03-04"}))
    run = opened("--tokenizer", "words", "--out", "run")
    assert "04 Mar 2025" in run.text.tokenizer.backend.decode(run.text.train.read(0)[0])
