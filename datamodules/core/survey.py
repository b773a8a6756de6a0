"""What `relit check` says about a split: its size, lengths, classes and what is cut."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from relit.runtime.errors import RelitError
from relit.runtime.progress import Progress
from relit.tasks.labels import as_number

from ..base import BaseDataModule
from ..pipeline.checking import (
    BOOKKEEPING,
    checked,
    count_skipped,
    encoded_alone,
    with_bookkeeping,
    with_number,
)
from ..pipeline.columns import as_table
from ..pipeline.description import Row, Task
from ..pipeline.policy import Policy
from ..sources.faults import BadRecord
from ..sources.reading import source_signature
from ..streaming.reading import Reader, Stream
from ..task import TaskDataModule

_AT_ONCE = 64
_CLASSES_SHOWN = 20
# A column of answers with more different values than this holds no classes.
_MOST_CLASSES = 10_000
# These describe a record without being part of what the model reads.
_NOT_INPUTS = {*BOOKKEEPING.names, "id", "record_id", "name", "image_path"}


@dataclass
class Survey:
    """Findings about one split.

    Attributes:
        size: Its records; for a mixture, those of an epoch.
        read: How many of them were looked at, bad ones included.
        lines: The findings, as the user reads them.
        inputs: A hash of each record's inputs.
        groups: A hash of each record's `group_field`.
    """

    size: int
    read: int = 0
    lines: list[str] = field(default_factory=list)
    inputs: "array[int]" = field(default_factory=lambda: array("Q"))
    groups: "array[int]" = field(default_factory=lambda: array("Q"))

    def shared_with(self, train: "Survey") -> tuple[int, int]:
        """How many of the records have the inputs of a training record, and how many its group."""
        inputs, groups = (
            int(np.isin(np.asarray(mine), np.asarray(theirs)).sum())
            for mine, theirs in ((self.inputs, train.inputs), (self.groups, train.groups))
        )
        return inputs, groups


def lenient(data: BaseDataModule, model: Any, split: str) -> Any:
    """A copy of `data` that reads past any number of bad records."""
    view = data._view(model, split)
    view.bad_records = Policy.LIST  # type: ignore[assignment]
    view._begin_preparing(interruptible=False)
    view._configure()
    view._prepared[split] = view._preparation().examples(split)
    return view


def survey(view: Any, split: str, sample: int | None) -> Survey:
    """Look through a `lenient` view. `sample` limits a stream, and work that no cache keeps."""
    task, prepared = view._task(), view._prepared[split]
    tally, notes = _Tally(task), Counter(prepared.notes)
    if view.streaming:
        size = len(prepared.dataset)
        chunks = _streamed(prepared.dataset, task, split, sample, tally, notes)
    else:
        records = view._preparation().records(split)
        size = tally.read = len(records.dataset) + len(records.bad)
        chunks = _loaded(records.dataset, task)
        if task.parse is not None:
            for table in prepared.dataset.with_format("arrow").iter(16 * _AT_ONCE):
                tally.add_examples(table)
    progress = Progress(f"surveying {view._options.label(split)}: record")

    def counted() -> Iterator[list[Any]]:
        for chunk in chunks:
            tally.add_records(chunk)
            progress.advance(len(chunk))
            yield chunk

    passing, own = counted(), []
    if isinstance(view, TaskDataModule):
        with closing(_batches(view, split, sample)) as batches:
            own = list(view._findings(passing, batches))
    for _ in passing:  # The task may have had no use for them.
        pass
    lines = [*tally.lines(), *own, *(f"{note}: {count:,}" for note, count in (+notes).items())]
    return Survey(size, tally.read, lines, tally.inputs, tally.groups)


def first_examples(view: Any, split: str, limit: int) -> Any:
    """As `show_batch`, which would prepare the other splits too."""
    view.batch_size = view.eval_batch_size = limit
    with closing(iter(view._loader(split))) as batches:
        return view._preview(next(batches))


def refuse_bad_sources(view: Any, draws: int) -> None:
    """Draw from a mixture as training does, whose loader judges each source by itself."""
    for _ in _batches(view, "train", draws):
        pass


def _loaded(dataset: Any, task: Task) -> Iterator[list[Any]]:
    if task.parse is not None:
        for table in dataset.with_format("arrow").iter(_AT_ONCE):
            yield table.to_pylist()
        return
    for index in range(len(dataset)):
        with suppress(RelitError):  # It is among the bad records.
            yield [dataset[index]]


def _streamed(
    stream: Stream, task: Task, split: str, sample: int | None, tally: "_Tally", notes: Counter[str]
) -> Iterator[list[Any]]:
    """A sample is the start of the first epoch, in which shards and sources are mixed."""
    with closing(Reader(stream)) as reader:
        named: Iterator[Any] = stream.in_input_order()
        if sample is not None and sample < sum(s.count for one in stream.plan.sources for s in one):
            named = (reader.record(0, position) for position in range(min(sample, len(stream))))
        while some := list(islice(named, _AT_ONCE)):
            tally.read += len(some)
            if task.parse is None:
                yield [record for _, record in some if not isinstance(record, BadRecord)]
                continue
            rows: list[Row] = []
            for outcome in checked(some, task.parser(split), None, task.group_field):
                if isinstance(outcome, dict):
                    rows.append(with_number(outcome, task.unique_field, len(rows)))
                elif not isinstance(outcome, BadRecord):
                    count_skipped(outcome, notes)
            schema = with_bookkeeping(task.record_schema)
            examples = rows = as_table(rows, schema).to_pylist()
            if task.encode is not None:
                encoded = (encoded_alone(task.encode, row, split, notes) for row in rows)
                examples = [one for own in encoded if isinstance(own, list) for one in own]
                schema = task.example_schema and task.example_schema(split)
            tally.add_examples(as_table(examples, schema))
            yield rows


def _batches(view: Any, split: str, sample: int | None) -> Any:
    view.batch_size = view.eval_batch_size = size = min(16, sample or 16)
    with closing(iter(view._loader(split))) as batches:
        yield from (b for b in islice(batches, sample and sample // size) if not b.get("filler"))


class _Tally:
    """Counts that take no more memory for more records, and eight bytes of hash for each."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self.read = self._examples = 0
        self.inputs, self.groups = array("Q"), array("Q")
        self._lengths: dict[str, Counter[int]] = defaultdict(Counter)
        self._labels: dict[str, Counter[str]] = defaultdict(Counter)

    def add_records(self, records: list[Any]) -> None:
        task = self._task
        for record in records:
            inputs = record
            if task.parse is not None:
                inputs = self._inputs_of(record)
                for name, value in inputs.items():
                    if isinstance(value, str) and name in task.fields:
                        self._lengths[f"characters of {name}"][len(value)] += 1
                if task.group_field is not None:
                    self.groups.append(record["group"])
            if isinstance(record, Mapping):
                self._add_labels(record)
            with suppress(RelitError):  # A data set's own objects may have no content to compare.
                self.inputs.append(int(source_signature([[inputs]])[:16], 16))

    def add_examples(self, table: pa.Table) -> None:
        self._examples += len(table)
        for name, column in zip(table.column_names, table.columns, strict=True):
            is_list = pa.types.is_list(column.type) or pa.types.is_large_list(column.type)
            if is_list and name.endswith(("_ids", "tokens")) and name != "token_type_ids":
                title = "tokens" if name in ("input_ids", "tokens") else f"tokens of {name}"
                lengths = compute.list_value_length(column).drop_null().to_pylist()
                self._lengths[title.removesuffix("_ids")].update(lengths)

    def lines(self) -> Iterator[str]:
        if self._task.encode is not None:
            yield f"examples: {self._examples:,}"
        yield from (
            f"{name}: {_spread(counts)}" for name, counts in self._lengths.items() if counts
        )
        for name, counts in self._labels.items():
            repeats = 2 * len(counts) <= counts.total()
            if counts and (name == "label" or (repeats and len(counts) < _MOST_CLASSES)):
                yield f"{name}: {_classes(counts)}"

    def _inputs_of(self, record: Row) -> Row:
        """The fields that the task names, less its labels; or else whatever it has parsed."""
        task = self._task
        left_out = {*_NOT_INPUTS, *task.label_fields, task.unique_field}
        rest = {name: value for name, value in record.items() if name not in left_out}
        return {n: rest[n] for n in (*task.fields, "image_hash") if n in rest} or rest

    def _add_labels(self, record: Mapping[str, Any]) -> None:
        for name in dict.fromkeys(("label", *self._task.label_fields)):
            value, counts = record.get(name), self._labels[name]
            if name == "label":  # A `ClassLabel` gives its number a name.
                value = record.get("label_name") or value
            if len(counts) < _MOST_CLASSES:
                values = value if isinstance(value, list) else [value]
                counts.update(str(one) for one in values if isinstance(one, str | int | float))


def _spread(counts: Mapping[Any, int]) -> str:
    values = sorted(counts)
    reached = np.cumsum([counts[value] for value in values])
    median, high = (values[np.searchsorted(reached, share * reached[-1])] for share in (0.5, 0.95))
    return f"least {values[0]:,}, median {median:,}, 95% up to {high:,}, most {values[-1]:,}"


def _classes(counts: Counter[str]) -> str:
    numbers = {as_number(label): count for label, count in counts.items()}
    if None not in numbers and any(number and not number.is_integer() for number in numbers):
        return _spread(numbers)
    shown = [
        f"{label!r:.40} {count:,} ({count / counts.total():.1%})"
        for label, count in counts.most_common(_CLASSES_SHOWN)
    ]
    more = len(counts) - len(shown)
    return ", ".join(shown) + (f", and {more:,} more classes" if more else "")
