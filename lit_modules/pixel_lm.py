"""One causal decoder over a screenshot and the text that follows it."""

from functools import partial
from typing import Any

from PIL import Image
from torch import nn
from transformers import PreTrainedModel

from relit.models.loading import Pretrained, TokenizerSource
from relit.models.pixel import PixelLM
from relit.models.pixel.building import build_lm
from relit.models.pixel.pictures import caption
from relit.runtime.errors import RelitError
from relit.tasks.batches import PixelBatch
from relit.tasks.photos import ImageSource

from .core import pixel
from .core.evaluation import Summary, perplexity
from .core.optimizer import OptimizerFactory
from .core.pixel import PixelModule


class PixelLMModule(PixelModule):
    """Predicts each patch of a screenshot from those before it, and then the text that follows.

    It logs `loss`, `pixel_loss` and `text_loss`, and in evaluation also `perplexity`. An
    `ImageLogger` writes its pictures.

    Args:
        pretrained: An export or a Llama-type model, by folder or hub name; a ready one; or a
            config, to start from scratch, such as {model_type: relit_pixel_lm}.
        lr: The peak learning rate.
        weight_decay: Applied to all but biases and normalisation weights.
        optimizer: Any torch optimiser; AdamW by default. It is given `lr` and `weight_decay`.
        tokenizer: A name, a folder, a tokenizer or "bytes"; the one beside `pretrained` by
            default. A model from scratch takes its vocabulary.
        settings: Fields of the network's config to change, such as {image_width: 2048}.
        pixel_weight: Weight of the patch-prediction loss in the total loss.
        text_weight: Weight of the text's cross-entropy in the total loss.
        label_smoothing: The share of each text target that training spreads over the vocabulary.
        compile: Compile the network's layers with torch.compile.
        activation_checkpointing: Save memory by computing each layer again in backward.

    Raises:
        RelitError: If it is asked to predict.
    """

    _objective = "continue"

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
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__(
            lr,
            weight_decay,
            optimizer,
            compile=compile,
            activation_checkpointing=activation_checkpointing,
        )
        weights = {"pixel_loss": pixel_weight, "text_loss": text_weight}
        self._use_loss_options(weights, label_smoothing)
        changes, words = pixel.starting_point(self, pretrained, tokenizer, settings)
        build = partial(build_lm, settings=changes, tokenizer=words)
        if isinstance(pretrained, PreTrainedModel) and not isinstance(pretrained, PixelLM):
            pretrained = build(pretrained)
        elif isinstance(pretrained, nn.Module):
            pixel.require_kind(pretrained, PixelLM, settings)
        self.load_network(pretrained, build, tokenizer=words or tokenizer)
        self.picture_caption = caption(self.model.config)

    def reconstruct(self, text_or_image: str | ImageSource) -> Image.Image:
        """Draw a text or a screenshot together with each patch as predicted from those before."""
        return pixel.reconstruct(self.model, text_or_image, mask_ratio=0.0, seed=0)

    def pictures(self, batch: PixelBatch, limit: int, predict: bool) -> list[dict[str, Any]]:
        """What `ImageLogger` draws: nothing for the text-only baseline."""
        return super().pictures(batch, limit, predict) if self._inputs(batch).lengths.any() else []

    def on_predict_start(self) -> None:
        raise RelitError("PixelLMModule predicts nothing; use validate or test")

    def summarize_split(self, means: dict[str, float], outputs: list[Any], split: str) -> Summary:
        if "text_loss" not in means:
            return Summary(means)
        return Summary(means | {"perplexity": perplexity(means["text_loss"])})
