"""Whatever a user gives as `train`, `val`, `test` or `predict`, as a stream of records."""

import hashlib
import pickle
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol, TypeGuard

from relit.runtime.errors import RelitError

from .files import (
    find_files,
    format_suffix,
    is_url,
    list_files,
    matches_local_path,
    one_line,
    read_lines,
)
from .formats import SUFFIXES, Records, read_file
from .hub import has_hub_prefix, load_named_dataset
from .mds import MDSFile, find_data, signatures
from .tables import fold

__all__ = ["Source", "find_files", "read_lines", "read_records", "source_signature"]


class Table(Protocol):
    """A `datasets.Dataset` or a `pandas.DataFrame`, named without importing either."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def __len__(self) -> int: ...


# Path comes last because jsonargparse would write any value tried against it as a string.
Source = str | Sequence[Any] | Table | Path


def read_records(
    source: Source,
    *,
    fields: Collection[str],
    columns: Mapping[str, str] | None = None,
    name: str = "data",
    optional: Collection[str] = (),
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Lazily yield (origin, record), where an error about the record starts with the origin.

    Args:
        source: A file, folder, glob, URL or hub data set, or a list of those, read in the list's
            order; a list of dicts or of texts; a `datasets.Dataset`; or a DataFrame.
        fields: The names that the task knows. Columns match them whatever their case and
            surrounding spaces. Other columns pass through; missing fields are the task's to report.
        columns: Maps a field to its name in the data, as in {"context": "passage"}.
        name: "train", "val", "test" or "predict". It starts the origin of a record in memory,
            and chooses a hub data set's split.
        optional: Fields that may be absent although `columns` maps them, such as the labels of
            data to predict.
    """
    naming = Naming(fields, columns, optional)
    for piece in find_pieces(source, naming.wanted, name):
        records = (
            read_file(piece, list(naming.wanted.values()))
            if isinstance(piece, str)
            else piece.records()
        )
        for origin, raw in records:
            yield origin, naming.record(origin, raw)


class Naming:
    """Gives a source's records the task's field names. The arguments are `read_records`'s."""

    def __init__(
        self, fields: Collection[str], columns: Mapping[str, str] | None, optional: Collection[str]
    ) -> None:
        columns = dict(columns or {})
        for field in columns:
            if field not in fields:
                raise RelitError(
                    f"columns: {field!r} is not one of the fields {', '.join(fields)}; "
                    "write each entry as field: name in your data"
                )
        self.wanted = {field: columns.get(field, field) for field in fields}
        self._required = frozenset(columns).difference(optional)
        # Records nearly always share their keys, so the matching is done once.
        self._keys: tuple[Any, ...] | None = None
        self._renaming: dict[Any, Any] = {}

    def record(self, origin: str, raw: Any) -> dict[str, Any]:
        if isinstance(raw, str) and "text" in self.wanted:
            record = {"text": raw}
        elif isinstance(raw, Mapping):
            if (keys := tuple(raw)) != self._keys:
                try:
                    self._renaming = _match_columns(keys, self.wanted, self._required)
                except RelitError as error:
                    raise RelitError(f"{origin}: {error}") from None
                self._keys = keys
            record = {new: raw[old] for new, old in self._renaming.items()}
        else:
            raise RelitError(
                f"{origin}: expected a record with the fields {', '.join(self.wanted)}, "
                f"not {raw!r:.60}"
            )
        _check_characters(origin, record, self.wanted)
        return record


@dataclass(frozen=True)
class Items:
    """Records that are in memory, or in a `datasets.Dataset`."""

    name: str
    items: Any

    def records(self) -> Records:
        for number, item in enumerate(self.items, 1):
            yield f"{self.name}, item {number}", item


def source_signature(
    source: Source, suffixes: Collection[str] | None = None, name: str = "data"
) -> str:
    """Return a cache key that changes whenever the source's content may have.

    Args:
        source: As for `read_records`.
        suffixes: The files that count in a folder or glob; by default, all of them.
        name: As for `read_records`.
    """
    locations = _locations(source)
    parts: Iterable[Any]
    if locations is not None:
        parts = (part for each in locations for part in _location_signature(each, suffixes, name))
    elif _is_instance(source, "datasets", "Dataset"):
        parts = [_fingerprint(source)]
    else:
        parts = _in_memory(source, name).items
    digest = hashlib.sha256()
    pickler = _ContentPickler(SimpleNamespace(write=digest.update), protocol=4)
    pickler.fast = True  # no memo, so equal values hash alike whether or not they are one object
    for part in parts:
        try:
            pickler.dump(part)
        except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
            raise RelitError(f"{name}: records must be plain data: {one_line(error)}") from error
    return digest.hexdigest()[:32]


