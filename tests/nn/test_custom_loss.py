"""A program's own loss inside the trainer, and the examples that are built on that."""

import json
import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import datasets
import jax
import numpy as np
import pytest
import torch
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer

import convert
import data
import generate
import model
import prepare
import train
import utils
from config import Config, OptimConfig, UserError, parse_args
from examples import distil, dpo, span_corruption
from helpers import (
    FAMILIES,
    ROOT,
    SMALL,
    SMALL_GPT,
    assert_trees_close,
    metrics_of,
    random_params,
    run_gpt,
    run_script,
    uneven_batch,
    untimed,
)
from plaintrain.inputs import samples
from plaintrain.inputs.tokenizer import load_tokenizer
from plaintrain.nn import lora
from plaintrain.nn.custom_loss import CustomLoss

LLAMA, WORDS = FAMILIES["llama"], load_tokenizer("bytes", for_decoder=True)
TEACHER = replace(FAMILIES["gpt"], width=16, decoder_layers=1)
KEY = jax.random.key(0)


def mixed(batch, ours, theirs):
    """A value for each row, which needs the whole row, a field and both models."""
    apart_BT = ours.each_token(lambda a, b: ((a - b) ** 2).mean(), theirs)
    own_B = (batch.weights * (apart_BT + theirs.log_probs - ours.log_probs)).sum(-1)
    return {"objective": batch.fields["factor"] * np.float32(0.01) * own_B**2, "apart": apart_BT}


def with_frozen(function, cfg):
    return CustomLoss(function, True, cfg, cfg and random_params(cfg, 1))


def by_whole_logits(params, net, second, batch):
    ours = model.logits(params, net, batch)
    theirs = (
        model.logits(jax.device_put(random_params(second, 1)), second, batch)
        if second
        else model.logits(lora.without_adapters(params), lora.base(net), batch)
    )
    nats = [jax.vmap(jax.vmap(model.cross_entropy))(x, batch.targets) for x in (ours, theirs)]
    apart_BT = ((ours - theirs) ** 2).mean(-1)
    own_B = (batch.weights * (apart_BT + nats[0] - nats[1])).sum(-1)
    objective = (batch.fields["factor"] * 0.01 * own_B**2).sum() / batch.weights.any(-1).sum()
    means = {
        name: (x * batch.weights).sum() / batch.weights.sum()
        for name, x in [("apart", apart_BT), ("loss", nats[0])]
    }
    return objective, means | {"objective": objective}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "accum", "rank"),
    [({"fsdp": 2}, 2, 0), ({"seq": 2, "tensor": 2}, 1, 0), ({"fsdp": 2}, 1, 2)],
)
def test_the_gradient_on_any_mesh_is_that_of_whole_logits(layout, accum, rank):
    second = None if rank else TEACHER
    net = replace(LLAMA, lora_rank=rank)
    params, mesh = random_params(net), utils.make_mesh(**layout)
    batch = replace(uneven_batch(net), fields={"factor": np.linspace(0, 1, 16, dtype="f")})
    grads, metrics = jax.jit(partial(train.gradients, Config(model=net, accum=accum), mesh))(
        params, batch, KEY, custom_loss=with_frozen(mixed, second)
    )
    expected, means = jax.jit(jax.grad(by_whole_logits, has_aux=True), static_argnums=(1, 2))(
        params, net, second, batch
    )
    assert_trees_close(grads, train.trees.trainable(model.param_table(net), expected), 2e-5)
    assert_trees_close({name: metrics[name] for name in means}, means, 1e-5)


@pytest.mark.slow
def test_gradient_release_takes_the_same_step():
    net, loss = LLAMA, with_frozen(mixed, TEACHER)
    cfg = Config(model=net, optim=OptimConfig(clip_norm=0, warmup_steps=0, eps=1, lr=0.1))
    batch, mesh = (
        replace(uneven_batch(net), fields={"factor": np.ones(16, "f")}),
        utils.make_mesh(fsdp=2),
    )
    steps = [
        train.make_train_step(each, mesh, 9)(
            train.init_state(each, mesh, random_params(net)), batch, custom_loss=loss
        )[0].params
        for each in (cfg, replace(cfg, gradient_release=True))
    ]
    assert_trees_close(*steps, 1e-5)


@pytest.mark.slow
def test_no_whole_logits_exist():
    net = replace(LLAMA, vocab_size=20_000, loss_chunk=16)
    loss = with_frozen(mixed, replace(TEACHER, vocab_size=20_000))
    batch, mesh = (
        replace(uneven_batch(net), fields={"factor": np.ones(16, "f")}),
        utils.make_mesh(jax.devices()[:1]),
    )
    step = jax.jit(partial(train.gradients, Config(model=net), mesh)).lower(
        random_params(net), batch, KEY, custom_loss=loss
    )
    assert step.compile().memory_analysis().temp_size_in_bytes < batch.targets.size * 20_000 * 4 / 2


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda batch, ours, _: {"mine": ours.log_probs}, "under the name 'objective'"),
        (lambda batch, ours, _: {"objective": ours.log_probs.mean()}, r"with the shape \(\)"),
    ],
)
def test_a_loss_of_the_wrong_form_gets_one_message(loss, message, corpus_file):
    with pytest.raises(UserError, match=message):
        train.train(parse_args(SMALL_GPT), loss=loss)


