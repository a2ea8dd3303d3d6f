"""The launch scripts in examples/, run against stubs of gcloud, Slurm and the installers."""

import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from config import parse_args

pytestmark = pytest.mark.skipif(not shutil.which("flock"), reason="The stub hosts need flock.")

EXAMPLES = Path(__file__).parent.parent / "examples"
AWKWARD = ["two  words", "it's", '"quoted"', "*", "$HOME `id` $(id)", "a\\b;c\nd", "~", "données"]
FLAGS = ["--preset", "gpt_tiny", "--data", *AWKWARD]
SETTINGS = {
    "PROJECT": "my-project",
    "ZONE": "us-west4-a",
    "TYPE": "v5litepod-16",
    "BUCKET": "my-bucket",
    "RUN": "my run",
    "REPO": "https://example.invalid/fork.git",
}

# Time passes only in `sleep`, which runs the next line of the file `events`. A trainer runs until
# an event calls `finish`. The folder `tpu` exists as long as the TPU, with a home for each host.
COMMON = r"""#!/usr/bin/env bash
log() { echo "$*" >>"$STUBS/calls"; }
fails() { [ -e "$STUBS/broken-$1" ]; }
breaks() { touch "$STUBS/broken-$1"; }
recovers() { rm "$STUBS/broken-$1"; }
state() { echo "$1" >"$STUBS/tpu/state"; }
launched() { [ -e "$1/training" ] || [ -s "$1/train.status" ]; }
finish() { # HOST STATUS
  echo "$2" >"$STUBS/tpu/$1/control"
  flock "$STUBS/tpu/$1/train.lock" true
}
stop_hosts() {
  for home in "$STUBS"/tpu/[0-9]; do
    if [ -e "$home/training" ]; then finish "${home##*/}" 137; fi
  done
}
"""
STUBS = {
    "gcloud": r"""
        [ "$1 $2 $3" = "compute tpus tpu-vm" ] || exit 2
        log "${@:4}"
        fails "$4" && exit 1
        for flag; do
          case $flag in
            --command=*) command=${flag#*=} ;;
            --worker=all) workers=$HOSTS ;;
            --labels=*) label=${flag#*=} ;;
            --filter=labels.*) label=${flag#*.} ;;
          esac
        done
        case $4 in
          create)
            mkdir tpu || exit
            for host in $HOSTS; do mkdir "tpu/$host" && mkfifo "tpu/$host/control"; done
            echo "$label" >tpu/label
            state READY
            ! fails reply ;;
          list) if [ -e tpu ] && [ "$label" = "$(<tpu/label)" ]; then echo "$(<tpu/state)"; fi ;;
          delete) stop_hosts; rm -r tpu ;;
          ssh)
            for host in ${workers:-0}; do
              if fails "host$host"; then status=255; continue; fi
              home=$STUBS/tpu/$host
              # Like ssh, cat waits until every process has closed the command's output.
              # After the first launch, descriptor 4 makes it wait for background jobs as well.
              (
                if launched "$home"; then exec 4>&1; fi
                cd "$home" && HOME=$home bash -c "$command"
              ) | cat
              until launched "$home"; do "$REAL_SLEEP" 0.005; done
            done
            fails reply && exit 255
            exit "${status:-0}" ;;
        esac
    """,
    "sleep": r"""
        echo >>minutes
        mapfile minutes <minutes
        mapfile -t events <events
        if ((${#minutes[@]} > ${#events[@]})); then log "out of events"; kill -KILL 0; fi
        eval "${events[${#minutes[@]} - 1]}"
    """,
    "git": r"""
        log git "$@"
        fails git && exit 128
        case $1 in
          ls-remote) printf '%s\tHEAD\n' "$(<head)" ;;
          clone) mkdir "$3" ;;
        esac
    """,
    "pip": r"""
        log pip "$@"
        if fails pip; then echo "No matching distribution" >&2; exit 1; fi
    """,
    "python3": 'mkdir .venv && ln -s "$STUBS/bin" .venv/bin',
    "python": r"""
        log python
        printf '%s\0' "$@" >"$STUBS/arguments"
        if [ -n "${TRAIN_STATUS:-}" ]; then exit "$TRAIN_STATUS"; fi
        exec 3<>~/control
        touch ~/training
        read -r -u 3 status
        rm ~/training
        echo "last words of host ${HOME##*/}" >&2
        exit "$status"
    """,
    "srun": r"""
        log srun "$@"
        while [[ $1 == --* ]]; do shift; done
        exec "$@"
    """,
    "squeue": '[ "$*" = "--jobs=42 --noheader --format=%T" ] && echo "$JOB_STATE"',
    "scontrol": 'log scontrol "$@"',
}


