"""Files in the layouts that they are published in."""

import io
import json
import struct
import tarfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import data
import prepare
from config import Config, ModelConfig, UserError, parse_args
from helpers import BYTES, SMALL, SMALL_GPT
from plaintrain.inputs import benchmarks
from plaintrain.inputs.files import File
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
    (question,) = benchmarks.read_questions(
        Config(model=ModelConfig(vocab_size=261, encoder_layers=0)), File(Path(name)), BYTES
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


def png(number):
    Image.new("RGB", (4, 4), (number, 0, 0)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def as_parquet(split, numbers):
    rows = [{"image": {"bytes": png(n), "path": "a.png"}, "text": f"red {n}"} for n in numbers]
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist(rows), f"set/{split}-00000-of-00001.parquet"
    )


def as_webdataset(split, numbers):
    Path(f"set/{split}.parquet").write_text("img2dataset's metadata, which has no images")
    with tarfile.open(f"set/{split}.tar", "w") as archive:
        for n in numbers:
            for ending, content in (
                ("json", b'{"width": 4}'),
                ("png", png(n)),
                ("txt", b"red %d" % n),
            ):
                member = tarfile.TarInfo(f"./{n:09}.{ending}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def as_coco(split, numbers):
    for folder in "annotations", f"{split}2017":
        Path("set", folder).mkdir(exist_ok=True)
    for n in numbers:
        Path(f"set/{split}2017/{n}.png").write_bytes(png(n))
    content = {
        "images": [{"id": 7 + n, "file_name": f"{n}.png"} for n in numbers],
        "annotations": [{"image_id": 7 + n, "caption": f"red {n}"} for n in reversed(numbers)],
    }
    indent = 1 if split == "val" else None
    Path(f"set/annotations/captions_{split}2017.json").write_text(
        json.dumps(content, indent=indent)
    )
    Path(f"set/annotations/instances_{split}2017.json").write_text("{}")


@pytest.mark.parametrize("write", [as_parquet, as_webdataset, as_coco])
def test_each_image_keeps_its_caption_and_its_split(write):
    Path("set").mkdir()
    write("train", [1, 2, 3]), write("val", [4, 5])
    run = open_run(
        parse_args(["--preset", "florence_tiny", "--tokenizer", "bytes", "--data", "set"])
    )
    for rows, numbers in (run.train_rows, [1, 2, 3]), (run.eval_rows, [4, 5]):
        built = [data.eval_row(rows, n) for n in range(rows.count)]
        found = [(row.source.pixels[0, 0, 0], BYTES.backend.decode(row.targets)) for row in built]
        assert sorted(found) == [(n, f"red {n}") for n in numbers]


def preferences(records, *flags):
    """Return each answer of the first record as its prompt and its targets."""
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    files = "--data", "a.jsonl", "--eval-data", "a.jsonl", "--seq-len", "99"
    cfg = parse_args([*SMALL_GPT, *files, *flags])
    tokenizer, train, *_ = prepare.answers(cfg, "prompt", "chosen", "rejected")
    assert len(train) == len(records)
    return [
        tokenizer.backend.decode_batch([ids[: mask.index(True)], np.compress(mask, ids)], False)
        for ids, mask in train[0]
    ]


def test_the_prompt_of_hh_is_what_both_dialogues_share():
    prompt = "\n\nHuman: Hi\n\nAssistant: Yes?\n\nHuman: Two?\n\nAssistant:"
    record = {"chosen": f"{prompt} Four", "rejected": f"{prompt} Six"}
    assert preferences([record]) == [[f"<s>{prompt}", " Four</s>"], [f"<s>{prompt}", " Six</s>"]]


def test_orcas_system_and_question_go_through_the_template():
    record = {"system": "Be brief.", "question": "Two?", "chosen": "Four", "rejected": "Five"}
    records = [record, record | {"system": "", "question": "Three?"}]
    prompt = "<s>System:\nBe brief.\nUser:\nTwo?\nAssistant:\n"
    assert preferences(records, "--source-field", "question") == [
        [prompt, "Four</s>"],
        [prompt, "Five</s>"],
    ]
    with pytest.raises(UserError, match=r"line 1: there is no field 'prompt'.*--source-field"):
        preferences(records)


def test_an_answer_that_is_json_stays_text():
    answer = '{"from": "Oslo", "to": "Rome"}'
    chosen, _ = preferences([{"prompt": "Trip:", "chosen": answer, "rejected": "no"}])
    assert chosen == ["<s>Trip:", f"{answer}</s>"]


def test_several_training_splits_are_named_and_one_can_be_chosen():
    Path("set/data").mkdir(parents=True)
    for split in "train_prefs", "train_sft", "train_gen", "test_prefs":
        table = pyarrow.table({"text": ["one", "two", "three"]})
        pyarrow.parquet.write_table(table, f"set/data/{split}-00000-of-00001.parquet")
    with pytest.raises(
        UserError, match=r"train_gen, train_prefs, train_sft.*'set/data/train_sft\*'"
    ):
        open_run(parse_args([*SMALL, "--data", "set"]))
    text = open_run(parse_args([*SMALL, "--data", "set/data/train_sft*"])).text
    assert text.train.documents + text.held_out.documents == 3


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
