"""Saving in a thread, one checkpoint at a time."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event, Thread
from typing import Any, Protocol

from relit.run.store import snapshot
from relit.run.store.sharded import own_share
from relit.run.store.tensors import is_sharded, tensors_in
from relit.runtime import memory
from relit.runtime.log import log

# Training and its loader workers may still grow, and the file system needs its cache.
_SHARE_OF_FREE_MEMORY = 0.5
# Room for the small tensors of a checkpoint, such as callbacks keep.
_SPARE_BYTES = 2**22


class Save(Protocol):
    path: Path
    content: Any
    # Whether all ranks take part, and so have to call `commit` together.
    is_collective: bool

    def write(self, content: Any, cancelled: Event | None = None) -> Any: ...

    def commit(self, outcome: Any) -> None: ...


def outcome_of(save: Save, content: Any, cancelled: Event | None = None) -> Any:
    try:
        return save.write(content, cancelled)
    except Exception as error:
        return error


class Background:
    """Copies a checkpoint, and writes the copy in a thread that never talks to another rank.

    Args:
        ranks_on_node: How many processes draw on this node's memory.
    """

    def __init__(self, ranks_on_node: int = 1) -> None:
        self.pending: Save | None = None
        self._ranks_on_node = ranks_on_node
        self._buffer = snapshot.Buffer()
        self._cancelled = Event()
        self._outcome: Future[Any] = Future()
        self._chore: Future[Any] | None = None
        self._has_warned = False

    @property
    def is_written(self) -> bool:
        """Whether `finish` would return without waiting for this rank's thread."""
        return self.pending is None or self._outcome.done()

    def prepare(self, state: Any) -> None:
        """Get the memory for a checkpoint that will consist mostly of `state`, ahead of time."""
        tensors = [tensor for _, tensor in tensors_in(state)]
        size = snapshot.size_of(own_share(tensors))
        copies = self._ranks_on_node if any(map(is_sharded, tensors)) else 1

        def reserve() -> None:
            with suppress(OSError):  # The save tries again, and says so if it has to block.
                self._buffer.reserve(size + _SPARE_BYTES)

        if size > max(self._buffer.size, _SPARE_BYTES) and _has_room(size * copies):
            self.do_meanwhile(reserve)

    def start(self, save: Save) -> None:
        """If it can make no copy it writes at once, which needs no agreement with other ranks."""
        assert self.pending is None
        self._finish_chore()
        content, save.content = save.content, None
        copied = self._copy(content, self._ranks_on_node if save.is_collective else 1)
        if copied is None:
            self._outcome = Future()
            self._outcome.set_result(outcome_of(save, content))
        else:
            self._outcome = _in_thread(partial(outcome_of, save, copied, self._cancelled))
        self.pending = save

    def do_meanwhile(self, chore: Callable[[], None]) -> None:
        """It ends before the next save starts, and whoever waits for it gets its error."""
        self._finish_chore()
        self._chore = _in_thread(chore)

    def raise_if_chore_failed(self) -> None:
        """Left to the next save, the error would cost all the steps until then."""
        if self._chore is not None and self._chore.done():
            self._finish_chore()

    def finish(self) -> None:
        """Wait until the checkpoint exists, or raise what kept it from being written."""
        self._finish_chore()
        if (save := self.pending) is not None:
            outcome, self.pending = self._outcome.result(), None
            save.commit(outcome)

    def close(self) -> None:
        """End a pending save at its next write. The next start sweeps away what it leaves."""
        self._cancelled.set()
        wait(filter(None, (self._outcome if self.pending else None, self._chore)))
        self._cancelled.clear()
        self.pending = self._chore = None
        self._buffer.release()

    def _finish_chore(self) -> None:
        if (chore := self._chore) is not None:
            wait([chore])
            self._chore = None
            chore.result()

    def _copy(self, content: Any, copies_on_node: int) -> Any:
        size = snapshot.size_of(content)
        if size > self._buffer.size:
            self._buffer.release()
            if not _has_room(size * copies_on_node):
                self._warn(
                    f"would take {size * copies_on_node / 2**30:.3g} GiB on this node, which is "
                    "over half of what is free. More memory would avoid it"
                )
                return None
        try:
            return self._buffer.copy_of(content)
        except Exception as error:  # The kernel refuses the memory, or an object refuses a copy.
            self._buffer.release()
            self._warn(f"could not be made: {error}")
            return None

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            log.warning(f"training waits for each save: a copy to write meanwhile {reason}")
        self._has_warned = True


def _has_room(size: int) -> bool:
    return size <= _SHARE_OF_FREE_MEMORY * memory.available()


def _in_thread(function: Callable[[], Any]) -> Future[Any]:
    """An executor's thread would keep a process that is told to stop waiting for its disk."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, name="checkpoint", daemon=True).start()
    return future
