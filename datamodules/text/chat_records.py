"""The three kinds of chat record, each read as messages and tools."""

import json
from typing import Any

import numpy as np

from relit.runtime.errors import RelitError
from relit.tasks.conversations import Message, checked_messages, checked_tools, is_scored

from ..pipeline.checking import as_text, is_blank, list_from_cell, required
from ..sources.class_labels import Unlabelled

FIELDS = ("messages", "conversations", "prompt", "completion", "system", "tools")


def parse(record: dict[str, Any], labelled: bool) -> dict[str, str] | None:
    """The result is JSON text, as turns differ in their fields and a column has one type."""
    if labelled and is_blank(record, FIELDS):
        return None
    messages = checked_messages(_with_system(record, _turns(record, labelled)))
    if labelled and not any(map(is_scored, messages)):
        raise RelitError("it has no assistant turn to learn from")
    chat = {"messages": messages, "tools": checked_tools(record.get("tools"))}
    return {"chat": as_text(json.dumps(chat, ensure_ascii=False, default=_plain), "it")}


def _turns(record: dict[str, Any], labelled: bool) -> Any:
    for name in ("messages", "conversations"):
        if _is_given(record.get(name)):
            return list_from_cell(record[name])
    prompt, completion = record.get("prompt"), record.get("completion")
    if prompt is None or (labelled and completion is None):
        present = ", ".join(str(key) for key in record if _is_given(record[key])) or "none"
        raise RelitError(
            "it needs the field 'messages', 'conversations', or 'prompt' with 'completion' "
            f"(it has: {present}); `columns` can rename a field"
        )
    # The answers within a prompt are examples for the model, and no targets.
    context = [
        message | {"weight": 0} if is_scored(message) else message
        for message in checked_messages(_as_turns(prompt, "user"))
    ]
    if labelled:
        required(record, "completion")  # It skips a record whose `ClassLabel` is -1.
    has_answer = labelled or (_is_given(completion) and not isinstance(completion, Unlabelled))
    return context + (_as_turns(completion, "assistant") if has_answer else [])


def _as_turns(value: Any, role: str) -> list[Any]:
    """A text may well be a JSON list, so it stands for turns only if its items have roles."""
    turns = list_from_cell(value)
    is_list = isinstance(turns, list | tuple | np.ndarray) and len(turns)
    if is_list and all(isinstance(t, dict) and ("role" in t or "from" in t) for t in turns):
        return list(turns)
    return [{"role": role, "content": value}]


def _with_system(record: dict[str, Any], turns: Any) -> Any:
    if not _is_given(record.get("system")) or not isinstance(turns, list | tuple | np.ndarray):
        return turns
    system: Message = {"role": "system", "content": record["system"]}
    messages = checked_messages([system, *turns])
    if len(messages) == 1 or messages[1]["role"] != "system":
        return messages
    if messages[1]["content"].strip() != messages[0]["content"].strip():
        raise RelitError("its field 'system' and its system turn differ; keep one of them")
    return messages[1:]


def _is_given(value: Any) -> bool:
    """A table has no other way to leave a field out than an empty cell."""
    return bool(value.strip()) if isinstance(value, str) else value is not None


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
