"""The decoders against transformers: logits, gradients, generation, and folders both ways."""

import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import convert
import generate
import model
import utils
from config import UserError, parse_args
from helpers import (
    BYTES,
    FAMILIES,
    MODEL,
    OPTIMISED,
    SMALL_GPT,
    assert_trees_close,
    decoder_batch,
    loaded_whole,
    loss_sums,
    mean_loss_and_grads,
    metrics_of,
    published,
    random_document,
    random_params,
    run_gpt,
    run_script,
    write_jsonl,
)
from plaintrain.hf import families
from plaintrain.inputs.tokenizer import load_tokenizer, save_tokenizer
from plaintrain.runs.setup import open_run

DECODER_BYTES = load_tokenizer("bytes", for_decoder=True)
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 300.0}
LLAMA3 |= {"rope_type": "llama3", "original_max_position_embeddings": 32}
YARN = {
    "rope_type": "yarn",
    "factor": 2.0,
    "original_max_position_embeddings": 32,
    "rope_theta": 50.0,
}
VARIANTS = {
    "gpt2": ("gpt2", {}),
    "gpt2 untied": ("gpt2", {"activation_function": "gelu", "tie_word_embeddings": False}),
    "llama": ("llama", {"num_key_value_heads": 2, "rms_norm_eps": 0.01}),
    "llama linear": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 50.0}}
        | {"attention_bias": True, "mlp_bias": True},
    ),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "yarn": ("llama", {"rope_parameters": YARN}),
    "yarn scaled": (
        "qwen2",
        {
            "rope_parameters": YARN | {"mscale": 2, "mscale_all_dim": 1, "beta_fast": 2},
            "num_key_value_heads": 2,
        },
    ),
    "mixtral": ("mixtral", {"num_key_value_heads": 1}),
    "mistral": ("mistral", {"num_key_value_heads": 2, "sliding_window": 5, "head_dim": 6}),
    "qwen2": ("qwen2", {"num_key_value_heads": 2, "tie_word_embeddings": True}),
    "qwen3": (
        "qwen3",
        {"num_key_value_heads": 2, "head_dim": 12, "sliding_window": 9}
        | {"use_sliding_window": True, "max_window_layers": 0},
    ),
}


def random_model(variant):
    kind, changes = VARIANTS[variant]
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": BYTES.vocab_size, "max_position_embeddings": 64}
    sizes |= {"bos_token_id": 0, "eos_token_id": 2}
    sizes |= {} if kind == "gpt2" else {"intermediate_size": 48}
    torch.manual_seed(0)
    theirs = AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **sizes, **changes)
    )
    with torch.no_grad():
        for parameter in theirs.parameters():  # Biases and gains too.
            parameter.add_(0.2 * torch.randn_like(parameter))
    return theirs.eval()


def reloaded(folder):
    return loaded_whole(AutoModelForCausalLM, folder)


def random_documents():
    rng = np.random.default_rng(0)
    return [random_document(rng, length) for length in (14, 6, 20, 45)]


def their_output(theirs, documents):
    """The mean loss and all logits, from one document at a time."""
    logits = torch.cat([theirs(torch.tensor([ids[:-1]])).logits[0] for ids in documents])
    targets = torch.tensor([token for ids in documents for token in ids[1:]])
    return torch.nn.functional.cross_entropy(logits, targets), logits.detach().numpy()


def our_logits(params, cfg, batch):
    return np.asarray(jax.jit(model.logits, static_argnums=1)(params, cfg, batch))[
        batch.weights > 0
    ]


