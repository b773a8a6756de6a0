"""What the freeze callbacks share: when to freeze, and whose flags to put back."""

import math
from abc import ABC, abstractmethod
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from relit.runtime.errors import RelitError
from relit.runtime.log import log

from .sharding import refuse_sharding


class Freeze(Callback, ABC):
    """Turns off `requires_grad` on some modules' weights for the start of training.

    Whether they are frozen follows from the trainer's position, so nothing is saved. They freeze
    only at the first batch, so that the optimiser and DDP have seen them and take them up at the
    thaw. Until then they have no gradient, and optimisers skip them, weight decay included.
    """

    def __init__(self, freeze_epochs: float) -> None:
        if not 0 <= freeze_epochs < math.inf:
            raise self._error(f"freeze_epochs is {freeze_epochs}; give a finite number from 0")
        self.freeze_epochs = freeze_epochs
        self._targets: list[nn.Module] = []
        self._thaw_step: int | None = None  # None where only whole epochs can be counted
        self._held: set[nn.Parameter] = set()

    @abstractmethod
    def _find(self, pl_module: LightningModule) -> list[nn.Module]:
        """The modules to freeze. Raises if there are none."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._targets = self._find(pl_module)
        if not self.freeze_epochs:
            return
        refuse_sharding(self, trainer)
        model = trainer.strategy.model
        if isinstance(model, DistributedDataParallel) and (
            model.static_graph or not model.find_unused_parameters
        ):
            raise self._error(
                "DDP would wait for the frozen weights' gradients; use the strategy "
                "ddp_find_unused_parameters_true (find_unused_parameters=True, no static_graph)"
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._thaw_step = None
        if pl_module.automatic_optimization and trainer.num_training_batches < math.inf:
            steps = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
            # Rounded first, because 0.07 * 100 is a little over 7.
            self._thaw_step = math.ceil(round(self.freeze_epochs * steps, 6))
        elif self.freeze_epochs % 1:
            raise self._error(
                f"freeze_epochs is {self.freeze_epochs}, but an epoch's steps are unknown (the "
                "data has no length, or optimisation is manual); give a whole number"
            )

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._update(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A resumed run may validate first, and torch picks some kernels by requires_grad.
        if trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking:
            self._update(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._release(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._release(trainer)

    def _update(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._thaw_step is None:
            frozen = trainer.current_epoch < self.freeze_epochs
        else:
            frozen = trainer.global_step < self._thaw_step
        if frozen and not self._held:
            self._hold(trainer)
            log.info(f"{type(self).__name__}: {self._describe(pl_module)}")
        elif self._held and not frozen:
            self._release(trainer)
            log.info(f"{type(self).__name__}: thawed after step {trainer.global_step}")

    def _hold(self, trainer: Trainer) -> None:
        # A weight that is off, and that no freeze callback holds, was fixed by the user for good.
        elsewhere = _held_weights(trainer)
        self._held = {
            weight
            for module in self._targets
            for weight in module.parameters()
            if weight.requires_grad or weight in elsewhere
        }
        if not self._held:
            raise self._error("the modules it found have no trainable weights; remove the callback")
        for weight in self._held:
            weight.requires_grad_(False)
            weight.grad = None
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        if not any(weight.requires_grad for group in groups for weight in group["params"]):
            raise self._error(
                "nothing is left to train (an output layer tied to frozen embeddings freezes with "
                "them); freeze a smaller part, named with FreezeBackbone's `backbone`"
            )

    def _release(self, trainer: Trainer) -> None:
        released, self._held = self._held, set()
        for weight in released - _held_weights(trainer):
            weight.requires_grad_(True)

    def _describe(self, pl_module: LightningModule) -> str:
        names = [
            name
            for name, module in pl_module.named_modules(remove_duplicate=False)
            if module in self._targets and not self._held.isdisjoint(module.parameters())
        ]
        inside = tuple(f"{name}." if name else "" for name in names)
        tied = [
            name
            for name, weight in pl_module.named_parameters(remove_duplicate=False)
            if weight in self._held and not name.startswith(inside)
        ]
        count = sum(weight.numel() for weight in self._held)
        until = f"step {self._thaw_step}" if self._thaw_step else f"epoch {self.freeze_epochs:g}"
        summary = f"froze {count:,} weights until {until}: {', '.join(names)}"
        return f"{summary}; tied to them: {', '.join(tied)}" if tied else summary

    def _error(self, problem: str) -> RelitError:
        return RelitError(f"{type(self).__name__}: {problem}")


def _held_weights(trainer: Trainer) -> set[nn.Parameter]:
    callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    return {weight for each in callbacks if isinstance(each, Freeze) for weight in each._held}
