"""The earlier names of hooks and of what they used, for users' subclasses that still have them."""

import sys
import warnings
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# The question-answering task was the model for users' own, and it imported these, beneath `relit`.
_MOVED = {
    "_batches": "tasks.batches",
    "_errors": "runtime.errors",
    "_handshake": "tasks.handshake",
    "_qa_windows": "tasks.qa_windows",
    "datamodules._padding": "datamodules.pipeline.padding",
    "datamodules._preparation": "datamodules.pipeline.preparation",
    "datamodules._qa_records": "datamodules.text.qa_records",
    "datamodules._records": "datamodules.pipeline.checking",
    "datamodules._showing": "datamodules.preview",
    "lit_modules._evaluation": "lit_modules.core.evaluation",
    "lit_modules._losses": "lit_modules.core.losses",
    "lit_modules._optimizer": "lit_modules.core.optimizer",
    "models.losses": "models.packing.span_loss",
    "models.unpadded_encoder": "models.packing.encoder",
}
_RENAMED_TYPES = {"ModelOffer": "ModelInfo", "DataOffer": "DataInfo", "Rows": "Preview"}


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


class OldAttribute:
    """Like a property, but a subclass may keep a value of its own under the name."""

    def __init__(self, get: Callable[[Any], Any]) -> None:
        self._get = get

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else self._get(instance)


class MovedModules:
    """An import hook. It is asked last, so it sees only the names that have no file."""

    @classmethod
    def install(cls) -> None:
        sys.meta_path.append(cls())

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        return ModuleSpec(name, self) if package == "relit" and old in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        found = vars(import_module(f"relit.{_MOVED[module.__name__.partition('.')[2]]}"))
        vars(module).update({name: found[name] for name in found if not name.startswith("__")})
        vars(module).update(
            {old: found[new] for old, new in _RENAMED_TYPES.items() if new in found}
        )
