"""Settings of the whole process, which the command makes before torch loads."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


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
