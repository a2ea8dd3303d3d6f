"""Turn frames into vision codes and back, with a k-means codebook or a VQGAN.

A k-means codebook replaces each patch by the nearest of a few stored patches, so nothing smooths
their seams or invents detail. A VQGAN does both.
"""

import hashlib
import io
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from PIL import Image

from plaintrain.nn import vqgan
from plaintrain.settings import UserError
from plaintrain.system import storage

# N frames, G patches along a frame's side, P pixels along a patch's side, V codes

FORMAT = 1
_VQGAN_FORMAT = 2
FILE = "codebook.safetensors"
IMAGE_ENDINGS = (".png", ".gif")

_PATCHES_PER_CODE = 32  # k-means is fitted on at most this many patches for each code.
_FRAME_MILLISECONDS = 200
_READ_ERRORS = (
    OSError,
    safetensors.SafetensorError,
    LookupError,
    TypeError,
    ValueError,
    RecursionError,
)


@dataclass(frozen=True, eq=False)
class Codebook:
    """A k-means codebook.

    A frame is resized to a square and cut into `grid` by `grid` patches, which are read row by row.
    """

    patches_VPP3: np.ndarray  # uint8
    grid: int
    aspect: float = 1.0  # The images' width over their height, restored when they are saved.

    def __len__(self) -> int:
        return len(self.patches_VPP3)

    @property
    def side(self) -> int:
        """Return the side of a frame, in pixels."""
        return self.grid * self.patches_VPP3.shape[1]

    @property
    def digest(self) -> str:
        """Return a hash that two codebooks share if their codes have the same meaning."""
        layout = repr((self.patches_VPP3.shape, self.grid)).encode()
        return hashlib.sha256(layout + self.patches_VPP3.tobytes()).hexdigest()[:24]


Book = Codebook | vqgan.VQGAN


def _patches(frames: np.ndarray, grid: int) -> np.ndarray:
    """Cut square frames into patches, (N * G * G, P * P * 3)."""
    P = frames.shape[1] // grid
    return frames.reshape(-1, grid, P, grid, P, 3).swapaxes(2, 3).reshape(-1, P * P * 3)


def fit(frames: np.ndarray, codes: int, grid: int, aspect: float = 1.0) -> Codebook:
    """Fit at most `codes` patches to `frames`, (N, side, side, 3) uint8."""
    from scipy.cluster.vq import kmeans2

    # Count each distinct patch once, so that a plain background does not attract most codes.
    patches = np.unique(_patches(frames, grid), axis=0)
    P = frames.shape[1] // grid
    if len(patches) > codes:
        sample = np.random.default_rng(0).permutation(patches)[: codes * _PATCHES_PER_CODE]
        sample = sample.astype(np.float32)
        with warnings.catch_warnings(action="ignore"):  # An empty cluster just keeps its center.
            patches = kmeans2(sample, sample[:codes], iter=15, minit="matrix")[0].round()
    return Codebook(patches.astype(np.uint8).reshape(-1, P, P, 3), grid, aspect)


def encode(book: Book, frames: np.ndarray) -> np.ndarray:
    """Return the codes, (N, G * G), of square frames that are `book.side` pixels wide."""
    if not isinstance(book, Codebook):
        return book.encode(frames)
    from scipy.cluster.vq import vq

    table = book.patches_VPP3.reshape(len(book), -1).astype(np.float32)
    return np.stack([vq(_patches(f[None], book.grid).astype(np.float32), table)[0] for f in frames])


def decode(book: Book, codes: np.ndarray) -> np.ndarray:
    """Return the frames of `codes`, (N, side, side, 3) uint8."""
    if not isinstance(book, Codebook):
        return book.decode(codes)
    patches_NGGPP3 = book.patches_VPP3[np.reshape(codes, (-1, book.grid, book.grid))]
    return patches_NGGPP3.swapaxes(2, 3).reshape(-1, book.side, book.side, 3)


def image_file(book: Book, decoded: np.ndarray, suffix: str) -> bytes:
    """Return decoded frames as the content of a GIF, or side by side as a PNG."""
    size = max(round(book.side * book.aspect), 1), book.side
    frames = [Image.fromarray(frame).resize(size) for frame in decoded]
    file = io.BytesIO()
    if suffix.lower() == ".gif":
        options = {"append_images": frames[1:], "duration": _FRAME_MILLISECONDS, "loop": 0}
        frames[0].save(file, "GIF", save_all=True, **options)
    else:
        Image.fromarray(np.hstack(list(map(np.asarray, frames)))).save(file, "PNG")
    return file.getvalue()


# --- On disk ---


def save(book: Book, folder: Path) -> None:
    """Write the codebook's file into `folder`."""
    header = {"format": str(FORMAT), "grid": str(book.grid), "aspect": repr(book.aspect)}
    if isinstance(book, Codebook):
        tensors = {"patches": np.ascontiguousarray(book.patches_VPP3)}
    else:
        tensors = book.weights
        shape = json.dumps(book.shape._asdict())
        header |= {"format": str(_VQGAN_FORMAT), "shape": shape, "black": str(book.black)}
    storage.write(folder / FILE, safetensors.numpy.save(tensors, header))


def _stored_vqgan(tensors: dict[str, np.ndarray], header: dict[str, str], grid: int) -> vqgan.VQGAN:
    try:
        shape = vqgan.shape_of(dict(json.loads(header["shape"])))
        return vqgan.VQGAN(tensors, shape, grid, {"-1": -1, "0": 0}[header["black"]])
    except UserError as error:
        raise ValueError(f"it {error}") from error


def load(path: Path) -> Book:
    """Load the codebook in the file `path`."""
    try:
        content = path.read_bytes()
        tensors = safetensors.numpy.load(content)
        # safetensors returns the metadata only for a local file, so we parse the header ourselves.
        header_size = int.from_bytes(content[:8], "little")
        header = json.loads(content[8 : 8 + header_size])["__metadata__"]
        if header["format"] not in (str(FORMAT), str(_VQGAN_FORMAT)):
            raise UserError(f"{path} has format {header['format']}; upgrade plaintrain for it.")
        grid = int(header["grid"])
        aspect = float(header["aspect"])
        if grid < 1 or not 0 < aspect < 1000:
            raise ValueError(f"its grid is {grid} and its aspect {aspect}")
        if header["format"] == str(_VQGAN_FORMAT):
            return _stored_vqgan(tensors, header, grid)
        patches = tensors["patches"]
        book = Codebook(patches, grid, aspect)
        is_square = patches.shape == (len(book), patches.shape[1], patches.shape[1], 3)
        if not (is_square and patches.size and patches.dtype == np.uint8):
            raise ValueError(f"its patches are {patches.dtype} {patches.shape}")
    except _READ_ERRORS as error:
        raise UserError(
            f"{path} does not open as a codebook ({error}); copy it again from prepare.py's --out."
        ) from error
    return book


def find(folders: Sequence[Path]) -> Book | None:
    """Load the codebook from any of `folders`. If several have a codebook, these must match."""
    paths = [folder / FILE for folder in dict.fromkeys(folders) if (folder / FILE).exists()]
    books = list(map(load, paths))
    for path, book in zip(paths[1:], books[1:], strict=True):  # A single codebook is not hashed.
        if book.digest != books[0].digest:
            raise UserError(
                f"{paths[0]} and {path} differ, so their codes mean different things. "
                f"Prepare the images again with --codebook {paths[0]}."
            )
    return books[0] if books else None
