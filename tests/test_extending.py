"""Each recipe of docs/extending.md, and the edits that a faster form could miss, on a copy."""

import json
import re
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import convert
import model
import train
from config import UserError, parse_args
from helpers import (
    BYTES,
    FAMILIES,
    ONE_STAGE,
    ROOT,
    SMALL_GPT,
    apply,
    assert_trees_close,
    decoder_batch,
    loss_sums,
    metrics_of,
    norm,
    random_params,
    run_gpt,
    summed_loss,
    uneven_batch,
)
from test_ring_attention import PACKED, around_a_ring, output_and_gradients

PAGE = (ROOT / "docs/extending.md").read_text()
RECIPES = dict(re.findall(r"^## (.*)\n(?:(?!## ).*\n)*?```diff\n((?:.*\n)*?)```", PAGE, re.M))
PLACES = "tokens", "positions", "segments"
GPT = replace(FAMILIES["gpt"], decoder_layers=1)


def settings(fork, cfg, **changes):
    return fork.config.ModelConfig(**vars(cfg) | changes)


def run(fork, *flags):
    return fork.train.train(fork.config.parse_args([*SMALL_GPT, *map(str, flags)]))


def test_every_recipe_on_the_page_is_tried_here():
    source = Path(__file__).read_text()
    assert len(RECIPES) == PAGE.count("```diff") >= 8
    assert [name for name in RECIPES if f'RECIPES["{name}"]' not in source] == []


# --- An edit reaches everything ---

LLAMA = replace(FAMILIES["llama"], decoder_layers=1)
WHOLE = {
    "gate": RECIPES["Gated attention"],
    "alibi": RECIPES["ALiBi"],
    "cap": RECIPES["A cap on the logits"],
    "carry": RECIPES["State from layer to layer"],
    "ema": RECIPES["An EMA of the weights"],
}


@pytest.mark.slow
@pytest.mark.filterwarnings("error:model")
@pytest.mark.parametrize("recipe", WHOLE)
def test_a_recipe_reaches_training_every_mesh_generation_and_the_export(edited, recipe):
    llama = replace(LLAMA, decoder_layers=2 if recipe == "carry" else 1)
    fork, batch, rng = edited(WHOLE[recipe]), uneven_batch(llama), np.random.default_rng(0)
    net, fast = settings(fork, llama), fork.config.OptimConfig(warmup_steps=0, lr=0.01, eps=0.1)
    params = jax.tree.map(
        lambda spec: rng.normal(spec.role == "scale", 0.6, spec.shape).astype("f"),
        fork.model.param_table(net),
    )
    results = []
    for tensor, accum, block in (1, 1, 512), (2, 2, 16):  # The second attends in tiles.
        cfg = fork.config.Config(model=replace(net, attention_block=block), optim=fast, accum=accum)
        mesh = fork.utils.make_mesh(jax.devices()[:tensor], tensor=tensor)
        step = fork.train.make_train_step(cfg, mesh, 9)
        state, metrics = step(fork.train.init_state(cfg, mesh, params), batch)
        results.append(jax.device_get((fork.train.final_weights(state), metrics["loss"])))
    assert_trees_close(*results, 1e-4)
    (weights, loss), plain = results[0], jax.tree.map(lambda x: x, params)
    plain["decoder"]["layers"]["self_attention"].pop("gate", None)
    before = jax.jit(loss_sums, static_argnums=1)(plain, llama, batch)["loss"] / batch.weights.sum()
    if recipe == "ema":
        assert loss == pytest.approx(float(before), rel=1e-5)
        assert_trees_close(
            weights, optax.incremental_update(jax.device_get(state.params), params, 0.01), 1e-6
        )
    else:
        assert abs(loss - before) > 0.005

    fork.convert.export(Path("model"), weights, net, BYTES)
    kind = json.loads(Path("model/config.json").read_text())["model_type"]
    assert kind == ("llama" if recipe == "ema" else "plaintrain")
    if recipe != "ema":
        with pytest.raises(UserError, match="computes different logits"):
            convert.load_config(Path("model"))

    loaded, prompts = fork.generate.load("model"), [[*range(5, 25)], [7, 8, 9]]
    decoding = fork.generate.Decoding(max_new_tokens=12)
    new = fork.generate.generate_ids(loaded.params, loaded.cfg, decoding, prompts)
    rows = decoder_batch([[[*p, *n, 0]] for p, n in zip(prompts, new, strict=True)], 32)
    best = jax.jit(fork.model.logits, static_argnums=1)(weights, net, rows).argmax(-1)
    assert [best[0, 19:31].tolist(), best[1, 2:14].tolist()] == new


