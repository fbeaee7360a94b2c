"""Applying a tokenizer's chat template, and finding which turn each token belongs to.

Few templates mark their turns. So the template is also applied to placeholders, which shows the text that it puts
between the turns, and that text is then found in the real conversation.
"""

import json
import re
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.config.activations import ROLES
from sae_pipeline.datasets.chat.messages import BadConversation, Message
from sae_pipeline.errors import ConfigError, first_line
from sae_pipeline.pretrained import Template

_PLACEHOLDER = re.compile("\ue000(\\d+)\ue001")
_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_TODAY = datetime(2024, 7, 26)
"""For templates that print the date, which would change the tokens every day."""


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int, int]]
    """Each turn's start and end in the text, and its role."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, where: str) -> None:
        if not tokenizer.chat_template or not tokenizer.is_fast:
            lack = "gives no offsets for its tokens" if tokenizer.chat_template else "has no chat template"
            raise ConfigError(f"{where}: {tokenizer.name_or_path} {lack}. Set `tokenizer` to a chat model's.")
        self._tokenizer, self._special = tokenizer, set(Template.of(tokenizer).special_ids)
        self._source = _DATE.sub(lambda call: json.dumps(_TODAY.strftime(call[2])), tokenizer.get_chat_template())
        self._frame = lru_cache(256)(lambda turns: _PLACEHOLDER.split(self._apply(json.loads(turns))))

    def _apply(self, messages: list[Message], asks: bool = False) -> str:
        options = {"add_generation_prompt": asks, "chat_template": self._source}
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:  # a template is a program
            raise BadConversation(f"is refused by the chat template ({first_line(error)})") from None

    def render(self, messages: list[Message], asks: bool = False) -> Rendered:
        text, spans, cursor = self._apply(messages, asks), [], 0
        marked = [turn | {"content": turn["content"] and f"\ue000{at}\ue001"} for at, turn in enumerate(messages)]
        frame = self._frame(json.dumps(marked, default=str))
        for before, number, after in zip(frame[::2], frame[1::2], frame[2::2], strict=False):
            turn = messages[int(number)]
            body, found = turn["content"].strip(), text.find(before, cursor)
            start = found + len(before) if found >= 0 else text.find(body, cursor)
            if start < 0:
                raise BadConversation("has a turn that cannot be found in what the chat template makes of it")
            # The template may trim a turn or rewrite it, and a turn may quote the template's own text.
            intact = text.find(body, start, start + len(turn["content"]))
            end = intact + len(body) if intact >= 0 else start
            cursor = max(end, text.find(after, end)) if after or intact >= 0 else len(text)
            spans.append((start, cursor, ROLES.index(turn["role"])))
        return Rendered(text, spans)

    def encode(self, conversations: list[Rendered]) -> list[tuple[NDArray[np.int32], NDArray[np.uint8]]]:
        """Token ids with one BOS where the tokenizer has any, and their roles."""
        options = {"return_offsets_mapping": True, "return_attention_mask": False, "verbose": False}
        encoded = self._tokenizer([each.text for each in conversations], add_special_tokens=False, **options)
        return list(map(self._with_roles, conversations, encoded["input_ids"], encoded["offset_mapping"]))

    def _with_roles(
        self, rendered: Rendered, ids: list[int], offsets: list[tuple[int, int]]
    ) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
        roles, (starts, ends) = np.zeros(len(ids), np.uint8), np.array(offsets, np.int64).reshape(-1, 2).T
        for start, end, role in rendered.spans:
            first, last = np.searchsorted(ends, start, "right"), int(np.searchsorted(starts, end))
            closed = last < len(ids) and ids[last] in self._special and starts[last] == end
            roles[first : last + closed] = role  # the token that ends a turn is the speaker's
        if (bos := self._tokenizer.bos_token_id) is not None:
            own = next((at for at, token in enumerate(ids) if token != bos), len(ids))
            ids, roles = [bos, *ids[own:]], np.insert(roles[own:], 0, 0)
        return np.array(ids, np.int32), roles
