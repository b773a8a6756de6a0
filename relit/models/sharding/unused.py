"""Weights that only some ranks use in a step, such as an expert that got few tokens."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


class UnusedWeights:
    """Has all ranks sum the same gradients, and then drops those that no rank computed.

    A gradient of zeros would not do: the optimiser would decay the weight and count a step.

    Args:
        units: FSDP2's modules, with the root first. They are sharded at present.
        host_group: A gloo group of all ranks, so that agreeing does not wait for a device.
    """

    def __init__(self, units: Sequence[Any], host_group: Any) -> None:
        root, self._group = units[0], host_group
        self._weights: list[nn.Parameter] = []
        # Before this method came to torch, ranks had to use the same weights.
        if not hasattr(root, "set_reduce_scatter_unused_params"):
            return
        root.set_reduce_scatter_unused_params(True)
        self._weights = [weight for weight in root.parameters() if weight.is_floating_point()]
        self._used = [False] * len(self._weights)
        numbers = {weight: number for number, weight in enumerate(self._weights)}
        for unit in units:
            # Gradients arrive at the gathered weights, which stay the same objects for good.
            sharded = list(unit.parameters())
            unit.unshard()
            for shard, gathered in zip(sharded, unit.parameters(), strict=True):
                if gathered is not shard and shard in numbers:
                    gathered.requires_grad_(True)  # It may thaw. FSDP2 resets it at each gather.
                    gathered.register_post_accumulate_grad_hook(partial(self._note, numbers[shard]))
            unit.reshard()

    def before_backward(self) -> None:
        self._used = [weight.grad is not None for weight in self._weights]

    def after_backward(self) -> None:
        if not self._weights:
            return
        used = torch.tensor(self._used, dtype=torch.uint8)
        dist.all_reduce(used, dist.ReduceOp.MAX, self._group)
        for weight, is_used in zip(self._weights, used.tolist(), strict=True):
            if not is_used:
                weight.grad = None

    def _note(self, number: int, _: nn.Parameter) -> None:
        self._used[number] = True
