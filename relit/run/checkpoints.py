"""The store: every checkpoint is found, saved, checked, read and removed through this file."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from threading import Event
from typing import Any

from relit.metrics.directions import best_mode
from relit.models.sharding.deferred import values_of
from relit.run import recognition, versions
from relit.run.directory import RunDirectory
from relit.run.store import archive, tensors
from relit.run.store.archive import Source
from relit.run.store.background import Background, Save, outcome_of
from relit.run.store.output import explaining
from relit.run.store.parts import DamagedPartError, Part
from relit.run.store.sharded import (
    PARTS_KEY,
    ShardedSave,
    is_in_use,
    part_folders,
    parts_of,
    remove_unused_parts,
    with_parts,
)
from relit.runtime import atomic, ranks
from relit.runtime.errors import RelitError
from relit.runtime.log import log

RESUME_KEY = archive.RESUME_KEY
_RESUME_STEM = re.compile(r"resume-\d+")
_LARGE_ENTRIES = ("state_dict", "optimizer_states")

# Writing.


def save(
    checkpoint: dict[str, Any], path: str | Path, background: Any = None, *, sharded: bool = False
) -> None:
    """Write it whole or not at all.

    Args:
        checkpoint: As Lightning makes it.
        path: Of the `.ckpt` file.
        background: Lightning's `storage_options`. If it is a `Background`, the checkpoint exists
            only after its `finish`.
        sharded: All ranks make this call, and each writes its slices of the DTensors.
    """
    if "://" in str(path):
        raise RelitError(f"a sharded checkpoint needs a local or mounted folder, not {path}")
    versions.stamp(checkpoint)
    job: Save = (ShardedSave if sharded else _FileSave)(checkpoint, Path(path))
    if isinstance(background, Background):
        background.start(job)
    else:
        job.commit(outcome_of(job, job.content))


class _FileSave:
    is_collective = False

    def __init__(self, checkpoint: dict[str, Any], path: Path) -> None:
        self.content, self.path = checkpoint, path

    def write(self, content: dict[str, Any], cancelled: Event | None = None) -> None:
        with explaining(self.path), atomic.replacing(self.path) as partial:
            archive.write(content, partial, cancelled)

    def commit(self, outcome: Exception | None) -> None:
        if outcome is not None:
            raise outcome
        remove_unused_parts(self.path.parent, self.path.stem.__eq__)


def remove(path: str | Path) -> None:
    """The commit file goes first, so that a kill never leaves a checkpoint that lacks parts."""
    path = Path(path)
    path.unlink(missing_ok=True)
    # This also finds the parts of an earlier resume checkpoint whose removal a kill cut short.
    remove_unused_parts(path.parent, lambda stem: stem == path.stem or _is_resume(stem))


def part_files(saved: Iterable[Path]) -> list[Path]:
    """The files that have to move with these checkpoints."""
    folders = (one for path in saved for one in part_folders(path.parent, path.stem.__eq__))
    return [file for folder in folders for file in folder.glob("part-*.safetensors")]


def is_needed_part(file: Path) -> bool:
    """Whether it is a part of a checkpoint that is still beside its folder."""
    return is_in_use(file.parent)


# Reading.


def read(source: Source, *, lazy: bool = True) -> dict[str, Any]:
    """Verify a checkpoint's checksums and format, and load it on the CPU without unpickling.

    One process can read a sharded checkpoint, whatever the number of ranks that wrote it.

    Args:
        source: A path, or an open binary file.
        lazy: Leave the weights and the optimisers' state on disk until they are used. Turn it
            off if they will outlive the files.
    """
    verify(source)
    is_path = isinstance(source, str | Path)
    checkpoint = archive.load(source, map_location="cpu", mmap=lazy and is_path)
    checkpoint = completed(checkpoint, source if is_path else getattr(source, "name", None), lazy)
    if lazy:
        small = {key: value for key, value in checkpoint.items() if key not in _LARGE_ENTRIES}
        checkpoint |= tensors.with_tensors(
            small, lambda _, tensor: tensors.in_place_of(tensor, values_of(tensor).clone())
        )
    return checkpoint


def completed(checkpoint: dict[str, Any], path: Any, lazy: bool = True) -> dict[str, Any]:
    """Give what was loaded from a sharded checkpoint's `.ckpt` file the tensors of its parts."""
    if PARTS_KEY not in checkpoint:
        return checkpoint
    if not isinstance(path, str | Path) or "://" in str(path):
        raise RelitError("a sharded checkpoint is read by its path, in a local or mounted folder")
    checkpoint = with_parts(checkpoint, path)
    if lazy:
        return checkpoint
    return tensors.with_tensors(checkpoint, lambda _, one: tensors.in_place_of(one, values_of(one)))


