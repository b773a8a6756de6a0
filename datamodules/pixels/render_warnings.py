"""What drawing lost. Workers count it, it travels with the batch, and the DataModule reports it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from relit.rendering import Drawing, describe_missing
from relit.runtime.log import log

from ..pipeline.notes import Notes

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


def total(parts: Iterable[Plain]) -> Shortfalls:
    summed = Shortfalls()
    for part in parts:
        summed.add(part)
    return summed


class RenderNotes(Notes):
    """A note is "examples", a key of `_MEANINGS`, or a character that no font has."""

    def _kind(self, note: str) -> str | None:
        return None if note == "examples" else note if note in _MEANINGS else "missing"

    def _announce(self, split: str, kind: str, so_far: Counter[str]) -> None:
        log.warning(f"{split}, first {so_far['examples']:,} examples: {self._lines(so_far)[kind]}")

    def _totals(self, split: str, label: str, notes: Counter[str]) -> Iterator[str]:
        drawn = f"{split}, all {notes['examples']:,} examples drawn"
        return (f"{drawn}: {line}" for line in self._lines(notes).values())

    def _lines(self, notes: Counter[str]) -> dict[str, str]:
        lines = {
            kind: f"{text}: {notes[kind]:,}" for kind, text in _MEANINGS.items() if notes[kind]
        }
        missing = Counter({note: n for note, n in notes.items() if self._kind(note) == "missing"})
        return lines | ({"missing": describe_missing(missing)} if missing else {})
