"""What released versions wrote still opens. Never regenerate a sample: add one for a new format."""

import json
import re
from pathlib import Path

import jax
import pytest

import checkpoint
import convert
import data
import generate
import train
import utils
from config import PRESETS, UserError, parse_args
from examples import dpo
from helpers import (
    STORED,
    assert_trees_close,
    metrics_of,
    open_store,
    snapshot,
    store_of,
    texts_of,
    unpack,
    write_jsonl,
)
from plaintrain.inputs import codebook, images, token_store
from plaintrain.runs import folders
from plaintrain.runs.setup import open_run

# The command that made format-1/run and format-1/checked-run, with --steps 2.
FLAGS = """--preset bart_tiny --data data.jsonl --tokenizer bytes --seq-len 16 --batch-size 8
--model.width 4 --model.heads 2 --model.mlp-width 4 --model.encoder-layers 1
--model.decoder-layers 1 --model.max-positions 16 --no-jax-smi --out run"""
# The same for format-1/decoder-run, which was on 8 devices with --mesh.fsdp 2.
DECODER_FLAGS = """--preset moe_tiny --data data.jsonl --tokenizer bytes --seq-len 16 --batch-size 8
--model.width 4 --model.heads 2 --model.kv-heads 1 --model.mlp-width 4 --model.decoder-layers 1
--model.experts 3 --model.biases --optim.name muon --precision fp16 --no-jax-smi
--out decoder-run"""

# And for format-1/florence-run.
FLORENCE_FLAGS = """--preset florence_tiny --data pictures --tokenizer bytes --batch-size 8
--model.width 4 --model.heads 2 --model.mlp-width 4 --model.max-positions 64 --model.image-size 8
--model.image-widths 4 4 --predictions 0 --no-jax-smi --out florence-run"""
# And for format-1/lwm-run, after: prepare.py pictures --out clips --grid 2 --patch 1
LWM_FLAGS = """--preset lwm_tiny --data clips --tokenizer bytes --batch-size 8 --seq-len 48
--model.width 4 --model.heads 2 --model.mlp-width 4 --model.decoder-layers 1 --predictions 0
--no-jax-smi --out lwm-run"""

# For each run in the archive of this name, its command, and the losses with which that commit took
# it on to step 5. Also every preset's default folder.
SECOND = json.loads((STORED / "931027e.json").read_text())
# The same for the runs in reread.tar.xz, with what they held out.
REREAD = json.loads((STORED / "reread.json").read_text())
# The same for commit 3798c21. Every record of its data has a number, spelled N12x, and "validation"
# lists the numbers in the run's validation set. examples/dpo.py made dpo-run.
THIRD = json.loads((STORED / "3798c21.json").read_text())


@pytest.fixture(autouse=True)
def format_1(tmp_path):
    unpack("format-1", tmp_path)


def go_on(steps, flags=FLAGS):
    return train.train(parse_args([*flags.split(), "--steps", str(steps)]))


def validation_numbers(run):
    rows = [data.eval_row(each, n) for each in run.eval_sets for n in range(each.count)]
    ids = [id for row in rows for id in (row.source or row).tokens]
    ids += [id for row in rows for id in row.targets]
    text = run.text.tokenizer.backend.decode(ids).replace(" ", "")
    return set(map(int, re.findall(r"N(\d+)x", text)))


@pytest.mark.slow
@pytest.mark.parametrize("name", THIRD)
def test_a_run_of_the_third_release_opens_whole_and_continues_with_the_same_losses(
    name, monkeypatch, capsys
):
    unpack("3798c21", "third")
    monkeypatch.chdir("third")
    runs = []
    monkeypatch.setattr(
        train, "open_run", lambda *a, **k: runs.append(open_run(*a, **k)) or runs[-1]
    )
    program = dpo.run if name == "dpo-run" else train.train
    flags = [*THIRD[name]["flags"].split(), "--out", name]
    folder = Path(name, "model")
    weights = convert.load_params(folder, convert.load_config(folder))

    program(parse_args([*flags, "--steps", "2"]))  # It is finished, so this only exports again.
    assert_trees_close(convert.load_params(folder, convert.load_config(folder)), weights, 1e-7)
    assert validation_numbers(runs[0]) == set(THIRD[name]["validation"])

    assert program(parse_args([*flags, "--steps", "5"])).step == 5
    keys = "objective", "eval_objective"
    losses = [row[key] for row in metrics_of(name) for key in keys if key in row]
    assert losses == pytest.approx(THIRD[name]["losses"], rel=1e-5)
    assert "not as they were" not in capsys.readouterr().out


@pytest.fixture
def second_release():
    unpack("931027e")


