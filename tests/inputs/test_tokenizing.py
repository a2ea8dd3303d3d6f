"""Tokenizing in parallel and only once gives the same tokens as `tokenizers` alone."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import fastokens
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import regex
import tokenizers
from tokenizers import normalizers, pre_tokenizers

import forks
import prepare as command
from bucket import serve_bucket
from config import Config, UserError
from helpers import (
    BYTES,
    ROOT,
    SMALL,
    prose,
    published,
    run_script,
    stored_model,
    texts_of,
    write_jsonl,
)
from plaintrain.inputs import boundaries, cache, token_cache, tokenizing
from plaintrain.inputs.encoder import Encoder
from plaintrain.inputs.tokenizer import _wrap, load_tokenizer, train_bpe, with_special_token_ids
from prepare import prepare

CFG = Config(data=("data.jsonl",), tokenizer="bytes", eval_fraction=0.1)
BITS = [
    *"aeT1 .!?\n\t'\"」)。…川山ไทยßİ🙂\0\r\u00a0\u0301\u2028",
    "  ",
    "'s",
    "Dr",
    "</s>",
    "<mask>",
    " The",
]
QWEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501


def odd_texts(seed, count=300):
    rng = np.random.default_rng(seed)

    def bit():
        return chr(rng.integers(0xD800)) if rng.random() < 0.05 else BITS[rng.integers(len(BITS))]

    return ["".join(bit() for _ in range(rng.integers(40))) for _ in range(count)]


def words(name):
    if "/" in name:
        return load_tokenizer(str(published(name)))
    backend = train_bpe(odd_texts(0), 600).backend
    if name == "qwen":
        split = pre_tokenizers.Split(tokenizers.Regex(QWEN), "isolated")
        spelled = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, spelled])
        backend.normalizer = normalizers.NFC()
    if name == "markup":
        backend.add_tokens([tokenizers.AddedToken("Dr", lstrip=True)])
    return _wrap(backend)


def plain_marks(text, encoding):
    """One text at a time, by searching all of it."""
    spans, found = encoding.offsets, [0] * len(encoding)
    whole = [n for n in range(1, len(spans)) if spans[n][0] >= spans[n - 1][1]]
    word_ends = regex.finditer(rf"\S(?=\s|{boundaries._CLASSES[boundaries._UNSPACED]})", text)
    for mark, ends in (1, word_ends), (2, boundaries._SENTENCE_END.finditer(text)):
        for end in ends:
            for n in [n for n in whole if spans[n][0] >= end.end()][:1]:
                found[n] = mark
    return found


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bpe", "qwen", "markup", "facebook/bart-base"])
def test_the_quick_encoder_gives_the_ids_and_marks_of_the_plain_one(name):
    own = words(name)
    for seed, tokenizer in enumerate([own, with_special_token_ids(own)], 1):
        encoder, texts = Encoder(tokenizer), odd_texts(seed)
        plain = tokenizer.backend.encode_batch(texts)
        assert encoder._with_fastokens(texts)[0].tolist() == [id for e in plain for id in e.ids]
        expected = [mark for pair in zip(texts, plain, strict=True) for mark in plain_marks(*pair)]
        assert encoder.with_boundaries(texts)[2].tolist() == expected


def test_a_quick_encoder_that_differs_is_not_used(monkeypatch):
    other = words("bpe").backend.to_str()
    load = fastokens.Tokenizer.from_json_str
    monkeypatch.setattr(
        "fastokens.Tokenizer", type("", (), {"from_json_str": lambda _: load(other)})
    )
    assert Encoder(BYTES).flat([" The The"])[0].tolist() == BYTES.backend.encode(" The The").ids


def stores():
    return set(Path("cache").glob("tokens-*"))


def content(text):
    return [[x.tolist() for x in part.read(0, len(part))] for part in (text.train, text.held_out)]


@pytest.mark.parametrize(
    ("name", "between"),
    [
        ("a.jsonl", ""),
        ("a.parquet", ""),
        ("a.txt", "\n"),
        ("a.txt", "\r\n\r\n"),
        ("a.txt", "\n</s>\n"),
    ],
)
def test_many_shards_have_the_tokens_and_the_split_of_one(name, between, monkeypatch):
    texts = prose(200)
    write_jsonl(Path("a.jsonl"), texts)
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), "a.parquet", row_group_size=10)
    Path("a.txt").write_text(between.join(texts))
    whole = prepare(replace(CFG, data=("a.jsonl",), cache_dir="other"))
    monkeypatch.setattr(tokenizing, "CHUNK_CHARACTERS", 2000)
    assert content(prepare(replace(CFG, data=(name,)))) == content(whole)
    assert len(stores()) > 5


@pytest.mark.slow
def test_workers_make_the_same_tokens_and_name_a_faults_line(corpus_file, monkeypatch):
    alone = prepare(replace(CFG, cache_dir="other"))
    monkeypatch.setattr(tokenizing, "CHUNK_CHARACTERS", 1000)
    monkeypatch.setattr(tokenizing, "_LEAST_FOR_WORKERS", 0)
    monkeypatch.delattr(token_cache, "write")  # The workers have their own.
    assert content(prepare(CFG)) == content(alone)
    corpus_file.write_text(corpus_file.read_text() + "{")
    with pytest.raises(UserError, match="line 61: not valid JSON"):
        prepare(CFG)


@pytest.mark.parametrize("count", [3, 600])
def test_a_new_file_costs_one_new_shard(count):
    Path("d").mkdir()
    for number, text in enumerate(prose(count)):
        Path(f"d/{number}.txt").write_text(text)
    prepare(cfg := replace(CFG, data=("d",)))
    before = stores()
    Path("d/1a.txt").write_text("New.")
    text = prepare(cfg)
    assert text.train.documents + text.held_out.documents == count + 1
    assert len(stores() - before) == 1 and len(before) < 20


@pytest.mark.slow
def test_processes_that_share_a_cache_divide_the_shards_and_outlive_a_kill():
    for number in range(8):
        write_jsonl(Path(f"d/{number}.jsonl"), prose(5, seed=number))
    Path("slow.py").write_text(
        "import os, sys, time, prepare\n"
        "from plaintrain.inputs import tokenizing\n"
        "write = tokenizing._Job.write\n"
        "def slowly(job, chunk, names, folder):\n"
        "    if sys.argv[1] == 'dies' and len(open('dies').readlines()) == 2: os._exit(9)\n"
        "    print(names[0], file=open(sys.argv[1], 'a'), flush=True)\n"
        "    while sys.argv[1] != 'dies' and not all(map(os.path.exists, 'ab')): time.sleep(0.05)\n"
        "    write(job, chunk, names, folder)\n"
        "tokenizing._Job.write = slowly\n"
        "prepare.main(sys.argv[2:])\n"
    )

    def start(name):
        flags = [sys.executable, "slow.py", name, *SMALL, "--data", "d"]
        with open(os.devnull, "w") as nowhere:
            return forks.start(flags, stdout=nowhere, stderr=nowhere)

    Path("dies").touch()
    assert start("dies").wait(100) == 9
    assert [process.wait(100) for process in [start("a"), start("b")]] == [0, 0]
    made = [Path(name).read_text().split() for name in ("dies", "a", "b")]
    assert sorted(sum(made, [])) == [f"d/{number}.jsonl" for number in range(8)]  # noqa: RUF017


def test_a_file_that_changes_while_it_is_read_leaves_nothing_under_its_hash(
    corpus_file, monkeypatch
):
    pristine, write = corpus_file.read_bytes(), token_cache.write
    with (
        monkeypatch.context() as patch,
        pytest.raises(UserError, match="changed while it was read"),
    ):
        patch.setattr(token_cache, "write", lambda *a: [write_jsonl(corpus_file, "xyz"), write(*a)])
        prepare(CFG)
    corpus_file.write_bytes(pristine)
    text = prepare(CFG)
    assert sorted(texts_of(text.train) + texts_of(text.held_out)) == sorted(prose(60))


@pytest.mark.parametrize("name", ["tokens.bin", "marks.bin", "ends.bin", "index.bin", "tokens.crc"])
def test_a_flipped_bit_is_blamed_on_the_shard(name, corpus_file):
    prepare(CFG)
    (store,) = stores()
    (store / name).write_bytes(bytes([(old := (store / name).read_bytes())[0] ^ 1]) + old[1:])
    with pytest.raises(UserError, match=f"{store.name} does not open.*checksum"):
        content(prepare(CFG))


def test_a_failed_write_names_its_path(corpus_file, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: os.write(os.open("/dev/full", os.O_WRONLY), b"x"))
    with pytest.raises(OSError, match=r"cache/.*tokens-\w+ could not be written.*No space"):
        prepare(CFG)


def test_training_finds_what_was_prepared_ahead(corpus_file, monkeypatch, capsys):
    command.main([*SMALL, "--tokenizer", "bpe:300"])
    assert "Tokenized, in" in capsys.readouterr().out
    monkeypatch.setattr(cache.tempfile, "TemporaryDirectory", None)
    assert prepare(replace(CFG, tokenizer="bpe:300", eval_fraction=0.05)).train.documents > 50


@pytest.mark.slow
def test_data_a_model_and_the_cache_may_lie_in_a_bucket(corpus_file):
    with serve_bucket() as bucket:
        stored = {f"run/model/{name}": content for name, content in stored_model().items()}
        stored |= dict.fromkeys(["d/train.jsonl", "d/test.jsonl"], corpus_file.read_bytes())
        bucket.files |= stored
        bucket.generations |= dict.fromkeys(stored, 1)
        flags = "--preset bart_tiny --seq-len 16 --steps 0 --predictions 0 --no-jax-smi --init gs://bucket/run"
        flags += " --data gs://bucket/d --cache-dir gs://bucket/cache"

        Path("tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")

        def run(script, machine):
            home = {
                "PYTHONPATH": os.getcwd(),
                "XDG_CACHE_HOME": machine,
                "HF_HUB_CACHE": f"{machine}/hub",
            }
            script = sys.executable, ROOT / script
            return run_script(*flags.split(), command=script, devices=1, **bucket.env, **home)

        assert "Tokenized" in (ahead := run("prepare.py", "cheap")).stdout, ahead.stderr
        bucket.files["d/train.jsonl"] = b"?" * len(
            bucket.files["d/train.jsonl"]
        )  # Never read again.
        done = run("train.py", "costly")
    assert "validation loss" in done.stdout and "gs://bucket/d/test.jsonl" in done.stdout, (
        done.stderr
    )
    assert not list(Path().glob("c*/**/*.jsonl"))
