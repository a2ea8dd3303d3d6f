"""Florence-2 against transformers, on random weights: the published ones may not be obtainable."""

import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers import AutoProcessor, Florence2ForConditionalGeneration

import convert
import generate
import model
import train
import utils
from config import PRESETS, Config, OptimConfig, UserError
from helpers import (
    BYTES,
    FLORENCE,
    assert_trees_close,
    count_params,
    loaded_whole,
    mean_loss_and_grads,
    published,
    random_params,
    uneven_batch,
)
from model import Compute, fold, scan_layers
from plaintrain.hf import florence
from plaintrain.nn import image_encoder

IMAGE = BYTES.vocab_size
# At 40 pixels the stages have 10, 5 and 3 places a side, so the windows of 4 need padding.
VISION = {"embed_dim": [8, 12, 16], "depths": [1, 2, 1], "num_heads": [2, 3, 1]}
VISION |= {"num_groups": [1, 2, 4], "patch_size": [7, 3, 3], "patch_stride": [4, 2, 2]}
VISION |= {"patch_padding": [3, 1, 1], "patch_prenorm": [False, True, True], "window_size": 4}


def random_model():
    text = {"model_type": "bart", "vocab_size": IMAGE + 1, "d_model": 24}
    for stack in ("encoder", "decoder"):
        text |= {f"{stack}_layers": 2, f"{stack}_attention_heads": 2, f"{stack}_ffn_dim": 32}
    config = transformers.Florence2Config(
        text_config=text, vision_config=VISION | {"projection_dim": 24}, image_token_id=IMAGE
    )
    torch.manual_seed(0)
    theirs = Florence2ForConditionalGeneration(config)
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return theirs.eval()


def reloaded(folder):
    return loaded_whole(Florence2ForConditionalGeneration, folder)


def their_inputs(cfg, batch):
    source = batch.source
    pixels = (source.pixels / 255 - cfg.image_mean) / cfg.image_std
    is_image = np.arange(source.tokens.shape[1]) < cfg.image_tokens
    return {
        "input_ids": torch.tensor(np.where(is_image, IMAGE, source.tokens)).long(),
        "attention_mask": torch.tensor(source.segments > 0).long(),
        "pixel_values": torch.tensor(pixels).float().permute(0, 3, 1, 2),
        "labels": torch.tensor(np.where(batch.weights > 0, batch.targets, -100)).long(),
    }


@pytest.mark.slow
def test_logits_and_gradients_match_and_the_export_reloads(tmp_path):
    theirs = random_model()
    theirs.save_pretrained(tmp_path / "in")
    cfg = convert.load_config(tmp_path / "in", replace(FLORENCE, image_size=40))
    params = convert.load_params(tmp_path / "in", cfg)
    assert count_params(cfg) == theirs.num_parameters()
    batch = jax.tree.map(lambda array: array[6:11], uneven_batch(cfg))
    real = batch.weights > 0

    output = theirs(**their_inputs(cfg, batch))
    expected = output.logits.detach().numpy()[real]
    logits = jax.jit(model.logits, static_argnums=1)(params, cfg, batch)
    np.testing.assert_allclose(logits[real], expected, rtol=0, atol=1e-4)

    output.loss.backward()
    _, grads = mean_loss_and_grads(params, cfg, batch)
    convert.export(tmp_path / "grads", grads, cfg, BYTES)
    ours = {name: w.detach().numpy() for name, w in reloaded("grads").named_parameters()}
    assert_trees_close(ours, {name: w.grad.numpy() for name, w in theirs.named_parameters()}, 1e-5)
    assert np.abs(ours["model.vision_tower.convs.0.conv.weight"]).max() > 1e-3

    convert.export(tmp_path / "out", params, cfg, BYTES)
    assert convert.load_config(tmp_path / "out", replace(cfg, image_size=0)) == cfg
    again = reloaded("out")
    assert_trees_close(again.state_dict(), theirs.state_dict(), 1e-5)
    np.testing.assert_array_equal(again(**their_inputs(cfg, batch)).logits.detach()[real], expected)


@pytest.mark.slow
@pytest.mark.parametrize("beams", [1, 3])
def test_the_exported_processor_and_model_generate_what_we_do(beams, tmp_path):
    cfg = replace(FLORENCE, vocab_size=IMAGE + 1, max_positions=128, image_mean=(0.1, 0.5, 0.9))
    convert.export(tmp_path / "model", random_params(cfg, seed=2), cfg, BYTES)
    prompts = ["<CAPTION>", "<OPEN_VOCABULARY_DETECTION>a cat", "How many?"]
    rng, pictures = np.random.default_rng(0), [f"{n}.png" for n in range(3)]
    for name in pictures:
        Image.fromarray(rng.integers(0, 256, (5, 7, 3), np.uint8)).save(name)

    ours = generate.load("model")
    ours = replace(ours, decoding=replace(ours.decoding, beams=beams, max_new_tokens=10))
    processor, theirs = AutoProcessor.from_pretrained("model"), reloaded("model")
    expected = []
    for prompt, picture in zip(prompts, pictures, strict=True):
        inputs = processor(text=prompt, images=Image.open(picture), return_tensors="pt")
        ids = theirs.generate(**inputs, num_beams=beams, max_new_tokens=10)
        expected += processor.batch_decode(ids, skip_special_tokens=True)
    assert generate.complete(ours, prompts, pictures) == expected and len(set(expected)) > 1

    processor.save_pretrained("model")  # transformers' own way to write it
    Path("model/preprocessor_config.json").unlink(missing_ok=True)
    assert generate.load("model").cfg == ours.cfg


