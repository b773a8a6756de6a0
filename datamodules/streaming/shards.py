"""Each kind of shard: how it is checked, unpacked into rows, and how a row becomes a record."""

import hashlib
import json
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
import xxhash

from relit.runtime.errors import RelitError
from relit.runtime.seeds import digest

from ..sources.files import format_suffix, open_file, open_stored, read_lines, reporting
from ..sources.formats import Records, json_layout, parse_json, reader_of
from ..sources.mds import MDSFile
from ..sources.transfer import fetched, last_bytes, stored_size
from .shard_cache import ShardCache

# From a row's number, counted from 0, to its origin and its record under the file's own names.
Rows = Callable[[int], tuple[str, Any]]

# Raise it whenever a shard's count, mark or unpacked form changes.
VERSION = 1
_BATCH_ROWS = 1024


class Format(Protocol):
    def check(self, mark: str, path: str) -> None:
        """Raise unless the file, or its copy, is the one that was counted."""

    def batches(self, paths: list[str]) -> Iterator[pa.RecordBatch]: ...

    def record(self, path: str, row: int, cells: dict[str, Any]) -> tuple[str, Any]: ...


@dataclass(frozen=True, eq=False)
class StoredShard:
    """A file, or a few that are read together. Its rows are read from the shard cache."""

    # In the reader's order. One file may serve twice, as a target and as a reference.
    paths: list[str]
    # By path, what stands for each file's content wherever it lies. Checkpoints hold them.
    marks: dict[str, str]
    # Also changes with a file's place and date, and so where a mark would miss a change.
    key: str
    rows: int
    size: int
    format: Format

    def open(self, cache: ShardCache, ahead: bool = False) -> Rows | None:
        table = cache.open(self.key, self._unpack, self.rows, self.size, ahead)
        if table is None:
            return None
        columns = list(zip(table.column_names, table.columns, strict=True))
        path, record = self.paths[0], self.format.record
        return lambda row: record(path, row, {name: cells[row].as_py() for name, cells in columns})

    def _unpack(self, scratch: Path) -> Iterator[pa.RecordBatch]:
        copies = {
            path: fetched(path, scratch, partial(self.format.check, mark))
            for path, mark in self.marks.items()
        }
        paths = [copies[path] for path in self.paths]
        rows = 0
        for batch in self.format.batches(paths):
            rows += len(batch)
            yield batch
        if rows != self.rows:
            raise _changed(paths[0])


@dataclass(frozen=True, eq=False)
class DirectShard:
    """Records that can be had one by one as they are: in memory, or each in a file of its own."""

    marks: dict[str, str]
    key: str
    rows: int
    read: Rows

    def open(self, cache: ShardCache, ahead: bool = False) -> Rows:
        return self.read


Shard = StoredShard | DirectShard


class Ready(dict[str, Any]):
    """A record from a task's own reader, whose fields need no renaming."""


@dataclass(frozen=True)
class Lines:
    """Text, or JSON Lines. A line is parsed only by the worker that needs it."""

    is_json: bool

    def check(self, mark: str, path: str) -> None:
        _expect(path, content_mark(path), mark)

    def batches(self, paths: list[str]) -> Iterator[pa.RecordBatch]:
        lines: Iterator[tuple[int, str]] = enumerate(read_lines(paths[0]), 1)
        if self.is_json:
            lines = (pair for pair in lines if pair[1].strip())
        return _batched(lines, number=pa.int64(), line=pa.large_string())

    def record(self, path: str, row: int, cells: dict[str, Any]) -> tuple[str, Any]:
        number, line = cells.values()
        return f"{path}, line {number}", parse_json(line, path, number) if self.is_json else line


