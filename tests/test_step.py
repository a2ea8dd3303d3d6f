from dataclasses import replace
from functools import partial

import jax
import numpy as np
import optax
import pytest

import model
import optim
import train
import utils
from config import OPTIMIZERS, Config, OptimConfig
from helpers import BYTES, MODEL, assert_trees_close, batch_of, random_document, random_params

CFG = Config(model=MODEL)
KEY = jax.random.key(3)


def mesh_of(devices):
    return utils.make_mesh(jax.devices()[:devices])


def norm(tree):
    return np.linalg.norm(np.concatenate(jax.tree.leaves(tree), None, dtype=float))


def uneven_batch():
    """Two rows for each of 8 devices. The first device has only padding, the last has none."""
    rng = np.random.default_rng(0)
    lengths = [0, 0, 3, 0, 4, 5, 3, 30, 9, 9, 20, 3, 25, 31, 32, 32]
    documents = [[random_document(rng, n)] if n else [] for n in lengths]
    return batch_of([[(d[::-1], d) for d in row] for row in documents], 32)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_raw_gradients_are_the_same_on_1_and_8_devices_and_without_a_mesh(dropout):
    cfg = Config(model=replace(MODEL, dropout=dropout))
    params, batch = random_params(), uneven_batch()

    def mean_loss(params):
        keys = jax.random.split(KEY, 16)
        sums = model.loss_sums(params, cfg.model, batch, dropout_keys=keys)
        return sums["loss"] / batch.weights.sum()

    loss, expected = jax.jit(jax.value_and_grad(mean_loss))(params)
    assert norm(expected) > 1
    for devices in (1, 8):
        mesh = mesh_of(devices)
        assert mesh.size == devices
        grads, metrics = jax.jit(partial(train.gradients, cfg, mesh))(params, batch, KEY)
        assert_trees_close(grads, expected, 1e-5)
        assert metrics["loss"] == pytest.approx(float(loss), abs=1e-5)
        assert metrics["tokens"] == 206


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


def test_each_step_draws_new_dropout():
    cfg, mesh = replace(CFG, optim=OptimConfig(lr=0)), mesh_of(1)
    step, state = train.make_train_step(cfg, mesh, 10), train.init_state(cfg, mesh, random_params())
    state, first = step(state, uneven_batch())
    state, second = step(state, uneven_batch())
    assert first["param_norm"] == second["param_norm"] and first["loss"] != second["loss"]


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


# --- Optimizers ---


def rates(cfg, steps):
    return [float(optim.learning_rate(cfg, steps, done)) for done in range(steps)]


def updates_of(cfg, params, grads):
    optimizer = optim.make_optimizer(cfg, model.param_table(MODEL), 100)
    return jax.jit(optimizer.update)(grads, optimizer.init(params), params)[0]


def test_the_rate_warms_up_and_follows_a_cosine_to_its_floor():
    cfg = OptimConfig(lr=1, warmup_steps=4, final_lr_ratio=0.1)
    cosine = [0.1 + 0.9 * (1 + np.cos(np.pi * n / 4)) / 2 for n in (1, 2, 3, 4)]
    assert rates(cfg, 8) == pytest.approx([0.25, 0.5, 0.75, 1, *cosine])
    assert rates(cfg, 2) == pytest.approx([0.25, 0.5])
    assert rates(OPTIMIZERS["sgd_agc"], 3) == pytest.approx([0.03] * 3)


def test_adamw_is_optaxs_with_decay_on_matrices_and_embeddings_alone():
    params, grads = random_params(), random_params(seed=1)
    cfg = OptimConfig(lr=0.1, warmup_steps=0, weight_decay=0.5)
    decays = jax.tree.map_with_path(lambda path, _: path[-1].key not in ("bias", "scale"), params)
    reference = optax.chain(
        optax.clip_by_global_norm(1), optax.adamw(0.1, 0.9, 0.98, weight_decay=0.5, mask=decays)
    )
    expected, _ = jax.jit(reference.update)(grads, reference.init(params), params)
    assert_trees_close(updates_of(cfg, params, grads), expected, 1e-6)


def test_sgd_agc_clips_each_unit_of_each_layer_by_its_own_weights():
    params, grads = random_params(), random_params(seed=1)
    weight, grad = (tree["decoder"]["layers"]["mlp"]["up"]["weight"] for tree in (params, grads))
    grad[0] *= 1e-3  # Too small to be clipped.
    weight[1] *= 1e-6  # Under eps.

    limit = 0.1 * np.maximum(np.linalg.norm(weight, axis=1, keepdims=True), 1e-3)
    expected = -0.03 * grad * np.minimum(1, limit / np.linalg.norm(grad, axis=1, keepdims=True))
    actual = updates_of(OPTIMIZERS["sgd_agc"], params, grads)["decoder"]["layers"]["mlp"]["up"]
    np.testing.assert_allclose(actual["weight"], expected, rtol=1e-5)
