"""The mesh, accumulation and rematerialisation divide the work and never change the result."""

import re
from dataclasses import replace
from functools import cache, partial

import jax
import numpy as np
import pytest

import convert
import model
import train
import utils
from config import Config
from helpers import (
    BYTES,
    FAMILIES,
    LWM,
    ONE_STAGE,
    assert_trees_close,
    loss_sums,
    norm,
    random_params,
    state_shapes,
    uneven_batch,
)
from plaintrain import trees

KEY = jax.random.key(3)


def with_dropout(family):
    return replace(FAMILIES[family], dropout=0.1, load_balance_weight=0.5)


@cache
def without_a_mesh(cfg):
    batch = uneven_batch(cfg)

    def mean_loss(params):
        total, sums = model.objective(
            params, cfg, batch, model.Compute(), dropout_keys=jax.random.split(KEY, 16)
        )
        counts = model.count_targets(cfg, batch)
        del counts["rows"]
        sums = {key.split(" per ")[0]: value for key, value in sums.items()}
        over = {name: counts.get(f"{name.split('_')[0]}_tokens", 206) for name in sums}
        return total / 206, counts | {name: sums[name] / over[name] for name in sums}

    grads, metrics = jax.jit(jax.grad(mean_loss, has_aux=True))(random_params(cfg))
    assert norm(grads) > 0.5 and metrics["tokens"] == 206
    return trees.trainable(model.param_table(cfg), grads), metrics


def on_a_mesh(cfg, mesh):
    arguments = random_params(cfg.model), uneven_batch(cfg.model), KEY
    return jax.jit(partial(train.gradients, cfg, mesh))(*arguments)


@pytest.mark.parametrize("family", FAMILIES)
def test_raw_gradients_are_the_same_on_every_mesh_with_and_without_accumulation(family):
    cfg = with_dropout(family)
    # Compiling takes long, so the quickest family has the half of the cases that the others lack.
    for fsdp, accum in [(1, 2), (8, 1), (2, 2)] + [(1, 1), (8, 2), (2, 1)] * (family == "llama"):
        result = on_a_mesh(Config(model=cfg, accum=accum), utils.make_mesh(fsdp=fsdp))
        assert_trees_close(result, without_a_mesh(cfg), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cfg", "fsdp", "seq"),
    [
        (with_dropout("gpt"), 2, 2),
        (with_dropout("moe"), 2, 2),
        (LWM, 2, 2),
        (with_dropout("llama"), 0, 8),
    ],
    ids=["gpt", "moe", "lwm", "llama"],
)
def test_raw_gradients_are_the_same_with_rows_split_over_a_ring(cfg, fsdp, seq):
    in_blocks = replace(cfg, attention_block=5, mlp_chunk=7)
    result = on_a_mesh(Config(model=in_blocks, accum=2), utils.make_mesh(fsdp=fsdp, seq=seq))
    assert_trees_close(result, without_a_mesh(cfg), 1e-5)


@pytest.mark.slow
def test_an_encoder_decoders_gradients_are_the_same_in_blocks():
    cfg = with_dropout("bart")
    in_blocks = replace(cfg, attention_block=10, mlp_chunk=7)
    assert_trees_close(
        on_a_mesh(Config(model=in_blocks), utils.make_mesh()), without_a_mesh(cfg), 1e-5
    )


@pytest.mark.slow
def test_florences_gradients_with_drop_path_are_the_same_on_a_mixed_mesh():
    cfg = replace(ONE_STAGE, drop_path=0.3)
    result = on_a_mesh(Config(model=cfg, accum=2), utils.make_mesh(fsdp=4))
    assert_trees_close(result, without_a_mesh(cfg), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "fsdp", "accum", "changes"),
    [
        (1, 1, 16, {"remat": "full"}),
        (4, 4, 1, {"remat": "none", "unroll": True}),
    ],
)
def test_rematerialisation_changes_no_gradient(devices, fsdp, accum, changes):
    cfg, mesh = with_dropout("moe"), utils.make_mesh(jax.devices()[:devices], fsdp=fsdp)
    result = on_a_mesh(Config(model=replace(cfg, **changes), accum=accum), mesh)
    assert_trees_close(result, without_a_mesh(cfg), 1e-5)


@pytest.mark.slow
def test_weights_of_which_no_axis_divides_stay_whole_and_get_the_same_gradient():
    cfg = replace(with_dropout("gpt"), width=20)  # Of 20, 48, 64 and 261, 8 divides two.
    grads, metrics = on_a_mesh(Config(model=cfg), utils.make_mesh(fsdp=8))
    assert grads["embed"].is_fully_replicated
    assert not grads["decoder"]["layers"]["mlp"]["up"]["weight"].is_fully_replicated
    assert_trees_close((grads, metrics), without_a_mesh(cfg), 1e-5)


@pytest.mark.slow
def test_a_mesh_of_the_callers_with_only_a_data_axis_works():
    cfg, mesh = with_dropout("gpt"), jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    assert_trees_close(on_a_mesh(Config(model=cfg), mesh), without_a_mesh(cfg), 1e-5)


