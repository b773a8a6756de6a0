"""Mistakes in a trainer's limits, in a line each."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from lightning import Trainer

from relit.callbacks.resume import run_settings
from relit.runtime.errors import RelitError
from relit.runtime.log import log

_LONG_INTERVAL = re.compile(r"`val_check_interval` \(\d+\) must be less .* batches \((\d+)\)")


@contextmanager
def checking_limits(trainer: Trainer) -> Iterator[None]:
    """Put it around `trainer.fit`, inside which Lightning first counts the batches."""
    limits = run_settings.limits(trainer)
    if trainer.max_epochs is None and limits["max_steps"] == limits["max_time"] == -1:
        log.warning(
            f"trainer.max_epochs is not set, so this trains for {limits['max_epochs']:,} epochs; "
            "set it, max_steps or max_time"
        )
        trainer.fit_loop.max_epochs = limits["max_epochs"]  # Lightning would warn again.
    try:
        yield
    except ValueError as error:
        if found := _LONG_INTERVAL.search(str(error)):
            refuse_long_interval(trainer, int(found[1]))
        raise


def refuse_long_interval(trainer: Trainer, batches: int) -> None:
    """`batches` is the length of an epoch on one rank."""
    interval, within_epochs = trainer.val_check_interval, trainer.check_val_every_n_epoch
    is_long = isinstance(interval, int) and interval > batches
    if is_long and within_epochs and trainer.limit_val_batches:
        raise RelitError(
            f"trainer.val_check_interval is {interval:,}, but an epoch has only {batches:,} "
            "batches; lower it, give a share of an epoch such as 0.5, or count across epochs "
            "with trainer.check_val_every_n_epoch: null"
        )
