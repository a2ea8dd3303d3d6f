"""Input past a limit gets one message, and large input within it is read."""

import gzip
import json
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

import convert
import forks
import generate
from config import UserError, parse_args
from helpers import BYTES, FAMILIES, SMALL_GPT, prose, random_params, read_documents, write_jsonl
from plaintrain.inputs import templates
from prepare import prepare

TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]


def prepared(*flags):
    return prepare(parse_args([*SMALL_GPT, *flags]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "end"),
        ("{% for a in range(99999) %}{{ messages }}{% endfor %}", "writes more than"),
        ("{{ 'a' * 10**11 }}", "memory"),
        ("{{ messages[0].content | center(10**10) }}", "memory"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for %}", "is not valid"),
    ],
)
def test_a_template_that_runs_away_is_stopped_and_the_next_one_works(source, cause):
    with pytest.raises(UserError, match=f"the chat template .*{cause}"):
        templates.Template(replace(BYTES, chat_template=source)).sequences(TURNS)
    assert templates.Template(BYTES).sequences(TURNS)[0][1].sum() == 4


@pytest.mark.slow
def test_a_conversation_of_very_many_turns_has_all_its_targets():
    assert templates.Template(BYTES).sequences(TURNS * 20_000)[0][1].sum() == 4 * 20_000


def test_very_many_turns_are_refused_if_each_would_need_its_own_sequence():
    source = (
        "{% for m in messages %}{{ m.content }}{{ '!' if loop.last else eos_token }}{% endfor %}"
    )
    with pytest.raises(UserError, match="rewrites earlier turns"):
        templates.Template(replace(BYTES, chat_template=source)).sequences(TURNS * 20_000)


@pytest.mark.parametrize("ending", [".csv.gz", ".tsv.gz"])
@pytest.mark.parametrize("filler", [b"a\n", b"a" * 999 + b"\n"])
def test_a_cell_that_never_ends_is_refused(ending, filler):
    block = gzip.compress(filler * (10**7 // len(filler)))
    Path(f"a{ending}").write_bytes(gzip.compress(b'"text"\n"') + block * 1000)
    with pytest.raises(UserError, match=r"line 2.*limit"):
        list(read_documents([Path(f"a{ending}")]))


@pytest.mark.parametrize(("ending", "mark"), [(".csv", ","), (".tsv", "\t")])
def test_a_very_wide_table_is_read(ending, mark):
    names = [f"c{number}" for number in range(40_000)]
    rows = [[*names, "text"], [f'"{name},"' for name in [*names, "Last"]]]
    Path(f"a{ending}").write_text("\n".join(map(mark.join, rows)))
    assert list(read_documents([Path(f"a{ending}")])) == ["Last,"]


@pytest.mark.parametrize("depth", [400, 5000])
def test_deep_nesting_is_named(depth):
    deep = "[" * depth + "]" * depth
    Path("data.jsonl").write_text(f'{{"messages": {json.dumps(TURNS)}, "tools": {deep}}}')
    with pytest.raises(UserError, match=r"data\.jsonl, line 1"):
        prepared("--text-field", "messages")
    Path("config.json").write_text(f'{{"model_type": "llama", "rope_scaling": {deep}}}')
    with pytest.raises(UserError, match=r"config\.json.*(nested|recursion)"):
        convert.load_config(Path())


@pytest.mark.parametrize("empty", ["", "\n\n", "[]"])
def test_an_empty_first_shard_does_not_decide_the_kind(empty):
    Path("d").mkdir()
    Path("d/0.jsonl").write_text(empty)
    lines = (json.dumps({"source": f"Count {n}", "target": "1"}) for n in range(9))
    Path("d/1.jsonl").write_text("\n".join(lines))
    assert prepared("--data", "d").paired


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--beams 100000000", "--beams is"),
        ("--no-repeat-ngram 100000000", "--no-repeat-ngram is"),
        ("--max-new-tokens 1000000000", "past the limit"),
        ("--max-new-tokens 100000 --beams 1000", "GiB"),
    ],
)
def test_absurd_sizes_are_refused_before_anything_is_compiled(flags, cause, monkeypatch):
    net = replace(FAMILIES["llama"], max_positions=2**20)
    convert.export(Path("model"), random_params(net), net, BYTES)
    monkeypatch.setattr("plaintrain.system.hosts.host_bytes", lambda: 2**32)
    monkeypatch.delattr(generate, "_loop")
    with pytest.raises(SystemExit, match=cause):
        generate.main(["model", *flags.split()])


@pytest.mark.parametrize("words", ["bytes", "bpe:300"])
@pytest.mark.parametrize("script", ["train.py", "prepare.py"])
def test_ctrl_c_does_not_wait_for_the_tokenizing(script, words):
    """Neither the file nor the trainer would ever end."""
    write_jsonl(Path("data.jsonl"), prose(9))
    Path("endless.py").write_text(
        f"import hashlib, signal, sys, {script[:-3]} as command\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # A background job ignores it.
        "from plaintrain.inputs import bpe, token_cache\n"
        "def endless(*_, **__):\n"
        "    open('began', 'w').close(), hashlib.pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)\n"
        "token_cache.write, bpe.train_bpe = endless, endless\n"
        "command.main(sys.argv[1:])\n"
    )
    with open("log", "w") as log:
        flags = [sys.executable, "endless.py", *SMALL_GPT, "--tokenizer", words]
        process = forks.start(flags, stdout=log, stderr=log)
    try:
        for _ in range(1000):
            time.sleep(0.05 * (not Path("began").exists()))
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130 and "Traceback" not in Path("log").read_text()
    finally:
        process.kill()
