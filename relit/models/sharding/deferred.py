"""Weights that take no memory until they are used, so that each rank can make only its own rows.

Within `deferring`, a new matrix remembers how it was initialised, and a pretrained one stays mapped
from its file. Either gives the very values that it would have had otherwise. Any operation that
cannot be remembered makes the weight an ordinary one, which costs memory but is never wrong.
"""

import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_ALL = slice(None)
_HOST = torch.device("cpu")
_LEAST_MAPPED_BYTES = 2**18
_ONE_THREAD = "HF_DEACTIVATE_ASYNC_LOAD"
_OVERWRITING = (aten.normal_, aten.uniform_, aten.fill_, aten.zero_)
_is_deferring = ContextVar("is_deferring", default=False)

# Computes some rows. The result may be part of a mapped file, and must not be written to.
_Make = Callable[[slice], Tensor]


@dataclass
class _Values:
    """What a tensor shares with its aliases: a way to make the values, or the values themselves."""

    source: _Make | Tensor


class Deferred(Tensor):
    """A tensor on the host whose values are computed whenever they are read."""

    _shared: _Values
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, shape: torch.Size, dtype: torch.dtype, values: _Values) -> "Deferred":
        tensor: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=_HOST)
        tensor._shared = values
        return tensor

    @property
    def data(self) -> Tensor:
        source = self._shared.source
        return source if isinstance(source, Tensor) else self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        if not isinstance(new, Deferred):
            new = Deferred(new.shape, new.dtype, _Values(new.detach()))
        torch._C.TensorBase.data.__set__(self, new)  # type: ignore[attr-defined]
        self._shared = new._shared

    def numpy(self, *, force: bool = False) -> Any:
        return self._kept().numpy(force=force)

    def tolist(self) -> Any:
        return values_of(self).tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return values_of(self).clone().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)}, {self.dtype})"

    def _kept(self) -> Tensor:
        if not isinstance(self._shared.source, Tensor):
            self._shared.source = values_of(self).clone()
        return self._shared.source

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op.overloadpacket in (aten.detach, aten.alias):
            return Deferred(args[0].shape, args[0].dtype, args[0]._shared)
        for remember in (_copied, _joined, _changed_in_place):
            if (result := remember(op, args, kwargs)) is not None:
                return result
        # A view may be written to later, so its base has to last.
        arguments = op._schema.arguments
        given = dict(zip((one.name for one in arguments), args, strict=False)) | kwargs
        tree_map_only(cls, cls._kept, [given.get(one.name) for one in arguments if one.alias_info])
        plain, options = tree_map_only(cls, values_of, (args, kwargs))
        result = op(*plain, **options)
        return args[0] if plain and result is plain[0] else result


def values_of(tensor: Tensor, rows: slice = _ALL) -> Tensor:
    """Rows of any tensor, for reading only. A deferred one stays deferred."""
    if not isinstance(tensor, Deferred):
        return tensor.detach() if rows == _ALL else tensor.detach()[rows]
    source = tensor._shared.source
    if isinstance(source, Tensor):
        return source if rows == _ALL else source[rows]
    return source(rows)


def computed(outline: Tensor, make: _Make) -> Deferred:
    """A tensor with the shape and type of `outline`, whose rows `make` gives at each read."""
    return Deferred(outline.shape, outline.dtype, _Values(make))


def mapped(tensor: Tensor, dtype: torch.dtype | None = None) -> Deferred:
    """Defer reading and casting a tensor that nothing will change, such as one of a file."""
    dtype = dtype or tensor.dtype
    return Deferred(tensor.shape, dtype, _Values(lambda rows: values_of(tensor, rows).to(dtype)))


def _maker(tensor: Any) -> _Make | None:
    source = tensor._shared.source if isinstance(tensor, Deferred) else None
    return None if isinstance(source, Tensor) else source


def _copied(op: Any, args: Any, kwargs: Any) -> Tensor | None:
    stays = kwargs.get("device", torch.device("cpu")).type == "cpu"
    if op.overloadpacket not in (aten.clone, aten._to_copy) or not stays:
        return None
    tensor, make = args[0], _maker(args[0])
    dtype = kwargs.get("dtype") or tensor.dtype
    if make is None:
        return Deferred(tensor.shape, dtype, _Values(values_of(tensor).to(dtype, copy=True)))
    return Deferred(tensor.shape, dtype, _Values(lambda rows: make(rows).to(dtype)))


