"""Characters to positioned glyphs.

HarfBuzz shapes everything. For alphabets in which a letter is one glyph, it is asked once per
letter and once per pair of letters, and the answers are looked up from then on.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import regex
from fontTools import unicodedata

from relit.rendering.atlas import Atlas
from relit.rendering.bidi import RIGHT_TO_LEFT, embedding_levels
from relit.rendering.fonts import Font

if TYPE_CHECKING:
    import uharfbuzz as hb

# The rows of Shaped.glyphs. CLUSTER indexes the text; ADVANCE and SHIFT are in 1/64 pixel.
CLUSTER, SPRITE, ADVANCE, SHIFT, LEVEL = range(5)

_ALPHABETIC = regex.compile(
    r"[[\p{Latin}\p{Greek}\p{Cyrillic}\p{Common}]&&[\p{L}\p{N}\p{P}\p{S}\p{Zs}]]", regex.V1
)
_ALPHABETS = {"Latn", "Grek", "Cyrl", "Zyyy"}
_NO_LIGATURES = {"liga": False, "clig": False, "calt": False}
_GRAPHEME = regex.compile(r"\X")
_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}")
# Lone surrogates, and controls that would end a bidi paragraph, are shaped as a noncharacter.
_UNSHAPEABLE = regex.compile(r"[\p{Cs}\p{Cc}]")
_UNSEEN, _NEEDS_SHAPING = 0, 1  # Slots, and states of a pair. Advances are stored after them.
_FIRST_VALUE = 2
_LAST_SLOTTED = 0xFFFF  # A noncharacter, which stands for everything above it too.

_script = lru_cache(maxsize=8192)(unicodedata.script)


class Shaped(NamedTuple):
    glyphs: np.ndarray  # (5, glyphs), in reading order
    missing: list[int]  # Where the text has characters that no font has.


class Shaper:
    """Shapes text in one size, with the first of `fonts` that has each character."""

    def __init__(self, fonts: Sequence[Font], em: float, atlas: Atlas) -> None:
        self._fonts, self._atlas = fonts, atlas
        self._shapers = [font.shaper(em) for font in fonts]
        self._slots = np.zeros(_LAST_SLOTTED + 1, np.int32)  # By code point.
        self._letters = [("", (0, 0))] * _FIRST_VALUE  # By slot: character, (glyph, advance).
        self._sprites = np.zeros(128, np.intp)
        self._pairs = np.zeros((128, 128), np.int32)  # The left letter's advance, with kerning.
        self._pairs[_NEEDS_SHAPING] = self._pairs[:, _NEEDS_SHAPING] = _NEEDS_SHAPING

    @property
    def nbytes(self) -> int:
        return self._pairs.nbytes

    def shape(self, text: str, prefix_length: int) -> Shaped:
        """Shape one paragraph. Its prefix has no say in the direction of the rest."""
        glyphs, unsolved = self._look_up(text)
        if not len(unsolved):
            return Shaped(glyphs, [])
        text = _UNSHAPEABLE.sub("\uffff", text)
        if RIGHT_TO_LEFT.search(text):
            parts = text[:prefix_length], text[prefix_length:]
            glyphs[LEVEL] = np.concatenate([embedding_levels(part) for part in parts])
            spans = [[0, len(text)]]
        else:
            spans = _words_at(text, unsolved.tolist())
        levels = glyphs[LEVEL].tolist()
        pieces, missing, done = [], [], 0
        for start, stop in spans:
            pieces.append(glyphs[:, done:start])
            for run in self._runs(text, start, stop, levels):
                shaped = self._shape_run(text, *run)
                pieces.append(shaped.glyphs)
                missing += shaped.missing
            done = stop
        return Shaped(np.concatenate([*pieces, glyphs[:, done:]], axis=1), missing)

    def _look_up(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """One glyph for each character, and the places where that will not do."""
        # The added space gives the last character a partner.
        codes = np.frombuffer(f"{text} ".encode("utf-32-le", "surrogatepass"), np.uint32)
        slots = self._slots.take(codes, mode="clip")
        if not slots.all():
            for code in np.unique(codes[slots == _UNSEEN].clip(max=_LAST_SLOTTED)).tolist():
                self._slots[code] = self._new_slot(chr(code))
            slots = self._slots.take(codes, mode="clip")
        pairs = slots[:-1] * len(self._pairs) + slots[1:]
        advances = self._pairs.take(pairs)
        if not advances.all():
            for pair in set(pairs[advances == _UNSEEN].tolist()):
                left, right = divmod(pair, len(self._pairs))
                self._pairs[left, right] = self._measure_pair(left, right)
            advances = self._pairs.take(pairs)
        glyphs = np.zeros((5, len(text)), np.intp)
        glyphs[CLUSTER] = np.arange(len(text))
        glyphs[SPRITE] = self._sprites.take(slots[:-1])
        glyphs[ADVANCE] = advances - _FIRST_VALUE
        return glyphs, np.flatnonzero(advances == _NEEDS_SHAPING)

    def _new_slot(self, character: str) -> int:
        if not _ALPHABETIC.match(character) or RIGHT_TO_LEFT.match(character):
            return _NEEDS_SHAPING
        if ord(character) not in self._fonts[0].codepoints or character == "\N{FRACTION SLASH}":
            return _NEEDS_SHAPING
        glyphs = self._plain_glyphs(character)
        if len(glyphs) != 1:
            return _NEEDS_SHAPING
        slot = len(self._letters)
        if slot == len(self._pairs):
            self._sprites = np.pad(self._sprites, (0, slot))
            self._pairs = np.pad(self._pairs, (0, slot))
            self._pairs[_NEEDS_SHAPING] = self._pairs[:, _NEEDS_SHAPING] = _NEEDS_SHAPING
        self._sprites[slot] = self._atlas.sprite(0, glyphs[0][0])
        self._letters.append((character, glyphs[0]))
        return slot

    def _measure_pair(self, left: int, right: int) -> int:
        (first, first_alone), (second, second_alone) = self._letters[left], self._letters[right]
        pair = self._plain_glyphs(first + second)
        # The table can hold only a change to the first glyph's advance.
        if pair[1:] != [second_alone] or pair[0][0] != first_alone[0]:
            return _NEEDS_SHAPING
        return pair[0][1] + _FIRST_VALUE

    def _plain_glyphs(self, text: str) -> list[tuple[int, int]]:
        """Glyph ids and advances in the first font; nothing if a glyph leaves the pen position."""
        buffer = _buffer(text, 0, len(text))
        buffer.guess_segment_properties()
        _shape(self._shapers[0], buffer, _NO_LIGATURES)
        glyphs = list(zip(buffer.glyph_infos, buffer.glyph_positions, strict=True))
        if any(at.x_offset or at.y_offset or at.x_advance < 0 for _, at in glyphs):
            return []
        return [(info.codepoint, at.x_advance) for info, at in glyphs]

    def _runs(
        self, text: str, start: int, stop: int, levels: list[int]
    ) -> Iterator[tuple[int, int, int, str, int]]:
        """Stretches with one font, script and level: (start, stop, font, script, level)."""
        font, script, level = 0, "Zyyy", levels[start]
        at = start
        for grapheme in _GRAPHEME.findall(text, start, stop):
            # A space stays in its run, so that a phrase is shaped in one call.
            stays = grapheme == " " and ord(" ") in self._fonts[font].codepoints
            its_font = font if stays else self._font_for(grapheme)
            its_script = _script(grapheme[0])
            if its_script in ("Zyyy", "Zinh", "Zzzz"):
                its_script = script
            new_script = script not in ("Zyyy", its_script)
            if at > start and (its_font != font or levels[at] != level or new_script):
                yield start, at, font, script, level
                start = at
            font, script, level = its_font, its_script, levels[at]
            at += len(grapheme)
        yield start, stop, font, script, level

    def _font_for(self, grapheme: str) -> int:
        if len(self._fonts) > 1:
            visible = _INVISIBLE.sub("", grapheme) if len(grapheme) > 1 else grapheme
            for wanted in (visible, grapheme[0]):
                for index, font in enumerate(self._fonts):
                    if font.codepoints.issuperset(map(ord, wanted)):
                        return index
        return 0

    def _shape_run(
        self, text: str, start: int, stop: int, font: int, script: str, level: int
    ) -> Shaped:
        buffer = _buffer(text, start, stop)
        buffer.script, buffer.direction = script, "rtl" if level % 2 else "ltr"
        _shape(self._shapers[font], buffer, _NO_LIGATURES if script in _ALPHABETS else None)
        infos, sprite = buffer.glyph_infos, self._atlas.sprite
        rows = [
            (
                info.cluster,
                sprite(font, info.codepoint, (at.y_offset + 32) >> 6),
                max(at.x_advance, 0),
                at.x_offset,
                level,
            )
            for info, at in zip(infos, buffer.glyph_positions or (), strict=True)
        ]
        missing = []
        if boxed := {info.cluster for info in infos if info.codepoint == 0}:
            edges = [*sorted({info.cluster for info in infos}), stop]
            known = self._fonts[font].codepoints
            for first, end in pairwise(edges):
                if first in boxed:
                    visible = [i for i in range(first, end) if not _INVISIBLE.match(text[i])]
                    missing += [i for i in visible if ord(text[i]) not in known] or [first]
        glyphs = np.array(rows, np.intp).reshape(-1, 5).T
        return Shaped(glyphs[:, ::-1] if level % 2 else glyphs, missing)


def _shape(font: "hb.Font", buffer: "hb.Buffer", features: dict[str, Any] | None) -> None:
    import uharfbuzz as hb

    hb.shape(font, buffer, features)


def _buffer(text: str, start: int, stop: int) -> "hb.Buffer":
    import uharfbuzz as hb

    buffer = hb.Buffer()
    buffer.add_str(text, start, stop - start)
    buffer.language = "und"  # The default is the machine's locale, which can change glyphs.
    return buffer


def _words_at(text: str, places: list[int]) -> list[list[int]]:
    """The spans of the words that hold the pairs starting at `places`, neighbours merged."""
    spans: list[list[int]] = []
    for place in places:
        if spans and place + 1 < spans[-1][1]:
            continue
        start, space = text.rfind(" ", 0, place + 1) + 1, text.find(" ", place + 1)
        # The space before comes too, as its advance is part of an unsolved pair.
        start, stop = max(start - 1, 0), len(text) if space < 0 else space
        if spans and start <= spans[-1][1]:
            spans[-1][1] = stop
        else:
            spans.append([start, stop])
    return spans
