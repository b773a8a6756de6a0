"""Classes or a score from a screenshot."""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from relit.metrics.labels import class_scores, score_correlation
from relit.models.loading import Pretrained, TokenizerSource
from relit.models.pixel import PixelClassifier, PixelMAE
from relit.models.pixel.building import build_classifier, classifier_on
from relit.models.pixel.pictures import pictures
from relit.runtime.errors import RelitError
from relit.runtime.log import log
from relit.tasks.batches import PixelBatch
from relit.tasks.handshake import DataOffer, ModelOffer
from relit.tasks.labels import LabelSet

from .base import BaseModule
from .core import pixel
from .core.evaluation import Evaluated, Summary, scores
from .core.losses import Term
from .core.optimizer import OptimizerFactory


class PixelClassifierModule(BaseModule):
    """The encoder of a `PixelMAEModule` with a head for the data's classes, or for its scores.

    Args:
        pretrained: An export or a ViT-MAE, by folder or hub name; a ready network; or a config,
            to start from scratch.
        lr: The peak learning rate.
        weight_decay: Applied to all but biases and normalisation weights.
        optimizer: Any torch optimiser; AdamW by default. It is given `lr` and `weight_decay`.
        tokenizer: Needed only for records that give `tokens`; the one beside `pretrained`.
        pooling: Read "cls", or the "mean" of the attended positions. By default a fine-tuned
            model's own, or else "cls".
        settings: Fields of the network's config to change, such as {hidden_dropout_prob: 0}.
        label_smoothing: The share of each target that training spreads over the classes.
        metrics: More metrics by name, each updated with (logits or scores, targets) as tensors.
        compile: Compile the network's layers with torch.compile.
    """

    picture_caption = ""
    _met_data = False

    def __init__(
        self,
        pretrained: Pretrained,
        lr: float = 5e-5,
        weight_decay: float = 0.0,
        optimizer: OptimizerFactory | None = None,
        *,
        tokenizer: TokenizerSource | None = None,
        pooling: Literal["cls", "mean"] | None = None,
        settings: dict[str, Any] | None = None,
        label_smoothing: float = 0.0,
        metrics: dict[str, Metric] | None = None,
        compile: bool = False,
    ) -> None:
        super().__init__(lr, weight_decay, optimizer)
        self._compiles = compile
        pixel.check_loss_options(self._loss_weights, label_smoothing)
        if pooling not in ("cls", "mean", None):
            raise RelitError(f"pooling must be cls or mean, not {pooling!r}")
        self.label_smoothing = label_smoothing
        self._metrics = metrics or {}
        if isinstance(pretrained, PixelMAE):
            pretrained = classifier_on(pretrained)
        if isinstance(pretrained, nn.Module):
            pixel.require_kind(pretrained, PixelClassifier, settings)
        changes, words = pixel.starting_point(pretrained, tokenizer, settings)
        self._adopt(pretrained, words or tokenizer, partial(build_classifier, settings=changes))
        self.model.config.pooling = pooling or self.model.config.pooling

    def forward(self, batch: PixelBatch) -> Tensor:
        """Logits, [examples, classes], or scores, [examples, 1]."""
        return self.model(pixel.inputs(batch, with_text=False))

    def pictures(self, batch: PixelBatch, limit: int, predict: bool) -> list[dict[str, Any]]:
        """What `ImageLogger` draws: only the input."""
        return pictures(self.model, pixel.inputs(batch, with_text=False), limit, predict)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        own, saved = self.model.config.label_set, pixel.restore(self, checkpoint)
        if not (self._met_data and own):
            self._use_labels(saved)
        elif change := _class_change(saved, own):
            raise RelitError(
                f"{change}; list its own in `classes`, or make the module with load_from_checkpoint"
            )

    def _offer(self) -> ModelOffer:
        return pixel.offer(self, "classify")

    def _accept(self, offer: DataOffer) -> None:
        labels = pixel.accept(self, offer).label_set
        if change := _class_change(self.model.config.label_set, labels):
            if self._trainer is not None and self._trainer.state.fn not in ("fit", None):
                raise RelitError(f"{change}; leave out `classes` and `regression`, or fit it first")
            log.warning(f"{change}, so its output layer starts anew")
        self._use_labels(labels)

    def _use_labels(self, labels: dict[str, Any] | None) -> None:
        if labels is None:
            return
        own = self.model.config.label_set
        if own is None or own["classes"] != labels["classes"]:
            self.model.start_output_layer(labels["classes"])
        self.model.config.label_set = labels

    def _loss_terms(self, batch: PixelBatch) -> dict[str, Term]:
        return {"loss": Term(*self.model.loss(self(batch), batch["labels"], self.label_smoothing))}

    def _evaluate(self, batch: PixelBatch, split: str) -> Evaluated:
        logits = self(batch)
        if "labels" not in batch:
            return Evaluated({}, [(row, None) for row in logits.tolist()])
        loss = Term(*self.model.loss(logits, batch["labels"]))
        outputs = zip(logits.tolist(), batch["labels"].tolist(), strict=True)
        return Evaluated({"loss": loss}, list(outputs))

    def _summarize(self, means: dict[str, float], outputs: list[Any], split: str) -> Summary:
        if not outputs:
            return Summary(means)
        rows, targets = zip(*outputs, strict=True)
        logits, config = torch.tensor(rows), self.model.config
        names = [config.id2label[index] for index in range(config.num_labels)]
        if len(names) == 1:
            logits = logits.squeeze(1)
            written = [{"prediction": score} for score in logits.tolist()]
        else:
            labels = pixel.label_set(config) or LabelSet(names, {}, numeric=False)
            chances, best = logits.softmax(dim=1).max(dim=1)
            said = [names[index] for index in best.tolist()]
            written = [
                {"prediction": labels.raw(label), "probability": chance}
                for label, chance in zip(said, chances.tolist(), strict=True)
            ]
        files = {"predictions.jsonl": written}
        if None in targets:
            return Summary(means, files)
        if len(names) == 1:
            found = score_correlation(logits.tolist(), targets)
        else:
            found = class_scores(said, [names[index] for index in targets], names)
        return Summary(means | found | scores(self._metrics, logits, torch.tensor(targets)), files)


def _class_change(trained: dict[str, Any] | None, now: dict[str, Any] | None) -> str | None:
    if trained is None or now is None or trained["classes"] == now["classes"]:
        return None
    before, after = (
        "scores" if labels["classes"] is None else f"the classes {labels['classes']!r:.200}"
        for labels in (trained, now)
    )
    return f"the model was trained on {before}, but the data has {after}"
