"""Rows as Arrow columns, of given types or of inferred ones."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from relit.runtime.errors import RelitError


def as_table(rows: list[dict[str, Any]], schema: pa.Schema | None) -> pa.Table:
    """With no schema, any row may bring a column, and its type is inferred."""
    if schema is not None:
        return pa.Table.from_pylist(rows, schema)
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        kind = pa.uint64() if name == "group" else None
        with _inferring(f"the values of {name!r}", partial(_odd_one, rows, name)):
            columns[name] = pa.array([row.get(name) for row in rows], kind)
    return pa.table(columns)


def unified(parts: list[Any]) -> list[Any]:
    """Parts whose types were inferred apart, as one type: whole numbers may turn out as floats."""
    parts = [part for part in parts if len(part)] or parts[:1]
    with _inferring("early and late records"):
        schema = pa.unify_schemas([part.schema for part in parts], promote_options="permissive")
        own = (pa.schema([schema.field(name) for name in part.column_names]) for part in parts)
        return [p if p.schema == s else p.cast(s) for p, s in zip(parts, own, strict=True)]


@contextmanager
def _inferring(what: str, place: Callable[[], str] = str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OverflowError) as error:
        raise RelitError(
            f"{place()}{what} cannot be stored under one type ({error}); have parse_record and "
            "encode_records give numbers, text, or lists or dicts of them, each of one type, and "
            "raise RelitError for a bad record"
        ) from error


def _odd_one(rows: list[dict[str, Any]], name: str) -> str:
    """The place of the first record whose value has the rarest type, to start a message with."""
    origins = defaultdict(list)
    for row in rows:
        try:
            kind = pa.array([row.get(name)]).type
        except (pa.ArrowException, OverflowError):
            origins = defaultdict(list, {None: [row.get("origin")]})
            break
        if "null" not in str(kind):  # A missing value or an empty list fits any type.
            origins[kind].append(row.get("origin"))
    origin = min(origins.values(), key=len, default=[None])[0]
    return f"{origin}: " if origin else ""
