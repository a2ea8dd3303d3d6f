"""compare, on made-up runs whose right figures are known."""

import csv
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from config import PRESETS
from plaintrain.runs import compare, folders, launches, plots

CFG = replace(PRESETS["gpt_tiny"], batch_size=8, steps=20)


def make_run(name, losses, *, seed=0, lr=0.1, code="a", objectives=None, **fingerprints):
    cfg = replace(CFG, seed=seed, keep_every=seed, data=(name,), optim=replace(CFG.optim, lr=lr))
    fingerprints = {"data": "d"} | fingerprints
    record = folders.Record(id=name, config=cfg, fingerprints=fingerprints, result={"step": 20})
    folders.write_record(Path(name), record)
    launch = {"code": code, "from_step": 0, "steps": 20, "folder": "."}
    launch["config"] = json.loads(Path(name, "run.json").read_text())["config"]
    Path(name, "starts.jsonl").write_text(json.dumps(launch))
    rows = []
    for step, loss, objective in zip((0, 10, 20), losses, objectives or losses, strict=False):
        if step:
            rows.append({"step": step, "loss": loss, "tokens": 7 * step, "step_time": step / 10})
        rows.append({"step": step, "eval_loss": loss, "eval_objective": objective})
        rows[-1]["eval_accuracy"] = 1 / loss
    Path(name, "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert launches.latest_settings(Path(name)).seed == seed
    return name


def tables(capsys, *args):
    compare.main(args)
    found = []
    for table in capsys.readouterr().out.split("\n\n"):
        names, _, *rows = ([c.strip() for c in line.split("|")] for line in table.splitlines())
        found.append([dict(zip(names, row, strict=True)) for row in rows])
    return found


def test_runs_are_ranked_by_the_metric_that_chose_their_best_step(capsys):
    runs = [
        make_run("worse", [1, 2, 3], lr=1, objectives=[0.69, 0.6, 0.65], loss="dpo()"),
        make_run("better", [1, 4, 5], lr=2, objectives=[0.69, 0.5, 0.4], loss="dpo()"),
    ]
    before = set(Path().iterdir())
    (rows,) = tables(capsys, *runs)
    assert [(row["run"], row["best eval_objective"], row["at step"]) for row in rows] == [
        ("better", "0.4000", "20"),
        ("worse", "0.6000", "10"),
    ]
    (rows,) = tables(capsys, *runs, "--metric", "eval_accuracy")
    assert [row["best eval_accuracy"] for row in rows] == ["0.5000", "0.2500"]
    assert set(Path().iterdir()) == before
    with pytest.raises(SystemExit, match="choose one of eval_accuracy, eval_loss"):
        compare.main([*runs, "--metric", "typo"])


@pytest.mark.parametrize(
    "other",
    [
        {"code": "b"},
        {"data": "e"},
        {"frozen": "t"},
        {"init": "i"},
        {"branch": "b"},
        {"loss_code": "c"},
        {"losses": [9, 7]},
    ],
)
def test_only_runs_that_differ_in_nothing_but_the_seed_are_averaged(other, capsys):
    runs = [make_run(f"seed-{seed}", [9, 5, 1 + seed], seed=seed) for seed in range(3)]
    runs.append(make_run("other", **{"losses": [9, 8, 7], "seed": 3} | other))
    _, means = tables(capsys, *runs, "./seed-0")
    found = [(row["runs"], row["mean best eval_loss"], row["standard deviation"]) for row in means]
    assert found == [("3", "2.0000", "1.0000"), ("1", "7.0000", "")]


@pytest.mark.parametrize(
    ("axis", "x"), [("steps", [0, 10, 20]), ("tokens", [0, 70, 140]), ("seconds", [0, 20, 40])]
)
def test_seeds_are_drawn_as_a_mean_with_a_band(axis, x, monkeypatch):
    drawn = []
    monkeypatch.setattr(plots, "draw", lambda curves, *_, **__: drawn.extend(curves) or b"")
    runs = [make_run(f"seed-{seed}", [9, 5, 1 + seed], seed=seed) for seed in range(3)]
    compare.main([*runs, "--x", axis, "--picture", "a.png"])
    ((label, *arrays),) = drawn
    assert label == "3 seeds"
    np.testing.assert_allclose(arrays, [x, [9, 5, 2], [0, 0, 1]])


def test_the_y_axis_leaves_out_the_initial_drop_and_thirty_runs_have_thirty_colors():
    runs = [make_run(f"run-{n}", [100, 3, 2 + n / 100], lr=n) for n in range(30)]
    compare.main([*runs, "--picture", "all.SVG"])
    picture = Path("all.SVG").read_text()
    assert len(set(re.findall("stroke: (#......)", picture))) >= 30
    assert "<!-- 2.4 -->" in picture and "<!-- 100 -->" not in picture
    with pytest.raises(SystemExit, match=r"must end in one of .*png"):
        compare.main([*runs, "--picture", "all.doc"])


@pytest.mark.parametrize("separator", ",;\t ")
def test_no_name_opens_as_a_formula_under_any_separator(separator):
    names = "=1+1", "a\r=5+5", "b\n@A1", "x;=3+3", 'y;"=4', "z,+2", "t\t-2", "s =6"
    compare.main([*(make_run(name, [3, 2, 1]) for name in names), "--csv", "all.csv"])
    with open("all.csv", newline="") as file:
        rows = list(csv.reader(file, delimiter=separator))
    assert len(rows) == 1 + len(names)
    assert not [cell for row in rows for cell in row if cell.strip().startswith(tuple("=+-@"))]