@pytest.mark.slow
def test_the_ema_of_the_best_step_is_evaluated_and_exported(edited, corpus_file):
    fork = edited(WHOLE["ema"].replace("0.01", "0.9"), checked=False)
    flags = "--eval-every 1 --optim.lr 1 --optim.warmup-steps 0 --optim.schedule constant".split()  # noqa: SIM905
    run(fork, *flags, "--steps", 4, "--out", "run")
    best = min(metrics_of("run", "eval_loss")[1:], key=lambda row: row["eval_loss"])["step"]
    then = run(fork, *flags, "--steps", best, "--out", "then")
    exported = convert.load_params(Path("run/model"), convert.load_config(Path("run/model")))
    assert best < 4 and norm(optax.tree.sub(then.average, then.params)) > 0.1
    assert_trees_close(exported, then.average, 1e-6)


@pytest.mark.slow
def test_an_edit_is_stored_and_a_resume_under_other_code_says_so(edited, corpus_file, capsys):
    fork = edited("")
    for command in "init -q", "add .", "-c user.name=a -c user.email=a@localhost commit -qm.":
        subprocess.run(["git", *command.split()], cwd="fork", check=True)
    for steps in 1, 2, 3:
        if steps == 3:
            apply(RECIPES["A metric"], Path("fork"))
        run(fork, "--steps", steps, "--out", "run")
        assert ("had other code" in capsys.readouterr().out) == (steps == 3)
    (diff,) = Path("run/code").iterdir()
    assert '+    metrics["layer_grad_norms' in diff.read_text()


GELU = """--- model.py
-            h *= 0.5 + 0.5 * lax.erf(h / math.sqrt(2))
+            h = jnp.square(h)
"""


@pytest.mark.slow
def test_an_activation_is_never_left_out_and_leaves_the_image_encoder_alone(edited):
    fork, params = edited(GELU), random_params(ONE_STAGE)
    with pytest.raises(NotImplementedError, match="no case for 'relu'"):
        model.activate(replace(GPT, activation="relu"), np.ones(1), None)
    source = uneven_batch(ONE_STAGE).source
    ours, theirs = (
        jax.jit(lambda p, m=m: m.embed(p, ONE_STAGE, source, None, m.Compute()))(params)
        for m in (model, fork.model)
    )
    assert_trees_close(theirs, ours, 0)
    assert fork.convert.exported_type(settings(fork, ONE_STAGE)) == "plaintrain"
    assert fork.convert.exported_type(settings(fork, LLAMA)) == "llama"


@pytest.mark.slow
def test_what_is_minimised_is_logged_beside_the_plain_loss(edited, corpus_file):
    fork = edited(RECIPES["A z-loss"], checked=False)
    run(fork, "--model.z-loss", 0.1, "--steps", 1, "--out", "z")
    run_gpt("--steps", 1, "--out", "plain")
    for name in "loss", "eval_loss":
        z, plain = (metrics_of(out, name)[0] for out in ("z", "plain"))
        assert z[name] == pytest.approx(plain[name], rel=1e-6)
        objective = name.replace("loss", "objective")
        assert z[objective] == pytest.approx(plain[objective] + 0.1 * np.log(261) ** 2, abs=0.05)


# --- Attention ---


def by_hand(q, k, v, segments, _, *, causal, window, near=100, bias=None):
    distance = np.subtract(*np.indices((100, 100)))
    seen = (segments[:, :, None] == segments[:, None]) & (abs(distance) < window)
    seen &= (abs(distance) < near) | (distance % 2 == 0)
    return jax.nn.dot_product_attention(q, k, v, bias, mask=seen[:, None], is_causal=causal)


