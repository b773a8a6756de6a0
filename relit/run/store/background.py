"""Saving in a thread, one checkpoint at a time."""

from pathlib import Path
from threading import Event, Thread
from typing import Any, Protocol

from relit.run.store import snapshot
from relit.runtime import memory
from relit.runtime.log import log

# Training and its loader workers may still grow, and the file system needs its cache.
_SHARE_OF_FREE_MEMORY = 0.5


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
        self._written, self._cancelled = Event(), Event()
        self._outcome: Any = None
        self._has_warned = False

    @property
    def is_written(self) -> bool:
        """Whether `finish` would return without waiting for this rank's thread."""
        return self.pending is None or self._written.is_set()

    def start(self, save: Save) -> None:
        """Where memory is short it writes at once, which needs no agreement with other ranks."""
        assert self.pending is None
        self._written.clear()
        content, save.content = save.content, None
        if (
            copied := self._copy(content, self._ranks_on_node if save.is_collective else 1)
        ) is None:
            self._write(save, content)
        else:
            Thread(target=self._write, args=(save, copied), name="checkpoint", daemon=True).start()
        self.pending = save

    def finish(self) -> None:
        """Wait until the checkpoint exists, or raise what kept it from being written."""
        if (save := self.pending) is not None:
            self._written.wait()
            self.pending = None
            save.commit(self._outcome)

    def cancel(self) -> None:
        """End the thread at its next write. What it leaves is swept away by the next start."""
        if self.pending is not None:
            self._cancelled.set()
            self._written.wait()
            self._cancelled.clear()
            self.pending = None

    def close(self) -> None:
        self.cancel()
        self._buffer.release()

    def _write(self, save: Save, content: Any) -> None:
        try:
            self._outcome = outcome_of(save, content, self._cancelled)
        finally:
            self._written.set()

    def _copy(self, content: Any, copies_on_node: int) -> Any:
        size = snapshot.size_of(content)
        if size > self._buffer.size:
            self._buffer.release()
            if size * copies_on_node > _SHARE_OF_FREE_MEMORY * (free := memory.available()):
                if not self._has_warned:
                    log.warning(
                        f"training waits for each save: a copy to write meanwhile would take "
                        f"{size * copies_on_node / 2**30:.3g} GiB on this node, which is over half "
                        f"of the {free / 2**30:.3g} GiB that are free. More memory would avoid it"
                    )
                self._has_warned = True
                return None
        return self._buffer.copy_of(content)
