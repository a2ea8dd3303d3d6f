"""LWM's records as rows, and pictures as such records."""

import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import data
import prepare
import utils
from config import PRESETS, UserError
from helpers import BYTES, LWM, snapshot
from plaintrain.inputs import codebook, images
from plaintrain.runs.setup import open_run

RECIPE = replace(PRESETS["lwm_tiny"], model=LWM, tokenizer="bytes", seq_len=64, out="run")


def opened(*files, **changes):
    cfg = replace(RECIPE, **{"data": files, "eval_data": files} | changes)
    return open_run(cfg, utils.make_mesh(jax.devices()[:1]))


def targets_of(record, **changes):
    """The targets of a record's row, with the codes as numbers, and those that count."""
    Path("data.jsonl").write_text(json.dumps(record))
    row = data.eval_row(opened("data.jsonl", **changes).train_rows, 0)

    def spelled(ids):
        names = {BYTES.bos: "^", BYTES.eos: "$"}
        names |= {LWM.vocab_size + code: f"({code})" for code in range(32)}
        return "".join(names.get(id) or BYTES.backend.decode([id]) for id in ids.tolist())

    return spelled(row.targets[row.segments > 0]), spelled(row.targets[row.weights > 0])


CLIP = "<vision>(2)(0)(2)(29)(30)(4)(5)(6)(7)(31)</vision>"
RECORD = {"vision": [2, 0, 2, 29, 4, 5, 6, 7], "caption": "a cat", "television": "on"}


@pytest.mark.parametrize(
    ("fields", "read", "scored"),
    [
        ("[vision],caption", f"{CLIP}a cat$", "a cat$"),
        ("[caption], vision", f"a cat{CLIP}$", f"{CLIP}$"),
        ("caption+television,<|eos|>,[<|bos|>],[caption]", "a cat on$^a cat$", "a cat on$$"),
    ],
)
def test_fields_come_in_their_order_and_brackets_take_away_the_loss(fields, read, scored):
    assert targets_of(RECORD | {"fields": fields}) == (read, scored)


def test_the_cap_keeps_frames_from_the_first_to_the_last():
    record = {"fields": "vision", "vision": np.repeat(range(7), 4).tolist()}
    read, _ = targets_of(record, max_frames=3)
    assert read == f"<vision>{'(0)' * 4}(30){'(3)' * 4}(30){'(6)' * 4}(31)</vision>$"


def test_a_clip_stays_in_one_row_with_its_caption_or_the_run_says_so():
    Path("data.jsonl").write_text((json.dumps(RECORD | {"fields": "vision,caption"}) + "\n") * 5)
    Path("plain.txt").write_text("Some text.")
    run = opened("data.jsonl", "plain.txt")
    rows = [data.eval_row(run.train_rows, n) for n in range(run.train_rows.count)]
    assert [row.weights.sum() for row in rows] == [33, 33, 33, 33, 33 + 11]
    assert "5 of 5 documents, of up to 33" in opened("data.jsonl", seq_len=32, out="b").notes[-1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fields": "vision,title"}, r"no field 'title', only \['vision', 'caption'"),
        ({"fields": "[vision,caption"}, r"no field '\[vision'"),
        ({"fields": ["vision"]}, "'fields' must be a text"),
        ({"vision": [1, 2, 3]}, "3 codes, which is not whole frames of 4"),
        ({"vision": []}, "0 codes"),
        ({"vision": [1, 2, 3, 30]}, "the code 30, and the model's are 0 to 29"),
        ({"vision": [1, 2, 3, -1]}, "the code -1"),
        ({"vision": [1, 2, 3, 4.5]}, "holds 4.5, and codes are whole numbers"),
        ({"vision": [[1, 2, 3, 4]]}, r"holds \[1, 2, 3, 4\]"),
        ({"caption": None}, "'caption' holds NoneType"),
    ],
)
def test_a_broken_record_is_named_by_its_line(changes, message):
    good = RECORD | {"fields": "vision,caption"}
    Path("data.jsonl").write_text(f"{json.dumps(good)}\n{json.dumps(good | changes)}\n")
    with pytest.raises(UserError, match=f"data.jsonl, line 2: .*{message}"):
        opened("data.jsonl")


# --- prepare.py ---


def write_frames(folder, count=11):
    """A smooth pattern that drifts, twice as wide as it is high."""
    Path(folder).mkdir(parents=True)
    y, x = np.mgrid[:32, :64]
    for n in range(count):
        waves = np.stack([np.sin(x / 9 + n / 2), np.cos(y / 7 - n / 3), np.sin((x + y) / 20)], -1)
        Image.fromarray((127 + 120 * waves).astype(np.uint8)).save(f"{folder}/f{n}.png")
    return np.stack([images.load_image(Path(f"{folder}/f{n}.png"), 16) for n in range(count)])


