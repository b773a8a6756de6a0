"""CSV and TSV files, as spreadsheets and scripts save them."""

import csv
import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice, repeat, tee
from typing import Any

from relit.runtime.errors import RelitError
from relit.runtime.log import log

from .faults import BadRecord
from .files import format_suffix
from .lines import read_raw_lines
from .naming import ReadOptions, fold
from .table_rows import Dialect, Row

_HEADER_SEARCH_LINES = 50
# Once one reading of the quotes has spoilt this many more lines than the other, it has lost.
_DECISIVE_LINES = 100

_Line = tuple[int, str]


@dataclass(frozen=True)
class _Shape:
    """What a table's first lines say about the rest."""

    dialect: Dialect
    # The number of lines before the first record.
    start: int
    names: list[str]
    # Spreadsheets pad every row to the widest, so this may exceed the number of names.
    width: int
    has_header: bool
    header_is_quoted: bool = False

    def records(self, lines: Iterable[_Line], is_quoted: Callable[[], bool]) -> Iterator[Row]:
        """The rows that are not blank, each with its fault if it does not fit the table."""
        for row in self.dialect.rows(lines, is_quoted):
            if row.fault is None:
                # In a table of one column, "" is how an empty text is written.
                if not any(map(str.strip, row.cells)) and not len(row.cells) == self.width == 1:
                    continue
                if fault := self._fault(row):
                    row = row._replace(fault=fault)
            yield row

    def _fault(self, row: Row) -> str | None:
        cells, count = row.cells, len(self.names)
        if not count <= len(cells) <= self.width or any(cells[count:]):
            lines = f" on {row.line_count} lines" if row.line_count > 1 else ""
            model = "the header has" if self.has_header else "the first rows have"
            return (
                f"{len(cells)} cell(s){lines}, but {model} {count}; fill in missing cells, "
                f"and put double quotes around text that holds {self.dialect.delimiter!r}"
            )
        pairs = zip(cells, self.names, strict=False)
        if self.has_header and count > 1 and all(c.strip("\ufeff ") == n for c, n in pairs):
            return "the header appears again; remove this line"
        return None


def read_table(path: str, options: ReadOptions) -> Iterator[tuple[str, dict[str, str] | BadRecord]]:
    """Yield a table's rows by column name or, if `columns` gives numbers, by column number."""
    lines = _numbered_lines(path)
    first = next((pair for pair in lines if pair[1].strip()), None)
    if first is None:
        return
    head = [first, *islice(lines, _HEADER_SEARCH_LINES - 1)]
    shape = (_without_header if options.numbered else _from_header)(path, head, options)

    @cache
    def is_quoted() -> bool:
        if options.quoting is not None:
            return options.quoting == "csv"
        return shape.header_is_quoted or _quotes_enclose_cells(path, shape)

    body = (pair for pair in chain(head, lines) if pair[0] > shape.start)
    for row in shape.records(body, is_quoted):
        origin = f"{path}, line {row.line}"
        if row.fault is None:
            yield origin, dict(zip(shape.names, row.cells, strict=False))
        else:
            yield origin, BadRecord(origin, row.fault)


def _numbered_lines(path: str) -> Iterator[_Line]:
    return enumerate(read_raw_lines(path, newline=""), 1)


def _quotes_enclose_cells(path: str, shape: _Shape) -> bool:
    """Read the table both ways, and choose the reading that spoils fewer lines."""
    as_csv, as_text = tee(islice(_numbered_lines(path), shape.start, None))
    readings = (
        zip(repeat(True), shape.records(as_csv, lambda: True)),
        zip(repeat(False), shape.records(as_text, lambda: False)),
    )
    rows, spoilt = Counter[bool](), Counter[bool]()
    first_joined: Row | None = None
    for quoted, row in heapq.merge(*readings, key=lambda pair: pair[1].line):
        rows[quoted] += 1
        if row.line_count > 1:
            first_joined = first_joined or row
        if row.fault is not None:
            spoilt[quoted] += row.line_count
            if abs(spoilt[True] - spoilt[False]) >= _DECISIVE_LINES + row.line_count:
                break
    # Nearly any lines pass for plain rows of one column, so there the file's name decides.
    is_csv_by_name = shape.width == 1 and format_suffix(path) == ".csv"
    if spoilt[True] == spoilt[False] and rows[True] != rows[False]:
        where = f", line {first_joined.line}" if first_joined else ""
        doubt = (
            f"{path}{where}: the table has {rows[True]:,} rows if double quotes enclose cells, "
            f"and {rows[False]:,} if they are plain text; set `quoting: csv` or `quoting: none`"
        )
        if not is_csv_by_name:
            raise RelitError(doubt)
        log.warning(f"{doubt}; for now it is read as CSV")
    if is_csv_by_name or spoilt[True] <= spoilt[False]:
        return True
    log.info(f"{path}: double quotes are read as plain text, since they are not valid CSV")
    return False


