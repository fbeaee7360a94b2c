"""What a user hands to an attached SAE, as items like those of a dataset."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sae_pipeline.datasets.decoding import decode, to_rgb
from sae_pipeline.datasets.images import square
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.subject import Items, ModelSpec


def as_items(inputs: Any, spec: ModelSpec, resize: str, tokenize: Callable[[str], Tensor]) -> Items:
    if isinstance(inputs, Mapping):
        inputs = _unpadded(inputs)
    one = isinstance(inputs, str | Image.Image) or getattr(inputs, "ndim", 0) == (3 if spec.kind == "images" else 1)
    inputs = [inputs] if one or not isinstance(inputs, Iterable) else list(inputs)
    if not inputs:
        raise ConfigError("There is no input. Give at least one text or picture.")
    if spec.kind == "images":
        stored: list[Any] = [{spec.resolution: square(_picture(each), spec.resolution or 0, resize)} for each in inputs]
    elif spec.kind == "prompts":
        if not all(isinstance(each, str) for each in inputs):
            raise ConfigError("This SAE was trained on prompts. Give a string, or a list of strings.")
        stored = [np.frombuffer(prompt.encode(), np.uint8) for prompt in inputs]
    else:
        inputs = [inputs] if isinstance(inputs[0], int) else inputs
        stored = [tokenize(each)[0].cpu().numpy() if isinstance(each, str) else _ids(each, spec) for each in inputs]
        spec = dataclasses.replace(spec, text=spec.text | {"context": max(map(len, stored))})
    return Items.of(spec, stored, list(range(len(stored))))


def _unpadded(encoding: Mapping[Any, Any]) -> Any:
    """From a tokenizer's output."""
    if "input_ids" not in encoding:
        raise ConfigError(f"A mapping needs `input_ids`, and this has {list(encoding)}. Give the texts or pictures.")
    ids, masks = encoding["input_ids"], encoding.get("attention_mask")
    if masks is None or not len(ids) or torch.as_tensor(ids[0]).ndim == 0:
        return ids
    return [torch.as_tensor(row)[torch.as_tensor(mask).bool()] for row, mask in zip(ids, masks, strict=True)]


def _ids(given: Any, spec: ModelSpec) -> np.ndarray:
    ids, size = np.asarray(given.detach().cpu() if isinstance(given, Tensor) else given), spec.text["vocabulary_size"]
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or not len(ids) or not 0 <= ids.min() <= ids.max() < size:
        raise ConfigError(f"This SAE was trained on text. Give strings, or token ids under {size}, not {given!r:.60}.")
    return ids


def _picture(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        return to_rgb(image)
    if isinstance(image, str | os.PathLike):
        with Path(image).open("rb") as file:
            return decode(file)
    if isinstance(image, Tensor) and image.dtype == torch.uint8 and image.ndim == 3 and len(image) == 3:
        return Image.fromarray(image.permute(1, 2, 0).cpu().numpy())
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,):
        return Image.fromarray(image)
    found = f"{image.dtype} {list(image.shape)}" if isinstance(image, Tensor | np.ndarray) else type(image).__name__
    raise ConfigError(
        f"Give a picture as a path, a Pillow image, a uint8 tensor [3, height, width] or a uint8 array "
        f"[height, width, 3], not {found}."
    )
