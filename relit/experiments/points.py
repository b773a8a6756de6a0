"""A sweep's runs on disk: which folder each point has, and what is left to do in it."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from relit.commands.console import one_line
from relit.experiments.grid import Setting
from relit.experiments.settings import as_yaml, flattened, read_config
from relit.run import failure, versions
from relit.run.directory import RunDirectory
from relit.runtime import atomic
from relit.runtime.errors import RelitError

# In a sweep's folder, it holds the lock and the job arrays.
SWEEP_FOLDER = ".relit-sweep"
# `relit fit` takes it in place of --config, with a point's folder as its value.
POINT_OPTION = "--sweep_point="


@dataclass(frozen=True)
class Request:
    """A run that a sweep asks for. `config` is resolved, and complete but for the run directory.

    `files` has a value for each split on this disk, which changes whenever its files may have.
    """

    setting: Setting
    seed: int
    config: dict[str, Any]
    files: dict[str, str]

    @property
    def label(self) -> str:
        return json.dumps([sorted(self.setting.values.items()), self.seed])


class Point:
    """A run directory with the config that a sweep gave it, so that later edits do not reach it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.run = RunDirectory(root)
        self.config = root / ".relit-point.yaml"
        self._record = root / ".relit-point.json"
        self._done = root / ".relit-point-done"
        self._lock = root / ".relit-point.lock"

    @property
    def is_done(self) -> bool:
        """A finished run is not enough, as it stays finished while it trains on to a new limit."""
        if self.run.outdated.exists() or not self.run.finished:
            return False
        return self._done.exists() and self._done.read_text() == self.digest()

    def digest(self) -> str:
        return _digest(read_config(self.config))

    def recorded(self, name: str) -> Any:
        """`labels` are the grid's points that have led here, and `job` is the last SLURM job.

        `files` are those of the last request.
        """
        record = atomic.read_json(self._record) if self._record.exists() else {}
        versions.check_format(record, self._record)
        return record.get(name)

    def record(self, **changes: Any) -> None:
        record = {name: self.recorded(name) for name in ("labels", "job", "files")} | changes
        versions.stamp(record)
        atomic.write_json(self._record, record)

    def changes_for(self, request: Request) -> list[str]:
        if not self.config.exists():
            return []
        if self.digest() == _digest(request.config):
            return [f"the files of data.{s} were changed or copied" for s in self._touched(request)]
        stored = _comparable(read_config(self.config))
        return versions.differences(stored, _comparable(request.config)) or ["its options changed"]

    def _touched(self, request: Request) -> list[str]:
        """Files that have gone are no change, so that a finished run stays finished."""
        before = self.recorded("files") or {}
        return [split for split, now in request.files.items() if before.get(split, now) != now]

    def assign(self, request: Request) -> None:
        trainer = request.config["trainer"] | {"default_root_dir": str(self.root)}
        text = as_yaml(request.config | {"trainer": trainer})
        if not self.config.exists() or self.config.read_text(encoding="utf-8") != text:
            atomic.write_text(self.config, text)
        if self._touched(request):  # It stays unfinished until `relit fit` has read them.
            self._done.unlink(missing_ok=True)
        if not request.files.items() <= (before := self.recorded("files") or {}).items():
            self.record(files=before | request.files)

    def forget_outcome(self) -> None:
        """Call it when the run is started or queued again."""
        failure.clear(self.run)
        self._done.unlink(missing_ok=True)

    def reserved(self) -> AbstractContextManager[Any]:
        """Covers the seconds before a new process locks the run. It may raise BlockingIOError."""
        return atomic.locked(self._lock, wait=False)

    @property
    def is_reserved(self) -> bool:
        """Ask under the sweep's lock, as the test takes the reservation for a moment."""
        try:
            with self.reserved() if self._lock.exists() else nullcontext():
                return False
        except BlockingIOError:
            return True

    @property
    def arguments(self) -> list[str]:
        options = [f"--config={self.config}", f"--trainer.default_root_dir={self.root}"]
        return options + ["--start_over"] * self.run.outdated.exists()

    @contextmanager
    def noting_the_outcome(self) -> Iterator[None]:
        """For the process that trains. Unlike a lone run, a point keeps an early error too."""
        digest = self.digest()
        try:
            yield
        except Exception as error:
            if self.run.owner() is None:  # Otherwise the run belongs to a job that is well.
                failure.record(self.run, one_line(error) or failure.in_words(error))
            raise
        if self.run.finished:
            atomic.write_text(self._done, digest)


@contextmanager
def standing_for_its_config(arguments: list[str]) -> Iterator[None]:
    """Put it around `relit fit`. In place, it turns `POINT_OPTION` into that point's options."""
    at = next((n for n, one in enumerate(arguments) if one.startswith(POINT_OPTION)), None)
    if at is None:
        yield
        return
    folder = Path(os.path.expandvars(arguments[at].removeprefix(POINT_OPTION)))
    point = Point(folder.resolve() if folder.is_symlink() else folder)
    arguments[at : at + 1] = point.arguments
    with point.noting_the_outcome():
        yield


def sweep_lock(root: Path) -> AbstractContextManager[Any]:
    """Held while a sweep decides what to start, so that a second one sees what it has started."""
    return atomic.locked(root / SWEEP_FOLDER / "lock", wait=True)


def refuse_repeats(requests: Sequence[Request]) -> None:
    first: dict[str, Request] = {}
    for request in requests:
        if (same := first.setdefault(_digest(request.config), request)) is not request:
            raise RelitError(
                f"{same.setting} and {request.setting} are the same run; leave one out"
            )


def place(root: Path, requests: Sequence[Request]) -> list[Point]:
    """Find each request's folder, and write nothing.

    A run with the same options is taken whatever the grid called it, so a grid may gain an axis.
    Failing that, the point keeps its folder, and `relit fit` judges the change as for any run.
    """
    folders = sorted([*root.glob("seed=*"), *root.glob("*=*/seed=*")])
    known = [point for point in map(Point, folders) if point.config.exists()]
    by_options = {point.digest(): point for point in known}
    by_label = {label: point for point in known for label in point.recorded("labels") or ()}
    matches = [by_options.get(_digest(request.config)) for request in requests]
    taken = {point.root for point in matches if point}
    points = []
    for request, point in zip(requests, matches, strict=True):
        if point is None:
            point = by_label.get(request.label)
            if point is None or point.root in taken:
                point = Point(next(f for f in _folders(root, request) if _is_free(f, taken)))
            taken.add(point.root)
        points.append(point)
    return points


def _folders(root: Path, request: Request) -> Iterator[Path]:
    setting, seed = request.setting.folder, f"seed={request.seed}"
    yield root / setting / seed
    for number in itertools.count(2):
        yield root / f"{setting}-{number}" / seed if setting else root / f"{seed}-{number}"


def _is_free(folder: Path, taken: set[Path]) -> bool:
    """A folder whose making was cut short has only hidden files, and no config among them."""
    if folder in taken or not folder.is_dir():
        return folder not in taken and not os.path.lexists(folder)
    is_bare = all(path.name.startswith((".relit-", "..relit-")) for path in folder.iterdir())
    return is_bare and not Point(folder).config.exists()


def _comparable(config: dict[str, Any]) -> dict[str, Any]:
    flat = flattened(config)
    flat.pop("trainer.default_root_dir", None)
    if flat.get("data.split_seed", 0) is None:
        flat["data.split_seed"] = flat.get("data.seed")
    return flat


def _digest(config: dict[str, Any]) -> str:
    text = json.dumps(versions.plain(_comparable(config)), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()
