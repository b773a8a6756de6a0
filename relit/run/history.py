"""Reading metrics.csv, as a live job, a crashed node or a user's own logging may have left it."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def read_rows(path: Path) -> Iterator[dict[str, str]]:
    """The whole rows. The last may be half written, and a crash can leave zeros in the file."""
    if path.exists():
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            lines = (line for line in file if line.endswith("\n") and "\0" not in line)
            yield from csv.DictReader(lines, restval="")


def read_series(path: Path) -> dict[str, list[tuple[int, float]]]:
    """Each column's steps and values, leaving out whatever is not a number."""
    series: dict[str, list[tuple[int, float]]] = {}
    for row in read_rows(path):
        for name, cell in row.items():
            with suppress(KeyError, TypeError, ValueError):
                if cell:
                    point = int(row["step"]), float(cell)
                    series.setdefault(name, []).append(point)
    return series
