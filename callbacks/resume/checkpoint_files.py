"""Checkpoints on disk: written whole or not at all, checked when loaded, and pruned."""

import errno
import io
from pathlib import Path
from typing import Any

import fsspec
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from relit.run import checkpoints, versions
from relit.run.checkpoints import RESUME_KEY, is_whole, resume_checkpoints
from relit.runtime import atomic
from relit.runtime.errors import RelitError
from relit.runtime.log import log


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own save goes through $TMPDIR, and swallows a PermissionError."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if "://" in str(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        versions.stamp(checkpoint)
        try:
            with atomic.replacing(Path(path)) as partial:
                # A file object, because torch writes a path's name into the archive.
                with partial.open("wb") as file:
                    torch.save(checkpoint, file)
                if RESUME_KEY in checkpoint:
                    _require_plain(partial)
        except (OSError, RuntimeError) as error:
            # While closing the archive, torch raises a RuntimeError over the OSError.
            cause = error if isinstance(error, OSError) else error.__context__
            if not isinstance(cause, OSError):
                raise
            message = f"cannot write {path}: {cause.strerror}; earlier checkpoints are intact"
            raise OSError(cause.errno or errno.EIO, message) from error

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        source: checkpoints.Source = path
        if "://" in str(path):
            with fsspec.open(path) as remote:
                source = io.BytesIO(remote.read())
        if weights_only is False:  # The caller has asked Lightning to unpickle.
            checkpoints.verify(source)
            return torch.load(source, map_location="cpu", weights_only=False)
        # An optimiser keeps the tensors that it is given, and the file will be pruned.
        return checkpoints.read(source, lazy=False)


def _require_plain(path: Path) -> None:
    """Find out at the first save, not at the first restart."""
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        raise RelitError(
            f"the checkpoint would hold {', '.join(unsafe)}, which cannot be loaded without "
            "unpickling; keep to tensors and plain values in state_dict and on_save_checkpoint"
        )


def newest_whole(folder: Path) -> Path | None:
    """Damaged checkpoints are set aside, so that they never count as the newest again."""
    for path in resume_checkpoints(folder):
        if is_whole(path):
            return path
        aside = path.rename(path.with_suffix(".damaged"))
        log.warning(f"{path} is damaged; renamed it to {aside.name} and went back one checkpoint")
    return None


def prune(folder: Path, keep: int, streak_start: int | None = None) -> None:
    """During a streak of skipped steps, the last checkpoint from before it stays as well."""
    spared = None if streak_start is None else _newest_before(folder, streak_start)
    for path in resume_checkpoints(folder)[keep:]:
        if path != spared:
            path.unlink()


def go_back_before(folder: Path, step: int) -> Path | None:
    """Remove the checkpoints from `step` on if there is an earlier one; return the newest left."""
    saved, earlier = resume_checkpoints(folder), _newest_before(folder, step)
    while earlier is not None and saved[0] != earlier:
        saved.pop(0).unlink()
    return saved[0] if saved else None


def _newest_before(folder: Path, step: int) -> Path | None:
    earlier = (path for path in resume_checkpoints(folder) if checkpoints.step_of(path) < step)
    return next(earlier, None)