def load(folder):
    cfg = convert.load_config(folder)
    return convert.load_params(folder, cfg), cfg


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_gradients_match_on_random_weights(variant, tmp_path):
    theirs, documents = random_model(variant), random_documents()
    theirs.save_pretrained(tmp_path / "in", max_shard_size="40KB")
    assert (tmp_path / "in/model.safetensors.index.json").exists()
    params, cfg = load(tmp_path / "in")
    batch = decoder_batch([documents[:3], documents[3:]], 48)

    their_loss, their_logits = their_output(theirs, documents)
    np.testing.assert_allclose(our_logits(params, cfg, batch), their_logits, rtol=0, atol=1e-4)

    their_loss.backward()
    loss, grads = mean_loss_and_grads(params, replace(cfg, load_balance_weight=0), batch)
    assert loss == pytest.approx(their_loss.item(), abs=1e-5)
    # Exported as if they were weights, the gradients come out under transformers' own names.
    convert.export(tmp_path / "grads", grads, cfg, DECODER_BYTES)
    ours = {name: w.detach().numpy() for name, w in reloaded("grads").named_parameters()}
    assert_trees_close(ours, {name: w.grad.numpy() for name, w in theirs.named_parameters()}, 1e-5)

    convert.export(tmp_path / "out", params, cfg, DECODER_BYTES)
    assert convert.load_config(tmp_path / "out") == cfg
    assert type(reloaded("out")) is type(theirs)
    np.testing.assert_allclose(their_output(reloaded("out"), documents)[1], their_logits, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["mistral", "qwen2", "qwen3"])
def test_generation_matches_on_random_weights(variant):
    (theirs := random_model(variant)).save_pretrained("in")
    prompts = [ids[:-1] for ids in random_documents()[:2]]
    ours = generate.generate_ids(*load(Path("in")), generate.Decoding(max_new_tokens=12), prompts)
    for prompt, new in zip(prompts, ours, strict=True):
        whole = theirs.generate(torch.tensor([prompt]), max_new_tokens=12, eos_token_id=None)
        assert whole[0].tolist() == prompt + new


def test_a_mistral_without_a_window_stays_one_and_layers_must_be_alike():
    theirs = transformers.MistralConfig(sliding_window=None).to_dict()
    assert families.model_type(families.read_config(theirs, MODEL)) == "mistral"
    with pytest.raises(UserError, match="layer_types"):
        families.read_config(transformers.Qwen2Config(use_sliding_window=True).to_dict(), MODEL)


def test_load_balance_is_the_mean_of_transformers_over_layers_and_rows(tmp_path):
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    theirs, documents = random_model("mixtral"), random_documents()
    theirs.save_pretrained(tmp_path)
    expected = 0
    for ids in documents:
        layers = theirs(torch.tensor([ids[:-1]]), output_router_logits=True).router_logits
        # Its shares add up to the 2 experts of a token, and ours to 1.
        values = [load_balancing_loss_func((layer,), 8, 2).item() / 2 for layer in layers]
        expected += np.mean(values) * (len(ids) - 1)
    batch = decoder_batch([[ids] for ids in documents], 48)
    sums = jax.jit(loss_sums, static_argnums=1)(*load(tmp_path), batch)
    assert sums["load_balance_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "Qwen/Qwen3-0.6B"]
)
def test_logits_and_tokens_match_on_published_models(name, tmp_path):
    folder = published(name)
    texts = ["The capital of France is Paris.", "Rain fell; the river rose 12 m über night."]
    tokenizer = load_tokenizer(name, for_decoder=True)
    their_tokenizer = AutoTokenizer.from_pretrained(folder)
    assert tokenizer.eos == their_tokenizer.eos_token_id
    assert tokenizer.vocab_size == len(their_tokenizer)
    save_tokenizer(tokenizer, tmp_path)
    encoded = their_tokenizer(texts).input_ids
    assert AutoTokenizer.from_pretrained(tmp_path)(texts).input_ids == encoded
    documents = [[tokenizer.bos, *ids] for ids in encoded]

    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    actual = our_logits(*load(folder), decoder_batch([documents], 32))
    expected = their_output(theirs, documents)[1]
    # GPT-2's logits are near -100, where float32 has steps of 1e-5 and sums go in any order.
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-4)


