"""Real processes that are killed, signalled, short of disk or started twice."""

import gzip
import os
import re
import signal
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

import forks
from benchmarks import kills
from bucket import serve_bucket
from config import UserError
from helpers import (
    ROOT,
    SMALL_GPT,
    free_address,
    metrics_of,
    patched,
    run_script,
    snapshot,
    untimed,
)
from plaintrain.runs import folders
from test_hosts import on_two_hosts

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("corpus_file")]
# A constant rate, so that a run which was to be endless can be compared with a short one.
FLAGS = [*SMALL_GPT, "--optim.schedule", "constant", "--no-keep-best"]
ENDLESS = ["--steps", 10**6, "--eval-every", 0, "--save-every", 0]


@contextmanager
def started(*flags, command=(sys.executable, ROOT / "train.py"), **env):
    """A run in the folder "run", whose output is in `.log`."""
    command = list(map(str, [*command, *FLAGS, "--out", "run", *flags]))
    log, env = Path(f"log-{time.monotonic_ns()}"), os.environ | {"JAX_NUM_CPU_DEVICES": "1"} | env
    with log.open("w") as file:
        run = forks.start(command, env=env, stdout=file, stderr=file)
        run.log = log
        try:
            yield run
        finally:
            run.kill()
            run.wait()


@contextmanager
def two_hosts(*flags, **options):
    flags += ("--hosts.coordinator", free_address(), "--hosts.count", 2, "--mesh.fsdp", 2)
    with ExitStack() as stack:
        yield [
            stack.enter_context(started(*flags, "--hosts.index", index, **options))
            for index in (0, 1)
        ]


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, process.log.read_text()
        time.sleep(0.02)


def rows_so_far():
    metrics = Path("run/metrics.jsonl")
    return metrics.read_text().count("\n") if metrics.exists() else 0


def ended(process, status):
    """What it printed."""
    found, output = process.wait(300), process.log.read_text()
    assert found == status and "Traceback" not in output, output
    return output


