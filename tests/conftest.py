"""Settings that must be made before JAX and wandb are imported, and the shared fixtures."""

import atexit
import gc
import importlib
import os
import re
import shutil
import signal
import sys
from functools import cache, partial, wraps
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
# Tiny models spend their time compiling, which these make four times quicker. A script that
# computes much gets `helpers.OPTIMISED` instead. An unknown flag would abort XLA.
os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1"
if version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
os.environ["XLA_FLAGS"] += " --xla_backend_optimization_level=0"
# The workers have a core each, and a library's idle threads would spin on the other's.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
# Keep wandb from looking at the machine or reporting anywhere.
for name in ("STATS", "META", "MACHINE_INFO"):
    os.environ[f"WANDB_X_DISABLE_{name}"] = "true"
os.environ["WANDB_ERROR_REPORTING"] = "false"

# Under nohup or in the background, child processes would inherit ignored signals. They do not
# inherit a handler.
for number in signal.SIGHUP, signal.SIGINT:
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

import pytest  # noqa: E402

from helpers import ROOT, apply, prose, published, write_jsonl  # noqa: E402

TOP_LEVEL = [path.stem for path in ROOT.glob("*.py")]
TRACED = r"train|model|loss|optim|utils|attention|plaintrain\.nn\..*"
UNREAD = r"preset|data|eval_data|data_weights|eval_fraction|tokenizer|init|branch|out|steps|epochs"
UNREAD += r"|tokens|\w+_every|keep_best|patience|predictions|benchmarks|noise\..*|\w+_field|pack"
SCHEDULE = r"optim\.(lr|warmup_steps|final_lr_ratio|decay_fraction)"
SWEPT = f"{SCHEDULE}|seed"  # The loop gives these to its step as arguments.


@pytest.fixture(scope="session", autouse=True)
def compile_once(tmp_path_factory, worker_id):
    """Many tests compile the same step: here, in the other workers and in child processes."""
    import jax

    own = tmp_path_factory.getbasetemp()
    temporary = (own if worker_id == "master" else own.parent) / "xla"
    settings = {
        "jax_compilation_cache_dir": jax.config.jax_compilation_cache_dir or str(temporary),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in settings.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    atexit.unregister(jax._src.api.clean_up)  # It would free each cached trace by itself.


@pytest.fixture(autouse=True)
def collect_once():
    """JAX's caches grow to millions of objects, so a collection sees only those of one test."""
    gc.freeze()
    gc.set_threshold(100_000)
    yield
    gc.collect()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Let the slow tests share traced steps, in their fixtures too.

    The memo cannot see every edit of a fork, so the quick tests always trace the code as it is.
    """
    import train

    with pytest.MonkeyPatch.context() as patch:
        if item.get_closest_marker("slow"):
            for name, function in memoized_steps().items():
                patch.setattr(train, name, function)
        return (yield)


@cache
def memoized_steps():
    """Runs share a step if they have the same code, and the same settings but for `UNREAD`."""
    import jax

    import train
    from plaintrain.runs import identity

    modules = [module for name, module in sys.modules.items() if re.fullmatch(TRACED, name)]

    def shared(make, unread):
        made = {}

        def get(cfg, mesh, *rest):
            code = tuple(value for m in modules for value in vars(m).values() if callable(value))
            settings = identity.settings(cfg, without=identity.PER_HOST).items()
            read = repr([item for item in settings if not re.fullmatch(unread, item[0])])
            key = read, mesh, rest, code
            return made.get(key) or made.setdefault(key, make(cfg, mesh, *rest))

        return get

    real_step, real_init = train.make_train_step, train.init_state
    fixed, open_ended = shared(real_step, UNREAD), shared(real_step, f"{UNREAD}|{SWEPT}")
    fresh = shared(lambda *given: jax.jit(partial(real_init, *given)), f"{UNREAD}|{SCHEDULE}")

    @wraps(real_step)
    def make_train_step(cfg, mesh, steps=None):
        return open_ended(cfg, mesh) if steps is None else fixed(cfg, mesh, steps)

    @wraps(real_init)
    def init_state(cfg, mesh, params=None):
        return real_init(cfg, mesh, params) if params else fresh(cfg, mesh)()

    eval_step = shared(train.make_eval_step, rf"{UNREAD}|optim\.(?!accum).*|seed")
    return {
        "make_train_step": make_train_step,
        "make_eval_step": wraps(train.make_eval_step)(eval_step),
        "init_state": init_state,
    }


@pytest.fixture(scope="session", autouse=True)
def no_curves():
    """Only runs in a process of their own draw loss.png, which takes a short run's time."""
    from plaintrain.runs.reporter import Reporter

    Reporter._draw = lambda _: None


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Each test has its own working folder and token cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PLAINTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / "wandb-data"))


@pytest.fixture
def corpus_file(tmp_path):
    """data.jsonl, which `helpers.SMALL` trains on."""
    return write_jsonl(tmp_path / "data.jsonl", prose(60))


@pytest.fixture(scope="session")
def bart_base():
    """The folder of facebook/bart-base."""
    return published("facebook/bart-base")


@pytest.fixture
def edited(monkeypatch):
    """From a diff to the modules of a copy that has it. Ours are back after the test.

    With `checked=False`, the copy's runs skip the seconds of comparing it with the plain model.
    """

    def forget():
        names = [name for name in sys.modules if name.split(".")[0] in (*TOP_LEVEL, "plaintrain")]
        return {name: sys.modules.pop(name) for name in names}

    def load(diff, new_files=None, checked=True):
        forget()
        copy = Path("fork").resolve()
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(ROOT / "plaintrain", copy / "plaintrain")
        for name in TOP_LEVEL:
            shutil.copy(ROOT / f"{name}.py", copy)
        apply(diff, copy)
        for name, source in (new_files or {}).items():
            (copy / name).write_text(source)
        monkeypatch.syspath_prepend(copy)
        fork = SimpleNamespace(**{name: importlib.import_module(name) for name in TOP_LEVEL})
        assert Path(fork.model.__file__).parent == copy
        if not checked:
            fork.train.setup.edit_checks.needs_dense_attention = lambda *_: False
        return fork

    ours = forget()
    yield load
    forget()
    sys.modules.update(ours)
