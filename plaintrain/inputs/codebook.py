"""Pictures and frames to vision codes and back, and the command that makes records of them.

Each patch becomes the number of the nearest of a few that k-means has found, so nothing smooths
their seams or makes up detail. A VQGAN does both, and can stand in the codebook's place.
"""

import hashlib
import io
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice, product
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
import safetensors.numpy
import tyro
from PIL import Image, ImageSequence

from plaintrain.hf import hub
from plaintrain.inputs import captions, images, parsers, readers, sources
from plaintrain.nn import vqgan
from plaintrain.settings import UserError, check_range
from plaintrain.system import storage
from plaintrain.system.console import progress_bar, say, singular

# N frames, G patches along a frame's side, P pixels along a patch's, V codes

FORMAT, _VQGAN_FORMAT = 1, 2
FILE = "codebook.safetensors"
PICTURE_ENDINGS = (".png", ".gif")

_PATCHES_A_CODE = 32  # k-means sees no more.
_FRAME_MILLISECONDS = 200
_DAMAGE = OSError, safetensors.SafetensorError, LookupError, TypeError, ValueError, RecursionError


@dataclass(frozen=True, eq=False)
class Codebook:
    """A frame is squeezed square and cut into `grid` by `grid` patches, read row by row."""

    patches_VPP3: np.ndarray  # uint8
    grid: int
    aspect: float = 1.0  # The pictures' width over their height, which saved ones get back.

    def __len__(self) -> int:
        return len(self.patches_VPP3)

    @property
    def side(self) -> int:
        """Of a frame, in pixels."""
        return self.grid * self.patches_VPP3.shape[1]

    @property
    def digest(self) -> str:
        """The same for two codebooks if their codes mean the same."""
        layout = repr((self.patches_VPP3.shape, self.grid)).encode()
        return hashlib.sha256(layout + self.patches_VPP3.tobytes()).hexdigest()[:24]


Book = Codebook | vqgan.VQGAN


def _patches(frames: np.ndarray, grid: int) -> np.ndarray:
    """Square frames as (N * G * G, P * P * 3)."""
    P = frames.shape[1] // grid
    return frames.reshape(-1, grid, P, grid, P, 3).swapaxes(2, 3).reshape(-1, P * P * 3)


def fit(frames: np.ndarray, codes: int, grid: int, aspect: float = 1.0) -> Codebook:
    """At most `codes` patches that stand for those of `frames`, (N, side, side, 3) uint8."""
    from scipy.cluster.vq import kmeans2

    # Each patch once, so that a plain background does not draw most codes to itself.
    patches, P = np.unique(_patches(frames, grid), axis=0), frames.shape[1] // grid
    if len(patches) > codes:
        sample = np.random.default_rng(0).permutation(patches)[: codes * _PATCHES_A_CODE]
        sample = sample.astype(np.float32)
        with warnings.catch_warnings(action="ignore"):  # A code that no patch wants just stays.
            patches = kmeans2(sample, sample[:codes], iter=15, minit="matrix")[0].round()
    return Codebook(patches.astype(np.uint8).reshape(-1, P, P, 3), grid, aspect)


def encode(book: Book, frames: np.ndarray) -> np.ndarray:
    """The codes, (N, G * G), of frames of the codebook's side."""
    if not isinstance(book, Codebook):
        return book.encode(frames)
    from scipy.cluster.vq import vq

    table = book.patches_VPP3.reshape(len(book), -1).astype(np.float32)
    return np.stack([vq(_patches(f[None], book.grid).astype(np.float32), table)[0] for f in frames])


def decode(book: Book, codes: np.ndarray) -> np.ndarray:
    """The frames, (N, side, side, 3) uint8, that `codes` spell."""
    if not isinstance(book, Codebook):
        return book.decode(codes)
    patches_NGGPP3 = book.patches_VPP3[np.reshape(codes, (-1, book.grid, book.grid))]
    return patches_NGGPP3.swapaxes(2, 3).reshape(-1, book.side, book.side, 3)


def save_picture(book: Book, codes: np.ndarray, path: Path) -> None:
    """Write `codes` as a GIF, or as a PNG with the frames side by side."""
    save_frames(book, decode(book, codes), path)


