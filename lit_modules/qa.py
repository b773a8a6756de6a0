"""Extractive question answering."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchmetrics import Metric
from transformers import AutoModelForQuestionAnswering, PreTrainedModel

from relit.metrics.qa import qa_metric
from relit.models.generation import evaluating
from relit.models.loading import Pretrained, TokenizerSource, build_network, max_positions
from relit.models.packing.encoder import UnpaddedEncoder
from relit.models.packing.span_loss import span_loss
from relit.runtime.errors import RelitError
from relit.spans import Answer, Window, best_answer
from relit.tasks.batches import QABatch
from relit.tasks.handshake import DataOffer, ModelOffer
from relit.tasks.qa_windows import WindowSize, check_tokenizer, offsets_from, tokenised, windows

from .base import BaseModule
from .core.evaluation import Evaluated, Summary, scores
from .core.losses import Term, check_label_smoothing
from .core.optimizer import OptimizerFactory

_SIZE_KEY = "relit_window_size"
_WINDOWS_AT_ONCE = 16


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
        check_label_smoothing(label_smoothing)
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
        stored = getattr(getattr(self.model, "config", None), _SIZE_KEY, None)
        fitting = WindowSize.fitting(max_positions(self.model))
        self._size = self._loaded_size = WindowSize(**stored) if stored else fitting

    def answer(self, question: str, context: str) -> str:
        """The span of `context` that answers `question`, or "" if there is none.

        A context may have any length. Its windows are those of the data that the model last ran on.
        """
        for name, text in (("question", question), ("context", context)):
            if not (isinstance(text, str) and text.strip()):
                raise RelitError(f"the {name} must be a text that is not empty, not {text!r:.60}")
        tokenizer, size = self.tokenizer, self._size
        if tokenizer is None:
            raise RelitError("the module has no tokenizer; give it `tokenizer`")
        check_tokenizer(tokenizer)
        record = {"question": question, "context": context, "references": []}
        (pair,) = tokenised([record], tokenizer)
        cut = list(windows(record, pair, size.max_length, size.overlap, tokenizer.cls_token_id))
        scored: list[Window] = []
        with torch.no_grad(), evaluating(self.model):
            for start in range(0, len(cut), _WINDOWS_AT_ONCE):
                batch = self._batch_of(cut[start : start + _WINDOWS_AT_ONCE])
                scored += _with_logits(batch, self(batch))
        return self._postprocess(context, scored).text

    def _batch_of(self, cut: list[dict[str, Any]]) -> Any:
        batch: dict[str, Any] = {
            "lengths": [len(window["input_ids"]) for window in cut],
            "offsets": [offsets_from(window["offsets"]) for window in cut],
            "null_index": [window["null_index"] for window in cut],
        }
        for name, pad in (("input_ids", self.tokenizer.pad_token_id or 0), ("token_type_ids", 0)):
            if name in self.tokenizer.model_input_names:
                rows = [torch.tensor(window[name]) for window in cut]
                batch[name] = pad_sequence(rows, True, pad).to(self.device)
        return batch

    def forward(self, batch: QABatch) -> tuple[Tensor, ...]:
        """Start and end logits, each [windows, length], with zeros at padding."""
        inputs = {"input_ids": batch["input_ids"]}
        if "token_type_ids" in batch:
            inputs["token_type_ids"] = batch["token_type_ids"]
        return self._unpadded(inputs, _lengths(batch))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[_SIZE_KEY] = asdict(self._size)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        # With the weights come their windows, unless data has just given others.
        if _SIZE_KEY in checkpoint and self._size is self._loaded_size:
            self._use_size(WindowSize(**checkpoint[_SIZE_KEY]))

    def _accept(self, offer: DataOffer) -> None:
        super()._accept(offer)
        if offer.window_size is not None:
            self._use_size(offer.window_size)

    def _use_size(self, size: WindowSize) -> None:
        self._size = size
        if isinstance(self.model, PreTrainedModel):
            setattr(self.model.config, _SIZE_KEY, asdict(size))  # For the export.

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
        about = batch["id"], batch["context"], batch["references"]
        return Evaluated(terms, list(map(_ScoredWindow, *about, _with_logits(batch, logits))))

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


def _with_logits(batch: QABatch, logits: tuple[Tensor, ...]) -> list[Window]:
    starts, ends = torch.stack(logits).float().cpu().numpy()  # Each [windows, length].
    return [
        Window(start[: len(offsets)], end[: len(offsets)], offsets, null_index)
        for start, end, offsets, null_index in zip(
            starts, ends, batch["offsets"], batch["null_index"], strict=True
        )
    ]


def _lengths(batch: QABatch) -> list[int]:
    if "lengths" in batch:
        return batch["lengths"]
    mask = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).long()
    if (mask[:, 1:] > mask[:, :-1]).any():
        raise RelitError("QAModule needs batches that are padded on the right")
    return mask.sum(dim=1).tolist()
