"""Two real processes on loopback, and run folders in a stand-in for a bucket."""

import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import convert
from bucket import serve_bucket
from helpers import (
    SMALL_GPT,
    assert_trees_close,
    free_address,
    metrics_of,
    patched,
    prose,
    run_gpt,
    run_script,
    unpack,
    untimed,
    write_jsonl,
)

pytestmark = pytest.mark.usefixtures("corpus_file")
# SGD, because Adam would turn the rounding of a gradient near 0 into a whole step.
FLAGS = [*SMALL_GPT, "--optim.name", "sgd_agc", "--eval-fraction", "0.3", "--eval-every", "3"]


def on_two_hosts(*flags, second=(), slurm=False, **options):
    """Each has two devices and a token cache of its own."""
    address = free_address()

    def host(index):
        own = ["--cache-dir", f"cache-{index}", *(second if index else ())]
        env = {}
        if slurm:
            env = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2"}
            env |= {"SLURM_PROCID": str(index), "SLURM_LOCALID": str(index)}
            env |= {"JAX_COORDINATOR_PORT": address.split(":")[1]}
            env |= {"PYTHONHASHSEED": str(index)}  # Hosts must not depend on the order of a set.
        else:
            own += ["--hosts.coordinator", address, "--hosts.count", 2, "--hosts.index", index]
        return run_script(*FLAGS, *flags, *own, devices=2, **env, **options)

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(host, (0, 1)))


def succeeded(hosts):
    assert [host.returncode for host in hosts] == [0] * len(hosts), "".join(h.stderr for h in hosts)
    return hosts


def assert_same_run(folder, state, reference):
    expected = [pytest.approx(row, abs=1e-5) for row in untimed(metrics_of(reference))]
    assert untimed(metrics_of(folder)) == expected
    model = Path(folder, "model")
    assert_trees_close(convert.load_params(model, convert.load_config(model)), state.params, 1e-6)


@pytest.mark.slow
def test_two_hosts_train_evaluate_save_and_resume_as_one_process_does(capsys):
    state = run_gpt(*FLAGS, "--steps", 6, "--out", "one")
    validation = next(
        line for line in capsys.readouterr().out.splitlines() if line.startswith("validation")
    )
    assert 0 < int(validation.split()[-2]) % 8 <= 4  # In the last batch, one host has only padding.

    first, second = succeeded(on_two_hosts("--steps", 3, "--mesh.fsdp", 2, "--out", "two"))
    assert "4 x cpu, fp32, on 2 hosts, FSDP over 2" in first.stdout
    assert "step" not in second.stdout + second.stderr

    flags = ("--steps", 6, "--mesh.fsdp", 4, "--accum", 2, "--predictions", 1, "--out", "two")
    first, _ = succeeded(on_two_hosts(*flags, slurm=True))
    assert "on 2 hosts" in first.stdout and "checkpoint of step 3" in first.stdout
    assert len(list(Path("two/checkpoints/6/state").glob("ocdbt.process_*"))) == 2
    assert json.loads(Path("two/predictions.jsonl").read_bytes())["step"] == 6
    assert_same_run("two", state, "one")


@pytest.mark.slow
def test_a_ring_across_two_hosts_trains_as_one_process_does():
    flags = "--steps", 3, "--mesh.seq", 4, "--out", "two"
    first, _ = succeeded(on_two_hosts(*flags, JAX_COMPILATION_CACHE_DIR=""))
    assert list(Path("two/compiled").glob("jit_train_step-*"))
    assert "on 2 hosts, sequence parallelism over 4" in first.stdout
    assert_same_run("two", run_gpt(*FLAGS, "--steps", 3, "--out", "one"), "one")


PLANT = """
import data
from plaintrain.system import hosts

def train_batch(rows, size, seed, step, real=data.train_batch, **only):
    batch = real(rows, size, seed, step, **only)
    if step == 3 and not hosts.is_first():
        batch.weights[-1, 0] = float("nan")
    return batch

data.train_batch = train_batch
"""


