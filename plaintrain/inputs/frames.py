"""Find the clips among a user's images, GIFs and folders of frames, and read their frames."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageSequence

from plaintrain.inputs import captions, images, sources
from plaintrain.inputs.codebook import Book, Codebook
from plaintrain.inputs.files import File
from plaintrain.settings import Config, UserError
from plaintrain.system import storage


class Clip(NamedTuple):
    """An image, a GIF, or frames in their order."""

    files: list[Path]
    caption: str = ""


def _choose(found: list[File]) -> list[File]:
    return sources.of_format(found, ".jsonl") or sources.of_format(found, *images.ENDINGS, ".gif")


def _captioned(files: list[File]) -> list[Clip]:
    return [Clip([caption.image], caption.text) for caption in captions.read(Config(), files)]


def _clips_in(folder: Path, files: list[File]) -> list[Clip]:
    """Return a folder's clips. Images with captions stand alone, and else they form one clip."""
    gifs = [file.local for file in sources.of_format(files, ".gif")]
    clips = [Clip([gif], captions.text_beside(gif) or "") for gif in gifs]
    stills = sources.of_format(files, *images.ENDINGS)
    if any(captions.text_beside(file.local) is not None for file in stills):
        return clips + _captioned(stills)
    if stills:
        caption = captions.text_beside(folder / "caption")
        caption = caption or captions.text_beside(folder.absolute())
        paths = [file.local for file in stills]
        # Pad the numbers, so that frame 2 comes before frame 10.
        paths.sort(key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), path.name))
        clips.append(Clip(paths, caption or ""))
    return clips


def find_clips(names: Sequence[str], *, without: Path | None = None) -> list[Clip]:
    """Return the clips at these paths, folders and globs, except those in the folder `without`."""

    def choose(found: list[File]) -> list[File]:
        skipped = without and storage.resolved(without)
        return _choose([file for file in found if file.local.parent.resolve() != skipped])

    clips = []
    for name in names:
        files = sources.list_entry(Config(), name, choose)
        if files[0].format not in (*images.ENDINGS, ".gif"):
            clips += _captioned(files)
            continue
        folders = defaultdict(list)
        for file in files:
            folders[file.local.parent].append(file)
        clips += [clip for folder in folders.items() for clip in _clips_in(*folder)]
    if not clips:
        raise UserError("give images or folders of frames, or --preset and the flags of train.py.")
    return clips


def images_of(clip: Clip, size: int) -> Iterator[Image.Image]:
    """Yield the frames of a clip, which will be resized to `size`."""
    for path in clip.files:
        if path.suffix.lower() != ".gif":
            yield images.open_image(path, size)
            continue
        with images.naming_faults(path, "a GIF"), images.open_file(path, "GIF") as gif:
            yield from map(images.as_seen, ImageSequence.Iterator(gif))


def pixels_of(clip: Clip, book: Book) -> Iterator[np.ndarray]:
    """Yield the frames of a clip as the squares that `book` encodes."""
    square = images.squeezed if isinstance(book, Codebook) else images.cropped
    return (square(image, book.side) for image in images_of(clip, book.side))
