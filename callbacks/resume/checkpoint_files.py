"""Checkpoints on disk: written whole or not at all, found again, and pruned."""

import errno
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from relit.run import versions
from relit.runtime import atomic
from relit.runtime.errors import RelitError
from relit.runtime.log import log

RESUME_KEY = "relit_resume"
_RESUME_NAME = re.compile(r"resume-(\d+)\.ckpt")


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


def _require_plain(path: Path) -> None:
    """Find out at the first save, not at the first restart."""
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        raise RelitError(
            f"the checkpoint would hold {', '.join(unsafe)}, which cannot be loaded without "
            "unpickling; keep to tensors and plain values in state_dict and on_save_checkpoint"
        )


def read(path: str | Path) -> dict[str, Any]:
    """Load lazily: tensors stay on disk until they are used."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (FileNotFoundError, IsADirectoryError):
        raise RelitError(f"there is no checkpoint {path}") from None
    except pickle.UnpicklingError as error:
        raise RelitError(f"{path} holds Python objects, which relit does not unpickle") from error
    except RuntimeError as error:
        raise RelitError(f"{path} is not a whole checkpoint") from error
    versions.check_format(checkpoint, path)
    return checkpoint


def resume_path(folder: Path, step: int) -> Path:
    return folder / f"resume-{step:08}.ckpt"


def resume_checkpoints(folder: Path) -> list[Path]:
    """Newest first, by step and not by date, which a copy loses."""
    matches = ((_RESUME_NAME.fullmatch(path.name), path) for path in folder.glob("*.ckpt"))
    return [path for _, path in sorted(((int(m[1]), p) for m, p in matches if m), reverse=True)]


def is_whole(path: Path, tensors: bool = True) -> bool:
    """Verify the archive's checksums; without those of the `tensors` it reads next to nothing."""
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            return bool(archive.read(archive.namelist()[0])) and not (tensors and archive.testzip())
        except (zipfile.BadZipFile, EOFError, NotImplementedError):
            return False


def newest_whole(folder: Path) -> Path | None:
    """Damaged checkpoints are set aside, so that they never count as the newest again."""
    for path in resume_checkpoints(folder):
        if is_whole(path):
            return path
        aside = path.rename(path.with_suffix(".damaged"))
        log.warning(f"{path} is damaged; renamed it to {aside.name} and went back one checkpoint")
    return None


def prune(folder: Path, keep: int) -> None:
    for path in resume_checkpoints(folder)[keep:]:
        path.unlink()