@pytest.fixture(autouse=True)
def stubs(tmp_path):
    (tmp_path / "bin").mkdir()
    for name, body in STUBS.items():
        (tmp_path / "bin" / name).write_text(COMMON + body)
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / "calls").touch()
    (tmp_path / "head").write_text("first-commit")


def run(script, flags, **variables):
    """Run a script in the test's folder, and return its exit status and output."""
    folder = Path.cwd()
    env = {"PATH": f"{folder}/bin:{os.environ['PATH']}", "HOME": folder, "STUBS": folder}
    env |= {"REAL_SLEEP": shutil.which("sleep"), **variables}
    with subprocess.Popen(
        [EXAMPLES / script, *flags],
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=20)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert not calls("out of events"), output
    return process.returncode, output


def spot_tpu(*events, broken=(), hosts="0", flags=(), **settings):
    """Run spot_tpu.sh, with one event in each of its sleeps. The first sleep follows `create`."""
    Path("events").write_text("".join(f"{event}\n" for event in events))
    for name in broken:
        Path(f"broken-{name}").touch()
    return run("spot_tpu.sh", flags, HOSTS=hosts, **(SETTINGS | settings))


def calls(prefix):
    return [line for line in Path("calls").read_text().splitlines() if line.startswith(prefix)]


def train_config():
    """Parse the flags that reached train.py."""
    arguments = Path("arguments").read_text().split("\0")[:-1]
    assert arguments[:2] == ["-u", "train.py"]
    return parse_args(arguments[2:])


def test_a_spot_tpu_is_created_trains_with_the_given_flags_and_is_deleted():
    status, _ = spot_tpu("", "", "finish 0 0", flags=FLAGS)
    assert status == 0 and not Path("tpu").exists()
    cfg = train_config()
    assert list(cfg.data) == AWKWARD
    assert (cfg.out, cfg.cache_dir) == ("gs://my-bucket/my run", "gs://my-bucket/cache")
    assert calls("pip") == ["pip install uv", "pip install -e .[tpu]"]
    assert len(calls("python")) == 1
    (create,), (delete,) = calls("create"), calls("delete")
    expected = "--spot --accelerator-type=v5litepod-16 --version=v2-alpha-tpuv5-lite"
    assert expected in create and "--project=my-project --zone=us-west4-a" in create
    assert delete.split()[1] == create.split()[1]


def test_every_start_of_the_script_has_a_tpu_name_of_its_own():
    for _ in range(2):
        Path("minutes").unlink(missing_ok=True)
        spot_tpu("kill -INT $PPID", COMMIT="pinned")
    first, second = (create.split()[1] for create in calls("create"))
    assert first != second and not calls("git ls-remote")


@pytest.mark.parametrize("loss", ["state PREEMPTED", "state TERMINATED", "stop_hosts; rm -r tpu"])
def test_a_lost_tpu_is_replaced_and_runs_the_same_commit(loss):
    deletion = [""] if loss.startswith("state") else []
    status, _ = spot_tpu("", f"echo newer-commit >head; {loss}", *deletion, "", "finish 0 0")
    assert status == 0 and not Path("tpu").exists()
    assert len(calls("create")) == 2
    assert calls("git checkout") == ["git checkout first-commit"] * 2


def test_a_failure_on_a_pod_can_be_the_first_sign_of_a_preemption():
    preemption = ["breaks host1; finish 0 1", "", "", "", "state PREEMPTED; recovers host1", ""]
    second_preemption = ["finish 0 143", "state PREEMPTED", ""]
    events = ["", *preemption, "", *second_preemption, "", "finish 0 0; finish 1 0"]
    status, _ = spot_tpu(*events, hosts="0 1")
    assert status == 0 and len(calls("python")) == 6


def test_a_pod_has_finished_only_when_every_host_says_so():
    events = ["", "finish 1 0", "breaks host0", "recovers host0; finish 0 0; log finished"]
    status, _ = spot_tpu(*events, hosts="0 1")
    assert status == 0 and calls("finished") and len(calls("python")) == 2


