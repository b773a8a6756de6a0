"""A user's own LightningModule and data set, which know nothing of relit and use randomness."""

import random

import numpy as np
import torch
from lightning import LightningModule
from torch import nn
from torchmetrics import MeanAbsoluteError


class Noisy(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + torch.rand(()).item()
        return torch.tensor([index % 7, index % 3]), torch.tensor([index / 5 + noise / 10])


class Regressor(LightningModule):
    def __init__(self, lr: float = 0.05, width: int = 4, plateau: bool = True):
        super().__init__()
        self.save_hyperparameters()
        self.embedding = nn.Embedding(7, width)
        self.layers = nn.Sequential(
            nn.Flatten(), nn.Dropout(0.3), nn.Linear(2 * width, 8), nn.Tanh(), nn.Linear(8, 1)
        )
        self.error = MeanAbsoluteError()

    def forward(self, tokens):
        return self.layers(self.embedding(tokens))

    def training_step(self, batch, batch_idx):
        tokens, target = batch
        predicted = self(tokens) + (random.random() + np.random.rand()) / 100
        loss = nn.functional.mse_loss(predicted, target)
        self.error(predicted, target)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log("error", self.error, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        noise = torch.rand(()) / 100
        self.log(
            "val_loss", nn.functional.mse_loss(self(batch[0]), batch[1]) + noise, sync_dist=True
        )

    def test_step(self, batch, batch_idx):
        self.log("loss", nn.functional.mse_loss(self(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        if not self.hparams.plateau:
            return optimizer
        # No gain reaches this threshold, so every epoch that the scheduler sees halves the rate.
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, factor=0.5, patience=0, threshold=0.99
        )
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"},
        }