def loss_of_transformers(theirs, tokenizer, texts):
    ends = [tokenizer.bos_token_id], [tokenizer.eos_token_id]
    encoded = tokenizer(texts, add_special_tokens=False).input_ids
    with torch.no_grad():
        return their_output(theirs, [ends[0] + ids + ends[1] for ids in encoded])[0].item()


@pytest.mark.slow
def test_init_gpt2_with_no_steps_gives_the_loss_of_transformers():
    folder = published("openai-community/gpt2")
    texts = ["The river runs through the old town and reaches the sea a few miles to the north."]
    texts += ["It rained!", "Water boils at 100 degrees.", "Yes.", "One, two, three, four, five."]
    write_jsonl(Path("valid.jsonl"), texts)
    flags = "--preset gpt2_small --init openai-community/gpt2 --steps 0 --eval-data valid.jsonl"
    flags += " --data valid.jsonl --seq-len 24 --predictions 0 --out run"
    done = run_script(*flags.split(), devices=1, **OPTIMISED)
    assert "124,439,808 parameters" in done.stdout, done.stderr
    expected = loss_of_transformers(
        reloaded("run/model"), AutoTokenizer.from_pretrained(folder), texts
    )
    original = AutoModelForCausalLM.from_pretrained(folder).eval()
    assert expected == loss_of_transformers(original, AutoTokenizer.from_pretrained(folder), texts)
    assert metrics_of("run")[0]["eval_loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_init_with_no_steps_gives_the_loss_of_transformers_on_random_weights(corpus_file, tmp_path):
    theirs = random_model("gpt2")
    theirs.save_pretrained("gpt")
    save_tokenizer(DECODER_BYTES, tmp_path / "gpt")
    texts = [f"Document number {n}{'!' * n}" for n in range(30)]  # The last just fits a row.
    write_jsonl(Path("valid.jsonl"), texts)
    sizes = "--model.width 32 --model.heads 4 --model.mlp-width 128 --model.decoder-layers 2"
    flags = "--init gpt --steps 0 --eval-data valid.jsonl --mesh.fsdp 4 --out run"
    run_gpt(*f"{sizes} {flags}".split())
    expected = loss_of_transformers(theirs, AutoTokenizer.from_pretrained("gpt"), texts)
    assert metrics_of("run")[0]["eval_loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "cfg", [*list(FAMILIES.values())[1:], replace(FAMILIES["gpt"], biases=False)]
)
def test_the_presets_blocks_are_exported_in_several_files_and_generate(cfg, tmp_path, monkeypatch):
    params, documents = random_params(cfg), random_documents()
    convert.export(tmp_path, random_params(cfg, seed=1), cfg, DECODER_BYTES)  # in one file
    monkeypatch.setattr(convert, "_FILE_BYTES", 30_000)
    convert.export(tmp_path, params, cfg, DECODER_BYTES)
    theirs = reloaded(tmp_path)
    actual = our_logits(params, cfg, decoder_batch([[ids] for ids in documents], 48))
    np.testing.assert_allclose(actual, their_output(theirs, documents)[1], rtol=0, atol=1e-4)

    prompt = AutoTokenizer.from_pretrained(tmp_path)("Hi", return_tensors="pt")
    assert prompt.input_ids.tolist() == [[BYTES.bos, *BYTES.backend.encode("Hi").ids]]
    assert theirs.generate(**prompt, min_new_tokens=3, max_new_tokens=3).shape == (1, 6)


@pytest.mark.parametrize(
    "cfg",
    [
        replace(FAMILIES["gpt"], norm="rms"),
        replace(FAMILIES["gpt"], kv_heads=2),
        replace(FAMILIES["moe"], biases=True),
        replace(MODEL, experts=2, positions="rope"),
    ],
)
def test_a_block_that_transformers_lacks_is_exported_in_our_own_terms(cfg, tmp_path):
    convert.export(tmp_path, random_params(cfg), cfg, BYTES)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "plaintrain"
    assert convert.load_config(tmp_path, cfg) == cfg
    assert_trees_close(load(tmp_path)[0], random_params(cfg), 0)


def changed_config(family, folder, changes):
    convert.export(folder, random_params(FAMILIES[family]), FAMILIES[family], DECODER_BYTES)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "key", "value", "named"),
    [
        ("gpt", "activation_function", "relu", None),
        ("gpt", "scale_attn_by_inverse_layer_idx", True, None),
        ("gpt", "scale_attn_weights", False, None),
        ("gpt", "add_cross_attention", True, None),
        ("gpt", "n_head", "12", None),
        ("gpt", "n_head", 5, "does not divide"),
        ("llama", "model_type", "gemma", None),
        ("llama", "hidden_act", "gelu", None),
        ("llama", "head_dim", "8", None),
        ("llama", "mlp_bias", True, None),
        ("llama", "partial_rotary_factor", 0.5, None),
        ("llama", "quantization_config", {"bits": 4}, None),
        ("llama", "rope_scaling", {"type": "dynamic", "factor": 2}, "rope_type = 'dynamic'"),
        ("llama", "rope_parameters", {"rope_type": "dynamic"}, "rope_type = 'dynamic'"),
        ("llama", "rope_scaling", {"rope_type": "llama3", "factor": 2}, "original_max_position"),
        ("llama", "rope_scaling", "linear", None),
        ("moe", "sliding_window", [16], None),
        ("moe", "router_jitter_noise", 0.1, None),
    ],
)
def test_a_config_that_we_cannot_compute_is_refused_by_name(family, key, value, named, tmp_path):
    changed_config(family, tmp_path, {key: value})
    with pytest.raises(UserError, match=f"config.json .*{named or key}"):
        load(tmp_path)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral", "qwen2", "qwen3", "mixtral"])