def test_failed_training_shows_the_log_and_is_not_relaunched():
    status, output = spot_tpu("", "finish 1 1", "", "", "", "", hosts="0 1")
    assert status == 1 and not Path("tpu").exists()
    assert "last words of host 1" in output and "error: training failed" in output
    assert len(calls("create")) == 1 and len(calls("python")) == 2


def test_a_failed_installation_stops_the_script():
    status, output = spot_tpu(*[""] * 6, broken=["pip"])
    assert status == 1 and "No matching distribution" in output
    assert not Path("tpu").exists() and not calls("python")


def test_transient_failures_start_no_second_tpu_or_trainer():
    status, _ = spot_tpu(
        "recovers create; breaks reply",  # The next two requests take effect but report an error.
        "",
        "recovers reply; breaks list",
        "recovers list; breaks ssh",
        "recovers ssh; state REPAIRING",
        "state READY",
        "finish 0 0; breaks delete",
        "recovers delete",
        broken=["create"],
    )
    assert status == 0 and not Path("tpu").exists()
    assert len(calls("create")) == 2 and len(calls("python")) == 1


def test_training_restarts_after_a_host_reboots():
    status, _ = spot_tpu("", "finish 0 137; rm tpu/0/train.status", "finish 0 0")
    assert status == 0 and len(calls("create")) == 1 and len(calls("python")) == 2


def test_a_tpu_that_ssh_never_reaches_is_deleted():
    status, output = spot_tpu(*[""] * 30, broken=["ssh"])
    assert status == 1 and "failed 30 times" in output and not Path("tpu").exists()


def test_a_tpu_that_cannot_be_deleted_is_reported():
    status, output = spot_tpu("", "finish 0 0", *[""] * 5, broken=["delete"])
    assert status == 1 and "may still be billed" in output


@pytest.mark.parametrize("name", ["INT", "TERM"])
def test_a_signal_deletes_the_tpu(name):
    status, _ = spot_tpu("", f"kill -{name} $PPID")
    assert status != 0 and calls("python") and not Path("tpu").exists()


@pytest.mark.parametrize("name, value", [*((name, "") for name in SETTINGS), ("TYPE", "v5e-8")])
def test_a_missing_or_wrong_setting_gets_one_error(name, value):
    status, output = spot_tpu(**{name: value})
    assert status != 0 and name in output and len(output.splitlines()) == 1
    assert not calls("")


@pytest.mark.parametrize("command", ["git", "list"])
def test_a_wrong_repository_or_login_creates_nothing(command):
    status, _ = spot_tpu(broken=[command])
    assert status != 0 and not calls("create") and not calls("delete")


def slurm_job(train_status, job_state):
    job = {"SLURM_JOB_ID": "42", "SLURM_CPUS_PER_TASK": "6", "JOB_STATE": job_state}
    return run("slurm.sbatch", FLAGS, TRAIN_STATUS=str(train_status), **job)[0]


def test_srun_gets_the_cpus_and_train_gets_the_flags():
    slurm_job(0, "RUNNING")
    assert calls("srun --cpus-per-task=6 --kill-on-bad-exit=0 python")
    assert list(train_config().data) == AWKWARD


@pytest.mark.parametrize(
    "train_status, job_state, requeues",
    [
        (143, "RUNNING", True),  # the signal before the time limit
        (143, "COMPLETING", False),  # scancel
        (0, "RUNNING", False),
        (1, "RUNNING", False),
        (137, "RUNNING", False),
    ],
)
def test_a_job_requeues_itself_only_at_the_time_limit(train_status, job_state, requeues):
    assert slurm_job(train_status, job_state) == train_status
    assert calls("scontrol") == (["scontrol requeue 42"] if requeues else [])


def test_the_sbatch_options_come_before_the_first_command():
    text = (EXAMPLES / "slurm.sbatch").read_text()
    header = re.match(r"(#.*\n|\n)*", text)[0]  # sbatch reads no further.
    options = dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", header, re.MULTILINE))
    assert len(options) == text.count("#SBATCH")
    assert "requeue" in options and options["open-mode"] == "append"
    assert options["signal"].startswith("TERM@")  # With "B:", train.py would not get the signal.
    assert options["ntasks-per-node"] == options["gpus-per-node"]
    assert int(options["cpus-per-task"]) > 1
