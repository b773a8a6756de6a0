"""Tables built once, part by part, and memory-mapped ever after."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from relit.runtime import atomic
from relit.runtime.interruption import between_pieces
from relit.runtime.log import log
from relit.runtime.progress import advanced
from relit.runtime.seeds import digest

from .columns import as_table, unified

if TYPE_CHECKING:
    from datasets import Dataset

# Raise it whenever a task's parsing or encoding changes what it writes.
_CACHE_VERSION = 2


@dataclass
class Part:
    # Each chunk is written as it comes, and may add to `notes` and `bad` until then.
    chunks: Iterable[list[dict[str, Any]]]
    # These count what the user should know about, keyed by a phrase: "answers fit no window".
    notes: Counter[str] = field(default_factory=Counter)
    # Each bad record has a place, which is its origin or its row's number, and a cause.
    bad: list[tuple[Any, str]] = field(default_factory=list)
    fingerprint: str | None = None


@dataclass
class CachedTable:
    dataset: "Dataset"
    notes: Counter[str]
    bad: list[tuple[Any, str]]
    fingerprint: str


def default_folder() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("RELIT_CACHE") or user_cache / "relit")


@dataclass
class Cache:
    folder: Path
    signalled: Callable[[], bool]

    def table(self, key: Any, schema: pa.Schema | None, parts: Iterable[Part]) -> CachedTable:
        """Open the table for `key`, writing only those `parts` that are not whole on disk."""
        from datasets import Dataset
        from datasets.table import MemoryMappedTable, concat_tables

        folder = self.folder / digest([_CACHE_VERSION, key, str(schema)])
        index = folder / "index.json"
        if (summaries := _if_whole(index)) is None:
            with atomic.locked(folder / ".lock", wait=True):
                if (summaries := _if_whole(index)) is None:
                    if index.exists():
                        log.warning(f"the cache entry {folder} is damaged, and is being rebuilt")
                    summaries = _build(folder, schema, parts)
                    atomic.write_json(index, summaries)
        files = [MemoryMappedTable.from_file(str(folder / one["file"])) for one in summaries]
        notes: Counter[str] = Counter()
        for summary in summaries:
            notes.update(summary["notes"])
        return CachedTable(
            Dataset(concat_tables(files if schema else unified(files)), fingerprint=folder.name),
            +notes,
            [(place, cause) for summary in summaries for place, cause in summary["bad"]],
            digest([summary["fingerprint"] for summary in summaries if summary["fingerprint"]]),
        )


def _build(folder: Path, schema: pa.Schema | None, parts: Iterable[Part]) -> list[dict[str, Any]]:
    for leftover in folder.glob(atomic.PARTIAL_PATTERN):
        leftover.unlink()
    summaries = []
    for number, part in enumerate(parts):
        data, summary = folder / f"{number:06}.arrow", folder / f"{number:06}.json"
        if (written := _if_whole(summary)) is None:
            between_pieces()
            _write(data, schema, part.chunks)
            about = {"notes": part.notes, "bad": part.bad, "fingerprint": part.fingerprint}
            written = [{"file": data.name, "bytes": data.stat().st_size, **about}]
            atomic.write_json(summary, written)
            advanced(cached=True)
        summaries += written
    return summaries


def _write(path: Path, schema: pa.Schema | None, chunks: Iterable[list[dict[str, Any]]]) -> None:
    tables: Iterable[pa.Table]
    if schema is None:  # The types are inferred from all of the part's rows.
        tables = [whole := as_table(list(chain.from_iterable(chunks)), None)]
        schema = whole.schema
    else:
        tables = (as_table(rows, schema) for rows in chunks)
    with atomic.replacing(path) as unfinished, pa.ipc.new_stream(unfinished, schema) as out:
        for table in tables:
            out.write_table(table)


def _if_whole(path: Path) -> list[dict[str, Any]] | None:
    """The summaries in a file, unless it or one of their parts is missing or cut short."""
    try:
        summaries = atomic.read_json(path)
        if all((path.parent / one["file"]).stat().st_size == one["bytes"] for one in summaries):
            return summaries
    except (FileNotFoundError, ValueError):
        pass
    return None
