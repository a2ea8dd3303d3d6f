"""What released versions wrote still opens. Never regenerate a sample: add one for a new format."""

import json
import re
import shutil
import sys
from dataclasses import replace
from functools import partial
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
    texts_of,
    unpack,
    with_weights,
    write_jsonl,
)
from plaintrain.inputs import codebook, images
from plaintrain.nn.custom_loss import CustomLoss
from plaintrain.runs import folders, identity, migrations
from plaintrain.runs.setup import open_run
from plaintrain.system import storage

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


CHANGED = "continues with different batches"


@pytest.fixture
def third_release(monkeypatch):
    monkeypatch.chdir(unpack("3798c21", "third"))


def exported(run):
    return convert.load_params(Path(run, "model"), convert.load_config(Path(run, "model")))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in THIRD if name != "dpo-run"])
def test_a_run_of_the_third_release_continues_with_the_same_losses(name, third_release, capsys):
    flags, weights = f"{THIRD[name]['flags']} --out {name}", exported(name)
    go_on(2, flags)  # It is finished, so this only exports again.
    assert_trees_close(exported(name), weights, 1e-7)
    assert json.loads(Path(name, "run.json").read_text())["format"] == 3
    assert validation_numbers(open_run(parse_args(flags.split()))) == set(THIRD[name]["validation"])

    assert go_on(5, flags).step == 5
    keys = "objective", "eval_objective"
    losses = [row[key] for row in metrics_of(name) for key in keys if key in row]
    assert losses == pytest.approx(THIRD[name]["losses"], rel=1e-5)
    assert CHANGED not in capsys.readouterr().out


@pytest.mark.slow
def test_a_stored_dpo_run_is_found_by_its_command_and_continues(third_release, capsys):
    cfg = folders.read_record(Path("dpo-run")).config
    flags = THIRD["dpo-run"]["flags"].split()
    asked = parse_args([*flags, "--model.dropout", "0"])
    named = replace(asked, data=cfg.data, eval_data=cfg.eval_data, seq_len=cfg.seq_len)
    folder = identity.folder(named, CustomLoss(partial(dpo.dpo, beta=0.1), True))
    folder.parent.mkdir()
    shutil.move("dpo-run", folder)  # This is where the release put it without --out.
    before = metrics_of(folder)
    for steps, said in (3, 1), (6, 0):
        assert dpo.run(parse_args([*flags, "--steps", str(steps)])).outcome.out == folder
        assert capsys.readouterr().out.count(CHANGED) == said
    assert (
        metrics_of(folder)[: len(before)] == before
        and metrics_of(folder, "eval_loss")[-1]["step"] == 2
    )
    assert (folder / "checkpoints/2").exists()  # Its best so far.
    other = parse_args([*flags, "--data", "./preferences.jsonl"])
    assert migrations.find_folder(other, None, train.Collator(dpo.rows_of), None) != folder


@pytest.mark.parametrize("killed_at", ["trained.keys", "split.json", "run.json"])
def test_an_upgrade_survives_a_kill(killed_at, third_release, monkeypatch):
    cfg, writing = parse_args(["--out", "pairs-run"]), storage.writing
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(
            storage, "writing", lambda to: sys.exit() if to.name == killed_at else writing(to)
        )
        open_run(cfg)
    assert validation_numbers(open_run(cfg)) == set(THIRD["pairs-run"]["validation"])
    upgraded = snapshot("pairs-run")
    open_run(cfg)
    assert snapshot("pairs-run") == upgraded and folders.read_record(Path("pairs-run")).format == 3


@pytest.mark.parametrize(
    ("parent", "file"), [("text-run", "text"), ("chat-run", "chats"), ("pairs-run", "pairs")]
)
def test_a_child_of_an_old_run_validates_on_nothing_that_it_trained_on(parent, file, third_release):
    lines = Path(f"{file}.jsonl").read_text().splitlines()
    Path("again.jsonl").write_text("\n".join(lines[::-1]))
    before = snapshot(parent)
    flags = f"--preset finetune --init {parent} --data again.jsonl --seq-len 64 --eval-fraction 0.5"
    numbers = validation_numbers(open_run(parse_args(flags.split())))
    assert numbers and numbers <= set(THIRD[parent]["validation"]) and snapshot(parent) == before
    Path(parent, "trained.keys").write_bytes(bytes(80))
    with pytest.raises(UserError, match=r"trained\.keys .* is damaged"):
        open_run(parse_args(flags.split()))


def test_an_old_run_is_still_refused_other_data(third_release):
    write_jsonl(Path("text.jsonl"), ["Other.", "Text."])
    with pytest.raises(UserError, match="what --data holds has changed"):
        open_run(parse_args(["--out", "text-run"]))


@pytest.fixture
def second_release():
    unpack("931027e")


@pytest.mark.slow
@pytest.mark.parametrize("name", SECOND["runs"])
def test_a_run_that_stored_no_split_keeps_its_best_and_continues_without_validation(
    second_release, name, capsys
):
    model, before = snapshot(f"{name}/model"), metrics_of(name)
    best = max(checkpoint.saved_steps(Path(name, "checkpoints")))
    train.main(["--out", name])  # It is finished, so nothing changes.
    assert snapshot(f"{name}/model") == model
    capsys.readouterr()
    for steps, said in (4, 1), (6, 0):
        assert go_on(steps, f"{SECOND['runs'][name]['flags']} --out {name}").step == steps
        assert capsys.readouterr().out.count(CHANGED) == said
    assert (
        metrics_of(name)[: len(before)] == before
        and metrics_of(name, "eval_loss")[-1]["step"] == best
    )
    assert best in checkpoint.saved_steps(Path(name, "checkpoints"))
    assert folders.read_record(Path(name)).result["step"] == 6


