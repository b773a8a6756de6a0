"""Examples laid out as one picture that a person can read."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

HIDDEN_GREY = 160
_LINE_WIDTH = 768
_TITLES = {
    "masked": "masked input",
    "filled": "reconstruction",
    "image_pred": "predicted",
    "image_input": "original",
}
_LEGEND = "Grey patches are hidden, and the model draws the yellow ones. A black patch ends a text."
_MARGIN, _GAP, _FONT_SIZE, _TITLE_HEIGHT = 16, 3, 16, 24
_MOST_ZOOM = 3
_BACKGROUND, _INK = (226, 229, 234), (30, 34, 42)

Example = Mapping[str, np.ndarray]


def sheets(examples: Sequence[Example], caption: str) -> dict[str, Image.Image]:
    """A sheet for each kind of picture and, if there are several, `reconstruction` for them all."""
    drawn = {
        name: sheet([{name: one[name]} for one in examples], caption * (name != "image_input"))
        for name in examples[0]
        if name not in ("masked", "filled")
    }
    return drawn | ({"reconstruction": sheet(examples, caption)} if len(examples[0]) > 1 else {})


def sheet(examples: Sequence[Example], caption: str = "") -> Image.Image:
    """Each example's uint8 RGB pictures together, which must be of one size.

    Strips are folded into lines, less their white tail, with the versions of a line one under
    another. Other images stand side by side. Small ones are enlarged.
    """
    names = sorted(examples[0], key=lambda name: [*_TITLES, name].index(name))
    if "filled" in names:  # No loss covers the visible patches, so their predictions are noise.
        names = [name for name in names if name not in ("image_pred", "image_pred_mask")]
    titles = [_TITLES.get(name, name) if len(names) > 1 else "" for name in names]
    if not is_strip(first := examples[0][names[0]]):
        blocks = [[example[name] for name in names] for example in examples]
        return _draw(blocks, titles, _LINE_WIDTH // 3 // first.shape[1], False, caption)
    if "filled" in names:
        caption = f"{_LEGEND}\n{caption}"
    ends = [_inked_width(example.get("image_input", example[names[0]])) for example in examples]
    width = min(max(ends) + len(first) // 2, first.shape[1], _LINE_WIDTH)
    blocks = [
        [example[name][:, start : start + width] for name in names]
        for example, end in zip(examples, ends, strict=True)
        for start in range(0, end, width)
    ]
    return _draw(blocks, titles, min(_LINE_WIDTH // width, _MOST_ZOOM), True, caption)


def is_strip(picture: np.ndarray) -> bool:
    return picture.shape[1] >= 4 * picture.shape[0]


def _inked_width(picture: np.ndarray) -> int:
    return int(np.flatnonzero((picture < 255).any(axis=(0, 2))).max(initial=0)) + 1


def _draw(
    blocks: list[list[np.ndarray]], titles: list[str], zoom: int, stacked: bool, caption: str
) -> Image.Image:
    font, zoom = ImageFont.load_default(_FONT_SIZE), max(zoom, 1)
    height, width = (zoom * length for length in blocks[0][0].shape[:2])
    count, titled = len(titles), any(titles)
    # From one picture of a block to the next, and the size of a block.
    step = (0, height + _GAP) if stacked else (width + _GAP, 0)
    size = (step[0] * (count - 1) + width + _MARGIN, step[1] * (count - 1) + height + _MARGIN)
    title_width = int(max(map(font.getlength, titles))) + _MARGIN
    left = _MARGIN + title_width * (titled and stacked)
    top = _MARGIN + _TITLE_HEIGHT * (titled and not stacked)
    columns = max((_LINE_WIDTH + 2 * _MARGIN) // size[0], 1)
    pictures, texts = [], []
    for number, block in enumerate(blocks):
        row, column = divmod(number, columns)
        for place, (title, picture) in enumerate(zip(titles, block, strict=True)):
            x, y = left + column * size[0] + place * step[0], top + row * size[1] + place * step[1]
            pictures.append((x, y, picture.repeat(zoom, axis=0).repeat(zoom, axis=1)))
            if not (column if stacked else row):
                beside = (_MARGIN, y + height // 2, title)
                texts.append(beside if stacked else (x, top - _TITLE_HEIGHT // 2, title))
    bottom = top + (row + 1) * size[1]
    for line in caption.splitlines():
        texts.append((_MARGIN, bottom + _FONT_SIZE // 4, line))
        bottom += _TITLE_HEIGHT
    right = max(
        [x + picture.shape[1] for x, _, picture in pictures]
        + [x + int(font.getlength(text)) for x, _, text in texts]
    )
    canvas = Image.new("RGB", (right + _MARGIN, bottom), _BACKGROUND)
    for x, y, picture in pictures:
        canvas.paste(Image.fromarray(picture), (x, y))
    for x, y, text in texts:
        ImageDraw.Draw(canvas).text((x, y), text, _INK, font, anchor="lm")
    return canvas
