"""RUN@STEP and an unfinished run are models."""

import re
import shutil
from pathlib import Path

import jax
import peft
import pytest

import checkpoint
import convert
import generate
import train
from config import UserError
from helpers import (
    ROOT,
    assert_trees_close,
    metrics_of,
    run_gpt,
)


@pytest.mark.slow
def test_kept_checkpoints_are_models_and_can_be_averaged(corpus_file, capsys):
    second = run_gpt("--steps", 2, "--keep-every", 2, "--out", "run")
    last = run_gpt(
        "--steps", 7, "--keep-every", 4, "--save-every", 1, "--no-keep-best", "--out", "run"
    )
    assert checkpoint.saved_steps(Path("run/checkpoints")) == [2, 4, 6, 7]
    assert (last.outcome.out, last.outcome.cfg.model.vocab_size) == (
        Path("run"),
        last.outcome.tokenizer.vocab_size,
    )
    assert last.outcome.metrics["eval_loss"] == metrics_of("run", "eval_loss")[-1]["eval_loss"]

    (recipe,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL)
    exec(
        recipe.replace("runs/a", "run").replace("8000, 9000, 10000", "2, 7"),
        globals() | {"convert": convert},
    )
    mean = jax.tree.map(lambda a, b: (a + b) / 2, second.params, last.params)
    assert_trees_close(generate.weights("averaged")[0], mean, 1e-7)

    child = run_gpt("--init", "run@2", "--steps", 0, "--mesh.fsdp", 2, "--out", "child")
    assert_trees_close(child.params, second.params, 0)
    shutil.rmtree("run/model")
    generate.main(["run", "--max-new-tokens", "2"])
    assert "this is its step 7" in capsys.readouterr().err
    with pytest.raises(UserError, match="only those of the steps 2, 4, 6, 7"):
        generate.load("run@3")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--lora.rank", 2)], ids=["whole", "lora"])
def test_a_run_from_an_unfinished_one_outlives_its_checkpoint(flags, corpus_file):
    run_gpt("--steps", 1, "--out", "run")
    shutil.rmtree("run/model")
    flags = "--init", "run", "--optim.lr", 0.03, "--no-keep-best", *flags, "--out", "child"
    run_gpt("--steps", 1, *flags)
    run_gpt("--steps", 4, "--save-every", 1, "--out", "run")
    assert not Path("run/checkpoints/1").exists() and run_gpt("--steps", 2, *flags).step == 2
    assert_trees_close(generate.weights("child@2")[0], generate.weights("child")[0], 1e-6)
    if "--lora.rank" in flags:
        assert peft.AutoPeftModelForCausalLM.from_pretrained("child/adapter").active_adapters
        train.main(["--branch", "child", "--steps", "3", "--out", "branch"])
        shutil.rmtree("child")
        assert_trees_close(generate.weights("branch@3")[0], generate.weights("branch")[0], 1e-6)
