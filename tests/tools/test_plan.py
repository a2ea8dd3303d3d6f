"""--plan through the real compilers, advice on memory, mfu, the profile and the cache."""

import importlib.util
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import data
import train
import utils
from benchmarks import roofline
from config import UserError, parse_args
from helpers import (
    BYTES,
    FAMILIES,
    ROOT,
    SMALL,
    SMALL_GPT,
    count_params,
    metrics_of,
    patched,
    run_gpt,
    run_script,
    uneven_batch,
    unpack,
)
from plaintrain.hf import families
from plaintrain.runs.setup import open_run
from plaintrain.system import flops
from plaintrain.tools import plan

needs_the_compiler = pytest.mark.skipif(
    importlib.util.find_spec("libtpu") is None, reason="jax[tpu] is not installed"
)
needs_nvidias = pytest.mark.skipif(
    importlib.util.find_spec("jax_plugins") is None, reason="JAX's CUDA plugin is not installed"
)
LIMIT = "import resource; resource.setrlimit(resource.RLIMIT_{}, [{}] * 2)"
ONE_LAYER = "--model.decoder-layers 1 --tokenizer bytes --batch-size 4"
ONE_STAGE = "widths 32", "depths 1", "heads 2", "groups 2", "kernels 7", "strides 8", "paddings 3"


def planned(flags):
    return run_script(*flags.split(), devices=1, XLA_FLAGS="", HF_HUB_OFFLINE="1")


def on_h100s(flags, **env):
    """What it prints, and the compiled step."""
    dump = "--xla_dump_to=dump --xla_dump_hlo_module_re=jit_train_step"
    dump += " --xla_backend_optimization_level=0"  # That is only for the kernels' insides.
    done = run_script(*f"{ONE_LAYER} --preset {flags}".split(), devices=1, XLA_FLAGS=dump, **env)
    texts = [path.read_text() for path in Path("dump").glob("*gpu_after_optimizations.txt")]
    return done, "".join(texts)


@pytest.mark.slow
@needs_nvidias
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("bart_tiny --model.encoder-layers 1 --plan h100:1", "bf16, cudnn.*collectives: none"),
        ("gpt_fast_tiny --plan H100:2 --mesh.fsdp 2", "2 x NVIDIA H100.*muon.*all-to-all: "),
        (
            "llama_tiny --plan h100:4 --mesh.fsdp 2 --mesh.tensor 2",
            "all-gather: .*reduce-scatter: ",
        ),
        ("moe_tiny --plan h100:2 --precision fp16", "fp16, cudnn.*all-reduce: "),
        (
            "lwm_tiny --plan h100:2 --mesh.seq 2",
            "sequence parallelism over 2, xla.*collective-permute: ",
        ),
        (" --model.image-".join(["florence_tiny --plan h100:1", *ONE_STAGE]), "images of 32"),
    ],
    ids=lambda value: value.split()[0],
)
def test_a_small_model_of_each_family_compiles_for_h100s_without_data(flags, expected):
    done, text = on_h100s(flags)
    assert (done.returncode, done.stderr) == (0, ""), done
    assert re.search(expected, done.stdout, re.DOTALL) and "peak memory: " in done.stdout
    assert re.search(r"run length: (\S+ steps, or \S+ hours|unknown)", done.stdout)
    parts = roofline.h100_roofline(text)
    assert parts["matmuls"] > 0 and (parts["attention"] > 0) == ("cudnn" in done.stdout)
    assert "__cublas" in text and ("__cudnn$fmha" in text) == ("cudnn" in done.stdout)
    assert [path.name for path in Path().iterdir()] == ["dump"]


@pytest.mark.slow
@needs_nvidias
def test_in_a_scan_cudnn_runs_forwards_once_and_gives_the_mask_no_gradient():
    done, text = on_h100s("gpt_tiny --model.decoder-layers 3 --model.no-unroll --plan h100:1")
    assert "layers scanned, remat light" in done.stdout, done
    forwards, backwards = sorted(
        (op for op in plan.operations(text) if "__cudnn$fmha" in op.line),
        key=lambda op: "Backward" in op.line,
    )
    assert forwards.times == backwards.times == 3
    assert [axes for _, axes in plan.arrays_in(backwards.result)][:-1] == [[4, 4, 128, 16]] * 3


