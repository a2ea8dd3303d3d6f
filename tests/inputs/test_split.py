"""No validation record is trained on: by its run, by the run's BPE, or by any ancestor."""

import json
import re
import shutil
import tracemalloc
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import convert
import train
import utils
from config import UserError, parse_args
from examples import dpo, span_corruption
from helpers import (
    BYTES,
    SMALL,
    SMALL_GPT,
    prose,
    random_params,
    run_gpt,
    texts_of,
    with_weights,
    write_jsonl,
)
from plaintrain.inputs import bpe, clips, split, token_cache, tokenizer
from plaintrain.inputs.sources import Source
from plaintrain.nn.custom_loss import CustomLoss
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
        return [text for source in part for text in contents(source, words)]
    if isinstance(part, Sequence):
        return [words.backend.decode(record[0][0]) for record in part]
    if hasattr(part, "images"):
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
def test_a_record_is_on_the_same_side_in_every_file_and_under_every_tokenizer(words):
    write("all.txt.jsonl", notes(range(1000)))
    _, everything = sides(prepared("--data all.txt.jsonl --eval-fraction 0.1"))
    assert 70 < len(everything) < 130
    some = notes(np.random.default_rng(0).zipf(1.2, 300) % 500)
    write("d/a.jsonl", some)
    Path("d/a (1).txt").write_text("\n".join(some))
    trained, apart = sides(prepared(f"--data d --eval-fraction 0.1 --tokenizer {words} --seed 3"))
    assert sorted(trained + apart) == sorted(some * 2) and set(apart) == set(some) & set(everything)


def test_a_validation_set_has_a_record_at_least_and_a_limit(monkeypatch):
    write("data.jsonl", notes(range(300)))
    assert len(sides(prepared("--eval-fraction 0"))[1]) == 1
    monkeypatch.setattr(split, "MOST_TOKENS", 500)
    text = prepared("--eval-fraction 0.5")
    assert 450 < len(text.held_out) <= 500 and text.train.documents + text.held_out.documents == 300


@pytest.mark.parametrize("words", ["bytes", "bpe:300"])
def test_what_eval_data_has_is_not_trained_on_unless_it_is_the_very_same(words, capsys):
    write("data.jsonl", notes(range(50)))
    Path("mine.txt").write_text("\n".join(notes(range(40, 60))))
    text = prepared(f"--eval-data mine.txt --tokenizer {words}")
    assert sides(text) == (notes(range(40)), notes(range(40, 60)))
    assert "Not trained on: 10 records" in capsys.readouterr().out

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
    assert 1 <= len(sides(prepared(f"--tokenizer {words}"))[1]) <= 12


@pytest.mark.parametrize("words", ["bytes", "bpe:300"])
@pytest.mark.parametrize(("books", "copies"), [(1, 1), (1, 2), (3, 1), (3, 2)])
def test_a_few_long_documents_give_up_an_end_that_is_trained_on_nowhere(books, copies, words):
    write("data.jsonl", prose(books, (200, 200)) * copies)
    text = prepared(f"--tokenizer {words}")
    assert len(text.held_out) == int(0.05 * len(text.train.tokens))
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
    codes = np.random.default_rng(0).integers(0, 30, (100, 1, 4))
    Path("data.jsonl").write_text("".join(clips.to_lines(clip, "a cat") for clip in codes))
    flags = "--preset lwm_tiny --model.vision-codes 30 --model.frame-codes 4 --eval-fraction 0.1"
    text = prepared(f"{flags} --tokenizer {words}")
    trained, apart = (
        set(map(tuple, tokens[marks & 4 > 0].reshape(-1, 5)))
        for tokens, marks in (part.read(0, len(part)) for part in (text.train, text.held_out))
    )
    assert 4 <= len(apart) <= 18 and not trained & apart


def test_an_image_is_known_by_what_it_shows():
    for folder, numbers, level in ("a", range(8), 1), ("b", range(6, 10), 9):
        Path(folder).mkdir()
        for n in numbers:
            Image.new("RGB", (9, 9), (n, 0, 0)).save(f"{folder}/{n}.png", compress_level=level)
            Path(f"{folder}/{n}.txt").write_text(f"{folder} {n}")
    text = prepare(parse_args(["--preset", "florence_tiny", "--data", "a", "--eval-data", "b"]))
    assert [path.stem for path in text.train.images] == list("012345")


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


