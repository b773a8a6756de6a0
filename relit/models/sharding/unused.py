"""Weights that only some ranks use in a step, such as an expert that got few tokens."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from relit.runtime.errors import RelitError


class UnusedWeights:
    """Has all ranks sum the same gradients, and then drops those that no rank computed.

    A gradient of zeros would not do: the optimiser would decay the weight and count a step.

    Args:
        units: FSDP2's modules, with the root first. They are sharded at present.
        host_group: A gloo group of all ranks, so that agreeing does not wait for a device.
    """

    def __init__(self, units: Sequence[Any], host_group: Any) -> None:
        root, self._group = units[0], host_group
        self._may_differ = hasattr(root, "set_reduce_scatter_unused_params")
        if self._may_differ:
            root.set_reduce_scatter_unused_params(True)
        self._weights = [weight for weight in root.parameters() if weight.is_floating_point()]
        self.before_backward()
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
        self._used = [False] * len(self._weights)
        self._had_gradient = [weight.grad is not None for weight in self._weights]

    def after_backward(self) -> None:
        counts = torch.tensor(self._used, dtype=torch.int32)
        dist.all_reduce(counts, group=self._group)
        users = counts.tolist()
        if not (self._may_differ or set(users) <= {0, self._group.size()}):
            raise RelitError(
                f"the ranks used different weights in one step, which torch {torch.__version__} "
                "cannot shard correctly; use torch 2.13 or later, or DDP"
            )
        for weight, count, had in zip(self._weights, users, self._had_gradient, strict=True):
            if not (count or had):
                weight.grad = None

    def _note(self, number: int, _: nn.Parameter) -> None:
        self._used[number] = True
