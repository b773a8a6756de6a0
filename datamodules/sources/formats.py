"""Parsing one file into records, each with the origin that an error about it starts with."""

import json
import logging
from collections.abc import Callable, Collection, Iterator
from itertools import chain
from typing import Any

from relit.runtime.errors import RelitError

from . import limits
from .files import format_suffix, joined, open_file, read_lines
from .tables import fold, read_table

logger = logging.getLogger("relit")

Records = Iterator[tuple[str, Any]]

_JSON_TYPES: dict[type, str] = {list: "a list", str: "a string"}


def read_file(path: str, wanted: Collection[str]) -> Records:
    """Yield a file's records under the file's own names. `wanted` are the names to expect."""
    record = None
    for record in reader_of(path)(path, wanted):
        yield record
    if record is None:
        logger.warning("%s: holds no records", path)


def reader_of(path: str) -> Callable[[str, Collection[str]], Records]:
    suffix = format_suffix(path)
    if suffix not in _READERS:
        raise RelitError(
            f"{path}: unknown format; the name must end in one of {', '.join(SUFFIXES)}, "
            "with .gz, .bz2, .xz or .zst after it if compressed"
        )
    return _READERS[suffix]


def _read_text(path: str, wanted: Collection[str]) -> Records:
    for number, line in enumerate(read_lines(path), 1):
        yield f"{path}, line {number}", line


def _read_parquet(path: str, wanted: Collection[str]) -> Records:
    from pyarrow.parquet import ParquetFile

    with open_file(path, seekable=True) as file:
        batches = ParquetFile(file, page_checksum_verification=True).iter_batches(batch_size=1024)
        rows = chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, row in enumerate(rows, 1):
            yield f"{path}, row {number}", row


def _read_json(path: str, wanted: Collection[str]) -> Records:
    is_lines, lines = json_layout(path)
    if is_lines:
        yield from _parse_lines(path, lines)
    else:
        document = parse_json(joined(lines, "\n", path, limits.JSON_DOCUMENT), path, 1)
        yield from _document_records(path, document, wanted)


def json_layout(path: str) -> tuple[bool, Iterator[str]]:
    """Whether the file is JSON Lines, and its lines. It and JSON often bear each other's name."""
    lines = read_lines(path)
    head, filled = [], []
    for line in lines:
        head.append(line)
        if line.strip():
            filled.append(line.strip())
        if len(filled) == 2:
            break
    if not filled:
        return True, iter(head)
    named_lines = format_suffix(path) != ".json" and filled[0].startswith('{"')
    return named_lines or (len(filled) == 2 and _is_json(filled[0])), chain(head, lines)


def _parse_lines(path: str, lines: Iterator[str]) -> Records:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield f"{path}, line {number}", parse_json(line, path, number)


def parse_json(text: str, path: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise RelitError(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON "
            f"at column {error.colno}: {error.msg.removesuffix(' at')}"
        ) from error
    except RecursionError as error:
        raise RelitError(
            f"{path}, line {first_line}: JSON cannot be read: it is nested too deeply"
        ) from error
    except ValueError as error:  # Python's limit on digits
        raise RelitError(f"{path}, line {first_line}: JSON cannot be read: {error}") from error


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (RecursionError, ValueError):
        return False
    return True


def _document_records(path: str, document: Any, wanted: Collection[str]) -> Records:
    folded = {fold(column) for column in wanted}

    def is_record(value: Any) -> bool:
        return isinstance(value, dict) and not folded.isdisjoint(map(fold, value))

    if is_record(document):  # JSON Lines with one line
        yield f"{path}, item 1", document
        return
    if isinstance(document, list):
        items = document
        is_squad = any(isinstance(item, dict) and "paragraphs" in item for item in items)
        is_squad = is_squad and not any(map(is_record, items))
    elif isinstance(document, dict) and "data" in document:
        items = _member(document, "data", list, path)
        is_squad = not all(is_record(item) and "paragraphs" not in item for item in items)
    else:
        found = f"has the keys {list(document)[:8]}" if isinstance(document, dict) else "is neither"
        raise RelitError(
            f"{path}: expected SQuAD's layout or records with {', '.join(wanted)}, "
            f"but the file {found}"
        )
    if is_squad:
        yield from _squad_records(path, items)
    else:
        for number, item in enumerate(items, 1):
            yield f"{path}, item {number}", item


def _squad_records(path: str, articles: list[Any]) -> Records:
    for article_number, article in enumerate(articles, 1):
        in_article = f"{path}, article {article_number}"
        paragraphs = _member(article, "paragraphs", list, in_article)
        for paragraph_number, paragraph in enumerate(paragraphs, 1):
            in_paragraph = f"{in_article}, paragraph {paragraph_number}"
            context = _member(paragraph, "context", str, in_paragraph)
            for number, entry in enumerate(_member(paragraph, "qas", list, in_paragraph), 1):
                origin = f"{in_paragraph}, question {number}"
                if isinstance(entry, dict) and "id" in entry:
                    origin = f"{path}, question {entry['id']}"
                yield origin, _squad_record(entry, context, origin)


def _squad_record(entry: Any, context: str, origin: str) -> dict[str, Any]:
    question = _member(entry, "question", str, origin)
    record = {"id": entry["id"]} if "id" in entry else {}
    record |= {"question": question, "context": context}
    impossible = entry.get("is_impossible")
    if impossible not in (True, False, None):  # the string "false" would count as true
        raise RelitError(f"{origin}: 'is_impossible' must be true or false, not {impossible!r}")
    if impossible or "answers" in entry:
        answers = [] if impossible else _member(entry, "answers", list, origin)
        record["answers"] = {
            key: [_member(answer, key, object, f"{origin}, answer") for answer in answers]
            for key in ("text", "answer_start")
        }
    return record


def _member(parent: Any, key: str, kind: type, origin: str) -> Any:
    if not isinstance(parent, dict):
        raise RelitError(f"{origin}: expected an object with {key!r}, not {parent!r:.60}")
    if key not in parent:
        raise RelitError(f"{origin}: SQuAD's layout needs {key!r} here; found {list(parent)[:8]}")
    if not isinstance(parent[key], kind):
        raise RelitError(f"{origin}: {key!r} must be {_JSON_TYPES[kind]}, not {parent[key]!r:.60}")
    return parent[key]


_READERS: dict[str, Callable[[str, Collection[str]], Records]] = {
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".parquet": _read_parquet,
    ".csv": read_table,
    ".tsv": read_table,
    ".txt": _read_text,
}
SUFFIXES = tuple(_READERS)
