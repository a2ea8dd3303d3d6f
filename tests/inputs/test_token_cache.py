"""Tokenizers, the token store and its cache."""

import os
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import data
from config import Config, ModelConfig, UserError
from helpers import BYTES, corpus_of, prose, texts_of, write_jsonl
from plaintrain.inputs import token_cache, tokenizing
from plaintrain.inputs.tokenizer import load_tokenizer, save_tokenizer, train_bpe
from prepare import prepare

CFG = Config(data=("data.jsonl",), tokenizer="bytes", eval_fraction=0.1)


def units(text, mark, tokenizer=BYTES):
    corpus = corpus_of([text], tokenizer)
    tokens, marks = corpus.read(1, len(corpus) - 1)
    parts = np.split(tokens, np.flatnonzero(marks >= mark))
    return [tokenizer.backend.decode(part.tolist()) for part in parts]


def stores():
    return sorted(Path("cache").glob("tokens-*"))


# --- Words and sentences ---


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. J. Doe paid 3.5 coins, e.g. for tea.", ' "Really?"', " Yes!"],
        ["A" + " ," * 100_000 + " long rule.", " And" + " " * 100_000 + "."],
        ["History", "\nIt began early."],
        ["Это первое.", " А это второе?"],
        ["今天下雨。", "「你去吗？」", "不去！"],
        ["वह घर गया।", " फिर सोया।"],
        ["هل أنت هنا؟", " نعم."],
        ["ሰላም ነው።", "ደህና ነኝ።"],
        ["วันนี้ฝนตก", " ฉันอยู่บ้าน"],
    ],
)
def test_sentences_are_found_in_many_scripts(sentences):
    assert units("".join(sentences), data.SENTENCE) == sentences


def test_a_word_takes_the_space_before_it_and_no_character_is_split():
    assert units("Früh, am Morgen.", data.WORD) == ["Früh,", " am", " Morgen."]
    assert units("山が高い。", data.WORD) == ["山", "が", "高", "い。"]
    bpe = train_bpe(prose(50), 290)
    assert units("the unusual river. Stone", data.WORD, bpe) == [
        "the",
        " unusual",
        " river.",
        " Stone",
    ]


# --- Tokenizers ---


def test_bytes_has_one_token_a_byte():
    assert len(BYTES.backend.encode("a ü川🙂").ids) == 11
    assert (BYTES.bos, BYTES.pad, BYTES.eos, BYTES.vocab_size) == (0, 1, 2, 261)


def test_control_spellings_in_the_text_stay_text():
    text = "a </s> b <mask> c <s><pad>"
    corpus = corpus_of([text])
    assert texts_of(corpus) == [text] and len(corpus) == len(text) + 2


def test_control_spellings_stay_text_with_sentencepiece_too(tmp_path):
    controls = [(name, 0.0) for name in ("<s>", "<pad>", "</s>", "<unk>", "<mask>")]
    pieces = controls + [(letter, -5.0) for letter in "▁<>/abdkmps"]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=3))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    backend.save("pieces.json")
    tokenizer, text = load_tokenizer("pieces.json"), "a </s> b<mask> <s><pad>"
    assert texts_of(corpus_of([text], tokenizer), tokenizer) == [text]
    save_tokenizer(tokenizer, tmp_path)
    assert load_tokenizer(str(tmp_path)).backend.to_str() == tokenizer.backend.to_str()


def test_text_that_the_tokenizer_cannot_spell_gets_a_message():
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"known": 0})).save("words.json")
    with pytest.raises(UserError, match="cannot encode this text"):
        corpus_of(["unknown"], load_tokenizer("words.json"))


def test_a_bpe_is_trained_on_the_data_and_can_spell_anything(corpus_file):
    tokenizer = prepare(replace(CFG, tokenizer="bpe:320")).tokenizer
    assert tokenizer.vocab_size == 320
    assert len(tokenizer.backend.encode(" river stone light").ids) < 8
    assert texts_of(corpus_of(["未見の文字"], tokenizer), tokenizer) == ["未見の文字"]


def test_a_local_file_gets_the_control_tokens_it_lacks_and_large_ids_survive():
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{n}": n for n in range(70_000)}, unk_token="w0")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.enable_truncation(2)
    backend.save("words.json")
    tokenizer = load_tokenizer("words.json")
    tokens, _ = corpus_of(["w5 w69999 w7"], tokenizer).read(0, 9)
    assert tokens.tolist() == [70_000, 5, 69_999, 7, 70_002] and tokenizer.vocab_size == 70_004


