"""Conversations, written out by a chat template and scored on the assistant's turns."""

import copy
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from relit.runtime.errors import RelitError
from relit.runtime.seeds import digest
from relit.tasks.batches import CausalLMBatch
from relit.tasks.chat_format import CHAT_FORMAT, ChatExample, ChatFormat
from relit.tasks.conversations import Message, answer_ends
from relit.tasks.handshake import DataInfo
from relit.tasks.targets import lengths_and_targets

from . import preview
from .task import TaskDataModule
from .text import chat_records
from .text.token_batches import token_batch
from .text.token_windows import check_ids

_DEFAULT_LENGTH = 4096
_EXAMPLE = {"input_ids": pa.list_(pa.int32()), "is_target": pa.list_(pa.bool_())}


@dataclass(eq=False, repr=False, kw_only=True)
class ChatDataModule(TaskDataModule):
    """Records with `messages`, `conversations`, or `prompt` and `completion`, for CausalLMModule.

    The targets are each assistant turn and its end-of-turn token. An example is a conversation, or
    one answer with its history if the template rewrites earlier turns.

    Args:
        max_length: Tokens per example; by default the model's positions, up to 4096. A longer
            conversation loses whole turns from its end.
        chat_template: A Jinja template, or a file that holds one; the tokenizer's by default.
        chat_template_kwargs: Variables for the template, as in {enable_thinking: false}.

    Raises:
        RelitError: If the template does not mark an answer's end, or a conversation is bad.
    """

    max_length: int | None = None
    chat_template: str | Path | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    record_fields = chat_records.FIELDS
    label_fields = ("completion",)

    def configure_task(self, records: Callable[[str], Any]) -> None:
        limit = self.model_info.max_positions
        default = min(limit or _DEFAULT_LENGTH, _DEFAULT_LENGTH)
        self._length = default if self.max_length is None else self.max_length
        if self._length < 2:
            raise RelitError(f"max_length must be at least 2, not {self._length}")
        if limit is not None and self._length > limit:
            raise RelitError(f"max_length is {self._length}, but the model reads only {limit}")
        # A tokenizer that is larger than the model may serve here, as every id is checked.
        if not (self._tokenizer or self.active_tokenizer).is_fast:
            raise RelitError("conversations need a fast tokenizer, for its character offsets")
        template = None if self.chat_template is None else _template_text(self.chat_template)
        if template not in (None, self._tokenizer.chat_template):
            # The module adopts this copy, which puts the template in checkpoints and the export.
            self._tokenizer = copy.copy(self._tokenizer)
            self._tokenizer.chat_template = template
        self._format = ChatFormat(self._tokenizer, self.chat_template_kwargs)

    def data_info(self) -> DataInfo:
        chat = {"end_of_turn_id": self._format.end_of_turn_id, "variables": self._format.variables}
        return DataInfo(self._tokenizer, {CHAT_FORMAT: chat})

    def record_schema(self) -> pa.Schema:
        return pa.schema({"chat": pa.large_string()})

    def parse_record(self, record: dict[str, Any], labelled: bool) -> dict[str, Any] | None:
        return chat_records.parse(record, labelled)

    def example_settings(self) -> dict[str, Any]:
        return {
            "max_length": self._length,
            "chat_template": digest(self._tokenizer.chat_template),
            "chat_template_kwargs": self._format.variables,
            "end-of-turn token": self._format.end_of_turn,
            "the model's vocab_size": self.model_info.vocab_size,
        }

    def example_schema(self, split: str) -> pa.Schema:
        return pa.schema(_EXAMPLE | ({} if split == "train" else {"question": pa.large_string()}))

    def encode_records(
        self, records: list[dict[str, Any]], split: str, notes: Counter[str]
    ) -> Iterator[dict[str, Any]]:
        for record in records:
            chat = json.loads(record["chat"])
            try:
                if split == "predict":
                    examples = [self._prompt(**chat)]
                else:
                    examples = self._scored(**chat, split=split, notes=notes)
                for example in examples:
                    check_ids(np.array(example["input_ids"]), self.model_info.vocab_size)
            except RelitError as error:
                raise RelitError(f"{record['origin']}: {error}") from None
            yield from examples

    def _scored(
        self, messages: list[Message], tools: Any, split: str, notes: Counter[str]
    ) -> list[dict[str, Any]]:
        answers = self._format.answers(messages, tools, self._length)
        kept = _fitting(self._format.examples(answers), self._length)
        if not kept:
            notes["conversations whose first answer ends past max_length were skipped"] += 1
            return []
        last_turn = kept[-1].spans[-1][0]
        if last_turn + 1 < answer_ends(messages)[-1]:
            notes["conversations lost turns from their end to fit max_length"] += 1
        elif last_turn < len(messages) - 1:
            notes["conversations have turns after their last answer, which are left out"] += 1
        if not all(answer.follows_prompt for answer in answers):
            notes["conversations have answers that lack the end of the generation prompt"] += 1
        examples: list[dict[str, Any]] = []
        for example in kept:
            is_target = np.zeros(len(example.ids), bool)
            for _, first, stop in example.spans:
                is_target[first:stop] = True
            examples.append({"input_ids": example.ids, "is_target": is_target})
        if split != "train":
            question = self._question(messages[: last_turn + 1], tools)
            examples[-1]["question"] = json.dumps(question)
        return examples

    def _prompt(self, messages: list[Message], tools: Any) -> dict[str, Any]:
        question = self._question(messages, tools)
        example = {"input_ids": question["ids"], "is_target": [False] * len(question["ids"])}
        return example | {"question": json.dumps(question)}

    def _question(self, messages: list[Message], tools: Any) -> dict[str, Any]:
        """A conversation to answer. If it ends with an answer, that one is the reference."""
        reference = None
        if messages[-1]["role"] == "assistant":
            messages, reference = messages[:-1], messages[-1]["content"].strip()
        ids = self._format.prompt(messages, tools)
        return {"ids": ids, "messages": messages, "reference": reference}

    def collate_examples(self, examples: list[dict[str, Any]], split: str) -> dict[str, Any]:
        rows, masks = ([one[name] for one in examples] for name in _EXAMPLE)
        batch = token_batch(rows, masks, self.collator)
        if split == "predict" or (split != "train" and self.model_info.task.get("needs_prompts")):
            questions = [one["question"] and json.loads(one["question"]) for one in examples]
            batch |= {"questions": questions, "seed": self.seed}
        return batch

    def count_targets(self, batch: CausalLMBatch) -> dict[str, int]:
        return {"loss": int(lengths_and_targets(batch)[1].sum())}

    def preview_batch(self, batch: CausalLMBatch) -> Any:
        return preview.marked(batch, self._tokenizer)


def _fitting(examples: Iterator[ChatExample], length: int) -> list[ChatExample]:
    """The examples, up to the last answer before one that ends past `length` tokens."""
    kept = []
    for example in examples:
        spans = [span for span in example.spans if span[2] <= length]
        if spans:
            kept.append(ChatExample(example.ids[: spans[-1][2]], spans))
        if len(spans) < len(example.spans):
            break
    return kept


def _template_text(template: str | Path) -> str:
    if isinstance(template, str) and ("{{" in template or "{%" in template):
        return template
    try:
        return Path(template).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RelitError(
            f"chat_template {str(template)!r:.80} is neither a Jinja template nor a readable "
            f"UTF-8 file: {cause}"
        ) from None
