"""The `relit` logger: speaks once per job, on stderr unless the program has set up logging."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from relit.runtime.errors import NO_ROOM


def _on_rank_zero(record: logging.LogRecord) -> bool:
    # Looked up, not imported: the command line logs before torch has loaded.
    ranks = sys.modules.get("lightning_utilities.core.rank_zero")
    return ranks is None or not getattr(ranks.rank_zero_only, "rank", 0)


class _StderrFallback(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            level = "warning: " if record.levelno >= logging.WARNING else ""
            print(f"relit: {level}{record.getMessage()}", file=sys.stderr, flush=True)


log = logging.getLogger("relit")
log.setLevel(logging.INFO)
log.addFilter(_on_rank_zero)
log.addHandler(_StderrFallback())


@contextmanager
def warning_on_failure(consequence: str, unless_full: bool = False) -> Iterator[None]:
    """For work that a run can do without, such as a picture. It also serves as a decorator.

    With `unless_full`, a full disk is still an error, so that the next start makes up the loss.
    """
    try:
        yield
    except Exception as error:
        if unless_full and isinstance(error, OSError) and error.errno in NO_ROOM:
            raise
        log.warning(f"{consequence}: {type(error).__name__}: {' '.join(str(error).split())}")