@pytest.mark.slow
@needs_nvidias
def test_a_plan_that_does_not_fit_a_card_fails_with_one_message_and_its_advice_works():
    flags = "gpt_tiny --model.vocab-size 4194304 --model.width 1024 --seq-len 8 --plan h100:4"
    done, _ = on_h100s(flags)
    assert done.returncode == 1 and done.stderr.startswith("error: the step does not fit"), done
    assert "--mesh.fsdp 0" in done.stderr and "state: 48.0" in done.stdout
    done, _ = on_h100s(f"{flags} --mesh.fsdp 4", XLA_PYTHON_CLIENT_MEM_FRACTION="0.92")
    assert done.returncode == 0 and "capacity: 72.78 GiB" in done.stdout, done


@needs_nvidias
def test_with_nvidias_compiler_and_no_card_generating_prints_no_fault():
    model = unpack("format-1") / "decoder-run"
    done = run_script(model, "--max-new-tokens", 1, command=(sys.executable, ROOT / "generate.py"))
    assert (done.returncode, done.stderr) == (0, "")


def test_without_nvidias_compiler_a_plan_says_what_to_install(monkeypatch):
    monkeypatch.setattr(jax._src.xla_bridge, "_topology_factories", {})
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(UserError, match=r'pip install "jax\[cuda13\]"'), plan._h100s(1):
        pass


@pytest.mark.parametrize(
    "target", ["h100", "h100:0", "a100:8", "h100:100000", "v4-33", "v9-8", "v5e-6"]
)
def test_a_plan_for_no_known_devices_is_refused(target):
    with pytest.raises(SystemExit, match=r"not a TPU slice or a number of H100s.*h100:8"):
        train.main(["--preset", "gpt_tiny", "--plan", target])


@pytest.mark.parametrize(
    ("name", "topology"),
    [
        ("v3-8", "v3:2x2"),
        ("v3-32", "v3:4x4"),
        ("v4-8", "v4:2x2x1"),
        ("V4-32", "v4:2x2x4"),
        ("v4-64", "v4:2x4x4"),
        ("v4-512", "v4:4x8x8"),
        ("v5litepod-8", "v5e:2x4"),
        ("v5e-32", "v5e:4x8"),
        ("v5p-640", "v5p:4x4x20"),
        ("v5p-12288", "v5p:16x16x24"),
        ("v6e-1", "v6e:1x1"),
        ("v6e-256", "v6e:16x16"),
        ("tpu7x-16", "tpu7x:2x2x2"),
        ("v5e:4x4", "v5e:4x4"),
    ],
)
def test_a_plan_takes_the_names_that_google_sells(name, topology, monkeypatch):
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(plan, "_tpu_slice", sys.exit)
    with pytest.raises(SystemExit, match=f"^{topology}$"):
        train.main(["--preset", "gpt_tiny", "--plan", name])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--steps 7200", "7,200 steps, or 2.5 hours at an assumed MFU of 40%"),
        ("--tokens 143001", "144 steps, or 0.05 hours at an assumed MFU of 40%"),
        ("--epochs 2", "unknown, since --epochs depends on the data"),
    ],
)
def test_a_plans_duration_is_what_a_pencil_gives(flags, expected):
    cfg = parse_args(["--preset", "gpt_tiny", *flags.split()])
    assert plan.duration(cfg, tokens_per_step=1000, seconds_at_peak=0.5).startswith(expected)


LOOP = """%sum (a: f32[1000,1000]) -> f32[1000] {
  %a = f32[1000,1000]{1,0} parameter(0)
  %row = f32[1,1000]{1,0} slice(%a), slice={[0:1], [0:1000]}
  ROOT %r = f32[1000]{0} reduce(%row), dimensions={0}
}

%body (x: bf16[5000,3000]) -> bf16[5000,5000] {
  %x = bf16[5000,3000]{1,0} parameter(0)
  ROOT %y = (bf16[5000,5000]{1,0}, s8[99999999]{0}) custom-call(%x, %x), custom_call_target=\
"__cublas$lt$matmul", backend_config={"lhs_contracting_dimensions":["1"]}
}

ENTRY %main (w: f32[1000,1000]) -> f32[1000] {
  %w = f32[1000,1000]{1,0} parameter(0)
  %c = f32[1000,1000]{1,0} copy(%w)
  %l = () while(%c), body=%body, backend_config={"known_trip_count":{"n":"7"}}
  ROOT %f = f32[1000]{0} fusion(%c), kind=kInput, calls=%sum
}"""


