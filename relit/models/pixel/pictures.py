"""A pixel network's inputs and predictions as RGB arrays."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from relit.models.pixel.batch import PatchBatch
from relit.models.pixel.config import PatchConfig, PixelLMConfig
from relit.patches import unpatchify
from relit.tasks.sheets import HIDDEN_GREY, is_strip

# It turns paper yellow, and leaves ink dark.
_HIGHLIGHT = np.array([1.0, 0.93, 0.6])


def pictures(network: Any, batch: PatchBatch, limit: int, predict: bool) -> list[dict[str, Any]]:
    """The first examples' `image_input` and, if `predict`, `image_pred`.

    A network that masks adds `image_pred_mask`, and `masked` and `filled` for the overview. Call
    it in eval mode if `predict`.
    """
    config, batch = network.config, batch.first(limit)
    causal = isinstance(config, PixelLMConfig)
    inputs = batch.split(batch.patches.cpu())
    drawn = [{"image_input": _assembled(config, patches)} for patches in inputs]
    if not (predict and (causal or config.image_decoder)):
        return drawn
    predictions = batch.split(network.reconstruct(batch).cpu())
    masks = batch.split(torch.from_numpy(batch.mask))
    for images, true, predicted, mask in zip(drawn, inputs, predictions, masks, strict=True):
        images["image_pred"] = _assembled(config, predicted, unattended=0 if causal else 255)
        if not causal:
            overlay = _assembled(config, torch.where(mask[:, None], predicted, true))
            hidden = _assembled(config, mask[:, None].expand_as(true).to(torch.uint8), 0)
            images["masked"] = _assembled(config, true.masked_fill(mask[:, None], HIDDEN_GREY))
            marked = hidden.astype(bool) & is_strip(overlay)  # A photo keeps its own colours.
            images["filled"] = np.where(marked, overlay * _HIGHLIGHT, overlay).astype(np.uint8)
            red = np.rint(0.7 * overlay[..., 0] + 76.5)
            overlay[..., 0] = np.where(hidden[..., 0], red, overlay[..., 0])
            images["image_pred_mask"] = overlay
    return drawn


def caption(config: PatchConfig) -> str:
    if not config.norm_pix_loss:
        return ""
    return "Predictions use each true patch's mean and variance."


def _assembled(config: PatchConfig, patches: Tensor, unattended: int = 255) -> np.ndarray:
    whole = F.pad(patches, (0, 0, 0, config.num_patches - len(patches)), value=unattended)
    return unpatchify(whole, config.grid, config.patch_size).expand(-1, -1, 3).numpy().copy()
