"""A source's shards and their row counts: from indexes, footers, or one remembered pass."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from relit.runtime import atomic
from relit.runtime.interruption import between_pieces, interruptible
from relit.runtime.log import log
from relit.runtime.progress import Progress, advanced
from relit.runtime.seeds import digest

from ..pipeline.chunks import size_of
from ..pipeline.costs import dataset_sizes
from ..sources.faults import BadRecord, ReadError
from ..sources.files import file_signature, format_suffix, is_url
from ..sources.formats import is_json_lines, reader_of
from ..sources.hub import names_hub_dataset
from ..sources.mds import MDSFile
from ..sources.naming import ReadOptions
from ..sources.own_files import OwnFiles
from ..sources.reading import Items, find_pieces, source_signature
from ..sources.transfer import fetched, retried, stored_size
from . import shard_formats
from .shard_cache import ShardCache
from .shard_formats import FAULT, Format
from .shards import VERSION, DirectShard, LazySizes, RowSize, Shard, StoredShard

# Requests wait on the network; local files would only contend for the interpreter.
_REQUESTS_AT_ONCE = 8


@dataclass
class ShardCounter:
    """Finds a source's shards, and remembers in `folder` the counts that took a pass."""

    options: ReadOptions
    folder: Path
    signalled: Callable[[], bool]
    shard_cache: ShardCache

    def shards(self, source: Any, name: str) -> list[Shard]:
        if isinstance(source, OwnFiles):
            if source.one_record_each:
                return [_one_record_per_file(source)]
            own = partial(self._counted, own=shard_formats.Own(source.read))
            return self._each(own, source.groups, name)
        if names_hub_dataset(source):
            log.warning(
                f"{source} is downloaded whole; to stream it, give its files, "
                "as in hf://datasets/OWNER/NAME/data/train-*.parquet"
            )
        pieces = list(find_pieces(source, self.options, name))
        indexes = {piece.index for piece in pieces if isinstance(piece, MDSFile)}
        shard = partial(self._shard, {index: _signature(index) for index in indexes})
        is_remote = any(isinstance(piece, str) and is_url(piece) for piece in pieces)
        return self._each(shard, pieces, name, is_remote)

    def _each(
        self,
        make: Callable[[Any], Shard],
        pieces: Sequence[Any],
        name: str,
        in_threads: bool = False,
    ) -> list[Shard]:
        progress = Progress(f"counting the rows of the {name} data: shard", len(pieces))

        def watched(piece: Any) -> Shard:
            with interruptible(self.signalled, progress):
                return make(piece)

        if not in_threads:
            return list(progress.over(map(watched, pieces)))
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(progress.over(pool.map(watched, pieces)))

    def _shard(self, index_signatures: dict[str, str], piece: str | MDSFile | Items) -> Shard:
        if isinstance(piece, Items):
            content = source_signature(piece.items, name=piece.name)[:16]
            rows, size_of_row = len(piece.items), _item_sizes(piece.items)
            return DirectShard({piece.name: content}, content, rows, piece.record, size_of_row)
        if isinstance(piece, str):
            reader_of(piece, self.options)  # An unknown format is refused before any download.
            return self._counted([piece])
        # One request per remote shard would delay every start, so the index answers for them.
        signature = index_signatures[piece.index] if is_url(piece.path) else _signature(piece.path)
        content = digest([piece.rows, piece.columns, piece.raw])
        key, size = digest([VERSION, signature, content]), piece.raw["bytes"]
        hashes = {piece.path: content}
        return StoredShard([piece.path], hashes, key, piece.rows, size, shard_formats.MDS(piece))

    def _counted(self, paths: list[str], own: Format | None = None) -> StoredShard:
        options = self.options
        reading = [options.expected, options.numbered, options.quoting, own is None]
        key = digest([VERSION, list(map(_signature, paths)), reading])
        remembered = self.folder / f"{key}.json"
        try:
            kind, rows, size, hashes, fault = atomic.read_json(remembered)
        except (FileNotFoundError, ValueError):  # An entry that was cut short is made again.
            between_pieces()
            kind, rows, size, hashes, fault = found = self._count(paths, key, own)
            atomic.write_json(remembered, found)
            advanced(cached=True)
        if not rows:
            log.warning(f"{paths[0]}: holds no records")
        by_path = dict(zip(paths, hashes, strict=True))
        first_fault = BadRecord(paths[0] + fault[0], fault[1]) if fault else None
        return StoredShard(paths, by_path, key, rows, size, own or self._format(kind), first_fault)

    def _count(self, paths: list[str], key: str, own: Format | None) -> list[Any]:
        """The shard's kind, rows and size, each file's hash, and the first fault that was seen."""
        first = paths[0]
        sizes = {path: retried(path, partial(stored_size, path)) for path in paths}
        if not own and sizes[first] and first.partition("?")[0].lower().endswith(".parquet"):
            rows, size, content = retried(first, partial(shard_formats.read_footer, first))
            return ["footer", rows, size, [content], None]

        def is_whole(local: str) -> None:
            if sizes[local] not in (None, stored_size(local)):
                raise ReadError(f"{local}: the download does not have its {sizes[local]:,} bytes")

        with self.shard_cache.scratch(key) as scratch:
            copies = [fetched(path, scratch, is_whole) for path in paths]
            kind = "own" if own else self._kind(copies[0])
            shard_format = own or self._format(kind)
            rows, fault = 0, None
            for batch in shard_format.batches(copies):
                rows += len(batch)
                fault = fault or _first_fault(shard_format, batch)
            size = sum(stored_size(copy) or 0 for copy in copies)
            return [kind, rows, size, list(map(shard_formats.hash_content, copies)), fault]

    def _kind(self, path: str) -> str:
        if format_suffix(path) == ".parquet":
            return "parquet"
        if format_suffix(path) == ".txt" and not self.options.numbered:
            return "text"
        return "json lines" if is_json_lines(path) else "parsed"

    def _format(self, kind: str) -> Format:
        if kind == "parsed":
            return shard_formats.Parsed(self.options)
        if kind in ("text", "json lines"):
            return shard_formats.Lines(is_json=kind != "text")
        return shard_formats.Parquet(by_footer=kind == "footer")


