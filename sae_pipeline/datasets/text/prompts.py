"""Prompts for a diffusion pipeline: one per line of a text file."""

import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sae_pipeline.config.datasets import PromptDataset
from sae_pipeline.datasets.chunks import Item
from sae_pipeline.datasets.decoder import BadFileError, Decoder, Piece
from sae_pipeline.datasets.modality import InputSpec, Modality
from sae_pipeline.datasets.text.documents import documents
from sae_pipeline.errors import ConfigError
from sae_pipeline.pretrained import Pretrained
from sae_pipeline.store.listing import ListedFile
from sae_pipeline.store.units import unit_id


class Prompts(Modality):
    probe_items = 1

    def decoder(self, config: Any, tokenizer: Pretrained | None, workers: int) -> Decoder:
        return PromptDecoder(config)

    def parse(self, stored: NDArray[np.uint8], sizes: list[int]) -> Item:
        return stored[4:]

    def present(self, item: Item) -> str:
        return bytes(item).decode()

    def collate(self, spec: InputSpec, items: Sequence[Item]) -> tuple[list[str], None]:
        return list(map(self.present, items)), None

    def batch_size(self, spec: InputSpec, on_gpu: bool) -> int:
        return 4

    def from_user(
        self, inputs: list[Any], spec: InputSpec, resize: str, tokenize: Callable[[str], Tensor]
    ) -> list[Item]:
        if not all(isinstance(each, str) for each in inputs):
            raise ConfigError("This SAE was trained on prompts. Give a string, or a list of strings.")
        return [np.frombuffer(prompt.encode(), np.uint8) for prompt in inputs]

    def shown(self, item: Item, spec: InputSpec) -> dict[str, str]:
        return {"prompt": self.present(item)}


class PromptDecoder(Decoder):
    batch_pieces = 1024

    def __init__(self, config: PromptDataset) -> None:
        self._config = config

    def pieces(self, file: ListedFile, path: Path, warnings: list[str]) -> Iterator[Piece]:
        for document in documents(path, self._config.encoding, "text", warnings):
            rest = ""
            for block in document:
                whole_lines, _, rest = (rest + block).rpartition("\n")
                yield from _prompts(whole_lines)
            yield from _prompts(rest)

    def make(self, contents: list[bytes]) -> list[list[Item] | BadFileError]:
        return [[np.frombuffer(content, np.uint8).copy()] for content in contents]


def _prompts(text: str) -> Iterator[Piece]:
    for line in io.StringIO(text):
        if prompt := line.strip().encode():
            yield Piece(unit_id(prompt), prompt, len(prompt))