@dataclass(frozen=True)
class Parsed:
    """A table or a JSON document, whose records show only when all of it is parsed."""

    wanted: list[str]

    def check(self, mark: str, path: str) -> None:
        _expect(path, content_mark(path), mark)

    def batches(self, paths: list[str]) -> Iterator[pa.RecordBatch]:
        (path,) = paths
        records = reader_of(path)(path, self.wanted)
        rows = ((json.dumps([origin.removeprefix(path), raw]),) for origin, raw in records)
        with reporting(path):  # JSON may be just shallow enough to read, but not to write.
            yield from _batched(rows, json=pa.large_string())

    def record(self, path: str, row: int, cells: dict[str, Any]) -> tuple[str, Any]:
        place, raw = json.loads(cells["json"])
        return path + place, raw


@dataclass(frozen=True)
class Parquet:
    # Otherwise it was read whole to be counted, and has a mark of all its bytes.
    by_footer: bool

    def check(self, mark: str, path: str) -> None:
        _expect(path, footer_survey(path)[2] if self.by_footer else content_mark(path), mark)

    def batches(self, paths: list[str]) -> Iterator[pa.RecordBatch]:
        from pyarrow.parquet import ParquetFile

        with open_file(paths[0], seekable=True) as file:
            content = ParquetFile(file, page_checksum_verification=True)
            yield from content.iter_batches(_BATCH_ROWS, use_threads=False)

    def record(self, path: str, row: int, cells: dict[str, Any]) -> tuple[str, Any]:
        return f"{path}, row {row + 1}", cells


@dataclass(frozen=True)
class MDS:
    file: MDSFile

    def check(self, mark: str, path: str) -> None:
        self.file.stored_bytes(path)

    def batches(self, paths: list[str]) -> Iterator[pa.RecordBatch]:
        return _batched(zip(self.file.split_rows(paths[0])), row=pa.large_binary())

    def record(self, path: str, row: int, cells: dict[str, Any]) -> tuple[str, Any]:
        return self.file.record(row + 1, cells["row"])


@dataclass(frozen=True)
class Own:
    """Files that a task reads itself, into records whose fields always have the same types."""

    read: Callable[[list[str]], Records]

    def check(self, mark: str, path: str) -> None:
        _expect(path, content_mark(path), mark)

    def batches(self, paths: list[str]) -> Iterator[pa.RecordBatch]:
        rows = (
            {**raw, "origin": origin.removeprefix(paths[0])} for origin, raw in self.read(paths)
        )
        while chunk := list(islice(rows, _BATCH_ROWS)):
            yield pa.RecordBatch.from_pylist(chunk)

    def record(self, path: str, row: int, cells: dict[str, Any]) -> tuple[str, Any]:
        return path + cells.pop("origin"), Ready(cells)


def is_json_lines(path: str) -> bool:
    return "json" in format_suffix(path) and json_layout(path)[0]


def content_mark(path: str) -> str:
    with reporting(path), open_stored(path) as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def footer_survey(path: str) -> tuple[int, int, str]:
    """A Parquet file's rows, size and mark, from its last bytes alone."""
    from pyarrow.parquet import read_metadata

    size = stored_size(path) or 0
    tail = last_bytes(path, size, 2**16)
    if len(tail) < 12 or not tail.endswith(b"PAR1"):
        raise RelitError(f"{path}: is cut short, or is not Parquet; copy or download it again")
    length = struct.unpack("<I", tail[-8:-4])[0] + 8
    footer = tail[-length:] if length <= len(tail) else last_bytes(path, size, length)
    with reporting(path):
        return (
            read_metadata(pa.BufferReader(b"PAR1" + footer)).num_rows,
            size,
            digest([size, footer]),
        )


def _batched(rows: Iterator[tuple[Any, ...]], **types: pa.DataType) -> Iterator[pa.RecordBatch]:
    schema = pa.schema(types)
    while chunk := list(islice(rows, _BATCH_ROWS)):
        yield pa.record_batch(list(zip(*chunk, strict=True)), schema=schema)


def _expect(path: str, found: str, mark: str) -> None:
    if found != mark:
        raise _changed(path)


def _changed(path: str) -> RelitError:
    return RelitError(f"{path}: is corrupt, or has changed since its rows were counted; restore it")
