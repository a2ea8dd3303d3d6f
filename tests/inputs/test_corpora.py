"""Corpora as they are published: what a folder contributes, and what its files become."""

import gzip
import json
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import data
from config import Config, ModelConfig, UserError
from helpers import BYTES, texts_of, write_jsonl
from plaintrain.inputs import images, sources, tokenizer
from prepare import prepare

DECODER = Config(tokenizer="bytes", model=ModelConfig(encoder_layers=0))


def prepared(*names, **settings):
    return prepare(replace(DECODER, data=names, **settings))


def documents(*names, **settings):
    text = prepared(*names, **settings)
    return sorted(texts_of(text.train) + texts_of(text.held_out))


def folder(*names, size=100):
    for name in names:
        (path := Path("d", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("https://a.example/1\n" * 50 if "links" in name else "x" * size)


def listed(*names):
    found = sources.find(Config(), names)
    return [" ".join(str(file.local.relative_to("d")) for file in part) for part in found[:2]]


@pytest.mark.parametrize(
    ("kept", "left"),
    [
        ("a.jsonl b.jsonl.zst c.txt", "LICENSE.txt README.md meta.csv"),
        ("a.json.gz b.json.zst", "dataset_info.json links.txt stats.json"),
        ("data-0.arrow", "cache-0f3a.arrow dataset_info.json state.json"),
        ("a.bin", "LICENSE-CC.txt meta.pkl"),
        ("a.csv", "readme.TXT sha256sums.txt urls.txt"),
        ("input.txt", "a.bin"),
        ("dev-guide.txt the_test_match.txt wiki.raw", "a.pdf"),
    ],
)
def test_a_folder_gives_its_data_and_the_run_names_the_rest(kept, left, capsys):
    folder(*kept.split(), *left.split())
    assert listed("d") == [kept, ""]
    said = capsys.readouterr().out
    assert all(name in said for name in left.split())


def test_a_short_note_under_any_name_does_not_displace_tables():
    folder("terms.txt")
    folder("a.csv", size=1000)
    assert listed("d") == ["a.csv", ""]


@pytest.mark.parametrize(
    ("train", "validation", "test"),
    [
        ("train-00000-of-00001.parquet", "validation-00000-of-00001.parquet", "test-0.parquet"),
        ("c4-train.0.json.gz", "c4-validation.0.json.gz", "c4-test.0.json.gz"),
        ("00.jsonl.zst", "val.jsonl.zst", "Test.jsonl.zst"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("train/data-0.arrow", "dev/data-0.arrow", "test/data-0.arrow"),
        ("trainset.jsonl", "devset.jsonl", "TestSet.jsonl"),
        ("training/a.jsonl", "evaluation/a.jsonl", "testing/a.jsonl"),
        ("train.jsonl", "dev.jsonl", "evaluation.jsonl"),
        ("web_train_1.bin", "web_val_0.bin", "web_test_0.bin"),
    ],
)
def test_only_the_training_split_is_trained_on(train, validation, test, capsys):
    folder(train, validation, test)
    assert listed("d") == listed("d/**") == [train, validation]
    assert test in capsys.readouterr().out
    assert listed(f"d/{test}") == [test, ""]  # Named alone, it is meant.
    Path("d", train).unlink()
    with pytest.raises(UserError, match="only a validation or test split"):
        listed("d")


def test_the_validation_split_is_what_is_held_out():
    for name in "train", "valid", "test":
        write_jsonl(Path(f"d/{name}.jsonl"), [name])
    for text in prepared("d"), prepared("d", eval_data=("d",)):
        assert (texts_of(text.train), texts_of(text.held_out)) == (["train"], ["valid"])


def test_an_entry_given_twice_is_remarked_on(corpus_file, capsys):
    assert len(documents("data.jsonl", "./data.jsonl")) == 60
    assert "given twice" in capsys.readouterr().out


@pytest.mark.parametrize("end", ["", "\n</s>", "\n </s> \n\n"])
def test_a_line_of_only_the_eos_parts_documents(end, capsys):
    stories = ["One.\nTwo.\n\nThree.", "Four.", "Five\nsix."]
    Path("a.txt").write_text("\r\n</s>\r\n".join(stories) + end)
    assert documents("a.txt") == sorted(stories)
    assert "--control-tokens" not in capsys.readouterr().out
    assert len(documents("a.txt", txt_document="line")) == 6


def test_spelled_control_tokens_stay_text_aloud_or_become_ids(capsys):
    write_jsonl(Path("a.jsonl"), ["a</s>b", "c</s>d", "e</s>f"])
    for _ in range(2):  # From the cache too.
        assert len(prepared("a.jsonl").held_out) == 8
        assert capsys.readouterr().out.count("--control-tokens ids") == 1
    tokens, _ = prepared("a.jsonl", control_tokens="ids").held_out.read(0, 9)
    assert tokens[[0, 2, 4]].tolist() == [BYTES.bos, BYTES.eos, BYTES.eos] and len(tokens) == 5
    assert not capsys.readouterr().out


def test_alpacas_input_is_part_of_the_source():
    records = [{"instruction": "Do", "input": text, "output": "."} for text in ("this", "")]
    Path("a.json.gz").write_bytes(gzip.compress(json.dumps(records).encode()))
    fields = {"source_field": "instruction", "target_field": "output"}
    examples = prepared("a.json.gz", eval_data=("a.json.gz",), **fields).train
    assert [BYTES.backend.decode(examples.read(n)[0]) for n in (0, 1)] == ["Do\n\nthis", "Do"]


def test_megatrons_index_gives_the_type_of_the_ids():
    ids = np.array([7, 260, 9, 200, 8, 11] * 20, "<i4")
    ids.tofile("a.bin")
    index = struct.pack("<9sQBQQiq2q", b"MMIDIDX", 1, 4, 1, 2, len(ids), 0, 0, 1)
    Path("a.idx").write_bytes(index)
    assert prepared(".").train.read(0, 6)[0].tolist() == ids[:6].tolist()
    ids[1:].tofile("a.bin")
    with pytest.raises(UserError, match=r"does not have the 120 ids of a\.idx"):
        prepared("a.bin")


@pytest.mark.parametrize(("opening", "starts"), [([], [0, 4, 8]), ([BYTES.bos], [0, 5, 10])])
def test_ids_are_parted_by_their_bos_or_else_by_their_eos(opening, starts):
    tokenizer.save_tokenizer(BYTES, Path("words"))
    np.array([[*opening, 7, 8, 9 + n, BYTES.eos] for n in range(30)], "<u2").tofile("a.bin")
    marks = prepared("a.bin", tokenizer="words").train.read(0, 12)[1]
    assert np.flatnonzero(marks == data.DOCUMENT).tolist() == starts


def test_a_huge_jpeg_is_decoded_small():
    Image.new("L", (8200, 8200), 90).save("a.jpg")
    assert images.open_image(Path("a.jpg"), 32).size == (2050, 2050)
    assert (images.load_image(Path("a.jpg"), 32) == 90).all()


def test_a_bpe_is_never_trained_on_a_very_long_word():
    text = "Plain words, " + "川" * 1000 + " and more."
    parts = list(tokenizer._in_short_words(text))
    assert "".join(parts) == text and max(map(len, parts)) < 300 and len(parts) == 4
