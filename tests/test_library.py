"""The shape of the source, the installed package, and the code of docs/library.md."""

import ast
import inspect
import re
import shutil
import subprocess
import sys
import venv
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import data
import prepare
import train
import utils
from config import UserError, parse_args
from examples import minimal
from helpers import (
    OPTIMISED,
    ROOT,
    SMALL,
    SMALL_GPT,
    SOURCES,
    assert_trees_close,
    decoder_batch,
    metrics_of,
    prose,
    run_script,
    run_small,
    state_shapes,
)
from plaintrain import edits
from plaintrain.runs.setup import open_run

PIP = (sys.executable, "-m", "pip", "-q")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")


def call(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def python(code, executable=sys.executable, **env):
    done = run_script(command=(executable, "-c", code), **{"devices": 1} | env)
    assert done.returncode == 0, done.stderr
    return done.stdout


# --- The source ---


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["xla", "splash", "cudnn"])
@pytest.mark.parametrize("flags", [SMALL, SMALL_GPT], ids=["bart", "gpt"])
def test_a_plain_step_runs_only_top_level_code(corpus_file, flags, kernel, monkeypatch):
    monkeypatch.setattr(utils.attention, "best_kernel", lambda *_: kernel)
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda q, *_, **__: q)  # It needs a GPU.
    run = open_run(parse_args([*flags, "--precision", "bf16"]))
    inputs = state_shapes(run.cfg, run.mesh), data.train_batch(run.train_rows, 8, 0, 0)
    entered = set()
    make_train_step = inspect.unwrap(train.make_train_step)  # Without conftest.py's memo.
    sys.setprofile(lambda frame, *_: entered.add(frame.f_code.co_filename))
    try:
        make_train_step(run.cfg, run.mesh, 9).trace(*inputs)
    finally:
        sys.setprofile(None)
    ours = {path for path in SOURCES if str(path) in entered}
    assert {"train.py", "model.py", "loss.py"} <= {path.name for path in ours}
    assert {path.name for path in ours if path.parent != ROOT} == {"settings.py", "trees.py"}


@pytest.mark.slow
def test_the_minimal_example_learns_from_a_text_file(capsys, monkeypatch):
    monkeypatch.setattr(utils, "make_mesh", partial(utils.make_mesh, jax.devices()[:1]))
    Path("book.txt").write_text("\n\n".join(prose(60)))
    state = minimal.main("book.txt", steps=30)
    first, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert state.step == 30 and last < first - 1
    assert [path.name for path in Path().iterdir()] == ["book.txt"]


def test_no_name_with_an_underscore_is_used_from_another_module():
    ours = {path.stem for path in SOURCES}
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.rpartition(".")[2] in ours:
                assert not [name.name for name in node.names if name.name[0] == "_"], path
            if isinstance(node, ast.Attribute) and re.match("_(?!_|replace)", node.attr):
                assert ast.unparse(node.value) not in ours, (path, node.attr)


@pytest.mark.slow
def test_the_loop_that_the_last_release_showed_still_runs():
    cfg = parse_args("--preset gpt_tiny --tokenizer bytes --model.vocab-size 261".split())  # noqa: SIM905
    text, mesh = prepare.prepare(cfg), utils.make_mesh()
    rows = data.next_token_rows(text.train, text.tokenizer, cfg.seq_len)
    state, train_step = train.init_state(cfg, mesh), train.make_train_step(cfg, mesh, steps=30)
    for batch in data.prefetch((data.train_batch(rows, 16, cfg.seed, n) for n in range(2)), mesh):
        state, metrics = train_step(state, batch)
    assert state.step == 2 and 5 < metrics["loss"] < 6


UNCHANGED = """
import importlib, logging, os, pathlib, sys, threading, warnings
import huggingface_hub.constants, jax, optax, orbax.checkpoint, tokenizers, tqdm, tyro
from jax.experimental.pallas.ops.tpu import splash_attention
from PIL import Image

def process():
    hooks = sys.excepthook, threading.excepthook, threading.active_count(), logging.root.level
    settings = dict(os.environ), [*warnings.filters], dict(jax.config.values)
    return settings, Image.MAX_IMAGE_PIXELS, hooks

before = process()
import plaintrain
for path in (root := pathlib.Path(plaintrain.__path__[0])).rglob("[!_]*.py"):
    importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
assert process() == before and "plaintrain.train" in sys.modules
assert plaintrain.edits.version() == HASH
assert not {"train", "utils", "readers"} & sys.modules.keys() and sys.path[1:] == PATH
"""

# --- Installed ---


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    copy = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "plaintrain", copy / "plaintrain")
    for path in ROOT.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, copy)
    return copy


@pytest.fixture(scope="module")
def site(checkout, tmp_path_factory):
    """Where the wheel is installed."""
    folder = tmp_path_factory.mktemp("wheel")
    call(*PIP, "wheel", *OFFLINE, "-w", folder, checkout)
    call(*PIP, "install", *OFFLINE, "--target", folder / "site", *folder.glob("plaintrain-*.whl"))
    return folder / "site"


@pytest.fixture
def users_files():
    for name in "utils", "config", "model", "data":
        Path(f"{name}.py").write_text("raise SystemExit('a file of the user was imported')")


@pytest.mark.slow
def test_the_wheel_has_one_name_and_imports_that_run_one_way(site):
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "plaintrain"}
    assert not list(site.glob("plaintrain/_[!_]*"))
    linter = Path(sys.executable).with_name("lint-imports"), "--config", ROOT / "pyproject.toml"
    for folder in Path(shutil.copytree(site / "plaintrain", "copy/plaintrain")).glob("*/"):
        (folder / "__init__.py").touch()  # Without one, the linter passes over a folder.
    call(*linter, "--no-cache", cwd="copy")
    given = f"import sys; PATH = sys.path[1:]; HASH = {edits.version()!r}"
    python(f"{given}\n{UNCHANGED}", PYTHONPATH=str(site))


