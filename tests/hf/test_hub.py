"""Models and data sets from the hub, through a stand-in on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from huggingface_hub import constants

import convert
import train
from config import Config, UserError, parse_args
from helpers import SMALL, free_address, metrics_of, prose, stored_model, with_weights
from plaintrain.hf import hub as client
from plaintrain.inputs import sources
from plaintrain.runs.setup import open_run
from prepare import prepare
from test_readers import parquet

WAITS = client._WAITS
MODEL = stored_model()
WIKIPEDIA = {
    "20231101.en/train-00000-of-00002.parquet": parquet(text=prose(30, seed=1)),
    "20231101.en/train-00001-of-00002.parquet": parquet(text=prose(30, seed=2)),
    "20231101.eo/train-00000-of-00001.parquet": parquet(text=["Saluton."]),
    "README.md": b"About this data set.",
}
REPOS = {  # by name and revision
    ("wikimedia/wikipedia", "main"): WIKIPEDIA,
    ("wikimedia/wikipedia", "refs/convert/parquet"): {"en/0000.parquet": parquet(text=["One."])},
    ("HuggingFaceFW/fineweb-edu", "main"): {"sample/10BT/0.parquet": parquet(text=prose(40))},
    ("a/splits", "main"): {
        f"data/{name}-0.parquet": parquet(text=prose(count))
        for name, count in (("train", 9), ("validation", 2), ("test", 3))
    },
    ("a/sampled", "main"): {
        "data/0.parquet": parquet(text=prose(9)),
        "sample/small/0.parquet": parquet(text=prose(3)),
        "sample/large/0.parquet": parquet(text=prose(6)),
    },
    ("a/bart", "main"): MODEL,
    ("a/gated", "main"): MODEL,
    ("a/t5", "main"): MODEL | {"config.json": b'{"model_type": "t5"}'},
    ("a/pickled", "main"): {"config.json": MODEL["config.json"], "pytorch_model.bin": b"?"},
    ("a/pickled", "refs/pr/7"): MODEL,
}
CONFIGS = [
    {"config_name": "default", "data_files": [{"split": "train", "path": "data/*"}]},
    {"config_name": "small", "data_files": "sample/small/*"},
    {"config_name": "large", "data_dir": "sample/large"},
]
REQUEST = {
    "title": "",
    "status": "open",
    "num": 7,
    "author": {"name": "SFconvertbot"},
    "isPullRequest": True,
}
REQUEST |= {"createdAt": "2026-01-01T00:00:00.000Z", "repo": {"name": "a/pickled", "type": "model"}}


def digest(content):
    return hashlib.sha1(content).hexdigest()


def lfs(content):
    return {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 1}


class Hub(BaseHTTPRequestHandler):
    """The few routes that a download uses."""

    def answer(self):
        route = r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+)/?(\w*)/?([^/]*)/?(.*)"
        name, verb, revision, path = map(
            unquote, re.fullmatch(route, urlsplit(self.path).path).groups()
        )
        commits = {digest(r.encode()): files for (n, r), files in REPOS.items() if n == name}
        commit = revision if revision in commits else digest((revision or "main").encode())
        if self.server.busy:
            return self.server.busy.pop(), b"", {"Retry-After": "0"}
        if not (files := commits.get(commit)):
            return 404, b"", {"X-Error-Code": "RepoNotFound"}
        if verb == "resolve" and name == "a/gated":
            return 401, b"", {"X-Error-Code": "GatedRepo"}
        if verb == "resolve":
            self.server.fetched.add(path)
            self.server.downloads += [path] * (self.command == "GET")
            return 200, files[path], {"X-Repo-Commit": commit}
        folders = {str(folder) for p in files for folder in Path(p).parents}
        if verb == "tree" and str(Path(path)) not in folders:
            return 404, b"", {"X-Error-Code": "EntryNotFound"}

        def is_listed(other):
            is_recursive = "recursive=true" in self.path.lower()
            return Path(path) in list(Path(other).parents)[: None if is_recursive else 1]

        listed = {
            "tree": [
                {"type": "file", "path": p, "size": len(c), "oid": digest(c), "lfs": lfs(c)}
                for p, c in files.items()
                if is_listed(p)
            ]
            + [{"type": "directory", "path": p, "oid": "0"} for p in folders if is_listed(p)],
            "discussions": {"count": 1, "start": 0, "discussions": [REQUEST]},
        }.get(verb, {"id": name, "sha": commit, "siblings": [{"rfilename": p} for p in files]})
        if name == "a/sampled" and verb != "tree":
            listed["cardData"] = {"configs": CONFIGS}
        return 200, json.dumps(listed).encode(), {}

    def do_GET(self):
        status, body, headers = self.answer()
        if not status:  # The connection drops.
            return
        self.send_response(status)
        for name, value in (
            headers | {"Content-Length": len(body), "ETag": f'"{digest(body)}"'}
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The server, which this process's client asks."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched, server.busy, address = set(), [], f"http://127.0.0.1:{server.server_port}"
        server.downloads = []
        files = address + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": files,
            "HF_HUB_OFFLINE": False,
        }
        settings |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        copied = "huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE"  # before version 1
        monkeypatch.setattr(copied, files, raising=False)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        monkeypatch.setattr(client, "_WAITS", (0, 0))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


# --- Data ---


@pytest.mark.slow
def test_data_wikipedia_fetches_the_english_files_alone_and_trains(hub, capsys):
    train.main([*SMALL, "--data", "wikipedia", "--steps", "2", "--out", "run"])
    out, errors = capsys.readouterr()
    assert not re.search("[\x1b\r█]", out + errors)
    assert hub.fetched == {name for name in WIKIPEDIA if name.startswith("20231101.en/")}
    documents = [int(line.split(" documents")[0].split()[-1]) for line in out.splitlines()[2:4]]
    assert sum(documents) == 60
    assert [row["step"] for row in metrics_of("run", "loss")] == [1, 2]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("", 3),
        ("/20231101.eo/", 1),
        ("@main/20231101.en/train-00001-of-00002.parquet", 1),
        ("/**/train-00000-*.parquet", 2),
        ("@refs/convert/parquet", 1),
        ("@refs/convert/parquet/en", 1),
    ],
)
def test_a_hub_path_may_be_a_folder_a_file_or_a_glob(hub, path, expected):
    files = sources.list_entry(Config(), f"hf://datasets/wikimedia/wikipedia{path}")
    assert len(files) == expected and not hub.fetched
    assert all(file.fetch().read_bytes().startswith(b"PAR1") for file in files)


def test_shards_are_not_kept_nor_fetched_again_and_the_hub_may_then_be_away(hub, monkeypatch):
    cfg = parse_args([*SMALL, "--data", "hf://datasets/a/splits"])
    text = prepare(cfg)
    assert (text.train.documents, text.held_out.documents) == (9, 2)
    assert hub.fetched == {"data/train-0.parquet", "data/validation-0.parquet"}
    assert not list(Path().rglob("*.parquet"))
    monkeypatch.setattr(constants, "ENDPOINT", f"http://{free_address()}")
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", constants.ENDPOINT)
    hub.fetched.clear()
    assert prepare(cfg).fingerprints == text.fingerprints and not hub.fetched


def test_a_file_is_downloaded_once_whatever_reads_it(hub):
    prepare(parse_args([*SMALL, "--data", "wikipedia", "--tokenizer", "bpe:300"]))
    assert len(hub.downloads) == len(set(hub.downloads)) == 2
    assert not [*Path("cache").rglob("*unfinished-*"), *Path().rglob("*.parquet")]


def test_a_dropped_listing_is_tried_again_and_never_becomes_a_whole_download(hub):
    assert sum(WAITS) > 300
    hub.busy += [0] * 50
    with pytest.raises(UserError, match="Check the connection"):
        prepare(parse_args([*SMALL, "--data", "wikipedia"]))
    assert not hub.fetched
    hub.busy[:] = [0, 429]
    assert prepare(parse_args([*SMALL, "--data", "wikipedia"])).train.documents > 50
    assert not list(Path().rglob("*.parquet"))


def test_the_configs_of_a_data_set_do_not_become_one_corpus_unasked(hub, capsys):
    def names(path):
        files = sources.find(parse_args(SMALL), [f"hf://datasets/{path}"]).train
        return [str(file).split("/", 5)[-1] for file in files]

    assert names("a/sampled") == ["data/0.parquet"] and "default" in capsys.readouterr().out
    assert names("a/sampled/sample/small") == ["sample/small/0.parquet"]
    assert len(names("a/sampled/**")) == 3
    for path, configs in ("a/sampled/sample", "large, small"), ("wikimedia/wikipedia", "en, 2023"):
        with pytest.raises(UserError, match=f"has the configs .*{configs}"):
            names(path)


@pytest.mark.parametrize(("reachable", "mend"), [(True, "Check the name"), (False, "connection")])
def test_a_hub_that_refuses_or_does_not_answer_gets_one_message(hub, reachable, mend, monkeypatch):
    if not reachable:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://{free_address()}")
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", constants.ENDPOINT)
    message = f"no/such is no local path, and the Hugging Face hub did not give it.*{mend}"
    with pytest.raises(SystemExit, match=message):
        train.main([*SMALL, "--data", "hf://datasets/no/such"])


def opened(platform, *flags, free_gb=1000):
    device = SimpleNamespace(platform=platform, device_kind=platform)
    mesh = SimpleNamespace(devices=np.array([device]), shape={}, size=1)
    with mock.patch("shutil.disk_usage", lambda _: SimpleNamespace(free=free_gb * 1e9)):
        return open_run(parse_args([*flags, "--tokenizer", "bytes"]), mesh)


def test_a_default_corpus_that_cannot_fit_the_disk_is_refused_before_the_download(hub):
    with pytest.raises(UserError, match=r"329 GB of disk .* room for 90\. Give a --cache-dir"):
        opened("tpu", "--preset", "llama_7b", free_gb=90)
    with pytest.raises(UserError, match="about 24 GB"):
        opened("tpu", "--preset", "bart_base", free_gb=20)
    assert not hub.fetched and not Path("runs").exists()
    (held := Path("cache/tokens-0/tokens.bin")).parent.mkdir(parents=True)
    with held.open("wb") as file:  # As after a start that was cut short.
        file.truncate(5 * 10**9)
    assert opened("tpu", "--preset", "bart_base", free_gb=20).text.train.documents


@pytest.mark.parametrize(
    ("preset", "name", "documents"),
    [("bart_base", "Wikipedia", 60), ("gpt2_small", "FineWeb-Edu", 40)],
)
def test_on_an_accelerator_a_full_size_preset_announces_and_reads_real_text(
    hub, preset, name, documents, capsys
):
    run = with_weights(opened("tpu", "--preset", preset))
    assert run.text.train.documents + run.text.held_out.documents == documents
    assert re.search(
        f"{name}.*\n.*downloads about \\d+ GB.* \\d+ GB of tokens", capsys.readouterr().out
    )
    again = opened("cpu", "--preset", preset)
    assert (again.id, again.text.fingerprints) == (run.id, run.text.fingerprints)


def test_the_sample_stays_on_a_cpu_in_a_run_that_began_on_it_and_where_nothing_trains(hub):
    begun = with_weights(opened("cpu", "--preset", "bart_base"))
    others = ["bart_base"], ["bart_base", "--steps", "0"], ["bart_tiny"]
    runs = [opened("tpu", "--preset", *flags) for flags in others]
    assert runs[0].id == begun.id and {run.cfg.data for run in runs} == {()} and not hub.fetched
    assert not any("warm-up" in note for run in runs for note in run.notes)
    short = opened("tpu", "--preset", "bart_base", "--steps", "7")
    assert (
        "ends inside its warm-up of 1,000 steps, at a learning rate of 2.1e-06" in short.notes[-1]
    )


# --- Models ---


def test_a_busy_hub_is_asked_again_and_then_named(hub):
    hub.busy += [429, 503]
    assert (convert.find_model("a/bart") / "model.safetensors").exists()
    hub.busy += [429] * 50
    with pytest.raises(UserError, match=r"429.*The hub is busy"):
        convert.find_model("a/t5")


def test_a_gated_model_names_the_token(hub):
    with pytest.raises(UserError, match=r"It is gated.*HF_TOKEN"):
        convert.find_model("a/gated")


def test_a_models_type_is_checked_before_its_weights_are_fetched(hub):
    with pytest.raises(UserError, match="model_type = 't5'"):
        convert.find_model("a/t5")
    assert "config.json" in hub.fetched and "model.safetensors" not in hub.fetched


def test_a_model_that_has_only_pickles_is_loaded_from_the_hubs_conversion(hub):
    with pytest.raises(UserError, match="Give a/pickled@refs/pr/7 instead"):
        convert.find_model("a/pickled")
    folder = convert.find_model("a/pickled@refs/pr/7")
    assert convert.load_params(folder, convert.load_config(folder))["embed"].shape == (261, 4)
    assert "pytorch_model.bin" not in hub.fetched
