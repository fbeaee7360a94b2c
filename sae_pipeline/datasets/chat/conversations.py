"""Records to conversations of at most `context` tokens."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from sae_pipeline.config.datasets import ChatDataset
from sae_pipeline.datasets.chat.messages import FIELDS_BESIDE, BadConversation, Conversation, conversation_of
from sae_pipeline.datasets.chat.template import ChatTemplate, Rendered
from sae_pipeline.datasets.chunks import Item
from sae_pipeline.datasets.decoder import BadFileError, Notes, Piece
from sae_pipeline.datasets.details import TokenFormat
from sae_pipeline.datasets.records.formats import records
from sae_pipeline.datasets.records.record import Fields
from sae_pipeline.datasets.text.tokenizing import TokenDecoder
from sae_pipeline.engine.files.raw_file import RawFile
from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.engine.store.units import id_without_whitespace, unit_id

_FIELDS = ("messages", "conversations", "conversation", "prompt")


def chat_fields(named: str | None) -> Fields:
    return Fields("messages_field", (named,) if named else _FIELDS, FIELDS_BESIDE)


def chat_item(ids: Any, roles: Any, context: int | None = None) -> Item:
    """`length` is over `context` if it was cut. Of a very long one, only a little more than is kept was tokenized."""
    return {"input_ids": ids[:context].copy(), "roles": roles[:context].copy(), "length": np.array([len(ids)], "<i4")}


def _id_of(conversation: Conversation) -> bytes:
    """Conversations with the same words fall on one side of the split."""
    whole = conversation if conversation.tools else conversation.messages
    spoken = "".join(turn["content"] for turn in conversation.messages)
    return unit_id(json.dumps(whole, sort_keys=True, default=str).encode())[:8] + id_without_whitespace(spoken)[8:]


class ChatDecoder(TokenDecoder):
    def __init__(self, config: ChatDataset, tokenizer: Pretrained, workers: int) -> None:
        super().__init__(config.context, tokenizer, workers)
        self._config = config

    @cached_property
    def _chat(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer, self._pretrained.where)

    def pieces(self, file: RawFile, notes: Notes) -> Iterator[Piece]:
        for record in records(file, chat_fields(self._config.messages_field), self._config.encoding, notes):
            try:
                conversation = conversation_of(record.fields, record.field)
                rendered = self._chat.render(*conversation)
            except BadConversation as bad:
                notes.reject(f"in {record.where}, {record.field!r} {bad}", record.size)
                continue
            notes.accept(record.size)
            if notes.records == 1 and all(turn["role"] != "assistant" for turn in conversation.messages):
                notes.warning = notes.warning or f"the conversation in {record.where} has no reply"
            yield Piece(_id_of(conversation), rendered, len(rendered.text), record=record.number)

    def make(self, contents: list[Rendered]) -> list[list[Item] | BadFileError]:
        return [
            [chat_item(*each, self._context)] if len(each[0]) else []
            for each in self._chat.encode(contents, self._context)
        ]

    def token_format(self) -> TokenFormat:
        return super().token_format().model_copy(update={"prefix": [], "suffix": []})
