"""Applying a tokenizer's chat template, and finding which turn each token belongs to.

Few templates mark their turns. So the template is also applied to placeholders, which shows the text that it puts
between the turns, and that text is then found in the real conversation.
"""

import json
import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.config.activations import ROLES
from sae_pipeline.datasets.chat.messages import THOUGHT_KEYS, BadConversation, Message, with_arguments
from sae_pipeline.engine.hub.pretrained import Template
from sae_pipeline.errors import ConfigError, first_line

_PLACEHOLDER = re.compile("\ue000(\\d+)\ue001")
_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_TODAY = datetime(2024, 7, 26)
"""For templates that print the date, which would change the tokens every day."""
_THOUGHT_TAG = re.compile(r"(\s*</?think>\s*)")
_CHARACTERS_PER_TOKEN = 8
_SPARE_TOKENS = 64
"""The last tokens before a cut may differ from those of the whole text, so some are to spare."""
Span = tuple[int, int, int]
"""A start and an end in the text, and the role that is spoken there."""


class Rendered(NamedTuple):
    text: str
    spans: list[Span]


class _Passage(NamedTuple):
    """A turn's content, its reasoning, or a part of its content between thought tags."""

    text: str
    role: int
    is_thought: bool = False
    """It stood between the tags in the turn's own content."""


class _NotFound(BadConversation):
    pass


def _placeholder(number: int) -> str:
    return f"\ue000{number}\ue001"


def _marked(messages: list[Message], splits_thoughts: bool) -> tuple[list[Message], list[_Passage]]:
    """The turns with a placeholder for each passage, and the passages by their numbers."""
    passages: list[_Passage] = []

    def mark(text: str, turn: Message, is_thought: bool = False) -> str:
        passages.append(_Passage(text, ROLES.index(turn["role"]), is_thought))
        return _placeholder(len(passages) - 1) if text else ""

    marked = []
    for turn in messages:
        own = {key: mark(turn[key], turn) for key in THOUGHT_KEYS if isinstance(turn.get(key), str)}
        if splits_thoughts:
            parts = _THOUGHT_TAG.split(turn["content"])
        else:
            parts = [turn["content"]]
        for at in range(0, len(parts), 2):
            parts[at] = mark(parts[at], turn, is_thought="</think>" in "".join(parts[at + 1 : at + 2]))
        marked.append(turn | own | {"content": "".join(parts)})
    return marked, passages


def _with_tags(text: str, start: int, end: int, role: int) -> Span:
    """The speaker wrote the tags around a thought too."""
    opening = re.search(r"<think>\s*\Z", text[max(start - 32, 0) : start])
    closing = _THOUGHT_TAG.match(text, end)
    return start - (len(opening[0]) if opening else 0), closing.end() if closing else end, role


def _prints_as_given(text: str, messages: list[Message]) -> bool:
    """Whether arguments that are JSON text stand in it as they are, and have not been quoted once more."""
    calls = (call for turn in messages for call in turn.get("tool_calls", ()) if isinstance(call, dict))
    functions = (call.get("function", call) for call in calls)
    arguments = (function.get("arguments") for function in functions if isinstance(function, dict))
    return all(each in text and json.dumps(each) not in text for each in arguments if isinstance(each, str))


