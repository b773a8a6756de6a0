"""Writes that a kill or a full disk cannot leave half done, and locks that die with a process."""

import errno
import fcntl
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from relit.runtime.errors import RelitError
from relit.runtime.log import log

PARTIAL_PATTERN = f".*.{'[0-9a-f]' * 8}.partial"
# JSON may hold these raw, but Python's splitlines() would cut a record at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def partial_path(path: Path) -> Path:
    # Beside the target, because a rename is atomic only within one file system.
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is cut, as it may already be as long as a name can be.
    return path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex[:8]}.partial")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Make a failed write an OSError that names `path`, whichever library did the writing."""
    try:
        yield
    except Exception as error:
        # Libraries written in Rust, such as safetensors, give the number only in their message.
        quoted = re.search(r"\(os error (\d+)\)", str(error))
        number = int(quoted[1]) if quoted else getattr(error, "errno", None)
        named = getattr(error, "filename", None)
        if number is None or (named is not None and ".partial" not in str(named)):
            raise
        raise OSError(number, os.strerror(number), str(path)) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a path at which to write a file or folder; once whole, it takes the place of `path`."""
    partial, outgoing = partial_path(path), partial_path(path)
    try:
        with naming(path):
            yield partial
            for written in (*partial.rglob("*"), partial):
                sync(written)
            if partial.is_dir() and path.exists():
                path.rename(outgoing)
            partial.replace(path)
            sync(path.parent)
    finally:
        for leftover in (partial, outgoing):
            if os.path.lexists(leftover):  # Otherwise a read-only folder would raise again.
                remove(leftover)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        # A file name that is not UTF-8 holds surrogates, and JSON reads their escapes back.
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, value: Any) -> None:
    """Write JSON, or for a `.jsonl` path one item of `value` per line."""
    if path.suffix == ".jsonl":
        lines = (as_json(item).translate(_LINE_BREAKS) for item in value)
        write_text(path, "".join(f"{line}\n" for line in lines))
    else:
        write_text(path, as_json(value, indent=2) + "\n")


def as_json(value: Any, indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so they become null."""
    try:
        return json.dumps(value, ensure_ascii=False, indent=indent, allow_nan=False)
    except ValueError:
        nulled = json.loads(json.dumps(value), parse_constant=lambda name: None)
        return json.dumps(nulled, ensure_ascii=False, indent=indent)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise RelitError(f"{path} is damaged ({error}); restore it or delete it") from error


@contextmanager
def locked(path: Path, wait: bool) -> Iterator[IO[str]]:
    """Hold a lock on `path`; without `wait`, raise BlockingIOError if another process has it.

    A POSIX lock, unlike flock, is not inherited by loader workers, which outlive a killed parent.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+", encoding="utf-8") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except PermissionError as error:  # POSIX allows EACCES in place of EAGAIN.
            raise BlockingIOError from error
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            log.warning(f"{path.parent} does not support locks, so a second job would go unnoticed")
        yield file
