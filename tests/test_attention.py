"""The fused and narrow paths compute what the plain ones do. Splash is interpreted on the CPU."""

import re
from dataclasses import replace
from functools import partial
from pydoc_data.topics import topics
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import attention
import convert
import model
import train
import utils
from config import PRESETS, Config, ModelConfig, OptimConfig, UserError
from helpers import (
    FAMILIES,
    FLORENCE,
    LWM,
    assert_trees_close,
    decoder_batch,
    norm,
    published,
    random_params,
    state_shapes,
    summed_loss,
    uneven_batch,
)
from plaintrain.inputs.tokenizer import load_tokenizer
from plaintrain.nn import experts
from plaintrain.tools import plan
from test_ring_attention import around_a_ring, attend, inputs, output_and_gradients, segments_of

SPLASH = partial(attend, kernel="interpreted splash")
PACKED = segments_of([301, 0], [13, 150, 1, 129, 8])
SOURCES = segments_of([77, 0], [9, 2, 35, 28, 3])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("causal", "keys", "longest", "block"),
    [(True, PACKED, 4096, 128), (False, SOURCES, 4096, 512), (True, PACKED, 128, 512)],
    ids=["causal", "cross", "in-tiles"],
)
def test_splash_equals_dense_attention_on_packed_rows(causal, keys, longest, block, monkeypatch):
    monkeypatch.setattr(attention, "_LONGEST_FOR_SPLASH", longest)
    monkeypatch.setattr(
        attention, "_SPLASH_BLOCK", block
    )  # At 128, the backward pass is two kernels.
    dense = output_and_gradients(partial(attend, causal=causal), PACKED, keys)
    fused = output_and_gradients(partial(SPLASH, causal=causal), PACKED, keys)
    assert_trees_close(fused, dense, 1e-5)


@pytest.mark.slow
def test_splash_in_a_ring_equals_dense_attention():
    dense = output_and_gradients(partial(attend, causal=True), PACKED, PACKED)
    fused = output_and_gradients(around_a_ring(4, SPLASH, check_vma=False), PACKED, PACKED)
    assert_trees_close(fused, dense, 1e-5)


def gradients(cfg, **mesh):
    arguments = random_params(cfg.model), uneven_batch(cfg.model), jax.random.key(0)
    mesh = utils.make_mesh(jax.devices()[:4], **mesh)
    return jax.jit(partial(train.gradients, cfg, mesh)), arguments


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mesh"), [("bart", {}), ("llama", {"fsdp": 2, "seq": 2})], ids=["unrolled", "ring"]
)
def test_a_step_with_splash_has_the_gradients_of_one_without(family, mesh):
    """With it JAX does not check what differs between devices, so a wrong scale would be silent."""
    layers = {"decoder_layers": 1, "encoder_layers": int(family == "bart")}
    cfg = Config(model=replace(FAMILIES[family], **layers))
    plain, arguments = gradients(cfg)
    fused, _ = gradients(replace(cfg, attention="splash"), **mesh)
    assert_trees_close(fused(*arguments), plain(*arguments), 1e-5)


