"""The work of a stream's loader workers: from positions, through records, to micro-batches."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, groupby, islice
from typing import Any

import pyarrow as pa

from relit.runtime.errors import RelitError
from relit.runtime.seeds import derive, globals_kept

from ..pipeline.batching import add_step_counts, task_batch
from ..pipeline.cache import as_table
from ..pipeline.checking import checked, kept, with_bookkeeping
from ..pipeline.description import Task
from .reading import Reader, Stream

# The position of the record, and one of the examples that it gave.
Example = tuple[int, Any]

_SEARCHED_AT_ONCE = 16


class StreamBatcher:
    """A micro-batch holds all examples of its records: none, one or many for each."""

    def __init__(self, stream: Stream, task: Task, split: str, seed: int) -> None:
        self._stream, self._task, self._split, self._seed = stream, task, split, seed
        self._reader = Reader(stream)
        self._spare: Example | None = None
        self._record_schema = with_bookkeeping(task.record_schema)
        self._example_schema = task.example_schema and task.example_schema(split)

    def __len__(self) -> int:
        return len(self._stream)

    def __getitem__(self, step: tuple[int, list[list[int]]]) -> tuple[list[Any], dict[str, int]]:
        """The step's micro-batches, and counts of what was cut or skipped to make them."""
        epoch, position_lists = step
        notes: Counter[str] = Counter()
        with globals_kept():
            batches = [self._batch(epoch, positions, notes) for positions in position_lists]
        if self._split == "train" and self._task.count is not None:
            add_step_counts(batches, self._task.count)
        cache = self._reader.cache
        notes["shards in use beyond shard_cache_gb (raise it, or lower shuffle_window)"] += (
            cache.overruns
        )
        cache.overruns = 0
        return batches, dict(+notes)

    def close(self) -> None:
        self._reader.close()

    def _batch(self, epoch: int, positions: list[int], notes: Counter[str]) -> Any:
        examples = self._examples(epoch, positions, notes)
        filler = not examples
        if filler:
            examples = [self._spare or self._any_example(epoch, positions)]
        self._spare = examples[0]
        index, ready = map(list, zip(*examples, strict=True))
        return task_batch(
            self._task, self._split, ready, self._seeds(epoch, examples), index, filler
        )

    def _seeds(self, epoch: int, examples: list[Example]) -> Iterator[int]:
        for position, run in groupby(position for position, _ in examples):
            # A record's first example has the seed that it would have without streaming.
            for number, _ in enumerate(run):
                suffix = (number,) if number else ()
                yield derive(self._seed, "example", epoch, position, *suffix)

    def _examples(self, epoch: int, positions: list[int], notes: Counter[str]) -> list[Example]:
        task = self._task
        records = [self._reader.record(epoch, position) for position in positions]
        if task.parse is None:
            return [(at, record) for at, (_, record) in zip(positions, records, strict=True)]
        parsed = list(checked(records, task.parser(self._split), None, None))
        part = kept(parsed)
        notes.update(part.notes)
        positions = [at for at, row in zip(positions, parsed, strict=True) if isinstance(row, dict)]
        rows = _as_stored(part.rows, self._record_schema)
        if task.encode is not None:
            # One record at a time, to know whose examples they are.
            encoded = [list(task.encode([row], self._split, notes)) for row in rows]
            positions = [at for at, some in zip(positions, encoded, strict=True) for _ in some]
            rows = _as_stored(list(chain.from_iterable(encoded)), self._example_schema)
        return list(zip(positions, rows, strict=True))

    def _any_example(self, epoch: int, positions: list[int]) -> Example:
        """For a filler. The search starts nearby, where the shards are open already."""
        start = positions[-1] if positions else len(self) - 1
        nearby = chain(range(start, len(self)), range(start - 1, -1, -1))
        while some := list(islice(nearby, _SEARCHED_AT_ONCE)):
            if examples := self._examples(epoch, some, Counter()):
                return examples[0]
        raise RelitError(f"the {self._split} stream gives no examples")


def _as_stored(rows: list[dict[str, Any]], schema: pa.Schema | None) -> list[dict[str, Any]]:
    """Give rows the columns and types that they would have had from the cache."""
    return as_table(rows, schema).to_pylist()
