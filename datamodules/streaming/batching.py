"""The work of a stream's loader workers: from positions, through records, to micro-batches."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain, groupby, islice
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from relit.runtime.errors import RelitError
from relit.runtime.seeds import derive, globals_kept, seed_globals

from ..pipeline.batching import add_step_counts
from ..pipeline.checking import BOOKKEEPING, checked, kept
from .reading import Reader, Stream

if TYPE_CHECKING:
    from ..base import BaseDataModule

# The position of the record, and one of the examples that it gave.
Example = tuple[int, Any]

_SEARCHED_AT_ONCE = 16


class StreamBatcher:
    """A micro-batch holds all examples of its records: none, one or many for each."""

    def __init__(self, stream: Stream, data: "BaseDataModule", split: str) -> None:
        self._stream, self._data, self._split = stream, data, split
        self._reader = Reader(stream)
        self._spare: Example | None = None
        schema = data._record_schema()
        self._record_schema = None if schema is None else pa.schema([*schema, *BOOKKEEPING])
        self._example_schema = data._example_schema(split)

    def __len__(self) -> int:
        return len(self._stream)

    def __getitem__(self, step: tuple[int, list[list[int]]]) -> tuple[list[Any], dict[str, int]]:
        """The step's micro-batches, and counts of what was cut or skipped to make them."""
        epoch, position_lists = step
        notes: Counter[str] = Counter()
        with globals_kept():
            batches = [self._batch(epoch, positions, notes) for positions in position_lists]
        if self._split == "train" and self._data._fields:
            add_step_counts(batches, self._data._count)
        cache = self._reader.cache
        notes["shards in use beyond shard_cache_gb (raise it, or lower shuffle_window)"] += (
            cache.overruns
        )
        cache.overruns = 0
        return batches, dict(+notes)

    def close(self) -> None:
        self._reader.close()

    def _batch(self, epoch: int, positions: list[int], notes: Counter[str]) -> Any:
        data, split = self._data, self._split
        examples = self._examples(epoch, positions, notes)
        filler = not examples
        if filler:
            examples = [self._spare or self._any_example(epoch, positions)]
        self._spare = examples[0]
        if data._transforms():
            generators = map(np.random.default_rng, self._seeds(epoch, examples))
            pairs = zip(examples, generators, strict=True)
            ready = [data._transform(example, rng, split) for (_, example), rng in pairs]
        else:  # Making a generator takes longer than reading a short record.
            ready = [example for _, example in examples]
        seed_globals(next(self._seeds(epoch, examples)))  # For a user's collator.
        batch = data._collate(ready, split)
        if not data._fields:  # A foreign module gets its batch as it is.
            return batch
        return {**batch, "index": [position for position, _ in examples], "filler": filler}

    def _seeds(self, epoch: int, examples: list[Example]) -> Iterator[int]:
        for position, run in groupby(position for position, _ in examples):
            # A record's first example has the seed that it would have without streaming.
            for number, _ in enumerate(run):
                yield derive(self._data.seed, "example", epoch, position, *[number][:number])

    def _examples(self, epoch: int, positions: list[int], notes: Counter[str]) -> list[Example]:
        data = self._data
        records = [self._reader.record(epoch, position) for position in positions]
        if self._record_schema is None:
            return [(at, record) for at, (_, record) in zip(positions, records, strict=True)]
        parse = partial(data._parse, labelled=self._split != "predict")
        parsed = list(checked(records, parse, None, None))
        part = kept(parsed)
        notes.update(part.notes)
        positions = [at for at, row in zip(positions, parsed, strict=True) if isinstance(row, dict)]
        rows = _as_stored(part.rows, self._record_schema)
        if self._example_schema is not None:
            # One record at a time, to know whose examples they are.
            encoded = [list(data._encode([row], self._split, notes)) for row in rows]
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
        raise RelitError(f"{self._data._label(self._split)} gives no examples")


def _as_stored(rows: list[dict[str, Any]], schema: pa.Schema) -> list[dict[str, Any]]:
    """Give rows the columns and types that they would have had from the cache."""
    return pa.Table.from_pylist(rows, schema).to_pylist()
