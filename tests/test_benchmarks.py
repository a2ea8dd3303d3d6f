"""benchmarks/learning.py reaches into the model in ways that the type checker cannot follow."""

import re
from pathlib import Path

import pytest

import data
from benchmarks import learning
from benchmarks.pairs import pairs_in
from helpers import metrics_of, run_gpt, run_small

pytestmark = pytest.mark.usefixtures("corpus_file")


def test_experts_that_every_token_goes_to_have_even_shares(capsys):
    experts = ["--preset", "moe_tiny", "--model.experts", 4, "--model.experts-per-token", 4]
    run_gpt(*experts, "--model.dropout", 0, "--steps", 1, "--out", "run")

    learning.main([Path("run")])

    assert re.findall("experts take (.*)", capsys.readouterr().out) == ["25.0% to 25.0%"]


def test_pairs_with_their_own_sources_have_the_held_out_loss_of_the_run():
    run_small("--steps", 1, "--out", "run")
    run = learning.reopen(Path("run"))
    batches = data.eval_batches(run.eval_rows, run.batch_size)

    loss = learning.mean_loss(run, [pair for batch in batches for pair in pairs_in(batch)])

    assert loss == pytest.approx(metrics_of("run", "eval_loss")[-1]["eval_loss"], abs=1e-5)
