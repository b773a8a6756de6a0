"""`NAME@REVISION` for models and data sets on the hub, and the commits that a run began with."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, Literal, TypeVar, cast

from relit.run.directory import RunDirectory
from relit.runtime import atomic
from relit.runtime.errors import RelitError
from relit.runtime.log import log

# It maps "model NAME" or "dataset NAME", with any "@REVISION" that the user wrote, to a commit.
Commits = dict[str, str]
Method = TypeVar("Method", bound=Callable[..., Any])

_AT_COMMIT = re.compile(r"@[0-9a-f]{40}$")
# The first holds the commits to reuse, and the second gathers those that are used.
_pinning: ContextVar[tuple[Commits, Commits] | None] = ContextVar("pinning", default=None)


@contextmanager
def pinning(known: Mapping[str, str] | None = None) -> Iterator[Commits]:
    """Inside the block each hub name keeps one commit: the `known` one, or else today's."""
    outer = _pinning.get()
    used: Commits = {}
    token = _pinning.set(({**(outer[0] if outer else {}), **(known or {})}, used))
    try:
        yield used
    finally:
        _pinning.reset(token)


def noting(method: Method) -> Method:
    """Have a method add the commits that it loads to its object's `_revisions`."""

    @wraps(method)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        with pinning() as used:
            result = method(self, *args, **kwargs)
        self._revisions = getattr(self, "_revisions", {}) | used
        return result

    return cast(Method, wrapped)


def used_by(*owners: object) -> Commits:
    return {key: one for owner in owners for key, one in getattr(owner, "_revisions", {}).items()}


def pinned(
    name: str | os.PathLike[str], kind: Literal["model", "dataset"]
) -> tuple[str, str | None]:
    """The repository or folder that `name` means, and the revision at which to load it."""
    name = str(name)
    if os.path.lexists(name) or name.startswith(("/", ".", "~")):
        return name, None
    repository, _, revision = name.partition("@")
    if (context := _pinning.get()) is None:
        return repository, revision or None
    known, used = context
    key = f"{kind} {name}"
    if commit := used.get(key) or known.get(key) or _resolve(repository, revision or None, kind):
        used[key] = commit
    return repository, commit or revision or None


def lasting_name(name: str | os.PathLike[str], used: Mapping[str, str]) -> str:
    """A name that means the same files later, and from any working directory."""
    name = str(name)
    if os.path.lexists(name):
        return os.path.realpath(name)
    commit = used.get(f"model {name}")
    return f"{name.partition('@')[0]}@{commit}" if commit else name


def _resolve(repository: str, revision: str | None, kind: str) -> str | None:
    import huggingface_hub

    try:
        # With no network this gives the commit that was last downloaded.
        found = huggingface_hub.resolve_revision(repository, repo_type=kind, revision=revision)
    except Exception:  # Loading meets the same failure, and names its cause.
        return None
    return found.resolved


def adds_a_commit(before: object, now: object) -> bool:
    """Whether `now` is the name `before`, pinned. `compare` checks that the commit is the run's."""
    return isinstance(now, str) and before == _AT_COMMIT.sub("", now)


def recorded(run: RunDirectory) -> Commits:
    is_ours = run.revisions.exists() and not run.is_foreign(run.revisions)
    return atomic.read_json(run.revisions) if is_ours else {}


def compare(run: RunDirectory, used: Mapping[str, str]) -> None:
    """A module that was made in Python has been loaded before it can know its run."""
    began_with = recorded(run)
    for key, commit in used.items():
        first = began_with.get(key) or began_with.get(_AT_COMMIT.sub("", key), commit)
        if first != commit:
            remedy = f"{key.partition(' ')[2].partition('@')[0]}@{first}"
            if _AT_COMMIT.search(key):
                raise RelitError(f"{run.root} began with {remedy}, not with the {key}")
            log.warning(
                f"the {key} has changed on the hub since the run began; "
                f"to go on with its config and tokenizer as they were, write {remedy}"
            )


def record(run: RunDirectory, used: Mapping[str, str]) -> None:
    """Call it on rank zero. A name keeps the commit with which it was first recorded."""
    before = recorded(run)
    if used.keys() - before.keys():
        atomic.write_json(run.claim(run.revisions), {**used, **before})
