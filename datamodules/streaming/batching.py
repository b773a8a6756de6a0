"""The work of a stream's loader workers: from positions, through records, to examples."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import pyarrow as pa

from ..pipeline.batching import Example, Report, StepBatcher
from ..pipeline.checking import checked, count_skipped, encoded_alone, with_bookkeeping, with_number
from ..pipeline.columns import as_table
from ..pipeline.description import Task
from ..pipeline.order import Step
from ..pipeline.policy import Policy
from ..pipeline.skipped import Met
from ..sources.faults import BadRecord
from .reading import Reader, Record, Stream


class StreamBatcher(StepBatcher):
    """A micro-batch holds all examples of its records: none, one or many for each."""

    def __init__(
        self, stream: Stream, task: Task, split: str, seed: int, policy: Policy, label: str
    ) -> None:
        super().__init__(len(stream), task, split, seed, policy, label)
        self._stream, self._reader = stream, Reader(stream)
        self._spare: Example | None = None
        self._is_balanced = False
        self._read_ahead: dict[int, Record] = {}
        self._record_schema = with_bookkeeping(task.record_schema)
        self._example_schema = task.example_schema and task.example_schema(split)

    def __getitem__(self, step: Step) -> tuple[list[Any], Report]:
        batches, report = super().__getitem__(step)
        cache = self._reader.cache
        report.notes["shards in use beyond shard_cache_gb (raise it, or lower shuffle_window)"] += (
            cache.overruns
        )
        cache.overruns = 0
        return batches, report

    def close(self) -> None:
        self._reader.close()

    def balance(self) -> None:
        self._is_balanced = self._task.count is not None

    def _deal(self, step: Step) -> list[list[int]]:
        if not self._is_balanced:
            return step.micro_batches()
        batches = step.micro_batches(self._reader.sizes(step.epoch, step.positions))
        # Records are read in the stream's order, as going back would open a window's shards again.
        self._read_ahead = {
            at: self._reader.record(step.epoch, at) for at in sorted(chain(*batches))
        }
        return batches

    def _examples(self, epoch: int, positions: list[int], report: Report) -> list[Example]:
        task, ahead = self._task, self._read_ahead
        records = [
            ahead.pop(at) if at in ahead else self._reader.record(epoch, at) for at in positions
        ]
        if task.parse is None:
            outcomes: Iterator[Any] = (record for _, record in records)
        else:
            outcomes = checked(records, task.parser(self._split), None, None)
        found = []
        for position, (origin, _), outcome in zip(positions, records, outcomes, strict=True):
            if isinstance(outcome, dict):
                found.append(
                    Example(position, 0, origin, with_number(outcome, task.unique_field, position))
                )
            elif isinstance(outcome, BadRecord):
                self._leave_out(epoch, position, outcome, report)
            else:
                count_skipped(outcome, report.notes)
        if task.parse is not None:
            found = _as_stored(found, self._record_schema)
        if task.encode is not None:
            examples = chain.from_iterable(self._encoded(epoch, one, report) for one in found)
            found = _as_stored(list(examples), self._example_schema)
        return found

    def _encoded(self, epoch: int, record: Example, report: Report) -> list[Example]:
        """Records are encoded one at a time, to know whose the examples are."""
        assert self._task.encode is not None
        rows = encoded_alone(self._task.encode, record.value, self._split, report.notes)
        if isinstance(rows, BadRecord):
            self._leave_out(epoch, record.position, rows, report)
            return []
        return [record._replace(number=number, value=row) for number, row in enumerate(rows)]

    def _met(self, epoch: int, position: int, record: BadRecord) -> Met:
        slot, size, drawn = self._reader.slot(epoch, position)
        name = self._stream.plan.names[slot[0]]
        label = self._label if name is None else f"the source {name!r} of {self._label}"
        return Met(record, slot, label, size, drawn if self._split == "train" else 0)

    def _filler(self, epoch: int, positions: list[int]) -> Example:
        # A foreign module trains on its filler, so that must not depend on what came before.
        if self._spare is None or self._task.count is None:
            # The search starts nearby, where the shards are open already.
            start = positions[-1] if positions else len(self) - 1
            nearby = chain(range(start, len(self)), range(start - 1, -1, -1))
            self._spare = self._first_sound(epoch, nearby)
        return self._spare

    def sound_examples(self, epoch: int, positions: list[int], report: Report) -> list[Example]:
        examples = super().sound_examples(epoch, positions, report)
        self._spare = examples[0] if examples else self._spare
        return examples


def _as_stored(examples: list[Example], schema: pa.Schema | None) -> list[Example]:
    """Give rows the columns and types that they would have had from the cache."""
    rows = as_table([example.value for example in examples], schema).to_pylist()
    return [Example(*example[:3], row) for example, row in zip(examples, rows, strict=True)]
