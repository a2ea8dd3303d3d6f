"""Edits as researchers write them: each gives the right result, a fallback or a clear error."""

import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import convert
import generate
import model
import train
from config import PRESETS, UserError, parse_args
from helpers import (
    BYTES,
    FAMILIES,
    SMALL_GPT,
    assert_trees_close,
    decoder_batch,
    metrics_of,
    random_params,
    run_gpt,
    snapshot,
)
from plaintrain import edits, fingerprint
from plaintrain.runs import comparisons
from test_extending import RECIPES, run, settings

pytestmark = pytest.mark.usefixtures("corpus_file")
LLAMA = FAMILIES["llama"]

SINKS = """--- model.py
     probs_BHTS = jax.nn.softmax(scores_BHTS).astype(v_BHSK.dtype)
+    probs_BHTS *= jax.nn.sigmoid(jax.nn.logsumexp(scores_BHTS, -1, keepdims=True) - 1)
"""
ALIBI_BY_ARANGE = """--- model.py
     scores_BHTS = score(cfg, scores_BHTS, heads_H[:, None, None], distance_TS)
+    T, S = scores_BHTS.shape[-2:]
+    scores_BHTS -= 0.5 * abs(jnp.arange(T)[:, None] - jnp.arange(S))
"""
TOKEN_SHIFT = """--- model.py
+    h_BTD += 0.5 * jnp.where(batch.positions[..., None] > 0, jnp.roll(h_BTD, 1, 1), 0)
     with jax.named_scope("mlp"):
"""
SECOND_HEAD = """--- model.py
     table: Params = {"embed": param("VD", "embedding")}
+    table["head2"] = param("VD", "embedding")
--- model.py
+    same_BT = batch.segments == jnp.roll(batch.segments, -1, 1)
+    ahead = jnp.roll(batch.targets, -1, 1), (batch.weights * same_BT).at[:, -1].set(0)
+    sums["objective"] += 0.3 * chunked_loss(params["head2"], x_BTD, *ahead)["objective"]
     sums["objective"] += extra
"""
EMBEDDING_SKIP = """--- model.py
         seeds = fold(seeds_B, number + 1)
+        x_BTD = x_BTD + 0.5 * x0_BTD
--- model.py
-    x_BTD = embed(params, cfg, batch, seeds_B, compute)
+    x_BTD = x0_BTD = embed(params, cfg, batch, seeds_B, compute)
"""
SCALARS = """--- model.py
     block = {"self_attention": heads, "mlp": feed_forward | {"norm": gains}}
+    block["skip"] = ParamSpec((), "scale", "")
--- model.py
     table: Params = {"embed": param("VD", "embedding")}
+    table["temperature"] = ParamSpec((), "scale", "")
--- model.py
+    x_BTD *= w["skip"].astype(x_BTD.dtype)
+    aux["rms"] = AuxLoss(None, jnp.sqrt(jnp.mean(jnp.float32(x_BTD) ** 2)))
     return x_BTD, aux, cache
"""
CLIP = """--- model.py
-    y_BTHK = linear(w, x_BTD, (-1, cfg.head_size))
+    y_BTHK = linear(w, x_BTD, (-1, cfg.head_size)).clip(-LIMIT, LIMIT)
"""
WINDOW = """--- model.py
+    visible_BTS &= distance_TS < 128
     scores_BHTS = score(cfg, scores_BHTS, heads_H[:, None, None], distance_TS)
"""
ONLY_UNFUSED = """--- model.py
+    if compute.kernel == "xla":
+        arrays = (2 * arrays[0], *arrays[1:])
     q_BTHK, k_BSGK, v_BSGK, q_segments_BT, k_segments_BS = arrays
"""
OTHER_WEIGHTS = """--- model.py
-    block = {"self_attention": heads, "mlp": feed_forward | {"norm": gains}}
+    block = {"self_attention": heads, "mlp": feed_forward}
--- model.py
     table: Params = {"embed": param("VD", "embedding")}
+    table["unused"] = param("DD", "matrix")
--- model.py
-    h_BTD = pre_norm(w["mlp"], cfg, x_BTD)
     with jax.named_scope("mlp"):
"""
# Each with the flags at which it takes effect.
SUBTLE = {
    "soft cap in the loss": (
        """--- model.py
-    logits_CV = project(cfg, head_VD, x_CD)
+    logits_CV = 30 * jnp.tanh(project(cfg, head_VD, x_CD) / 30)
""",
        {},
    ),
    "no RoPE in every fourth layer": (
        """--- model.py
-        x_BTD, aux, cache = block(w, cfg, x_BTD, batch, memory_BSD, seeds, compute, cache)
+        own = replace(batch, positions=batch.positions * (number % 4 != 3))
+        x_BTD, aux, cache = block(w, cfg, x_BTD, own, memory_BSD, seeds, compute, cache)
""",
        {"decoder_layers": 4},
    ),
    "partial RoPE": (
        """--- model.py
+    frequencies = frequencies * (np.arange(len(frequencies)) < 24)
     angles = jnp.float32(positions_BT[:, :, None, None]) * frequencies.astype(np.float32)
""",
        {"head_width": 64},
    ),
    "window": (WINDOW, {"max_positions": 256}),
    "clip": (CLIP.replace("LIMIT", "8"), {}),
}


