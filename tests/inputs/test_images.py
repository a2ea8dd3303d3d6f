"""Pictures as a person sees them, and folders of them with captions."""

import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms

import data
import generate
import train
import utils
from config import UserError, parse_args
from helpers import OPTIMISED, metrics_of, run_script, with_weights
from plaintrain.inputs.images import load_image
from plaintrain.runs.setup import open_run

# Four squares of grey, in an order that no turn or flip keeps. 2 bits can hold each.
GREY = np.kron([[0, 85], [170, 255]], np.ones((16, 16))).astype(np.uint8)
SEEN = np.stack([GREY] * 3, -1)
HOLED = np.where(SEEN == 85, 255, SEEN)  # with the second square transparent


def raw_png(path, samples, bits, colour_type, transparent):
    """The depths that Pillow does not write."""

    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    unpacked = (samples.reshape(32, -1, 1).astype(int) >> np.arange(bits)[::-1]) & 1
    rows = b"".join(b"\0" + np.packbits(row).tobytes() for row in unpacked)
    header = struct.pack(">IIBBBBB", 32, 32, bits, colour_type, 0, 0, 0)
    chunks = [(b"IHDR", header), (b"tRNS", np.array(transparent, ">u2").tobytes())]
    chunks += [(b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*pair) for pair in chunks))


def assert_seen(path, expected, tolerance=0):
    np.testing.assert_allclose(
        load_image(Path(path), 32).astype(int), expected, atol=tolerance, rtol=0
    )


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        *((mode, "a.PNG") for mode in ("L", "LA", "P", "RGB", "RGBA")),
        *((mode, "a.Jpeg") for mode in ("L", "RGB", "CMYK")),
        ("RGBA", "a.webp"),
    ],
)
def test_every_mode_gives_the_same_picture(mode, name):
    Image.fromarray(GREY).convert(mode).save(name, quality=100, lossless=True)
    assert_seen(name, SEEN, 1)


def test_one_bit_and_sixteen_keep_their_brightness():
    Image.fromarray(GREY > 100).save("1.png")
    assert_seen("1.png", 255 * (SEEN > 100))
    Image.fromarray(GREY.astype(np.uint16) * 257).save("16.png")
    assert_seen("16.png", SEEN)


