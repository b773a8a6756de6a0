"""To and from transformers' `ViTMAEForPreTraining`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import ImageProcessingMixin, ViTMAEConfig, ViTMAEForPreTraining
from transformers.models.vit.image_processing_pil_vit import ViTImageProcessorPil

from relit import RelitError
from relit.models.loading import explained, load_network
from relit.models.pixel.config import PixelMAEConfig
from relit.models.pixel.mae import PixelMAE
from relit.models.pixel.vision import LAYER_SETTINGS, SIZES
from relit.models.saving import save_pretrained
from relit.run.revisions import pinned

_SHARED_SETTINGS = (
    *SIZES,
    *(f"decoder_{name}" for name in SIZES),
    *LAYER_SETTINGS,
    "patch_size",
    "num_channels",
    "norm_pix_loss",
)
_PROJECTION = "vit.embeddings.patch_embeddings.projection."
# Their prefix for each of ours.
_NAMES = {
    "encoder.projection.": _PROJECTION,
    "encoder.cls_token": "vit.embeddings.cls_token",
    "encoder.stack.positions": "vit.embeddings.position_embeddings",
    "encoder.stack.layers.": "vit.layers.",
    "encoder.stack.norm.": "vit.layernorm.",
    "image_decoder.projection.": "decoder.decoder_embed.",
    "image_decoder.mask_token": "decoder.mask_token",
    "image_decoder.stack.positions": "decoder.decoder_pos_embed",
    "image_decoder.stack.layers.": "decoder.decoder_layers.",
    "image_decoder.stack.norm.": "decoder.decoder_norm.",
    "image_decoder.head.": "decoder.decoder_pred.",
}


def config_from_vit_mae(config: ViTMAEConfig) -> PixelMAEConfig:
    size = config.image_size
    height, width = (size, size) if isinstance(size, int) else size
    shared = {name: getattr(config, name) for name in _SHARED_SETTINGS}
    return PixelMAEConfig(**shared, image_height=height, image_width=width, text_decoder=False)


def from_vit_mae(name_or_path: str | Path, **settings: Any) -> PixelMAE:
    """Start from a ViT-MAE such as facebook/vit-mae-base, in training mode.

    Its normalisation, `norm_pix_loss` and dropout replace our defaults.

    Args:
        name_or_path: A hub name or folder, with the model and its `preprocessor_config.json`.
        settings: Fields of `PixelMAEConfig` to change. For a strip model give `image_height=16`,
            `image_width=8176` and `text_decoder=True`; parts that ViT-MAE lacks start at random.
    """
    with explained("ViT-MAE", name_or_path):
        loaded = load_network(ViTMAEForPreTraining, name_or_path, output_loading_info=True)
        name, revision = pinned(name_or_path, "model")
        processor, _ = ImageProcessingMixin.get_image_processor_dict(name, revision=revision)
    source, report = loaded
    normalizes = processor.get("do_normalize", True)
    inherited: dict[str, Any] = config_from_vit_mae(source.config).to_diff_dict() | {
        # 0.5 is what ViT's processor assumes.
        "image_mean": processor.get("image_mean", 0.5) if normalizes else 0.0,
        "image_std": processor.get("image_std", 0.5) if normalizes else 1.0,
        "normalize_targets": True,
    }
    config = PixelMAEConfig(**inherited | settings)
    model = PixelMAE(config)

    theirs = source.state_dict()
    # A convolution's (width, channels, y, x) becomes our (width, y * x * channels).
    theirs[_PROJECTION + "weight"] = theirs[_PROJECTION + "weight"].permute(0, 2, 3, 1).flatten(1)
    resized = config.grid != config_from_vit_mae(source.config).grid
    for name, tensor in model.state_dict().items():
        their_name = _their_name(name)
        if their_name is None or (resized and name.endswith(".positions")):
            continue
        weight = None if their_name in report["missing_keys"] else theirs.get(their_name)
        if weight is None or weight.squeeze().shape != tensor.squeeze().shape:
            raise RelitError(
                f"{name_or_path} has no {their_name} of shape {tuple(tensor.shape)}: use a whole "
                "ViTMAEForPreTraining, and keep its sizes, patch size and channels"
            )
        tensor.copy_(weight.reshape(tensor.shape))
    return model


def export_vit_mae(model: PixelMAE, directory: str | Path, mask_ratio: float = 0.75) -> None:
    """Save a photo model, less any text decoder, for `ViTMAEForPreTraining.from_pretrained`.

    With the image processor saved beside it, it gives the same loss as `model`.
    """
    config = model.config
    if (obstacle := vit_mae_obstacle(config)) is not None:
        raise RelitError(f"this model cannot be exported as a ViT-MAE: {obstacle}")
    settings = {name: getattr(config, name) for name in _SHARED_SETTINGS}
    with torch.device("meta"):
        target = ViTMAEForPreTraining(
            ViTMAEConfig(**settings, image_size=config.image_height, mask_ratio=mask_ratio)
        )
    ours = {_their_name(name): t.float().cpu() for name, t in model.state_dict().items()}
    mean, std = (
        np.broadcast_to(value, config.num_channels).astype(float).tolist()
        for value in (config.image_mean, config.image_std)
    )
    weight = ours[_PROJECTION + "weight"].unflatten(1, (-1, config.num_channels))
    if not config.normalize_targets:
        # ViT-MAE predicts whatever it is given. So it must be given pixels in 0-1, and the
        # projection takes over the normalisation.
        weight = weight / torch.tensor(std)
        shift = (weight * torch.tensor(mean)).sum(dim=(1, 2))
        ours[_PROJECTION + "bias"] = ours[_PROJECTION + "bias"] - shift
    ours[_PROJECTION + "weight"] = weight.transpose(1, 2)
    # Reshaping would bring a deferred weight into memory, even to the shape that it has.
    weights = {
        name: ours[name] if ours[name].shape == t.shape else ours[name].reshape(t.shape)
        for name, t in target.state_dict().items()
    }
    target.load_state_dict({name: t.contiguous() for name, t in weights.items()}, assign=True)
    save_pretrained(target, Path(directory))
    ViTImageProcessorPil(
        size={"height": config.image_height, "width": config.image_width},
        do_normalize=config.normalize_targets,
        image_mean=mean,
        image_std=std,
    ).save_pretrained(directory)


def vit_mae_obstacle(config: PixelMAEConfig) -> str | None:
    """Say why `export_vit_mae` would refuse a model, if it would."""
    if config.image_height != config.image_width:
        return f"its images are {config.image_height} x {config.image_width}, not square"
    if not config.image_decoder:
        return "it has no image decoder"
    if config.embedding_layer_norm:
        return "ViT-MAE has no embedding LayerNorm"
    return None


def _their_name(name: str) -> str | None:
    for ours, theirs in _NAMES.items():
        if name.startswith(ours):
            return theirs + name.removeprefix(ours)
    return None
