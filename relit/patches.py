"""Images as sequences of square patches.

Images are channels-last, as Pillow gives them: (..., height, width, channels), or (height, width)
for a single grey image. Patches are (..., patches, size * size * channels) in row-major order, and
value (y, x, c) of a patch is at (size * y + x) * channels + c. Pixels are uint8, or floats in 0-1.
"""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from relit import RelitError

__all__ = [
    "from_flattened_patches",
    "patchify",
    "standardize",
    "to_flattened_patches",
    "trim_white_tail",
    "unpatchify",
    "unstandardize",
]

_WHITE = 1 - 1e-6
_VARIANCE_FLOOR = 1e-6


def patchify(images: Tensor | np.ndarray | Image.Image, patch_size: int = 16) -> Tensor:
    """Cut images into patches of the same dtype."""
    images = _as_tensor(images)
    height, width, channels = images.shape[-3:]
    if height % patch_size or width % patch_size:
        raise RelitError(
            f"an image {height} high and {width} wide, with {channels} channels, does not divide "
            f"into patches of {patch_size}: resize it, and put the channels last"
        )
    # (..., rows, size, columns, size, channels)
    grid = images.unflatten(-3, (-1, patch_size)).unflatten(-2, (-1, patch_size))
    return grid.transpose(-4, -3).flatten(-3).flatten(-3, -2)


def unpatchify(patches: Tensor, grid: tuple[int, int], patch_size: int = 16) -> Tensor:
    """Put patches together as images of `grid` (rows, columns) patches, channels last.

    Patches missing from the end, as `trim_white_tail` leaves them, are drawn white.
    """
    rows, columns = grid
    count, values = patches.shape[-2:]
    if count > rows * columns or values % patch_size**2:
        raise RelitError(
            f"{count} patches of {values} values do not fit {rows} x {columns} patches of "
            f"{patch_size} x {patch_size} pixels: check the grid and the patch size"
        )
    white = 255 if patches.dtype == torch.uint8 else 1
    patches = torch.nn.functional.pad(patches, (0, 0, 0, rows * columns - count), value=white)
    cells = patches.unflatten(-2, grid).unflatten(-1, (patch_size, patch_size, -1))
    return cells.transpose(-4, -3).flatten(-5, -4).flatten(-3, -2)


def to_flattened_patches(images: Tensor | np.ndarray | Image.Image, patch_size: int = 16) -> Tensor:
    """Give float32 (batch, patches, 2 + values): the 1-based row and column, then pixels in 0-1.

    A single image becomes a batch of one.
    """
    images = _as_tensor(images)
    patches = patchify(images.reshape(-1, *images.shape[-3:]), patch_size)
    pixels = patches / 255 if patches.dtype == torch.uint8 else patches
    index = torch.arange(patches.shape[1], device=patches.device)
    columns = images.shape[-2] // patch_size
    coordinates = torch.stack([index // columns, index % columns], dim=-1) + 1
    return torch.cat([coordinates.expand(len(patches), -1, -1).float(), pixels.float()], dim=-1)


def from_flattened_patches(flattened: Tensor, patch_size: int = 16) -> Tensor:
    """Undo `to_flattened_patches`, giving uint8 (batch, height, width, channels)."""
    rows, columns = (int(last) for last in flattened[..., :2].reshape(-1, 2).amax(dim=0))
    if rows * columns != flattened.shape[-2]:
        raise RelitError(
            f"flattened_patches has {flattened.shape[-2]} patches, but its first two columns span "
            f"{rows} x {columns}: they must hold each patch's 1-based row and column"
        )
    return unpatchify(to_uint8(flattened[..., 2:]), (rows, columns), patch_size)


def trim_white_tail(patches: Tensor, black_patch: bool = True) -> Tensor:
    """Give a copy of one image's attended patches: those up to the last that is not white.

    Args:
        patches: (patches, values).
        black_patch: End with a black patch, in place of the first white one or, where the text
            fills the image, of the last patch.
    """
    darkest = patches.amin(dim=-1)
    inked = (darkest < 255 if patches.dtype == torch.uint8 else darkest <= _WHITE).nonzero()
    length = int(inked[-1]) + 1 if len(inked) else 0
    if not black_patch:
        return patches[:length].clone()
    attended = patches[: length + 1].clone()
    attended[-1] = 0
    return attended


def standardize(patches: Tensor) -> Tensor:
    """Give each float patch zero mean and, unless it is flat, unit variance."""
    mean, deviation = _statistics(patches)
    return (patches - mean) / deviation


def unstandardize(predictions: Tensor, patches: Tensor) -> Tensor:
    """Undo `standardize` with the statistics of the true `patches`."""
    mean, deviation = _statistics(patches)
    return predictions * deviation + mean


def to_uint8(pixels: Tensor) -> Tensor:
    """Clamp first, as a value above 1 would wrap round to dark."""
    return (pixels.clamp(0, 1) * 255).round().to(torch.uint8)


def _statistics(patches: Tensor) -> tuple[Tensor, Tensor]:
    mean = patches.mean(dim=-1, keepdim=True)
    variance = (patches - mean).square().sum(dim=-1, keepdim=True) / (patches.shape[-1] - 1)
    return mean, (variance + _VARIANCE_FLOOR).sqrt()


def _as_tensor(images: Tensor | np.ndarray | Image.Image) -> Tensor:
    if isinstance(images, Image.Image) and images.mode not in ("L", "RGB"):
        raise RelitError(f"an image in mode {images.mode} must be converted to RGB or L first")
    if not isinstance(images, Tensor):
        # A copy, because Pillow's buffer is read-only.
        images = torch.from_numpy(np.array(images))
    if images.dtype != torch.uint8 and not images.is_floating_point():
        raise RelitError(f"pixels are {images.dtype}: give uint8, or floats from 0 to 1")
    return images.unsqueeze(-1) if images.ndim == 2 else images
