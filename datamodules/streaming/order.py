"""Which row is at which position of an epoch. Any position is found without those before it."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np

from relit.runtime.seeds import derive

from ..pipeline.order import epoch_order
from .shards import Shard

# A mixture has its exact proportions, to a few records, in each run of this many.
_MIXED_AT_ONCE = 4096


@dataclass(frozen=True)
class Share:
    """The rows of one shard that belong to a split."""

    shard: Shard
    count: int
    # This gives their numbers, unless they are all of the shard's. It is called when they are due.
    choose: Callable[[], np.ndarray] | None = None

    def rows(self) -> Sequence[int]:
        # An array's memoryview gives Python's own ints, and faster than the array gives NumPy's.
        return range(self.count) if self.choose is None else self.choose().data


class ShuffleWindow:
    """A few shards whose rows are shuffled together."""

    def __init__(self, shares: list[Share], following: list[Share], seed: int | None) -> None:
        self.shards = [share.shard for share in shares]
        self.following = [share.shard for share in following]
        self._rows = [share.rows() for share in shares]
        self._starts = [0, *accumulate(share.count for share in shares)]
        size = self._starts[-1]
        self._order = range(size) if seed is None else epoch_order(size, seed, 0).data

    def __getitem__(self, position: int) -> tuple[Shard, int]:
        place = self._order[position]
        number = bisect_right(self._starts, place) - 1
        return self.shards[number], self._rows[number][place - self._starts[number]]


class _Pass:
    """Once through a source: its shards shuffled, then cut into windows of near-equal width."""

    def __init__(self, shares: list[Share], width: int, seed: int | None) -> None:
        self.seed = seed
        if seed is not None:
            shares = [shares[number] for number in epoch_order(len(shares), seed, 0)]
        count = math.ceil(len(shares) / width)
        cuts = [len(shares) * number // count for number in range(count + 1)]
        self._groups = [shares[start:end] for start, end in pairwise(cuts)] + [[]]
        self._starts = [0, *accumulate(sum(s.count for s in group) for group in self._groups)]
        self._current: tuple[int, ShuffleWindow] | None = None

    def __getitem__(self, position: int) -> tuple[ShuffleWindow, int]:
        number = bisect_right(self._starts, position) - 1
        if self._current is None or self._current[0] != number:
            seed = None if self.seed is None else derive(self.seed, "window", number)
            self._current = (
                number,
                ShuffleWindow(self._groups[number], self._groups[number + 1], seed),
            )
        return self._current[1], position - self._starts[number]


@dataclass(frozen=True)
class StreamPlan:
    """All that decides the order, besides the epoch."""

    sources: list[list[Share]]
    # None keeps the input order.
    seed: int | None = None
    window: int = 1
    # With these the sources cycle, each at its own pace and on across epochs.
    weights: Sequence[Fraction] = (Fraction(1),)
    epoch_size: int | None = None
    # A mixture's sources have names, by which messages tell them apart.
    names: Sequence[str | None] = (None,)

    def __len__(self) -> int:
        return self.epoch_size or sum(share.count for share in self.sources[0])


class Order:
    """Looks positions up in a plan. What it remembers only saves time."""

    def __init__(self, plan: StreamPlan) -> None:
        self._plan, self._length = plan, len(plan)
        self.sizes = [sum(share.count for share in shares) for shares in plan.sources]
        self._passes: dict[int, tuple[int, _Pass]] = {}
        self._block: tuple[int, list[int], list[int]] = (-1, [], [])

    def locate(self, epoch: int, position: int) -> tuple[int, ShuffleWindow, int]:
        """The source, its window, and the position within that."""
        source, draw = self.draw(epoch, position)
        number, position = divmod(draw, self.sizes[source])
        if source not in self._passes or self._passes[source][0] != number:
            plan = self._plan
            seed = None if plan.seed is None else derive(plan.seed, "pass", source, number)
            self._passes[source] = number, _Pass(plan.sources[source], plan.window, seed)
        return source, *self._passes[source][1][position]

    def draw(self, epoch: int, position: int) -> tuple[int, int]:
        """The position's source, and how many records the run has drawn from it before."""
        source, draw = 0, epoch * self._length + position
        if len(self.sizes) > 1:
            offset = position % _MIXED_AT_ONCE
            if self._block[0] != draw - offset:
                size = min(_MIXED_AT_ONCE, self._length - (position - offset))
                self._block = draw - offset, *self._mix(draw - offset, size)
            source, draw = self._block[1][offset], self._block[2][offset]
        return source, draw

    def _mix(self, start: int, size: int) -> tuple[list[int], list[int]]:
        """For each record from the run's `start`th on: its source, and that source's draw."""
        before, after = (np.array(self._drawn(total)) for total in (start, start + size))
        sources = np.repeat(np.arange(len(before)), after - before)
        sources = sources[epoch_order(size, derive(self._plan.seed or 0, "mixture", start), 0)]
        draws = np.empty(size, np.int64)
        for source, (first, end) in enumerate(zip(before, after, strict=True)):
            draws[sources == source] = np.arange(first, end)
        return sources.tolist(), draws.tolist()

    def _drawn(self, total: int) -> list[int]:
        """How many of the run's first `total` records each source gives. No count ever falls."""
        counts, remaining_weight = [], sum(self._plan.weights)
        for weight in self._plan.weights:
            counts.append(total * weight // remaining_weight)
            total, remaining_weight = total - counts[-1], remaining_weight - weight
        return counts
