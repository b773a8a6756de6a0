"""Keeping a trainer's loggers and checkpoints off the files that relit did not write."""

from pathlib import Path

from lightning import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from relit.run.directory import RunDirectory

from .trainer_setup import metrics_logger


def check_before_fit(trainer: Trainer, run: RunDirectory) -> None:
    if metrics_logger(trainer):
        run.refuse_foreign(run.metrics)
    if trainer.is_global_zero:
        run.claim(run.progress)


def logged_events(trainer: Trainer, run: RunDirectory) -> list[Path]:
    """TensorBoard's files in the run directory that would show as one curve with the next run's."""
    folders = [
        run.root / logger.name
        for logger in trainer.loggers
        if isinstance(logger, TensorBoardLogger) and logger.save_dir == "." and logger.name
    ]
    names = ("events.out.tfevents.*", "hparams.yaml")
    return [path for folder in folders for name in names for path in folder.glob(name)]
