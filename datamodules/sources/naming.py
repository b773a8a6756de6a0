"""From a record under the data's own column names to one under the task's field names."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal

import numpy as np

from relit.runtime.errors import RelitError

from .faults import BadRecord
from .files import is_url

# A column is given by its name or, in a table with no header, by its number from 0.
Column = str | int
Columns = Mapping[str, Column | list[Column]]
Quoting = Literal["csv", "none"]

_BETWEEN_JOINED_COLUMNS = "\n\n"


def fold(column: object) -> str:
    """Return the form in which column names are compared: "Answer Start" is answer_start."""
    return "_".join(str(column).casefold().replace("-", " ").split())


@dataclass(frozen=True)
class ReadOptions:
    """What a task and its user say about the records of a source.

    Attributes:
        fields: The names that the task knows. Columns match them whatever their case and
            surrounding spaces. Other columns pass through; missing fields are the task's to report.
        columns: Maps a field to its column in the data, or to several.
        quoting: Whether a table's double quotes enclose cells; by default the file decides.
        optional: Fields that may be absent although `columns` maps them, such as the labels of
            data to predict.
        list_fields: Fields that keep several columns as a list. Other fields join them.
        path_fields: Fields that may name a file, relative to the file that holds the record.
    """

    fields: Collection[str]
    columns: Columns = field(default_factory=dict)
    quoting: Quoting | None = None
    optional: Collection[str] = ()
    list_fields: Collection[str] = ()
    path_fields: Collection[str] = ()

    def __post_init__(self) -> None:
        if self.quoting not in (None, "csv", "none"):
            raise RelitError(f"quoting is csv or none, not {self.quoting!r}")
        for name in self.columns:
            if name not in self.fields:
                raise RelitError(
                    f"columns: {name!r} is not one of the fields {', '.join(self.fields)}; "
                    "write each entry as field: name in your data"
                )
            given = self.columns_of(name)
            if not given or not all(isinstance(c, str) or _is_number(c) for c in given):
                raise RelitError(
                    f"columns: {name!r} takes a name, a number from 0 or a list of those, "
                    f"not {self.columns[name]!r}"
                )
        if len({_is_number(c) for name in self.columns for c in self.columns_of(name)}) > 1:
            raise RelitError(
                "columns mixes names and numbers; give names for a table with a header, "
                "or numbers from 0 for one without"
            )

    def columns_of(self, name: str) -> list[Any]:
        given = self.columns.get(name, name)
        return list(given) if isinstance(given, list | tuple) else [given]

    @property
    def expected(self) -> list[str]:
        """The column names by which a header or a record is recognised."""
        return [str(column) for name in self.fields for column in self.columns_of(name)]

    @property
    def required(self) -> list[str]:
        return [name for name in self.columns if name not in self.optional]

    @property
    def numbered(self) -> bool:
        """Whether `columns` gives numbers, which says that tables have no header."""
        return any(_is_number(self.columns_of(name)[0]) for name in self.columns)


class Naming:
    """Gives a source's records the task's field names."""

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self._numbered = options.numbered
        # Records nearly always share their keys, so the matching is done once.
        self._keys: tuple[Any, ...] | None = None
        self._matched: dict[Any, list[Any]] = {}

    def record(self, origin: str, raw: Any, path: str | None = None) -> dict[str, Any] | BadRecord:
        """`raw` is what a reader gave, and `path` is the file that it read, if any."""
        if isinstance(raw, BadRecord):
            return raw
        try:
            record = self._renamed(raw)
        except RelitError as error:
            return BadRecord(origin, str(error))
        if path is not None:
            for name in self.options.path_fields:
                if name in record:
                    record[name] = _beside(path, record[name])
        return record

    def _renamed(self, raw: Any) -> dict[str, Any]:
        fields = self.options.fields
        record: dict[str, Any]
        if self._numbered and isinstance(raw, list | tuple):
            raw = dict(enumerate(raw))
        if isinstance(raw, str) and "text" in fields:
            record = {"text": raw}
        elif type(raw) is dict or isinstance(raw, Mapping):  # The first test is far quicker.
            if (keys := tuple(raw)) != self._keys:
                self._matched, self._keys = match_columns(keys, self.options), keys
            record = {
                name: raw[keys[0]] if len(keys) == 1 else self._combined(name, keys, raw)
                for name, keys in self._matched.items()
            }
        else:
            raise RelitError(
                f"expected a record with the fields {', '.join(fields)}, not {raw!r:.60}"
            )
        for name in fields:
            if isinstance(value := record.get(name), str) and not value.isascii():
                _check_characters(name, value)
        return record

    def _combined(self, name: str, keys: list[Any], raw: Mapping[Any, Any]) -> str | list[str]:
        texts = []
        for key in keys:
            is_list = isinstance(raw[key], list | tuple | np.ndarray)
            for value in raw[key] if is_list else [raw[key]]:
                if value is not None and not isinstance(value, str | Real):
                    raise RelitError(f"the column {key!r} must be text, not {value!r:.60}")
                if value is not None and str(value).strip():
                    texts.append(str(value))
        return texts if name in self.options.list_fields else _BETWEEN_JOINED_COLUMNS.join(texts)


def match_columns(keys: tuple[Any, ...], options: ReadOptions) -> dict[Any, list[Any]]:
    """Map each key of the renamed record to the keys that it has in the data."""
    matched: dict[Any, list[Any]] = {}
    for name in options.fields:
        for column in options.columns_of(name):
            found = [column] if column in keys else [k for k in keys if fold(k) == fold(column)]
            if len(found) > 1:
                raise RelitError(f"{found} could each be {name!r}; choose one in `columns`")
            if found:
                matched.setdefault(name, []).extend(found)
            elif name in options.required:
                raise RelitError(
                    f"`columns` takes {name!r} from {column!r}, but the record has only "
                    f"{list(keys)}"
                )
    taken = {key for found in matched.values() for key in found}
    return matched | {key: [key] for key in keys if key not in options.fields and key not in taken}


def _is_number(column: object) -> bool:
    return type(column) is int and column >= 0


def _beside(path: str, value: Any) -> Any:
    """Resolve a relative name from the folder of `path`, or else from the working directory."""
    if isinstance(value, Mapping) and not value.get("bytes"):  # This is datasets' {bytes, path}.
        return {**value, "path": _beside(path, value.get("path"))}
    if not isinstance(value, str) or not value or is_url(value) or value.startswith(("/", "~")):
        return value
    folder = path.partition("?")[0].rpartition("/") if is_url(path) else path.rpartition("/")
    beside = folder[0] + folder[1] + value
    return value if os.path.lexists(value) and not os.path.lexists(beside) else beside


def _check_characters(name: str, text: str) -> None:
    """Refuse half of a surrogate pair, which JSON can spell but no tokenizer or file accepts."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RelitError(
            f"{name!r} holds half a character, {text[error.start]!a}, at offset {error.start}; "
            "remove it"
        ) from None
