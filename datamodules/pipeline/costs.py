"""What examples and records will cost to compute, told from Arrow's offsets with no value read."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

# A resume lets these columns change, so they must not decide where an example goes.
_INCIDENTAL = ("origin", "record_id", "label_name")


def example_costs(dataset: Any) -> np.ndarray | None:
    """Each example's count of tokens, or else of text. None if all examples look alike.

    `dataset` is a `datasets.Dataset`. Any list of numbers passes for tokens.
    """
    fields = [field for field in dataset.data.schema if field.name not in _INCIDENTAL]
    for is_wanted in (_holds_numbers, _holds_text):
        costs = dataset_sizes(dataset, [field.name for field in fields if is_wanted(field.type)])
        if costs.min() < costs.max():
            return costs
    return None


def dataset_sizes(dataset: Any, columns: Iterable[str]) -> np.ndarray:
    """The `row_sizes` of these columns of a `datasets.Dataset`."""
    return _selected(dataset, row_sizes(dataset.data.table.select(list(columns))))


def list_lengths(dataset: Any, column: str) -> np.ndarray:
    return _selected(dataset, _item_counts(dataset.data[column]))


def _selected(dataset: Any, values: np.ndarray) -> np.ndarray:
    """A `Dataset` of chosen rows keeps the whole table, and their numbers in it."""
    return values if dataset._indices is None else values[dataset._indices.column(0).to_numpy()]


def row_sizes(table: pa.Table) -> np.ndarray:
    """For each row, its bytes of text or data and the number of its other values."""
    return sum(map(_sizes, table.columns), np.zeros(len(table), np.int64))


def _sizes(column: pa.ChunkedArray) -> np.ndarray:
    kind = column.type
    if _is_text(kind) or kind in (pa.binary(), pa.large_binary()):
        return compute.binary_length(column).fill_null(0).to_numpy()
    if pa.types.is_struct(kind):
        return sum(map(_sizes, column.flatten()), np.zeros(len(column), np.int64))
    if not _is_list(kind):
        return np.ones(len(column), np.int64)
    counts = _item_counts(column)
    if pa.types.is_primitive(kind.value_type):
        return counts
    before_item = np.append(0, _sizes(compute.list_flatten(column)).cumsum())
    return np.diff(before_item[counts.cumsum()], prepend=0)


def _item_counts(lists: pa.ChunkedArray) -> np.ndarray:
    return compute.list_value_length(lists).fill_null(0).to_numpy()


def _holds_numbers(kind: pa.DataType) -> bool:
    if not _is_list(kind):
        return False
    item = kind.value_type
    return pa.types.is_integer(item) or pa.types.is_floating(item) or _holds_numbers(item)


def _holds_text(kind: pa.DataType) -> bool:
    return _is_text(kind) or any(_holds_text(kind.field(n).type) for n in range(kind.num_fields))


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def _is_list(kind: pa.DataType) -> bool:
    types = pa.types
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
