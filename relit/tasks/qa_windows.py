"""How a question and its context become windows, the same in training and in `answer`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from relit.runtime.errors import RelitError
from relit.tasks import long_texts
from relit.tasks.pairs import IGNORED

_TOKENISED_AT_ONCE = 500


@dataclass(frozen=True)
class WindowSize:
    max_length: int = 384
    overlap: int = 128

    @classmethod
    def fitting(cls, positions: int | None) -> "WindowSize":
        """The default, scaled down for a model with fewer positions."""
        length = min(cls.max_length, positions or cls.max_length)
        return cls(length, length * cls.overlap // cls.max_length)


@dataclass
class TokenisedPair:
    input_ids: list[int]
    token_type_ids: list[int]
    offsets: list[tuple[int, int]] | np.ndarray
    # 0 for the question, 1 for the context, None for special tokens.
    sequence_ids: list[int | None]


def check_tokenizer(tokenizer: Any) -> None:
    if not tokenizer.is_fast:
        raise RelitError("question answering needs a fast tokenizer, for its character offsets")


def tokenised(records: list[dict[str, Any]], tokenizer: Any) -> Iterator[TokenisedPair]:
    for start in range(0, len(records), _TOKENISED_AT_ONCE):
        chunk = records[start : start + _TOKENISED_AT_ONCE]
        short = [record for record in chunk if not long_texts.is_long(record["context"], tokenizer)]
        questions, contexts = ([one[name] for one in short] for name in ("question", "context"))
        encodings = iter(_encodings(tokenizer, questions, contexts) if short else ())
        for record in chunk:
            if long_texts.is_long(record["context"], tokenizer):
                yield _in_pieces(tokenizer, record["question"], record["context"])
            else:
                one = next(encodings)
                yield TokenisedPair(one.ids, one.type_ids, one.offsets, one.sequence_ids)


def _encodings(tokenizer: Any, questions: list[str], contexts: list[str]) -> list[Any]:
    # Unless it is hushed, the tokenizer warns of long inputs, which become windows.
    stripped = [question.strip() for question in questions]
    return tokenizer(stripped, contexts, truncation=False, verbose=False).encodings


def _in_pieces(tokenizer: Any, question: str, context: str) -> TokenisedPair:
    def encode(piece: str) -> Any:
        return _encodings(tokenizer, [question], [piece])[0]

    tokens = long_texts.in_pieces(encode, context, sequence=1)
    sequence_ids = [None if n < 0 else n for n in tokens[:, long_texts.SEQUENCE].tolist()]
    ids, types = (tokens[:, column].tolist() for column in (long_texts.ID, long_texts.TYPE))
    return TokenisedPair(ids, types, tokens[:, long_texts.START : long_texts.END + 1], sequence_ids)


def offsets_from(stored: bytes) -> np.ndarray:
    """A window's `offsets` as [tokens, 2]."""
    return np.frombuffer(stored, np.int32).reshape(-1, 2)


def _trimmed(context: str, offsets: list[tuple[int, int]] | np.ndarray) -> np.ndarray:
    """[tokens, 2] without the spaces that BPE and SentencePiece attach; -1 if nothing is left."""
    spans = np.array(offsets, dtype=np.int32).reshape(-1, 2)
    visible = np.flatnonzero(~np.fromiter(map(str.isspace, context), bool, len(context)))
    first, after = np.searchsorted(visible, spans.T)
    trimmed = np.full_like(spans, -1)
    kept = first < after
    trimmed[kept] = np.stack([visible[first[kept]], visible[after[kept] - 1] + 1], axis=1)
    return trimmed


def answer_span(record: dict[str, Any]) -> tuple[int, int] | None:
    """The characters of the answer that is trained on: the first whose place is known."""
    if record.get("span"):
        return record["span"][0], record["span"][1]
    answers = zip(record["references"], record.get("starts", ()), strict=True)
    return next(((start, start + len(text)) for text, start in answers if start >= 0), None)


def _answer_tokens(record: dict[str, Any], offsets: np.ndarray) -> tuple[int, int] | None:
    """The answer's first and last token in the context."""
    if (span := answer_span(record)) is None:
        return None
    touching = np.flatnonzero((offsets[:, 1] > span[0]) & (offsets[:, 0] < span[1]))
    if len(touching) == 0:
        answer = record["context"][slice(*span)]
        raise RelitError(f"the tokenizer drops all of the answer {answer!r:.60}")
    return int(touching[0]), int(touching[-1])


def nearest_answer(record: dict[str, Any], pair: TokenisedPair) -> str:
    """What a model says that picks the right tokens. A token may reach beyond the answer."""
    head, size = pair.sequence_ids.index(1), pair.sequence_ids.count(1)
    offsets = _trimmed(record["context"], pair.offsets[head : head + size])
    tokens = _answer_tokens(record, offsets)
    return (
        "" if tokens is None else record["context"][offsets[tokens[0], 0] : offsets[tokens[1], 1]]
    )


def windows(
    record: dict[str, Any], pair: TokenisedPair, max_length: int, overlap: int, cls_id: int | None
) -> Iterator[dict[str, Any]]:
    """Each window repeats the question. One without the whole answer targets the CLS token.

    If there are references but none has a place in the context, the targets are IGNORED.
    """
    size = pair.sequence_ids.count(1)
    if size == 0:
        raise RelitError("the tokenizer drops all of the context")
    head = pair.sequence_ids.index(1)
    tail = len(pair.input_ids) - head - size
    room = max_length - head - tail
    if room <= overlap:
        raise RelitError(
            f"the question and special tokens take {head + tail} of max_length {max_length} "
            f"tokens, which leaves no more context than the overlap of {overlap}; "
            "raise max_length, lower overlap or shorten the question"
        )
    offsets = _trimmed(record["context"], pair.offsets[head : head + size])
    answer = _answer_tokens(record, offsets)
    for first in range(0, max(size - overlap, 1), room - overlap):
        after = min(first + room, size)
        input_ids, token_type_ids = (
            row[:head] + row[head + first : head + after] + row[head + size :]
            for row in (pair.input_ids, pair.token_type_ids)
        )
        null_index = input_ids.index(cls_id) if cls_id is not None and cls_id in input_ids else 0
        start = end = IGNORED if answer is None and record["references"] else null_index
        if answer is not None and first <= answer[0] and answer[1] < after:
            start, end = (head + token - first for token in answer)
        window_offsets = np.full((len(input_ids), 2), -1, dtype=np.int32)
        window_offsets[head : head + after - first] = offsets[first:after]
        yield {
            "input_ids": input_ids,
            "token_type_ids": token_type_ids,
            "start_positions": start,
            "end_positions": end,
            "null_index": null_index,
            "offsets": window_offsets.tobytes(),
        }
