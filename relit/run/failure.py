"""Why a run last failed, kept for `relit status` until the next start."""

from contextlib import suppress
from pathlib import Path

from relit.run.directory import RunDirectory
from relit.runtime import atomic
from relit.runtime.errors import RelitError


def path(run: RunDirectory) -> Path:
    return run.root / ".relit-failure"


def record(run: RunDirectory, cause: str) -> None:
    """Keep the first cause that any rank gives, since the other ranks fail only because of it."""
    with suppress(OSError):  # A full disk may be the cause, and this error must not hide it.
        if not path(run).exists():
            line = " ".join(cause.split())
            atomic.write_bytes(path(run), line.encode(errors="backslashreplace"))


def in_words(error: BaseException) -> str:
    return str(error) if isinstance(error, RelitError) else f"{type(error).__name__}: {error}"


def cause(run: RunDirectory) -> str | None:
    return path(run).read_text(encoding="utf-8") if path(run).exists() else None


def clear(run: RunDirectory) -> None:
    path(run).unlink(missing_ok=True)
