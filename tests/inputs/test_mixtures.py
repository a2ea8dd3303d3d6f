"""Several sources in fixed shares, and the order of very many rows."""

import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import data
from config import Config, UserError
from helpers import metrics_of, prose, run_gpt, write_jsonl
from plaintrain.inputs import mixtures, orders


def numbered(source, count):
    return data.Rows(count=count, build=lambda index, _: np.array([source, index]))


@pytest.mark.parametrize("weights", [(6, 3, 1), (0.2, 0, 0.05), (1, 1, 1)])
def test_every_block_has_the_shares_and_each_source_its_own_epochs(weights):
    counts, whole = (7, 30, 4), mixtures.whole_numbers(weights)
    rows = data.Rows(
        count=41, build=None, mixed=tuple(zip(whole, map(numbered, range(3), counts), strict=True))
    )
    drawn = np.concatenate([data.train_batch(rows, 8, 0, step) for step in range(30)])
    assert np.allclose(np.array(whole) / sum(whole), np.array(weights) / sum(weights))
    for start in range(200):
        assert np.bincount(drawn[start : start + sum(whole), 0], minlength=3).tolist() == whole
    for source, count in enumerate(counts):
        own = drawn[drawn[:, 0] == source, 1]
        epochs = own[: len(own) // count * count].reshape(-1, count)
        assert (np.sort(epochs) == np.arange(count)).all()
        assert len(epochs) < 3 or len(set(map(tuple, epochs))) > 1
    assert (data.train_batch(rows, 8, 0, 5, only=[2, 3]) == drawn[42:44]).all()


@pytest.mark.parametrize("count", [1, 2, 17, 1000])
def test_arithmetic_shuffles_every_row_once_an_epoch(count, monkeypatch):
    monkeypatch.setattr(orders, "MOST_LISTED", 0)
    drawn = data.train_batch(numbered(0, count), 2 * count, 3, 0)[:, 1]
    assert sorted(drawn[:count]) == sorted(drawn[count:]) == list(range(count))
    assert (
        count < 1000
        or abs(np.corrcoef([range(count), drawn[:count], drawn[count:]])[0, 1:]).max() < 0.1
    )


def test_a_trillion_rows_are_drawn_from_all_over():
    drawn = data.train_batch(numbered(0, 10**12), 400, 0, 10**9)[:, 1]
    assert min(Counter(drawn // (10**12 // 4)).values()) > 70


@pytest.mark.parametrize(("weights", "message"), [((1,), "1 numbers"), ((1, -1), "0 or more")])
def test_wrong_weights_are_refused(weights, message):
    with pytest.raises(UserError, match=message):
        Config(data=("a", "b"), data_weights=weights)


def test_text_and_pairs_mix_and_each_has_the_loss_that_it_has_alone(capsys):
    write_jsonl(Path("web/a.jsonl"), prose(40))
    lines = (json.dumps({"source": text[:9], "target": text[9:15]}) for text in prose(30))
    Path("qa.jsonl").write_text("\n".join(lines))
    run_gpt("--data", "web", "qa.jsonl", "--data-weights", 3, 1, "--steps", 2, "--out", "both")
    said = capsys.readouterr().out
    assert re.search(r"web: .* documents.*; 75.0%, 0.\d+ epochs\n +qa: .* pairs.*; 25.0%", said)
    run_gpt("--data", "web", "--steps", 0, "--out", "web-alone")
    (first, last), (alone,) = (metrics_of(out, "eval_loss") for out in ("both", "web-alone"))
    assert first["eval_loss_web"] == pytest.approx(alone["eval_loss"], rel=1e-6)
    assert last["eval_loss"] == pytest.approx(
        0.75 * last["eval_loss_web"] + 0.25 * last["eval_loss_qa"]
    )


def test_a_source_of_weight_0_is_evaluated_on_and_makes_no_epoch_longer():
    write_jsonl(Path("a.jsonl"), prose(20))
    write_jsonl(Path("b.jsonl"), prose(400, seed=1))
    alone = run_gpt("--data", "a.jsonl", "--epochs", 1)
    flags = "--data a.jsonl b.jsonl --data-weights 1 0 --epochs 1 --out both"
    assert run_gpt(*flags.split()).step == alone.step
    assert metrics_of("both", "eval_loss_b")
