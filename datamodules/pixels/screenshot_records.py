"""The records of `ScreenshotDataModule`: checking them, and cutting long ones into pieces."""

from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import pyarrow as pa

from relit.rendering import TextRenderer
from relit.runtime.errors import RelitError
from relit.runtime.interruption import between_pieces
from relit.tasks.labels import as_number
from relit.tasks.long_texts import ids_and_offsets

from ..pipeline.checking import list_from_cell, text_field
from .label_sets import LABEL_COLUMNS, label_columns
from .stored_images import IMAGE_COLUMNS, stored_image

FIELDS = ("text", "text_pair", "tokens", "image", "font_size", "patch_mask", "label", "id")
_SPACES = (" ", "\n", "\r", "\t")
COLUMNS = IMAGE_COLUMNS | {
    "text": pa.string(),
    "tokens": pa.list_(pa.int32()),
    "font_size": pa.float64(),
    "patch_mask": pa.list_(pa.bool_()),
    **LABEL_COLUMNS,
}


def parse(record: Mapping[str, Any], labelled: bool, keep_blank: bool) -> dict[str, Any] | None:
    # A table has no other way to leave a field out than an empty cell.
    given = {
        name: value
        for name in FIELDS
        if (value := record.get(name)) is not None and not (isinstance(value, str) and not value)
    }
    row: dict[str, Any] = dict.fromkeys(COLUMNS)
    if "image" in given:
        row |= stored_image(given["image"])
    if "tokens" in given and "text" not in given:
        row["tokens"] = _whole_numbers(given["tokens"], "tokens", below=2**31)
    elif "image" not in given or "text" in given:
        row["text"] = text_field(record, "text", allow_blank=True)
    if "text_pair" in given:
        first = text_field(record, "text", allow_blank=True)
        row["text"] = f"{first}\n{text_field(record, 'text_pair', allow_blank=True)}"
    blank = not (row["image_hash"] or row["tokens"] or (row["text"] or "").strip())
    if blank and not (keep_blank or (labelled and "label" in given)):
        return None
    if "font_size" in given:
        row["font_size"] = size = as_number(str(given["font_size"]))
        if size is None or size <= 0:
            raise RelitError(f"font_size must be a positive number, not {given['font_size']!r:.60}")
    if "patch_mask" in given:
        row["patch_mask"] = list(map(bool, _whole_numbers(given["patch_mask"], "patch_mask", 2)))
    return row | label_columns(record, labelled)


def _whole_numbers(value: Any, name: str, below: int) -> list[int]:
    items = list_from_cell(value)
    items = items.tolist() if hasattr(items, "tolist") else items
    if isinstance(items, list | tuple) and all(
        isinstance(item, Integral) and 0 <= int(item) < below for item in items
    ):
        return list(map(int, items))
    raise RelitError(
        f"{name} must be a list of whole numbers from 0 to {below - 1}, not {value!r:.60}"
    )


def token_pieces(tokens: Sequence[int], size: int) -> Iterator[dict[str, Any]]:
    for start in range(0, len(tokens), size):
        yield {"text": None, "tokens": tokens[start : start + size]}


def text_pieces(text: str, tokenizer: Any, size: int) -> Iterator[dict[str, Any]]:
    """Consecutive pieces of up to `size` tokens, cut between words where there are any."""
    options = {"add_special_tokens": False, "split_special_tokens": True}
    if tokenizer.is_fast:
        tokens, offsets = ids_and_offsets(tokenizer, text, **options)
    else:
        tokens = tokenizer(text, verbose=False, **options)["input_ids"]
    if len(tokens) <= size:
        yield {"text": text, "tokens": tokens}
        return
    if not tokenizer.is_fast:
        yield from token_pieces(tokens, size)
        return
    start = begin = 0
    while len(tokens) - start > size:
        # A character can take several tokens, and then each of them covers it.
        cuts = range(start + size, start + size // 2, -1)
        whole = [cut for cut in cuts if offsets[cut, 0] >= offsets[cut - 1, 1]]
        between_words = (cut for cut in whole if text.startswith(_SPACES, offsets[cut - 1, 1]))
        stop = next(between_words, whole[0] if whole else start + size)
        end = offsets[stop - 1, 1]
        yield {"text": text[begin:end], "tokens": tokens[start:stop]}
        start, begin = stop, end
    yield {"text": text[begin:], "tokens": tokens[start:]}


def fitting_pieces(
    text: str, renderer: TextRenderer, font_size: float | None
) -> Iterator[dict[str, Any]]:
    """For a model with no tokenizer: consecutive pieces that each fill an image."""
    start = 0
    # No image holds more characters than this, so the rest of a book need not be shaped each time.
    most = renderer.width * max(renderer.height // 8, 1)
    while (rest := text[start : start + most]).strip() or start + most < len(text):
        between_pieces()
        taken = renderer.draw(rest, font_size).consumed or len(rest)
        yield {"text": rest[:taken]}
        start += taken
