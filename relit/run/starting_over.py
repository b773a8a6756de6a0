"""`--start_over`: the old run's files are moved aside, once for each job."""

import itertools
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from relit.run import checkpoints
from relit.run.directory import RunDirectory
from relit.run.ledger import Ledger
from relit.runtime import atomic
from relit.runtime.errors import RelitError
from relit.runtime.log import log

_RECORD_FILE = ".relit-started-over"


def _job() -> tuple[str | None, list[int]]:
    """The id under which SLURM or torchrun repeats this command, and how often each has."""
    job = os.environ.get("SLURM_JOB_ID") or os.environ.get("TORCHELASTIC_RUN_ID")
    counters = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
    return job, [int(os.environ.get(name) or 0) for name in counters]


def is_due(run: RunDirectory) -> bool:
    """False in a restart of the job that started over, which has the flag too but must resume.

    Every rank gets the same answer, whether or not rank zero has moved the files yet.
    """
    job, restarts = _job()
    path = run.root / _RECORD_FILE
    if job is None or not path.exists():
        return True
    record = atomic.read_json(path)
    return record["job"] != job or record["restarts"] >= restarts


def refuse_to_move(run: RunDirectory, inputs: dict[str, object]) -> None:
    """The new run cannot read its `inputs`, given by option name, from the old one."""
    moving = [path.resolve() for path in _run_files(run)]
    for option, source in inputs.items():
        if isinstance(source, str | Path):
            given = Path(source).resolve()
            if any(given in (path, path.parent) for path in moving):
                raise RelitError(
                    f"--start_over would move {option} ({source}) aside with the old run; "
                    "copy it elsewhere first, or choose another trainer.default_root_dir"
                )


def move_aside(run: RunDirectory, logs: Iterable[Path] = ()) -> None:
    """Call it under the lock. `logs` are loggers' files that the new run would add to."""
    run.adopt()
    ledger = Ledger(run.root)
    # The mark of a finished run goes first and the ledger last, in case a kill comes between.
    order = {run.all_results: -1, ledger.path: 1}
    files = sorted(dict.fromkeys([*_run_files(run), *logs]), key=lambda path: order.get(path, 0))
    if set(files) - {ledger.path}:
        names = (run.root / f"previous-{number}" for number in itertools.count(1))
        aside = next(path for path in names if not os.path.lexists(path))
        for path in files:
            name = path.relative_to(run.root)
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, aside / name)
            for folder in name.parents[:-1]:
                with suppress(OSError):  # It holds other files.
                    (run.root / folder).rmdir()
        log.info(f"moved the old run to {aside}; to resume the new one, leave out --start_over")
    job, restarts = _job()
    if job is not None:
        atomic.write_json(run.root / _RECORD_FILE, {"job": job, "restarts": restarts})


def _run_files(run: RunDirectory) -> list[Path]:
    saved = [*checkpoints.resume_checkpoints(run.checkpoints), *run.checkpoints.glob("*.damaged")]
    return [*(path for path in saved if run.is_resume_checkpoint(path)), *run.files()]
