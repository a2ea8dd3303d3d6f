"""What a first launch on a new machine can run into."""

import json
import tomllib
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checkpoint
import train
from config import UserError, parse_args
from helpers import ROOT, SMALL_GPT, metrics_of, prose, run_gpt, snapshot, write_jsonl
from plaintrain.inputs import default_corpora
from plaintrain.runs import folders, launches, predictions, setup
from plaintrain.system import hosts

pytestmark = pytest.mark.usefixtures("corpus_file")
GPT2 = "--preset gpt2_small --tokenizer bytes --seq-len 32 --model.decoder-layers 1 --out run"


def launched(flags):
    """Open a run as train.py does, and stop before its first step."""
    with ExitStack() as stack:
        run = setup.open_run(parse_args(flags.split()), holding=stack)
        launches.add(run.out, run.cfg, None, from_step=0, steps=run.steps)
        return run


@pytest.fixture
def to_a_tpu(monkeypatch):
    """Return a function after which the mesh looks like a TPU's, with a local default corpus."""

    def move():
        device = SimpleNamespace(platform="tpu", device_kind="TPU v4")
        mesh = SimpleNamespace(devices=np.array([device]), shape={}, size=4)
        monkeypatch.setattr(setup.utils, "make_mesh", lambda **_: mesh)
        corpus = default_corpora._Corpus("data.jsonl", "", 0, -9, "gpt2_small")
        monkeypatch.setattr(default_corpora, "_CORPORA", [corpus])

    return move


@pytest.mark.slow
@pytest.mark.parametrize("again", [GPT2, "--out run"], ids=["same command", "only --out"])
def test_a_launch_on_the_cpu_does_not_bind_the_next_one_on_a_tpu(again, to_a_tpu):
    first = launched(GPT2)
    assert (first.cfg.data, first.batch_size) == ((), 8)
    before = snapshot("run")
    to_a_tpu()
    second = launched(again)
    assert (second.cfg.data, second.batch_size) == (("data.jsonl",), 4 * 16)

    assert folders.read_record(Path("run")).id == second.id != first.id
    assert json.loads(Path("run/split.json").read_text())["name"] == second.split.name
    for name in "run.json", "starts.jsonl", "split.json", "tokenizer/tokenizer.json":
        assert Path("run/replaced/0", name).read_bytes() == before[Path("run", name)]


@pytest.mark.slow
def test_a_batch_size_that_the_user_chose_stays_with_the_folder(to_a_tpu):
    launched(f"{GPT2} --batch-size 24")
    to_a_tpu()
    assert launched("--out run").batch_size == 24


@pytest.mark.slow
def test_the_same_launch_again_is_the_same_run():
    assert launched(GPT2).id == launched(GPT2).id and not Path("run/replaced").exists()


@pytest.mark.parametrize("weights", ["checkpoints/1", "model", "adapter"])
def test_any_weights_bind_a_folder_to_its_settings(weights):
    launched(GPT2)
    Path("run", weights).mkdir(parents=True)
    before = snapshot("run")
    with pytest.raises(UserError, match="--seed is 0 there and 1 here"):
        launched(f"{GPT2} --seed 1")
    assert snapshot("run") == before


@pytest.mark.slow
def test_a_live_run_is_not_replaced_before_its_first_checkpoint():
    with ExitStack() as stack:
        setup.open_run(parse_args(GPT2.split()), holding=stack)
        before = snapshot("run")
        for start in launched, lambda flags: setup.open_run(parse_args(flags.split())):
            with pytest.raises(UserError, match="another run is using run"):
                start(f"{GPT2} --seed 1")
        assert snapshot("run") == before


@pytest.mark.slow
def test_a_replacement_trains_and_resumes_as_a_run_in_a_new_folder():
    write_jsonl(Path("other.jsonl"), prose(50, seed=1))
    launched("--preset llama_tiny --data other.jsonl --tokenizer bpe:280 --out run")
    for out, steps in ("run", 1), ("run", 2), ("new", 2):
        run_gpt("--tokenizer", "bpe:290", "--steps", steps, "--out", out)
    assert metrics_of("run")[-1] == metrics_of("new")[-1]


@contextmanager
def platforms(value):
    jax.devices()  # JAX has chosen the CPU by now, so only our own check sees the setting.
    jax.config.update("jax_platforms", value)
    try:
        yield
    finally:
        jax.config.update("jax_platforms", "cpu")


@pytest.mark.slow
@pytest.mark.parametrize(("detector", "extra"), [("tpu_chips", "tpu"), ("has_nvidia_gpu", "cuda")])
def test_a_full_size_preset_refuses_the_cpu_beside_an_accelerator(detector, extra, monkeypatch):
    monkeypatch.setattr(hosts, "tpu_chips", lambda: 0)
    monkeypatch.setattr(hosts, detector, lambda: 1)
    with platforms(None):
        for more in [], ["--check"]:
            with pytest.raises(SystemExit, match=rf'-e "\.\[{extra}\]".*JAX_PLATFORMS=cpu'):
                train.main([*GPT2.split(), *more])
        assert not Path("run").exists()
        assert launched("--preset gpt_tiny --tokenizer bytes").steps
    assert launched(GPT2).steps
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"][extra][0].startswith(f"jax[{extra}")


def test_a_folder_that_is_not_writable_is_refused_before_tokenizing():
    with pytest.raises(SystemExit, match="/dev/null/run is not writable"):
        train.main([*SMALL_GPT, "--out", "/dev/null/run"])
    assert not Path("cache").exists()


@pytest.mark.slow
def test_a_metric_that_is_only_logged_never_stops_a_run(monkeypatch, capsys):
    monkeypatch.setattr(train.model, "is_right", lambda logits, _: logits.sum() * jnp.nan)
    assert run_gpt("--steps", 3, "--out", "run").step == 3
    assert capsys.readouterr().out.count("accuracy is not finite") == 1
    assert [row["accuracy"] for row in metrics_of("run", "loss")] == [None] * 3
    assert metrics_of("run")[-1]["eval_accuracy"] is None and Path("run/model").exists()


def test_a_failed_prediction_is_one_warning_and_comes_after_a_checkpoint(monkeypatch, capsys):
    saved = []

    def fail(*_):
        saved.append(checkpoint.saved_steps(Path("run/checkpoints")))
        raise RuntimeError("RESOURCE_EXHAUSTED: no room")

    monkeypatch.setattr(predictions, "predict", fail)
    flags = "--predictions", 1, "--eval-every", 2, "--no-keep-best", "--out", "run"
    assert run_gpt("--steps", 5, *flags).step == 5 and saved == [[2]]
    assert capsys.readouterr().out.count("Warning: sample predictions failed (RuntimeError") == 1
    assert Path("run/model/config.json").exists()
