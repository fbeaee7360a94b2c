"""What a user hands to an attached SAE, as items like those of a dataset."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from PIL import Image

from sae_pipeline.errors import ConfigError
from sae_pipeline.models.adapter import Items, ModelSpec


def as_items(inputs: Any, spec: ModelSpec, resize: str, tokenizer: Callable[[], Any]) -> Items:
    if isinstance(inputs, Mapping):
        inputs = _unpadded(inputs)
    modality = spec.modality
    one = isinstance(inputs, str | Image.Image) or getattr(inputs, "ndim", 0) == modality.input_dimensions
    inputs = [inputs] if one or not isinstance(inputs, Iterable) else list(inputs)
    if not inputs:
        raise ConfigError("There is no input. Give at least one text or picture.")
    items = modality.from_user(inputs, spec, resize, tokenizer)
    spec = dataclasses.replace(spec, text=spec.text | {"context": max(map(modality.length, items))})
    return Items.of(spec, items, list(range(len(items))))


def _unpadded(encoding: Mapping[Any, Any]) -> Any:
    """From a tokenizer's output."""
    if "input_ids" not in encoding:
        raise ConfigError(f"A mapping needs `input_ids`, and this has {list(encoding)}. Give the texts or pictures.")
    ids, masks = encoding["input_ids"], encoding.get("attention_mask")
    if masks is None or not len(ids) or torch.as_tensor(ids[0]).ndim == 0:
        return ids
    return [torch.as_tensor(row)[torch.as_tensor(mask).bool()] for row, mask in zip(ids, masks, strict=True)]
