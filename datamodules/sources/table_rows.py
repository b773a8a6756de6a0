"""A table's lines as rows of cells, with double quotes read as CSV's or as plain text."""

import csv
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from . import limits
from .lines import encoding_fault

_UNCLOSED = (
    "a cell starts with a double quote but does not end with one; quote the whole cell and double "
    "the quotes inside it, or set `quoting: none` if quotes are plain text"
)


class Row(NamedTuple):
    line: int
    line_count: int
    cells: list[str]
    # The row is a bad record if it has a fault.
    fault: str | None = None


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    # A header typed as "text, label" shows that the space belongs to the delimiter.
    spaced: bool = False

    def rows(
        self, lines: Iterable[tuple[int, str]], is_quoted: Callable[[], bool]
    ) -> Iterator[Row]:
        """Split numbered lines. `is_quoted` is asked only where a cell starts with a quote."""
        csv.field_size_limit(limits.RECORD)  # The default is 128 KiB.
        lines = iter(lines)
        for number, line in lines:
            cells = self._split(line)
            if '"' in line and any(cell.startswith('"') for cell in cells) and is_quoted():
                yield from self._quoted(number, line, lines)
            else:
                yield Row(number, 1, cells, encoding_fault(line))

    def _split(self, line: str) -> list[str]:
        line = line.rstrip("\r\n")
        cells = line.split(self.delimiter) if line else []
        return [cell.lstrip(" ") for cell in cells] if self.spaced else cells

    def _quoted(self, number: int, line: str, rest: Iterator[tuple[int, str]]) -> Iterator[Row]:
        """The row that starts at `line`, and any lines that an unclosed quote has swallowed."""
        while True:
            taken = [line]
            row = self._parsed(number, taken, rest)
            yield row
            if row.line_count == len(taken):
                return
            # Each swallowed line is read alone, as reading on from each could take quadratic time.
            for offset, swallowed in enumerate(taken[1:-1], 1):
                yield self._parsed(number + offset, [swallowed], iter(()))
            number, line = number + len(taken) - 1, taken[-1]

    def _parsed(self, number: int, taken: list[str], rest: Iterator[tuple[int, str]]) -> Row:
        """Parse one row from the line in `taken`, and add to it the further lines that it needs."""

        def lines() -> Iterator[str]:
            yield taken[0]
            for _, line in rest:
                taken.append(line)
                yield line

        # Without strict, an unclosed quote would make one cell of the rest of the file.
        reader = csv.reader(
            lines(), delimiter=self.delimiter, skipinitialspace=self.spaced, strict=True
        )
        try:
            cells = next(reader)
        except csv.Error as error:
            too_long = limits.too_long("a quoted cell", limits.RECORD)
            return Row(number, 1, [], str(too_long) if "field limit" in str(error) else _UNCLOSED)
        return Row(number, len(taken), cells, encoding_fault("".join(taken)))
