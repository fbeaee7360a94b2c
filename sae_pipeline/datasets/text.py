"""Text to windows of tokens, and prompt files to lines."""

import io
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sae_pipeline.config.datasets import PromptDataset, TextDataset
from sae_pipeline.datasets.chunks import Item
from sae_pipeline.datasets.documents import documents
from sae_pipeline.datasets.maker import BadFileError, Maker, Piece
from sae_pipeline.datasets.passages import cut_passages, shortest_passage
from sae_pipeline.errors import ConfigError
from sae_pipeline.pretrained import Pretrained, Template, vocabulary_digest
from sae_pipeline.store.listing import ListedFile
from sae_pipeline.store.units import unit_id


class TextMaker(Maker):
    def __init__(self, config: TextDataset, source: Pretrained, workers: int) -> None:
        self._config, self._source = config, source
        self.batch_pieces = 32 * workers

    @cached_property
    def _tokenizer(self) -> Any:
        return self._source.tokenizer()

    @cached_property
    def _template(self) -> Template:
        template = Template.of(self._tokenizer)
        if template.size >= self._config.context:
            raise ConfigError(f"{self._source.where} adds {template.size} special tokens to a window. Raise `context`.")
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


class PromptMaker(Maker):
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
