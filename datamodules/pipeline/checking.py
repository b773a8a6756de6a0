"""Checking records as they are read, and the fields that several tasks share."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any

import pyarrow as pa

from relit.runtime.errors import RelitError, printable
from relit.runtime.seeds import derive

from ..sources import limits
from ..sources.class_labels import Unlabelled
from ..sources.faults import BadRecord, blamed_on

# These stand beside a task's own columns: where the record came from, and what it is split by.
BOOKKEEPING = pa.schema({"origin": pa.string(), "group": pa.uint64()})


class Skipped(RelitError):
    """Raised by `parse_record` to leave a record out. All are counted, and any cause is shown."""

    def __init__(self, counted_as: str, cause: str = "") -> None:
        super().__init__(counted_as, cause)
        self.counted_as, self.cause = counted_as, cause

    def __str__(self) -> str:
        return self.cause


Row = dict[str, Any]
# This is what becomes of a record. None stands for a blank one.
Outcome = Row | BadRecord | Skipped | None
Encode = Callable[[list[Row], str, Counter[str]], Iterable[Row]]


def required(record: Mapping[str, Any], name: str) -> Any:
    if (value := record.get(name)) is None:
        present = ", ".join(str(key) for key in record if record[key] is not None) or "none"
        raise RelitError(
            f"the field {name!r} is missing (it has: {present}); `columns` can rename a field"
        )
    if isinstance(value, Unlabelled):
        raise Skipped("records without a label, which a ClassLabel marks with -1, were skipped")
    return value


def is_blank(record: Mapping[str, Any], fields: Iterable[str]) -> bool:
    """Whether the record has some of the `fields`, and all its values are null or blank."""
    return any(name in record for name in fields) and all(
        value is None or (isinstance(value, str) and not value.strip()) for value in record.values()
    )


def as_text(value: Any, name: str, allow_blank: bool = False) -> str:
    """`value` as text. Whole numbers pass, as JSON writers leave ids and years unquoted."""
    if not isinstance(value, str):
        if isinstance(value, Integral) and not isinstance(value, bool):
            return str(value)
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
    if allow_blank and record.get(name, "") is None:  # pandas saves an empty text as null.
        return ""
    return as_text(required(record, name), f"the field {name!r}", allow_blank)


def list_from_cell(value: Any) -> Any:
    """A table holds a list as JSON. Anything else comes back as it is, for the caller to check."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def checked(
    records: Iterable[tuple[str, Row | BadRecord]],
    parse: Callable[[Row], Row | None],
    unique: str | None,
    group_by: str | None,
) -> Iterator[Outcome]:
    """Parse each record. One that `parse` refuses, or that repeats a `unique` value, is bad."""
    first_seen: dict[Any, str] = {}
    for number, (origin, record) in enumerate(records):
        try:
            row: Outcome = record if isinstance(record, BadRecord) else parse(record)
        except Skipped as skipped:
            row = Skipped(skipped.counted_as, skipped.cause and f"{origin}: {skipped}")
        except RelitError as error:
            row = blamed_on(origin, error)
        if row is None or isinstance(row, RelitError):
            yield row
            continue
        row = with_number(row, unique, number)
        if unique is not None and row[unique] in first_seen:
            earlier = first_seen[row[unique]]
            yield BadRecord(origin, f"duplicate {unique} {row[unique]!r}, first used at {earlier}")
        else:
            if unique is not None:
                first_seen[row[unique]] = origin
            group = derive(row[group_by]) if group_by else 0
            yield row | {"origin": printable(origin), "group": group}


def with_number(row: Row, unique: str | None, number: int) -> Row:
    """A record that has no id goes by its number in the source, from 0."""
    return row | {unique: str(number)} if unique is not None and row[unique] is None else row


def count_skipped(outcome: Skipped | None, notes: Counter[str]) -> None:
    notes["blank records were skipped" if outcome is None else outcome.counted_as] += 1
    if outcome is not None and outcome.cause:
        notes[f"skipped {outcome}"] += 1


def encoded_alone(
    encode: Encode, record: Row, split: str, notes: Counter[str]
) -> list[Row] | BadRecord:
    """A record's examples. A bad record leaves nothing in `notes`."""
    own: Counter[str] = Counter()
    try:
        examples = list(encode([record], split, own))
    except RelitError as error:
        return blamed_on(record["origin"], error)
    notes.update(own)
    return examples


def with_bookkeeping(schema: pa.Schema | None) -> pa.Schema | None:
    return None if schema is None else pa.schema([*schema, *BOOKKEEPING])
