"""Turns as data sets publish them, to the form that chat templates take."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from sae_pipeline.datasets.records.encodings import without_marks

Message = dict[str, Any]
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "bard", "bing", "function_call"),
    "tool": ("tool", "function", "ipython", "observation"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
THOUGHT_KEYS = ("reasoning_content", "thinking")
_TEMPLATE_KEYS = ("name", "tool_calls", "tool_call_id", *THOUGHT_KEYS)
_SYSTEM_FIELDS = ("system", "system_prompt")
_REPLY_FIELDS = ("completion", "chosen", "response", "answer", "output")
_REASONING_FIELDS = ("reasoning", *THOUGHT_KEYS)
FIELDS_BESIDE = (*_SYSTEM_FIELDS, *_REPLY_FIELDS, *_REASONING_FIELDS, "prompt", "tools")


class BadConversation(ValueError):
    """The message follows the record's place in its file."""


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None


def conversation_of(record: Mapping[str, Any], field: str) -> Conversation:
    """With what data sets keep beside the list of turns: the prompts, the tools, and the last reply."""
    if field == "prompt":
        messages = _as_turns(record[field], "user")
    else:
        messages = as_messages(record[field])
    if field != "prompt" and record.get("prompt") and messages[0]["role"] == "assistant":
        messages = _as_turns(record["prompt"], "user") + messages
    system = next((record[name] for name in _SYSTEM_FIELDS if record.get(name)), None)
    if system and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": system}))
    reply = next((record[name] for name in _REPLY_FIELDS if record.get(name) and name != field), None)
    if reply and messages[-1]["role"] != "assistant":
        messages += _reply_turns(reply, messages)
        reasoning = next((record[name] for name in _REASONING_FIELDS if record.get(name)), None)
        if isinstance(reasoning, str) and messages[-1]["role"] == "assistant":
            messages[-1].setdefault("reasoning_content", reasoning)
    tools = _from_json(record.get("tools")) or None
    if tools and not isinstance(tools, list):
        raise BadConversation("has `tools` beside it that are no list")
    return Conversation(messages, tools and [_from_json(tool) for tool in tools])


def _reply_turns(reply: Any, before: list[Message]) -> list[Message]:
    """A reply is text, one turn, several, or the whole conversation again."""
    turns = _as_turns(reply, "assistant")
    if before[-1] not in turns:
        return turns
    return turns[turns.index(before[-1]) + 1 :]


def _as_turns(value: Any, role: str) -> list[Message]:
    """From one turn, several, or plain text that this role says."""
    parsed = _from_json(value)
    turns = [parsed] if isinstance(parsed, dict) else parsed
    has_roles = isinstance(turns, list) and turns and all(isinstance(turn, dict) and _role_name(turn) for turn in turns)
    if isinstance(value, str | int | float) and not has_roles:
        return [_message({"role": role, "content": str(value)})]
    return as_messages(turns)


def _role_name(turn: dict[str, Any]) -> Any:
    return turn.get("role") or turn.get("from")


def _from_json(value: Any) -> Any:
    """Sheets, tables and API logs hold nested values as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def with_arguments(messages: list[Message], *, as_text: bool) -> list[Message]:
    """OpenAI logs a tool call's `arguments` as JSON text. Most templates want a mapping, and a few that text."""

    def converted(call: Any) -> Any:
        if isinstance(call, dict) and "function" in call:
            return call | {"function": converted(call["function"])}
        if not isinstance(call, dict) or "arguments" not in call:
            return call
        arguments = call["arguments"] or {}
        if not as_text:
            return call | {"arguments": _from_json(arguments)}
        if isinstance(arguments, str):
            return call
        return call | {"arguments": json.dumps(arguments, ensure_ascii=False)}

    return [
        turn | {"tool_calls": list(map(converted, turn["tool_calls"]))} if "tool_calls" in turn else turn
        for turn in messages
    ]


def as_messages(turns: Any) -> list[Message]:
    """From `role` and `content`, or ShareGPT's `from` and `value`."""
    turns = _from_json(turns)
    if isinstance(turns, str):
        raise BadConversation("holds text, not a list of turns")
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise BadConversation("holds no list of turns, each with a role and its content")
    return list(map(_message, turns))


def _in_todays_form(turn: dict[str, Any]) -> dict[str, Any]:
    """Some logs have the reasoning as a part of the content, and older ones one `function_call`."""
    turn = turn | {"content": turn.get("content", turn.get("value"))}
    if isinstance(turn["content"], list):
        thoughts = [part for part in turn["content"] if isinstance(part, dict) and part.get("type") == "thinking"]
        if thoughts:
            turn["reasoning_content"] = "".join(str(part.get("thinking") or "") for part in thoughts)
            turn["content"] = [part for part in turn["content"] if part not in thoughts]
    if turn.get("function_call") and not turn.get("tool_calls"):
        turn["tool_calls"] = [{"type": "function", "function": _from_json(turn["function_call"])}]
    return turn


def _message(turn: dict[str, Any]) -> Message:
    name = _role_name(turn)
    role = _ROLE_OF.get(str(name).lower())
    if role is None:
        raise BadConversation(f"has a turn with the role {name!r}, which is none of {', '.join(_ROLES)}")
    turn = _in_todays_form(turn)
    content = turn["content"]
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("text") is not None for part in content):
        content = "".join(str(part["text"]) for part in content)
    if role == "tool" and isinstance(content, dict | list):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if content is None and any(turn.get(key) for key in ("tool_calls", *_REASONING_FIELDS)):
        content = ""
    if not isinstance(content, str):
        raise BadConversation("has a turn whose content is not text")
    content = without_marks(content).encode("utf-8", "ignore").decode()
    message = {"role": role, "content": content} | {key: turn[key] for key in _TEMPLATE_KEYS if turn.get(key)}
    if isinstance(turn.get("reasoning"), str) and turn["reasoning"]:  # vLLM's and OpenRouter's name
        message.setdefault("reasoning_content", turn["reasoning"])
    if "tool_calls" in message:
        calls = _from_json(message["tool_calls"])
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    return message
