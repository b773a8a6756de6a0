"""Extractive question answering."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchmetrics import Metric
from transformers import AutoModelForQuestionAnswering

from relit.metrics.qa import qa_metric
from relit.models.generation import evaluating
from relit.models.loading import Pretrained, TokenizerSource, max_positions
from relit.models.packing.encoder import encoder_inputs
from relit.models.packing.span_loss import span_loss
from relit.runtime.errors import RelitError
from relit.spans import Answer, Window, best_answer
from relit.tasks.batches import QABatch
from relit.tasks.handshake import WINDOW_SIZE, ModelInfo
from relit.tasks.qa_windows import WindowSize, check_tokenizer, offsets_from, tokenised, windows

from .base import BaseModule
from .core.evaluation import Evaluated, Summary, scores
from .core.losses import Term, check_label_smoothing
from .core.optimizer import OptimizerFactory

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
        super().__init__(lr, weight_decay, optimizer, packing=packing, compile=compile)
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
        self.load_network(pretrained, AutoModelForQuestionAnswering, tokenizer=tokenizer)

    def answer(self, question: str, context: str) -> str:
        """The span of `context` that answers `question`, or "" if there is none.

        A context may have any length. Its windows are those of the data that the model last ran on.
        """
        for name, text in (("question", question), ("context", context)):
            if not (isinstance(text, str) and text.strip()):
                raise RelitError(f"the {name} must be a text that is not empty, not {text!r:.60}")
        tokenizer, stored = self.tokenizer, self._decided(WINDOW_SIZE)
        size = WindowSize(**stored) if stored else WindowSize.fitting(max_positions(self.model))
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
        return self.run_encoder(batch, "start_logits", "end_logits")

    def model_info(self) -> ModelInfo:
        return replace(super().model_info(), task={"unanswerable": self.unanswerable})

    def loss_terms(self, batch: QABatch) -> dict[str, Term]:
        return self._terms(batch, *self(batch))

    def _terms(self, batch: QABatch, start_logits: Tensor, end_logits: Tensor) -> dict[str, Term]:
        _, lengths = encoder_inputs(batch)
        start = span_loss(start_logits, batch["start_positions"], lengths, self.label_smoothing)
        end = span_loss(end_logits, batch["end_positions"], lengths, self.label_smoothing)
        return {"loss": Term((start + end).sum() / 2, len(lengths))}

    def evaluate_batch(self, batch: QABatch, split: str) -> Evaluated:
        logits = self(batch)
        terms = self._terms(batch, *logits) if "start_positions" in batch else {}
        if "offsets" not in batch:  # A foreign loader: there is no text to answer from.
            return Evaluated(terms)
        about = batch["id"], batch["context"], batch["references"]
        return Evaluated(terms, list(map(_ScoredWindow, *about, _with_logits(batch, logits))))

    def summarize_split(self, means: dict[str, float], outputs: list[Any], split: str) -> Summary:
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