def save_frames(book: Book, decoded: np.ndarray, path: Path) -> None:
    size = max(round(book.side * book.aspect), 1), book.side
    frames = [Image.fromarray(frame).resize(size) for frame in decoded]
    file = io.BytesIO()
    if path.suffix.lower() == ".gif":
        options = {"append_images": frames[1:], "duration": _FRAME_MILLISECONDS, "loop": 0}
        frames[0].save(file, "GIF", save_all=True, **options)
    else:
        Image.fromarray(np.hstack(list(map(np.asarray, frames)))).save(file, "PNG")
    storage.write(path, file.getvalue())


# --- On disk ---


def save(book: Book, folder: Path) -> None:
    """Write the codebook's file into `folder`."""
    header = {"format": str(FORMAT), "grid": str(book.grid), "aspect": repr(book.aspect)}
    if isinstance(book, Codebook):
        tensors = {"patches": np.ascontiguousarray(book.patches_VPP3)}
    else:
        tensors, shape = book.weights, json.dumps(book.shape._asdict())
        header |= {"format": str(_VQGAN_FORMAT), "shape": shape, "black": str(book.black)}
    storage.write(folder / FILE, safetensors.numpy.save(tensors, header))


def _stored_vqgan(tensors: dict[str, np.ndarray], header: dict[str, str], grid: int) -> vqgan.VQGAN:
    try:
        shape = vqgan.shape_of(dict(json.loads(header["shape"])))
        return vqgan.VQGAN(tensors, shape, grid, {"-1": -1, "0": 0}[header["black"]])
    except UserError as error:
        raise ValueError(f"it {error}") from error


def load(path: Path) -> Book:
    """The codebook in the file `path`."""
    try:
        content = path.read_bytes()  # safetensors gives the metadata only of a local file.
        tensors = safetensors.numpy.load(content)
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
        if header["format"] not in (str(FORMAT), str(_VQGAN_FORMAT)):
            raise UserError(f"{path} has format {header['format']}; upgrade plaintrain for it.")
        grid, aspect = int(header["grid"]), float(header["aspect"])
        if grid < 1 or not 0 < aspect < 1000:
            raise ValueError(f"its grid is {grid} and its aspect {aspect}")
        if header["format"] == str(_VQGAN_FORMAT):
            return _stored_vqgan(tensors, header, grid)
        book = Codebook(patches := tensors["patches"], grid, aspect)
        square = patches.shape == (len(book), patches.shape[1], patches.shape[1], 3)
        if not (square and patches.size and patches.dtype == np.uint8):
            raise ValueError(f"its patches are {patches.dtype} {patches.shape}")
    except _DAMAGE as error:
        raise UserError(
            f"{path} does not open as a codebook ({error}); copy it again from prepare.py's --out."
        ) from error
    return book


def find(folders: Sequence[Path]) -> Book | None:
    """The codebook that lies in any of `folders`. Where several do, they must be the same."""
    paths = [folder / FILE for folder in dict.fromkeys(folders) if (folder / FILE).exists()]
    books = list(map(load, paths))
    for path, book in zip(paths[1:], books[1:], strict=True):  # A lone one needs no hash.
        if book.digest != books[0].digest:
            raise UserError(
                f"{paths[0]} and {path} differ, so their codes mean different things. "
                f"Prepare the pictures again with --codebook {paths[0]}."
            )
    return books[0] if books else None


_RECORDS, _PREVIEW, _PIPELINE = "clips.jsonl", "preview.gif", "model_index.json"
_FITTED_CLIPS, _FITTED_FRAMES = 500, 1000  # The codebook is fitted on no more.
_AT_ONCE = 64  # frames that are encoded together, of one clip or of several


class Clip(NamedTuple):
    """A picture, a GIF, or frames in their order."""

    files: list[Path]
    caption: str = ""


# --- Finding and reading ---


def _in_order(files: Sequence[Path]) -> list[Path]:
    """With 2.png before 10.png."""
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), file.name))


def _clips_in(folder: Path, files: list[Path]) -> list[Clip]:
    """Pictures that have captions stand alone. Without any, they are the frames of one clip."""
    texts = captions.texts_in(folder)

    def caption(*candidates: Path | None) -> str:
        return next((readers.read_text(path) for path in candidates if path and path.is_file()), "")

    gifs = [file for file in files if file.suffix.lower() == ".gif"]
    clips = [Clip([gif], caption(texts.get(gif.name), texts.get(gif.stem))) for gif in gifs]
    pictures = [file for file in files if file not in gifs]
    if any(picture.name in texts or picture.stem in texts for picture in pictures):
        clips += [Clip([found.picture], found.text) for found in captions.read(pictures, "", "")]
    elif pictures:
        beside = Path(f"{folder.absolute()}.txt")
        clips.append(Clip(_in_order(pictures), caption(texts.get("caption"), beside)))
    return clips


