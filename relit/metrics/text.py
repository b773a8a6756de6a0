"""Scores for generated text, computed by sacrebleu and rouge-score themselves."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import regex
import torch
from torch import Tensor
from torchmetrics import Metric

from relit.runtime.errors import RelitError
from relit.runtime.log import log

# Scripts that put no spaces between words.
_UNSPACED = (
    r"[[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
    r"&&[\p{L}\p{Nd}\p{Nl}]]"
)
_SPACED = rf"[[\p{{L}}\p{{Nd}}]--[\p{{Latin}}\p{{Common}}{_UNSPACED}]]"
_NOT_LATIN_WORD = rf"{_UNSPACED}\p{{M}}*|{_SPACED}[{_SPACED}\p{{M}}]*"
_ROUGE_KINDS = ("rouge1", "rouge2", "rougeL", "rougeLsum")
# F1 is summed in billionths, as integers.
_FULL_MARKS = 10**9


class _TextMetric(Metric):
    """Keeps integer sums, which do not depend on batches or ranks and need no float64."""

    is_differentiable = False
    higher_is_better = True
    full_state_update = False

    sums: Tensor

    def __init__(self, size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("sums", torch.zeros(size, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, predictions: Sequence[str], references: Sequence[str | Sequence[str]]) -> None:
        """Score each prediction against its reference, or its list of references."""
        lists = [[each] if isinstance(each, str) else list(each) for each in references]
        unlisted = isinstance(predictions, str) or isinstance(references, str)
        if unlisted or len(predictions) != len(lists) or not all(lists):
            raise RelitError(
                f"{type(self).__name__}: give a list of predictions and, for each, a reference or "
                "a list of them, such as update(['a cat'], [['a cat', 'one cat']])"
            )
        if lists:
            rows = self._statistics(list(predictions), lists)
            self.sums += torch.tensor(rows, device=self.sums.device).sum(dim=0)

    def _statistics(self, predictions: list[str], references: list[list[str]]) -> list[list[int]]:
        raise NotImplementedError


class _SacreMetric(_TextMetric):
    def __init__(self, scorer: Any, **kwargs: Any) -> None:
        # Only these two private methods let a corpus be scored in pieces.
        (empty,) = scorer._extract_corpus_statistics([""], [[""]])
        super().__init__(len(empty), **kwargs)
        self._scorer = scorer

    def _statistics(self, predictions: list[str], references: list[list[str]]) -> list[list[int]]:
        # sacrebleu takes all first references, then all second ones, with None where there is none.
        streams = [
            [each[nth] if nth < len(each) else None for each in references]
            for nth in range(max(map(len, references)))
        ]
        return self._scorer._extract_corpus_statistics(predictions, streams)

    def compute(self) -> Tensor:
        """The corpus score, from 0 to 100."""
        score = self._scorer._compute_score_from_stats(self.sums.tolist()).score
        return torch.tensor(float(score), device=self.sums.device)


class BLEU(_SacreMetric):
    """sacrebleu's corpus BLEU, with its defaults.

    Args:
        tokenize: A sacrebleu tokenizer, such as 13a, intl, zh or char.
        lowercase: Ignore case.
        **kwargs: Options of `torchmetrics.Metric`.
    """

    def __init__(self, tokenize: str = "13a", lowercase: bool = False, **kwargs: Any) -> None:
        from sacrebleu.metrics import BLEU as Scorer

        if tokenize not in Scorer.TOKENIZERS:
            known = ", ".join(Scorer.TOKENIZERS)
            raise RelitError(f"BLEU has no tokenizer {tokenize!r}; use one of {known}")
        super().__init__(Scorer(tokenize=tokenize, lowercase=lowercase), **kwargs)
        self._splits_at_spaces = tokenize in ("13a", "intl")

    def _statistics(self, predictions: list[str], references: list[list[str]]) -> list[list[int]]:
        text = "".join(each[0] for each in references[:100])
        if self._splits_at_spaces and 2 * len(regex.findall(f"(?V1){_UNSPACED}", text)) > len(text):
            log.warning(
                "BLEU counts words between spaces, which these references do not have; "
                'use relit.metrics.BLEU(tokenize="zh") or "char"'
            )
        return super()._statistics(predictions, references)


class ChrF(_SacreMetric):
    """sacrebleu's corpus chrF, with its defaults.

    Args:
        word_order: The longest word n-gram; 2 gives chrF++.
        **kwargs: Options of `torchmetrics.Metric`.
    """

    def __init__(self, word_order: int = 0, **kwargs: Any) -> None:
        from sacrebleu.metrics import CHRF

        super().__init__(CHRF(word_order=word_order), **kwargs)


class _RougeWords:
    """rouge-score's words, and also those of the scripts that it would discard."""

    def __init__(self, stem: bool, accents: bool) -> None:
        from rouge_score.tokenizers import DefaultTokenizer

        self._english = DefaultTokenizer(use_stemmer=stem)
        latin = r"[\p{Latin}0-9][\p{Latin}\p{M}0-9]*" if accents else "[a-z0-9]+"
        self._word = regex.compile(f"(?V1){latin}|{_NOT_LATIN_WORD}")

    def tokenize(self, text: str) -> list[str]:
        words: list[str] = []
        for word in self._word.findall(text.lower()):
            composed = unicodedata.normalize("NFC", word)
            words += self._english.tokenize(word) if word.isascii() else [composed]
        return words


class ROUGE(_TextMetric):
    """rouge-score's F1, averaged over examples, each against its best reference.

    Latin letters are treated as rouge-score treats them. Other scripts, which it discards, count
    by word, or by character if they have no spaces. For `rougeLsum`, a line is a sentence.

    Args:
        stem: Reduce English words to their Porter stems.
        accents: Keep accented Latin letters, at which rouge-score splits a word.
        **kwargs: Options of `torchmetrics.Metric`.
    """

    def __init__(self, stem: bool = False, accents: bool = False, **kwargs: Any) -> None:
        from rouge_score.rouge_scorer import RougeScorer

        super().__init__(1 + len(_ROUGE_KINDS), **kwargs)
        self._scorer = RougeScorer(_ROUGE_KINDS, tokenizer=_RougeWords(stem, accents))

    def _statistics(self, predictions: list[str], references: list[list[str]]) -> list[list[int]]:
        return [
            [_FULL_MARKS, *(round(best[kind].fmeasure * _FULL_MARKS) for kind in _ROUGE_KINDS)]
            for best in map(self._scorer.score_multi, references, predictions)
        ]

    def compute(self) -> dict[str, Tensor]:
        """`rouge1`, `rouge2`, `rougeL` and `rougeLsum`, from 0 to 100."""
        return dict(zip(_ROUGE_KINDS, _percentages(self.sums), strict=True))


class ExactMatch(_TextMetric):
    """The share of predictions that equal a reference, apart from whitespace at either end.

    Args:
        **kwargs: Options of `torchmetrics.Metric`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(2, **kwargs)

    def _statistics(self, predictions: list[str], references: list[list[str]]) -> list[list[int]]:
        return [
            [1, int(prediction.strip() in map(str.strip, accepted))]
            for prediction, accepted in zip(predictions, references, strict=True)
        ]

    def compute(self) -> Tensor:
        """From 0 to 100."""
        return _percentages(self.sums)[0]


def _percentages(sums: Tensor) -> Tensor:
    """Each later sum as a percentage of the first."""
    exact = sums.cpu().double()
    return (100 * exact[1:] / exact[0]).float().to(sums.device)
