"""--mesh.tensor divides each layer's work, and never changes a result."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import convert
import generate
import train
import utils
from config import PRESETS, Config, OptimConfig, UserError, parse_args
from helpers import (
    BYTES,
    FAMILIES,
    LWM,
    ONE_STAGE,
    assert_trees_close,
    count_params,
    random_params,
    run_gpt,
    state_shapes,
    uneven_batch,
)
from plaintrain.runs import identity
from plaintrain.system import memory
from plaintrain.tools import plan
from test_hosts import FLAGS, assert_same_run, on_two_hosts, succeeded
from test_mesh import KEY, on_a_mesh, with_dropout, without_a_mesh

ADAPTED = {"lora_rank": 4, "lora_alpha": 8}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cfg", "mesh", "settings"),
    [
        (with_dropout("bart"), {"tensor": 4, "fsdp": 2}, {}),
        (with_dropout("moe"), {"tensor": 2, "fsdp": 2, "seq": 2}, {"accum": 2}),
        (replace(with_dropout("gpt"), **ADAPTED), {"tensor": 2, "fsdp": 2}, {}),
        (replace(LWM, qk_norm=True, decoder_layers=1), {"tensor": 2}, {"attention": "splash"}),
        (replace(ONE_STAGE, drop_path=0.3), {"tensor": 2}, {}),
    ],
    ids=["bart", "experts-on-a-ring", "lora", "fused", "florence"],
)
def test_raw_gradients_are_those_of_one_device(cfg, mesh, settings):
    result = on_a_mesh(Config(model=cfg, **settings), utils.make_mesh(**mesh))
    assert_trees_close(result, without_a_mesh(cfg), 1e-5)


@pytest.mark.slow
def test_rows_that_do_not_divide_lose_no_token():
    cfg = replace(with_dropout("gpt"), width=24, heads=3, decoder_layers=1)  # Rows have 32 places.
    result = on_a_mesh(Config(model=cfg), utils.make_mesh(jax.devices()[:3], tensor=3))
    assert_trees_close(result, without_a_mesh(cfg), 1e-5)


@pytest.mark.slow
def test_gradient_release_takes_the_same_step():
    cfg = Config(model=with_dropout("gpt"), optim=OptimConfig(clip_norm=0, warmup_steps=0, eps=1))

    def stepped(cfg, mesh):
        state = train.init_state(cfg, mesh, random_params(cfg.model))
        return train.make_train_step(cfg, mesh, 10)(state, uneven_batch(cfg.model))

    released = stepped(replace(cfg, gradient_release=True), utils.make_mesh(fsdp=2, tensor=2))
    assert_trees_close(released, stepped(cfg, utils.make_mesh(jax.devices()[:1])), 1e-5)


@pytest.mark.slow
def test_a_branch_takes_one_all_reduce_each_way_and_no_weight_is_gathered():
    cfg = Config(model=replace(FAMILIES["llama"], decoder_layers=5))
    mesh = utils.make_mesh(jax.devices()[:2], tensor=2)
    arguments = state_shapes(cfg, mesh).params, uneven_batch(cfg.model), KEY
    text = jax.jit(partial(train.gradients, cfg, mesh)).lower(*arguments).compile().as_text()

    assert list(plan.collectives(text)) == ["all-reduce"]
    reduced = [op for op in plan.operations(text) if op.kind == "all-reduce"]
    assert sum(op.times * op.result.count("[16,32,32]") for op in reduced) == 5 * 2 * 2


def test_the_closest_devices_split_a_layer_and_share_their_rows():
    mesh = utils.make_mesh(fsdp=0, seq=2, tensor=2)
    assert dict(mesh.shape) == {"data": 1, "fsdp": 2, "seq": 2, "tensor": 2}
    assert [device.id for device in mesh.devices[0, 1, 0]] == [4, 5]
    assert utils.batch_sharding(mesh).shard_shape((8, 5)) == (4, 5)


def test_llama_70b_has_the_published_size_and_each_device_its_share():
    cfg = PRESETS["llama_70b"]
    assert count_params(cfg.model) == 68_976_648_192
    state = state_shapes(cfg, utils.make_mesh(**vars(cfg.mesh)))
    assert memory.bytes_per_device(state) == pytest.approx(12 * 68_976_648_192 / 8, rel=0.025)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mesh.tensor 3", "--mesh.tensor 3 does not divide the number of devices, 8"),
        ("--mesh.tensor 2 --mesh.fsdp 8", "4, which is 8 devices over --mesh.tensor 2; give 1 or"),
        ("--mesh.tensor 4 --model.mlp-width 30", "heads 2 or --model.mlp-width 30; give 1 or 2."),
        ("--mesh.tensor 2 --model.kv-heads 1", "divide --model.kv-heads 1; give 1."),
        ("--mesh.tensor 2 --batch-size 6", "over 4 groups of devices (--mesh.tensor)"),
        ("--mesh.tensor 2 --gradient-release --optim.name muon", "muon under tensor parallelism"),
        ("--mesh.tensor 0", "--mesh.tensor is 0"),
    ],
)
def test_what_does_not_divide_or_combine_is_refused(flags, message, corpus_file):
    with pytest.raises(UserError, match=re.escape(message)):
        run_gpt(*flags.split(), "--out", "run")
    assert not Path("run").exists()


@pytest.mark.slow
def test_two_hosts_split_each_layer_and_one_process_resumes_them(corpus_file):
    flags = [*FLAGS, "--model.heads", "4", "--predictions", "1"]
    first, _ = succeeded(on_two_hosts(*flags, "--steps", 3, "--mesh.tensor", 4, "--out", "two"))
    assert "on 2 hosts, tensor parallelism over 4: each holds" in first.stdout
    run_gpt(*flags, "--steps", 6, "--out", "two")
    assert_same_run("two", run_gpt(*flags, "--steps", 6, "--out", "one"), "one")


def test_the_split_is_no_part_of_a_runs_name():
    split = parse_args(["--preset", "gpt_tiny", "--mesh.tensor", "2"])
    assert identity.folder(split) == identity.folder(PRESETS["gpt_tiny"])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bart", "moe"])
def test_a_split_model_generates_the_same_text_and_is_never_gathered(family, monkeypatch, capsys):
    cfg = replace(FAMILIES[family], decoder_layers=1)
    convert.export(Path("model"), random_params(cfg), cfg, BYTES)
    real, calls, texts = generate._loop, [], []
    monkeypatch.setattr(generate, "_loop", lambda *given: calls.append(given) or real(*given))
    for devices in "12":
        flags = "--prompt", "a river", "--max-new-tokens", "9", "--min-new-tokens", "9"
        generate.main(["model", *flags, "--beams", "2", "--mesh.tensor", devices])
        texts.append(capsys.readouterr().out)

    assert texts[0] == texts[1] and texts[0].strip()
    up = calls[1][0]["decoder"]["layers"][0]["mlp"]["up"]["weight"]
    assert [np.shape(shard.data)[-1] for shard in up.addressable_shards] == [24, 24]
    assert list(plan.collectives(real.lower(*calls[1]).compile().as_text())) == ["all-reduce"]
    with pytest.raises(SystemExit, match=r"--mesh\.tensor 8 does not divide --model\.heads 4"):
        generate.main(["model", "--mesh.tensor", "8"])
