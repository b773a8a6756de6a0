"""Progress: as counters for the watchdog, and as plain lines for a terminal or a log file."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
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


class Progress:
    """Prints a line now and then, and so says nothing about work that ends soon."""

    def __init__(self, work: str, total: float = math.inf, interval: float | None = None) -> None:
        self._work, self._total = work, total
        self._interval = SECONDS_BETWEEN_LINES if interval is None else interval
        self._start = time.monotonic()
        # By default the first line comes early, as the work before may have been silent too.
        self._last_line = self._start - (self._interval / 2 if interval is None else 0)
        self.done = self._skipped = 0

    def skip_to(self, done: int) -> None:
        """Count what an earlier start did, which says nothing about the speed."""
        self._skipped += done - self.done
        self.done = done

    def over(self, items: Iterable[_Item]) -> Iterator[_Item]:
        for item in items:
            yield item
            self.advance()

    def advance(self, count: int = 1, detail: Callable[[], str] = str) -> None:
        """`detail` gives the end of the line, and is called only when a line is due."""
        advanced()
        self.done += count
        if time.monotonic() - self._last_line >= self._interval:
            self._last_line = time.monotonic()
            log.info(f"{self._work} {self._pace()}{detail()}")

    def _pace(self) -> str:
        rate = (self.done - self._skipped) / (time.monotonic() - self._start)
        speed = f"{rate:,.0f} per second" if rate >= 100 else f"{rate:.3g} per second"
        if not (0 < self._total < math.inf and rate > 0):
            return f"{self.done:,}, {speed}"
        left = timedelta(seconds=round((self._total - self.done) / rate))
        return f"{self.done:,} of {int(self._total):,}, {speed}, {left} left"
