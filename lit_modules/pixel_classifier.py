"""Classes or a score from a screenshot."""

from functools import partial
from typing import Any, Literal

from torch import Tensor, nn
from torchmetrics import Metric

from relit.models.loading import Pretrained, TokenizerSource
from relit.models.pixel import PixelClassifier, PixelMAE
from relit.models.pixel.building import build_classifier, classifier_on
from relit.runtime.errors import RelitError
from relit.tasks.batches import PixelBatch

from .core import pixel
from .core.classifier import Classifier
from .core.optimizer import OptimizerFactory
from .core.pixel import PixelModule


class PixelClassifierModule(Classifier, PixelModule):
    """The encoder of a `PixelMAEModule` with a head for the data's classes, or for its scores.

    It logs `loss`, and in evaluation also `accuracy`, `f1` and `matthews`, or `spearman` for
    scores. It writes `predictions.jsonl`.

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
        activation_checkpointing: Save memory by computing each layer again in backward.

    Raises:
        RelitError: If it is to evaluate data whose classes are not its own.
    """

    _objective = "classify"
    _reads_text = False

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
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__(
            lr,
            weight_decay,
            optimizer,
            compile=compile,
            activation_checkpointing=activation_checkpointing,
        )
        self._use_loss_options(self.term_weights, label_smoothing)
        if pooling not in ("cls", "mean", None):
            raise RelitError(f"pooling must be cls or mean, not {pooling!r}")
        self._metrics = metrics or {}
        if isinstance(pretrained, PixelMAE):
            pretrained = classifier_on(pretrained)
        if isinstance(pretrained, nn.Module):
            pixel.require_kind(pretrained, PixelClassifier, settings)
        changes, words = pixel.starting_point(self, pretrained, tokenizer, settings)
        build = partial(build_classifier, settings=changes)
        self.load_network(pretrained, build, tokenizer=words or tokenizer)
        self.model.config.pooling = pooling or self.model.config.pooling

    def forward(self, batch: PixelBatch) -> Tensor:
        """Logits, [examples, classes], or scores, [examples, 1]."""
        return self.model(self._inputs(batch))
