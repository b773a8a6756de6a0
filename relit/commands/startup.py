"""Settings of the whole process, which the command makes before torch loads."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

_SAMPLED_SECONDS = 0.1
_BUSY_CORES = 0.5


def share_busy_cores() -> None:
    """Have torch's threads sleep while they wait, if other programs are using this one's cores.

    OpenMP's threads spin between operations. That is fastest on cores of their own, but on shared
    ones a thread spins through the time in which its partner could have run. No result changes.
    """
    is_chosen = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"} & os.environ.keys()
    if is_chosen or os.environ.get("OMP_NUM_THREADS") == "1":
        return
    percents = psutil.cpu_percent(_SAMPLED_SECONDS, percpu=True)
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(percents))
    if sum(percent for core, percent in enumerate(percents) if core in own) > 100 * _BUSY_CORES:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"


@contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector from the libraries' objects, now and afterwards.

    They live as long as the process, and each full collection would visit them all in vain.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
