"""Starting those runs of a sweep that are unfinished, in turn or as a job array."""

import shlex
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from relit.cluster.attempt import Attempt, Cause
from relit.experiments.job_array import LOG_FILE, Submission, queued_jobs
from relit.experiments.points import POINT_OPTION, Point, Request, place, sweep_lock
from relit.experiments.settings import flattened, read_config
from relit.run import failure, starting_over
from relit.runtime import signals
from relit.runtime.errors import RelitError
from relit.runtime.log import log

_STOPPED, _INTERRUPTED = 75, 130


class Sweep:
    def __init__(
        self,
        root: Path,
        requests: Sequence[Request],
        start_over: bool,
        environment: Mapping[str, str],
    ) -> None:
        self._root, self._requests = root, requests
        self._start_over, self._environment = start_over, environment
        self._typed = shlex.quote(str(root))
        self._again = "the same command" + " without --start_over" * start_over

    def show(self) -> None:
        """List the runs and what would become of each, and write nothing."""
        points = place(self._root, self._requests)
        due, busy = self._sort(points)
        for point in points:
            print(f"{point.root}  {'to run' if point in due else busy.get(point, 'finished')}")

    def submit(self, submission: Submission) -> None:
        with sweep_lock(self._root):
            if not (due := self._prepare()):
                return
            causes = [failure.cause(point.run) for point in due]
            for point in due:  # Not afterwards, as a task may fail at once.
                point.forget_outcome()
            outdated = self._mark_outdated(due)
            try:
                job, sbatch = submission.submit(self._root, due, self._environment)
            except RelitError:
                for mark in outdated:
                    mark.unlink()
                for point, cause in zip(due, causes, strict=True):
                    if cause:
                        failure.record(point.run, cause)
                raise
        log.info(
            f"submitted job array {job}; each run's output goes to {LOG_FILE} in its folder, "
            f"and relit status {self._typed} shows them all"
        )
        sbatch.communicate()
        if submission.waits:
            self._conclude(due)

    def run_in_turn(self) -> None:
        with sweep_lock(self._root):
            due = self._prepare()
            self._mark_outdated(due)
        tried = []
        with signals.holding(signals.STOPPING):
            for number, point in enumerate(due, 1):
                status = None
                with ExitStack() as stack:
                    if not signals.received and self._reserve(point, stack):
                        log.info(f"run {number} of {len(due)}: {point.root}")
                        status = self._fit(point)
                        tried.append(point)
                if signals.received:
                    self._stop(point, status)
        self._conclude(tried)

    def _sort(self, points: list[Point]) -> tuple[list[Point], dict[Point, str]]:
        """The points to start, and those that another job has. The rest are finished."""
        due = [
            point
            for point, request in zip(points, self._requests, strict=True)
            if self._starts_over(point) or not point.is_done or point.changes_for(request)
        ]
        busy = _busy(due)
        counts = {
            "finished": len(points) - len(due),
            "queued or running": len(busy),
            "to run": len(due) - len(busy),
        }
        summary = ", ".join(f"{count} {state}" for state, count in counts.items() if count)
        log.info(f"{self._root} has {_runs(len(points))}: {summary}")
        return [point for point in due if point not in busy], busy

    def _starts_over(self, point: Point) -> bool:
        """A sweep inside a requeued SLURM job has the flag again, but must go on."""
        return self._start_over and starting_over.is_due(point.run)

    def _mark_outdated(self, due: list[Point]) -> list[Path]:
        """All at once, so that a sweep that is cut short leaves no old results among the new."""
        marks = [point.run.outdated for point in due if self._starts_over(point)]
        new = [mark for mark in marks if not mark.exists()]
        for mark in new:
            mark.touch()
        return new

    def _prepare(self) -> list[Point]:
        points = place(self._root, self._requests)
        due, busy = self._sort(points)
        notes: Counter[tuple[bool, str]] = Counter()
        for point, request in zip(points, self._requests, strict=True):
            if changes := point.changes_for(request):
                notes[point in busy, "; ".join(changes)] += 1
            if request.label not in (labels := point.recorded("labels") or []):
                point.record(labels=[*labels, request.label])
            if point not in busy:
                point.assign(request)
            if point in due and (cause := failure.cause(point.run)):
                log.warning(f"{point.root} failed before, and is tried again: {cause}")
        for (is_busy, changed), count in notes.items():
            if is_busy:
                log.warning(f"left as queued or running, although {changed}: {_runs(count)}")
            else:
                log.info(f"in {_runs(count)}, {changed}")
        if self._start_over and busy:
            log.warning(f"left as queued or running, and not started over: {_runs(len(busy))}")
        return due

    def _reserve(self, point: Point, stack: ExitStack) -> bool:
        """Another sweep, such as one on a second GPU, may have taken the point meanwhile."""
        with sweep_lock(self._root):
            if point.is_done or _busy([point]):
                return False
            stack.enter_context(point.reserved())
            point.forget_outcome()
        return True

    def _fit(self, point: Point) -> int:
        """A process for each run, so that neither a crash nor a GPU's memory reaches the next."""
        command = [sys.executable, "-P", "-m", "relit", "fit", f"{POINT_OPTION}{point.root}"]
        process = subprocess.Popen(command, env=self._environment)
        passed_on: set[int] = set()
        while process.returncode is None:
            for number in signals.received - passed_on:
                passed_on.add(number)
                # A terminal's Ctrl-C reaches the run too, and a second would keep it from saving.
                process.send_signal(signal.SIGTERM if number == signal.SIGINT else number)
            with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                process.wait(0.1)
        status, options = process.returncode, flattened(read_config(point.config))
        stopped = options.get("trainer.callbacks.Requeue.exit_code", _STOPPED)
        if status not in (0, stopped, _INTERRUPTED) and not (signals.received or point.is_done):
            cause = f"its exit status was {status}"
            if status < 0:
                cause = f"it was ended by signal {-status} ({signal.strsignal(-status)})"
            failure.record(point.run, cause)
        return status

    def _stop(self, point: Point, status: int | None) -> None:
        if signal.SIGINT in signals.received:
            log.info(f"the sweep was interrupted; run {self._again} to go on")
            sys.exit(_INTERRUPTED)
        # Inside a SLURM job, a run that met the signal has requeued the job itself.
        if status is None or status < 0 or point.is_done:
            cause = Cause.SIGTERM if signal.SIGTERM in signals.received else Cause.TIME_LIMIT
            Attempt.begin(point.root).end(cause, has_cached=status == 0)
        log.info(f"the sweep was stopped by a signal; run {self._again} to go on")
        sys.exit(_STOPPED)

    def _conclude(self, tried: list[Point]) -> None:
        unfinished = [point for point in tried if not point.is_done]
        for point in unfinished:
            cause = failure.cause(point.run)
            log.warning(f"{point.root} {f'failed: {cause}' if cause else 'did not finish'}")
        if unfinished:
            raise RelitError(
                f"{len(unfinished)} of {_runs(len(self._requests))} did not finish; "
                f"{self._again} tries only those again"
            )
        log.info(f"for the table, run relit compare {self._typed}")


def _busy(points: Sequence[Point]) -> dict[Point, str]:
    jobs, busy = queued_jobs(points), {}
    for point in points:
        if (owner := point.run.owner()) is not None:
            busy[point] = f"running ({owner})"
        elif point.root in jobs:
            busy[point] = f"queued (SLURM job {jobs[point.root]})"
        elif point.is_reserved:
            busy[point] = "starting"
    return busy


def _runs(count: int) -> str:
    return f"{count} run{'s' * (count != 1)}"
