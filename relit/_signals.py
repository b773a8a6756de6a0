"""Signals as flags. Imports no torch, so that the handlers are in place before it loads."""

import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_CLUSTER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM)

received: set[int] = set()


def _note(number: int, frame: object) -> None:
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
    if threading.current_thread() is not threading.main_thread():
        numbers = ()  # Python lets only the main thread set handlers.
    earlier: dict[int, Any] = {number: signal.signal(number, _note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
            if handler is not _note:
                received.discard(number)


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
