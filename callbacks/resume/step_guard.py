"""Making an optimiser step with a non-finite gradient change nothing, on every rank."""

import math
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor, nn
from torch.optim import LBFGS, Adam, AdamW, Optimizer
from torchmetrics import Metric

from relit.run.store.tensors import local
from relit.runtime import ranks

from . import lightning_patches

# GradScaler's kernel checks a whole list in one launch. It is private, and lacks bfloat16 on CUDA.
_check_and_unscale = getattr(torch, "_amp_foreach_non_finite_check_and_unscale_", None)
_CHECKED_TYPES = (torch.float16, torch.float32, torch.float64)


class _SkipStepError(Exception):
    """Leaves `optimizer.step` from its closure, before any optimiser has changed anything."""


class StepGuard:
    """Gives each step a verdict that stays on the device, and is the same on all ranks.

    A verdict is [2]: 1 if the step was skipped; and with an fp16 loss scale, 1 if lowering that
    scale cannot help.
    """

    def __init__(self, trainer: Trainer, report: Callable[[Optimizer, Tensor], None]) -> None:
        self._report = report
        self._device = trainer.strategy.root_device
        self._one = torch.ones((), dtype=torch.float32, device=self._device)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._losses: list[Tensor] = []
        self._verdict: Tensor | None = None

    def note_loss(self, loss: Tensor) -> None:
        if self.scaler is not None:
            self._losses.append(loss.detach())

    def step(self, original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        undo = _undoing(optimizer) if isinstance(optimizer, LBFGS) else None
        self._verdict = result = None
        try:
            result = original(optimizer, *args, **kwargs)
        except _SkipStepError:
            if undo is not None:
                undo()
        finally:
            vars(optimizer).pop("found_inf", None)
        if self._verdict is not None:
            self._report(optimizer, self._verdict)
        return result

    def inspect(self, optimizer: Optimizer) -> None:
        self._verdict = verdict = torch.zeros(2, dtype=torch.float32, device=self._device)
        gradients = [weight.grad for weight in _weights(optimizer) if weight.grad is not None]
        self._flag_non_finite(gradients, verdict[0])
        if self.scaler is not None:
            # The loss is the same at any scale, and below 1 a scale no longer guards anything.
            verdict[1].copy_(self.scaler.scale(self._one) <= 1)
            self._flag_non_finite([loss.clone() for loss in self._losses], verdict[1])
            self._losses = []
        if ranks.world_size() > 1:
            torch.distributed.all_reduce(verdict, torch.distributed.ReduceOp.MAX)
        if self.scaler is not None:
            lightning_patches.tell_scaler(self.scaler, optimizer, verdict[0])
        elif _skips_on_device(optimizer):
            optimizer.found_inf = verdict[0]  # type: ignore[attr-defined]
        elif verdict[0]:
            raise _SkipStepError

    def _flag_non_finite(self, tensors: list[Tensor], flag: Tensor) -> None:
        groups: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            if type(tensor) is not Tensor:
                # Each rank checks its own shard, which may be empty, and the verdicts are joined.
                tensor = local(tensor)
            values = tensor.coalesce().values() if tensor.is_sparse else tensor
            if values.numel():  # A device's index is far quicker to get and hash than the device.
                groups[values.get_device(), values.dtype].append(values)
        for (_, dtype), group in groups.items():
            device = group[0].device
            has_kernel = device == flag.device and device.type in ("cpu", "cuda")
            if _check_and_unscale and has_kernel and dtype in _CHECKED_TYPES:
                _check_and_unscale(group, flag, self._one)
            else:
                largest = nn.utils.get_total_norm(group, math.inf)
                flag.masked_fill_(~(largest.to(flag.device) < math.inf), 1)


def _weights(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _skips_on_device(optimizer: Optimizer) -> bool:
    # Fused SGD takes the flag too, but a skipped first step leaves its momentum uninitialised.
    is_adam = type(optimizer) in (Adam, AdamW)
    return is_adam and all(group["fused"] for group in optimizer.param_groups)


def _undoing(optimizer: Optimizer) -> Callable[[], None]:
    """L-BFGS evaluates many gradients in a step, and has moved the weights before most of them."""
    weights = [(weight, weight.detach().clone()) for weight in _weights(optimizer)]
    state = deepcopy(optimizer.state_dict())

    def undo() -> None:
        for weight, before in weights:
            weight.detach().copy_(before)
        optimizer.load_state_dict(state)

    return undo


class RunningStatistics:
    """What a forward pass adds to: epoch means, torchmetrics and batch normalisation's averages."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        layers = list(trainer.lightning_module.modules())
        self._metrics = [layer for layer in layers if isinstance(layer, Metric)]
        self._norms = [layer for layer in layers if getattr(layer, "track_running_stats", False)]
        self._states_before: dict[int, dict[str, Tensor]] = {}
        self._averages_before: Tensor | None = None

    def remember(self) -> None:
        self._states_before = {
            id(metric): {name: state.clone() for name, state in _tensor_states(metric).items()}
            for metric in self._accumulators()
        }
        self._averages_before = torch.cat(self._averages()) if self._norms else None

    def restore_if(self, skipped: Tensor) -> None:
        """Go back to what was remembered if `skipped` is 1, without reading it."""
        accumulators = self._accumulators()
        if not (accumulators or self._norms):
            return
        skipped = skipped.bool()
        for metric in accumulators:
            before = self._states_before.get(id(metric)) or lightning_patches.initial_state(metric)
            for name, state in _tensor_states(metric).items():
                if state.device == skipped.device and state.shape == before[name].shape:
                    setattr(metric, name, torch.where(skipped, before[name].to(state), state))
        if self._averages_before is not None:
            averages = self._averages()
            kept = torch.where(skipped, self._averages_before, torch.cat(averages))
            torch._foreach_copy_(averages, kept.split([len(one) for one in averages]))

    def _accumulators(self) -> list[Metric]:
        updated = [metric for metric in self._metrics if metric.update_called]
        return [*lightning_patches.logged_sums(self._trainer), *updated]

    def _averages(self) -> list[Tensor]:
        names = ("running_mean", "running_var")
        return [layer.get_buffer(name) for layer in self._norms for name in names]


def _tensor_states(metric: Metric) -> dict[str, Tensor]:
    return {name: one for name, one in metric.metric_state.items() if isinstance(one, Tensor)}