def test_the_roofline_of_a_small_program_is_what_a_pencil_gives():
    products = 7 * (2 * 5000 * 5000 * 3000 / 750e12 + 2e-6)
    rest = (8e6 + 8000) / 3e12 + 2 * 2e-6
    assert roofline.h100_roofline(LOOP) == pytest.approx(
        {"matmuls": products, "attention": 0, "the rest": rest}
    )


def test_a_tpus_cycles_count_once_for_each_trip():
    text = LOOP.replace('{"lhs_contracting', '{"estimated_cycles":"5","lhs_contracting')
    assert roofline.tpu_cycles(text) == 7 * 5


@needs_the_compiler
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("bart_tiny --model.encoder-layers 1 --plan v5e:2x2", "4 x TPU v5 lite.*splash attention"),
        ("gpt_tiny --plan v3:2x2 --batch-size 8", "8 x TPU v3, bf16, xla attention"),
        ("llama_tiny --plan v6e:2x2 --mesh.fsdp 4", "TPU v6 lite.*splash.*all-gather: "),
        ("moe_tiny --plan v4-8", "4 x TPU v4.*splash.*all-reduce: "),
        (
            "lwm_tiny --plan v5e:2x2 --mesh.seq 4",
            "sequence parallelism over 4, splash.*collective-permute: ",
        ),
        (" --model.image-".join(["florence_tiny --plan v5e:2x2", *ONE_STAGE]), "images of 32"),
    ],
    ids=lambda value: value.split()[0],
)
def test_a_small_model_of_each_family_compiles_for_a_tpu_without_data(flags, expected):
    done = planned(f"{ONE_LAYER} --preset {flags}")
    assert done.returncode == 0 and re.search(expected, done.stdout, re.DOTALL), done
    assert re.search(r"^peak memory: [\d.]+ GiB$", done.stdout, re.MULTILINE)
    assert not list(Path().iterdir())


@needs_the_compiler
def test_a_plan_that_does_not_fit_fails_and_its_advice_works():
    flags = f"{ONE_LAYER} --preset gpt_tiny --model.vocab-size 4194304 --model.width 256"
    done = planned(f"{flags} --seq-len 8 --plan v5e:2x2")
    assert done.returncode == 1 and "Traceback" not in done.stderr, done
    assert "does not fit" in done.stderr and "--mesh.fsdp 0" in done.stderr
    assert float(re.search(r"peak memory: ([\d.]+)", done.stdout)[1]) > 15.75
    assert "state: 12.0" in done.stdout  # Three float32 copies of 2**30 weights.
    assert "state: 3.0" in planned(f"{flags} --seq-len 8 --plan v5e:2x2 --mesh.fsdp 4").stdout


@needs_the_compiler
def test_a_slice_that_does_not_exist_gets_one_message():
    done = planned("--preset gpt_tiny --plan v9:2x2")
    assert done.returncode == 1 and "no slice v9:2x2" in done.stderr, done
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("flags", [SMALL, SMALL_GPT], ids=["bart", "gpt"])
def test_a_plan_has_the_batch_of_a_real_run(corpus_file, flags):
    run = open_run(parse_args(flags), mesh := utils.make_mesh())
    real, planned = data.train_batch(run.train_rows, 8, 0, 0), plan.batch_shapes(run.cfg, mesh, 8)
    assert jax.tree.map(jax.typeof, real) == jax.tree.map(
        lambda x: jax.typeof(jnp.zeros(x.shape, x.dtype)), planned
    )


def test_a_loops_collectives_count_once_for_each_trip():
    mesh, split = utils.make_mesh(fsdp=8), jax.P(None, "fsdp")

    @jax.shard_map(mesh=mesh, in_specs=split, out_specs=split)
    def five_gathers(x):
        return jax.lax.map(lambda row: row * jax.lax.all_gather(row, "fsdp").prod(), x)

    text = jax.jit(five_gathers).lower(jnp.ones((5, 24))).compile().as_text()
    assert plan.collectives(text) == {"all-gather": (5, 5 * 24 * 4)}


@pytest.mark.slow
def test_a_real_run_that_is_out_of_memory_gets_the_same_advice(corpus_file):
    flags = "--batch-size 4096 --model.vocab-size 500000 --model.loss-chunk 1000000 --steps 1"
    limited = patched(LIMIT.format("AS", 100 * 10**9))
    done = run_script(*SMALL_GPT, *flags.split(), devices=1, command=limited)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    assert "does not fit" in done.stderr and "--accum N" in done.stderr


