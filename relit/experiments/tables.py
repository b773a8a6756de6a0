"""A comparison as text for a terminal, as Markdown, as CSV and as a picture."""

import csv
import io
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from relit.experiments.comparison import Comparison, Row
from relit.metrics.directions import best_mode
from relit.run.curves import draw_overlaid
from relit.runtime import atomic, literal
from relit.runtime.credentials import without_credentials

_MARK = "Written by relit compare"
_CSV_COLUMNS = ("finished_runs", "all_runs", "seeds", "best_by", "folders")
_WIDEST_SETTING = 44


def as_text(comparison: Comparison, metrics: Sequence[str], width: float) -> str:
    """If the table is wider than `width`, its metrics are divided among several."""
    keys, notes = _keys_and_notes(comparison)
    rows = comparison.rows
    start = [["", *("*" * bool(row.best_by) for row in rows)]] * any(row.best_by for row in rows)
    start += [[key, *_shortened([_setting(row, key) for row in rows])] for key in keys]
    start.append(["runs", *map(_count, rows)])
    blocks: list[list[list[str]]] = [[]]
    for metric in metrics:
        column = [metric, *(_score(row, metric) for row in rows)]
        needed = sum(max(map(len, one)) + 2 for one in (*start, *blocks[-1], column)) - 2
        if blocks[-1] and needed > width:
            blocks.append([])
        blocks[-1].append(column)
    parts = [aligned(list(zip(*start, *block, strict=True))) for block in blocks]
    return "\n\n".join(filter(None, [*parts, "\n".join(map(literal.in_terminal, notes))])) + "\n"


def aligned(lines: Sequence[Sequence[str]]) -> str:
    cells = [list(map(literal.in_terminal, line)) for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def as_markdown(comparison: Comparison, metrics: Sequence[str]) -> str:
    keys, notes = _keys_and_notes(comparison)
    lines = [[literal.in_markdown(name) for name in (*keys, "runs", *metrics)]]
    lines.append(["---"] * len(keys) + ["---:"] * (1 + len(metrics)))
    for row in comparison.rows:
        scores = [_score(row, metric) for metric in metrics]
        cells = [*(literal.in_markdown(_setting(row, key)) for key in keys), _count(row), *scores]
        lines.append([f"**{cell}**" if row.best_by and cell else cell for cell in cells])
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    notes = [literal.in_markdown(re.sub(r"^\* marks", "Bold marks", note)) for note in notes]
    return "\n\n".join([table, *notes, f"<!-- {_MARK}. -->"]) + "\n"


def as_csv(comparison: Comparison, metrics: Sequence[str]) -> str:
    """Every setting that differs is a column, and no number is rounded."""
    statistics = [f"{metric}_{kind}" for metric in metrics for kind in ("mean", "std")]
    lines: list[list[Any]] = [[*comparison.columns, *statistics, *_CSV_COLUMNS]]
    for row in comparison.rows:
        numbers = [one for metric in metrics for one in (row.mean(metric), row.deviation(metric))]
        seeds = " ".join(str(run.seeds["seed_everything"]) for run in row.finished)
        folders = ";".join(str(run.directory.root) for run in row.runs)
        settings = [_setting(row, key) for key in comparison.columns]
        counts = [len(row.finished), len(row.runs)]
        lines.append([*settings, *numbers, *counts, seeds, row.best_by, folders])
    text = io.StringIO()
    safe = ([literal.in_csv(c) if isinstance(c, str) else c for c in line] for line in lines)
    csv.writer(text).writerows(safe)
    return text.getvalue()


def draw(comparison: Comparison, picture: Path) -> None:
    """Unfinished runs are drawn too, as far as they have come."""
    from PIL import Image, PngImagePlugin

    keys, _ = _keys_and_notes(comparison)
    groups = {}
    for row in comparison.rows:
        label = ", ".join(f"{key}={_setting(row, key)}" for key in keys if key in row.settings)
        groups[label or "all runs"] = [run.directory.metrics for run in row.runs]
    mark = PngImagePlugin.PngInfo()
    mark.add_text("Comment", _MARK)
    with atomic.replacing(picture) as partial:
        draw_overlaid(groups, partial)
        with Image.open(partial) as drawn:
            drawn.load()
            drawn.save(partial, "PNG", pnginfo=mark)


def is_replaceable(path: Path) -> bool:
    """Whether nothing is there, or an earlier table or picture."""
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        content = file.read(1 << 24)
    is_csv = content.partition(b"\n")[0].strip().endswith(",".join(_CSV_COLUMNS).encode())
    is_markdown = content.startswith(b"| ") and content.endswith(f"<!-- {_MARK}. -->\n".encode())
    is_picture = content.startswith(b"\x89PNG") and _MARK.encode() in content[:200]
    return not content or is_csv or is_markdown or is_picture


def _keys_and_notes(comparison: Comparison) -> tuple[list[str], list[str]]:
    """Two tasks differ in many settings. Those that go with the task become a note, for room."""
    keys, notes = list(comparison.columns), without_credentials(comparison.notes)
    if any(len(row.finished) > 1 for row in comparison.rows):
        notes.insert(0, "Each cell is the mean ± the standard deviation over seeds.")
    if "model" in keys:
        tasks: dict[str, list[Row]] = {}
        for row in comparison.rows:
            tasks.setdefault(_setting(row, "model"), []).append(row)
        fixed = [
            key
            for key in keys
            if key not in ("model", "run")
            and all(len({_setting(row, key) for row in rows}) == 1 for rows in tasks.values())
        ]
        keys = [key for key in keys if key not in fixed]
        for task, (row, *_) in tasks.items():
            if own := [f"{key}={_setting(row, key)}" for key in fixed if key in row.settings]:
                notes.append(f"{task} has {', '.join(own)}.")
    return keys, notes


def _setting(row: Row, key: str) -> str:
    if key not in row.settings:
        return ""
    [value] = without_credentials({key: row.settings[key]}).values()  # Tables get shared.
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _shortened(texts: list[str]) -> list[str]:
    """Long values lose their start, unless that is what tells them apart."""
    short = [t if len(t) <= _WIDEST_SETTING else f"…{t[1 - _WIDEST_SETTING :]}" for t in texts]
    return short if len(set(short)) == len(set(texts)) else texts


def _count(row: Row) -> str:
    finished, total = len(row.finished), len(row.runs)
    return str(total) if finished == total else f"{finished} of {total}"


def _score(row: Row, metric: str) -> str:
    mean, deviation = row.mean(metric), row.deviation(metric)
    if mean is None or not math.isfinite(mean):
        return "" if mean is None else "not finite"
    form = ".2f" if best_mode(metric) == "max" or abs(mean) >= 10 else ".4f"
    form = ".2e" if 0 < abs(mean) < 1e-3 or abs(mean) >= 1e7 else form
    text = f"{mean:{form}}" + ("" if deviation is None else f" ± {deviation:{form}}")
    count = len(row.values(metric))
    return text if count == len(row.finished) else f"{text} ({count} of {len(row.finished)})"
