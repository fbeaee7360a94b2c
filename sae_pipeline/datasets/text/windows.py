"""Text to windows of tokens."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.config.datasets import TextDataset
from sae_pipeline.datasets.chunks import Item
from sae_pipeline.datasets.decoder import BadFileError, Notes, Piece
from sae_pipeline.datasets.details import TokenFormat
from sae_pipeline.datasets.text.documents import documents
from sae_pipeline.datasets.text.passages import cut_passages, shortest_passage
from sae_pipeline.datasets.text.tokenizing import TokenDecoder
from sae_pipeline.engine.files.raw_file import RawFile
from sae_pipeline.engine.hub.id_tokenizer import knows_only_ids
from sae_pipeline.engine.hub.pretrained import Pretrained, Template
from sae_pipeline.engine.store.units import text_id, unit_id
from sae_pipeline.errors import ConfigError

_WINDOWS_PER_PASSAGE = 32
"""For documents that come as token ids."""
_SPELLING_SAMPLE = "It's 5.30,  Zoë!\nAt 東京 😀"


class TextDecoder(TokenDecoder):
    def __init__(self, config: TextDataset, tokenizer: Pretrained, workers: int) -> None:
        super().__init__(config.context, tokenizer, workers)
        self._config = config
        # Cuts that start apart fall together within a few passages, and this is about twenty.
        self.lead_in = 48 * shortest_passage(config.context)

    @cached_property
    def _template(self) -> Template:
        usual = super()._template
        if self._config.prepend_bos is False:
            return replace(usual, prefix=[], suffix=[])
        return usual

    def token_format(self) -> TokenFormat:
        usual = super().token_format()
        return usual.model_copy(update={"unframed": True}) if self._config.prepend_bos is False else usual

    @cached_property
    def _room(self) -> int:
        size = self._template.size
        if size >= self._context:
            raise ConfigError(f"{self._pretrained.where} adds {size} special tokens to a window. Raise `context`.")
        return self._context - size

    @cached_property
    def _vocabulary_size(self) -> int:
        return len(self._tokenizer)

    def further_inputs(self) -> list[Any]:
        """The start token, where the model's config decides it, and the number of ids where there are only those."""
        if (self._pretrained.cached_json("tokenizer_config.json") or {}).get("bos_token"):
            return []  # without loading the tokenizer, which a rename does not need
        if knows_only_ids(self._tokenizer):
            return [self._vocabulary_size]
        if self._template == Template.of(self._tokenizer):
            return []
        return [self._template.prefix]

    def loses_spelling(self) -> bool:
        if knows_only_ids(self._tokenizer):
            return False
        ids = self._tokenizer(_SPELLING_SAMPLE, add_special_tokens=False)["input_ids"]
        return bool(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip() != _SPELLING_SAMPLE)

    def pieces(self, file: RawFile, notes: Notes) -> Iterator[Piece]:
        config = self._config
        shortest = shortest_passage(self._context)
        found = documents(
            file, config.encoding, config.text_field, notes, lambda: self._vocabulary_size, config.label_field
        )
        for document, label, record in found:
            if isinstance(document, np.ndarray):
                ids = self._template.unframed(document)
                step = _WINDOWS_PER_PASSAGE * self._room
                for start in range(0, len(ids), step):
                    part = ids[start : start + step]
                    unit = unit_id(b"\xff" + part.tobytes())  # no text has \xff
                    yield Piece(unit, part, part.nbytes, start == 0, label, record)
                continue
            passages = (each for each in cut_passages(document, shortest) if not each.isspace())
            for number, passage in enumerate(passages):
                yield Piece(text_id(passage), passage, len(passage), number == 0, label, record)

    def make(self, contents: list[Any]) -> list[list[Item] | BadFileError]:
        encoded = iter(self._encode([content.decode() for content in contents if isinstance(content, bytes)]))
        passages = (next(encoded) if isinstance(content, bytes) else content for content in contents)
        return [self._template.windows(ids, self._room) for ids in passages]

    def _written_ids(self, text: str) -> NDArray[np.int32]:
        words = text.replace(",", " ").split()
        for word in words:
            if not (word.isdecimal() and int(word) < self._vocabulary_size):
                raise ConfigError(
                    f"{self._pretrained.where}: {self._pretrained.name} takes only token ids below "
                    f"{self._vocabulary_size}, and the data has text such as {word[:40]!r}. Name a tokenizer."
                )
        return np.array([int(word) for word in words], np.int32)

    def _encode(self, texts: list[str]) -> Iterator[Any]:
        template = self._template
        tokenizer = self._tokenizer
        if knows_only_ids(tokenizer):
            yield from map(self._written_ids, texts)
            return
        if tokenizer.is_fast:  # it works out no offsets. Making the template has turned truncation and padding off.
            encoded = [
                each.ids for each in tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            ]
        else:
            encoded = [tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"] for text in texts]
        for ids in (np.array(each, np.int32) for each in encoded):
            yield template.unframed(ids)
