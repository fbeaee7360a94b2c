"""Turns as data sets publish them, to the form that chat templates take."""

import json
from typing import Any

from sae_pipeline.datasets.records.encodings import without_marks

Message = dict[str, Any]
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "bard", "bing", "function_call"),
    "tool": ("tool", "function", "ipython", "observation"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_TEMPLATE_KEYS = ("name", "tool_calls", "tool_call_id", "reasoning_content", "thinking")


class BadConversation(ValueError):
    """The message follows the record's place in its file."""


def as_messages(turns: Any) -> list[Message]:
    """From `role` and `content`, or ShareGPT's `from` and `value`."""
    if isinstance(turns, str):  # as a spreadsheet holds them
        try:
            turns = json.loads(turns)
        except (ValueError, RecursionError):
            raise BadConversation("holds text, not a list of turns") from None
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise BadConversation("holds no list of turns, each with a role and its content")
    return list(map(_message, turns))


def _message(turn: dict[str, Any]) -> Message:
    name = turn.get("role") or turn.get("from")
    if (role := _ROLE_OF.get(str(name).lower())) is None:
        raise BadConversation(f"has a turn with the role {name!r}, which is none of {', '.join(_ROLES)}")
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("text") is not None for part in content):
        content = "".join(str(part["text"]) for part in content)
    if content is None and turn.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise BadConversation("has a turn whose content is not text")
    content = without_marks(content).encode("utf-8", "ignore").decode()
    return {"role": role, "content": content} | {key: turn[key] for key in _TEMPLATE_KEYS if turn.get(key)}
