"""Gradient release and optimizer accumulation."""

import shutil
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

import model
import train
import utils
from config import Config, OptimConfig
from helpers import (
    FAMILIES,
    ONE_STAGE,
    assert_trees_close,
    count_params,
    loss_sums,
    metrics_of,
    random_params,
    run_gpt,
    state_shapes,
    uneven_batch,
)

pytestmark = pytest.mark.slow

# With this eps, the rounding of a gradient near 0 stays small in Adam's update.
RECIPE = OptimConfig(lr=0.01, warmup_steps=2, weight_decay=0.1, clip_norm=0, eps=1e-2)


def after_two_steps(cfg, mesh):
    state = train.init_state(cfg, mesh, random_params(cfg.model))
    step = train.make_train_step(cfg, mesh, 10)
    for _ in range(2):
        state, metrics = jax.block_until_ready(step(state, uneven_batch(cfg.model)))
    return state, metrics


@pytest.mark.parametrize(
    ("network", "optimizer", "devices", "fsdp"),
    [
        (FAMILIES["bart"], "adamw", 8, 2),
        (FAMILIES["gpt"], "sgd_agc", 2, 1),
        (FAMILIES["moe"], "adamw", 2, 2),
        (FAMILIES["llama"], "muon", 1, 1),
        (ONE_STAGE, "adamw", 2, 2),
        (replace(ONE_STAGE, freeze_image_encoder=True), "adamw", 1, 1),
    ],
    ids=["bart", "gpt", "moe", "llama", "florence", "frozen florence"],
)
def test_release_gives_the_ordinary_steps_state(network, optimizer, devices, fsdp):
    network = replace(network, dropout=0.1, load_balance_weight=0.5)
    cfg = Config(model=network, optim=replace(RECIPE, name=optimizer))
    mesh = utils.make_mesh(jax.devices()[:devices], fsdp=fsdp)
    ordinary, expected = after_two_steps(cfg, mesh)
    released, metrics = after_two_steps(replace(cfg, gradient_release=True), mesh)
    assert_trees_close(released, ordinary, 1e-6)
    assert jax.tree.map(float, metrics) == pytest.approx(jax.tree.map(float, expected), rel=1e-5)
    assert np.abs(released.params["embed"] - random_params(network)["embed"]).max() > 1e-4


def test_release_lowers_the_peak_by_most_of_the_gradients():
    network = replace(FAMILIES["gpt"], width=256, mlp_width=1024, decoder_layers=16)
    mesh, batch = utils.make_mesh(jax.devices()[:1]), uneven_batch(network)

    def peak(release):
        cfg = Config(model=network, optim=RECIPE, gradient_release=release)
        lowered = train.make_train_step(cfg, mesh, 10).lower(
            state_shapes(cfg, mesh), jax.tree.map(lambda array: array[-1:], batch)
        )
        memory = lowered.compile().memory_analysis()
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes
        return held - memory.alias_size_in_bytes + memory.temp_size_in_bytes

    assert peak(False) - peak(True) > 0.5 * 4 * count_params(network)


def test_optimizer_accumulation_is_adam_with_one_move_in_numpy():
    recipe, network = replace(RECIPE, accum=4), FAMILIES["gpt"]
    cfg = Config(model=network, optim=recipe, gradient_release=True)
    state, _ = after_two_steps(cfg, utils.make_mesh(jax.devices()[:4], fsdp=2))

    gradient = jax.jit(jax.grad(lambda p, rows: loss_sums(p, network, rows)["objective"]))
    weights, shape = jax.tree.flatten(random_params(network))
    specs, batch = jax.tree.leaves(model.param_table(network)), uneven_batch(network)
    mu, nu, count = [0] * len(weights), [0] * len(weights), 0
    for rate in (0.005, 0.01):
        for first in range(4):
            rows = jax.tree.map(partial(np.take, indices=range(first, 16, 4), axis=0), batch)
            grads = jax.tree.leaves(gradient(shape.unflatten(weights), rows))
            grads = [np.asarray(grad) / (batch.weights.sum() / 4) for grad in grads]
            mu = [0.9 * m + 0.1 * g for m, g in zip(mu, grads, strict=True)]
            nu = [0.98 * n + 0.02 * g**2 for n, g in zip(nu, grads, strict=True)]
            count += 1
        for n, spec in enumerate(specs):
            adam = mu[n] / (1 - 0.9**count) / (np.sqrt(nu[n] / (1 - 0.98**count)) + recipe.eps)
            decay = 0.1 * weights[n] if spec.role in ("matrix", "embedding") else 0
            weights[n] = weights[n] - rate * (adam + decay)
    assert_trees_close(state.params, shape.unflatten(weights), 1e-6)


def test_a_gradient_that_is_not_finite_reaches_no_released_weight():
    cfg = Config(model=FAMILIES["gpt"], optim=RECIPE, gradient_release=True)
    mesh, batch = utils.make_mesh(jax.devices()[:2], fsdp=2), uneven_batch(cfg.model)
    batch.weights[-1, 0] = np.nan
    state = train.init_state(cfg, mesh, random_params(cfg.model))
    state, metrics = train.make_train_step(cfg, mesh, 10)(state, batch)
    assert_trees_close(state.params, random_params(cfg.model), 0)
    assert np.isnan(metrics["grad_norm"])


def test_a_run_may_turn_release_on_when_it_resumes(corpus_file):
    flags = ("--optim.clip-norm", 0, "--steps", 4, "--save-every", 2, "--out", "run")
    run_gpt(*flags)
    expected = metrics_of("run", "eval_loss")[-1]
    shutil.rmtree("run/checkpoints/4")
    run_gpt(*flags, "--gradient-release")
    assert metrics_of("run", "eval_loss")[-1] == pytest.approx(expected, abs=1e-5)