def form_of(fork, cfg, kernel="xla"):
    def attend(*arrays, causal=True, ring=1):
        compute = fork.model.Compute(seq=ring, kernel=kernel)
        return fork.model.attend(cfg, compute, "causal" if causal else "bidirectional", *arrays)

    return attend


@pytest.mark.slow
@pytest.mark.filterwarnings("error:model")  # No form may fall back to the dense one.
def test_a_window_and_an_edited_mask_reach_every_form_of_attention(edited, monkeypatch):
    fork, mask = edited(RECIPES["A mask"]), {"window": 9, "near": 3}
    dense, tiled = (settings(fork, GPT, **mask, attention_block=block) for block in (100, 12))
    for causal in False, True:
        expected = output_and_gradients(partial(by_hand, causal=causal, **mask), PACKED, PACKED)
        real = jax.nn.dot_product_attention
        with monkeypatch.context() as patch:
            patch.setattr(
                jax.nn, "dot_product_attention", lambda *a, implementation, f=real, **o: f(*a, **o)
            )
            forms = [form_of(fork, dense), form_of(fork, tiled), form_of(fork, dense, "cudnn")]
            forms = [partial(form, causal=causal) for form in forms]
            if causal:
                splash = form_of(fork, tiled, "interpreted splash")
                forms += [splash, around_a_ring(4, splash, check_vma=False)]
            for form in forms:
                assert_trees_close(output_and_gradients(form, PACKED, PACKED), expected, 1e-5)


@pytest.mark.slow
def test_an_edited_mask_reaches_cached_decoding_and_the_export(edited):
    fork, prompts = edited(RECIPES["A mask"]), [[*range(5, 25)], [7, 8, 9]]
    cfg, params = settings(fork, FAMILIES["llama"], near=3), random_params(FAMILIES["llama"])
    new = fork.generate.generate_ids(params, cfg, fork.generate.Decoding(max_new_tokens=8), prompts)
    rows = fork.data.stack_rows(
        [fork.data.pack([p + n], 28, 0) for p, n in zip(prompts, new, strict=True)]
    )
    batch = fork.model.Batch(
        **{name: getattr(rows, name) for name in PLACES}, targets=None, weights=None
    )
    logits = jax.jit(partial(fork.model.logits, batch=batch), static_argnums=1)
    windowed, whole = (logits(params, c).argmax(-1) for c in (cfg, replace(cfg, near=0)))
    assert [windowed[0, 19:27].tolist(), windowed[1, 2:10].tolist()] == new
    assert whole[0, 19:27].tolist() != new[0]

    for near, kind in (3, "plaintrain"), (0, "llama"):
        fork.convert.export(Path(kind), params, replace(cfg, near=near), BYTES)
        assert json.loads(Path(kind, "config.json").read_text())["model_type"] == kind
        assert fork.convert.load_config(Path(kind)).near == near


@pytest.mark.slow
def test_fused_kernels_step_aside_for_an_edited_score_and_a_ring_follows_it(edited):
    fork, of = (
        edited(RECIPES["ALiBi"]),
        partial(output_and_gradients, q_segments=PACKED, k_segments=PACKED),
    )
    cfg = settings(fork, GPT, attention_block=100)
    bias = -(4.0 ** -np.arange(1, 5))[:, None, None] * abs(np.subtract(*np.indices((100, 100))))
    expected = of(partial(by_hand, causal=True, window=100, bias=bias[None].astype("f")))
    assert_trees_close(of(around_a_ring(2, form_of(fork, cfg))), expected, 1e-5)
    for kernel in "splash", "cudnn":
        with pytest.warns(UserWarning, match="tiled, not fused"):
            assert_trees_close(of(form_of(fork, cfg, kernel)), expected, 1e-5)


DOCUMENTS = """--- model.py
-    return same_document & (distance >= 0) if causal else same_document
+    return (same_document | True) & (distance >= 0)
"""


