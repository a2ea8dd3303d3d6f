"""The choice of unrolling, recomputation and the loss's chunk."""

import math
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import train
import utils
from config import parse_args
from helpers import run_gpt
from plaintrain.runs.setup import without_data
from plaintrain.system import memory
from plaintrain.tools import plan

V3, V4, V5E, V6E, H100 = "TPU v3", "TPU v4", "TPU v5 lite", "TPU v6 lite", "NVIDIA H100 80GB HBM3"


def planned(flags, kind, count=1):
    """The config, a mesh that only describes its devices, and the batch's shapes."""
    cfg = parse_args(["--preset", *flags.split()])
    platform = "tpu" if "TPU" in kind else "gpu"
    device = SimpleNamespace(platform=platform, device_kind=kind, compute_capability="9.0")
    shape = {"seq": cfg.mesh.seq, "tensor": cfg.mesh.tensor}
    shape["fsdp"] = cfg.mesh.fsdp or count // math.prod(shape.values())
    mesh = SimpleNamespace(devices=np.array([device]), shape=shape, size=count)
    cfg = without_data(replace(cfg, init=None), mesh)
    return cfg, mesh, plan.batch_shapes(cfg, utils.make_mesh(jax.devices()[:1]), cfg.batch_size)


def chosen(*plans):
    net = memory.fitted(*planned(*plans)).model
    return net.unroll, net.remat, net.loss_chunk


LIGHT, FULL = (f"--model.no-unroll --model.remat {remat}" for remat in ("light", "full"))
WHOLE = "--model.unroll --model.remat none"
# The slices of the manual, with the peak in GiB that the TPU compiler gave for this layout.
SLICES = [
    ("bart_base", V5E, 8, f"{WHOLE} --model.loss-chunk 2048", 7.34),
    ("bart_base", V3, 8, f"{LIGHT} --model.loss-chunk 2048", 7.88),
    ("bart_base", V4, 4, f"{WHOLE} --model.loss-chunk 2048", 10.15),
    ("bart_base", V6E, 8, f"{WHOLE} --model.loss-chunk 2048", 8.78),
    ("bart_large", V5E, 8, LIGHT, 12.22),
    ("finetune --model.vocab-size 50265", V5E, 8, LIGHT, 4.51),
    ("gpt2_small", V5E, 8, LIGHT, 5.47),
    ("llama_1b", V5E, 8, FULL, 3.81),
    ("llama_7b", V5E, 16, FULL, 9.78),
    ("mixtral_8x7b", V5E, 256, FULL, 10.98),
    ("lwm_7b", V5E, 32, FULL, 8.02),
    ("lwm_7b --seq-len 1048576 --mesh.seq 64", V4, 512, FULL, 21.13),
]


@pytest.mark.parametrize(("flags", "kind", "count", "layout", "peak"), SLICES)
def test_a_preset_fits_its_slice_by_arithmetic_that_agrees_with_the_compiler(
    flags, kind, count, layout, peak
):
    compiled = planned(f"{flags} --model.loss-chunk 1024 {layout}", kind, count)
    cfg, mesh, batch = planned(flags, kind, count)
    then, now = (memory.fitted(each, mesh, batch) for each in (compiled[0], cfg))
    assert memory.needed(then, mesh, batch) > peak * 2**30
    # Where the arithmetic is too coarse to tell, the layout is the one that was compiled.
    most = max(memory.capacity(mesh), memory.needed(then, mesh, batch))
    assert memory.needed(now, mesh, batch) <= most


@pytest.mark.parametrize(
    ("flags", "kind", "count", "expected"),
    [
        ("gpt2_small", H100, 1, (True, "none", 16384)),
        ("gpt2_small", V5E, 8, (True, "none", 4096)),
        ("gpt2_small", V3, 8, (False, "light", 4096)),  # Its attention is not fused.
        ("gpt2_small --batch-size 128", H100, 1, (True, "light", 16384)),
        ("gpt2_small --batch-size 128 --accum 8", H100, 1, (True, "none", 16384)),
        ("gpt2_small --batch-size 512", H100, 1, (False, "full", 16384)),
        ("bart_large", V5E, 8, (False, "light", 1024)),
        ("llama_1b", H100, 1, (True, "none", 8192)),
        ("llama_1b", H100, 8, (False, "light", 8192)),  # FSDP
        ("llama_7b", V5E, 16, (False, "full", 1024)),
        ("gpt2_small --model.decoder-layers 33", H100, 1, (False, "light", 16384)),
        ("gpt2_small --model.no-unroll", H100, 1, (False, "light", 16384)),
        ("gpt2_small --model.no-unroll-if-fused", H100, 1, (False, "light", 16384)),
        ("gpt2_small --model.remat full --model.loss-chunk 7", H100, 1, (False, "full", 7)),
        ("gpt2_small --model.remat light", H100, 1, (True, "light", 16384)),
        ("llama_7b --model.unroll", V5E, 16, (True, "full", 1024)),
        ("llama_7b --model.remat none", V5E, 16, (False, "none", 1024)),
    ],
)
def test_the_layout_follows_the_memory_the_mesh_and_the_flags(flags, kind, count, expected):
    assert chosen(flags, kind, count) == expected


def test_a_run_prints_its_layout_and_chooses_anew_on_a_resume(corpus_file, capsys, monkeypatch):
    run_gpt("--steps", 1, "--out", "run")
    assert "layout      layers scanned, remat light, loss chunk 48\n" in capsys.readouterr().out
    monkeypatch.setattr(memory, "_FILLED", 0)
    train.main(["--out", "run"])
    assert "layout      layers scanned, remat full" in capsys.readouterr().out
