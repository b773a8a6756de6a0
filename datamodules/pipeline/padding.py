"""Examples of uneven length as tensors."""

from collections.abc import Sequence
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from relit.tasks.pairs import IGNORED

from .checking import BOOKKEEPING


def padded(rows: Sequence[Sequence[int]], value: int) -> Tensor:
    """[rows, longest], filled on the right with `value`."""
    array = np.full((len(rows), max(map(len, rows))), value, dtype=np.int64)
    for target, row in zip(array, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(array)


def padded_batch(examples: list[dict[str, Any]], pad_id: int) -> dict[str, Any]:
    """Numbers as [examples] tensors, lists of them as [examples, longest], the rest as lists."""
    fills = {"input_ids": pad_id, "labels": IGNORED}
    batch: dict[str, Any] = {}
    for name in [name for name in examples[0] if name not in BOOKKEEPING.names]:
        values = [example[name] for example in examples]
        are_lists = all(isinstance(value, list | np.ndarray) for value in values)
        items = list(chain.from_iterable(values)) if are_lists else values
        if not all(isinstance(item, Real) for item in items):
            batch[name] = values
        elif are_lists:
            rows = torch.tensor(items, dtype=None if items else torch.long)
            batch[name] = pad_sequence(rows.split(list(map(len, values))), True, fills.get(name, 0))
        else:
            batch[name] = torch.tensor(values)
    if "input_ids" in batch:
        batch["lengths"] = [len(example["input_ids"]) for example in examples]
        batch["attention_mask"] = padded([[1] * length for length in batch["lengths"]], 0)
    return batch