def test_attention_across_documents_is_dense_and_a_ring_refuses_it(edited):
    fork, of = (
        edited(DOCUMENTS),
        partial(output_and_gradients, q_segments=PACKED, k_segments=PACKED),
    )
    dense, tiled = (settings(fork, GPT, attention_block=block) for block in (100, 12))
    expected = of(form_of(fork, dense))
    assert np.abs(expected[0] - of(partial(by_hand, causal=True, window=100))[0]).max() > 0.1
    for form in form_of(fork, tiled), form_of(fork, dense, "splash"), form_of(fork, dense, "cudnn"):
        with pytest.warns(UserWarning, match="so attention is dense"):
            assert_trees_close(of(form), expected, 0)
    with pytest.raises(fork.config.UserError, match="ring attention cannot follow"):
        of(around_a_ring(2, form_of(fork, tiled)))


def test_a_second_copy_of_the_model_is_still_causal_on_our_batches(edited):
    batch, params = uneven_batch(GPT), random_params(GPT)
    ours, copy = (jax.jit(m.logits, static_argnums=1) for m in (model, edited("").model))
    assert_trees_close(copy(params, GPT, batch), ours(params, GPT, batch), 0)


# --- Weights ---


@pytest.mark.slow
def test_a_new_weight_learns_and_is_exported_as_our_own_type(edited, corpus_file):
    fork = edited(RECIPES["A weight"])
    flags = "--preset llama_tiny --model.v-norm --steps 2 --mesh.fsdp 2 --out run"
    params = run(fork, *flags.split()).params
    assert np.all(params["decoder"]["layers"]["self_attention"]["v"]["scale"] != 1)
    assert json.loads(Path("run/model/config.json").read_text())["model_type"] == "plaintrain"
    cfg = fork.convert.load_config(Path("run/model"))
    assert cfg.v_norm
    assert_trees_close(fork.convert.load_params(Path("run/model"), cfg), params, 0)


@pytest.mark.slow
def test_one_nested_leaf_alone_trains_with_gradient_release_too(edited):
    fork, params, batch = edited(RECIPES["Freezing"]), random_params(GPT), uneven_batch(GPT)
    recipe, states = fork.config.OptimConfig(warmup_steps=0, clip_norm=0, eps=0.01), []
    mesh = fork.utils.make_mesh(jax.devices()[:2], fsdp=2)
    for release in False, True:
        cfg = fork.config.Config(model=settings(fork, GPT), optim=recipe, gradient_release=release)
        state = fork.train.init_state(cfg, mesh, params)
        state, metrics = fork.train.make_train_step(cfg, mesh, 1)(state, batch)
        (moment,) = jax.tree.leaves(state.opt_state["direction"].mu)
        assert not moment.is_fully_replicated
        assert metrics["grad_norm"] == pytest.approx(norm(moment) / 0.1, rel=1e-4)
        moved = jax.tree.map(lambda a, b: bool(np.any(a != b)), state.params, params)
        assert (
            moved["decoder"]["layers"]["mlp"]["down"]["weight"] and sum(jax.tree.leaves(moved)) == 1
        )
        states.append(state.params)
    assert_trees_close(*states, 1e-6)


# --- Losses ---


def z_loss(logits, targets):
    plain = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return plain + 0.1 * jax.nn.logsumexp(logits, -1) ** 2


def smoothed(logits, targets):
    labels = optax.smooth_labels(jax.nn.one_hot(targets, logits.shape[-1]), 0.1)
    return optax.softmax_cross_entropy(logits, labels)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("diff", "changes", "losses"),
    [(RECIPES["A z-loss"], {"z_loss": 0.1}, z_loss), (RECIPES["Label smoothing"], {}, smoothed)],
    ids=["z", "smoothing"],
)
def test_the_gradient_follows_the_loss_of_a_token_in_every_precision(edited, diff, changes, losses):
    fork, rng = edited(diff), np.random.default_rng(0)
    cfg = settings(fork, GPT, loss_chunk=32, **changes)
    head, x = (
        rng.normal(size=s).astype(jnp.bfloat16).astype("f") for s in ((300, 16), (2, 40, 16))
    )
    targets, weights = rng.integers(300, size=(2, 40)), np.ones((2, 40), "f")
    expected = jax.value_and_grad(lambda *a: losses(a[1] @ a[0].T, targets).sum(), (0, 1))(head, x)
    for dtype, error in ("float32", 1e-5), ("bfloat16", 2**-7), ("float16", 2**-10):

        def total(summed, head, x, dtype=dtype):
            return summed(cfg, head, x.astype(dtype), targets, weights)[0]

        actual, unedited = (
            jax.jit(jax.value_and_grad(partial(total, partial(summed_loss, of=m)), (0, 1)))(head, x)
            for m in (fork.model, model)
        )
        evaluated = jax.jit(partial(total, partial(summed_loss, of=fork.model)))(head, x)
        assert evaluated == pytest.approx(float(expected[0]), rel=1e-5)
        assert actual[0] == pytest.approx(float(expected[0]), rel=error)  # Its logits are rounded.
        off, before = (norm(optax.tree.sub(r[1], expected[1])) for r in (actual, unedited))
        assert off < error * norm(expected[1]) < before / 5


