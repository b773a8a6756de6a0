"""Photos: opening any image upright as RGB, and cropping it to a model's size."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from relit.runtime.errors import RelitError

ImageSource = str | os.PathLike[str] | bytes | Image.Image
_CROP_ATTEMPTS = 10
# Pillow's own limit, 89 million, is below the 200 million that phones take.
_MOST_PIXELS = 250_000_000
_PILLOWS_DEFAULT = 2**30 // 4 // 3


@contextmanager
def pixel_limit() -> Iterator[None]:
    """Put relit's limit in place of Pillow's for a while, unless the user has set their own."""
    before = Image.MAX_IMAGE_PIXELS
    if before == _PILLOWS_DEFAULT:
        Image.MAX_IMAGE_PIXELS = _MOST_PIXELS
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = before


def check_pixels(image: Image.Image) -> None:
    """Call it within `pixel_limit`, before decoding. Up to twice its limit, Pillow only warns."""
    if Image.MAX_IMAGE_PIXELS and image.width * image.height > Image.MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError(f"more than {Image.MAX_IMAGE_PIXELS:,} pixels")


@pixel_limit()
def open_image(source: ImageSource, name: str | None = None) -> Image.Image:
    """A new RGB image, turned upright by its EXIF tag, with transparency laid over white.

    An animation gives its first frame. A broken image, or one with more than 250 million pixels
    (or than `PIL.Image.MAX_IMAGE_PIXELS`, if that was changed), raises RelitError.

    Args:
        source: A local path, a file's bytes, or a PIL image, which is left as it is.
        name: What errors call it, such as "train.parquet, record 7". The default is its path.
    """
    if not isinstance(source, str | os.PathLike | bytes | Image.Image):
        raise RelitError(
            f"{name or 'image'}: expected a path, bytes or a PIL image, not {type(source).__name__}"
        )
    if name is None:
        path = source if isinstance(source, str | os.PathLike) else getattr(source, "filename", "")
        name = os.fspath(path) or "image"
    try:
        if isinstance(source, Image.Image):
            return _upright_rgb(source)
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            return _upright_rgb(image)
    except UnidentifiedImageError:
        cause = "not in a format that Pillow reads; convert or remove it"
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        cause = (
            f"more than {Image.MAX_IMAGE_PIXELS:,} pixels; "
            "shrink it, or raise PIL.Image.MAX_IMAGE_PIXELS"
        )
    except RelitError as error:
        cause = str(error)
    except Exception as error:  # Pillow's decoders raise all kinds on a damaged file.
        cause = f"cannot be read ({error}); repair or remove it"
    raise RelitError(f"{name}: {cause}")


def random_crop(
    image: Image.Image,
    size: int | tuple[int, int],
    rng: np.random.Generator,
    area: tuple[float, float] = (0.2, 1.0),
    stretch: tuple[float, float] = (3 / 4, 4 / 3),
    flip: float = 0.5,
) -> np.ndarray:
    """For training: a random part of the image, resized. uint8, (height, width, 3).

    Args:
        image: From `open_image`.
        size: The result's side, or its (height, width).
        rng: The only source of randomness.
        area: The range of the share of the image that is kept, drawn uniformly.
        stretch: The range of the part's aspect ratio over the result's, drawn log-uniformly.
        flip: The chance of mirroring left and right.
    """
    height, width = _height_width(size)
    if not (0 < area[0] <= area[1] <= 1 and 0 < stretch[0] <= stretch[1]):
        raise RelitError(
            f"crop ranges must be positive (low, high), and area at most 1: {area}, {stretch}"
        )
    for _ in range(_CROP_ATTEMPTS):
        pixels = image.width * image.height * rng.uniform(*area)
        aspect = width / height * math.exp(rng.uniform(*np.log(stretch)))
        part = math.sqrt(pixels * aspect), math.sqrt(pixels / aspect)
        if part[0] <= image.width and part[1] <= image.height:
            break
    else:  # A panorama: take the largest part whose shape is allowed.
        own = image.width / image.height * height / width
        part = _largest_part(image, width / height * min(max(own, stretch[0]), stretch[1]))
    crop = _resize_part(image, part, (rng.random(), rng.random()), (width, height))
    return np.array(ImageOps.mirror(crop) if rng.random() < flip else crop)


def centre_crop(
    image: Image.Image, size: int | tuple[int, int], fraction: float = 224 / 256
) -> np.ndarray:
    """For evaluation: the middle of the image, resized undistorted. uint8, (height, width, 3).

    Args:
        image: From `open_image`.
        size: The result's side, or its (height, width).
        fraction: The share of the shorter side that is kept. The default is ImageNet's custom
            of resizing to 256 and cropping 224.
    """
    height, width = _height_width(size)
    if not 0 < fraction <= 1:
        raise RelitError(f"the crop fraction must be above 0 and at most 1, not {fraction}")
    across, down = _largest_part(image, width / height)
    part = across * fraction, down * fraction
    return np.array(_resize_part(image, part, (0.5, 0.5), (width, height)))


def _upright_rgb(image: Image.Image) -> Image.Image:
    check_pixels(image)
    if not image.width or not image.height:
        raise RelitError("the image has no pixels; remove it")
    if image.format == "EPS":
        raise RelitError("PostScript is a program, which is not run; convert it to PNG")
    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        image = _eight_bit(image)
    if image.has_transparency_data:
        layer = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale deep grey to 0–255. Pillow's own conversion clips it, which leaves it nearly white."""
    values, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise RelitError(
            f"its values run from {values.min()} to {values.max()}, outside 0 to {white}, "
            "so their brightness is unknown; save it with 8 or 16 bits"
        )
    grey = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _height_width(size: int | tuple[int, int]) -> tuple[int, int]:
    height, width = (size, size) if isinstance(size, int) else size
    if height < 1 or width < 1:
        raise RelitError(f"the image size must be positive, not {size}")
    return height, width


def _largest_part(image: Image.Image, aspect: float) -> tuple[float, float]:
    return min(image.width, image.height * aspect), min(image.height, image.width / aspect)


def _resize_part(
    image: Image.Image, part: tuple[float, float], place: tuple[float, float], size: tuple[int, int]
) -> Image.Image:
    """All pairs are (x, y). `place` runs from 0 to 1 over the room that the part leaves."""
    left, top = (image.width - part[0]) * place[0], (image.height - part[1]) * place[1]
    box = left, top, min(left + part[0], image.width), min(top + part[1], image.height)
    return image.resize(size, Image.Resampling.BICUBIC, box)
