"""Pictures of what a pixel model sees and predicts."""

from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from PIL import Image

from relit.run.directory import RunDirectory
from relit.runtime import atomic
from relit.runtime.errors import RelitError
from relit.runtime.log import log, warning_on_failure
from relit.runtime.seeds import globals_kept
from relit.strategies import ShardedStrategy
from relit.tasks.handshake import DrawsPictures
from relit.tasks.named_sets import loader_names, prefix_of
from relit.tasks.sheets import sheets


class ImageLogger(Callback):
    """Saves inputs and reconstructions under `images/`, and sends them to W&B and TensorBoard.

    `relit fit` adds one to every pixel module. It draws rank zero's first examples of each
    validation and test, for each named set, and the first training batch of each epoch.

    Args:
        num_examples: Examples in each picture. 0 turns the pictures off.
        every_n_steps: Also draw the training input after this many optimiser steps.

    Raises:
        RelitError: If `num_examples` is below 0, or `every_n_steps` below 1.
    """

    def __init__(self, num_examples: int = 4, every_n_steps: int | None = None) -> None:
        if num_examples < 0 or (every_n_steps is not None and every_n_steps < 1):
            raise RelitError("ImageLogger needs num_examples from 0 and every_n_steps from 1")
        self.num_examples = num_examples
        self.every_n_steps = every_n_steps
        self._examples: list[dict[str, np.ndarray]] = []
        self._loader = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and not isinstance(pl_module, DrawsPictures):
            log.warning(
                f"ImageLogger draws nothing: {type(pl_module).__name__} lacks `pictures` and "
                "`picture_caption`"
            )

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        starts_step = batch_idx % trainer.accumulate_grad_batches == 0
        due = self.every_n_steps and starts_step and trainer.global_step % self.every_n_steps == 0
        if batch_idx == 0 or due:
            self._examples = []
            self._collect(trainer, pl_module, batch, predict=False)
            self._publish(trainer, pl_module, "train")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._examples, self._loader = [], 0

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if dataloader_idx != self._loader:  # Named sets come one after another.
            self._publish_set(trainer, pl_module)
            self._loader = dataloader_idx
        self._collect(trainer, pl_module, batch, predict=True)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._publish_set(trainer, pl_module)

    on_test_start = on_validation_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def _publish_set(self, trainer: Trainer, module: LightningModule) -> None:
        names = loader_names(
            trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        )
        name = names[self._loader] if self._loader < len(names) else str(self._loader)
        self._publish(trainer, module, prefix_of("test" if trainer.testing else "eval", name))

    @warning_on_failure("a picture was not drawn")
    def _collect(self, trainer: Trainer, module: Any, batch: Any, predict: bool) -> None:
        wanted = self.num_examples - len(self._examples)
        rehearsal = trainer.sanity_checking or trainer.fast_dev_run  # type: ignore[attr-defined]
        if wanted < 1 or rehearsal or not isinstance(module, DrawsPictures):
            return

        def draw(batch: Any) -> list[dict[str, np.ndarray]]:
            return module.pictures(batch, wanted, predict)

        with torch.no_grad(), globals_kept(), trainer.precision_plugin.forward_context():
            if isinstance(trainer.strategy, ShardedStrategy):
                self._examples += trainer.strategy._run_on_first_batch(draw, batch)
            elif trainer.is_global_zero:
                self._examples += draw(batch)

    @warning_on_failure("a picture was not saved", unless_full=True)
    def _publish(self, trainer: Trainer, module: Any, prefix: str) -> None:
        examples, self._examples = self._examples, []
        if not (examples and trainer.is_global_zero):
            return
        drawn = sheets(examples, module.picture_caption)
        # Outside a fit the step says nothing about the weights, which may come from an export.
        step = f"-{trainer.global_step:07}" if trainer.state.fn == "fit" else ""
        run = RunDirectory(trainer.default_root_dir)
        for name, image in drawn.items():
            path = run.claim(run.root / "images" / f"{prefix}_{name}{step}.png")
            with atomic.replacing(path) as partial:
                image.save(partial, "PNG")
            with globals_kept(), warning_on_failure("a picture was not sent"):
                _send(trainer, f"{prefix}_{name}", image)
        if len(drawn) > 1 and not step:
            log.info(f"the pictures are in {path}")


def _send(trainer: Trainer, name: str, image: Image.Image) -> None:
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            logger.log_image(name, [image], step=trainer.global_step)
        elif isinstance(logger, TensorBoardLogger):
            pixels = np.asarray(image)
            logger.experiment.add_image(name, pixels, trainer.global_step, dataformats="HWC")
