"""A damaged checkpoint is never taken for a sound one, and nothing stored is ever run."""

import json
import pickle
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import checkpoint
import generate
import utils
from checkpoint import Checkpoints
from config import UserError
from helpers import (
    SOURCES,
    assert_trees_close,
    metrics_of,
    run_gpt,
    snapshot,
    unpack,
    untimed,
)
from plaintrain.runs import folders


def state_of(step):
    rng = np.random.default_rng(step)
    state = {"params": {"w": rng.normal(size=(400, 30)).astype(np.float32)}, "step": np.int32(step)}
    return jax.device_put(state, jax.NamedSharding(utils.make_mesh(), jax.P()))


def flipped(content, rng):
    changed = bytearray(content)
    changed[rng.integers(len(content))] ^= 1 << int(rng.integers(8))
    return bytes(changed)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # Of the reads that Orbax abandons when one fails.
@pytest.mark.parametrize(
    "harm",
    [flipped] * 4 + [lambda content, _: content[: len(content) // 2], lambda *_: b"", None],
    ids=[*(f"flip-{n}" for n in range(4)), "half", "empty", "missing"],
)
def test_harm_to_any_file_gives_either_the_saved_state_or_the_one_before(harm, request, capsys):
    with Checkpoints(Path("sound/checkpoints")) as checkpoints:
        for step in 1, 2:
            checkpoints.save(step, state_of(step), {"tokens": 1234567 * step})
    rng, outcomes = np.random.default_rng(list(request.node.name.encode())), set()
    for number, (path, content) in enumerate(sorted(snapshot("sound/checkpoints/2").items())):
        copy = shutil.copytree("sound", Path(str(number))) / path.relative_to("sound")
        copy.write_bytes(harm(content, rng)) if harm else copy.unlink()
        with Checkpoints(Path(f"{number}/checkpoints")) as checkpoints:
            state, progress = checkpoints.restore_latest(state_of(0), utils.make_mesh())
            outcomes.add(step := int(state["step"]))
            assert_trees_close(state, state_of(step), 0)
            assert progress == {"tokens": 1234567 * step} and checkpoints.latest == step
        assert ("falling back to step 1" in capsys.readouterr().out) == (step == 1), path
    assert 1 in outcomes


@pytest.mark.parametrize("partition", [jax.P(), jax.P("fsdp")], ids=["copied", "sharded"])
def test_a_checkpoint_opens_when_its_replicas_differ_by_one_bit(partition):
    mesh, w = utils.make_mesh(fsdp=2), np.arange(1, 65, dtype=np.float32)
    sharding = jax.NamedSharding(mesh, partition)
    shards = [
        jax.device_put((w if device.id < 2 else np.nextafter(w, 99))[index], device)
        for device, index in sharding.devices_indices_map(w.shape).items()
    ]
    state = {"w": jax.make_array_from_single_device_arrays(w.shape, sharding, shards)}
    with Checkpoints(Path("checkpoints")) as checkpoints:
        checkpoints.save(1, state, {})
    restored, _ = checkpoint.restore(Path("checkpoints/1"), state, mesh)
    assert_trees_close(restored, {"w": w}, 0)


def test_any_changed_bit_and_any_swap_change_a_checksum_and_the_mesh_does_not():
    x, rng = np.arange(48, dtype=np.float32).reshape(8, 6), np.random.default_rng(0)
    others = [np.frombuffer(flipped(x.tobytes(), rng), x.dtype).reshape(8, 6) for _ in range(200)]
    others += [x[::-1], x[:, ::-1], x[[1, 0, *range(2, 8)]]]
    sound = checkpoint._checksums([x])
    assert all(checkpoint._checksums([other]) != sound for other in others)
    sharded = jax.device_put(x, jax.NamedSharding(utils.make_mesh(fsdp=8), jax.P("fsdp")))
    assert checkpoint._checksums([sharded]) == sound


def flip_a_weight(step):
    largest = max(snapshot(f"run/checkpoints/{step}").items(), key=lambda item: len(item[1]))
    content = bytearray(largest[1])
    content[len(content) // 2] ^= 1
    largest[0].write_bytes(content)


@pytest.mark.slow
def test_a_run_says_that_it_falls_back_keeps_what_is_damaged_and_ends_the_same(corpus_file, capsys):
    flags = ("--steps", 4, "--save-every", 1, "--model.width", 64, "--out", "run")
    state, rows = run_gpt(*flags), untimed(metrics_of("run"))
    flip_a_weight(4)
    assert_trees_close(run_gpt(*flags), state, 0)
    assert re.search("checkpoints/4 does not open.*back to step 3", capsys.readouterr().out)
    assert untimed(metrics_of("run")) == rows and Path("run/damaged/4-0/state").exists()

    flip_a_weight(3)
    flip_a_weight(4)
    before = snapshot("run")
    with pytest.raises(UserError, match="no earlier one to fall back to"):
        run_gpt(*flags)
    assert snapshot("run") == before


@pytest.mark.parametrize(("here", "out"), [(".", "lr[3e-4]"), ("a\\b", "run"), ("[x]/y", None)])
def test_a_path_that_no_checkpoint_would_open_from_is_refused_at_once(here, out, monkeypatch):
    Path(here).mkdir(parents=True, exist_ok=True)
    monkeypatch.chdir(here)
    with pytest.raises(UserError, match="no square brackets and no backslash"):
        run_gpt(*["--out", out] * bool(out))
    assert not list(Path().iterdir())


def test_other_odd_paths_are_taken_and_open():
    folders.check_usable(folder := Path("] *?{1}#%20 [/]"))
    with Checkpoints(folder) as checkpoints:
        checkpoints.save(1, state_of(1), {})
        checkpoints.check(wait=True)
        assert_trees_close(
            checkpoints.restore_latest(state_of(0), utils.make_mesh())[0], state_of(1), 0
        )


@pytest.mark.filterwarnings("ignore")
def test_a_first_checkpoint_that_does_not_open_stops_the_run():
    with (
        pytest.raises(UserError, match="step 1 could not be saved"),
        Checkpoints(Path("a[1]")) as saved,
    ):
        saved.save(1, state_of(1), {})


def test_a_damaged_best_checkpoint_is_not_exported():
    with Checkpoints(Path("run/checkpoints")) as checkpoints:
        checkpoints.save(1, state_of(1), {})
        assert checkpoints.has(1)
        like = state_of(0)["params"]
        assert_trees_close(checkpoints.restore_field(1, "params", like), state_of(1)["params"], 0)
        flip_a_weight(1)
        with pytest.raises(UserError, match="Move it away to export the latest"):
            checkpoints.restore_field(1, "params", like)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_no_code_and_no_pickle_in_a_models_folder_is_run():
    folder = (unpack("format-1") / "run/model").rename("model")
    (folder / "custom.py").write_text("open('sprung', 'w')")
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Trap()))
    for name in "config.json", "tokenizer_config.json":
        custom = {"auto_map": {"AutoModel": "custom.Model", "AutoTokenizer": ["custom.Tokenizer"]}}
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | custom))
    assert generate.load("model").cfg.width == 4
    (folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match="Pickled weights are never opened"):
        generate.load("model")
    assert not Path("sprung").exists()


