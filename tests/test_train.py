"""Whole runs: what they report, what they store and how they go on."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import convert
import data
import train
import utils
from config import PRESETS, UserError, parse_args
from helpers import (
    OPTIMISED,
    SMALL,
    assert_trees_close,
    loss_sums,
    metrics_of,
    prose,
    run_gpt,
    run_script,
    run_small,
    snapshot,
    untimed,
    with_weights,
    write_jsonl,
)
from plaintrain.runs.setup import open_run

pytestmark = pytest.mark.usefixtures("corpus_file")


def opened(*flags):
    return open_run(parse_args([*SMALL, *map(str, flags)]), utils.make_mesh())


# --- Resuming ---


def test_ten_steps_equal_five_a_resume_and_five_more():
    straight = run_small("--steps", 10, "--out", "straight")
    first = run_script(*SMALL, "--steps", 5, "--out", "resumed")
    assert first.returncode == 0, first.stderr
    resumed = run_small("--steps", 10, "--out", "resumed")

    assert json.loads(Path("resumed/run.json").read_text())["config"]["model"]["dropout"] == 0.1
    assert_trees_close(resumed, straight, 0)
    assert untimed(metrics_of("resumed", "loss")) == untimed(metrics_of("straight", "loss"))
    weights = (Path(out, "model/model.safetensors").read_bytes() for out in ("resumed", "straight"))
    assert len(set(weights)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "sgd_agc"])
def test_a_run_cut_off_between_checkpoints_ends_as_an_unbroken_one(optimizer):
    flags = ("--epochs", 2, "--save-every", 15, "--eval-every", 10, "--optim.warmup-steps", 3)
    flags += ("--optim.name", optimizer)
    straight = run_small(*flags, "--out", "straight")
    assert len(metrics_of("straight", "epoch_loss")) == 2

    shutil.copytree("straight", "cut")
    shutil.rmtree("cut/model")
    Path(f"cut/checkpoints/{straight.step}").rename(
        f"cut/checkpoints/{straight.step}.orbax-checkpoint-tmp"
    )
    Path("cut/metrics.jsonl").write_bytes(Path("straight/metrics.jsonl").read_bytes()[:-20])
    assert_trees_close(run_small(*flags, "--out", "cut"), straight, 0)
    assert untimed(metrics_of("cut")) == untimed(metrics_of("straight"))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["lion", "adafactor", "muon"])
def test_a_run_resumes_on_another_mesh_and_with_other_accumulation(optimizer):
    flags = ("--optim.name", optimizer, "--batch-size", 16, "--model.width", 128)
    straight = run_gpt(*flags, "--steps", 4, "--save-every", 2, "--mesh.fsdp", 4, "--out", "run")
    shutil.rmtree("run/checkpoints/4")
    resumed = run_gpt(*flags, "--steps", 4, "--mesh.fsdp", 2, "--accum", 2, "--out", "run")
    assert len(resumed.params["embed"].sharding.device_set) == 8
    assert resumed.params["embed"].addressable_shards[0].data.shape == (261, 64)
    # The true gradient of a key's bias is 0, so its update is rounding noise, scaled up.
    for state in (straight, resumed):
        del state.params["decoder"]["layers"]["self_attention"]["k"]["bias"]
    assert_trees_close(resumed.params, straight.params, 1e-5)


@pytest.mark.slow
def test_an_fp16_run_skips_its_overflows_learns_and_resumes_with_its_scale(capsys):
    flags = ("--precision", "fp16", "--optim.loss-scale", 2**26, "--mesh.fsdp", 2)
    flags += ("--optim.loss-scale-interval", 8, "--optim.warmup-steps", 5, "--steps", 30)
    straight = run_gpt(*flags, "--save-every", 17, "--out", "run")
    assert "step 1: skipped, fp16 overflowed" in capsys.readouterr().out
    rows = metrics_of("run", "loss")
    assert [row["loss_scale"] for row in rows[:2]] == [2**26, 2**25]
    assert rows[0]["param_norm"] == rows[1]["param_norm"]
    assert 2 <= sum(row["grad_norm"] is None for row in rows) == rows[-1]["skipped_updates"] < 15
    first, last = metrics_of("run", "eval_loss")
    assert last["eval_loss"] < first["eval_loss"] - 0.5

    shutil.rmtree("run/checkpoints/30")
    assert_trees_close(run_gpt(*flags, "--out", "run"), straight, 0)
    assert untimed(metrics_of("run", "loss")) == untimed(rows)


@pytest.mark.slow
def test_a_run_of_8_devices_goes_on_on_2_with_another_mesh_its_batch_size_and_its_data():
    flags = [flag for flag in SMALL if flag not in ("--batch-size", "8")] + ["--rows-on-cpu", "2"]
    train.main([*flags, "--steps", "3", "--mesh.fsdp", "4", "--out", "moved"])
    done = run_script(*flags, "--steps", 6, "--mesh.fsdp", 2, "--out", "moved", devices=2)
    assert "2 x cpu" in done.stdout and "6 of 8 sequences" in done.stdout, done.stderr
    run_small("--steps", 6, "--out", "straight")
    for name in "loss", "tokens":
        values = ([row[name] for row in metrics_of(out, name)] for out in ("moved", "straight"))
        np.testing.assert_allclose(*values, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_a_finished_run_is_left_as_it_is(capsys):
    state = run_small("--steps", 4, "--out", "run")
    rows = metrics_of("run")
    for steps in (4, 0):
        assert_trees_close(run_small("--steps", steps, "--out", "run"), state, 0)
        assert metrics_of("run") == rows
    assert (
        capsys.readouterr().out.count(f"step 4: validation loss {rows[-1]['eval_loss']:.4f}") == 3
    )


def test_another_run_in_the_same_folder_is_refused_and_changes_nothing():
    run_small("--steps", 4, "--out", "run")
    write_jsonl(Path("other.jsonl"), prose(60, seed=1))
    before = snapshot("run")
    for flags, message in [
        (("--optim.lr", 0.5), "--optim.lr is 0.005 there and 0.5 here"),
        (("--batch-size", 16), "--batch-size is 8 there and 16 here"),
        (("--data", "other.jsonl"), "what --data holds has changed"),
        (("--tokenizer", "bpe:300"), "what --tokenizer holds has changed"),
        (("--steps", 2), "has done 4 steps"),
    ]:
        with pytest.raises(UserError, match=message):
            run_small("--steps", 4, "--out", "run", *flags)
    assert snapshot("run") == before


def test_the_default_folder_follows_the_settings_that_define_the_run():
    out = opened().out
    assert out.parent == Path("runs") and out.name.startswith("bart_tiny-")
    assert opened("--steps", 9000, "--log-every", 7, "--model.unroll").out == out
    others = [("--seed", 1), ("--noise.mask-rate", 0.15), ("--optim.lr", 0.1), ("--steps", 0)]
    assert len({out, *(opened(*flags).out for flags in others)}) == 5


def test_a_run_goes_on_with_its_own_bpe_when_the_cache_is_gone(monkeypatch):
    first = with_weights(opened("--tokenizer", "bpe:300"))
    shutil.rmtree("cache")
    monkeypatch.delattr("plaintrain.inputs.bpe.train_bpe")
    assert opened("--tokenizer", "bpe:300").text.fingerprints == first.text.fingerprints


def test_a_trained_model_is_not_replaced_once_its_checkpoints_are_deleted():
    run_small("--steps", 0, "--out", "run")  # This model is untrained, so it may be replaced.
    run_small("--steps", 4, "--out", "run")
    shutil.rmtree("run/checkpoints")
    before = snapshot("run")
    for steps in (0, 8):
        with pytest.raises(UserError, match="trained model but no checkpoint"):
            run_small("--steps", steps, "--out", "run")
    assert snapshot("run") == before


def test_a_diverged_step_is_never_saved():
    with pytest.raises(UserError, match="diverged at step 1"):
        run_small("--steps", 4, "--save-every", 1, "--optim.lr", 1e30, "--out", "run")
    assert not list(Path("run/checkpoints").iterdir()) and not Path("run/model").exists()


# --- Reporting ---


@pytest.mark.slow
def test_metrics_are_filed_under_the_step_that_made_them():
    flags = ("--steps", 7, "--log-every", 3, "--eval-every", 4, "--out", "run")
    run_small(*flags)
    assert [row["step"] for row in metrics_of("run", "eval_loss")] == [0, 4, 7]
    logged = {row["step"]: row for row in metrics_of("run", "loss")}
    assert list(logged) == [1, 3, 6, 7]

    run, mesh, tokens = opened(*flags), utils.make_mesh(), 0
    losses = {}
    state, step = train.init_state(run.cfg, mesh), train.make_train_step(run.cfg, mesh, 7)
    for number in range(1, 8):
        batch = data.train_batch(run.train_rows, 8, 0, number - 1)
        state, metrics = jax.block_until_ready(step(state, batch))
        tokens += batch.weights.sum()
        losses[number] = float(metrics["loss"])
        if row := logged.get(number):
            highest = max(losses, key=losses.get)
            assert row.pop("max_loss_step") == highest
            assert row.pop("max_loss") == pytest.approx(losses[highest])
            losses.clear()
            assert row.pop("tokens_per_s") > 0 and row.pop("step_time") > 0
            assert 0 <= row.pop("data_wait") <= 1
            assert row["learning_rate"] == pytest.approx(run.cfg.optim.lr * number / 50)
            expected = {name: float(value) for name, value in metrics.items()}
            assert row == pytest.approx(expected | {"step": number, "tokens": tokens})


@pytest.mark.slow
def test_an_epochs_loss_is_the_mean_over_its_tokens():
    run_small("--epochs", 2, "--out", "run")
    rows, epochs = metrics_of("run", "loss"), metrics_of("run", "epoch_loss")
    count = opened("--epochs", 2, "--out", "run").train_rows.count
    ends = [-(-count // 8), -(-2 * count // 8)]
    assert [(row["epoch"], row["step"]) for row in epochs] == [(1, ends[0]), (2, ends[1])]
    losses, tokens = [row["loss"] for row in rows], np.diff([0] + [row["tokens"] for row in rows])
    for epoch, part in zip(epochs, (slice(ends[0]), slice(*ends)), strict=True):
        assert epoch["epoch_loss"] == pytest.approx(np.average(losses[part], weights=tokens[part]))


@pytest.mark.slow
def test_evaluation_counts_each_held_out_token_once_whatever_the_batch_size():
    for rows in (8, 24):
        state = run_small("--steps", 0, "--batch-size", rows, "--eval-fraction", 0.3, "--out", rows)
    run = opened("--eval-fraction", 0.3)
    assert run.eval_rows.count > 24 and run.eval_rows.count % 8
    (everything,) = data.eval_batches(run.eval_rows, run.eval_rows.count)
    sums = jax.jit(loss_sums, static_argnums=1)(state.params, run.cfg.model, everything)
    for rows in (8, 24):
        (row,) = metrics_of(str(rows))
        assert row["eval_loss"] == pytest.approx(float(sums["loss"] / everything.weights.sum()))


@pytest.mark.slow
def test_the_first_command_learns_from_the_sample_and_says_what_it_does():
    flags = ("--preset", "bart_tiny", "--steps", 200, "--wandb", "offline")
    done = run_script(*flags, devices=1, HF_HUB_OFFLINE="1", XLA_FLAGS="")
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    (out,) = Path("runs").iterdir()
    for part in ("1 x cpu, fp32", "parameters", "small sample", "--data", str(out)):
        assert part in done.stdout
    assert "On a CPU" not in done.stdout  # Its batch is the same everywhere.
    assert "200/200" in done.stderr and "tokens/s" in done.stderr
    first, last = metrics_of(out, "eval_loss")
    assert first["eval_loss"] > 6.9 and last["eval_loss"] < 5
    assert list((out / "jax-smi").glob("memory.prof*"))

    (log,) = out.glob("wandb/offline-run-*/*.wandb")
    command = [sys.executable, "-m", "wandb", "leet", "history", "--keys", "*", log]
    history = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    sent = [row for row in json.loads(history)["rows"] if not any("predictions" in k for k in row)]
    (table,) = out.glob("wandb/offline-run-*/files/media/table/*.json")
    shown = json.loads(table.read_text())["data"]
    assert len(shown) == 3 and f"prediction {shown[-1][-1][:20]!r}"[:-1] in done.stdout
    assert [{k: v for k, v in row.items() if k[0] != "_"} for row in sent] == metrics_of(out)


# --- Starting from a model ---


@pytest.mark.slow
def test_init_brings_architecture_weights_and_tokenizer_and_the_preset_the_recipe():
    trained = run_small("--steps", 3, "--tokenizer", "bpe:300", "--out", "first")
    flags = "--preset bart_base --init first --data data.jsonl --seq-len 48 --steps 0 --no-jax-smi"
    cfg = parse_args([*flags.split(), "--model.dropout", "0.2", "--out", "second"])
    assert_trees_close(train.train(cfg).params, trained.params, 0)
    run = open_run(cfg, utils.make_mesh())
    assert run.recorded_cfg.model == convert.load_config(Path("first/model"), cfg.model)
    assert (run.cfg.model.width, run.cfg.model.dropout) == (16, 0.2)
    assert run.text.tokenizer.vocab_size == 300 and run.cfg.optim == PRESETS["bart_base"].optim

    with pytest.raises(UserError, match=r"--model\.width is 24, but --init brings 16"):
        train.train(replace(cfg, out="third", model=replace(cfg.model, width=24)))


@pytest.mark.slow
def test_bart_base_as_init_already_denoises(bart_base):
    text = "The river runs through the old town and reaches the sea a few miles to the north."
    write_jsonl(Path("valid.jsonl"), [text])
    flags = "--preset bart_base --data data.jsonl --eval-data valid.jsonl --seq-len 24 --steps 0"
    flags += " --batch-size 1 --init facebook/bart-base --predictions 0 --out run"
    done = run_script(*flags.split(), devices=1, **OPTIMISED)
    assert "139,420,416 parameters" in done.stdout, done.stderr
    (row,) = metrics_of("run")
    assert row["eval_loss"] < 3 and row["eval_accuracy"] > 0.5


@pytest.mark.slow
def test_under_auto_a_run_goes_on_from_a_card_with_bf16_to_one_without_and_back(monkeypatch):
    def on(precision, steps, *flags):
        monkeypatch.setattr(utils, "precision", lambda *_: precision)
        return run_gpt("--steps", steps, "--out", "run", *flags)

    assert on("bf16", 1).loss_scale is None
    assert on("fp16", 2).loss_scale.streak == 1
    assert on("fp16", 3).loss_scale.streak == 2
    state = on("bf16", 4)
    assert state.loss_scale is None and state.opt_state["direction"].count == 4
    assert on("fp16", 4, "--branch", "run@3", "--out", "branch").loss_scale.streak == 3
