"""Checkpoints as models, a look inside a run, sweeps, and files of prompts."""

import inspect
import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import peft
import pytest

import checkpoint
import config
import convert
import generate
import model
import train
import utils
from config import PRESETS, UserError, parse_args
from helpers import (
    BYTES,
    FAMILIES,
    ROOT,
    SMALL,
    SMALL_GPT,
    assert_trees_close,
    metrics_of,
    prose,
    random_params,
    run_gpt,
    snapshot,
    uneven_batch,
    write_jsonl,
)
from plaintrain.inputs import prompt_files, templates
from plaintrain.runs import identity
from plaintrain.system import console

# --- Checkpoints are models ---


@pytest.mark.slow
def test_kept_checkpoints_are_models_and_can_be_averaged(corpus_file, capsys):
    second = run_gpt("--steps", 2, "--keep-every", 2, "--out", "run")
    last = run_gpt(
        "--steps", 7, "--keep-every", 4, "--save-every", 1, "--no-keep-best", "--out", "run"
    )
    assert checkpoint.saved_steps(Path("run/checkpoints")) == [2, 4, 6, 7]
    assert (last.outcome.out, last.outcome.cfg.model.vocab_size) == (
        Path("run"),
        last.outcome.tokenizer.vocab_size,
    )
    assert last.outcome.metrics["eval_loss"] == metrics_of("run", "eval_loss")[-1]["eval_loss"]

    (recipe,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL)
    exec(recipe.replace("runs/a", "run").replace("8000, 9000, 10000", "2, 7"), dict(globals()))
    mean = jax.tree.map(lambda a, b: (a + b) / 2, second.params, last.params)
    assert_trees_close(generate.weights("averaged")[0], mean, 1e-7)

    child = run_gpt("--init", "run@2", "--steps", 0, "--mesh.fsdp", 2, "--out", "child")
    assert_trees_close(child.params, second.params, 0)
    shutil.rmtree("run/model")
    generate.main(["run", "--max-new-tokens", "2"])
    assert "this is its step 7" in capsys.readouterr().err
    with pytest.raises(UserError, match="only those of the steps 2, 4, 6, 7"):
        generate.load("run@3")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--lora.rank", 2)], ids=["whole", "lora"])
def test_a_run_from_an_unfinished_one_outlives_its_checkpoint(flags, corpus_file):
    run_gpt("--steps", 1, "--out", "run")
    shutil.rmtree("run/model")
    flags = "--init", "run", "--optim.lr", 0.03, "--no-keep-best", *flags, "--out", "child"
    run_gpt("--steps", 1, *flags)
    run_gpt("--steps", 4, "--save-every", 1, "--out", "run")
    assert not Path("run/checkpoints/1").exists() and run_gpt("--steps", 2, *flags).step == 2
    assert_trees_close(generate.weights("child@2")[0], generate.weights("child")[0], 1e-6)
    if "--lora.rank" in flags:
        assert peft.AutoPeftModelForCausalLM.from_pretrained("child/adapter").active_adapters
        train.main(["--branch", "child", "--steps", "3", "--out", "branch"])
        shutil.rmtree("child")
        assert_trees_close(generate.weights("branch@3")[0], generate.weights("branch")[0], 1e-6)


# --- A look inside ---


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


# --- Sweeps ---


@pytest.mark.slow
def test_another_rate_seed_or_length_compiles_nothing_again(corpus_file, monkeypatch):
    compiled, compile_once = [], jax._src.compiler.backend_compile_and_load
    for name in "init_state", "make_train_step", "make_eval_step":  # without conftest.py's sharing
        monkeypatch.setattr(train, name, inspect.unwrap(getattr(train, name)))
    run_gpt("--steps", 2)
    monkeypatch.setattr(
        jax._src.compiler,
        "backend_compile_and_load",
        lambda *a, **k: compiled.append(1) or compile_once(*a, **k),
    )
    other = run_gpt("--steps", 3, "--seed", 5, "--optim.lr", 0.01, "--optim.warmup-steps", 1)
    assert not compiled and metrics_of(other.outcome.out, "loss")[0][
        "learning_rate"
    ] == pytest.approx(0.01)
    run_gpt("--steps", 1, "--optim.beta1", 0.123)
    assert compiled


