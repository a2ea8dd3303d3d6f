"""generate.py --prompts: which fields it reads, and what it writes."""

import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import convert
import generate
from helpers import (
    BYTES,
    FAMILIES,
    prose,
    random_params,
)
from plaintrain.inputs import prompt_files, templates
from plaintrain.system import console


@pytest.mark.slow
@pytest.mark.parametrize(("family", "flags"), [("llama", "--temperature 1"), ("bart", "--beams 2")])
def test_each_answer_in_a_file_is_that_of_its_prompt_alone(family, flags, monkeypatch, capsys):
    convert.export(Path("model"), random_params(net := FAMILIES[family]), net, BYTES)
    texts = [text[: 1 + n] for n, text in enumerate(prose(40, (3, 4)))]
    records = [
        {"id": n, "Source": text, "target": "é"}
        for n, text in enumerate([*texts, texts[3], "a" * 99])
    ]
    Path("a.jsonl").write_text("\n\n".join(map(json.dumps, records)))
    shapes, loop, flags = set(), generate._loop, ["model", "--max-new-tokens", "5", *flags.split()]
    monkeypatch.setattr(
        generate, "_loop", lambda *a: shapes.add(str(jax.tree.map(np.shape, a[3:5]))) or loop(*a)
    )
    generate.main([*flags, "--prompts", "a.jsonl", "--out", "b.jsonl"])
    answers = list(map(json.loads, Path("b.jsonl").read_bytes().splitlines()))
    assert len(shapes) <= 2 and "1 prompt had to be cut" in capsys.readouterr().err
    assert [
        record | {"completion": a["completion"]} for record, a in zip(records, answers, strict=True)
    ] == answers
    for number in 3, 9, 40:
        generate.main([*flags, "--prompt", records[number]["Source"]])
        assert capsys.readouterr().out == console.printable(answers[number]["completion"]) + "\n"


def test_conversations_lines_and_faults_in_a_file_of_prompts(monkeypatch):
    words = templates.with_template(replace(BYTES, for_decoder=True))
    convert.export(Path("model"), random_params(net := FAMILIES["llama"]), net, words)
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    Path("a.jsonl").write_text(json.dumps({"messages": turns, "completion": "old"}))
    Path("a.txt").write_text("Hi\n\n")
    for name in "jsonl", "txt":
        generate.main(
            f"model --chat --max-new-tokens 5 --prompts a.{name} --out {name}.jsonl".split()
        )
    chat, line = (json.loads(Path(f"{name}.jsonl").read_bytes()) for name in ("jsonl", "txt"))
    assert chat == {"messages": turns, "given_completion": "old", "completion": line["completion"]}
    Path("a.jsonl").write_text('{"prompt": "a"}\n{"body": "b"}')
    with pytest.raises(SystemExit, match="line 2: a record needs a 'prompt'"):
        generate.main(["model", "--prompts", "a.jsonl", "--out", "a.jsonl"])


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize(
    ("record", "flags", "expected"),
    [
        ({"text": "a", "source": "news"}, {}, "a"),
        ({"source": "a", "target": "b"}, {}, "a"),
        ({"article": "a", "text": "b"}, {"source_field": "article"}, "a"),
        ({"instruction": "a", "input": "b", "source": "alpaca"}, {}, [user("a\n\nb")]),
        ({"instruction": "a", "input": "b"}, {"source_field": "instruction"}, "a\n\nb"),
        ({"system": "s", "prompt": "a"}, {}, [{"role": "system", "content": "s"}, user("a")]),
        ({"text": "b", "messages": [user("a")]}, {"text_field": "messages"}, [user("a")]),
        ({"source": "a", "text": "b"}, {"source_field": "source"}, "a"),
        ({"system": "s", "prompt": "a"}, {"source_field": "prompt"}, "a"),
        ({"image": "a.png", "text": "a cat"}, {}, "<CAPTION>"),
    ],
)
def test_a_prompt_is_in_the_field_that_training_reads(record, flags, expected):
    Path("a.jsonl").write_text(json.dumps(record))
    (found,) = prompt_files.read("a.jsonl", as_chat=False, **flags)
    assert getattr(found.prompt, "messages", found.prompt) == expected


def test_an_answer_that_the_positions_cut_is_reported_and_a_huge_prompt_is_refused(capsys):
    convert.export(Path("model"), random_params(net := FAMILIES["llama"]), net, BYTES)
    Path("a.txt").write_text(f"{'a' * 60}\nb")
    flags = "model --prompts a.txt --out b.jsonl --min-new-tokens 9 --max-new-tokens 9"
    generate.main(flags.split())
    assert "64 positions cut 1 answer short" in capsys.readouterr().err
    Path("a.txt").write_text("a" * (10**7 + 1))
    with pytest.raises(SystemExit, match="line 1: the record is past the limit"):
        generate.main(flags.split())


def test_a_spreadsheets_empty_rows_are_no_prompts():
    Path("a.csv").write_text("My prompts\nSource;Target\na;b\n;\nc;\n;\n")
    assert [each.prompt for each in prompt_files.read("a.csv", as_chat=False)] == ["a", "c"]