def finished(*flags, **options):
    done = run_script(*FLAGS, *flags, devices=1, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_as_the_reference():
    assert untimed(metrics_of("run")) == untimed(metrics_of("reference"))
    ours, theirs = (Path(out, "model/model.safetensors") for out in ("run", "reference"))
    assert ours.read_bytes() == theirs.read_bytes()


def saved_steps():
    return sorted(int(p.name) for p in Path("run/checkpoints").iterdir() if p.name.isdecimal())


def test_after_five_kills_a_run_ends_with_the_bits_of_one_that_had_none(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    monkeypatch.setattr(kills, "subprocess", SimpleNamespace(Popen=forks.start))
    hits = kills.main(runs=1)
    assert hits.total() == 5 and hits["tokenizing"] == 1


def test_each_stop_signal_saves_the_current_step_and_the_run_resumes_as_an_unbroken_one():
    for number, status in (signal.SIGTERM, 143), (signal.SIGHUP, 129), (signal.SIGINT, 130):
        rows = rows_so_far() + 5
        with started(*ENDLESS) as run:
            wait_for(lambda: rows_so_far() > rows, run)  # noqa: B023
            run.send_signal(number)
            output = ended(run, status)
        step = metrics_of("run", "loss")[-1]["step"]
        assert saved_steps()[-1] == step and f"Stopped at step {step:,}." in output
    assert not Path("run/model").exists() and Path("run/loss.png").exists()
    for out in "run", "reference":
        finished(*ENDLESS, "--steps", step + 3, "--out", out)
    assert_as_the_reference()


IN_A_TERMINAL = """
import pty
terminal, ours = pty.openpty()
os.setsid()  # A new session adopts the first terminal that it opens.
for descriptor in 1, 2:
    os.dup2(os.open(os.ttyname(ours), os.O_RDWR), descriptor)
log = train.Progress.log

def hang_up_at_step_3(progress, step, metrics):
    if step == 3:
        os.close(terminal)
    log(progress, step, metrics)

train.Progress.log = hang_up_at_step_3"""


@pytest.mark.parametrize(("nohup", "status", "step"), [(False, 129, 3), (True, 0, 6)])
def test_a_closed_terminal_saves_the_run_and_under_nohup_does_not_stop_it(nohup, status, step):
    code = IN_A_TERMINAL + ("\nimport signal; signal.signal(1, signal.SIG_IGN)" if nohup else "")
    with started(*ENDLESS, "--steps", 6, "--data-workers", 1, command=patched(code)) as run:
        ended(run, status)
    assert saved_steps() == [step]


def test_a_crash_in_the_first_predictions_loses_no_step():
    crash = patched(
        "from plaintrain.runs import predictions\npredictions.predict = lambda *_: os._exit(9)"
    )
    flags = *ENDLESS, "--eval-every", 3, "--predictions", 1, "--out", "run"
    for steps in [3], [3, 6]:
        assert run_script(*FLAGS, *flags, devices=1, command=crash).returncode == 9
        assert saved_steps() == steps


def test_an_evaluation_that_a_signal_cuts_short_is_made_up():
    Path("long.txt").write_text("A held-out line.\n" * 4000)
    flags = ("--eval-data", "long.txt", "--steps", 3, "--eval-every", 2)
    with started(*flags) as run:
        wait_for(lambda: rows_so_far() == 3, run)
        run.terminate()
        ended(run, 143)
    assert saved_steps() == [2] and len(metrics_of("run", "eval_loss")) == 1
    for out in "run", "reference":
        finished(*flags, "--out", out)
    assert_as_the_reference()


def test_a_signal_to_either_of_two_hosts_makes_both_save_the_same_step():
    for index, number, status in (1, signal.SIGTERM, 143), (0, signal.SIGINT, 130):
        rows = rows_so_far() + 5
        with two_hosts(*ENDLESS) as hosts:
            wait_for(lambda: rows_so_far() > rows, hosts[0])  # noqa: B023
            hosts[index].send_signal(number)
            first, _ = (ended(host, status) for host in hosts)
        step = metrics_of("run", "loss")[-1]["step"]
        assert saved_steps()[-1] == step and f"Stopped at step {step:,}." in first
    for out in "run", "reference":
        with two_hosts(*ENDLESS, "--steps", step + 3, "--out", out) as hosts:
            assert [host.wait(300) for host in hosts] == [0, 0]
    assert_as_the_reference()


@pytest.mark.parametrize(("index", "save_every"), [(0, 20), (1, 1)])
def test_when_one_host_dies_the_other_exits_soon_after_the_heartbeat_timeout(index, save_every):
    command = patched('train.hosts._PATIENCE["heartbeat_timeout_seconds"] = 10')
    with two_hosts(*ENDLESS, "--save-every", save_every, command=command) as hosts:
        wait_for(lambda: rows_so_far() > 2.5 * save_every + 3, hosts[0])
        hosts[index].kill()
        assert hosts[1 - index].wait(20) != 0
    assert "Resuming" in finished("--steps", 0, "--out", "run")


def test_a_full_disk_is_reported_and_harms_no_checkpoint():
    flags = ("--model.width", 64, "--steps", 8, "--save-every", 2, "--eval-every", 2)
    finished(*flags, "--steps", 4, "--out", "run")
    before = snapshot("run/checkpoints")
    for blocks, cause in (0, "metrics.jsonl could not be written"), (40, "6 could not be saved"):
        limited = f'ulimit -f {blocks} && exec "$@"'  # No file may grow past it.
        command = ("sh", "-c", limited, "sh", sys.executable, ROOT / "train.py")
        done = run_script(*FLAGS, *flags, "--jax-smi", "--out", "run", devices=1, command=command)
        assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
        assert re.search(f"error: .*{cause}.*File too large", done.stderr), done.stderr
        assert saved_steps() == [2, 4] and before.items() <= snapshot("run/checkpoints").items()
    for out in "run", "reference":
        finished(*flags, "--out", out)
    assert_as_the_reference()


def test_no_thread_is_left_that_could_abort_the_exit_from_inside_jax():
    script = """
import atexit, pathlib, threading, train, utils
def show():  # tqdm's never leaves Python.
    print("left:", [t for t in threading.enumerate() if t.daemon and t.name != "tqdm_monitor"])
atexit.register(show)
train.main()
show()
utils.track_memory(pathlib.Path("never-stopped"))"""
    flags = ("--steps", 1, "--jax-smi", "--out", "run")
    done = run_script(
        *FLAGS, *flags, devices=1, command=(sys.executable, "-c", script), PYTHONPATH=str(ROOT)
    )
    assert done.returncode == 0 and done.stdout.endswith("left: []\nleft: []\n"), done
    for folder in "run/jax-smi", "never-stopped":
        assert b"allocations" in gzip.decompress(Path(folder, "memory.prof").read_bytes())


def test_a_second_run_on_the_folder_is_refused_and_the_first_goes_on():
    with started(*ENDLESS, "--log-every", 100) as first:
        wait_for(rows_so_far, first)
        with started(*ENDLESS) as second:
            assert "another run is using run" in ended(second, 1)
        first.terminate()
        ended(first, 143)
    steps = [row["step"] for row in metrics_of("run", "loss")]
    assert steps == [1, *range(100, saved_steps()[0] + 1, 100)]


LEASE = """
from plaintrain.runs import folders
from plaintrain.system import storage
folders._RENEWAL_SECONDS = 0.5
folder = storage.locate("gs://bucket/run")
storage.write(folder / "run.lock", "of a run that was killed")
with folders.locked(folder):
    print("taken over")
    with folders.locked(folder):
        print("taken twice")
"""


def test_in_a_bucket_a_dead_runs_lock_is_taken_over_and_a_live_ones_is_not():
    Path("lease.py").write_text(LEASE)
    with serve_bucket() as bucket:
        done = run_script(command=(sys.executable, "lease.py"), **bucket.env)
    assert "taken over" in done.stdout and "twice" not in done.stdout, done.stderr
    assert "another run is using gs://bucket/run" in done.stderr and not bucket.files


def test_a_folder_is_free_again_when_its_run_ends():
    for _ in range(2):
        with folders.locked(Path("run")), pytest.raises(UserError), folders.locked(Path("run")):
            pass


@pytest.mark.skipif(sys.platform != "linux", reason="it finds wandb's process in /proc")
def test_training_goes_on_when_wandbs_process_dies():
    with started(*ENDLESS, "--wandb", "offline") as run:
        wait_for(lambda: rows_so_far() > 5, run)
        lists = Path(f"/proc/{run.pid}/task").glob("*/children")
        children = [pid for listed in lists for pid in listed.read_text().split()]
        (child,) = (pid for pid in children if "wandb" in os.readlink(f"/proc/{pid}/exe"))
        os.kill(int(child), signal.SIGKILL)
        rows = rows_so_far() + 300
        wait_for(lambda: rows_so_far() > rows, run)
        run.terminate()
        assert ended(run, 143).count("Warning: wandb failed") == 1


def test_training_goes_on_when_wandb_does_not_start():
    output = finished("--steps", 2, "--wandb", "offline", "--out", "run", WANDB_PROJECT="a/b")
    assert "Warning: wandb failed" in output and len(metrics_of("run", "loss")) == 2


SLOW_WANDB = """
from plaintrain.runs import reporter
train.hosts._PATIENCE["shutdown_timeout_seconds"] = 2
reporter.Tracker.__exit__ = lambda *_: time.sleep(5)
reporter.Tracker.log = lambda _, row: row["step"] == 2 and os.kill(os.getpid(), 15)"""


def test_the_other_host_waits_while_the_first_closes_wandb():
    for host in on_two_hosts("--steps", 40, "--out", "run", command=patched(SLOW_WANDB)):
        assert host.returncode == 143, host.stderr


DIES_IN_A_SAVE = """
import orbax.checkpoint as ocp
train.hosts._PATIENCE["heartbeat_timeout_seconds"] = 4
if sys.argv[-1] == "1":
    ocp.StandardCheckpointHandler.async_save = lambda *_, **__: os._exit(9)"""


def test_a_host_that_dies_in_a_save_is_not_taken_for_a_full_disk():
    first, _ = on_two_hosts("--steps", 3, "--out", "run", command=patched(DIES_IN_A_SAVE))
    assert first.returncode != 0 and "make room" not in first.stderr, first.stderr
    assert "another host is gone" in first.stderr or "heartbeat" in first.stderr, first.stderr