def find_clips(names: Sequence[str], *, without: Path | None = None) -> list[Clip]:
    """The clips that paths, folders and globs stand for, but for those in the folder `without`."""
    clips = []
    for name in names:
        files = sources.find_files([name], endings=(*images.ENDINGS, ".gif", ".jsonl"))
        files = [f for f in files if not without or f.parent.resolve() != storage.resolved(without)]
        if tables := [file for file in files if readers.file_format(file) in readers.TABLES]:
            clips += [Clip([one.picture], one.text) for one in captions.read(tables, "text", "")]
            continue
        folders = defaultdict(list)
        for file in files:
            folders[file.parent].append(file)
        clips += [clip for folder in folders.items() for clip in _clips_in(*folder)]
    if not clips:
        raise UserError(f"{' '.join(names)} has no picture outside --out; give another --out.")
    return clips


def _pictures(files: Sequence[Path], size: int | None = None) -> Iterator[Image.Image]:
    for file in files:
        if file.suffix.lower() != ".gif":
            yield images.open_image(file, size)
            continue
        with images.naming_faults(file, "a GIF"), images.open_file(file, "GIF") as gif:
            yield from map(images.as_seen, ImageSequence.Iterator(gif))


def _frames(book: Book, clip: Clip) -> Iterator[np.ndarray]:
    square = images.squeezed if isinstance(book, Codebook) else images.cropped
    return (square(picture, book.side) for picture in _pictures(clip.files, book.side))


def clip_codes(book: Book, clips: list[Clip]) -> Iterator[np.ndarray]:
    """Each clip's codes, (frames, codes in a frame)."""
    frames = ((n, frame) for n, clip in enumerate(clips) for frame in _frames(book, clip))

    def numbered() -> Iterator[tuple[int, np.ndarray]]:
        while batch := list(islice(frames, _AT_ONCE)):
            numbers, pixels = zip(*batch, strict=True)
            yield from zip(numbers, encode(book, np.stack(pixels)), strict=True)

    for _, of_clip in groupby(numbered(), lambda pair: pair[0]):
        yield np.stack([codes for _, codes in of_clip])


# --- Writing ---


