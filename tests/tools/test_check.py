"""--check passes on sound code, and names the comparison that a fault breaks."""

import re
from dataclasses import replace
from pathlib import Path

import jax
import pytest

import attention
import checkpoint
import convert
import model
import train
import utils
from config import PRESETS, parse_args
from helpers import ONE_STAGE, SMALL, SMALL_GPT, run_gpt, snapshot
from plaintrain import search, trees
from plaintrain.nn import ring_attention
from plaintrain.runs import comparisons, setup
from plaintrain.tools import check

pytestmark = pytest.mark.slow

COMPARISONS = ["checkpoint", "gradients", "packing", "KV cache", "export"]


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(check, "_TIMED_SECONDS", 0.01)


@pytest.fixture
def fault(monkeypatch):
    """Like monkeypatch.setattr, but no function that JAX traced before or after is reused."""
    jax.clear_caches()
    yield monkeypatch.setattr
    jax.clear_caches()


def checked(*flags):
    train.main([*map(str, flags), "--data", "no such corpus", "--check"])


def compare_gradients(*flags):
    cfg = parse_args(list(map(str, flags)))
    mesh = utils.make_mesh(**vars(cfg.mesh))
    cfg = setup.without_data(cfg, mesh)
    params = comparisons.random_params(cfg.model)
    return comparisons.compare_gradients(cfg, mesh, params, train.gradients_to_check)


def test_the_report_has_what_a_bug_report_needs_and_no_file_is_left(capsys):
    checked(*SMALL_GPT, "--model.decoder-layers", 5, "--mesh.fsdp", 2)
    report = capsys.readouterr().out
    assert re.findall(r"(?m)^passed +(.*?):", report) == COMPARISONS
    for expected in f"jax {jax.__version__}", "8 x cpu, fp32, FSDP over 2", "2 layers of width 16":
        assert expected in report
    assert re.search(r"speed +[\d,]+ tokens/s with xla", report) and "by our estimate" in report
    assert not list(Path().iterdir())


def image_flags():
    settings = {name: value for name, value in vars(ONE_STAGE).items() if name.startswith("image_")}
    each = [[f"--model.{name}", *jax.tree.leaves(value)] for name, value in settings.items()]
    return [word for words in each for word in words]


@pytest.mark.parametrize(
    "flags",
    [
        [*SMALL, "--precision", "bf16", "--attention", "splash", "--batch-size", 16, "--accum", 2],
        [*SMALL_GPT, "--preset", "moe_tiny", "--precision", "bf16", "--mesh.tensor", 2],
        [*SMALL_GPT, "--preset", "lwm_tiny", "--precision", "fp16", "--mesh.seq", 2],
        [*SMALL, "--preset", "florence_tiny", *image_flags(), "--lora.rank", 2],
    ],
    ids=["bart with splash", "experts", "ring", "florence with lora"],
)
def test_every_family_passes(flags, capsys):
    checked(*flags)
    report = capsys.readouterr().out
    kernels = re.findall(r"tokens/s with (.*) attention", report)
    assert kernels == (["interpreted splash", "xla"] if "splash" in flags else ["xla"])
    assert report.endswith("All checks passed.\n")


def test_a_run_in_the_folder_is_left_as_it_is(corpus_file):
    run_gpt("--steps", 1, "--out", "run")
    before, names = snapshot("run"), sorted(Path("run").iterdir())
    checked("--out", "run")
    assert snapshot("run") == before and sorted(Path("run").iterdir()) == names


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_shrinks_to_a_model_of_its_own_width(name):
    net = PRESETS[name].model
    shallow = check._with_few_layers(net)
    assert shallow.decoder_layers <= 2 and trees.size(model.param_table(shallow)) < 2e9
    depths = {
        key: getattr(net, key) for key in ("encoder_layers", "decoder_layers", "image_depths")
    }
    assert replace(shallow, **depths) == net


def test_the_image_encoders_gradients_are_accurate_in_bf16_on_many_pixels():
    flags = "--preset", "florence_tiny", *image_flags(), "--model.image-size", 24
    flags += "--model.image-widths", 32
    assert compare_gradients(*SMALL, *flags, "--batch-size", 256, "--precision", "bf16").passed


def without_segments(attend):
    def broken(reach, q, k, v, q_segments, k_segments, *rest, **options):
        return attend(reach, q, k, v, q_segments * 0 + 1, k_segments * 0 + 1, *rest, **options)

    return broken


@pytest.mark.parametrize(
    ("module", "name", "flags"),
    [
        (attention, "splash", ["--attention", "splash", "--precision", "bf16"]),
        (ring_attention, "attend", ["--model.attention-block", 16]),
    ],
    ids=["splash", "tiles"],
)
def test_a_kernel_that_drops_the_segment_ids_fails(module, name, flags, fault):
    fault(module, name, without_segments(getattr(module, name)))
    comparison = compare_gradients(*SMALL_GPT, *flags)
    assert comparison.error > 3 * comparison.tolerance


def test_one_gradient_that_is_scaled_wrongly_fails_and_is_named(fault):
    real = train.mean_over_devices

    def mean_over_devices(mesh, grad, partition):
        return real(mesh, grad, partition) * (1.1 if grad.shape == (1, 16, 32) else 1)

    fault(train, "mean_over_devices", mean_over_devices)
    comparison = compare_gradients(*SMALL_GPT, "--precision", "bf16")
    assert not comparison.passed and comparison.where == "decoder.layers.mlp.up.weight"


def test_a_generation_loop_that_forgets_its_cache_fails(fault):
    real = search.greedy_or_sample

    def greedy_or_sample(decoding, step, *rest):
        return real(decoding, lambda cache, *inputs: (step(cache, *inputs)[0], cache), *rest)

    fault(search, "greedy_or_sample", greedy_or_sample)
    net = replace(PRESETS["llama_tiny"].model, vocab_size=300)
    params = comparisons.random_params(net)
    assert not check._compare_kv_cache(net, utils.make_mesh(), params).passed


def test_each_failure_is_named_and_the_exit_status_is_not_zero(fault, capsys):
    mean, extended, attend = train.mean_over_devices, model.Cache.extended, model.attend
    tensor, restore = convert._tensor, checkpoint.restore

    def stale(cache, k, v):
        return cache if k.shape[1] == 1 else extended(cache, k, v)

    def across_documents(cfg, compute, kind, q, k, v, *segments, **options):
        return attend(cfg, compute, kind, q, k, v, *(each > 0 for each in segments), **options)

    def restore_wrongly(*arguments):
        state, progress = restore(*arguments)
        return replace(state, step=state.step + 1), progress

    fault(train, "mean_over_devices", lambda *arguments: 8 * mean(*arguments))
    fault(model.Cache, "extended", stale)
    fault(model, "attend", across_documents)
    fault(convert, "_tensor", lambda *arguments: 1.01 * tensor(*arguments))
    fault(checkpoint, "restore", restore_wrongly)
    with pytest.raises(SystemExit, match=f"^error: the check failed: {', '.join(COMPARISONS)}"):
        checked(*SMALL_GPT)
    assert re.findall(r"(?m)^FAILED +(.*?): error", capsys.readouterr().out) == COMPARISONS
    assert not Path("runs").exists()


def test_an_exception_fails_its_own_comparison_and_the_others_still_run(monkeypatch, capsys):
    monkeypatch.setattr(comparisons, "compare_gradients", lambda *_: 1 / 0)
    with pytest.raises(SystemExit, match=r"the check failed: gradients\."):
        checked(*SMALL_GPT)
    report = capsys.readouterr().out
    assert "ZeroDivisionError" in report and report.count("\npassed ") == 4
