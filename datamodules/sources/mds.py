"""MosaicML's MDS format: an index.json that lists shards of rows of encoded cells."""

import hashlib
import io
import json
import logging
import struct
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import numpy as np
import xxhash
from fsspec.compression import compr

from relit.runtime.errors import RelitError

from .faults import BadRecord, ReadError
from .files import (
    file_signature,
    find_files,
    format_suffix,
    is_http,
    is_url,
    list_files,
    one_line,
    open_stored,
    reporting,
)
from .mds_cells import decoder
from .transfer import retried

logger = logging.getLogger("relit")

_INDEX = "index.json"
_COMPRESSIONS = {"zstd": "zstd", "gz": "gzip", "bz2": "bz2"}
_HASHES = {*hashlib.algorithms_guaranteed, *xxhash.algorithms_available} - {
    "shake_128",
    "shake_256",
}


@dataclass(frozen=True)
class MDSFile:
    """One shard, as its index describes it."""

    path: str
    index: str
    rows: int
    # Name, encoding, and size in bytes or None where it varies.
    columns: tuple[tuple[str, str, int | None], ...]
    compression: str | None
    # The index's `basename`, `bytes` and `hashes`: of the file at `path`, and once decompressed.
    stored: dict[str, Any]
    raw: dict[str, Any]

    def records(self) -> Iterator[tuple[str, Any]]:
        for number, row in enumerate(self.split_rows(self.path), 1):
            yield self.record(number, row)

    def stored_bytes(self, path: str) -> bytes:
        """Read the shard, or a copy of it, and check it against the index."""
        return self._checked(_content(path), self.stored)

    def split_rows(self, path: str) -> Iterator[bytes]:
        data = self.stored_bytes(path)
        if self.compression:
            with reporting(path), compr[self.compression](io.BytesIO(data), mode="rb") as file:
                data = self._checked(file.read(), self.raw)
        # A row count, then one offset more than there are rows.
        header = 4 * (self.rows + 2)
        if len(data) < header or struct.unpack_from("<I", data)[0] != self.rows:
            raise self._corrupt(f"it does not hold the index's {self.rows:,} rows")
        offsets = np.frombuffer(data, "<u4", self.rows + 1, 4).astype(np.int64)
        if offsets[0] < header or offsets[-1] != len(data) or (np.diff(offsets) < 0).any():
            raise self._corrupt("its row offsets are wrong")
        for start, end in pairwise(offsets.tolist()):
            yield data[start:end]

    def record(self, number: int, row: bytes) -> tuple[str, dict[str, Any] | BadRecord]:
        origin = f"{self.path}, row {number}"
        # The lengths of the cells of no fixed size come first.
        start = 4 * sum(size is None for _, _, size in self.columns)
        given = iter(struct.unpack(f"<{start // 4}I", row[:start].ljust(start, b"\0")))
        sizes = [next(given) if size is None else size for _, _, size in self.columns]
        if start + sum(sizes) != len(row):
            return origin, BadRecord(origin, "is corrupt: its cells do not add up to its length")
        record = {}
        for (name, encoding, _), size in zip(self.columns, sizes, strict=True):
            decode = decoder(encoding)
            assert decode is not None
            try:
                record[name] = decode(row[start : start + size])
            except Exception as error:  # NumPy, json and Pillow each have their own.
                cause = f"the column {name!r} is not valid {encoding}: {one_line(error)}"
                return origin, BadRecord(origin, cause)
            start += size
        return origin, record

    def _checked(self, data: bytes, described: dict[str, Any]) -> bytes:
        if len(data) != described["bytes"]:
            raise self._corrupt(f"it has {len(data):,} bytes, not {described['bytes']:,}")
        # One is enough, and the xx family, which is fastest, sorts last.
        if name := max(described["hashes"], default=None):
            hashed = getattr(xxhash, name)(data) if name[:2] == "xx" else hashlib.new(name, data)
            if hashed.hexdigest() != described["hashes"][name]:
                raise self._corrupt(f"its {name} hash differs")
        return data

    def _corrupt(self, cause: str) -> ReadError:
        return ReadError(
            f"{self.path}: is corrupt or does not match {self.index}: {cause}; copy it again"
        )


def find_data(location: str | Path, suffixes: Collection[str]) -> list[str | MDSFile]:
    """As `find_files`, but a folder with an MDS index gives the shards that the index lists."""
    location = _index_for_http(str(location))
    files = list_files(location, None)[0]
    shards, folders = _indexed(files)
    if not folders:
        if loose := [file for file in files if ".mds" in Path(file).suffixes]:
            raise RelitError(f"{loose[0]}: no {_INDEX} describes it; give the folder that has one")
        return list(find_files(location, suffixes))
    rest = [file for file in files if not _lies_in(file, folders)]
    others = [file for file in rest if format_suffix(file) in suffixes]
    if skipped := sorted(set(rest) - set(others)):
        logger.warning(
            "%s: skipped %d file(s) that no MDS index covers, such as %s",
            *(location, len(skipped), skipped[0]),
        )
    return [*shards, *others]


