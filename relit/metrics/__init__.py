"""Scorers, as torchmetrics metrics. Scores run from 0 to 100."""

from relit.metrics.qa import MLQA, KorQuAD, SQuADv1, SQuADv2
from relit.metrics.text import BLEU, ROUGE, ChrF, ExactMatch

__all__ = ["BLEU", "MLQA", "ROUGE", "ChrF", "ExactMatch", "KorQuAD", "SQuADv1", "SQuADv2"]
