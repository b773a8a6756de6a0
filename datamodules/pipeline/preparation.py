"""From a DataModule's sources to its examples: read, check, split, encode, each step cached."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from relit.models.tokenizer_state import tokenizer_key, vocabulary_digest
from relit.run import versions
from relit.runtime.errors import RelitError
from relit.runtime.interruption import interruptible
from relit.runtime.log import log
from relit.runtime.progress import Progress
from relit.tasks.named_sets import name_of, split_of

from ..sources.faults import BadRecord
from ..splits import split_indices, split_subsets
from .cache import Cache
from .checking import checked, with_bookkeeping
from .description import DataOptions, Task, located_signature
from .encoding import example_parts
from .parts import in_parts

CARVED = ("train", "val", "test")


@dataclass
class Prepared:
    dataset: Any
    # The identity is equal for equal content and settings, wherever the files lie.
    identity: dict[str, Any] = field(default_factory=dict)
    notes: Counter[str] = field(default_factory=Counter)
    bad: list[BadRecord] = field(default_factory=list)
    # Records that were split by fraction keep the whole cached table, and their rows in it.
    carved_from: tuple[Any, np.ndarray] | None = None

    def warn_of_losses(self, label: str) -> None:
        for note, count in (+self.notes).items():
            log.warning(f"{label}: {note}: {count:,}")
        if bad := self.bad:
            log.warning(f"{label}: bad records were skipped: {len(bad):,}, such as {bad[0]}")


def identity_of(split: str, prepared: Mapping[str, Prepared]) -> dict[str, Any]:
    """Training's includes validation's, as best scores and early stopping outlast a restart."""
    if split != "train":
        return prepared[split].identity
    validation: dict[str, Any] = {
        key: one.identity for key, one in prepared.items() if split_of(key) == "val"
    }
    if names := list(filter(None, map(name_of, validation))):
        validation = {"val": f"the sets {', '.join(names)}", **validation}
    return prepared[split].identity | validation


class NothingLeft(RelitError):
    """All of a split's records are bad. Only `find_bad_records` lets it come so far."""

    def __init__(self, split: str, bad: list[BadRecord]) -> None:
        super().__init__(f"the {split} data has only bad records, such as {bad[0]}")
        self.split, self.bad = split, bad


