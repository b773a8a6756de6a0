"""The host's memory: where weights lie, and what becomes of freed tensors."""

import ctypes
import mmap
import os
import platform
from itertools import pairwise
from pathlib import Path

import psutil
from torch import Tensor, nn

# mallopt's parameters, from malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


def align_weights(network: nn.Module, just_loaded: bool) -> None:
    """Copy weights that from_pretrained left mapped from their file at odd addresses.

    CPU products round by alignment, and a resumed run, which never reads that file, would differ.
    If the network was `just_loaded`, nothing else uses those pages, so each weight's are let go
    once it is copied. They would otherwise double its memory until the last copy is made.
    """
    weights = [weight for weight in (*network.parameters(), *network.buffers()) if weight.is_cpu]
    odd = [weight for weight in weights if weight.data_ptr() % 64]
    # Weights that share memory must each find there what was written through another.
    files = _mapped_files() if odd and just_loaded and not _overlap(weights) else []
    for weight in odd:
        old, (first, end) = weight.data, _span(weight)
        weight.data = old.clone()
        if any(first in file and end - 1 in file for file in files):
            first += -first % mmap.PAGESIZE  # Only pages that are wholly this weight's.
            if (size := end - end % mmap.PAGESIZE - first) > 0:
                place = ctypes.c_void_p(first), ctypes.c_size_t(size)
                ctypes.CDLL(None).madvise(*place, mmap.MADV_DONTNEED)


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _overlap(tensors: list[Tensor]) -> bool:
    spans = sorted(_span(tensor) for tensor in tensors if tensor.numel())
    return any(first < end for (_, end), (first, _) in pairwise(spans))


def _mapped_files() -> list[range]:
    """The addresses of mapped files, whose pages the system reads again if they are needed."""
    try:
        maps = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
    except OSError:
        return []
    spans = [fields[0].split(b"-") for fields in maps if fields[4] != b"0"]  # Field 4 is the inode.
    return [range(int(first, 16), int(end, 16)) for first, end in spans]


def keep_freed() -> None:
    """Have glibc keep freed memory, as torch's allocator does on a GPU.

    By default a large tensor goes back to the system, and the next pays a fault for every page.
    """
    if libc := _untuned_glibc():
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, -1)


class HeapTrimmer:
    """Gives freed memory back once the process has grown well beyond what a step needs.

    Before 2.38, glibc seldom fits an aligned block into the hole that one of its size left, so a
    kept heap would grow by a whole embedding matrix at many steps. But the step after a trim pays a
    fault for every page, so the next trim waits for 20 steps, unless the growth is large.
    """

    def __init__(self) -> None:
        self._libc = _untuned_glibc()
        self._needed = 0
        # Since the last trim. Step 1 shows the need, so it must run beside the optimiser's state.
        self._steps = -1

    def after_step(self) -> None:
        if self._libc is None:
            return
        resident = psutil.Process().memory_info().rss
        self._steps += 1
        if self._steps <= 1:
            self._needed = max(self._needed, resident)
        elif resident > (1.3 if self._steps < 20 else 1.1) * self._needed:
            self._libc.malloc_trim(0)
            self._steps = 0


def release() -> None:
    if libc := _untuned_glibc():
        # Where glibc's own thresholds settle, since it no longer adjusts them once one was set.
        libc.mallopt(_MMAP_MAX, 2**16)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)


def _untuned_glibc() -> ctypes.CDLL | None:
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    tuned = any(
        f"glibc.malloc.{name}=" in tunables or f"MALLOC_{name.upper()}_" in os.environ
        for name in ("mmap_max", "mmap_threshold", "trim_threshold")
    )
    return None if tuned or platform.libc_ver()[0] != "glibc" else ctypes.CDLL(None)
