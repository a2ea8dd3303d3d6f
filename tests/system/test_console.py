"""What a user sees first: --help, the summary and the progress bar."""

import re
import sys
from pathlib import Path

import pytest

import config
import train
from config import PRESETS, parse_args
from plaintrain.runs import identity
from plaintrain.system import console


def test_the_help_is_one_screen_of_flags_that_exist(capsys):
    with pytest.raises(SystemExit, match="0"):
        parse_args(["--preset", "gpt_tiny", "-h"])
    text, known = (
        capsys.readouterr().out,
        map(identity.flag, identity.settings(config.Config(), set())),
    )
    assert len(text.splitlines()) < 36 and max(map(len, text.splitlines())) <= 80
    assert set(re.findall(r"--[\w.-]*\w", text)) - set(known) == {"--config", "--help-all"}
    assert all(name in text for name in PRESETS)


@pytest.mark.slow
def test_the_summary_has_heads_and_singulars_and_no_idle_note(capsys):
    Path("data.jsonl").write_text('{"instruction": "a", "output": "b"}')
    flags = "--preset gpt_tiny --tokenizer bytes --data data.jsonl"
    flags += " --eval-data data.jsonl --steps 0 --no-jax-smi"
    train.main(flags.split())
    said = capsys.readouterr().out
    assert (
        "4 heads of 16, MLP width 256" in said
        and "1 conversation," in said
        and "On a CPU" not in said
    )


def test_the_bar_is_wide_in_80_columns(monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    bar = console.progress_bar(
        "training", 100_000, initial=50_000, postfix="loss 10.123, 1,000,000 tokens/s, MFU 45%"
    )
    line = bar.format_meter(**bar.format_dict | {"ncols": 80, "ascii": False})
    bar.close()
    assert len(line) <= 80 and line.count("█") >= 6 and line.endswith("45%")
