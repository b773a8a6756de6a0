"""Hooks that have been renamed, in users' subclasses that still have the old names."""

import warnings
from collections.abc import Mapping


class RenamedHookWarning(DeprecationWarning):
    """A class defines a hook under a name that it had in an earlier release."""


def link_renamed(cls: type, renames: Mapping[str, str]) -> None:
    """Give a new class's hooks both of their names. Call it from `__init_subclass__`.

    Each class holds its own function under both, so `super()` finds the parent's by either name.
    """
    for old, new in renames.items():
        # The nearest definition may be that of a mixin, which has not passed through here.
        owner = next((vars(one) for one in cls.__mro__ if {old, new} & vars(one).keys()), None)
        if owner is None or (old in owner and new in owner):
            continue
        if old in owner:
            message = f"{cls.__qualname__}.{old} is deprecated; rename it to {new}"
            warnings.warn(message, RenamedHookWarning, stacklevel=3)
        for name in (old, new):
            setattr(cls, name, owner[old if old in owner else new])