@pytest.mark.slow
def test_a_nan_on_one_host_stops_both_and_the_checkpoint_before_it_goes_on():
    flags = ("--steps", 6, "--save-every", 2, "--out", "two")
    for host in on_two_hosts(*flags, command=patched(PLANT)):
        assert host.returncode == 1 and "Traceback" not in host.stderr, host.stderr
        assert "diverged at step 4 (" in host.stderr
        assert "The last good checkpoint is two/checkpoints/3." in host.stderr
        assert "give --branch two@3 with a lower --optim.lr" in host.stderr
    assert sorted(path.name for path in Path("two/checkpoints").iterdir()) == ["2", "3"]  # 3: best
    run_gpt(*FLAGS, *flags)
    assert_same_run("two", run_gpt(*FLAGS, "--steps", 6, "--out", "one"), "one")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("--seed 1 --data other.jsonl", "hosts 0 and 1 differ in --data, --seed"),
        ("--data nowhere", "on host 1, no data file"),
    ],
)
def test_a_mistake_on_one_host_stops_both_with_its_message(second, message):
    write_jsonl(Path("other.jsonl"), prose(60, seed=1))
    for host in on_two_hosts("--steps", 1, "--out", "run", second=second.split()):
        assert host.returncode == 1 and message in host.stderr, host.stderr
        assert "Traceback" not in host.stderr
    assert not Path("run").exists()


@pytest.mark.slow
def test_hosts_with_different_code_are_refused():
    command = patched("from plaintrain import edits\nedits.hash_of_files = lambda: sys.argv[-1]")
    for host in on_two_hosts(command=command):
        assert host.returncode == 1 and "the hosts have different code" in host.stderr


def test_hosts_that_do_not_share_the_folder_are_refused():
    command = patched("os.mkdir(own := str(os.getpid())), os.chdir(own)")
    for host in on_two_hosts("--data", Path("data.jsonl").resolve(), command=command):
        assert host.returncode == 1 and "shared disk or in a gs:// bucket" in host.stderr
    assert not list(Path().glob("[0-9]*/*"))  # Nothing was tokenized, and no file is left.


DRIFT = """
import jax, numpy as np, checkpoint, utils
from pathlib import Path
from plaintrain.system import hosts

import config
hosts.connect(config.parse_args().hosts)
mesh = jax.sharding.Mesh(np.array(jax.devices()[::-1]), "data")  # Replica 0 is on host 1.
own = [jax.device_put(np.full(8, d.id, "f4"), d) for d in mesh.local_devices]
state = {"w": jax.make_array_from_single_device_arrays((8,), jax.NamedSharding(mesh, jax.P()), own)}
with checkpoint.Checkpoints(Path("saved")) as checkpoints:
    checkpoints.save(1, state, {})
restored, _ = checkpoint.restore(Path("saved/1"), state, mesh)
sys.exit(int((np.asarray(restored["w"]) != jax.devices()[-1].id).any()))
"""


def test_a_checkpoint_opens_when_the_replicas_on_two_hosts_differ():
    succeeded(on_two_hosts(command=patched(DRIFT)))


@pytest.mark.slow
def test_two_hosts_pass_the_check_in_a_bucket_and_leave_nothing_there(bucket):
    flags = "--check", "--mesh.fsdp", 2, "--out", "gs://bucket/run"
    first, _ = succeeded(on_two_hosts(*flags, **bucket.env))
    assert "on 2 hosts" in first.stdout and first.stdout.count("\npassed ") == 5
    assert not [name for name in bucket.files if not name.endswith("/")]


# --- A bucket ---


@pytest.fixture
def bucket():
    with serve_bucket() as server:
        yield server


def download(bucket, folder):
    for name, content in bucket.files.items():
        if not name.endswith("/"):
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)