@pytest.mark.parametrize(("causal", "keys"), [(True, PACKED), (False, SOURCES)])
def test_what_cudnn_is_asked_for_is_dense_attention(causal, keys, monkeypatch):
    real = jax.nn.dot_product_attention

    def on_the_cpu(q, k, v, *, implementation, **options):
        assert implementation == "cudnn" and q.shape[1] % 128 == k.shape[1] % 128 == 0
        return real(q, k, v, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", on_the_cpu)
    dense, fused = (
        output_and_gradients(partial(attend, causal=causal, kernel=kernel), PACKED, keys)
        for kernel in ("xla", "cudnn")
    )
    assert_trees_close(fused, dense, 1e-5)


@pytest.fixture
def an_ampere_card(monkeypatch):
    from jax._src.cudnn import fused_attention_stablehlo as library

    monkeypatch.setattr(library, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(library, "is_cuda_compute_capability_equal", lambda _: False)
    monkeypatch.setattr(library, "check_compute_capability", lambda version: version == "8.0")


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize(
    ("network", "layout"),
    [
        (FAMILIES["bart"], {}),
        (FAMILIES["gpt"], {}),
        (FAMILIES["llama"], {"fsdp": 4}),
        (FAMILIES["moe"], {"fsdp": 4}),
        (LWM, {"seq": 4}),
        (FLORENCE, {}),
        (PRESETS["llama_70b"].model, vars(PRESETS["llama_70b"].mesh)),
    ],
    ids=["bart", "gpt", "llama", "moe", "lwm", "florence", "llama_70b"],
)
def test_whole_steps_lower_to_an_accelerators_own_kernels(
    network, layout, platform, an_ampere_card, monkeypatch
):
    """This goes as far as JAX does without the TPU compiler, which tools/test_plan.py needs."""
    kind = {"tpu": "TPU v5 lite", "cuda": "NVIDIA A100"}[platform]
    device, real = (
        SimpleNamespace(platform=platform, device_kind=kind, compute_capability="8.0"),
        attention.best_kernel,
    )
    monkeypatch.setattr(attention, "best_kernel", lambda cfg, _, *rest: real(cfg, device, *rest))
    cfg, mesh = Config(model=network, precision="bf16"), utils.make_mesh(**layout)
    state, batch = state_shapes(cfg, mesh), uneven_batch(network)
    if "tensor" in layout:
        batch = plan.batch_shapes(replace(cfg, seq_len=4096), mesh, rows=4)
    training, evaluation = (
        step.trace(first, batch).lower(lowering_platforms=(platform,)).as_text()
        for step, first in [
            (train.make_train_step(cfg, mesh, 10), state),
            (train.make_eval_step(cfg, mesh), state.params),
        ]
    )
    on_a_ring = utils.ring_size(mesh) > 1
    kernels = r'kernel_name = "splash_mha_(fwd|dkv)' if platform == "tpu" else r"__cudnn\$fmha\w+"
    counts = [len(set(re.findall(kernels, text))) for text in (training, evaluation)]
    assert counts == ([0, 0] if platform == "cuda" and on_a_ring else [2, 1])
    assert ("collective_permute" in training) == on_a_ring


def test_cudnn_accepts_the_shapes_forwards_and_backwards(an_ampere_card):
    qkv = [x.astype(jnp.bfloat16) for x in inputs(PACKED, PACKED, width=64)[0]]

    def total(qkv):
        return attend(*qkv, PACKED, PACKED, causal=True, kernel="cudnn").sum()

    text = jax.jit(jax.grad(total)).trace(qkv).lower(lowering_platforms=("cuda",)).as_text()
    assert len(set(re.findall(r"__cudnn\$fmha\w+", text))) == 2


@pytest.mark.parametrize(
    ("kind", "precision", "changes", "expected"),
    [
        ("TPU v3", "bf16", {}, "xla"),
        ("TPU v4", "bf16", {"ring": 4}, "splash"),
        ("TPU v6 lite", "fp32", {}, "xla"),
        ("NVIDIA H100 9.0", "fp16", {}, "cudnn"),
        ("NVIDIA H100 9.0", "fp32", {}, "xla"),
        ("NVIDIA H100 9.0", "bf16", {"ring": 2}, "xla"),
        ("NVIDIA H100 9.0", "bf16", {"length": 16384}, "xla"),
        ("NVIDIA H100 9.0", "bf16", {"cfg": ModelConfig(heads=3)}, "cudnn"),
        ("NVIDIA H100 9.0", "bf16", {"cfg": ModelConfig(heads=2)}, "xla"),
        ("NVIDIA A100 8.0", "bf16", {"cfg": ModelConfig(heads=3)}, "xla"),
        ("NVIDIA T4 7.5", "fp16", {}, "xla"),
    ],
)
def test_the_kernel_follows_the_device_and_the_shapes(kind, precision, changes, expected):
    platform = "tpu" if "TPU" in kind else "gpu"
    device = SimpleNamespace(platform=platform, device_kind=kind, compute_capability=kind[-3:])
    settings = {"cfg": ModelConfig(), "length": 256, "ring": 1} | changes
    assert attention.best_kernel(device=device, precision=precision, **settings) == expected


def test_splash_is_refused_where_it_does_not_compile():
    devices = np.array([SimpleNamespace(platform="tpu", device_kind="TPU v3")])
    with pytest.raises(UserError, match="needs a TPU from v4 on"):
        utils.attention_kernel(
            Config(attention="splash"), SimpleNamespace(devices=devices, shape={})
        )


@pytest.mark.parametrize(
    ("kind", "flags", "expected"),
    [
        ("Tesla T4 7.5", {}, "fp16"),
        ("Tesla P100-PCIE-16GB 6.0", {}, "fp16"),
        ("Tesla V100-SXM2-16GB 7.0", {"precision": "bf16"}, "bf16"),
        ("NVIDIA GeForce RTX 2080 7.5", {"gradient_release": True}, "fp32"),
        ("NVIDIA A100 8.0", {}, "bf16"),
        ("AMD Instinct MI300X gfx", {}, "bf16"),
    ],
)
def test_the_precision_follows_the_card(kind, flags, expected):
    device = SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=kind[-3:])
    cfg = Config(optim=OptimConfig(clip_norm=0), **flags)
    assert utils.precision(cfg, SimpleNamespace(devices=np.array([device]))) == expected


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bart", "moe"])
def test_the_forms_for_a_tpu_compute_what_the_others_do(family, monkeypatch):
    cfg = Config(model=replace(FAMILIES[family], decoder_layers=1, dropout=0.1))
    plain, arguments = gradients(cfg)
    expected = plain(*arguments)
    for module in model, experts:
        monkeypatch.setattr(module, "on_tpu", lambda: True)
    for_a_tpu, _ = gradients(cfg)
    text = for_a_tpu.trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    assert ("ragged_dot" in text) == (family == "moe")
    assert_trees_close(for_a_tpu(*arguments), expected, 1e-5)


def test_the_forms_go_by_the_mesh_and_not_by_this_machine():
    chip, seen = jax.sharding.AbstractDevice("TPU v5 lite", 1, "tpu"), []
    mesh = jax.sharding.AbstractMesh((1,), ("data",), abstract_device=chip)
    traced = jax.shard_map(
        lambda: seen.append(attention.on_tpu()), mesh=mesh, in_specs=(), out_specs=None
    )
    jax.eval_shape(traced)
    assert seen == [True] and not attention.on_tpu()


@pytest.mark.parametrize("shared", [0, -100])
def test_logits_in_bf16_keep_the_loss_and_its_gradient_wherever_they_lie(shared):
    """The twin of the test on GPT-2, whose logits all lie near -100."""
    rng = np.random.default_rng(0)
    head, x = (rng.normal(size=s).astype(jnp.bfloat16) for s in ((300, 16), (8, 250, 16)))
    head[:, 0], x[..., 0] = shared, 1
    head, cfg = head.astype(np.float32), ModelConfig(loss_chunk=512)
    best = (x.astype(np.float32) @ head.T).argmax(-1)
    targets, weights = np.where(rng.random(best.shape) < 0.5, best, 7), np.ones(best.shape)

    def whole(head):
        logits = x.astype(np.float32) @ head.T
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).sum()

    def chunked(head):
        return summed_loss(cfg, head, x, targets, weights)

    expected, its_grad = jax.value_and_grad(whole)(head)
    total, correct = jax.jit(chunked)(head)  # Without a gradient, no logit is rounded.
    assert float(total) == pytest.approx(float(expected), rel=1e-5)
    assert correct == (targets == best).sum()
    (total, correct), grad = jax.jit(jax.value_and_grad(chunked, has_aux=True))(head)
    assert abs(total - expected) / targets.size < 0.002
    assert abs(correct - (targets == best).sum()) / targets.size < 0.015
    assert norm(grad - its_grad) < 2**-8 * norm(its_grad)


