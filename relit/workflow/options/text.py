"""A config's quoted strings stay text, in free-form mappings and when it is written out again."""

from typing import Any

import jsonargparse
from jsonargparse import _typehints

from relit.experiments.settings import as_yaml

_adapt = _typehints.adapt_typehints


def keep_strings_as_text() -> None:
    _typehints.adapt_typehints = _adapt_unless_text  # type: ignore[assignment]
    jsonargparse.set_dumper("yaml", as_yaml)


def _adapt_unless_text(value: Any, hint: Any, *args: Any, **kwargs: Any) -> Any:
    """jsonargparse reads each string under `Any` as YAML, so '###' is null and 'Q: A' a mapping.

    Only an option's whole value needs that, as the 4 of `--model.generation.num_beams=4` does.
    """
    given = kwargs.get("orig_val")
    whole = given.val if isinstance(given, _typehints.NestedArg) else given
    if hint is Any and isinstance(value, str) and value is not whole:
        return value
    adapted = _adapt(value, hint, *args, **kwargs)
    if hint == dict[str, Any] and isinstance(adapted, dict):
        # These hold a library's arguments, where configs may quote a number, as in num_beams: "4".
        return {name: _number_or_same(one) for name, one in adapted.items()}
    return adapted


def _number_or_same(value: Any) -> Any:
    read = _adapt(value, Any) if isinstance(value, str) else value
    return read if isinstance(read, int | float) else value  # True and False are ints.
