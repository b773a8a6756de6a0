"""What the command line shows: users' mistakes as one line, and no advice they cannot use."""

import logging
import sys
import warnings
from argparse import ArgumentError

from relit._errors import RelitError

_NEEDLESS_WARNINGS = (
    r".*`isinstance\(treespec, LeafSpec\)` is deprecated",
    # relit logs each epoch's last step whatever the interval.
    r"The number of training batches .* is smaller than the logging interval",
    # DDP must look for them to resume exactly.
    r".*find_unused_parameters=True was specified",
)


def quieten() -> None:
    for message in _NEEDLESS_WARNINGS:
        warnings.filterwarnings("ignore", message=message)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(
        lambda record: "Tip:" not in record.getMessage()
    )
    if not sys.stderr.isatty():
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()


def one_line(error: BaseException) -> str | None:
    """The message for a fault of the user's or the machine's; None for a bug."""
    cause: BaseException | None = error
    while cause is not None:  # jsonargparse wraps what a constructor raises.
        if isinstance(cause, RelitError):
            return " ".join(str(cause).splitlines())
        cause = cause.__cause__
    if isinstance(error, ArgumentError):
        return _condensed(str(error))
    if isinstance(error, OSError) and error.errno is not None:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return str(error) if type(error).__name__ == "MisconfigurationException" else None


def _condensed(message: str) -> str:
    return " ".join(message.split())