@pytest.mark.parametrize(
    ("name", "held_out"), [("repeats-run", []), ("testing-run", range(10, 14)), ("splits-run", [])]
)
def test_a_run_that_leaked_validates_on_nothing_that_it_trained_on(name, held_out):
    """runs.json has the commit that made each run, and the documents on either side."""
    unpack("mended")
    trained = json.loads(Path("runs.json").read_text())[name]["trained"]
    write_jsonl(Path("more.jsonl"), [f"Note {number} of many." for number in range(60)])
    flags = f"--branch {name} --data more.jsonl --steps 6 --eval-fraction 0.5".split()
    for _ in "before the upgrade", "after it":
        branch = texts_of(open_run(parse_args(flags)).text.held_out)
        assert branch and not set(branch) & set(trained)
        text = open_run(parse_args(["--out", name])).text
        found = texts_of(text.held_out) if text.evaluated else []
        assert found == [f"Note {number} of many." for number in held_out]


def test_a_run_of_format_1_that_has_eval_data_keeps_its_batches(third_release):
    """Such a run differs from one of today only by what its folder lacks."""
    flags = f"{THIRD['denoising-run']['flags']} --eval-data other.jsonl --out run".split()
    new = with_weights(open_run(parse_args(flags)))
    record = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(record | {"format": 1}))
    Path("run/split.json").unlink(), Path("run/trained.keys").unlink()
    old = open_run(parse_args(flags))
    assert old.split.name == "" and validation_numbers(old) == validation_numbers(new)
    assert_trees_close(*(data.train_batch(run.train_rows, 8, 0, 3) for run in (old, new)), 0)


@pytest.mark.parametrize("name", REREAD)
def test_a_run_whose_data_is_now_read_otherwise_is_still_found_by_its_command(name):
    unpack("reread")
    stored = set(Path("runs").iterdir())
    for _ in "before the upgrade", "after it":
        run = open_run(parse_args(REREAD[name]["flags"].split()))
        assert run.out in stored and not run.eval_sets


@pytest.mark.slow
def test_a_run_of_format_2_goes_on_with_its_split_and_its_branch_knows_what_it_trained_on(capsys):
    """Made by the command in its starts.jsonl."""
    unpack("mended")
    (unpack("format-2", "format-2") / "run").rename("second")
    text = open_run(parse_args(["--out", "second"]), utils.make_mesh()).text
    held_out = texts_of(text.held_out, text.tokenizer)
    assert go_on(3, "--out second").step == 3 and CHANGED not in capsys.readouterr().out
    flags = "--branch second --data splits/train.jsonl --steps 4 --eval-fraction 0.5"
    branch = open_run(parse_args(flags.split()), utils.make_mesh()).text
    assert (
        set(texts_of(branch.held_out, text.tokenizer))
        <= set(held_out)
        == {f"Note {n} of many." for n in (3, 4, 6, 10)}
    )


def test_a_token_store_with_checksums_opens_and_is_checked(second_release):
    texts = [json.loads(line)["text"] for line in Path("data.jsonl").read_bytes().splitlines()]
    assert texts_of(open_store(Path("store"))) == texts
    Path("store/tokens.bin").write_bytes(Path("store/tokens.bin").read_bytes()[::-1])
    with pytest.raises(UserError, match="fails its checksum"):
        texts_of(open_store(Path("store")))


def test_every_preset_of_the_second_release_keeps_its_default_folder():
    found = {name: str(identity.folder(PRESETS[name])) for name in SECOND["folders"]}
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
def test_a_captioning_run_of_format_1_opens_whole():
    folder = Path("florence-run/model")
    weights = convert.load_params(folder, convert.load_config(folder))
    assert_trees_close(go_on(2, FLORENCE_FLAGS).params, weights, 0)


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
    assert identity.folder(parse_args(flags.split())) == Path("runs", folder)


@pytest.mark.parametrize("name", ["run/run.json", "run/checkpoints/2/header/metadata"])
def test_a_later_format_is_refused(name):
    Path(name).write_text(json.dumps(json.loads(Path(name).read_text()) | {"format": 99}))
    with pytest.raises(UserError, match="format 99; upgrade"):
        go_on(3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["text", "lora", "dpo"])
def test_a_run_of_version_0_2_0_is_found_by_its_command_and_continues(name, monkeypatch):
    stored = json.loads((STORED / "0.2.0.json").read_text())[name]
    monkeypatch.chdir(unpack("0.2.0", "stored"))
    monkeypatch.setenv("PLAINTRAIN_CACHE", "cache")
    shards = set(Path("cache").glob("tokens-*"))
    if name == "lora":
        adapted = generate.weights(f"{stored['folder']}/adapter")[0]
        assert_trees_close(adapted, exported(stored["folder"]), 1e-6)
    program = dpo.run if name == "dpo" else train.train
    out = program(parse_args([*stored["flags"].split(), "--steps", "4"])).outcome.out
    losses = [row["eval_objective"] for row in metrics_of(out, "eval_objective")]
    assert str(out) == stored["folder"] and losses == pytest.approx(stored["losses"], rel=1e-5)
    assert shards and shards == set(Path("cache").glob("tokens-*"))
