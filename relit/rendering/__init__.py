"""Text as pixels, for screenshot language models. Imports neither torch nor Lightning."""

from relit.rendering.renderer import Drawing, Rendered, TextRenderer, describe_missing

__all__ = ["Drawing", "Rendered", "TextRenderer", "describe_missing"]
