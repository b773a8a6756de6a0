"""Exporting a sharded module: rank zero gets a copy that fetches each weight as it is written."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from relit.models.sharding.deferred import computed
from relit.run.store.tensors import is_sharded
from relit.runtime import progress, ranks

M = TypeVar("M", bound=nn.Module)
_NO_MORE = -1


@contextmanager
def readable_on_rank_zero(module: M) -> Iterator[M]:
    """All ranks enter it, and only rank zero may use what it gives, which cannot be run.

    The others send it their rows of one weight at a time, until it leaves the block. A module
    that is not sharded is given as it is.
    """
    weights: list[Any] = [weight for weight in module.parameters() if is_sharded(weight)]
    numbers = {weight: number for number, weight in enumerate(weights)}

    def rank_zeros(number: int) -> int:
        dist.broadcast(message := torch.tensor([number], device=weights[0].device), 0)
        return int(message)

    def fetch(number: int, rows: slice) -> Tensor:
        return gathered(weights[rank_zeros(number)])[rows].cpu()

    def on_demand(weight: Tensor) -> Tensor:
        return computed(weight, partial(fetch, numbers[weight])) if weight in numbers else weight

    if not weights:
        yield module
    elif ranks.rank() == 0:
        try:
            yield with_weights(module, on_demand)
        finally:
            rank_zeros(_NO_MORE)
    else:
        while (number := rank_zeros(_NO_MORE)) != _NO_MORE:
            gathered(weights[number])
        yield module


def gathered(weight: Any) -> Tensor:
    """All rows of a sharded weight, on every rank."""
    progress.advanced()
    whole = weight.detach().full_tensor()
    return whole.wait() if hasattr(whole, "wait") else whole


def with_weights(module: M, replace: Callable[[Tensor], Tensor]) -> M:
    """A copy of the tree of layers, with other weights. All else is shared with the original."""
    layers = {layer: object.__new__(_own_class(layer)) for layer in module.modules()}
    weights = {
        weight: nn.Parameter(replace(weight).detach(), weight.requires_grad)
        for weight in module.parameters()
    }
    for old, new in layers.items():
        vars(new).update(
            (name, copy.copy(value) if isinstance(value, dict | list | set) else value)
            for name, value in vars(old).items()
        )
        new._modules.update((name, layers[layer]) for name, layer in _set(old._modules))
        new._parameters.update((name, weights[weight]) for name, weight in _set(old._parameters))
    return layers[module]


def _set(entries: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((name, value) for name, value in entries.items() if value is not None)


def _own_class(layer: nn.Module) -> Any:
    """FSDP2 gives each layer that it shards a class that derives from the layer's own."""
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return type(layer).__bases__[-1] if isinstance(layer, sharded) else type(layer)
