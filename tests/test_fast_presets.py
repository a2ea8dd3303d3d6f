"""The fast presets. How quickly they learn is for benchmarks/recipes.py to show."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import convert
import data
import generate
import model
import utils
from config import PRESETS, Config, UserError, parse_args
from helpers import (
    BYTES,
    assert_trees_close,
    batch_of,
    corpus_of,
    count_params,
    prose,
    random_document,
    random_params,
)
from plaintrain.hf import families
from plaintrain.search import Decoding
from test_mesh import on_a_mesh, without_a_mesh

PLAIN = {"bart_fast": "bart_base", "gpt_fast": "gpt2_small"}
PLAIN |= {"bart_fast_tiny": "bart_tiny", "gpt_fast_tiny": "gpt_tiny"}
_SIZES = {"vocab_size": BYTES.vocab_size, "width": 32, "mlp_width": 48, "decoder_layers": 1}
BART = replace(PRESETS["bart_fast_tiny"].model, **_SIZES, encoder_layers=1)
GPT = replace(PRESETS["gpt_fast_tiny"].model, **_SIZES)
logits = jax.jit(model.logits, static_argnums=1)


@pytest.mark.parametrize("name", PLAIN)
def test_a_fast_preset_has_the_size_the_batch_and_the_data_of_its_plain_one(name):
    fast, plain = PRESETS[name], PRESETS[PLAIN[name]]
    sizes = [replace(c.model, vocab_size=c.model.vocab_size or 1024) for c in (fast, plain)]
    assert count_params(sizes[0]) <= 1.1 * count_params(sizes[1])
    differing = {key for key in vars(fast) if getattr(fast, key) != getattr(plain, key)}
    lengths = {"steps", "epochs", "tokens", "eval_every"}
    assert differing - lengths <= {"preset", "model", "optim", "pack"}
    assert families.model_type(fast.model) == ("qwen3" if "gpt" in name else "plaintrain")


@pytest.mark.parametrize("preset", ["bart_fast", "bart_fast_tiny"])
def test_rows_are_99_percent_full_and_held_out_rows_are_as_before(preset):
    cfg, corpus = PRESETS[preset], corpus_of(documents := prose(300))
    rows = data.text_rows(cfg, corpus, BYTES, whole=False)
    batch = data.stack_rows([data.eval_row(rows, n) for n in range(rows.count)])
    assert batch.weights[:-1].mean() >= 0.99
    assert BYTES.backend.decode(batch.targets.ravel().tolist()) == "".join(documents)

    both = (data.text_rows(c, corpus, BYTES, whole=True) for c in (cfg, PRESETS[PLAIN[preset]]))
    assert_trees_close(*(list(data.eval_batches(rows, 64)) for rows in both), 0)


def test_a_shifted_key_is_that_of_the_place_before_within_its_document():
    w = jax.tree.map(lambda w: w[0], random_params(BART)["decoder"]["layers"]["cross_attention"])
    source = data.stack_rows([data.pack([[7, 7, 7], [7, 7]], 5, 0)])
    memory = np.random.default_rng(0).normal(size=(1, 5, 32)).astype(np.float32)
    rows, cache = SimpleNamespace(source=source, segments=source.segments), model.Cache(*[0] * 4)
    (k, v), shifted = (
        model.cross_attention(w, cfg, memory, rows, memory, model.Compute(), cache)[1].source
        for cfg in (replace(BART, shifted_keys=False), BART)
    )
    assert_trees_close(shifted, (k[:, :, [0, 0, 1, 3, 3]], v), 1e-6)
    with pytest.raises(UserError, match="shifted-keys needs an encoder"):
        replace(BART, encoder_layers=0)


@pytest.mark.slow
def test_an_export_with_shifted_keys_generates_what_its_logits_say():
    params = random_params(BART)
    convert.export(Path("model"), params, BART, BYTES)
    loaded, rng = generate.load("model"), np.random.default_rng(0)
    sources = [random_document(rng, length) for length in (5, 19)]
    decoding = Decoding(eos=(BYTES.eos,), max_new_tokens=12)
    outputs = generate.generate_ids(loaded.params, loaded.cfg, decoding, sources)

    batch = batch_of([list(zip(sources, outputs, strict=True))], 24)  # Both share a row here.
    assert logits(params, BART, batch).argmax(-1)[0].tolist() == outputs[0] + outputs[1]
    unshifted = logits(params, replace(BART, shifted_keys=False), batch)
    assert unshifted.argmax(-1)[0].tolist() != outputs[0] + outputs[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cfg", "mesh"),
    [(BART, {"fsdp": 2, "tensor": 2}), (GPT, {"fsdp": 2, "seq": 2})],
    ids=["bart", "gpt"],
)
def test_gradients_are_the_same_on_a_mesh_with_fused_attention(cfg, mesh):
    mesh = utils.make_mesh(jax.devices()[:4], **mesh)
    result = on_a_mesh(Config(model=cfg, attention="splash"), mesh)
    assert_trees_close(result, without_a_mesh(cfg), 1e-5)


def test_a_full_rows_end_does_not_follow_from_its_length():
    rows = data.text_rows(
        PRESETS["bart_fast_tiny"], corpus_of([" ".join(prose(200))]), BYTES, False
    )
    batch = data.stack_rows([data.eval_row(rows, n) for n in range(rows.count)])
    assert len(set(batch.positions[batch.targets == BYTES.eos].tolist())) > 40


def test_adamw_keeps_a_fast_presets_schedule():
    cfg = parse_args(["--preset", "gpt_fast_tiny", "--optim.name", "adamw"])
    assert cfg.optim == replace(PRESETS["gpt_fast_tiny"].optim, name="adamw")
