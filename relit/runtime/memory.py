"""How much more host memory this job can take before the kernel or SLURM ends it."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# In cgroup v2 and v1: the limit, the usage, and the prefix of a whole subtree's statistics.
_V2 = ("memory.max", "memory.current", "")
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def available() -> int:
    """In bytes. The file cache counts as free, since the kernel gives it up."""
    limits = (*_left_in_groups(), _left_in_job(), *_left_in_process())
    return max(0, min(psutil.virtual_memory().available, *limits))


def _left_in_process() -> Iterator[int]:
    """Some schedulers enforce a job's memory through `ulimit -v` or `ulimit -d`."""
    usage = psutil.Process().memory_info()
    for kind, used in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield limit - getattr(usage, used, 0)


def _left_in_groups() -> Iterator[int]:
    """A container or SLURM may set the limit on any group above the process's own."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, own = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit, usage, prefix = _V1 if controllers else _V2
        group = Path(own.lstrip("/"))
        for folder in (_GROUPS / controllers / name for name in (group, *group.parents)):
            with suppress(OSError, ValueError):  # There is no such group, or its limit is "max".
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cache = (counts.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                yield left + sum(map(int, cache))


def _left_in_job() -> int:
    """Without cgroups, SLURM adds up what the job's processes hold, and compares it with --mem."""

    def number(name: str) -> int:
        value = os.environ.get(name, "")
        return int(value) if value.isdecimal() else 0

    per_cpu = number("SLURM_MEM_PER_CPU") * number("SLURM_CPUS_ON_NODE")
    if not (limit := (number("SLURM_MEM_PER_NODE") or per_cpu) * 2**20):
        return psutil.virtual_memory().total
    job, user = os.environ.get("SLURM_JOB_ID"), os.getuid()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.uids().real == user and process.environ().get("SLURM_JOB_ID") == job:
                # Forked workers share most of their pages, which this counts once.
                usage = process.memory_full_info()
                limit -= getattr(usage, "pss", usage.rss)
    return limit
