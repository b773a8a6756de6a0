"""The loader of a stream."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from relit.runtime.errors import RelitError

from ..loader import ResumableLoader
from ..pipeline.description import Task
from ..pipeline.notes import Notes
from .batching import StreamBatcher
from .manifest import shard_changes
from .reading import Stream

_CHANGES_SHOWN = 5


class StreamLoader(ResumableLoader):
    """Deals out positions as its parent deals out examples; workers look up their records."""

    def __init__(
        self, stream: Stream, batch_size: int, task: Task, split: str, notes: Notes, **options: Any
    ) -> None:
        super().__init__(range(len(stream)), batch_size, shuffle=split == "train", **options)
        self._stream, self._task, self._split, self._notes = stream, task, split, notes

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
        self._notes.start_pass(self._split)
        with closing(StreamBatcher(self._stream, self._task, self._split, self.seed)) as batcher:
            for batches, counted in self._in_workers(batcher, steps):
                self._notes.add(self._split, counted)
                yield from batches
