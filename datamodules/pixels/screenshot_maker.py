"""The work on one example in a loader worker: mask its text, draw it, and mask its patches."""

import copy
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from relit.rendering import Drawing, TextRenderer
from relit.runtime.errors import RelitError
from relit.tasks.labels import LabelSet
from relit.tasks.masking import MASK_TOKEN, mask_tokens, span_mask, target_length
from relit.tasks.screenshots import on_white_page, strip_patches

from .render_warnings import Shortfalls
from .stored_images import load_image


@dataclass
class ScreenshotMaker:
    """Its fields are `ScreenshotDataModule`'s options, with the defaults filled in."""

    task: str
    config: Any
    renderer: TextRenderer
    tokenizer: Any
    labels: LabelSet | None
    max_length: int
    text_mask_ratio: float
    patch_mask_ratio: float
    span_weights: Sequence[float]
    drawn_tokens: int
    sequence_length: int
    unscored_tokens: int
    _masking_tokenizer: Any = field(init=False, default=None)

    def __post_init__(self) -> None:
        if self.text_mask_ratio:
            # No model sees the mask's id, so the model's own tokenizer must not gain one.
            private = self.tokenizer
            if MASK_TOKEN not in private.get_added_vocab():
                private = copy.deepcopy(private)
                private.add_tokens([MASK_TOKEN])
            self._masking_tokenizer = private
            self._mask_id = private.convert_tokens_to_ids(MASK_TOKEN)
            self._special_ids = private.all_special_ids

    def __call__(self, example: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        lost = Shortfalls(Counter(examples=1))
        if self.task == "continue":
            pixels, tokens = self._with_following_text(example, lost)
        elif self.task == "reconstruct":
            pixels, tokens = self._with_own_text(example, rng, lost)
        else:
            pixels, tokens = self._whole(example, lost)[0], self._answer(example["label"])
        black_patch = self.task != "continue"
        side = self.config.patch_size
        if black_patch and pixels[-side:, -side:].min() < 255:
            lost.counts["overwritten"] += 1
        return {
            "patches": strip_patches(self.config, pixels, black_patch),
            "patch_mask": self._patch_mask(example, rng),
            "tokens": tokens,
            "unscored": self.unscored_tokens,
            "label": example["label"],
            "shortfalls": lost,
        }

    def encode(self, text: str) -> list[int]:
        """A "</s>" in a user's text stays text."""
        return self.tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )

    def _with_own_text(
        self, example: dict[str, Any], rng: np.random.Generator, lost: Shortfalls
    ) -> tuple[np.ndarray, list[int]]:
        tokens = example["tokens"] or []
        if example["image_hash"] or not self.text_mask_ratio:
            pixels, drawn = self._whole(example, lost)
            if drawn is not None and self.config.text_decoder:
                tokens = self.encode(drawn)
        else:
            masked = mask_tokens(
                tokens,
                self.text_mask_ratio,
                rng,
                mask_id=self._mask_id,
                special_ids=self._special_ids,
            )
            text = _decode(self._masking_tokenizer, masked.tolist())
            drawing = self._draw(text, example, lost)
            pixels = drawing.pixels
            if lost.count_undrawn(text, drawing):
                sizes = (
                    len(self._masking_tokenizer.encode(t, add_special_tokens=False, verbose=False))
                    for t in (drawing.text, self.renderer.prepare(text))
                )
                tokens = tokens[: target_length(len(tokens), *sizes)]
        return pixels, lost.cut(tokens, self.max_length) if self.config.text_decoder else []

    def _with_following_text(
        self, example: dict[str, Any], lost: Shortfalls
    ) -> tuple[np.ndarray, list[int]]:
        tokens = example["tokens"] or []
        if example["image_hash"]:
            pixels, drawn = self._whole(example, lost)[0], 0
        else:
            drawn = min(self.drawn_tokens, len(tokens))
            text = _decode(self.tokenizer, tokens[:drawn])
            drawing = self._draw(text, example, lost)
            # The last tokens may not fit, or may hold only part of a character.
            fitted = len(text[: drawing.consumed].removesuffix("\N{REPLACEMENT CHARACTER}"))
            if fitted < len(text):
                drawn = bisect_right(
                    range(1, drawn + 1),
                    fitted,
                    key=lambda count: len(_decode(self.tokenizer, tokens[:count])),
                )
                pixels = self.renderer.draw(text[:fitted], example["font_size"]).pixels
            else:
                pixels = drawing.pixels
            lost.counts["all drawn"] += drawn == len(tokens)
        has_image = pixels.min() < 255
        room = self.sequence_length - (self.config.image_positions if has_image else 1)
        return pixels, lost.cut(tokens[drawn:], room)

    def _whole(self, example: dict[str, Any], lost: Shortfalls) -> tuple[np.ndarray, str | None]:
        """The example's own image, or else its unmasked text; and the string that was drawn."""
        if example["image_hash"]:
            image = load_image(example)
            try:
                return on_white_page(self.config, image), None
            except RelitError as error:
                raise RelitError(f"{example['origin']}: {error}") from None
        text = example["text"]
        text = _decode(self.tokenizer, example["tokens"]) if text is None else text
        drawing = self._draw(text, example, lost)
        lost.count_undrawn(text, drawing)
        return drawing.pixels, drawing.text

    def _draw(self, text: str, example: dict[str, Any], lost: Shortfalls) -> Drawing:
        drawing = self.renderer.draw(text, example["font_size"])
        lost.missing += drawing.missing
        lost.counts["clipped"] += drawing.clipped
        return drawing

    def _answer(self, label: str | None) -> list[int]:
        if self.task != "generate" or label is None:
            return []
        assert self.labels is not None
        return [*self.encode(self.labels.word(label)), self.config.eos_token_id]

    def _patch_mask(self, example: dict[str, Any], rng: np.random.Generator) -> np.ndarray:
        if example["patch_mask"] is not None:
            return np.array(example["patch_mask"])
        return span_mask(self.config.num_patches, self.patch_mask_ratio, rng, self.span_weights)


def _decode(tokenizer: Any, tokens: list[int]) -> str:
    return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
