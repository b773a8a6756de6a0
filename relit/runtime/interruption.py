"""Lets long preparation show progress and answer a signal, even inside one huge record."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from relit.runtime.progress import Progress, advanced

_watched: ContextVar[tuple[Callable[[], bool], Progress] | None] = ContextVar(
    "watched", default=None
)


class Interrupted(BaseException):
    """The job was signalled. The finished parts stay, and the next start goes on from them.

    Like KeyboardInterrupt, it passes the handlers that turn a reader's failures into messages.
    """


@contextmanager
def interruptible(signalled: Callable[[], bool], progress: Progress) -> Iterator[None]:
    """Inside the block, `between_pieces` prints `progress` and stops once `signalled`."""
    token = _watched.set((signalled, progress))
    try:
        yield
    finally:
        _watched.reset(token)


def between_pieces() -> None:
    """Long work calls this about once a second or more often, wherever it may be abandoned."""
    advanced()
    if watched := _watched.get():
        signalled, progress = watched
        progress.advance(0)
        if signalled():
            raise Interrupted
