"""The base of the three pixel modules: how they start, the handshake, and their pictures."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from relit.models import loading
from relit.models.generation import evaluating
from relit.models.pixel import ADDED_TOKENS, PatchBatch, PixelLMConfig
from relit.models.pixel.building import use_token_ids
from relit.models.pixel.pictures import caption, pictures
from relit.patches import patchify
from relit.runtime.errors import RelitError
from relit.tasks.batches import PixelBatch
from relit.tasks.handshake import DataInfo, ModelInfo
from relit.tasks.masking import span_mask, uniform_mask
from relit.tasks.photos import ImageSource, centre_crop, open_image
from relit.tasks.screenshots import (
    in_channels_of,
    on_white_page,
    renderer_for,
    strip_patches,
    warn_of_other_pixels,
)
from relit.tasks.sheets import sheet

from ..base import BaseModule
from .checkpoint_export import tokenizer_beside
from .losses import Term, check_label_smoothing


class PixelModule(BaseModule):
    # What the DataModule is to prepare: "reconstruct", "continue", "generate" or "classify".
    _objective: str
    _reads_text = True
    label_smoothing: float
    picture_caption = ""

    def forward(self, batch: PixelBatch) -> Any:
        """Each unweighted loss, as its sum over the batch and the number of things summed."""
        losses = self.model(self._inputs(batch), self.label_smoothing if self.training else 0.0)
        return {name: Term(*loss) for name, loss in losses.items()}

    def loss_terms(self, batch: PixelBatch) -> dict[str, Term]:
        return self(batch)

    def pictures(self, batch: PixelBatch, limit: int, predict: bool) -> list[dict[str, Any]]:
        """What `ImageLogger` draws."""
        return pictures(self.model, self._inputs(batch), limit, predict)

    def model_info(self) -> ModelInfo:
        config = self.model.config
        told = ModelInfo(self.tokenizer, task={"objective": self._objective, "config": config})
        if isinstance(config, PixelLMConfig):
            text = config.text_config
            size, positions = text.vocab_size - ADDED_TOKENS, text.max_position_embeddings
        elif config.text_decoder:
            size, positions = config.vocab_size, config.text_max_positions
        else:
            return told
        return replace(told, vocab_size=size, max_positions=positions)

    def use_data_info(self, info: DataInfo) -> None:
        config = self.model.config
        writes_text = isinstance(config, PixelLMConfig) or config.text_decoder
        if writes_text and info.tokenizer is not None and self.tokenizer is None:
            use_token_ids(config, info.tokenizer)
        super().use_data_info(info)

    def _meet_data(self, info: DataInfo) -> None:
        warn_of_other_pixels(self.model.config.rendering, info.task.get("rendering"))
        super()._meet_data(info)

    def _compare_with_data(self, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        super()._compare_with_data(saved, now)
        warn_of_other_pixels(saved.get("rendering"), now.get("rendering"))

    def _inputs(self, batch: Any) -> PatchBatch:
        if "inputs" in batch:
            return batch["inputs"]
        return PatchBatch.from_padded(batch, self._reads_text)

    def _use_loss_options(self, weights: dict[str, float], label_smoothing: float) -> None:
        if not (min(weights.values()) >= 0 and max(weights.values()) > 0):
            raise RelitError(f"loss weights must be at least 0, and not all 0: {weights}")
        check_label_smoothing(label_smoothing)
        self.term_weights, self.label_smoothing = weights, label_smoothing


def starting_point(
    module: PixelModule,
    pretrained: loading.Pretrained,
    tokenizer: loading.TokenizerSource | None,
    settings: Mapping[str, Any] | None,
) -> tuple[dict[str, Any], Any]:
    """The settings and tokenizer that shape a new network. A trained one has them already."""
    if module._trained_source is not None:
        return {}, None
    if tokenizer is not None:
        return dict(settings or {}), loading.load_tokenizer(tokenizer)
    return dict(settings or {}), tokenizer_beside(loading.resolve(pretrained))


def require_kind(network: nn.Module, kind: type, settings: Mapping[str, Any] | None) -> None:
    """Check a ready network."""
    if not isinstance(network, kind):
        raise RelitError(
            f"a ready {type(network).__name__} cannot be used as a {kind.__name__}; "
            "save it with save_pretrained and give the folder"
        )
    if settings:
        raise RelitError("settings cannot change a ready network; give its folder or its config")


def reconstruct(
    network: Any, source: str | ImageSource, mask_ratio: float | None, seed: int
) -> Image.Image:
    config, rng = network.config, np.random.default_rng(seed)
    causal = isinstance(config, PixelLMConfig)
    if not (causal or config.image_decoder):
        raise RelitError("this model has no image decoder, so it cannot draw patches")
    # An untrained model has no renderer yet, but photos have no text decoder and are no strips.
    if causal or config.rendering is not None or config.text_decoder or config.grid[0] == 1:
        if isinstance(source, str):
            image = renderer_for(config, {}, prefix=not causal).render(source).image
        else:
            image = open_image(source)
        patches = strip_patches(config, on_white_page(config, image), black_patch=not causal)
        mask = span_mask(len(patches), 0.1 if mask_ratio is None else mask_ratio, rng)
    else:
        photo = in_channels_of(config, open_image(source))
        pixels = centre_crop(photo, (config.image_height, config.image_width))
        patches = patchify(pixels, config.patch_size)
        mask = uniform_mask(len(patches), 0.75 if mask_ratio is None else mask_ratio, rng)
    batch = PatchBatch.collate([patches], [mask]).to(network.device)
    with torch.no_grad(), evaluating(network):
        return sheet(pictures(network, batch, 1, predict=True), caption(config))
