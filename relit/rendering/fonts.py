"""Font files: finding them, and opening them for HarfBuzz to shape and for Pillow to draw."""

import hashlib
import io
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from fontTools.ttLib import TTFont
from fontTools.ttLib.tables._c_m_a_p import CmapSubtable
from PIL import ImageFont

from relit.runtime.errors import RelitError

if TYPE_CHECKING:
    import uharfbuzz as hb

# Shaping yields glyph ids, but Pillow draws only characters. So its copy of the font maps the
# private-use character FIRST_GLYPH + i to glyph i.
FIRST_GLYPH = 0xF0000
_REGULAR_WEIGHT = 400


class Font:
    """A TrueType or OpenType file, named by its path or by an installed fontpkg family."""

    def __init__(self, source: str | Path) -> None:
        import uharfbuzz as hb

        path = Path(source).expanduser()
        if path.is_file():
            self.source = str(path.absolute())
        else:
            self.source = str(source)
            path = _family_path(self.source)
        self._data = path.read_bytes()
        self.sha256 = hashlib.sha256(self._data).hexdigest()
        self._face = face = hb.Face(self._data)
        self.codepoints = frozenset(face.unicodes)
        if not self.codepoints:
            raise RelitError(f"{source}: not a TrueType or OpenType font; give a .ttf or .otf file")
        if face.has_color_png or face.has_color_layers or face.has_color_paint:
            raise RelitError(
                f"{source}: a colour font cannot be drawn in black; use one such as Noto Emoji"
            )
        # Some variable fonts, such as Noto Sans SC, open at their thinnest.
        self._axes = {
            axis.tag: min(max(_REGULAR_WEIGHT, axis.min_value), axis.max_value)
            if axis.tag == "wght"
            else axis.default_value
            for axis in face.axis_infos
        }
        self._is_default = all(self._axes[a.tag] == a.default_value for a in face.axis_infos)

    def shaper(self, em: float) -> "hb.Font":
        """The font at `em` pixels, measuring in 1/64 pixel."""
        import uharfbuzz as hb

        font = hb.Font(self._face)
        font.scale = (int(em * 64), int(em * 64))
        if not self._is_default:
            font.set_variations(self._axes)
        return font

    def rasteriser(self, em: float) -> ImageFont.FreeTypeFont:
        """The font at `em` pixels, in which `chr(FIRST_GLYPH + i)` is glyph i."""
        try:
            data = io.BytesIO(self._data_by_glyph_id)
            font = ImageFont.truetype(data, em, layout_engine=ImageFont.Layout.BASIC)
        except Exception as error:  # fontTools raises all kinds on a damaged table.
            raise RelitError(f"{self.source}: the font cannot be read ({error})") from error
        if not self._is_default:
            font.set_variation_by_axes(list(self._axes.values()))
        return font

    @cached_property
    def _data_by_glyph_id(self) -> bytes:
        font = TTFont(io.BytesIO(self._data), fontNumber=0, recalcBBoxes=False)
        table = CmapSubtable.newSubtable(12)
        table.platformID, table.platEncID, table.language = 3, 10, 0
        # The real characters stay, as FreeType's hinter finds a glyph's script through them.
        table.cmap = font.getBestCmap() | dict(enumerate(font.getGlyphOrder(), FIRST_GLYPH))
        font["cmap"].tables = [table]
        saved = io.BytesIO()
        font.save(saved, reorderTables=None)
        return saved.getvalue()


def _family_path(name: str) -> Path:
    import fontpkg

    try:
        return fontpkg.path(name, nearest=True)
    except fontpkg.FontpkgError:
        advice = "check the path"
        if not Path(name).suffix:
            advice += f", or try `pip install fontpkg-{fontpkg.slugify(Path(name).name)}`"
        raise RelitError(f"{name}: no such font file or installed font family; {advice}") from None
