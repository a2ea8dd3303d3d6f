"""Generation against transformers, token for token, and its command line."""

import json
import sys
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import convert
import generate
import model
from helpers import (
    BYTES,
    FAMILIES,
    ROOT,
    decoder_batch,
    published,
    random_params,
    run_script,
)
from plaintrain.inputs.tokenizer import load_tokenizer
from plaintrain.search import Decoding
from plaintrain.system.console import printable

SMALL_VOCABULARY = 12  # So that an EOS and a repeat are likely at every step.
GREEDY = {"max_new_tokens": 14}
BEAMS = GREEDY | {"num_beams": 3, "no_repeat_ngram_size": 2, "min_length": 6}
VARIATIONS = [
    GREEDY | {"no_repeat_ngram_size": 3, "min_new_tokens": 5, "forced_eos_token_id": 2},
    {"num_beams": 4, "length_penalty": 2.0, "max_length": 20, "eos_token_id": [2, 7]}
    | {"repetition_penalty": 1.3},
    GREEDY | {"num_beams": 2, "length_penalty": 0.5, "early_stopping": True},
    GREEDY | {"num_beams": 3, "length_penalty": 1.5, "early_stopping": "never"},
    GREEDY | {"repetition_penalty": 2.0},
]


def exported(family, folder, vocab_size=BYTES.vocab_size):
    cfg = replace(FAMILIES[family], vocab_size=vocab_size)
    params = random_params(cfg, seed=1)
    params["embed"] *= 4  # Enough for the prompt to matter.
    convert.export(Path(folder), params, cfg, load_tokenizer("bytes", for_decoder=family != "bart"))
    return params, cfg


def their_model(folder):
    seq2seq = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    kind = AutoModelForSeq2SeqLM if seq2seq else AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32).eval()


def their_ids(theirs, prompt, **settings):
    ids = torch.tensor([prompt])
    whole = theirs.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0].tolist()
    return whole[1 if theirs.config.is_encoder_decoder else len(prompt) :]


@cache
def random_prompts():
    rng = np.random.default_rng(0)
    lengths = (1, 2, 3, 5, 5, 8, 11, 17)
    return [rng.integers(0, SMALL_VOCABULARY, length).tolist() for length in lengths]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [(family, settings) for family in FAMILIES for settings in (GREEDY, BEAMS)]
    + list(zip(("bart", "gpt", "bart", "llama", "llama"), VARIATIONS, strict=True)),
)
def test_a_batch_gives_what_transformers_gives_for_each_prompt_alone(family, settings):
    params, cfg = exported(family, "model", SMALL_VOCABULARY)
    decoding = generate.read_decoding(convert.load_generation(Path("model")) | settings, BYTES)
    ours = generate.generate_ids(params, cfg, decoding, random_prompts())
    theirs = their_model("model")
    assert ours == [their_ids(theirs, prompt, **settings) for prompt in random_prompts()]
    assert len(set(map(tuple, ours))) > 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prompts", "beams"),
    [
        ("facebook/bart-base", ["The river <mask> into the sea.", "It is <mask>"], (None, 1)),
        ("openai-community/gpt2", ["The river runs through the", "Hi"], (None, 3)),
    ],
)
def test_published_models_generate_as_in_transformers(name, prompts, beams):
    folder = published(name)
    ours, theirs = generate.load(name), their_model(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for count in beams:  # None: the model's own, which for BART is 4, with no repeats.
        decoding = replace(ours.decoding, max_new_tokens=12, beams=count or ours.decoding.beams)
        settings = {"max_new_tokens": 12} | ({"num_beams": count} if count else {})
        expected = [their_ids(theirs, ids, **settings) for ids in tokenizer(prompts).input_ids]
        texts = generate.complete(replace(ours, decoding=decoding), prompts)
        assert texts == tokenizer.batch_decode(expected, skip_special_tokens=True)


# --- Sampling ---


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (5, 1), (0, 0.7), (6, 0.8)])
def test_draws_follow_the_distribution_of_transformers(top_k, top_p):
    cfg = replace(FAMILIES["gpt"], vocab_size=SMALL_VOCABULARY)
    params = random_params(cfg)
    logits = (
        torch.tensor(np.array(model.logits(params, cfg, decoder_batch([[[3, 0]]], 1))))[0] / 1.5
    )
    logits = transformers.TopKLogitsWarper(top_k or 99)(None, logits)
    expected = transformers.TopPLogitsWarper(top_p)(None, logits).softmax(-1)[0].numpy()

    decoding = Decoding(temperature=1.5, top_k=top_k, top_p=top_p, max_new_tokens=1)
    counts = Counter(id for (id,) in generate.generate_ids(params, cfg, decoding, [[3]] * 4000))
    shares = np.array([counts[id] / 4000 for id in range(SMALL_VOCABULARY)])
    assert ((shares > 0) == (expected > 0)).all()
    np.testing.assert_allclose(shares, expected, atol=0.03)  # four standard errors


