"""Seeded, disjoint and complete splits."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from relit.runtime.errors import RelitError

# In floating point 100 * 0.29 is below 29, and 0.33 + 0.56 + 0.11 is above 1.
_TOLERANCE = 1e-12


def split_subsets(items: Any, ratios: Sequence[float], seed: int = 0) -> list[Any]:
    """Split a list or a data set at random into subsets that keep the original order.

    A subset has floor(n * ratio) items. If the ratios total 1, the leftovers join the first
    subset: 101 items at [0.8, 0.1, 0.1] give 81, 10 and 10. If they total less, the rest is an
    extra first subset: 101 items at [0.1, 0.15] give 76, 10 and 15.

    Args:
        items: A list, a `datasets.Dataset` or a map-style torch data set. The subsets are
            lists, `datasets.Dataset`s or `torch.utils.data.Subset`s respectively.
        ratios: Each subset's share of the items.
        seed: The same seed gives the same split.
    """
    from torch.utils.data import Dataset, IterableDataset, Subset

    # Whoever holds a datasets.Dataset has imported the library already.
    datasets = sys.modules.get("datasets")
    indexable = hasattr(items, "__len__") and hasattr(items, "__getitem__")
    has_keys = hasattr(items, "keys") and not isinstance(items, Dataset)  # a dict or a DataFrame
    if not indexable or has_keys or isinstance(items, str | IterableDataset):
        raise RelitError(
            f"cannot split a {type(items).__name__}: give a list, a datasets.Dataset "
            "or a map-style torch data set"
        )
    subsets = split_indices(len(items), ratios, seed)
    if datasets is not None and isinstance(items, datasets.Dataset):
        return [items.select(indices) for indices in subsets]
    if isinstance(items, Sequence | np.ndarray):
        return [[items[index] for index in indices.tolist()] for indices in subsets]
    return [Subset(items, indices.tolist()) for indices in subsets]


def subset_size(count: int, ratio: float) -> int:
    return math.floor(count * ratio * (1 + _TOLERANCE))


def split_indices(count: int, ratios: Sequence[float], seed: int) -> list[np.ndarray]:
    """Return the ascending indices of each subset that `split_subsets` makes of `count` items."""
    if not all(ratio >= 0 for ratio in ratios):
        raise RelitError(f"split ratios must be 0 or more, but are {list(ratios)}")
    total = math.fsum(ratios)
    if total > 1 + _TOLERANCE:
        raise RelitError(f"split ratios {list(ratios)} total {total:.12g}; the most is 1")
    later = ratios[1:] if total >= 1 - _TOLERANCE else ratios
    sizes = [subset_size(count, ratio) for ratio in later]
    ends = np.cumsum([count - sum(sizes), *sizes])
    # NumPy keeps a bit generator's stream across releases, but not Generator.permutation's.
    order = np.argsort(np.random.PCG64(seed % 2**64).random_raw(count), kind="stable")
    return [np.sort(indices) for indices in np.split(order, ends[:-1])]
