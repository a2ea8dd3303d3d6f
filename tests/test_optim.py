"""Schedules and optimizers, against optax on separate layers and against hand calculations."""

from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

import model
import optim
import utils
from config import OPTIMIZERS, PRESETS, OptimConfig, parse_args
from helpers import FAMILIES, MODEL, assert_trees_close, norm, random_params

COSINE = [0.1 + 0.9 * (1 + np.cos(np.pi * n / 6)) / 2 for n in range(1, 7)]


def rates(cfg, steps):
    return optim.learning_rate(cfg, optim.schedule(cfg, steps), np.arange(steps)).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schedule", "after"),
    [
        ("constant", [1] * 6),
        ("cosine", COSINE),
        ("linear", [0.85, 0.7, 0.55, 0.4, 0.25, 0.1]),
        ("inverse_sqrt", [(4 / update) ** 0.5 for update in range(5, 11)]),
        ("wsd", [1, 1, 1, 0.7, 0.4, 0.1]),
    ],
)
def test_the_rate_warms_up_and_then_follows_its_schedule(schedule, after):
    cfg = OptimConfig(lr=1, warmup_steps=4, schedule=schedule, decay_fraction=0.3)
    assert rates(cfg, 10) == pytest.approx([0.25, 0.5, 0.75, 1, *after])
    assert rates(cfg, 2) == pytest.approx([0.25, 0.5])  # A run shorter than its warm-up.
    assert rates(replace(cfg, warmup_steps=0), 1) == [1]


def test_another_optimizer_keeps_the_presets_schedule_but_sgd_agc_has_its_own():
    def recipe(name):
        return parse_args(["--preset", "gpt_tiny", "--optim.name", name]).optim

    adamw = PRESETS["gpt_tiny"].optim
    assert recipe("muon") == replace(adamw, name="muon")
    assert (recipe("lion").lr, recipe("lion").warmup_steps) == (adamw.lr / 5, adamw.warmup_steps)
    assert rates(recipe("sgd_agc"), 3) == pytest.approx([0.03] * 3)


def separate(cfg, tree):
    """Each layer's and each expert's array under a name of its own."""
    arrays = {}
    for path, array in jax.tree.leaves_with_path(jax.device_get(tree)):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        is_expert = any(f"mlp.{part}." in name for part in ("up", "down", "gate")) and cfg.experts
        for outer in np.ndindex(array.shape[: ("layers" in name) + bool(is_expert)]):
            arrays[f"{outer} {name}"] = array[outer]
    return arrays


def reference(optimizer, names):
    """optax's own optimizer, for a dict of separate arrays."""

    def decays(arrays):
        return {name: not name.endswith(("bias", "scale")) for name in arrays}

    adamw = optax.adamw(0.1, 0.9, 0.98, weight_decay=0.5, mask=decays)
    muon = optax.contrib.muon(0.1, weight_decay=0.5, consistent_rms=0.2)
    clip, decay = optax.adaptive_grad_clip(0.1, 1e-3), optax.add_decayed_weights(0.5, decays)
    return {
        "adamw": adamw,
        "sgd_agc": optax.chain(clip, decay, optax.scale(-0.1)),
        "lion": optax.lion(0.1, 0.9, 0.98, weight_decay=0.5, mask=decays),
        "adafactor": optax.adafactor(  # Its decay is not multiplied by the rate.
            0.1, multiply_by_parameter_scale=False, weight_decay_rate=0.05, weight_decay_mask=decays
        ),
        "muon": optax.partition(
            {True: muon, False: adamw}, {name: name.endswith("weight") for name in names}
        ),
    }[optimizer]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw", "sgd_agc", "lion", "adafactor", "muon"])
def test_stacked_and_sharded_weights_get_the_update_of_separate_layers_on_one_device(name):
    # Wide enough for Adafactor to factor, with experts, biases and every other role.
    sizes = {"width": 128, "mlp_width": 160, "experts": 2, "kv_heads": 1, "biases": True}
    cfg = replace(FAMILIES["moe"], **sizes, activation="gelu")
    recipe = OptimConfig(name=name, lr=0.1, schedule="constant", warmup_steps=0, weight_decay=0.5)
    params, mesh = random_params(cfg), utils.make_mesh(fsdp=4)

    def sharded(tree):
        return jax.device_put(tree, utils.shardings(tree, cfg, mesh))

    ours = optim.make_optimizer(recipe, model.param_table(cfg), 0.1)
    theirs = optax.chain(optax.clip_by_global_norm(1), reference(name, separate(cfg, params)))
    state = sharded(jax.jit(ours.init)(params))
    their_state = jax.jit(theirs.init)(separate(cfg, params))
    update, their_update = jax.jit(ours.update), jax.jit(theirs.update)
    for seed in (1, 2):
        grads = random_params(cfg, seed)
        for leaf in jax.tree.leaves(grads["decoder"]["layers"]):
            leaf[0] *= 30**seed  # A norm taken across the layers would show.
        actual, state = update(sharded(grads), sharded(state), sharded(params))
        expected, their_state = their_update(
            separate(cfg, grads), their_state, separate(cfg, params)
        )
        assert_trees_close(separate(cfg, actual), expected, 1e-5)


def test_sgd_agc_clips_each_unit_of_each_layer_by_its_own_weights():
    params, grads = random_params(), random_params(seed=1)
    weight, grad = (tree["decoder"]["layers"]["mlp"]["up"]["weight"] for tree in (params, grads))
    grad[0] *= 1e-3  # Too small to be clipped.
    weight[1] *= 1e-6  # Under eps.

    limit = 0.1 * np.maximum(np.linalg.norm(weight, axis=1, keepdims=True), 1e-3)
    expected = -0.03 * grad * np.minimum(1, limit / np.linalg.norm(grad, axis=1, keepdims=True))
    optimizer = optim.make_optimizer(OPTIMIZERS["sgd_agc"], model.param_table(MODEL), 0.03)
    actual, _ = jax.jit(optimizer.update)(grads, optimizer.init(params), params)
    np.testing.assert_allclose(actual["decoder"]["layers"]["mlp"]["up"]["weight"], expected, 1e-5)


def muon_step(mesh, bf16=False):
    """A compiled update of three layers with four experts, and its result."""
    net = replace(FAMILIES["moe"], decoder_layers=3, experts=4)
    recipe, params = OptimConfig(name="muon", lr=1, warmup_steps=0), random_params(net)
    optimizer = optim.make_optimizer(recipe, model.param_table(net), 1, mesh, bf16)
    inputs = random_params(net, seed=1), optimizer.init(params), params
    if mesh:
        inputs = jax.device_put(inputs, utils.shardings(inputs, net, mesh))
    compiled = jax.jit(lambda *inputs: optimizer.update(*inputs)[0]).lower(*inputs).compile()
    return compiled, compiled(*inputs)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"fsdp": 8}, {"fsdp": 2, "tensor": 2}], ids=str)
def test_devices_divide_muons_products_and_get_the_same_update(layout):
    (alone, expected), (shared, actual) = muon_step(None), muon_step(utils.make_mesh(**layout))
    assert_trees_close(actual, expected, 1e-5)
    # Of 3 matrices a device has 1, and of the experts' 12 it has 2.
    assert shared.cost_analysis()["flops"] < alone.cost_analysis()["flops"] / 4


@pytest.mark.slow
def test_muon_in_bf16_points_where_it_does_in_float32():
    exact, rounded = (muon_step(None, bf16)[1]["decoder"]["layers"] for bf16 in (False, True))
    assert 0 < norm(optax.tree.sub(rounded, exact)) < 0.05 * norm(exact)
