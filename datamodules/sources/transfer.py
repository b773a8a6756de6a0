"""Getting a shard's bytes onto this node, whole, despite a network that fails now and then."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from relit.runtime.errors import RelitError
from relit.runtime.seeds import digest

from .files import Copied, filesystem_of, is_http, is_url, open_stored, reporting

T = TypeVar("T")

# Unlike `relit` itself this logger speaks on every rank, since each meets its own troubles.
log = logging.getLogger("relit.streaming")

SECONDS_BEFORE_RETRY = (0.25, 1.0, 4.0, 15.0, 30.0)


def retried(path: str, attempt: Callable[[], T]) -> T:
    """Call `attempt`; for a URL, again and again while its failure could be a passing one."""
    for seconds in SECONDS_BEFORE_RETRY if is_url(path) else ():
        try:
            return attempt()
        except RelitError as error:
            if _is_final(path, error):
                raise
            log.warning(f"{error}; trying again in {seconds:g} s")
            time.sleep(seconds)
    return attempt()


def _is_final(path: str, error: BaseException | None) -> bool:
    """Whether the server has answered that the file is absent or forbidden."""
    while error is not None:
        if status := getattr(error, "status", None):
            return status in (401, 403, 404, 410)
        # Over HTTP fsspec also calls a file missing when the request fails, and gives the cause.
        missing = isinstance(error, FileNotFoundError) and not (is_http(path) and error.__cause__)
        if missing or isinstance(error, PermissionError | ImportError):
            return True
        error = error.__cause__
    return False


def fetched(path: str, folder: Path, check: Callable[[str], object]) -> str:
    """Return `path` once `check` has accepted it. A URL is first downloaded into `folder`."""

    def attempt() -> str:
        local = path
        if is_url(path):
            local = copied = Copied(path)
            copied.copy = folder / f"{digest(path)}.download"
            with reporting(path):
                filesystem, inner = filesystem_of(path)
                filesystem.get_file(inner, str(copied.copy))
        check(local)
        return local

    return retried(path, attempt)


def stored_size(path: str) -> int | None:
    """None if a server does not say."""
    with reporting(path):
        if isinstance(path, Copied) or not is_url(path):
            with open_stored(path) as file:
                return file.seek(0, 2)
        filesystem, inner = filesystem_of(path)
        return filesystem.size(inner)


def last_bytes(path: str, size: int, count: int) -> bytes:
    start = max(0, size - count)
    with reporting(path):
        if isinstance(path, Copied) or not is_url(path):
            with open_stored(path) as file:
                file.seek(start)
                return file.read()
        filesystem, inner = filesystem_of(path)
        # A server that takes no ranges sends the whole file.
        return filesystem.cat_file(inner, start=start, end=size)[-count:]