class _ContentPickler(pickle.Pickler):
    """Serialises records for hashing only; nothing is ever unpickled."""

    def reducer_override(self, value: Any) -> Any:
        if _is_instance(value, "torch", "Tensor"):  # its own pickle holds a memory address
            return tuple, ((str(value.dtype), value.tolist()),)
        return NotImplemented


def _location_signature(
    location: str | Path, suffixes: Collection[str] | None, name: str
) -> list[str]:
    if (dataset := load_named_dataset(location, name)) is not None:
        return [str(location), _fingerprint(dataset)]
    return signatures(location, suffixes)


def _fingerprint(dataset: Any) -> str:
    return dataset._fingerprint


def _locations(source: Source) -> list[str | Path] | None:
    """Return the places that the source names, or None if it holds the records itself."""
    if isinstance(source, str | Path):
        return [source]
    if not _is_list_of(source, str | Path):
        return None
    if any(isinstance(item, Path) for item in source) or all(map(_is_location, source)):
        return list(source)
    return None


def _is_list_of(source: Source, kind: Any) -> TypeGuard[Sequence[Any]]:
    return isinstance(source, Sequence) and all(isinstance(item, kind) for item in source)


def _is_location(text: str) -> bool:
    # A mistyped file name must give an error, and not turn its list into training text.
    looks_like_one = text.split() == [text] and (
        is_url(text) or has_hub_prefix(text) or format_suffix(text) in SUFFIXES
    )
    return looks_like_one or matches_local_path(text)


def find_pieces(
    source: Source, wanted: Mapping[str, str], name: str
) -> Iterator[str | MDSFile | Items]:
    """The files, MDS shards and data sets that make up a source, in order."""
    locations = _locations(source)
    if locations is None:
        if "text" not in wanted and _is_list_of(source, str):
            for item in source:  # these can only be paths, so name the one that is missing
                if not _is_location(item):
                    list_files(item, None)
        yield _in_memory(source, name)
        return
    suffixes = [suffix for suffix in SUFFIXES if suffix != ".txt" or "text" in wanted]
    for location in locations:
        if (dataset := load_named_dataset(location, name)) is not None:
            yield _in_memory(dataset, str(location))
        else:
            yield from find_data(location, suffixes)


def _in_memory(source: Any, name: str) -> Items:
    if _is_instance(source, "datasets", "Dataset"):
        # A torch or NumPy format only changes the types, but a transform changes the content.
        items = source if source.format["type"] == "custom" else source.with_format(None)
    elif _is_instance(source, "pandas", "DataFrame"):
        items = list(_frame_rows(source, name))
    elif isinstance(source, Sequence):
        items = source
    else:
        raise RelitError(
            f"{name}: cannot read a {type(source).__name__}; give a path, a URL, a hub name, "
            "a list, a DataFrame or one datasets.Dataset"
        )
    return Items(name, items)


def _frame_rows(frame: Any, name: str) -> Iterator[dict[Any, Any]]:
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise RelitError(f"{name}: two columns are named {repeated!r}; rename one")
    keys = list(frame.columns)
    # pandas marks a missing cell as NaN, NaT or NA, where every other source gives None.
    for row in frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None):
        yield dict(zip(keys, row, strict=True))


def _match_columns(
    keys: tuple[Any, ...], wanted: Mapping[str, str], required: Collection[str]
) -> dict[Any, Any]:
    """Map each key of the renamed record to the key that it has in the data."""
    matched = {}
    for field, column in wanted.items():
        found = [column] if column in keys else [key for key in keys if fold(key) == fold(column)]
        if len(found) > 1:
            raise RelitError(f"{found} could each be {field!r}; choose one in `columns`")
        if found:
            matched[field] = found[0]
        elif field in required:
            raise RelitError(
                f"`columns` takes {field!r} from {column!r}, but the record has only {list(keys)}"
            )
    others = {key: key for key in keys if key not in wanted and key not in matched.values()}
    return matched | others


def _check_characters(origin: str, record: Mapping[str, Any], fields: Collection[str]) -> None:
    """Refuse half of a surrogate pair, which JSON can spell but no tokenizer or file accepts."""
    for field in fields:
        value = record.get(field)
        if isinstance(value, str) and not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError as error:
                raise RelitError(
                    f"{origin}: {field!r} holds half a character, {value[error.start]!a}, "
                    f"at offset {error.start}; remove it"
                ) from error


def _is_instance(value: object, module: str, class_name: str) -> bool:
    """`isinstance` without the import: whoever made such a value has loaded the module."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))
