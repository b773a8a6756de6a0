"""A run's options as one flat mapping, with the names that the command line gives them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from relit.runtime.errors import RelitError

_SECTIONS = ("trainer", "model", "data")


class _Dumper(yaml.SafeDumper):
    """It also quotes a text such as 1e3, which the parser reads as a number and PyYAML does not."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9][0-9_.]*[eE][-+]?[0-9]+$"), "-+0123456789"
)


def as_yaml(config: Any) -> str:
    return yaml.dump(config, Dumper=_Dumper, allow_unicode=True, sort_keys=False)


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.YAMLError:
        config = None
    if not isinstance(config, dict):
        raise RelitError(f"{path} is damaged; restore it or delete it")
    return config


def flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """Gives keys such as `model`, `model.lr` and `trainer.callbacks.MinLRCosine.min_lr`.

    An option that holds objects has the names of their classes as its value.
    """
    flat: dict[str, Any] = {}

    def add_options(prefix: str, options: Mapping[str, Any]) -> None:
        for name, value in options.items():
            add(f"{prefix}{name}", value)

    def add(key: str, value: Any) -> None:
        if _is_object(value):
            flat[key] = _class_name(value)
            add_options(f"{key}.", _arguments(value))
        elif isinstance(value, list) and value and all(map(_is_object, value)):
            flat[key] = names = list(map(_class_name, value))
            for at, (name, one) in enumerate(zip(names, value, strict=True)):
                repeat = f"-{names[:at].count(name) + 1}" if name in names[:at] else ""
                add_options(f"{key}.{name}{repeat}.", _arguments(one))
        elif key in _SECTIONS and isinstance(value, Mapping):
            add_options(f"{key}.", value)
        else:
            flat[key] = value

    add_options("", config)
    return flat


def _is_object(value: Any) -> bool:
    return isinstance(value, Mapping) and "class_path" in value


def _arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """Nothing fills in the defaults of `dict_kwargs`, so there a missing entry is a difference."""
    return {**(given.get("init_args") or {}), "dict_kwargs": given.get("dict_kwargs") or {}}


def _class_name(given: Mapping[str, Any]) -> str:
    """Two classes of a user's may have one name, so those keep their module."""
    path = str(given["class_path"])
    return path.rpartition(".")[2] if path.startswith(("relit.", "lightning.", "torch.")) else path
