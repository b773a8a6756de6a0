"""Scorers, as torchmetrics metrics. Scores run from 0 to 100."""

from relit.metrics.qa import MLQA, KorQuAD, SQuADv1, SQuADv2

__all__ = ["MLQA", "KorQuAD", "SQuADv1", "SQuADv2"]
