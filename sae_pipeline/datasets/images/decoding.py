"""Any image file to an upright 8-bit RGB picture."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from sae_pipeline.datasets.decoder import BadFileError, bad_file

MAX_PIXELS = 250_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF")
_SAMPLE_FORMAT = 339


@contextmanager
def pillow_settings() -> Iterator[None]:
    """What `decode` needs of Pillow's globals, whatever other code has set them to."""
    before = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
    # Pillow refuses at twice its limit. The check must be Pillow's, since opening a GIF already allocates its canvas.
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")
            warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
            yield
    finally:
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = before


def decode(stream: BinaryIO) -> Image.Image:
    try:
        image = Image.open(stream, formats=_FORMATS)
        _rescale_transparent_colour(image)
        image.load()
        return to_rgb(image)
    except UnidentifiedImageError:
        raise BadFileError("it is not a JPEG, PNG, WebP, BMP, TIFF, GIF or AVIF image") from None
    except Image.DecompressionBombError:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6
        raise BadFileError(f"it is over the limit of {limit} megapixels; shrink it") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise bad_file(error, "it cannot be decoded") from None


def to_rgb(image: Image.Image) -> Image.Image:
    """Applies EXIF orientation, brings deep images to 8 bits, and lays transparent ones on white.

    It may change `image`.
    """
    unsigned = getattr(image, "tag_v2", {}).get(_SAMPLE_FORMAT, (1,))[0] == 1
    with suppress(Exception):  # damaged metadata, of any kind, does not spoil the picture
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image, unsigned)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image, unsigned: bool) -> Image.Image:
    values = np.nan_to_num(np.asarray(image), posinf=0)
    if image.mode == "I" and unsigned:
        values = values.view(np.uint32)  # Pillow holds these unsigned TIFF samples as signed ones
    if image.mode == "F":
        ranges = [1, 255, 65535]
    elif "16" in image.mode:
        ranges = [65535]
    else:
        ranges = [255, 65535]
    white = next((top for top in ranges if values.max() <= top), values.max())
    grey = (values.astype(np.float32) * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _rescale_transparent_colour(image: Image.Image) -> None:
    """Pillow rescales the pixels of these PNGs to 8 bits, and leaves the colour that marks transparency as it was."""
    if image.format == "PNG" and "transparency" in image.info:
        stored = getattr(image, "tile", [[None]])[0][-1]
        key = image.info["transparency"]
        if stored == "RGB;16B":
            image.info["transparency"] = tuple(channel >> 8 for channel in key)
        elif stored in ("L;2", "L;4") and key < 16:
            image.info["transparency"] = key * (85 if stored == "L;2" else 17)