def test_a_folder_may_hold_a_vocabulary_and_merges(tmp_path):
    trained = train_bpe(prose(50), 300)
    trained.backend.model.save(str(tmp_path))
    loaded = load_tokenizer(str(tmp_path))
    assert loaded.backend.encode("The river").ids == trained.backend.encode("The river").ids
    assert (loaded.mask, loaded.vocab_size) == (trained.mask, 300)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bpe:100", "261 or more"),
        ("bpe:many", "261 or more"),
        ("data.jsonl", "does not load as a tokenizer"),
        (".", "has no tokenizer.json"),
        ("./missing", "is not a folder"),
    ],
)
def test_a_bad_tokenizer_is_explained(corpus_file, name, message):
    with pytest.raises(UserError, match=message):
        prepare(replace(CFG, tokenizer=name))


# --- The store ---


def test_whole_documents_are_held_out_and_never_trained_on():
    documents = [f"{n} {text}" for n, text in enumerate(prose(200))]
    write_jsonl(Path("data.jsonl"), documents)
    text = prepare(CFG)
    train, held_out = texts_of(text.train), texts_of(text.held_out)
    assert sorted(train + held_out) == sorted(documents)
    assert len(text.held_out) / (len(text.train) + len(text.held_out)) == pytest.approx(
        0.1, abs=0.05
    )
    assert texts_of(prepare(replace(CFG, seed=5)).held_out) == held_out


def test_an_evaluation_file_inside_the_data_folder_is_not_trained_on():
    write_jsonl(Path("corpus/train.jsonl"), ["To learn."])
    write_jsonl(Path("corpus/valid.jsonl"), ["To check."])
    text = prepare(replace(CFG, data=("corpus",), eval_data=("corpus/valid.jsonl",)))
    assert (texts_of(text.train), texts_of(text.held_out)) == (["To learn."], ["To check."])


def test_the_cache_goes_by_content_and_tokenizer(corpus_file, monkeypatch):
    prepare(CFG)
    with monkeypatch.context() as patch:
        patch.delattr(token_cache, "write")
        corpus_file.rename("moved.jsonl")
        prepare(replace(CFG, data=("moved.jsonl",)))
    assert len(stores()) == 1
    prepare(replace(CFG, data=("moved.jsonl",), tokenizer="bpe:300"))
    assert len(stores()) == 2
    Path("moved.jsonl").write_text(Path("moved.jsonl").read_text().replace("river", "RIVER"))
    assert "RIVER" in "".join(texts_of(prepare(replace(CFG, data=("moved.jsonl",))).train))
    assert len(stores()) == 3


@pytest.mark.slow
def test_a_large_file_is_hashed_once_and_again_when_it_changes_behind_its_old_time(monkeypatch):
    path, cfg = Path("data.txt"), replace(CFG, data=("data.txt",))
    path.write_text("first\nsecond\n" + " " * 2**20)
    before, stat = prepare(cfg).fingerprints, path.stat()
    with monkeypatch.context() as patch:
        patch.delattr("hashlib.file_digest")
        assert prepare(cfg).fingerprints == before
    path.write_text(path.read_text().replace("first", "other"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert prepare(cfg).fingerprints != before


@pytest.mark.parametrize(
    ("content", "message"), [("\n", "no text"), ('{"text": "a"}\n{', "line 2")]
)
def test_a_failed_preparation_leaves_no_half_store_in_the_cache(content, message):
    Path("data.jsonl").write_text(content)
    with pytest.raises(UserError, match=message):
        prepare(CFG)
    assert not list(Path("cache").glob("unfinished-*")) and not stores()


def test_a_damaged_store_is_named(corpus_file):
    prepare(CFG)
    (stores()[0] / "tokens.bin").write_bytes(b"ab")
    with pytest.raises(UserError, match=f"{stores()[0].name} does not open"):
        prepare(CFG)


def test_memory_does_not_grow_with_the_file(monkeypatch):
    monkeypatch.setattr(tokenizing, "_BATCH_CHARACTERS", 20_000)
    monkeypatch.setattr(tokenizing, "CHUNK_CHARACTERS", 100_000)
    (text,) = prose(1, (60, 60))

    def peak(documents):
        write_jsonl(Path("data.jsonl"), [f"{n} {text}" for n in range(documents)])
        tracemalloc.start()
        train = prepare(replace(CFG, model=ModelConfig(encoder_layers=0))).train
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert len(train) > 0.8 * documents * len(text)
        return most

    # Either large run may happen to include a one-time allocation, such as an import.
    assert min(peak(2400), peak(2401)) < 1.3 * peak(600)
