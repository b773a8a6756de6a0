"""Cutting work by bytes as well as by count, so that long records do not fill the memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def size_of(value: Any) -> int:
    """Roughly the bytes that a record holds. A character counts as one."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(map(size_of, filter(_is_present, value.values())))
    if isinstance(value, list | tuple):
        are_numbers = isinstance(value, list) and value and isinstance(value[0], int | float)
        return 8 * len(value) if are_numbers else sum(map(size_of, value))
    return value.nbytes if isinstance(value, np.ndarray) else 8


def _is_present(value: Any) -> bool:
    return value is not None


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