def test_what_is_transparent_is_white():
    alpha = np.where(GREY == 85, 0, 255).astype(np.uint8)
    Image.fromarray(np.dstack([SEEN, alpha])).save("rgba.png")
    Image.fromarray(np.dstack([SEEN, alpha])).save("rgba.webp", lossless=True)
    Image.fromarray(np.dstack([GREY, alpha])).save("la.png")
    Image.fromarray(GREY).convert("P").save("palette.png", transparency=85)
    Image.fromarray(GREY).save("grey.png", transparency=85)
    Image.fromarray(SEEN).save("rgb.png", transparency=(85, 85, 85))
    raw_png("2.png", GREY // 85, 2, 0, [1])
    raw_png("4.png", GREY // 17, 4, 0, [5])
    raw_png("16.png", GREY.astype(int) * 257, 16, 0, [85 * 257])
    raw_png("48.png", SEEN.astype(int) * 256, 16, 2, [85 * 256] * 3)
    for path in [*Path().glob("*.png"), "rgba.webp"]:
        assert (load_image(Path(path), 32) == HOLED).all(), path
    Image.new("RGBA", (32, 32), (255, 0, 0, 128)).save("half.png")
    assert_seen("half.png", np.broadcast_to([255, 127, 127], SEEN.shape))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_the_orientation_tag_is_followed(name):
    stored = {
        2: np.fliplr(GREY),
        3: np.rot90(GREY, 2),
        5: GREY.T,
        6: np.rot90(GREY),
        8: np.rot90(GREY, -1),
    }
    for orientation, pixels in stored.items():
        tags = Image.Exif()
        tags[0x0112] = orientation
        Image.fromarray(pixels).save(name, exif=tags, quality=100, lossless=True)
        assert_seen(name, SEEN, 1)


def test_a_colour_profile_is_applied_and_a_broken_one_ignored():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    for content, colour in (swapped, (0, 0, 255)), (b"no profile", (255, 0, 0)):
        Image.new("RGB", (32, 32), "red").save("a.png", icc_profile=content)
        assert_seen("a.png", np.broadcast_to(colour, SEEN.shape), 2)


# --- Captions ---

FLAGS = "--preset florence_tiny --tokenizer bytes --data pictures --batch-size 8 --no-jax-smi"
NAMES = ["a.png", "b c.JPG", "deeper/d.webp", "e.1.png"]


@pytest.fixture
def folder():
    for number, name in enumerate(NAMES):
        path = Path("pictures", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 7), 60 * number).save(path)
        path.with_suffix(".txt").write_text(f"número {number}\n", "utf-8")
    return Path("pictures")


def opened(*flags):
    return open_run(parse_args([*FLAGS.split(), *map(str, flags)]), utils.make_mesh())


def examples_in(run):
    """Each row's brightness, prompt and caption."""
    decode = run.text.tokenizer.backend.decode
    rows = [
        data.eval_row(part, n)
        for part in (run.train_rows, run.eval_rows)
        for n in range(part.count)
    ]
    return sorted(
        (round(row.source.pixels.mean() / 60), decode(row.source.tokens), decode(row.targets))
        for row in rows
    )


EXPECTED = [(n, "What does the image describe?", f"número {n}") for n in range(4)]


def test_a_folder_pairs_each_picture_with_its_text(folder, capsys):
    (folder / "a.txt").rename(folder / "a.png.TXT")
    (folder / "b c.txt").write_text("número 1\r\n", "utf-16")
    (folder / "._a.png").write_bytes(b"what macOS leaves")
    (folder / "lone.txt").write_text("nothing")
    assert examples_in(opened()) == EXPECTED
    assert "no PNG, JPEG or WebP image for it: pictures/lone.txt\n" in capsys.readouterr().out


def test_a_table_names_pictures_from_its_own_folder_and_may_give_prompts(folder):
    records = [{"image": name, "text": f"número {n}"} for n, name in enumerate(NAMES)]
    records[2]["image"], records[3]["prompt"] = "deeper\\d.webp", "<OCR>"
    records += [{"image": name, "text": "again", "prompt": "Why?"} for name in NAMES]
    (folder / "captions.jsonl").write_text("\n".join(map(json.dumps, records)))
    run = opened()
    expected = [*EXPECTED[:3], (3, "What is the text in the image?", "número 3")]
    assert examples_in(run) == sorted(expected + [(n, "Why?", "again") for n in range(4)])
    assert len(run.text.held_out) == 2 and len(set(run.text.held_out.images)) == 1


def test_pictures_may_move_under_a_run_but_not_change(folder):
    with_weights(opened("--out", "run"))
    folder.rename("moved")
    assert examples_in(opened("--out", "run", "--data", "moved")) == EXPECTED
    Image.new("L", (9, 7), 1).save("moved/a.png")
    with pytest.raises(UserError, match="what --data holds has changed"):
        opened("--out", "run", "--data", "moved")


def table(*records):
    Path("pictures/all.jsonl").write_text("\n".join(map(json.dumps, records)))


def claim_size(side):
    """Only the header changes, so to decode the picture would give another message."""
    png = Path("pictures/a.png").read_bytes()
    header = b"IHDR" + 2 * side.to_bytes(4) + png[24:29]
    header += zlib.crc32(header).to_bytes(4)
    Path("pictures/a.png").write_bytes(png[:12] + header + png[33:])


def cut_short():
    Image.effect_noise((64, 64), 50).save("pictures/b c.JPG")
    Path("pictures/b c.JPG").write_bytes(Path("pictures/b c.JPG").read_bytes()[:900])


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda: Path("pictures/a.txt").unlink(), "missing or empty: pictures/a.txt"),
        (lambda: Path("pictures/a.txt").write_text(" \n"), "missing or empty: pictures/a.txt"),
        (
            lambda: Path("pictures/a.txt").write_bytes(b"caf\xe9"),
            "a.txt, line 1: this is not UTF-8",
        ),
        (lambda: Path("pictures/a.png").write_text("<html>"), "pictures/a.png is not a PNG"),
        (cut_short, "pictures/b c.JPG does not open"),
        (lambda: claim_size(20_001), "a.png is past the limit of 400,000,000 pixels"),
        (lambda: claim_size(10**6), "a.png is past the limit of 400,000,000 pixels"),
        (lambda: table(*({"image": n, "text": "x"} for n in "yz")), "y is missing; .*z is missing"),
        (lambda: table({"picture": "a.png", "text": "x"}), "line 1: there is no field 'image'"),
        (lambda: table({"image": "a.png", "text": "x", "prompt": "<OD> cats"}), "line 1: .*alone"),
        (
            lambda: [p.unlink() for p in Path().glob("pictures/**/*.*[gGp]")],
            "no data file was found",
        ),
    ],
)
def test_a_missing_or_broken_file_is_named_before_the_run_starts(folder, harm, message):
    harm()
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        train.main(FLAGS.split())
    assert not Path("runs").exists()


@pytest.mark.slow
def test_florence_tiny_learns_to_name_drawn_shapes_and_goes_on_from_its_export(capsys):
    flags = ("--preset", "florence_tiny", "--steps", 150, "--eval-every", 0, "--wandb", "offline")
    done = run_script(*flags, "--out", "run", devices=1, HF_HUB_OFFLINE="1", **OPTIMISED)
    assert "drawn shapes" in done.stdout and done.returncode == 0, done.stderr
    assert metrics_of("run", "eval_loss")[-1]["eval_loss"] < 0.3  # Blind, it would be 0.85.
    (table,) = Path("run/wandb").glob("offline-run-*/files/media/table/*.json")
    assert json.loads(table.read_text())["columns"] == ["image", "input", "truth", "prediction"]

    records = list(map(json.loads, Path("run/predictions.jsonl").read_text().splitlines()))
    assert sum(record["prediction"] == record["truth"] for record in records) > len(records) / 2
    record = records[0]
    shutil.copy(record["image"], "picture.png")
    generate.main(["run", "--image", "picture.png", "--beams", "3"])
    assert capsys.readouterr().out == record["prediction"] + "\n"

    flags = "--preset florence2_base --init run --model.image-size 48 --model.freeze-image-encoder"
    cfg = open_run(parse_args(flags.split()), utils.make_mesh()).cfg.model
    assert (cfg.width, cfg.image_tokens, cfg.freeze_image_encoder) == (64, 37, True)
