"""Where things lie in a run directory, which are relit's, and the lock that gives it to one job."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from relit.run import recognition
from relit.run.ledger import Ledger
from relit.runtime import atomic
from relit.runtime.errors import RelitError

_LOCK_TEXT = re.compile(rb"((SLURM job .*, )?process \d+ on .*)?\0*")
# A shell's variable, or one of the patterns that sbatch fills in only in its own file names.
_PLACEHOLDER = re.compile(r"\$\{.*?\}|\$[A-Z_][A-Z_0-9]+|%[aAj](?![0-9A-Za-z])")


def refuse_placeholders(folder: str | Path) -> None:
    if (found := _PLACEHOLDER.search(str(folder))) and "://" not in str(folder):
        # A folder that really has such a name is taken at its word.
        up_to_it = str(folder)[: found.end()] + str(folder)[found.end() :].partition("/")[0]
        if not Path(up_to_it).exists():
            raise RelitError(
                f"nothing has filled in {found[0]} in the folder {folder}; the relit command "
                "expands variables that are set, such as ${SLURM_ARRAY_TASK_ID}"
            )


class RunDirectory:
    def __init__(self, root: str | Path) -> None:
        if "://" in str(root):
            raise RelitError(f"default_root_dir must be a local or mounted folder, not {root}")
        refuse_placeholders(root)
        self.root = Path(root)
        self.checkpoints = self.root / "checkpoints"
        self.metrics = self.root / "metrics.csv"
        self.curves = self.root / "curves.png"
        self.model = self.root / "model"
        self.adapter = self.root / "adapter"
        self.epochs = self.root / "epochs"
        self.finished_with = self.root / "run.json"
        self.progress = self.root / "progress.json"
        self.skipped = self.root / "skipped.jsonl"
        self.revisions = self.root / "revisions.json"
        self.attempts = self.root / "attempts.jsonl"
        self.lock = self.root / ".lock"
        # A sweep leaves it for a run that is to start over when its turn comes.
        self.outdated = self.root / ".relit-outdated"
        self.wandb_id = self.root / "wandb_id.txt"
        self.all_results = self.results("all")
        self._ledger = Ledger(self.root)
        self._claimed: set[str] = set()

    def results(self, prefix: str) -> Path:
        return self.root / f"{prefix}_results.json"

    @property
    def config(self) -> Path:
        """Where the resolved config goes. It gives way to a config.yaml of the user's."""
        usual, beside = self.root / "config.yaml", self.root / "config.resolved.yaml"
        is_edited = usual.is_file() and not recognition.is_saved_config(usual)
        has_given_way = beside.exists() and not self.is_foreign(beside)
        return beside if is_edited or has_given_way or self.is_foreign(usual) else usual

    @property
    def finished(self) -> bool:
        has_trained = self.finished_with.exists() or self.progress.exists()
        return has_trained and self.all_results.exists() and not self.is_foreign(self.all_results)

    # The root may be anyone's folder, such as the working directory.

    def claim(self, path: Path) -> Path:
        """Call it on rank zero before each write. It refuses a path that holds a user's file."""
        name = self._ledger.name_of(path)
        if name not in self._claimed or path.is_dir():
            self.refuse_foreign(path)
            self.adopt()
            if name not in self._claimed:
                self._claimed = self._ledger.names()
            if name not in self._claimed:
                self._ledger.add([name])
                self._claimed.add(name)
        return path

    def is_foreign(self, path: Path) -> bool:
        """Whether relit did not write the file at `path`, or any of the files in the folder."""
        if not os.path.lexists(path) or (path.is_dir() and not any(path.iterdir())):
            return False
        if not self._ledger.path.exists():
            recognised = map(self._ledger.name_of, recognition.run_files(self.root))
            return self._ledger.name_of(path) not in recognised
        if path.is_dir() and not Ledger(path).path.exists():
            return True
        return self._ledger.name_of(path) not in self._ledger.names()

    def refuse_foreign(self, *paths: Path) -> None:
        self._refuse([path for path in paths if self.is_foreign(path)])

    def refuse_foreign_run(self) -> None:
        """Check the names that every fit with `Requeue` writes or deletes."""
        self.refuse_foreign(self.all_results, self.progress)
        saved = self.checkpoints.glob("resume-*.ckpt")
        named_alike = [path for path in saved if path.stem.removeprefix("resume-").isdecimal()]
        self._refuse([path for path in named_alike if not self.is_resume_checkpoint(path)])

    def is_resume_checkpoint(self, path: Path) -> bool:
        """These go by their content, so that one can be copied in from another run."""
        found = recognition.holds(path, "relit_resume")
        if found is None:
            return path.name.startswith("resume-") and self.progress.exists()
        return found

    def files(self) -> list[Path]:
        """What relit wrote here and still exists, apart from the resume checkpoints."""
        if self._ledger.path.exists():
            return self._ledger.files()
        found = recognition.run_files(self.root)
        return [f for p in found for f in (recognition.export_files(p) if p.is_dir() else [p])]

    def adopt(self) -> None:
        """Give a run with no ledger one, which lists the files that are recognisably relit's."""
        if not self._ledger.path.exists() and (found := recognition.run_files(self.root)):
            for export in (Ledger(path) for path in found if path.is_dir()):
                if not export.path.exists():
                    export.add(path.name for path in recognition.export_files(export.folder))
            self._ledger.add({self._ledger.name_of(path) for path in found})

    def _refuse(self, foreign: list[Path]) -> None:
        if foreign:
            raise RelitError(
                f"relit did not write {', '.join(map(str, foreign))}, and will not replace it; "
                "move it away, or choose another trainer.default_root_dir"
            )

    # The lock.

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
            # It is read through the locked descriptor, as closing any other would unlock it.
            if not _LOCK_TEXT.fullmatch(os.pread(lock.fileno(), 1024, 0)):
                self._refuse([path])
            job = os.environ.get("SLURM_JOB_ID")
            owner = f"process {os.getpid()} on {socket.gethostname()}"
            text = (f"SLURM job {job}, {owner}" if job else owner).encode()
            with atomic.naming(path):
                lock.truncate(0)
                if os.write(lock.fileno(), text) < len(text):
                    lock.truncate(0)  # What a full disk left of it would look like a user's file.
            self._remove_unfinished_writes()
            yield

    def _remove_unfinished_writes(self) -> None:
        # Not the whole tree: the root may be a working directory, with other live runs beneath it.
        splits = {f"{split}{inner}" for split in ("eval", "test") for inner in ("", "/midi")}
        # The folders of named sets are known from the ledger, which lists a file before it exists.
        listed = (name for name in self._ledger.names() if name.startswith(("eval/", "test/")))
        splits |= {name.rpartition("/")[0] for name in listed}
        for folder in (".", "checkpoints", "epochs", "images", "model", "adapter", *splits):
            for leftover in (self.root / folder).glob(atomic.PARTIAL_PATTERN):
                atomic.remove(leftover)
