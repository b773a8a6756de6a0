"""A record's `image` in the cache: its bytes, or for a file only its place and a hash."""

import hashlib
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
from PIL import Image

from relit.tasks.photos import check_pixels, open_image, pixel_limit

from ..sources.files import is_url, open_file

IMAGE_COLUMNS = {"image": pa.binary(), "image_path": pa.string(), "image_hash": pa.string()}


def stored_image(value: Any) -> dict[str, Any]:
    """`value` is a path, a URL, a file's bytes, a PIL image, or datasets' {bytes, path}."""
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path")
    path = None
    if isinstance(value, str | os.PathLike):
        path = located(value)
        data = _read(path)
    elif isinstance(value, bytes):
        data = value
    else:
        encoded = io.BytesIO()
        open_image(value).save(encoded, "PNG", compress_level=1)
        data = encoded.getvalue()
    _check(data, path)
    digest = hashlib.sha256(data).hexdigest()[:16]
    return {"image": None if path else data, "image_path": path, "image_hash": digest}


def load_image(example: Mapping[str, Any]) -> Image.Image:
    path = example["image_path"]
    return open_image(example["image"] or _read(path), path or example.get("origin"))


def located(path: str | os.PathLike[str]) -> str:
    return str(path) if is_url(str(path)) else str(Path(path).expanduser().absolute())


def _read(path: str) -> bytes:
    with open_file(path) as file:
        return file.read()


def _check(data: bytes, name: str | None) -> None:
    """Find most damage before training, without the cost of decoding every image."""
    try:
        with pixel_limit(), Image.open(io.BytesIO(data)) as image:
            check_pixels(image)
            image.verify()
            # `verify` passes any JPEG, but one that was cut short lacks its end marker.
            suspect = image.format == "JPEG" and not data.endswith(b"\xff\xd9")
    except Exception:  # Pillow's readers raise all kinds, and `open_image` names the cause.
        suspect = True
    if suspect:
        open_image(data, name)
