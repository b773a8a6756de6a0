"""Asking SLURM about this job, and putting it back in the queue."""

import math
import os
import re
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from relit.runtime import progress
from relit.runtime.errors import RelitError
from relit.runtime.log import log

_PAUSES_IN_SECONDS = (1, 2, 4)
_TIMEOUT_IN_SECONDS = 20
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class JobState:
    is_running: bool
    is_preempted: bool
    is_batch: bool
    seconds_left: float


def job_id() -> str | None:
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        # One array task shares its id with the whole array, which that id alone would requeue.
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def state(job: str) -> JobState:
    return _retried(f"scontrol show job {job}", lambda: _show(job))


def requeue(job: str) -> bool:
    """Requeue the job if it is running. `scontrol requeue` alone would revive a cancelled one."""

    def requeue_if_running() -> bool:
        if not _show(job).is_running:
            return False
        _scontrol("requeue", job)
        log.info(f"requeued SLURM job {job}")
        return True

    return _retried(f"scontrol requeue {job}", requeue_if_running)


def _show(job: str) -> JobState:
    fields = dict(re.findall(r"(?<!\S)(\w+)=(\S*)", _scontrol("show", "job", job)))
    if "JobState" not in fields:
        raise OSError("its answer has no JobState")
    limit, used = _seconds(fields.get("TimeLimit", "")), _seconds(fields.get("RunTime", ""))
    return JobState(
        is_running=fields["JobState"] == "RUNNING",
        is_preempted=fields.get("PreemptTime", "None") != "None",
        is_batch=fields.get("BatchFlag") != "0",
        seconds_left=math.inf if limit is None or used is None else limit - used,
    )


def _seconds(duration: str) -> int | None:
    """Read [days-]hours:minutes:seconds. A word, such as UNLIMITED, gives None."""
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", duration):
        days, hours, minutes, seconds = map(int, match.groups(default="0"))
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return None


def _scontrol(*arguments: str) -> str:
    result = subprocess.run(
        ["scontrol", *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_TIMEOUT_IN_SECONDS,
    )
    # SLURM answers a requeue by signalling the job's processes, at times scontrol too.
    if result.returncode > 0:
        raise OSError(" ".join(result.stderr.split()) or f"exit status {result.returncode}")
    return result.stdout


def _retried(command: str, call: Callable[[], _Result]) -> _Result:
    for pause in (*_PAUSES_IN_SECONDS, None):
        progress.advanced()  # A slow controller is no hang, since the tries are bounded.
        try:
            return call()
        except (OSError, subprocess.TimeoutExpired) as error:
            cause = str(error)
        if pause is not None:
            log.warning(f"{command} failed ({cause}); trying again in {pause} s")
            time.sleep(pause)
    raise RelitError(
        f"{command} kept failing ({cause}). "
        "The checkpoints are intact: submit the same job again to resume"
    )
