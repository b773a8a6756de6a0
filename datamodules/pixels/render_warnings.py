"""What drawing lost. Workers count it, it travels with the batch, and the DataModule reports it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from relit.rendering import Drawing, describe_missing
from relit.runtime import ranks
from relit.runtime.log import log

_MEANINGS = {
    "clipped": "glyphs cut off at the top or bottom edge (see rendering's font_size and baseline)",
    "unfit": "texts that did not fit the image and lost their end",
    "overwritten": "texts whose end lies under the black patch, as they fill the image",
    "cut tokens": "target tokens that were cut (see max_length or sequence_length)",
    "all drawn": "texts that were drawn whole and left none to predict (see drawn_tokens)",
}

Plain = dict[str, dict[str, int]]


@dataclass
class Shortfalls:
    counts: Counter[str] = field(default_factory=Counter)
    missing: Counter[str] = field(default_factory=Counter)

    def count_undrawn(self, text: str, drawing: Drawing) -> bool:
        unfit = drawing.consumed < len(text.rstrip())
        self.counts["unfit"] += unfit
        return unfit

    def cut(self, tokens: list[int], limit: int) -> list[int]:
        self.counts["cut tokens"] += len(tokens[limit:])
        return tokens[:limit]

    def plain(self) -> Plain:
        # Pinning a batch updates a copy of each mapping with itself, which doubles a Counter.
        return {"counts": dict(+self.counts), "missing": dict(self.missing)}

    def add(self, other: Mapping[str, Mapping[str, int]]) -> None:
        self.counts.update(other["counts"])
        self.missing.update(other["missing"])

    def lines(self) -> dict[str, str]:
        lines = {
            k: f"{text}: {self.counts[k]:,}" for k, text in _MEANINGS.items() if self.counts[k]
        }
        return lines | ({"missing": describe_missing(self.missing)} if self.missing else {})


def total(parts: Iterable[Plain]) -> Shortfalls:
    summed = Shortfalls()
    for part in parts:
        summed.add(part)
    return summed


class ShortfallReport:
    """Warns of each kind when it first shows, as a job may be killed, and of the totals later."""

    def __init__(self) -> None:
        self._splits: dict[str, Shortfalls] = {}
        self._warned: set[str] = set()

    def add(self, split: str, batch: Plain) -> None:
        so_far = self._splits.setdefault(split, Shortfalls())
        so_far.add(batch)
        kinds = {*batch["counts"], *["missing"] * bool(batch["missing"])} - {"examples"}
        for kind in sorted(kinds - self._warned):
            self._warned.add(kind)
            examples = so_far.counts["examples"]
            log.warning(f"{split}, first {examples:,} examples: {so_far.lines()[kind]}")

    def close(self) -> None:
        """Call it on every rank."""
        by_rank = ranks.gathered({split: one.plain() for split, one in self._splits.items()})
        self._splits = {}
        for split in sorted({split for rank in by_rank for split in rank}):
            summed = total(rank[split] for rank in by_rank if split in rank)
            for line in summed.lines().values():
                log.warning(f"{split}, all {summed.counts['examples']:,} examples drawn: {line}")