def opened(fork, *flags):
    return fork.train.open_run(fork.config.parse_args([*SMALL_GPT, *map(str, flags)]))


def exported_type(folder):
    return json.loads(Path(folder, "config.json").read_text())["model_type"]


# --- Unedited code ---


@pytest.mark.slow
def test_the_recorded_hash_is_that_of_this_code():
    """In a fork with edits, this fails by design. Maintainers copy the new hash to RELEASED."""
    assert edits.version() == edits.RELEASED


@pytest.mark.slow
def test_unedited_code_pays_nothing(monkeypatch):
    monkeypatch.setattr(edits, "RELEASED", edits.version())
    monkeypatch.setattr(comparisons, "random_params", None)
    monkeypatch.setattr(fingerprint, "_by_this_code", None)
    run_gpt("--steps", 1, "--out", "run")
    assert generate.complete(generate.load("run@1"), ["a"]) == generate.complete(
        generate.load("run"), ["a"]
    )


ARCHITECTURES = {
    **{name: PRESETS[name].model for name in ("bart_large", "bart_fast", "gpt_fast", "moe_tiny")},
    "80 layers": replace(PRESETS["llama_70b"].model, head_width=16, window=4096),
    "yarn": replace(LLAMA, rope_scaling="yarn", rope_factor=4, rope_high_turns=32),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_model_py_has_the_fingerprint_of_the_reference(name):
    cfg = fingerprint._architecture(ARCHITECTURES[name])
    computed = fingerprint._fingerprint(cfg, "computed by model.py")
    np.testing.assert_allclose(
        computed, fingerprint.of_transformers(cfg), atol=fingerprint._TOLERANCE / 4
    )


def test_the_probe_is_the_one_that_stored_fingerprints_were_made_with():
    values = [
        fingerprint.of_transformers(PRESETS[name].model) for name in ("bart_tiny", "moe_tiny")
    ]
    assert [sum(each) for each in values] == pytest.approx([3097.354, 1044.927], abs=2e-3)


def test_a_program_that_replaces_a_function_counts_as_an_edit(monkeypatch):
    monkeypatch.setattr(model, "score", lambda cfg, product, *_: 2 * product)
    assert edits.is_edited() and convert.exported_type(LLAMA) == "plaintrain"


# --- The fast paths ---


@pytest.mark.slow
@pytest.mark.parametrize(
    ("diff", "flags"),
    [
        (WINDOW, ["--seq-len", 512, "--model.max-positions", 512]),
        (ONLY_UNFUSED, ["--attention", "splash"]),
    ],
    ids=["tiles", "splash"],
)
def test_attention_that_skips_an_edit_falls_back_to_dense_and_is_checked_once(
    edited, diff, flags, capsys
):
    fork = edited(diff)
    for checks in 1, 0:
        cfg = opened(fork, *flags).cfg
        output = capsys.readouterr().out
        assert output.count("is compared with") == checks and "uses dense attention" in output
        assert cfg.attention == "xla" and cfg.model.attention_block > 10**6


@pytest.mark.slow
def test_a_run_with_dense_attention_records_what_was_asked_and_gives_the_dense_loss(edited):
    fork = edited(SINKS)
    run(fork, "--steps", 1, "--out", "dense")
    run(fork, "--steps", 1, "--out", "tiles", "--model.attention-block", 16)
    assert metrics_of("tiles")[-1] == metrics_of("dense")[-1]
    assert parse_args(["--out", "tiles"]).model.attention_block == 16


@pytest.mark.slow
@pytest.mark.parametrize(
    ("diff", "flag"),
    [(SECOND_HEAD, "--mesh.tensor"), (TOKEN_SHIFT, "--mesh.seq"), (SINKS, "--mesh.seq")],
    ids=["second head", "token shift", "sinks"],
)
def test_an_edit_that_a_mesh_would_change_stops_the_run(edited, diff, flag):
    fork = edited(diff)
    with pytest.raises(fork.config.UserError, match=f"gradients: with {flag} 2.*the gradient of"):
        opened(fork, flag, 2)
    assert not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "diff", [RECIPES["State from layer to layer"], EMBEDDING_SKIP], ids=["carry", "closure"]
)
def test_state_between_layers_passes_with_gradient_release_and_the_kv_cache(edited, diff, capsys):
    flags = "--gradient-release", "--optim.clip-norm", 0, "--model.decoder-layers", 3
    opened(edited(diff), *flags, "--mesh.fsdp", 2, "--steps", 100)
    output = capsys.readouterr()
    assert "is compared with" in output.out and "Warning" not in output.out + output.err


