"""One update: what it reports, and what it keeps from the weights."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import model
import train
import utils
from config import Config, OptimConfig
from helpers import (
    BYTES,
    FAMILIES,
    MODEL,
    assert_trees_close,
    batch_of,
    norm,
    random_document,
    random_params,
    state_shapes,
    summed_loss,
    uneven_batch,
)

CFG = Config(model=MODEL)
KEY = jax.random.key(3)


def mesh_of(devices):
    return utils.make_mesh(jax.devices()[:devices])


@pytest.mark.slow
def test_a_step_donates_its_state_and_reports_the_norm_before_clipping():
    cfg = replace(CFG, model=replace(MODEL, dropout=0), optim=OptimConfig(clip_norm=0.01))
    mesh, batch = mesh_of(8), uneven_batch()
    state = train.init_state(cfg, mesh, random_params())
    grads, _ = jax.jit(partial(train.gradients, cfg, mesh))(state.params, batch, KEY)
    after, metrics = train.make_train_step(cfg, mesh, 10)(state, batch)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state))
    assert after.step == 1
    assert metrics["grad_norm"] == pytest.approx(norm(grads), rel=1e-5)
    assert metrics["param_norm"] == pytest.approx(norm(after.params), rel=1e-6)


@pytest.mark.slow
def test_each_step_draws_new_dropout():
    cfg, mesh = replace(CFG, optim=OptimConfig(lr=0)), mesh_of(1)
    step, state = train.make_train_step(cfg, mesh, 10), train.init_state(cfg, mesh, random_params())
    state, first = step(state, uneven_batch())
    state, second = step(state, uneven_batch())
    assert first["param_norm"] == second["param_norm"] and first["loss"] != second["loss"]


@pytest.mark.slow
def test_eos_is_learned_and_padding_is_not():
    cfg, mesh = replace(CFG, optim=OptimConfig(lr=5e-3, warmup_steps=5)), mesh_of(1)
    rng = np.random.default_rng(0)
    documents = [random_document(rng, length) for length in (4, 6, 7, 9)]
    batch = batch_of([[(document, document)] for document in documents], 32)  # 80% padding
    step, state = train.make_train_step(cfg, mesh, 300), train.init_state(cfg, mesh)
    for _ in range(300):
        state, _ = jax.block_until_ready(step(state, batch))
    probs = jax.nn.softmax(model.logits(state.params, MODEL, batch))
    assert (probs[..., BYTES.eos][batch.targets == BYTES.eos] > 0.9).all()
    assert probs[..., BYTES.pad].max() < 0.01


# --- Precision ---


@pytest.mark.parametrize(
    ("precision", "marks"),
    [("fp32", "precision = [HIGHEST"), ("tf32", "precision = [HIGH,"), ("fp16", "xf16>")],
)
def test_the_precision_reaches_every_product_with_a_weight(precision, marks):
    cfg, mesh = Config(model=FAMILIES["llama"], precision=precision), mesh_of(1)
    step = train.make_train_step(cfg, mesh, 10)
    text = step.lower(state_shapes(cfg, mesh), uneven_batch(cfg.model)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    if precision == "fp16":  # The gradient of the attention scores stays float32.
        products = [line for line in products if "batching_dims" not in line]
    assert len(products) > 20 and all(marks in line for line in products)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "error"), [("bf16", 0.05), ("fp16", 0.005)])
def test_half_precision_gradients_are_close_and_unscaled(precision, error):
    # Every token goes to every expert, so that rounding cannot pick another.
    cfg = Config(model=replace(FAMILIES["moe"], experts=2))
    arguments = random_params(cfg.model), uneven_batch(cfg.model), KEY, 1024.0
    exact, rough = (
        jax.jit(partial(train.gradients, replace(cfg, precision=name), mesh_of(1)))(*arguments)[0]
        for name in ("fp32", precision)
    )
    assert 0 < norm(jax.tree.map(np.subtract, rough, exact)) < error * norm(exact)


def test_fp16_keeps_the_gradient_of_improbable_tokens():
    head = np.zeros((3, 2), np.float32)
    head[1:, 0] = -19  # A probability of 6e-9 rounds to 0 in float16.
    x, targets = np.ones((1, 1, 2), np.float16), np.zeros((1, 1), np.int32)
    grad = jax.grad(lambda w: summed_loss(MODEL, w, x, targets, np.ones((1, 1), "f"))[0])(head)
    np.testing.assert_allclose(grad[1:], np.exp(-19), rtol=0.01)


# --- Numbers that are not finite ---


def poisoned(monkeypatch, poison):
    """Add `poison(weight)` to the loss of any device that holds the token 3."""
    objective = model.objective

    def planted(params, cfg, batch, *rest, **options):
        total, sums = objective(params, cfg, batch, *rest, **options)
        extra = lax.cond((batch.tokens == 3).any(), poison, lambda w: 0 * w, params["embed"][0, 0])
        return total + extra, sums | {name: sums[name] + extra for name in ("loss", "objective")}

    monkeypatch.setattr(model, "objective", planted)
    clean = uneven_batch(FAMILIES["gpt"])
    bad = replace(clean, tokens=clean.tokens.copy())
    bad.tokens[-1, 5] = 3  # Only on the last device.
    return clean, bad


def infinite_gradient(w):
    return jnp.sqrt(w - lax.stop_gradient(w))


def nan_loss(w):
    return w + jnp.nan


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "poison"), [("fp32", infinite_gradient), ("fp16", nan_loss)])
def test_what_is_not_finite_on_one_device_reaches_no_weight(precision, poison, monkeypatch):
    _, bad = poisoned(monkeypatch, poison)
    cfg, mesh = Config(model=FAMILIES["gpt"], precision=precision), utils.make_mesh(fsdp=4)
    state = train.init_state(cfg, mesh, random_params(cfg.model))
    before = jax.tree.map(np.array, (state.params, state.opt_state["direction"]))
    state, metrics = train.make_train_step(cfg, mesh, 10)(state, bad)
    assert_trees_close((state.params, state.opt_state["direction"]), before, 0)
    assert not np.isfinite(metrics["loss"] + metrics["grad_norm"])
    assert not metrics.get("overflowed")


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_an_fp16_overflow_on_one_device_is_skipped_on_all_and_the_scale_recovers(
    monkeypatch, platform
):
    told, cond = (
        SimpleNamespace(devices=np.array([SimpleNamespace(platform=platform)])),
        utils.cond,
    )
    monkeypatch.setattr(utils, "cond", lambda _, *rest: cond(told, *rest))
    clean, bad = poisoned(monkeypatch, infinite_gradient)
    recipe = OptimConfig(loss_scale=4, loss_scale_interval=2)
    cfg = Config(model=FAMILIES["gpt"], precision="fp16", optim=recipe)
    mesh = utils.make_mesh(fsdp=4)
    step, state = train.make_train_step(cfg, mesh, 10), train.init_state(cfg, mesh)
    seen = []
    for batch in (clean, bad, clean, clean, bad, bad, bad):
        before = jax.tree.map(np.array, state.params)
        state, metrics = step(state, batch)
        moved = [
            not np.array_equal(shard.data, before["embed"][shard.index])
            for shard in state.params["embed"].addressable_shards
        ]
        assert moved == [batch is clean] * 8
        seen.append((metrics["loss_scale"].item(), metrics["overflowed"].item()))
    # At a scale of 1, an overflow is no longer an ordinary one.
    assert seen == [(4, 0), (4, 1), (2, 0), (2, 0), (4, 1), (2, 1), (1, 0)]
    assert state.loss_scale.skipped == state.opt_state["direction"].count == 3
    assert state.opt_state["rate"].count == state.step == 7
