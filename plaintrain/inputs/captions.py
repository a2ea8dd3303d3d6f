"""Pictures with captions: finding them, checking them, and a sample that is drawn on the spot."""

import json
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.random import default_rng
from PIL import Image, ImageDraw
from xxhash import xxh3_64_intdigest

from plaintrain.hf import florence
from plaintrain.inputs import images, pairs, readers, sources
from plaintrain.inputs.cache import cached, digest, noted
from plaintrain.inputs.encoder import Documents, Encoder
from plaintrain.inputs.held_out import Pool
from plaintrain.inputs.pieces import Found
from plaintrain.inputs.readers import some
from plaintrain.inputs.tokenizer import Tokenizer
from plaintrain.settings import Config, UserError
from plaintrain.system import workers
from plaintrain.system.console import progress_bar, say

PAIRED = True
SAMPLE = (
    "drawn shapes.\nFor real data, pass --data FOLDER, where each picture has its caption in a "
    ".txt of the same name"
)
rows, notes = pairs.rows, pairs.notes


class Caption(NamedTuple):
    """One example. Its prompt is spelled out as the model reads it."""

    picture: Path
    prompt: str
    text: str
    file_key: int = 0  # a hash of the picture's file,
    key: int = 0  # and one of what it shows


def find_files(names: Sequence[str]) -> list[Path]:
    """For each name, its tables of captions, or if it has none its pictures."""
    files: dict[Path, Path] = {}
    for name in names:
        found = sources.find_files([name], endings=(*images.ENDINGS, ".jsonl", ".parquet", ".txt"))
        kept = [file for file in found if readers.file_format(file) in readers.TABLES]
        if not kept:
            kept = [file for file in found if file.suffix.lower() in images.ENDINGS]
            stems = {stem for file in kept for stem in (file, file.with_suffix(""))}
            if not kept:
                raise UserError(f"{name} has no PNG, JPEG or WebP picture, and no .jsonl of them.")
            if lone := [file for file in found if not stems & {file, file.with_suffix("")}]:
                say(f"Warning: left out, for want of a PNG, JPEG or WebP picture: {some(lone)}")
        files |= {file.absolute(): file for file in kept}
    return list(files.values())


def texts_in(folder: Path) -> dict[str, Path]:
    """The .txt files of a folder, by their names without that ending."""
    return {path.stem: path for path in folder.iterdir() if path.suffix.lower() == ".txt"}


def _beside(pictures: Sequence[Path], prompt: str) -> Iterator[Caption]:
    listed, missing = cache(texts_in), []
    for picture in pictures:
        texts = listed(picture.parent)
        file = texts.get(picture.name) or texts.get(picture.stem)
        if text := file and readers.read_text(file):
            yield Caption(picture, prompt, text)
        else:
            missing.append(file or picture.with_suffix(".txt"))
    if missing:
        raise UserError(
            f"a caption is missing or empty: {some(missing)}. Write it, or move its picture away."
        )


def _rows(table: Path, field: str, remarks: Counter[str]) -> Iterator[tuple[str, list[str]]]:
    """By our names, or by an imagefolder's, or by Florence-2's."""
    texts = [field] + ["caption", "suffix"] * (field == Config.text_field)
    choices = texts, ["image", "file_name"], ["prompt", "prefix"]
    headers = [[text, picture] for text in texts for picture in choices[1]]
    has = {name.strip().casefold() for name in readers.first_fields(table, headers) or ()}
    text, picture, prompt = (next((n for n in names if n in has), names[0]) for names in choices)
    fields = {text: "--text-field", picture: "", prompt: None}
    reading = readers.Reading(fields=fields, remarks=remarks)
    return readers.read_spans(readers.texts, reading, [readers.Span(table)])


def read(files: Sequence[Path], field: str, prompt: str) -> list[Caption]:
    """The captions in the tables among `files`, and those beside the pictures among them."""
    tables = [file for file in files if readers.file_format(file) in readers.TABLES]
    pictures = [file for file in files if readers.file_format(file) not in readers.TABLES]
    captions = list(_beside(pictures, florence.spell_out(prompt)))
    remarks = Counter[str]()
    rows = ((table, row) for table in tables for row in _rows(table, field, remarks))
    for table, (place, (text, name, own)) in rows:
        picture = table.parent / name
        if not picture.exists():  # A table from Windows has backslashes.
            picture = table.parent / name.replace("\\", "/")
        try:
            captions.append(Caption(picture, florence.spell_out(own or prompt), text))
        except UserError as error:
            raise UserError(f"{place}: {error}") from error
    readers.say_remarks(remarks)
    if not captions:
        raise UserError(f"there is no caption in {some(files)}; give other data.")
    return captions


