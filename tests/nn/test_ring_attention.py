"""Attention in blocks and around a ring equals dense attention, in linear memory."""

from collections import Counter
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import attention
import model
import train
import utils
from config import Config, ModelConfig, UserError
from helpers import (
    FAMILIES,
    OPTIMISED,
    SMALL_GPT,
    assert_trees_close,
    decoder_batch,
    metrics_of,
    prose,
    run_gpt,
    run_script,
    run_small,
    state_shapes,
    write_jsonl,
)
from plaintrain.nn import ring_attention

pytestmark = pytest.mark.slow


def attend(*arrays, causal, block=10**6, ring=1, kernel="xla"):
    cfg, kind = ModelConfig(attention_block=block), "causal" if causal else "bidirectional"
    return model.attend(cfg, model.Compute(seq=ring, kernel=kernel), kind, *arrays)


def segments_of(*rows):
    """From each row's document lengths. The last number is its padding."""
    return np.stack([np.repeat([*range(1, len(row)), 0], row) for row in rows])


def inputs(q_segments, k_segments, width=8):
    rng, (B, T), S = np.random.default_rng(0), q_segments.shape, k_segments.shape[1]
    q, d_out = rng.normal(size=(2, B, T, 4, width)).astype(np.float32)
    k, v = rng.normal(size=(2, B, S, 2, width)).astype(np.float32)
    return (q, k, v), d_out


def output_and_gradients(function, q_segments, k_segments, width=8):
    """Of the real queries: what padding attends to is left open."""
    qkv, d_out = inputs(q_segments, k_segments, width)
    real = (q_segments > 0)[..., None, None]

    @jax.jit
    def both(*qkv):
        out, pull_back = jax.vjp(lambda *qkv: function(*qkv, q_segments, k_segments) * real, *qkv)
        return out, pull_back(d_out)

    return both(*qkv)


def around_a_ring(devices, form, check_vma=True):
    """The `form` of attention on each device's part, as a function of whole rows."""
    mesh = utils.make_mesh(jax.devices()[:devices], seq=devices)

    @jax.shard_map(mesh=mesh, in_specs=P(), out_specs=P(), check_vma=check_vma)
    def whole(*arrays):
        B, T = arrays[0].shape[:2]
        places = (
            ring_attention.own_part(jnp.arange(1, T + 1)[None], devices)[0] - 1
        )  # -1 is padding.
        own = (x[:, places] for x in arrays[:3])
        segments = ring_attention.own_part(arrays[3], devices)
        out = form(*own, segments, segments, causal=True, ring=devices)
        return lax.psum(jnp.zeros((B, T + 1, *out.shape[2:])).at[:, places].set(out), "seq")[:, :T]

    return whole


# 100 tokens divide over none of the three rings' pieces but the first's.
PACKED = segments_of([100, 0], [13, 50, 1, 29, 7], [3, 97])


@pytest.mark.parametrize("devices", [2, 4, 8])
def test_a_ring_equals_dense_attention_with_documents_across_devices(devices):
    dense = output_and_gradients(partial(attend, causal=True), PACKED, PACKED)
    in_a_ring = around_a_ring(devices, partial(attend, block=4))
    assert_trees_close(output_and_gradients(in_a_ring, PACKED, PACKED), dense, 1e-5)


@pytest.mark.parametrize(
    ("causal", "keys"),
    [(True, PACKED), (False, segments_of([37, 0], [9, 2, 15, 8, 3], [30, 7]))],
    ids=["causal", "cross"],
)
def test_blocks_on_one_device_equal_dense_attention(causal, keys):
    dense, in_blocks = (
        output_and_gradients(partial(attend, causal=causal, block=block), PACKED, keys)
        for block in (100, 16)
    )
    assert_trees_close(in_blocks, dense, 1e-5)


