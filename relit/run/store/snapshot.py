"""A copy of a checkpoint in host memory, which a thread can write while training goes on."""

import copy
import mmap
import sys
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from relit.run.store import tensors

_ALIGNMENT = 64
_PLAIN_TYPES = (Tensor, nn.Parameter)
_MADV_WIPEONFORK = 18  # Python has no name for it.


class Buffer:
    """It is kept between saves, as new memory takes several times as long to fill."""

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._pinned_at: int | None = None
        self._has_tried_pinning = False

    @property
    def size(self) -> int:
        return 0 if self._memory is None else len(self._memory)

    def copy_of(self, content: Any) -> Any:
        """The copy is good until the next one is made."""
        originals, size = _distinct(content), size_of(content)
        devices = {tensor.device for tensor in originals.values() if tensor.is_cuda}
        if size > self.size:
            self._allocate(size)
        if devices and not self._has_tried_pinning:
            self._pin()
        copies, offset = {}, 0
        for same, tensor in originals.items():
            # Each has a storage of its own, or torch would save the whole buffer for each.
            flat = torch.frombuffer(
                self._memory, dtype=tensor.dtype, count=tensor.numel(), offset=offset
            )
            strides = torch.empty_like(tensor, device="meta").stride()
            copies[same] = flat.as_strided(tensor.shape, strides)
            copies[same].copy_(tensor.detach(), non_blocking=tensor.is_cuda)
            offset += _aligned(tensor.nbytes)
        for device in devices:
            torch.cuda.synchronize(device)

        def replace(name: str, tensor: Tensor) -> Tensor:
            if _fits(tensor):
                return tensors.in_place_of(tensor, copies[tensors.identity(tensor)])
            return copy.deepcopy(tensor if tensor.is_leaf else tensor.detach())

        return tensors.with_tensors(content, replace)

    def reserve(self, size: int) -> None:
        """Have the kernel hand over the pages now, so that the first copy is as quick as any."""
        self._allocate(size)
        torch.frombuffer(self._memory, dtype=torch.uint8)[:: mmap.PAGESIZE].zero_()

    def release(self) -> None:
        if self._pinned_at is not None:
            torch.cuda.cudart().cudaHostUnregister(self._pinned_at)
        self._memory = self._pinned_at = None  # It is unmapped once no tensor refers to it.
        self._has_tried_pinning = False

    def _allocate(self, size: int) -> None:
        self.release()
        self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        if sys.platform == "linux":
            # Otherwise each forked loader worker would keep an old snapshot alive.
            for advice in (_MADV_WIPEONFORK, mmap.MADV_HUGEPAGE):
                with suppress(OSError):
                    self._memory.madvise(advice)

    def _pin(self) -> None:
        """torch's own pinned memory is rounded up to a power of two, and never given back."""
        self._has_tried_pinning = True
        if torch.backends.cuda.is_built():
            address = torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr()
            if int(torch.cuda.cudart().cudaHostRegister(address, self.size, 0)) == 0:
                self._pinned_at = address
            else:  # The copy is only slower, but CUDA reports the failure again at the next kernel.
                with suppress(RuntimeError):
                    torch.ones(1, device="cuda")


def size_of(content: Any) -> int:
    return sum(_aligned(tensor.nbytes) for tensor in _distinct(content).values())


def _distinct(content: Any) -> dict[Hashable, Tensor]:
    return {tensors.identity(one): one for _, one in tensors.tensors_in(content) if _fits(one)}


def _fits(tensor: Tensor) -> bool:
    """Whether its bytes are all there is to it. A subclass, for one, may hold other tensors."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta)
    return type(tensor) in _PLAIN_TYPES and is_dense and tensor.numel() > 0


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
