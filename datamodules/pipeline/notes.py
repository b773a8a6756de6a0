"""Counts of what loader workers cut or skipped: each kind is named at once, and totalled later."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from relit.runtime import ranks
from relit.runtime.log import log

# Unlike its parent it speaks on every rank, as a fault may be in one rank's data only.
_rank_log = logging.getLogger("relit.streaming")


class Notes:
    """This rank's counts: for training since the process started, otherwise of the latest pass."""

    def __init__(self) -> None:
        self._counts: dict[str, Counter[str]] = {}
        self._announced: set[tuple[str, str]] = set()

    def start_pass(self, split: str) -> None:
        if split != "train":
            self._counts.pop(split, None)

    def add(self, split: str, notes: Mapping[str, int]) -> None:
        so_far = self._counts.setdefault(split, Counter())
        so_far.update(notes)
        for kind in dict.fromkeys(map(self._kind, notes)):
            # The warning comes at once, since a run may be killed before it can total them.
            if kind is not None and (split, kind) not in self._announced:
                self._announced.add((split, kind))
                self._announce(split, kind, so_far)

    def report(self, label: Callable[[str], str]) -> None:
        """Runs on all ranks."""
        totals: dict[str, Counter[str]] = {}
        for counts in ranks.gathered(self._counts):
            for split, notes in counts.items():
                totals.setdefault(split, Counter()).update(notes)
        self._counts = {}
        for split, notes in totals.items():
            for line in self._totals(split, label(split), notes):
                log.warning(line)

    # The wording, which is a stream's unless a subclass has its own.

    def _kind(self, note: str) -> str | None:
        return note

    def _announce(self, split: str, kind: str, so_far: Counter[str]) -> None:
        rank = f" on rank {ranks.rank()}" if ranks.world_size() > 1 else ""
        _rank_log.warning(f"first seen in the {split} stream{rank}: {kind}")

    def _totals(self, split: str, label: str, notes: Counter[str]) -> Iterator[str]:
        since = " since this start" if split == "train" else ""
        return (f"{label}: {note}: {count:,}{since}" for note, count in notes.items())