@pytest.mark.slow
def test_a_run_in_a_bucket_saves_resumes_logs_and_exports_there(bucket, tmp_path):
    flags = ("--tokenizer", "bpe:300", "--save-every", 1, "--out", "gs://bucket/runs/a")
    for name in ("first", "second"):  # The run goes on on machines that have nothing of it.
        Path(name).mkdir()
    env = bucket.env | {"TMPDIR": str(tmp_path / "first")}
    succeeded([run_script(*FLAGS, *flags, "--steps", 3, devices=1, **env)])
    env = bucket.env | {"TMPDIR": str(tmp_path / "second")}
    first, _ = succeeded(on_two_hosts(*flags, "--steps", 6, "--mesh.fsdp", 4, **env))
    assert "checkpoint of step 3" in first.stdout and "gs://bucket/runs/a/model" in first.stdout
    assert not list(Path().glob("gs*"))

    download(bucket, "copy")
    assert sorted(path.name for path in Path("copy/runs/a/checkpoints").iterdir()) == ["5", "6"]
    state = run_gpt(*FLAGS, "--tokenizer", "bpe:300", "--steps", 6, "--out", "one")
    assert_same_run("copy/runs/a", state, "one")
    assert json.loads(bucket.files["runs/a/model/tokenizer.json"])["model"]["merges"]

    # A save that was cut off lacks its last file.
    del bucket.files["runs/a/checkpoints/6/commit_success.txt"]
    del bucket.generations["runs/a/checkpoints/6/commit_success.txt"]
    done, _ = succeeded(on_two_hosts(*flags, "--steps", 6, "--mesh.fsdp", 4, **env))
    assert "checkpoint of step 5" in done.stdout
    download(bucket, "again")
    assert_same_run("again/runs/a", state, "one")

    flags = ("--branch", "gs://bucket/runs/a@5", "--mesh.fsdp", 1, "--out", "branch")
    succeeded([run_script(*flags, devices=1, **env)])
    assert_same_run("branch", state, "one")


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("gs://other/run", "the bucket gs://other does not open"),
        ("gs://bucket/run", "not writable"),
    ],
)
def test_a_missing_or_read_only_bucket_gets_one_message(bucket, out, message):
    bucket.read_only = True
    done = run_script(*FLAGS, "--out", out, **bucket.env)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr
    assert not Path("cache").exists()  # Nothing was tokenized.


@pytest.mark.slow
def test_a_new_vm_replaces_a_run_without_a_checkpoint_and_reuses_its_compiled_step(bucket):
    flags = *SMALL_GPT, "--steps", 1, "--out", "gs://bucket/a"
    env = bucket.env | {"JAX_COMPILATION_CACHE_DIR": "", "JAX_LOG_COMPILES": "1"}
    succeeded(
        [run_script(*flags, "--tokenizer", "bpe:300", "--model.vocab-size", 300, devices=1, **env)]
    )
    assert any(name.startswith("a/compiled/jit_train_step-") for name in bucket.files)
    for name in [name for name in bucket.files if name.startswith(("a/checkpoints", "a/model"))]:
        del bucket.files[name], bucket.generations[name]
    shutil.rmtree("cache")

    (done,) = succeeded([run_script(*flags, "--model.vocab-size", 300, devices=1, **env)])
    assert "cache hit for 'jit_train_step'" in done.stderr
    assert "Compiling the training step" in done.stdout
    for folder, has_merges in ("a", False), ("a/replaced/0", True):
        tokenizer = json.loads(bucket.files[f"{folder}/tokenizer/tokenizer.json"])
        assert bool(tokenizer["model"]["merges"]) == has_merges


@pytest.mark.slow
def test_a_damaged_checkpoint_in_a_bucket_is_set_aside_whole(bucket):
    flags = *SMALL_GPT, "--steps", 2, "--save-every", 1, "--out", "gs://bucket/a"

    def below(folder):
        files = bucket.files.items()
        return {name.removeprefix(folder): x for name, x in files if name.startswith(folder) and x}

    assert run_script(*flags, devices=1, **bucket.env).returncode == 0
    bucket.files["a/checkpoints/2/header/metadata"] = b"{"
    damaged, done = below("a/checkpoints/2/"), run_script(*flags, devices=1, **bucket.env)
    assert done.returncode == 0 and "now in gs://bucket/a/damaged/2-0" in done.stdout, done
    assert below("a/damaged/2-0/") == damaged
    assert json.loads(bucket.files["a/checkpoints/2/header/metadata"])["format"] == 1


OTHER_COMMANDS = """
import generate, prepare
prepare.main("pictures --out gs://bucket/clips --codebook lwm-run".split())
generate.main("lwm-run --out gs://bucket/a.png".split())
generate.main("lwm-run --prompts a.txt --out gs://bucket/a.jsonl --max-new-tokens 1".split())
"""


@pytest.mark.slow
def test_the_other_commands_write_into_a_bucket_too(bucket):
    unpack("format-1")
    Path("a.txt").write_text("blue")
    Path("others.py").write_text(OTHER_COMMANDS)
    succeeded([run_script(command=(sys.executable, "others.py"), devices=1, **bucket.env)])
    without_keys = re.sub(rb', "pixel_hash": "\w+"', b"", bucket.files["clips/clips.jsonl"])
    assert without_keys == Path("clips/clips.jsonl").read_bytes()
    assert bucket.files["a.png"].startswith(b"\x89PNG") and not list(Path().glob("gs*"))
    assert json.loads(bucket.files["a.jsonl"]).keys() == {"prompt", "completion"}
