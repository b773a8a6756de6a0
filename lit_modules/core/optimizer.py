"""The optimiser, with weight decay only where it belongs."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

OptimizerFactory = Callable[[Iterable[Any]], Optimizer]

_FUSED_ON = ("cpu", "cuda", "mps", "xpu")
# By class name: T5, Llama and many others define a normalisation layer of their own.
_NORMALISATION = re.compile(r"Norm(\dd)?$")


def parameter_groups(module: nn.Module, lr: float, weight_decay: float) -> list[dict[str, Any]]:
    exempt = {
        id(parameter)
        for layer in module.modules()
        for name, parameter in layer.named_parameters(recurse=False)
        if name.endswith("bias") or _NORMALISATION.search(type(layer).__name__)
    }
    # Fixed weights are included: without a gradient they are left alone, and they may thaw.
    decayed = [p for p in module.parameters() if id(p) not in exempt]
    others = [p for p in module.parameters() if id(p) in exempt]
    groups = [(decayed, weight_decay), (others, 0.0)]
    return [{"params": ps, "lr": lr, "weight_decay": decay} for ps, decay in groups if ps]


def build_optimizer(
    groups: list[dict[str, Any]], factory: OptimizerFactory | None, device: torch.device
) -> Optimizer:
    if factory is None:
        optimizer: Optimizer = torch.optim.AdamW(groups, fused=device.type in _FUSED_ON)
    else:
        optimizer = factory(groups)
    if optimizer.defaults.get("fused"):
        # Lightning refuses to clip in mixed precision if the optimiser unscales by itself.
        optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
    return optimizer