def _first_fault(shard_format: Format, batch: pa.RecordBatch) -> tuple[str, str] | None:
    """The place within its file, and the cause, of the batch's first bad record."""
    if FAULT not in batch.schema.names or batch[FAULT].null_count == len(batch):
        return None
    row = batch[FAULT].is_valid().to_pylist().index(True)
    place, bad = shard_format.reader("", pa.Table.from_batches([batch]))(row)
    return place, bad.cause


def _item_sizes(items: Any) -> RowSize:
    if isinstance(items, Sequence):
        return partial(_size_in_list, items)
    return LazySizes(partial(dataset_sizes, items, items.column_names))


def _size_in_list(items: Sequence[Any], row: int) -> int:
    # Another kind of sequence may have to fetch an item to give it.
    return size_of(items[row]) if isinstance(items, list | tuple) else 0


def _one_record_per_file(own: OwnFiles) -> DirectShard:
    """Such files are too many to hash one by one, so their names and local sizes stand for all."""
    paths = [group[0] for group in own.groups]
    # A remote file's size would take a request, so all such files count alike.
    sizes = [is_url(path) or stored_size(path) for path in paths]
    content = digest(list(zip(map(_basename, paths), sizes, strict=True)))
    folder = paths[0].rpartition("/")[0] or "."
    size_of_row = np.array([size or 0 for size in sizes], np.int64).item
    return DirectShard(
        {folder: content}, content, len(paths), partial(_only_record, own), size_of_row
    )


def _only_record(own: OwnFiles, row: int) -> tuple[str, Any]:
    group = own.groups[row]
    origin, record = retried(group[0], lambda: next(own.read(group)))
    return origin, record if isinstance(record, BadRecord) else shard_formats.Ready(record)


def _signature(path: str) -> str:
    return retried(path, partial(file_signature, path, trust_date=True))


def shard_changes(before: Mapping[str, str], now: Mapping[str, str]) -> Iterator[str]:
    """Name what differs between two manifests' hashes by path. Moving the files changes nothing."""
    gone = Counter(before.values()) - Counter(now.values())
    new = Counter(now.values()) - Counter(before.values())
    arrivals = {path: None for path, one in now.items() if new[one] and before.get(path) != one}
    namesakes: dict[str, deque[str]] = defaultdict(deque)
    for path in arrivals:
        if path not in before:
            namesakes[_basename(path)].append(path)
    for path in (path for path, one in before.items() if gone[one] and now.get(path) != one):
        if path in arrivals or namesakes[_basename(path)]:
            successor = path if path in arrivals else namesakes[_basename(path)].popleft()
            del arrivals[successor]
            yield f"{successor} has changed"
        else:
            yield f"{path} is missing"
    yield from (f"{path} is new" for path in arrivals)


def _basename(path: str) -> str:
    return path.rpartition("/")[2]