@pytest.mark.parametrize("family", ["bart", "gpt", "llama"])
def test_model_flops_are_what_pytorch_counts_less_the_masked_half(family):
    cfg = FAMILIES[family]
    settings = families.write_configs(cfg, BYTES, families.model_type(cfg))["config.json"]
    config = transformers.AutoConfig.for_model(**settings, attn_implementation="eager")
    theirs, ids = getattr(transformers, config.architectures[0])(config), torch.full((1, 32), 7)
    with FlopCounterMode(display=False) as counter:
        theirs(ids, labels=ids).loss.backward()
    masked = cfg.decoder_layers * 6 * 32 * 32 * cfg.width
    expected = counter.get_total_flops() - masked
    assert flops.per_sequence(cfg, uneven_batch(cfg)) == pytest.approx(expected, rel=1e-4)


def test_only_the_experts_that_a_token_goes_to_count():
    moe = FAMILIES["moe"]
    dense, batch = replace(moe, experts=0, mlp_width=2 * moe.mlp_width), uneven_batch(moe)
    assert flops.per_sequence(moe, batch) == pytest.approx(
        flops.per_sequence(dense, batch), rel=0.01
    )
    assert count_params(moe) > 2 * count_params(dense)


@pytest.mark.slow
def test_mfu_counts_real_targets_and_appears_only_where_the_peak_is_known(corpus_file, monkeypatch):
    run_gpt("--steps", 2, "--out", "unknown")
    assert not metrics_of("unknown", "mfu")
    monkeypatch.setitem(flops._CHIPS, "cpu", flops.Chip(1e9))
    run_gpt("--steps", 2, "--out", "known", "--profile", 1)
    a_token = 6 * (4 * 16 * 16 + 2 * 16 * 32 + 48 * 16 + 261 * 16)
    first, second = metrics_of("known", "mfu")
    assert first["tokens"] < 8 * 48  # The place of each EOS is padding.
    assert second["mfu"] == pytest.approx(second["tokens_per_s"] * a_token / 8e9)
    assert list(Path("known/profile").rglob("*.xplane.pb"))


@pytest.mark.slow
def test_a_restart_takes_its_step_from_the_cache(corpus_file):
    flags, own = (*SMALL_GPT, "--steps", 1), {"JAX_COMPILATION_CACHE_DIR": ""}
    assert run_script(*flags, "--out", "first", devices=1, **own).returncode == 0
    assert list(Path("cache/compiled").glob("jit_train_step-*"))
    done = run_script(*flags, "--out", "second", devices=1, JAX_LOG_COMPILES="1", **own)
    assert "cache hit for 'jit_train_step'" in done.stderr
    assert metrics_of("first")[-1] == metrics_of("second")[-1]


def test_a_config_with_a_plan_does_not_train():
    with pytest.raises(UserError, match="--plan knows no"):
        train.train(parse_args([*SMALL, "--plan", "v5e:2x2"]))


@pytest.mark.parametrize(
    ("kind", "teraflops"),
    [
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA T400", None),
        ("NVIDIA L40", None),
        ("NVIDIA GB200", 2500),
        ("NVIDIA B200", 2250),
        ("NVIDIA GH200 480GB", 989),
        ("TPU7", 1153.5),
        ("TPU7x", 1153.5),
        ("TPU v5", 459),
    ],
)
def test_a_devices_peak_goes_by_its_whole_name(kind, teraflops):
    chip = flops.chip(SimpleNamespace(device_kind=kind))
    assert (chip and chip.flops / 1e12) == teraflops


@pytest.mark.parametrize(
    "bound", ["", "memory.check_lower_bound = lambda *_, **__: None"], ids=["foreseen", "not"]
)
def test_a_model_too_large_for_the_memory_ends_with_advice(bound):
    limit = LIMIT.format("DATA", 3 * 2**30)
    limited = patched(f"from plaintrain.system import memory\n{bound}\n{limit}")
    flags = "--preset llama_7b --tokenizer bytes --out run"
    done = run_script(*flags.split(), devices=1, command=limited)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    assert "does not fit" in done.stderr and "--optim.name adafactor" in done.stderr
