"""A sharded checkpoint: a folder of parts, and a small `.ckpt` beside it that commits them.

The commit file is the Lightning checkpoint with an outline in place of each sharded tensor. Each
save has a folder of its own, so a checkpoint stays whole until the one that replaces it is.
"""

import re
import uuid
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

import torch
from torch import Tensor

from relit.models.sharding.deferred import computed
from relit.run import recognition
from relit.run.store import archive, tensors
from relit.run.store.output import explaining
from relit.run.store.parts import DamagedPartError, Part, Receipt, part_path, write_part
from relit.run.store.tensors import Split
from relit.runtime import atomic, ranks
from relit.runtime.errors import RelitError
from relit.runtime.seeds import digest

PARTS_KEY = "relit_parts"
_FOLDER_NAME = re.compile(r"(?P<stem>.*)\.[0-9a-f]{8}\.parts")


class ShardedSave:
    """Making it and `commit` are collective. `write` is not, and may run in a thread."""

    is_collective = True

    def __init__(self, checkpoint: dict[str, Any], path: Path) -> None:
        self.path = path
        self.content: dict[str, Tensor] = {}
        self._layout: dict[str, tuple[Tensor, int]] = {}
        self._outlines: dict[Hashable, Tensor] = {}
        self._splits: set[tuple[int, int]] = set()
        self._commit = tensors.with_tensors(checkpoint, self._take_out)
        index, count = next(iter(self._splits), (0, 1))
        layout = digest([count, [(name, *one.shape) for name, (one, _) in self._layout.items()]])
        tokens, layouts, indices = zip(
            *ranks.gathered((uuid.uuid4().hex[:8], layout, index)), strict=True
        )
        if len(set(layouts)) > 1 or len(self._splits) > 1:
            raise RelitError(f"cannot write {path}: the ranks do not shard the same tensors alike")
        self._index, self._writers = index, _writers(indices, count)
        self._writes = ranks.rank() == self._writers[index]
        if not self._writes:
            self.content = {}
        self._folder = path.with_name(f"{path.stem}.{tokens[0]}.parts")
        # A start sweeps away whatever has such a name.
        self._partial = path.with_name(f".{path.name[:50]}.{tokens[0]}.partial")

    def _take_out(self, name: str, tensor: Any) -> Tensor:
        if tensors.is_sharded(tensor) and any(one.is_partial() for one in tensor.placements):
            tensor = tensor.full_tensor()
        if (split := tensors.split_of(tensor)) is None:
            own = tensors.local(tensor).detach()
            own = own.to("cpu", copy=True) if ranks.rank() == 0 else own
            return tensors.in_place_of(tensor, own)
        if (same := tensors.identity(tensor)) not in self._outlines:
            self._outlines[same] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            self._layout[name] = self._outlines[same], split.dim
            self._splits.add((split.index, split.count))
            self.content[name] = tensors.local(tensor)
            start, stop = split.bounds(tensor.shape)
            assert self.content[name].shape[split.dim] == stop - start
        return self._outlines[same]

    def write(self, content: dict[str, Tensor], cancelled: Event | None = None) -> Receipt | None:
        if not self._writes:
            return None
        with explaining(self.path):
            self._partial.mkdir(parents=True, exist_ok=True)
            return write_part(content, part_path(self._partial, self._index), cancelled)

    def commit(self, outcome: Any) -> None:
        """Given what `write` returned or raised. If any rank has failed, all raise."""
        outcomes = ranks.gathered(outcome)
        failure = next((one for one in outcomes if isinstance(one, Exception)), None)
        if ranks.rank() == 0:
            try:
                if failure is None:
                    self._write_commit([outcomes[writer] for writer in self._writers])
            except Exception as error:
                failure = error
            if self._partial.exists():
                atomic.remove(self._partial)
        if (failure := ranks.gathered(failure)[0]) is not None:
            raise failure

    def _write_commit(self, receipts: list[Receipt]) -> None:
        try:
            for index, receipt in enumerate(receipts):
                Part(part_path(self._partial, index), receipt).check_size()
        except DamagedPartError as error:
            raise RelitError(
                f"cannot write {self.path}: rank zero does not see what rank "
                f"{self._writers[index]} wrote; a sharded run needs a folder that all nodes share"
            ) from error
        parts = {"folder": self._folder.name, "receipts": receipts, "tensors": self._layout}
        with explaining(self.path), atomic.replacing(self.path) as file:
            archive.write(self._commit | {PARTS_KEY: parts}, file)
            atomic.sync(self._partial)
            self._partial.rename(self._folder)
            atomic.sync(self.path.parent)
        remove_unused_parts(self.path.parent, self.path.stem.__eq__)


