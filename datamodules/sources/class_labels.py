"""The `ClassLabel` columns of `datasets`, which hold a class's number, or -1 for none."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import pyarrow as pa


class Unlabelled(int):
    """The -1 of a `ClassLabel` column. In any other column, -1 may well be a class."""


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


def marking_unlabelled(row: Any, columns: Collection[str]) -> Any:
    for column in columns:
        if row.get(column) == -1:
            row[column] = Unlabelled(-1)
    return row
