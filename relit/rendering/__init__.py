"""Text as pixels, for screenshot language models. Imports neither torch nor Lightning.

HarfBuzz, python-bidi and the fonts load at first use, so that the other tasks run without them.
"""

from relit.rendering.renderer import Drawing, Rendered, TextRenderer, describe_missing

__all__ = ["Drawing", "Rendered", "TextRenderer", "describe_missing"]
