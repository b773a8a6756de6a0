"""One process's view of a stream: the shards that it has open, and those it fetches ahead."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..pipeline.skipped import Slot
from ..sources.faults import BadRecord
from ..sources.naming import Naming
from .order import Order, Share, ShuffleWindow, StreamPlan
from .shard_cache import ShardCache, in_background
from .shard_formats import Ready
from .shards import OpenShard, Shard

Record = tuple[str, dict[str, Any] | BadRecord]


@dataclass(frozen=True)
class Stream:
    """A split's records, as a description that is cheap to send to workers."""

    plan: StreamPlan
    naming: Naming
    cache: ShardCache
    # A record that repeats an id is bad only by comparison, so these are found beforehand.
    bad_by_position: Mapping[int, BadRecord] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.plan)

    def in_input_order(self) -> Iterator[Record]:
        for shares in self.plan.sources:
            for share in shares:
                yield from scan(share, self.naming, self.cache)


def scan(share: Share, naming: Naming, cache: ShardCache) -> Iterator[Record]:
    if not share.count:
        return
    rows = share.shard.open(cache)
    assert rows is not None
    for row in share.rows():
        yield _named(naming, share.shard, *rows.read(row))


def _named(naming: Naming, shard: Shard, origin: str, raw: Any) -> Record:
    return origin, raw if isinstance(raw, Ready) else naming.record(origin, raw, shard.path)


class _Held:
    """The open shards of one window and the next. Dropping it lets the cache evict them."""

    def __init__(self, window: ShuffleWindow, cache: ShardCache, previous: "_Held | None") -> None:
        self.window, self._cache = window, cache
        self._due = window.shards + window.following
        self._open: dict[Shard, OpenShard] = {}
        if previous is not None:
            self._open = {shard: rows for shard in self._due if (rows := previous._open.get(shard))}
            previous.release()
        if len(self._open) < len(self._due):
            in_background(self._fetch_ahead)

    def rows(self, shard: Shard) -> OpenShard:
        if shard not in self._open:
            rows = shard.open(self._cache)
            assert rows is not None
            self._open[shard] = rows
        return self._open[shard]

    def release(self) -> None:
        self._due, self._open = [], {}

    def _fetch_ahead(self) -> None:
        # Whatever fails here fails again when the shard is due, and is reported then.
        with suppress(Exception):
            for shard in self._due:
                if shard in self._due and shard not in self._open:
                    rows = shard.open(self._cache, ahead=shard in self.window.following)
                    if rows is None:
                        return
                    self._open[shard] = rows


class Reader:
    def __init__(self, stream: Stream) -> None:
        self.cache = replace(stream.cache, overruns=0)
        self._stream, self._order = stream, Order(stream.plan)
        self._shard_numbers: dict[Shard, int] = {}
        self._held: dict[int, _Held] = {}

    def record(self, epoch: int, position: int) -> Record:
        if bad := self._stream.bad_by_position.get(position):
            return bad.origin, bad
        source, window, offset = self._order.locate(epoch, position)
        shard, row = window[offset]
        return _named(self._stream.naming, shard, *self._hold(source, window).rows(shard).read(row))

    def sizes(self, epoch: int, positions: Iterable[int]) -> np.ndarray | None:
        """The sizes of a step's records, none of which is read. None if all are the same.

        Only the window in which each source begins the step is consulted, since the cache may have
        no room for the next. A record in any other shard is taken to have the mean size.
        """
        first: dict[int, _Held] = {}
        found = []
        for position in positions:
            source, window, offset = self._order.locate(epoch, position)
            if source not in first:
                first[source] = self._hold(source, window)
            held, (shard, row) = first[source], window[offset]
            is_held = window is held.window or shard in held.window.shards
            found.append(held.rows(shard).size(row) if is_held else -1)
        sizes = np.array(found, np.int64)
        known = sizes[sizes >= 0]
        if known.min() == known.max():
            return None
        return np.where(sizes >= 0, sizes, known.sum() // len(known))

    def _hold(self, source: int, window: ShuffleWindow) -> _Held:
        held = self._held.get(source)
        if held is None or held.window is not window:
            held = self._held[source] = _Held(window, self.cache, held)
        return held

    def slot(self, epoch: int, position: int) -> tuple[Slot, int, int]:
        """Where a position's record lies, its source's size, and the draws from that so far."""
        if not self._shard_numbers:
            shares = (share for source in self._stream.plan.sources for share in source)
            self._shard_numbers = {share.shard: number for number, share in enumerate(shares)}
        source, window, offset = self._order.locate(epoch, position)
        shard, row = window[offset]
        drawn = self._order.draw(epoch, position)[1] + 1
        return (source, self._shard_numbers[shard], row), self._order.sizes[source], drawn

    def close(self) -> None:
        for held in self._held.values():
            held.release()
        self._held = {}