def test_equal_logits_share_the_point_for_a_right_guess():
    head, x = np.array([[1.0], [1], [0]], "f"), np.ones((1, 3, 1), "f")
    targets, weights = np.array([[0, 1, 2]]), np.ones((1, 3), "f")
    assert summed_loss(ModelConfig(), head, x, targets, weights)[1] == 0.5 + 0.5 + 0


@pytest.mark.slow
def test_gpt2s_published_weights_keep_their_loss_in_a_bf16_step():
    folder = published("openai-community/gpt2")
    net, words = convert.load_config(folder), load_tokenizer(str(folder), for_decoder=True)
    ids = words.backend.encode(" ".join(topics["exceptions"].split())).ids
    arguments = (
        convert.load_params(folder, net),
        decoder_batch([[ids[:257]]], 256),
        jax.random.key(0),
    )
    cfg, mesh = Config(model=replace(net, dropout=0)), utils.make_mesh(jax.devices()[:1])

    def loss(precision):
        step = partial(train.gradients, replace(cfg, precision=precision), mesh)
        return float(jax.jit(lambda *inputs: step(*inputs)[1]["loss"])(*arguments))

    assert 2 < (exact := loss("fp32")) < 5 and abs(loss("bf16") - exact) < 0.008


@pytest.mark.slow
def test_in_bf16_matrices_are_gathered_in_bf16_and_their_gradients_added_in_float32():
    cfg = Config(model=FAMILIES["moe"], precision="bf16")
    (sharded, arguments), (whole, _) = gradients(cfg, fsdp=4), gradients(cfg)
    text = sharded.lower(*arguments).as_text()
    gathered = set(re.findall(r'all_gather".*-> tensor<(\w+)>', text))
    assert {shape for shape in gathered if "bf16" not in shape} == {"32xf32", "32x8xf32"}  # router
    scattered = re.findall(r'reduce_scatter".*?-> tensor<\w+x(\w+)>', text, re.DOTALL)
    assert set(scattered) == {"f32"}
    exact = gradients(replace(cfg, precision="fp32"))[0](*arguments)[0]
    ours, unsharded = (norm(optax.tree.sub(f(*arguments)[0], exact)) for f in (sharded, whole))
    assert ours < 1.2 * unsharded  # It adds nothing to bf16's own error.
