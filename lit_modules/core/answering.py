"""Answering conversations: their prompts, and the token at which an answer stops."""

from collections.abc import Mapping, Sequence
from typing import Any

from relit.runtime.errors import RelitError
from relit.runtime.seeds import derive
from relit.tasks.chat_format import ChatFormat
from relit.tasks.conversations import checked_messages, checked_tools

from .continuation import Continuation


def chat_prompts(
    form: ChatFormat, conversations: Sequence[Any], tools: Any, seed: int
) -> list[Continuation]:
    prompts, tools = [], checked_tools(tools)
    for at, turns in enumerate(conversations):
        try:
            messages = checked_messages(turns)
            if messages[-1]["role"] == "assistant":
                raise RelitError("it ends with the assistant's turn, so there is nothing to answer")
            ids = form.prompt(messages, tools)
        except RelitError as error:
            raise RelitError(f"conversation {at + 1}: {error}") from None
        prompts.append(Continuation(ids, derive(seed, at), messages=messages))
    return prompts


def stop_ids(
    model: Any, settings: Mapping[str, Any], tokenizer: Any, end_of_turn: int
) -> list[int]:
    """The end-of-turn token, after the end tokens that generation would stop at anyway."""
    own = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    choices = (settings.get("eos_token_id"), own, getattr(tokenizer, "eos_token_id", None))
    ends: Any = next((choice for choice in choices if choice is not None), [])
    return list(dict.fromkeys([*([ends] if isinstance(ends, int) else ends), end_of_turn]))