class ChatTemplate:
    def __init__(self, tokenizer: Any, where: str) -> None:
        if not tokenizer.chat_template or not tokenizer.is_fast:
            lack = "gives no offsets for its tokens" if tokenizer.chat_template else "has no chat template"
            raise ConfigError(f"{where}: {tokenizer.name_or_path} {lack}. Set `tokenizer` to a chat model's.")
        self._tokenizer = tokenizer
        self._special = set(Template.of(tokenizer).special_ids)
        self._source = _DATE.sub(lambda call: json.dumps(_TODAY.strftime(call[2])), tokenizer.get_chat_template())
        self._frame = lru_cache(256)(lambda marked: _PLACEHOLDER.split(self._apply(*json.loads(marked))))
        self._needs_parts = False
        if not self._shows_plain_turns():
            self._needs_parts = True
            self._needs_parts = self._shows_plain_turns()

    def _shows_plain_turns(self) -> bool:
        """Some templates of multimodal models read only typed parts, and print nothing for a string."""
        turns = [{"role": role, "content": _placeholder(at)} for at, role in enumerate(("user", "assistant"))]
        try:
            return len(_PLACEHOLDER.findall(self._apply(turns, None))) >= len(turns)
        except BadConversation:
            return False

    def _apply(self, messages: list[Message], tools: list[Any] | None, asks: bool = False) -> str:
        options = {"add_generation_prompt": asks, "chat_template": self._source, "tools": tools}
        if self._needs_parts:
            messages = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:  # a template is a program
            raise BadConversation(f"is refused by the chat template ({first_line(error)})") from None

    def render(self, messages: list[Message], tools: list[Any] | None = None, *, asks: bool = False) -> Rendered:
        """`asks` ends it with the opening of the assistant's turn."""
        messages, text = self._with_fitting_arguments(messages, tools, asks)
        try:
            return Rendered(text, self._spans(text, messages, tools, splits_thoughts=False))
        except _NotFound:  # the template has set a thought in its own whitespace
            return Rendered(text, self._spans(text, messages, tools, splits_thoughts=True))

    def _with_fitting_arguments(
        self, messages: list[Message], tools: list[Any] | None, asks: bool
    ) -> tuple[list[Message], str]:
        """The turns with their tool calls' arguments in the form that the template takes, and its text of them."""
        if not any("tool_calls" in turn for turn in messages):
            return messages, self._apply(messages, tools, asks)
        parsed = with_arguments(messages, as_text=False)
        with suppress(BadConversation):
            text = self._apply(messages, tools, asks)
            if _prints_as_given(text, messages):
                return messages, text
        with suppress(BadConversation):
            return parsed, self._apply(parsed, tools, asks)
        as_text = with_arguments(messages, as_text=True)
        return as_text, self._apply(as_text, tools, asks)

    def _spans(
        self, text: str, messages: list[Message], tools: list[Any] | None, *, splits_thoughts: bool
    ) -> list[Span]:
        marked, passages = _marked(messages, splits_thoughts)
        frame = self._frame(json.dumps([marked, tools], default=str))
        spans = []
        cursor = 0
        for before, number, after in zip(frame[::2], frame[1::2], frame[2::2], strict=False):
            passage = passages[int(number)]
            body = passage.text.strip()
            found = text.find(before, cursor)
            start = found + len(before) if found >= 0 else text.find(body, cursor)
            if start < 0:
                raise _NotFound("has a turn that cannot be found in what the chat template makes of it")
            # The template may trim a turn or rewrite it, and a turn may quote the template's own text.
            intact = text.find(body, start, start + len(passage.text))
            end = intact + len(body) if intact >= 0 else start
            cursor = max(end, text.find(after, end)) if after or intact >= 0 else len(text)
            spans.append(
                _with_tags(text, start, cursor, passage.role) if passage.is_thought else (start, cursor, passage.role)
            )
        return spans

    def encode(
        self, conversations: list[Rendered], enough: int | None = None
    ) -> list[tuple[NDArray[np.int32], NDArray[np.uint8]]]:
        """Token ids with one BOS where the tokenizer has any, and their roles.

        A long conversation is tokenized only until it has given more than `enough` tokens.
        """
        most = enough and _CHARACTERS_PER_TOKEN * (enough + _SPARE_TOKENS)
        encoded = self._encode_starts(conversations, most)
        for number, rendered in enumerate(conversations):
            length = most
            while (
                enough and length and length < len(rendered.text) and len(encoded[number][0]) < enough + _SPARE_TOKENS
            ):
                length *= 4
                (encoded[number],) = self._encode_starts([rendered], length)
        return encoded

    def _encode_starts(
        self, conversations: list[Rendered], length: int | None
    ) -> list[tuple[NDArray[np.int32], NDArray[np.uint8]]]:
        options = {"return_offsets_mapping": True, "return_attention_mask": False, "verbose": False}
        encoded = self._tokenizer([each.text[:length] for each in conversations], add_special_tokens=False, **options)
        return list(map(self._with_roles, conversations, encoded["input_ids"], encoded["offset_mapping"]))

    def _with_roles(
        self, rendered: Rendered, ids: list[int], offsets: list[tuple[int, int]]
    ) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
        roles = np.zeros(len(ids), np.uint8)
        starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
        for start, end, role in rendered.spans:
            first = np.searchsorted(ends, start, "right")
            last = int(np.searchsorted(starts, end))
            closed = last < len(ids) and ids[last] in self._special and starts[last] == end
            roles[first : last + closed] = role  # the token that ends a turn is the speaker's
        bos = self._tokenizer.bos_token_id
        if bos is not None:
            own = next((at for at, token in enumerate(ids) if token != bos), len(ids))
            ids = [bos, *ids[own:]]
            roles = np.insert(roles[own:], 0, 0)
        return np.array(ids, np.int32), roles
