"""From uint8 patches to a network's inputs and targets, and from its predictions back."""

import numpy as np
import torch
from torch import Tensor

from relit import RelitError
from relit.models.pixel.batch import PatchBatch, upload
from relit.models.pixel.config import PatchConfig
from relit.patches import standardize, unstandardize


def check_patches(config: PatchConfig, batch: PatchBatch) -> None:
    longest, values = batch.lengths.max(), batch.patches.shape[1]
    if longest > config.num_patches or values != config.patch_values:
        raise RelitError(
            f"an image has {longest} patches of {values} values, but the model takes up to "
            f"{config.num_patches} of {config.patch_values}: use its image size "
            f"({config.image_height} x {config.image_width}), patch size ({config.patch_size}) "
            f"and channels ({config.num_channels})"
        )


def to_inputs(config: PatchConfig, patches: Tensor) -> Tensor:
    mean, std = _normalization(config, patches)
    return _in_unit_range(patches).sub_(mean).div_(std)


def squared_error(config: PatchConfig, predictions: Tensor, patches: Tensor) -> Tensor:
    """The sum over patches of each one's mean squared error."""
    targets = _unstandardized_targets(config, patches)
    if config.norm_pix_loss:
        targets = standardize(targets)
    return (predictions.float() - targets).square().mean(dim=-1).sum()


def to_pixels(config: PatchConfig, predictions: Tensor, patches: Tensor) -> Tensor:
    """Predictions as pixels in 0-1, given the true patches' statistics where they were removed."""
    pixels = predictions.float()
    if config.norm_pix_loss:
        pixels = unstandardize(pixels, _unstandardized_targets(config, patches))
    if config.normalize_targets:
        mean, std = _normalization(config, patches)
        pixels = pixels * std + mean
    return pixels.clamp(0, 1)


def dice(config: PatchConfig, predictions: Tensor, patches: Tensor, lengths: np.ndarray) -> Tensor:
    """The sum of the Dice losses, in ink, of examples that have `lengths` patches each.

    An example with no patches adds exactly 0.
    """
    predicted, true = (
        1 - pixels.unflatten(-1, (-1, config.num_channels)).mean(dim=-1)
        for pixels in (to_pixels(config, predictions, patches), _in_unit_range(patches))
    )
    terms = torch.stack([2 * predicted * true, predicted.square() + true.square()], dim=1).sum(-1)
    owners = upload(np.repeat(np.arange(len(lengths)), lengths), terms)
    overlap, total = terms.new_ones(len(lengths), 2).index_add(0, owners, terms).unbind(dim=1)
    return (1 - overlap / total).sum()


def _in_unit_range(patches: Tensor) -> Tensor:
    # Dividing uint8 gives the default dtype, which Lightning's bf16-true makes too coarse.
    return patches.float() / 255


def _unstandardized_targets(config: PatchConfig, patches: Tensor) -> Tensor:
    return to_inputs(config, patches) if config.normalize_targets else _in_unit_range(patches)


def _normalization(config: PatchConfig, like: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and deviation of each of a patch's values."""
    table = np.empty((2, config.patch_size**2, config.num_channels), dtype=np.float32)
    table[0], table[1] = config.image_mean, config.image_std
    mean, std = upload(table.reshape(2, -1), like)
    return mean, std
