"""Whether the ranks have to call the network equally often, as each call gathers its layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from relit.runtime import ranks

_is_required = ContextVar("lockstep", default=False)


def is_required() -> bool:
    return _is_required.get()


def calls_owed(needed: int) -> int:
    """How many more calls this rank must make to keep up with the busiest. Ask before the first."""
    return max(ranks.gathered(needed)) - needed if is_required() else 0


@contextmanager
def required(value: bool) -> Iterator[None]:
    token = _is_required.set(value)
    try:
        yield
    finally:
        _is_required.reset(token)
