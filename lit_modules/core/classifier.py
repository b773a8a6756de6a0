"""What the text and pixel classifiers share: their labels, loss, scores and predictions."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from relit.metrics.labels import class_scores, score_correlation
from relit.models.heads import classes_of, classification_loss, name_outputs, start_output_layer
from relit.models.packing.layout import to_device
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.tasks.handshake import DataInfo
from relit.tasks.labels import LabelSet, as_number

from ..base import BaseModule
from .evaluation import Evaluated, Summary, scores
from .losses import Term


class _Output(NamedTuple):
    logits: list[float]
    target: float | None
    record_id: str | None  # JSON


class Classifier(BaseModule):
    """A subclass's `forward` gives logits, [examples, classes], or scores, [examples, 1]."""

    label_smoothing: float
    _metrics: dict[str, Metric]

    def use_data_info(self, info: DataInfo) -> None:
        own, labels = self._label_set(), info.task.get("label_set")
        if labels is not None and (own is None or own.classes != labels["classes"]):
            # A head that has learnt no other classes, and has the right size, is kept.
            classes, size = labels["classes"], len(classes_of(self.model))
            fits = own is None and (size == 1 if classes is None else size == len(classes) > 1)
            (name_outputs if fits else start_output_layer)(self.model, classes)
        super().use_data_info(info)

    def loss_terms(self, batch: Any) -> dict[str, Term]:
        return {"loss": _loss(self(batch), _targets(batch), self.label_smoothing)}

    def evaluate_batch(self, batch: Any, split: str) -> Evaluated:
        logits = self(batch).float()
        unknown = [None] * len(logits)
        labelled = "labels" in batch
        labels = _targets(batch) if labelled else None
        targets = unknown if labels is None else labels.tolist()
        outputs = map(_Output, logits.tolist(), targets, batch.get("record_ids", unknown))
        return Evaluated({} if labels is None else {"loss": _loss(logits, labels)}, [*outputs])

    def summarize_split(self, means: dict[str, float], outputs: list[Any], split: str) -> Summary:
        if not outputs:
            return Summary(means)
        rows, targets, keys = zip(*outputs, strict=True)
        logits, names = torch.tensor(rows), classes_of(self.model)
        lines = [
            ({} if key is None else {"id": json.loads(key)}) | line
            for key, line in zip(keys, self._predictions(logits), strict=True)
        ]
        files = {"predictions.jsonl": lines}
        if None in targets:
            return Summary(means, files)
        if len(names) == 1:
            logits = logits.squeeze(1)
            found = score_correlation(logits.tolist(), targets)
        else:
            said = [names[index] for index in logits.argmax(dim=1).tolist()]
            found = class_scores(said, [names[index] for index in targets], names)
        return Summary(means | found | scores(self._metrics, logits, torch.tensor(targets)), files)

    def _predictions(self, logits: Tensor) -> list[dict[str, Any]]:
        names = classes_of(self.model)
        if len(names) == 1:
            return [{"prediction": score} for (score,) in logits.tolist()]
        labels = self._label_set() or LabelSet(list(names), {}, numeric=False)
        best, chances = logits.argmax(dim=1).tolist(), logits.softmax(dim=1).tolist()
        return [
            {
                "prediction": labels.raw(names[index]),
                "probability": row[index],
                "probabilities": dict(zip(names, row, strict=True)),
            }
            for index, row in zip(best, chances, strict=True)
        ]

    def _label_set(self) -> LabelSet | None:
        stored = self._decided("label_set")
        return None if stored is None else LabelSet(**stored)

    def _meet_data(self, info: DataInfo) -> None:
        if change := _class_change(self._decided("label_set"), info.task.get("label_set")):
            if self._trainer is not None and self._trainer.state.fn not in ("fit", None):
                raise RelitError(f"{change}; leave out `classes` and `regression`, or fit it first")
            log.warning(f"{change}, so its output layer starts anew")
        super()._meet_data(info)

    def _compare_with_data(self, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        super()._compare_with_data(saved, now)
        if change := _class_change(saved.get("label_set"), now.get("label_set")):
            raise RelitError(
                f"{change}; list its own in `classes`, or make the module with load_from_checkpoint"
            )


def _targets(batch: Any) -> Tensor:
    """Under a true 16-bit precision Lightning rounds a batch's scores, so they are read again."""
    labels = batch["labels"]
    if labels.dtype not in (torch.bfloat16, torch.float16) or "true_labels" not in batch:
        return labels
    exact = torch.tensor(list(map(as_number, batch["true_labels"])), dtype=torch.float32)
    return to_device(exact, labels.device)


def _loss(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Term:
    return Term(classification_loss(logits, labels, smoothing), len(labels))


def _class_change(trained: Mapping[str, Any] | None, now: Mapping[str, Any] | None) -> str | None:
    if trained is None or now is None or trained["classes"] == now["classes"]:
        return None
    before, after = (
        "scores" if labels["classes"] is None else f"the classes {labels['classes']!r:.200}"
        for labels in (trained, now)
    )
    return f"the model was trained on {before}, but the data has {after}"
