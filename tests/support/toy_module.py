"""A plain LightningModule and a quiet trainer, for testing callbacks."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader


class Toy(LightningModule):
    def __init__(self, optimizer=lambda weights: torch.optim.AdamW(weights, lr=1e-3)):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Embedding(16, 4), nn.Linear(4, 4))
        self.head = nn.Linear(4, 1)
        self.make_optimizer = optimizer

    def training_step(self, batch, batch_idx):
        return self.head(self.body(batch)).float().square().mean()

    def configure_optimizers(self):
        return self.make_optimizer([w for w in self.parameters() if w.requires_grad])


class Manual(Toy):
    """Steps one optimiser for the body and one for the head."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return [self.make_optimizer(part.parameters()) for part in (self.body, self.head)]


class BeforeStep(Callback):
    """Records `read(trainer, module)` before every optimiser step."""

    def __init__(self, read):
        self.read = read
        self.seen = []

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.seen.append(self.read(trainer, pl_module))


def batches(count):
    return DataLoader(torch.arange(count * 2).reshape(count, 2) % 16)


def unsized_batches(count):
    class Unsized:
        def __iter__(self):
            return iter(batches(count))

    return Unsized()


def quiet_trainer(*callbacks, **options):
    defaults = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return Trainer(callbacks=list(callbacks), **defaults | options)
