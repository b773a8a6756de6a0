"""Shaped text to a page: where lines break, where drawing stops, and the pixels."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import regex

from relit.rendering.atlas import Atlas, overprint
from relit.rendering.bidi import visual_order
from relit.rendering.fonts import Font
from relit.rendering.shaping import ADVANCE, CLUSTER, LEVEL, SHIFT, SPRITE, Shaper
from relit.runtime.errors import RelitError

_DPI = 100
_BASELINE_PER_POINT = 1.2
_UNSPACED = r"[\p{lb=ID}\p{lb=CJ}\p{lb=SA}\p{Tibetan}\u3001\u3002\uff01\uff0c\uff1f]"
_SPACE = r"[\p{lb=SP}\p{lb=ZW}\u2000-\u2006\u2008-\u200a\u3000]"
# A line may end beside a space, or beside a character of a script written without spaces.
_LAST_BREAK = regex.compile(rf"(?r)(?={_SPACE}|{_UNSPACED})|(?<={_SPACE}|{_UNSPACED})")
_INK = re.compile(r"\S")  # Unlike regex, re agrees with str.strip on what a space is.
# Text is laid out only if this many characters after it were shaped with it.
_CONTEXT = 32


class Line(NamedTuple):
    glyphs: np.ndarray  # As Shaped.glyphs.
    missing: list[int]
    end: int


class Page:
    """Lays out and draws text in one font size."""

    def __init__(
        self,
        fonts: Sequence[Font],
        font_size: float,
        line_spacing: int,
        baseline: int | None,
        height: int,
        width: int,
    ) -> None:
        if not 1 <= font_size < (height - 0.5) / _BASELINE_PER_POINT:
            largest = (height - 1) / _BASELINE_PER_POINT
            raise RelitError(
                f"font_size {font_size} does not suit an image {height} pixels high: "
                f"use 1 to {largest:.1f} points, or a taller image"
            )
        if baseline is None:
            baseline = round(font_size * _BASELINE_PER_POINT)
        elif not 0 < baseline <= height:
            raise RelitError(f"baseline {baseline} lies outside an image {height} pixels high")
        em = font_size * _DPI / 72
        self._height, self._width = height, width
        self._pitch = round(font_size) + line_spacing
        self._lines = max(min(height // self._pitch, (height - baseline) // self._pitch + 1), 1)
        # Glyphs reach into neighbouring lines, so a line among others is painted with margins.
        self._margin = max(round(em), baseline) if self._lines > 1 else 0
        band = self._pitch + 2 * self._margin if self._lines > 1 else height
        self._atlas = Atlas(fonts, em, band, self._margin + baseline)
        self._shaper = Shaper(fonts, em, self._atlas)
        self._usual_line_length = int(width / (0.42 * em)) + 1

    @property
    def nbytes(self) -> int:
        return self._atlas.nbytes + self._shaper.nbytes

    def draw(self, text: str, prefix_length: int) -> tuple[np.ndarray, int, list[int], int]:
        """The pixels, the length drawn, the places that lack a glyph, and the glyphs clipped."""
        lines: list[Line] = []
        start = 0
        for paragraph in text.split("\n", self._lines)[: self._lines]:
            room = self._lines - len(lines)
            if not room:
                break
            for line in self._fill(paragraph, max(prefix_length - start, 0), room):
                lines.append(Line(line.glyphs, [start + i for i in line.missing], start + line.end))
            if _INK.search(paragraph, lines[-1].end - start):
                break
            start += len(paragraph) + 1
        end = lines[-1].end if _INK.search(text, lines[-1].end) else len(text)
        clipped = 0
        for number, line in enumerate(lines):
            top = self._margin - number * self._pitch  # The page's first row, in the line's rows.
            clipped += self._atlas.count_outside(line.glyphs[SPRITE], top, top + self._height)
        return self._paint(lines), end, [i for line in lines for i in line.missing], clipped

    def _fill(self, text: str, prefix_length: int, room: int) -> list[Line]:
        """Up to `room` lines of a paragraph, shaping little more of it than they can hold."""
        length = self._usual_line_length * room + _CONTEXT
        while True:
            lines, reached = self._break(text[:length], prefix_length, room)
            if length >= len(text) or reached + _CONTEXT <= length:
                return lines
            length *= 2

    def _break(self, text: str, prefix_length: int, room: int) -> tuple[list[Line], int]:
        """The lines, and how far into the text their making looked."""
        glyphs, missing = self._shaper.shape(text, prefix_length)
        clusters, rights = glyphs[CLUSTER], glyphs[ADVANCE].cumsum()
        lines: list[Line] = []
        start = first = 0  # The line's first character and first glyph.
        while True:
            left = rights[first - 1] if first else 0
            overflow = rights.searchsorted(left + 64 * self._width, "right")
            end = limit = int(clusters[overflow]) if overflow < len(rights) else len(text)
            if limit < len(text):
                # A word is cut only if it would otherwise leave the line without any of the text.
                floor = max(start, prefix_length) if len(lines) + 1 == room else start
                end = _last_break(text, floor, limit)
                if end <= start:  # One cluster is wider than the page.
                    return [*lines, Line(glyphs[:, :0], [], start)], limit
                end = int(clusters[clusters.searchsorted(end, "right") - 1])
                end = start + len(text[start:end].rstrip())
            stop = clusters.searchsorted(end)
            lines.append(Line(glyphs[:, first:stop], [i for i in missing if start <= i < end], end))
            ink = _INK.search(text, end)
            if not ink or len(lines) == room:
                return lines, limit if ink else len(text)
            start = ink.start()
            first = int(clusters.searchsorted(start))

    def _paint(self, lines: list[Line]) -> np.ndarray:
        if self._lines == 1:
            return np.ascontiguousarray(self._paint_line(lines[0].glyphs))
        page = np.full((self._height + 2 * self._margin, self._width), 255, np.uint8)
        for number, line in enumerate(lines):
            band = self._paint_line(line.glyphs)
            rows = slice(number * self._pitch, number * self._pitch + len(band))
            page[rows] = overprint(page[rows], band)
        return page[self._margin : self._margin + self._height]

    def _paint_line(self, glyphs: np.ndarray) -> np.ndarray:
        if glyphs[LEVEL].any():
            glyphs = glyphs[:, visual_order(glyphs[LEVEL])]
        pens = glyphs[ADVANCE].cumsum() - glyphs[ADVANCE] + glyphs[SHIFT]
        return self._atlas.paint(glyphs[SPRITE], (pens + 32) >> 6, self._width)


def _last_break(text: str, floor: int, limit: int) -> int:
    """The last place up to `limit` where a line may end with ink after `floor`; else `limit`."""
    ink = _INK.search(text, floor, limit)
    if ink:
        for found in _LAST_BREAK.finditer(text, ink.end(), limit + 1):
            if found.start() <= limit:
                return found.start()
    return limit
