"""Batches that processes build, and the time that the devices wait for them."""

import os
import shutil
import signal
import time
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import loky
import numpy as np
import psutil
import pytest

import data
import utils
from config import UserError, parse_args
from helpers import (
    SMALL,
    SMALL_GPT,
    assert_trees_close,
    metrics_of,
    prose,
    store_of,
    unpack,
    write_jsonl,
)
from plaintrain.inputs import token_cache
from plaintrain.runs.setup import open_run
from plaintrain.runs.throughput import Meter
from plaintrain.system import workers
from test_faults import (
    ENDLESS,
    assert_as_the_reference,
    ended,
    finished,
    rows_so_far,
    saved_steps,
    started,
    two_hosts,
    wait_for,
)
from test_library import counting, own

pytestmark = pytest.mark.usefixtures("corpus_file")
KINDS = {
    "denoising": SMALL,
    "a mixture": [*SMALL_GPT, "--data", "data.jsonl", "old/other.jsonl", "--data-weights", 2, 1],
    "chats": [*SMALL_GPT, "--data", "old/chats.jsonl", "--pack"],
    "clips": [*SMALL_GPT, "--preset", "lwm_tiny", "--data", "old/clips"],
    "pictures": ["--preset", "florence_tiny", "--tokenizer", "bytes", "--data", "old/pictures"],
}


def opened(*flags):
    return open_run(parse_args(list(map(str, flags))), utils.make_mesh())


@pytest.mark.slow
def test_processes_build_the_batches_of_every_kind_bit_for_bit():
    for sample in "format-1", "931027e":
        unpack(sample, "old")
    rows = [opened(*flags).train_rows for flags in KINDS.values()]

    def load(step):
        return [data.train_batch(each, 8, 5, step, only=[1, 6]) for each in rows]

    steps = range(3, 12)
    assert_trees_close(list(workers.in_order(load, steps, 2)), list(map(load, steps)), 0)


def test_a_worker_gets_the_stores_path_and_not_its_tokens():
    write_jsonl(Path("data.jsonl"), prose(10_000))
    rows = opened(*SMALL).train_rows
    assert len(cloudpickle.dumps(rows)) < rows.count * 48 / 10


@pytest.mark.parametrize(
    ("platform", "cores", "flags", "expected"),
    [
        ("cpu", 8, [], 0),
        ("cpu", 8, ["--data-workers", 3], 3),
        ("gpu", 1, [], 0),
        ("gpu", 8, [], 7),
        ("tpu", 224, [], 32),
        ("tpu", 224, ["--data-workers", 0], 0),
    ],
)
def test_the_workers_are_as_many_as_the_host_can_spare(
    platform, cores, flags, expected, monkeypatch
):
    run, mesh = (
        opened(*SMALL, *flags),
        SimpleNamespace(devices=np.array([SimpleNamespace(platform=platform)])),
    )
    monkeypatch.setattr(loky, "cpu_count", lambda: cores)
    assert replace(run, mesh=mesh).workers == expected


def builders(run):
    return [
        child
        for child in psutil.Process(run.pid).children()
        if "LokyProcess" in str(child.cmdline())
    ]


@pytest.mark.slow
def test_a_signal_to_all_its_processes_saves_a_run_and_so_does_a_dead_worker():
    flags = *ENDLESS, "--data-workers", 1
    with started(*flags) as run:
        wait_for(lambda: rows_so_far() > 5, run)
        (worker,), rows = builders(run), rows_so_far()
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            worker.send_signal(number)
        wait_for(lambda: rows_so_far() > rows + 20, run)
        run.send_signal(signal.SIGINT)
        assert "Stopped at step" in ended(run, 130) and not psutil.pid_exists(worker.pid)
    rows = rows_so_far()
    with started(*flags) as run:
        wait_for(lambda: rows_so_far() > rows + 2, run)
        builders(run)[0].kill()
        assert "a data worker has died" in ended(run, 1)
    assert saved_steps()[-1] == metrics_of("run", "loss")[-1]["step"] > rows
    rows = rows_so_far()
    for out in "run", "reference":
        finished(*ENDLESS, "--steps", rows + 3, "--out", out)
    assert_as_the_reference()


@pytest.mark.slow
def test_a_dead_worker_on_one_host_makes_both_save_the_same_step():
    with two_hosts(*ENDLESS, "--data-workers", 1) as hosts:
        wait_for(lambda: rows_so_far() > 5, hosts[0])
        builders(hosts[1])[0].kill()
        assert all("a data worker has died" in ended(host, 1) for host in hosts)
    assert saved_steps() == [metrics_of("run", "loss")[-1]["step"]]


@pytest.mark.slow
def test_a_signal_while_the_workers_start_is_an_ordinary_stop():
    with started(*ENDLESS, "--data-workers", 1) as run:
        wait_for(lambda: "Compiling the training" in run.log.read_text() and builders(run), run)
        for process in [*psutil.Process(run.pid).children(), run]:
            process.send_signal(signal.SIGINT)
        output = ended(run, 130)
    assert "memory" not in output and "Stopped at step" in output


def test_many_shards_stay_mapped_without_open_files():
    store = store_of(prose(3))
    folders = [shutil.copytree(store, Path.cwd() / f"shard-{number}") for number in range(300)]
    corpus = token_cache.open_shards(folders).corpus
    files_before = psutil.Process().num_fds()
    tokens, _ = corpus.read(0, len(corpus))
    assert psutil.Process().num_fds() <= files_before
    for folder in folders:  # A map outlives its file, but an evicted one could not be made again.
        shutil.rmtree(folder)
    assert corpus.read(0, len(corpus))[0].tolist() == tokens.tolist()


@pytest.mark.slow
def test_a_fault_in_a_worker_reaches_the_user_as_itself():
    rows = counting()
    bad = replace(
        rows,
        build=lambda *args: replace(
            rows.build(*args), tokens=np.full(16, 5 + 999 * (os.getpid() != parent))
        ),
    )
    parent = os.getpid()
    with pytest.raises(UserError, match="id outside the model's"):
        own("--steps", 2, "--data-workers", 1, rows=bad)


@pytest.mark.slow
def test_waiting_for_slow_rows_is_logged_and_said_once(capsys):
    rows = counting()

    def slowly(index, rng):
        time.sleep(0.015)
        return rows.build(index, rng)

    own("--steps", 30, "--log-every", 10, "--out", "run", rows=replace(rows, build=slowly))
    assert 0 < metrics_of("run", "data_wait")[-1]["data_wait"] <= 1
    assert capsys.readouterr().out.count("the devices wait for data") == 1


def test_a_late_batch_costs_nothing_while_the_devices_are_still_at_work():
    report, looks = Meter(opened(*SMALL)), []
    batch = Future()

    def is_ready():
        looks.append(len(looks) == 5 and batch.set_result("rows"))
        return False

    assert report.wait_for([(1, {"loss": SimpleNamespace(is_ready=is_ready)})], batch) == "rows"
    report.start_clock()
    assert len(looks) == 6 and report.count_step(1)["data_wait"] == 0
