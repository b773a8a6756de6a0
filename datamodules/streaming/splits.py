"""`val_fraction` and `test_fraction` on a stream: which rows of each shard go to which split."""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from relit.runtime.seeds import derive

from ..pipeline.order import epoch_order
from ..splits import subset_size
from .order import Share
from .shards import Shard

# Held-out rows come from few shards, or each validation would fetch the whole corpus.
_LEAST_SHARDS_HELD_OUT_FROM = 16

# A shard's shares of train, val and test, which are the sides 0, 1 and 2.
Carved = list[tuple[Share, ...]]


def by_position(shards: list[Shard], fractions: list[float], seed: int) -> Carved:
    """Exact sizes, with no record read."""
    val, test = (subset_size(sum(shard.rows for shard in shards), share) for share in fractions)
    chosen: list[int] = []
    rows = 0
    for number in epoch_order(len(shards), derive(seed, "held-out shards"), 0).tolist():
        if rows >= val + test and len(chosen) >= _LEAST_SHARDS_HELD_OUT_FROM:
            break
        chosen.append(number)
        rows += shards[number].rows
    held_out = _spread(val + test, [shards[number].rows for number in chosen])
    carved: Carved = [(Share(s, s.rows), Share(s, 0), Share(s, 0)) for s in shards]
    for number, both, in_val in zip(chosen, held_out, _spread(val, held_out), strict=True):
        counts = [shards[number].rows - both, in_val, both - in_val]
        sides = partial(_shuffled_sides, counts, derive(seed, "held-out rows", number))
        carved[number] = _shares(shards[number], counts, sides)
    return carved


def side_of(group: int, fractions: list[float], seed: int) -> int:
    """A group's side follows from its hash, so it is the same in every shard and source."""
    chance = derive(seed, "held-out group", group) / 2**64
    return 1 if chance < fractions[0] else 2 if chance < math.fsum(fractions) else 0


def by_saved_sides(shard: Shard, path: Path) -> tuple[Share, ...]:
    """`path` holds one byte per row: its side."""
    sides = partial(np.fromfile, path, np.uint8)
    return _shares(shard, np.bincount(sides(), minlength=3).tolist(), sides)


def _spread(total: int, sizes: list[int]) -> list[int]:
    """Divide `total` in proportion to `sizes`."""
    whole = max(1, sum(sizes))
    ends = [0, *(end * total // whole for end in accumulate(sizes))]
    return [end - start for start, end in pairwise(ends)]


def _shuffled_sides(counts: list[int], seed: int) -> np.ndarray:
    return np.repeat(np.arange(3, dtype=np.uint8), counts)[epoch_order(sum(counts), seed, 0)]


def _shares(shard: Shard, counts: list[int], sides: Callable[[], np.ndarray]) -> tuple[Share, ...]:
    return tuple(Share(shard, n, partial(_rows_on, side, sides)) for side, n in enumerate(counts))


def _rows_on(side: int, sides: Callable[[], np.ndarray]) -> np.ndarray:
    return np.flatnonzero(sides() == side)
