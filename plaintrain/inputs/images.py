"""A picture's file in, what a person sees in it out: upright, in sRGB, on white."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps

from plaintrain.settings import UserError

ENDINGS = (".png", ".jpg", ".jpeg", ".webp")
_MOST_PIXELS = 400_000_000  # Phones take pictures of 200 million.
# Pillow scales these samples to 8 bits, but not the value that a PNG calls transparent.
_TRANSPARENT_SCALES = {"L;2": 85, "L;4": 17}


def _opacity(picture: Image.Image, stored_as: object) -> Image.Image:
    key = picture.info.get("transparency")
    if key is not None and picture.mode.startswith(("I", "L")) and picture.mode != "LA":
        key *= _TRANSPARENT_SCALES.get(str(stored_as), 1)
        return Image.fromarray(np.asarray(picture) != key).convert("L")
    if key is not None and stored_as == "RGB;16B":  # Only each sample's high byte is left.
        return Image.fromarray((np.asarray(picture) != np.array(key) >> 8).any(-1)).convert("L")
    return picture.convert("RGBA").getchannel("A")


def _colours(picture: Image.Image) -> Image.Image:
    profile = picture.info.get("icc_profile")
    picture.info.pop("transparency", None)
    if picture.mode.startswith("I"):  # 16 bits of grey, which convert() would clip at 255.
        picture = Image.fromarray(np.rint(np.asarray(picture) / 257).astype(np.uint8))
    if picture.mode not in ("L", "CMYK", "RGB"):
        picture = picture.convert("L" if picture.mode == "LA" else "RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # Viewers too ignore a profile that does not fit.
            srgb = ImageCms.createProfile("sRGB")
            managed = ImageCms.profileToProfile(
                picture, io.BytesIO(profile), srgb, outputMode="RGB"
            )
            picture = managed or picture
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def as_seen(file: Image.Image) -> Image.Image:
    """The RGB picture that a viewer shows for an open file, or for its present frame."""
    if file.width * file.height > _MOST_PIXELS:  # Only its header has been read so far.
        raise Image.DecompressionBombError
    stored_as = file.tile[0].args if getattr(file, "tile", None) else None  # type: ignore[attr-defined]
    picture = ImageOps.exif_transpose(file)
    if not picture.has_transparency_data:
        return _colours(picture)
    seen, opacity = Image.new("RGB", picture.size, "white"), _opacity(picture, stored_as)
    seen.paste(_colours(picture), mask=opacity)
    return seen


@contextmanager
def naming_faults(path: Path, kind: str = "a PNG, JPEG or WebP picture") -> Iterator[None]:
    """Inside, whatever goes wrong is said of the picture `path`."""
    try:
        yield
    except FileNotFoundError as error:
        raise UserError(f"the picture {path} is missing") from error
    except Image.UnidentifiedImageError as error:
        raise UserError(f"{path} is not {kind}") from error
    except Image.DecompressionBombError as error:
        raise UserError(
            f"the picture {path} is past the limit of {_MOST_PIXELS:,} pixels"
        ) from error
    except Exception as error:  # Pillow's decoders raise all kinds.
        raise UserError(f"the picture {path} does not open ({error})") from error


def open_file(path: Path, *formats: str) -> Image.Image:
    """As Image.open, whose limit on pixels is lower than ours, and one for the whole process."""
    Image.init()
    with path.open("rb") as file:
        head = file.read(16)
    for opener, accepts in (Image.OPEN[name] for name in formats):
        if accepts and accepts(head) is True:
            return opener(path, "")  # type: ignore[arg-type]
    raise Image.UnidentifiedImageError


def decode_for(file: Image.Image, size: int) -> None:
    """Have a huge JPEG decoded at a half to an eighth, if that is still far more than `size`."""
    if file.width * file.height <= _MOST_PIXELS:
        file.draft(None, (least := max(2 * size, 2048), least))


def open_image(path: Path, size: int | None = None) -> Image.Image:
    """The picture in a file, at its own size unless it is to be shrunk to `size`."""
    with naming_faults(path), open_file(path, "PNG", "JPEG", "WEBP") as file:
        if size:
            decode_for(file, size)
        return as_seen(file)


def squeezed(picture: Image.Image, size: int) -> np.ndarray:
    """RGB values, (size, size, 3) uint8. The picture is squeezed square, as Florence-2's are."""
    return np.asarray(picture.resize((size, size), Image.Resampling.BICUBIC))


def cropped(picture: Image.Image, size: int) -> np.ndarray:
    """The same of the largest square in the picture's middle."""
    side = min(picture.size)
    left, top = (picture.width - side) // 2, (picture.height - side) // 2
    return squeezed(picture.crop((left, top, left + side, top + side)), size)


def load_image(path: Path, size: int) -> np.ndarray:
    """The picture in a file, `squeezed`."""
    return squeezed(open_image(path, size), size)