def test_a_file_of_settings_is_overruled_by_the_command_line():
    Path("a.toml").write_bytes(
        b'\xef\xbb\xbfpreset = "gpt_tiny"\r\n'
        b'data = ["a b", "c"]\nsteps = 1e3\n'
        b"keep_best = false\n"
        b"pack = true\n[optim]\nwarmup-steps = 5\nlr = 0.5\n"
        b"[model]\nbiases = false\n[lora]\nrank = 2\n"
    )
    flags = "--preset gpt_tiny --no-keep-best --pack --optim.warmup-steps 5"
    flags += " --model.no-biases --lora.rank 2"
    same = [*flags.split(), "--data", "a b", "c"]
    assert parse_args(["--config", "a.toml"]) == parse_args(
        [*same, "--steps", "1000", "--optim.lr", "0.5"]
    )
    more = ["--epochs", "2e0", "--optim.lr", "1", "--no-pack", "--model.biases"]
    assert parse_args([*more, "--config=a.toml"]) == parse_args([*same, *more])
    for content, message in (
        ("[optim]\nwarmup = 1", "see --optim.warmup-steps"),
        ("a b", "not TOML"),
    ):
        Path("a.toml").write_text(content)
        with pytest.raises(UserError, match=message):
            parse_args(["--config", "a.toml"])


def moved(width, mup):
    """How far three updates move the stream before the last norm, and the logits."""
    net = replace(FAMILIES["gpt"], width=width, mlp_width=4 * width, mup_width=mup)
    optim = config.OptimConfig(lr=0.003, warmup_steps=0, schedule="constant", weight_decay=0)
    cfg, mesh, batch = (
        config.Config(model=net, optim=optim),
        utils.make_mesh(jax.devices()[:1]),
        uneven_batch(net),
    )

    @jax.jit
    def coordinates(params):
        layer = jax.tree.map(lambda x: x[0], params["decoder"]["layers"])
        x = model.embed(params, net, batch, None, model.Compute())
        return model.block(layer, net, x, batch, None, None, model.Compute())[0], model.logits(
            params, net, batch
        )

    state, step = train.init_state(cfg, mesh), train.make_train_step(cfg, mesh, 3)
    before = coordinates(state.params)
    for _ in range(3):
        state, _ = step(state, batch)
    return np.array([np.std(a - b) for a, b in zip(coordinates(state.params), before, strict=True)])


@pytest.mark.slow
def test_under_mup_activations_move_as_far_at_any_width():
    with_it, without = (moved(256, mup) / moved(64, mup) for mup in (64, 0))
    assert (np.maximum(with_it, 1 / with_it) < 1.5).all() and (without > 2).all()


# --- Files in and out ---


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


# --- The first five minutes ---


def test_the_help_is_one_screen_of_flags_that_exist(capsys):
    with pytest.raises(SystemExit, match="0"):
        parse_args(["--preset", "gpt_tiny", "-h"])
    text, known = (
        capsys.readouterr().out,
        map(identity.flag, identity.settings(config.Config(), set())),
    )
    assert len(text.splitlines()) < 36 and max(map(len, text.splitlines())) <= 80
    assert set(re.findall(r"--[\w.-]*\w", text)) - set(known) == {"--config", "--help-all"}
    assert all(name in text for name in PRESETS)


@pytest.mark.slow
def test_the_summary_has_heads_and_singulars_and_no_idle_note(capsys):
    Path("data.jsonl").write_text('{"instruction": "a", "output": "b"}')
    flags = "--preset gpt_tiny --tokenizer bytes --data data.jsonl"
    flags += " --eval-data data.jsonl --steps 0 --no-jax-smi"
    train.main(flags.split())
    said = capsys.readouterr().out
    assert (
        "4 heads of 16, MLP width 256" in said
        and "1 conversation," in said
        and "On a CPU" not in said
    )


def test_the_bar_is_wide_in_80_columns(monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    bar = console.progress_bar(
        "training", 100_000, initial=50_000, postfix="loss 10.123, 1,000,000 tokens/s, MFU 45%"
    )
    line = bar.format_meter(**bar.format_dict | {"ncols": 80, "ascii": False})
    bar.close()
    assert len(line) <= 80 and line.count("█") >= 6 and line.endswith("45%")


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
        ({"image": "a.png", "text": "a cat"}, {}, "<CAPTION>"),
    ],
)
def test_a_prompt_is_in_the_field_that_training_reads(record, flags, expected):
    Path("a.jsonl").write_text(json.dumps(record))
    (found,) = prompt_files.read(config.Config(**flags), "a.jsonl", as_chat=False)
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
