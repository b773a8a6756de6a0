"""What relit stores is plain data under a format version, and can be compared on a restart."""

import json
from collections.abc import Mapping, MutableMapping
from pathlib import PurePath
from typing import Any

from relit.run.revisions import adds_a_commit
from relit.runtime.errors import RelitError

FORMAT_VERSION = 3
_FORMAT_KEY = "relit_format"
# A checkpoint's one dict of what the data decided about the model.
DATA_KEY = "relit_data"
# Format 1 kept a vocabulary that the data built among the weights too, as JSON in a byte tensor.
OLD_VOCABULARY = "built_vocabulary"
# Settings whose keys the user chooses, such as those of a config given as `pretrained`.
_USERS_MAPPINGS = ("model.", "data.columns", "data.mixture")


def stamp(stored: MutableMapping[str, Any]) -> None:
    stored[_FORMAT_KEY] = FORMAT_VERSION


def check_format(stored: Mapping[str, Any], what: object) -> None:
    version = stored.get(_FORMAT_KEY, FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise RelitError(
            f"{what} has format {version}, and this relit reads up to {FORMAT_VERSION}; "
            "upgrade relit"
        )


def upgrade(checkpoint: MutableMapping[str, Any]) -> None:
    """Bring a loaded checkpoint to the present format. One that has it stays as it is."""
    if "relit_blueprint" in checkpoint and DATA_KEY not in checkpoint:
        config = json.loads(checkpoint["relit_blueprint"]["config"] or "{}") | dict(checkpoint)
        names = ("relit_window_size", "relit_pair_format", "rendering", "label_set")
        checkpoint[DATA_KEY] = {name: config[name] for name in names if name in config}
        checkpoint["state_dict"].pop(OLD_VOCABULARY, None)
    data = checkpoint.get("relit_resume", {}).get("settings", {}).get("data", {})
    if "parsing" in data:  # It was a stream's one option of these two, whichever its task had.
        data |= dict.fromkeys(("languages", "token_dtype"), data.pop("parsing"))


def plain(value: Any) -> Any:
    """`value` as JSON types. Any other object is replaced by its name in angle brackets."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, PurePath | str):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if getattr(value, "shape", None) == ():  # A NumPy or torch scalar.
        return value.item()
    return f"<{getattr(value, '__qualname__', type(value).__qualname__)}>"


def has_object(value: Any) -> bool:
    """Whether `plain` loses any of `value`."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(has_object, value.values() if isinstance(value, Mapping) else value))
    return isinstance(plain(value), str) and not isinstance(value, PurePath | str)


def differences(before: Any, now: Any, name: str = "") -> list[str]:
    """One phrase per changed value. An option that only one side knows of is no change."""
    if not (isinstance(before, Mapping) and isinstance(now, Mapping)):
        is_same = before == now or adds_a_commit(before, now)
        return [] if is_same else [f"{name} was {before!r} and is now {now!r}"]
    if name.startswith(_USERS_MAPPINGS):
        unset = dict.fromkeys([*before, *now], "unset")
        before, now = {**unset, **before}, {**unset, **now}
    return [
        phrase
        for key in before
        if key in now
        for phrase in differences(before[key], now[key], f"{name}.{key}" if name else key)
    ]


def refuse_changes(changes: list[str], run: object) -> None:
    if changes:
        shown = "; ".join(changes[:6]) + (f"; and {len(changes) - 6} more" if changes[6:] else "")
        raise RelitError(
            f"{run} holds a different run: {shown}. "
            "Undo the change, choose another trainer.default_root_dir, or add --start_over"
        )
