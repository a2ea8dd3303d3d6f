from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import logsumexp

import model
from config import PRESETS
from helpers import (
    BYTES,
    MODEL,
    assert_trees_close,
    batch_of,
    count_params,
    loss_sums,
    random_document,
    random_params,
)

PARAMS = random_params()


def logits(batch):
    return jax.jit(model.logits, static_argnums=1)(PARAMS, MODEL, batch)


def pairs(*lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [(random_document(rng, s), random_document(rng, t)) for s, t in lengths]


@jax.jit
def token_losses(params, batch):
    z = model.logits(params, MODEL, batch)
    return logsumexp(z, -1) - jax.numpy.take_along_axis(z, batch.targets[..., None], -1)[..., 0]


def loss_and_grads(cfg, batch, **options):
    def loss(params):
        return loss_sums(params, cfg, batch, **options)["objective"] / batch.weights.sum()

    return jax.jit(jax.value_and_grad(loss))(PARAMS)


@pytest.mark.parametrize(
    ("preset", "count"),
    [
        ("bart_base", 139_420_416),
        ("bart_large", 406_291_456),
        ("gpt2_small", 124_439_808),
        ("llama_1b", 1_100_048_384),
        ("llama_7b", 6_738_415_616),
        ("mixtral_8x7b", 46_702_792_704),
    ],
)
def test_presets_have_the_published_number_of_parameters(preset, count):
    assert count_params(PRESETS[preset].model) == count


def test_fresh_weights_follow_their_roles():
    params = model.init_params(replace(MODEL, init_std=0.05), jax.random.key(0))
    attention = params["decoder"]["layers"]["self_attention"]
    assert np.std(params["embed"]) == pytest.approx(0.05, rel=0.05)
    assert np.all(attention["norm"]["scale"] == 1) and np.all(attention["q"]["bias"] == 0)
    assert not np.allclose(attention["q"]["weight"], attention["k"]["weight"])
    assert not np.allclose(*attention["q"]["weight"][:2])


@pytest.mark.slow
def test_a_packed_row_gives_the_losses_of_its_documents_alone():
    documents = pairs((7, 11), (12, 5), (3, 9))
    packed = batch_of([documents], 32)
    alone = batch_of([[pair] for pair in documents], 32)
    np.testing.assert_allclose(
        token_losses(PARAMS, packed)[packed.weights > 0],
        token_losses(PARAMS, alone)[alone.weights > 0],
        atol=1e-5,
    )


def test_the_decoder_is_causal():
    batch = batch_of([pairs((10, 12))], 32)
    tokens = batch.tokens.copy()
    tokens[0, 6] = 4
    before, after = logits(batch)[0], logits(replace(batch, tokens=tokens))[0]
    np.testing.assert_array_equal(before[:6], after[:6])
    assert (np.abs(before - after).max(-1)[6:12] > 1e-3).all()


def test_the_first_prediction_sees_the_end_of_its_source():
    batch = batch_of([pairs((10, 12))], 32)
    tokens = batch.source.tokens.copy()
    tokens[0, 8] = 4
    changed = replace(batch, source=replace(batch.source, tokens=tokens))
    assert np.abs(logits(batch) - logits(changed))[0, 0].max() > 1e-3


@pytest.mark.slow
def test_what_lies_in_the_padding_changes_neither_loss_nor_gradient():
    batch = batch_of([pairs((10, 12)), pairs((32, 3)), []], 32)
    noisy = replace(
        batch,
        tokens=np.where(batch.segments > 0, batch.tokens, 77),
        targets=np.where(batch.segments > 0, batch.targets, 78),
        source=replace(
            batch.source, tokens=np.where(batch.source.segments > 0, batch.source.tokens, 79)
        ),
    )
    clean = loss_and_grads(MODEL, batch)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(clean))
    assert_trees_close(loss_and_grads(MODEL, noisy), clean, 0)


@pytest.mark.slow
def test_the_pad_id_inside_a_document_is_an_ordinary_token():
    document = [BYTES.bos, 9, BYTES.pad, 9, BYTES.eos]
    batch = batch_of([[(document, document)]], 8)
    total = loss_sums(PARAMS, MODEL, batch)["loss"]
    assert total == pytest.approx(float(token_losses(PARAMS, batch)[0, :5].sum()), rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"loss_chunk": 7}, {"loss_chunk": 10_000, "unroll": True}])
