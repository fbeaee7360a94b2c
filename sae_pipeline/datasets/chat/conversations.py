"""Records to conversations of at most `context` tokens."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from sae_pipeline.config.datasets import ChatDataset
from sae_pipeline.datasets.chat.messages import BadConversation, as_messages
from sae_pipeline.datasets.chat.template import ChatTemplate, Rendered
from sae_pipeline.datasets.chunks import Item
from sae_pipeline.datasets.decoder import BadFileError, Notes, Piece
from sae_pipeline.datasets.files.raw_file import RawFile
from sae_pipeline.datasets.records.formats import records
from sae_pipeline.datasets.records.record import Fields
from sae_pipeline.datasets.text.tokenizing import TokenDecoder
from sae_pipeline.pretrained import Pretrained
from sae_pipeline.store.units import text_id, unit_id

_FIELDS = ("messages", "conversations", "conversation")


def chat_item(ids: Any, roles: Any, context: int | None = None) -> Item:
    """`length` is from before the cut."""
    return {"input_ids": ids[:context].copy(), "roles": roles[:context].copy(), "length": np.array([len(ids)], "<i4")}


class ChatDecoder(TokenDecoder):
    def __init__(self, config: ChatDataset, tokenizer: Pretrained, workers: int) -> None:
        super().__init__(config.context, tokenizer, workers)
        self._config = config

    @cached_property
    def _chat(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer, self._pretrained.where)

    def pieces(self, file: RawFile, notes: Notes) -> Iterator[Piece]:
        named = self._config.messages_field
        for record in records(
            file, Fields("messages_field", (named,) if named else _FIELDS), self._config.encoding, notes
        ):
            try:
                messages = as_messages(record.fields[record.field])
                rendered = self._chat.render(messages)
            except BadConversation as bad:
                notes.reject(f"in {record.where}, {record.field!r} {bad}", record.size)
                continue
            notes.accept(record.size)
            spoken = "".join(turn["content"] for turn in messages).encode()
            unit = unit_id(json.dumps(messages, sort_keys=True, default=str).encode())[:8] + text_id(spoken)[8:]
            yield Piece(unit, rendered, len(rendered.text))

    def make(self, contents: list[Rendered]) -> list[list[Item] | BadFileError]:
        return [[chat_item(*each, self._context)] if len(each[0]) else [] for each in self._chat.encode(contents)]

    def details(self) -> dict[str, Any]:
        return super().details() | {"prefix": [], "suffix": []}
