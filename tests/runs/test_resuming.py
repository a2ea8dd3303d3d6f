"""A run after its first start: resuming without flags, --init, branches, and comparing."""

import ast
import html
import json
import math
import re
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import markdown_it
import pytest
from PIL import Image

import convert
import data
import train
import utils
from config import UserError, parse_args
from helpers import (
    BYTES,
    FAMILIES,
    SMALL_GPT,
    SOURCES,
    assert_trees_close,
    metrics_of,
    prose,
    random_params,
    run_gpt,
    snapshot,
    untimed,
    write_jsonl,
)
from plaintrain.runs import compare
from plaintrain.runs.setup import open_run
from plaintrain.system import journal
from plaintrain.system.console import printable

pytestmark = pytest.mark.usefixtures("corpus_file")
GPT = replace(FAMILIES["gpt"], width=16, heads=2, mlp_width=32, decoder_layers=1)


def go(flags):
    return train.train(parse_args(flags.split()))


def weights(out):
    return Path(out, "model/model.safetensors").read_bytes()


# --- Resuming ---


@pytest.mark.slow
def test_the_folder_alone_resumes_with_the_latest_length_from_anywhere(monkeypatch):
    run_gpt("--steps", 2, "--out", "run")
    train.main(["--out", "run", "--steps", "6", "--save-every", "4"])
    straight, rows = weights("run"), untimed(metrics_of("run"))
    go("--out run --steps 0")
    shutil.rmtree("run/checkpoints/6")
    monkeypatch.chdir("cache")
    assert go("--out ../run").step == 6
    assert (weights("../run"), untimed(metrics_of("../run"))) == (straight, rows)
    with pytest.raises(UserError, match=r"--optim\.lr is 0.003 there"):
        go("--out ../run --optim.lr 1")
    with pytest.raises(UserError, match="--preset is missing, and typo holds no run"):
        go("--out typo")

    starts = list(map(json.loads, Path("../run/starts.jsonl").read_text().splitlines()))
    assert [(s["from_step"], s["steps"]) for s in starts] == [(0, 2), (2, 6), (6, 0), (4, 6)]
    assert starts[1]["command"].endswith(" --out run --steps 6 --save-every 4")
    assert starts[1]["versions"]["jax"] == jax.__version__
    if (SOURCES[0].parent / ".git").exists():
        assert re.fullmatch("[0-9a-f]{40}(-dirty)?", starts[1]["commit"])


@pytest.mark.parametrize(
    "harm",
    [
        lambda record: [],
        lambda record: record | {"config": None},
        lambda record: record | {"config": {}},
        lambda record: record | {"fingerprints": []},
        lambda record: record | {"id": 7},
        lambda record: record | {"config": record["config"] | {"model": 1}},
        lambda record: record | {"config": record["config"] | {"batch_size": "many"}},
        lambda record: record | {"config": record["config"] | {"data": [[]]}},
    ],
)
def test_a_damaged_record_gets_one_message(harm):
    open_run(parse_args([*SMALL_GPT, "--out", "run"]), utils.make_mesh())
    path = Path("run/run.json")
    path.write_text(json.dumps(harm(json.loads(path.read_text()))))
    for flags in [*SMALL_GPT, "--out", "run"], ["--out", "run"], ["--branch", "run"]:
        with pytest.raises(SystemExit, match=r"run\.json is damaged"):
            train.main(flags)


@pytest.mark.parametrize(
    ("steps", "kept"),
    [
        ([1, 2, 9, 4, 5, 6, 7], 5),
        ([1, 2, 3, 4, 5, 6, 7, 0], 5),
        ([1, 2, 3, 4, 9, 6], 4),
        ([91, 2, 3, 4, 5], 5),
    ],
)
def test_a_wrong_step_in_the_metrics_erases_no_other_row_and_is_not_silent(steps, kept, capsys):
    path, lines = Path("metrics.jsonl"), [f'{{"step": {step}}}\n' for step in steps]
    path.write_text("".join(lines))
    log = journal.Journal(path, path, 5)
    assert path.read_text() == "".join(lines[:kept])
    assert [row["step"] for row in log.earlier] == [step for step in steps[:kept] if step <= 5]
    assert "out of order" in capsys.readouterr().out
    assert [copy.read_text() for copy in Path("damaged").iterdir()] == ["".join(lines)]


