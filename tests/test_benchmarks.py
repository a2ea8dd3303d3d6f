"""The benchmarks that need no download still run."""

from pathlib import Path

from benchmarks import recipes, summaries
from config import parse_args
from helpers import SMALL_GPT, metrics_of


def test_a_recipes_result_is_that_of_its_run(corpus_file):
    result = recipes.run(parse_args([*SMALL_GPT, "--steps", "2"]), Path("runs"))
    (out,) = Path("runs").iterdir()
    assert result.loss == metrics_of(out, "eval_loss")[-1]["eval_loss"] and result.steps == 2


def test_rouge_is_the_mean_f1_of_words(capsys):
    summaries.report("two", [{"target": "a b"}, {"target": "a b"}], ["a b", "a c"])
    assert "ROUGE-1 75.0 +- 25.0, 2 words" in capsys.readouterr().out