class Preparation:
    def __init__(self, options: DataOptions, task: Task, cache: Cache) -> None:
        self.options = options
        self.task = task
        self._cache = cache
        self._records: dict[str, Prepared] = {}

    def records(self, split: str) -> Prepared:
        if split not in self._records:
            if split == "train" or self.options.fraction(split):
                self._records |= self._carve(self._read("train"))
            else:
                self._records[split] = self._read(split)
        return self._records[split]

    def examples(self, split: str) -> Prepared:
        task, records = self.task, self.records(split)
        identity = records.identity | task.example_settings()
        if task.encode is None:
            return replace(records, identity=identity)
        schema = task.example_schema and task.example_schema(split)
        key = [task.name, task.code_key, split, identity, self._tokenizer_key]
        if task.code_key:  # A user's setting may hide an entry of the records' identity.
            key += [records.identity, task.state_key()]
        if "record_id" in records.dataset.column_names:  # The identity leaves them out.
            key.append(records.dataset._fingerprint)
        label, policy = self.options.label(split), self.options.policy
        progress = Progress(f"tokenising {label}: record", len(records.dataset))
        whole, rows = records.carved_from or (records.dataset, None)
        with interruptible(self._cache.signalled, progress):
            parts = example_parts(whole, rows, task.encode, split, policy, progress)
            table = self._cache.table(key, schema, parts)
        # The cache holds row numbers, since the same examples serve data that has moved.
        origins = whole.data["origin"]
        bad = records.bad + [BadRecord(origins[row].as_py(), cause) for row, cause in table.bad]
        if table.bad:
            self._judge(split, bad, len(records.dataset) - len(table.bad))
        if len(table.dataset) == 0:
            raise RelitError(f"{label} gives no examples")
        identity |= self._vocabulary_identity()
        return Prepared(table.dataset, identity, records.notes + table.notes, bad)

    @cached_property
    def _tokenizer_key(self) -> str | None:
        return None if self.task.tokenizer is None else tokenizer_key(self.task.tokenizer)

    def _vocabulary_identity(self) -> dict[str, str]:
        key = self._tokenizer_key
        return {} if key is None else {"vocabulary": vocabulary_digest(self.task.tokenizer, key)}

    def _judge(self, split: str, bad: list[BadRecord], good: int) -> None:
        """A cached table may have been built under another policy, so each opening asks again."""
        if bad:
            policy, label = self.options.policy, self.options.label(split)
            policy.admit(bad[0])
            policy.refuse_mostly_bad(label, len(bad), len(bad) + good, bad[0])
            if not good:
                raise NothingLeft(split, bad)

    def _read(self, split: str) -> Prepared:
        options, task, label = self.options, self.task, self.options.label(split)
        if task.parse is None:
            return self._as_given(split)
        located = task.locate(options.source(split), split)
        settings = versions.plain([options.columns, options.quoting, task.parse_settings()])
        key = [task.name, task.code_key, split, located_signature(located, split), settings]
        progress = Progress(f"reading {label}: record")
        read = progress.over(task.records(located, options, split))
        outcomes = checked(read, task.parser(split), task.unique_field, task.group_field)
        with interruptible(self._cache.signalled, progress):
            parts = in_parts(outcomes, label, options.policy)
            table = self._cache.table(key, with_bookkeeping(task.record_schema), parts)
        bad = [BadRecord(*pair) for pair in table.bad]
        self._judge(split, bad, len(table.dataset))
        return Prepared(table.dataset, {"content": table.fingerprint}, table.notes, bad)

    def _as_given(self, split: str) -> Prepared:
        dataset, label = self.options.source(split), self.options.label(split)
        bad: list[BadRecord] = []
        if isinstance(dataset, str | os.PathLike):
            records = [record for _, record in self.task.records(dataset, self.options, split)]
            bad = [record for record in records if isinstance(record, BadRecord)]
            dataset = [record for record in records if not isinstance(record, BadRecord)]
            self._judge(split, bad, len(dataset))
        if not hasattr(dataset, "__len__"):
            raise RelitError(f"{label} is not a map-style data set")
        if len(dataset) == 0:
            raise RelitError(f"{label} has no records")
        return Prepared(dataset, bad=bad)

    def _carve(self, whole: Prepared) -> dict[str, Prepared]:
        """Split the training source by `val_fraction` and `test_fraction`."""
        options, group_field = self.options, self.task.group_field
        fractions = [options.val_fraction, options.test_fraction]
        if not any(fractions):
            return {"train": whole}
        if group_field is None:
            unit, count = "records", len(whole.dataset)
            subsets = split_subsets(whole.dataset, fractions, options.split_seed)
            rows = split_indices(count, fractions, options.split_seed)
        else:
            groups, group_of = np.unique(whole.dataset.data["group"], return_inverse=True)
            unit, count = f"different values of {group_field!r}", len(groups)
            chosen = split_indices(count, fractions, options.split_seed)
            rows = [np.flatnonzero(np.isin(group_of, some)) for some in chosen]
            subsets = list(map(whole.dataset.select, rows))
        identity = whole.identity | {
            "seed": options.split_seed,
            "val_fraction": options.val_fraction,
            "test_fraction": options.test_fraction,
        }
        carved = {}
        for split, subset, own in zip(CARVED, subsets, rows, strict=True):
            if split == "train":
                carved[split] = Prepared(
                    subset, identity, whole.notes, whole.bad, (whole.dataset, own)
                )
            elif len(subset):
                carved[split] = Prepared(subset, identity, carved_from=(whole.dataset, own))
            elif options.fraction(split):
                raise RelitError(
                    f"{split}_fraction {options.fraction(split)} leaves the {split} set empty: "
                    f"{options.label('train')} has only {count} {unit}"
                )
        return carved
