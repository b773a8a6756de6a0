import json
import math
import re
from dataclasses import asdict

import numpy as np
import pytest

from relit import RelitError
from relit.spans import Answer, Window, best_answer

PARIS = "Paris is in France"
OUTSIDE = (-1, -1)


def words(context):
    return [match.span() for match in re.finditer(r"\S+", context)]


def window(starts, ends, offsets, null_index=0):
    return Window(np.float32(starts), np.float32(ends), np.array(offsets), null_index)


def plain_loop(context, windows, n_best, max_tokens, unanswerable, threshold):
    """The answer, [(text, score)] and null odds, one pair at a time."""
    scores = {}
    for w in windows:
        inside = [i for i, pair in enumerate(w.offsets) if pair[0] >= 0]
        for first in sorted(inside, key=lambda i: -w.start_logits[i])[:n_best]:
            for last in sorted(inside, key=lambda i: -w.end_logits[i])[:n_best]:
                if first <= last < first + max_tokens:
                    span = w.offsets[first][0], w.offsets[last][1]
                    score = float(w.start_logits[first]) + float(w.end_logits[last])
                    scores[span] = max(score, scores.get(span, -math.inf))
    spans = sorted(scores, key=lambda span: (-scores[span], span))[:n_best]
    ranked = [(context[start:end], scores[start, end]) for start, end in spans]
    text = ranked[0][0] if ranked else ""
    if not unanswerable:
        return text, ranked, None
    null = min(float(w.start_logits[0]) + float(w.end_logits[0]) for w in windows)
    odds = null - ranked[0][1] if ranked else float(np.finfo(np.float32).max)
    ranked = sorted([*ranked, ("", null)], key=lambda pair: -pair[1])
    return ("" if odds > threshold else text), ranked, odds


@pytest.mark.parametrize("ties", [False, True])
def test_agrees_with_a_plain_loop(ties):
    rng = np.random.default_rng(0)
    context = " ".join(f"w{i}" for i in range(60))
    for _ in range(300):
        windows = []
        for first in rng.integers(0, 40, size=rng.integers(1, 5)):
            inside = words(context)[first : first + rng.integers(0, 40)]
            inside = [OUTSIDE if rng.random() < 0.1 else pair for pair in inside]
            offsets = [OUTSIDE] * 3 + inside + [OUTSIDE] * 2
            logits = rng.normal(size=(2, len(offsets)))
            windows.append(window(*(logits.round() if ties else logits), offsets))
        n_best, max_tokens = rng.integers(1, 25, size=2).tolist()
        unanswerable, threshold = bool(rng.integers(2)), float(rng.integers(-5, 1))

        answer = best_answer(
            context,
            windows,
            n_best=n_best,
            max_answer_tokens=max_tokens,
            unanswerable=unanswerable,
            null_threshold=threshold,
        )

        text, ranked, odds = plain_loop(
            context, windows, n_best, max_tokens, unanswerable, threshold
        )
        assert (answer.text, answer.null_odds) == (text, odds)
        assert [(c.text, c.start_logit + c.end_logit) for c in answer.candidates] == ranked
        total = sum(math.exp(score) for _, score in ranked)
        assert [c.probability for c in answer.candidates] == pytest.approx(
            [math.exp(score) / total for _, score in ranked]
        )


def test_worked_example():
    answer = best_answer(PARIS, [window([1, 0, 0, 4], [2, 0, 0, 3], words(PARIS))], n_best=2)
    assert (answer.text, answer.null_odds) == ("France", None)
    assert [(c.text, round(c.probability, 3)) for c in answer.candidates] == [
        ("France", 0.953),
        (PARIS, 0.047),
    ]


def test_best_logits_outside_the_context_still_give_a_span():
    logits = [9] * 30 + [0, 0, 0, 1] + [9] * 30
    offsets = [OUTSIDE] * 30 + words(PARIS) + [OUTSIDE] * 30
    assert best_answer(PARIS, [window(logits, logits, offsets)]).text == "France"


def test_one_window_with_the_answer_outvotes_two_without():
    offsets = [OUTSIDE, *words(PARIS)]
    without = window([9, 0, 0, 0, 0], [9, 0, 0, 0, 0], offsets)
    holding = window([1, 0, 0, 0, 4], [1, 0, 0, 0, 4], offsets)
    answer = best_answer(PARIS, [without, holding, without], unanswerable=True)
    assert (answer.text, answer.null_odds) == ("France", -6)
    assert best_answer(PARIS, [without] * 3, unanswerable=True).text == ""


@pytest.mark.parametrize(("threshold", "text"), [(1.9, ""), (2.0, "Paris")])
def test_null_must_exceed_the_threshold(threshold, text):
    cls_last = window([1, 2], [1, 2], [(0, 5), OUTSIDE], null_index=1)
    assert best_answer(PARIS, [cls_last], unanswerable=True, null_threshold=threshold).text == text


def test_no_candidate_gives_the_empty_answer():
    empty = window([-5, 0], [-5, 0], [OUTSIDE, OUTSIDE])
    assert best_answer("", [empty]) == best_answer("", []) == Answer("", [], None)
    answer = best_answer("", [empty], unanswerable=True)
    assert [(c.text, c.probability) for c in answer.candidates] == [("", 1)]
    assert answer.text == "" and answer.null_odds > 0


def test_a_span_seen_twice_is_one_candidate_with_its_better_score():
    windows = [window([1], [1], [(12, 18)]), window([2], [3], [(12, 18)])]
    [candidate] = best_answer(PARIS, windows).candidates
    assert asdict(candidate) == {
        "text": "France",
        "start_logit": 2,
        "end_logit": 3,
        "probability": 1,
    }


def test_whitespace_tokens_sit_inside_a_span_and_count_towards_its_length():
    spaced = [window([5, 9, 0], [0, 9, 4], [(0, 3), OUTSIDE, (5, 9)])]
    assert best_answer("New\n York", spaced, max_answer_tokens=3).text == "New\n York"
    assert best_answer("New\n York", spaced, max_answer_tokens=2).text == "New"


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("logits", [[-np.inf] * 3, [np.inf, -np.inf, np.inf], [0, 6e4, -6e4]])
def test_extreme_logits_give_strict_json(dtype, logits):
    logits = np.array(logits, dtype)
    extreme = Window(logits, logits, np.array([OUTSIDE, (0, 5), (6, 8)], np.int32))
    answer = asdict(best_answer(PARIS, [extreme], unanswerable=True))
    assert json.loads(json.dumps(answer, allow_nan=False)) == answer
    assert sum(c["probability"] for c in answer["candidates"]) == pytest.approx(1)


def test_nan_is_an_error_unless_it_is_on_padding():
    assert best_answer(PARIS, [window([0, np.nan], [0, np.nan], [(0, 5), OUTSIDE])]).text == "Paris"
    with pytest.raises(RelitError, match="NaN"):
        best_answer(PARIS, [window([np.nan], [0], [(0, 5)])])


def test_bad_arguments_are_explained():
    with pytest.raises(RelitError, match="at least 1"):
        best_answer(PARIS, [window([0], [0], [(0, 5)])], n_best=0)
    with pytest.raises(RelitError, match="one of each per token"):
        best_answer(PARIS, [window([0, 0], [0, 0], [(0, 5)])])
