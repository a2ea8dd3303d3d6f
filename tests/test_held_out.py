"""No held-out document has a copy in training, and about as much is held out as was asked."""

import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import train
import utils
from config import UserError, parse_args
from helpers import BYTES, SMALL_GPT, prose, run_gpt, texts_of, write_jsonl
from plaintrain.inputs import bpe, codebook, held_out, token_store, tokenizer
from plaintrain.runs.setup import open_run
from prepare import prepare


def notes(numbers):
    return [f"Note {number}: the ferry left pier {number % 7}." for number in numbers]


def write(name, documents):
    return write_jsonl(Path(name), documents)


def write_records(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def prepared(flags):
    return prepare(parse_args([*SMALL_GPT, *flags.split()]))


def opened(flags):
    return open_run(parse_args(flags.split()), utils.make_mesh()).text


def contents(part, words=BYTES):
    if isinstance(part, list):
        return [text for source in part for text in contents(source.content, words)]
    if hasattr(part, "pictures"):
        return [tuple(map(words.backend.decode, part.read(n))) for n in range(len(part))]
    return texts_of(part, words)


def sides(text):
    trained, apart = (contents(part, text.tokenizer) for part in (text.train, text.held_out))
    assert apart and not set(trained) & set(apart)
    return trained, apart


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, turns, strict=False)]}


@pytest.mark.parametrize("words", ["bytes", "bpe:300"])
@pytest.mark.parametrize("seed", range(4))
def test_copies_stay_on_one_side_and_the_share_is_near_what_was_asked(seed, words, capsys):
    numbers = np.random.default_rng(seed).zipf(1.2, 300) % 500
    write("d/a.jsonl", notes(numbers))
    shutil.copy("d/a.jsonl", "d/a (1).jsonl")
    trained, apart = sides(prepared(f"--data d --eval-fraction 0.1 --tokenizer {words}"))
    assert sorted(trained + apart) == sorted(notes(numbers) * 2) and 40 < len(apart) < 70
    assert f"Copies: {len(apart) - len(set(apart))} held-out" in capsys.readouterr().out


@pytest.mark.parametrize("words", ["bytes", "bpe:300"])
def test_what_eval_data_has_is_not_trained_on_unless_it_is_the_very_same(words, capsys):
    write("data.jsonl", notes(range(50)))
    Path("mine.txt").write_text("\n".join(notes(range(40, 60))))
    text = prepared(f"--eval-data mine.txt --tokenizer {words}")
    assert sides(text) == (notes(range(40)), notes(range(40, 60)))
    assert "Copies: 10 documents of --data not trained on" in capsys.readouterr().out

    text = prepared(f"--eval-data mine.txt data.jsonl --tokenizer {words}")
    assert sides(text) == (notes(range(50)), notes(range(50, 60)))

    Path("same.txt").write_text("\n".join(notes(range(50))[::-1]))
    text = prepared(f"--eval-data same.txt --tokenizer {words}")
    assert text.train.documents == text.held_out.documents == 50
    assert "the very same as --data" in capsys.readouterr().out


def test_sources_that_overlap_do_not_train_on_what_another_holds_out():
    write("corpus/a.jsonl", notes(range(60)))
    write("corpus/b.jsonl", notes(range(60, 100)))
    sides(prepared("--data corpus corpus/b.jsonl --data-weights 3 1"))
    with pytest.raises(UserError, match=r"all of corpus/b\.jsonl is held out"):
        prepared("--data corpus corpus/b.jsonl --data-weights 3 1 --eval-data corpus/b.jsonl")


@pytest.mark.parametrize(
    "record", [lambda n: {"source": f"Say {n}", "target": "Yes"}, lambda n: chat(f"Say {n}", "Yes")]
)
def test_pairs_and_conversations_of_eval_data_are_not_trained_on(record):
    write_records("data.jsonl", map(record, range(30)))
    write_records("mine.jsonl", map(record, range(20, 35)))
    assert [len(side) for side in sides(prepared("--eval-data mine.jsonl"))] == [20, 15]


@pytest.mark.parametrize("words", ["bytes", "bpe:270"])
@pytest.mark.parametrize(
    "record",
    [
        lambda n: {"source": "Count" if n else "Hi", "target": str(n)},
        lambda n: chat("Hi" if n else "Hey", "Hello.", f"{n} + 1?", str(n + 1)),
    ],
)
def test_one_opening_for_nearly_all_does_not_decide_the_share(record, words):
    write_records("data.jsonl", map(record, range(100)))
    assert 3 <= len(sides(prepared(f"--tokenizer {words}"))[1]) <= 6


@pytest.mark.parametrize("words", ["bytes", "bpe:300"])
@pytest.mark.parametrize(("books", "copies"), [(1, 1), (1, 2), (3, 1), (3, 2)])
def test_a_few_long_documents_give_up_an_end_that_is_trained_on_nowhere(books, copies, words):
    write("data.jsonl", prose(books, (200, 200)) * copies)
    text = prepared(f"--tokenizer {words}")
    assert 0.02 < len(text.held_out) / len(text.train) < 0.07
    decode = text.tokenizer.backend.decode
    trained, apart = (decode(c.read(0, len(c))[0].tolist()) for c in (text.train, text.held_out))
    assert apart[-100:] not in trained


@pytest.mark.parametrize("repeats", [2, 30])
def test_documents_in_token_files_are_known_too(repeats):
    tokenizer.save_tokenizer(BYTES, Path("words"))
    ids = [[BYTES.bos, *BYTES.backend.encode(text).ids, BYTES.eos] for text in notes(range(60))]
    np.concatenate(ids * repeats).astype("<u2").tofile("a.bin")
    trained, apart = sides(prepared("--data a.bin --tokenizer words"))
    assert len(apart) < 0.1 * len(trained)
    write("mine.jsonl", notes(range(50, 70)))
    trained, _ = sides(prepared("--data a.bin --tokenizer words --eval-data mine.jsonl"))
    assert trained == notes(range(50)) * repeats