def prepared(command):
    prepare.main([*command.split(), "--grid", "8", "--patch", "2"])
    lines = Path(command.split("--out ")[1].split()[0], "clips.jsonl").read_text().splitlines()
    return list(map(json.loads, lines))


def test_a_folder_of_frames_comes_back_from_its_codes_in_order():
    frames = write_frames("film")
    Path("film/caption.txt").write_text("waves\n")
    drawing, captioning = prepared("film --out clips --codes 200")
    assert (drawing["fields"], captioning["fields"]) == ("[caption],vision", "[vision],caption")
    assert drawing["caption"] == "waves" and drawing["vision"] == captioning["vision"]

    book = codebook.load(Path("clips", codebook.FILE))
    errors = codebook.decode(book, drawing["vision"]) - frames.astype(float)
    assert len(book) == 200 and np.sqrt(np.square(errors).mean()) < 0.2 * frames.std()
    with Image.open("clips/preview.gif") as preview:
        assert (preview.n_frames, preview.size) == (11, (32, 16))
    run = opened("clips")
    assert (run.cfg.model.vision_codes, run.cfg.model.frame_codes) == (200, 64)


def test_captioned_pictures_stand_alone_and_long_clips_are_cut():
    write_frames("all/film", 5)
    write_frames("all/stills", 2)
    for n in range(2):
        Path(f"all/stills/f{n}.txt").write_text(f"still {n}")
    found = [(r.get("caption"), len(r["vision"]) // 64) for r in prepared("all --out o --frames 3")]
    assert found == [(None, 3), (None, 2), *[("still 0", 1)] * 2, *[("still 1", 1)] * 2]

    Path("table.jsonl").write_text('{"image": "all/stills/f1.png", "text": "again"}')
    again = prepared("table.jsonl --out more --codebook o")
    assert again[0]["vision"] == prepared("all/stills --out same --codebook o")[-1]["vision"]
    assert opened("o", eval_data=("more",)).codebook.grid == 8


def test_data_in_two_codebooks_is_refused():
    write_frames("film", 2)
    prepared("film --out a --codes 8"), prepared("film --out b --codes 9")
    with pytest.raises(UserError, match=r"a/codebook.* and b/codebook.* differ.*--codebook a/"):
        opened("a", eval_data=("b",))
    Path("b", codebook.FILE).write_bytes(b"cut off")
    with pytest.raises(UserError, match=r"b/codebook\.safetensors does not open"):
        opened("b")


@pytest.mark.parametrize(
    ("damage", "command", "message"),
    [
        ("film/f1.png", "film --out new --codebook old", r"f1\.png is not a PNG"),
        ("film/f0.txt", "film --out new", r"caption is missing or empty: film/f1\.txt"),
        ("film/x.gif", "film --out new", r"x\.gif is not a GIF"),
        ("other", "film --out old", r"has a clips\.jsonl already"),
        ("other", "nowhere --out new", "file was found at nowhere"),
        ("other", "film --out new --codes 0", "--codes is 0"),
    ],
)
def test_a_preparation_that_fails_says_why_and_writes_nothing(damage, command, message):
    write_frames("film", 2)
    prepared("film --out old")
    Path(damage).write_text("a text")
    before = snapshot(".")
    with pytest.raises(SystemExit, match=message):
        prepared(command)
    assert snapshot(".") == before


@pytest.mark.parametrize(("count", "fraction"), [(4, 0.02), (60, 0.02), (60, 0.5)])
def test_the_codebook_is_fitted_only_on_images_that_are_trained_on(count, fraction):
    """Each image has one color of its own, which becomes a code if the codebook sees it."""
    Path("all").mkdir()
    for n in range(count):
        Image.new("RGB", (16, 16), (4 * n, 0, 9)).save(f"all/{n}.png")
        Path(f"all/{n}.txt").write_text(f"N{n}x")
    prepared("all --out clips")
    run = opened("clips", eval_data=(), eval_fraction=fraction)
    held_out = BYTES.backend.decode(run.text.held_out.read(0, 10**6)[0].tolist())
    numbers = {n for n in range(count) if f"N{n}x" in held_out}
    fitted = set((run.codebook.patches_VPP3[:, 0, 0, 0] // 4).tolist())
    assert numbers and not numbers & fitted and len(fitted) >= 0.75 * count