def records(codes: np.ndarray, caption: str) -> str:
    """A clip's lines: with a caption, one to draw it from that, and one to caption it."""
    record = {"vision": codes.ravel().tolist()} | ({"caption": caption} if caption else {})
    orders = ["[caption],vision", "[vision],caption"] if caption else ["vision"]
    return "".join(json.dumps({"fields": order} | record) + "\n" for order in orders)


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Turn pictures and folders of frames into vision codes, for the lwm presets' --data.

    Given --preset and the other flags of train.py instead, it tokenises that run's data ahead.
    """

    # Folders, globs, PNG, JPEG, WebP or GIF files, or a .jsonl of {"image": ..., "text": ...}. A
    # picture's caption is in a .txt of its name. A folder's pictures that have none are the frames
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
    # Use this VQGAN instead: a folder or hub name of diffusers' VQModel. It has its own codes, and
    # its own pixels for each.
    vqgan: str | None = None
    # The value that the VQGAN was trained to take for black, where white is 1. Without it, 0 in
    # a pipeline of aMUSEd's, and else -1.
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
    """A VQModel, or the one inside a pipeline. Only that knows the range of its pixels."""
    places = ["vqvae/", ""]
    root = hub.model_folder(name, [_PIPELINE, *(place + vqgan.CONFIG for place in places)])
    if (place := next((p for p in places if (root / p / vqgan.CONFIG).is_file()), None)) is None:
        raise UserError(f"{name} has no {vqgan.CONFIG}; give a VQModel that diffusers has saved.")
    vqgan.read_shape(root / place)  # What we cannot compute is refused before its weights come.
    files = [_PIPELINE, place + vqgan.CONFIG, place + vqgan.WEIGHTS]
    folder = hub.model_folder(name, files) / place
    pipeline = parsers.read_object(folder.absolute().parent / _PIPELINE).get("_class_name")
    usual = 0 if str(pipeline).startswith("Amused") else -1
    return vqgan.load(folder, grid, usual if black is None else black)


def _chosen(flags: Flags, clips: list[Clip]) -> Book:
    if flags.vqgan is not None:
        return _vqgan(flags.vqgan, flags.grid, flags.black)
    if flags.codebook:
        path = storage.locate(flags.codebook)
        return find([path, path / "model"]) or load(path)

    def spread(items: list, most: int) -> list:
        return items[:: -(-len(items) // most)]

    clips, frames, aspects = spread(clips, _FITTED_CLIPS), [], []
    each = _FITTED_FRAMES // len(clips)
    for clip in progress_bar("fitting the codebook", None, iterable=clips, leave=False, delay=2):
        squeezed = []
        for picture in _pictures(spread(clip.files, each), flags.grid * flags.patch):
            squeezed.append(images.squeezed(picture, flags.grid * flags.patch))
            aspects.append(picture.width / picture.height)
        frames += spread(squeezed, each)
    return fit(np.stack(frames), flags.codes, flags.grid, float(np.median(aspects)))


def write_data(flags: Flags) -> None:
    """Write the folder `flags.out`, and say what it holds."""
    out = storage.locate(flags.out)
    if (out / _RECORDS).exists() or (out.exists() and not out.is_dir()):
        raise UserError(f"--out {out} is a file, or has a {_RECORDS} already; give another.")
    clips = find_clips(flags.sources, without=out)
    book = _chosen(flags, clips)
    if (other := find([out])) and other.digest != book.digest:
        raise UserError(
            f"--out {out} has another codebook; give it as --codebook, or another --out."
        )

    lengths, first = [], list[np.ndarray]()
    with storage.writing(out / _RECORDS) as file:
        bar = progress_bar("encoding", None, iterable=clips, leave=False, delay=2)
        for clip, codes in zip(bar, clip_codes(book, clips), strict=True):
            first = first or list(codes[:_AT_ONCE])
            for start in range(0, len(codes), flags.frames or len(codes)):
                part = codes[start : start + (flags.frames or len(codes))]
                file.write(records(part, clip.caption).encode())
                lengths.append(len(part))
        decoded = decode(book, np.stack(first))
        save(book, out)
        save_frames(book, decoded, out / _PREVIEW)

    shown = np.array(list(islice(_frames(book, clips[0]), _AT_ONCE)), np.float32)
    error = np.square(decoded - shown).mean() ** 0.5
    captioned = sum(bool(clip.caption) for clip in clips)
    counts = f"{len(lengths):,} clips with {sum(lengths):,} frames; "
    counts += f"a caption in {captioned:,} of {len(clips):,} sources"
    say(
        f"{out / _RECORDS}: {singular(counts)}.\n"
        f"A frame of {book.side} by {book.side} pixels is {book.grid**2} of {len(book):,} codes. "
        f"In {out / _PREVIEW}, a value is off by {error:.1f} of 255 (RMS).\n"
        f"The longest clip takes {max(lengths) * (book.grid**2 + 1):,} tokens of --seq-len."
    )


# --- The built-in sample ---

SHAPES = ("circle", "square", "triangle", "cross")
COLOURS = ("red", "green", "blue", "orange")
MOVES = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
_GRID, _PATCH = 6, 8


def draw_frame(colour: str, shape: str, column: int, row: int) -> np.ndarray:
    """A frame of the sample, with a shape three patches wide from this column and row."""
    picture = Image.new("RGB", (_GRID * _PATCH,) * 2, "white")
    x, y, size = column * _PATCH + 1, row * _PATCH + 1, 3 * _PATCH - 3
    captions.draw_shape(picture, shape, colour, (x, y, x + size, y + size))
    return np.asarray(picture)


def draw_sample(folder: Path) -> None:
    """Fill `folder` with every still and every clip of three frames, a tenth of them held out."""
    clips, places = [], list(product(range(_GRID - 2), repeat=2))
    for colour, shape, (x, y) in product(COLOURS, SHAPES, places):
        clips.append((f"a {colour} {shape}", [draw_frame(colour, shape, x, y)]))
        for way, (right, down) in MOVES.items():
            if (x + 2 * right, y + 2 * down) in places:
                path = [draw_frame(colour, shape, x + n * right, y + n * down) for n in range(3)]
                clips.append((f"a {colour} {shape} moves {way}", path))
    book = fit(np.stack([frames[0] for _, frames in clips]), 254, _GRID)
    lines = [records(encode(book, np.stack(frames)), text) for text, frames in clips]
    lines = [lines[n] for n in np.random.default_rng(0).permutation(len(lines))]
    save(book, folder)
    (folder / "valid.jsonl").write_text("".join(lines[: len(lines) // 10]))
    (folder / "train.jsonl").write_text("".join(lines[len(lines) // 10 :]))
