"""The loader of a stream."""

from typing import Any

from relit.runtime.errors import RelitError
from relit.tasks.named_sets import split_of

from ..pipeline.loader import SplitLoader
from .manifest import shard_changes
from .order import Order
from .reading import Stream
from .shards import StoredShard

_CHANGES_SHOWN = 5


class StreamLoader(SplitLoader):
    """Deals out positions as its parent deals out examples; workers look up their records."""

    def __init__(self, stream: Stream, *args: Any, **options: Any) -> None:
        super().__init__(range(len(stream)), *args, **options)
        self._stream = stream

    def state_dict(self) -> dict[str, Any]:
        shuffle = self.shuffle and f"within windows of {self._stream.plan.window} shards"
        return super().state_dict() | {"shuffle": shuffle}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Name the shards behind a changed manifest."""
        super().load_state_dict(state)
        now = self._identity
        validation = [(state.get(key, {}), now[key]) for key in now if split_of(key) == "val"]
        changes = [
            change
            for old, new in ((state, now), *validation)
            if all(isinstance(one, dict) and "shards" in one for one in (old, new))
            for change in shard_changes(old["shards"], new["shards"])
        ]
        if changes := list(dict.fromkeys(changes)):
            more = len(changes) - _CHANGES_SHOWN
            shown = "; ".join(changes[:_CHANGES_SHOWN]) + (
                f"; and {more:,} more" if more > 0 else ""
            )
            raise RelitError(
                f"since the checkpoint, {shown}. "
                "Restore the data, choose another trainer.default_root_dir, or add --start_over"
            )

    def _name_examples(self, epoch: int, start: int, stop: int) -> list[str]:
        """By shard and row, as a position in a shuffled stream leads nobody to a record."""
        order, names = Order(self._stream.plan), []
        for position in super()._name_examples(epoch, start, stop):
            _, window, offset = order.locate(epoch, int(position))
            shard, row = window[offset]
            place = f" of {shard.paths[0]}" if isinstance(shard, StoredShard) else ""
            names.append(f"{row}{place}")
        return names

    def _order(self, epoch: int) -> range:
        return range(len(self._stream))
