"""A shard is what a stream opens at once: a file, a few files, or records that are at hand."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from ..pipeline.costs import row_sizes
from ..sources.faults import BadRecord
from ..sources.transfer import fetched
from .shard_cache import ShardCache
from .shard_formats import FAULT, Format, RowReader, changed

# Raise it whenever a shard's count or unpacked form changes.
VERSION = 2

# From a row's number to its size, which must depend on nothing but the shard's content.
RowSize = Callable[[int], int]


@dataclass(frozen=True)
class OpenShard:
    read: RowReader
    size: RowSize


@dataclass
class LazySizes:
    """A `RowSize` that measures all rows at once, if it is ever asked for one."""

    measure: Callable[[], np.ndarray]

    @cached_property
    def _sizes(self) -> np.ndarray:
        return self.measure()

    def __call__(self, row: int) -> int:
        return self._sizes.item(row)


@dataclass(frozen=True, eq=False)
class StoredShard:
    """A file, or a few that are read together. Its rows are read from the shard cache."""

    # The paths are in the reader's order. One file may serve twice, as a target and a reference.
    paths: list[str]
    # Each path's hash stands for its content wherever the file lies. Checkpoints hold them.
    content_hashes: dict[str, str]
    # The key also changes with a file's place and date, and so where a hash would miss a change.
    key: str
    rows: int
    size: int
    format: Format
    # Counting the rows finds some kinds of bad record, which can then be refused at the start.
    first_fault: BadRecord | None = None

    @property
    def path(self) -> str:
        return self.paths[0]

    def open(self, cache: ShardCache, ahead: bool = False) -> OpenShard | None:
        table = cache.open(self.key, self._unpack, self.rows, self.size, ahead)
        if table is None:
            return None
        # A bad record's cause may name a file, and files may move between restarts.
        content = table.drop_columns(FAULT) if FAULT in table.column_names else table
        sizes = LazySizes(partial(row_sizes, content))
        return OpenShard(self.format.reader(self.path, table), sizes)

    def _unpack(self, scratch: Path) -> Iterator[pa.RecordBatch]:
        copies = {
            path: fetched(path, scratch, partial(self.format.check, content_hash))
            for path, content_hash in self.content_hashes.items()
        }
        rows = 0
        for batch in self.format.batches([copies[path] for path in self.paths]):
            rows += len(batch)
            yield batch
        if rows != self.rows:
            raise changed(self.path)


@dataclass(frozen=True, eq=False)
class DirectShard:
    """Records that can be had one by one as they are: in memory, or each in a file of its own."""

    content_hashes: dict[str, str]
    key: str
    rows: int
    read: RowReader
    size: RowSize
    path = first_fault = None

    def open(self, cache: ShardCache, ahead: bool = False) -> OpenShard:
        return OpenShard(self.read, self.size)


Shard = StoredShard | DirectShard
