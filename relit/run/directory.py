"""Where things lie in a run directory, and the lock that gives it to one job."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from relit.runtime import atomic
from relit.runtime.errors import RelitError


class RunDirectory:
    def __init__(self, root: str | Path) -> None:
        if "://" in str(root):
            raise RelitError(f"default_root_dir must be a local or mounted folder, not {root}")
        self.root = Path(root)
        self.config = self.root / "config.yaml"
        self.checkpoints = self.root / "checkpoints"
        self.metrics = self.root / "metrics.csv"
        self.curves = self.root / "curves.png"
        self.model = self.root / "model"
        self.epochs = self.root / "epochs"
        self.finished_with = self.root / "run.json"
        self.progress = self.root / "progress.json"
        self.lock = self.root / ".lock"
        self.wandb_id = self.root / "wandb_id.txt"
        self.all_results = self.results("all")

    def results(self, prefix: str) -> Path:
        return self.root / f"{prefix}_results.json"

    @property
    def finished(self) -> bool:
        return self.all_results.exists()

    def owner(self) -> str | None:
        """The live job that has the directory, if any. Ask from another process than that job."""
        if not self.lock.exists():
            return None
        with self.lock.open(encoding="utf-8") as file:
            try:
                os.lockf(file.fileno(), os.F_TEST, 0)  # Taking it could turn a starting job away.
            except (BlockingIOError, PermissionError):
                return file.read()
            except OSError:  # A file system with no locks.
                pass
        return None

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Refuse if a live job has the directory, and sweep up after a killed one."""
        path = self.lock
        with ExitStack() as stack:
            try:
                lock = stack.enter_context(atomic.locked(path, wait=False))
            except BlockingIOError:
                raise RelitError(
                    f"{self.root} is in use by a live job ({path.read_text()}); "
                    "give each job and array task its own trainer.default_root_dir"
                ) from None
            job = os.environ.get("SLURM_JOB_ID")
            owner = f"process {os.getpid()} on {socket.gethostname()}"
            lock.truncate(0)
            lock.write(f"SLURM job {job}, {owner}" if job else owner)
            lock.flush()
            self._remove_unfinished_writes()
            yield

    def _remove_unfinished_writes(self) -> None:
        # Not the whole tree: the root may be a working directory, with other live runs beneath it.
        splits = [f"{split}{inner}" for split in ("eval", "test") for inner in ("", "/midi")]
        for folder in (".", self.checkpoints.name, self.epochs.name, "images", *splits):
            for leftover in (self.root / folder).glob(atomic.PARTIAL_PATTERN):
                atomic.remove(leftover)
