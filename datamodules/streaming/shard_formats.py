"""Each format of shard: how it is checked, unpacked into rows, and how a row becomes a record."""

import hashlib
import json
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa
import xxhash

from relit.runtime.seeds import digest

from ..pipeline.chunks import in_chunks
from ..sources import parquet
from ..sources.class_labels import class_names, with_class_names
from ..sources.faults import BadRecord, ReadError
from ..sources.files import open_stored, reporting
from ..sources.formats import Records, filled_lines, json_record, reader_of
from ..sources.lines import encoding_fault, read_lines
from ..sources.mds import MDSFile
from ..sources.naming import ReadOptions
from ..sources.transfer import last_bytes, stored_size

# From a row's number, counted from 0, to its origin and its record under the file's own names.
RowReader = Callable[[int], tuple[str, Any]]

# This column holds the cause for a record that was found bad in unpacking, and null for the rest.
FAULT = "relit: fault"
_BATCH_ROWS = 1024
_BATCH_BYTES = 2**23


class Format(Protocol):
    def check(self, content_hash: str, path: str) -> None:
        """Raise unless the file, or its copy, is the one that was counted."""

    def batches(self, paths: list[str]) -> Iterator[pa.RecordBatch]: ...

    def reader(self, path: str, table: pa.Table) -> RowReader:
        """`table` holds what `batches` gave."""


class Ready(dict[str, Any]):
    """A record from a task's own reader, whose fields need no renaming."""


class _HashedWhole:
    def check(self, content_hash: str, path: str) -> None:
        if hash_content(path) != content_hash:
            raise changed(path)


@dataclass(frozen=True)
class Lines(_HashedWhole):
    """Text, or JSON Lines. A line is parsed only by the worker that needs it."""

    is_json: bool

    def batches(self, paths: list[str]) -> Iterator[pa.RecordBatch]:
        lines = filled_lines(paths[0]) if self.is_json else enumerate(read_lines(paths[0]), 1)
        rows = (
            (number, None, fault) if (fault := encoding_fault(line)) else (number, line, None)
            for number, line in lines
        )
        types = {"number": pa.int64(), "line": pa.large_string(), FAULT: pa.string()}
        return _batched(rows, types, lambda row: len(row[1] or ""))

    def reader(self, path: str, table: pa.Table) -> RowReader:
        numbers, lines, faults = table.columns

        def read(row: int) -> tuple[str, Any]:
            number, line = numbers[row].as_py(), lines[row].as_py()
            if line is not None and self.is_json:
                return json_record(path, number, line)
            origin = f"{path}, line {number}"
            return origin, BadRecord(origin, faults[row].as_py()) if line is None else line

        return read


@dataclass(frozen=True)
class Parsed(_HashedWhole):
    """A table or a JSON document, whose records show only when all of it is parsed."""

    options: ReadOptions

    def batches(self, paths: list[str]) -> Iterator[pa.RecordBatch]:
        (path,) = paths
        records = _with_faults(path, reader_of(path, self.options)(path, self.options))
        rows = ((json.dumps([place, raw]), fault) for place, raw, fault in records)
        types = {"json": pa.large_string(), FAULT: pa.string()}
        with reporting(path):  # JSON may be just shallow enough to read, but not to write.
            yield from _batched(rows, types, lambda row: len(row[0]))

    def reader(self, path: str, table: pa.Table) -> RowReader:
        texts, faults = table.columns

        def read(row: int) -> tuple[str, Any]:
            place, raw = json.loads(texts[row].as_py())
            fault = faults[row].as_py() if raw is None else None
            return path + place, raw if fault is None else BadRecord(path + place, fault)

        return read


