"""Putting this job back in SLURM's queue."""

import os
import subprocess
import time

from relit.runtime.errors import RelitError
from relit.runtime.log import log

_PAUSES_IN_SECONDS = (1, 2, 4)
_TIMEOUT_IN_SECONDS = 20


def job_id() -> str | None:
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        # One array task shares its id with the whole array, which that id alone would requeue.
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def requeue(job: str) -> None:
    for pause in (*_PAUSES_IN_SECONDS, None):
        try:
            result = subprocess.run(
                ["scontrol", "requeue", job],
                capture_output=True,
                text=True,
                timeout=_TIMEOUT_IN_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            cause = str(error)
        else:
            # SLURM answers a requeue by ending the job's processes, at times scontrol too.
            if result.returncode <= 0:
                log.info(f"requeued SLURM job {job}")
                return
            cause = " ".join(result.stderr.split()) or f"exit status {result.returncode}"
        if pause is not None:
            log.warning(f"scontrol requeue {job} failed ({cause}); trying again in {pause} s")
            time.sleep(pause)
    raise RelitError(
        f"scontrol requeue {job} kept failing ({cause}). "
        "The checkpoints are intact: submit the same job again to resume"
    )
