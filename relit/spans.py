"""From the start and end logits of a question's windows to its answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from relit.runtime.errors import RelitError

__all__ = ["Answer", "Candidate", "Window", "best_answer"]

# Stands in for infinity, which JSON cannot hold. Sums of a few of these stay finite in float64.
_LARGEST = float(np.finfo(np.float32).max)


@dataclass
class Window:
    """The model's output for one window of the context.

    Args:
        start_logits: [tokens].
        end_logits: [tokens].
        offsets: [tokens, 2], each token's character range in the context. (-1, -1) marks a token
            that cannot begin or end an answer: question, special, padding or whitespace.
        null_index: The token whose logits stand for "no answer", usually CLS.
    """

    start_logits: NDArray[np.floating]
    end_logits: NDArray[np.floating]
    offsets: NDArray[np.integer]
    null_index: int = 0


@dataclass
class Candidate:
    """A possible answer. `probability` is the softmax of the logit sum over the candidates."""

    text: str
    start_logit: float
    end_logit: float
    probability: float


@dataclass
class Answer:
    """A question's answer, which is "" if there is none.

    Args:
        text: The chosen answer.
        candidates: Best first. Where questions may be unanswerable, "" is always among them.
        null_odds: The score of "no answer" minus that of the best span (the largest float32 if
            there is no span), or None unless questions may be unanswerable.
    """

    text: str
    candidates: list[Candidate]
    null_odds: float | None


def best_answer(
    context: str,
    windows: Sequence[Window],
    *,
    n_best: int = 20,
    max_answer_tokens: int = 30,
    unanswerable: bool = False,
    null_threshold: float = 0.0,
) -> Answer:
    """Choose the span of `context` with the highest start plus end logit over all windows.

    Ties go to the span that starts first, then to the shorter one.

    Args:
        context: The text that the windows' offsets point into.
        windows: All windows of one question.
        n_best: How many starts and ends to pair in each window, and how many spans to keep.
        max_answer_tokens: The longest span considered.
        unanswerable: Whether "no answer" competes. Its score is the lowest over the windows,
            because every window that lacks the answer rightly votes for it.
        null_threshold: The answer is "" when `null_odds` exceeds this.
    """
    if n_best < 1 or max_answer_tokens < 1:
        raise RelitError(
            f"n_best ({n_best}) and max_answer_tokens ({max_answer_tokens}) must be at least 1"
        )
    if not windows:
        return Answer("", [], _LARGEST if unanswerable else None)

    ranges, logits = _best_spans(windows, n_best, max_answer_tokens)
    texts = [context[start:end] for start, end in ranges.tolist()]
    text = texts[0] if texts else ""
    null_odds = None
    if unanswerable:
        null = _null_logits(windows)
        null_odds = float(null.sum() - logits[0].sum()) if texts else _LARGEST
        if null_odds > null_threshold:
            text = ""
        texts, logits = [*texts, ""], np.vstack([logits, null])
    return Answer(text, _candidates(texts, logits), null_odds)


def _best_spans(
    windows: Sequence[Window], n_best: int, max_tokens: int
) -> tuple[NDArray[np.integer], NDArray[np.float64]]:
    """Character ranges [spans, 2] and logits [spans, 2] of the best distinct spans, best first."""
    per_window = [_window_spans(window, n_best, max_tokens) for window in windows]
    ranges, logits = (np.concatenate(parts) for parts in zip(*per_window, strict=True))
    order = np.lexsort((ranges[:, 1], ranges[:, 0], -logits.sum(axis=1)))
    # Overlapping windows, and the byte tokens of one character, propose the same range again.
    keys = ranges[order, 0].astype(np.int64) << 32 | ranges[order, 1].astype(np.int64)
    _, first_seen = np.unique(keys, return_index=True)
    kept = order[np.sort(first_seen)[:n_best]]
    return ranges[kept], logits[kept]


def _window_spans(
    window: Window, n_best: int, max_tokens: int
) -> tuple[NDArray[np.integer], NDArray[np.float64]]:
    """Character ranges [spans, 2] and logits [spans, 2] of every valid top start and end pair."""
    offsets = np.asarray(window.offsets).reshape(-1, 2)
    if not len(offsets) == len(window.start_logits) == len(window.end_logits):
        raise RelitError(
            f"a window has {len(offsets)} offsets, {len(window.start_logits)} start logits and "
            f"{len(window.end_logits)} end logits; it needs one of each per token"
        )
    tokens = np.flatnonzero(offsets[:, 1] > offsets[:, 0])  # those that cover some context
    start_logits = _finite(np.asarray(window.start_logits)[tokens])
    end_logits = _finite(np.asarray(window.end_logits)[tokens])
    starts = np.argsort(-start_logits, kind="stable")[:n_best]
    ends = np.argsort(-end_logits, kind="stable")[:n_best]

    lengths = tokens[ends] - tokens[starts, None] + 1  # [starts, ends]
    rows, columns = np.nonzero((lengths >= 1) & (lengths <= max_tokens))
    starts, ends = starts[rows], ends[columns]
    return (
        np.stack([offsets[tokens[starts], 0], offsets[tokens[ends], 1]], axis=1),
        np.stack([start_logits[starts], end_logits[ends]], axis=1),
    )


def _null_logits(windows: Sequence[Window]) -> NDArray[np.float64]:
    """The start and end logit [2] of "no answer" in the window that believes it least."""
    logits = _finite(
        np.array([(w.start_logits[w.null_index], w.end_logits[w.null_index]) for w in windows])
    )
    return logits[logits.sum(axis=1).argmin()]


def _candidates(texts: list[str], logits: NDArray[np.float64]) -> list[Candidate]:
    if not texts:
        return []
    scores = logits.sum(axis=1)
    weights = np.exp(scores - scores.max())
    rows = np.column_stack([logits, weights / weights.sum()]).tolist()
    return [Candidate(texts[i], *rows[i]) for i in np.argsort(-scores, kind="stable").tolist()]


def _finite(logits: NDArray[np.floating]) -> NDArray[np.float64]:
    if np.isnan(logits).any():
        raise RelitError(
            "the model's answer logits are NaN: training diverged or half precision overflowed; "
            "lower the learning rate, or use bf16 or 32-bit precision"
        )
    return logits.astype(np.float64).clip(-_LARGEST, _LARGEST)
