"""Tables built once, part by part, and memory-mapped ever after."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from relit.runtime import atomic
from relit.runtime.errors import RelitError
from relit.runtime.progress import Progress
from relit.runtime.seeds import digest

if TYPE_CHECKING:
    from datasets import Dataset

# Raise it whenever a task's parsing or encoding changes what it writes.
_CACHE_VERSION = 1


class Interrupted(Exception):
    """The job was signalled. The finished parts stay, and the next start goes on from them."""


@dataclass
class Part:
    rows: list[dict[str, Any]]
    # Counts of what the user should know about, keyed by a phrase: "answers fit no window".
    notes: Counter[str] = field(default_factory=Counter)
    fingerprint: str = ""


@dataclass
class Table:
    dataset: "Dataset"
    notes: Counter[str]
    fingerprint: str


def default_folder() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("RELIT_CACHE") or user_cache / "relit")


@dataclass
class Cache:
    folder: Path
    signalled: Callable[[], bool]
    _surveyed: Progress = field(default_factory=lambda: Progress("surveying the stream: part"))

    def should_stop(self) -> bool:
        """Asked before each part of a stream's survey that is not remembered, such as a shard."""
        self._surveyed.advance()
        return self.signalled()

    def table(
        self, key: Any, schema: pa.Schema | None, parts: Iterable[Callable[[], Part]]
    ) -> Table:
        """Open the table for `key`, making only those `parts` that are not on disk yet."""
        from datasets import Dataset
        from datasets.table import MemoryMappedTable, concat_tables

        folder = self.folder / digest([_CACHE_VERSION, key, str(schema)])
        index = folder / "index.json"
        if not index.exists():
            with atomic.locked(folder / ".lock", wait=True):
                if not index.exists():
                    atomic.write_json(index, self._build(folder, schema, parts))
        summaries = atomic.read_json(index)
        files = [MemoryMappedTable.from_file(str(folder / one["file"])) for one in summaries]
        if schema is None:
            files = _unified(files)
        return Table(
            Dataset(concat_tables(files), fingerprint=folder.name),
            sum((Counter(summary["notes"]) for summary in summaries), Counter()),
            digest([summary["fingerprint"] for summary in summaries]),
        )

    def _build(
        self, folder: Path, schema: pa.Schema | None, parts: Iterable[Callable[[], Part]]
    ) -> list[dict[str, Any]]:
        for leftover in folder.glob(atomic.PARTIAL_PATTERN):
            leftover.unlink()
        summaries = []
        for number, make in enumerate(parts):
            data, summary = folder / f"{number:06}.arrow", folder / f"{number:06}.json"
            if not summary.exists():
                if self.signalled():
                    raise Interrupted
                part = make()
                table = as_table(part.rows, schema)
                with atomic.replacing(data) as new, pa.ipc.new_stream(new, table.schema) as out:
                    out.write_table(table)
                atomic.write_json(
                    summary,
                    {"file": data.name, "notes": part.notes, "fingerprint": part.fingerprint},
                )
            summaries.append(atomic.read_json(summary))
        return summaries


def as_table(rows: list[dict[str, Any]], schema: pa.Schema | None) -> pa.Table:
    """With no schema, any row may bring a column, and its type is inferred."""
    if schema is not None:
        return pa.Table.from_pylist(rows, schema)
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        kind = pa.uint64() if name == "group" else None
        with _inferring(f"the values of {name!r}"):
            columns[name] = pa.array([row.get(name) for row in rows], kind)
    return pa.table(columns)


def _unified(parts: list[Any]) -> list[Any]:
    """Parts whose types were inferred apart, as one type: whole numbers may turn out as floats."""
    parts = [part for part in parts if len(part)] or parts[:1]
    with _inferring("early and late records"):
        schema = pa.unify_schemas([part.schema for part in parts], promote_options="permissive")
        own = (pa.schema([schema.field(name) for name in part.column_names]) for part in parts)
        return [p if p.schema == s else p.cast(s) for p, s in zip(parts, own, strict=True)]


@contextmanager
def _inferring(what: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OverflowError) as error:
        raise RelitError(
            f"{what} cannot be stored under one type ({error}); have parse_record and "
            "encode_records give numbers, text, or lists or dicts of them, each of one type"
        ) from error
