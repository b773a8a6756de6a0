"""Question-answering records, in the shapes that people save them."""

import ast
import json
import math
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
        # The characters to train on, where the data gives them apart from the references.
        "span": pa.list_(pa.int32()),
        # What was done to find the answers, as phrases that are counted for the user.
        "repairs": pa.list_(pa.string()),
    }
)
# The start of a reference that is only a text. Scores need no more.
_UNPLACED = -1
# How far a wrong answer_start may be from its answer, in characters.
_NEARBY = 5
_MOVED = "answers whose answer_start was slightly off, and was moved"
_FOUND = "answers without answer_start that were found, as they occur only once"


def parse(record: dict[str, Any], labelled: bool) -> dict[str, Any]:
    """A row has `span` and `repairs` only if it needs them, as its keys are in its fingerprint."""
    key = next((name for name in ("id", "qid") if record.get(name) is not None), None)
    row: dict[str, Any] = {"id": key and text_field(record, key)}
    row |= {name: text_field(record, name) for name in ("question", "context")}
    context, answers = row["context"], _answers(record) if labelled else []
    texts, given = [text for text, _ in answers], [start for _, start in answers]
    starts = [_placed(text, start, context) for text, start in answers]
    repairs = [_MOVED for old, new in zip(given, starts, strict=True) if old != new]
    if texts and max(starts) == _UNPLACED:
        once = (at for at, text in enumerate(texts) if context.count(text) == 1)
        if span := _detected_span(record, context):
            row["span"] = span
        elif (number := next(once, None)) is not None:
            starts[number] = context.find(texts[number])
            repairs.append(_FOUND)
    return row | {"references": texts, "starts": starts} | ({"repairs": repairs} if repairs else {})


def _placed(text: str, start: int, context: str) -> int:
    """Where the answer is that `start` means."""
    if start == _UNPLACED or context.startswith(text, start):
        return start
    # JavaScript and Java count UTF-16 units, of which an emoji has two.
    in_units = len(context.encode("utf-16-le")[: 2 * start].decode("utf-16-le", "ignore"))
    if context.startswith(text, in_units):
        return in_units
    before, after = context.rfind(text, 0, start + len(text)), context.find(text, start)
    found = [at for at in (before, after) if at >= 0]
    nearest = min(found, key=lambda at: abs(at - start), default=None)
    if nearest is not None and abs(nearest - start) <= _NEARBY:
        return nearest
    if context.replace("\r\n", "\n").startswith(text, start):
        hint = "the context's line breaks have become CRLF; save them as LF"
    elif normalize("NFC", context).startswith(normalize("NFC", text), start):
        hint = "accents have become separate characters; normalise the file to NFC"
    else:
        hint = "it is not in the context" if nearest is None else f"it occurs at {nearest}"
    raise RelitError(
        f"answer_start {start} points at {context[start : start + len(text)]!r:.60}, "
        f"not at the answer {text!r:.60} ({hint})"
    )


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
            answer = {"text": as_text(answer, "an answer")}
        texts, starts = _as_list(required(answer, "text")), answer.get("answer_start")
        starts = [None] * len(texts) if starts is None else _as_list(starts)
        if len(texts) != len(starts):
            raise RelitError(f"answers has {len(texts)} texts but {len(starts)} answer_start")
        pairs += [(as_text(t, "an answer"), _offset(s)) for t, s in zip(texts, starts, strict=True)]
    return pairs


def _detected_span(record: dict[str, Any], context: str) -> list[int] | None:
    """The first of MRQA's `detected_answers`, whose text may differ from every reference."""
    if (detected := record.get("detected_answers")) is None:
        return None
    try:
        # MRQA's own files have lists of objects, and `datasets` turns them into objects of lists.
        spans = [span for answer in _as_list(detected) for span in answer["char_spans"]]
        if not spans:
            return None
        ends = (spans[0]["start"], spans[0]["end"]) if isinstance(spans[0], Mapping) else spans[0]
        first, last = (_offset(_as_list(end)[0]) for end in ends)
    except (LookupError, TypeError, ValueError):
        raise RelitError(f"detected_answers needs char_spans, not {detected!r:.60}") from None
    if not 0 <= first <= last < len(context):
        raise RelitError(f"char_spans [{first}, {last}] is not within the context")
    return [first, last + 1]


class _ArraysAsLists(ast.NodeTransformer):
    """`Dataset.to_csv` writes a list as NumPy prints it: array(['Paris'], dtype=object)."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return node.args[0] if is_array else node


def _literal(cell: str) -> Any:
    return ast.literal_eval(_ArraysAsLists().visit(ast.parse(cell.strip(), mode="eval")))


def _from_cell(cell: str) -> Any:
    """A table's cell holds JSON or, when pandas wrote it, a Python literal."""
    for decode in (json.loads, _literal):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(value := decode(cell), list | tuple | dict):
                return value
    raise RelitError(
        f'answers must be like {{"text": ["Paris"], "answer_start": [0]}}, not {cell!r:.60}; '
        "a table may instead have the columns answer and answer_start"
    )


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | np.ndarray) else [value]


def _offset(value: Any) -> int:
    # Tables give text, and a column with gaps turns 17 into 17.0 and a gap into NaN.
    if value is None or (isinstance(value, str) and not value.strip()):
        return _UNPLACED
    with suppress(TypeError, ValueError, OverflowError):
        if math.isnan(number := float(value)):
            return _UNPLACED
        if not isinstance(value, bool) and number.is_integer() and number >= _UNPLACED:
            return int(number)
    raise RelitError(f"answer_start must be a whole number from 0, not {value!r:.60}")
