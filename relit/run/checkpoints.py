"""Finding a run's checkpoints, and the one checked reader that every load goes through."""

import pickle
import re
import stat
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import torch

from relit.metrics.directions import best_mode
from relit.run import versions
from relit.run.directory import RunDirectory
from relit.runtime.errors import RelitError
from relit.runtime.log import log

RESUME_KEY = "relit_resume"
_RESUME_NAME = re.compile(r"resume-\d+\.ckpt")
_TENSOR_RECORD = re.compile(r"/data/\d+$")
_CHUNK_BYTES = 2**22
# zipfile raises any of these, depending on the field of the archive that a flipped bit is in.
_ARCHIVE_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)

Source = str | Path | IO[bytes]


def read(source: Source, *, lazy: bool = True) -> dict[str, Any]:
    """Verify a checkpoint's checksums and format, and load it on the CPU without unpickling.

    Args:
        source: A path, or an open binary file.
        lazy: Leave tensors mapped from the file. Turn it off if they will outlive the file.
    """
    verify(source)
    return _load(source, map_location="cpu", mmap=lazy and isinstance(source, str | Path))


def read_outline(path: str | Path) -> dict[str, Any]:
    """Like `read`, but quick at any size: tensors have their shapes and no values."""
    verify(path, tensors=False)
    return _load(path, map_location="meta")


def verify(source: Source, tensors: bool = True) -> None:
    try:
        whole = is_whole(source, tensors)
    except (FileNotFoundError, IsADirectoryError):
        raise RelitError(f"there is no checkpoint {source}") from None
    if not whole:
        raise RelitError(
            f"{source} is damaged, or is not a whole checkpoint; restore it or use another"
        )


def is_whole(source: Source, tensors: bool = True) -> bool:
    """Whether the archive's checksums hold. torch writes them, but does not check them."""
    try:
        with zipfile.ZipFile(source) as archive:
            for record in archive.infolist():
                # torch would give uninitialised memory for a record that is marked as a folder.
                if record.header_offset < 0 or record.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY:
                    return False
                if tensors or not _TENSOR_RECORD.search(record.filename):
                    with archive.open(record) as content:
                        while content.read(_CHUNK_BYTES):
                            pass
    except _ARCHIVE_FAULTS:
        return False
    finally:
        if not isinstance(source, str | Path):
            source.seek(0)
    return True


def _load(source: Source, **options: Any) -> dict[str, Any]:
    try:
        checkpoint = torch.load(source, weights_only=True, **options)
    except pickle.UnpicklingError as error:
        raise RelitError(f"{source} holds Python objects, which relit does not unpickle") from error
    except RuntimeError as error:
        raise RelitError(f"{source} is not a whole checkpoint") from error
    if not (isinstance(checkpoint, dict) and "state_dict" in checkpoint):
        raise RelitError(f"{source} is not a Lightning checkpoint: it has no state_dict")
    versions.check_format(checkpoint, source)
    versions.upgrade(checkpoint)
    return checkpoint


def resume_path(folder: Path, step: int) -> Path:
    return folder / f"resume-{step:08}.ckpt"


def step_of(resume_checkpoint: Path) -> int:
    return int(resume_checkpoint.stem.removeprefix("resume-"))


def resume_checkpoints(folder: Path) -> list[Path]:
    """Newest first, by step and not by date, which a copy loses."""
    named = (path for path in folder.glob("*.ckpt") if _RESUME_NAME.fullmatch(path.name))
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