def _joined(op: Any, args: Any, kwargs: Any) -> Tensor | None:
    """transformers joins the experts of a mixture as it loads them."""
    if op not in (aten.stack.default, aten.cat.default):
        return None
    parts, *rest = args
    makers = [*filter(None, map(_maker, parts))]
    if len(makers) < len(parts):
        return None
    outline = op([torch.empty_like(part, device="meta") for part in parts], *rest, **kwargs)

    def make(rows: slice) -> Tensor:
        return op([one(_ALL) for one in makers], *rest, **kwargs)[rows]

    return Deferred(outline.shape, outline.dtype, _Values(make))


def _changed_in_place(op: Any, args: Any, kwargs: Any) -> Tensor | None:
    if not args or (before := _maker(args[0])) is None or not op._schema.is_mutable:
        return None
    tensor, *rest = args
    shape, dtype = tensor.shape, tensor.dtype
    if op is aten.copy_.default and (given := rest[0]).shape == shape:
        if (make := _maker(given)) is None:
            return None
        tensor._shared.source = lambda rows: make(rows).to(dtype)
        return tensor
    has_state = any(isinstance(x, Tensor | torch.Generator) for x in tree_leaves((rest, kwargs)))
    if has_state or torch.Tag.inplace_view in op.tags:
        return None
    randomness = None
    if torch.Tag.nondeterministic_seeded in op.tags:
        randomness = torch.get_rng_state()
        op(_empty(shape, dtype), *rest, **kwargs)  # Later weights must draw what they would have.
    overwrites = op.overloadpacket in _OVERWRITING

    def replay(rows: slice) -> Tensor:
        start = _empty(shape, dtype) if overwrites else before(_ALL).clone()
        with torch.random.fork_rng([]):
            if randomness is not None:
                torch.set_rng_state(randomness)
            return op(start, *rest, **kwargs)[rows]

    tensor._shared.source = replay
    return tensor


def _empty(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """A large one is mapped. On the heap, small objects would keep each from being given back."""
    if (size := shape.numel() * dtype.itemsize) >= _LEAST_MAPPED_BYTES:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(memory, dtype=dtype).view(shape)
    return aten.empty.memory_format(shape, dtype=dtype, device=torch.device("cpu"))


def _is_matrix(tensor: Any) -> bool:
    is_plain = type(tensor) is Tensor and tensor.is_cpu and not tensor.requires_grad
    return is_plain and tensor.dim() > 1 and tensor.is_floating_point()


class _NewMatrices(TorchFunctionMode):
    """Layers start their weights with `torch.empty`, whose memory costs nothing until written."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.empty and _is_matrix(result):
            shape, dtype = result.shape, result.dtype
            return Deferred(shape, dtype, _Values(lambda rows: _empty(shape, dtype)[rows]))
        return result


class _StoredMatrices(TorchFunctionMode):
    """transformers maps each weight from its file, and then calls `to(device=..., dtype=...)`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_cast = func is Tensor.to and len(args) == 1 and kwargs.keys() == {"device", "dtype"}
        if is_cast and _is_matrix(args[0]) and str(kwargs["device"] or "cpu") == "cpu":
            return mapped(args[0], kwargs["dtype"])
        return func(*args, **kwargs)


@contextmanager
def deferring() -> Iterator[None]:
    """Build a module within this block to defer its matrices."""
    token = _is_deferring.set(True)
    try:
        with _NewMatrices():
            yield
    finally:
        _is_deferring.reset(token)


@contextmanager
def leaving_mapped() -> Iterator[None]:
    """Call `from_pretrained` within this block. It does nothing outside `deferring`."""
    if not _is_deferring.get():
        yield
        return
    # torch's modes belong to one thread, and transformers would load in several.
    before = os.environ.get(_ONE_THREAD)
    os.environ[_ONE_THREAD] = "1"
    try:
        with _StoredMatrices():
            yield
    finally:
        del os.environ[_ONE_THREAD]
        if before is not None:
            os.environ[_ONE_THREAD] = before
