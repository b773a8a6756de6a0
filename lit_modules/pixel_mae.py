"""Masked reconstruction of screenshots and photos, and fine-tuning that writes the answer."""

from functools import partial
from pathlib import Path
from typing import Any, Literal

from PIL import Image
from torch import nn
from torchmetrics import Metric

from relit.metrics.labels import class_scores, score_correlation
from relit.models.loading import Pretrained, TokenizerSource
from relit.models.pixel import PixelMAE, export_vit_mae, vit_mae_obstacle
from relit.models.pixel.building import build_mae
from relit.models.pixel.pictures import caption
from relit.runtime.errors import RelitError
from relit.tasks.batches import PixelBatch
from relit.tasks.labels import LabelSet, as_number
from relit.tasks.photos import ImageSource

from .core import pixel
from .core.evaluation import Evaluated, Summary, scores
from .core.optimizer import OptimizerFactory
from .core.pixel import PixelModule


class PixelMAEModule(PixelModule):
    """An encoder of patches, with decoders that redraw the masked ones and write the text.

    It logs `loss` and those of `mae_loss`, `dice_loss` and `text_loss` that it trains. An
    `ImageLogger` writes its pictures. With `task: generate` it logs a classifier's scores, and
    writes `predictions.jsonl`.

    Args:
        pretrained: An export or a ViT-MAE, by folder or hub name; or a config, to start from
            scratch, such as {model_type: relit_pixel_mae}.
        lr: The peak learning rate.
        weight_decay: Applied to all but biases and normalisation weights.
        optimizer: Any torch optimiser; AdamW by default. It is given `lr` and `weight_decay`.
        tokenizer: A name, a folder, a tokenizer or "bytes"; the one beside `pretrained` by
            default. A new text decoder takes its vocabulary.
        task: "reconstruct" pre-trains. "generate" drops the image decoder and the masks, and
            trains the text decoder to write each record's `label`.
        settings: Fields of the network's config to change, such as {hidden_dropout_prob: 0}.
        mae_weight: Weight of the squared error on masked patches in the total loss.
        text_weight: Weight of the text decoder's cross-entropy.
        dice_weight: Weight of the Dice loss on masked patches' ink, which is logged in any case.
        label_smoothing: The share of each text target that training spreads over the vocabulary.
        max_new_tokens: The longest generated answer, its end token included.
        metrics: More metrics by name, each updated with (generated texts, target texts).
        prediction_loss_only: Validate and test by the loss alone, without generating.
        compile: Compile the network's layers with torch.compile.
        activation_checkpointing: Save memory by computing each layer again in backward.

    Raises:
        RelitError: If it is given `metrics`, or asked to predict, without `task: generate`.
    """

    def __init__(
        self,
        pretrained: Pretrained,
        lr: float = 1.5e-4,
        weight_decay: float = 0.05,
        optimizer: OptimizerFactory | None = None,
        *,
        tokenizer: TokenizerSource | None = None,
        task: Literal["reconstruct", "generate"] = "reconstruct",
        settings: dict[str, Any] | None = None,
        mae_weight: float = 1.0,
        text_weight: float = 1.0,
        dice_weight: float = 0.0,
        label_smoothing: float = 0.0,
        max_new_tokens: int = 32,
        metrics: dict[str, Metric] | None = None,
        prediction_loss_only: bool = False,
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
        if task not in ("reconstruct", "generate"):
            raise RelitError(f"task must be reconstruct or generate, not {task!r}")
        if max_new_tokens < 1:
            raise RelitError(f"max_new_tokens must be at least 1, not {max_new_tokens}")
        if metrics and task != "generate":
            raise RelitError("metrics score generated answers, so they need task: generate")
        self.task, self.max_new_tokens = task, max_new_tokens
        self.prediction_loss_only = prediction_loss_only
        self._objective = task
        self._metrics = metrics or {}
        if isinstance(pretrained, nn.Module):
            pixel.require_kind(pretrained, PixelMAE, settings)
        changes, words = pixel.starting_point(self, pretrained, tokenizer, settings)
        if task == "generate":
            changes |= {"image_decoder": False, "text_decoder": True}
        build = partial(build_mae, settings=changes, tokenizer=words)
        self.load_network(pretrained, build, tokenizer=words or tokenizer)

        config = self.model.config
        if task == "generate" and (config.image_decoder or not config.text_decoder):
            raise RelitError("to generate, a ready network needs a text decoder and no other")
        pixel_weights = {"mae_loss": mae_weight, "dice_loss": dice_weight}
        weights = pixel_weights if config.image_decoder else {}
        weights |= {"text_loss": text_weight} if config.text_decoder else {}
        self._use_loss_options(weights, label_smoothing)
        self.picture_caption = caption(config)

    def reconstruct(
        self, text_or_image: str | ImageSource, mask_ratio: float | None = None, seed: int = 0
    ) -> Image.Image:
        """Mask some patches, and draw the input together with the model's predictions.

        Args:
            text_or_image: A text, a PIL image, or an image's `Path` or bytes. For a photo model a
                string is a path too.
            mask_ratio: The share of patches to hide; 0.1 of a text and 0.75 of a photo by default.
            seed: Decides which.
        """
        return pixel.reconstruct(self.model, text_or_image, mask_ratio, seed)

    def on_predict_start(self) -> None:
        if self.task != "generate":
            raise RelitError("pre-training predicts nothing; use validate, or set task: generate")

    def _write_export(self, folder: Path) -> None:
        config = self.model.config
        if config.rendering or config.text_decoder or vit_mae_obstacle(config):
            super()._write_export(folder)
        else:
            export_vit_mae(self.model, folder, self._decided("photo_mask_ratio") or 0.75)

    def _generates(self, split: str, batch: PixelBatch | None) -> bool:
        return self.task == "generate" and (split == "predict" or not self.prediction_loss_only)

    def evaluate_batch(self, batch: PixelBatch, split: str) -> Evaluated:
        terms = {} if split == "predict" else self(batch)
        if not self._generates(split, batch):
            return Evaluated(terms)
        answers = self.model.generate(self._inputs(batch), self.max_new_tokens)
        references = batch.get("true_labels", [None] * len(answers))
        return Evaluated(terms, list(zip(answers, references, strict=True)))

    def summarize_split(self, means: dict[str, float], outputs: list[Any], split: str) -> Summary:
        if not outputs or self.tokenizer is None:
            return Summary(means)
        stored = self._decided("label_set")
        labels = LabelSet(**stored) if stored else LabelSet([], {}, numeric=False)
        answers, references = zip(*outputs, strict=True)
        texts = [self._text(answer) for answer in answers]
        if labels.classes is None:
            said = [None if as_number(text) is None else text for text in texts]
        else:
            known = {*labels.classes, *filter(None, references)}
            # Through the tokenizer, which may change a word's case or spacing.
            label_of = {self._as_written(labels.word(label)): label for label in sorted(known)}
            said = [label_of.get(text) for text in texts]
        rows = [
            {"prediction": None if label is None else labels.raw(label), "text": text}
            for label, text in zip(said, texts, strict=True)
        ]
        files = {"predictions.jsonl": rows}
        if None in references:
            return Summary(means, files)
        if labels.classes is None:
            numbers = [None if text is None else float(text) for text in said]
            found = score_correlation(numbers, [float(label) for label in references])
        else:
            found = class_scores(said, references, labels.classes)
        cut = sum(answer[-1] != self.model.config.eos_token_id for answer in answers)
        found["unrecognised"] = 100 * said.count(None) / len(said)
        found["hit_limit_percent"] = 100 * cut / len(said)
        targets = [labels.word(label) for label in references]
        return Summary(means | found | scores(self._metrics, texts, targets), files)

    def _text(self, ids: list[int]) -> str:
        ended = ids[-1:] == [self.model.config.eos_token_id]
        return self.tokenizer.decode(ids[:-1] if ended else ids).strip()

    def _as_written(self, word: str) -> str:
        ids = self.tokenizer.encode(word, add_special_tokens=False, split_special_tokens=True)
        return self._text(ids)
