"""Text and vision codes in one model: the loss, the export, and learning both directions."""

import json
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import convert
import generate
import model
import train
import utils
from config import PRESETS, Config, UserError, parse_args
from helpers import (
    BYTES,
    FAMILIES,
    LWM,
    OPTIMISED,
    assert_trees_close,
    count_params,
    loaded_whole,
    metrics_of,
    prose,
    random_params,
    run_gpt,
    run_script,
    uneven_batch,
    write_jsonl,
)
from plaintrain.inputs import codebook, samples
from plaintrain.runs.setup import open_run

LLAMA = FAMILIES["llama"]


def by_hand(params, batch):
    """With transformers' LLaMA as the trunk, and each token's loss from the head of its kind."""
    text = {name: value for name, value in params.items() if "vision" not in name}
    convert.export(Path("trunk"), text, LLAMA, BYTES)
    trunk = transformers.AutoModel.from_pretrained("trunk")
    table = torch.tensor(np.concatenate([params["embed"], params["vision_embed"]]))
    vectors = trunk(inputs_embeds=table[batch.tokens]).last_hidden_state.detach().double().numpy()
    found = {"text": [], "vision": []}
    for place in zip(*batch.weights.nonzero(), strict=True):
        code = (target := batch.targets[place]) - LWM.vocab_size
        name, head, id = ("vision", "vision_head", code) if code >= 0 else ("text", "head", target)
        logits = params[head] @ vectors[place]
        found[name].append((np.logaddexp.reduce(logits) - logits[id], logits.argmax() == id))
    means = {name: np.mean(pairs, axis=0) for name, pairs in found.items() if pairs}
    metrics = {f"{name}_loss": mean[0] for name, mean in means.items()}
    return metrics | {f"{name}_accuracy": mean[1] for name, mean in means.items()}


@pytest.mark.slow
def test_the_loss_is_half_of_each_mean_with_uneven_counts_on_devices_and_micro_batches():
    params, batch = random_params(LWM), uneven_batch(LWM)
    for place, target in enumerate(model.logits(params, LWM, batch)[14, :4, LWM.vocab_size :]):
        batch.targets[14, place] = LWM.vocab_size + target.argmax()  # Some guesses are right.
    expected = by_hand(params, batch)
    expected["loss"] = 0.5 * (expected["vision_loss"] + expected["text_loss"])
    assert expected["vision_accuracy"] >= 4 / 66

    step = jax.jit(partial(train.gradients, Config(model=LWM, accum=2), utils.make_mesh()))
    grads, metrics = step(params, batch, jax.random.key(0))
    assert (metrics["vision_tokens"], metrics["text_tokens"]) == (66, 140)
    assert_trees_close({name: metrics[name] for name in expected}, expected, 1e-5)

    def loss_at(size):
        moved = jax.tree.map(lambda w, grad: np.asarray(w + size * grad), params, grads)
        means = by_hand(moved, batch)
        return 0.5 * (means["vision_loss"] + means["text_loss"])

    slope = sum(np.vdot(grad, grad) for grad in jax.tree.leaves(grads))
    assert (loss_at(1e-3) - loss_at(-1e-3)) / 2e-3 == pytest.approx(slope, rel=1e-3)

    # Without codes it is the text model, and no zero is averaged in.
    batch = uneven_batch(LLAMA)
    grads, metrics = step(params, batch, jax.random.key(0))
    assert metrics["loss"] == pytest.approx(by_hand(params, batch)["text_loss"], abs=1e-5)
    assert not grads["vision_head"].any() and np.isfinite(jax.tree.leaves(metrics)).all()


def test_lwm_7b_has_the_published_vision_sizes():
    cfg = PRESETS["lwm_7b"].model
    assert (cfg.vision_codes, cfg.frame_codes, cfg.rope_base) == (8192, 256, 5e7)
    assert count_params(cfg) == 6_738_415_616 + 2 * 8448 * 4096


@pytest.mark.slow
def test_a_text_llama_gets_vision_tables_and_its_export_loads_here_and_in_transformers(tmp_path):
    params = random_params(LLAMA)
    convert.export(tmp_path / "llama", params, LLAMA, BYTES)
    clip = {"fields": "[caption],vision", "caption": "x", "vision": [*range(8)]}
    lines = [clip] + [{"text": text[:40].ljust(40)} for text in prose(15)]
    Path("data.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    lines = [clip | {"vision": [*range(1, 9)]}] + [
        {"text": line["text"].upper()} for line in lines[1:9]
    ]
    Path("valid.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    flags = "--preset lwm_tiny --init llama --data data.jsonl --eval-data valid.jsonl --seq-len 48"
    flags += " --model.vision-codes 30 --model.frame-codes 4 --batch-size 8 --log-every 1"
    flags += " --steps 2 --optim.lr 0 --no-jax-smi --predictions 0 --out run"
    train.main(flags.split())

    loaded = generate.load("run")
    ours = convert.load_params(Path("run/model"), loaded.cfg)
    assert_trees_close({name: ours[name] for name in params}, params, 0)
    assert ours["vision_embed"].shape == (256, 32)
    assert ours["vision_head"].std() == pytest.approx(0.1, rel=0.05)
    batch = uneven_batch(LLAMA)
    theirs = loaded_whole(transformers.AutoModelForCausalLM, "run/model")
    logits = model.logits(ours, loaded.cfg, batch)[-1, :, : LLAMA.vocab_size]
    assert_trees_close(logits, theirs(torch.tensor(batch.tokens[-1:])).logits[0].detach(), 1e-4)

    # Only one of the two steps, and one of the two held-out batches, has the clip.
    without, with_codes = sorted(metrics_of("run", "loss"), key=len)
    assert with_codes.keys() - without.keys() == {"vision_loss", "vision_accuracy"}
    assert without["loss"] == without["text_loss"]
    for row in metrics_of("run", "eval_loss"):
        both = row["eval_text_loss"] + row["eval_vision_loss"]
        assert row["eval_loss"] == pytest.approx(both / 2) and row["eval_vision_loss"] > 5
        assert {"eval_text_accuracy", "eval_vision_accuracy"} < row.keys()
    with pytest.raises(SystemExit, match=r"has no codebook\.safetensors for its 30 codes"):
        generate.main(["run", "--prompt", "x", "--out", "x.png"])


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "base"), [("", 5e7), ("--model.rope-base 1e4", 1e4)])
def test_lwm_7b_stretches_the_text_model_that_it_starts_from(flags, base):
    convert.export(Path("llama"), random_params(LLAMA), LLAMA, BYTES)
    cfg = parse_args(f"--preset lwm_7b --init llama {flags}".split())
    ours = open_run(cfg, utils.make_mesh()).cfg.model
    assert (ours.width, ours.max_positions, ours.rope_base) == (32, 2**20, base)


