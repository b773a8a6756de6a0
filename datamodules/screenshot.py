"""Text drawn as images, for all three pixel modules."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from relit.models.pixel import PixelMAEConfig
from relit.run import versions
from relit.runtime.errors import RelitError
from relit.tasks.batches import PixelBatch
from relit.tasks.handshake import DataInfo
from relit.tasks.labels import GivenLabel, LabelSet
from relit.tasks.masking import SPAN_WEIGHTS, masked_count, span_mask
from relit.tasks.screenshots import in_channels_of, on_white_page, portable, renderer_for

from . import preview
from .pixels import render_warnings, screenshot_records
from .pixels.label_sets import class_of, labels_of
from .pixels.patch_batches import collate_patches
from .pixels.screenshot_maker import ScreenshotMaker
from .pixels.stored_images import load_image
from .sources import python_docs
from .task import TaskDataModule
from .text.token_windows import TokenDtype, check_ids, token_ids


@dataclass(eq=False, repr=False, kw_only=True)
class ScreenshotDataModule(TaskDataModule):
    """Records with `text`, `tokens` or a ready `image`; to fine-tune, also a `label`.

    A record may add `text_pair`, `font_size` and `patch_mask`. The module decides the task and the
    image's size. The source "pydoc:topics" is Python's own language reference.

    It warns of text that did not fit the image, and of characters that the fonts lack.

    Args:
        rendering: Arguments of `TextRenderer`, such as {font_size: 8}. The others are those that
            the model was trained with.
        max_length: Pre-training cuts a record into examples of up to this many tokens: 256 by
            default, and 512 for `PixelLMModule`.
        text_mask_ratio: The share of tokens drawn as <mask>; 0.25 to pre-train a text decoder.
        patch_mask_ratio: The share of patches hidden in spans; 0.1 to pre-train `PixelMAEModule`.
        span_weights: The relative chances of spans of 1, 2 and more patches.
        drawn_tokens: For `PixelLMModule`, how many of an example's tokens are drawn. 0 gives the
            text-only baseline.
        sequence_length: For `PixelLMModule`, the positions that image and text take together.
        unscored_tokens: For `PixelLMModule`, how many leading text tokens are only context.
        classes: The labels, in order; by default those of the training data, sorted.
        regression: Labels are scores; by default, if all are numbers and some are not whole.
        label_words: What the text decoder should write for each class, as in {0: bad, 1: good}.
        token_dtype: The little-endian type of `tokens` that are given as raw bytes.

    Raises:
        RelitError: If an option is out of range or does not suit the module's task, or examples
            would need more positions than the model has.
    """

    rendering: dict[str, Any] | None = None
    max_length: int | None = None
    text_mask_ratio: float | None = None
    patch_mask_ratio: float | None = None
    span_weights: tuple[float, ...] = SPAN_WEIGHTS
    drawn_tokens: int = 256
    sequence_length: int = 768
    unscored_tokens: int = 0
    classes: list[GivenLabel] | None = None
    regression: bool | None = None
    label_words: dict[Any, GivenLabel] | None = None
    token_dtype: TokenDtype | None = None

    record_fields = screenshot_records.FIELDS
    label_fields = ("label",)
    path_fields = ("image",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._report = render_warnings.RenderNotes()
        if self.max_length is not None and self.max_length < 1:
            raise RelitError(f"max_length must be at least 1, not {self.max_length}")
        if min(self.drawn_tokens, self.unscored_tokens) < 0:
            raise RelitError("drawn_tokens and unscored_tokens must be at least 0")
        # Trying them makes a bad ratio or weight show here, not in a worker.
        masked_count(1, self.text_mask_ratio or 0)
        span_mask(1, self.patch_mask_ratio or 0, np.random.default_rng(0), self.span_weights)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        trainer = self.trainer
        if trainer and not trainer.sanity_checking and not batch.get("filler"):
            stage = trainer.state.stage
            lost = batch["shortfalls"]["counts"] | batch["shortfalls"]["missing"]
            split = stage.dataloader_prefix or "" if stage else ""
            names = self._options.names(split)
            self._report.add(f"{split}.{names[dataloader_idx]}" if names else split, lost)
        return batch

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._report.report(self._options.label)

    def configure_task(self, records: Callable[[str], Any]) -> None:
        default = PixelMAEConfig(text_decoder=self._tokenizer is not None)
        task = self.model_info.task.get("objective", "reconstruct")
        config = self.model_info.task.get("config", default)
        self._fine_tuning = task in ("generate", "classify")
        masks = task == "reconstruct"
        if not masks and (self.text_mask_ratio or self.patch_mask_ratio):
            raise RelitError("only PixelMAEModule's pre-training masks; leave the mask ratios out")
        if task == "continue" or config.text_decoder or self.text_mask_ratio:
            _ = self.active_tokenizer  # It raises if there is none.
        in_channels_of(config, Image.new("RGB", (1, 1)))
        max_length = self.max_length or (512 if task == "continue" else 256)
        self._check_room(task, config, max_length)
        text_ratio = 0.25 if masks and config.text_decoder else 0.0
        patch_ratio = 0.1 if masks else 0.0
        self._maker = ScreenshotMaker(
            task=task,
            config=config,
            renderer=renderer_for(config, self.rendering or {}, prefix=task != "continue"),
            tokenizer=self._tokenizer,
            labels=self._choose_labels(config, records) if self._fine_tuning else None,
            max_length=max_length,
            text_mask_ratio=text_ratio if self.text_mask_ratio is None else self.text_mask_ratio,
            patch_mask_ratio=patch_ratio
            if self.patch_mask_ratio is None
            else self.patch_mask_ratio,
            span_weights=self.span_weights,
            drawn_tokens=self.drawn_tokens,
            sequence_length=self.sequence_length,
            unscored_tokens=self.unscored_tokens,
        )

    def _check_room(self, task: str, config: Any, max_length: int) -> None:
        name, needed = "max_length", max_length
        if task == "continue":
            name, needed = "sequence_length", self.sequence_length
            if needed <= (image := config.image_positions if self.drawn_tokens else 1):
                raise RelitError(f"sequence_length is {needed}, but the image alone takes {image}")
        limit = self.model_info.max_positions
        if not self._fine_tuning and limit is not None and needed > limit:
            raise RelitError(f"{name} is {needed}, but the model has only {limit} positions")

    def _choose_labels(self, config: Any, records: Callable[[str], Any]) -> LabelSet:
        own = config.label_set and LabelSet(**config.label_set)
        return labels_of(self, own, records, self.label_words)

    def locate_source(self, source: Any, split: str) -> Any:
        if isinstance(source, str) and source == python_docs.SOURCE:
            return [{"text": text} for text in python_docs.paragraphs()]
        return source

    def parse_settings(self) -> dict[str, Any]:
        return {"token_dtype": self.token_dtype, "fine-tuning": self._fine_tuning}

    def record_schema(self) -> pa.Schema:
        return pa.schema(screenshot_records.COLUMNS)

    def parse_record(self, record: dict[str, Any], labelled: bool) -> dict[str, Any] | None:
        if isinstance(record.get("tokens"), bytes) and not record.get("text"):
            record = record | {"tokens": token_ids(record["tokens"], self.token_dtype)}
        # Predictions are matched to records by their order, so none may be skipped.
        keep_blank = self._fine_tuning and not labelled
        return screenshot_records.parse(record, self._fine_tuning and labelled, keep_blank)

    def example_settings(self) -> dict[str, Any]:
        maker = self._maker
        names = ["task", "max_length", "text_mask_ratio", "patch_mask_ratio", "span_weights"]
        if maker.task == "continue":
            names += ["drawn_tokens", "sequence_length", "unscored_tokens"]
        return {name: versions.plain(getattr(maker, name)) for name in names} | {
            "patch_size": maker.config.patch_size,
            "rendering": portable(maker.renderer.settings()),
            "labels": maker.labels and maker.labels.stored(),
        }

    def example_schema(self, split: str) -> pa.Schema:
        return pa.schema(screenshot_records.COLUMNS | {"origin": pa.string()})

    def encode_records(
        self, records: list[dict[str, Any]], split: str, notes: Counter[str]
    ) -> Iterator[dict[str, Any]]:
        for record in records:
            if self._maker.labels is not None:
                record = record | {"label": class_of(record, self._maker.labels)}
            try:
                self._check(record)
            except RelitError as error:
                raise RelitError(f"{record['origin']}: {error}") from None
            if record["patch_mask"] is not None and self._maker.task != "reconstruct":
                notes["patch masks were ignored, as this task masks nothing"] += 1
                record = record | {"patch_mask": None}
            yield from (record | piece for piece in self._pieces(record))

    def _check(self, record: dict[str, Any]) -> None:
        maker, tokens, mask = self._maker, record["tokens"], record["patch_mask"]
        if tokens is not None:
            check_ids(np.asarray(tokens), len(self.active_tokenizer))
        if mask is not None and len(mask) != (patches := maker.config.num_patches):
            raise RelitError(f"patch_mask has {len(mask)} entries, but the image has {patches}")
        if record["font_size"] is not None:
            maker.renderer.draw("", record["font_size"])
        if record["image_hash"]:
            on_white_page(maker.config, load_image(record | {"origin": None}))
        # A text decoder can write an answer that training never showed it.
        labels = maker.labels
        if labels and record["label"] and (maker.task == "classify" or labels.classes is None):
            labels.target(record["label"])

    def _pieces(self, record: dict[str, Any]) -> Iterable[dict[str, Any]]:
        maker, text = self._maker, record["text"]
        if self._fine_tuning:
            return [{}]
        if record["image_hash"]:
            return [{"tokens": maker.encode(text)} if text and maker.tokenizer else {}]
        if text is None:
            return screenshot_records.token_pieces(record["tokens"], maker.max_length)
        if maker.tokenizer is None:
            return screenshot_records.fitting_pieces(text, maker.renderer, record["font_size"])
        return screenshot_records.text_pieces(text, maker.tokenizer, maker.max_length)

    def transform_example(
        self, example: Any, rng: np.random.Generator, split: str
    ) -> dict[str, Any]:
        return self._maker(example, rng) | {"record_id": example["record_id"]}

    def collate_examples(self, examples: list[dict[str, Any]], split: str) -> PixelBatch:
        maker = self._maker
        lost = render_warnings.total(example["shortfalls"].plain() for example in examples)
        batch: PixelBatch = {
            "inputs": collate_patches(examples, maker.config, self.collator),
            "shortfalls": lost.plain(),
        }
        if maker.labels is not None and split != "train":
            batch["record_ids"] = [example["record_id"] for example in examples]
        if maker.labels is not None and split != "predict":
            batch["true_labels"] = [example["label"] for example in examples]
            if maker.task == "classify":
                batch["labels"] = torch.tensor(list(map(maker.labels.target, batch["true_labels"])))
        return batch

    def count_targets(self, batch: PixelBatch) -> dict[str, int]:
        if self._maker.task == "classify":
            return {"loss": batch["inputs"].num_examples}
        return self._maker.config.counts(batch["inputs"])

    def preview_batch(self, batch: PixelBatch) -> Any:
        return preview.patches(batch, self._maker.config)

    def data_info(self) -> DataInfo:
        maker, rendering = self._maker, self._maker.renderer.settings()
        labels = maker.labels.stored() if maker.labels else None
        return DataInfo(self._tokenizer, {"rendering": rendering, "label_set": labels})

    def _findings(self, records: Iterable[list[Any]], batches: Iterable[Any]) -> Iterator[str]:
        lost = render_warnings.total(batch["shortfalls"] for batch in batches)
        drawn = f"of {lost.counts['examples']:,} examples drawn"
        lines = self._report._lines(lost.counts + lost.missing).values()
        yield from (f"{drawn}, {line}" for line in lines or ["nothing is cut"])
