"""Turn images and folders of frames into records of vision codes, for prepare.py.

The codebook is fitted only on images that no run will hold out. So each record carries a hash of
its pixels as its key, and only a tenth of those keys are low enough to be held out.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any, Literal

import numpy as np
import tyro
from xxhash import xxh3_64_intdigest

from plaintrain.hf import hub
from plaintrain.inputs import clips, codebook, fields, frames, images
from plaintrain.inputs.codebook import Book
from plaintrain.inputs.frames import Clip
from plaintrain.nn import vqgan
from plaintrain.settings import UserError, check_range
from plaintrain.system import storage
from plaintrain.system.console import progress_bar, say, singular

_RECORDS = "clips.jsonl"
_PREVIEW = "preview.gif"
_PIPELINE = "model_index.json"
# The codebook is fitted on at most this many clips and frames.
_FITTED_CLIPS = 500
_FITTED_FRAMES = 1000
_AT_ONCE = 64  # frames that are encoded together, of one clip or of several
_MAY_VALIDATE = 2**64 // 10
_NEVER_VALIDATES = 2**63  # --eval-fraction is at most a half.


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Turn images and folders of frames into vision codes, for the lwm presets' --data.

    Given --preset and the other flags of train.py instead, it tokenizes that run's data ahead.
    """

    # Folders, globs, PNG, JPEG, WebP or GIF files, or a .jsonl of {"image": ..., "text": ...}. An
    # image's caption is in a .txt of its name. A folder's images that have none are the frames
    # of one clip, whose caption, if it has one, is in caption.txt.
    sources: Annotated[tuple[str, ...], tyro.conf.Positional]
    # The folder for clips.jsonl, the codebook, and a preview.gif of the first clip's codes.
    out: str
    # Cut each clip into clips of this many frames; 0 leaves it whole.
    frames: int = 0
    # The most codes that the codebook may have.
    codes: int = 1024
    # Codes along a frame's side; its square is the codes in a frame.
    grid: int = 16
    # Pixels along a patch's side.
    patch: int = 4
    # Use this codebook, or the one in this data, run or model folder, instead of fitting one.
    codebook: str | None = None
    # Use this VQGAN instead: a folder or hub name of diffusers' VQModel. The VQGAN decides the
    # number of codes and the patch size.
    vqgan: str | None = None
    # The pixel value of black in the VQGAN's training, where white is 1. The default is 0 in an
    # aMUSEd pipeline, and otherwise -1.
    black: Literal[-1, 0] | None = None

    def __post_init__(self) -> None:
        check_range(self, "", 0, 2**31, "frames")
        check_range(self, "", 1, 8192, "codes")
        check_range(self, "", 1, 64, "grid")
        check_range(self, "", 1, 32, "patch")
        others = ("codes", "patch", "codebook") if self.vqgan is not None else ("black",)
        if given := [name for name in others if getattr(self, name) != getattr(Flags, name)]:
            needs = "is not for" if self.vqgan is not None else "is only for"
            raise UserError(f"--{given[0]} {needs} a --vqgan; leave it out.")


def _vqgan(name: str, grid: int, black: int | None) -> vqgan.VQGAN:
    """Load a VQModel, or the one inside a pipeline, which also tells the range of its pixels."""
    subfolders = ["vqvae/", ""]
    root = hub.model_folder(
        name, [_PIPELINE, *(subfolder + vqgan.CONFIG for subfolder in subfolders)]
    )
    subfolder = next((each for each in subfolders if (root / each / vqgan.CONFIG).is_file()), None)
    if subfolder is None:
        raise UserError(f"{name} has no {vqgan.CONFIG}; give a VQModel that diffusers has saved.")
    vqgan.read_shape(root / subfolder)  # Reject an unsupported model before downloading weights.
    files = [_PIPELINE, subfolder + vqgan.CONFIG, subfolder + vqgan.WEIGHTS]
    folder = hub.model_folder(name, files) / subfolder
    pipeline = fields.read_object(folder.absolute().parent / _PIPELINE).get("_class_name")
    usual = 0 if str(pipeline).startswith("Amused") else -1
    return vqgan.load(folder, grid, usual if black is None else black)


def _parts(pixels: Iterable[np.ndarray], length: int) -> Iterator[tuple[int, np.ndarray]]:
    """Cut a clip into parts of `length` frames, or leave it whole. Yield each with its key."""
    pixels = iter(pixels)
    while part := list(islice(pixels, length or None)):
        key = xxh3_64_intdigest(np.stack(part).data)
        yield (key if key < _MAY_VALIDATE else key | _NEVER_VALIDATES), np.stack(part)


