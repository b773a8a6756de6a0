"""One rank's part of a sharded checkpoint: a safetensors file, with checksums in its header.

The safetensors library would copy a whole part from the GPU before writing any of it, and can
neither report progress nor be cancelled. Its format is a length, a JSON header and the bytes.
"""

import json
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from threading import Event
from typing import Any, TypedDict

import torch
import xxhash
from torch import Tensor

from relit.models.sharding.deferred import values_of
from relit.run.store.output import writing
from relit.runtime import atomic, progress
from relit.runtime.errors import RelitError

_LENGTH_BYTES = 8
_TYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"},
    **{torch.uint8: "U8", torch.bool: "BOOL", torch.complex64: "C64"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2"},
}


class Receipt(TypedDict):
    """What the commit file records of a part. The header, in turn, has each tensor's checksum."""

    size: int
    header_size: int
    header_checksum: str


class DamagedPartError(RelitError):
    pass


def part_path(folder: Path, index: int) -> Path:
    return folder / f"part-{index:05}.safetensors"


def write_part(
    tensors: Mapping[str, Tensor], path: Path, cancelled: Event | None = None
) -> Receipt:
    """Write and sync it, with one tensor at a time on the host."""
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())  # This aligns them.
    entries: dict[str, dict[str, Any]] = {}
    size = 0
    for name in names:
        tensor = tensors[name]
        if tensor.dtype not in _TYPES:
            raise RelitError(f"a sharded checkpoint cannot hold {name}, which is {tensor.dtype}")
        entries[name] = {"dtype": _TYPES[tensor.dtype], "shape": tensor.shape}
        entries[name]["data_offsets"] = [size, size := size + tensor.nbytes]
    checksums = dict.fromkeys(names, _checksum(b""))
    with writing(path, cancelled) as file:
        file.write(_header(entries, checksums))  # It holds the place, as checksums have one length.
        for name in names:
            content = _bytes_of(values_of(tensors[name]).cpu().contiguous())
            checksums[name] = _checksum(content)
            if len(content):
                file.write(content)
    with path.open("r+b") as start:
        start.write(header := _header(entries, checksums))
    atomic.sync(path)
    return Receipt(
        size=len(header) + size, header_size=len(header), header_checksum=_checksum(header)
    )


class Part:
    """Whatever is read is checked first. A fault raises `DamagedPartError`."""

    def __init__(self, path: Path, receipt: Receipt) -> None:
        self._path, self._receipt = path, receipt

    def check_size(self) -> None:
        try:
            with self._path.open("rb") as file:  # Opening makes NFS ask its server.
                size = os.fstat(file.fileno()).st_size
        except FileNotFoundError:
            raise DamagedPartError(f"{self._path} is missing") from None
        if size != (written := self._receipt["size"]):
            raise DamagedPartError(f"{self._path} has {size:,} bytes, and had {written:,}")

    def check_tensors(self) -> None:
        for name in self._contents:
            self.read(name)

    def read(self, name: str) -> Tensor:
        """The tensor's bytes."""
        start, stop, checksum = self._contents[name]
        return self._checked(self._receipt["header_size"] + start, stop - start, checksum)

    @cached_property
    def _contents(self) -> dict[str, tuple[int, int, str]]:
        raw = self._checked(0, self._receipt["header_size"], self._receipt["header_checksum"])
        header = json.loads(bytes(_bytes_of(raw)[_LENGTH_BYTES:]))
        checksums = header["__metadata__"]
        return {name: (*header[name]["data_offsets"], checksums[name]) for name in checksums}

    def _checked(self, offset: int, size: int, checksum: str) -> Tensor:
        content = torch.empty(size, dtype=torch.uint8, device="cpu")
        with self._path.open("rb") as file:
            file.seek(offset)
            is_complete = file.readinto(_bytes_of(content)) == size
        progress.advanced()
        if not is_complete or _checksum(_bytes_of(content)) != checksum:
            raise DamagedPartError(f"{self._path} is damaged: a checksum does not match")
        return content


def _header(entries: dict[str, Any], checksums: dict[str, str]) -> bytes:
    text = json.dumps({"__metadata__": checksums} | entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def _bytes_of(tensor: Tensor) -> memoryview:
    if not tensor.numel():
        return memoryview(bytearray())
    return tensor.view(-1).view(torch.uint8).numpy().data


def _checksum(content: Any) -> str:
    return xxhash.xxh3_64_hexdigest(content)
