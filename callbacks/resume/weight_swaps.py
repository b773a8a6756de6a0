"""Callbacks that lend the module other weights for a validation, such as an average."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn

from relit.run.store.tensors import local
from relit.runtime import ranks

from . import lightning_patches, lightning_state


def _averagers(trainer: Trainer) -> list[tuple[WeightAveraging, nn.Module]]:
    return [
        (callback, average)
        for callback in lightning_state.callbacks(trainer)
        if isinstance(callback, WeightAveraging)
        and (average := lightning_patches.averaged_module(callback)) is not None
    ]


@contextmanager
def training_weights(trainer: Trainer, before: Tensor) -> Iterator[bool]:
    """Use during a validation. Says whether the module has its weights of `before` it again."""

    def are_back() -> bool:
        return all(ranks.gathered(fingerprint(trainer.lightning_module).equal(before)))

    averagers = [] if are_back() else [callback for callback, _ in _averagers(trainer)]
    for callback in reversed(averagers):
        lightning_patches.swap_average(callback, trainer)
    try:
        yield are_back()
    finally:
        for callback in averagers:
            lightning_patches.swap_average(callback, trainer)


def fingerprint(module: nn.Module) -> Tensor:
    """Each weight's norm, which shows a swap by any callback."""
    weights = [local(one).detach() for one in module.parameters() if not nn.parameter.is_lazy(one)]
    norms = [torch.linalg.vector_norm(one) for one in weights if one.is_floating_point()]
    return torch.stack([norm.float().to(norms[0].device) for norm in norms] or [torch.zeros(())])


def reset_unsaved_tensors(trainer: Trainer) -> None:
    """Averaging wears down constants that no checkpoint holds: position ids, or a frozen base."""
    for _, average in _averagers(trainer):
        module = trainer.lightning_module
        saved = module.state_dict().keys()
        averaged = dict([*average.named_buffers(), *average.named_parameters()])
        for name, tensor in [*module.named_buffers(), *module.named_parameters()]:
            if name not in saved and not tensor.requires_grad:
                averaged[name].detach().copy_(tensor)


def drop_averages(trainer: Trainer) -> None:
    """The module has the average once trained; a later validation must score what it is given."""
    for callback, _ in _averagers(trainer):
        lightning_patches.drop_average(callback)
