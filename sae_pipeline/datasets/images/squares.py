"""Image files to uint8 tensors at each resolution."""

import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sae_pipeline.config.datasets import ImageDataset
from sae_pipeline.config.suffixes import RECORDS
from sae_pipeline.datasets.chunks import Item
from sae_pipeline.datasets.decoder import BadFileError, Decoder, Notes, Piece, bad_file
from sae_pipeline.datasets.images.archives import Packed, packed_pictures
from sae_pipeline.datasets.images.decoding import decode, pillow_settings
from sae_pipeline.datasets.records.streams import opened
from sae_pipeline.engine.files.raw_file import RawFile
from sae_pipeline.engine.store.units import unit_id

_WIDEST = 16


def square(image: Image.Image, size: int, resize: str) -> NDArray[np.uint8]:
    """Resized on the short side and centre-cropped: [3, size, size]."""
    from torchvision.transforms.v2 import InterpolationMode, functional

    if max(image.size) > _WIDEST * min(image.size):  # resizing a sliver whole could take gigabytes
        image = functional.center_crop(image, [min(side, 3 * min(image.size)) for side in reversed(image.size)])
    resized = functional.resize(image, [size], InterpolationMode[resize.upper()], antialias=True)
    return np.asarray(functional.center_crop(resized, [size, size])).transpose(2, 0, 1).copy()


class ImageDecoder(Decoder):
    def __init__(self, config: ImageDataset, workers: int) -> None:
        self._config = config
        self._workers = workers
        self._sizes = sorted(set(config.resolutions))
        self.batch_pieces = workers * (32 if self._sizes[-1] <= 512 else 2)

    def pieces(self, file: RawFile, notes: Notes) -> Iterator[Piece]:
        if file.form in RECORDS:
            for picture in packed_pictures(file, self._config, notes):
                size = len(picture.content)
                yield Piece(unit_id(picture.content), picture, size, label=picture.label, record=picture.record)
        elif not file.compression and (unit := file.content_hash()):
            yield Piece(unit, file, file.listed.size)
        else:
            with opened(file) as stream:
                content = stream.read()
            yield Piece(unit_id(content), Packed("", content, None), len(content))

    def make(self, contents: list[RawFile | Packed]) -> list[list[Item] | BadFileError]:
        import torchvision.transforms.v2  # noqa: F401  (its import is not safe from several threads at once)

        with pillow_settings(), ThreadPoolExecutor(self._workers) as pool:
            return list(pool.map(self._make_one, contents))

    def _make_one(self, source: RawFile | Packed) -> list[Item] | BadFileError:
        try:
            if isinstance(source, Packed):
                image = decode(io.BytesIO(source.content))
            else:
                image = _decode_file(source)
        except BadFileError as error:
            if isinstance(source, Packed) and source.where:
                return BadFileError(f"in {source.where}, {error}")
            return error
        except OSError as error:
            return bad_file(error)
        return [{size: square(image, size, self._config.resize) for size in self._sizes}]


def _decode_file(file: RawFile) -> Image.Image:
    try:
        with file.open() as stream:
            return decode(stream)
    finally:
        file.confirm()