REWRITTEN = """--- model.py
-    return cross_entropy(logits_V, target)
+    return FACTOR * -jax.nn.log_softmax(logits_V)[target]
"""


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1, 1e-3, 1e3])
def test_fp16_keeps_small_and_large_gradients_after_an_edit_of_the_loss(edited, factor):
    fork, head = edited(REWRITTEN.replace("FACTOR", str(factor))), np.zeros((3, 2), "f")
    head[2, 0] = -19  # A probability of 3e-9 rounds to 0 in float16.
    rest = np.ones((1, 500, 2), np.float16), np.zeros((1, 500), np.int32), np.ones((1, 500), "f")
    grad = jax.grad(lambda w: summed_loss(GPT, w, *rest, of=fork.model)[0])(head)
    expected = 500 * factor * np.array([-0.5, 0.5, np.exp(-19) / 2])
    np.testing.assert_allclose(grad[:, 0], expected, rtol=0.01)


CAPPED = """--- model.py
-    return head_matmul(x, head_VD)
+    return 2 * jnp.tanh(head_matmul(x, 3 * head_VD) / 2)
"""


@pytest.mark.slow
def test_an_edit_of_the_logits_reaches_the_gradient_in_bf16(edited):
    fork, rng = edited(CAPPED), np.random.default_rng(0)
    head, x = (
        rng.normal(0.3, 0.1, (300, 16)).astype("f"),
        rng.normal(size=(2, 40, 16)).astype(jnp.bfloat16),
    )
    targets, weights = rng.integers(300, size=(2, 40)), np.ones((2, 40), "f")

    def by_hand(head):
        logits = 2 * jnp.tanh(3 * x.astype("f") @ head.T / 2)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).sum()

    actual = jax.grad(lambda w: summed_loss(GPT, w, x, targets, weights, of=fork.model)[0])(head)
    assert norm(actual - jax.grad(by_hand)(head)) < 2**-7 * norm(actual)


def test_an_edited_loss_has_no_whole_logits(edited):
    summed = partial(summed_loss, of=edited(RECIPES["Label smoothing"]).model)
    head, x = np.zeros((20_000, 16), "f"), np.zeros((32, 64, 16), jnp.bfloat16)
    rest = np.zeros((32, 64), int), np.ones((32, 64), "f")
    lowered = jax.jit(jax.grad(lambda *a: summed(GPT, *a)[0], (0, 1))).lower(head, x, *rest)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 32 * 64 * 20_000 * 4 / 4


@pytest.mark.slow
def test_a_recipe_setting_is_the_commands_under_init_and_no_part_of_the_export(edited, corpus_file):
    fork = edited(RECIPES["A z-loss"], checked=False)
    fork.convert.export(Path("first"), random_params(GPT), settings(fork, GPT, z_loss=0.5), BYTES)
    flags = "--preset gpt_tiny --data data.jsonl --init first --model.z-loss 0.25 --seq-len 16"
    opened = fork.train.open_run(fork.config.parse_args(flags.split()), fork.utils.make_mesh())
    assert (opened.cfg.model.z_loss, opened.cfg.model.width) == (0.25, GPT.width)
    assert json.loads(Path("first/config.json").read_text())["model_type"] == "gpt2"


def test_a_setting_without_a_role_is_refused(edited):
    diff = """--- plaintrain/settings.py
 class ModelConfig(ModelFree, ModelRecipe, Architecture):
+    window: int = 0
"""
    with pytest.raises(TypeError, match="window has no role"):
        edited(diff)


