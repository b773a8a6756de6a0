"""Extractive question answering: questions and contexts as overlapping windows."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa
import torch

from relit.metrics.qa_rules import script_advice
from relit.runtime.errors import RelitError
from relit.tasks.batches import QABatch
from relit.tasks.handshake import WINDOW_SIZE, DataInfo
from relit.tasks.pairs import IGNORED
from relit.tasks.qa_windows import (
    WindowSize,
    answer_span,
    check_tokenizer,
    nearest_answer,
    offsets_from,
    tokenised,
    windows,
)

from . import preview
from .pipeline.padding import padded
from .task import TaskDataModule
from .text import qa_records

_SCRIPT_SAMPLE = 2000
_INPUTS = {"input_ids": pa.list_(pa.int32()), "token_type_ids": pa.list_(pa.int8())}
_LONG_CONTEXT = 5_000
_TARGETS = {"start_positions": pa.int32(), "end_positions": pa.int32()}
_FOR_ANSWERING = {
    "id": pa.string(),
    "context": pa.string(),
    "references": pa.list_(pa.string()),
    "null_index": pa.int32(),
    "offsets": pa.binary(),
}


@dataclass(eq=False, repr=False, kw_only=True)
class QADataModule(TaskDataModule):
    """SQuAD JSON, MRQA, or records with `question`, `context`, `answers` and `id`.

    An example is one window. Fractions count contexts, so that no context is on both sides.

    Args:
        max_length: Tokens per window, the question and special tokens included.
        overlap: Context tokens that neighbouring windows share.

    Raises:
        RelitError: If `max_length` exceeds the model's positions, or an answer is not at its
            offset.
    """

    max_length: int = WindowSize.max_length
    overlap: int = WindowSize.overlap

    record_fields = ("id", "question", "context", "answers", "answer", "answer_start")
    label_fields = ("answers", "answer", "answer_start")
    unique_field = "id"
    group_field = "context"

    def configure_task(self, records: Callable[[str], Any]) -> None:
        check_tokenizer(self.active_tokenizer)
        self._unanswerable = self.model_info.task.get("unanswerable", True)
        if not 0 <= self.overlap < self.max_length:
            raise RelitError(
                f"overlap must be from 0 to below max_length {self.max_length}, not {self.overlap}"
            )
        limit = self.model_info.max_positions
        if limit is not None and self.max_length > limit:
            raise RelitError(f"max_length is {self.max_length}, but the model reads only {limit}")

    def record_schema(self) -> pa.Schema:
        return qa_records.SCHEMA

    def parse_record(self, record: dict[str, Any], labelled: bool) -> dict[str, Any]:
        return qa_records.parse(record, labelled)

    def example_settings(self) -> dict[str, Any]:
        return {
            "max_length": self.max_length,
            "overlap": self.overlap,
            "unanswerable": self._unanswerable,
        }

    def example_schema(self, split: str) -> pa.Schema:
        return pa.schema(_INPUTS | _TARGETS | ({} if split == "train" else _FOR_ANSWERING))

    def encode_records(
        self, records: list[dict[str, Any]], split: str, notes: Counter[str]
    ) -> Iterator[dict[str, Any]]:
        cls_id = self._tokenizer.cls_token_id
        for record, pair in zip(records, tokenised(records, self._tokenizer), strict=True):
            try:
                if not (record["references"] or self._unanswerable or split == "predict"):
                    raise RelitError("it has no answer; if so intended, set model.unanswerable")
                if split == "train" and record["references"] and answer_span(record) is None:
                    raise RelitError(_why_unplaced(record))
                cut = list(windows(record, pair, self.max_length, self.overlap, cls_id))
            except RelitError as error:
                raise RelitError(f"{record['origin']}: {error}") from None
            if record["references"] and all(w["start_positions"] == w["null_index"] for w in cut):
                notes["answers that fit whole in no window (raise overlap)"] += 1
            if cut[0]["start_positions"] == IGNORED:
                notes["questions without answer_start, which have scores but no loss"] += 1
            notes.update(record["repairs"] or ())
            yield record | cut[0]
            # Only a question's first window is asked for the context. Were a long one kept with
            # each of its windows, the cache would grow with the square of its length.
            if len(record["context"]) > _LONG_CONTEXT:
                record = record | {"context": ""}
            yield from (record | window for window in cut[1:])

    def collate_examples(self, examples: list[dict[str, Any]], split: str) -> dict[str, Any]:
        inputs = [name for name in _INPUTS if name in self._tokenizer.model_input_names]
        targets = [] if split == "predict" else list(_TARGETS)
        lengths = [len(example["input_ids"]) for example in examples]
        if self.collator is None:
            pad = {"input_ids": self._tokenizer.pad_token_id or 0, "token_type_ids": 0}
            batch = {name: padded([e[name] for e in examples], pad[name]) for name in inputs}
            batch |= {name: torch.tensor([e[name] for e in examples]) for name in targets}
            batch["attention_mask"] = padded([[1] * length for length in lengths], 0)
        else:
            batch = dict(self.collator([{n: e[n] for n in inputs + targets} for e in examples]))
            if "attention_mask" in batch and not batch["attention_mask"][:, 0].all():
                raise RelitError("the collator must pad on the right")
        if split == "train":
            return batch | {"lengths": lengths}
        about = {name: [example[name] for example in examples] for name in _FOR_ANSWERING}
        about["offsets"] = list(map(offsets_from, about["offsets"]))
        return batch | about | {"lengths": lengths}

    def count_targets(self, batch: QABatch) -> dict[str, int]:
        return {"loss": len(batch["input_ids"])}

    def preview_batch(self, batch: QABatch) -> Any:
        return preview.questions(batch, self._tokenizer)

    def data_info(self) -> DataInfo:
        size = WindowSize(self.max_length, self.overlap)
        return DataInfo(self._tokenizer, {WINDOW_SIZE: asdict(size)})

    def _findings(self, records: Iterable[list[Any]], batches: Iterable[Any]) -> Iterator[str]:
        exact = placed = unanswered = 0
        references: list[list[str]] = []
        for chunk in records:
            unanswered += sum(not record["references"] for record in chunk)
            references += [one["references"] for one in chunk[: _SCRIPT_SAMPLE - len(references)]]
            with_span = [record for record in chunk if answer_span(record)]
            for record, pair in zip(with_span, tokenised(with_span, self._tokenizer), strict=True):
                answer = record["context"][slice(*answer_span(record) or ())]
                placed += 1
                # A context of which the tokenizer keeps nothing is among the bad records.
                with suppress(RelitError, ValueError):
                    exact += nearest_answer(record, pair) == answer.strip()
        if placed:
            yield (
                "answers that the tokenizer can return exactly: "
                f"{exact / placed:.1%} ({exact:,} of {placed:,})"
            )
        if placed and unanswered:
            yield f"questions with no answer: {unanswered:,}"
        if advice := script_advice(self.model_info.task.get("language", "en"), references):
            yield advice


def _why_unplaced(record: dict[str, Any]) -> str:
    text = record["references"][0]
    return (
        "no answer has an answer_start, which training needs unless the answer occurs just once; "
        f"{text!r:.60} occurs {record['context'].count(text)} times"
    )
