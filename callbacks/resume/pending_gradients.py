"""Gradients that manual optimisation has accumulated, and no optimiser has used yet."""

import weakref
from typing import Any

from lightning import Trainer
from torch import Tensor
from torch.optim import Optimizer

from relit.runtime import ranks


class PendingGradients:
    """A save waits for the end of a window that is accumulated by hand.

    Some gradients never reach such an end, as when two optimisers take turns. They are saved.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._module = trainer.lightning_module
        self._is_manual = not self._module.automatic_optimization
        self._batches = trainer.fit_loop.epoch_loop.batch_progress.total
        self._stepped_in_batch: int | None = None
        # By weight: the gradient that its last step used, and that tensor's version at the time.
        self._used: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        optimizers = trainer.optimizers if self._is_manual else []
        self._hooks = [one.register_step_post_hook(self._note_step) for one in optimizers]

    def are_accumulating(self) -> bool:
        """Runs on all ranks."""
        just_stepped = self._stepped_in_batch == self._batches.completed - 1
        return self._is_manual and any(ranks.gathered(not just_stepped and bool(self._unused())))

    def state(self) -> list[dict[str, Tensor]]:
        """Each rank's unused gradients. Runs on all ranks."""
        if not self._is_manual:
            return []
        return ranks.gathered({name: one.detach().cpu() for name, one in self._unused().items()})

    def restore(self, state: list[dict[str, Tensor]]) -> None:
        for name, gradient in (state[ranks.rank() % len(state)] if state else {}).items():
            weight = self._module.get_parameter(name)
            weight.grad = gradient.to(weight)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _note_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._stepped_in_batch = self._batches.completed
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._used[id(weight)] = weakref.ref(weight.grad), weight.grad._version

    def _unused(self) -> dict[str, Tensor]:
        unused = {}
        for name, weight in self._module.named_parameters():
            if (gradient := weight.grad) is not None:
                used, version = self._used.get(id(weight), (None, None))
                was_used = used is not None and used() is gradient and version == gradient._version
                if not was_used and (gradient.is_sparse or gradient.any()):
                    unused[name] = gradient
        return unused
