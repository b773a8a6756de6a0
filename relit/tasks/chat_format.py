"""How a conversation becomes tokens, the same in training and in `chat`.

Stock templates do not mark their answers. An answer is therefore found by rendering twice: it is
what the conversation up to that turn adds to the prompt that would have generated it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from itertools import takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from relit.runtime.errors import RelitError
from relit.tasks.conversations import Message, answer_ends

# This entry of `DataInfo.task` is stored in exports' configs, so its name is a format.
CHAT_FORMAT = "relit_chat_format"

# A template that read the clock would give other tokens after midnight. transformers passes no
# function to a template, so a macro hides its `strftime_now`.
_TODAY = datetime(2025, 1, 1)
_DIRECTIVES = (*"aAbBcdDeFHIjmMpSTwxXyYzZ", "-d", "-m", "-H", "-I")
_REPLACEMENTS = "".join(f"|replace('%{d}', '{_TODAY.strftime(f'%{d}')}')" for d in _DIRECTIVES)
_STOPPED_CLOCK = "{% macro strftime_now(text) %}{{ text" + _REPLACEMENTS + " }}{% endmacro %}\n"
_MOST_CHARACTERS_PER_TOKEN = 64
_MARKER = "Zq7 marker"
_REMEDY = "set data.chat_template to one that does"


class Answer(NamedTuple):
    """One assistant turn, in the text of the conversation up to its end-of-turn token."""

    turn: int
    text: str
    start: int
    # False if generation prompts with more than the turn's own header, as with DeepSeek's <think>.
    follows_prompt: bool


@dataclass
class ChatExample:
    ids: list[int]
    # For each answer: its turn, its first token, and the token after its end-of-turn token.
    spans: list[tuple[int, int, int]] = field(default_factory=list)


class ChatFormat:
    """A tokenizer with its chat template. Making one refuses a template that cannot be trained on.

    Attributes:
        end_of_turn: The token that the template puts after an answer.
        end_of_turn_id: Its id.
    """

    def __init__(self, tokenizer: Any, variables: Mapping[str, Any] | None = None) -> None:
        if not getattr(tokenizer, "chat_template", None):
            raise RelitError(
                "the tokenizer has no chat template; choose an instruction-tuned model, or train "
                "with data.chat_template"
            )
        self.tokenizer, self.variables = tokenizer, dict(variables or {})
        added = tokenizer.added_tokens_decoder
        self._added = {at: token for at, token in added.items() if token.content.strip()}
        probe = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARKER}]
        _, found, after = self._render(probe, None).rpartition(_MARKER)
        if not found:
            raise RelitError(f"the chat template does not write the assistant's answer; {_REMEDY}")
        if not (ends := self._control_ids(after)):
            raise RelitError(
                f"the chat template does not end an answer with a special token (but with "
                f"{after!r:.40}), so the model could not learn to stop; {_REMEDY}, as with "
                "{{ eos_token }}, or name its token in model.added_tokens"
            )
        self.end_of_turn_id = ends[0]
        self.end_of_turn = self._added[ends[0]].content

    def prompt(self, messages: list[Message], tools: Any = None) -> list[int]:
        """The tokens after which the model writes the next answer."""
        text = self._render(messages, tools, prompting=True)
        self._check_nothing_is_dropped(messages, tools, text)
        return self._encode(text)["input_ids"]

    def answers(self, messages: list[Message], tools: Any, max_length: int) -> list[Answer]:
        """The scored turns, up to one that plainly ends past `max_length` tokens."""
        found = (self._answer(messages[:n], tools) for n in answer_ends(messages))
        # A giant conversation would take gigabytes to tokenise, only to be cut.
        limit = max_length * _MOST_CHARACTERS_PER_TOKEN
        if answers := list(takewhile(lambda answer: len(answer.text) <= limit, found)):
            self._check_nothing_is_dropped(messages[: answers[-1].turn], tools, answers[-1].text)
        return answers

    def examples(self, answers: list[Answer]) -> Iterator[ChatExample]:
        """Answers share an example unless the template rewrites one once a later turn follows."""
        first = 0
        for at, answer in enumerate(answers, 1):
            later = answers[at] if at < len(answers) else None
            if not (later and later.text.startswith(answer.text, 0, later.start)):
                yield self._example(answers[first:at])
                first = at

    def _answer(self, messages: list[Message], tools: Any) -> Answer:
        content, calls = messages[-1]["content"].strip(), messages[-1].get("tool_calls", [])
        turn = f"turn {len(messages)}"
        if self.end_of_turn in content:
            raise RelitError(f"{turn}: the answer holds the end-of-turn token {self.end_of_turn}")
        prompt, text = self._render(messages[:-1], tools, True), self._render(messages, tools)
        start = len(prompt)
        if not (follows_prompt := text.startswith(prompt)):
            # The answer must then come straight after a header that the prompt shares.
            words = text.rfind(content, 0, text.rfind(self.end_of_turn)) if content else -1
            start = min(words, len(commonprefix([prompt, text])))  # noqa: RUF071
            if start < len(self._render(messages[:-1], tools)) or text[start:words].strip():
                raise RelitError(
                    f"{turn}: the chat template does not write this answer after the prompt that "
                    f"would generate it, so the answer's tokens cannot be told; {_REMEDY}, or turn "
                    "its reasoning off in chat_template_kwargs"
                )
        end = self.end_of_turn
        if calls and end not in text[start:] and (controls := self._control_ids(text[start:])):
            end = self._added[controls[-1]].content  # A call may have an end token of its own.
        if (stop := text.rfind(end, start)) < 0:
            raise RelitError(f"{turn}: the chat template does not end it with {end}; {_REMEDY}")
        written = _squeezed(text[start:stop])
        if calls:
            is_whole = all(_squeezed(call["function"]["name"]) in written for call in calls)
        else:  # The prompt may hold the answer's first words, such as <think>.
            wanted = _squeezed(content)
            is_whole = wanted in written or _squeezed(text[:stop]).endswith(wanted)
        if not is_whole:
            what = "tool calls" if calls else "whole answer"
            raise RelitError(f"{turn}: the chat template does not write its {what}; {_REMEDY}")
        return Answer(len(messages) - 1, text[: stop + len(end)], start, follows_prompt)

    def _example(self, answers: list[Answer]) -> ChatExample:
        # The text is tokenised whole, as an answer's first characters may merge with its header.
        encoded = self._encode(answers[-1].text, return_offsets_mapping=True)
        example, offsets = ChatExample(encoded["input_ids"]), np.array(encoded["offset_mapping"])
        for answer in answers:
            first = int(np.searchsorted(offsets[:, 1], answer.start, "right"))
            stop = int(np.searchsorted(offsets[:, 1], len(answer.text))) + 1
            end = self._added.get(example.ids[stop - 1]) if stop <= len(offsets) else None
            if end is None or not answer.text.endswith(end.content):
                raise RelitError(f"turn {answer.turn + 1}: the tokenizer splits its end token")
            # A header's special token may swallow the spaces after it, and is still no answer.
            first += bool(offsets[first, 0] < answer.start and example.ids[first] in self._added)
            example.spans.append((answer.turn, max(1, first), stop))
        return example

    def _check_nothing_is_dropped(self, messages: list[Message], tools: Any, text: str) -> None:
        """Many templates pass over a role that they do not know, or over `tools`."""
        for at, message in enumerate(messages):
            if message["role"] == "assistant" or message["content"].strip() in text:
                continue
            # The template may have escaped the content, so a marker stands in for it.
            marked = [*messages[:at], message | {"content": _MARKER}, *messages[at + 1 :]]
            if _MARKER not in self._render(marked, tools, True):
                raise RelitError(
                    f"turn {at + 1}: the chat template does not write this {message['role']} "
                    f"turn; {_REMEDY}"
                )
        if tools and self._render(messages, tools, True) == self._render(messages, None, True):
            raise RelitError(f"the chat template does not write the tools; {_REMEDY}")

    def _control_ids(self, text: str) -> list[int]:
        """The text's special tokens or, if it has none, its other added ones."""
        added = [at for at in self._encode(text)["input_ids"] if at in self._added]
        unknown = self.tokenizer.unk_token_id
        if unknown in added and self._added[unknown].content not in text:
            added = [at for at in added if at != unknown]
        return [at for at in added if self._added[at].special] or added

    def _encode(self, text: str, **options: Any) -> Any:
        return self.tokenizer(
            text, add_special_tokens=False, split_special_tokens=False, verbose=False, **options
        )

    def _render(self, messages: list[Message], tools: Any, prompting: bool = False) -> str:
        try:
            template = self.tokenizer.get_chat_template(None, tools)
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=_STOPPED_CLOCK * ("strftime_now" in template) + template,
                add_generation_prompt=prompting,
                tokenize=False,
                **self.variables,
            )
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # A template is a program, and may fail in any way.
            cause = str(error).strip().partition("\n")[0]
            raise RelitError(f"the chat template fails: {cause}") from None


def _squeezed(text: str) -> str:
    """Templates trim and indent, so texts are compared without their whitespace."""
    return "".join(text.split())
