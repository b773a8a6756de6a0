"""Examples laid out as one picture that a person can read."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_LINE_WIDTH = 768
_TITLES = {"image_input": "input", "image_pred_mask": "filled in", "image_pred": "predicted"}
_MARGIN, _GAP, _TITLE_WIDTH, _TITLE_HEIGHT = 8, 2, 64, 16
_BACKGROUND = (226, 229, 234)

Cells = list[tuple[str, np.ndarray]]


def sheet(examples: Sequence[Mapping[str, np.ndarray]], caption: str = "") -> Image.Image:
    """Each example's uint8 RGB pictures together, which must be of one size.

    Strips are folded into lines, less their white tail, with the versions of a line one under
    another. Other images stand side by side.
    """
    names = sorted(examples[0], key=lambda name: [*_TITLES, name].index(name))
    titles = {name: _TITLES.get(name, name) if len(names) > 1 else "" for name in names}
    height, width, _ = examples[0][names[0]].shape
    is_strip = width >= 4 * height
    blocks: list[Cells] = []
    for example in examples:
        end = _inked_width(example.get("image_input", example[names[0]])) if is_strip else 1
        for start in range(0, end, _LINE_WIDTH):
            part = slice(start, start + _LINE_WIDTH) if is_strip else slice(None)
            blocks.append([(titles[name], example[name][:, part]) for name in names])
    return _draw(blocks, is_strip, caption)


def _inked_width(picture: np.ndarray) -> int:
    return int(np.flatnonzero((picture < 255).any(axis=(0, 2))).max(initial=0)) + 1


def _draw(blocks: list[Cells], stacked: bool, caption: str) -> Image.Image:
    font = ImageFont.load_default(12)
    titles = [title for title, _ in blocks[0]]
    height, width, _ = blocks[0][0][1].shape
    count, titled = len(titles), any(titles)
    # From one picture of a block to the next, and the size of a block.
    step = (0, height + _GAP) if stacked else (width + _GAP, 0)
    size = (step[0] * (count - 1) + width + _MARGIN, step[1] * (count - 1) + height + _MARGIN)
    left = _MARGIN + _TITLE_WIDTH * (titled and stacked)
    top = _MARGIN + _TITLE_HEIGHT * (titled and not stacked)
    columns = max((_LINE_WIDTH + _MARGIN) // size[0], 1)
    pictures, texts = [], []
    for number, cells in enumerate(blocks):
        row, column = divmod(number, columns)
        for place, (title, picture) in enumerate(cells):
            x, y = left + column * size[0] + place * step[0], top + row * size[1] + place * step[1]
            pictures.append((x, y, picture))
            if not (column if stacked else row):
                texts.append((_MARGIN, y, title) if stacked else (x, _MARGIN, title))
    top += (row + 1) * size[1]
    lines = caption.splitlines()
    texts += [(_MARGIN, top + number * _TITLE_HEIGHT, line) for number, line in enumerate(lines)]
    right = max(
        [left + picture.shape[1] for left, _, picture in pictures]
        + [left + int(font.getlength(text)) for left, _, text in texts]
    )
    bottom = top + len(lines) * _TITLE_HEIGHT + bool(lines) * _MARGIN
    canvas = Image.new("RGB", (right + _MARGIN, bottom), _BACKGROUND)
    for left, y, picture in pictures:
        canvas.paste(Image.fromarray(picture), (left, y))
    for left, y, text in texts:
        ImageDraw.Draw(canvas).text((left, y), text, (60, 64, 72), font)
    return canvas
