"""The VQGAN against diffusers, and from pictures through training to a drawing."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
from PIL import Image

import generate
import prepare
from helpers import run_gpt, snapshot
from plaintrain.inputs import codebook
from plaintrain.nn import vqgan
from test_hub import REPOS, hub  # noqa: F401

SMALL = {"block_out_channels": (8, 16, 16), "layers_per_block": 2, "norm_num_groups": 4}
SMALL |= {"latent_channels": 6, "vq_embed_dim": 5, "num_vq_embeddings": 40}


def their_model(**sizes):
    from diffusers import VQModel

    levels = len(sizes["block_out_channels"])
    kinds = {"down_block_types": ["DownEncoderBlock2D"] * levels}
    kinds["up_block_types"] = ["UpDecoderBlock2D"] * levels
    return VQModel(**sizes, **kinds, mid_block_add_attention=False).eval()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    theirs = their_model(**SMALL).requires_grad_(False)
    for name, weight in theirs.named_parameters():  # So that every gain, bias and code matters.
        weight += 0.3 * torch.randn_like(weight) * ("norm" in name or "embedding" in name)
    theirs.save_pretrained(folder := tmp_path_factory.mktemp("vqgan"))
    return theirs, folder


@pytest.fixture
def theirs(saved):
    """It is in the folder "vq" too, beside a "film" of two frames."""
    shutil.copytree(saved[1], "vq")
    Path("film").mkdir()
    for number, frame in enumerate(noise(2, 8, 8)):
        Image.fromarray(frame).save(f"film/{number}.png")
    return saved[0]


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)


def their_codes(theirs, pixels):
    latents = theirs.encode(torch.tensor(pixels, dtype=torch.float32).permute(0, 3, 1, 2)).latents
    return theirs.quantize(latents)[2][2].reshape(len(pixels), -1).numpy()


def their_pixels(theirs, codes):
    vectors = theirs.quantize.embedding(torch.tensor(codes)).permute(0, 3, 1, 2)
    return theirs.decode(vectors, force_not_quantize=True).sample.permute(0, 2, 3, 1).numpy()


def codes_in(folder):
    lines = Path(folder, "clips.jsonl").read_text().splitlines()
    return [json.loads(line)["vision"] for line in lines]


@pytest.mark.slow
def test_codes_are_equal_and_pixels_close_to_diffusers(theirs):
    ours, frames = vqgan.load(Path("vq"), grid=4), noise(70, 16, 16)  # Eight devices take 64.
    codes = their_codes(theirs, frames / 127.5 - 1)
    np.testing.assert_array_equal(ours.encode(frames), codes)
    assert len(np.unique(codes)) > 10

    pixels = their_pixels(theirs, grids := codes.reshape(-1, 4, 4))
    np.testing.assert_allclose(vqgan.to_pixels(ours.weights, ours.shape, grids), pixels, atol=1e-4)
    assert np.abs(ours.decode(codes) - (pixels.clip(-1, 1) + 1) * 127.5).max() < 0.51


def test_the_large_world_models_shape_makes_16_by_16_codes_of_256_pixels():
    sizes = {"block_out_channels": (128, 256, 256, 512, 768), "layers_per_block": 2}
    sizes |= {"latent_channels": 64, "num_vq_embeddings": 8192}
    with torch.device("meta"):
        listed = their_model(**sizes).state_dict()
    weights = {name: jax.ShapeDtypeStruct(tuple(w.shape), "f4") for name, w in listed.items()}
    assert round(sum(w.size for w in weights.values()) / 1e6) == 146
    assert vqgan.VQGAN(weights, vqgan.shape_of(sizes), grid=16).side == 256


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pipeline", "flag", "black"),
    [("LDM", "", -1), ("Amused", "", 0), ("Amused", "--black -1", -1)],
)
def test_pictures_are_cropped_to_their_middle_and_each_keeps_its_codes(
    theirs, pipeline, flag, black
):
    shutil.copytree("vq", "whole/vqvae")
    Path("whole/model_index.json").write_text(json.dumps({"_class_name": f"{pipeline}Pipeline"}))
    Path("stills").mkdir()
    for number, picture in enumerate(pictures := noise(3, 8, 20)):
        Image.fromarray(picture).save(f"stills/{number}.png")
        Path(f"stills/{number}.txt").write_text("noise")
    prepare.main(f"stills film --out clips --vqgan whole --grid 2 {flag}".split())

    frames = np.concatenate([pictures[:, :, 6:14], noise(2, 8, 8)])
    *stills, first, second = their_codes(theirs, frames / 255 * (1 - black) + black).tolist()
    *captioned, film = codes_in("clips")
    assert captioned[::2] == captioned[1::2] == stills and film == first + second


@pytest.mark.slow
def test_a_trained_model_draws_and_sees_through_its_own_copy_of_the_vqgan(theirs):
    prepare.main("film --out clips --vqgan vq --grid 2 --frames 1".split())  # noqa: SIM905
    shutil.rmtree("vq")
    run_gpt("--preset", "lwm_tiny", "--data", "clips", "--steps", 1, "--out", "run")
    shutil.rmtree("clips")
    generate.main(["run", "--prompt", "noise", "--out", "drawn.png", "--temperature", "0"])

    loaded = generate.load("run")
    (codes,) = generate.draw(loaded, ["noise"], frames=1)
    expected = (their_pixels(theirs, codes.reshape(1, 2, 2))[0].clip(-1, 1) + 1) * 127.5
    assert np.abs(np.asarray(Image.open("drawn.png")) - expected).max() < 0.51
    seen = np.array(generate._clip_ids(loaded, "film/0.png")[8:12]) - loaded.cfg.vocab_size
    assert seen.tolist() == their_codes(theirs, noise(2, 8, 8) / 127.5 - 1)[0].tolist()


def test_a_pipeline_on_the_hub_gives_only_its_vqgan(theirs, hub, monkeypatch):  # noqa: F811
    files = {f"vqvae/{path.name}": path.read_bytes() for path in Path("vq").iterdir()}
    monkeypatch.setitem(REPOS, ("a/muse", "main"), files | {f"unet/{vqgan.WEIGHTS}": b"large"})
    for out, source in ("a", "--vqgan a/muse"), ("b", "--vqgan vq"), ("c", "--codebook a"):
        prepare.main(f"film --out {out} --grid 2 {source}".split())
    assert hub.fetched == set(files) and codes_in("a") == codes_in("b") == codes_in("c")
    assert codebook.find([Path("a"), Path("b"), Path("c")]).grid == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mid_block_add_attention": True}, "mid_block_add_attention = True"),
        ({"norm_type": "spatial"}, "norm_type = 'spatial'"),
        ({"act_fn": "gelu"}, "act_fn = 'gelu'"),
        ({"in_channels": 4}, "in_channels = 4"),
        ({"up_block_types": ["AttnUpDecoderBlock2D"] * 3}, "up_block_types = .'AttnUp"),
        ({"_class_name": "AutoencoderKL"}, "_class_name = 'AutoencoderKL'"),
        ({"block_out_channels": 8}, "block_out_channels = 8, which is not a valid size"),
        ({"layers_per_block": "2"}, "layers_per_block = '2', which is not a valid size"),
        ({"norm_num_groups": 3}, "norm_num_groups that does not divide"),
        ({"num_vq_embeddings": 41}, r"no weight quantize.embedding.weight of the shape \(41, 5\)"),
        ({"layers_per_block": 1}, "resnets.2.conv1.bias, which its settings do not use"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_what_is_not_implemented_is_refused_by_name(changes, message, theirs):
    path = Path("vq/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(SystemExit, match=message):
        prepare.main(["film", "--out", "clips", "--vqgan", "vq"])
    assert not Path("clips").exists()


@pytest.mark.parametrize(
    ("damage", "flags", "message"),
    [
        (f"vq/{vqgan.WEIGHTS}", "--vqgan vq", "safetensors does not open"),
        ("vq/config.json", "--vqgan vq", "is not a JSON object"),
        ("other", "--vqgan film", "film has no config.json"),
        ("other", "--vqgan vq --patch 2", "--patch is not for a --vqgan"),
        ("other", "--black 0", "--black is only for a --vqgan"),
    ],
)
def test_a_mistake_gets_one_message_and_nothing_is_written(damage, flags, message, theirs):
    Path(damage).write_text("a text")
    before = snapshot(".")
    with pytest.raises(SystemExit, match=message):
        prepare.main(f"film --out clips {flags}".split())
    assert snapshot(".") == before


@pytest.mark.parametrize(
    ("name", "value"),
    [("quant_conv.bias", np.nan), ("quant_conv.weight", 3e38), ("decoder.conv_in.weight", 3e38)],
)
def test_one_that_is_not_finite_is_refused(name, value, theirs):
    weights = safetensors.numpy.load_file(path := "vq/diffusion_pytorch_model.safetensors")
    safetensors.numpy.save_file(weights | {name: np.full_like(weights[name], value)}, path)
    with pytest.raises(SystemExit, match="not finite"):
        prepare.main(["film", "--out", "clips", "--grid", "2", "--vqgan", "vq"])
    assert not list(Path().glob("clips/*"))


def test_weights_in_16_bits_are_read_and_pickles_are_not(theirs):
    path = Path("vq", vqgan.WEIGHTS)
    halved = {k: w.astype("bfloat16") for k, w in safetensors.numpy.load_file(path).items()}
    safetensors.numpy.save_file(halved, path)
    assert all((w == halved[name]).all() for name, w in vqgan.load(Path("vq")).weights.items())
    path.rename("vq/diffusion_pytorch_model.bin")
    with pytest.raises(SystemExit, match="Pickled weights are never opened"):
        prepare.main(["film", "--out", "clips", "--vqgan", "vq"])
