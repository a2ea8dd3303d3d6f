"""Sweeps: --config files, a step that is compiled only once, and muP."""

import inspect
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import config
import model
import train
import utils
from config import UserError, parse_args
from helpers import (
    FAMILIES,
    metrics_of,
    run_gpt,
    uneven_batch,
)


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