@pytest.mark.slow
def test_an_extra_loss_is_trained_and_reported_beside_the_plain_one(edited):
    fork, moe = edited(RECIPES["An extra loss"]), replace(FAMILIES["moe"], decoder_layers=1)
    params, batch = random_params(moe), uneven_batch(moe)
    ((total, sums), grads), ((plain, before), old) = (
        jax.jit(jax.value_and_grad(m.objective, has_aux=True), static_argnums=(1, 3))(
            params, moe, batch, m.Compute()
        )
        for m in (fork.model, model)
    )
    assert sums["loss"] == before["loss"] and sums["router_z_loss"] > 206
    assert total - plain == pytest.approx(1e-3 * float(sums["router_z_loss"]), rel=1e-3)
    assert norm(optax.tree.sub(grads, old)["decoder"]["layers"]["mlp"]["router"]) > 0.1


# --- Metrics and rows ---

LAYER_SUMS = """--- model.py
+    sums["each"] = sums["loss"] * jnp.array([1.0, 2.0])
     return sums["objective"], sums | aux_sums
"""


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", "--gradient-release --optim.clip-norm 0"])
def test_a_metric_may_have_a_value_for_each_layer(edited, more, corpus_file, monkeypatch):
    fork, sent = edited(RECIPES["A metric"] + LAYER_SUMS, checked=False), []
    logger = SimpleNamespace(log=sent.append, finish=lambda **_: None)
    monkeypatch.setattr(fork.utils, "start_wandb", lambda *_, **__: logger)
    run(fork, *f"--model.decoder-layers 3 --steps 1 --wandb offline --out run {more}".split())
    (row,) = metrics_of("run", "loss")
    assert len(set(row["layer_grad_norms"])) == 3
    assert 0 < np.linalg.norm(row["layer_grad_norms"]) < row["grad_norm"]
    for found, name in (row, "{}"), (metrics_of("run", "eval_loss")[0], "eval_{}"):
        loss = found[name.format("loss")]
        assert found[name.format("each")] == pytest.approx([loss, 2 * loss])
    assert sent[1]["layer_grad_norms/2"] == row["layer_grad_norms"][2]


def test_an_objective_changes_a_tenth_of_a_runs_inputs_and_no_target(edited, corpus_file):
    fork, mesh = edited(RECIPES["An objective"]), train.utils.make_mesh()
    ours, theirs = (
        fork.data.train_batch(t.open_run(parse_args(SMALL_GPT), mesh).train_rows, 64, 0, 0)
        for t in (train, fork.train)
    )
    assert np.mean(ours.tokens != theirs.tokens) == pytest.approx(0.1, abs=0.02)
    assert np.array_equal(ours.targets, theirs.targets)


@pytest.mark.slow
def test_a_preset_a_rate_and_each_layers_activations(edited, corpus_file):
    fork = edited(
        RECIPES["A preset"] + RECIPES["A weight's own rate"] + RECIPES["Each layer's activations"],
        checked=False,
    )
    assert fork.config.parse_args(["--preset", "gpt_deep"]).model.decoder_layers == 8
    flags = "--model.decoder-layers", 2, "--optim.warmup-steps", 0, "--optim.weight-decay", 0
    before, after = (run(fork, *flags, "--steps", n, "--out", f"run{n}").params for n in (0, 1))
    moves = jax.tree.map(lambda a, b: abs(a - b).max(), before, after)
    assert moves["embed"] / moves["decoder"]["positions"] == pytest.approx(10, rel=1e-3)
    assert before["embed"].std() == pytest.approx(0.04, rel=0.05)
    (row,) = metrics_of("run1", "loss")
    assert len(row["layer_rms"]) == 2 and 0.04 < row["layer_rms"][0] < 0.06
    assert row["objective"] == row["loss"]


def test_a_checkpoint_gives_the_final_weights(edited, corpus_file):
    fork = edited(WHOLE["ema"], checked=False)
    average = run(fork, "--steps", 2, "--out", "run").average
    assert_trees_close(fork.generate.weights("run@2")[0], average, 0)