def signatures(location: str | Path, suffixes: Collection[str] | None) -> list[str]:
    """Those of a location's files, and of the shards behind an index that is given alone."""
    files = list_files(_index_for_http(str(location)), suffixes)[0]
    if len(files) == 1:
        files += [shard.path for shard in _indexed(files)[0]]
    return [file_signature(path) for path in files]


def _index_for_http(location: str) -> str:
    """HTTP has no listings, so there a folder can only be found by its index."""
    is_folder = is_http(location) and location.endswith("/") and not urlsplit(location).query
    return location + _INDEX if is_folder else location


def _indexed(files: list[str]) -> tuple[list[MDSFile], set[str]]:
    """The shards of the topmost indexes, and their folders. A merged index covers those below."""
    found: dict[str, list[MDSFile]] = {}
    for index in sorted((file for file in files if file.rpartition("/")[2] == _INDEX), key=len):
        if not _lies_in(index, found) and (shards := _read_index(index)) is not None:
            found[index.removesuffix(_INDEX)] = shards
    return [shard for folder in sorted(found) for shard in found[folder]], set(found)


def _lies_in(path: str, folders: Collection[str]) -> bool:
    """Each folder ends in a slash, or is "" for the working directory."""
    ends = (0, *(at + 1 for at, character in enumerate(path) if character == "/"))
    return any(path[:end] in folders for end in ends)


def _content(path: str) -> bytes:
    with reporting(path), open_stored(path) as file:
        return file.read()


def _read_index(index: str) -> list[MDSFile] | None:
    """None if the file only shares an index's name."""
    content = retried(index, partial(_content, index))
    if b'"shards"' not in content:
        return None
    try:
        described = json.loads(content)
        if described["version"] != 2:
            raise RelitError(f"{index}: has MDS version {described['version']}; only 2 is read")
        return [_shard(index, entry) for entry in described["shards"]]
    except RelitError:
        raise
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise RelitError(f"{index}: is not a valid MDS index: {error!r}") from error


def _shard(index: str, entry: dict[str, Any]) -> MDSFile:
    if entry["format"] != "mds":
        raise RelitError(f"{index}: lists shards in the format {entry['format']!r}, not 'mds'")
    described = (entry[f"column_{key}"] for key in ("names", "encodings", "sizes"))
    columns = tuple(zip(*described, strict=True))
    for name, encoding, size in columns:
        if not (isinstance(name, str) and (size is None or (type(size) is int and size >= 0))):
            raise ValueError(f"the column {name!r} of size {size!r}")
        if encoding == "pkl":
            raise RelitError(
                f"{index}: the column {name!r} is pickled, and reading it could run any code; "
                "write it as json, ndarray or bytes"
            )
        if decoder(encoding) is None:
            raise RelitError(f"{index}: the column {name!r} has the unknown encoding {encoding!r}")
    raw, zipped = entry["raw_data"], entry["zip_data"]
    path, compression = _beside(index, raw["basename"]), None
    # MosaicML's reader replaces a compressed shard with its content, so either may be there.
    if zipped and (is_url(path) or not Path(path).exists()):
        path = _beside(index, zipped["basename"])
        compression = _COMPRESSIONS.get(entry["compression"].partition(":")[0])
        if compression is None:
            raise RelitError(
                f"{index}: the compression {entry['compression']!r} is not one of "
                f"{', '.join(_COMPRESSIONS)}; write the shards again with zstd"
            )
    stored = zipped if compression else raw
    for name in {*stored["hashes"].keys(), *raw["hashes"].keys()}:
        if name not in _HASHES:
            raise RelitError(f"{index}: names the unknown hash {name!r}")
    if not (int(entry["samples"]) >= 0 and stored["bytes"] >= 0 and raw["bytes"] >= 0):
        raise ValueError("a negative size")
    return MDSFile(path, index, int(entry["samples"]), columns, compression, stored, raw)


def _beside(index: str, basename: str) -> str:
    # fsspec reads "::" as a chain of file systems, and a server may read "\" as "/".
    parts = basename.replace("\\", "/").split("/")
    if ".." in parts or "" in parts or "::" in basename or basename.startswith("~"):
        raise RelitError(f"{index}: the shard {basename!r} lies outside the index's folder")
    return index.removesuffix(_INDEX) + (quote(basename) if is_http(index) else basename)
