"""Whether a job that cannot go on is requeued: only for a reason, and not for ever."""

import json
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from enum import Enum
from pathlib import Path
from typing import IO, Self

from relit.cluster import slurm
from relit.run import failure
from relit.run.directory import RunDirectory
from relit.runtime import atomic, progress
from relit.runtime.errors import RelitError
from relit.runtime.log import log

STALLS_FILE = ".relit-stalls.json"
_MOST_STALLS = 3


class Cause(Enum):
    HANG = "a hang"
    TIME_LIMIT = "the time limit"  # The requeue signal stands for it, whoever sent it.
    SIGTERM = "SIGTERM"


_REMEDIES = {
    Cause.HANG: "The job's log shows where each thread stood",
    Cause.TIME_LIMIT: "Starting up and one step, or one whole evaluation, must fit in the job's "
    "time: raise --time, or lower limit_val_batches or limit_test_batches",
}


@dataclass
class _Stalls:
    """One job's hangs and time limits since it last got any further."""

    job: str
    causes: list[str] = field(default_factory=list)
    furthest_step: int = 0
    saved_step: int = 0
    endings: int = 0  # It changes with every write, which tells a rank that another has acted.


@dataclass(frozen=True)
class Attempt:
    """One start of a job. Any of its processes may end it, and the first to do so acts for all."""

    root: str
    stalls_at_start: str

    @classmethod
    def begin(cls, root: str | Path) -> Self:
        path = Path(root, STALLS_FILE).absolute()
        return cls(str(path.parent), path.read_text() if path.exists() else "")

    def end(self, cause: Cause, has_cached: bool) -> bool:
        """Requeue if that is due, and say whether the job is on its way out.

        Raises:
            RelitError: The job gets nowhere, or scontrol fails. The run is marked as failed.
        """
        job = slurm.job_id()
        try:
            return job is not None and self._end(job, cause, has_cached)
        except RelitError as error:
            if cause is Cause.SIGTERM:  # The job was told to stop, and stopping is no failure.
                log.warning(str(error))
                return False
            failure.record(RunDirectory(self.root), str(error))
            raise

    def _end(self, job: str, cause: Cause, has_cached: bool) -> bool:
        state = slurm.state(job)
        is_due = state.is_preempted or cause is not Cause.SIGTERM
        is_interactive_hang = cause is Cause.HANG and not state.is_batch
        if not (state.is_running and is_due) or is_interactive_hang:
            return False
        with ExitStack() as stack:
            try:
                # The lock outlasts the requeue, because a rank that left sooner would end the job.
                file = stack.enter_context(atomic.locked(Path(self.root, STALLS_FILE), wait=True))
                file.seek(0)
                if file.read() != self.stalls_at_start:
                    return True
                self._count(file, job, None if state.is_preempted else cause, has_cached)
            except OSError as error:
                log.warning(f"cannot count this job's restarts in {self.root}: {error.strerror}")
            return slurm.requeue(job)

    def _count(self, file: IO[str], job: str, cause: Cause | None, has_cached: bool) -> None:
        stalls = _Stalls(job)
        with suppress(ValueError):  # The file is empty at first, and a lost node may cut it.
            if (stored := json.loads(self.stalls_at_start))["job"] == job:
                stalls = _Stalls(**stored)
        step, saved_step = progress.counters[progress.STEP], self._saved_step()
        if has_cached or step > stalls.furthest_step or saved_step > stalls.saved_step:
            stalls.causes = []
        causes = stalls.causes + ([] if cause is None else [cause.value])
        is_stuck = len(causes) >= _MOST_STALLS
        furthest = max(step, saved_step, stalls.furthest_step)
        stalls = _Stalls(job, [] if is_stuck else causes, furthest, saved_step, stalls.endings + 1)
        file.truncate(0)
        file.write(json.dumps(asdict(stalls)))
        file.flush()
        if is_stuck and cause is not None:
            raise RelitError(
                f"job {job} met {' or '.join(dict.fromkeys(causes))} {len(causes)} times in a row "
                f"without getting past step {furthest:,}, so it is not requeued. "
                f"{_REMEDIES[cause]}. Submit it again to resume"
            )

    def _saved_step(self) -> int:
        path = RunDirectory(self.root).progress
        return atomic.read_json(path).get("saved_step", 0) if path.exists() else 0