def read_outline(path: str | Path) -> dict[str, Any]:
    """Like `read`, but quick at any size: tensors have their shapes and no values."""
    verify(path, tensors=False)
    return archive.load(path, map_location="meta")


def verify(source: Source, tensors: bool = True) -> None:
    """Check the `.ckpt` file. A part's tensors are checked as they are read."""
    try:
        whole = archive.is_whole(source, tensors)
    except (FileNotFoundError, IsADirectoryError):
        raise RelitError(f"there is no checkpoint {source}") from None
    if not whole:
        raise RelitError(
            f"{source} is damaged, or is not a whole checkpoint; restore it or use another"
        )


def is_sharded(path: Path) -> bool:
    return bool(recognition.holds(path, PARTS_KEY))


def seems_whole(path: Path) -> bool:
    """Quick at any size, as it reads no tensor."""
    return archive.is_whole(path, tensors=False) and not _fault_in(_parts(path), Part.check_size)


def find_damage(path: Path) -> str | None:
    """Read every byte, and say what is wrong, if anything. The ranks share the work, and agree."""
    fault = None
    if ranks.rank() == 0:
        is_whole = archive.is_whole(path)
        fault = _fault_in(_parts(path), Part.check_size) if is_whole else f"{path} is damaged"
    if (fault := ranks.gathered(fault)[0]) is None:
        share = _parts(path)[ranks.rank() :: ranks.world_size()]
        fault = next(filter(None, ranks.gathered(_fault_in(share, Part.check_tensors))), None)
    return fault


def _parts(path: Path) -> list[Part]:
    return parts_of(read_outline(path), path) if is_sharded(path) else []


def _fault_in(parts: list[Part], check: Callable[[Part], None]) -> str | None:
    try:
        for part in parts:
            check(part)
    except DamagedPartError as error:
        return str(error)
    return None


# Finding.


def _is_resume(stem: str) -> bool:
    return _RESUME_STEM.fullmatch(stem) is not None


def resume_path(folder: Path, step: int) -> Path:
    return folder / f"resume-{step:08}.ckpt"


def step_of(resume_checkpoint: Path) -> int:
    return int(resume_checkpoint.stem.removeprefix("resume-"))


def resume_checkpoints(folder: Path) -> list[Path]:
    """Newest first, by step and not by date, which a copy loses."""
    named = (path for path in folder.glob("*.ckpt") if _is_resume(path.stem))
    return sorted(named, key=step_of, reverse=True)


def best_checkpoint(run: RunDirectory) -> Path:
    """As recorded in the newest resume checkpoint, so that any process can ask."""
    newest = resume_checkpoints(run.checkpoints)
    checkpoint = read_outline(newest[0]) if newest else {"callbacks": {}}
    for key, state in checkpoint["callbacks"].items():
        if state.get("monitor") and state.get("best_model_path"):
            # relit 0.1.0 let a score be minimised. Lightning keeps the mode only in this key.
            is_score = "relit_blueprint" in checkpoint and best_mode(state["monitor"]) == "max"
            if is_score and "'mode': 'min'" in key:
                log.warning(
                    f"the best checkpoint of {run.root} has the lowest {state['monitor']}, as it "
                    "was chosen with mode min; relit export takes any other checkpoint"
                )
            return located(state["best_model_path"], run)
    raise RelitError(f"{run.root} has no best checkpoint; no monitored validation has run")


def located(recorded: str, run: RunDirectory) -> Path:
    """Where a file that a checkpoint names is now, as the run may have been moved or copied."""
    path = Path(recorded)
    inside = (run.root.joinpath(*path.parts[start:]) for start in range(1, len(path.parts)))
    return next((candidate for candidate in inside if candidate.is_file()), path)
