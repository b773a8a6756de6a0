"""Cutting work by bytes as well as by count, so that long records do not fill the memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def size_of(value: Any) -> int:
    """Roughly the bytes that a record holds. A character counts as one."""
    if isinstance(value, dict):
        value = value.values()
    elif isinstance(value, list) and value and isinstance(value[0], (int, float)):
        return 8 * len(value)
    elif isinstance(value, (str, bytes)):
        return len(value)
    elif not isinstance(value, (list, tuple)):
        return value.nbytes if isinstance(value, np.ndarray) else 8
    size = 0
    for item in value:  # This runs for every field of every record, so the common kinds come first.
        if type(item) is str:
            size += len(item)
        elif item is not None:
            size += 8 if type(item) is int else size_of(item)
    return size


def in_chunks(
    items: Iterable[T], count: int, size: int, measure: Callable[[T], int] = size_of
) -> Iterator[list[T]]:
    """Each chunk ends with the item that brings it to `count` items or `size` bytes."""
    chunk: list[T] = []
    filled = 0
    for item in items:
        chunk.append(item)
        filled += measure(item)
        if len(chunk) == count or filled >= size:
            yield chunk
            chunk, filled = [], 0
    if chunk:
        yield chunk