def test_keys_that_a_file_leaves_out_mean_what_they_do_in_transformers(kind):
    sizes = {"width", "heads", "vocab_size", "decoder_layers", "experts", "experts_per_token"}
    sizes |= {"max_positions"} if kind == "gpt2" else {"max_positions", "mlp_width"}
    full = transformers.AutoConfig.for_model(kind).to_dict()
    bare = {
        keys[0]: full[keys[0]]
        for name, keys in families.FAMILIES[kind].keys.items()
        if name in sizes
    }
    assert families.read_config(bare | {"model_type": kind}, MODEL) == families.read_config(
        full, MODEL
    )


def test_a_missing_shard_and_quantised_weights_are_named(tmp_path):
    random_model("llama").save_pretrained(tmp_path, max_shard_size="40KB")
    last = max(tmp_path.glob("model-*"))
    tensors = safetensors.numpy.load_file(last)
    safetensors.numpy.save_file({name: w.astype(np.int8) for name, w in tensors.items()}, last)
    with pytest.raises(UserError, match="type I8"):
        load(tmp_path)
    last.unlink()
    with pytest.raises(UserError, match=last.name):
        load(tmp_path)


def test_rope_may_be_stretched_under_init_and_nothing_else_changed(corpus_file, tmp_path):
    changed_config("llama", tmp_path / "llama", {})
    flags = "--preset bart_tiny --init llama --data data.jsonl --model.rope-base 5e5 --seq-len 128"
    flags += " --model.rope-scaling linear --model.rope-factor 2 --model.max-positions 128"
    run = open_run(parse_args(flags.split()), utils.make_mesh())
    assert (run.cfg.model.rope_base, run.cfg.model.rope_factor) == (5e5, 2)
    assert run.train_rows.build(0, None).source is None

    changed_config("gpt", tmp_path / "gpt", {})
    with pytest.raises(UserError, match=r"--model\.biases is False, but --init brings True"):
        flags = [*SMALL_GPT[:2], "--init", "gpt", "--model.no-biases"]
        open_run(parse_args(flags), utils.make_mesh())
