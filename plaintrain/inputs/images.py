"""Load an image as a person sees it: upright, in sRGB, and on white where it is transparent."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps

from plaintrain.settings import UserError

ENDINGS = (".png", ".jpg", ".jpeg", ".webp")
_MOST_PIXELS = 400_000_000  # Phones take images of 200 million.
# Pillow scales these samples to 8 bits, but not the value that a PNG calls transparent.
_TRANSPARENT_SCALES = {"L;2": 85, "L;4": 17}


def _opacity(image: Image.Image, stored_as: object) -> Image.Image:
    key = image.info.get("transparency")
    if key is not None and image.mode.startswith(("I", "L")) and image.mode != "LA":
        key *= _TRANSPARENT_SCALES.get(str(stored_as), 1)
        return Image.fromarray(np.asarray(image) != key).convert("L")
    if key is not None and stored_as == "RGB;16B":  # Only each sample's high byte is left.
        return Image.fromarray((np.asarray(image) != np.array(key) >> 8).any(-1)).convert("L")
    return image.convert("RGBA").getchannel("A")


def _colors(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    image.info.pop("transparency", None)
    if image.mode.startswith("I"):  # 16 bits of gray, which convert() would clip at 255.
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    if image.mode not in ("L", "CMYK", "RGB"):
        image = image.convert("L" if image.mode == "LA" else "RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # Viewers too ignore a profile that does not fit.
            srgb = ImageCms.createProfile("sRGB")
            managed = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
            image = managed or image
    return image if image.mode == "RGB" else image.convert("RGB")


def as_seen(file: Image.Image) -> Image.Image:
    """Return the RGB image that a viewer shows for an open file, or for its current frame."""
    if file.width * file.height > _MOST_PIXELS:  # Only its header has been read so far.
        raise Image.DecompressionBombError
    stored_as = file.tile[0].args if getattr(file, "tile", None) else None  # type: ignore[attr-defined]
    image = ImageOps.exif_transpose(file)
    if not image.has_transparency_data:
        return _colors(image)
    seen, opacity = Image.new("RGB", image.size, "white"), _opacity(image, stored_as)
    seen.paste(_colors(image), mask=opacity)
    return seen


@contextmanager
def naming_faults(path: Path, kind: str = "a PNG, JPEG or WebP image") -> Iterator[None]:
    """Turn any error inside into a user's error that names the image `path`."""
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError as error:
        raise UserError(f"the image {path} is missing") from error
    except Image.UnidentifiedImageError as error:
        raise UserError(f"{path} is not {kind}") from error
    except Image.DecompressionBombError as error:
        raise UserError(f"the image {path} is past the limit of {_MOST_PIXELS:,} pixels") from error
    except Exception as error:  # Pillow's decoders raise all kinds.
        raise UserError(f"the image {path} does not open ({error})") from error


def open_file(path: Path, *formats: str) -> Image.Image:
    """Open an image without Image.open, whose pixel limit is global and lower than ours."""
    Image.init()
    with path.open("rb") as file:
        head = file.read(16)
    for opener, accepts in (Image.OPEN[name] for name in formats):
        if accepts and accepts(head) is True:
            return opener(path, "")  # type: ignore[arg-type]
    raise Image.UnidentifiedImageError


def open_image(path: Path, size: int | None = None) -> Image.Image:
    """Load an image. A huge one is decoded smaller if it will be resized to `size` anyway."""
    with naming_faults(path), open_file(path, "PNG", "JPEG", "WEBP") as file:
        if size and file.width * file.height <= _MOST_PIXELS:
            least = max(2 * size, 2048)
            file.draft(None, (least, least))  # A JPEG can be decoded at a half to an eighth.
        return as_seen(file)


def squeezed(image: Image.Image, size: int) -> np.ndarray:
    """Resize an image to (size, size, 3) uint8, ignoring its aspect ratio as Florence-2 does."""
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC))


def cropped(image: Image.Image, size: int) -> np.ndarray:
    """Crop the largest central square, and resize it likewise."""
    side = min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    return squeezed(image.crop((left, top, left + side, top + side)), size)


def load_image(path: Path, size: int) -> np.ndarray:
    """Load an image as (size, size, 3) uint8."""
    return squeezed(open_image(path, size), size)