# --- DPO ---


def write(records, name="data.jsonl"):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("as_chat", [False, True])
def test_dpo_has_the_loss_and_the_gradients_of_trl(as_chat):
    records = [
        {"prompt": f"Item {'x' * n}:", "chosen": f" good {n}", "rejected": " bad" * (n + 1)}
        for n in range(4)
    ]
    for record in records if as_chat else ():
        roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
        record |= {name: [{"role": role, "content": record[name]}] for name, role in roles.items()}
    write(records)
    source = (
        "{% for m in messages %}{{ m.content + (eos_token if loop.index0 else '>') }}{% endfor %}"
    )
    for seed, name in enumerate(["policy", "reference"]):
        convert.export(
            Path(name), random_params(LLAMA, seed), LLAMA, replace(WORDS, chat_template=source)
        )
    policy, reference = map(AutoModelForCausalLM.from_pretrained, ["policy", "reference"])
    settings = trl.DPOConfig(
        "out", beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[]
    )
    theirs = trl.DPOTrainer(
        policy,
        reference,
        settings,
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=AutoTokenizer.from_pretrained("policy"),
    )
    (
        loss := theirs.compute_loss(policy, theirs.data_collator(list(theirs.train_dataset)))
    ).backward()

    cfg = parse_args(
        [*SMALL_GPT[:2], "--init", "policy", "--data", "data.jsonl", "--eval-data", "data.jsonl"]
    )
    rows = dpo.rows_of(cfg, prepare.answers(cfg, "prompt", "chosen", "rejected").train, WORDS)
    ours = with_frozen(partial(dpo.dpo, beta=0.3), LLAMA)
    step = jax.jit(partial(train.gradients, Config(model=LLAMA), utils.make_mesh()))
    batch = next(data.eval_batches(rows, 8))
    grads, metrics = step(random_params(LLAMA), batch, KEY, custom_loss=ours)
    assert metrics["objective"] == pytest.approx(loss.item(), abs=1e-5)
    with torch.no_grad():
        expected = {name: weight.grad.numpy() for name, weight in policy.named_parameters()}
    assert_trees_close(grads, convert.from_transformers(expected, LLAMA), 1e-5)


def said(*turns):
    return [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(turns)]


EARLIER = said("Hi", "Yes?", "Two?")
GOOD, BAD = said("", "Four")[1:], said("", "Five")[1:]
WHOLE = {"chosen": EARLIER + GOOD, "rejected": EARLIER + BAD}


@pytest.mark.parametrize(
    "record",
    [
        WHOLE,
        WHOLE | {"prompt": "Two?", "messages": EARLIER + GOOD},  # as UltraFeedback is published
        WHOLE | {"prompt": EARLIER},
        {"prompt": EARLIER, "chosen": "Four", "rejected": "Five"},
        {"Prompt": json.dumps(EARLIER), "Chosen": GOOD[0], "Rejected": json.dumps(BAD)},
    ],
)
def test_preferences_are_the_same_in_each_layout(record):
    write([record])
    cfg = parse_args([*SMALL_GPT, "--eval-data", "data.jsonl", "--seq-len", "64"])
    words, (both,), *_ = prepare.answers(cfg, "prompt", "chosen", "rejected")
    spell = partial(words.backend.decode, skip_special_tokens=False)
    prompt = "<s>User:\nHi\nAssistant:\nYes?</s>\nUser:\nTwo?\nAssistant:\n"
    for (ids, is_target), answer in zip(both, ["Four</s>", "Five</s>"], strict=True):
        assert spell(ids) == f"{prompt}{answer}\n"
        assert spell(np.compress(is_target, ids).tolist()) == answer


DPO = "--preset llama_tiny --init base --data data.jsonl --batch-size 16"
DPO += " --optim.lr 0.003 --optim.warmup-steps 5"
DPO += " --optim.schedule constant --eval-fraction 0.2 --no-jax-smi --predictions 0"


