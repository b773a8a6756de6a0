"""Lightning's hooks around a training step, in less memory and less of the host's time."""

import inspect
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import torch
from lightning import Callback, LightningModule
from lightning.pytorch.core.hooks import DataHooks
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim import Optimizer

from .adapted import AdaptedModule

_HOST_VALUES = frozenset({int, float, bool, str, type(None)})
# At every step, transformers inspects the first two in each BERT layer, and Lightning the last.
_INSPECTED = ("feed_forward_chunk", "ff_chunk", "training_step")


class SteppingModule(AdaptedModule):
    def __init__(self, lora: Mapping[str, Any] | None) -> None:
        super().__init__(lora)
        self._frees_gradients: bool | None = None

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._frees_gradients = None
        _remember_signatures(self)

    def _call_batch_hook(self, hook_name: str, *args: Any) -> Any:
        """Private to Lightning, which warns beside a DataModule if the public hook is replaced."""
        batch = args[0]
        if hook_name != "transfer_batch_to_device" or type(batch) is not dict or self._user_moves():
            return super()._call_batch_hook(hook_name, *args)
        # Lightning would ask every length and index whether it can be moved.
        movable = {name: value for name, value in batch.items() if not _stays_on_host(value)}
        return batch | self.transfer_batch_to_device(movable, *args[1:])

    def _user_moves(self) -> bool:
        data = getattr(self._trainer, "datamodule", None)
        owners = [self] if data is None else [self, data]
        hooks = (getattr(owner.transfer_batch_to_device, "__func__", None) for owner in owners)
        return any(hook is not DataHooks.transfer_batch_to_device for hook in hooks)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        """Lightning drops the last step's gradients only after forward, at the peak of memory."""
        trainer = self.trainer
        if self._frees_gradients is None:
            self._frees_gradients = self.automatic_optimization and not self._awaits_gradients()
        if self._frees_gradients and batch_idx % trainer.accumulate_grad_batches == 0:
            for optimizer in trainer.optimizers:
                for group in optimizer.param_groups:
                    for weight in group["params"]:
                        weight.grad = None
        return None

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """`clip_grad_norm_`'s very operators, without its Python for each weight."""
        trainer, most = self.trainer, gradient_clip_val
        is_stock = (
            most is not None
            and 0 < most == trainer.gradient_clip_val
            and gradient_clip_algorithm is trainer.gradient_clip_algorithm is None
            and type(trainer.precision_plugin) in (Precision, MixedPrecision)
            and type(self).clip_gradients is LightningModule.clip_gradients
            and not getattr(optimizer, "_step_supports_amp_scaling", False)
        )
        if not (is_stock and (gradients := _uniform_gradients(optimizer))):
            super().configure_gradient_clipping(optimizer, most, gradient_clip_algorithm)
            return
        with torch.no_grad():
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
            torch._foreach_mul_(gradients, (most / (norm + 1e-6)).clamp(max=1.0))

    def _awaits_gradients(self) -> bool:
        """Whether a user's code may read the last step's gradients, or clears them differently."""
        early = (self.on_train_batch_start, self.training_step)
        hooks = ("on_before_zero_grad", "optimizer_zero_grad")
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        return (
            not all(hook.__module__.startswith("relit.") for hook in early)
            or any(is_overridden(hook, self, LightningModule) for hook in hooks)
            or any(is_overridden(hooks[0], callback, Callback) for callback in callbacks)
            or any(type(o).zero_grad is not Optimizer.zero_grad for o in self.trainer.optimizers)
        )


def _uniform_gradients(optimizer: Optimizer) -> list[Tensor]:
    """All gradients, if they are dense, whole, of one type and on one CPU or card; or else none."""
    found = [weight.grad for group in optimizer.param_groups for weight in group["params"]]
    gradients = [one for one in found if one is not None]
    if len({(type(one), one.is_sparse, one.dtype, one.get_device()) for one in gradients}) != 1:
        return []
    first = gradients[0]
    is_plain = type(first) is Tensor and not first.is_sparse and (first.is_cpu or first.is_cuda)
    return gradients if is_plain else []


def _stays_on_host(value: Any) -> bool:
    kind = type(value)
    members = value.values() if kind is dict else value if kind is list else (value,)
    return _HOST_VALUES.issuperset(map(type, members))


def _remember_signatures(module: nn.Module) -> None:
    """`inspect` takes a function's `__signature__` if it has one. This sets it to the true one."""
    for kind in {type(part) for part in module.modules()}:
        for name in _INSPECTED:
            method = getattr(kind, name, None)
            # Of a decorated function, Lightning reads the wrapper's and transformers the inner one.
            if isinstance(method, FunctionType) and not hasattr(method, "__wrapped__"):
                method.__signature__ = inspect.signature(method)  # type: ignore[attr-defined]
