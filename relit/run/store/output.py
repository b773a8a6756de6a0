"""The file that a checkpoint, or a part of one, is written through."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from threading import Event
from typing import Any

from relit.runtime import progress

_CHUNK_BYTES = 2**24
# One sync at the end could take minutes, in which the watch for hangs would see nothing move.
_BYTES_BETWEEN_SYNCS = 2**30


class Output:
    """It has no buffer, which a loader worker that is forked meanwhile could write out again."""

    def __init__(self, file: FileIO, cancelled: Event | None) -> None:
        self._file, self._cancelled = file, cancelled
        self._process = os.getpid()
        self._unsynced = 0

    def write(self, content: Any) -> int:
        rest = view = memoryview(content).cast("B")
        while len(rest) and os.getpid() == self._process:
            if self._cancelled is not None and self._cancelled.is_set():
                raise OSError(errno.ECANCELED, os.strerror(errno.ECANCELED))
            written = self._file.write(rest[:_CHUNK_BYTES])
            rest, self._unsynced = rest[written:], self._unsynced + written
            if self._unsynced >= _BYTES_BETWEEN_SYNCS:
                os.fsync(self._file.fileno())
                self._unsynced = 0
            progress.advanced()
        return len(view)

    def flush(self) -> None:
        """torch asks for this method."""


@contextmanager
def writing(path: Path, cancelled: Event | None = None) -> Iterator[Output]:
    with path.open("wb", buffering=0) as file:
        yield Output(file, cancelled)


@contextmanager
def explaining(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        # While closing an archive, torch raises a RuntimeError over the OSError.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        message = f"cannot write {checkpoint}: {cause.strerror}; earlier checkpoints are intact"
        raise OSError(cause.errno or errno.EIO, message) from error