def test_the_chunked_loss_equals_the_loss_of_whole_logits(change):
    batch = batch_of([pairs((7, 11), (12, 5)), pairs((20, 32), seed=1)], 32)

    def whole(params):
        return (token_losses(params, batch) * batch.weights).sum() / batch.weights.sum()

    expected = jax.jit(jax.value_and_grad(whole))(PARAMS)
    assert_trees_close(loss_and_grads(replace(MODEL, **change), batch), expected, 1e-5)


@pytest.mark.parametrize(("target", "expected"), [(0, 0), (1, 0.5), (2, 0.5), (3, 0)])
def test_tied_logits_share_the_point(target, expected):
    assert model.is_right(jnp.array([1.0, 3, 3, -jnp.inf]), target) == expected


def test_accuracy_survives_logits_that_are_rounded_differently_at_each_use():
    """A TPU may skip a rounding to bf16 in one fusion and not in the next."""
    logits_V = jnp.array([1.0, 3, 2])

    def accuracy(target):
        closed = jax.make_jaxpr(lambda x: model.is_right(x, target))(logits_V)
        values = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
        for number, op in enumerate(closed.jaxpr.eqns):
            values[closed.jaxpr.invars[0]] = logits_V + 1e-3 * number
            inputs = [x.val if hasattr(x, "val") else values[x] for x in op.invars]
            results = jax.tree.leaves(op.primitive.bind(*inputs, **op.params))
            values.update(zip(op.outvars, results, strict=True))
        return values[closed.jaxpr.outvars[0]]

    assert [accuracy(target) for target in range(3)] == [0, 1, 0]


def test_accuracy_counts_right_guesses_outside_the_padding():
    batch = batch_of([pairs((7, 11))], 32)
    guesses = np.array(logits(batch).argmax(-1))
    guesses[0, :4] += 1
    assert loss_sums(PARAMS, MODEL, replace(batch, targets=guesses))["accuracy"] == 7


@pytest.mark.slow
def test_no_array_of_all_logits_exists_in_the_gradient():
    cfg = replace(MODEL, vocab_size=20_000, loss_chunk=64)
    batch = batch_of([pairs((60, 60))] * 32, 64)
    grad = jax.jit(jax.grad(lambda params: loss_sums(params, cfg, batch)["objective"]))
    memory = grad.lower(random_params(cfg)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < batch.targets.size * cfg.vocab_size * 4 / 2


def test_dropout_keeps_the_mean_and_has_no_pattern():
    seeds = np.arange(8, dtype=np.uint32)  # Neighbouring seeds are the hardest case for a hash.
    result = np.asarray(
        model.dropout(np.ones((8, 256, 768), np.float32), 0.1, seeds, model.Compute())
    )
    dropped = result == 0
    assert dropped.mean() == pytest.approx(0.1, abs=0.001)
    assert result.mean() == pytest.approx(1, abs=0.001)
    for axis in range(3):
        for lag in (1, 2, 3, 4):
            both = dropped & np.roll(dropped, lag, axis)
            assert both.mean() == pytest.approx(0.1**2, abs=0.0004)
    # Each feature and each token is dropped as unevenly as by chance, no more and no less.
    assert dropped.sum((0, 1)).var() == pytest.approx(8 * 256 * 0.09, rel=0.15)
    assert dropped.sum(2).var() == pytest.approx(768 * 0.09, rel=0.15)


@pytest.mark.slow
def test_every_dropout_in_the_model_has_a_seed_of_its_own(monkeypatch):
    seen = []

    def spy(x, rate, seeds, places):
        jax.debug.callback(lambda seeds: seen.append(int(seeds[0])), seeds)
        return x

    monkeypatch.setattr(model, "dropout", spy)
    keys = jax.random.split(jax.random.key(0), 1)
    loss_sums(PARAMS, MODEL, batch_of([pairs((7, 11))], 32), dropout_keys=keys)
    jax.effects_barrier()
    assert len(set(seen)) == len(seen) == 2 + 2 * MODEL.encoder_layers + 3 * MODEL.decoder_layers


@pytest.mark.slow
def test_bf16_is_close_to_float32_and_gives_float32_gradients():
    batch = batch_of([pairs((7, 11), (12, 5)), pairs((20, 32), seed=1)], 32)
    loss, grads = loss_and_grads(MODEL, batch)
    rough_loss, rough_grads = loss_and_grads(MODEL, batch, dtype="bfloat16")
    assert rough_loss != loss and rough_loss == pytest.approx(float(loss), rel=0.01)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(rough_grads)} == {"float32"}
    exact, rough = (np.concatenate(jax.tree.leaves(g), None) for g in (grads, rough_grads))
    assert np.linalg.norm(rough - exact) < 0.05 * np.linalg.norm(exact)
