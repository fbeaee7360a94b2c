"""Conversations: windows of tokens that also know their roles."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sae_pipeline.config.activations import ROLES
from sae_pipeline.datasets.chat.conversations import ChatDecoder, chat_item
from sae_pipeline.datasets.chat.messages import BadConversation, as_messages
from sae_pipeline.datasets.chat.template import ChatTemplate
from sae_pipeline.datasets.chunks import Item
from sae_pipeline.datasets.decoder import Decoder
from sae_pipeline.datasets.details import CutConversations
from sae_pipeline.datasets.modality import InputSpec
from sae_pipeline.datasets.text.modality import Text
from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.engine.store.details import Details
from sae_pipeline.errors import ConfigError

ANY_ROLE = 255
"""Of tokens that a user gives as plain text or ids."""
_HEADER = 12
_LENGTH = 4


class Chat(Text):
    version = "3"
    is_running_text = False

    def decoder(self, config: Any, tokenizer: Pretrained | None, workers: int) -> Decoder:
        assert tokenizer is not None
        return ChatDecoder(config, tokenizer, workers)

    def parse(self, stored: NDArray[np.uint8], sizes: list[int]) -> Item:
        ids, roles, length = np.split(stored[_HEADER:], np.cumsum(stored[:8].view("<u4")))
        return {"input_ids": ids.copy().view("<i4"), "roles": roles, "length": length.copy().view("<i4")}

    def token_ids(self, item: Item) -> NDArray[np.int32]:
        return np.asarray(item["input_ids"])

    def tokens_at(self, item: Item, places: NDArray[np.int64]) -> Item:
        return chat_item(item["input_ids"][places], item["roles"][places])

    def present(self, item: Item) -> Tensor:
        return super().present(item["input_ids"])

    def length(self, item: Item) -> int:
        return len(item["input_ids"])

    def sizes(self, stored_bytes: NDArray[np.int64]) -> NDArray[np.int64]:
        return (stored_bytes - _HEADER - _LENGTH) // 5

    def collate(self, spec: InputSpec, items: Sequence[Item]) -> tuple[Tensor, Tensor]:
        return super().collate(spec, [item["input_ids"] for item in items])

    def roles(self, items: Sequence[Item], width: int) -> Tensor:
        padded = [
            np.pad(each, (0, width - len(each)), constant_values=ANY_ROLE) for each in (i["roles"] for i in items)
        ]
        return torch.from_numpy(np.stack(padded))

    def from_user(self, inputs: list[Any], spec: InputSpec, resize: str, tokenizer: Callable[[], Any]) -> list[Item]:
        inputs = [inputs] if isinstance(inputs[0], Mapping) else inputs
        if not (isinstance(inputs[0], list) and inputs[0] and isinstance(inputs[0][0], Mapping)):
            plain = super().from_user(inputs, spec, resize, tokenizer)
            return [chat_item(ids, np.full(len(ids), ANY_ROLE, np.uint8)) for ids in plain]
        return _given(tokenizer(), inputs)

    def made_up_item(self, spec: InputSpec) -> Item:
        ids = super().made_up_item(spec)
        return chat_item(ids, np.full(len(ids), ANY_ROLE, np.uint8))

    def shown(self, item: Item, spec: InputSpec) -> dict[str, Any]:
        """Where each turn begins. The template's own tokens are shown as they are."""
        firsts = np.flatnonzero(np.diff(item["roles"], prepend=np.uint8(0)))
        return {"roles": [{"start": int(at), "role": ROLES[item["roles"][at]]} for at in firsts]}

    def summary(self, items_at_limit: Iterable[Item], context: int) -> tuple[Details, list[str]]:
        cut = sum(int(item["length"][0]) > context for item in items_at_limit)
        warning = f"{cut:,} conversations were cut at {context:,} tokens. Raise `context` to keep more of them."
        return CutConversations(cut=cut), [warning] if cut else []


def _given(tokenizer: Any, conversations: list[Any], asks: bool = False) -> list[Item]:
    template = ChatTemplate(tokenizer, "The SAE's tokenizer")
    try:
        turns = list(map(as_messages, conversations))
        rendered = [template.render(each, asks=asks and each[-1]["role"] != "assistant") for each in turns]
    except BadConversation as bad:
        raise ConfigError(f"A conversation {bad}. Give turns such as {{'role': 'user', 'content': 'Hi'}}.") from None
    return [chat_item(*each) for each in template.encode(rendered)]


def prompt_ids(tokenizer: Any, turns: list[Any]) -> NDArray[np.int32]:
    """With the opening of the assistant's turn, if that is due."""
    return np.asarray(_given(tokenizer, [turns], asks=True)[0]["input_ids"])