def _for_each(
    label: str, function: Callable[[Path], Any], captions: list[Caption]
) -> dict[Path, Any]:
    """`function` of every picture. All that it fails on are named at once."""
    pictures, faults = list(dict.fromkeys(caption.picture for caption in captions)), []

    def attempt(picture: Path) -> Any:
        try:
            return function(picture)
        except (UserError, OSError, ValueError) as error:
            missing = isinstance(error, FileNotFoundError)
            faults.append(f"the picture {picture} is missing" if missing else str(error))
            return None

    with workers.threads() as threads:
        bar = progress_bar(
            label, len(pictures), iterable=threads.map(attempt, pictures), leave=False, delay=2
        )
        results = dict(zip(pictures, bar, strict=True))
    if faults:
        raise UserError(f"{some(sorted(faults), '; ')}. Replace such files or leave them out.")
    return results


def _pixel_keys(captions: list[Caption]) -> list[int]:
    """Every picture is decoded, so none fails in the middle of a run."""

    def key(path: Path) -> int:
        picture = images.open_image(path, 1)
        return xxh3_64_intdigest(picture.tobytes(), picture.width)

    keys = _for_each("checking pictures", key, captions)
    return [keys[caption.picture] for caption in captions]


def recognise(cfg: Config, files: list[Path]) -> Found:
    """The captions of `files`, or without any of the sample."""
    files = files or [cached(cfg, "shapes-1", draw_sample) / "captions.jsonl"]
    captions = read(files, cfg.text_field, cfg.prompt)
    hashes = _for_each(
        "checking files", lambda path: sha256(path.read_bytes()).hexdigest(), captions
    )
    pictures = [hashes[caption.picture] for caption in captions]
    keys = noted(cfg, f"pixels-{digest(pictures)}", partial(_pixel_keys, captions), share=False)
    content = digest(pictures, [(caption.prompt, caption.text) for caption in captions])
    known = [
        caption._replace(file_key=int(picture[:16], 16), key=key)
        for caption, picture, key in zip(captions, pictures, keys, strict=True)
    ]
    return Found(sys.modules[__name__], [], content, hashes, records=known)


# --- The built-in sample ---


def draw_shape(picture: Image.Image, shape: str, colour: str, box: tuple[int, ...]) -> None:
    """Fill the `box` (left, top, right, bottom) with a shape."""
    draw, (left, top, right, bottom) = ImageDraw.Draw(picture), box
    match shape:
        case "circle":
            draw.ellipse(box, colour)
        case "ring":
            draw.ellipse(box, outline=colour, width=5)
        case "square":
            draw.rectangle(box, colour)
        case "triangle":
            draw.polygon([((left + right) // 2, top), (left, bottom), (right, bottom)], colour)
        case "cross":
            draw.line([(left, top), (right, bottom)], colour, 6)
            draw.line([(left, bottom), (right, top)], colour, 6)


def draw_sample(folder: Path) -> None:
    """Fill `folder` with pictures of coloured shapes, and a captions.jsonl that names them."""
    rng, lines = default_rng(0), []
    colours = ("red", "green", "blue", "orange", "purple", "black")
    shapes = ("circle", "square", "triangle", "cross", "ring")
    for number in range(2000):
        colour, shape = str(rng.choice(colours)), str(rng.choice(shapes))
        radius = int(rng.integers(14, 26))
        x, y = rng.integers(radius, 64 - radius, 2).tolist()
        picture = Image.new("RGB", (64, 64), "white")
        draw_shape(picture, shape, colour, (x - radius, y - radius, x + radius, y + radius))
        picture.save(folder / f"{number}.png")
        lines.append(json.dumps({"image": f"{number}.png", "text": f"{colour} {shape}"}) + "\n")
    (folder / "captions.jsonl").write_text("".join(lines))


# --- From captions to examples ---


def contents(caption: Caption) -> tuple[list[str], str, str]:
    return [caption.prompt, caption.text], str(caption.key), str(caption.key)


def documents(
    cfg: Config, captions: Iterable[Caption], encoder: Encoder, remarks: Counter[str]
) -> Iterator[Documents]:
    """A prompt is a source, and a caption its target."""
    return pairs.documents(cfg, ((one.prompt, one.text) for one in captions), encoder, remarks)


def describe(examples: pairs.Examples, rows: int) -> str:
    return f"{len(examples):,} captioned pictures, {examples.lengths[:, 1].sum():,} target tokens"


def open(cfg: Config, found: Found, tokenizer: Tokenizer) -> Pool:
    """All of them, each known by its picture alone."""
    whole = pairs.open(cfg, found, tokenizer)
    keys = np.array([caption.key for caption in found.records], np.uint64)
    examples = replace(whole.content, pictures=[one.picture for one in found.records])
    return replace(whole, content=examples, keys=keys, groups=keys)
