"""Photos, cropped and masked for `PixelMAEModule`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from relit.models.pixel import PixelMAEConfig
from relit.patches import patchify
from relit.runtime.errors import RelitError
from relit.tasks.batches import PixelBatch
from relit.tasks.handshake import DataInfo
from relit.tasks.masking import masked_count, uniform_mask
from relit.tasks.photos import centre_crop, random_crop
from relit.tasks.screenshots import in_channels_of

from . import preview
from .pipeline.checking import required
from .pixels.patch_batches import collate_patches
from .pixels.stored_images import IMAGE_COLUMNS, load_image, located, stored_image
from .sources.files import find_files, format_suffix, list_files
from .sources.hub import load_named_dataset
from .sources.naming import Columns, ReadOptions
from .sources.own_files import OwnFiles
from .sources.reading import read_source
from .task import TaskDataModule

_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".webp",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".avif",
    ".ppm",
    ".pgm",
)
_TABLES_OPENED = 8


@dataclass(eq=False, repr=False, kw_only=True)
class ImageDataModule(TaskDataModule):
    """Folders of images, or records with an `image`. They are turned upright and made RGB.

    Args:
        mask_ratio: The share of patches hidden from the encoder.
        crop_area: The least and the greatest share of an image that a training crop keeps.
        flip: The chance of mirroring a training image.
        eval_crop: The share of the shorter side that is kept, in the centre, outside training.

    Raises:
        RelitError: If an image is missing or damaged, or the module has a text decoder.
    """

    mask_ratio: float = 0.75
    crop_area: tuple[float, float] = (0.2, 1.0)
    flip: float = 0.5
    eval_crop: float = 0.875

    # `file_name` is the column of the metadata files in datasets' image folders.
    record_fields = path_fields = ("image", "file_name")

    def configure_task(self, records: Callable[[str], Any]) -> None:
        default = PixelMAEConfig(image_height=224, image_width=224, text_decoder=False)
        self._config = self.model_info.task.get("config", default)
        objective = self.model_info.task.get("objective", "reconstruct")
        if objective != "reconstruct" or self._config.text_decoder:
            raise RelitError(
                "photos have no text or labels: use PixelMAEModule with text_decoder: false"
            )
        if not 0 <= self.flip <= 1:
            raise RelitError(f"flip must be from 0 to 1, not {self.flip}")
        if not masked_count(self._config.num_patches, self.mask_ratio):
            raise RelitError("mask_ratio is 0, which leaves nothing to reconstruct")
        for split in ("train", "val"):  # So that a bad option shows here, not in a worker.
            self._crop(Image.new("RGB", (8, 8)), np.random.default_rng(0), split)

    def locate_source(self, source: Any, split: str) -> Any:
        if locations := _image_locations(source, split, self.columns):
            groups = [[path] for path in find_files(locations, _SUFFIXES)]
            return OwnFiles(groups, _file_records, one_record_each=True)
        if isinstance(source, str | Path):
            source = load_named_dataset(source, split) or source
        if isinstance(source, list | tuple):
            source = [{"image": x} if isinstance(x, Image.Image | bytes) else x for x in source]
        elif hasattr(source, "cast_column"):
            source = _undecoded(source)
        return source

    def record_schema(self) -> pa.Schema:
        return pa.schema(IMAGE_COLUMNS)

    def parse_record(self, record: dict[str, Any], labelled: bool) -> dict[str, Any]:
        if record.keys() != {"file"}:
            has_only_a_name = record.get("image") is None and record.get("file_name")
            return stored_image(required(record, "file_name" if has_only_a_name else "image"))
        # Only the origin holds the path, so that a folder may move between restarts.
        return stored_image(record["file"]) | {"image_path": None}

    def example_settings(self) -> dict[str, Any]:
        names = ("mask_ratio", "flip", "eval_crop")
        return {name: getattr(self, name) for name in names} | {"crop_area": list(self.crop_area)}

    def transform_example(
        self, example: Any, rng: np.random.Generator, split: str
    ) -> dict[str, Any]:
        if not (example["image"] or example["image_path"]):
            example = example | {"image_path": example["origin"]}
        patches = patchify(self._crop(load_image(example), rng, split), self._config.patch_size)
        mask = uniform_mask(len(patches), self.mask_ratio, rng)
        return {"patches": patches, "patch_mask": mask, "tokens": []}

    def _crop(self, image: Image.Image, rng: np.random.Generator, split: str) -> np.ndarray:
        image = in_channels_of(self._config, image)
        size = self._config.image_height, self._config.image_width
        if split == "train":
            return random_crop(image, size, rng, self.crop_area, flip=self.flip)
        return centre_crop(image, size, self.eval_crop)

    def collate_examples(self, examples: list[dict[str, Any]], split: str) -> PixelBatch:
        return {"inputs": collate_patches(examples, self._config, self.collator)}

    def count_targets(self, batch: PixelBatch) -> dict[str, int]:
        return self._config.counts(batch["inputs"])

    def preview_batch(self, batch: PixelBatch) -> Any:
        return preview.patches(batch, self._config)

    def data_info(self) -> DataInfo:
        return DataInfo(
            task={"rendering": None, "label_set": None, "photo_mask_ratio": self.mask_ratio}
        )


def _file_records(paths: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    return ((located(path), {"file": path}) for path in paths)


def _image_locations(source: Any, split: str, columns: Columns | None) -> list[Path | str]:
    """The source's places if they hold image files, rather than records."""
    places = source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(place, str | Path) for place in places):
        return []
    if any(load_named_dataset(place, split) is not None for place in places):
        return []
    files = [file for place in places for file in list_files(place, None)[0]]
    picture = next((file for file in files if format_suffix(file) in _SUFFIXES), None)
    if picture is None:
        return []
    tables = (file for file in files if format_suffix(file) not in _SUFFIXES)
    if table := _holds_images(tables, columns):
        raise RelitError(
            f"the {split} data mixes image files, such as {picture}, with files of records, such "
            f"as {table}; give a glob or a file that picks one kind"
        )
    return list(places)


def _holds_images(files: Iterable[str], columns: Columns | None) -> str | None:
    """A file that is image data in its own right, unlike the pictures' labels or metadata."""
    options = ReadOptions(["image"], {"image": (columns or {}).get("image", "image")})
    tables = []
    for file in files:
        if format_suffix(file) == ".parquet" or ".mds" in Path(file).suffixes:
            return file
        if format_suffix(file) in (".jsonl", ".ndjson", ".csv", ".tsv"):
            tables += [] if Path(file).name.startswith("metadata.") else [file]
    for file in tables[:_TABLES_OPENED]:
        with suppress(RelitError, StopIteration):  # A table with no such column is refused.
            if isinstance(next(read_source([file], options, ""))[1], dict):
                return file
    return None


def _undecoded(dataset: Any) -> Any:
    """Keep a data set's images as their files' bytes, which are far smaller than their pixels."""
    import datasets

    for name, feature in dataset.features.items():
        if isinstance(feature, datasets.Image):
            dataset = dataset.cast_column(name, datasets.Image(decode=False))
    return dataset