@pytest.mark.parametrize("name", SECOND["runs"])
def test_a_run_of_the_second_release_opens_whole_and_goes_on_as_it_would_have(
    second_release, name, capsys
):
    stored, folder = SECOND["runs"][name], Path(name, "model")
    weights = convert.load_params(folder, convert.load_config(folder))
    train.main(["--out", name])  # It is finished, so this exports its checkpoint again.
    assert_trees_close(convert.load_params(folder, convert.load_config(folder)), weights, 1e-8)
    assert go_on(5, f"{stored['flags']} --out {name}").step == 5
    losses = [row[key] for row in metrics_of(name) for key in ("loss", "eval_loss") if key in row]
    assert losses == pytest.approx(stored["losses"], rel=1e-5)
    assert "not as they were" not in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "trained", "held_out"),
    [
        ("repeats-run", [0, 1, 5, 7, 8, 9, 11, 12, 13, 0, 1, 2, 4, 5], [3, 6, 10, 3]),
        ("testing-run", range(10), [10, 11, 12, 13]),
        ("splits-run", [1, 2, 5, 6, 7, 8, 9], [16, 17, 18, 0, 3, 4]),
    ],
)
def test_a_run_that_leaked_goes_on_mended_and_says_so_once(name, trained, held_out, capsys):
    """runs.json has the commit that made each, and the documents that it had on either side."""
    unpack("mended")
    before, model = json.loads(Path("runs.json").read_text())[name], snapshot(f"{name}/model")
    text = open_run(parse_args(["--out", name]), utils.make_mesh()).text
    assert texts_of(text.train) == [f"Note {number} of many." for number in trained]
    assert texts_of(text.held_out) == [f"Note {number} of many." for number in held_out]
    assert texts_of(text.held_out) == [t for t in before["held_out"] if t not in before["trained"]]

    train.main(["--out", name])
    assert snapshot(f"{name}/model") == model
    capsys.readouterr()
    for steps, said in (4, 1), (5, 0):
        assert go_on(steps, f"--out {name} --optim.lr 0.003").step == steps
        assert capsys.readouterr().out.count("best loss starts afresh") == said
    assert json.loads(Path(name, "run.json").read_text())["result"]["step"] >= 4

    write_jsonl(Path("more.jsonl"), [f"Note {number} of many." for number in range(40)])
    flags = f"--branch {name} --data more.jsonl --steps 6 --eval-fraction 0.5"
    branch = open_run(parse_args(flags.split()), utils.make_mesh()).text
    assert not set(texts_of(branch.held_out)) & set(before["trained"])
    for path in "repeats.jsonl", "splits/train.jsonl":
        write_jsonl(Path(path), ["Other.", "Text."])
    with pytest.raises(UserError, match="what --data holds has changed"):
        go_on(6, f"--out {name}")


@pytest.mark.slow
@pytest.mark.parametrize("name", REREAD)
def test_a_run_whose_data_is_now_read_otherwise_keeps_what_it_held_out(name, capsys):
    """Those that had the same rows as today have the loss that their release gave at step 2."""
    unpack("reread")
    stored = REREAD[name]
    run = open_run(parse_args(stored["flags"].split()), utils.make_mesh())
    assert validation_numbers(run) == set(map(int, stored["held_out"]))
    assert go_on(2, stored["flags"]).step == 2
    assert ("best loss starts afresh" in capsys.readouterr().out) == (stored["loss"] is None)
    if stored["loss"]:
        assert metrics_of(run.out, "loss")[-1]["loss"] == pytest.approx(stored["loss"], rel=1e-5)


@pytest.mark.slow
def test_a_run_of_format_2_goes_on_with_its_split_and_its_branch_knows_what_it_trained_on(capsys):
    """Made by the command in its starts.jsonl."""
    unpack("mended")
    (unpack("format-2", "format-2") / "run").rename("second")
    text = open_run(parse_args(["--out", "second"]), utils.make_mesh()).text
    held_out = texts_of(text.held_out, text.tokenizer)
    assert go_on(3, "--out second").step == 3 and "afresh" not in capsys.readouterr().out
    flags = "--branch second --data splits/train.jsonl --steps 4 --eval-fraction 0.5"
    branch = open_run(parse_args(flags.split()), utils.make_mesh()).text
    assert (
        set(texts_of(branch.held_out, text.tokenizer))
        <= set(held_out)
        == {f"Note {n} of many." for n in (3, 4, 6, 10)}
    )


@pytest.mark.slow
def test_a_run_with_nothing_left_to_hold_out_goes_on_and_exports_its_last_step(capsys):
    state = go_on(3, LWM_FLAGS)
    assert "nothing is left to hold out" in capsys.readouterr().out
    folder = Path("lwm-run/model")
    assert_trees_close(convert.load_params(folder, convert.load_config(folder)), state.params, 0)


def test_a_store_without_keys_gets_those_of_a_new_one(second_release):
    old = token_store.join([Path("store")])
    new = token_store.join([store_of(texts_of(token_store.whole(old)))])
    assert next(old.keys().blocks()).tolist() == next(new.keys().blocks()).tolist()


def test_a_token_store_with_checksums_opens_and_is_checked(second_release):
    texts = [json.loads(line)["text"] for line in Path("data.jsonl").read_bytes().splitlines()]
    assert texts_of(open_store(Path("store"))) == texts
    Path("store/tokens.bin").write_bytes(Path("store/tokens.bin").read_bytes()[::-1])
    with pytest.raises(UserError, match="fails its checksum"):
        open_store(Path("store"))


