"""--benchmarks, and evaluating a model that is not trained, against transformers."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import convert
import train
import utils
from config import Config, UserError, parse_args
from helpers import BYTES, FAMILIES, metrics_of, prose, random_params, run_gpt, write_jsonl
from plaintrain.inputs import benchmarks
from plaintrain.inputs.files import File
from plaintrain.inputs.tokenizer import load_tokenizer
from plaintrain.runs import scores
from plaintrain.runs.setup import open_run

WORDS = " ".join(prose(20)).split()
ITEMS = [
    {
        "context": " ".join(WORDS[n : n + 1 + n % 12]),
        "choices": WORDS[n : n + 2 + n % 3],
        "answer": n % 2,
    }
    for n in range(20)
]


def write(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def exported(family):
    cfg, words = FAMILIES[family], load_tokenizer("bytes", for_decoder=family != "bart")
    convert.export(Path("in"), params := random_params(cfg), cfg, words)
    kind = AutoModelForSeq2SeqLM if cfg.encoder_layers else AutoModelForCausalLM
    return params, kind.from_pretrained("in"), AutoTokenizer.from_pretrained("in")


def their_scores(theirs, words, context, text):
    """The log-probability of `text`, and how many of its tokens are not the best guess."""
    ids = words(text, add_special_tokens=False).input_ids
    if theirs.config.is_encoder_decoder:
        source = words(context).input_ids
        inputs = (
            [source[:1] + source[1:][-63:]],
            [[words.eos_token_id, words.bos_token_id, *ids[:-1]]],
        )
        logits = theirs(torch.tensor(inputs[0]), decoder_input_ids=torch.tensor(inputs[1])).logits
    else:
        logits = theirs(torch.tensor([words(context + text).input_ids[-65:-1]])).logits
    odds = logits[0, -len(ids) :].log_softmax(-1)
    return odds[range(len(ids)), ids].sum().item(), (
        odds.argmax(-1) != torch.tensor(ids)
    ).sum().item()


@pytest.mark.slow
@pytest.mark.parametrize(("family", "mesh"), [("llama", "--mesh.seq 2"), ("bart", "--mesh.fsdp 2")])
def test_every_continuation_scores_as_in_transformers(family, mesh):
    _, theirs, words = exported(family)
    write("quiz.jsonl", ITEMS)
    flags = f"--preset gpt_tiny --init in --steps 0 --benchmarks quiz.jsonl {mesh} --out run"
    state = train.train(cfg := parse_args([*flags.split(), "--no-jax-smi"]))
    expected = [
        [their_scores(theirs, words, i["context"], f" {c}") for c in i["choices"]] for i in ITEMS
    ]
    sums = [np.array(each)[:, 0] for each in expected]
    by_length = [
        own / list(map(len, item["choices"])) for own, item in zip(sums, ITEMS, strict=True)
    ]
    right = [
        np.mean([own.argmax() == n % 2 for n, own in enumerate(each)]) for each in (sums, by_length)
    ]
    assert metrics_of("run") == [
        {"step": 0, "quiz_accuracy": right[0], "quiz_accuracy_norm": right[1]}
    ]
    assert not Path("run/model").exists() and not list(Path("cache").glob("tokens-*"))

    run = open_run(cfg, mesh := utils.make_mesh(fsdp=cfg.mesh.fsdp, seq=cfg.mesh.seq))
    requests = [pair for question in run.benchmarks["quiz"] for pair in question.continuations]
    actual = scores.Scorer(run.cfg, mesh, run.text.tokenizer, state.params).likelihoods(
        requests, lambda: False
    )
    np.testing.assert_allclose(actual, np.concatenate(expected), atol=1e-4)


def read(*records):
    write("a.jsonl", records)
    return benchmarks.read_questions(Config(model=FAMILIES["gpt"]), File(Path("a.jsonl")), BYTES)


def test_each_form_of_a_question_is_the_same_one():
    forms = [
        {"context": "Say", "choices": ["no", "yes"], "answer": answer}
        for answer in (1, "1", "b", "yes")
    ]
    forms.append({"query": "Say ", "endings": ["no", "yes"], "label": "1"})
    first, *others = read(*forms)
    assert others == [first] * 4 and (first.answer, first.characters) == (1, [2, 3])
    (target,) = read({"context": "Say", "target": " yes"})
    assert target.continuations == first.continuations[1:]
    marks = scores.grade([target, target], np.array([[-9, 0], [-1, 1]]))
    assert marks == [(True, None), (False, None)]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"context": "a", "choices": ["b", "c"], "answer": 2}, "names 0 of the 2 choices"),
        ({"context": "a", "choices": ["1", "0"], "answer": "0"}, "names 2 of the 2 choices"),
        ({"text": "a"}, "needs a 'context'"),
        ({"context": "a", "target": "b" * 70}, "no room"),
    ],
)
def test_a_bad_question_is_named_with_its_line(record, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 1: .*{message}"):
        read(record)


def test_a_run_is_scored_at_every_evaluation(corpus_file):
    write("last.jsonl", [{"context": "The", "target": "river"}])
    run_gpt("--steps", 2, "--benchmarks", "last.jsonl", "--out", "run")
    assert [row["last_accuracy"] for row in metrics_of("run", "eval_loss")] == [0, 0]


def test_evaluating_a_model_gives_perplexity_and_bits_per_byte_and_trains_on_nothing(capsys):
    exported("gpt")
    write_jsonl(Path("a.jsonl"), ["Früh.", "Late."])
    flags = "--preset gpt_tiny --init in --steps 0 --eval-data a.jsonl --out run --predictions 0"
    train.train(parse_args([*flags.split(), "--no-jax-smi"]))
    (row,), said = metrics_of("run"), capsys.readouterr().out
    assert row["eval_perplexity"] == pytest.approx(math.exp(row["eval_loss"]))
    assert row["eval_bits_per_byte"] == pytest.approx(row["eval_loss"] * 13 / 11 / math.log(2))
    assert "bits per byte" in said and "train" not in said and not Path("run/model").exists()


def test_a_corrected_file_replaces_its_score(corpus_file):
    scores = []
    for answer in 0, 1:
        question = {"context": "The", "choices": ["a", "b"], "answer": answer}
        Path("quiz.jsonl").write_text(json.dumps(question))
        run_gpt("--steps", 1, "--benchmarks", "quiz.jsonl", "--out", "run")
        (row,) = (row for row in metrics_of("run", "eval_loss") if row["step"] == 1)
        scores.append(row["quiz_accuracy"])
    assert sorted(scores) == [0, 1]


@pytest.mark.parametrize(
    "record",
    [
        {"question_stem": "Why?", "choices": {"text": ["a"], "label": ["A"]}, "answerKey": "A"},
        {"question": "Why?", "passage": "So.", "choices": ["a", "b"], "answer": 0},
        {"context": "So.", "question": "Why?", "choices": ["a", "b"], "answer": 0},
        {"context": "So.", "query": "Why?", "choices": ["a", "b"], "answer": 0},
        {"text": "A fine film", "label": 1},
    ],
)
def test_a_benchmark_in_another_form_is_an_error_that_names_the_harness(record):
    with pytest.raises(UserError, match=r"examples/harness\.py"):
        read(record)
