"""Scorers, as torchmetrics metrics. Scores run from 0 to 100."""

from typing import TYPE_CHECKING

from relit.runtime.lazy import lazy_exports

# `relit compare` reads directions.py, and must not load torch on the way.
if TYPE_CHECKING:
    from .qa import MLQA, KorQuAD, SQuADv1, SQuADv2
    from .text import BLEU, ROUGE, ChrF, ExactMatch
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = ["BLEU", "MLQA", "ROUGE", "ChrF", "ExactMatch", "KorQuAD", "SQuADv1", "SQuADv2"]
