"""Lightning's way into the store, and which of a run's resume checkpoints stay."""

import io
from pathlib import Path
from typing import Any

import fsspec
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from relit.run import checkpoints
from relit.run.checkpoints import resume_checkpoints
from relit.runtime import ranks
from relit.runtime.errors import RelitError
from relit.runtime.log import log


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own save goes through $TMPDIR, and swallows a PermissionError."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if "://" in str(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        checkpoints.save(checkpoint, path, storage_options)

    def remove_checkpoint(self, path: str | Path) -> None:
        if "://" in str(path):
            return super().remove_checkpoint(path)
        checkpoints.remove(path)

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        source: checkpoints.Source = path
        if "://" in str(path):
            with fsspec.open(path) as remote:
                source = io.BytesIO(remote.read())
        if weights_only is False:  # The caller has asked Lightning to unpickle.
            checkpoints.verify(source)
            loaded = torch.load(source, map_location="cpu", weights_only=False)
            return checkpoints.completed(loaded, path, lazy=False)
        # An optimiser keeps the tensors that it is given, and the file will be pruned.
        return checkpoints.read(source, lazy=False)


def newest_whole(folder: Path) -> Path | None:
    """Runs on all ranks. Damaged ones are set aside, so that they never count as the newest."""
    whole, damaged = None, {}
    for path in ranks.gathered(resume_checkpoints(folder) if ranks.rank() == 0 else [])[0]:
        if (damage := checkpoints.find_damage(path)) is None:
            whole = path
            break
        damaged[path] = damage
    if whole is None and damaged and ranks.gathered(all(map(_has_lost_its_parts, damaged)))[0]:
        # No kill leaves this, and training from the start would replace the run's other files.
        raise RelitError(
            f"the sharded checkpoints in {folder} have no .parts folders beside them; "
            "copy those too, or add --start_over"
        )
    for path, damage in damaged.items() if ranks.rank() == 0 else ():
        aside = path.rename(path.with_suffix(".damaged"))
        log.warning(f"{damage}; renamed {path.name} to {aside.name} and went back one checkpoint")
    return whole


def _has_lost_its_parts(path: Path) -> bool:
    return checkpoints.is_sharded(path) and not checkpoints.part_files([path])


def prune(folder: Path, keep: int, streak_start: int | None = None) -> None:
    """During a streak of skipped steps, the last checkpoint from before it stays as well."""
    spared = None if streak_start is None else _newest_before(folder, streak_start)
    for path in resume_checkpoints(folder)[keep:]:
        if path != spared:
            checkpoints.remove(path)


def go_back_before(folder: Path, step: int) -> Path | None:
    """Remove the checkpoints from `step` on if there is an earlier one; return the newest left."""
    saved, earlier = resume_checkpoints(folder), _newest_before(folder, step)
    while earlier is not None and saved[0] != earlier:
        checkpoints.remove(saved.pop(0))
    return saved[0] if saved else None


def _newest_before(folder: Path, step: int) -> Path | None:
    earlier = (path for path in resume_checkpoints(folder) if checkpoints.step_of(path) < step)
    return next(earlier, None)
