"""Questions that are nested under their context: SQuAD's JSON, and MRQA's JSON Lines."""

import json
from collections.abc import Iterator
from typing import Any

from .faults import BadRecord

Records = Iterator[tuple[str, Any]]

_JSON_TYPES: dict[type, str] = {list: "a list", str: "a string"}


def is_nested(first_line: str) -> bool:
    """Whether JSON Lines start with MRQA's header, a paragraph or an article."""
    try:
        first = json.loads(first_line)
    except (RecursionError, ValueError):
        return False
    if not isinstance(first, dict) or "question" in first:
        return False
    return _is_header(first) or isinstance(first.get("qas", first.get("paragraphs")), list)


def _is_header(line: Any) -> bool:
    return isinstance(line, dict) and line.keys() == {"header"}


def line_records(path: str, lines: Records) -> Records:
    for origin, line in lines:
        if isinstance(line, BadRecord):
            yield origin, line
        elif isinstance(line, dict) and "paragraphs" in line:
            yield from _article_records(path, line, origin)
        elif not _is_header(line):  # Files that were joined have several.
            yield from _paragraph_records(path, line, origin)


def records(path: str, articles: list[Any]) -> Records:
    for number, article in enumerate(articles, 1):
        yield from _article_records(path, article, f"{path}, article {number}")


def _article_records(path: str, article: Any, in_article: str) -> Records:
    try:
        paragraphs = _member(article, "paragraphs", list, in_article)
    except BadRecord as bad:
        yield bad.origin, bad
        return
    for number, paragraph in enumerate(paragraphs, 1):
        yield from _paragraph_records(path, paragraph, f"{in_article}, paragraph {number}")


def _paragraph_records(path: str, paragraph: Any, in_paragraph: str) -> Records:
    try:
        entries = _member(paragraph, "qas", list, in_paragraph)
    except BadRecord as bad:
        yield bad.origin, bad
        return
    for number, entry in enumerate(entries, 1):
        origin = f"{in_paragraph}, question {number}"
        if isinstance(entry, dict) and "id" in entry:
            origin = f"{path}, question {entry['id']}"
        try:
            record: Any = _question_record(
                entry, _member(paragraph, "context", str, origin), origin
            )
        except BadRecord as bad:
            record = bad
        yield origin, record


def _question_record(entry: Any, context: str, origin: str) -> dict[str, Any]:
    question = _member(entry, "question", str, origin)
    record = {key: entry[key] for key in ("id", "qid", "detected_answers") if key in entry}
    record |= {"question": question, "context": context}
    impossible = entry.get("is_impossible")
    if impossible not in (True, False, None):  # The string "false" would count as true.
        raise BadRecord(origin, f"'is_impossible' must be true or false, not {impossible!r}")
    if impossible or "answers" in entry:
        answers = [] if impossible else _member(entry, "answers", list, origin)
        answers = [{"text": answer} if isinstance(answer, str) else answer for answer in answers]
        record["answers"] = {
            "text": [_member(answer, "text", object, f"{origin}, answer") for answer in answers],
            "answer_start": [answer.get("answer_start") for answer in answers],
        }
    return record


def _member(parent: Any, key: str, kind: type, origin: str) -> Any:
    if not isinstance(parent, dict):
        raise BadRecord(origin, f"expected an object with {key!r}, not {parent!r:.60}")
    if key not in parent:
        raise BadRecord(origin, f"SQuAD's layout needs {key!r} here; found {list(parent)[:8]}")
    if not isinstance(parent[key], kind):
        raise BadRecord(origin, f"{key!r} must be {_JSON_TYPES[kind]}, not {parent[key]!r:.60}")
    return parent[key]
