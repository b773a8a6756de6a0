"""Data sets that the `datasets` library loads: from the hub, or from a `save_to_disk` folder."""

import os
import re
from pathlib import Path
from typing import Any

from relit.run.revisions import pinned
from relit.runtime.errors import RelitError
from relit.tasks.named_sets import split_of

from .files import one_line

# A name that ends like a file (".json", but not ".1" as in "v0.1") is a mistyped path.
_BARE_NAME = re.compile(r"\w[\w.-]*/(?!.*\.[A-Za-z]\w*$)\w[\w.-]*(@[\w./-]+)?", re.ASCII)
_IMPLIED_SPLITS = {
    "val": ("validation", "valid", "val", "dev"),
    "test": ("test",),
    "predict": ("test",),
}


def has_hub_prefix(location: object) -> bool:
    # "hf://" is fsspec's URL for single files on the hub.
    return isinstance(location, str) and re.match(r"hf:(?!//)", location) is not None


def _is_bare_hub_name(location: object) -> bool:
    """Whether this is "owner/name", with nothing called "owner" in the working directory."""
    return (
        isinstance(location, str)
        and _BARE_NAME.fullmatch(location) is not None
        and not os.path.lexists(location.partition("/")[0])
    )


def names_hub_dataset(location: object) -> bool:
    return has_hub_prefix(location) or _is_bare_hub_name(location)


def _is_saved_dataset(location: str | Path) -> bool:
    markers = ("dataset_dict.json", "state.json", "dataset_info.json")
    folder = os.path.expanduser(location)  # noqa: PTH111
    splits, state, info = (os.path.lexists(f"{folder}/{marker}") for marker in markers)
    return splits or (state and info)


def load_named_dataset(location: str | Path, name: str) -> Any:
    """Load the split that `location` states or `name` implies. None if `location` names files."""
    if names_hub_dataset(location):
        # A colon inside brackets belongs to a slice, as in "train[:100]".
        path, *options = re.split(r":(?![^\[]*\])", str(location).removeprefix("hf:"))
        if not path or len(options) > 2:
            raise RelitError(f"{location}: write hf:NAME, hf:NAME:SPLIT or hf:NAME:CONFIG:SPLIT")
        config, split = ["", "", *options][-2:]
        repository, revision = pinned(path, "dataset")
        at = {"revision": revision} if revision else {}
        loaded = _load(
            location, "load_dataset", repository, config or None, split=split or None, **at
        )
        spelling = ":".join(filter(None, ["hf", path, config, "SPLIT"]))
    elif _is_saved_dataset(location):
        loaded = _load(location, "load_from_disk", str(Path(location).expanduser()))
        spelling = f"{location}/SPLIT"
    else:
        return None
    if not isinstance(loaded, dict):
        return loaded
    implied = _IMPLIED_SPLITS.get(split_of(name), ("train",))
    for candidate in implied:
        if candidate in loaded:
            return loaded[candidate]
    raise RelitError(
        f"{location}: has no {implied[0]!r} split; "
        f"write {spelling} with one of {', '.join(map(str, loaded))}"
    )


def _load(location: str | Path, function: str, *args: Any, **kwargs: Any) -> Any:
    import datasets

    try:
        return getattr(datasets, function)(*args, **kwargs)
    except Exception as error:  # the hub client, the network and each builder have their own
        cause = "cannot be loaded"
        if _is_bare_hub_name(location):
            cause = "no such file or folder, and it cannot be loaded from the hub"
        raise RelitError(f"{location}: {cause}: {one_line(error)}") from error
