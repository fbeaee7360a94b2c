"""Image files to uint8 tensors at each resolution."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sae_pipeline.config.datasets import ImageDataset
from sae_pipeline.datasets.chunks import Item
from sae_pipeline.datasets.decoder import BadFileError, Decoder, Piece, bad_file
from sae_pipeline.datasets.images.decoding import decode, pillow_settings
from sae_pipeline.store.listing import ListedFile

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
        self._config, self._workers = config, workers
        self._sizes = sorted(set(config.resolutions))
        self.batch_pieces = workers * (32 if self._sizes[-1] <= 512 else 2)

    def pieces(self, file: ListedFile, path: Path, warnings: list[str]) -> Iterator[Piece]:
        yield Piece(bytes.fromhex(file.digest), (file, path), file.size)

    def make(self, contents: list[tuple[ListedFile, Path]]) -> list[list[Item] | BadFileError]:
        import torchvision.transforms.v2  # noqa: F401  (its import is not safe from several threads at once)

        with pillow_settings(), ThreadPoolExecutor(self._workers) as pool:
            return list(pool.map(self._make_one, contents))

    def _make_one(self, content: tuple[ListedFile, Path]) -> list[Item] | BadFileError:
        file, path = content
        try:
            try:
                with path.open("rb") as stream:
                    image = decode(stream)
            finally:
                file.confirm(path)
        except BadFileError as error:
            return error
        except OSError as error:
            return bad_file(error)
        return [{size: square(image, size, self._config.resize) for size in self._sizes}]
