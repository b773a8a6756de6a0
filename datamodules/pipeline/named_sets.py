"""Telling a mapping of named sets from a mapping that is one source, and checking the names."""

import re
from collections.abc import Collection, Mapping
from itertools import permutations
from typing import Any

from relit.runtime.errors import RelitError

# A name becomes a folder, and a part of metrics' names, which go into checkpoints' file names.
_NAME = re.compile(r"[^\W_][\w-]{0,49}")


def named_sets(
    split: str, given: Any, source_keys: Collection[str], fields: Collection[str]
) -> dict[str, Any]:
    """Each set's source by its name, or nothing if `given` is one source.

    Args:
        split: "val" or "test".
        given: What the user gave for it.
        source_keys: The keys that a mapping has when it is one source, as parallel files are.
        fields: The task's fields. A mapping of nothing else holds columns, not sets.
    """
    # A DatasetDict holds the training data too, and a dict from 0, 1, ... is a map-style data set.
    if not isinstance(given, Mapping) or hasattr(given, "save_to_disk"):
        return {}
    if not given:
        raise RelitError(f"{split} names no set; give a source, or null for no {split} data")
    if all(type(key) is int and key < len(given) for key in given):
        return {}
    if all(key in source_keys or key in fields for key in given):
        return {}
    if taken := [key for key in given if key in source_keys]:
        one = ", ".join(f"{key}: ..." for key in source_keys)
        raise RelitError(
            f"{split} has the keys {list(given)}, which mix the parts of one source "
            f"({', '.join(taken)}) with names of sets. One source is {{{one}}}, or some of these "
            f"keys; named sets are {{first: {{{one}}}, second: ...}}, under any other names"
        )
    _check_names(split, list(given))
    for name, source in given.items():
        if source is None:
            raise RelitError(f"{split}.{name} has no source; give one, or remove the name")
    return {str(name): source for name, source in given.items()}


def _check_names(split: str, names: list[Any]) -> None:
    for name in names:
        if type(name) not in (str, int):
            raise RelitError(
                f"{split} has a set named {name!r}, which is not text; "
                "in YAML, put quotes around a name such as no or on"
            )
        if not _NAME.fullmatch(str(name)):
            raise RelitError(
                f"{split} has a set named {name!r:.70}, but a name goes into files' names: give up "
                "to 50 letters, digits, _ and -, starting with a letter or a digit"
            )
    for one, other in permutations(map(str, names), 2):
        about = f"{split} has sets named {one!r} and {other!r}"
        if one.casefold() == other.casefold():
            raise RelitError(f"{about}, which some file systems take for one folder; rename one")
        if other.startswith(f"{one}_"):
            raise RelitError(
                f"{about}, so that {other}_loss could be a metric of either; "
                f"rename one, as in {one}-{other.removeprefix(f'{one}_')}"
            )
