"""Tensors that may be split between ranks, and those within a checkpoint."""

import copy
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from relit.models.sharding.deferred import Deferred, values_of
from relit.runtime.errors import RelitError


class Split(NamedTuple):
    """A rank has the `index`th of `count` slices along `dim`, as `torch.chunk` cuts them."""

    dim: int
    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]

    def bounds(self, shape: torch.Size) -> tuple[int, int]:
        size = shape[self.dim]
        each = -(-size // self.count)
        return min(self.index * each, size), min((self.index + 1) * each, size)


def is_sharded(tensor: Any) -> bool:
    """Whether it is a DTensor. Whoever made one has imported that module, which is slow."""
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local(tensor: Any) -> Tensor:
    """This rank's slice, or all of a tensor that is not sharded."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def split_of(tensor: Any) -> Split | None:
    """None if each rank has all of it."""
    if not is_sharded(tensor):
        return None
    mesh, axes = tensor.device_mesh, enumerate(tensor.placements)
    splits = [
        Split(placement.dim, mesh.get_local_rank(axis), mesh.size(axis))
        for axis, placement in axes
        if placement.is_shard()
    ]
    if splits[1:]:
        raise RelitError("relit cannot store a tensor that is sharded along two axes of its mesh")
    return splits[0] if splits else None


def laid_out_like(tensor: Tensor, weight: Any) -> Tensor:
    """`tensor` as a rank needs it beside the sharded `weight`. It reads only its own rows."""
    from torch.distributed.tensor import DTensor, Replicate

    split, placements = split_of(weight), weight.placements
    # A factored statistic, such as Adafactor's for the columns, lacks the dimension that is split.
    if split and tensor.shape[split.dim :][:1] == weight.shape[split.dim :][:1]:
        own = slice_of(tensor, split.dim, *split.bounds(tensor.shape))
    else:
        own, placements = values_of(tensor), [Replicate()] * len(placements)
    # It is copied, as it may be mapped from a file that will be pruned.
    own = own.to(weight.device, memory_format=torch.contiguous_format, copy=True)
    layout: Any = {
        "shape": tensor.shape,
        "stride": torch.empty(tensor.shape, device="meta").stride(),
    }
    return DTensor.from_local(own, weight.device_mesh, placements, run_check=False, **layout)


def slice_of(tensor: Tensor, dim: int, start: int, stop: int) -> Tensor:
    if dim == 0:
        return values_of(tensor, slice(start, stop))
    return values_of(tensor).narrow(dim, start, stop - start)


def in_place_of(original: Tensor, values: Tensor) -> Tensor:
    """A callback that takes a weight of its own back from a checkpoint must still train it."""
    if type(original) is nn.Parameter:
        return nn.Parameter(values, original.requires_grad)
    return values.detach().requires_grad_() if original.requires_grad else values


def identity(tensor: Tensor) -> Hashable:
    """The same for tied weights. An address would not do, as every empty slice has the same."""
    if isinstance(tensor, Deferred):
        return id(tensor._shared)
    own = local(tensor)
    return own.untyped_storage(), own.storage_offset(), own.stride(), tensor.shape, tensor.dtype


def tensors_in(content: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each with its path, such as optimizer_states/0/state/3/exp_avg."""
    if isinstance(content, Tensor):
        yield name, content
    elif isinstance(content, Mapping | list | tuple):
        for key, item in content.items() if isinstance(content, Mapping) else enumerate(content):
            yield from tensors_in(item, f"{name}/{key}" if name else str(key))


def with_tensors(content: Any, replace: Callable[[str, Tensor], Tensor]) -> Any:
    """A deep copy, in which each tensor is what `replace` returns for its path and itself."""
    replacements: dict[int, Any] = {}
    for name, tensor in tensors_in(content):
        if id(tensor) not in replacements:
            replacements[id(tensor)] = replace(name, tensor)
    return copy.deepcopy(content, replacements)
