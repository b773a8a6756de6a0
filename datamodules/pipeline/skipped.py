"""The bad records that a run has left out: on all ranks, through restarts, each counted once."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from relit.run.directory import RunDirectory
from relit.runtime import atomic, ranks
from relit.runtime.log import log
from relit.tasks.named_sets import split_of

from ..sources.faults import BadRecord
from .description import SPLITS, DataOptions
from .policy import Policy

# Unlike its parent it speaks on every rank, as a fault may be in one rank's data only.
_rank_log = logging.getLogger("relit.streaming")
# A shuffled stream is judged by what has been drawn from it once each rank has had this many.
_LEAST_DRAWS = 100

# A stream's source, shard and row, by number. A loaded example has (0, LOADED, its index).
Slot = tuple[int, int, int]
LOADED = -1


@dataclass(frozen=True)
class Met:
    """A bad record that a loader has come upon."""

    record: BadRecord
    # The slot stays the same in every epoch, and when the files move.
    slot: Slot
    # These describe the record's source: its name, its size, and for a shuffled stream how many
    # records the run has drawn from it, on all ranks.
    label: str
    size: int
    drawn: int = 0


class _SplitRecords:
    def __init__(self, prepared: Sequence[BadRecord] = ()) -> None:
        self.prepared = prepared
        self.met: dict[Slot, BadRecord] = {}
        self.unshared: list[Met] = []
        # These count by source: different records, those of earlier starts, and this rank's draws.
        self.distinct, self.earlier, self.draws = Counter[int](), Counter[int](), Counter[int]()

    def add(self, slot: Slot, record: BadRecord) -> bool:
        if is_new := slot not in self.met:
            self.met[slot] = record
            self.distinct[slot[0]] += 1
        return is_new

    def listed(self) -> list[BadRecord]:
        return [*self.prepared, *in_listing(self.met)]


def in_listing(met: Mapping[Slot, BadRecord]) -> list[BadRecord]:
    """In the input's order, and once each: several loaded examples may come from one record."""
    by_record = {r.origin if s[1] == LOADED else s: r for s, r in sorted(met.items())}
    return list(by_record.values())


class SkippedRecords:
    """Preparation finds its bad records again at each start. Loaders' are kept in checkpoints."""

    def __init__(self) -> None:
        self._splits: dict[str, _SplitRecords] = defaultdict(_SplitRecords)

    def start(self, split: str, prepared: Sequence[BadRecord]) -> None:
        self._splits[split] = _SplitRecords(prepared)

    def add(self, split: str, found: Iterable[Met]) -> None:
        known = self._splits[split]
        for one in found:
            if not known.met:  # The warning comes at once, as the run may be killed.
                rank = f" on rank {ranks.rank()}" if ranks.world_size() > 1 else ""
                _rank_log.warning(f"skipped a first bad {split} record{rank}: {one.record}")
            if known.add(one.slot, one.record):
                known.unshared.append(one)
            source = one.slot[0]
            known.draws[source] += 1
            if one.drawn >= _LEAST_DRAWS * ranks.world_size():
                estimate = known.earlier[source] + known.draws[source] * ranks.world_size()
                Policy.SKIP.refuse_mostly_bad(one.label, estimate, one.drawn, one.record)
            self._refuse_mostly_bad(known, one)

    def share(self) -> list[tuple[str, Met]]:
        """Runs on all ranks, and leaves each knowing what the others have met."""
        mine = [(split, one) for split, known in self._splits.items() for one in known.unshared]
        for known in self._splits.values():
            known.unshared = []
        shared = [pair for pairs in ranks.gathered(mine) for pair in pairs]
        for split, one in shared:
            self._splits[split].add(one.slot, one.record)
        return shared

    def finish(
        self, shared: list[tuple[str, Met]], options: DataOptions, splits: Sequence[str]
    ) -> None:
        """Total these splits, now that `share` has made the counts exact."""
        for split, one in shared:
            self._refuse_mostly_bad(self._splits[split], one)
        for key in options.keys(*splits):
            if (known := self._splits[key]).met:
                label = options.label(key)
                log.warning(f"{label}: bad records were skipped: {len(known.listed()):,}")

    def _refuse_mostly_bad(self, known: _SplitRecords, one: Met) -> None:
        bad, before = known.distinct[one.slot[0]], len(known.prepared)
        Policy.SKIP.refuse_mostly_bad(one.label, before + bad, before + one.size, one.record)

    def state(self) -> list[list[Any]]:
        """Evaluation meets its records again in the next pass, so only training's are stored."""
        met = sorted(self._splits["train"].met.items())
        return [[*slot, record.origin, record.cause] for slot, record in met]

    def restore(self, state: list[list[Any]]) -> None:
        self.start("train", self._splits["train"].prepared)
        known = self._splits["train"]
        for source, shard, row, origin, cause in state:
            known.add((source, shard, row), BadRecord(origin, cause))
        known.earlier = known.distinct.copy()

    def write(self, run: RunDirectory, options: DataOptions, splits: Sequence[str]) -> None:
        """Renew the lines of these splits. Outside a fit, those about other sources stay."""
        sources = {key: options.location(key) for key in options.keys(*splits)}
        trained_with = set(map(split_of, sources)) if "train" in splits else ()
        before = _lines(run)
        lines = [
            line
            for line in before
            if split_of(line["split"]) not in trained_with
            and (line["split"], line["source"]) not in sources.items()
        ]
        for split, source in sources.items():
            lines += (
                {"split": split, "source": source, "place": record.origin, "cause": record.cause}
                for record in self._splits[split].listed()
            )
        lines.sort(key=lambda line: (SPLITS.index(split_of(line["split"])), line["split"]))
        if lines != before:
            atomic.write_json(run.claim(run.skipped), lines)


def count_listed(run: RunDirectory, options: DataOptions, split: str) -> dict[str, int]:
    """By key. It reads the file, as the ranks that wrote it may have been other processes."""
    listed = Counter((line["split"], line["source"]) for line in _lines(run))
    counts = {key: listed[key, options.location(key)] for key in options.keys(split)}
    return {key: count for key, count in counts.items() if count or options.policy == Policy.SKIP}


def _lines(run: RunDirectory) -> list[dict[str, Any]]:
    if not run.skipped.exists() or run.is_foreign(run.skipped):
        return []
    return list(map(json.loads, run.skipped.read_bytes().splitlines()))
