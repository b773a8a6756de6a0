"""Moving between right-padded batches, one packed row, and length-sorted sub-batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor without waiting for the kernels already queued."""
    if device.type == "cuda":
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


class PackedLayout:
    """Where each example's tokens lie, in a right-padded batch and in one packed row.

    Everything is derived from host integers, so nothing here waits for the device.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = list(lengths)
        self.device = device
        self.longest = max(self.lengths)
        self.total = sum(self.lengths)
        self.has_padding = self.total < len(self.lengths) * self.longest

    # Indices are worked out in NumPy, whose calls cost the host a fraction of torch's.
    @cached_property
    def _host_mask(self) -> np.ndarray:
        return np.arange(self.longest) < np.array(self.lengths)[:, None]

    def _upload(self, values: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(values), self.device)

    @cached_property
    def mask(self) -> Tensor:
        """[batch, longest], true at real tokens."""
        return self._upload(self._host_mask)

    @cached_property
    def _slots(self) -> Tensor:
        """[tokens]: each token's index in the flattened [batch, longest] grid."""
        return self._upload(np.flatnonzero(self._host_mask))

    @cached_property
    def positions(self) -> Tensor:
        """[tokens]: each token's index within its own example."""
        return self._slots % self.longest

    @cached_property
    def boundaries(self) -> Tensor:
        """[batch + 1]: where each example starts in the packed row, then the row's length."""
        return self._upload(np.array([0, *accumulate(self.lengths)], dtype=np.int32))

    def pack(self, padded: Tensor) -> Tensor:
        """[batch, at least longest, ...] -> [tokens, ...]."""
        if padded.shape[1] > self.longest:
            padded = padded[:, : self.longest]
        grid = padded.flatten(0, 1)
        return grid.index_select(0, self._slots) if self.has_padding else grid

    def pad(self, packed: Tensor, width: int | None = None) -> Tensor:
        """[tokens, ...] -> [batch, width (by default longest), ...], with zeros at padding."""
        batch, features = len(self.lengths), packed.shape[1:]
        if self.has_padding:
            grid = packed.new_zeros(batch * self.longest, *features)
            packed = grid.index_copy_(0, self._slots, packed)
        padded = packed.view(batch, self.longest, *features)
        if width is None or width == self.longest:
            return padded
        return torch.cat([padded, padded.new_zeros(batch, width - self.longest, *features)], dim=1)


@dataclass
class PaddedRows:
    """Right-padded [batch, length] model inputs, `input_ids` among them, and their lengths."""

    tensors: dict[str, Tensor]
    lengths: list[int]

    def __post_init__(self) -> None:
        batch, width = self.ids.shape
        if len(self.lengths) != batch or not all(0 < n <= width for n in self.lengths):
            raise ValueError(
                f"a [{batch}, {width}] batch needs {batch} lengths from 1 to {width}, "
                f"not {self.lengths}"
            )

    @property
    def ids(self) -> Tensor:
        return self.tensors["input_ids"]

    @cached_property
    def layout(self) -> PackedLayout:
        return PackedLayout(self.lengths, self.ids.device)

    def packed(self) -> dict[str, Tensor]:
        """The real tokens as a batch of one row: [1, tokens]."""
        return {name: self.layout.pack(values)[None] for name, values in self.tensors.items()}

    def select(self, examples: list[int]) -> "PaddedRows":
        """These examples, cut to the longest of them."""
        lengths = [self.lengths[example] for example in examples]
        index = to_device(torch.tensor(examples), self.ids.device)
        return PaddedRows({k: v[index, : max(lengths)] for k, v in self.tensors.items()}, lengths)


def group_by_length(sides: Sequence[PaddedRows], max_padding: float) -> list[list[int]]:
    """Sort examples into groups, each padded by at most this share of its size.

    `sides` holds the same examples' inputs: one entry, or source and target.
    """
    shapes = list(zip(*(side.lengths for side in sides), strict=True))
    groups: list[list[int]] = []
    for example in sorted(range(len(shapes)), key=shapes.__getitem__, reverse=True):
        members = [shapes[member] for member in (*groups[-1], example)] if groups else []
        size = len(members) * sum(map(max, zip(*members, strict=True)))
        if groups and size - sum(map(sum, members)) <= max_padding * size:
            groups[-1].append(example)
        else:
            groups.append([example])
    return groups
