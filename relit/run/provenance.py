"""attempts.jsonl: the command, code, libraries and hardware behind each start of a run.

It lies apart from the results and checkpoints, which must not show where or when they were made.
"""

import os
import platform
import shlex
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

from relit.run.directory import RunDirectory
from relit.runtime import atomic
from relit.runtime.credentials import command_without_credentials

# Those that the run has not imported are left out, as they cannot have shaped it.
_LIBRARIES = (
    *("relit", "torch", "lightning", "transformers", "tokenizers", "datasets", "torchmetrics"),
    *("numpy", "pyarrow", "peft", "sacrebleu", "PIL", "uharfbuzz", "miditok"),
)
# Comparing a large checkout on a shared file system must not hold up the other ranks.
_SECONDS_FOR_GIT = 2


def record_attempt(run: RunDirectory, step: int, devices: Mapping[str, Any]) -> None:
    """Add a line for a start at `step`. `devices` holds what only the trainer knows."""
    modules = {name: sys.modules[name] for name in _LIBRARIES if name in sys.modules}
    attempt = {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "step": step,
        "command": shlex.join(command_without_credentials(sys.argv)),
        "directory": str(Path.cwd()),
        "git": _checkout(),
        "versions": {"python": platform.python_version()}
        | {name: str(getattr(module, "__version__", "")) for name, module in modules.items()},
        "hardware": _machine() | dict(devices),
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
    }
    path = run.claim(run.attempts)
    earlier = path.read_text(encoding="utf-8") if path.exists() else ""
    # A path may hold bytes that are no UTF-8, which JSON keeps as escapes.
    line = atomic.as_json(attempt).encode(errors="backslashreplace").decode()
    atomic.write_text(path, f"{earlier}{line}\n")


def _checkout() -> dict[str, Any] | None:
    """`modified` says whether tracked files differ from the commit; None if git was too slow."""
    if not (commit := _git("rev-parse", "HEAD")):
        return None
    changes = _git("status", "--porcelain", "--untracked-files=no")
    return {"commit": commit, "modified": None if changes is None else bool(changes)}


def _git(*arguments: str) -> str | None:
    # A lock taken by each task of a job array would make the user's own git commands fail.
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, check=True, timeout=_SECONDS_FOR_GIT)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()


def _machine() -> dict[str, Any]:
    has_affinity = hasattr(os, "sched_getaffinity")
    return {
        "host": socket.gethostname(),
        "system": f"{platform.system()} {platform.release()}",
        "cpu": _processor(),
        "cores": len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
    }


def _processor() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
