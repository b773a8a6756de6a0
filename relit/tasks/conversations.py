"""Conversations as users write them, checked and put in the form that chat templates read."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from relit.runtime.errors import RelitError

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_NAMES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "function": "tool",
    "ipython": "tool",
    "observation": "tool",
}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}


def checked_messages(turns: Any) -> list[Message]:
    """Each turn gets a standard `role` and a text as `content`, and keeps its other fields."""
    if not isinstance(turns, list | tuple | np.ndarray) or not len(turns):
        raise RelitError(f"a conversation must be a list of turns, not {turns!r:.60}")
    messages = []
    for number, turn in enumerate(turns, 1):
        try:
            messages.append(_message(turn))
        except RelitError as error:
            raise RelitError(f"turn {number}: {error}") from None
    if messages[0]["role"] == "assistant":
        raise RelitError("turn 1 is the assistant's, so nothing prompts it")
    return messages


def checked_tools(tools: Any) -> list[dict[str, Any]] | None:
    if tools is None or (isinstance(tools, str) and not tools.strip()):
        return None
    return _objects(tools, "tools") or None


def is_scored(message: Message) -> bool:
    """OpenAI's format marks an answer that is only context with a `weight` of 0."""
    return message["role"] == "assistant" and message.get("weight") != 0


def answer_ends(messages: list[Message]) -> list[int]:
    """For each scored answer, the number of turns up to and including it."""
    return [number for number, message in enumerate(messages, 1) if is_scored(message)]


def _message(turn: Any) -> Message:
    if not isinstance(turn, Mapping):
        raise RelitError(f"it must have a role and a content, but is {turn!r:.60}")
    # Parquet gives every turn the fields of all turns, and fills them with nulls.
    message = {_SHAREGPT_KEYS.get(k, k): v for k, v in turn.items() if v is not None}
    named = str(message.get("role")).lower()
    role = _OTHER_NAMES.get(named, named)
    if role not in _ROLES:
        raise RelitError(f"its role is {message.get('role')!r:.40}, not one of {', '.join(_ROLES)}")
    calls = message.pop("tool_calls", [])
    if named == "function_call":
        calls = message.pop("content", None)
    if calls := _objects(calls, "its tool calls"):
        message["tool_calls"] = list(map(_tool_call, calls))
    elif "content" not in message:
        raise RelitError("it has no content")
    content = _text(message.get("content", ""))
    if role == "assistant" and not (content.strip() or calls):
        raise RelitError("the assistant's answer is empty")
    if message.get("weight", 1) not in (0, 1):
        raise RelitError(f"its weight must be 0 or 1, not {message['weight']!r:.40}")
    return {str(key): value for key, value in message.items()} | {"role": role, "content": content}


def _text(content: Any) -> str:
    if isinstance(content, str | int) and not isinstance(content, bool):
        return str(content)  # JSON writers leave a whole number unquoted.
    if isinstance(content, list | tuple | np.ndarray):
        parts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
        if len(texts := [part for part in parts if isinstance(part, str)]) == len(parts):
            return "".join(texts)
    raise RelitError(f"its content must be text, or parts that are all text, not {content!r:.60}")


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise RelitError(f"its tool call has no name: {call!r:.60}")
    # APIs send the arguments as JSON text, which a template would quote a second time.
    arguments = _decoded(function.get("arguments") or {}, "its tool call's arguments")
    outer = {} if function is call else call
    return {"type": "function", **outer, "function": {**function, "arguments": arguments}}


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    value = _decoded(value, name)
    items = list(value) if isinstance(value, list | tuple | np.ndarray) else [value]
    if not all(isinstance(item, Mapping) for item in items):
        raise RelitError(f"{name} must be a list of JSON objects, not {value!r:.60}")
    return [{k: v for k, v in item.items() if v is not None} for item in items]


def _decoded(value: Any, name: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise RelitError(f"{name} are not valid JSON: {value!r:.60}") from None
