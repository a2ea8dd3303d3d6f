"""Routing, the load-balancing loss, and extra losses in general."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import data
import model
import train
import utils
from config import Config, parse_args
from helpers import (
    FAMILIES,
    MODEL,
    SMALL_GPT,
    assert_trees_close,
    loss_sums,
    metrics_of,
    random_params,
    run_gpt,
    uneven_batch,
)
from plaintrain.nn import experts
from plaintrain.runs.setup import open_run

MOE = replace(FAMILIES["moe"], load_balance_weight=0.25)


def test_load_balance_is_one_when_even_and_leaves_padding_out():
    probs = np.array([[[0.25] * 4] * 3, [[0.5, 0.3, 0.1, 0.1], [0.7, 0.1, 0.2, 0], [0, 0, 0, 1]]])
    chosen = np.array([[[0, 1], [2, 3], [0, 1]], [[0, 1], [0, 2], [3, 2]]])
    real = np.array([[True, True, False]] * 2)
    by_hand = 4 * (2 / 4 * 0.6 + 1 / 4 * 0.2 + 1 / 4 * 0.15)
    assert experts.load_balance(probs, chosen, real).tolist() == pytest.approx([1, by_hand])
    assert experts.load_balance(probs, chosen, 0 * real).tolist() == [0, 0]


def test_no_token_is_dropped_when_all_choose_the_same_experts():
    rng = np.random.default_rng(0)
    x, matrices = rng.normal(size=(2, 5, 3)).astype("f"), rng.normal(size=(4, 3, 3)).astype("f")
    probs, chosen = np.tile([0.1, 0.6, 0.1, 0.2], (2, 5, 1)), np.tile([1, 3], (2, 5, 1))
    y = experts.mix(lambda x, sizes: jax.lax.ragged_dot(x, matrices, sizes), x, probs, chosen)
    np.testing.assert_allclose(y, x @ (0.75 * matrices[1] + 0.25 * matrices[3]), atol=1e-6)


@pytest.mark.parametrize("skew", [0, 1, 100])
def test_blocks_give_the_ragged_products_result_however_uneven_the_load(skew):
    rng = np.random.default_rng(skew)
    x, matrices = rng.normal(size=(2, 37, 3)).astype("f"), rng.normal(size=(5, 3, 3)).astype("f")
    probs = rng.random((2, 37, 5)) + skew * rng.random(5)
    chosen = probs.argsort()[..., -2:]
    ragged = experts.mix(lambda x, sizes: jax.lax.ragged_dot(x, matrices, sizes), x, probs, chosen)
    mix = partial(experts._mix_in_blocks, lambda x, linear: linear({"weight": matrices}, x))
    np.testing.assert_allclose(jax.jit(mix)(x, probs, chosen), ragged, atol=1e-6)


@pytest.mark.slow
def test_the_extra_loss_is_added_once_and_the_loss_stays_plain_cross_entropy():
    params, batch = random_params(MOE), uneven_batch(MOE)
    total, sums = jax.jit(model.objective, static_argnums=(1, 3))(
        params, MOE, batch, model.Compute()
    )
    log_probs = jax.nn.log_softmax(jax.jit(model.logits, static_argnums=1)(params, MOE, batch))
    plain = -np.take_along_axis(log_probs, batch.targets[..., None], -1)[batch.weights > 0].sum()
    assert sums["loss"] == pytest.approx(float(plain), rel=1e-6)
    assert total == pytest.approx(float(plain + 0.25 * sums["load_balance_loss"]), rel=1e-6)


@pytest.mark.slow
def test_a_researchers_own_loss_is_averaged_over_both_stacks_trained_and_reported(monkeypatch):
    block = model.block

    def with_a_penalty(w, cfg, x, *others):
        x, aux, cache = block(w, cfg, x, *others)
        penalty = jnp.square(w["mlp"]["up"]["bias"]).sum() * jnp.ones(len(x))
        return x, aux | {"penalty": model.AuxLoss(0.5, penalty)}, cache

    def gradients():
        step = partial(train.gradients, Config(model=MODEL, accum=2), utils.make_mesh(fsdp=2))
        return jax.jit(step)(params, uneven_batch(), jax.random.key(0))

    params = random_params()
    expected, plain = jax.tree.map(np.array, gradients())
    monkeypatch.setattr(model, "block", with_a_penalty)
    grads, metrics = gradients()

    total = 0
    for stack in ("encoder", "decoder"):  # 2 and 3 layers
        bias = params[stack]["layers"]["mlp"]["up"]["bias"]
        expected[stack]["layers"]["mlp"]["up"]["bias"] += 0.5 * 2 * bias / 5
        total += np.square(bias).sum()
    assert_trees_close(
        (grads, metrics),
        (expected, plain | {"penalty": total / 5, "objective": plain["loss"] + total / 10}),
        1e-5,
    )


@pytest.mark.slow
def test_a_run_logs_the_balance_in_training_and_evaluation(corpus_file):
    flags = (
        "--preset moe_tiny --model.init-std 1 --model.dropout 0 --optim.lr 0 --steps 2 --out run"
    )
    params = run_gpt(*flags.split()).params
    run = open_run(parse_args([*SMALL_GPT, *flags.split()]), utils.make_mesh())
    sums = partial(jax.jit(loss_sums, static_argnums=1), params, run.cfg.model)

    def balance(*batches):
        total = sum(float(sums(batch)["load_balance_loss"]) for batch in batches)
        return total / sum(batch.weights.sum() for batch in batches)

    expected = [balance(data.train_batch(run.train_rows, 8, 0, step)) for step in (0, 1)]
    expected += [balance(*data.eval_batches(run.eval_rows, 8))] * 2
    rows = [row["load_balance_loss"] for row in metrics_of("run", "loss")]
    rows += [row["eval_load_balance_loss"] for row in metrics_of("run", "eval_loss")]
    assert rows == pytest.approx(expected, rel=1e-5)
    assert min(expected) > 1.1 and np.diff(sorted(expected[:3])).min() > 1e-3
