"""What a user hands to an attached SAE, as items like those of a dataset."""

import dataclasses
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from sae_pipeline.datasets.chat.modality import prompt_ids
from sae_pipeline.datasets.text.modality import framed_ids
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.adapter import Items, ModelSpec
from sae_pipeline.models.long_texts import as_embedded
from sae_pipeline.models.tokens import read_token


def as_items(inputs: Any, spec: ModelSpec, resize: str, tokenizer: Callable[[], Any], asks: bool = False) -> Items:
    """One batch. `asks` ends a chat with the opening of the assistant's turn, if that is due."""
    spec, items = each_item(inputs, spec, resize, tokenizer, asks)
    return batch_of(spec, items, list(range(len(items))))


def batch_of(spec: ModelSpec, items: Sequence[Any], seeds: list[int]) -> Items:
    """It is padded to its longest item, whatever the context."""
    spec = dataclasses.replace(spec, text=spec.text | {"context": max(map(spec.modality.length, items))})
    return Items.of(spec, items, seeds)


def each_item(
    inputs: Any, spec: ModelSpec, resize: str, tokenizer: Callable[[], Any], asks: bool = False
) -> tuple[ModelSpec, list[Any]]:
    """The items, and the spec of their kind, since a model of text also takes chats."""
    inputs = _listed(inputs)
    if spec.modality.has_tokens and _is_chat(inputs) and asks:
        inputs = as_prompt(inputs, spec, tokenizer())
    elif spec.modality.has_tokens and (_is_chat(inputs) or (isinstance(inputs, list) and any(map(_is_chat, inputs)))):
        spec = dataclasses.replace(spec, kind="chat")
    if isinstance(inputs, Mapping):
        inputs = _unpadded(inputs)
    modality = spec.modality
    one = isinstance(inputs, str | Image.Image) or getattr(inputs, "ndim", 0) == modality.input_dimensions
    inputs = [inputs] if one or not isinstance(inputs, Iterable) else list(inputs)
    if not inputs:
        raise ConfigError("There is no input. Give at least one text or picture.")
    if spec.text.get("unframed"):
        if any(isinstance(each, str) and not each for each in inputs):
            raise ConfigError(
                "A text is empty, and this SAE takes no start token, so it has no position. Leave it out."
            )
        inputs = [as_prompt(each, spec, tokenizer()) if isinstance(each, str) else each for each in inputs]
    items = modality.from_user(inputs, spec, resize, tokenizer)
    return spec, as_embedded(spec, items, tokenizer) if spec.takes_documents else items


def _listed(inputs: Any) -> Any:
    """A column of texts, such as a pandas Series, has one dimension, as one row of token ids does."""
    if hasattr(inputs, "to_pylist"):
        column = inputs.to_pylist()
    elif getattr(inputs, "ndim", None) == 1 and getattr(inputs.dtype, "kind", "i") not in "iu":
        column = inputs.tolist()
    else:
        return inputs
    for at, value in enumerate(column):
        if not isinstance(value, Iterable | Image.Image | os.PathLike | int):
            raise ConfigError(f"Entry {at} of the column is {value!r}, and no input. Drop it, or use `fillna('')`.")
    return column


def _is_chat(given: Any) -> bool:
    return isinstance(given, list) and bool(given) and isinstance(given[0], Mapping)


def as_prompt(text: Any, spec: ModelSpec, tokenizer: Any) -> np.ndarray:
    if _is_chat(text):
        return prompt_ids(tokenizer, text)
    if not isinstance(text, str):
        raise ConfigError(
            f"token_ids takes one string or chat, not {type(text).__name__}. Pad several with `tokenizer`."
        )
    if spec.text.get("unframed"):
        return np.array(tokenizer(text, add_special_tokens=False)["input_ids"], np.int32)
    return framed_ids(tokenizer, text, spec)


def as_token(token: str | int, tokenizer: Any) -> int:
    if not isinstance(token, str):
        if not 0 <= operator.index(token) < len(tokenizer):
            raise ConfigError(f"Token ids are from 0 to {len(tokenizer) - 1}, and {token} is not in that.")
        return int(token)
    # After other text, since some tokenizers put a space in front of the first word.
    before, ids = (tokenizer(text, add_special_tokens=False)["input_ids"] for text in ("=", f"={token}"))
    if ids[: len(before)] == before:
        ids = ids[len(before) :]
    else:
        ids = tokenizer(token, add_special_tokens=False)["input_ids"]
    if len(ids) != 1:
        pieces = ", ".join(f"{read_token(tokenizer, each)!r} ({each})" for each in ids)
        raise ConfigError(f"{token!r} is {len(ids)} tokens: {pieces}. Give one token, or in Python its id.")
    return int(ids[0])


def _unpadded(encoding: Mapping[Any, Any]) -> Any:
    """From a tokenizer's output."""
    if "input_ids" not in encoding:
        raise ConfigError(f"A mapping needs `input_ids`, and this has {list(encoding)}. Give the texts or pictures.")
    ids = encoding["input_ids"]
    masks = encoding.get("attention_mask")
    if masks is None or not len(ids) or torch.as_tensor(ids[0]).ndim == 0:
        return ids
    return [torch.as_tensor(row)[torch.as_tensor(mask).bool()] for row, mask in zip(ids, masks, strict=True)]
