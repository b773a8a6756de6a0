"""From a DataModule's sources to its examples: read, check, split, encode, each step cached."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from relit.models.tokenizer_state import tokenizer_key
from relit.run import versions
from relit.runtime.errors import RelitError
from relit.runtime.progress import Progress
from relit.runtime.seeds import digest

from ..splits import split_indices, split_subsets
from .cache import Cache, Part
from .checking import PART_SIZE, checked, in_parts, with_bookkeeping
from .description import DataOptions, Task, located_signature

CARVED = ("train", "val", "test")


@dataclass
class Prepared:
    dataset: Any
    # Equal for equal content and settings, wherever the files lie.
    identity: dict[str, Any] = field(default_factory=dict)
    notes: Counter[str] = field(default_factory=Counter)


class Preparation:
    def __init__(self, options: DataOptions, task: Task, cache: Cache) -> None:
        self._options = options
        self._task = task
        self._cache = cache
        self._records: dict[str, Prepared] = {}

    def records(self, split: str) -> Prepared:
        if split not in self._records:
            if split == "train" or self._options.fraction(split):
                self._records |= self._carve(self._read("train"))
            else:
                self._records[split] = self._read(split)
        return self._records[split]

    def examples(self, split: str) -> Prepared:
        task, records = self._task, self.records(split)
        identity = records.identity | task.example_settings()
        if task.encode is None:
            return Prepared(records.dataset, identity, records.notes)
        tokenizer, schema = task.tokenizer, task.example_schema and task.example_schema(split)
        key = [task.name, task.code_key, split, identity, tokenizer and tokenizer_key(tokenizer)]
        if "record_id" in records.dataset.column_names:  # The identity leaves them out.
            key.append(records.dataset._fingerprint)
        table = self._cache.table(key, schema, self._parts(records.dataset, split))
        if len(table.dataset) == 0:
            raise RelitError(f"{self._options.label(split)} gives no examples")
        if tokenizer is not None:
            identity["vocabulary"] = digest(tokenizer.get_vocab())
        return Prepared(table.dataset, identity, records.notes + table.notes)

    def _parts(self, records: Any, split: str) -> Iterator[Callable[[], Part]]:
        progress = Progress(f"tokenising {self._options.label(split)}: record", len(records))

        def make(start: int) -> Part:
            progress.skip_to(start)
            part = self._encode(records, start, split)
            progress.advance(min(PART_SIZE, len(records) - start))
            return part

        return (partial(make, start) for start in range(0, len(records), PART_SIZE))

    def _encode(self, records: Any, start: int, split: str) -> Part:
        notes: Counter[str] = Counter()
        rows = records.with_format("arrow")[start : start + PART_SIZE].to_pylist()
        assert self._task.encode is not None
        return Part(list(self._task.encode(rows, split, notes)), notes)

    def _read(self, split: str) -> Prepared:
        options, task, label = self._options, self._task, self._options.label(split)
        if task.parse is None:
            return Prepared(self._dataset_as_given(split))
        located = task.locate(getattr(options, split), split)
        settings = versions.plain([options.columns, task.parse_settings()])
        key = [task.name, task.code_key, split, located_signature(located, split), settings]
        read = Progress(f"reading {label}: record").over(task.records(located, options, split))
        rows = checked(read, task.parser(split), task.unique_field, task.group_field)
        table = self._cache.table(key, with_bookkeeping(task.record_schema), in_parts(rows, label))
        return Prepared(table.dataset, {"content": table.fingerprint}, table.notes)

    def _dataset_as_given(self, split: str) -> Any:
        dataset, label = getattr(self._options, split), self._options.label(split)
        if isinstance(dataset, str | os.PathLike):
            dataset = [record for _, record in self._task.records(dataset, self._options, split)]
        if not hasattr(dataset, "__len__"):
            raise RelitError(f"{label} is not a map-style data set")
        if len(dataset) == 0:
            raise RelitError(f"{label} has no records")
        return dataset

    def _carve(self, whole: Prepared) -> dict[str, Prepared]:
        """Split the training source by `val_fraction` and `test_fraction`."""
        options, group_field = self._options, self._task.group_field
        fractions = [options.val_fraction, options.test_fraction]
        if not any(fractions):
            return {"train": whole}
        subsets: Iterable[Any]
        if group_field is None:
            unit, count = "records", len(whole.dataset)
            subsets = split_subsets(whole.dataset, fractions, options.seed)
        else:
            groups, group_of = np.unique(whole.dataset.data["group"], return_inverse=True)
            unit, count = f"different values of {group_field!r}", len(groups)
            subsets = (
                whole.dataset.select(np.flatnonzero(np.isin(group_of, chosen)))
                for chosen in split_indices(count, fractions, options.seed)
            )
        identity = whole.identity | {
            "seed": options.seed,
            "val_fraction": options.val_fraction,
            "test_fraction": options.test_fraction,
        }
        carved = {}
        for split, subset in zip(CARVED, subsets, strict=True):
            if split == "train":
                carved[split] = Prepared(subset, identity, whole.notes)
            elif len(subset):
                carved[split] = Prepared(subset, identity)
            elif options.fraction(split):
                raise RelitError(
                    f"{split}_fraction {options.fraction(split)} leaves the {split} set empty: "
                    f"{options.label('train')} has only {count} {unit}"
                )
        return carved
