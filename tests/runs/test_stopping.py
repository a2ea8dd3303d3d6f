"""The best checkpoint, early stopping, and the predictions that a run shows."""

import json
import shutil
from pathlib import Path

import jax
import pytest

import convert
import generate
from helpers import BYTES, assert_trees_close, metrics_of, run_gpt, run_small, snapshot
from plaintrain.runs import progress

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("corpus_file")]
EVERY_STEP = ("--eval-every", 1, "--save-every", 0, "--optim.schedule", "constant")


@pytest.fixture
def planted(monkeypatch):
    """The held-out loss after each step is the one listed here."""
    losses = [0.5, 3.0, 1.0, 2.0, 1.0, 1.5, 0.9, 2.0, 2.0, 2.0, 2.0, 2.0]
    real = progress.checked

    def checked(run, step, *others, is_validation=False):
        metrics = real(run, step, *others, is_validation=is_validation)
        return metrics | {"loss": losses[step]} if is_validation else metrics

    monkeypatch.setattr(progress, "checked", checked)


def exported(out):
    folder = Path(out, "model")
    return convert.load_params(folder, convert.load_config(folder))


def saved(out):
    return sorted(int(path.name) for path in Path(out, "checkpoints").iterdir())


def test_patience_and_the_best_survive_resumes_and_the_best_is_exported(planted, capsys):
    at_two = run_gpt(*EVERY_STEP, "--steps", 2, "--mesh.fsdp", 2, "--out", "two").params
    flags = (*EVERY_STEP, "--patience", 3, "--mesh.fsdp", 2, "--out", "run")
    for steps in (3, 3, 4, 11, 11):  # To evaluate a finished run again uses up no patience.
        state = run_gpt(*flags, "--steps", steps)
        assert state.step == min(steps, 5)
        assert_trees_close(exported("run"), at_two, 0)
    assert saved("run") == [2, 4, 5]
    assert [row["step"] for row in metrics_of("run", "eval_loss")] == [0, 1, 2, 3, 4, 5]
    said = capsys.readouterr().out
    assert "Stopped early at step 5" in said and "(step 2, validation loss" in said
    assert "is worse than the starting weights" in said.splitlines()[-1]
    result = json.loads(Path("run/run.json").read_text())["result"]
    assert (result["step"], result["eval_loss"], result["worse_than_start"]) == (2, 1.0, True)

    assert run_gpt(*flags, "--steps", 11, "--patience", 4).step == 10
    assert saved("run") == [6, 10]


def test_the_last_weights_are_exported_on_request_or_when_the_best_are_gone(planted, capsys):
    flags = (*EVERY_STEP, "--steps", 4, "--out", "run")
    last = run_gpt(*flags).params
    run_gpt(*flags, "--no-keep-best")
    assert_trees_close(exported("run"), last, 0)
    shutil.rmtree("run/checkpoints/2")
    run_gpt(*flags)
    assert_trees_close(exported("run"), last, 0)
    assert "of step 2, is gone" in capsys.readouterr().out


@pytest.mark.parametrize("steps", [0, 4])
def test_an_export_outlives_its_checkpoint(planted, steps, capsys):
    last, best = run_gpt(*EVERY_STEP, "--steps", 4, "--out", "run").params, snapshot("run/model")
    shutil.rmtree("run/checkpoints/2")
    run_gpt(*EVERY_STEP, "--steps", steps, "--out", "run")
    assert snapshot("run/model") == best
    assert ("stays as it is" in capsys.readouterr().out) == (steps > 0)
    shutil.rmtree("run/model")
    run_gpt(*EVERY_STEP, "--steps", 4, "--out", "run")
    assert_trees_close(exported("run"), last, 0)


def test_evaluating_writes_no_weights_and_a_shorter_run_keeps_a_better_export(planted, capsys):
    run_gpt(*EVERY_STEP, "--save-every", 1, "--steps", 2, "--out", "run")
    best = snapshot("run/model")
    shutil.rmtree("run/checkpoints/2")
    run_gpt(*EVERY_STEP, "--steps", 1, "--out", "run")
    assert snapshot("run/model") == best and "Step 2 had a lower" in capsys.readouterr().out
    shutil.rmtree("run/model")
    run_gpt(*EVERY_STEP, "--steps", 0, "--out", "run")
    assert not Path("run/model").exists()


def test_a_run_may_evaluate_and_save_after_each_epoch():
    run_gpt("--epochs", 3, "--eval-every", "epoch", "--save-every", "epoch", "--out", "run")
    ends = [row["step"] for row in metrics_of("run", "epoch")]
    assert [row["step"] for row in metrics_of("run", "eval_loss")] == [0, *ends] and len(ends) == 3
    assert saved("run") == ends[1:]


@pytest.mark.parametrize("run", [run_small, run_gpt], ids=["denoised", "continued"])
def test_predictions_are_shown_and_filed_once_for_each_step(run, capsys, monkeypatch):
    real, calls = generate.generate_ids, []

    def spy(params, *others, **options):
        calls.append((jax.device_get(params), real(params, *others, **options)))
        return calls[-1][1]

    monkeypatch.setattr(generate, "generate_ids", spy)
    flags = "--predictions", 2, "--eval-every", 2, "--mesh.fsdp", 2, "--no-keep-best"
    flags += "--out", "run"
    run(*flags, "--steps", 4, "--save-every", 2)
    shutil.rmtree("run/checkpoints/4")
    run(*flags, "--steps", 4), run(*flags, "--steps", 4)
    lines = Path("run/predictions.jsonl").read_text("utf-8").split("\n")[:-1]
    records = list(map(json.loads, lines))
    assert [record["step"] for record in records] == [2, 2, 4, 4]

    first, corpus = records[-2], Path("data.jsonl").read_text()
    assert f"  truth      {first['truth']!r}" in capsys.readouterr().out
    if run is run_gpt:
        assert first["input"] + first["truth"] in corpus
    else:
        assert first["truth"] in corpus and "<mask>" in first["input"] + records[-1]["input"]
    weights, outputs = calls[-1]
    assert_trees_close(weights, exported("run"), 0)
    assert first["prediction"] == BYTES.backend.decode(outputs[0]) != first["truth"]
    assert len(first["prediction"]) > 5