def test_a_benchmark_is_never_training_data_under_any_name(capsys):
    write("d/corpus.jsonl", notes(range(50)))
    shutil.copy(write("lambada.jsonl", notes(range(50, 70))), "d/copy.jsonl")
    command = " ".join([*SMALL_GPT, "--data", "d", "--out", "run"])
    first = with_weights(open_run(parse_args(f"{command} --benchmarks lambada.jsonl".split())))
    for text in first.text, opened(command):  # A resume may leave the flag out.
        assert sorted(chain(*sides(text))) == sorted(notes(range(50)))
    later = open_run(parse_args(f"{command} --benchmarks d/corpus.jsonl".split()))
    assert not later.benchmarks and "has trained on d/corpus.jsonl" in later.notes[-1]


# --- Ancestors. An opened run has written its split, so it needs no step to be a parent. ---

DPO = {"collator": train.Collator(dpo.rows_of, ["chosen", "rejected"])}
SPANS = {"collator": train.Collator(span_corruption.span_corruption, (), span_corruption.SENTINELS)}
RECORDS = {
    "text": lambda n: {"text": f"Q{n}: fine"},
    "pairs": lambda n: {"source": f"Q{n}:", "target": " yes"},
    "chats": lambda n: chat(f"Q{n}:", "Yes") | {"system": "Hm."},
    "preferences": lambda n: {"prompt": f"Q{n}: ", "chosen": "good", "rejected": "bad"},
    "chat preferences": lambda n: {
        "prompt": chat(f"Q{n}:")["messages"],
        "chosen": "a",
        "rejected": "b",
    },
    "hh": lambda n: {
        side: f"\n\nHuman: Q{n}:\n\nAssistant: {side}" for side in ("chosen", "rejected")
    },
}


def begun(out, kind, numbers, flags="", base=SMALL_GPT, **program):
    """Open a run, export random weights as its model, and return the numbers on its two sides."""
    write_records(f"{out}.jsonl", map(RECORDS[kind], numbers))
    if "chosen" in RECORDS[kind](0):
        program |= DPO
    flags = [
        *base,
        "--data",
        f"{out}.jsonl",
        "--out",
        out,
        "--eval-fraction",
        "0.1",
        *flags.split(),
    ]
    run = open_run(parse_args(flags), **program)
    convert.export(
        Path(out, "model"), random_params(run.cfg.model), run.cfg.model, run.text.tokenizer
    )
    parts = run.text.train, run.text.held_out
    return [
        set(map(int, re.findall(r"Q(\d+)", str(contents(part))))) if len(part) else set()
        for part in parts
    ]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("pairs", "preferences"),
        ("chats", "chat preferences"),
        ("hh", "chats"),
        ("preferences", "pairs"),
        ("text", "text"),
    ],
)
def test_a_child_validates_only_on_prompts_that_no_ancestor_trained_on(first, second):
    trained, apart = begun("a", first, range(200))
    assert begun("b", second, range(200), "--init a")[1] == apart and len(apart) > 10
    more_trained, more = begun("c", second, range(300), "--init b --eval-fraction 0.4")
    assert apart < more and not more & trained and len(more) > 30
    shutil.rmtree("a"), shutil.rmtree("b")
    assert not begun("d", first, range(400), "--init c --eval-fraction 0.5")[1] & (
        trained | more_trained
    )


@pytest.mark.parametrize(
    "name", ["a", "a/model/", "a/model/../model", "best", "links", "alias/model"]
)
def test_an_ancestor_is_found_however_its_path_is_spelled(name):
    trained, _ = begun("a", "text", range(100))
    Path("best").symlink_to("a/model"), Path("alias").symlink_to("a"), Path("links").mkdir()
    for file in Path("a/model").iterdir():
        Path("links", file.name).symlink_to(file.absolute())
    _, apart = begun("b", "text", range(200), f"--init {name} --eval-fraction 0.5")
    assert len(apart) > 30 and not apart & trained


