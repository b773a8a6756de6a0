"""Keeps the shard cache within its size, at a cost per shard that its other entries do not raise.

The entries' total size stands in a small file that all processes update under a lock. A process
lists the folder only at its first new shard, and when it has evicted all that it saw last time.
"""

import fcntl
import os
import struct
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from relit.runtime.errors import RelitError

_USAGE = struct.Struct("<qq")


@dataclass
class _Usage:
    total: int
    largest: int


@dataclass
class Space:
    folder: Path
    limit: int  # bytes
    # The last listing gives each entry's time of last use and its path, the stalest first.
    _listed: deque[tuple[int, str]] | None = field(default=None, init=False)

    def make_room(self, size: int) -> bool:
        """Evict for an entry of at least `size` bytes. False if those in use leave no room."""
        with self._usage() as usage:
            return self._evict(usage, max(size, usage.largest))

    def add(self, made: Path, entry: Path) -> bool:
        """Move `made` into place. False if the limit is passed, as the rest are in use."""
        with self._usage() as usage:
            with suppress(FileNotFoundError):
                usage.total -= entry.stat().st_size
            size = made.stat().st_size
            made.replace(entry)
            usage.total, usage.largest = usage.total + size, max(usage.largest, size)
            return self._evict(usage, 0)

    @contextmanager
    def _usage(self) -> Iterator[_Usage]:
        with os.fdopen(
            os.open(self.folder / "usage", os.O_RDWR | os.O_CREAT, 0o666), "r+b", 0
        ) as file:
            lock(file, fcntl.LOCK_EX)
            try:
                stored = file.read()
                is_known = self._listed is not None and len(stored) == _USAGE.size
                usage = _Usage(*_USAGE.unpack(stored)) if is_known else self._list()
                # A process that is killed in the block leaves a file of the wrong length.
                os.pwrite(file.fileno(), b"?", _USAGE.size)
                yield usage
                os.pwrite(file.fileno(), _USAGE.pack(usage.total, usage.largest), 0)
                file.truncate(_USAGE.size)
            finally:
                lock(file, fcntl.LOCK_UN)  # Closing is not enough if the process has forked.

    def _list(self) -> _Usage:
        found = []
        for path in self.folder.glob("*.arrow"):
            with suppress(FileNotFoundError):
                status = path.stat()
                found.append((status.st_mtime_ns, str(path), status.st_size))
        self._listed = deque((used, path) for used, path, _ in sorted(found))
        sizes = [size for _, _, size in found]
        return _Usage(sum(sizes), max(sizes, default=0))

    def _evict(self, usage: _Usage, needed: int) -> bool:
        is_fresh = False
        while usage.total + needed > self.limit:
            if self._listed:
                usage.total -= _evicted(*self._listed.popleft())
            elif is_fresh:
                return False
            else:
                usage.total, is_fresh = self._list().total, True
        return True


def _evicted(used: int, path: str) -> int:
    """The bytes freed. An entry stays if it is in use, or has been since it was listed."""
    with suppress(BlockingIOError, FileNotFoundError), Path(path).open("r+b") as file:
        lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        status = os.fstat(file.fileno())
        if status.st_mtime_ns == used:
            Path(path).unlink()
            return status.st_size
    return 0


def lock(file: IO[bytes], operation: int) -> None:
    # This is flock, because POSIX locks do not keep apart the threads of one process.
    try:
        fcntl.flock(file, operation)
    except BlockingIOError:
        raise
    except OSError as error:
        raise RelitError(
            f"the shard cache cannot be locked: {error.strerror}; "
            "set shard_cache_dir to a folder on the node's own disk"
        ) from error
