"""Whatever a user gives as `train`, `val`, `test` or `predict`, as a stream of records."""

import hashlib
import pickle
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol, TypeGuard

from relit.runtime.errors import RelitError

from . import parquet
from .class_labels import class_names, with_class_names
from .faults import BadRecord
from .files import find_files, format_suffix, is_url, list_files, matches_local_path, one_line
from .formats import SUFFIXES, Records, read_file
from .hub import has_hub_prefix, load_named_dataset
from .mds import MDSFile, find_data, signatures
from .naming import Columns, Naming, ReadOptions, match_columns

__all__ = ["Source", "find_files", "read_records", "source_signature"]


class InMemoryTable(Protocol):
    """A `datasets.Dataset` or a `pandas.DataFrame`, named without importing either."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def __len__(self) -> int: ...


# Path comes last because jsonargparse would write any value tried against it as a string.
Source = str | Sequence[Any] | InMemoryTable | Path


def read_source(source: Source, options: ReadOptions, name: str) -> Records:
    """Lazily yield (origin, record), with a `BadRecord` in the place of each unreadable one.

    Args:
        source: A file, folder, glob, URL or hub data set, or a list of those, read in the list's
            order; a list of dicts or of texts; a `datasets.Dataset`; or a DataFrame.
        options: The task's fields, and how the data holds them.
        name: "train", "val", "test", "predict" or a named set's key. It starts the origin of a
            record in memory, and chooses a hub data set's split.
    """
    naming = Naming(options)
    path: str | None
    for piece in find_pieces(source, options, name):
        if isinstance(piece, str):
            path, records = piece, read_file(piece, options)
        else:
            path, records = piece.path, piece.records()
        for origin, raw in records:
            yield origin, naming.record(origin, raw, path)


def read_records(
    source: Source,
    *,
    fields: Collection[str],
    columns: Columns | None = None,
    name: str = "data",
    **options: Any,
) -> Iterator[tuple[str, dict[str, Any]]]:
    """As `read_source`, but a bad record is raised. The keywords are those of `ReadOptions`."""
    for origin, record in read_source(source, ReadOptions(fields, columns or {}, **options), name):
        if isinstance(record, BadRecord):
            raise record
        yield origin, record


def source_class_names(source: Source, options: ReadOptions, field: str, name: str) -> list[str]:
    """The classes that a `ClassLabel` column names for `field`, in the source's first file."""
    piece = next(find_pieces(source, options, name), None)
    columns: dict[str, list[str]] = {}
    if isinstance(piece, Items):
        columns = piece.class_names
    elif isinstance(piece, str) and format_suffix(piece) == ".parquet":
        columns = class_names(parquet.read_schema(piece))
    wanted = ReadOptions([field], {field: options.columns.get(field, field)}, optional=[field])
    found = match_columns(tuple(columns), wanted).get(field)
    return columns[found[0]] if found else []


@dataclass(frozen=True)
class Items:
    """Records that are in memory, or in a `datasets.Dataset`."""

    name: str
    items: Any
    class_names: dict[str, list[str]]
    path = None

    def records(self) -> Records:
        for row, item in enumerate(self.items):
            yield self._with_origin(row, item)

    def record(self, row: int) -> tuple[str, Any]:
        return self._with_origin(row, self.items[row])

    def _with_origin(self, row: int, item: Any) -> tuple[str, Any]:
        return f"{self.name}, item {row + 1}", with_class_names(item, self.class_names)


def source_signature(
    source: Source, suffixes: Collection[str] | None = None, name: str = "data"
) -> str:
    """Return a cache key that changes whenever the source's content may have.

    Args:
        source: As for `read_source`.
        suffixes: The files that count in a folder or glob; by default, all of them.
        name: As for `read_source`.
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
    pickler.fast = True  # With no memo, equal values hash alike whether or not they are one object.
    for part in parts:
        try:
            pickler.dump(part)
        except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
            raise RelitError(f"{name}: records must be plain data: {one_line(error)}") from error
    return digest.hexdigest()[:32]


class _ContentPickler(pickle.Pickler):
    """Serialises records for hashing only; nothing is ever unpickled."""

    def reducer_override(self, value: Any) -> Any:
        if _is_instance(value, "torch", "Tensor"):  # Its own pickle holds a memory address.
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


def find_pieces(source: Source, options: ReadOptions, name: str) -> Iterator[str | MDSFile | Items]:
    """The files, MDS shards and data sets that make up a source, in order."""
    locations = _locations(source)
    if locations is None:
        if "text" not in options.fields and _is_list_of(source, str):
            for item in source:  # These can only be paths, so the missing one is named.
                if not _is_location(item):
                    list_files(item, None)
        yield _in_memory(source, name)
        return
    reads_text = "text" in options.fields or options.numbered
    suffixes = [suffix for suffix in SUFFIXES if suffix != ".txt" or reads_text]
    for location in locations:
        if (dataset := load_named_dataset(location, name)) is not None:
            yield _in_memory(dataset, str(location))
        else:
            yield from find_data(location, suffixes)


def _in_memory(source: Any, name: str) -> Items:
    labels = {}
    if _is_instance(source, "datasets", "Dataset"):
        # A torch or NumPy format only changes the types, but a transform changes the content.
        items = source if source.format["type"] == "custom" else source.with_format(None)
        if items is not source:
            labels = class_names(source.features.arrow_schema)
    elif _is_instance(source, "pandas", "DataFrame"):
        items = list(_frame_rows(source, name))
    elif isinstance(source, Sequence):
        items = source
    else:
        sets = ". Only val and test take named sets, under names that are not the task's fields"
        raise RelitError(
            f"{name}: cannot read a {type(source).__name__}; give a path, a URL, a hub name, "
            f"a list, a DataFrame or one datasets.Dataset{sets if type(source) is dict else ''}"
        )
    return Items(name, items, labels)


def _frame_rows(frame: Any, name: str) -> Iterator[dict[Any, Any]]:
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise RelitError(f"{name}: two columns are named {repeated!r}; rename one")
    keys = list(frame.columns)
    # pandas marks a missing cell as NaN, NaT or NA, where every other source gives None.
    for row in frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None):
        yield dict(zip(keys, row, strict=True))


def _is_instance(value: object, module: str, class_name: str) -> bool:
    """`isinstance` without the import: whoever made such a value has loaded the module."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))
