"""Tensors that may be split between ranks or still on disk, and those within a checkpoint."""

import copy
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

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


class StoredTensor(Tensor):
    """A tensor that stays on disk until it is used. `read_rows` and `whole` read and keep nothing.

    Args:
        outline: A tensor of the same shape and type.
        read: Given a dimension, a start and a stop, it returns that slice.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, outline: Tensor, read: Callable[[int, int, int], Tensor]) -> Self:
        return Tensor._make_wrapper_subclass(cls, outline.shape, dtype=outline.dtype, device="cpu")  # type: ignore[return-value]

    def __init__(self, outline: Tensor, read: Callable[[int, int, int], Tensor]) -> None:
        self.read = read
        self.values: Tensor | None = None  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # A user's hook may change a tensor in place, or through a view, so those values are kept.
        arguments = operator._schema.arguments
        given = dict(zip((one.name for one in arguments), args, strict=False)) | (kwargs or {})
        for tensor in tree_leaves([given.get(one.name) for one in arguments if one.alias_info]):
            if isinstance(tensor, cls):
                tensor.values = whole(tensor)  # type: ignore[assignment]
        args, kwargs = tree_map_only(cls, whole, (args, kwargs or {}))
        return operator(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return whole(self).clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StoredTensor({tuple(self.shape)}, {self.dtype})"


def read_rows(tensor: Tensor, dim: int, start: int, stop: int) -> Tensor:
    if isinstance(tensor, StoredTensor) and tensor.values is None:
        return tensor.read(dim, start, stop)
    return whole(tensor).narrow(dim, start, stop - start)


def whole(tensor: Any) -> Tensor:
    if not isinstance(tensor, StoredTensor):
        return tensor
    values: Any = tensor.values
    return tensor.read(0, 0, len(tensor)) if values is None else values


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
    """`tensor` as a rank needs it beside `weight`. If that is sharded, it reads only its slice."""
    if is_sharded(tensor) or not is_sharded(weight):
        return whole(tensor)
    from torch.distributed.tensor import DTensor, Replicate

    split, placements = split_of(weight), weight.placements
    # A factored statistic, such as Adafactor's for the columns, lacks the dimension that is split.
    if split and tensor.shape[split.dim :][:1] == weight.shape[split.dim :][:1]:
        own = read_rows(tensor, split.dim, *split.bounds(tensor.shape))
    else:
        own, placements = whole(tensor), [Replicate()] * len(placements)
    # It is copied, as it may be mapped from a file that will be pruned.
    own = own.to(weight.device, memory_format=torch.contiguous_format, copy=True)
    layout: Any = {
        "shape": tensor.shape,
        "stride": torch.empty(tensor.shape, device="meta").stride(),
    }
    return DTensor.from_local(own, weight.device_mesh, placements, run_check=False, **layout)


def identity(tensor: Tensor) -> Hashable:
    """The same for tied weights. An address would not do, as every empty slice has the same."""
    if isinstance(tensor, StoredTensor):
        return id(tensor)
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
