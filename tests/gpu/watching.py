"""Callbacks that record what a training step does on a card."""

import contextlib

import torch
from lightning import Callback

from relit.run.store.tensors import is_sharded
from tests.support import card


class FirstStep(Callback):
    """Takes the first step with no dropout, so that other devices can repeat it.

    Attributes:
        gradients: By name, on the host, for every trainable weight; None for one that has none.
        losses: That of the sanity check, if there is one, and then each micro-batch's.
    """

    _loss_scale = 1.0

    def __init__(self):
        self.gradients, self.losses = {}, []

    def on_sanity_check_end(self, trainer, pl_module):
        if "eval_loss" in trainer.callback_metrics:  # The data may have no validation split.
            self.losses.append(float(trainer.callback_metrics["eval_loss"]))

    def on_before_backward(self, trainer, pl_module, loss):
        if trainer.global_step == 0:
            self.losses.append(float(loss.detach()) / self._loss_scale)

    def on_fit_start(self, trainer, pl_module):
        # The default loss scale overflows at first, by design, and those steps are skipped.
        if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
            self._loss_scale = 64.0
            scaler.load_state_dict(scaler.state_dict() | {"scale": self._loss_scale})

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.global_step == 0:
            pl_module.eval()

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        if trainer.global_step == 0:
            self.gradients = gradients_of(pl_module.model)
            pl_module.train()


class UnloggedStep(Callback):
    """Watches one step, from the end of the one before, so that fetching its batches counts too.

    Attributes:
        waits: The lines that made the host wait for the card.
        attention: The ways in which attention ran.
    """

    step = 3  # The first two may check the kernels, without dropout and with it.

    def __init__(self):
        self.waits, self.attention = [], set()
        self._watching = None

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step - 1 and self._watching is None:
            self._watching = contextlib.ExitStack()
            self._watching.enter_context(card.recording_attention(self.attention))
            self._watching.enter_context(card.recording_waits(self.waits))
        elif trainer.global_step == self.step:
            self.on_exception()

    def on_exception(self, *_):
        if self._watching is not None:
            self._watching.close()


def gradients_of(network):
    found = {name: p.grad for name, p in network.named_parameters() if p.requires_grad}
    whole = {name: one.full_tensor() if is_sharded(one) else one for name, one in found.items()}
    return {name: one if one is None else one.to("cpu", copy=True) for name, one in whole.items()}


def relative_error(found, expected):
    """The distance between two sets of gradients, as a share of the expected one's length."""
    assert found.keys() == expected.keys()
    lengths = [(torch.dist(found[name], right), right.norm()) for name, right in expected.items()]
    distance, length = torch.tensor(lengths).norm(dim=0)
    return float(distance / length)
