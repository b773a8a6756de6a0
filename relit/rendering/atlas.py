"""Glyphs drawn once by Pillow, and copied into lines by numpy."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from relit.rendering.fonts import FIRST_GLYPH, Font


class Atlas:
    """The pixel columns of every glyph seen so far. A sprite is a glyph's index in it."""

    def __init__(self, fonts: Sequence[Font], em: float, height: int, baseline: int) -> None:
        self._fonts, self._em = fonts, em
        self._height, self._baseline = height, baseline
        self._rasterisers: dict[int, ImageFont.FreeTypeFont] = {}
        self._sprites: dict[tuple[int, int, int], int] = {}
        self._columns = np.full((1024, height), 255, np.uint8)
        self._used = 1  # Column 0 stays white.
        self._boxes = np.zeros((5, 128), np.intp)  # First column, width, bearing, top, bottom.

    @property
    def nbytes(self) -> int:
        return self._columns.nbytes + self._boxes.nbytes

    def sprite(self, font: int, glyph: int, rise: int = 0) -> int:
        """The sprite of a glyph that sits `rise` pixels above the baseline."""
        key = font, glyph, rise
        if key not in self._sprites:
            self._add(*key)
        return self._sprites[key]

    def count_outside(self, sprites: np.ndarray, top: int, bottom: int) -> int:
        """How many of `sprites` have ink outside a line's rows `top` to `bottom` - 1."""
        tops, bottoms = self._boxes[3:].take(sprites, axis=1)
        return int(np.count_nonzero((tops < max(top, 0)) | (bottoms > min(bottom, self._height))))

    def paint(self, sprites: np.ndarray, pens: np.ndarray, width: int) -> np.ndarray:
        """Black sprites at x = `pens` on a white line: uint8, (height, width)."""
        first, widths, bearings = self._boxes[:3].take(sprites, axis=1)
        before = widths.cumsum() - widths
        order = np.arange(widths.sum())
        # One entry for each column of each glyph. Targets 0 and width + 1 catch any overhang.
        sources = (first - before).repeat(widths) + order
        targets = (pens + bearings - before + 1).repeat(widths) + order
        targets.clip(0, width + 1, out=targets)

        # One glyph column claims each target. Where glyphs overlap, the others follow in rounds.
        claims = np.zeros(width + 2, np.intp)
        claims[targets] = sources
        line = self._columns.take(claims, axis=0)
        rows = line.view(f"V{self._height}")[:, 0]  # Copies a column as one item.
        while True:
            claims[targets] = order
            waiting = np.flatnonzero(claims.take(targets) != order)
            if not len(waiting):
                return line[1:-1].T
            sources, targets, order = sources[waiting], targets[waiting], order[waiting]
            both = overprint(line.take(targets, axis=0), self._columns.take(sources, axis=0))
            rows[targets] = both.view(rows.dtype)[:, 0]

    def _add(self, font: int, glyph: int, rise: int) -> None:
        if font not in self._rasterisers:
            self._rasterisers[font] = self._fonts[font].rasteriser(self._em)
        rasteriser, character = self._rasterisers[font], chr(FIRST_GLYPH + glyph)
        left, top, right, bottom = map(int, rasteriser.getbbox(character, anchor="ls"))
        image = Image.new("L", (max(right - left, 1), self._height), 255)
        origin = -left, self._baseline - rise
        ImageDraw.Draw(image).text(origin, character, fill=0, font=rasteriser, anchor="ls")
        columns = np.asarray(image).T
        inked = np.flatnonzero(columns.min(axis=1) < 255)
        start, stop = (inked[0], inked[-1] + 1) if len(inked) else (0, 0)
        rows = (origin[1] + top, origin[1] + bottom) if bottom > top else (self._baseline,) * 2

        sprite, end = len(self._sprites), self._used + stop - start
        if end > len(self._columns):
            self._columns = np.pad(self._columns, ((0, end), (0, 0)))
        if sprite == self._boxes.shape[1]:
            self._boxes = np.pad(self._boxes, ((0, 0), (0, sprite)))
        self._columns[self._used : end] = columns[start:stop]
        self._boxes[:, sprite] = self._used, stop - start, left + start, *rows
        self._sprites[font, glyph, rise], self._used = sprite, end


def overprint(under: np.ndarray, over: np.ndarray) -> np.ndarray:
    """Two layers of black ink: their brightnesses multiply."""
    product = np.multiply(under, over, dtype=np.uint16)
    product += 127
    product //= 255
    return product.astype(np.uint8)