@pytest.mark.slow
@pytest.mark.parametrize("diff", [ALIBI_BY_ARANGE, TOKEN_SHIFT], ids=["alibi", "token shift"])
def test_generation_is_right_after_an_edit_that_breaks_the_kv_cache(edited, diff, capsys):
    fork = edited(diff)
    net, params = settings(fork, LLAMA), random_params(LLAMA)
    prompts = [[*range(5, 25)], [7, 8, 9]]
    new = fork.generate.generate_ids(params, net, generate.Decoding(max_new_tokens=12), prompts)
    assert capsys.readouterr().err.count("the KV cache gives other logits") == 1
    batch = decoder_batch([[[*p, *n, 0]] for p, n in zip(prompts, new, strict=True)], 32)
    best = jax.jit(fork.model.logits, static_argnums=1)(params, net, batch).argmax(-1)
    assert [best[0, 19:31].tolist(), best[1, 2:14].tolist()] == new


@pytest.mark.slow
def test_beam_search_gives_the_same_tokens_without_the_cache(monkeypatch):
    net, prompts = FAMILIES["bart"], [[*range(5, 25)], [7, 8, 9]]
    arguments = random_params(net), net, generate.Decoding(max_new_tokens=8, beams=3, eos=(2,))
    expected = generate.generate_ids(*arguments, prompts)
    monkeypatch.setattr(generate.edit_checks, "kv_cache_agrees", lambda _: False)
    assert generate.generate_ids(*arguments, prompts) == expected


@pytest.mark.slow
def test_scalar_parameters_are_exported_and_a_scalar_metric_is_logged_for_each_layer(edited):
    fork = edited(SCALARS)
    params = run(fork, "--model.decoder-layers", 3, "--steps", 1, "--out", "run").params
    assert_trees_close(fork.generate.weights("run")[0], params, 0)
    (row,) = metrics_of("run", "loss")
    assert len(set(row["rms"])) == 3 and all(0.01 < rms < 0.1 for rms in row["rms"])


# --- Exports and loading ---


@pytest.mark.parametrize("name", SUBTLE)
def test_an_edit_that_a_small_probe_would_miss_is_not_exported_as_llama(edited, name):
    diff, changes = SUBTLE[name]
    fork, net = edited(diff), replace(LLAMA, **changes)
    fork.convert.export(Path("model"), random_params(net), settings(fork, net), BYTES)
    assert exported_type("model") == "plaintrain"
    assert fork.convert.load_config(Path("model")).decoder_layers == net.decoder_layers
    with pytest.raises(UserError, match="computes different logits"):
        convert.load_config(Path("model"))


