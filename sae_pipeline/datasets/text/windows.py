"""Text to windows of tokens."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from sae_pipeline.config.datasets import TextDataset
from sae_pipeline.datasets.chunks import Item
from sae_pipeline.datasets.decoder import BadFileError, Decoder, Piece
from sae_pipeline.datasets.text.documents import documents
from sae_pipeline.datasets.text.passages import cut_passages, shortest_passage
from sae_pipeline.errors import ConfigError
from sae_pipeline.pretrained import Pretrained, Template, vocabulary_digest
from sae_pipeline.store.listing import ListedFile
from sae_pipeline.store.units import unit_id


class TextDecoder(Decoder):
    def __init__(self, config: TextDataset, tokenizer: Pretrained, workers: int) -> None:
        os.environ.setdefault("RAYON_NUM_THREADS", str(workers))
        self._config, self._pretrained = config, tokenizer
        self.batch_pieces = 32 * workers

    @cached_property
    def _tokenizer(self) -> Any:
        return self._pretrained.tokenizer()

    @cached_property
    def _template(self) -> Template:
        template = Template.of(self._tokenizer)
        if template.size >= self._config.context:
            raise ConfigError(
                f"{self._pretrained.where} adds {template.size} special tokens to a window. Raise `context`."
            )
        return template

    def pieces(self, file: ListedFile, path: Path, warnings: list[str]) -> Iterator[Piece]:
        shortest = shortest_passage(self._config.context)
        for document in documents(path, self._config.encoding, self._config.text_field, warnings):
            passages = (passage for passage in cut_passages(document, shortest) if not passage.isspace())
            for number, passage in enumerate(passages):
                yield Piece(unit_id(passage), passage, len(passage), number == 0)

    def make(self, contents: list[bytes]) -> list[list[Item] | BadFileError]:
        texts = [content.decode() for content in contents]
        encoded = self._tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, return_token_type_ids=False, verbose=False
        )
        return [self._template.windows(ids, self._config.context) for ids in encoded["input_ids"]]

    def details(self) -> dict[str, Any]:
        tokenizer = self._tokenizer
        return {
            "context": self._config.context,
            "prefix": self._template.prefix,
            "suffix": self._template.suffix,
            "special_ids": self._template.special_ids,
            "pad_id": self._template.pad_id,
            "vocabulary_size": len(tokenizer),
            "vocabulary": vocabulary_digest(tokenizer),
        }