@dataclass(frozen=True)
class Parquet:
    # Otherwise it was read whole to be counted, and its hash covers all its bytes.
    by_footer: bool

    def check(self, content_hash: str, path: str) -> None:
        if (read_footer(path)[2] if self.by_footer else hash_content(path)) != content_hash:
            raise changed(path)

    def batches(self, paths: list[str]) -> Iterator[pa.RecordBatch]:
        return parquet.read_batches(paths[0])

    def reader(self, path: str, table: pa.Table) -> RowReader:
        columns = list(zip(table.column_names, table.columns, strict=True))
        labels = class_names(table.schema)

        def read(row: int) -> tuple[str, Any]:
            origin = f"{path}, row {row + 1}"
            try:
                record = {name: cells[row].as_py() for name, cells in columns}
            except (ValueError, OverflowError) as error:
                return origin, parquet.unreadable_cell(origin, error)
            return origin, with_class_names(record, labels)

        return read


@dataclass(frozen=True)
class MDS:
    file: MDSFile

    def check(self, content_hash: str, path: str) -> None:
        self.file.stored_bytes(path)

    def batches(self, paths: list[str]) -> Iterator[pa.RecordBatch]:
        rows = zip(self.file.split_rows(paths[0]))
        return _batched(rows, {"row": pa.large_binary()}, lambda row: len(row[0]))

    def reader(self, path: str, table: pa.Table) -> RowReader:
        rows = table["row"]
        return lambda row: self.file.record(row + 1, rows[row].as_py())


@dataclass(frozen=True)
class Own(_HashedWhole):
    """Files that a task reads itself, into records whose fields always have the same types."""

    read: Callable[[list[str]], Records]

    def batches(self, paths: list[str]) -> Iterator[pa.RecordBatch]:
        types = {"place": pa.string(), "record": pa.null(), FAULT: pa.string()}
        waiting: list[tuple[Any, ...]] = []
        for chunk in in_chunks(_with_faults(paths[0], self.read(paths)), _BATCH_ROWS, _BATCH_BYTES):
            waiting += chunk
            if types["record"] == pa.null():  # Bad records wait until a good one gives the type.
                types["record"] = pa.array([raw for _, raw, _ in chunk]).type
            if types["record"] != pa.null():
                yield _batch(waiting, types)
                waiting = []
        if waiting:
            yield _batch(waiting, types)

    def reader(self, path: str, table: pa.Table) -> RowReader:
        def read(row: int) -> tuple[str, Any]:
            place, raw, fault = (column[row].as_py() for column in table.columns)
            return path + place, Ready(raw) if fault is None else BadRecord(path + place, fault)

        return read


def hash_content(path: str) -> str:
    with reporting(path), open_stored(path) as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def read_footer(path: str) -> tuple[int, int, str]:
    """A Parquet file's rows, size and hash, from its last bytes alone."""
    from pyarrow.parquet import read_metadata

    size = stored_size(path) or 0
    tail = last_bytes(path, size, 2**16)
    if len(tail) < 12 or not tail.endswith(b"PAR1"):
        raise ReadError(f"{path}: is cut short, or is not Parquet; copy or download it again")
    length = struct.unpack("<I", tail[-8:-4])[0] + 8
    footer = tail[-length:] if length <= len(tail) else last_bytes(path, size, length)
    with reporting(path):
        rows = read_metadata(pa.BufferReader(b"PAR1" + footer)).num_rows
    return rows, size, digest([size, footer])


def changed(path: str) -> ReadError:
    return ReadError(f"{path}: is corrupt, or has changed since its rows were counted; restore it")


def _with_faults(path: str, records: Records) -> Iterator[tuple[str, Any, str | None]]:
    """Each record's place in the file, and either the record or the cause that makes it bad."""
    for origin, raw in records:
        if isinstance(raw, BadRecord):
            yield raw.origin.removeprefix(path), None, raw.cause
        else:
            yield origin.removeprefix(path), raw, None


def _batched(
    rows: Iterable[tuple[Any, ...]], types: dict[str, pa.DataType], size: Callable[[Any], int]
) -> Iterator[pa.RecordBatch]:
    return (_batch(chunk, types) for chunk in in_chunks(rows, _BATCH_ROWS, _BATCH_BYTES, size))


def _batch(rows: list[tuple[Any, ...]], types: dict[str, pa.DataType]) -> pa.RecordBatch:
    return pa.record_batch(list(zip(*rows, strict=True)), schema=pa.schema(types))