def test_every_preset_of_the_second_release_keeps_its_default_folder():
    found = {name: str(folders.find(PRESETS[name])) for name in SECOND["folders"]}
    assert found == SECOND["folders"]


def test_a_token_store_of_format_1_opens():
    texts = [
        json.loads(line)["text"] for line in Path("data.jsonl").read_text("utf-8").splitlines()
    ]
    corpus = open_store(Path("store"))
    assert texts_of(corpus) == texts
    assert corpus.read(0, 11)[1].tolist() == [3, 0, 0, 0, 0, 2, 0, 0, 0, 1, 0]


@pytest.mark.slow
def test_a_run_of_format_1_opens_whole_and_goes_on():
    folder, before = Path("run/model"), metrics_of("run")
    weights = convert.load_params(folder, convert.load_config(folder))
    state = go_on(2)
    assert_trees_close(state.params, weights, 0)
    adam = state.opt_state["direction"]
    assert state.step == adam.count == 2 and all(
        leaf.any() for leaf in jax.tree.leaves(adam.mu["embed"])
    )

    assert go_on(3).step == 3
    assert metrics_of("run")[: len(before)] == before
    *_, second, third = metrics_of("run", "loss")
    assert 0 < third["tokens"] - second["tokens"] <= 8 * 16


@pytest.mark.slow
def test_a_checkpoint_with_checksums_of_format_1_opens_whole_and_is_checked(monkeypatch):
    flags, folder = f"{FLAGS} --predictions 0 --out checked-run", Path("checked-run/model")
    weights = convert.load_params(folder, convert.load_config(folder))
    assert_trees_close(go_on(2, flags).params, weights, 0)
    checksums = checkpoint._checksums
    monkeypatch.setattr(checkpoint, "_checksums", lambda x: checksums(x) | {"params.embed": 0})
    with pytest.raises(UserError, match=r"params\.embed fails its checksum"):
        go_on(2, flags)


def test_a_decoders_run_of_format_1_opens_whole_and_goes_on():
    folder = Path("decoder-run/model")
    weights = convert.load_params(folder, convert.load_config(folder))
    state = go_on(2, DECODER_FLAGS)
    assert_trees_close(state.params, weights, 0)
    assert state.loss_scale == (65536, 2, 0)
    muon = state.opt_state["direction"].inner_states["muon"].inner_state[0]
    assert muon.count == 2 and muon.mu["decoder"]["layers"]["mlp"]["up"]["weight"].any()
    assert go_on(3, DECODER_FLAGS).loss_scale.streak == 3


@pytest.mark.slow
def test_a_captioning_run_of_format_1_opens_whole(capsys):
    folder = Path("florence-run/model")
    weights = convert.load_params(folder, convert.load_config(folder))
    assert_trees_close(go_on(2, FLORENCE_FLAGS).params, weights, 0)
    loss = metrics_of("florence-run", "eval_loss")[-1]["eval_loss"]
    assert f"held-out loss {loss:.4f}" in capsys.readouterr().out


def test_a_run_and_a_codebook_with_vision_codes_of_format_1_open_whole():
    loaded = generate.load("lwm-run")
    weights = convert.load_params(Path("lwm-run/model"), loaded.cfg)
    assert_trees_close(go_on(2, LWM_FLAGS).params, weights, 0)
    record = json.loads(Path("clips/clips.jsonl").read_text().splitlines()[0])
    blue = images.load_image(Path("pictures/blue.png"), 2)
    assert (codebook.decode(loaded.codebook, record["vision"]) == blue).all()


def test_a_vqgans_codebook_of_format_2_opens_whole():
    """Made by: prepare.py pictures --out . --grid 2 --vqgan FOLDER, from random weights."""
    stored = unpack("format-2", "format-2")
    book = codebook.find([stored])
    record = json.loads((stored / "clips.jsonl").read_text().splitlines()[0])
    blue = images.load_image(Path("pictures/blue.png"), 4)
    assert codebook.encode(book, blue[None]).tolist() == [record["vision"]]
    drawn = images.load_image(stored / "decoded.png", 4).astype(int)
    assert abs(codebook.decode(book, record["vision"])[0] - drawn).max() <= 1


@pytest.mark.parametrize(
    ("flags", "folder"),
    [
        ("--preset bart_tiny", "bart_tiny-50a59c6a"),
        ("--preset bart_base --data a --optim.name sgd_agc", "bart_base-c42eb976"),
        ("--preset llama_7b", "llama_7b-b011c94f"),
    ],
)
def test_a_released_command_still_finds_its_default_folder(flags, folder):
    assert folders.find(parse_args(flags.split())) == Path("runs", folder)


@pytest.mark.parametrize("name", ["run/run.json", "run/checkpoints/2/header/metadata"])
def test_a_later_format_is_refused(name):
    Path(name).write_text(json.dumps(json.loads(Path(name).read_text()) | {"format": 99}))
    with pytest.raises(UserError, match="format 99; upgrade"):
        go_on(3)
