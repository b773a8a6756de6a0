"""Data sets that the `datasets` library loads: "hf:NAME[:CONFIG][:SPLIT]" or "owner/name"."""

import os
import re
from typing import Any

from relit._errors import RelitError
from relit.datamodules._files import one_line

# A name that ends like a file (".json", but not ".1" as in "v0.1") is a mistyped path.
_BARE_NAME = re.compile(r"\w[\w.-]*/(?!.*\.[A-Za-z]\w*$)\w[\w.-]*", re.ASCII)
_IMPLIED_SPLITS = {
    "val": ("validation", "valid", "val", "dev"),
    "test": ("test",),
    "predict": ("test",),
}


def has_hub_prefix(location: object) -> bool:
    # "hf://" is fsspec's URL for single files on the hub.
    return isinstance(location, str) and re.match(r"hf:(?!//)", location) is not None


def is_bare_hub_name(location: object) -> bool:
    """Whether this is "owner/name", with nothing called "owner" in the working directory."""
    return (
        isinstance(location, str)
        and _BARE_NAME.fullmatch(location) is not None
        and not os.path.lexists(location.partition("/")[0])
    )


def load_hub_split(location: str, name: str) -> Any:
    """Load the split that `location` states, or else the one that `name` implies."""
    # A colon inside brackets belongs to a slice, as in "train[:100]".
    path, *options = re.split(r":(?![^\[]*\])", location.removeprefix("hf:"))
    if not path or len(options) > 2:
        raise RelitError(f"{location}: write hf:NAME, hf:NAME:SPLIT or hf:NAME:CONFIG:SPLIT")
    config, split = ["", "", *options][-2:]

    import datasets

    try:
        loaded = datasets.load_dataset(path, config or None, split=split or None)
    except Exception as error:  # the hub client, the network and each builder have their own
        cause = "cannot be loaded"
        if not has_hub_prefix(location):
            cause = "no such file or folder, and it cannot be loaded from the hub"
        raise RelitError(f"{location}: {cause}: {one_line(error)}") from error
    if split:
        return loaded
    implied = _IMPLIED_SPLITS.get(name, ("train",))
    for candidate in implied:
        if candidate in loaded:
            return loaded[candidate]
    spelling = ":".join(filter(None, ["hf", path, config, "SPLIT"]))
    raise RelitError(
        f"{location}: has no {implied[0]!r} split; "
        f"write {spelling} with one of {', '.join(map(str, loaded))}"
    )
