"""CSV and TSV files, as spreadsheets and scripts save them."""

import csv
import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice

from relit.runtime.errors import RelitError

from . import limits
from .files import format_suffix, read_raw_lines

logger = logging.getLogger("relit")

_HEADER_SEARCH_LINES = 50


def fold(column: object) -> str:
    """Return the form in which column names are compared: "Answer Start" is answer_start."""
    return "_".join(str(column).casefold().replace("-", " ").split())


def read_table(path: str, wanted: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the rows below the header, which is the row that names the most `wanted` columns."""
    csv.field_size_limit(limits.RECORD)  # the default is 128 KiB
    lines = read_raw_lines(path, newline="")
    blank = 0
    for first in lines:
        if first.strip():
            break
        blank += 1
    else:
        return
    head = ["\n"] * blank + [first, *islice(lines, _HEADER_SEARCH_LINES - 1)]
    delimiter, above = _find_header(path, head, wanted)
    if any(line.strip(f"{delimiter} \r\n") for line in head[:above]):
        logger.warning("%s: skipped %d line(s) above the header", path, above)

    # A header typed as "text, label" shows that the space belongs to the delimiter.
    spaced = 0 < head[above].count(delimiter) == head[above].count(f"{delimiter} ")
    rows = _rows(path, chain(head[above:], lines), delimiter, spaced, above)
    origin, cells = next(rows)
    header = [cell.strip() for cell in cells]
    while not header[-1]:  # spreadsheets pad every row to the widest
        header.pop()
    padded_width = len(cells)
    folded = {fold(column) for column in wanted}
    for column in header:
        if fold(column) in folded and header.count(column) > 1:
            raise RelitError(f"{origin}: two columns are named {column!r}; rename one")

    for origin, cells in rows:
        # In a table of one column, "" is how an empty text is written.
        if not any(cell.strip() for cell in cells) and not len(cells) == padded_width == 1:
            continue
        if not len(header) <= len(cells) <= padded_width or any(cells[len(header) :]):
            raise RelitError(
                f"{origin}: {len(cells)} cell(s), but the header has {len(header)}; fill in "
                f"missing cells, and put double quotes around text that holds {delimiter!r}"
            )
        if len(header) > 1 and [cell.strip("\ufeff ") for cell in cells[: len(header)]] == header:
            raise RelitError(f"{origin}: the header appears again; remove this line")
        yield origin, dict(zip(header, cells, strict=False))


def _find_header(path: str, head: list[str], wanted: Collection[str]) -> tuple[str, int]:
    """Return the delimiter and the number of lines above the header."""
    folded = {fold(column) for column in wanted}
    most, best = 0, None
    # The first delimiter wins a tie, as in a table of one column.
    for delimiter in "\t,;|" if format_suffix(path) == ".tsv" else ",;\t|":
        reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
        above = 0
        with suppress(csv.Error):  # A cell beyond the limit, which `_rows` will report.
            for cells in reader:
                matches = len(folded.intersection(map(fold, cells)))
                if matches > most:
                    most, best = matches, (delimiter, above)
                above = reader.line_num
    if best is None:
        first = next(line.strip() for line in head if line.strip())
        raise RelitError(
            f"{path}: no header names any of {', '.join(wanted)} (the file starts {first[:80]!r}); "
            "add a header, or give its names in `columns`"
        )
    return best


def _rows(
    path: str, lines: Iterable[str], delimiter: str, spaced: bool, above: int
) -> Iterator[tuple[str, list[str]]]:
    # Without strict, an unclosed quote would swallow the rest of the file.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    origin = f"{path}, line {above + 1}"
    try:
        for cells in reader:
            yield origin, cells
            origin = f"{path}, line {above + reader.line_num + 1}"
    except csv.Error as error:
        if "field limit" in str(error):
            raise limits.too_long(f"{origin}: a quoted cell", limits.RECORD) from error
        raise RelitError(
            f"{origin}: a cell starts with a double quote but does not end with one; "
            "quote the whole cell, and double the quotes inside it"
        ) from error
