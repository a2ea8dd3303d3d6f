"""The manual agrees with the code: its excerpts, its flags, its presets and its links."""

import re
import shlex
import textwrap

import pytest

from config import PRESETS, parse_args
from helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_tours_excerpts_are_the_source():
    excerpts = re.findall(r"(?s)```python\n# (\S+)\n(.*?)```", (ROOT / "docs/tour.md").read_text())
    assert len(excerpts) == (ROOT / "docs/tour.md").read_text().count("```python") >= 5
    for name, excerpt in excerpts:
        source = (ROOT / name).read_text()
        indented = (textwrap.indent(excerpt, " " * depth) for depth in range(0, 16, 4))
        patterns = (
            re.sub(r"(?m)^(\\ )*\\\.\\\.\\\.\\\n", r"(.*\\n)+?", re.escape(x)) for x in indented
        )
        assert any(re.search(f"(?m)^{pattern}", source) for pattern in patterns), excerpt


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_every_command_of_train_py_is_valid(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        other = page.parent / target if target else page
        assert other.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", other.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    for flags in re.findall(r"python train\.py (--preset [^#&'`$\n]*)", text.replace("\\\n", "")):
        assert parse_args(shlex.split(flags)).preset in PRESETS


def test_the_table_of_presets_has_their_sequence_lengths_and_learning_rates():
    lines = re.findall(r"(?m)^\| `(\w+)` \|(.*)\|$", (ROOT / "docs/training.md").read_text())
    cells = {name: rest.split("|") for name, rest in lines if name in PRESETS}
    found = {name: (int(row[3].replace(",", "")), float(row[-1])) for name, row in cells.items()}
    assert found == {name: (cfg.seq_len, cfg.optim.lr) for name, cfg in PRESETS.items()}
