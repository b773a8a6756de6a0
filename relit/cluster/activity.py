"""Signs that a rank's work advances, as seen from outside it."""

import os
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from relit.cluster.watchdog import HEARTBEAT_FILE
from relit.runtime import atomic, progress


class Activity:
    """Reported progress, the bytes that the rank and its children move, and the other ranks."""

    def __init__(self, rank: psutil.Process, root: Path, world_size: int) -> None:
        self._rank, self._root = rank, root.resolve()
        self._heartbeat = root / HEARTBEAT_FILE if world_size > 1 else None
        self._last_beat: int | None = None
        self._advances = progress.counters[progress.ADVANCES]
        self._seen: set[Hashable] = set()

    def has_advanced(self) -> bool:
        """Whether any rank has advanced since the last call."""
        here = self._has_reported() or self._has_moved_bytes()
        return self._exchange_heartbeat(here) or here

    def _has_reported(self) -> bool:
        earlier, self._advances = self._advances, progress.counters[progress.ADVANCES]
        if self._advances != earlier:
            self._seen.clear()
        return self._advances != earlier

    def _has_moved_bytes(self) -> bool:
        """This covers other people's code, such as a hub download or `torch.save`."""
        count = len(self._seen)
        with suppress(psutil.Error):
            # A job that repeats a complaint is not advancing.
            logs = {file.path for file in self._rank.open_files() if file.fd in (1, 2)}
            for process in (self._rank, *self._rank.children(recursive=True)):
                with suppress(psutil.Error, OSError):
                    self._seen.update(_file_states(process, logs, self._root))
        return len(self._seen) > count

    def _exchange_heartbeat(self, advanced_here: bool) -> bool:
        """Say whether another rank has touched the shared file, and if none has, maybe touch it."""
        if self._heartbeat is None:
            return False
        earlier, self._last_beat = self._last_beat, _modified(self._heartbeat)
        if self._last_beat != earlier:
            return True
        if advanced_here:
            with suppress(OSError):
                self._heartbeat.parent.mkdir(parents=True, exist_ok=True)
                self._heartbeat.touch()
                self._last_beat = _modified(self._heartbeat)
        return False


def _file_states(process: psutil.Process, logs: set[str], root: Path) -> Iterator[Hashable]:
    if process.name().startswith("wandb"):  # It records system metrics during a hang too.
        return
    if psutil.LINUX:  # Reading a memory-mapped file moves no position.
        yield process.pid, process.io_counters().read_bytes
    for file in process.open_files():
        is_noise = file.path.startswith(("/proc/", "/sys/")) or file.path in logs
        if is_noise or file.path.endswith((".log", HEARTBEAT_FILE)):
            continue
        paths = [Path(file.path)]
        # A lock other than the run's guards a cache, which another job may be filling.
        if file.path.endswith(".lock") and paths[0].parent != root:
            paths += [paths[0].parent, *paths[0].parent.glob(atomic.PARTIAL_PATTERN)]
        for path in paths:
            with suppress(FileNotFoundError):
                status = path.stat()
                yield path, getattr(file, "position", 0), status.st_size, status.st_mtime_ns


def _modified(path: Path) -> int | None:
    # Opening makes NFS ask its server, where a stat alone may answer from a cache.
    with suppress(OSError), path.open("rb") as file:
        return os.fstat(file.fileno()).st_mtime_ns
    return None