@pytest.mark.slow
def test_a_parallel_block_without_a_second_norm_exports_and_loads(edited):
    fork = edited(OTHER_WEIGHTS)
    net = settings(fork, LLAMA)
    params = fork.model.init_params(net, jax.random.key(0))
    fork.convert.export(Path("model"), params, net, BYTES)
    assert exported_type("model") == "plaintrain"
    assert_trees_close(fork.generate.weights("model")[0], params, 0)


@pytest.mark.slow
def test_an_edit_in_a_file_of_its_own_changes_the_version(edited):
    diff = "--- model.py\n+from capped import head_matmul\n from plaintrain import trees\n"
    versions = {edits.version()}
    for cap in 30, 50:
        source = f"def head_matmul(x, head): return (x @ head.T).clip(-{cap}, {cap})"
        versions.add(edited(diff, {"capped.py": source}).convert.edits.version())
    assert len(versions) == 3


@pytest.mark.slow
def test_on_request_old_weights_load_beside_a_new_one(edited, monkeypatch, capsys):
    params = random_params(LLAMA)
    convert.export(Path("model"), params, LLAMA, BYTES)
    monkeypatch.setenv("PLAINTRAIN_NEW_ARCHITECTURE", "1")
    loaded = edited(RECIPES["Gated attention"]).generate.weights("model")[0]
    gate = loaded["decoder"]["layers"]["self_attention"].pop("gate")
    assert gate["weight"].std() == pytest.approx(LLAMA.init_std, rel=0.1)
    assert "self_attention.gate.weight, so that weight is freshly" in capsys.readouterr().err
    assert_trees_close(loaded, params, 0)


@pytest.mark.slow
def test_the_trained_weights_decide_the_type_of_an_export(edited):
    fork, params = edited(CLIP.replace("LIMIT", "500")), random_params(LLAMA)
    fork.convert.export(Path("small"), params, settings(fork, LLAMA), BYTES)
    params["decoder"]["layers"]["self_attention"]["v"]["weight"] *= 1000
    fork.convert.export(Path("large"), params, settings(fork, LLAMA), BYTES)
    assert (exported_type("small"), exported_type("large")) == ("llama", "plaintrain")
    with pytest.raises(UserError, match="computes different logits"):
        convert.load_config(Path("large"))


def ways_to_load(train, generate):
    """Return functions that each load the run in the folder "run"."""

    def start(*flags):
        return lambda: train.train(train.parse_flags([*flags, "--steps", "2"], "", {})[0])

    return [
        start("--out", "run"),
        start("--branch", "run", "--out", "branch"),
        start(*SMALL_GPT, "--init", "run", "--out", "from-model"),
        start(*SMALL_GPT, "--init", "run@1", "--out", "from-step"),
        lambda: generate.load("run"),
        lambda: generate.load("run@1"),
    ]


@pytest.mark.slow
def test_unedited_code_does_not_load_a_run_of_edited_code(edited):
    run(edited(RECIPES["ALiBi"], checked=False), "--steps", 1, "--out", "run")
    before = snapshot("run")
    for load in ways_to_load(train, generate):
        with pytest.raises(UserError, match=r"different logits.*PLAINTRAIN_NEW_ARCHITECTURE=1"):
            load()
    assert snapshot("run") == before


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", RECIPES["ALiBi"]], ids=["unedited", "another edit"])
def test_edited_code_loads_other_weights_only_on_request(edited, first, monkeypatch):
    run(edited(first, checked=False), "--steps", 1, "--out", "run")
    fork = edited(RECIPES["A cap on the logits"], checked=False)
    loads = ways_to_load(fork.train, fork.generate)
    for load in loads:
        with pytest.raises(fork.config.UserError, match="computes different logits"):
            load()
    with monkeypatch.context() as patch:
        patch.setenv("PLAINTRAIN_NEW_ARCHITECTURE", "1")
        assert loads[2]().step == 2
    assert loads[2]().step == 2  # The new run is this code's own, so it resumes.
    assert exported_type("from-model/model") == "plaintrain"


@pytest.mark.slow
def test_a_run_resumes_after_a_harmless_edit(edited):
    run_gpt("--steps", 1, "--out", "run")
    fork = edited(RECIPES["A metric"] + RECIPES["Each layer's activations"] + RECIPES["A z-loss"])
    assert run(fork, "--steps", 2, "--out", "run").step == 2
    assert exported_type("run/model") == "gpt2"