def test_every_task_is_spelled_out_as_the_processor_does(tmp_path):
    convert.export(tmp_path, random_params(FLORENCE), FLORENCE, BYTES)
    processor = AutoProcessor.from_pretrained(tmp_path)
    prompts = [*processor.task_prompts_without_inputs, "plain {text}"]
    prompts += [f"{task} a {{cat}}" for task in processor.task_prompts_with_input]
    assert list(map(florence.spell_out, prompts)) == processor._construct_prompts(prompts)


def test_the_exported_processor_parses_every_tasks_answer_and_keeps_a_bases_settings():
    convert.export(Path("a"), random_params(FLORENCE), FLORENCE, BYTES)
    processor, answer = AutoProcessor.from_pretrained("a"), "cat<loc_0><loc_0><loc_499><loc_999>"
    parsed = {}
    for task in processor.tasks_answer_post_processing_type:
        parsed |= processor.post_process_generation(answer, task=task, image_size=(100, 100))
    assert parsed["<OD>"] == {"bboxes": [[0, 0, 49, 99]], "labels": ["cat"]}

    processor.post_processor_config["ocr"] = {"AREA_THRESHOLD": 0.5}
    processor.save_pretrained("a")
    convert.export(
        Path("b"), random_params(FLORENCE), FLORENCE, BYTES, convert.load_generation(Path("a"))
    )
    assert (
        AutoProcessor.from_pretrained("b").post_processor_config == processor.post_processor_config
    )


@pytest.mark.slow
def test_the_published_model_matches():
    folder = published("florence-community/Florence-2-base")
    Image.radial_gradient("L").convert("RGB").save("picture.png")
    processor = AutoProcessor.from_pretrained(folder)
    theirs = Florence2ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32).eval()
    inputs = processor(text="<CAPTION>", images=Image.open("picture.png"), return_tensors="pt")
    expected = processor.batch_decode(
        theirs.generate(**inputs, max_new_tokens=8), skip_special_tokens=True
    )
    ours = generate.load(str(folder))
    ours = replace(ours, decoding=replace(ours.decoding, max_new_tokens=8))
    assert generate.complete(ours, ["<CAPTION>"], ["picture.png"]) == expected


def test_the_base_preset_has_the_published_size():
    cfg = PRESETS["florence2_base"].model
    assert (count_params(cfg), cfg.image_tokens) == (231_414_016, 577)


@pytest.mark.parametrize(
    ("file", "section", "key", "value"),
    [
        ("config.json", "vision_config", "mlp_ratio", 2.0),
        ("config.json", "vision_config", "patch_prenorm", [True, True]),
        ("config.json", "vision_config", "depths", "deep"),
        ("config.json", "text_config", "scale_embedding", True),
        ("config.json", "text_config", "model_type", "t5"),
        ("preprocessor_config.json", None, "resample", 2),
        ("preprocessor_config.json", None, "size", {"height": 16, "width": 32}),
    ],
)
def test_what_we_cannot_compute_is_refused_by_name(file, section, key, value, tmp_path):
    convert.export(tmp_path, random_params(FLORENCE), FLORENCE, BYTES)
    settings = json.loads(Path(file).read_text())
    settings.get(section, settings)[key] = value
    Path(file).write_text(json.dumps(settings))
    with pytest.raises(UserError, match=key):
        convert.load_config(tmp_path)


def test_a_mix_that_transformers_lacks_keeps_its_image_encoder(tmp_path):
    cfg = replace(FLORENCE, norm="rms")
    convert.export(tmp_path, random_params(cfg), cfg, BYTES)
    assert convert.load_config(tmp_path, cfg) == cfg
    assert_trees_close(convert.load_params(tmp_path, cfg), random_params(cfg), 0)


def test_the_accelerators_depthwise_convolution_equals_the_cpus():
    rng = np.random.default_rng(0)
    arrays = rng.normal(size=(9, 6)).astype("f"), rng.normal(size=(2, 4, 5, 6)).astype("f")
    np.testing.assert_allclose(
        image_encoder._by_groups(*arrays), image_encoder._by_shifts(*arrays), atol=1e-5
    )


def test_drop_path_skips_whole_branches_at_a_rate_that_grows_with_depth():
    one_stage = {
        name: value[:1] for name, value in vars(FLORENCE).items() if np.shape(value) == (2,)
    }
    cfg = replace(FLORENCE, **one_stage, drop_path=0.25)
    pixels = np.random.default_rng(0).integers(0, 256, (1, 16, 16, 3)).repeat(2000, 0)
    seeds = jax.random.bits(jax.random.key(0), (2000,))
    encoder = image_encoder.ImageEncoder(cfg, Compute(), fold, scan_layers)
    tokens = jax.jit(lambda p: encoder.encode(p, pixels, seeds))(random_params(cfg))
    _, counts = np.unique(np.round(tokens[:, 0, 0], 3), return_counts=True)
    # Only the second block drops, and each of its two branches by itself.
    assert sorted(counts / 2000) == pytest.approx([1 / 16, 3 / 16, 3 / 16, 9 / 16], abs=0.035)


@pytest.mark.slow
def test_a_frozen_encoder_has_no_update_decay_or_state_and_the_projector_learns():
    network = replace(FLORENCE, freeze_image_encoder=True)
    cfg = Config(model=network, optim=OptimConfig(weight_decay=1, warmup_steps=0))
    mesh, before = utils.make_mesh(jax.devices()[:1]), random_params(network)
    state, _ = train.make_train_step(cfg, mesh, 10)(
        train.init_state(cfg, mesh, before), uneven_batch(network)
    )
    same = jax.tree.map(np.array_equal, state.params, before)
    moved = {name for name, part in same.items() if not all(jax.tree.leaves(part))}
    assert moved == set(state.opt_state["direction"].mu)
    assert moved == {"embed", "encoder", "decoder", "image_projector"}
