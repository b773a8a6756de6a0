"""Has glibc keep freed memory, as torch's allocator does on a GPU.

By default each large tensor goes back to the system, and the next one pays a fault for every page.
"""

import ctypes
import os
import platform

# mallopt's parameters, from malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


def keep_freed() -> None:
    if libc := _untuned_glibc():
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, -1)


def release() -> None:
    if libc := _untuned_glibc():
        # Where glibc's own thresholds settle, since it no longer adjusts them once one was set.
        libc.mallopt(_MMAP_MAX, 2**16)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)


def _untuned_glibc() -> ctypes.CDLL | None:
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name in os.environ
        for name in ("MALLOC_MMAP_MAX_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_")
    )
    return None if tuned or platform.libc_ver()[0] != "glibc" else ctypes.CDLL(None)