@pytest.mark.parametrize("words", ["bytes", "bpe:270"])
def test_a_clips_two_records_stay_together(words):
    clips = np.random.default_rng(0).integers(0, 30, (100, 1, 4))
    Path("data.jsonl").write_text("".join(codebook.records(clip, "a cat") for clip in clips))
    flags = "--preset lwm_tiny --model.vision-codes 30 --model.frame-codes 4 --eval-fraction 0.1"
    text = prepared(f"{flags} --tokenizer {words}")
    trained, apart = (
        set(map(tuple, tokens[marks & 4 > 0].reshape(-1, 5)))
        for tokens, marks in (part.read(0, len(part)) for part in (text.train, text.held_out))
    )
    assert 7 <= len(apart) <= 10 and not trained & apart


def test_a_picture_is_known_by_what_it_shows():
    for folder, numbers, level in ("a", range(8), 1), ("b", range(6, 10), 9):
        Path(folder).mkdir()
        for n in numbers:
            Image.new("RGB", (9, 9), (n, 0, 0)).save(f"{folder}/{n}.png", compress_level=level)
            Path(f"{folder}/{n}.txt").write_text(f"{folder} {n}")
    text = prepare(parse_args(["--preset", "florence_tiny", "--data", "a", "--eval-data", "b"]))
    assert [path.stem for path in text.train.pictures] == list("012345")


@pytest.mark.parametrize("kind", ["text", "lone", "pairs", "chats", "given"])
def test_a_bpe_learns_nothing_that_is_held_out(kind, monkeypatch):
    texts, learned, train_bpe = notes([*range(100), *range(50)]), [], bpe.train_bpe
    record = {"pairs": lambda t: {"source": t, "target": "Yes"}, "chats": lambda t: chat(t, "Yes")}
    write_records("data.jsonl", map(record.get(kind, lambda t: {"text": t}), texts))
    if kind == "lone":
        write("data.jsonl", [" ".join(texts[:100])])
    write("mine.jsonl", texts[::9])

    def watched(texts, size, **named):
        learned.extend(texts)
        return train_bpe(learned, size, **named)

    monkeypatch.setattr(bpe, "train_bpe", watched)
    text = prepared("--tokenizer bpe:300" + " --eval-data mine.jsonl" * (kind == "given"))
    apart = {note for note in texts if note in str(contents(text.held_out, text.tokenizer))}
    unlearned = {note for note in texts if note not in " ".join(learned)}
    assert len(apart) > 2 and apart <= unlearned and len(unlearned) < 25


@pytest.mark.slow
def test_a_branch_holds_out_nothing_that_its_ancestors_trained_on():
    write("data.jsonl", notes(range(100)))
    run_gpt("--steps", 1, "--out", "first")
    trained, apart = sides(opened("--out first"))
    write("data.jsonl", notes(range(160))[::-1])  # The parent's file is no more.
    flags = "--branch first --steps 2 --out second"
    second, own = sides(opened(flags))
    assert set(apart) < set(own) and not set(own) & set(trained)

    train.main(flags.split())
    shutil.rmtree("first")
    assert sides(opened("--out second")) == (second, own)
    write("third.jsonl", notes(range(0, 200, 2)))
    _, third = sides(opened("--branch second --steps 3 --data third.jsonl --eval-fraction 0.4"))
    assert not set(third) & {*trained, *second}
    write("mine.jsonl", trained[:5])
    with pytest.raises(UserError, match="the run of --branch has trained on it"):
        opened("--branch second --steps 3 --eval-data mine.jsonl")


@pytest.mark.slow
def test_a_run_from_anothers_model_holds_out_what_that_has_not_seen():
    write("data.jsonl", notes(range(100)))
    run_gpt("--tokenizer", "bpe:300", "--steps", 1, "--out", "first")
    _, apart = sides(opened("--out first"))
    for name in "first", "first/model":
        assert sides(opened(f"--preset gpt_tiny --data data.jsonl --init {name}"))[1] == apart


def test_a_run_never_goes_on_without_its_split(corpus_file):
    run_gpt("--tokenizer", "bpe:300", "--steps", 1, "--out", "run")
    before = sides(opened("--out run"))
    shutil.rmtree("cache")
    assert sides(opened("--out run")) == before
    path = Path("run/split.json")
    path.write_text(path.read_text().replace('"without": [', '"without": [1', 1))
    for harm in str, path.unlink:
        harm()
        with pytest.raises(UserError, match=r"split\.json says what the run holds out"):
            opened("--out run")


@pytest.mark.slow
def test_memory_grows_with_what_is_held_out_and_not_with_the_corpus():
    def peak(count):
        np.random.default_rng(0).integers(2**63, size=count).tofile(f"{count}.keys")
        np.arange(1000, 1000 * count + 1, 1000).tofile(f"{count}.ends")
        keys, ends = (
            token_store.Joined([token_store.Flat(Path(f"{count}.{name}"), "<i8", count)], dtype)
            for name, dtype in (("keys", np.uint64), ("ends", np.int64))
        )
        whole = held_out.Part(held_out.Pool(range(1000 * count), keys, ends))
        tracemalloc.start()
        split = held_out.drawn(held_out.Split([whole], [whole], [True]), 0.02, [held_out.Past()])
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(split.held_out[0].chosen) == 1000
        return most

    assert peak(12_000_000) < 1.1 * peak(6_000_000) < 2**25
