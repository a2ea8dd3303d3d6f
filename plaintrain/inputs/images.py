"""Load an image as a person sees it: upright, in sRGB, and on white where it is transparent."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps

from plaintrain.settings import UserError

ENDINGS = (".png", ".jpg", ".jpeg", ".webp")
_MAX_PIXELS = 400_000_000  # Phone cameras reach 200 million pixels.
# Pillow scales 2-bit and 4-bit gray to 8 bits, but not the value that a PNG marks as transparent.
_TRANSPARENT_SCALES = {"L;2": 85, "L;4": 17}


def _opacity(image: Image.Image, stored_as: object) -> Image.Image:
    """Return the alpha channel of `image`. `stored_as` is Pillow's raw mode of its file."""
    key = image.info.get("transparency")
    if key is not None and image.mode.startswith(("I", "L")) and image.mode != "LA":
        key *= _TRANSPARENT_SCALES.get(str(stored_as), 1)
        return Image.fromarray(np.asarray(image) != key).convert("L")
    if key is not None and stored_as == "RGB;16B":  # Pillow keeps only each value's high byte.
        return Image.fromarray((np.asarray(image) != np.array(key) >> 8).any(-1)).convert("L")
    return image.convert("RGBA").getchannel("A")


def _to_srgb(image: Image.Image) -> Image.Image:
    """Convert `image` to sRGB by its color profile, and drop any transparency."""
    profile = image.info.get("icc_profile")
    image.info.pop("transparency", None)
    if image.mode.startswith("I"):  # 16 bits of gray, which convert() would clip at 255.
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    if image.mode not in ("L", "CMYK", "RGB"):
        image = image.convert("L" if image.mode == "LA" else "RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # Viewers also ignore an unusable profile.
            srgb = ImageCms.createProfile("sRGB")
            managed = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
            image = managed or image
    return image if image.mode == "RGB" else image.convert("RGB")


def as_seen(file: Image.Image) -> Image.Image:
    """Return the RGB image that a viewer shows for an open file, or for its current frame."""
    if file.width * file.height > _MAX_PIXELS:  # Only its header has been read so far.
        raise Image.DecompressionBombError
    stored_as = file.tile[0].args if getattr(file, "tile", None) else None  # type: ignore[attr-defined]
    image = ImageOps.exif_transpose(file)
    if not image.has_transparency_data:
        return _to_srgb(image)
    on_white = Image.new("RGB", image.size, "white")
    opacity = _opacity(image, stored_as)  # Read this first, since `_to_srgb` drops transparency.
    on_white.paste(_to_srgb(image), mask=opacity)
    return on_white


@contextmanager
def naming_faults(path: Path, kind: str = "a PNG, JPEG or WebP image") -> Iterator[None]:
    """Turn any error in the block into a user error that names the image `path`."""
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError as error:
        raise UserError(f"the image {path} is missing") from error
    except Image.UnidentifiedImageError as error:
        raise UserError(f"{path} is not {kind}") from error
    except Image.DecompressionBombError as error:
        raise UserError(f"the image {path} is past the limit of {_MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Pillow's decoders raise many kinds of errors.
        raise UserError(f"the image {path} does not open ({error})") from error


def open_file(path: Path, *formats: str) -> Image.Image:
    """Open an image without Image.open, whose pixel limit is global and lower than ours."""
    Image.init()
    with path.open("rb") as file:
        header = file.read(16)
    for opener, accepts in (Image.OPEN[name] for name in formats):
        if accepts and accepts(header) is True:
            return opener(path, "")  # type: ignore[arg-type]
    raise Image.UnidentifiedImageError


def open_image(path: Path, size: int | None = None) -> Image.Image:
    """Load an image. A huge JPEG is decoded smaller if it will be resized to `size` anyway."""
    with naming_faults(path), open_file(path, "PNG", "JPEG", "WEBP") as file:
        if size and file.width * file.height <= _MAX_PIXELS:
            min_side = max(2 * size, 2048)
            file.draft(None, (min_side, min_side))  # A JPEG can decode at 1/2 to 1/8 scale.
        return as_seen(file)


def squeezed(image: Image.Image, size: int) -> np.ndarray:
    """Resize an image to (size, size, 3) uint8, ignoring its aspect ratio as Florence-2 does."""
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC))


def cropped(image: Image.Image, size: int) -> np.ndarray:
    """Crop the largest central square, and resize it to (size, size, 3) uint8."""
    side = min(image.size)
    left = (image.width - side) // 2
    top = (image.height - side) // 2
    return squeezed(image.crop((left, top, left + side, top + side)), size)


def load_image(path: Path, size: int) -> np.ndarray:
    """Load an image as (size, size, 3) uint8."""
    return squeezed(open_image(path, size), size)
