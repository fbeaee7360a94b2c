"""Windows of tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sae_pipeline.datasets.chunks import Item
from sae_pipeline.datasets.decoder import Decoder
from sae_pipeline.datasets.details import TokenCount, TokenFormat
from sae_pipeline.datasets.modality import InputSpec, Modality
from sae_pipeline.datasets.text.windows import TextDecoder
from sae_pipeline.engine.hub.id_tokenizer import knows_only_ids
from sae_pipeline.engine.hub.pretrained import Pretrained, Template
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.errors import ConfigError

_FEWEST_BYTES_PER_TOKEN = 3


class Text(Modality):
    has_tokens = is_running_text = True
    counted = "tokens"
    sampled_bytes_multiple = 1
    precision_items = batches_per_group = 8

    def decoder(self, config: Any, tokenizer: Pretrained | None, workers: int) -> Decoder:
        assert tokenizer is not None
        return TextDecoder(config, tokenizer, workers)

    def parse(self, stored: NDArray[np.uint8], sizes: list[int]) -> Item:
        return stored[4:].view("<i4")

    def present(self, item: Item) -> Tensor:
        return torch.from_numpy(item.astype(np.int64))

    def length(self, item: Item) -> int:
        return len(item)

    def sizes(self, stored_bytes: NDArray[np.int64]) -> NDArray[np.int64]:
        return stored_bytes // 4 - 1

    def most_in(self, raw_bytes: int) -> float:
        return raw_bytes / _FEWEST_BYTES_PER_TOKEN

    def text_facts(self, dataset: Artifact) -> dict[str, Any]:
        return TokenFormat.of(dataset).stored() | {
            "tokenizer": TokenCount.of(dataset).tokenizer,
            "tokenizer_identity": dataset.manifest.inputs["tokenizer"],
        }

    def made_up_text_facts(self, context: int) -> dict[str, Any]:
        return {"context": context, "pad_id": 0, "special_ids": []}

    def collate(self, spec: InputSpec, items: Sequence[Item]) -> tuple[Tensor, Tensor]:
        lengths = [len(item) for item in items]
        if "padding" in spec.config.keep:
            width = max(spec.text["context"], *lengths)
        else:
            width = max(lengths)
        ids = np.full((len(items), max(width, spec.text.get("pad_to", 0))), spec.text["pad_id"], np.int64)
        for row, item in zip(ids, items, strict=True):
            row[: len(item)] = item
        return torch.from_numpy(ids), torch.tensor(lengths)

    def batch_size(self, spec: InputSpec, on_gpu: bool) -> int:
        return max(1, (16384 if on_gpu else 2048) // int(spec.text["context"]))

    def from_user(self, inputs: list[Any], spec: InputSpec, resize: str, tokenizer: Callable[[], Any]) -> list[Item]:
        inputs = [inputs] if isinstance(inputs[0], int) else inputs
        return [framed_ids(tokenizer(), each, spec) if isinstance(each, str) else _ids(each, spec) for each in inputs]


def framed_ids(tokenizer: Any, text: str, spec: InputSpec) -> NDArray[np.int32]:
    """With the start token that the SAE was trained with."""
    if knows_only_ids(tokenizer):
        return _ids([int(word) if word.isdecimal() else word for word in text.split()], spec).astype(np.int32)
    template = Template.of(tokenizer, next(iter(spec.text.get("prefix", ())), None))
    ids = template.unframed(np.array(tokenizer(text, add_special_tokens=False)["input_ids"], np.int32))
    return np.array([*template.prefix, *ids, *template.suffix], np.int32)


def _ids(given: Any, spec: InputSpec) -> np.ndarray:
    ids = np.asarray(given.detach().cpu() if isinstance(given, Tensor) else given)
    size = spec.text["vocabulary_size"]
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or not len(ids) or not 0 <= ids.min() <= ids.max() < size:
        raise ConfigError(f"This SAE was trained on text. Give strings, or token ids under {size}, not {given!r:.60}.")
    return ids
