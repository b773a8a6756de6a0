"""Classes or a score from a text, or from a pair of them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchmetrics import Metric
from transformers import AutoModelForSequenceClassification

from relit.models.generation import evaluating
from relit.models.heads import classes_of
from relit.models.loading import Pretrained, TokenizerSource, max_positions
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.tasks.handshake import DataInfo, ModelInfo
from relit.tasks.labels import LabelSet
from relit.tasks.texts import MAX_LENGTH, PUBLISHED_CLASSES, encoded, fitting_length

from .core.classifier import Classifier
from .core.losses import check_label_smoothing
from .core.optimizer import OptimizerFactory


class TextClassifierModule(Classifier):
    """A text model with a head for the data's classes, or for its scores.

    It logs `loss`, and in evaluation also `accuracy`, `f1` and `matthews`, or `spearman` for
    scores. It writes `predictions.jsonl`.

    Args:
        pretrained: A hub name or folder; a config, to start from scratch; or a ready network.
        lr: The peak learning rate.
        weight_decay: Applied to all but biases and normalisation weights.
        optimizer: Any torch optimiser; AdamW by default. It is given `lr` and `weight_decay`.
        tokenizer: A name, folder or tokenizer; the one beside `pretrained` by default.
        added_tokens: Tokens to add to the tokenizer. The embeddings grow to hold them.
        label_smoothing: The share of each target that training spreads over the classes.
        metrics: More metrics by name, each updated with (logits or scores, targets) as tensors.
        packing: Compute real tokens only. If off, or not possible, sorted sub-batches are used.
        compile: Compile the network's layers with torch.compile.
        lora: Train LoRA adapters on a frozen base. It holds settings of peft's `LoraConfig`.
        activation_checkpointing: Save memory by computing each layer again in backward.

    Raises:
        RelitError: If it is to evaluate data whose classes are not its own.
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
        self._metrics = metrics or {}
        self.load_network(
            pretrained,
            AutoModelForSequenceClassification,
            tokenizer=tokenizer,
            added_tokens=added_tokens,
        )
        self.use_data_info(DataInfo(task=self._published_classes()))

    def classify(
        self, texts: Iterable[str | tuple[str, str]], *, batch_size: int = 16, details: bool = False
    ) -> list[Any]:
        """The class, or the score, of each text. Cut texts are reported in a warning.

        Args:
            texts: Each is a text, or a (text, text_pair).
            batch_size: Texts at a time. It does not affect the result.
            details: Give dicts instead, as in predictions.jsonl, with every class's probability.
        """
        pairs = _as_pairs(texts)
        tokenizer = self._usable_tokenizer()
        if batch_size < 1:
            raise RelitError(f"batch_size must be at least 1, not {batch_size}")
        length = fitting_length(self._decided(MAX_LENGTH), max_positions(self.model), tokenizer)
        rows, cut = encoded(tokenizer, pairs, length)
        if cut:
            log.warning(f"{cut:,} of {len(rows):,} texts were cut to {length} tokens")
        lines = []
        with torch.no_grad(), evaluating(self.model):
            for start in range(0, len(rows), batch_size):
                logits = self(self._batch_of(rows[start : start + batch_size]))
                lines += self._predictions(logits.float().cpu())
        return lines if details else [line["prediction"] for line in lines]

    def forward(self, batch: Any) -> Tensor:
        """Logits, [texts, classes], or scores, [texts, 1]."""
        return self.run_classifier(batch)

    def model_info(self) -> ModelInfo:
        names = ("label_set", MAX_LENGTH, PUBLISHED_CLASSES)
        return replace(super().model_info(), task={name: self._decided(name) for name in names})

    def use_data_info(self, info: DataInfo) -> None:
        super().use_data_info(info)
        config, words = getattr(self.model, "config", None), self.tokenizer
        # A decoder's head refuses a batch unless it is told which id is padding.
        if config is not None and words is not None and getattr(config, "pad_token_id", 0) is None:
            config.pad_token_id = (
                words.eos_token_id if words.pad_token is None else words.pad_token_id
            )

    def _published_classes(self) -> dict[str, Any]:
        """The labels of a classifier that was trained elsewhere. A bare encoder has none."""
        stored_as = getattr(getattr(self.model, "config", None), "architectures", None) or ()
        if self._decided("label_set") or not any("SequenceClassif" in name for name in stored_as):
            return {}
        names = list(classes_of(self.model))
        labels = LabelSet(names if names[1:] else None, {}, numeric=False)
        return {"label_set": labels.stored(), PUBLISHED_CLASSES: True}

    def _batch_of(self, rows: list[dict[str, list[int]]]) -> dict[str, Any]:
        columns = {name: [torch.tensor(row[name]) for row in rows] for name in rows[0]}
        batch = {name: pad_sequence(own, True).to(self.device) for name, own in columns.items()}
        return batch | {"lengths": [len(row["input_ids"]) for row in rows]}


def _as_pairs(given: Iterable[Any]) -> list[tuple[str, str | None]]:
    def is_pair(item: Any) -> bool:
        return isinstance(item, tuple | list) and [isinstance(x, str) for x in item] == [True] * 2

    texts = list(given)
    if isinstance(given, str | Mapping) or not all(
        isinstance(one, str) or is_pair(one) for one in texts
    ):
        raise RelitError("classify takes a list of texts or pairs, such as classify(['Fine.'])")
    return [(one, None) if isinstance(one, str) else (one[0], one[1] or None) for one in texts]
