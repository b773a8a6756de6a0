"""A package's exports that are imported at first use, so that a task loads only its own code."""

import ast
import inspect
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from jsonargparse import _typehints


def lazy_exports(package: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` that perform a package's `if TYPE_CHECKING:` imports.

    That block is the only list of the names' origins, so editors and mypy see what Python does.
    """
    module = sys.modules[package]
    blocks = (one for one in ast.parse(inspect.getsource(module)).body if isinstance(one, ast.If))
    origins = {
        alias.name: "." * statement.level + (statement.module or "")
        for block in blocks
        for statement in block.body
        if isinstance(statement, ast.ImportFrom)
        for alias in statement.names
    }

    def load(name: str) -> Any:
        if name in origins:
            setattr(module, name, getattr(import_module(origins[name], package), name))
        elif f".{name}" in origins.values():
            import_module(f".{name}", package)
        else:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(module, name)

    # jsonargparse looks for a short class name among the subclasses that are already imported.
    def resolve(inner: Callable[[Any, str], str], base: Any, name: str) -> str:
        if name in origins:
            load(name)
        return inner(base, name)

    _typehints.resolve_class_path_by_name = partial(resolve, _typehints.resolve_class_path_by_name)
    return load, lambda: sorted({*vars(module), *origins})
