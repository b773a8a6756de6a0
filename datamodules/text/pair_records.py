"""Pairs of a source and a target, from records or from parallel text files."""

import ast
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from relit.runtime.errors import RelitError

from ..pipeline.checking import as_text, required, text_field
from ..sources.faults import BadRecord
from ..sources.files import find_files, format_suffix
from ..sources.formats import SUFFIXES, Records
from ..sources.lines import encoding_fault, read_lines

SCHEMA = pa.schema(
    {"source": pa.string(), "target": pa.string(), "references": pa.list_(pa.string())}
)
_LAYOUT = "{source: FILE, target: FILE}"


def parallel_files(given: Any, split: str, numbered: bool = False) -> list[str] | None:
    """The files of sources, of targets and of further references; None if `given` has records.

    With `numbered` columns, a `.txt` file is a table of records.
    """
    if isinstance(given, str | Path) and Path(given).expanduser().is_file():
        if format_suffix(str(given)) in set(SUFFIXES) - ({".txt"} if not numbered else set()):
            return None
        if split != "predict":
            raise RelitError(
                f"{given} is not a file of records; for text, give {split}: {_LAYOUT}, or for "
                "tab-separated pairs in a .txt file, columns: {source: 0, target: 1}"
            )
        given = {"source": given}
    # A DatasetDict is a mapping too, and has its own message.
    if not isinstance(given, Mapping) or hasattr(given, "save_to_disk"):
        return None
    needed = ["source"] if split == "predict" else ["source", "target"]
    if not set(needed) <= set(given) <= {"source", "target", "true_labels"}:
        raise RelitError(f"{split} has the keys {list(given)}; parallel files are {_LAYOUT}")
    locations = [given[key] for key in needed]
    if split != "predict":
        locations += _as_list(given.get("true_labels") or [])
    files = []
    for location in locations:
        found = find_files(location) if isinstance(location, str | Path) else []
        if len(found) != 1:
            raise RelitError(f"{split}: {location!r:.60} must name one file, as in {_LAYOUT}")
        files += found
    return files


def read_parallel(files: list[str]) -> Records:
    rows = zip_longest(*map(read_lines, files))
    for number, row in enumerate(rows, 1):
        if None in row and "".join(filter(None, row)).strip():  # Spare blank lines do no harm.
            counts = [f"{file} has {sum(1 for _ in read_lines(file)):,} lines" for file in files]
            raise RelitError(f"{', but '.join(counts)}; parallel files must match line for line")
        source, *targets = (line or "" for line in row)
        record = {"source": source, "target": "".join(targets[:1]), "true_labels": targets[1:]}
        origin = f"{files[0]}, line {number}"
        faults = (
            BadRecord(origin, cause if file == files[0] else f"in {file}, {cause}")
            for file, line in zip(files, row, strict=True)
            if (cause := encoding_fault(line or ""))
        )
        yield origin, next(faults, record)


def parse(
    record: dict[str, Any], labelled: bool, languages: Sequence[str] | None
) -> dict[str, Any] | None:
    if "source" not in record and "translation" in record:
        record = record | _translation(record, labelled, languages)
    source = text_field(record, "source", allow_blank=True)
    if not labelled:  # A blank line stays, so that predictions line up with the input.
        return {"source": source, "target": "", "references": []}
    target = text_field(record, "target", allow_blank=True)
    if not (source.strip() or target.strip()):
        return None
    return {"source": source, "target": target, "references": _true_labels(record) or [target]}


def _translation(
    record: dict[str, Any], labelled: bool, languages: Sequence[str] | None
) -> dict[str, Any]:
    texts = record["translation"]
    if not isinstance(texts, Mapping):
        return {}
    if languages is None:
        raise RelitError(f"set `languages` to the source's and the target's, from {list(texts)}")
    sides = ("source", "target") if labelled else ("source",)
    return {
        side: texts[name] if name in texts else required(texts, name)
        for side, name in zip(sides, languages, strict=False)
    }


def _true_labels(record: dict[str, Any]) -> list[str]:
    given = record.get("true_labels")
    if isinstance(given, str) and _spells_a_list(given):
        raise RelitError(
            f"true_labels looks like a list saved as text, {given!r:.60}; save it as a list in "
            "JSON or Parquet, of one item if it is one reference"
        )
    labels = [] if given is None else _as_list(given)
    texts = [as_text(label, "each of true_labels", allow_blank=True) for label in labels]
    return [text for text in texts if text.strip()]


def _spells_a_list(text: str) -> bool:
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return text.startswith("[") and isinstance(ast.literal_eval(text), list)
    return False


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | np.ndarray) else [value]