def test_a_teacher_and_a_run_with_a_collator_are_ancestors_too():
    seen = [
        begun(out, "text", numbers)[0] for out, numbers in (("a", range(99)), ("t", range(99, 200)))
    ]
    loss = CustomLoss(lambda *_: {}, "t")
    _, apart = begun("b", "text", range(300), "--init a --eval-fraction 0.5", custom_loss=loss)
    assert len(apart) > 30 and not apart & (seen[0] | seen[1])

    trained, _ = begun("spans", "text", range(100), base=SMALL, **SPANS)
    _, apart = begun("c", "text", range(200), "--init spans --eval-fraction 0.5", SMALL, **SPANS)
    assert len(apart) > 30 and not apart & trained
    text = prepare(
        parse_args([*SMALL, "--data", "c.jsonl", "--init", "spans", "--eval-fraction", "0.5"])
    )
    assert set(texts_of(text.held_out)) == {f"Q{n}: fine" for n in apart}


def test_eval_data_keeps_what_an_ancestor_trained_on_and_a_validation_split_does_not(capsys):
    trained, _ = begun("a", "text", range(100))
    write_records("valid.jsonl", map(RECORDS["text"], range(70, 110)))
    assert begun("b", "text", range(200, 300), "--init a --eval-data valid.jsonl")[1] == set(
        range(70, 110)
    )
    assert f"in {len(trained & set(range(70, 110)))} records of 40" in capsys.readouterr().out
    _, apart = begun("c", "text", range(200, 300), "--init a --data c.jsonl valid.jsonl")
    assert apart == set(range(70, 110)) - trained


def test_a_child_has_no_validation_set_if_its_parent_trained_on_everything(capsys):
    write("other.jsonl", notes(range(5)))
    begun("a", "text", range(100), "--eval-data other.jsonl")
    assert begun("b", "text", range(100), "--init a") == [set(range(100)), set()]
    assert "has no validation set" in capsys.readouterr().out


@pytest.mark.parametrize("harm", [lambda keys: keys[:80], lambda keys: keys[::-1], None])
def test_a_damaged_list_of_trained_keys_is_an_error(harm):
    begun("a", "text", range(100))
    path = Path("a/trained.keys")
    path.write_bytes(harm(path.read_bytes())) if harm else path.unlink()
    with pytest.raises(UserError, match=r"a/trained\.keys .* is damaged"):
        begun("b", "text", range(200), "--init a")


@pytest.mark.slow
def test_a_branch_holds_out_nothing_that_its_ancestors_trained_on():
    write("data.jsonl", notes(range(100)))
    run_gpt("--steps", 1, "--out", "first")
    trained, apart = sides(opened("--out first"))
    write("data.jsonl", notes(range(260))[::-1])  # The parent's file is no more.
    flags = "--branch first --steps 2 --out second"
    second, own = sides(opened(flags))
    assert set(apart) < set(own) and not set(own) & set(trained)

    train.main(flags.split())
    shutil.rmtree("first")
    assert sides(opened("--out second")) == (second, own)
    write("third.jsonl", notes(range(0, 400, 2)))
    _, third = sides(opened("--branch second --steps 3 --data third.jsonl --eval-fraction 0.4"))
    assert not set(third) & {*trained, *second}


def test_a_run_whose_files_are_read_otherwise_by_a_later_release_still_does_not_leak(monkeypatch):
    write("data.jsonl", notes(range(200)))
    command = " ".join([*SMALL_GPT, "--out", "run"])
    first = with_weights(open_run(parse_args(command.split())))
    monkeypatch.setattr(split.Pool, "digest", "other")
    monkeypatch.setattr("plaintrain.inputs.split.MOST_TOKENS", 100)
    later = open_run(parse_args(command.split()))
    assert (
        set(sides(later.text)[1]) < set(sides(first.text)[1])
        and later.split.name != first.split.name
    )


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
        entries = np.zeros(count, token_cache.INDEX)
        keys = np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)
        entries["key"] = entries["group"] = entries["content"] = keys
        pool = split.Pool(Source("text", {}, [], ""), None, entries, 1000 * np.arange(1, count + 1))
        whole = [split.Subset(pool)]
        tracemalloc.start()
        (validation,) = split.drawn(split.Split(whole, whole), 0.02, keys[:0]).validation
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert validation.only == sorted(keys.argsort()[:1000])
        return most

    assert peak(4_000_000) < 1.1 * peak(2_000_000) < 2**25
