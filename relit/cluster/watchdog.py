"""A rank's side of the watchdog.

The watching is done by a process of its own, in monitor.py, because a rank that is stuck in C code
may hold the GIL. Signals and stack dumps go through C handlers, which need no GIL either.
"""

import faulthandler
import json
import mmap
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from relit.cluster.attempt import Attempt
from relit.runtime import progress, signals

HEARTBEAT_FILE = ".relit-heartbeat"
# A process with no handler for this signal ignores it.
DUMP_SIGNAL = signal.SIGURG
# The pause spares a short call the cost of the imports. A signal cuts it short.
_MONITOR = """\
import select; select.select([0], [], [], 2)
import relit.cluster.monitor; relit.cluster.monitor.main()"""


@dataclass(frozen=True)
class Settings:
    hang_seconds: float | None
    grace_seconds: float | None
    requeue_signal: int
    exit_code: int
    rank: int
    world_size: int


@contextmanager
def watching(settings: Settings, attempt: Attempt) -> Iterator[None]:
    with ExitStack() as stack:
        counters = stack.enter_context(_shared_counters())
        dumps = stack.enter_context(tempfile.TemporaryFile()).fileno()
        faulthandler.register(DUMP_SIGNAL, dumps, all_threads=True)
        stack.callback(faulthandler.unregister, DUMP_SIGNAL)
        if settings.world_size > 1:
            stack.callback(_remove_heartbeat, attempt.root)
        arguments = json.dumps([asdict(settings), asdict(attempt), os.getpid(), counters, dumps])
        signal_pipe = stack.enter_context(_monitor(arguments, (counters, dumps)))
        stack.enter_context(signals.reporting_to(signal_pipe))
        yield


@contextmanager
def _shared_counters() -> Iterator[int]:
    """Move the progress counters into a mapped file, and give its descriptor."""
    earlier = progress.counters
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(earlier)
        progress.counters = shared = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        try:
            yield file.fileno()
        finally:
            earlier[:] = shared
            progress.counters = earlier


@contextmanager
def _monitor(arguments: str, descriptors: tuple[int, ...]) -> Iterator[int]:
    """Run the monitor, and give the descriptor of its standard input."""
    with signals.blocked():  # SLURM signals every process of a job.
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _MONITOR, arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=descriptors,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # A terminal's Ctrl-C is for the rank alone.
        )
        assert process.stdin is not None and process.stdout is not None
        listener = threading.Thread(
            target=_exit_when_told, args=(process.stdout.fileno(),), name="watchdog", daemon=True
        )
        listener.start()
    with process:
        try:
            yield process.stdin.fileno()
        finally:
            process.kill()
            listener.join()


def _exit_when_told(descriptor: int) -> None:
    if status := os.read(descriptor, 1):
        os._exit(status[0])


def _remove_heartbeat(root: str) -> None:
    with suppress(OSError):
        Path(root, HEARTBEAT_FILE).unlink()
