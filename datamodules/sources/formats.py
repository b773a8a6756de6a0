"""Parsing one file into records, each with the origin that an error about it starts with."""

import json
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from relit.runtime.errors import RelitError
from relit.runtime.log import log

from . import limits, parquet, squad
from .faults import BadRecord
from .files import format_suffix
from .lines import decoded, encoding_fault, read_lines, read_whole
from .naming import ReadOptions, fold
from .tables import read_table

# Each record comes with its origin. A `BadRecord` stands in the place of one that cannot be read.
Records = Iterator[tuple[str, Any]]
Reader = Callable[[str, ReadOptions], Records]


def read_file(path: str, options: ReadOptions) -> Records:
    """Yield a file's records under the file's own names."""
    record = None
    for record in reader_of(path, options)(path, options):
        yield record
    if record is None:
        log.warning(f"{path}: holds no records")


def reader_of(path: str, options: ReadOptions) -> Reader:
    suffix = format_suffix(path)
    if suffix == ".txt" and options.numbered:
        return read_table
    if suffix not in _READERS:
        raise RelitError(
            f"{path}: unknown format; the name must end in one of {', '.join(SUFFIXES)}, "
            "with .gz, .bz2, .xz or .zst after it if compressed"
        )
    return _READERS[suffix]


def _read_text(path: str, options: ReadOptions) -> Records:
    for number, line in enumerate(read_lines(path), 1):
        yield text_record(path, number, line)


def text_record(path: str, number: int, line: str) -> tuple[str, Any]:
    origin = f"{path}, line {number}"
    return origin, BadRecord(origin, cause) if (cause := encoding_fault(line)) else line


def json_record(path: str, number: int, line: str) -> tuple[str, Any]:
    origin, text = text_record(path, number, line)
    try:
        return origin, _parse_json(text, path, number) if isinstance(text, str) else text
    except BadRecord as bad:
        return origin, bad


def _read_json(path: str, options: ReadOptions) -> Records:
    lines = filled_lines(path)
    head = list(islice(lines, 2))
    if _are_json_lines(path, head):
        records = (json_record(path, number, line) for number, line in chain(head, lines))
        nested = "question" in options.fields and head and squad.is_nested(head[0][1])
        yield from squad.line_records(path, records) if nested else records
        return
    try:
        if len(head) == 1 and not encoding_fault(head[0][1]):  # The file has been read to its end.
            number, text = head.pop()
        else:
            number, text = 1, decoded(path, read_whole(path, limits.JSON_DOCUMENT))
        document = _parse_json(text, path, number)
    except BadRecord as bad:  # Nothing can be read past a fault in a document.
        raise RelitError(str(bad)) from None
    del text
    yield from _document_records(path, document, options.expected)


def filled_lines(path: str) -> Iterator[tuple[int, str]]:
    return (pair for pair in enumerate(read_lines(path), 1) if pair[1].strip())


def is_json_lines(path: str) -> bool:
    """Whether each line is one record, in JSON."""
    if "json" not in format_suffix(path):
        return False
    head = list(islice(filled_lines(path), 2))
    return _are_json_lines(path, head) and not (head and squad.is_nested(head[0][1]))


def _are_json_lines(path: str, head: list[tuple[int, str]]) -> bool:
    """JSON Lines and JSON often bear each other's name, so the first two lines decide."""
    if not head or (format_suffix(path) != ".json" and head[0][1].lstrip().startswith('{"')):
        return True
    if len(head) == 1:
        return False
    first, second = (line.strip() for _, line in head)
    fault = _fault_position(first)
    # A document's first line is valid up to its end. A line that fails sooner is a bad record.
    return fault is None or (fault < len(first) and _fault_position(second) is None)


def _fault_position(line: str) -> int | None:
    try:
        json.loads(line)
    except (RecursionError, ValueError) as error:
        return getattr(error, "pos", 0)
    return None


def _parse_json(text: str, path: str, first_line: int) -> Any:
    line = first_line
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line += error.lineno - 1
        cause = f"not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}"
    except RecursionError:
        cause = "JSON cannot be read: it is nested too deeply"
    except ValueError as error:  # Python limits the digits of a number.
        cause = f"JSON cannot be read: {error}"
    raise BadRecord(f"{path}, line {line}", cause)


def _document_records(path: str, document: Any, wanted: list[str]) -> Records:
    folded = {fold(column) for column in wanted}

    def is_record(value: Any) -> bool:
        return isinstance(value, dict) and not folded.isdisjoint(map(fold, value))

    if is_record(document):  # This is JSON Lines with one line.
        yield f"{path}, item 1", document
        return
    if isinstance(document, list):
        items = document
        is_squad = any(isinstance(item, dict) and "paragraphs" in item for item in items)
        is_squad = is_squad and not any(map(is_record, items))
    elif isinstance(document, dict) and "data" in document:
        items = document["data"]
        if not isinstance(items, list):
            raise RelitError(f"{path}: 'data' must be a list, not {items!r:.60}")
        is_squad = not any(is_record(item) and "paragraphs" not in item for item in items)
    else:
        found = f"has the keys {list(document)[:8]}" if isinstance(document, dict) else "is neither"
        raise RelitError(
            f"{path}: expected SQuAD's layout or records with {', '.join(wanted)}, "
            f"but the file {found}"
        )
    if is_squad:
        yield from squad.records(path, items)
    else:
        for number, item in enumerate(items, 1):
            yield f"{path}, item {number}", item


_READERS: dict[str, Reader] = {
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".parquet": lambda path, _: parquet.read_rows(path),
    ".csv": read_table,
    ".tsv": read_table,
    ".txt": _read_text,
}
SUFFIXES = tuple(_READERS)
