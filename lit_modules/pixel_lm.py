"""One causal decoder over a screenshot and the text that follows it."""

import math
from functools import partial
from typing import Any

from PIL import Image
from torch import nn
from transformers import PreTrainedModel

from relit.models.loading import Pretrained, TokenizerSource
from relit.models.pixel import PixelLM
from relit.models.pixel.building import build_lm
from relit.models.pixel.pictures import caption, pictures
from relit.runtime.errors import RelitError
from relit.tasks.batches import PixelBatch
from relit.tasks.handshake import DataOffer, ModelOffer
from relit.tasks.photos import ImageSource

from .base import BaseModule
from .core import pixel
from .core.evaluation import Summary
from .core.losses import Term
from .core.optimizer import OptimizerFactory


class PixelLMModule(BaseModule):
    """Predicts each patch of a screenshot from those before it, and then the text that follows.

    Args:
        pretrained: An export or a Llama-type model, by folder or hub name; a ready one; or a
            config, to start from scratch, such as {model_type: relit_pixel_lm}.
        lr: The peak learning rate.
        weight_decay: Applied to all but biases and normalisation weights.
        optimizer: Any torch optimiser; AdamW by default. It is given `lr` and `weight_decay`.
        tokenizer: A name, a folder, a tokenizer or "bytes"; the one beside `pretrained` by
            default. A model from scratch takes its vocabulary.
        settings: Fields of the network's config to change, such as {image_width: 2048}.
        pixel_weight: Of the squared error on patches.
        text_weight: Of the cross-entropy on text.
        label_smoothing: The share of each text target that training spreads over the vocabulary.
        compile: Compile the network's layers with torch.compile.
    """

    _met_data = False

    def __init__(
        self,
        pretrained: Pretrained,
        lr: float = 1.5e-4,
        weight_decay: float = 0.05,
        optimizer: OptimizerFactory | None = None,
        *,
        tokenizer: TokenizerSource | None = None,
        settings: dict[str, Any] | None = None,
        pixel_weight: float = 1.0,
        text_weight: float = 1.0,
        label_smoothing: float = 0.0,
        compile: bool = False,
    ) -> None:
        super().__init__(lr, weight_decay, optimizer)
        self._compiles = compile
        self._loss_weights = {"pixel_loss": pixel_weight, "text_loss": text_weight}
        pixel.check_loss_options(self._loss_weights, label_smoothing)
        self.label_smoothing = label_smoothing
        changes, words = pixel.starting_point(pretrained, tokenizer, settings)
        build = partial(build_lm, settings=changes, tokenizer=words)
        if isinstance(pretrained, PreTrainedModel) and not isinstance(pretrained, PixelLM):
            pretrained = build(pretrained)
        elif isinstance(pretrained, nn.Module):
            pixel.require_kind(pretrained, PixelLM, settings)
        self._adopt(pretrained, words or tokenizer, build)
        self.picture_caption = caption(self.model.config)

    def forward(self, batch: PixelBatch) -> dict[str, Term]:
        """Each unweighted loss, as its sum over the batch and the number of things summed."""
        smoothing = self.label_smoothing if self.training else 0.0
        return pixel.terms(self.model(pixel.inputs(batch), smoothing))

    def reconstruct(self, text_or_image: str | ImageSource) -> Image.Image:
        """Draw a text or a screenshot together with each patch as predicted from those before."""
        return pixel.reconstruct(self.model, text_or_image, mask_ratio=0.0, seed=0)

    def pictures(self, batch: PixelBatch, limit: int, predict: bool) -> list[dict[str, Any]]:
        """What `ImageLogger` draws: nothing for the text-only baseline."""
        inputs = pixel.inputs(batch)
        return pictures(self.model, inputs, limit, predict) if inputs.lengths.any() else []

    def on_predict_start(self) -> None:
        raise RelitError("PixelLMModule predicts nothing; use validate or test")

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        pixel.restore(self, checkpoint)

    def _offer(self) -> ModelOffer:
        return pixel.offer(self, "continue")

    def _accept(self, offer: DataOffer) -> None:
        pixel.accept(self, offer)

    def _loss_terms(self, batch: PixelBatch) -> dict[str, Term]:
        return self(batch)

    def _summarize(self, means: dict[str, float], outputs: list[Any], split: str) -> Summary:
        if "text_loss" not in means:
            return Summary(means)
        overflows = means["text_loss"] > 709
        return Summary(
            means | {"perplexity": math.inf if overflows else math.exp(means["text_loss"])}
        )
