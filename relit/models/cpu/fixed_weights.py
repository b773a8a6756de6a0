"""Copies of weights in oneDNN's own order, for as long as the weights do not change.

oneDNN otherwise reorders a weight at each call, which for the few rows of a step of generation
takes as long as multiplying.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

_MIN_ELEMENTS = 2**16
_MAX_BYTES = 2**30  # Of all copies together.


@dataclass
class _Copies:
    room: int
    seen: set[nn.Module] = field(default_factory=set)
    by_layer: dict[nn.Module, Tensor | None] = field(default_factory=dict)


_copies: ContextVar[_Copies | None] = ContextVar("copies", default=None)


@contextmanager
def fixed_weights() -> Iterator[None]:
    """Promise that no weight changes in this block. The copies are freed at its end."""
    token = _copies.set(_Copies(_MAX_BYTES))
    try:
        yield
    finally:
        _copies.reset(token)


def reordered(layer: nn.Module, weight: Tensor) -> Tensor | None:
    """The copy of a layer's [outputs, inputs] weight, if it may have one and that is worthwhile."""
    if (copies := _copies.get()) is None:
        return None
    if layer not in copies.seen:  # An encoder's layers run only once.
        copies.seen.add(layer)
    elif layer not in copies.by_layer:
        copies.by_layer[layer] = None
        reorder = getattr(torch.ops.mkldnn, "_reorder_linear_weight", None)  # A private name.
        if reorder and weight.numel() >= _MIN_ELEMENTS and weight.nbytes <= copies.room:
            copies.room -= weight.nbytes
            copies.by_layer[layer] = reorder(weight.contiguous(), 16)  # The rows are only a hint.
    return copies.by_layer.get(layer)
