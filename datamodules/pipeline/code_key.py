"""A hash of a user's hooks, so that editing one cannot leave its old output in the cache.

It is made from the loaded code and not from files, which a notebook lacks and which may be edited
while a job runs. It follows the hooks into the user's own functions, classes and constants.
"""

import dis
import re
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial, partialmethod
from importlib.util import find_spec
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from relit.models.tokenizer_state import tokenizer_key
from relit.runtime.seeds import digest

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_INSTALLED = {"site-packages", "dist-packages"}
_CONSTANTS = (str, bytes, int, float, complex, range, PurePath, np.generic, type(None))
# A list or dict counts as it was when first met: what is added later is state, such as a memo.
_first_met: dict[int, tuple[Any, Any]] = {}


def code_key(classes: list[type], values: Any, attributes: Mapping[str, Any] | None = None) -> str:
    """`classes` are the user's own, and `values` whatever else their hooks can see.

    Of an instance's `attributes`, only those count that the code names.
    """
    walk = _Walk({"__main__", *(cls.__module__.partition(".")[0] for cls in classes)})
    described = [[walk.members(cls) for cls in classes], walk.describe(values)]
    named = {name: value for name, value in (attributes or {}).items() if name in walk.names}
    return digest([*described, walk.by_name(named)])


class _Walk:
    def __init__(self, packages: set[str]) -> None:
        self.names: set[str] = set()
        self._packages = packages
        self._seen: dict[int, Any] = {}

    def members(self, cls: type) -> dict[str, Any]:
        own = vars(cls).items()
        return self.by_name({k: v for k, v in own if k[:2] != "__" or isinstance(v, FunctionType)})

    def by_name(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._shared(values[name]) for name in sorted(values)}

    def describe(self, value: Any) -> Any:
        if isinstance(value, _CONSTANTS):
            return repr(value)
        if isinstance(value, re.Pattern):
            return [repr(value.pattern), value.flags]
        if isinstance(value, CodeType):
            return [value.co_code, value.co_names, self.describe(value.co_consts)]
        if isinstance(value, set | frozenset):
            # Each item has a walk of its own, as their order differs between processes.
            return sorted(digest(self._apart(item).describe(item)) for item in value)
        if isinstance(value, tuple):
            return list(map(self.describe, value))
        if isinstance(value, Enum):
            return [value.name, self.describe((value.value, type(value)))]
        if id(value) in self._seen:
            return "met before"
        self._seen[id(value)] = value
        if isinstance(value, list | Mapping):
            return self.describe(tuple(value.items() if isinstance(value, Mapping) else value))
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [value.shape, str(value.dtype), digest(value.tobytes())]
        if isinstance(value, np.ndarray | Tensor):
            return self.describe(value.tolist())
        if isinstance(value, PreTrainedTokenizerBase):
            return tokenizer_key(value)
        if isinstance(value, partial | partialmethod):
            return self.describe((value.func, value.args, value.keywords))
        if isinstance(value, MethodType):
            return self.describe((value.__func__, value.__self__))
        if isinstance(value, classmethod | staticmethod):
            return self.describe(value.__func__)
        if isinstance(value, property | cached_property):
            return self.describe(value.fget if isinstance(value, property) else value.func)
        if isinstance(value, FunctionType) and self._is_users(value.__globals__.get("__name__")):
            return self._function(value)
        if wrapped := getattr(value, "__dict__", {}).get("__wrapped__"):  # A library's decorator.
            return self.describe(wrapped)
        return self._object(value)

    def _apart(self, item: Any) -> "_Walk":
        if isinstance(item, _CONSTANTS):
            return self
        walk = _Walk(self._packages)
        walk.names, walk._seen = self.names, self._seen.copy()
        return walk

    def _object(self, value: Any) -> Any:
        kind = value if isinstance(value, type) else type(value)
        own = [one for one in kind.__mro__ if self._is_users(one.__module__)]
        # The state of a library's object, such as a network or a logger, is not followed.
        is_plain = all(
            one in own or one.__module__ in ("abc", "typing") for one in kind.__mro__[:-1]
        )
        state = {}
        if kind is not value and (is_plain or isinstance(value, Namespace | SimpleNamespace)):
            names = [*getattr(value, "__dict__", ()), *getattr(kind, "__slots__", ())]
            state = self.by_name({name: getattr(value, name, None) for name in names})
        return [getattr(value, "__qualname__", kind.__qualname__), state, *map(self.members, own)]

    def _function(self, function: FunctionType) -> list[Any]:
        names = sorted({name for code in _nested(function.__code__) for name in code.co_names})
        self.names.update(names)
        used = [function.__globals__[name] for name in names if name in function.__globals__]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable is not assigned yet.
                used.append(cell.cell_contents)
        used += self._imported_within(function)
        opened = set()
        for one in used:  # The list grows, so that `package.module.function` is reached.
            if isinstance(one, ModuleType) and one not in opened and self._is_users(one.__name__):
                opened.add(one)
                used += [vars(one)[name] for name in names if name in vars(one)]
        own = (function.__code__, function.__defaults__, function.__kwdefaults__)
        return [self._shared(value) for value in (*own, *used)]

    def _imported_within(self, function: FunctionType) -> Iterator[ModuleType]:
        """The user's modules that the function imports as it runs. They are imported now."""
        for code in _nested(function.__code__):
            steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
            for level, taken, step in zip(steps, steps[1:], steps[2:], strict=False):
                if step.opname == "IMPORT_NAME" and (level.argval or self._is_users(step.argval)):
                    with suppress(ImportError):
                        scope = function.__globals__
                        yield __import__(step.argval, scope, None, taken.argval, level.argval)

    def _shared(self, value: Any) -> Any:
        if not isinstance(value, list | dict | set):
            return self.describe(value)
        _, first = _first_met.setdefault(id(value), (value, value.copy()))
        return self.describe(first)

    def _is_users(self, module: str | None) -> bool:
        package = (module or "").partition(".")[0]
        if package in self._packages:
            return True
        if package in ("", "relit"):
            return False
        place = _place_of(package)
        return bool(place) and not (
            place.startswith(_STANDARD_LIBRARY) or _INSTALLED & set(PurePath(place).parts)
        )


def _place_of(package: str) -> str:
    """Its file or folder, found without importing it. It is empty for what is built in."""
    if (module := sys.modules.get(package)) is not None:
        file, folders = vars(module).get("__file__"), vars(module).get("__path__")
    elif package.isidentifier() and (spec := find_spec(package)):
        file, folders = spec.has_location and spec.origin, spec.submodule_search_locations
    else:
        return ""
    return file or next(iter(folders or ()), "")


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
