"""The benchmarks that need no download still run."""

from pathlib import Path

import pytest

from benchmarks import recipes
from config import parse_args
from helpers import SMALL_GPT, metrics_of

pytestmark = pytest.mark.slow


def test_a_recipes_result_is_that_of_its_run(corpus_file):
    result = recipes.run(parse_args([*SMALL_GPT, "--steps", "2"]), Path("runs"))
    (out,) = Path("runs").iterdir()
    assert result.loss == metrics_of(out, "eval_loss")[-1]["eval_loss"] and result.steps == 2
