"""transformers is the reference: same logits, same gradients, and folders that go both ways."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

import convert
import model
from config import UserError
from helpers import (
    BYTES,
    MODEL,
    assert_trees_close,
    batch_of,
    mean_loss_and_grads,
    metrics_of,
    random_document,
    random_params,
    run_small,
    write_jsonl,
)
from plaintrain.inputs.tokenizer import load_tokenizer, save_tokenizer, train_bpe

Bart = transformers.BartForConditionalGeneration


def tensors_of(params, cfg):
    convert.export(Path("tensors"), params, cfg, BYTES)
    return safetensors.numpy.load_file("tensors/model.safetensors")


def random_bart(**changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": BYTES.vocab_size, "d_model": 32, "max_position_embeddings": 64}
    for side, layers in (("encoder", 2), ("decoder", 3)):
        sizes |= {f"{side}_layers": layers, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}
    bart = Bart(transformers.BartConfig(**sizes | changes)).eval()
    with torch.no_grad():
        for parameter in bart.parameters():  # Biases and gains too.
            parameter.add_(0.2 * torch.randn_like(parameter))
    return bart


def their_output(bart, pairs):
    """transformers pads, masks and shifts these pairs by its own rules."""

    def padded(rows, fill):
        rows = list(map(torch.tensor, rows))
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=fill)

    sources, targets = zip(*pairs, strict=True)
    inputs, labels = padded(sources, 1), padded(targets, -100)
    output = bart(input_ids=inputs, attention_mask=inputs != 1, labels=labels)
    return output.loss, output.logits[labels != -100].detach().numpy()


def our_logits(params, cfg, batch):
    return jax.jit(model.logits, static_argnums=1)(params, cfg, batch)[batch.weights > 0]


def random_pairs():
    rng = np.random.default_rng(0)
    lengths = [(9, 14), (17, 6), (4, 20), (30, 31)]
    return [(random_document(rng, s), random_document(rng, t)) for s, t in lengths]


def load(folder):
    cfg = convert.load_config(folder)
    return convert.load_params(folder, cfg), cfg


def test_logits_and_gradients_match_on_random_weights(tmp_path):
    bart, pairs = random_bart(), random_pairs()
    bart.save_pretrained(tmp_path)
    params, cfg = load(tmp_path)
    batch = batch_of([pairs[:3], pairs[3:]], 48)

    their_loss, their_logits = their_output(bart, pairs)
    np.testing.assert_allclose(our_logits(params, cfg, batch), their_logits, rtol=0, atol=1e-4)

    their_loss.backward()
    loss, grads = mean_loss_and_grads(params, cfg, batch)
    assert loss == pytest.approx(their_loss.item(), abs=1e-5)
    ours = tensors_of(grads, cfg)
    del ours["final_logits_bias"]
    theirs = {name: parameter.grad.numpy() for name, parameter in bart.named_parameters()}
    assert_trees_close(ours, theirs, 1e-5)


@pytest.mark.slow
def test_logits_match_on_bart_base(bart_base):
    theirs = transformers.AutoTokenizer.from_pretrained(bart_base)
    texts = [
        ("The capital of France <mask> Paris.", "The capital of France is Paris."),
        ("Rain fell. <mask> the river rose über night.", "Rain fell. Then the river rose."),
    ]
    pairs = [(theirs(source).input_ids, theirs(target).input_ids) for source, target in texts]
    tokenizer = load_tokenizer(str(bart_base))
    assert (tokenizer.vocab_size, tokenizer.mask) == (50265, theirs.mask_token_id)
    assert tokenizer.backend.encode(texts[0][1]).ids == pairs[0][1][1:-1]

    _, expected = their_output(Bart.from_pretrained(bart_base).eval(), pairs)
    actual = our_logits(*load(bart_base), batch_of([pairs], 32, tokenizer))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_trained_model_loads_in_transformers_with_the_same_logits(corpus_file, tmp_path):
    state = run_small("--steps", 3, "--out", "run")
    bart, report = Bart.from_pretrained("run/model", output_loading_info=True)
    assert not any(report.values()), report

    pairs, cfg = random_pairs(), convert.load_config(tmp_path / "run/model")
    actual = our_logits(state.params, cfg, batch_of([[pair] for pair in pairs], 48))
    np.testing.assert_allclose(actual, their_output(bart.eval(), pairs)[1], rtol=0, atol=1e-4)

    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")
    generated = bart.generate(**tokenizer("The <mask>.", return_tensors="pt"), max_new_tokens=5)
    assert generated[0, :2].tolist() == [BYTES.eos, BYTES.bos] and generated[0, -1] == BYTES.eos


def test_an_export_reads_back_bit_for_bit_and_keeps_the_users_files(tmp_path):
    folder, params = tmp_path / "model", random_params()
    convert.export(folder, random_params(seed=1), MODEL, BYTES)
    (folder / "README.md").write_text("A model card.")
    convert.export(folder, params, MODEL, BYTES)
    assert convert.load_config(folder, MODEL) == MODEL
    assert_trees_close(load(folder)[0], params, 0)
    assert (folder / "README.md").read_text() == "A model card."
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("size", [0, 300])
def test_transformers_encodes_as_training_did(size, tmp_path):
    text = "Grey stone , near the río 川.\n  Twice spaced."
    tokenizer = train_bpe([text] * 5, size)
    convert.export(tmp_path / "model", random_params(), MODEL, tokenizer)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")

    def ours(text):
        return tokenizer.backend.encode(text).ids

    assert theirs(text).input_ids == [tokenizer.bos, *ours(text), tokenizer.eos]
    assert theirs.decode(theirs(text).input_ids, skip_special_tokens=True) == text
    assert theirs("a <mask> b").input_ids[1:-1] == [*ours("a"), tokenizer.mask, *ours(" b")]


@pytest.mark.slow
def test_init_with_no_steps_gives_the_loss_of_transformers(corpus_file, tmp_path):
    bart = random_bart()
    bart.save_pretrained("bart")
    save_tokenizer(BYTES, tmp_path / "bart")
    texts = [f"Document number {n}{'!' * n}" for n in range(20)]
    write_jsonl(tmp_path / "valid.jsonl", texts)
    sizes = "--model.width 32 --model.heads 4 --model.mlp-width 48 --model.encoder-layers 2"
    clean = "--noise.mask-rate 0 --model.decoder-layers 3 --eval-data valid.jsonl"
    run_small("--init", "bart", "--steps", 0, "--out", "run", *f"{sizes} {clean}".split())

    documents = [[BYTES.bos, *BYTES.backend.encode(text).ids, BYTES.eos] for text in texts]
    loss, logits = their_output(bart, [(document, document) for document in documents])
    (row,) = metrics_of("run")
    assert row["eval_loss"] == pytest.approx(loss.item(), abs=1e-5)
    right = logits.argmax(-1) == np.concatenate(documents)
    assert row["eval_accuracy"] == pytest.approx(right.mean())


def test_shards_in_bf16_load(tmp_path):
    bart = random_bart().to(torch.bfloat16)
    bart.save_pretrained(tmp_path / "shards", max_shard_size="30KB")
    bart.float().save_pretrained(tmp_path / "whole")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 1
    assert_trees_close(load(tmp_path / "shards")[0], load(tmp_path / "whole")[0], 0)


def test_weights_without_a_prefix_or_a_head_load(tmp_path):
    bart = random_bart()
    bart.save_pretrained(tmp_path / "whole")
    bart.model.save_pretrained(tmp_path / "bare")
    assert_trees_close(load(tmp_path / "bare")[0], load(tmp_path / "whole")[0], 0)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model_type", "mbart"),
        ("activation_function", "relu"),
        ("scale_embedding", True),
        ("tie_word_embeddings", False),
        ("decoder_attention_heads", 2),
        ("decoder_ffn_dim", 64),
        ("decoder_start_token_id", 0),
        ("d_model", None),
    ],
)
def test_a_config_that_we_cannot_compute_is_refused_by_name(key, value, tmp_path):
    convert.export(tmp_path / "model", random_params(), MODEL, BYTES)
    path = tmp_path / "model/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    with pytest.raises(UserError, match=key):
        load(path.parent)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("final_logits_bias", np.ones((1, 261), np.float32), "final_logits_bias"),
        ("lm_head.weight", np.ones((261, 32), np.float32), "head differ"),
        ("model.encoder.layers.1.fc1.bias", None, "no weight encoder.layers.1.fc1.bias"),
        ("model.encoder.layers.1.fc1.bias", np.ones(5, np.float32), r"shape \(5,\)"),
    ],
)
def test_weights_that_we_cannot_use_are_refused_by_name(name, tensor, message, tmp_path):
    tensors = tensors_of(random_params(), MODEL) | {name: tensor}
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=message):
        convert.load_params(tmp_path, MODEL)


def test_pickled_and_truncated_weights_are_refused(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(UserError, match="Pickled"):
        convert.load_params(tmp_path, MODEL)
    (tmp_path / "model.safetensors").write_bytes(b"\x20" + bytes(9))
    with pytest.raises(UserError, match="does not load"):
        convert.load_params(tmp_path, MODEL)