# --- --init ---


@pytest.mark.slow
def test_init_is_known_by_its_content_and_is_not_needed_to_resume(capsys):
    params = random_params(GPT)
    convert.export(Path("first"), params, GPT, BYTES, {"num_beams": 3})
    straight = run_gpt("--init", "first", "--steps", 3, "--out", "straight")
    run_gpt("--init", "first", "--steps", 1, "--out", "run")
    Path("first").rename("moved")
    run_gpt("--init", "moved", "--steps", 2, "--out", "run")
    shutil.rmtree("run/model")
    assert_trees_close(run_gpt("--init", "first", "--steps", 3, "--out", "run"), straight, 0)
    assert "--init first is gone or changed, but the checkpoint" in capsys.readouterr().out
    exports = [
        {p.name: c for p, c in snapshot(f"{out}/model").items()} for out in ("run", "straight")
    ]
    assert exports[0].pop("tokenizer_config.json") and exports[1].pop("tokenizer_config.json")
    assert exports[0] == exports[1] and b"num_beams" in exports[0]["generation_config.json"]

    params["embed"][100, 3] += 1
    convert.export(Path("first"), params, GPT, BYTES)
    before = snapshot("run")
    for flags, message in (
        ("first", "does not have the weights that run began"),
        ("./typo", "not a folder"),
    ):
        with pytest.raises(UserError, match=message):
            run_gpt("--init", flags, "--steps", 4, "--out", "run")
    assert snapshot("run") == before


def test_pretrained_weights_never_get_a_fresh_bpe():
    convert.export(Path("first"), random_params(GPT), GPT, BYTES)
    Path("first/tokenizer.json").unlink()
    with pytest.raises(UserError, match=r"has no tokenizer\.json.*Name the --tokenizer"):
        run_gpt("--init", "first", "--tokenizer", "bpe:261")
    assert not Path("runs").exists()


# --- Branches ---


@pytest.mark.slow
def test_a_branch_with_nothing_changed_is_the_run_going_on_and_outlives_it():
    flags = "--steps 6 --save-every 4 --eval-every 2 --optim.lr 1 --optim.warmup-steps 0 --out run"
    straight = run_gpt(*flags.split())
    best = min(metrics_of("run", "eval_loss")[1:], key=lambda row: row["eval_loss"])["step"]
    before = snapshot("run")
    assert_trees_close(go("--branch run@4 --out branch"), straight, 0)
    assert untimed(metrics_of("branch")) == untimed(metrics_of("run"))
    assert weights("branch") == weights("run") and snapshot("run") == before
    assert Path(f"branch/checkpoints/{best}").exists()

    shutil.rmtree("run")
    shutil.rmtree("branch/checkpoints/6")
    assert_trees_close(go("--branch run@4 --out branch"), straight, 0)


@pytest.mark.slow
def test_a_branch_takes_another_rate_precision_and_data_and_runs_are_compared(capsys):
    first = run_gpt("--tokenizer", "bpe:300", "--precision", "fp16", "--steps", 2, "--out", "run")
    write_jsonl(Path("other.jsonl"), [text.upper() for text in prose(60, seed=1)])
    state = go("--branch run --data other.jsonl --optim.lr 0 --precision fp32 --steps 3")
    (branch,) = Path("runs").iterdir()
    assert_trees_close(state.params, first.params, 0)
    assert state.loss_scale is None and state.step == state.opt_state["rate"].count == 3
    assert state.opt_state["direction"].count == first.opt_state["direction"].count + 1
    assert [row["learning_rate"] > 0 for row in metrics_of(branch, "loss")] == [True, True, False]
    vocabularies = {Path(out, "model/tokenizer.json").read_text() for out in ("run", branch)}
    assert len(vocabularies) == 1 and not (branch / "checkpoints/1").exists()

    for flags, message in [
        ("run@1", "has only those of the steps 2"),
        ("run --optim.name lion", "--optim.name must stay adamw"),
        ("run --model.width 32", "--branch brings 16"),
        ("run --init run", "leave --init out"),
        ("run --out run", "--branch is None there"),
    ]:
        with pytest.raises(UserError, match=message):
            go(f"--branch {flags}")

    capsys.readouterr()
    Path("run").rename(odd := "_a|$\\b$\x1b[2J")
    compare.main([odd, str(branch), "--picture", "both.png"])
    table = capsys.readouterr().out
    loss = metrics_of(odd, "eval_loss")[-1]["eval_loss"]
    assert re.search(r"(?s)\| --optim.lr .*\| 0.003 .*\| 0.0 ", table) and "--seed" not in table
    assert f"| {loss:.4f}" in table and r"\_a\|\$\b\$\x1b\[2J" in table
    with Image.open("both.png") as picture:  # matplotlib's first two colours
        colours = {colour[:3] for _, colour in picture.getcolors(2**20)}
    assert {(31, 119, 180), (255, 127, 14)} <= colours


