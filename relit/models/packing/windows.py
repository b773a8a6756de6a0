"""Recognises a sliding window in the function from which transformers would build a mask."""

from collections.abc import Callable
from functools import cache
from types import FunctionType

import torch
from transformers.masking_utils import (
    sliding_window_bidirectional_mask_function,
    sliding_window_causal_mask_function,
)

from relit.models.packing.flash import SlidingWindow


def sliding_window(mask_function: Callable, size: int) -> SlidingWindow | None:
    """The window that `mask_function` describes, or None if it describes anything more or else."""
    for make in (sliding_window_causal_mask_function, sliding_window_bidirectional_mask_function):
        if _same(mask_function, make(size)):
            return _extent(make, size)
    return None


def _same(one: object, other: object) -> bool:
    """Whether two closures are the same code around the same numbers."""
    if isinstance(one, FunctionType) and isinstance(other, FunctionType):
        return one.__code__ is other.__code__ and _same(
            *(tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (one, other))
        )
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return isinstance(one, int) and one == other


@cache
def _extent(make: Callable[[int], Callable], size: int) -> SlidingWindow:
    """Read off the function, as one kind of window counts the query itself and the other not."""
    query, keys = size + 1, torch.arange(2 * size + 3, device="cpu")
    seen = keys[make(size)(0, 0, keys[query], keys)]
    return query - int(seen[0]), int(seen[-1]) - query
