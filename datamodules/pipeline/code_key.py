"""A hash of a user's hooks, so that editing one cannot leave its old output in the cache.

It is made from the loaded code and not from files, which a notebook lacks and which may be edited
while a job runs. It follows the hooks into the user's own functions, classes and constants.
"""

import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from relit.runtime.seeds import digest

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_CONSTANTS = (str, bytes, int, float, complex, range, PurePath, type(None))
_METHODS = ("__init__", "__post_init__", "__call__")
# A list or dict counts as it was when first met: what is added later is state, such as a memo.
_first_met: dict[int, tuple[Any, Any]] = {}


def code_key(classes: list[type], values: Any) -> str:
    """`classes` are the user's own, and `values` whatever else their hooks can see."""
    walk = _Walk({cls.__module__.partition(".")[0] for cls in classes})
    return digest([[walk.members(cls) for cls in classes], walk.describe(values)])


class _Walk:
    def __init__(self, packages: set[str]) -> None:
        self._packages = packages
        self._seen: dict[int, Any] = {}

    def members(self, cls: type) -> dict[str, Any]:
        own = {k: v for k, v in vars(cls).items() if not k.startswith("__") or k in _METHODS}
        return {name: self._shared(value) for name, value in sorted(own.items())}

    def describe(self, value: Any) -> Any:
        if isinstance(value, _CONSTANTS):
            return repr(value)
        if isinstance(value, re.Pattern):
            return [repr(value.pattern), value.flags]
        if isinstance(value, CodeType):
            return [value.co_code, value.co_names, self.describe(value.co_consts)]
        if isinstance(value, set | frozenset):
            return sorted(digest(self.describe(item)) for item in value)
        if isinstance(value, tuple):
            return list(map(self.describe, value))
        if id(value) in self._seen:
            return "met before"
        self._seen[id(value)] = value
        if isinstance(value, list | Mapping):
            return self.describe(tuple(value.items() if isinstance(value, Mapping) else value))
        if isinstance(value, partial):
            return self.describe((value.func, value.args, value.keywords))
        if isinstance(value, MethodType | classmethod | staticmethod):
            return self.describe(value.__func__)
        if isinstance(value, property):
            return self.describe(value.fget)
        if isinstance(value, FunctionType) and self._is_users(value.__globals__.get("__name__")):
            return self._function(value)
        if wrapped := getattr(value, "__dict__", {}).get("__wrapped__"):  # A library's decorator.
            return self.describe(wrapped)
        kind = value if isinstance(value, type) else type(value)
        if self._is_users(kind.__module__):
            return [self.members(one) for one in kind.__mro__ if self._is_users(one.__module__)]
        return getattr(value, "__qualname__", kind.__qualname__)

    def _function(self, function: FunctionType) -> list[Any]:
        names = sorted(set(_names(function.__code__)))
        used = [function.__globals__[name] for name in names if name in function.__globals__]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable is not assigned yet.
                used.append(cell.cell_contents)
        for module in [one for one in used if isinstance(one, ModuleType)]:
            if self._is_users(module.__name__):
                used += [vars(module)[name] for name in names if name in vars(module)]
        own = (function.__code__, function.__defaults__, function.__kwdefaults__)
        return [self._shared(value) for value in (*own, *used)]

    def _shared(self, value: Any) -> Any:
        if not isinstance(value, list | dict | set):
            return self.describe(value)
        _, first = _first_met.setdefault(id(value), (value, value.copy()))
        return self.describe(first)

    def _is_users(self, module: str | None) -> bool:
        package = (module or "").partition(".")[0]
        if package in self._packages:
            return True
        file = getattr(sys.modules.get(module or ""), "__file__", None)
        return package != "relit" and file is not None and not file.startswith(_LIBRARIES)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
