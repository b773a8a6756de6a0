"""The column encodings of MosaicML's MDS format, each as a function from bytes to a value."""

import io
import json
import struct
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from PIL import Image

from relit.tasks.photos import check_pixels, pixel_limit

Decoder = Callable[[bytes], Any]

# The byte with which an array of no fixed dtype starts.
_DTYPE_CODES = {
    **{bits: f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{bits + 1: f"int{bits}" for bits in (8, 16, 32, 64)},
    **{bits + 2: f"float{bits}" for bits in (16, 32, 64)},
}


@cache
def decoder(encoding: str) -> Decoder | None:
    """None for an encoding that is unknown or, like `pkl`, would run code."""
    name, dtype, shape = (*encoding.split(":", 2), "", "")[:3]
    if name != "ndarray":
        return _DECODERS.get(encoding)
    if dtype not in ("", *_DTYPE_CODES.values()):
        return None
    return partial(_array, dtype, [int(length) for length in shape.split(",") if length])


def _number(dtype: str, cell: bytes) -> Any:
    return np.frombuffer(cell, dtype).item()


def _array(dtype: str, shape: list[int], cell: bytes) -> np.ndarray:
    start = 0
    if not dtype:
        dtype, start = _DTYPE_CODES[cell[0]], 1
    if not shape:  # One byte holds the number of axes and the width in which lengths follow.
        axes, width = cell[start] >> 2, 2 ** (cell[start] & 3)
        shape = np.frombuffer(cell, f"<u{width}", axes, start + 1).tolist()
        start += 1 + axes * width
    return np.frombuffer(cell[start:], dtype).reshape(shape).copy()


def _raw_image(cell: bytes) -> Any:
    width, height, mode_length = struct.unpack_from("<3I", cell)
    start = 12 + mode_length
    return Image.frombytes(cell[12:start].decode(), (width, height), cell[start:])


@pixel_limit()
def _image_file(cell: bytes) -> Any:
    # Writers pass ready bytes through unchecked, so a `jpeg` column may hold a PNG.
    image = Image.open(io.BytesIO(cell), formats=("JPEG", "PNG", "WEBP"))
    check_pixels(image)
    image.load()
    return image


def _list(element: Decoder, start: int, cell: bytes) -> list[Any]:
    """From `start`: a count, that many lengths, and the elements."""
    (count,) = struct.unpack_from("<I", cell, start)
    lengths = struct.unpack_from(f"<{count}I", cell, start + 4)
    rest = io.BytesIO(cell[start + 4 * (count + 1) :])
    return [element(rest.read(length)) for length in lengths]


_DECODERS: dict[str, Decoder] = {
    "bytes": bytes,
    "str": bytes.decode,
    "json": json.loads,
    "int": partial(_number, "int64"),
    **{dtype: partial(_number, dtype) for dtype in _DTYPE_CODES.values()},
    "str_int": int,
    "str_float": float,
    "str_decimal": bytes.decode,  # As text, which keeps every digit.
    "pil": _raw_image,
    "jpeg": _image_file,
    "png": _image_file,
    "list[pil]": partial(_list, _raw_image, 4),
    "list[jpeg]": partial(_list, _image_file, 4),
    "list[png]": partial(_list, _image_file, 4),
    "jpeg_array": partial(_list, _image_file, 0),
    "jpegarray": partial(_list, _image_file, 0),
}