def _writers(indices: tuple[int, ...], count: int) -> list[int]:
    """The rank that writes each part. Replicas take turns, which spreads the work over nodes."""
    holders: list[list[int]] = [[] for _ in range(count)]
    for rank, index in enumerate(indices):
        holders[index].append(rank)
    return [replicas[index % len(replicas)] for index, replicas in enumerate(holders)]


def own_share(state: list[Any]) -> list[Tensor]:
    """What this rank can expect to write of these tensors, found without asking the others."""
    splits = [(tensor, split) for tensor in state if (split := tensors.split_of(tensor))]
    if not splits:
        return state if ranks.rank() == 0 else []
    _, (_, index, count) = splits[0]
    usual = tuple(rank % count for rank in range(ranks.world_size()))
    writes = _writers(usual, count)[index] == ranks.rank()
    return [tensors.local(tensor) for tensor, _ in splits] if writes else []


def parts_of(commit: dict[str, Any], path: str | Path) -> list[Part]:
    if PARTS_KEY not in commit:
        return []
    folder = Path(path).resolve().with_name(commit[PARTS_KEY]["folder"])
    receipts = enumerate(commit[PARTS_KEY]["receipts"])
    return [Part(part_path(folder, index), receipt) for index, receipt in receipts]


def with_parts(commit: dict[str, Any], path: str | Path) -> dict[str, Any]:
    """The checkpoint, in which each outline is a deferred tensor that reads the parts."""
    parts = parts_of(commit, path)
    try:
        for part in parts:
            part.check_size()
    except DamagedPartError as error:
        raise RelitError(
            f"{path} is not whole: {error}. A sharded checkpoint needs its .parts folder beside it"
        ) from None
    stored = {
        id(outline): computed(outline, partial(_read, parts, name, outline, dim))
        for name, (outline, dim) in commit[PARTS_KEY]["tensors"].items()
    }
    rest = {key: value for key, value in commit.items() if key != PARTS_KEY}
    return tensors.with_tensors(rest, lambda _, tensor: stored.get(id(tensor), tensor))


def _read(parts: list[Part], name: str, outline: Tensor, dim: int, rows: slice) -> Tensor:
    """Only the parts that hold these rows are opened, unless it was split along another `dim`."""
    if dim != 0:
        return _joined(parts, name, outline, dim, 0, outline.shape[dim])[rows]
    start, stop, _ = rows.indices(len(outline))
    return _joined(parts, name, outline, dim, start, stop)


def _joined(
    parts: list[Part], name: str, outline: Tensor, dim: int, start: int, stop: int
) -> Tensor:
    result = torch.empty_like(outline.narrow(dim, start, stop - start), device="cpu").contiguous()
    for index, part in enumerate(parts):
        first, last = Split(dim, index, len(parts)).bounds(outline.shape)
        if (rows := min(last, stop) - (begin := max(first, start))) > 0 and result.numel():
            shape = outline.narrow(dim, first, last - first).shape
            piece = part.read(name).view(outline.dtype).view(shape)
            result.narrow(dim, begin - start, rows).copy_(piece.narrow(dim, begin - first, rows))
    return result


def part_folders(folder: Path, is_wanted: Callable[[str], bool]) -> Iterator[Path]:
    """Those of the checkpoints whose names, less the suffix, are wanted."""
    for path in folder.glob("*.parts"):
        if (name := _FOLDER_NAME.fullmatch(path.name)) and is_wanted(name["stem"]):
            yield path


def remove_unused_parts(folder: Path, is_wanted: Callable[[str], bool]) -> None:
    for parts in list(part_folders(folder, is_wanted)):
        if not is_in_use(parts):
            for path in parts.glob("part-*.safetensors"):
                path.unlink(missing_ok=True)
            with suppress(OSError):  # It holds other files.
                parts.rmdir()


def is_in_use(parts: Path) -> bool:
    """Whether any checkpoint beside this folder names it, such as a user's copy."""
    if not _FOLDER_NAME.fullmatch(parts.name):
        return False
    beside = parts.parent.iterdir()
    commits = (p for p in beside if p.suffix in (".ckpt", ".damaged") or p.stem == _stem(parts))
    return any(_may_name(path, parts) for path in commits if path.is_file())


def _stem(parts: Path) -> str:
    return parts.name.rsplit(".", 2)[0]


def _may_name(commit: Path, parts: Path) -> bool:
    found = recognition.holds(commit, parts.name)
    return commit.stem == _stem(parts) if found is None else found
