"""Random batches of images at every resolution, and layers that take pixels into a model and back."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from sae_pipeline.datasets.reader import open_dataset
from sae_pipeline.errors import ConfigError


@dataclass
class ImageBatch:
    images: dict[int, Tensor]
    """Floats in [0, 1] by resolution, channels last."""
    labels: Tensor
    """Indexes into the loader's `labels`, or -1 for an image in no subfolder."""
    items: Tensor
    """Each image's index in the split."""

    def grid(self, size: int) -> Tensor:
        """[batch, size, size, 3]"""
        if size not in self.images:
            raise ConfigError(f"The dataset has the resolutions {list(self.images)}, not {size}. Add it there.")
        return self.images[size]

    def sequence(self, size: int) -> Tensor:
        """[batch, size * size, 3], a view of the grid"""
        return self.grid(size).flatten(1, 2)


class ImageLoader:
    """`sample()` draws a random batch. Iterating gives each image once, in a new order each time."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        split: str = "train",
        *,
        batch_size: int = 32,
        dtype: torch.dtype = torch.float32,
        device: str | torch.device = "cpu",
        seed: int = 0,
    ) -> None:
        self.dataset = open_dataset(path, split)
        if not self.dataset.resolutions or not len(self.dataset):
            raise ConfigError(f"The {split} split of {path} holds no images. Give an image dataset with that split.")
        if batch_size < 1 or not dtype.is_floating_point:
            raise ConfigError("`batch_size` must be at least 1, and `dtype` a floating-point type.")
        self.batch_size = batch_size
        self._dtype = dtype
        self._device = device
        self.labels = self.dataset.labels
        self._numbers: dict[str | None, int] = {label: number for number, label in enumerate(self.labels)}
        self._random = np.random.default_rng(seed)

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.batch_size)

    def __iter__(self) -> Iterator[ImageBatch]:
        order = self._random.permutation(len(self.dataset))
        return (self._batch(order[at : at + self.batch_size]) for at in range(0, len(order), self.batch_size))

    def sample(self) -> ImageBatch:
        count = len(self.dataset)
        return self._batch(self._random.choice(count, self.batch_size, replace=self.batch_size > count))

    def _batch(self, items: np.ndarray) -> ImageBatch:
        loaded = [self.dataset[item] for item in items]
        images = {}
        for size in self.dataset.resolutions:
            pixels = torch.stack([image[size].permute(1, 2, 0) for image in loaded]).to(self._device)
            images[size] = (pixels.to(torch.promote_types(self._dtype, torch.float32)) / 255).to(self._dtype)
        labels = [self._numbers.get(self.dataset.origin(item).label, -1) for item in items]
        return ImageBatch(images, torch.tensor(labels, device=self._device), torch.from_numpy(items))


class PixelStem(nn.Linear):
    """[..., 3] to [..., width]"""

    def __init__(self, width: int) -> None:
        super().__init__(3, width)


class PixelHead(nn.Sequential):
    """[..., width] to [..., 3] in (0, 1)"""

    def __init__(self, width: int) -> None:
        super().__init__(nn.LayerNorm(width), nn.Linear(width, 3), nn.Sigmoid())
