"""A sweep's unfinished runs as one SLURM job array."""

import itertools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from relit.experiments.points import POINT_OPTION, SWEEP_FOLDER, Point
from relit.runtime import signals
from relit.runtime.errors import RelitError

LOG_FILE = "slurm.log"
_REFUSED = {
    r"--array(=.*)?|-a.*": "the sweep makes the array; --max_parallel N limits its tasks",
    r"--wrap(=.*)?": "give a script of your own after --slurm",
    r"--test-only|--quiet|-Q": "the sweep needs a job's id; --dry_run submits nothing",
}


@dataclass(frozen=True)
class Submission:
    script: Path
    options: list[str]
    max_parallel: int | None

    def __post_init__(self) -> None:
        if not self.script.is_file():
            raise RelitError(f"--slurm: there is no script {self.script}")
        for option, (pattern, advice) in itertools.product(self.options, _REFUSED.items()):
            if re.fullmatch(pattern, option):
                raise RelitError(f"--sbatch cannot take {option}: {advice}")

    @property
    def waits(self) -> bool:
        return not {"--wait", "-W"}.isdisjoint(self.options)

    def submit(
        self, root: Path, points: Sequence[Point], environment: Mapping[str, str]
    ) -> tuple[str, "subprocess.Popen[str]"]:
        """Returns the array's id, and sbatch's process, which under --wait lasts as long as it."""
        if shutil.which("sbatch") is None:
            raise RelitError("there is no sbatch here; without --slurm the runs take turns")
        tasks = _link_tasks(root, points)
        limit = f"%{self.max_parallel}" if self.max_parallel else ""
        command = [
            *("sbatch", f"--job-name={root.absolute().name}"),
            f"--output={str(tasks).replace('%', '%%')}/%a/{LOG_FILE}",
            *("--requeue", "--open-mode=append", *self.options),
            *("--parsable", f"--array=0-{len(points) - 1}{limit}", str(self.script.absolute())),
            f"{POINT_OPTION}{tasks}/${{SLURM_ARRAY_TASK_ID}}",
        ]
        # The script must find this installation's `relit`, even if no environment is activated.
        path = f"{Path(sys.executable).parent}{os.pathsep}{environment.get('PATH', '')}"
        # A signal between the submission and its record would let the runs be submitted again.
        with signals.holding(signals.STOPPING):
            process = subprocess.Popen(
                command,
                env={**environment, "PATH": path},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                text=True,
            )
            # A site's wrapper may print other lines first.
            lines = (re.fullmatch(r"(\d+)(?:;(\S+))?\s*", line) for line in process.stdout or ())
            if (answer := next(filter(None, lines), None)) is None:
                shutil.rmtree(tasks)
                raise RelitError(f"sbatch gave no job id, and ended with status {process.wait()}")
            for number, point in enumerate(points):
                point.record(job={"id": f"{answer[1]}_{number}", "cluster": answer[2]})
        return answer[1], process


def queued_jobs(points: Sequence[Point]) -> dict[Path, str]:
    """The job of each point that SLURM still has waiting or running, by the point's folder."""
    jobs = {point.root: job for point in points if (job := point.recorded("job"))}
    if shutil.which("squeue") is None:  # The sweep has been copied off its cluster.
        return {}
    live = set()
    for cluster in {job["cluster"] for job in jobs.values()}:
        arrays = {job["id"].partition("_")[0] for job in jobs.values() if job["cluster"] == cluster}
        live |= {(cluster, task) for task in _squeue(sorted(arrays), cluster)}
    return {root: job["id"] for root, job in jobs.items() if (job["cluster"], job["id"]) in live}


def _squeue(arrays: list[str], cluster: str | None) -> list[str]:
    command = ["squeue", "--noheader", "--array", "--format=%i", f"--jobs={','.join(arrays)}"]
    command += [f"--clusters={cluster}"] if cluster else []
    # A user's own filters, such as SQUEUE_STATES, would hide some jobs.
    unfiltered = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    answer = subprocess.run(command, env=unfiltered, capture_output=True, text=True)
    if answer.returncode and "Invalid job id" not in answer.stderr:  # SLURM forgets ended jobs.
        cause = answer.stderr.strip().rpartition("\n")[2]
        raise RelitError(f"cannot tell which runs are still queued: {cause}")
    return answer.stdout.split()


def _link_tasks(root: Path, points: Sequence[Point]) -> Path:
    """A new folder with a link for each task's number, through which it finds its run and log."""
    names = (root.absolute() / SWEEP_FOLDER / f"array-{number}" for number in itertools.count(1))
    tasks = next(folder for folder in names if not folder.exists())
    tasks.mkdir()
    for number, point in enumerate(points):
        (tasks / str(number)).symlink_to(Path("../..", point.root.relative_to(root)))
    return tasks
