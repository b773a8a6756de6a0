"""The `relit` logger: speaks once per job, on stderr unless the program has set up logging."""

import logging
import sys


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
