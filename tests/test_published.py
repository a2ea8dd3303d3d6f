"""Files in the layouts that they are published in."""

import json
import struct
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import data
from config import Config, ModelConfig, UserError, parse_args
from helpers import BYTES, SMALL, SMALL_GPT
from plaintrain.inputs import questions
from plaintrain.inputs.tokenizer import save_tokenizer
from plaintrain.runs.setup import open_run

ARC = ["Question: Which floats?\nAnswer:", " iron", " cork", 1]
MMLU = "The following are multiple choice questions (with answers) about sea life.\n\n"
MMLU = [
    f"{MMLU}Which swims?\nA. cod\nB. oak\nC. ant, red\nD. 4\nAnswer:",
    " A",
    " B",
    " C",
    " D",
    0,
]
QUESTIONS = {  # The prompts are those of lm-evaluation-harness 0.4.13.
    "hellaswag": (
        {
            "activity_label": "Nets",
            "ctx_a": "[header] How to mend [title] Sit.",
            "ctx_b": "he KNOTS",
        }
        | {"endings": ["[step] it. ", "0"], "label": "0"},
        ["Nets: How to mend. Sit. He knots", " it.", " 0", 0],
    ),
    "arc": (
        {
            "question": "Which floats?",
            "choices": {"text": ["iron", "cork"], "label": ["1", "2"]},
            "answerKey": "2",
        },
        ARC,
    ),
    "arc of AI2": (
        {
            "question": {
                "stem": "Which floats?",
                "choices": [{"text": "iron", "label": "A"}, {"text": "cork", "label": "B"}],
            },
            "answerKey": "B",
        },
        ARC,
    ),
    "piqa": ({"goal": "Which floats?", "sol1": "iron", "sol2": "cork", "label": 1}, ARC),
    "mmlu": (
        {
            "question": "Which swims? ",
            "subject": "sea_life",
            "choices": ["cod", "oak", "ant, red", "4"],
            "answer": 0,
        },
        MMLU,
    ),
    "lambada": ({"text": "He threw the net"}, ["He threw the", " net", None]),
}


def asked(name):
    (question,) = questions.read_questions(
        Config(model=ModelConfig(vocab_size=261, encoder_layers=0)), Path(name), BYTES
    )
    texts = [question.continuations[0][0], *(ids for _, ids in question.continuations)]
    return [*BYTES.backend.decode_batch(texts), question.answer]


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_benchmark_has_the_prompt_of_the_harness(name):
    record, expected = QUESTIONS[name]
    Path("a.jsonl").write_text(json.dumps(record))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), "a.parquet")
    assert asked("a.jsonl") == asked("a.parquet") == expected


def test_mmlus_own_table_and_piqas_own_labels_are_read():
    Path("sea_life_test.csv").write_bytes(
        b'\xef\xbb\xbfWhich swims?,cod,oak,"ant, red",4,A\r\n\r\n'
    )
    assert asked("sea_life_test.csv") == MMLU
    Path("sea_life_test.csv").write_text("My quiz\n;;;;;;\nWhich swims?; cod; oak; ant, red; 4; A;")
    assert asked("sea_life_test.csv") == MMLU
    Path("valid.jsonl").write_text('{"goal": "Which floats?", "sol1": "iron", "sol2": "cork"}')
    with pytest.raises(UserError, match="line 1: the answer '' names 0"):
        asked("valid.jsonl")
    Path("valid-labels.lst").write_text("1\n")
    assert asked("valid.jsonl") == ARC


def examples(text):
    return sorted(
        tuple(text.tokenizer.backend.decode_batch(text.train.read(n)))
        for n in range(len(text.train))
    )


@pytest.mark.parametrize(
    ("file", "content", "prompt"),
    [
        (
            "metadata.jsonl",
            '{"file_name": "a.png", "text": "red"}',
            "What does the image describe?",
        ),
        ("metadata.csv", "File_Name;Caption\na.png;red\n", "What does the image describe?"),
        (
            "notes.jsonl",
            '{"image": "a.png", "prefix": "<OCR>", "suffix": "red"}',
            "What is the text in the image?",
        ),
    ],
)
def test_pictures_are_read_by_their_table(file, content, prompt):
    Path("set/train").mkdir(parents=True)
    Image.new("RGB", (4, 4), "red").save("set/train/a.png")
    Path("set/train", file).write_text(content)
    flags = "--preset florence_tiny --tokenizer bytes --data set --eval-data set"
    assert examples(open_run(parse_args(flags.split())).text) == [(prompt, "red")]


@pytest.mark.parametrize("names", ["{}.source {}.target", "{}.src {}.tgt", "src-{}.txt tgt-{}.txt"])
def test_parallel_files_are_pairs_line_by_line(names):
    Path("set").mkdir()
    source, target = (f"set/{name}" for name in names.split())
    files = {
        source.format("train"): "\ufeffone\r\n\r\nthree\r\n\r\n",
        target.format("train"): "un\ndeux\ntrois",
    }
    for name, content in (
        files | {source.format("val"): "six", target.format("val"): "sei"}
    ).items():
        Path(name).write_bytes(content.encode())
    text = open_run(parse_args([*SMALL, "--data", "set"])).text
    assert examples(text) == [("one", "un"), ("three", "trois")] and len(text.held_out) == 1
    Path(target.format("train")).write_text("un\n")
    with pytest.raises(UserError, match="only one has a line 3"):
        open_run(parse_args([*SMALL, "--data", "set"]))


def rows_of_ids():
    save_tokenizer(BYTES, Path("words"))
    flags = "--tokenizer words --data a.bin --eval-data a.bin"
    run = open_run(parse_args([*SMALL_GPT, *flags.split()]))
    return data.eval_row(run.train_rows, 0)


@pytest.mark.parametrize("dtype", ["<u2", "<u4", "<i8"])
def test_bare_ids_are_read_at_their_width(dtype):
    np.arange(200, 220).astype(dtype).tofile("a.bin")
    row = rows_of_ids()
    assert row.targets[row.weights > 0].tolist() == list(range(201, 220))


@pytest.mark.parametrize("end", [[], [BYTES.eos]], ids=["bare", "with an EOS"])
def test_megatrons_documents_are_parted_as_its_index_says(end):
    sequences = [[10, 11], [12, BYTES.bos, 13, *end], [14, 15, 16, *end]]
    sizes = np.array(list(map(len, sequences)), "<i4")
    np.concatenate(sequences).astype("<u2").tofile("a.bin")
    arrays = sizes, 2 * (sizes.cumsum() - sizes), np.array([0, 2, 3])
    Path("a.idx").write_bytes(
        struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, 3, 3) + b"".join(a.tobytes() for a in arrays)
    )
    row = rows_of_ids()
    assert [row.targets[row.segments == n].tolist() for n in (1, 2)] == [
        [11, 12, BYTES.bos, 13, *end],
        [15, 16, *end],
    ]
    assert row.positions[row.segments == 2][0] == 0
