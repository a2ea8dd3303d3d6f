"""--show-batch traces each document of a batch to its file and line."""

import json
import re
from pathlib import Path

import pytest

import train
from helpers import (
    SMALL,
    SMALL_GPT,
    metrics_of,
    run_gpt,
    snapshot,
    write_jsonl,
)


def shown(capsys, step, *flags):
    """Each document's origin and its last line."""
    capsys.readouterr()
    train.main(list(map(str, [*flags, "--show-batch", step])))
    return re.findall(r"document \d+: (.*)\n(?:  source .*\n)?  \w+ +(.*)", capsys.readouterr().out)


@pytest.mark.slow
def test_a_spike_between_logged_steps_is_seen_and_traced_to_its_line(capsys):
    texts = [f"{'river stone ' * 3}{n % 7}" for n in range(400)]
    texts[250] = "Qzx#Wk=Jy_Vf+Hq~Zb%Lp&Cg?Dm!Xu^"
    write_jsonl(Path("data.jsonl"), texts)
    write_jsonl(Path("valid.jsonl"), ["stone"])
    flags = "--optim.lr 0.03 --optim.warmup-steps 3 --eval-data valid.jsonl"
    flags += " --model.dropout 0 --log-every 62"
    run_gpt(*flags.split(), "--steps", 124, "--out", "run")
    row, said = metrics_of("run", "loss")[-1], capsys.readouterr().out
    assert row["max_loss"] > 1.5 * row["loss"] and "; see --show-batch" in said
    before = snapshot("run")
    found = shown(capsys, row["max_loss_step"], "--out", "run")
    assert {origin for origin, text in found if re.search("[A-Z]", text)} == {
        "data.jsonl, line 251"
    }
    assert snapshot("run") == before
    with pytest.raises(SystemExit, match="1 to 124"):
        shown(capsys, 125, "--out", "run")


def line_of(kind, n):
    turns = [{"role": "user", "content": f"{n}:"}, {"role": "assistant", "content": "ok" * (n % 5)}]
    return {
        "text": json.dumps({"text": f"{n}: " * 3 * (n % 5)}),
        "pairs": json.dumps({"source": f"{n}:", "target": "ok" * (n % 5)}),
        "chats": json.dumps({"messages": turns}),
        "lines": f"{n}: " * 3 * (n % 5),
    }[kind]


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("text", SMALL),
        ("text", [*SMALL, "--pack"]),
        ("lines", [*SMALL_GPT, "--txt-document", "line"]),
        ("pairs", [*SMALL, "--pack"]),
        ("chats", [*SMALL_GPT, "--data", "a", "a/1.jsonl", "--data-weights", 1, 1]),
    ],
)
def test_each_shown_document_names_its_file_and_line(kind, flags, capsys):
    Path("a").mkdir()
    for file in 1, 2:
        name = f"a/{file}.{'txt' if kind == 'lines' else 'jsonl'}"
        Path(name).write_text("".join(line_of(kind, 100 * file + n) + "\n" for n in range(1, 40)))
    capsys.readouterr()
    train.main(list(map(str, [*flags, *["--data", "a"] * (kind != "chats"), "--show-batch", 2])))
    documents = re.findall(
        r"document \d+: a/(\d)\.\w+, line (\d+)\n((?:  .*\n)+)", capsys.readouterr().out
    )
    named = [
        (100 * int(file) + int(line), re.findall(r"\d{3}", text)) for file, line, text in documents
    ]
    assert sum(bool(numbers) for _, numbers in named) >= 8 and not Path("runs").exists()
    assert all(int(number) == expected for expected, numbers in named for number in numbers)
    assert kind != "chats" or all(
        re.search(r"Assistant:\\n«(ok)+</s>»\\n$", text) for *_, text in documents
    )
