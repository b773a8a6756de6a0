"""Question-answering records, in the shapes that people save them."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from unicodedata import normalize

import numpy as np
import pyarrow as pa

from relit.runtime.errors import RelitError

from ..pipeline.checking import as_text, required, text_field

SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "question": pa.string(),
        "context": pa.string(),
        "references": pa.list_(pa.string()),
        "starts": pa.list_(pa.int32()),
    }
)


def parse(record: dict[str, Any], labelled: bool) -> dict[str, Any]:
    row: dict[str, Any] = {name: text_field(record, name) for name in ("id", "question", "context")}
    answers = _answers(record) if labelled else []
    for text, start in answers:
        found = row["context"][start : start + len(text)]
        if found != text:
            hint = _why_not_at(start, text, row["context"])
            raise RelitError(
                f"answer_start {start} points at {found!r:.60}, not at the answer {text!r:.60} "
                f"({hint})"
            )
    row["references"] = [text for text, _ in answers]
    row["starts"] = [start for _, start in answers]
    return row


def _why_not_at(start: int, text: str, context: str) -> str:
    if context.replace("\r\n", "\n").startswith(text, start):
        return "the context's line breaks have become CRLF; save them as LF"
    if normalize("NFC", context).startswith(normalize("NFC", text), start):
        return "accents have become separate characters; normalise the file to NFC"
    return f"it occurs at {context.find(text)}" if text in context else "it is not in the context"


def _answers(record: dict[str, Any]) -> list[tuple[str, int]]:
    if "answers" not in record and "answer" in record:  # A table with one answer per row.
        if record["answer"] in ("", None):
            return []
        answers: Any = {"text": record["answer"], "answer_start": record.get("answer_start")}
    else:
        answers = required(record, "answers")
    if isinstance(answers, str):
        answers = _from_cell(answers)
    pairs: list[tuple[str, int]] = []
    for answer in _as_list(answers):
        if not isinstance(answer, Mapping):
            raise RelitError(f"answers must have text and answer_start, but has {answer!r:.60}")
        texts, starts = (_as_list(required(answer, name)) for name in ("text", "answer_start"))
        if len(texts) != len(starts):
            raise RelitError(f"answers has {len(texts)} texts but {len(starts)} answer_start")
        pairs += [(as_text(t, "an answer"), _offset(s)) for t, s in zip(texts, starts, strict=True)]
    return pairs


def _from_cell(cell: str) -> Any:
    """A table's cell holds JSON or, when pandas wrote it, a Python literal."""
    for decode in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return decode(cell)
    raise RelitError(
        f'answers must be like {{"text": ["Paris"], "answer_start": [0]}}, not {cell!r:.60}; '
        "a table may instead have the columns answer and answer_start"
    )


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | np.ndarray) else [value]


def _offset(value: Any) -> int:
    # Tables give text, and a column with gaps turns 17 into 17.0.
    with suppress(TypeError, ValueError):
        if not isinstance(value, bool) and float(value).is_integer() and float(value) >= 0:
            return int(float(value))
    raise RelitError(f"answer_start must be a whole number from 0, not {value!r:.60}")
