"""Signals as flags. Imports no torch, so that the handlers are in place before it loads."""

import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

_CLUSTER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM)
STOPPING = (*_CLUSTER_SIGNALS, signal.SIGINT)

received: set[int] = set()
_reported_to: list[int] = []


def _note(number: int, frame: object) -> None:
    if number == signal.SIGINT and number in received:
        raise KeyboardInterrupt  # The second Ctrl-C does not wait.
    received.add(number)


def hold_signals() -> None:
    """Keep SIGUSR1, SIGUSR2 and SIGTERM from killing the process, until `Requeue` acts on them.

    Call it first in a training script, before importing torch. The `relit` command does.
    """
    for number in _CLUSTER_SIGNALS:
        signal.signal(number, _note)


@contextmanager
def holding(numbers: Iterable[int]) -> Iterator[None]:
    """Note these signals in `received`, then put the earlier handlers back."""
    earlier: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():  # No other may set handlers.
        # Held or not: after a KeyboardInterrupt, Lightning leaves SIGINT ignored.
        if (on_interrupt := signal.getsignal(signal.SIGINT)) is not None:
            earlier[signal.SIGINT] = on_interrupt
        earlier |= {number: signal.signal(number, _note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
            if handler is not _note:
                received.discard(number)


def holding_interrupt() -> AbstractContextManager[None]:
    """Note the first Ctrl-C, unless the program ignores it or has a handler of its own."""
    is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return holding([signal.SIGINT] if is_default else [])


@contextmanager
def reporting_to(pipe: int) -> Iterator[None]:
    """Write each handled signal's number to `pipe` at once, even if Python code cannot run."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    os.set_blocking(pipe, False)
    earlier = signal.set_wakeup_fd(pipe, warn_on_full_buffer=False)
    _reported_to.append(pipe)
    try:
        os.write(pipe, bytes(tuple(received)))
        yield
    finally:
        _reported_to.clear()
        signal.set_wakeup_fd(earlier)


def _stop_reporting() -> None:
    """A fork must neither pass its signals off as its parent's, nor keep the pipe from ending."""
    while _reported_to:
        signal.set_wakeup_fd(-1)
        with Path(os.devnull).open("wb") as null:
            os.dup2(null.fileno(), _reported_to.pop(), inheritable=False)


os.register_at_fork(after_in_child=_stop_reporting)


@contextmanager
def blocked() -> Iterator[None]:
    """Delay the held signals. A process started meanwhile inherits the block for good."""
    held = [number for number in signal.valid_signals() if signal.getsignal(number) is _note]
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, held)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def obey_only(parent: int) -> None:
    """In a worker started under `blocked`: end on the parent's SIGTERM, and on no one else's.

    SLURM signals every process of a job, and a rank whose worker dies crashes before it saves.
    """
    if signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, []):
        return
    if not hasattr(signal, "sigwaitinfo"):  # macOS cannot tell who sent a signal.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        return

    def wait() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
            pass
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
