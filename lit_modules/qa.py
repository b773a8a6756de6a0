"""Extractive question answering."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from transformers import AutoModelForQuestionAnswering

from relit._batches import QABatch
from relit._errors import RelitError
from relit._handshake import ModelOffer
from relit.lit_modules._evaluation import Evaluated, Summary, scores
from relit.lit_modules._losses import Term
from relit.lit_modules._optimizer import OptimizerFactory
from relit.lit_modules.base import BaseModule
from relit.metrics.qa import qa_metric
from relit.models.loading import Pretrained, TokenizerSource, build_network
from relit.models.losses import span_loss
from relit.models.unpadded_encoder import UnpaddedEncoder
from relit.spans import Answer, Window, best_answer


@dataclass
class _ScoredWindow:
    id: str
    context: str
    references: list[str]
    window: Window


class QAModule(BaseModule):
    """Finds the answer to a question as a span of its context.

    Args:
        pretrained: A hub name or folder; a config, to start from scratch; or a ready network.
        lr: The peak learning rate.
        weight_decay: Applied to all but biases and normalisation weights.
        optimizer: Any torch optimiser; AdamW by default. It is given `lr` and `weight_decay`.
        tokenizer: A name, folder or tokenizer; the one beside `pretrained` by default.
        label_smoothing: The share of each target that is spread over the window's tokens.
        language: Whose scoring rules apply: en (SQuAD), ko (KorQuAD), or MLQA's ar, de, es, hi,
            vi, zh and mlqa-en.
        unanswerable: Allow questions with no answer, as in SQuAD 2.0.
        null_threshold: By how much "no answer" must outscore the best span.
        n_best: Starts and ends paired per window, and candidates kept per question.
        max_answer_tokens: The longest answer considered.
        postprocess: Replaces the choice of answer: (context, windows) to a `relit.spans.Answer`.
        metrics: More metrics by name, each updated with (predictions, lists of references).
        packing: Compute real tokens only. If off, or not possible, sorted sub-batches are used.
        compile: Compile the network's layers with torch.compile.
    """

    def __init__(
        self,
        pretrained: Pretrained,
        lr: float = 5e-5,
        weight_decay: float = 0.0,
        optimizer: OptimizerFactory | None = None,
        *,
        tokenizer: TokenizerSource | None = None,
        label_smoothing: float = 0.0,
        language: str = "en",
        unanswerable: bool = False,
        null_threshold: float = 0.0,
        n_best: int = 20,
        max_answer_tokens: int = 30,
        postprocess: Callable[[str, Sequence[Window]], Answer] | None = None,
        metrics: dict[str, Metric] | None = None,
        packing: bool = True,
        compile: bool = False,
    ) -> None:
        super().__init__(lr, weight_decay, optimizer)
        self._compiles = compile
        if not 0 <= label_smoothing < 1:
            raise RelitError(f"label_smoothing must be from 0 to below 1, not {label_smoothing}")
        if min(n_best, max_answer_tokens) < 1:
            raise RelitError("n_best and max_answer_tokens must be at least 1")
        self.label_smoothing = label_smoothing
        self.unanswerable = unanswerable
        self._metrics = {"": qa_metric(language, unanswerable), **(metrics or {})}
        self._postprocess = postprocess or partial(
            best_answer,
            n_best=n_best,
            max_answer_tokens=max_answer_tokens,
            unanswerable=unanswerable,
            null_threshold=null_threshold,
        )
        self._adopt(pretrained, tokenizer, partial(build_network, AutoModelForQuestionAnswering))
        self._unpadded = UnpaddedEncoder(self.model, ("start_logits", "end_logits"), packing)

    def forward(self, batch: QABatch) -> tuple[Tensor, ...]:
        """Start and end logits, each [windows, length], with zeros at padding."""
        inputs = {"input_ids": batch["input_ids"]}
        if "token_type_ids" in batch:
            inputs["token_type_ids"] = batch["token_type_ids"]
        return self._unpadded(inputs, _lengths(batch))

    def _offer(self) -> ModelOffer:
        return replace(super()._offer(), unanswerable=self.unanswerable)

    def _loss_terms(self, batch: QABatch) -> dict[str, Term]:
        return self._terms(batch, *self(batch))

    def _terms(self, batch: QABatch, start_logits: Tensor, end_logits: Tensor) -> dict[str, Term]:
        lengths = _lengths(batch)
        start = span_loss(start_logits, batch["start_positions"], lengths, self.label_smoothing)
        end = span_loss(end_logits, batch["end_positions"], lengths, self.label_smoothing)
        return {"loss": Term((start + end).sum() / 2, len(lengths))}

    def _evaluate(self, batch: QABatch, split: str) -> Evaluated:
        logits = self(batch)
        terms = self._terms(batch, *logits) if "start_positions" in batch else {}
        if "offsets" not in batch:  # A foreign loader: there is no text to answer from.
            return Evaluated(terms)
        starts, ends = torch.stack(logits).float().cpu().numpy()  # Each [windows, length].
        outputs = []
        for row, offsets in enumerate(batch["offsets"]):
            real = slice(len(offsets))
            window = Window(starts[row, real], ends[row, real], offsets, batch["null_index"][row])
            about = batch["id"][row], batch["context"][row], batch["references"][row]
            outputs.append(_ScoredWindow(*about, window))
        return Evaluated(terms, outputs)

    def _summarize(self, means: dict[str, float], outputs: list[Any], split: str) -> Summary:
        if not outputs:
            return Summary(means)
        questions: dict[str, list[_ScoredWindow]] = {}
        for output in outputs:
            questions.setdefault(output.id, []).append(output)
        answers = {
            key: self._postprocess(parts[0].context, [part.window for part in parts])
            for key, parts in questions.items()
        }
        files: dict[str, Any] = {
            "predictions.json": {key: answer.text for key, answer in answers.items()},
            "nbest_predictions.json": {key: asdict(a)["candidates"] for key, a in answers.items()},
        }
        if self.unanswerable:
            files["null_odds.json"] = {key: answer.null_odds for key, answer in answers.items()}
        if split == "predict":
            return Summary({}, files)
        texts = [answer.text for answer in answers.values()]
        references = [parts[0].references for parts in questions.values()]
        return Summary(means | scores(self._metrics, texts, references), files)


def _lengths(batch: QABatch) -> list[int]:
    if "lengths" in batch:
        return batch["lengths"]
    mask = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).long()
    if (mask[:, 1:] > mask[:, :-1]).any():
        raise RelitError("QAModule needs batches that are padded on the right")
    return mask.sum(dim=1).tolist()
