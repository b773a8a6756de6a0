"""A source's shards and their row counts: from indexes, footers, or one remembered pass."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from relit.runtime import atomic
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.runtime.seeds import digest

from ..pipeline.cache import Cache, Interrupted
from ..sources.files import file_signature, format_suffix, is_url
from ..sources.formats import reader_of
from ..sources.hub import names_hub_dataset
from ..sources.mds import MDSFile
from ..sources.own_files import OwnFiles
from ..sources.reading import Items, find_pieces, source_signature
from ..sources.transfer import fetched, retried, stored_size
from . import shards
from .shard_cache import ShardCache
from .shards import DirectShard, Format, Shard, StoredShard

# Requests wait on the network; local files would only contend for the interpreter.
_REQUESTS_AT_ONCE = 8
_SECONDS_BETWEEN_REPORTS = 30


@dataclass
class Surveyor:
    wanted: Mapping[str, str]
    cache: Cache
    shard_cache: ShardCache

    def shards(self, source: Any, name: str) -> list[Shard]:
        if isinstance(source, OwnFiles):
            if source.one_record_each:
                return [_one_record_per_file(source)]
            counted = (self._counted(group, shards.Own(source.read)) for group in source.groups)
            return _with_progress(counted, len(source.groups), name)
        if names_hub_dataset(source):
            log.warning(
                f"{source} is downloaded whole; to stream it, give its files, "
                "as in hf://datasets/OWNER/NAME/data/train-*.parquet"
            )
        pieces = list(find_pieces(source, self.wanted, name))
        indexes = {piece.index for piece in pieces if isinstance(piece, MDSFile)}
        shard = partial(self._shard, {index: _signature(index) for index in indexes})
        if not any(isinstance(piece, str) and is_url(piece) for piece in pieces):
            return _with_progress(map(shard, pieces), len(pieces), name)
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return _with_progress(pool.map(shard, pieces), len(pieces), name)

    def _shard(self, index_signatures: dict[str, str], piece: str | MDSFile | Items) -> Shard:
        if isinstance(piece, Items):
            mark = source_signature(piece.items, name=piece.name)[:16]
            return DirectShard({piece.name: mark}, mark, len(piece.items), partial(_item, piece))
        if isinstance(piece, str):
            reader_of(piece)  # Refuses an unknown format before anything is downloaded.
            return self._counted([piece])
        # One request per remote shard would delay every start, so the index answers for them.
        signature = index_signatures[piece.index] if is_url(piece.path) else _signature(piece.path)
        mark = digest([piece.rows, piece.columns, piece.raw])
        key = digest([shards.VERSION, signature, mark])
        size, marks = piece.raw["bytes"], {piece.path: mark}
        return StoredShard([piece.path], marks, key, piece.rows, size, shards.MDS(piece))

    def _counted(self, paths: list[str], own: Format | None = None) -> StoredShard:
        wanted = list(self.wanted.values())
        key = digest([shards.VERSION, list(map(_signature, paths)), wanted, own is None])
        remembered = self.cache.folder / "shards" / f"{key}.json"
        if not remembered.exists():
            if self.cache.should_stop():
                raise Interrupted
            atomic.write_json(remembered, self._survey(paths, key, own))
        kind, rows, size, marks = atomic.read_json(remembered)
        if not rows:
            log.warning(f"{paths[0]}: holds no records")
        marks = dict(zip(paths, marks, strict=True))
        return StoredShard(paths, marks, key, rows, size, own or self._format(kind))

    def _survey(self, paths: list[str], key: str, own: Format | None) -> list[Any]:
        """The shard's kind, rows and size, and each file's mark."""
        first = paths[0]
        sizes = {path: retried(path, partial(stored_size, path)) for path in paths}
        if not own and sizes[first] and first.partition("?")[0].lower().endswith(".parquet"):
            rows, size, mark = retried(first, partial(shards.footer_survey, first))
            return ["footer", rows, size, [mark]]

        def is_whole(local: str) -> None:
            if sizes[local] not in (None, stored_size(local)):
                raise RelitError(f"{local}: the download does not have its {sizes[local]:,} bytes")

        with self.shard_cache.scratch(key) as scratch:
            copies = [fetched(path, scratch, is_whole) for path in paths]
            kind = (
                "own" if own else {".parquet": "parquet", ".txt": "text"}.get(format_suffix(first))
            )
            kind = kind or ("json lines" if shards.is_json_lines(copies[0]) else "parsed")
            rows = sum(map(len, (own or self._format(kind)).batches(copies)))
            size = sum(stored_size(copy) or 0 for copy in copies)
            return [kind, rows, size, list(map(shards.content_mark, copies))]

    def _format(self, kind: str) -> Format:
        if kind == "parsed":
            return shards.Parsed(list(self.wanted.values()))
        if kind in ("text", "json lines"):
            return shards.Lines(is_json=kind != "text")
        return shards.Parquet(by_footer=kind == "footer")


def _with_progress(counted: Iterator[Shard], total: int, name: str) -> list[Shard]:
    done: list[Shard] = []
    reported = time.monotonic()
    for shard in counted:
        done.append(shard)
        if time.monotonic() - reported >= _SECONDS_BETWEEN_REPORTS:
            rows, reported = sum(one.rows for one in done), time.monotonic()
            log.info(f"{name}: counted {rows:,} rows in {len(done):,} of {total:,} shards")
    return done


def _item(source: Items, row: int) -> tuple[str, Any]:
    return f"{source.name}, item {row + 1}", source.items[row]


def _one_record_per_file(own: OwnFiles) -> DirectShard:
    """Such files are too many to mark one by one, so their names and local sizes stand for all."""
    paths = [group[0] for group in own.groups]
    mark = digest([[_basename(path), is_url(path) or stored_size(path)] for path in paths])
    folder = paths[0].rpartition("/")[0] or "."
    return DirectShard({folder: mark}, mark, len(paths), partial(_only_record, own))


def _only_record(own: OwnFiles, row: int) -> tuple[str, Any]:
    group = own.groups[row]
    origin, record = retried(group[0], lambda: next(own.read(group)))
    return origin, shards.Ready(record)


def _signature(path: str) -> str:
    return retried(path, partial(file_signature, path, trust_date=True))


def shard_changes(before: Mapping[str, str], now: Mapping[str, str]) -> Iterator[str]:
    """Name what differs between two manifests' marks by path. Moving the files changes nothing."""
    gone = Counter(before.values()) - Counter(now.values())
    new = Counter(now.values()) - Counter(before.values())
    arrivals = [path for path, mark in now.items() if new[mark] and before.get(path) != mark]
    for path in (path for path, mark in before.items() if gone[mark] and now.get(path) != mark):
        namesakes = (other for other in arrivals if _basename(other) == _basename(path))
        if successor := path if path in arrivals else next(namesakes, None):
            arrivals.remove(successor)
            yield f"{successor} has changed"
        else:
            yield f"{path} is missing"
    yield from (f"{path} is new" for path in arrivals)


def _basename(path: str) -> str:
    return path.rpartition("/")[2]
