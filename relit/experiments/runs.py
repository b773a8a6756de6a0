"""Finding the runs in folders, and telling how each stands. It only reads."""

import math
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from relit.experiments.job_array import queued_jobs
from relit.experiments.points import SWEEP_FOLDER, Point
from relit.run import failure
from relit.run.directory import RunDirectory
from relit.runtime import atomic
from relit.runtime.errors import RelitError
from relit.runtime.log import log


def find_runs(paths: Sequence[Path]) -> list[RunDirectory]:
    """A path is a run, a file in one, or a folder with runs at any depth, such as a sweep's."""
    found: dict[Path, RunDirectory] = {}
    for path in paths:
        if path.is_file():
            roots = [path.parent] if _is_run(path.parent) else []
        else:
            roots = list(_beneath(path, set()))
        if not roots:
            raise RelitError(f"there is no run in {path}; give its trainer.default_root_dir")
        for root in roots:
            found.setdefault(root.resolve(), RunDirectory(root))
    return list(found.values())


def in_queue(found: Sequence[RunDirectory]) -> Collection[Path]:
    """The folders of the runs that a sweep has in SLURM's queue."""
    try:
        return queued_jobs([Point(run.root) for run in found])
    except RelitError as error:
        log.warning(str(error))
        return ()


def state(run: RunDirectory, queued: Collection[Path]) -> str:
    """One of running, failed, finished, queued, due to start over, stopped and not started."""
    if run.owner() is not None:
        return "running"
    if failure.cause(run) is not None:
        return "failed"
    if run.outdated.exists():
        return "queued" if run.root in queued else "due to start over"
    if run.finished and not _trains_on(run):
        return "finished"
    if run.root in queued:
        return "queued"
    return "stopped" if run.lock.exists() or run.progress.exists() else "not started"


def _trains_on(run: RunDirectory) -> bool:
    """A run whose limit was raised keeps its old results until it reaches the new one."""
    progress = atomic.read_json(run.progress) if run.progress.exists() else {}
    steps = atomic.read_json(run.all_results).get("train_steps", math.inf)
    return progress.get("saved_step", 0) > steps


def _is_run(folder: Path) -> bool:
    run = RunDirectory(folder)
    marks = (run.lock, run.progress, failure.path(run), Point(folder).config)
    return any(path.exists() for path in marks) or run.finished


def _beneath(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if not folder.is_dir() or folder.resolve() in seen:  # A link may lead in a circle.
        return
    seen.add(folder.resolve())
    inner = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    if _is_run(folder):
        if not (folder / SWEEP_FOLDER).exists():
            yield folder
            return
        log.info(
            f"{folder} holds a sweep, so the run in that folder itself is left out; "
            f"give {RunDirectory(folder).config} for it"
        )
        inner = [path for path in inner if "=" in path.name]
    for path in inner:
        yield from _beneath(path, seen)
