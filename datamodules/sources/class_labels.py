"""The `ClassLabel` columns of `datasets`, which hold a class's number, or -1 for none."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa


class Unlabelled(int):
    """The -1 of a `ClassLabel` column. In any other column, -1 may well be a class."""


class NamedClass(int):
    """A class's number that knows its name."""

    name: str


def class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The names of each such column's classes. `datasets` stores them in a schema's metadata."""
    with suppress(KeyError, TypeError, AttributeError, ValueError):  # Other writers store none.
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            column: list(map(str, feature["names"]))
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    return {}


def with_class_names(row: Any, columns: Mapping[str, list[str]]) -> Any:
    """Mark the row's values in these columns. They stay numbers, for tasks that take those."""
    for column, names in columns.items():
        if (number := row.get(column)) == -1:
            row[column] = Unlabelled(-1)
        elif isinstance(number, int) and 0 <= number < len(names):
            row[column] = NamedClass(number)
            row[column].name = names[number]
    return row
