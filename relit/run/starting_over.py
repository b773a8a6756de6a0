"""`--start_over`: the old run's files are moved aside, once for each job."""

import itertools
import os
import shutil
import socket
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from relit.run import checkpoints
from relit.run.directory import RunDirectory
from relit.run.ledger import LEDGER_FILE, Ledger
from relit.runtime import atomic
from relit.runtime.errors import RelitError
from relit.runtime.log import log

_RECORD_FILE = ".relit-started-over"
_UNNAMED_LAUNCH = "none"  # This is torchrun's id when it is given no --rdzv-id.


def _this_start() -> dict[str, Any]:
    """What tells SLURM's or torchrun's repeat of a command from the command given anew."""
    variable = os.environ.get
    return {
        "job": variable("SLURM_JOB_ID"),
        # A job inherits the count of the one that submitted it, so any change is a requeue.
        "allocation": [variable("SLURM_RESTART_COUNT"), variable("SLURM_JOB_START_TIME")],
        "launch": variable("TORCHELASTIC_RUN_ID"),
        "launcher": [socket.gethostname(), os.getppid()],
        "restarts": int(variable("TORCHELASTIC_RESTART_COUNT") or 0),
    }


def is_due(run: RunDirectory) -> bool:
    """False in a restart of the job that started over, which has the flag too but must resume.

    The record is written last, so a rank that finds it never meets the old run's files.
    """
    path, now = run.root / _RECORD_FILE, _this_start()
    if run.outdated.exists():
        return True
    if not path.exists() or (then := atomic.read_json(path))["job"] != now["job"]:
        return True
    if now["job"] is not None and then["allocation"] != now["allocation"]:
        return False
    if now["launch"] is None or then["launch"] != now["launch"]:
        return True
    # torchrun does not count a restart that another node causes, so its id has to decide.
    is_restart = then["launcher"] == now["launcher"] or then["restarts"] < now["restarts"]
    return now["launch"] == _UNNAMED_LAUNCH and not is_restart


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
            # A user's copy of a sharded checkpoint stays, and shares its parts with the original.
            (shutil.copy2 if checkpoints.is_needed_part(path) else shutil.move)(path, aside / name)
            for folder in name.parents[:-1]:
                with suppress(OSError):  # It holds other files.
                    (run.root / folder).rmdir()
        _keep_shared_folders(run, files)
        log.info(f"moved the old run to {aside}; to resume the new one, leave out --start_over")
    start = _this_start()
    if start["job"] or start["launch"]:
        atomic.write_json(run.root / _RECORD_FILE, start)
    run.outdated.unlink(missing_ok=True)


def _keep_shared_folders(run: RunDirectory, moved: list[Path]) -> None:
    """An export's folder that stays for a user's files, such as a model card, takes the next."""
    for folder in (path.parent for path in moved if path.name == LEDGER_FILE):
        if folder != run.root and folder.exists():
            Ledger(folder).add([])
            Ledger(run.root).add([folder.relative_to(run.root).as_posix()])


def _run_files(run: RunDirectory) -> list[Path]:
    saved = [*checkpoints.resume_checkpoints(run.checkpoints), *run.checkpoints.glob("*.damaged")]
    files = [*(path for path in saved if run.is_resume_checkpoint(path)), *run.files()]
    commits = (path for path in files if path.suffix in (".ckpt", ".damaged"))
    return [*files, *checkpoints.part_files(commits)]
