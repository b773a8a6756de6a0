"""Checking records as they are read, and the fields that several tasks share."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from numbers import Integral
from typing import Any

import pyarrow as pa

from relit.runtime.errors import RelitError
from relit.runtime.seeds import derive, digest

from ..sources import limits
from .cache import Part

PART_SIZE = 10_000
# Beside a task's own columns: where the record came from, and what it is split by.
BOOKKEEPING = pa.schema({"origin": pa.string(), "group": pa.uint64()})


class Skipped(RelitError):
    """Raised by `parse_record` for a record to leave out. Each is named, and all are counted."""

    def __init__(self, counted_as: str, cause: str) -> None:
        super().__init__(counted_as, cause)
        self.counted_as, self.cause = counted_as, cause

    def __str__(self) -> str:
        return self.cause


def required(record: Mapping[str, Any], name: str) -> Any:
    if record.get(name) is None:
        present = ", ".join(str(key) for key in record if record[key] is not None) or "none"
        raise RelitError(
            f"the field {name!r} is missing (it has: {present}); `columns` can rename a field"
        )
    return record[name]


def as_text(value: Any, name: str, allow_blank: bool = False) -> str:
    """`value` as text. Whole numbers pass, as JSON writers leave ids and years unquoted."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        raise RelitError(f"{name} must be text, not {value!r:.60}")
    if len(value) > limits.RECORD:
        raise limits.too_long(name, limits.RECORD)
    if not allow_blank and not value.strip():
        raise RelitError(f"{name} is empty")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise RelitError(f"{name} has half a surrogate pair at character {error.start}") from None
    return str(value)


def text_field(record: Mapping[str, Any], name: str, allow_blank: bool = False) -> str:
    return as_text(required(record, name), f"the field {name!r}", allow_blank)


def list_from_cell(value: Any) -> Any:
    """A table holds a list as JSON. Anything else comes back as it is, for the caller to check."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def checked(
    records: Iterable[tuple[str, dict[str, Any]]],
    parse: Callable[[dict[str, Any]], dict[str, Any] | None],
    unique: str | None,
    group_by: str | None,
) -> Iterator[dict[str, Any] | Skipped | None]:
    """Parse each record, naming its origin in any error. None stands for a blank record."""
    first_seen: dict[Any, str] = {}
    for origin, record in records:
        try:
            row = parse(record)
        except Skipped as skipped:
            yield Skipped(skipped.counted_as, f"{origin}: {skipped}")
            continue
        except RelitError as error:
            raise RelitError(f"{origin}: {error}") from None
        if row is not None:
            if unique is not None:
                if row[unique] in first_seen:
                    raise RelitError(
                        f"{origin}: duplicate {unique} {row[unique]!r}, "
                        f"first used at {first_seen[row[unique]]}"
                    )
                first_seen[row[unique]] = origin
            row = row | {"origin": origin, "group": derive(row[group_by]) if group_by else 0}
        yield row


def with_bookkeeping(schema: pa.Schema | None) -> pa.Schema | None:
    return None if schema is None else pa.schema([*schema, *BOOKKEEPING])


def in_parts(
    rows: Iterator[dict[str, Any] | Skipped | None], label: str
) -> Iterator[Callable[[], Part]]:
    any_kept, skipped = False, None
    while chunk := list(islice(rows, PART_SIZE)):
        any_kept |= any(isinstance(row, dict) for row in chunk)
        skipped = skipped or next((row for row in chunk if isinstance(row, Skipped)), None)
        yield partial(_part, chunk)
    if not any_kept:
        why = f"; {skipped.counted_as}, such as {skipped}" if skipped else ""
        raise RelitError(f"{label} has no records{why}")


def kept(chunk: list[dict[str, Any] | Skipped | None]) -> Part:
    """The rows that `checked` gave, and counts of the records that gave none."""
    part = Part([row for row in chunk if isinstance(row, dict)])
    part.notes["blank records were skipped"] = chunk.count(None)
    for row in chunk:
        if isinstance(row, Skipped):
            part.notes.update([row.counted_as, f"skipped {row}"])
    return part


def _part(chunk: list[dict[str, Any] | Skipped | None]) -> Part:
    part = kept(chunk)
    # The origin is left out so that data may move between restarts, and a classifier's
    # `record_id` because it is only copied to the predictions.
    rows = ({k: v for k, v in row.items() if k != "record_id"} for row in part.rows)
    part.fingerprint = digest([row | {"origin": None} for row in rows])
    return part