@pytest.mark.slow
def test_evaluation_is_the_same_under_fsdp_a_ring_and_accumulation():
    cfg = Config(model=FAMILIES["moe"], accum=2)
    params, batch = random_params(cfg.model), uneven_batch(cfg.model)
    expected = jax.jit(loss_sums, static_argnums=1)(params, cfg.model, batch)
    actual, counts = train.make_eval_step(cfg, utils.make_mesh(fsdp=2, seq=2))(params, batch)
    assert_trees_close(actual, expected, 206 * 1e-5)
    assert counts["tokens"] == 206


# --- Memory ---


def size(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def share_of_each_device(tree):
    shards = [leaf.addressable_shards for leaf in jax.tree.leaves(tree)]
    return [sum(parts[n].data.nbytes for parts in shards) / size(tree) for n in range(8)]


@pytest.mark.slow
def test_each_device_holds_an_eighth_of_the_state_with_gpt2s_vocabulary():
    cfg, mesh = Config(model=replace(FAMILIES["gpt"], vocab_size=50257)), utils.make_mesh(fsdp=8)
    state = train.init_state(cfg, mesh)
    assert share_of_each_device(state) == pytest.approx([1 / 8] * 8, rel=0.001)
    alone = train.init_state(cfg, utils.make_mesh(jax.devices()[:1]))
    assert_trees_close(state, alone, 0)
    state, _ = train.make_train_step(cfg, mesh, 10)(state, uneven_batch(cfg.model))
    assert share_of_each_device(state) == pytest.approx([1 / 8] * 8, rel=0.001)


def deep(family, **changes):
    sizes = {"width": 256, "mlp_width": 512, "decoder_layers": 32, "experts": 0}
    return Config(model=replace(FAMILIES[family], **sizes | changes))


@pytest.mark.slow
@pytest.mark.parametrize(
    "cfg",
    [
        deep("bart", encoder_layers=32),
        replace(deep("llama", remat="none"), precision="bf16"),
        replace(deep("moe", experts=4, remat="full"), accum=2),
    ],
    ids=["light", "none", "full"],
)
def test_no_step_gathers_all_layers_at_once(cfg):
    mesh = utils.make_mesh(fsdp=8)
    shapes = state_shapes(cfg, mesh)
    batch = jax.tree.map(lambda array: array[:, :4], uneven_batch(cfg.model))
    compiled = train.make_train_step(cfg, mesh, 10).lower(shapes, batch).compile()

    gathered = re.findall(r"= \(?\w+\[([\d,]+)\].* all-gather\(", compiled.as_text())
    largest = max(np.prod(list(map(int, shape.split(",")))) for shape in gathered)
    layers = jax.tree.leaves(shapes.params["decoder"]["layers"])
    assert largest == max(leaf.size for leaf in layers) / 32
    # The gradient's shards are an eighth of the weights' size. Kept layers would be a half in bf16.
    assert compiled.memory_analysis().temp_size_in_bytes < 0.4 * size(shapes.params)


def test_fresh_weights_never_exist_whole():
    cfg, mesh = deep("llama"), utils.make_mesh(fsdp=8)
    memory = jax.jit(lambda: train.init_state(cfg, mesh)).lower().compile().memory_analysis()
    whole = size(state_shapes(cfg, mesh))
    assert memory.output_size_in_bytes < 0.13 * whole and memory.temp_size_in_bytes < 0.1 * whole


@pytest.mark.slow
def test_rematerialisation_and_accumulation_each_lower_the_memory():
    def temporaries(remat, accum=1):
        cfg = Config(model=replace(FAMILIES["gpt"], decoder_layers=16, remat=remat), accum=accum)
        mesh = utils.make_mesh(jax.devices()[:1])
        step = train.make_train_step(cfg, mesh, 10)
        compiled = step.lower(state_shapes(cfg, mesh), uneven_batch(cfg.model)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    none, light, full = map(temporaries, ("none", "light", "full"))
    assert none > 1.5 * light > 1.5**2 * full and light > 2 * temporaries("light", accum=8)


@pytest.mark.parametrize("family", ["gpt", "moe"])
def test_sharded_weights_go_out_to_several_files_and_come_back_as_shards(
    family, tmp_path, monkeypatch
):
    monkeypatch.setattr(convert, "_FILE_BYTES", 30_000)
    cfg = FAMILIES[family]
    params = random_params(cfg)
    shardings = utils.shardings(params, cfg, utils.make_mesh(fsdp=8))
    convert.export(tmp_path, jax.device_put(params, shardings), cfg, BYTES)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2

    read, sizes = convert._OnDisk.__getitem__, []
    monkeypatch.setattr(
        convert._OnDisk, "__getitem__", lambda *a: sizes.append(read(*a).size) or read(*a)
    )
    loaded = convert.load_params(tmp_path, cfg, shardings)
    assert_trees_close(loaded, params, 0)
    assert share_of_each_device(loaded) == [1 / 8] * 8
    assert max(sizes) == params["embed"].size / 8
