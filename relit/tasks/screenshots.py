"""Text and images as the patches that a given pixel model reads."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image
from torch import Tensor

from relit.patches import patchify, trim_white_tail
from relit.rendering import TextRenderer
from relit.run.versions import differences
from relit.runtime.errors import RelitError
from relit.runtime.log import log

if TYPE_CHECKING:
    from relit.models.pixel import PatchConfig

_LAYOUT = ("font_size", "line_spacing", "baseline", "prefix", "newline")
_FONTS = ("font", "fallback_fonts")


def renderer_for(config: "PatchConfig", changes: Mapping[str, Any], prefix: bool) -> TextRenderer:
    """The renderer that the model was trained with, or the default one, with `changes`."""
    if unknown := [name for name in changes if name not in _LAYOUT + _FONTS]:
        raise RelitError(
            f"rendering has no setting {', '.join(unknown)}; choose from "
            f"{', '.join(_LAYOUT + _FONTS)}. The image's size is the model's"
        )
    settings: dict[str, Any] = {"height": config.image_height, "width": config.image_width}
    if (saved := config.rendering) is None:
        settings |= {} if prefix else {"prefix": ""}
    else:
        font, *fallbacks = (font["source"] for font in saved["fonts"])
        settings |= {name: saved[name] for name in _LAYOUT}
        settings |= {"font": font, "fallback_fonts": fallbacks}
        # Only the fonts that the user has not replaced must still be the same files.
        kept = [] if "font" in changes else saved["fonts"][:1]
        kept += [] if "fallback_fonts" in changes else saved["fonts"][1:]
        if kept:
            TextRenderer.from_settings(saved | {"fonts": kept})
    return TextRenderer(**settings | dict(changes))


def portable(rendering: Mapping[str, Any]) -> dict[str, Any]:
    """A renderer's settings without the places of its font files, which do not affect pixels."""
    return {**rendering, "fonts": [font["sha256"][:16] for font in rendering["fonts"]]}


def warn_of_other_pixels(learnt: Mapping[str, Any] | None, now: Mapping[str, Any] | None) -> None:
    if learnt and now and (changes := differences(portable(learnt), portable(now))):
        log.warning(f"the model learnt from other pixels: {'; '.join(changes)}")


def strip_patches(config: "PatchConfig", pixels: np.ndarray, black_patch: bool) -> Tensor:
    """The attended patches of a grey or RGB screenshot."""
    patches = trim_white_tail(patchify(pixels, config.patch_size), black_patch)
    # Grey is widened last, when the white tail is gone.
    return patches.repeat_interleave(config.num_channels, dim=1) if pixels.ndim == 2 else patches


def on_white_page(config: "PatchConfig", image: Image.Image) -> np.ndarray:
    """A ready screenshot in the top left corner of an image of the model's size."""
    if image.width > config.image_width or image.height > config.image_height:
        raise RelitError(
            f"the image is {image.height} high and {image.width} wide, but the model reads at "
            f"most {config.image_height} by {config.image_width}"
        )
    page = Image.new("RGB", (config.image_width, config.image_height), "white")
    page.paste(image)
    return np.array(in_channels_of(config, page))


def in_channels_of(config: "PatchConfig", image: Image.Image) -> Image.Image:
    if config.num_channels not in (1, 3):
        raise RelitError(f"num_channels must be 3 for RGB or 1 for grey, not {config.num_channels}")
    return image.convert("L") if config.num_channels == 1 else image
