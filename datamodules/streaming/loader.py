"""The loader of a stream, and the report of what its workers cut or skipped."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from relit.runtime import ranks
from relit.runtime.errors import RelitError
from relit.runtime.log import log

from ..loader import ResumableLoader
from ..sources import transfer
from .batching import StreamBatcher
from .manifest import shard_changes
from .reading import Stream

if TYPE_CHECKING:
    from ..base import BaseDataModule

_CHANGES_SHOWN = 5


class Notes:
    """This rank's counts: for training since the process started, otherwise of the latest pass."""

    def __init__(self) -> None:
        self._counts: dict[str, Counter[str]] = {}
        self._announced: set[tuple[str, str]] = set()

    def start_pass(self, split: str) -> None:
        if split != "train":
            self._counts.pop(split, None)

    def add(self, split: str, notes: dict[str, int]) -> None:
        self._counts.setdefault(split, Counter()).update(notes)
        for note in notes:
            # At once, since a run may be long, or be killed before it can total them.
            if (split, note) not in self._announced:
                self._announced.add((split, note))
                rank = f" on rank {ranks.rank()}" if ranks.world_size() > 1 else ""
                transfer.log.warning(f"first seen in the {split} stream{rank}: {note}")

    def report(self, label: Callable[[str], str]) -> None:
        """Runs on all ranks."""
        totals: dict[str, Counter[str]] = {}
        for counts in ranks.gathered(self._counts):
            for split, notes in counts.items():
                totals.setdefault(split, Counter()).update(notes)
        self._counts = {}
        for split, notes in totals.items():
            since = " since this start" if split == "train" else ""
            for note, count in notes.items():
                log.warning(f"{label(split)}: {note}: {count:,}{since}")


class StreamLoader(ResumableLoader):
    """Deals out positions as its parent deals out examples; workers look up their records."""

    def __init__(self, stream: Stream, batch_size: int, data: "BaseDataModule", split: str) -> None:
        options: dict[str, Any] = {"seed": data.seed, "num_workers": data.num_workers}
        super().__init__(range(len(stream)), batch_size, shuffle=split == "train", **options)
        self._stream, self._data, self._split = stream, data, split

    def state_dict(self) -> dict[str, Any]:
        shuffle = self.shuffle and f"within windows of {self._stream.plan.window} shards"
        return super().state_dict() | {"shuffle": shuffle}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Name the shards behind a changed manifest."""
        now = self._identity
        changes = [
            change
            for old, new in ((state, now), (state.get("val", {}), now.get("val", {})))
            if "shards" in old and "shards" in new
            for change in shard_changes(old["shards"], new["shards"])
        ]
        if changes := list(dict.fromkeys(changes)):
            more = len(changes) - _CHANGES_SHOWN
            shown = "; ".join(changes[:_CHANGES_SHOWN]) + (
                f"; and {more:,} more" if more > 0 else ""
            )
            raise RelitError(
                f"since the checkpoint, {shown}. "
                "Restore the data, or choose another trainer.default_root_dir"
            )

    def _order(self, epoch: int) -> range:
        return range(len(self._stream))

    def _batches(self, steps: Iterator[Any]) -> Iterator[Any]:
        notes = self._data._stream_notes
        notes.start_pass(self._split)
        with closing(StreamBatcher(self._stream, self._data, self._split)) as batcher:
            for batches, counted in self._in_workers(batcher, steps):
                notes.add(self._split, counted)
                yield from batches
