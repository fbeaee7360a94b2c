"""Square pictures, at each of a dataset's resolutions."""

import io
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from sae_pipeline.datasets.chunks import Item
from sae_pipeline.datasets.decoder import Decoder
from sae_pipeline.datasets.images.decoding import decode, to_rgb
from sae_pipeline.datasets.images.squares import ImageDecoder, square
from sae_pipeline.datasets.modality import InputSpec, Modality
from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.errors import ConfigError

_SHOWN_SIDE = 224


class Images(Modality):
    has_pictures = True
    noun = "images"
    most_examined_items = 8192
    input_dimensions = 3

    def decoder(self, config: Any, tokenizer: Pretrained | None, workers: int) -> Decoder:
        return ImageDecoder(config, workers)

    def parse(self, stored: NDArray[np.uint8], sizes: list[int]) -> Item:
        header = 4 * len(sizes)
        ends = header + np.cumsum(stored[:header].view("<u4").astype(np.int64))
        return {
            size: stored[end - 3 * size * size : end].reshape(3, size, size)
            for size, end in zip(sizes, ends, strict=True)
        }

    def present(self, item: Item) -> dict[int, Tensor]:
        return {size: torch.from_numpy(pixels) for size, pixels in item.items()}

    def collate(self, spec: InputSpec, items: Sequence[Item]) -> tuple[Tensor, None]:
        return torch.from_numpy(np.stack([item[spec.resolution] for item in items])), None

    def batch_size(self, spec: InputSpec, on_gpu: bool) -> int:
        images = int(np.clip(8 * 224**2 // (spec.resolution or 224) ** 2, 1, 32)) * (8 if on_gpu else 1)
        return max(1, images // len(spec.config.timesteps or [0]))

    def from_user(self, inputs: list[Any], spec: InputSpec, resize: str, tokenizer: Callable[[], Any]) -> list[Item]:
        return [{spec.resolution: square(_picture(each), spec.resolution or 0, resize)} for each in inputs]

    def made_up_item(self, spec: InputSpec) -> Item:
        return {spec.resolution: np.zeros((3, spec.resolution or 0, spec.resolution or 0), np.uint8)}

    def shown(self, item: Item, spec: InputSpec) -> dict[str, bytes]:
        image = Image.fromarray(item[spec.resolution].transpose(1, 2, 0))
        stream = io.BytesIO()
        image.thumbnail((_SHOWN_SIDE, _SHOWN_SIDE))
        kind = "png" if image.width <= 64 else "jpeg"
        image.save(stream, kind, quality=80)
        return {"image": stream.getvalue()}


def _picture(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        return to_rgb(image.copy())
    if isinstance(image, str | os.PathLike):
        with Path(image).open("rb") as file:
            return decode(file)
    if isinstance(image, Tensor) and image.dtype == torch.uint8 and image.ndim == 3 and len(image) == 3:
        return Image.fromarray(image.permute(1, 2, 0).cpu().numpy())
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,):
        return Image.fromarray(image)
    if isinstance(image, Tensor | np.ndarray):
        found = f"{image.dtype} {list(image.shape)}"
    else:
        found = type(image).__name__
    raise ConfigError(
        f"Give a picture as a path, a Pillow image, a uint8 tensor [3, height, width] or a uint8 array "
        f"[height, width, 3], not {found}."
    )
