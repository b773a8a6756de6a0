"""Unpacked shards on a node's own disk, shared by its ranks, workers and jobs.

An entry is an Arrow file, mapped into memory by each reader, so a node holds its pages once. A
reader's shared lock keeps it from eviction. All locks die with their process.
"""

import atexit
import fcntl
import mmap
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from relit.runtime.errors import RelitError

from .shard_space import Space, lock

# Given a scratch folder, yields a shard's rows.
Unpack = Callable[[Path], Iterator[pa.RecordBatch]]

_exiting = threading.Event()


class _FetchingThread(threading.Thread):
    pass


def in_background(work: Callable[[], None]) -> None:
    _FetchingThread(target=work, daemon=True).start()


@atexit.register
def _stop_fetching() -> None:
    # Python's exit aborts the process if it ends a thread that is inside Arrow.
    _exiting.set()
    for thread in threading.enumerate():
        if isinstance(thread, _FetchingThread):
            thread.join(timeout=2)


def default_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"relit-shards-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise RelitError(f"{folder} belongs to another user; set shard_cache_dir")
    return folder


@dataclass
class ShardCache:
    folder: Path
    limit: int  # bytes
    # This counts the shards that this object added although those in use left no room.
    overruns: int = 0
    _space: Space = field(init=False)
    _swept: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self._space = Space(self.folder, self.limit)

    def open(self, key: str, unpack: Unpack, rows: int, size: int, ahead: bool) -> pa.Table | None:
        """Map the entry `key`, making it if need be. If `ahead`, only where there is room."""
        entry = self.folder / f"{key}.arrow"
        if (table := _if_whole(entry, rows)) is not None:
            return table
        with self.scratch(key) as scratch:
            # Another process may have made it while this one waited.
            if (table := _if_whole(entry, rows)) is not None:
                return table
            self._sweep_once()
            if not self._space.make_room(size) and ahead:
                return None
            made = scratch / "entry"
            _write(made, unpack(scratch))
            table = _mapped(made)
            self.overruns += not self._space.add(made, entry)
        return table

    @contextmanager
    def scratch(self, key: str, wait: bool = True) -> Iterator[Path]:
        """An empty folder for the one process that is working on `key`."""
        # Keys share 4,096 lock files, as a lock file can never be deleted safely.
        lock_path, scratch = self.folder / "locks" / key[:3], self.folder / f"{key}.partial"
        with self._naming_the_folder(), ExitStack() as stack:
            lock_path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(lock_path.open("ab"))
            lock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            try:
                shutil.rmtree(scratch, ignore_errors=True)
                scratch.mkdir()
                yield scratch
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
                lock(file, fcntl.LOCK_UN)  # Closing is not enough if the process has forked.

    @contextmanager
    def _naming_the_folder(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise
        except OSError as error:  # A source's own faults are `RelitError`s by now.
            raise RelitError(
                f"{self.folder}: cannot hold shards: {error.strerror or error}; "
                "set shard_cache_dir to another folder, or lower shard_cache_gb"
            ) from error

    def _sweep_once(self) -> None:
        """Remove the scratch folders of killed processes, which are those whose locks are free."""
        if not self._swept:
            self._swept = True
            for leftover in self.folder.glob("*.partial"):
                with suppress(BlockingIOError), self.scratch(leftover.stem, wait=False):
                    pass


def _write(path: Path, batches: Iterator[pa.RecordBatch]) -> None:
    with path.open("wb") as file:
        with ExitStack() as stack:
            writer = None
            for batch in batches:
                if _exiting.is_set():
                    raise SystemExit
                writer = writer or stack.enter_context(pa.ipc.new_stream(file, batch.schema))
                writer.write_batch(batch)
        file.flush()
        os.fsync(file.fileno())


def _mapped(path: Path) -> pa.Table:
    with path.open("rb") as file:
        lock(file, fcntl.LOCK_SH)  # The mapping keeps it until the table is dropped.
        os.utime(file.fileno())
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return pa.ipc.open_stream(pa.py_buffer(content)).read_all()


def _if_whole(path: Path, rows: int) -> pa.Table | None:
    """None for an entry that is absent or cut short, either of which is made again."""
    try:
        table = _mapped(path)
    except RelitError:
        raise
    except (OSError, ValueError, pa.ArrowException):
        return None
    return table if len(table) == rows else None
