"""The callbacks and the logger that the command line and `relit.fit` add to a trainer."""

import os
import sys
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, RichProgressBar, TQDMProgressBar
from lightning.pytorch.utilities import rank_zero_only

from relit.callbacks import ImageLogger, Requeue
from relit.callbacks.opening_line import OpeningLine
from relit.callbacks.progress_lines import ProgressLines
from relit.callbacks.resume import lightning_state
from relit.callbacks.resume.metrics_logger import MetricsLogger
from relit.callbacks.resume.trainer_setup import place_logger
from relit.tasks.handshake import DrawsPictures

_WATCH_OPTIONS = ("signal", "exit_code", "hang_minutes", "grace_seconds")


def trainer_options(given: Any, root: Path) -> dict[str, Any]:
    """For a Trainer that relit makes itself, and so can keep from taking Lightning's defaults.

    These would save every checkpoint twice, and start a folder of logs and print a table of the
    module's parts at each restart.
    """
    options: dict[str, Any] = {"enable_model_summary": bool(given.enable_model_summary)}
    if given.enable_checkpointing is None:
        callbacks = _as_list(given.callbacks)
        options["enable_checkpointing"] = any(isinstance(c, Checkpoint) for c in callbacks)
    if given.logger is not False:
        loggers = [] if given.logger is True else _as_list(given.logger)
        for logger in loggers:
            place_logger(logger, root)
        options["logger"] = [*loggers, MetricsLogger(root)]  # The first is `self.logger`.
    return options


def equip(trainer: Trainer, model: LightningModule) -> Requeue:
    """Add whatever the trainer lacks, and return its `Requeue`, which adds metrics.csv."""
    callbacks = lightning_state.callbacks(trainer)

    def lacks(kind: type) -> bool:
        return not any(isinstance(callback, kind) for callback in callbacks)

    if lacks(Requeue):
        callbacks.insert(0, Requeue())
    if lacks(OpeningLine):
        callbacks.append(OpeningLine())
    if isinstance(model, DrawsPictures) and lacks(ImageLogger):
        callbacks.append(ImageLogger())
    bar = trainer.progress_bar_callback
    default_bar = RichProgressBar if find_spec("rich") else TQDMProgressBar
    if bar is not None and type(bar) is default_bar and not sys.stdout.isatty():
        if "ipykernel" not in sys.modules:  # A notebook can show the bar; a log file cannot.
            callbacks.remove(bar)
        if lacks(ProgressLines):
            callbacks.append(ProgressLines())
    return next(callback for callback in callbacks if isinstance(callback, Requeue))


def watching_the_build(given: Any, root: Path) -> AbstractContextManager[None]:
    """The watchdog of a config's `Requeue`, for a download that hangs before a trainer exists."""
    arguments = (callback.get("init_args") or {} for callback in _as_list(given.callbacks))
    found: Any = next((one for one in arguments if "hang_minutes" in one), {})
    requeue = Requeue(**{name: found[name] for name in _WATCH_OPTIONS if name in found})
    world_size = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS") or 1)
    return requeue._preemption.watching_rank(root, rank_zero_only.rank, world_size)  # type: ignore[attr-defined]


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list) else [value]
