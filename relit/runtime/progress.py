"""Progress as plain lines, which read the same in a terminal, a notebook and a log file."""

import math
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

from relit.runtime.log import log

SECONDS_BETWEEN_LINES = 10.0
_Item = TypeVar("_Item")

ADVANCES, CACHE_PARTS, STEP = range(3)
# The watchdog swaps in shared memory, through which it sees this process and its forked workers.
counters = memoryview(bytearray(3 * 8)).cast("q")


def advanced(cached: bool = False) -> None:
    """Tell the watchdog that work has advanced. Any thread or loader worker may, at any rate.

    Args:
        cached: A part of the work is now on disk, and a restart will not repeat it.
    """
    counters[ADVANCES] += 1
    if cached:
        counters[CACHE_PARTS] += 1


def pace(done: int, total: float, since: tuple[float, int]) -> str:
    """`since` is a time on the monotonic clock, and how much was done by then."""
    rate = (done - since[1]) / (time.monotonic() - since[0])
    speed = f"{rate:,.0f} per second" if rate >= 100 else f"{rate:.3g} per second"
    if not (0 < total < math.inf and rate > 0):
        return f"{done:,}, {speed}"
    left = timedelta(seconds=round((total - done) / rate))
    return f"{done:,} of {int(total):,}, {speed}, {left} left"


class Progress:
    """Says nothing about work that ends soon."""

    def __init__(self, work: str, total: float = math.inf) -> None:
        self._work, self._total = work, total
        self._start = self._last_line = time.monotonic()
        self._done = self._skipped = 0

    def skip_to(self, done: int) -> None:
        """Count what an earlier start did, which says nothing about the speed."""
        self._skipped += done - self._done
        self._done = done

    def over(self, items: Iterable[_Item]) -> Iterator[_Item]:
        for item in items:
            yield item
            self.advance()

    def advance(self, count: int = 1) -> None:
        advanced()
        self._done += count
        if time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            since = (self._start, self._skipped)
            log.info(f"{self._work} {pace(self._done, self._total, since)}")