@pytest.mark.slow
def test_a_text_model_learns_only_the_fields_without_brackets(tmp_path):
    record = {"fields": "[question],answer", "question": "Two and two?", "answer": "Four."}
    Path("data.jsonl").write_text((json.dumps(record) + "\n") * 40)
    flags = "--steps 1 --seq-len 20 --predictions 1 --eval-data data.jsonl --out run"
    run_gpt(*flags.split())
    assert metrics_of("run", "loss")[0]["tokens"] == 8 * len("Four.$")
    shown = json.loads(Path("run/predictions.jsonl").read_text())
    assert (shown["input"], shown["truth"]) == ("Two and two?", "Four.")


def describe(frames):
    """The caption of the sample's picture that differs from `frames` in under 2% of pixels."""
    for colour, shape, *place in product(samples.COLORS, samples.SHAPES, range(4), range(4)):
        if (samples.draw_frame(colour, shape, *place) != frames).any(-1).mean() <= 0.02:
            return f"a {colour} {shape}"
    return "?"


@pytest.mark.slow
def test_lwm_tiny_learns_to_caption_and_to_draw(capsys):
    flags = "--preset", "lwm_tiny", "--steps", 600, "--eval-every", 0, "--out", "run"
    done = run_script(*flags, devices=1, **OPTIMISED)
    assert done.returncode == 0, done.stderr
    lwm = generate.load("run")
    names = [(colour, shape) for colour in samples.COLORS for shape in samples.SHAPES]
    files = [f"{n}.png" for n in range(16)]
    for n, name in enumerate(names):
        Image.fromarray(samples.draw_frame(*name, n % 4, 1)).save(files[n])
    captions = [f"a {colour} {shape}" for colour, shape in names]
    assert np.equal(generate.complete(lwm, [""] * 16, files), captions).sum() >= 14
    sampling = replace(lwm, decoding=replace(lwm.decoding, temperature=0.7))
    drawn = [codebook.decode(lwm.codebook, c) for c in generate.draw(sampling, captions, frames=1)]
    assert np.equal(list(map(describe, drawn)), captions).sum() >= 10

    generate.main(["run", "--prompt", "a blue cross moves up", "--out", "clip.gif"])
    with Image.open("clip.gif") as clip:
        assert (clip.n_frames, clip.size) == (3, (48, 48))
    generate.main(["run", "--image", "clip.gif"])
    assert capsys.readouterr().out.startswith("a blue cross")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--out x.jpg", r"ends in \.png or \.gif"),
        ("--frames 2", "give --out"),
        ("--out x.gif --frames 0", "--frames is 0"),
        ("--out x.gif --image y.png", "give no --image"),
        ("--out x.png", "no vision codes"),
    ],
)
def test_drawing_that_cannot_work_is_refused(flags, message):
    convert.export(Path("llama"), random_params(LLAMA), LLAMA, BYTES)
    with pytest.raises(SystemExit, match=message):
        generate.main(["llama", *flags.split()])


@pytest.mark.slow
def test_a_long_prompt_in_blocks_is_continued_as_it_is_densely():
    prompts, decoding = [[*range(5, 45)], [7, 8, 9]], generate.Decoding(max_new_tokens=8)
    dense, in_blocks = (
        generate.generate_ids(random_params(LLAMA), cfg, decoding, prompts)
        for cfg in (LLAMA, replace(LLAMA, attention_block=8))
    )
    assert in_blocks == dense


def test_codes_are_refused_by_an_encoder_decoder_and_by_a_text_model(tmp_path):
    with pytest.raises(UserError, match="vision-codes needs a decoder"):
        replace(FAMILIES["bart"], vision_codes=8)
    Path("data.jsonl").write_text('{"fields": "vision", "vision": [1, 2]}')
    write_jsonl(tmp_path / "valid.jsonl", prose(2))
    with pytest.raises(UserError, match=r"line 1: 'vision' holds codes.*use an lwm preset"):
        run_gpt("--eval-data", "valid.jsonl")