def _spread(items: Any, most: int) -> Any:
    """Return at most `most` evenly spaced items."""
    return items[:: -(-len(items) // most)]


def _fit(flags: Flags, found: list[Clip]) -> Book:
    side = flags.grid * flags.patch
    found = _spread(found, _FITTED_CLIPS)
    per_clip = _FITTED_FRAMES // len(found)
    samples = []
    aspects = []
    for clip in progress_bar("fitting the codebook", None, iterable=found, leave=False, delay=2):
        first = next(frames.images_of(clip, side))
        aspects.append(first.width / first.height)
        pixels = (images.squeezed(image, side) for image in frames.images_of(clip, side))
        stride = len(clip.files) // (flags.frames or len(clip.files)) // per_clip + 1
        for key, part in islice(_parts(pixels, flags.frames), 0, None, stride):
            samples.append((key, _spread(part, per_clip).copy()))
    keys = [key for key, _ in samples]
    # If no key is below a run's threshold, the run holds out the lowest key instead.
    lowest = max(min(keys), _MAY_VALIDATE)
    training = [part for key, part in samples if key > lowest or key == max(keys)]
    pixels_NSS3 = _spread(np.concatenate(training), _FITTED_FRAMES)
    return codebook.fit(pixels_NSS3, flags.codes, flags.grid, float(np.median(aspects)))


def _book(flags: Flags, found: list[Clip]) -> Book:
    if flags.vqgan is not None:
        return _vqgan(flags.vqgan, flags.grid, flags.black)
    if flags.codebook:
        path = storage.locate(flags.codebook)
        return codebook.find([path, path / "model"]) or codebook.load(path)
    return _fit(flags, found)


def _encoded(flags: Flags, book: Book, found: list[Clip]) -> Iterator[tuple[Clip, int, np.ndarray]]:
    """Yield each part's clip, key and codes. Short parts are encoded together."""
    parts = (
        (clip, key, part)
        for clip in progress_bar("encoding", None, iterable=found, leave=False, delay=2)
        for key, part in _parts(frames.pixels_of(clip, book), flags.frames)
    )
    for first in parts:
        batch = [first, *islice(parts, _AT_ONCE // len(first[2]))]
        codes = codebook.encode(book, np.concatenate([part for *_, part in batch]))
        for clip, key, part in batch:
            yield clip, key, codes[: len(part)]
            codes = codes[len(part) :]


def write_data(flags: Flags) -> None:
    """Write the folder `flags.out`, and say what it holds."""
    out = storage.locate(flags.out)
    if (out / _RECORDS).exists() or (out.exists() and not out.is_dir()):
        raise UserError(f"--out {out} is a file, or has a {_RECORDS} already; give another.")
    found = frames.find_clips(flags.sources, without=out)
    book = _book(flags, found)
    other = codebook.find([out])
    if other and other.digest != book.digest:
        raise UserError(
            f"--out {out} has another codebook; give it as --codebook, or another --out."
        )

    lengths = []
    shown = np.stack(list(islice(frames.pixels_of(found[0], book), _AT_ONCE)))
    decoded = codebook.decode(book, codebook.encode(book, shown))
    with storage.writing(out / _RECORDS) as file:
        for clip, key, codes in _encoded(flags, book, found):
            file.write(clips.to_lines(codes, clip.caption, pixel_hash=f"{key:016x}").encode())
            lengths.append(len(codes))
        codebook.save(book, out)
        storage.write(out / _PREVIEW, codebook.image_file(book, decoded, ".gif"))

    error = np.square(decoded - shown.astype(np.float32)).mean() ** 0.5
    captioned = sum(bool(clip.caption) for clip in found)
    counts = f"{len(lengths):,} clips with {sum(lengths):,} frames; "
    counts += f"a caption in {captioned:,} of {len(found):,} sources"
    say(
        f"{out / _RECORDS}: {singular(counts)}.\n"
        f"A frame of {book.side} by {book.side} pixels is {book.grid**2} of {len(book):,} codes. "
        f"In {out / _PREVIEW}, a value is off by {error:.1f} of 255 (RMS).\n"
        f"The longest clip takes {max(lengths) * (book.grid**2 + 1):,} tokens of --seq-len."
    )
