"""Validation and test data in several named sets, as modules, data and callbacks all know them.

A set's key is its place in the config, such as "val.matched". A split that has no named sets is
its own key.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from relit.runtime.errors import RelitError

# From the prefix of metrics and files to the split that they describe.
SPLIT_OF_PREFIX = {"train": "train", "eval": "val", "test": "test", "predict": "predict"}


def split_of(key: str) -> str:
    return key.partition(".")[0]


def name_of(key: str) -> str:
    """It is empty for a split that has no named sets."""
    return key.partition(".")[2]


def names_in(data: Any, split: str) -> list[str]:
    """The names of a split's sets, in any DataModule. Only relit's have some."""
    return data._set_names(split) if hasattr(data, "_set_names") else []


def loader_names(loaders: Any) -> list[str]:
    """A name for each of a trainer's loaders, by `dataloader_idx`. A lone loader's is empty."""
    if isinstance(loaders, Mapping):
        return list(map(str, loaders))
    # A list of batches serves as a loader too.
    are_several = isinstance(loaders, list | tuple) and len(loaders) > 1
    if are_several and all(hasattr(loader, "dataset") for loader in loaders):
        return list(map(str, range(len(loaders))))
    return [""]


def prefix_of(prefix: str, name: str) -> str:
    """What a set's metrics and pictures start with, such as eval_matched."""
    return f"{prefix}_{name}" if name else prefix


def set_names(logged: Iterable[str], prefix: str = "eval") -> list[str]:
    """The sets that metrics' names tell of. Each logs its `<prefix>_<name>_runtime`."""
    found = (re.fullmatch(rf"{prefix}_([\w-]+)_runtime", str(name)) for name in logged)
    return [one[1] for one in found if one]


def require_set_in_monitor(callback: object, monitor: str, names: Sequence[str]) -> None:
    """Lightning would find out only after the first validation, which may be hours away."""
    starts = tuple(f"eval_{name}_" for name in names)
    if names and monitor.startswith("eval_") and not monitor.startswith(starts):
        choices = " or ".join(start + monitor.removeprefix("eval_") for start in starts)
        raise RelitError(
            f"{type(callback).__name__} monitors {monitor}, but each named validation set has "
            f"metrics of its own; monitor one set's, as in {choices}"
        )
