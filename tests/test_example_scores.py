"""examples/harness.py against `lm_eval --model hf`, and examples/rouge.py."""

import json
from dataclasses import replace
from pathlib import Path

import jax
import pytest
from rouge_score.rouge_scorer import RougeScorer

import convert
from config import UserError
from examples import rouge
from helpers import FAMILIES, prose, random_params
from plaintrain.inputs.tokenizer import load_tokenizer

TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    },
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "free": {
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 6},
    },
}


def close_to(value):
    return pytest.approx(value, rel=1e-4) if isinstance(value, float) else value


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["gpt", "bart"])
def test_every_kind_of_task_has_the_answers_of_the_hf_model(family, monkeypatch):
    import datasets
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    from examples import harness

    net = replace(FAMILIES[family], decoder_layers=1)
    params = jax.tree.map(lambda weight: 2 * weight, random_params(net))
    convert.export(Path("model"), params, net, load_tokenizer("bytes", for_decoder=family == "gpt"))
    docs = [
        {"question": text[: 3 + n * (9 if family == "gpt" else 2)], "text": 3 * text}
        | {"choices": ["a", "the river"], "label": n % 2, "answer": "a"}
        for n, text in enumerate(prose(6, (2, 3)))
    ]
    splits = {
        "train": datasets.Dataset.from_list(docs),
        "test": datasets.Dataset.from_list(docs[::-1]),
    }
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.DatasetDict(splits))
    common = {"dataset_path": "made-up", "training_split": "train", "test_split": "test"}
    tasks = [
        common
        | {"task": name, "doc_to_text": "question", "num_fewshot": int(name != "rolling")}
        | task
        for name, task in TASKS.items()
    ]
    ours, theirs = (
        lm_eval.simple_evaluate(
            model, tasks=tasks, task_manager=TaskManager(include_defaults=False), bootstrap_iters=0
        )
        for model in (harness.Model("model"), HFLM("model", device="cpu"))
    )
    for name in TASKS:
        for metric, value in theirs["results"][name].items():
            assert ours["results"][name][metric] == close_to(value)
        found, expected = (
            jax.tree.leaves([sample["resps"] for sample in each["samples"][name]])
            for each in (ours, theirs)
        )
        assert found == list(map(close_to, expected)) and any(found)


def scores(capsys, *records, **options):
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    rouge.main(Path("a.jsonl"), **options)
    return [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()[:3]]


@pytest.mark.parametrize(
    ("target", "completion", "expected"),
    [
        ("Річка тече на південь.", "річка тече на південь", [100, 100, 100]),
        ("У 2020 році річка замерзла", "У 2020 місто зросло вдвічі", [40, 25, 40]),
        ("今天下雨", "今天下雪", [75, 66.7, 75]),
        ("नदी बहती है", "नदी रुकती है", [66.7, 0, 66.7]),
        ("Caf\u00e9 ouvert", "cafe\u0301 ferm\u00e9", [50, 0, 50]),
        ("the river", "the river річка тече", [66.7, 50, 66.7]),
    ],
)
def test_rouge_scores_every_script(target, completion, expected, capsys):
    assert scores(capsys, {"target": target, "completion": completion}) == expected


def test_rouge_has_the_standard_figures_for_english(capsys):
    target = f"{prose(1, (9, 9))[0]} The na\u00efve cats sat."
    completion = f"{prose(1, (3, 3), seed=1)[0]} A na\u00efve cat sits."
    theirs = RougeScorer(rouge.METRICS, use_stemmer=True).score(target, completion)
    expected = [round(100 * theirs[name].fmeasure, 1) for name in rouge.METRICS]
    assert scores(capsys, {"target": target, "completion": completion}) == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"target": "no", "references": ["no", "a river"]},
        {"Target": "a river"},
        {"instruction": "Name one.", "output": "a river"},
        {"given_completion": "a river"},
        {
            "messages": [
                {"role": "user", "content": "no"},
                {"role": "assistant", "content": "a river"},
            ]
        },
        {"image": "a.png", "text": "a river"},
    ],
)
def test_rouge_finds_the_reference_where_training_finds_the_target(fields, capsys):
    assert scores(capsys, fields | {"completion": "a river"}) == [100, 100, 100]


def test_rouge_without_a_reference_is_an_error(capsys):
    record = {"summary": "a river", "completion": "a river"}
    with pytest.raises(UserError, match="line 1: there is no reference"):
        scores(capsys, record)
    assert scores(capsys, record, target_field="summary") == [100, 100, 100]
