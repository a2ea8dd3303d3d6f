"""LoRA against peft, and in a run."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

import convert
import generate
import model
import train
import utils
from config import Config, OptimConfig, UserError, parse_args
from helpers import (
    BYTES,
    FAMILIES,
    assert_trees_close,
    metrics_of,
    random_params,
    run_gpt,
    snapshot,
    uneven_batch,
    untimed,
)
from plaintrain.inputs.tokenizer import load_tokenizer
from plaintrain.nn import lora


def their_loss(theirs, batch):
    inputs = {"input_ids": torch.tensor(batch.tokens).long()}
    if source := batch.source:
        inputs = {
            "decoder_input_ids": inputs["input_ids"],
            "input_ids": torch.tensor(source.tokens).long(),
        }
        inputs["attention_mask"] = torch.tensor(source.segments)
    real = torch.tensor(batch.weights > 0)
    logits = theirs(**inputs).logits[real]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(batch.targets).long()[real])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "targets"),
    [("llama", ()), ("bart", ()), ("gpt", ()), ("gpt", ("k", "v", "down")), ("moe", ())],
)
def test_the_loss_and_the_gradients_are_pefts_and_the_export_is_merged(family, targets):
    net = replace(FAMILIES[family], lora_rank=4, lora_alpha=6, dropout=0, load_balance_weight=0)
    net = replace(net, lora_targets=targets or net.lora_targets)
    params, batch = random_params(net), jax.tree.map(lambda x: x[8:], uneven_batch(net))
    cfg, mesh = Config(model=net, accum=2), utils.make_mesh(jax.devices()[:4], fsdp=2)
    gradients = jax.jit(lambda w: train.gradients(cfg, mesh, w, batch, jax.random.key(0)))
    grads, metrics = gradients(params)
    assert not jax.tree.leaves(lora.without_adapters(grads))

    convert.export(Path("base"), lora.without_adapters(params), lora.base(net), BYTES)
    convert.export(Path("merged"), params, net, BYTES)
    convert.export_adapters(Path("adapter"), params, net, "base")
    convert.export_adapters(Path("grads"), grads, net, "base")
    kind = AutoModelForSeq2SeqLM if net.encoder_layers else AutoModelForCausalLM
    theirs, ours = (
        peft.PeftModel.from_pretrained(
            kind.from_pretrained("base"), folder, is_trainable=True
        ).eval()
        for folder in ("adapter", "grads")
    )
    (loss := their_loss(theirs, batch)).backward()
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert their_loss(kind.from_pretrained("merged"), batch).item() == pytest.approx(
        loss.item(), abs=1e-5
    )
    for (name, w), grad in zip(theirs.named_parameters(), ours.parameters(), strict=True):
        if w.requires_grad:  # Where peft joins matrices, it also trains blocks that ours leave 0.
            compared = (grad != 0) | (family != "moe" and not targets)
            assert grad.any() and (w.grad - grad)[compared].abs().max() < 1e-5, name


def test_generation_uses_the_adapters():
    net, prompts = replace(FAMILIES["gpt"], lora_rank=2, lora_alpha=8), [[5, 6, 7]]
    convert.export(Path("merged"), params := random_params(net), net, BYTES)
    merged = convert.load_params(Path("merged"), lora.base(net)), lora.base(net)
    new = [
        generate.generate_ids(*m, generate.Decoding(max_new_tokens=8), prompts)
        for m in (merged, (params, net))
    ]
    assert new[0] == new[1]


@pytest.mark.slow
def test_gradient_release_moves_the_same_weights():
    net, states = replace(FAMILIES["gpt"], decoder_layers=1, lora_rank=2, lora_base="bf16"), []
    mesh = utils.make_mesh(jax.devices()[:1])
    for release in False, True:
        recipe = OptimConfig(warmup_steps=0, clip_norm=0, eps=0.01)
        cfg = Config(model=net, optim=recipe, gradient_release=release)
        state, _ = train.make_train_step(cfg, mesh, 1)(
            train.init_state(cfg, mesh), uneven_batch(net)
        )
        states.append(jax.tree.map(np.float32, state.params))
    assert_trees_close(*states, 1e-6)
    assert states[0]["decoder"]["layers"]["mlp"]["up"]["lora_b"].any()


@pytest.mark.slow
def test_a_run_starts_at_the_base_stores_only_adapters_and_resumes_bit_for_bit(corpus_file):
    net, words = (
        replace(FAMILIES["llama"], decoder_layers=1),
        load_tokenizer("bytes", for_decoder=True),
    )
    base = jax.tree.map(lambda w: np.float32(w.astype(jax.numpy.bfloat16)), random_params(net))
    convert.export(Path("base"), base, net, words)
    flags = "--preset llama_tiny --init base --data data.jsonl --batch-size 8"
    flags += " --no-jax-smi --predictions 0"
    adapted = f"{flags} --lora.rank 2 --lora.base bf16 --mesh.fsdp 2 --save-every 2 --steps 4"

    def go(command):
        return train.train(parse_args(command.split()))

    go(f"{flags} --steps 0 --out plain")
    state = go(f"{adapted} --out run")
    assert state.params["embed"].dtype == "bfloat16"
    assert_trees_close(jax.tree.map(np.float32, lora.without_adapters(state.params)), base, 0)
    (first, last), (plain,) = (metrics_of(out, "eval_loss") for out in ("run", "plain"))
    assert last["eval_loss"] < first["eval_loss"] == pytest.approx(plain["eval_loss"], abs=1e-6)
    stored = " ".join(
        json.loads(Path("run/checkpoints/4/header/metadata").read_text())["checksums"]
    )
    assert "lora_a" in stored and "embed" not in stored and "weight" not in stored

    done = snapshot("run/adapter"), snapshot("run/model"), untimed(metrics_of("run"))
    go("--branch run@2 --out branch")
    assert [*snapshot("branch/adapter").values()] == [*done[0].values()]
    shutil.rmtree("run/checkpoints/4")
    go("--out run")
    assert (snapshot("run/adapter"), snapshot("run/model"), untimed(metrics_of("run"))) == done
    assert len(safetensors.numpy.load_file("run/adapter/adapter_model.safetensors")) == 14

    convert.export(Path("base"), random_params(net, seed=1), net, words)
    with pytest.raises(UserError, match="does not have the weights that run began"):
        go("--out run")
    shutil.rmtree("base")
    with pytest.raises(UserError, match="is not a folder"):
        go("--out run --init ./base")


def test_wrong_flags_are_named():
    with pytest.raises(UserError, match=r"--lora\.rank is -1"):
        parse_args(["--preset", "gpt_tiny", "--lora.rank", "-1"])
    with pytest.raises(UserError, match=r"none of the matrices of --lora\.targets"):
        model.param_table(replace(FAMILIES["gpt"], lora_rank=1, lora_targets=("gate",)))


@pytest.mark.slow
def test_adapters_need_a_base_which_they_name_and_which_may_move(corpus_file, monkeypatch):
    with pytest.raises(UserError, match="give it as --init"):
        run_gpt("--lora.rank", 2)
    run_gpt("--steps", 1, "--out", "base")
    run_gpt("--init", "base", "--lora.rank", 2, "--steps", 1, "--out", "run")
    with monkeypatch.context() as patch:
        patch.chdir("cache")
        assert peft.AutoPeftModelForCausalLM.from_pretrained("../run/adapter").config.n_embd == 16

    Path("base").rename("moved")
    flags = ["--branch", "run", "--steps", "2", "--out", "branch"]
    with pytest.raises(UserError, match="Give the model that run adapts as --init"):
        train.train(parse_args([*flags, "--init", "run"]))
    branch = train.train(parse_args([*flags, "--init", "moved"]))
    straight = run_gpt("--init", "moved", "--lora.rank", 2, "--steps", 2, "--out", "run")
    assert_trees_close(branch, straight, 0)