@pytest.mark.slow
def test_a_prompt_draws_the_same_alone_and_in_a_batch_and_otherwise_with_another_seed():
    cfg, decoding = FAMILIES["llama"], Decoding(temperature=1.0, max_new_tokens=8)
    params = random_params(cfg)
    batch = generate.generate_ids(params, cfg, decoding, [[9] * 20, [5, 6], [5, 6]])
    assert generate.generate_ids(params, cfg, decoding, [[5, 6]]) == [batch[1]] != [batch[2]]
    assert generate.generate_ids(params, cfg, decoding, [[5, 6]], seed=1) != [batch[1]]


def test_generation_ends_with_the_models_positions():
    cfg = FAMILIES["gpt"]
    ids = generate.generate_ids(random_params(cfg), cfg, Decoding(), [[5] * 64, [5] * 60])
    assert list(map(len, ids)) == [1, 5]


# --- The command line ---


@pytest.mark.slow
@pytest.mark.parametrize(("family", "prompt"), [("bart", "A <mask> ran."), ("gpt", "Grüß")])
def test_the_script_prints_only_the_new_text(family, prompt):
    exported(family, "run/model")
    flags = ("run", "--prompt", prompt, "--beams", 2, "--max-new-tokens", 9)
    done = run_script(*flags, devices=1, command=(sys.executable, ROOT / "generate.py"))
    tokenizer = AutoTokenizer.from_pretrained("run/model")
    ids = tokenizer(prompt).input_ids
    assert (BYTES.mask in ids) == (family == "bart")
    new = their_ids(their_model("run/model"), ids, num_beams=2, max_new_tokens=9)
    assert done.stdout == printable(tokenizer.decode(new, skip_special_tokens=True)) + "\n", (
        done.stderr
    )


@pytest.mark.parametrize(
    ("own", "flags", "expected"),
    [
        ({"num_beams": 4}, "", (4, 0)),
        ({"num_beams": 4}, "--top-p 0.9", (1, 1)),
        ({"num_beams": 4}, "--temperature 0", (1, 0)),
        ({"temperature": 0.6}, "", (1, 0)),
        ({"do_sample": True, "temperature": 0.6}, "--top-k 5", (1, 0.6)),
        ({"do_sample": True, "temperature": 0.6}, "--beams 3", (3, 0)),
    ],
)
def test_flags_overrule_the_models_settings(own, flags, expected, monkeypatch, capsys):
    exported("gpt", "model")
    Path("model/generation_config.json").write_text(json.dumps(own | {"typical_p": 0.9}))
    seen = []
    monkeypatch.setattr(generate, "complete", lambda model, *_, **__: seen.append(model) or [""])
    generate.main(["model", *flags.split()])
    assert (seen[0].decoding.beams, seen[0].decoding.temperature) == expected
    assert "typical_p is not applied" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["model", "--beams", "0"], "--beams is 0"),
        (["model", "--top-p", "2"], "--top-p is 2.0"),
        (["model", "--beams", "2", "--temperature", "1"], "give one"),
        (["model", "--prompt", "x" * 64], "65 tokens, and the model reads 1 to 64"),
        (["model", "--prompt", "\udcff"], "cannot encode the prompt"),
        (["model", "--image", "a.png"], "takes no --image"),
        (["small", "--prompt", "x"], "no embedding"),
        (["./nowhere"], "is not a folder"),
        (["damaged"], "generation settings are not usable"),
    ],
)
def test_a_mistake_gets_one_message(flags, message):
    exported("gpt", "model"), exported("gpt", "damaged"), exported("gpt", "small", 12)
    Path("damaged/generation_config.json").write_text('{"num_beams": "four"}')
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        generate.main(flags)


def test_settings_are_found_in_an_old_config_json_and_passed_on_to_an_export(tmp_path):
    params, cfg = exported("bart", "old")
    path = Path("old/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_beams": 4, "min_length": 9}))
    Path("old/generation_config.json").unlink()
    convert.export(tmp_path / "new", params, cfg, BYTES, convert.load_generation(Path("old")))
    theirs = their_model("new").generation_config
    assert (theirs.num_beams, theirs.min_length, theirs.forced_bos_token_id) == (4, 9, BYTES.bos)
