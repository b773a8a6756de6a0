"""Parquet files, in batches of a bounded size."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from relit.runtime.interruption import between_pieces

from .class_labels import class_names, with_class_names
from .faults import BadRecord
from .files import one_line, open_file

_BATCH_ROWS = 1024
_BATCH_BYTES = 2**23


def read_batches(path: str) -> Iterator[pa.RecordBatch]:
    from pyarrow.parquet import ParquetFile

    with open_file(path, seekable=True) as file:
        # Without a buffer, or with pre_buffer, Arrow reads each row group whole.
        content = ParquetFile(
            file, page_checksum_verification=True, buffer_size=2**20, pre_buffer=False
        )
        groups = map(content.metadata.row_group, range(content.num_row_groups))
        row_bytes = max((g.total_byte_size // max(1, g.num_rows) for g in groups), default=0)
        rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES // max(1, row_bytes))
        for batch in content.iter_batches(rows, use_threads=False):
            between_pieces()
            yield batch


def read_schema(path: str) -> pa.Schema:
    from pyarrow import parquet

    with open_file(path, seekable=True) as file:
        return parquet.read_schema(file)


def read_rows(path: str) -> Iterator[tuple[str, Any]]:
    number = 0
    for batch in read_batches(path):
        labels = class_names(batch.schema)
        try:
            rows = batch.to_pylist()
        except (ValueError, OverflowError):
            rows = None
        for offset in range(len(batch)):
            number += 1
            origin = f"{path}, row {number}"
            try:
                row = batch.slice(offset, 1).to_pylist()[0] if rows is None else rows[offset]
                yield origin, with_class_names(row, labels)
            except (ValueError, OverflowError) as error:
                yield origin, unreadable_cell(origin, error)


def unreadable_cell(origin: str, error: Exception) -> BadRecord:
    """Parquet checks neither that text is UTF-8 nor that Python can hold a date."""
    return BadRecord(origin, f"a cell cannot be read: {one_line(error)}")