def test_the_source_unpickles_and_evaluates_nothing():
    calls = r"import pickle|allow_pickle|torch\.load|marshal|trust_remote|(?<![\w.])(eval|exec)\("
    assert {"train.py", "readers.py", "families.py"} < {path.name for path in SOURCES}
    assert [path.name for path in SOURCES if re.search(calls, path.read_text())] == []


@pytest.mark.parametrize(
    "error",
    [
        OSError(5, "Input/output error"),
        PermissionError(13, "Permission denied"),
        RuntimeError("503"),
        ValueError("UNAVAILABLE: HTTP response code: 503 [http_response_code='503']"),
        ValueError("FAILED_PRECONDITION: Error reading [OS error 116: ESTALE Stale file handle]"),
    ],
    ids=repr,
)
def test_a_fault_of_the_storage_is_tried_again_and_is_never_damage(error, monkeypatch):
    with Checkpoints(Path("run/checkpoints")) as checkpoints:
        for step in 1, 2:
            checkpoints.save(step, state_of(step), {})
    before, real, faults = snapshot("run"), ocp.StandardCheckpointHandler.restore, [error] * 3

    def restore(*arguments, **options):
        if faults:
            raise Exception("Orbax's own words") from faults.pop()
        return real(*arguments, **options)

    monkeypatch.setattr(ocp.StandardCheckpointHandler, "restore", restore)
    monkeypatch.setattr(checkpoint, "_WAITS", [0] * 4)
    with Checkpoints(Path("run/checkpoints")) as checkpoints:
        assert checkpoints.restore_latest(state_of(0), utils.make_mesh())[0]["step"] == 2
        faults += [error] * 4
        with pytest.raises(UserError, match="no sign of damage, and nothing was changed"):
            checkpoints.restore_latest(state_of(0), utils.make_mesh())
    assert snapshot("run") == before