@pytest.mark.slow
def test_a_git_url_installs_the_same_files(checkout, site, tmp_path):
    call("git", "init", "-q", cwd=checkout)
    call("git", "add", ".", cwd=checkout)
    call(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        "commit",
        "-qm.",
        cwd=checkout,
    )
    call(*PIP, "install", *OFFLINE, "--target", "site", f"git+{checkout.as_uri()}")

    def files(folder):
        found = [
            *folder.glob("plaintrain/**/*.py"),
            *folder.glob("bin/*"),
            *folder.rglob("py.typed"),
        ]
        return {path.relative_to(folder): path.read_text() for path in found}

    assert files(Path("site")) == files(site) and Path("bin/plaintrain-prepare") in files(site)


@pytest.mark.slow
def test_the_installed_commands_run_the_same_training(site, corpus_file, users_files):
    def installed(name, *flags):
        done = run_script(*flags, command=[site / "bin" / name], PYTHONPATH=str(site))
        assert done.returncode == 0, done.stderr

    installed("plaintrain", *SMALL, "--steps", 4, "--out", "installed")
    installed("plaintrain-generate", "installed", "--max-new-tokens", 2)
    run_small("--steps", 4, "--out", "here")
    assert metrics_of("installed")[-1] == metrics_of("here")[-1]


@pytest.mark.slow
def test_the_code_of_the_manual_runs_beside_a_users_files_and_has_types(site, users_files):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL)
    printed = python("\n".join(blocks), PYTHONPATH=str(site), **OPTIMISED)
    losses = list(map(float, re.findall(r"^loss (.*)", printed, re.MULTILINE)))
    assert len(losses) == 80 and losses[-1] < losses[0] - 1
    assert metrics_of("runs/count", "eval_loss")[-1]["eval_accuracy"] > 0.99

    Path("mine.py").write_text("from plaintrain import config\nconfig.Config(steps='many')")
    mypy = sys.executable, "-m", "mypy", "--no-site-packages", "--follow-imports=silent", "mine.py"
    done = run_script(command=mypy, MYPYPATH=str(site))
    assert (site / "plaintrain/py.typed").exists()
    assert 'Argument "steps" to "Config" has incompatible type' in done.stdout, done.stdout


# --- In a clone ---


@pytest.mark.slow
def test_an_editable_install_has_one_copy_of_each_module_and_working_commands(checkout):
    venv.create("env", symlinks=True)
    (packages,) = Path("env").resolve().glob("lib/*/site-packages")
    build = f"import hatchling.build as b; b.build_editable({str(Path.cwd())!r})"
    call(sys.executable, "-c", build, cwd=checkout)
    shutil.unpack_archive(*Path().glob("*.whl"), packages, "zip")
    (packages / "requirements.pth").write_text(str(Path(np.__file__).parent.parent))
    code = f"""
from importlib.metadata import Distribution
from plaintrain import data, model as ours
import model, plaintrain, train
commands = Distribution.at({str(next(packages.glob("plaintrain-*.dist-info")))!r}).entry_points
assert model.__file__.startswith({str(checkout)!r}) and not hasattr(plaintrain, "readers")
loaded = [command.load() for command in commands]
print(ours is model, data.Batch is model.Batch, train.main in loaded, len(loaded))"""
    assert python(code, Path("env/bin/python").absolute()) == "True True True 4\n"


def test_a_clone_does_not_pass_off_a_users_module_as_its_own():
    Path("utils.py").touch()
    command = sys.executable, "-c", "from plaintrain import utils"
    assert "without -e" in run_script(command=command, PYTHONPATH=str(ROOT)).stderr


# --- A caller's rows ---


def counting(count=40, first=5, length=16):
    def build(index, rng):
        batch = decoder_batch([[first + (rng.integers(9) + np.arange(length + 1)) % 9]], length)
        return jax.tree.map(lambda array: array[0], batch)

    return data.Rows(count=count, build=build)


def own(*flags, **rows):
    cfg = parse_args([*SMALL_GPT, "--optim.schedule", "constant", *map(str, flags)])
    return train.train(replace(cfg, data=()), **rows)


@pytest.mark.slow
def test_a_run_on_a_callers_rows_resumes_and_knows_them(capsys):
    straight = own("--steps", 4, "--out", "straight", rows=counting())
    assert "38 sequences of the program's own" in capsys.readouterr().out
    own("--steps", 2, rows=counting())
    assert_trees_close(own("--steps", 4, rows=counting()), straight, 0)
    assert "checkpoint of step 2" in capsys.readouterr().out
    with pytest.raises(UserError, match="what --data holds has changed"):
        own("--steps", 5, "--out", "straight", rows=counting(first=6))
    own("--steps", 0, rows=counting(), eval_rows=counting(3))
    assert re.search("40 sequences of the.*\n.* 3 sequences of the", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("flags", "rows", "message"),
    [
        ("", {"rows": counting(first=260)}, "id outside the model's 0 to 260"),
        ("", {"rows": counting(length=65)}, "past the model's 64 positions"),
        ("", {"rows": counting(1)}, "one to evaluate on"),
        ("", {"eval_rows": counting()}, "give rows"),
        ("--model.encoder-layers 1", {"rows": counting()}, "must have a source"),
    ],
)
def test_rows_that_cannot_work_are_refused(flags, rows, message):
    with pytest.raises(UserError, match=message):
        own(*flags.split(), **rows)
