"""What commit 94b7b8e offered still holds. Never regenerate its record: add one for a release."""

import importlib
import json
import re
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

import train
from config import PRESETS, parse_args
from helpers import SMALL, SMALL_GPT, STORED, metrics_of, unpack
from plaintrain.inputs import split
from plaintrain.runs import identity

RELEASED = json.loads((STORED / "94b7b8e.json").read_text())
CHOSEN = [f"model.{name}" for name in ("remat", "unroll_if_fused", "loss_chunk")]  # by the memory
ONE_STAGE = "widths 8", "depths 1", "heads 2", "groups 2", "kernels 7", "strides 4", "paddings 3"
IMAGES = " --model.image-".join(["--data pictures --eval-data pictures", "size 16", *ONE_STAGE])
RUNS = {
    "bart": SMALL,
    "bart in bf16": [*SMALL, "--precision", "bf16"],
    "gpt": SMALL_GPT,
    "llama in fp16": [*SMALL_GPT, "--preset", "llama_tiny", "--precision", "fp16"],
    "moe": [*SMALL_GPT, "--preset", "moe_tiny"],
    "lwm": [*SMALL_GPT, "--preset", "lwm_tiny", "--data", "clips"],
    "florence": [*SMALL, "--preset", "florence_tiny", *IMAGES.split()],
}


def flags_of(command, capsys):
    with pytest.raises(SystemExit):
        importlib.import_module(command).main(["--help-all" if command == "train" else "--help"])
    return set(re.findall(r"(?<![\w-])--[a-z][\w.-]*\w", capsys.readouterr().out))


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags(command, capsys):
    assert flags_of(command, capsys) >= set(RELEASED["flags"][command])


def flat(settings):
    sections = {name: value for name, value in settings.items() if isinstance(value, dict)}
    inner = {f"{name}.{key}": value[key] for name, value in sections.items() for key in value}
    return {name: settings[name] for name in settings if name not in sections} | inner


@pytest.mark.parametrize("name", RELEASED["presets"])
def test_a_preset_keeps_its_numbers_and_its_default_folder(name):
    then, now = RELEASED["presets"][name], flat(json.loads(json.dumps(asdict(PRESETS[name]))))
    expected = RELEASED["defaults"] | then["settings"]
    expected = {key: value for key, value in expected.items() if key not in CHOSEN}
    assert {key: now[key] for key in expected} == expected
    assert identity.folder(PRESETS[name]) == Path(then["folder"])


def losses_of(family):
    stored = unpack("format-1", "stored")
    for name in "pictures", "clips":
        (stored / name).rename(name)
    flags = [*RUNS[family], "--steps", "3", "--optim.warmup-steps", "0", "--out", "run"]
    train.train(parse_args(flags))
    rows = metrics_of("run")
    return [row[name] for row in rows for name in ("loss", "grad_norm", "eval_loss") if name in row]


def as_released(pool, fraction, _):
    """The release held out random documents that fit its share of the tokens, or the shortest."""
    count = len(pool.entries)
    order = np.random.default_rng(0).choice(count, count, replace=False)
    sizes = np.diff(pool.bounds(range(count)))[:, 0]
    room, chosen = int(fraction * len(pool.content)), []
    for number in order.tolist():
        if sizes[number] <= room:
            chosen.append(number)
            room -= sizes[number]
    chosen = sorted(chosen or [min(order.tolist(), key=sizes.__getitem__)])
    return split.Subset(pool, without=chosen), split.Subset(pool, only=chosen)


@pytest.mark.slow
@pytest.mark.parametrize("family", RUNS)
def test_a_family_has_its_released_losses(family, corpus_file, monkeypatch):
    monkeypatch.setattr(split, "_draw", as_released)
    monkeypatch.setattr(split, "_without_copies", lambda training, _: training)
    # Another CPU or JAX rounds 16 bits differently.
    tolerance = {"bf16": 1e-2, "fp16": 1e-3}.get(family[-4:], 1e-5)
    assert losses_of(family) == pytest.approx(RELEASED["losses"][family], rel=tolerance)
