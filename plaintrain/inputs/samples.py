"""Build the samples that a run without --data trains on. None of them needs a download."""

import json
import re
from itertools import product
from pathlib import Path

import numpy as np
from numpy.random import default_rng
from PIL import Image, ImageDraw

from plaintrain.inputs import clips, codebook
from plaintrain.inputs.cache import cached, digest
from plaintrain.inputs.files import File
from plaintrain.inputs.text_files import BLANK_LINE
from plaintrain.settings import Config

SHAPES = "circle", "square", "triangle", "cross"
COLORS = "red", "green", "blue", "orange"
MOVES = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
_GRID = 6  # patches along a frame's side
_PATCH = 8  # pixels along a patch's side


def documents() -> list[str]:
    """Return the paragraphs of Python's language reference, which every installation has."""
    from pydoc_data.topics import topics

    paragraphs = re.split(BLANK_LINE, "\n\n".join(topics.values()))
    unwrapped = (" ".join(paragraph.split()) for paragraph in paragraphs)
    prose = (text for text in unwrapped if sum(map(str.isalpha, text)) > len(text) / 2)
    return list(dict.fromkeys(prose))  # Drop duplicates, since topics quote each other.


def _draw_shape(image: Image.Image, shape: str, color: str, box: tuple[int, ...]) -> None:
    """Fill the `box` (left, top, right, bottom) with a shape."""
    draw = ImageDraw.Draw(image)
    left, top, right, bottom = box
    match shape:
        case "circle":
            draw.ellipse(box, color)
        case "ring":
            draw.ellipse(box, outline=color, width=5)
        case "square":
            draw.rectangle(box, color)
        case "triangle":
            draw.polygon([((left + right) // 2, top), (left, bottom), (right, bottom)], color)
        case "cross":
            draw.line([(left, top), (right, bottom)], color, 6)
            draw.line([(left, bottom), (right, top)], color, 6)


def draw_captioned_shapes(folder: Path) -> None:
    """Fill `folder` with images of colored shapes, and a captions.jsonl that names them."""
    rng = default_rng(0)
    lines = []
    colors = ("red", "green", "blue", "orange", "purple", "black")
    shapes = ("circle", "square", "triangle", "cross", "ring")
    for number in range(2000):
        color = str(rng.choice(colors))
        shape = str(rng.choice(shapes))
        radius = int(rng.integers(14, 26))
        x, y = rng.integers(radius, 64 - radius, 2).tolist()
        image = Image.new("RGB", (64, 64), "white")
        _draw_shape(image, shape, color, (x - radius, y - radius, x + radius, y + radius))
        image.save(folder / f"{number}.png")
        lines.append(json.dumps({"image": f"{number}.png", "text": f"{color} {shape}"}) + "\n")
    (folder / "captions.jsonl").write_text("".join(lines))


def draw_frame(color: str, shape: str, column: int, row: int) -> np.ndarray:
    """Draw a frame with a shape three patches wide, whose top left is at this column and row."""
    image = Image.new("RGB", (_GRID * _PATCH,) * 2, "white")
    x = column * _PATCH + 1
    y = row * _PATCH + 1
    size = 3 * _PATCH - 3
    _draw_shape(image, shape, color, (x, y, x + size, y + size))
    return np.asarray(image)


def draw_moving_shapes(folder: Path) -> None:
    """Fill `folder` with every still and every three-frame clip. A tenth are for validation."""
    examples = []
    corners = list(product(range(_GRID - 2), repeat=2))
    for color, shape, (x, y) in product(COLORS, SHAPES, corners):
        examples.append((f"a {color} {shape}", [draw_frame(color, shape, x, y)]))
        for direction, (right, down) in MOVES.items():
            if (x + 2 * right, y + 2 * down) in corners:
                path = [draw_frame(color, shape, x + n * right, y + n * down) for n in range(3)]
                examples.append((f"a {color} {shape} moves {direction}", path))
    examples = [examples[n] for n in default_rng(0).permutation(len(examples))]
    validation_count = len(examples) // 10
    book = codebook.fit(
        np.stack([frames[0] for _, frames in examples[validation_count:]]), 254, _GRID
    )
    lines = [
        clips.to_lines(codebook.encode(book, np.stack(frames)), text) for text, frames in examples
    ]
    codebook.save(book, folder)
    (folder / "valid.jsonl").write_text("".join(lines[:validation_count]))
    (folder / "train.jsonl").write_text("".join(lines[validation_count:]))


def files(cfg: Config) -> tuple[list[File], list[File]]:
    """Return the training and validation files of the sample that suits the model."""
    if cfg.model.image_size:
        return [File(cached(cfg, "shapes-1", draw_captioned_shapes) / "captions.jsonl")], []
    if cfg.model.vision_codes:
        folder = cached(cfg, "moving-shapes-1", draw_moving_shapes)
        return [File(folder / "train.jsonl")], [File(folder / "valid.jsonl")]
    lines = "".join(json.dumps({cfg.text_field: text}) + "\n" for text in documents())
    folder = cached(
        cfg, f"sample-{digest(lines)}", lambda draft: (draft / "sample.jsonl").write_text(lines)
    )
    return [File(folder / "sample.jsonl")], []


def describe(cfg: Config) -> str:
    """Describe the sample, and tell the user how to train on real data."""
    if cfg.model.image_size:
        return (
            "drawn shapes.\nFor real data, pass --data FOLDER, where each image has its caption in "
            "a .txt of the same name"
        )
    if cfg.model.vision_codes:
        return (
            "drawn clips of moving shapes.\nFor real data, run prepare.py on images or folders of "
            "frames, and pass its --out as --data"
        )
    return (
        "a small sample: Python's own language reference.\n"
        "For real data, pass --data FILE_OR_FOLDER or --data wikipedia"
    )
