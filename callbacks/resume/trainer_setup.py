"""Pointing a trainer's loggers and checkpoints at the run directory."""

import uuid
from pathlib import Path

from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO

from relit.run.directory import RunDirectory
from relit.runtime import atomic
from relit.runtime.log import log
from relit.strategies.refusals import refuse_unresumable

from . import best_checkpoints, lightning_patches, lightning_state
from .checkpoint_files import AtomicCheckpointIO
from .metrics_logger import MetricsLogger


def use_checked_files(trainer: Trainer) -> None:
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()
    lightning_patches.save_only_finite_weights(trainer)


def use_run_directory(trainer: Trainer, run: RunDirectory) -> None:
    refuse_unresumable(trainer.strategy)
    best_checkpoints.refuse_wrong_modes(trainer)
    if trainer.loggers and metrics_logger(trainer) is None:
        trainer.loggers = [*trainer.loggers, MetricsLogger(run.root)]
    if logger := metrics_logger(trainer):
        logger.follow(trainer)
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint):
            # The default goes by the logger's version, which is new at each start.
            callback.dirpath = callback.dirpath or str(run.checkpoints.resolve())
    if not lightning_state.keep_ddp_buckets(trainer) and trainer.world_size > 2:
        log.warning("with find_unused_parameters=False, a resume is exact only to rounding")


def metrics_logger(trainer: Trainer) -> MetricsLogger | None:
    return next((one for one in trainer.loggers if isinstance(one, MetricsLogger)), None)


def place_logger(logger: Logger, root: Path) -> None:
    """For a logger, the folder "." means the run directory."""
    if isinstance(logger, TensorBoardLogger) and logger.save_dir == ".":
        lightning_state.move_tensorboard(logger, root)
    if isinstance(logger, WandbLogger) and lightning_state.wandb_options(logger)["dir"] == ".":
        lightning_state.move_wandb(logger, root)


def anchor_loggers(trainer: Trainer, run: RunDirectory) -> None:
    """Place the loggers, and give the run's W&B id to one that has none."""
    for logger in trainer.loggers:
        place_logger(logger, run.root)
        if isinstance(logger, WandbLogger) and trainer.is_global_zero:
            _keep_wandb_run(logger, run)


def flush_loggers(trainer: Trainer, exit_code: int = 0) -> None:
    """Write out what is buffered; after a requeue, SLURM kills W&B's helper process too."""
    for logger in trainer.loggers:
        logger.finalize("success")
        if isinstance(logger, WandbLogger):
            lightning_state.close_wandb_run(logger, exit_code)


def _keep_wandb_run(logger: WandbLogger, run: RunDirectory) -> None:
    options = lightning_state.wandb_options(logger)
    if options["id"] is not None:
        return
    started = lightning_state.started_wandb_run(logger)
    if not run.wandb_id.exists():
        new_id = started.id if started else uuid.uuid4().hex[:8]
        atomic.write_text(run.claim(run.wandb_id), new_id)
    options["id"] = run.wandb_id.read_text()
    if started and started.id != options["id"]:
        # A plain Trainer opens a new run before any callback is asked.
        log.warning(
            f"W&B run {started.id} stays empty, as logging continues in run {options['id']}; "
            "relit.fit, or an `id` for the WandbLogger, avoids this"
        )
        lightning_state.close_wandb_run(logger)
