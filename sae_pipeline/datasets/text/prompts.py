"""Prompts for a diffusion pipeline: one per line of a text file."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.config.datasets import PromptDataset
from sae_pipeline.datasets.chunks import Item
from sae_pipeline.datasets.decoder import BadFileError, Decoder, Notes, Piece
from sae_pipeline.datasets.modality import InputSpec, Modality
from sae_pipeline.datasets.records.encodings import lines
from sae_pipeline.datasets.records.streams import TOO_LONG
from sae_pipeline.datasets.text.documents import documents
from sae_pipeline.engine.files.raw_file import RawFile
from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.engine.store.records import WHOLE_FILE
from sae_pipeline.engine.store.units import unit_id
from sae_pipeline.errors import ConfigError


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

    def from_user(self, inputs: list[Any], spec: InputSpec, resize: str, tokenizer: Callable[[], Any]) -> list[Item]:
        if not all(isinstance(each, str) for each in inputs):
            raise ConfigError("This SAE was trained on prompts. Give a string, or a list of strings.")
        return [np.frombuffer(prompt.encode(), np.uint8) for prompt in inputs]

    def shown(self, item: Item, spec: InputSpec) -> dict[str, str]:
        return {"prompt": self.present(item)}


class PromptDecoder(Decoder):
    batch_pieces = 1024

    def __init__(self, config: PromptDataset) -> None:
        self._config = config

    def pieces(self, file: RawFile, notes: Notes) -> Iterator[Piece]:
        for document, _, _ in documents(file, self._config.encoding, "text", notes, lambda: 0):
            is_from_start = not notes.place
            for number, line in enumerate(lines(document), 1):
                if isinstance(line, int):
                    raise BadFileError(f"line {number} {TOO_LONG}")
                prompt = line.strip().encode()
                if prompt:
                    yield Piece(
                        unit_id(prompt), prompt, len(prompt), record=number - 1 if is_from_start else WHOLE_FILE
                    )

    def make(self, contents: list[bytes]) -> list[list[Item] | BadFileError]:
        return [[np.frombuffer(content, np.uint8).copy()] for content in contents]
