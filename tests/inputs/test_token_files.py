"""Token files of nanoGPT and llm.c."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import data
from config import UserError, parse_args
from data import SENTENCE, WORD
from helpers import (
    SMALL,
    SMALL_GPT,
    assert_trees_close,
    metrics_of,
    prose,
    run_gpt,
    run_small,
    write_jsonl,
)
from plaintrain.inputs import token_files
from plaintrain.inputs.tokenizer import load_tokenizer, numbers_tokenizer, save_tokenizer
from prepare import prepare

BYTES = load_tokenizer("bytes")


def bare(ids):
    return np.array(ids, "<u2").tobytes()


def shard(ids, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    return header.tobytes() + np.array(ids, dtype).tobytes()


def prepared(*flags):
    return prepare(parse_args([*SMALL_GPT, "--tokenizer", "bpe", *map(str, flags)]))


def ids_of(corpus):
    return corpus.read(0, len(corpus))[0].tolist()


@pytest.mark.slow
def test_all_three_layouts_are_read_as_one_stream_in_the_order_of_their_names():
    Path("shards").mkdir()
    Path("shards/1.bin").write_bytes(bare([0, 0, 65535, 7]))
    Path("shards/2.bin").write_bytes(shard([1, 0, 50256]))
    Path("shards/3.bin").write_bytes(shard([70000, 0, 2], 20240801, 7, "<u4"))
    Path("shards/val.bin").write_bytes(shard([5, 6, 0]))
    text = prepared("--data", "shards/*.bin", "--eval-data", "shards/val.bin")
    assert ids_of(text.train) == [0, 0, 65535, 7, 1, 0, 50256, 70000, 0, 2]
    assert ids_of(text.held_out) == [5, 6, 0]
    rows = data.next_token_rows(text.train, text.tokenizer, 16)
    row = rows.build(0, None)
    assert row.targets[row.weights > 0].tolist() == ids_of(text.train)[1:]


def test_documents_are_told_apart_by_the_named_tokenizers_end_of_text():
    save_tokenizer(numbers_tokenizer(9, for_decoder=True), Path("tokenizer"))  # Its one id is 9.
    Path("train.bin").write_bytes(bare([4, 0, 9, 1, 2, 9, 3, 9]))
    text = prepared("--data", "train.bin", "--eval-data", "train.bin", "--tokenizer", "tokenizer")
    row = data.next_token_rows(text.train, text.tokenizer, 8).build(0, None)
    assert row.targets.tolist() == [0, 9, 1, 2, 9, 3, 9, 0]
    assert row.segments.tolist() == [1, 1, 2, 2, 2, 3, 3, 0]
    assert row.positions.tolist() == [0, 1, 0, 1, 2, 0, 1, 0]


def test_without_eval_data_the_end_is_held_out():
    Path("train.bin").write_bytes(bare(range(100)))
    text = prepared("--data", "train.bin", "--eval-fraction", 0.1)
    assert ids_of(text.train)[1:] + ids_of(text.held_out)[1:] == list(range(1, 100))
    assert len(text.held_out) == 10


@pytest.mark.slow
def test_a_large_file_is_neither_loaded_nor_copied_nor_checked_twice(monkeypatch):
    with open("train.bin", "wb") as file:
        file.write(bare(range(300)))
        file.truncate(2**28)
    tracemalloc.start()
    text = prepared("--data", "train.bin")
    data.next_token_rows(text.train, text.tokenizer, 1024).build(100_000, None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25 and sum(path.stat().st_size for path in Path("cache").rglob("*")) < 2**16

    monkeypatch.setattr(token_files, "_scan", lambda _: pytest.fail("it is read again"))
    assert prepared("--data", "train.bin").fingerprints == text.fingerprints


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"", (), "is empty"),
        (bare(range(50)) + b"\1", (), "odd number of bytes"),
        (shard(range(50))[:-2], (), "header promises 50 tokens"),
        (shard(range(50)) + b"\0\0", (), "header promises 50 tokens"),
        (shard(range(50), magic=20240326, version=3), (), "not a token shard"),
        (b"PK\x03\x04" + bytes(96), (), "is an archive"),
        (bare([1, 2]), (), "too short"),
        (bare([1, 2, 261] * 9), ("--tokenizer", "bytes"), "has the id 261, and the tokenizer only"),
        (bare(range(50)), ("--data", "train.bin", "text.jsonl"), "give one kind"),
        (bare(range(50)), ("--eval-data", "text.jsonl"), "name the --tokenizer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_named(content, flags, message):
    Path("train.bin").write_bytes(content)
    write_jsonl(Path("text.jsonl"), prose(3))
    with pytest.raises(UserError, match=message):
        prepared("--data", "train.bin", *flags)


@pytest.mark.slow
def test_a_run_on_ids_alone_learns_resumes_and_notices_other_ids():
    Path("train.bin").write_bytes(shard([0, 1, 2, 3, 0, 4] * 500))
    flags = ("--data", "train.bin", "--tokenizer", "bpe", "--optim.schedule", "constant")
    flags += ("--optim.lr", 0.02, "--optim.warmup-steps", 5)
    straight = run_gpt(*flags, "--steps", 40, "--out", "straight")
    assert metrics_of("straight", "eval_loss")[-1]["eval_accuracy"] > 0.8
    run_gpt(*flags, "--steps", 20, "--out", "resumed")
    assert_trees_close(run_gpt(*flags, "--steps", 40, "--out", "resumed"), straight, 0)

    Path("train.bin").write_bytes(shard([0, 1, 2, 3, 4, 0] * 500))
    with pytest.raises(UserError, match="what --data holds has changed"):
        run_gpt(*flags, "--steps", 50, "--out", "resumed")


@pytest.mark.slow
def test_bart_finds_words_and_sentences_in_ids_and_trains_on_them():
    Path("short.bin").write_bytes(bare(BYTES.backend.encode("Go on. Yes").ids))
    marks = prepare(parse_args([*SMALL, "--data", "short.bin", "--eval-data", "short.bin"]))
    marks = marks.train.read(0, 9)
    assert marks[1].tolist() == [0, 0, WORD, 0, 0, 0, SENTENCE, 0, 0]

    Path("train.bin").write_bytes(bare(BYTES.backend.encode(" ".join(prose(60))).ids))
    run_small("--data", "train.bin", "--steps", 10, "--out", "run")
    first, last = metrics_of("run", "eval_loss")
    assert last["eval_loss"] < first["eval_loss"]


@pytest.mark.slow
def test_one_held_out_target_is_enough_for_a_run_and_none_is_refused():
    save_tokenizer(BYTES, Path("tokenizer"))
    Path("train.bin").write_bytes(bare(range(5, 100)))
    Path("val.bin").write_bytes(bare([BYTES.eos, BYTES.bos]))
    flags = "--data train.bin --eval-data val.bin --tokenizer tokenizer --predictions 3 --steps 1"
    with pytest.raises(UserError, match="no token to predict"):
        run_gpt(*flags.split())
    Path("val.bin").write_bytes(bare([7, 8]))
    run_gpt(*flags.split(), "--out", "run")
    assert Path("run/predictions.jsonl").read_bytes().count(b"\n") == 1