@pytest.mark.slow
def test_a_branch_needs_steps_and_counts_the_epochs_of_new_data_from_its_start(capsys):
    run_gpt("--steps", 3, "--optim.lr", 0.03, "--optim.warmup-steps", 0, "--out", "run")
    with pytest.raises(UserError, match="starts at step 3, and the run would end at 3"):
        go("--branch run --out idle")
    assert not Path("idle").exists()

    write_jsonl(Path("other.jsonl"), [text.upper() for text in prose(30, seed=1)])
    flags = "--branch run --data other.jsonl --epochs 1 --eval-every 2 --out branch"
    steps, run = int(go(flags).step), open_run(parse_args(flags.split()), utils.make_mesh())
    assert steps == 3 + math.ceil(run.train_rows.count / 8)
    assert [(row["step"], row["epoch"]) for row in metrics_of("branch", "epoch")] == [(steps, 1)]
    first = data.train_batch(run.train_rows, 8, 0, 0).weights.sum()
    tokens = {row["step"]: row["tokens"] for row in metrics_of("branch", "loss")}
    assert tokens[4] - tokens[3] == first

    capsys.readouterr()
    Path("branch/metrics.jsonl").write_text(
        '{"step": 0, "eval_loss": 0.5}\n' + Path("branch/metrics.jsonl").read_text()
    )
    compare.main(["branch"])
    best = min(row["eval_loss"] for row in metrics_of("branch", "eval_loss") if row["step"] > 3)
    names, _, cells = (line.split("|") for line in capsys.readouterr().out.splitlines())
    row = dict(zip(map(str.strip, names), map(str.strip, cells), strict=True))
    assert row["best eval_loss"] == f"{best:.4f}"


def test_a_name_stays_text_in_the_table():
    name = "<img src=x> *a* _b_ `c` [d](http://e) &lt; f_g \\*"
    page = markdown_it.MarkdownIt("gfm-like", {"linkify": False}).render(
        compare._markdown([{"run": name, "steps done": 1}])
    )
    assert f"<td>{html.escape(name)}</td>" in page


def test_wandb_gets_the_project_that_is_named(monkeypatch):
    import wandb

    monkeypatch.setattr(wandb, "init", lambda **options: pytest.fail(options["project"]))
    with pytest.raises(pytest.fail.Exception, match="mine"):
        run_gpt("--wandb", "offline", "--wandb-project", "mine", "--steps", 0)


# --- Output ---


def test_a_log_has_plain_lines_and_no_name_reaches_it_raw(capsys):
    name = "a\x1b]0;title\x07\x9b"
    train.main([*SMALL_GPT, "--steps", "2", "--out", name])
    with pytest.raises(SystemExit) as stop:
        train.main([*SMALL_GPT, "--data", f"{name}/nothing"])
    out, errors = capsys.readouterr()
    assert not re.search("[\0-\x09\x0b-\x1f\x7f-\x9f█|]", out + errors + str(stop.value))
    assert r"a\x1b]0;title\x07\x9b/model" in out and re.search("^training: .*2/2", errors, re.M)
    assert printable("a\tb\nc\r\x1b[0m\u202e川") == "a\tb\nc\\r\\x1b[0m\\u202e川"


def test_all_that_the_source_prints_goes_through_the_console():
    def prints(path):
        calls = (
            node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)
        )
        return any(ast.unparse(call.func) in ("print", "tqdm", "tqdm.write") for call in calls)

    assert {path.stem for path in SOURCES if prints(path)} == {"console"}
