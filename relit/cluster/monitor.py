"""The watchdog's process, one per rank, which watchdog.py starts.

Its standard input gives the number of each signal that the rank gets. One byte on its standard
output makes the rank exit with that status.
"""

import json
import math
import mmap
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from relit.cluster import slurm
from relit.cluster.activity import Activity
from relit.cluster.attempt import Attempt, Cause
from relit.cluster.watchdog import DUMP_SIGNAL, Settings
from relit.runtime import progress
from relit.runtime.errors import RelitError
from relit.runtime.log import log

_LONGEST_TICK_IN_SECONDS = 3.0
_SECONDS_BEFORE_TIME_LIMIT = 10.0
_SECONDS_TO_ANSWER = 2.0


class Monitor:
    def __init__(self, settings: Settings, attempt: Attempt, pid: int, dumps: int) -> None:
        self._settings, self._attempt, self._dumps = settings, attempt, dumps
        self._rank = psutil.Process(pid)
        self._activity = Activity(self._rank, Path(attempt.root), settings.world_size)
        self._hang_seconds = settings.hang_seconds or math.inf
        self._grace_seconds = settings.grace_seconds or math.inf
        shortest = min(self._hang_seconds, self._grace_seconds)
        self._tick = min(_LONGEST_TICK_IN_SECONDS, shortest / 10)
        self._signals: set[int] = set()
        self._time_limit: float | None = None

    def run(self) -> NoReturn:
        # Ticks are counted instead of reading a clock, which runs on while a job is suspended.
        quiet = quiet_since_signal = 0.0
        while True:
            was_signalled = bool(self._signals)
            self._wait(self._tick)
            if self._activity.has_advanced():
                quiet = quiet_since_signal = 0.0
            else:
                quiet += self._tick
                quiet_since_signal += self._tick * was_signalled
            if quiet_since_signal >= self._grace_seconds:
                self._stalled(f"{self._grace_seconds:g} s after the signal to leave")
                quiet = quiet_since_signal = 0.0
            elif quiet >= self._hang_seconds:
                recovered = self._stalled(f"{self._hang_seconds / 60:.3g} minutes")
                quiet = 0.0 if recovered else -math.inf  # One report of a hang is enough.
            elif was_signalled and self._is_out_of_time():
                log.warning("the time limit is near, and the work under way has not ended")
                self._time_limit = math.inf
                self._end_attempt(Cause.TIME_LIMIT)  # The rank may go on until SLURM kills it.

    def _wait(self, seconds: float) -> None:
        """Note the rank's signals meanwhile, and exit once the rank has gone."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if select.select([0], [], [], left)[0]:
                numbers = set(os.read(0, 4096)) or sys.exit()
                self._signals |= numbers & {self._settings.requeue_signal, signal.SIGTERM}
        if os.getppid() != self._rank.pid:
            sys.exit()

    def _is_out_of_time(self) -> bool:
        """Healthy work may outlast the warning, and SLURM requeues no job that has timed out."""
        settings, job = self._settings, slurm.job_id()
        is_warned = settings.requeue_signal in self._signals and settings.grace_seconds is not None
        if job is None or settings.rank != 0 or not is_warned:
            return False
        if self._time_limit is None:
            self._time_limit = math.inf
            with suppress(RelitError):
                self._time_limit = time.monotonic() + slurm.state(job).seconds_left
        return time.monotonic() >= self._time_limit - _SECONDS_BEFORE_TIME_LIMIT

    def _stalled(self, period: str) -> bool:
        """Report, and end the rank if that is due. Say whether the work went on meanwhile."""
        self._print_stacks(period)
        if self._settings.world_size > 1:
            # The other ranks get time to print. One that has filled the cache acts first, since
            # only it knows that this start got further than the last.
            self._wait((2 * self._tick + _SECONDS_TO_ANSWER) * (1 if _has_cached() else 2))
        if self._activity.has_advanced():
            return True
        cause = Cause.SIGTERM if self._signals == {signal.SIGTERM} else Cause.HANG
        if self._end_attempt(cause) or self._signals:
            self._end_rank(self._settings.exit_code)
        return False

    def _end_attempt(self, cause: Cause) -> bool:
        try:
            return self._attempt.end(cause, _has_cached())
        except RelitError as error:
            print(f"relit: error: {error}", file=sys.stderr, flush=True)
            self._end_rank(1)

    def _print_stacks(self, period: str) -> None:
        name = f"rank {self._settings.rank} on {socket.gethostname()}"
        parts = [f"nothing has advanced for {period}. The threads of {name} stand at:"]
        parts.append(self._stacks(self._rank))
        for worker in self._workers():
            parts += [f"Those of its worker, process {worker.pid}:", self._stacks(worker)]
        log.warning("\n".join(parts))  # One write keeps the ranks' reports apart.

    def _stacks(self, process: psutil.Process) -> str:
        start = end = os.fstat(self._dumps).st_size
        with suppress(psutil.Error):
            process.send_signal(DUMP_SIGNAL)
        deadline = time.monotonic() + _SECONDS_TO_ANSWER
        while time.monotonic() < deadline:
            time.sleep(0.1)
            earlier, end = end, os.fstat(self._dumps).st_size
            if start < end == earlier:
                break
        dump = os.pread(self._dumps, end - start, start).decode(errors="replace").rstrip()
        return dump or "(no answer: the process is stopped, or waits for a disk or a device)"

    def _workers(self) -> list[psutil.Process]:
        """The rank's forks, which have its command line and its handler for dumps."""
        workers = []
        with suppress(psutil.Error):
            for child in self._rank.children():
                with suppress(psutil.Error):
                    workers += [child] if child.cmdline() == self._rank.cmdline() else []
        return workers

    def _end_rank(self, status: int) -> NoReturn:
        workers = self._workers()
        with suppress(OSError):
            os.write(1, bytes([status % 256]))
        try:
            self._wait(_SECONDS_TO_ANSWER)
        finally:
            # A rank that holds the GIL cannot exit by itself, and a hung worker would outlive it.
            for process in (*workers, self._rank):
                with suppress(psutil.Error):
                    process.kill()
        sys.exit()


def _has_cached() -> bool:
    return progress.counters[progress.CACHE_PARTS] > 0


def main() -> None:
    settings, attempt, pid, counters, dumps = json.loads(sys.argv[1])
    progress.counters = memoryview(mmap.mmap(counters, 0)).cast("q")
    with suppress(psutil.NoSuchProcess):
        Monitor(Settings(**settings), Attempt(**attempt), pid, dumps).run()
