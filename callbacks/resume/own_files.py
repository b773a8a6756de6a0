"""Keeping a trainer's loggers and checkpoints off the files that relit did not write."""

import os
from functools import partial
from pathlib import Path

from fsspec import url_to_fs
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger

from relit.run.directory import RunDirectory
from relit.run.export import WritesExport
from relit.run.recognition import PREDICTIONS
from relit.tasks.named_sets import SPLIT_OF_PREFIX, names_in

from .trainer_setup import metrics_logger


def check_before_fit(trainer: Trainer, run: RunDirectory) -> None:
    if metrics_logger(trainer):
        run.refuse_foreign(run.metrics)
    if trainer.limit_val_batches:
        refuse_foreign_predictions(run, trainer.lightning_module, trainer.datamodule, "eval")  # type: ignore[attr-defined]
    if trainer.is_global_zero:
        run.claim(run.progress)
    for saver in trainer.checkpoint_callbacks:
        if isinstance(saver, ModelCheckpoint):
            names_are_unique = saver.save_top_k == 1 or "{step" in (saver.filename or "{step}")
            vars(saver)["file_exists"] = partial(_is_taken, run, names_are_unique)


def refuse_foreign_predictions(
    run: RunDirectory, module: LightningModule, data: object, *prefixes: str
) -> None:
    """Each write checks its own name too, but only after the work that led to it."""
    if isinstance(module, WritesExport):
        folders = (
            run.root / prefix / name
            for prefix in prefixes
            for name in names_in(data, SPLIT_OF_PREFIX[prefix]) or [""]
        )
        run.refuse_foreign(*(folder / name for folder in folders for name in PREDICTIONS))


def _is_taken(run: RunDirectory, may_replace: bool, name: str | Path, trainer: Trainer) -> bool:
    """Whether `ModelCheckpoint` must pass this name over for one that ends in -v1.

    A save that is repeated after a kill replaces its file, but a user's file is never replaced.
    """
    taken, path = False, Path(name)
    if trainer.is_global_zero and "://" in str(name):
        taken = not may_replace and url_to_fs(name)[0].exists(name)
    elif trainer.is_global_zero:
        taken = run.is_foreign(path) if may_replace else os.path.lexists(path)
        if not taken:
            run.claim(path)
    return trainer.strategy.reduce_boolean_decision(taken, all=False)


def logged_events(trainer: Trainer, run: RunDirectory) -> list[Path]:
    """TensorBoard's files in the run directory that would show as one curve with the next run's."""
    folders = [
        run.root / logger.name
        for logger in trainer.loggers
        if isinstance(logger, TensorBoardLogger)
        and logger.save_dir in (".", str(run.root))
        and logger.name
    ]
    names = ("events.out.tfevents.*", "hparams.yaml")
    return [path for folder in folders for name in names for path in folder.glob(name)]