def _from_header(path: str, head: list[_Line], options: ReadOptions) -> _Shape:
    """The header is the row that names the most of the expected columns."""
    expected = set(map(fold, options.expected))
    delimiter, above = _find_header(path, [line for _, line in head], expected, options)
    if any(line.strip(f"{delimiter} \r\n") for _, line in head[:above]):
        log.warning(f"{path}: skipped {head[above][0] - 1} line(s) above the header")
    number, line = head[above]
    dialect = Dialect(delimiter, 0 < line.count(delimiter) == line.count(f"{delimiter} "))
    header = next(dialect.rows(head[above:], lambda: options.quoting != "none"))
    if header.fault is not None:
        raise RelitError(f"{path}, line {number}: {header.fault}")
    names = [cell.strip() for cell in header.cells]
    while not names[-1]:
        names.pop()
    for name in names:
        if fold(name) in expected and names.count(name) > 1:
            raise RelitError(f"{path}, line {number}: two columns are named {name!r}; rename one")
    is_quoted = header != next(dialect.rows(head[above:], lambda: False))
    start = number + header.line_count - 1
    return _Shape(dialect, start, names, len(header.cells), True, is_quoted)


def _find_header(
    path: str, head: list[str], expected: set[str], options: ReadOptions
) -> tuple[str, int]:
    """Return the delimiter and the number of lines above the header."""
    quoting: Any = csv.QUOTE_NONE if options.quoting == "none" else csv.QUOTE_MINIMAL
    most, best = 0, None
    # The first delimiter wins a tie, as in a table of one column.
    for delimiter in "\t,;|" if format_suffix(path) == ".tsv" else ",;\t|":
        reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True, quoting=quoting)
        above = 0
        with suppress(csv.Error):  # A cell is too long to be a name.
            for cells in reader:
                matches = len(expected.intersection(map(fold, cells)))
                if matches > most:
                    most, best = matches, (delimiter, above)
                above = reader.line_num
    if best is None:
        example = next(iter(options.fields), "text")
        raise RelitError(
            f"{path}: no header names any of {', '.join(options.expected)} (the file starts "
            f"{head[0].strip()[:80]!r}); give the header's names in `columns` or, if there is no "
            f"header, the columns' numbers from 0, as in {{{example}: 0}}"
        )
    return best


def _without_header(path: str, head: list[_Line], options: ReadOptions) -> _Shape:
    """The delimiter is the one that gives the most of the first rows one width."""
    needed = 1 + max((n for name in options.required for n in options.columns_of(name)), default=0)
    is_csv = format_suffix(path) == ".csv"
    votes: Counter[tuple[str, int]] = Counter()
    # Commas come last, so that they lose a tie: they are the commonest in prose.
    for delimiter in "\t;|," if is_csv else "\t":
        for quoted in {options.quoting != "none", options.quoting == "csv"}:
            rows = Dialect(delimiter).rows(head, repeat(quoted).__next__)
            widths = [(len(row.cells), row.line_count) for row in rows if row.cells]
            for width, line_count in widths:
                if width >= needed and (width > 1 or delimiter == ("," if is_csv else "\t")):
                    votes[delimiter, width] += line_count
    if not votes:
        raise RelitError(
            f"{path}: `columns` asks for column {needed - 1}, counting from 0, but no row has so "
            f"many (the file starts {head[0][1].strip()[:80]!r})"
        )
    most = max(votes.values())
    # Any table passes for one of a single column, which therefore needs a clear lead.
    delimiter, width = max(votes, key=lambda key: votes[key] - (most / 2 if key[1] == 1 else 0))
    dialect = Dialect(delimiter)
    first = next(dialect.rows(head, lambda: options.quoting != "none")).cells
    for name in options.columns:
        if any(fold(cell) == name for n in options.columns_of(name) for cell in first[n : n + 1]):
            log.warning(f"{path}: the first row looks like a header, but is read as a record")
            break
    return _Shape(dialect, 0, list(map(str, range(width))), width, False)