@pytest.mark.slow
def test_dpo_learns_a_held_out_preference_for_real_text_over_its_reverse():
    texts = [text for text in samples.documents() if len(text) > 50][:400]
    write({"prompt": t[:20], "chosen": t[20:40], "rejected": t[40:20:-1]} for t in texts)
    assert texts[0][:20] in " ".join(" ".join(topics.values()).split())
    convert.export(Path("base"), model.init_params(LLAMA, KEY), LLAMA, WORDS)
    flags = [*DPO.split(), "--steps", 60, "--out", "run", "--beta", 0.2]
    done = run_script(*flags, command=(sys.executable, ROOT / "examples/dpo.py"), devices=2)
    assert done.returncode == 0 and "dpo(beta=0.2)" in done.stdout, done.stderr
    first, *_, last = metrics_of("run", "eval_loss")
    assert (
        first["eval_objective"] == pytest.approx(np.log(2)) and last["eval_reward_accuracy"] > 0.85
    )
    assert (
        json.loads(Path("run/run.json").read_text())["result"]["eval_loss"]
        == last["eval_objective"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--lora.rank 2"])
def test_dpo_resumes_bit_for_bit_and_stores_no_reference(flags):
    write({"prompt": f"Item {n}:", "chosen": " good", "rejected": " bad"} for n in range(100))
    convert.export(Path("base"), random_params(LLAMA), LLAMA, WORDS)

    def go(steps, out, beta=0.1):
        return dpo.run(
            parse_args(f"{DPO} {flags} --log-every 1 --steps {steps} --out {out}".split()), beta
        )

    straight, _ = go(4, "straight"), go(2, "resumed")
    assert_trees_close(go(4, "resumed"), straight, 0)
    assert untimed(metrics_of("resumed", "loss")) == untimed(metrics_of("straight", "loss"))
    assert b"frozen" not in Path("resumed/checkpoints/4/header/metadata").read_bytes()
    with pytest.raises(UserError, match="it has another loss"):
        go(5, "resumed", beta=0.5)
    with pytest.raises(SystemExit, match="give it to train"):
        train.main(f"--out resumed {DPO} --plan h100:1".split(), dpo.run)
    assert dpo.run(parse_args(["--out", "resumed"])).step == 4
    text = Path("data.jsonl").read_text()
    for number in range(4):  # Not all of these are in the sample of rows.
        old = f'"Item {number}:", "chosen": " good"'
        Path("data.jsonl").write_text(text.replace(old, old.replace("good", "fine")))
        with pytest.raises(UserError, match="--data holds has changed"):
            go(5, "resumed")


# --- Distillation and span corruption ---


@pytest.mark.slow
def test_a_student_takes_its_teachers_tokenizer_and_comes_closer_to_it_than_alone(corpus_file):
    quick = "--optim.lr", 0.02, "--optim.warmup-steps", 3, "--model.dropout", 0, "--steps", 30
    quick += "--eval-fraction", 0.2
    teacher = run_gpt(
        *quick, "--tokenizer", "bpe:300", "--model.width", 32, "--out", "teacher"
    ).outcome
    flags = list(map(str, [*SMALL_GPT, *quick, "--tokenizer", "bpe"]))
    alone = distil.run(parse_args(flags), "teacher", share=0, temperature=1).outcome
    command = sys.executable, ROOT / "examples/distil.py"
    done = run_script(
        *flags, "--teacher", "teacher", "--share", 1, "--out", "taught", command=command
    )
    assert done.returncode == 0, done.stderr
    taught = metrics_of("taught", "eval_loss")[-1]
    assert taught["eval_divergence"] < 0.9 * alone.metrics["eval_divergence"]
    assert taught["eval_teacher_loss"] == pytest.approx(teacher.metrics["eval_loss"], abs=1e-5)
    with pytest.raises(UserError, match="has another tokenizer"):
        distil.run(parse_args(SMALL_GPT), "teacher", share=0, temperature=1)


def test_span_corruption_hides_spans_that_its_target_gives_back():
    for length in range(1, 200):
        ids, sentinels = list(range(length)), list(range(-1, -101, -1))
        source, target = span_corruption.corrupted(ids, sentinels, np.random.default_rng(length))
        spans = np.split(target, np.flatnonzero(np.array(target) < 0))
        assert [x for id in source for x in (spans[-id][1:] if id < 0 else [id])] == ids
        assert len(target) - len(spans) + 1 == (max(round(0.15 * length), 1) if length > 1 else 0)


@pytest.mark.slow
def test_span_corruption_trains_and_exports_its_sentinels(corpus_file):
    command = sys.executable, ROOT / "examples/span_corruption.py"
    done = run_script(
        *SMALL, "--tokenizer", "bpe:300", "--steps", 20, "--out", "run", command=command
    )
    assert done.returncode == 0, done.stderr
    first, *_, last = metrics_of("run", "eval_loss")
    assert last["eval_loss"] < first["eval_loss"] - 0.3
    assert generate.load("run").tokenizer.backend.encode("<extra_id_99>").ids == [399]


def test_show_batch_names_the_line_of_each_preference(capsys):
    write({"prompt": f"Item {n}:", "chosen": " good", "rejected": " bad"} for n in range(1, 30))
    dpo.run(parse_args([*SMALL_GPT, "--show-batch", "1"]))
    found = re.findall(r"data.jsonl, line (\d+)\n.*Item (\d+):« (\w+)", capsys.readouterr().out)
    assert [answer for line, item, answer in found if line == item] == ["good", "bad"] * 8
