"""Extractive question answering."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchmetrics import Metric
from transformers import AutoModelForQuestionAnswering

from relit.metrics.qa import qa_metric
from relit.metrics.qa_rules import script_advice
from relit.models.generation import evaluating
from relit.models.loading import Pretrained, TokenizerSource, max_positions
from relit.models.packing.encoder import UnpaddedEncoder, encoder_inputs
from relit.models.packing.span_loss import span_loss
from relit.runtime.deprecation import OldAttribute
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.spans import Answer, Window, best_answer
from relit.tasks.batches import QABatch
from relit.tasks.handshake import WINDOW_SIZE, ModelInfo
from relit.tasks.qa_windows import WindowSize, check_tokenizer, offsets_from, tokenised, windows

from .base import BaseModule
from .core.answers import AnswerCollector, WindowOutput
from .core.evaluation import Evaluated, Summary, scores
from .core.losses import Term, check_label_smoothing
from .core.optimizer import OptimizerFactory

_WINDOWS_AT_ONCE = 16
_DEFAULT_OPTIONS = {
    "language": "en",
    "unanswerable": False,
    "null_threshold": 0.0,
    "n_best": 20,
    "max_answer_tokens": 30,
}


class QAModule(BaseModule):
    """Finds the answer to a question as a span of its context.

    It logs `loss`, and in evaluation also `exact_match` and `f1`; with `unanswerable`, also the
    best thresholds. It writes `predictions.json` and `nbest_predictions.json`, and with
    `unanswerable` also `null_odds.json`.

    The options from `language` to `max_answer_tokens` default to those of an exported model.

    Args:
        pretrained: A hub name or folder; a config, to start from scratch; or a ready network.
        lr: The peak learning rate.
        weight_decay: Applied to all but biases and normalisation weights.
        optimizer: Any torch optimiser; AdamW by default. It is given `lr` and `weight_decay`.
        tokenizer: A name, folder or tokenizer; the one beside `pretrained` by default.
        added_tokens: Tokens to add to the tokenizer. The embeddings grow to hold them.
        label_smoothing: The share of each target that is spread over the window's tokens.
        language: Whose scoring rules apply: en (SQuAD's, the default), ko (KorQuAD's), MLQA's ar,
            de, es, hi, vi, zh and mlqa-en, or relit's own fr, ja and th.
        unanswerable: Allow questions with no answer, as in SQuAD 2.0; off by default.
        null_threshold: By how much "no answer" must outscore the best span; 0 by default.
        n_best: Starts and ends paired per window, and candidates kept per question; 20 by default.
        max_answer_tokens: The longest answer considered; 30 by default.
        postprocess: Replaces the choice of answer: (context, windows) to a `relit.spans.Answer`.
        metrics: More metrics by name, each updated with (predictions, lists of references).
        packing: Compute real tokens only. If off, or not possible, sorted sub-batches are used.
        compile: Compile the network's layers with torch.compile.
        lora: Train LoRA adapters on a frozen base. It holds settings of peft's `LoraConfig`.
        activation_checkpointing: Save memory by computing each layer again in backward.

    Raises:
        RelitError: If `language` is unknown, or `n_best` or `max_answer_tokens` is below 1.
    """

    def __init__(
        self,
        pretrained: Pretrained,
        lr: float = 5e-5,
        weight_decay: float = 0.0,
        optimizer: OptimizerFactory | None = None,
        *,
        tokenizer: TokenizerSource | None = None,
        added_tokens: list[str] | None = None,
        label_smoothing: float = 0.0,
        language: str | None = None,
        unanswerable: bool | None = None,
        null_threshold: float | None = None,
        n_best: int | None = None,
        max_answer_tokens: int | None = None,
        postprocess: Callable[[str, Sequence[Window]], Answer] | None = None,
        metrics: dict[str, Metric] | None = None,
        packing: bool = True,
        compile: bool = False,
        lora: dict[str, Any] | None = None,
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__(
            lr,
            weight_decay,
            optimizer,
            packing=packing,
            compile=compile,
            lora=lora,
            activation_checkpointing=activation_checkpointing,
        )
        check_label_smoothing(label_smoothing)
        self.label_smoothing = label_smoothing
        self.load_network(
            pretrained,
            AutoModelForQuestionAnswering,
            tokenizer=tokenizer,
            added_tokens=added_tokens,
        )
        options = self._task_options(
            _DEFAULT_OPTIONS,
            language=language,
            unanswerable=unanswerable,
            null_threshold=null_threshold,
            n_best=n_best,
            max_answer_tokens=max_answer_tokens,
        )
        if min(options["n_best"], options["max_answer_tokens"]) < 1:
            raise RelitError("n_best and max_answer_tokens must be at least 1")
        self.language, self.unanswerable = options.pop("language"), options["unanswerable"]
        self._scorer = qa_metric(self.language, self.unanswerable)
        self._script_warned = False
        self._metrics = {"": self._scorer, **(metrics or {})}
        self._postprocess: Callable[..., Answer] = postprocess or partial(best_answer, **options)

    def answer(self, question: str, context: str) -> str:
        """The span of `context` that answers `question`, or "" if there is none.

        A context may have any length. Its windows are those of the data that the model last ran on.
        """
        for name, text in (("question", question), ("context", context)):
            if not (isinstance(text, str) and text.strip()):
                raise RelitError(f"the {name} must be a text that is not empty, not {text!r:.60}")
        tokenizer, stored = self._usable_tokenizer(), self._decided(WINDOW_SIZE)
        size = WindowSize(**stored) if stored else WindowSize.fitting(max_positions(self.model))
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

    @OldAttribute
    def _unpadded(self) -> UnpaddedEncoder:
        return self._runner(UnpaddedEncoder, ("start_logits", "end_logits"))

    def model_info(self) -> ModelInfo:
        task = {"unanswerable": self.unanswerable, "language": self.language}
        return replace(super().model_info(), task=task)

    def loss_terms(self, batch: QABatch) -> dict[str, Term]:
        losses = self._losses(self(batch), batch["start_positions"], batch["end_positions"], batch)
        return {"loss": Term(losses.sum() / 2, len(losses))}

    def _losses(
        self, logits: tuple[Tensor, ...], starts: Tensor, ends: Tensor, batch: QABatch
    ) -> Tensor:
        """The start's plus the end's loss: [windows]."""
        _, lengths = encoder_inputs(batch)
        # Starts and ends run as one batch, which halves the kernel launches.
        targets, smoothing = torch.cat([starts, ends]), self.label_smoothing
        both = span_loss(torch.cat(logits), targets, [*lengths, *lengths], smoothing)
        return both.view(2, -1).sum(dim=0)

    def evaluate_batch(self, batch: QABatch, split: str) -> Evaluated:
        logits, terms = self(batch), {}
        if "start_positions" in batch:
            starts, ends = batch["start_positions"], batch["end_positions"]
            losses = self._losses(logits, starts.clamp(min=0), ends.clamp(min=0), batch)
            placed = starts >= 0  # A question may have references but no span to compare with.
            terms["loss"] = Term(losses.where(placed, 0).sum() / 2, placed.sum())
        if "offsets" not in batch:  # A foreign loader: there is no text to answer from.
            return Evaluated(terms)
        about = batch["id"], batch["context"], batch["references"]
        return Evaluated(terms, list(map(WindowOutput, *about, _with_logits(batch, logits))))

    def summarize_split(self, means: dict[str, float], outputs: list[Any], split: str) -> Summary:
        """`outputs` has an `AnsweredQuestion` for each question, in place of its windows."""
        if not outputs:
            return Summary(means)
        assert isinstance(self._pass.collector, AnswerCollector)
        files: dict[str, Any] = {
            "predictions.json": {one.id: one.text for one in outputs},
            "nbest_predictions.json": self._pass.collector.candidates_file,
        }
        if self.unanswerable:
            files["null_odds.json"] = {one.id: one.null_odds for one in outputs}
        if split == "predict":
            return Summary({}, files)
        texts, references = [one.text for one in outputs], [one.references for one in outputs]
        if not self._script_warned and (advice := script_advice(self.language, references)):
            log.warning(advice)
            self._script_warned = True
        metrics = means | scores(self._metrics, texts, references)
        null_odds = [one.null_odds for one in outputs]
        if self.unanswerable and None not in null_odds:
            metrics |= self._scorer.best_thresholds(texts, references, null_odds)
            spans = [one.best_span for one in outputs]
            metrics |= self._scorer.tuned_threshold(spans, references, null_odds)
        return Summary(metrics, files)

    def _output_collector(self) -> AnswerCollector:
        return AnswerCollector(self._postprocess, self.trainer.is_global_zero)


def _with_logits(batch: QABatch, logits: tuple[Tensor, ...]) -> list[Window]:
    starts, ends = torch.stack(logits).float().cpu().numpy()  # Each [windows, length].
    return [
        Window(start[: len(offsets)], end[: len(offsets)], offsets, null_index)
        for start, end, offsets, null_index in zip(
            starts, ends, batch["offsets"], batch["null_index"], strict=True
        )
    ]