def tiles_of_each_device(segments, mask=None):
    """How many tiles of 4 by 4 each of four devices really computes."""
    done = Counter()

    def forward(*arguments):
        jax.debug.callback(lambda device: done.update([int(device)]), lax.axis_index("seq"))
        return ring_attention.PLAIN.forward(*arguments)

    def counting(*arrays, causal, ring):
        visible = (lambda _, *pair, causal: mask(*pair)) if mask else model.visible
        kind = "causal" if causal else "bidirectional"
        reach = attention._find_pattern(
            attention.Definition(FAMILIES["gpt"], kind, visible, model.score), 64
        )
        kernel = ring_attention.PLAIN._replace(forward=forward)
        return ring_attention.attend(reach, *arrays, None, block=4, ring=ring, kernel=kernel)

    qkv, _ = inputs(segments, segments)
    jax.block_until_ready(jax.jit(around_a_ring(4, counting))(*qkv, segments, segments))
    jax.effects_barrier()
    return [done[device] for device in range(4)]


def test_causal_work_is_even_and_masked_tiles_are_skipped():
    assert tiles_of_each_device(segments_of([64, 0])) == [16 * 17 / 2 / 4] * 4
    assert sum(tiles_of_each_device(segments_of([16, 16, 16, 16]))) == 3 * (4 * 5 / 2)
    within_five = tiles_of_each_device(
        segments_of([64, 0]), lambda same, d: same & (d >= 0) & (d < 5)
    )
    assert sum(within_five) == 16 + 15


def activation_memory(length, devices=1, **changes):
    network = replace(FAMILIES["llama"], attention_block=128, mlp_chunk=256, **changes)
    cfg, mesh = Config(model=network), utils.make_mesh(jax.devices()[:devices], seq=devices)
    step = train.make_train_step(cfg, mesh, 10)
    compiled = step.lower(state_shapes(cfg, mesh), decoder_batch([[]], length)).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def test_memory_is_linear_in_the_length_and_halves_with_twice_the_ring():
    short, long = activation_memory(4096), activation_memory(40_960)
    assert 5 * short < long < 10.5 * short
    two, four, eight = (activation_memory(40_960, devices) for devices in (2, 4, 8))
    assert 0.45 < four / two < 0.55 and 0.45 < eight / four < 0.55


def test_a_long_rows_mlp_and_logits_never_exist_whole():
    wide = activation_memory(16_384, mlp_width=2048, vocab_size=2048)
    assert wide - activation_memory(16_384) < 16_384 * 2048 * 4 / 4


def test_a_tiny_model_takes_steps_on_one_document_of_32768_tokens(tmp_path):
    write_jsonl(tmp_path / "data.jsonl", [" ".join(prose(800))[:32_767]])
    write_jsonl(tmp_path / "valid.jsonl", prose(2))
    flags = "--eval-data valid.jsonl --seq-len 32768 --model.max-positions 32768 --batch-size 1"
    flags += " --model.heads 1 --mesh.seq 2 --steps 2 --optim.warmup-steps 0 --out run"
    done = run_script(*SMALL_GPT, *flags.split(), devices=2, **OPTIMISED)
    assert done.returncode == 0, done.stderr
    first, second = metrics_of("run", "loss")
    assert second["tokens"] == 2 * 32_768 and second["loss"] < first["loss"]


def test_a_run_goes_on_with_another_ring_and_with_gradient_release(corpus_file):
    flags = "--optim.clip-norm", 0, "--optim.schedule", "constant", "--batch-size", 8
    alone = run_gpt(*flags, "--steps", 2, "--out", "alone")
    run_gpt(*flags, "--steps", 1, "--out", "ring")
    ringed = run_gpt(*flags, "--steps", 2, "--out", "ring", "--mesh.seq", 4, "--gradient-release")
    assert_trees_close(ringed.params, alone.params, 1e-5)
    assert_trees_close(*(metrics_of(out, "eval_loss")[-1] for out in ("ring", "alone")), 1e-5)


@pytest.mark.parametrize(
    ("run", "flags", "message"),
    [
        (run_small, "--mesh.seq 2", "--mesh.seq needs a decoder.*encoder-decoder"),
        (run_gpt, "--mesh.seq 3", "--mesh.seq 3 does not divide .* 8; give 1 or 2 or 4 or 8"),
        (run_gpt, "--mesh.seq 4 --mesh.fsdp 4", "--mesh.fsdp 4 does not divide 2, .* give 1 or 2"),
        (run_gpt, "--mesh.seq 2 --batch-size 6", "over 4 rings .* --batch-size 8"),
    ],
)
def test_a_ring_that_cannot_work_is_refused(corpus_file, run, flags, message):
    with pytest.raises(UserError, match=message):
        run(*flags.split())
