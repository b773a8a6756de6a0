"""Exact match and F1 for extractive question answering, as the official scorers compute them."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from relit.metrics.qa_rules import KORQUAD_RULES, MLQA_RULES, OWN_RULES, SQUAD_RULES, Rules
from relit.runtime.errors import RelitError

# Scores are summed as integer billionths: such sums do not depend on batches or ranks, and need
# no float64 on the device.
_FULL_MARKS = 10**9


class QAMetric(Metric):
    """Exact match and F1 under one language's rules."""

    is_differentiable = False
    higher_is_better = True
    full_state_update = False

    # [2, 3]. Rows: questions with an answer, and without. Columns: possible, exact match, F1.
    marks: Tensor

    def __init__(self, rules: Rules, unanswerable: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rules = rules
        self.unanswerable = unanswerable
        self.add_state("marks", torch.zeros(2, 3, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, predictions: Sequence[str], references: Sequence[Sequence[str]]) -> None:
        """Score one prediction per question against its references (none if it is unanswerable)."""
        if isinstance(predictions, str) or any(isinstance(each, str) for each in references):
            raise RelitError(
                f"{type(self).__name__}: give a list of predictions and, for each, a list of "
                "reference answers, such as update(['Paris'], [['Paris', 'in Paris']])"
            )
        if len(predictions) != len(references):
            raise RelitError(
                f"{type(self).__name__}: {len(predictions)} predictions but {len(references)} "
                "lists of references; give one of each per question"
            )
        marks = [[0, 0, 0], [0, 0, 0]]
        for prediction, answers in zip(predictions, references, strict=True):
            exact_match, f1 = self._score(prediction, answers)
            row = marks[0] if len(answers) else marks[1]
            for column, score in enumerate((1, exact_match, f1)):
                row[column] += round(score * _FULL_MARKS)
        self.marks += torch.tensor(marks, device=self.marks.device)

    def compute(self) -> dict[str, Tensor]:
        """`exact_match` and `f1`, from 0 to 100; NaN if no question was scored."""
        marks = self.marks.cpu().double()
        groups = {"": marks.sum(dim=0)}
        if self.unanswerable:
            rows = zip(("has_answer_", "no_answer_"), marks, strict=True)
            groups |= {prefix: row for prefix, row in rows if row[0] > 0}
        return {
            prefix + name: (100 * row[column] / row[0]).float().to(self.marks.device)
            for prefix, row in groups.items()
            for column, name in enumerate(("exact_match", "f1"), start=1)
        }

    def best_thresholds(
        self,
        predictions: Sequence[str],
        references: Sequence[Sequence[str]],
        null_odds: Sequence[float],
    ) -> dict[str, float]:
        """The best scores to be had by withdrawing the predictions with the highest `null_odds`.

        As in SQuAD 2.0's scorer, a threshold is the odds of the last prediction that stays, or 0 if
        answering nothing is best, and a prediction that is empty already stays empty.
        """
        gains = [
            self._score(prediction, answers) if len(answers) else (-bool(prediction),) * 2
            for prediction, answers in zip(predictions, references, strict=True)
        ]
        by_odds = sorted(zip(null_odds, gains, strict=True), key=lambda pair: pair[0])
        results: dict[str, float] = {}
        for column, name in enumerate(("best_exact_match", "best_f1")):
            score = best = float(sum(not len(answers) for answers in references))
            threshold = 0.0
            for odds, gain in by_odds:
                score += gain[column]
                if score > best:
                    best, threshold = score, odds
            results |= {name: 100 * best / len(gains), f"{name}_threshold": threshold}
        return results

    def tuned_threshold(
        self,
        spans: Sequence[str],
        references: Sequence[Sequence[str]],
        null_odds: Sequence[float],
    ) -> dict[str, float]:
        """The highest F1 over all thresholds, given each question's best span, and one to get it.

        The threshold keeps clear of the odds on either side of it, so that it survives rounding.
        """
        score, gains = 0.0, defaultdict[float, float](float)
        for span, answers, odds in zip(spans, references, null_odds, strict=True):
            score += (abstaining := self._score("", answers)[1])
            if span:
                gains[odds] += self._score(span, answers)[1] - abstaining
        best, threshold = score, min(gains, default=1.0) - 1
        for odds, following in pairwise([*sorted(gains), math.inf]):
            score += gains[odds]
            if score > best:
                best, threshold = score, min(odds + 1, (odds + following) / 2)
        return {"tuned_f1": 100 * best / len(spans), "tuned_null_threshold": threshold}

    def _score(self, prediction: str, answers: Sequence[str]) -> tuple[float, float]:
        predicted = self.rules.words(prediction)
        accepted = [self.rules.words(answer) for answer in answers]
        if self.unanswerable:
            # Otherwise abstaining would match a reference such as "." or "the".
            accepted = [words for words in accepted if words]
        if not accepted:
            return not predicted, float(not predicted)
        units = self.rules.f1_units
        return predicted in accepted, max(_f1(units(predicted), units(each)) for each in accepted)


def _f1(predicted: list[str], reference: list[str]) -> float:
    shared = (Counter(predicted) & Counter(reference)).total()
    if not shared:
        return 0.0
    # This form rounds as the official scorers do, which decides between equally good thresholds.
    precision, recall = shared / len(predicted), shared / len(reference)
    return 2 * precision * recall / (precision + recall)


class SQuADv1(QAMetric):
    """SQuAD 1.1: F1 over English words, ignoring case, ASCII punctuation and articles.

    Args:
        **kwargs: Options of `torchmetrics.Metric`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(SQUAD_RULES, unanswerable=False, **kwargs)


class SQuADv2(QAMetric):
    """SQuAD 2.0: as 1.1, with the empty prediction for "no answer".

    Also reports `has_answer_exact_match`, `has_answer_f1`, `no_answer_exact_match` and
    `no_answer_f1`, each where there are such questions.

    Args:
        **kwargs: Options of `torchmetrics.Metric`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(SQUAD_RULES, unanswerable=True, **kwargs)


class KorQuAD(QAMetric):
    """KorQuAD 1.0: F1 over characters, because Korean particles attach to their words.

    Args:
        unanswerable: Treat and report unanswerable questions as `SQuADv2` does.
        **kwargs: Options of `torchmetrics.Metric`.
    """

    def __init__(self, unanswerable: bool = False, **kwargs: Any) -> None:
        super().__init__(KORQUAD_RULES, unanswerable, **kwargs)


class MLQA(QAMetric):
    """MLQA: ignores Unicode punctuation and the language's articles; Chinese goes by character.

    Args:
        language: The answers' language: ar, de, en, es, hi, vi or zh.
        unanswerable: Treat and report unanswerable questions as `SQuADv2` does.
        **kwargs: Options of `torchmetrics.Metric`.
    """

    def __init__(self, language: str, unanswerable: bool = False, **kwargs: Any) -> None:
        if language not in MLQA_RULES:
            raise RelitError(
                f"MLQA has no rules for language {language!r}; use one of {', '.join(MLQA_RULES)}"
            )
        super().__init__(MLQA_RULES[language], unanswerable, **kwargs)


def qa_metric(language: str, unanswerable: bool, **kwargs: Any) -> QAMetric:
    """The scorer for `language`. "en" is SQuAD's English, and "mlqa-en" is MLQA's."""
    known = sorted({*MLQA_RULES, *OWN_RULES, "ko", "mlqa-en"})
    if language not in known:
        raise RelitError(
            f"there are no QA scoring rules for language {language!r}; "
            f"use one of {', '.join(known)}"
        )
    if language == "en":
        return SQuADv2(**kwargs) if unanswerable else SQuADv1(**kwargs)
    if language == "ko":
        return KorQuAD(unanswerable, **kwargs)
    if language in OWN_RULES:
        return QAMetric(OWN_RULES[language], unanswerable, **kwargs)
    return MLQA(language.removeprefix("mlqa-"), unanswerable, **kwargs)
