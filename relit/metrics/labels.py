"""Scores for classes and for scores. A prediction of None is no answer, and counts as wrong."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torchmetrics.functional import spearman_corrcoef


def class_scores(
    predictions: Sequence[str | None], references: Sequence[str], classes: Sequence[str]
) -> dict[str, float]:
    """F1 is the second class's if there are two, as in GLUE, and otherwise the mean over classes.

    From counts, as torchmetrics' confusion matrix would not hold thousands of free-form answers.
    """
    said, true = Counter(predictions), Counter(references)
    right = Counter(p for p, r in zip(predictions, references, strict=True) if p == r)
    size, hits = len(references), right.total()
    scored = classes[1:] if len(classes) == 2 else sorted(filter(None, {*said, *true}))
    f1 = [2 * right[name] / max(said[name] + true[name], 1) for name in scored]
    covariance = hits * size - sum(said[name] * count for name, count in true.items())
    spreads = [size**2 - sum(count**2 for count in side.values()) for side in (said, true)]
    return {
        "accuracy": 100 * hits / size,
        "f1": 100 * sum(f1) / len(f1),
        "matthews": 100 * covariance / math.sqrt(math.prod(spreads)) if all(spreads) else 0.0,
    }


def score_correlation(
    predictions: Sequence[float | None], references: Sequence[float]
) -> dict[str, float]:
    """No answer stands for the end of the references' range that is further from the truth."""
    low, high = min(references), max(references)
    filled = [
        (low if truth - low > high - truth else high) if given is None else given
        for given, truth in zip(predictions, references, strict=True)
    ]
    both = torch.tensor([filled, list(references)], dtype=torch.float64)
    return {"spearman": 100 * float(spearman_corrcoef(*both)) if low < high else 0.0}
