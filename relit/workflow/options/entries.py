"""Options such as `--data.val.news=a.tsv`, which set one entry of a mapping.

jsonargparse does this only for an option typed as a mapping, and a source may be of any type.
"""

from typing import Any

from jsonargparse import Namespace
from jsonargparse._util import NestedArg


def set_entries(parsed: Namespace, before: dict[str, Any]) -> Namespace:
    """Join each entry that jsonargparse has left open to what its option held `before`."""
    for option, value in list(parsed.items()):
        if isinstance(value, NestedArg):
            parsed[option] = _with_entry(before.get(option), value.key, value.val)
    return parsed


def _with_entry(earlier: Any, path: str, value: Any) -> dict[str, Any]:
    entries = earlier if isinstance(earlier, dict) else {}
    key, _, rest = path.partition(".")
    return entries | {key: _with_entry(entries.get(key), rest, value) if rest else value}
