"""A `.ckpt` file: written whole or not at all, checked, and loaded without unpickling."""

import pickle
import re
import stat
import zipfile
from pathlib import Path
from threading import Event
from typing import IO, Any

import torch

from relit.run import versions
from relit.run.recognition import ARCHIVE_FAULTS
from relit.run.store.output import writing
from relit.runtime.errors import RelitError

RESUME_KEY = "relit_resume"
_TENSOR_RECORD = re.compile(r"/data/\d+$")
_CHUNK_BYTES = 2**22

Source = str | Path | IO[bytes]


def write(checkpoint: dict[str, Any], partial: Path, cancelled: Event | None = None) -> None:
    # A file object, because torch writes a path's name into the archive.
    with writing(partial, cancelled) as file:
        torch.save(checkpoint, file)  # type: ignore[arg-type]
    # Find out at the first save, not at the first restart.
    if RESUME_KEY in checkpoint and (
        unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(partial)
    ):
        raise RelitError(
            f"the checkpoint would hold {', '.join(unsafe)}, which cannot be loaded without "
            "unpickling; keep to tensors and plain values in state_dict and on_save_checkpoint"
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
    except ARCHIVE_FAULTS:
        return False
    finally:
        if not isinstance(source, str | Path):
            source.seek(0)
    return True


def load(source: Source, **options: Any) -> dict[str, Any]:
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
