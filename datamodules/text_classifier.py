"""Texts, or pairs of them, with a class or a score."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import torch

from relit.runtime.errors import RelitError
from relit.tasks.handshake import DataInfo
from relit.tasks.labels import GivenLabel, LabelSet, as_number
from relit.tasks.texts import MAX_LENGTH, PUBLISHED_CLASSES, encoded, fitting_length

from .pipeline.checking import as_text, required
from .pixels.label_sets import LABEL_COLUMNS, class_of, label_columns, labels_of
from .preview import Preview
from .task import TaskDataModule

_INPUTS = {"input_ids": pa.list_(pa.int32()), "token_type_ids": pa.list_(pa.int8())}


@dataclass(eq=False, repr=False, kw_only=True)
class TextClassifierDataModule(TaskDataModule):
    """Records with a `text`, perhaps a `text_pair`, and a `label`. An `id` goes to the predictions.

    Args:
        max_length: Tokens kept of a record, special tokens included. By default those that the
            model was trained with, or else its positions, up to 512.
        classes: The labels, in order; by default the model's own if they cover the training
            data's, and otherwise those, sorted.
        regression: Labels are scores; by default, if all are numbers and some are not whole.

    Raises:
        RelitError: If a label is missing or is not among `classes`.
    """

    max_length: int | None = None
    classes: list[GivenLabel] | None = None
    regression: bool | None = None

    record_fields = ("text", "text_pair", "label", "id")
    label_fields = ("label",)

    def configure_task(self, records: Callable[[str], Any]) -> None:
        told = self.model_info.task
        wanted = told.get(MAX_LENGTH) if self.max_length is None else self.max_length
        self._length = fitting_length(wanted, self.model_info.max_positions, self.active_tokenizer)
        own = LabelSet(**told["label_set"]) if told.get("label_set") else None
        published = own.classes if own and told.get(PUBLISHED_CLASSES) else None
        self._aliases = _aliases(published or [])
        self._labels = labels_of(
            self, own, partial(self._in_models_terms, records), renamed=self._class_by_name
        )
        if self._labels.classes != published:
            self._aliases = {}

    def _in_models_terms(self, records: Callable[[str], Any], split: str) -> Any:
        """The labels under the model's names, if they stand for its classes one for one."""
        table = records(split)
        labels = set(table["label"][:])
        renamed = sorted(map(self._class_of, labels))
        if renamed != sorted(set(self._aliases.values())):
            return table
        return {"label": renamed, "label_is_number": [as_number(x) is not None for x in renamed]}

    def _class_of(self, label: str) -> str:
        return self._aliases.get(label) or self._aliases.get(label.casefold(), label)

    def _class_by_name(self, name: str) -> str:
        """A `ClassLabel`'s name is never an index, even if it is a number."""
        return name if as_number(name) is not None else self._class_of(name)

    def parse_record(self, record: dict[str, Any], labelled: bool) -> dict[str, Any] | None:
        given = {
            name: as_text(record[name], f"the field {name!r}", allow_blank=True)
            for name in ("text", "text_pair")
            if record.get(name) is not None
        }
        if "text" not in record:
            required(record, "text")
        row = {"text": given.get("text", ""), "text_pair": given.get("text_pair") or None}
        # Any other blank is kept, so that scores and predictions are those of the whole set.
        if labelled and not "".join(given.values()).strip() and record.get("label") in (None, ""):
            return None
        return row | label_columns(record, labelled)

    def record_schema(self) -> pa.Schema:
        return pa.schema({"text": pa.string(), "text_pair": pa.string(), **LABEL_COLUMNS})

    def encode_records(
        self, records: list[dict[str, Any]], split: str, notes: Counter[str]
    ) -> Iterator[dict[str, Any]]:
        texts = [(record["text"], record["text_pair"]) for record in records]
        rows, cut = encoded(self._tokenizer, texts, self._length)
        notes[f"texts cut to max_length {self._length}"] += cut
        for record, row in zip(records, rows, strict=True):
            notes["texts are blank"] += not record["text"].strip()
            if (label := class_of(record, self._labels, self._class_of)) is not None:
                if label not in (record["label"], record["label_name"]):
                    given = record["label_name"] or record["label"]
                    notes[f"labels {given} were read as the model's {label}"] += 1
                try:
                    self._labels.target(label)
                except RelitError as error:
                    raise RelitError(f"{record['origin']}: {error}") from None
            yield row | {"label": label, "record_id": record["record_id"]}

    def example_settings(self) -> dict[str, Any]:
        return {
            "max_length": self._length,
            "classes": self._labels.classes,
            "aliases": self._aliases,
            "inputs": list(self._tokenizer.model_input_names),
        }

    def example_schema(self, split: str) -> pa.Schema:
        return pa.schema(_INPUTS | {"label": pa.string(), "record_id": pa.string()})

    def collate_examples(self, examples: list[dict[str, Any]], split: str) -> dict[str, Any]:
        inputs = [{k: one[k] for k in _INPUTS if one[k] is not None} for one in examples]
        batch = super().collate_examples(inputs, split)
        if "attention_mask" in batch and not batch["attention_mask"][:, 0].all():
            raise RelitError("the collator must pad on the right")
        batch["lengths"] = [len(example["input_ids"]) for example in examples]
        if split != "train":
            batch["record_ids"] = [example["record_id"] for example in examples]
        if split != "predict":
            batch["true_labels"] = [example["label"] for example in examples]
            batch["labels"] = torch.tensor(list(map(self._labels.target, batch["true_labels"])))
        return batch

    def count_targets(self, batch: Any) -> dict[str, int]:
        return {"loss": len(batch["lengths"])}

    def preview_batch(self, batch: Any) -> Any:
        rows = zip(batch["input_ids"], batch["lengths"], strict=True)
        shown = Preview({"text": self._tokenizer.decode(ids[:length])} for ids, length in rows)
        for row, label in zip(shown, batch.get("true_labels", ()), strict=False):
            row["label"] = label
        return shown

    def data_info(self) -> DataInfo:
        decided = {MAX_LENGTH: self._length, PUBLISHED_CLASSES: bool(self._aliases)}
        return DataInfo(self._tokenizer, decided | {"label_set": self._labels.stored()})


def _aliases(classes: list[str]) -> dict[str, str]:
    """Published data calls a published model's classes by their index, or in another case."""
    numbered = any(as_number(name) is not None for name in classes)
    indices = {} if numbered else {str(index): name for index, name in enumerate(classes)}
    return indices | {name.casefold(): name for name in classes} | {name: name for name in classes}
