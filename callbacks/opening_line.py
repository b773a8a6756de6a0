"""One line on what is about to train, in place of Lightning's table and its lines on devices."""

import math

from lightning import Callback, LightningModule, Trainer
from torch.nn.parameter import is_lazy

from relit.runtime.log import log


class OpeningLine(Callback):
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        weights = [weight for weight in pl_module.parameters() if not is_lazy(weight)]
        total = sum(weight.numel() for weight in weights)
        trained = sum(weight.numel() for weight in weights if weight.requires_grad)
        share = f"{trained:,} of " if trained < total else ""
        steps = trainer.estimated_stepping_batches
        length = f" for {steps:,} steps" if 0 < steps < math.inf else ""
        device = trainer.strategy.root_device.type
        devices = device if trainer.world_size == 1 else f"{trainer.world_size} {device} ranks"
        log.info(f"training {share}{total:,} parameters{length}, on {devices}, {trainer.precision}")
