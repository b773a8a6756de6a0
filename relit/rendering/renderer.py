"""TextRenderer: its settings, and the rules that turn a text into the string to draw."""

import unicodedata
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from relit.rendering.fonts import Font
from relit.rendering.page import Page
from relit.runtime.errors import RelitError

_PLAIN_SETTINGS = ("height", "width", "font_size", "line_spacing", "baseline", "prefix", "newline")
_MAX_CACHED_SIZES = 16
_MAX_CACHE_BYTES = 8 * 2**20  # For each size.


class Rendered(NamedTuple):
    """An RGB image, and the text in it: the prefix included, and newlines replaced."""

    image: Image.Image
    text: str


class Drawing(NamedTuple):
    """What `TextRenderer.draw` returns.

    Attributes:
        pixels: uint8, (height, width), 255 for white. The three RGB channels all equal it.
        text: The text drawn, which `TextRenderer.prepare(text)` starts with.
        consumed: How many characters of the given text were drawn. Its length if all of it fitted.
        missing: The characters drawn as boxes because no font has them, with their counts.
        clipped: How many glyphs lost ink at the top or bottom edge.
    """

    pixels: np.ndarray
    text: str
    consumed: int
    missing: Counter[str]
    clipped: int


class TextRenderer:
    """Draws text in antialiased black on white, up to the first word that does not fit.

    The pixels depend only on the text and the settings. A renderer can be pickled and used in
    loader workers, but not by several threads at once.

    Args:
        height: In pixels. An image with room for several lines wraps between words.
        width: In pixels.
        font_size: In points at 100 dpi.
        font: A font file, or the name of an installed fontpkg family.
        fallback_fonts: Fonts tried in order for characters that `font` lacks.
        line_spacing: Lines are font_size + line_spacing pixels apart.
        baseline: The y of the first baseline. The default is 1.2 × font_size.
        prefix: Drawn before every text. May be empty.
        newline: Drawn in place of each newline. None starts a new line instead.
    """

    def __init__(
        self,
        height: int = 16,
        width: int = 8176,
        font_size: float = 10,
        font: str | Path = "Noto Sans",
        fallback_fonts: Sequence[str | Path] = (),
        line_spacing: int = 6,
        baseline: int | None = None,
        prefix: str = "Beginning of the sequence: ",
        newline: str | None = "//",
    ) -> None:
        if height < 1 or width < 1:
            raise RelitError(f"height and width must be positive, not {height} and {width}")
        if line_spacing < 0:
            raise RelitError(f"line_spacing must not be negative, but is {line_spacing}")
        if isinstance(fallback_fonts, str | Path):
            fallback_fonts = [fallback_fonts]
        self.height, self.width = height, width
        self.font_size, self.line_spacing, self.baseline = font_size, line_spacing, baseline
        self.prefix, self.newline = prefix, newline
        self._fonts = [Font(source) for source in (font, *fallback_fonts)]
        self._pages: dict[tuple[float, int, int | None, int, int], Page] = {}
        self._page(font_size)  # A bad size is reported here, not in a loader worker.

    def render(self, text: str, font_size: float | None = None) -> Rendered:
        """The image and the text drawn. Warns if characters had no glyph."""
        drawing = self.draw(text, font_size)
        if drawing.missing:
            warnings.warn(describe_missing(drawing.missing), stacklevel=2)
        return Rendered(Image.fromarray(drawing.pixels).convert("RGB"), drawing.text)

    def draw(self, text: str, font_size: float | None = None) -> Drawing:
        """`render` for loader workers: a grey array, with counts in place of a warning.

        The caller must report `missing`: add the counters up and print `describe_missing`.
        """
        page = self._page(self.font_size if font_size is None else font_size)
        whole = self.prepare(text)
        spaced = whole.replace("\t", " ").replace("\x1f", " ")  # White space that fonts lack.
        pixels, end, missing, clipped = page.draw(spaced, len(self.prefix))
        consumed = len(text) if end == len(whole) else self._consumed(text, end)
        return Drawing(pixels, whole[:end], consumed, Counter([whole[i] for i in missing]), clipped)

    def prepare(self, text: str) -> str:
        """The complete string to draw: the prefix, then `text` with its newlines replaced."""
        if not isinstance(text, str):
            raise RelitError(f"the text to render must be a string, not {type(text).__name__}")
        # The added character makes splitlines keep a final newline.
        return self.prefix + self._line_end.join(f"{text}.".splitlines())[:-1]

    def settings(self) -> dict[str, Any]:
        """Every setting, and each font's SHA-256, as JSON types. See `from_settings`."""
        fonts = [{"source": font.source, "sha256": font.sha256} for font in self._fonts]
        return {name: getattr(self, name) for name in _PLAIN_SETTINGS} | {"fonts": fonts}

    @classmethod
    def from_settings(
        cls, settings: Mapping[str, Any], fonts: Sequence[str | Path] | None = None
    ) -> Self:
        """Rebuild a renderer from `settings()`, and refuse fonts that differ from the saved ones.

        Args:
            settings: What `settings()` returned.
            fonts: The font and then its fallbacks, if the files have moved.
        """
        try:
            plain = {name: settings[name] for name in _PLAIN_SETTINGS}
            saved = [(font["source"], font["sha256"]) for font in settings["fonts"]]
        except KeyError as error:
            raise RelitError(f"the saved renderer settings lack {error}") from None
        sources = [source for source, _ in saved] if fonts is None else fonts
        if len(sources) != len(saved):
            names = ", ".join(source for source, _ in saved)
            raise RelitError(f"{len(sources)} fonts given, but the settings have these: {names}")
        renderer = cls(font=sources[0], fallback_fonts=sources[1:], **plain)
        for font, (source, sha256) in zip(renderer._fonts, saved, strict=True):
            if font.sha256 != sha256:
                raise RelitError(
                    f"{font.source}: this font (SHA-256 {font.sha256[:12]}) differs from the saved "
                    f"{source} ({sha256[:12]}), so a model would see other pixels; "
                    "install or point to the original font"
                )
        return renderer

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_settings, (self.settings(),)

    @property
    def _line_end(self) -> str:
        return "\n" if self.newline is None else self.newline

    def _consumed(self, text: str, end: int) -> int:
        """How many characters of `text` lie wholly in the first `end` of its prepared string."""
        room, consumed = max(end - len(self.prefix), 0), 0
        for line in text.splitlines(keepends=True):
            length = len(line.splitlines()[0])
            if room < length + max(len(self._line_end), 1):
                return consumed + min(room, length)
            room -= length + len(self._line_end)
            consumed += len(line)
        return consumed

    def _page(self, font_size: float) -> Page:
        key = font_size, self.line_spacing, self.baseline, self.height, self.width
        page = self._pages.pop(key, None)
        if page is None or page.nbytes > _MAX_CACHE_BYTES:
            page = Page(self._fonts, *key)
        self._pages[key] = page  # The least recently used stays first.
        if len(self._pages) > _MAX_CACHED_SIZES:
            del self._pages[next(iter(self._pages))]
        return page


def describe_missing(missing: Mapping[str, int]) -> str:
    """One line for the user about `Drawing.missing`, or a sum of them."""
    commonest = [
        f"U+{ord(character):04X} {unicodedata.name(character, '(unnamed)')} × {count}"
        for character, count in Counter(missing).most_common(5)
    ]
    more = f", and {len(missing) - 5} more kinds" if len(missing) > 5 else ""
    return (
        f"characters that no font has were drawn as boxes, {sum(missing.values())} in all "
        f"({', '.join(commonest)}{more}); add a fallback font that has them"
    )
